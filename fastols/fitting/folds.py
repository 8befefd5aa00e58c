"""K-fold cross-validation from states: one more pass gives each fold's, and the rest are merges."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import join_rows, one_array
from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Grouping
from fastols.data.sources.views import FoldView, dealt_folds
from fastols.engine.buffers import check_fits, empty
from fastols.engine.merging import merge_pairs
from fastols.engine.whitening import shifted_factors
from fastols.errors import ArgumentError, DataError, changed_data
from fastols.fitting.analysis import Analysis
from fastols.fitting.job import Job
from fastols.fitting.models import Models
from fastols.fitting.states import group_states
from fastols.spec.checks import one_column, whole_number
from fastols_kernels.layout import N_DROPPED, N_ROWS, SHIFT, Flags, Floats, Ints
from fastols_kernels.linear.merge import Pairs

_MOST_FOLDS = 100
_SAME_PRODUCTS = 1e-9  # two passes over the same rows agree to this share of the columns' sizes


class Folds(NamedTuple):
    """A row for each fold of each model."""

    owners: Ints
    training: Models  # fitted to the model's other folds
    held_out: Models
    job: Job  # whose groups are the folds
    keys: list[pa.Array]

    def gaps(self) -> Floats:
        """Give each fold's means less those of the other folds, times the root of its weight.

        Unit factors are centred, so they need this row to give errors about the fitted means.
        """
        held_out = self.held_out
        if not held_out.settings.intercept:
            return np.zeros(held_out.unit_factors.means.shape)
        with np.errstate(invalid="ignore"):
            gaps = held_out.unit_factors.means - self.training.unit_factors.means
            return gaps * np.sqrt(held_out.weight_sum)[:, None]

    def squared_errors(self, slopes: Floats) -> Floats:
        """Give each fold's weighted squared errors, for slopes shaped (folds, fits, predictors)."""
        unit_factors = self.held_out.unit_factors
        columns = (
            unit_factors.columns.reshape(*unit_factors.norms.shape, unit_factors.pitch)
            * unit_factors.norms[:, :, None]
        )
        columns = np.concatenate([columns, self.gaps()[:, :, None]], axis=2)
        errors = ((columns[:, -1:] - slopes @ columns[:, :-1]) ** 2).sum(axis=2)
        return np.where(self.held_out.n[:, None] > 0, errors, 0)

    def mean_errors(self, errors: Floats, n_models: int) -> Floats:
        """Pool a row of squared errors for each fold into a row of means for each model."""
        sums = np.zeros((n_models, errors.shape[1]))
        np.add.at(sums, self.owners, errors)
        with np.errstate(invalid="ignore"):
            return sums / np.bincount(self.owners, self.held_out.weight_sum, n_models)[:, None]


class Folding(NamedTuple):
    """How rows are held out: in a number of random folds, or by a column."""

    folds: int | str
    seed: int

    def of_rows(self, job: Job, rows: Ints) -> Ints:
        """Give the fold of each of some input rows, as a number."""
        if not isinstance(self.folds, str):
            return dealt_folds(rows, self.folds, self.seed)
        job.source.check_rereadable("Cross-validation by a column")
        column = join_rows(list(job.source.read([self.folds], job.threads))).columns[self.folds]
        places, (distinct,) = keying.rank([one_array(column)])
        _check_count(len(distinct))
        return places[rows]


def _check_count(n_folds: int) -> int:
    if n_folds > _MOST_FOLDS:
        raise ArgumentError(f"There are {n_folds:,} folds, and the limit is {_MOST_FOLDS}.")
    return n_folds


def check_folding(job: Job, folds: Any, seed: Any) -> Folding:
    """Check the `folds` and `seed` arguments."""
    seed = whole_number("seed", seed, 0)
    if isinstance(folds, str):
        return Folding(one_column("folds", folds, job.source), seed)
    return Folding(_check_count(whole_number("folds", folds, 2)), seed)


def least_error(errors: Floats) -> Ints:
    """Give the place of the least error along the last axis. NaN is never less."""
    is_missing = np.isnan(errors)
    return (np.where(is_missing, np.inf, errors) if is_missing.any() else errors).argmin(axis=-1)


def changed_rows() -> DataError:
    """Give the error for rows that are no longer those of the fit."""
    return changed_data("Cross-validation")


