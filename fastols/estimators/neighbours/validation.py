"""The cross-validated error of every k, from one search for each row."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastols.engine.buffers import check_fits
from fastols.engine.progress import Progress
from fastols.errors import ArgumentError
from fastols.estimators.neighbours.index import Index, Points
from fastols.estimators.neighbours.training import Training
from fastols.fitting.job import Job
from fastols.spec.checks import whole_number
from fastols_kernels.layout import Flags, Floats, Ints
from fastols_kernels.neighbours.votes import LeftOut

DEFAULT_KS = range(1, 51)
_MOST_KS = 100_000


def check_k(argument: str, k: Any) -> int:
    """Refuse a number of neighbours that no data could supply."""
    if whole_number(argument, k, 1) > 2**53:
        raise ArgumentError(f"{argument} is above 2^53, which is more than any data has rows.")
    return int(k)


def check_ks(ks: Any) -> Ints:
    """Give the numbers of neighbours to try, rising."""
    if ks is None:
        ks = DEFAULT_KS
    is_list = (
        isinstance(ks, Iterable) and not isinstance(ks, str) and getattr(ks, "ndim", None) != 0
    )
    listed = list(itertools.islice(ks, _MOST_KS + 1)) if is_list else [ks]
    if not 0 < len(listed) <= _MOST_KS:
        raise ArgumentError(f"ks must list from 1 to {_MOST_KS:,} values of k.")
    return np.unique([check_k("Each k", k) for k in listed])


def check_possible(job: Job, training: Training, k: int) -> None:
    """Refuse a k that is more than a lone model's rows. In a batch, a status says so."""
    n_rows = np.nansum(training.weights) if job.spec.frequency else len(training.input_rows)
    if not job.spec.grouping.names and k > n_rows:
        raise ArgumentError(f"k is {k:,}, but the data has {n_rows:,.0f} rows. Use a smaller k.")


class Picks(NamedTuple):
    """A k for each target and training row, and where to write the squared error that it makes."""

    places: Ints  # among the ks
    errors: Floats


class _Errors:
    """Weighted squared errors, shaped (groups, targets, ks)."""

    def __init__(
        self,
        training: Training,
        ks: Ints,
        scored: Flags | None,
        picks: Picks | None,
        progress: Progress,
    ) -> None:
        shape = len(training.members.bounds) - 1, len(training.targets), len(ks)
        self._training, self._ks, self._progress = training, ks, progress
        self._scored, self._picks = scored, picks
        self.sums, self.weights = np.zeros(shape), np.zeros((*shape[:2], 1))

    def add(self, index: Index, rows: Ints, groups: Ints, *leaving_out: LeftOut) -> None:
        """Add the errors of some training rows, as an index predicts them."""
        training, targets = self._training, index.sample.targets

        def sum_by_group(numbers: Ints, means: Floats, _: Floats) -> tuple[Ints, Floats, Floats]:
            batch, starts = rows[numbers], np.flatnonzero(np.diff(groups[numbers], prepend=-1))
            weights = np.ones((len(targets), 1, len(batch)))
            if len(training.weights):
                weights *= training.weights[batch]
            with np.errstate(all="ignore"):
                means -= index.sample.voters.means[:, None, batch]
                means *= means
                if self._picks:
                    places = self._picks.places[targets[:, None], batch][:, None]
                    picked = np.take_along_axis(means, places, 1)[:, 0]
                    self._picks.errors[targets[:, None], batch] = picked
                if self._scored is not None:
                    weights *= self._scored[targets[:, None], batch][:, None]
                    means = np.where(weights > 0, means, 0)
                if len(training.weights):
                    means *= weights
            self._progress.advance(len(batch))
            sums, totals = (np.add.reduceat(values, starts, axis=2) for values in (means, weights))
            return groups[numbers[starts]], sums.transpose(2, 0, 1), totals.transpose(2, 0, 1)

        depths = np.full(len(self.sums), self._ks[-1] + len(leaving_out))
        points = Points(training.coordinates, rows, groups)
        for owners, sums, weights in index.predict(
            points, depths, self._ks[None], sum_by_group, False, *leaving_out
        ):
            self.sums[owners[:, None], targets] += sums
            self.weights[owners[:, None], targets] += weights


def validation_errors(
    job: Job,
    training: Training,
    indexes: Sequence[Index],
    ks: Ints,
    folds: Ints | None,
    scored: Flags | None = None,
    picks: Picks | None = None,
) -> Floats:
    """Give the mean squared errors, shaped (groups, targets, ks), leaving out folds or single rows.

    `folds` has the fold of each training row. `scored` marks those that count for each target.
    """
    shape = len(training.members.bounds) - 1, len(training.targets), len(ks)
    check_fits(16 * shape[0] * shape[1] * shape[2], f"The errors of {len(ks):,} values of k")
    largest = max(index.sample.n.max(initial=0) for index in indexes)
    possible = ks[: max(int(np.searchsorted(ks, largest)), 1)]
    n_rows = sum(len(index.members.rows) for index in indexes)
    with Progress("Cross-validating", n_rows, job.execution.progress) as progress:
        errors = _Errors(training, possible, scored, picks, progress)
        for index in indexes:
            rows, groups = index.members.rows, index.members.groups()
            if folds is None:
                is_single = job.spec.frequency or job.spec.weights is None
                weights = np.ones(len(rows)) if is_single else training.weights[rows]
                targets = index.sample.voters.means.take(rows, axis=1)
                errors.add(index, rows, groups, LeftOut(index.planted.originals, weights, targets))
                continue
            member_folds = folds[rows]
            for fold in np.flatnonzero(np.bincount(member_folds)):
                is_held = member_folds == fold
                errors.add(index.kept(~is_held), rows[is_held], groups[is_held])
    means = np.full(shape, np.nan)
    with np.errstate(all="ignore"):
        np.divide(errors.sums, errors.weights, out=means[:, :, : len(possible)])
    return means
