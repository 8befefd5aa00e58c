"""Fits models that are small enough to take all their steps while their rows are in the cache.

A group that lies in one segment is fitted where it is. The rows of the others are first copied
together, as many groups at a time as a fixed amount of memory holds.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastols.data.columns.numbers import describe
from fastols.data.grouping.chunks import Chunk
from fastols.engine import reweighting, workers
from fastols.engine.buffers import bounds_of, empty, ranges, sizes_of, some_rows
from fastols.engine.machine import usable_memory
from fastols.errors import changed_data
from fastols.fitting.gathering import copy_columns
from fastols.fitting.job import Job
from fastols.fitting.passes import Visit
from fastols.fitting.reducing import reduce_chunks
from fastols.fitting.reweighting.job import Extras, ReweightedJob
from fastols.fitting.reweighting.outcomes import Outcomes, Start, numbered
from fastols_kernels.layout import (
    KIND,
    SHIFT,
    Columns,
    Flags,
    Floats,
    Ints,
    Segments,
)
from fastols_kernels.simd.memory import ONES

COPIED_CELLS = 2**24  # at a time, from files
_MOST_BATCHES = 32  # beyond this, batches grow with the data, since each costs a pass
_TASK_CELLS = 2**17
_FEW_SEGMENTS = 4
_STEP_COST = 64  # multiply-adds for each cell, over all of a model's steps


class Copied(NamedTuple):
    """The rows of some segments."""

    models: Ints
    lengths: Ints
    values: Floats  # a row each for the weights, the predictors, the target, and any extras


class _Found(NamedTuple):
    fitted: list[tuple[Ints, Outcomes]]
    copied: list[Copied]


def _merge(pieces: Sequence[_Found], _: Job) -> _Found:
    return _Found(
        *([item for piece in lists for item in piece] for lists in zip(*pieces, strict=True))
    )


def _origin(start: Start) -> Floats:
    """Give what to subtract from each column as it is copied, so that times keep their digits."""
    models, origin = start.models, np.zeros(start.n_columns)
    if models.settings.intercept:
        shifts = models.states[models.n.argmax(), SHIFT + 1 : SHIFT + start.n_columns - 1]
        is_long = (models.settings.precision[1:-1] == 0) & (abs(shifts) > 2**30)
        origin[1:-1] = np.where(is_long, shifts, 0)
    return origin


def copy_rows(
    start: Start, columns: Columns, extras: Extras | None, visit: Visit, wanted: Flags
) -> Copied:
    """Copy the wanted segments of a task."""
    bounds, n_columns = visit.part.bounds, start.n_columns
    starts, lengths = bounds[:-1][wanted], sizes_of(bounds)[wanted]
    first = int(columns.layout[0, KIND] == ONES)  # absent weights lie nowhere
    layout = columns.layout[[*range(first, n_columns - 1), n_columns - 1 + visit.target]]
    origin, values = _origin(start)[first:], empty(n_columns + 2 * bool(extras), lengths.sum())
    values[0] = 1
    if len(starts) <= _FEW_SEGMENTS:
        for row, length, at in zip(
            starts.tolist(), lengths.tolist(), bounds_of(lengths).tolist(), strict=False
        ):
            run = some_rows(Columns(layout, columns.n_rows), row, row + length)
            copy_columns(run, origin, values[first:n_columns], at)
    else:
        whole = empty(len(layout), columns.n_rows)
        copy_columns(Columns(layout, columns.n_rows), origin, whole)
        whole.take(ranges(starts, lengths), 1, values[first:n_columns], "clip")
    if extras:
        values[n_columns:] = [extra[visit.part.span][ranges(starts, lengths)] for extra in extras]
    return Copied(visit.models[wanted], lengths, values)


def _visit_chunk(
    start: Start, slots: Ints, may_copy: bool, chunk: Chunk, job: ReweightedJob
) -> _Found:
    extras, n_targets = job.extras(chunk), len(job.design.targets)

    def visit_part(visit: Visit) -> _Found:
        part, found = visit.part, _Found([], [])
        numbers, has_model = part.numbers(), visit.models >= 0
        is_whole = has_model & (sizes_of(part.bounds) == start.group_sizes(visit.models))
        if len(models := visit.models[is_whole]):
            others = extras.numbers(part.span) if extras else numbers
            edges = part.bounds[:-1][is_whole], part.bounds[1:][is_whole]
            segments = Segments(*edges, models, visit.target, visit.target + 1, n_targets)
            tables = start.tables(models)
            reweighting.fit_segments(
                numbers.columns, others.columns, segments, start.settings, tables
            )
            found.fitted.append((models, Outcomes.of(tables)))
        if may_copy and np.count_nonzero(is_split := has_model ^ is_whole):
            found.copied.append(copy_rows(start, numbers.columns, extras, visit, is_split))
        return found

    cost = chunk.n_rows * n_targets * start.n_columns * _STEP_COST
    visits = start.visits(chunk, job, slots)
    return _merge([_Found([], []), *workers.run(visit_part, visits, job.threads, cost)], job)


def _fit_copies(start: Start, job: Job, copies: list[Copied], out: Outcomes) -> Ints:
    """Put each model's segments together in their order, and fit it. Give the models."""
    owners = np.concatenate([copy.models for copy in copies])
    lengths = np.concatenate([copy.lengths for copy in copies])
    order = np.argsort(owners, kind="stable")
    places = np.empty_like(order)
    places[order] = bounds_of(lengths[order])[:-1]
    values, n_placed = empty(len(copies[0].values), lengths.sum()), len(owners)
    while copies:
        copy = copies.pop()
        n_placed -= len(copy.models)
        at = places[n_placed : n_placed + len(copy.models)]
        if len(at) <= _FEW_SEGMENTS:
            pieces = np.split(copy.values, np.cumsum(copy.lengths[:-1]), axis=1)
            for first, piece in zip(at, pieces, strict=True):
                values[:, first : first + piece.shape[1]] = piece
        else:
            values[:, ranges(at, copy.lengths)] = copy.values
    firsts = np.flatnonzero(np.diff(owners[order], prepend=-1))
    models, sizes = owners[order[firsts]], np.add.reduceat(lengths[order], firsts)
    if (sizes != start.group_sizes(models)).any():
        raise changed_data()
    n_columns, bounds, origin = start.n_columns, bounds_of(sizes), _origin(start)
    weights = None if job.spec.weights is None else values[0]
    numbers = describe(weights, [values[1:n_columns].T], values.shape[1])
    extras = describe(None, list(values[n_columns:]), values.shape[1])

    def fit_span(span: slice) -> None:
        tables = start.tables(models[span])
        tables.whiteners[:, :n_columns] -= origin  # a whitener begins with its shifts
        segments = Segments(bounds[:-1][span], bounds[1:][span], models[span], 0, 1, 1)
        reweighting.fit_segments(numbers.columns, extras.columns, segments, start.settings, tables)
        tables.whiteners[:, :n_columns] += origin
        out.fill(models[span], Outcomes.of(tables))

    spans = workers.balanced_spans(sizes * n_columns, _TASK_CELLS)
    workers.run(fit_span, spans, job.threads, values.size * _STEP_COST)
    return models


