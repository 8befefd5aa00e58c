"""The first pass over the data, which gives each group's states."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Chunk, Part
from fastols.engine import workers
from fastols.engine.buffers import as_slice, check_fits, empty
from fastols.engine.factoring import factor_segments
from fastols.engine.merging import assign_slots, merge_slots
from fastols.fitting.job import Job
from fastols.fitting.reducing import reduce_chunks
from fastols_kernels.layout import Floats, Segments, state_size

_TASK_CELLS, _FEWEST_TARGETS = 2**21, 512
_THREADED_BYTES = 2**22


class Groups(NamedTuple):
    """The states of some groups, shaped (groups, targets, state)."""

    keys: list[pa.Array]  # distinct and in order; no columns if there is one group
    states: Floats


def _cost(chunk: Chunk, job: Job) -> int:
    n_columns = job.design.n_columns
    return (chunk.n_rows + len(chunk.groups) * n_columns) * n_columns**2 * len(job.design.targets)


def new_states(n_groups: int, job: Job) -> Floats:
    """Allocate the states of some groups, or refuse if they cannot fit in memory."""
    design = job.design
    shape = n_groups, len(design.targets), state_size(design.n_columns)
    if 8 * math.prod(shape) > 2**30:
        widest = max(design.effects, key=lambda effect: len(effect.places), default=None)
        mend = (
            f"Use fewer groups, or fewer columns: {widest.name} has {len(widest.places):,}."
            if widest
            else "Use fewer groups."
        )
        check_fits(
            8 * math.prod(shape),
            f"{n_groups * shape[1]:,} models of {len(design.terms):,} terms",
            mend,
        )
    return empty(*shape)


def factor_chunk(chunk: Chunk, job: Job) -> Groups:
    """Give the states of a chunk's groups."""
    n_columns, n_targets = job.design.n_columns, len(job.design.targets)
    slots = assign_slots(chunk.groups, chunk.n_groups)
    states = new_states(len(chunk.groups), job)
    flat = states.reshape(-1, states.shape[2])

    def factor(task: tuple[Part, slice]) -> None:
        part, targets = task
        part_slots = slots.of_parts[part.segments]
        segments = Segments(
            part.bounds[:-1], part.bounds[1:], part_slots, targets.start, targets.stop, n_targets
        )
        numbers = part.numbers()
        factor_segments(numbers.columns, segments, flat)

    tasks: list[tuple[Part, slice]] = []
    for part in chunk.parts:
        n_cells = int(part.bounds[-1]) + n_columns * (len(part.bounds) - 1) * n_columns
        spans = workers.spans(n_targets, max(_TASK_CELLS // n_cells, _FEWEST_TARGETS))
        tasks += itertools.product([part.shared(len(spans))], spans)
    workers.run(factor, tasks, job.threads, _cost(chunk, job))
    return Groups(chunk.keys, merge_slots(states, slots, n_columns, job.threads))


def merge_groups(pieces: Sequence[Groups], job: Job, is_checked: bool = True) -> Groups:
    """Join the groups of several blocks of rows, merging those that share a key.

    Keys that have changed type may have lost their order, so it `is_checked`.
    """
    pieces = list(map(Groups._make, pieces))  # Dask gives plain pairs
    if len(pieces) == 1:
        return pieces[0]
    groups = np.zeros(len(pieces), np.int64)
    keys: list[pa.Array] = []
    if pieces[0].keys:
        of_pieces = [piece.keys for piece in pieces]
        if not is_checked or all(map(keying.is_rising, of_pieces)):
            groups, keys = keying.rank_pieces(of_pieces, job.threads)
        else:
            groups, keys = keying.rank(keying.concatenate(of_pieces))
    slots = assign_slots(groups, len(keys[0]) if keys else 1)
    states = new_states(len(groups), job)
    ends = itertools.accumulate(len(piece.states) for piece in pieces)

    def place(item: tuple[Groups, int]) -> None:
        (_, piece), end = item
        rows = slots.of_parts[end - len(piece) : end]
        for span in (slice(1), slice(1, -1), slice(-1, None)):  # the ends may be spare slots
            states[as_slice(rows[span])] = piece[span]

    threads = job.threads if states.nbytes > _THREADED_BYTES else 1
    workers.run(place, list(zip(pieces, ends, strict=True)), threads)
    return Groups(keys, merge_slots(states, slots, job.design.n_columns, job.threads))


def gather_states(job: Job) -> tuple[Groups, Chunk | None, int]:
    """Give every group's states, the chunk if there was only one, and the count of rows."""
    merge = functools.partial(merge_groups, is_checked=False)
    return reduce_chunks(job, "Fitting", factor_chunk, merge, by_key=True, is_first_pass=True)


def group_states(job: Job) -> Groups:
    """Give every group's states."""
    return gather_states(job)[0]
