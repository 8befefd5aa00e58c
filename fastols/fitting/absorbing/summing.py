"""The pass that sums each column by level."""

import functools
from collections.abc import Sequence

import numpy as np

from fastols.data.grouping.chunks import Chunk, Grouping
from fastols.engine import workers
from fastols.engine.panels.tables import LevelSums
from fastols.errors import changed_data
from fastols.fitting.absorbing.within import WithinJob
from fastols.fitting.job import Job
from fastols.fitting.reducing import reduce_chunks
from fastols_kernels.layout import Flags
from fastols_kernels.simd.primitives import LANES

_MOST_TASKS = 16
_ROWS_PER_LEVEL = 4  # in a task, to repay clearing and adding its sums


def _sum_chunk(chunk: Chunk, job: Job, is_kept: Flags) -> list[LevelSums]:
    assert isinstance(job, WithinJob)
    levels, projection = job.levels, job.explained.projection

    def sum_parts(span: slice) -> LevelSums:
        pieces = [chunk.rows.take(part.span) for part in chunk.parts[span]]
        codes = [levels.codes_in(rows) for rows in pieces]
        starts = np.min([piece.min(axis=1) for piece in codes], axis=0).astype(np.int64)
        stops = np.max([piece.max(axis=1) for piece in codes], axis=0).astype(np.int64) + 1
        if stops.max() > levels.n_levels:
            raise changed_data()
        starts = np.append(starts, levels.groups[starts[0]])
        stops = np.append(stops, levels.groups[stops[0] - 1] + 1)
        sums = LevelSums.cleared(starts, stops, projection.layers.shape[1] * LANES)
        for rows, piece in zip(pieces, codes, strict=True):
            numbers = job.raw_numbers(rows)
            projection.add_residuals(numbers.columns, piece, is_kept, levels.groups, sums)
        return sums

    if not chunk.n_rows:
        return []
    n_tasks = min(chunk.n_rows // (_ROWS_PER_LEVEL * levels.n_levels + 1), _MOST_TASKS)
    spans = workers.spans(len(chunk.parts), -(-len(chunk.parts) // max(n_tasks, 2)))
    return workers.run(sum_parts, spans, job.threads)


def _merge_sums(pieces: Sequence[list[LevelSums]], job: Job) -> list[LevelSums]:
    found = [sums for piece in pieces for sums in piece]
    if not found:
        return []
    starts = np.min([sums.starts for sums in found], axis=0)
    stops = np.max([sums.stops for sums in found], axis=0)
    total = LevelSums.cleared(starts, stops, len(found[0].table) * LANES)
    for sums in found:
        total.add(sums)
    return [total]


def sum_residuals(job: WithinJob, is_kept: Flags) -> LevelSums:
    """Sum what the job's projection leaves of each column, over the rows of the kept levels."""
    of_chunk = functools.partial(_sum_chunk, is_kept=is_kept)
    ungrouped = job.with_spec(grouping=Grouping())
    pieces, _, _ = reduce_chunks(ungrouped, "Absorbing", of_chunk, _merge_sums)
    levels, n_columns = job.levels, job.explained.projection.layers.shape[1] * LANES
    starts = np.append(levels.starts[:, 0], 0)
    total = LevelSums.cleared(starts, np.append(levels.starts[:, -1], levels.n_groups), n_columns)
    for piece in pieces:
        total.add(piece)
    return total
