"""Prepared rows: chunks in which each group is one segment, to be read often and reweighted.

Groups that lie together are read in place, and stream from files. Other rows are sorted once, in
memory. Either way, a group's rows keep their input order.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import Rows, join_rows
from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Chunk, ChunkPlan, chunk_of_whole_groups
from fastols.engine.buffers import bounds_of, check_fits
from fastols.engine.progress import Progress
from fastols.errors import changed_data
from fastols.fitting.job import Job
from fastols.fitting.reducing import sum_by_key
from fastols_kernels.layout import Ints

_MEND = "Write the files in the order of the groups, or fit some of the groups at a time."


class Census(NamedTuple):
    """A job's groups, before their rows are read."""

    keys: list[pa.Array]  # distinct and in order; no columns if there is one group
    sizes: Ints  # the rows of each group, with those that will be dropped
    edges: Ints | None  # the rows where groups begin and end, if each group lies together


def take_census(job: Job) -> Census:
    """Count each group's rows, in a pass over the keys alone."""
    source, grouping = job.source, job.spec.grouping
    if not grouping.stored_names:
        n_rows = source.n_rows
        if n_rows is None:
            n_rows = sum(rows.n_rows for rows in source.read(job.inputs[:1], job.threads))
        n_groups = grouping.n_stacks or 1
        sizes = np.full(n_groups, n_rows // n_groups)
        keys = [pa.array(np.arange(n_groups))] if grouping.n_stacks else []
        return Census(keys, sizes, bounds_of(sizes))
    counted: list[tuple[list[pa.Array], Ints]] = []
    starts: list[Ints] | None = []
    n_rows, last = 0, None
    for rows in source.read(grouping.names, job.threads):
        places, keys = keying.rank_by_runs(grouping.keys_of(rows))
        counted.append((keys, np.bincount(places, minlength=len(keys[0]))))
        if sum(len(sizes) for _, sizes in counted) > 2 * len(counted[0][1]):
            counted = [sum_by_key(counted)]
        if rows.n_rows and starts is not None:
            changes = np.flatnonzero(np.diff(places, prepend=-1))
            goes_on = last is not None and keying.locate(last, keys)[0] == places[0]
            starts.append(n_rows + changes[int(goes_on) :])
            starts = starts if len(changes) == len(keys[0]) else None
            last = keying.take(keys, places[-1:])
        n_rows += rows.n_rows
    keys, totals = sum_by_key(counted)
    edges = np.concatenate([*(starts or ()), [n_rows]])
    return Census(keys, totals.astype(np.int64), edges if len(edges) == len(totals) + 1 else None)


def _plan(job: Job) -> ChunkPlan:
    return job.chunk_plan()._replace(is_shard=False)


def _check_memory(job: Job, n_rows: int) -> None:
    n_bytes = 8 * n_rows * (job.design.n_columns + len(job.design.targets))
    check_fits(n_bytes, f"Holding {n_rows:,} rows at once", _MEND)


def all_groups(
    job: Job, more: Sequence[str] = (), part_rows: int | None = None, cuts_groups: bool = False
) -> Chunk:
    """Give all the rows as one chunk. `part_rows` is about how many rows a task should have.

    With `cuts_groups` a group may go on from one part to the next, so that threads share it.
    """
    held: list[Rows] = []
    with Progress("Reading", job.source.n_rows, job.execution.progress) as progress:
        for rows in job.blocks(more):
            if not job.source.is_in_memory:
                _check_memory(job, job.source.n_rows or rows.first + rows.n_rows)
            held.append(rows)
            progress.advance(rows.n_rows)
    return chunk_of_whole_groups(join_rows(held), _plan(job), part_rows, cuts_groups)


def whole_groups(
    job: Job, more: Sequence[str] = (), part_rows: int | None = None, census: Census | None = None
) -> Iterator[Chunk]:
    """Give the rows in chunks of whole groups, as small as the order of the rows allows."""
    source, edges = job.source, None
    if job.spec.grouping.stored_names and not source.is_in_memory and not source.why_read_once:
        census = census or take_census(job)
        edges = census.edges
    if census is None or edges is None or len(edges) < 3:
        yield all_groups(job, more, part_rows)
        return
    _check_memory(job, int(census.sizes.max()))
    held: list[Rows] = []
    first = n_read = 0
    for block in job.blocks(more):
        held.append(block)
        n_read += block.n_rows
        stop = int(edges[np.searchsorted(edges, n_read, "right") - 1])
        if stop > first:
            rows = join_rows(held)
            held = [rows.take(slice(stop - first, rows.n_rows))]
            chunk = chunk_of_whole_groups(rows.take(slice(0, stop - first)), _plan(job), part_rows)
            _check_counted(chunk, census)
            first = stop
            yield chunk
            del rows, chunk
    if n_read != edges[-1]:
        raise changed_data()


def _check_counted(chunk: Chunk, census: Census) -> None:
    """Refuse a chunk whose groups are not whole, because the files changed after the census."""
    groups = keying.locate(chunk.keys, census.keys)[chunk.groups]
    sizes = np.concatenate([np.diff(part.bounds) for part in chunk.parts])
    if (groups < 0).any() or (census.sizes[groups] != sizes).any():
        raise changed_data()
