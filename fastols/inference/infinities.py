"""Finds the columns whose infinities left models without estimates."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastols.engine.whitening import shifted_factors
from fastols.errors import DataError
from fastols.fitting.analysis import Analysis
from fastols.fitting.gathering import copy_columns
from fastols.fitting.job import Job
from fastols.fitting.models import STATUSES
from fastols.fitting.reducing import runner_of
from fastols_kernels.layout import Flags

_CHUNK_CELLS = 2**20


def _in_chunks(job: Job) -> Iterator[Flags]:
    n_shared = job.design.n_columns - 1  # the weights and the predictors
    for rows in job.blocks():
        for span in rows.cut(max(_CHUNK_CELLS // (n_shared + len(job.design.targets)), 1)):
            numbers = job.numbers(rows.take(span))
            values = np.empty((len(numbers.columns.layout), numbers.columns.n_rows))
            copy_columns(numbers.columns, np.zeros(len(values)), values)
            is_known = ~np.isnan(values)
            # An infinity in a dropped row does no harm.
            is_used = is_known[:n_shared].all(axis=0) & is_known[n_shared:].any(axis=0)
            yield (np.isinf(values) & is_used & (values[0] > 0)).any(axis=1)


def _in_rows(job: Job) -> list[Flags]:
    return list(_in_chunks(job))


def _in_states(analysis: Analysis) -> Flags:
    """Read the culprits from the columns' sums, in the first row of each failed model's factor."""
    job, models, _ = analysis
    failed = np.flatnonzero(models.status == STATUSES.index("non_finite"))
    is_infinite = ~np.isfinite(
        shifted_factors(models.states[failed], job.design.n_columns)[:, 0, 1:]
    )
    # Merging states spreads an infinity to every column, and then shows nothing.
    is_infinite[is_infinite.all(axis=1)] = False
    of_targets = np.zeros(len(job.design.targets), bool)
    of_targets[failed[is_infinite[:, -1]] % len(of_targets)] = True
    return np.concatenate([[False], is_infinite[:, :-1].any(axis=0), of_targets])


def infinite_columns(analysis: Analysis, may_read: bool) -> list[str]:
    """Name the weights, terms and targets that are infinite in a usable row, as far as is known."""
    job, design = analysis.job, analysis.job.design
    is_infinite: Any = _in_states(analysis)
    if may_read and not job.source.why_read_once:
        with contextlib.suppress(DataError):  # the summary's checks will say what is wrong
            shards = runner_of(job).map(job, _in_rows).gather()
            if chunks := [chunk for shard in shards for chunk in shard]:
                is_infinite = np.any(chunks, axis=0)
    offsets = "".join(f" - {atom.name}" for atom in design.offsets)
    targets = [target + offsets for target in design.targets]
    names = [str(job.spec.weights), *design.terms[design.intercept :], *targets]
    return [names[place] for place in np.flatnonzero(is_infinite)]