def _merged(firsts: Floats, at: Ints, seconds: Floats, others: Ints, job: Job) -> Floats:
    """Merge states shaped (parts, targets, state) in pairs. Part -1 of `seconds` has no rows."""
    _, n_targets, size = firsts.shape
    table = empty(len(firsts) + len(seconds) + 1, n_targets, size)
    np.concatenate([firsts, seconds, np.zeros((1, n_targets, size))], out=table)
    parts = at, len(firsts) + others % (len(seconds) + 1)
    rows = [(part[:, None] * n_targets + np.arange(n_targets)).ravel() for part in parts]
    out: Floats = empty(len(at), n_targets, size)
    pairs = Pairs(rows[0], rows[1], np.arange(len(rows[0])), np.empty(0))
    merge_pairs(
        table.reshape(-1, size), pairs, job.design.n_columns, job.threads, out.reshape(-1, size)
    )
    return out


def _complements(states: Floats, groups: Ints, places: Ints, job: Job) -> tuple[Floats, Floats]:
    """Give the state of all the other parts of each part's group, and of each whole group.

    Parts are merged in pairs, up a tree. What lies outside a part is then what lies outside its
    pair, merged with its partner. That takes about three merges for each part.
    """
    if not places.any():
        return np.zeros(states.shape), states
    is_first: Flags = places % 2 == 0
    partners = np.arange(len(groups)) + np.where(is_first, 1, -1)
    partners[is_first & (np.diff(groups, append=-1) != 0)] = -1
    firsts = np.flatnonzero(is_first)
    pairs = _merged(states[firsts], np.arange(len(firsts)), states, partners[firsts], job)
    outside, wholes = _complements(pairs, groups[firsts], places[firsts] // 2, job)
    return _merged(outside, np.cumsum(is_first) - 1, states, partners, job), wholes


def _are_same_rows(states: Floats, others: Floats, n_columns: int) -> bool:
    """Tell whether two passes gave the same counts and, but for rounding, cross-products."""
    counts, shifts = [N_ROWS, N_DROPPED], slice(SHIFT + 1, SHIFT + n_columns)
    if not np.array_equal(states[:, counts], others[:, counts]):
        return False
    factors = np.stack([shifted_factors(each, n_columns) for each in (states, others)])
    is_finite: Any = np.isfinite(factors).all(axis=(2, 3))
    with np.errstate(all="ignore"):
        root_weight = factors[1, :, :1, 0]
        factors[1, :, 0, 1:] += root_weight * (others[:, shifts] - states[:, shifts])
        sizes = abs(factors).max(axis=(0, 2))
        sizes[:, 1:] += 1e-6 * root_weight * abs(states[:, shifts])  # the shift's rounding
        factors /= np.where(sizes > 0, sizes, 1)[:, None, :]
        products = factors.transpose(0, 1, 3, 2) @ factors
        differs = abs(products[0] - products[1]) > _SAME_PRODUCTS
    return np.array_equal(*is_finite) and not differs[is_finite[0]].any()


def split(analysis: Analysis, folding: Folding) -> Folds:
    """Split each model's rows into folds. They must still be the rows of the fit."""
    job, models, labels = analysis
    job.source.check_rereadable("Cross-validation")
    source = FoldView(job.source, job.spec.grouping, *folding)
    job = replace(job.with_spec(grouping=Grouping(source.key_names)), source=source)
    keys, states = group_states(job)
    groups = np.zeros(len(states), np.int64)
    if len(keys) > 1:
        ranks, distinct = keying.rank(keys[:-1])
        groups = keying.locate(distinct, labels.keys)[ranks]
    if (groups < 0).any() or (models.snapshot and not models.snapshot.is_current()):
        raise changed_rows()
    is_first = np.diff(groups, prepend=-1) != 0
    places = np.arange(len(groups)) - np.flatnonzero(is_first)[np.cumsum(is_first) - 1]
    _check_count(places.max(initial=0) + 1)
    check_fits(6 * states.nbytes, "The folds' states", "Use fewer folds.")
    others, wholes = _complements(states, groups, places, job)
    n_targets, size = states.shape[1:]
    # Without keys there is a model even if there are no rows.
    fitted = models.states[models.states[:, [N_ROWS, N_DROPPED]].any(axis=1)]
    if not _are_same_rows(fitted, wholes.reshape(-1, size), job.design.n_columns):
        raise changed_rows()
    owners = (groups[:, None] * n_targets + np.arange(n_targets)).ravel()
    training, held_out = (
        job.models(part.reshape(-1, size), models.settings) for part in (others, states)
    )
    return Folds(owners, training, held_out, job, keys)
