"""K-fold cross-validation from states: one more pass gives each fold's, and the rest are merges."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import join_rows, one_array
from fastols.data.grouping import keys as keying
from fastols.data.grouping.windows import Grouping
from fastols.data.sources.views import FoldView, dealt_folds
from fastols.engine.buffers import check_fits, empty, ranges
from fastols.engine.merging import assign_slots, merge_slots
from fastols.errors import ArgumentError
from fastols.fitting.analysis import Analysis
from fastols.fitting.job import Job
from fastols.fitting.models import Models
from fastols.fitting.states import group_states
from fastols.spec.arguments import one_column, whole_number
from fastols_kernels.layout import Floats, Ints

_MOST_FOLDS = 100


class Folds(NamedTuple):
    """A row for each fold of each model."""

    owners: Ints
    training: Models  # fitted to the model's other folds
    held_out: Models
    job: Job  # whose groups are the folds
    keys: list[pa.Array]

    def squared_errors(self, slopes: Floats) -> Floats:
        """Give each fold's weighted squared errors, for slopes shaped (folds, fits, predictors)."""
        held_out = self.held_out
        roots = held_out.roots
        columns = roots.columns.reshape(*roots.norms.shape, roots.pitch) * roots.norms[:, :, None]
        errors = ((columns[:, -1:] - slopes @ columns[:, :-1]) ** 2).sum(axis=2)
        if held_out.settings.intercept:
            gaps = held_out.roots.means - self.training.roots.means
            errors += (
                held_out.weight_sum[:, None]
                * (gaps[:, -1:] - (slopes @ gaps[:, :-1, None])[:, :, 0]) ** 2
            )
        return np.where(held_out.n[:, None] > 0, errors, 0)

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
            _check_count(self.folds)
            return dealt_folds(rows, self.folds, self.seed)
        job.source.check_rereadable("Cross-validation by a column")
        column = join_rows(list(job.source.read([self.folds], job.threads))).columns[self.folds]
        places, (distinct,) = keying.rank([one_array(column)])
        _check_count(len(distinct))
        return places[rows]


def _check_count(n_folds: int) -> None:
    if n_folds > _MOST_FOLDS:
        raise ArgumentError(f"There are {n_folds:,} folds, and the limit is {_MOST_FOLDS}.")


def check_folding(job: Job, folds: Any, seed: Any) -> Folding:
    """Check the `folds` and `seed` arguments."""
    is_named = isinstance(folds, str)
    fold = one_column("folds", folds, job.source) if is_named else whole_number("folds", folds, 2)
    return Folding(fold, whole_number("seed", seed, 0))


def least_error(errors: Floats) -> Ints:
    """Give the place of the least error along the last axis. NaN is never less."""
    return np.where(np.isnan(errors), np.inf, errors).argmin(axis=-1)


def split(analysis: Analysis, folding: Folding) -> Folds:
    """Split each model's rows into folds."""
    job, models, labels = analysis
    job.source.check_rereadable("Cross-validation")
    source = FoldView(job.source, job.grouping, *folding)
    job = replace(job, source=source, grouping=Grouping(source.key_names), declared={})
    keys, states = group_states(job)
    groups = np.zeros(len(states), np.int64)
    if len(keys) > 1:
        places, distinct = keying.rank(keys[:-1])
        groups = keying.locate(distinct, labels.keys)[places]
    sizes = np.bincount(groups)[groups]
    _check_count(sizes.max(initial=0))
    # Each fold takes every other fold of its group. A lone fold takes only an empty state.
    takers = np.repeat(np.arange(len(states)), sizes)
    givers = ranges(np.searchsorted(groups, groups), sizes)
    check_fits(len(takers) * states[:1].nbytes, "The folds' states", "Use fewer folds.")
    slots = assign_slots(takers, len(states))
    parts = empty(len(takers), *states.shape[1:])
    parts[slots.of_parts] = states[givers]
    parts[slots.of_parts[givers == takers]] = 0
    merged = merge_slots(parts, slots, job.design.n_columns, job.threads)
    n_targets = len(labels.targets)
    owners = (groups[:, None] * n_targets + np.arange(n_targets)).ravel()

    training, held_out = (
        job.models(own.reshape(len(owners), own.shape[2]), models.settings)
        for own in (merged, states)
    )
    return Folds(owners, training, held_out, job, keys)