def fit_in_cache(
    start: Start, job: ReweightedJob, is_chosen: Flags, at_hand: Chunk | None, out: Outcomes
) -> None:
    """Fit the chosen models, into their rows of `out`."""
    is_left, cells = is_chosen.copy(), start.group_sizes().astype(np.int64) * start.n_columns
    n_cells = int(cells[is_chosen].sum())
    budget = max(COPIED_CELLS, min(n_cells // _MOST_BATCHES, usable_memory() // 256))
    if job.source.is_in_memory:
        budget = max(budget, usable_memory() // 256)

    def make_pass(is_wanted: Flags, may_copy: bool) -> None:
        of_chunk = functools.partial(_visit_chunk, start, numbered(is_wanted), may_copy)
        found, _, _ = reduce_chunks(job, "Reweighting", of_chunk, _merge, at_hand=at_hand)
        while found.fitted:
            models, outcomes = found.fitted.pop()
            out.fill(models, outcomes)
            is_left[models] = False
        if found.copied:
            is_left[_fit_copies(start, job, found.copied, out)] = False

    make_pass(is_chosen, n_cells <= budget)
    left = np.flatnonzero(is_left)
    for span in workers.balanced_spans(cells[left], int(budget)):
        is_wanted = np.zeros_like(is_left)
        is_wanted[left[span]] = True
        make_pass(is_wanted, True)
    if is_left.any():
        raise changed_data()
