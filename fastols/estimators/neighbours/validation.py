"""The cross-validated error of every k, from one search for each row."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fastols.engine.buffers import check_fits
from fastols.engine.progress import Progress
from fastols.errors import ArgumentError
from fastols.estimators.neighbours.index import Index, Method, Points
from fastols.estimators.neighbours.training import Training
from fastols.fitting.folds import Folding
from fastols.fitting.job import Job
from fastols.spec.arguments import whole_number
from fastols_kernels.layout import Flags, Floats, Ints
from fastols_kernels.neighbours.votes import LeftOut

DEFAULT_KS = range(1, 51)
_MOST_KS = 100_000


def check_k(argument: str, k: Any) -> int:
    """Refuse a number of neighbours that no data could supply."""
    if whole_number(argument, k, 1) > 2**53:
        raise ArgumentError(f"{argument} is {k:,}, which is more than any data has rows.")
    return int(k)


def check_ks(ks: Any) -> Ints:
    """Give the numbers of neighbours to try, rising."""
    ks = (
        DEFAULT_KS
        if ks is None
        else ks
        if isinstance(ks, Iterable) and not isinstance(ks, str)
        else [ks]
    )
    ks = ks if hasattr(ks, "__len__") else list(ks)
    if not 0 < len(ks) <= _MOST_KS:
        raise ArgumentError(f"ks must list from 1 to {_MOST_KS:,} values of k, not {len(ks):,}.")
    return np.unique([check_k("Each k", k) for k in ks])


def check_possible(job: Job, training: Training, k: int) -> None:
    """Refuse a k that is more than a lone model's rows. In a batch, a status says so."""
    n_rows = np.nansum(training.weights) if job.frequency else len(training.input_rows)
    if not job.grouping.names and k > n_rows:
        raise ArgumentError(f"k is {k:,}, but the data has {n_rows:,.0f} rows. Use a smaller k.")


class _Errors:
    """Weighted squared errors, shaped (groups, targets, ks)."""

    def __init__(
        self, training: Training, ks: Ints, scored: Flags | None, progress: Progress
    ) -> None:
        shape = len(training.members.bounds) - 1, len(training.targets), len(ks)
        check_fits(8 * shape[0] * shape[1] * shape[2], f"The errors of {len(ks):,} values of k")
        self._training, self._ks, self._scored, self._progress = training, ks, scored, progress
        self.sums, self.weights = np.zeros(shape), np.zeros((*shape[:2], 1))

    def add(self, index: Index, rows: Ints, groups: Ints, *leaving_out: LeftOut) -> None:
        """Add the errors of some training rows, as an index predicts them."""
        training, targets = self._training, index.sample.targets

        def sum_by_group(numbers: Ints, means: Floats, _: Floats) -> tuple[Ints, Floats, Floats]:
            own, starts = rows[numbers], np.flatnonzero(np.diff(groups[numbers], prepend=-1))
            weights = np.ones((len(targets), 1, len(own)))
            if len(training.weights):
                weights *= training.weights[own]
            with np.errstate(all="ignore"):
                means -= index.sample.voters.means[:, None, own]
                means *= means
                if self._scored is not None:
                    weights *= self._scored[targets[:, None], training.input_rows[own]][:, None]
                    means = np.where(weights > 0, means, 0)
                if len(training.weights):
                    means *= weights
            self._progress.advance(len(own))
            sums, totals = (np.add.reduceat(values, starts, axis=2) for values in (means, weights))
            return groups[numbers[starts]], sums.transpose(2, 0, 1), totals.transpose(2, 0, 1)

        depths = np.full(len(self.sums), self._ks[-1] + len(leaving_out))
        points = Points(training.coordinates, rows, groups)
        for own, sums, weights in index.predict(
            points, depths, self._ks[None], sum_by_group, False, *leaving_out
        ):
            self.sums[own[:, None], targets] += sums
            self.weights[own[:, None], targets] += weights


def validation_errors(
    job: Job,
    training: Training,
    indexes: Sequence[Index],
    method: Method,
    ks: Ints,
    folding: Folding | None,
    scored: Flags | None = None,
) -> Floats:
    """Give the mean squared errors, shaped (groups, targets, ks), leaving out folds or single rows.

    `scored` marks the input rows that count for each target. By default all do.
    """
    folds = None if folding is None else folding.of_rows(job, training.input_rows)
    n_rows = sum(len(index.members.rows) for index in indexes)
    with Progress("Cross-validating", n_rows, job.progress) as progress:
        errors = _Errors(training, ks, scored, progress)
        for index in indexes:
            sample, rows, groups = index.sample, index.members.rows, index.members.groups()
            if folds is None:
                is_single = job.frequency or job.weights is None
                weights = np.ones(len(rows)) if is_single else training.weights[rows]
                own_targets = sample.voters.means.take(rows, axis=1)
                errors.add(
                    index, rows, groups, LeftOut(index.planted.originals, weights, own_targets)
                )
                continue
            own_folds = folds[rows]
            for fold in np.flatnonzero(np.bincount(own_folds)):
                is_held = own_folds == fold
                others = Index(training, sample, index.members.kept(~is_held), method, job.threads)
                errors.add(others, rows[is_held], groups[is_held])
    with np.errstate(all="ignore"):
        return errors.sums / errors.weights
