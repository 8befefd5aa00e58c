"""The one pass: map a function over a job's chunks and merge its results, on threads or on Dask.

What is merged with what depends on the data alone, never on the number of threads.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastols.data.columns.numbers import Numbers
from fastols.data.dask import Keyed
from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Chunk, Part, looks_scattered
from fastols.data.runners import Runner
from fastols.data.sources.base import Source, number_shards
from fastols.engine import workers
from fastols.engine.progress import Progress
from fastols.fitting.job import Job

Value = TypeVar("Value")

_SHARD_CELLS = 2**22
_FILE_CELLS = 2**17  # that could be read in the time that a file itself costs
_UNMERGED_BYTES = 2**25


class _Reduction(NamedTuple):
    label: str
    of_chunk: Callable[[Chunk, Job], Any]
    merge: Callable[[Sequence[Any], Job], Any]
    more: Sequence[str]
    is_first_pass: bool


def runner_of(job: Job) -> Runner:
    """Give what runs functions on the shards of a job's rows."""
    return Runner(job.source, job.execution.dask)


def _bytes_of(value: Any) -> int:
    """Count the bytes of the arrays in a result."""
    if hasattr(value, "nbytes"):
        return int(value.nbytes)
    if not isinstance(value, tuple | list):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return sum(map(_bytes_of, value))


def _local_shards(job: Job) -> list[Source]:
    """Cut large files for the threads, unless their keys are shuffled: long sorts are quicker."""
    if not job.source.n_stored_rows:
        return []
    n_inputs = max(len(job.inputs), len(job.design.targets)) + 1  # a bundle has one name
    n_cells = job.source.n_stored_rows * n_inputs
    count = (n_cells + job.source.n_lone_files * _FILE_CELLS) // _SHARD_CELLS
    count -= count % 4 if count > 8 else 0  # so that the last ones seldom leave threads idle
    shards = (count > 1 and not job.source.needs_offset and job.source.shards(count)) or []
    if len(shards) > 1 and job.spec.grouping.names:
        keys = next(shards[0].preview(job.spec.grouping.names))
        if looks_scattered(keys, job.spec.grouping, job.design.n_columns):
            return []
    return shards


def _map_chunk(chunk: Chunk, job: Job, reduction: _Reduction, progress: Progress) -> Any:
    """Give a chunk's result. One chunk may be all the data, so its rows count part by part."""
    if job.execution.progress is False or len(chunk.parts) < 2:
        value = reduction.of_chunk(chunk, job)
        progress.advance(chunk.n_rows)
        return value
    uncounted = {part.first_row: int(part.bounds[-1]) for part in chunk.parts}

    def counting(part: Part) -> Part:
        def load() -> Numbers:
            progress.advance(uncounted.pop(part.first_row, 0))
            return part.numbers()

        return Part(load, *part[1:])

    value = reduction.of_chunk(chunk._replace(parts=list(map(counting, chunk.parts))), job)
    progress.advance(sum(uncounted.values()))
    return value


def _pieces(
    job: Job, reduction: _Reduction, progress: Progress
) -> Iterator[tuple[Any, Chunk | None, int]]:
    """Map each chunk, or each shard of large files, which one thread then also decodes."""
    shards = _local_shards(job)
    if len(shards) < 2:
        for chunk in job.chunks(reduction.more):
            yield _map_chunk(chunk, job, reduction, progress), chunk, chunk.n_rows
            del chunk
        return
    number_shards(shards, [shard.n_rows or 0 for shard in shards])
    n_last = len(shards) % job.threads  # these share the threads that would be left idle
    inner = [1] * (len(shards) - n_last) + [-(-job.threads // max(n_last, 1))] * n_last
    jobs = list(map(job.on_shard, shards, inner))
    for values, _, n_rows in workers.stream(partial(_map_shard, reduction), jobs, job.threads):
        progress.advance(n_rows)
        while values:
            yield values.pop(0), None, 0 if values else n_rows


def _map_shard(reduction: _Reduction, job: Job) -> tuple[list[Any], Chunk | None, int]:
    """Give results that are merged only as far as memory requires."""
    pieces: list[Any] = []
    only_chunk, n_rows, merged_bytes, unmerged_bytes = None, 0, 0, 0
    wanted = job.execution.progress if reduction.is_first_pass else job.execution.progress and None
    with Progress(reduction.label, job.source.n_rows, wanted) as progress:
        for value, chunk, n_new in _pieces(job, reduction, progress):
            is_all = not (pieces or job.source.is_shard or n_new < job.source.n_stored_rows)
            only_chunk, n_rows = chunk if is_all else None, n_rows + n_new
            pieces.append(value)
            del value, chunk
            if len(pieces) == 1:
                continue
            # Merging when the results have doubled bounds both the memory and the total work.
            merged_bytes = merged_bytes or _bytes_of(pieces[0])
            unmerged_bytes += _bytes_of(pieces[-1])
            if unmerged_bytes > max(merged_bytes, _UNMERGED_BYTES):
                pieces, merged_bytes, unmerged_bytes = [reduction.merge(pieces, job)], 0, 0
    return pieces, only_chunk, n_rows


def _reduce_shard(job: Job, reduction: _Reduction) -> tuple[Any, Chunk | None, int]:
    pieces, only_chunk, n_rows = _map_shard(reduction, job)
    return pieces[0] if len(pieces) == 1 else reduction.merge(pieces, job), only_chunk, n_rows


def reduce_chunks(
    job: Job,
    label: str,
    of_chunk: Callable[[Chunk, Job], Value],
    merge: Callable[[Sequence[Value], Job], Value],
    *,
    at_hand: Chunk | None = None,
    more: Sequence[str] = (),
    by_key: bool = False,
    is_first_pass: bool = False,
) -> tuple[Value, Chunk | None, int]:
    """Give the merged results of all chunks, the chunk if there was only one, and the row count.

    Both functions must pickle, and may run on several threads at once. `merge` gets its pieces
    in row order. A chunk `at_hand` holds all the rows, which are then not read again. `more`
    names columns to read beside the model's. With `by_key` the results are `Keyed`, and Dask
    merges them on its workers. Only a first pass shows its progress however brief it is.
    """
    if at_hand:
        return of_chunk(at_hand, job), at_hand, at_hand.n_rows
    runner, reduction = runner_of(job), _Reduction(label, of_chunk, merge, more, is_first_pass)
    if runner.is_local:
        return _reduce_shard(job, reduction)
    shards = runner.map(job, _reduce_shard, reduction)
    n_rows, values = sum(shards.part(2).gather()), shards.part(0)
    pieces = values.merge_by_key(merge, job.on_shard(job.source)) if by_key else values.gather()
    return pieces[0] if len(pieces) == 1 else merge(pieces, job), None, n_rows


def sum_by_key(pieces: Sequence[Keyed], job: Job | None = None) -> Keyed:
    """Add up the rows of values that share a key. With no key columns, each piece has one row."""
    values = np.concatenate([values for _, values in pieces])
    if not pieces[0][0]:
        return [], values.sum(axis=0, keepdims=True)
    places, keys = keying.rank(keying.concatenate([keys for keys, _ in pieces]))
    totals = np.zeros((len(keys[0]), *values.shape[1:]), values.dtype)
    np.add.at(totals, places, values)
    return keys, totals
