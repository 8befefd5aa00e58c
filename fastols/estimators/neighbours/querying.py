"""The tables that have a row for each query: predictions, and lists of neighbours."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.grouping.chunks import Chunk
from fastols.data.output import tables
from fastols.engine import workers
from fastols.engine.buffers import bounds_of, check_fits, empty, sizes_of
from fastols.engine.progress import Progress
from fastols.estimators.neighbours.index import Index, Points
from fastols.estimators.neighbours.training import Training
from fastols.fitting.estimates import quietly
from fastols.fitting.gathering import gather
from fastols.fitting.job import Job
from fastols.fitting.passes import groups_of
from fastols.inference.response import Logarithm
from fastols.inference.rowwise import kept_columns, prefixes
from fastols_kernels.layout import Flags, Floats, Ints

_WAVE_CELLS = 2**23


class Trained(NamedTuple):
    """All that it takes to answer queries."""

    training: Training
    indexes: Sequence[Index]
    ks: Ints  # for each group and target; 0 where the model has no answers
    undone: Sequence[Logarithm | None] = ()  # the logarithms that the targets are rid of


def _absent_levels(job: Job, trained: Trained, index: Index) -> dict[int, Flags]:
    """For each dimension of a factor, mark the groups that lack its level, if any do."""
    members, absent = index.members, {}
    for dim in job.design.factor_columns[1:].nonzero()[0].tolist():
        has_level = trained.training.coordinates[dim, members.rows] != 0
        is_absent = sizes_of(members.kept(has_level).bounds) == 0
        if is_absent.any():
            absent[dim] = is_absent
    return absent


def _chunks(
    job: Job, trained: Trained, more: Sequence[str] = ()
) -> Iterator[tuple[Chunk, Iterator[tuple[int, Points, Ints]]]]:
    """Give each chunk with its queries: an index's number, points, and their input places."""
    training, n_dims = trained.training, job.design.n_columns - 2
    absent = [_absent_levels(job, trained, index) for index in trained.indexes]

    def waves(chunk: Chunk, progress: Progress) -> Iterator[tuple[int, Points, Ints]]:
        owners = groups_of(chunk, job.spec.grouping.names, training.keys)[chunk.groups]
        order, sizes = chunk.order(), np.array([part.bounds[-1] for part in chunk.parts])
        for span in workers.balanced_spans(sizes, _WAVE_CELLS // (n_dims + 4)):
            parts = chunk.parts[span]
            wanted = slice(1, n_dims + 1 + bool(job.design.factors))
            matrix, is_finite = gather(parts, training.origin.shifts, wanted, job.threads)
            groups = np.repeat(
                owners[parts[0].first_segment : parts[-1].segments.stop],
                np.concatenate([sizes_of(part.bounds) for part in parts]),
            )
            if not is_finite:  # the target stands in for a null or an unknown level
                groups[np.isnan(matrix[-1])] = -1
            for number, absent_levels in enumerate(absent):
                known = groups
                for dim, is_absent in absent_levels.items():
                    known = np.where(is_absent[groups] & (matrix[dim] != 0), -1, known)
                points = Points(matrix[:n_dims], np.arange(len(known)), known)
                yield number, points, order[parts[0].first_row : parts[-1].span.stop]
            progress.advance(len(groups))

    with Progress("Searching", job.source.n_rows, job.execution.progress and None) as progress:
        for chunk in job.chunks(more):
            yield chunk, waves(chunk, progress)


@quietly
def _add_offset(offset: Floats, undone: Sequence[Logarithm | None], out: Floats) -> None:
    """Move the predictions. An offset to a logarithm multiplies its target, and so the spread."""
    offset = np.where(np.isfinite(offset), offset, np.nan)
    for results, logarithm in itertools.zip_longest(out.transpose(1, 0, 2), undone):
        if logarithm:
            results *= np.exp(logarithm.rate * offset)
            results[0] += logarithm.constant * np.expm1(logarithm.rate * offset)
        else:
            results[0] += offset


def predictions(
    job: Job, trained: Trained, with_spread: bool = False, keep: Sequence[str] = ()
) -> Iterator[pa.Table]:
    """Give the predictions for a job's rows, a chunk at a time."""
    names = ["prediction", "spread"][: 1 + with_spread]

    def write(out: Floats, targets: Ints, places: Ints, numbers: Ints, *results: Floats) -> None:
        for result, values in zip(out, results, strict=False):
            for target, row in zip(targets, values, strict=True):
                result[target][places[numbers]] = row[0]

    ks_of_indexes = [trained.ks[:, index.sample.targets] for index in trained.indexes]
    for chunk, waves in _chunks(job, trained, keep):
        out = empty(len(names), len(job.design.targets), chunk.n_rows)
        out.fill(np.nan)
        for number, points, places in waves:
            index, ks = trained.indexes[number], ks_of_indexes[number]
            consume = functools.partial(write, out, index.sample.targets, places)
            index.predict(points, ks.max(axis=1), ks.reshape(-1, 1), consume, with_spread)
        if job.design.offsets:
            _add_offset(job.design.offset(chunk.rows), trained.undone, out)
        yield tables.row_table(
            [*keep, *(prefix + name for prefix in prefixes(job) for name in names)],
            kept_columns(chunk.rows, keep)
            + [tables.floats(values) for target in out.transpose(1, 0, 2) for values in target],
        )


def _lists(rows: Ints, distances: Floats, input_rows: Ints) -> list[pa.Array]:
    is_listed = rows >= 0
    counts = np.count_nonzero(is_listed, axis=1)
    offsets, is_null = bounds_of(counts), tables.booleans(counts == 0)
    return [
        pa.LargeListArray.from_arrays(tables.integers(offsets), values, mask=is_null)
        for values in (
            tables.integers(input_rows[rows[is_listed]]),
            tables.floats(distances[is_listed]),
        )
    ]


def neighbour_lists(job: Job, trained: Trained) -> Iterator[pa.Table]:
    """Give the nearest rows to each of a job's rows, a chunk at a time."""
    # Targets that share an index and their ks share their lists too.
    kinds = {
        target: (number, trained.ks[:, target].tobytes())
        for number, index in enumerate(trained.indexes)
        for target in index.sample.targets
    }
    askers = list(dict.fromkeys(kinds.values()))
    listers = [trained.indexes[number].lister(np.frombuffer(ks, np.int64)) for number, ks in askers]
    largest = int(sizes_of(trained.training.members.bounds).max(initial=0))
    width = min(int(trained.ks.max(initial=0)), largest)
    for chunk, waves in _chunks(job, trained):
        shape = len(askers), chunk.n_rows, width
        check_fits(40 * shape[0] * shape[1] * width, f"{width:,} neighbours of {shape[1]:,} rows")
        rows, distances = empty(*shape, dtype=np.int64), empty(*shape)
        rows.fill(-1)
        for number, points, places in waves:
            for asker, (index_number, _) in enumerate(askers):
                if index_number == number:
                    listers[asker](points, places, rows[asker], distances[asker])
        lists = [
            _lists(*pair, trained.training.input_rows) for pair in zip(rows, distances, strict=True)
        ]
        yield tables.row_table(
            [prefix + name for prefix in prefixes(job) for name in ("rows", "distances")],
            [column for target in sorted(kinds) for column in lists[askers.index(kinds[target])]],
        )
