"""The first pass over the data, which gives each group's states."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.dask import DaskRunner
from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Chunk, Part, looks_scattered
from fastols.data.sources.base import Source, number_shards
from fastols.engine import workers
from fastols.engine.buffers import as_slice, check_fits, empty
from fastols.engine.factoring import factor_segments
from fastols.engine.merging import assign_slots, merge_slots
from fastols.engine.progress import Progress
from fastols.fitting.job import Job
from fastols_kernels.layout import Floats, Segments, state_size

_TASK_CELLS, _FEWEST_TARGETS = 2**21, 512
_SHARD_CELLS = 2**22
_FILE_CELLS = 2**17  # that could be read in the time that a file itself costs
_UNMERGED_BYTES = 2**25


class Groups(NamedTuple):
    """The states of some groups, shaped (groups, targets, state)."""

    keys: list[pa.Array]  # distinct and in order; no columns if there is one group
    states: Floats


def _cost(chunk: Chunk, job: Job) -> int:
    n_columns = job.design.n_columns
    return (chunk.n_rows + len(chunk.groups) * n_columns) * n_columns**2 * len(job.design.targets)


def _new_states(n_groups: int, job: Job) -> Floats:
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


def _factor_chunk(chunk: Chunk, job: Job, advance: Callable[[float], None]) -> Groups:
    n_columns, n_targets = job.design.n_columns, len(job.design.targets)
    slots = assign_slots(chunk.groups, chunk.n_groups)
    states = _new_states(len(chunk.groups), job)
    flat = states.reshape(-1, states.shape[2])

    def factor(task: tuple[Part, slice]) -> None:
        part, targets = task
        own_slots = slots.of_parts[part.segments]
        segments = Segments(
            part.bounds[:-1], part.bounds[1:], own_slots, targets.start, targets.stop, n_targets
        )
        numbers = part.numbers()
        factor_segments(numbers.columns, segments, flat)
        advance(numbers.columns.n_rows * (targets.stop - targets.start) / n_targets)

    tasks: list[tuple[Part, slice]] = []
    for part in chunk.parts:
        n_cells = int(part.bounds[-1]) + n_columns * (len(part.bounds) - 1) * n_columns
        spans = workers.spans(n_targets, max(_TASK_CELLS // n_cells, _FEWEST_TARGETS))
        tasks += itertools.product([part.shared(len(spans))], spans)
    workers.run(factor, tasks, job.threads, _cost(chunk, job))
    return Groups(chunk.keys, merge_slots(states, slots, n_columns, job.threads))


def merge_groups(pieces: Sequence[Groups], job: Job) -> Groups:
    """Join the groups of several blocks of rows, merging those that share a key."""
    if len(pieces) == 1:
        return pieces[0]
    groups = np.zeros(len(pieces), np.int64)
    keys: list[pa.Array] = []
    if pieces[0].keys:
        groups, keys = keying.rank(keying.concatenate([piece.keys for piece in pieces]))
    slots = assign_slots(groups, len(keys[0]) if keys else 1)
    states = _new_states(len(groups), job)
    ends = itertools.accumulate(len(piece.states) for piece in pieces)

    def place(item: tuple[Groups, int]) -> None:
        (_, own), end = item
        rows = slots.of_parts[end - len(own) : end]
        for span in (slice(1), slice(1, -1), slice(-1, None)):  # the ends may be spare slots
            states[as_slice(rows[span])] = own[span]

    threads = job.threads if states.nbytes > _UNMERGED_BYTES // 8 else 1
    workers.run(place, list(zip(pieces, ends, strict=True)), threads)
    return Groups(keys, merge_slots(states, slots, job.design.n_columns, job.threads))


def _shard_states(source: Source, job: Job, threads: int = 1) -> tuple[Groups, int]:
    groups, _, n_rows = gather_states(job.on_shard(source, threads))
    return groups, n_rows


def _merge_shards(pieces: Sequence[Any], job: Job) -> Groups:
    return merge_groups([Groups(*piece) for piece in pieces], job.on_shard(job.source))


def _gather_on_cluster(job: Job, cluster: DaskRunner) -> tuple[Groups, None, int]:
    shards = cluster.map(job.source, _shard_states, job)
    n_rows = sum(cluster.results(cluster.part(shards, 1)))
    pieces = cluster.merge_by_key(cluster.part(shards, 0), _merge_shards, job)
    states = _new_states(sum(len(own) for _, own in pieces), job)
    np.concatenate([own for _, own in pieces], out=states)
    keys = keying.concatenate([own for own, _ in pieces])
    return Groups(keys, states), None, n_rows


def _local_shards(job: Job) -> list[Source]:
    """Cut large files for the threads, unless their keys are shuffled: long sorts are quicker."""
    if not job.source.n_stored_rows:
        return []
    n_inputs = max(len(job.inputs), len(job.design.targets)) + 1  # a bundle has one name
    n_cells = job.source.n_stored_rows * n_inputs
    count = (n_cells + len(job.source.files) * _FILE_CELLS) // _SHARD_CELLS
    shards = (count > 1 and not job.source.needs_offset and job.source.shards(count)) or []
    if len(shards) > 1 and job.spec.grouping.names:
        keys = next(shards[0].read(job.spec.grouping.names, 1))
        if looks_scattered(keys, job.spec.grouping, job.design.n_columns):
            return []
    return shards


def _pieces(job: Job, progress: Progress) -> Iterator[tuple[Groups, Chunk | None, int]]:
    """Factor each chunk, or each shard of large files, which one thread then also decodes."""
    shards = _local_shards(job)
    if len(shards) < 2:
        for chunk in job.chunks():
            yield _factor_chunk(chunk, job, progress.advance), chunk, chunk.n_rows
            del chunk
        return
    number_shards(shards, [shard.n_rows or 0 for shard in shards])
    n_last = len(shards) % job.threads  # these share the threads that would be left idle
    inner = [1] * (len(shards) - n_last) + [-(-job.threads // max(n_last, 1))] * n_last
    tasks, size = list(zip(shards, inner, strict=True)), 3 * job.threads
    for wave in (tasks[first : first + size] for first in range(0, len(tasks), size)):
        results = workers.run(lambda own: _shard_states(own[0], job, own[1]), wave, job.threads)
        while results:
            groups, n_rows = results.pop(0)
            progress.advance(n_rows)
            yield groups, None, n_rows


def gather_states(job: Job) -> tuple[Groups, Chunk | None, int]:
    """Give every group's states, the chunk if there was only one, and the count of rows."""
    if job.execution.dask:
        return _gather_on_cluster(job, job.execution.dask)
    pieces: list[Groups] = []
    only_chunk, n_rows = None, 0
    with Progress("Fitting", job.source.n_rows, job.execution.progress) as progress:
        for groups, chunk, n_own in _pieces(job, progress):
            only_chunk = None if pieces or n_own < job.source.n_stored_rows else chunk
            n_rows += n_own
            pieces.append(groups)
            del groups, chunk
            # Merging when the states have doubled bounds both the memory and the total work.
            unmerged = sum(piece.states.nbytes for piece in pieces[1:])
            if unmerged > max(pieces[0].states.nbytes, _UNMERGED_BYTES):
                pieces = [merge_groups(pieces, job)]
    return merge_groups(pieces, job), only_chunk, n_rows


def group_states(job: Job) -> Groups:
    """Give every group's states."""
    return gather_states(job)[0]
