"""The first pass, which finds the levels and the cells. A cell is rows that share every level."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Chunk, Grouping, Part
from fastols.engine import workers
from fastols.engine.buffers import empty
from fastols.engine.panels.linking import ONES, distinct_cells, recoded, totals_by_code
from fastols.engine.panels.tables import mark_usable
from fastols.fitting.absorbing.levels import THREADED_ROWS, Keys, number_levels
from fastols.fitting.gathering import choose_origin
from fastols.fitting.job import Job
from fastols.fitting.reducing import reduce_chunks
from fastols_kernels.layout import Flags, Floats, Ints
from fastols_kernels.linear.regroup import Codes

_LARGE_SHIFT = 2**30


class Coding(NamedTuple):
    """An effect or a clustering. Cell `i` has the key at `places[codes[i]]`."""

    codes: Codes
    places: Ints
    keys: Keys  # those of all the rows, usable or not


class Cells(NamedTuple):
    """Some rows in brief. In memory, each row stays a cell."""

    codings: list[Coding]
    weights: Floats  # or `ONES`
    counts: Floats  # of rows, or the sum of their frequency weights; or `ONES`
    is_usable: Flags | None  # for each row, if the cells are the rows
    are_targets_alike: bool  # they have nulls in the same rows
    shifts: Floats | None  # for the predictors and the targets, if there are rows


def _distinct(cells: Cells) -> Cells:
    """Join the usable cells that share their levels."""
    kept = slice(None) if cells.is_usable is None or cells.is_usable.all() else cells.is_usable
    codes = [coding.codes[kept] for coding in cells.codings]
    joint, examples = distinct_cells(codes)
    weights, counts = (
        totals_by_code(joint[None], values[kept] if len(values) else ONES, len(examples))
        for values in (cells.weights, cells.counts)
    )
    codings = [
        coding._replace(codes=column[examples])
        for coding, column in zip(cells.codings, codes, strict=True)
    ]
    return cells._replace(codings=codings, weights=weights, counts=counts, is_usable=None)


def _shifts(chunk: Chunk, job: Job) -> Floats | None:
    """Shift times and huge integers, which would lose digits as floats."""
    if not chunk.n_rows:
        return None
    shifts, is_rounded = choose_origin(job, chunk.rows)
    return np.where((is_rounded > 0) | (abs(shifts) > _LARGE_SHIFT), shifts, 0)[1:]


def _cells_of(chunk: Chunk, job: Job, grouping: Grouping, coded: list[tuple[str, ...]]) -> Cells:
    is_usable = empty(chunk.n_rows, dtype=bool)
    weights = ONES if job.spec.weights is None else empty(chunk.n_rows)

    def mark(part: Part) -> bool:
        numbers, n_targets = part.numbers(), len(job.design.targets)
        return mark_usable(numbers.columns, n_targets, is_usable[part.span], weights[part.span])

    tasks: list[Callable[[], Any]] = [
        functools.partial(number_levels, chunk.rows, grouping, names) for names in coded
    ]
    tasks += [functools.partial(mark, part) for part in chunk.parts if chunk.n_rows]
    results = workers.run(
        lambda task: task(),
        tasks,
        job.threads if chunk.n_rows > THREADED_ROWS else 1,
    )
    cells = Cells(
        [Coding(*numbered) for numbered in results[: len(coded)]],
        weights,
        weights if job.spec.frequency else ONES,
        is_usable,
        all(results[len(coded) :]),
        _shifts(chunk, job),
    )
    return cells if job.source.is_in_memory else _distinct(cells)


def _merge_codings(pieces: Sequence[Coding]) -> Coding:
    of_pieces, keys = keying.rank_together([piece.keys for piece in pieces])
    codes = [
        recoded(piece.codes, new_places[piece.places])
        for piece, new_places in zip(pieces, of_pieces, strict=True)
        if len(new_places)
    ]
    return Coding(np.concatenate([np.empty(0, np.int32), *codes]), np.arange(len(keys[0])), keys)


def _merge_cells(pieces: Sequence[Cells], job: Job) -> Cells:
    pieces = [piece if piece.is_usable is None else _distinct(piece) for piece in pieces]
    of_effects = list(zip(*(piece.codings for piece in pieces), strict=True))
    joined = Cells(
        workers.run(_merge_codings, of_effects, job.threads),
        np.concatenate([piece.weights for piece in pieces]),
        np.concatenate([piece.counts for piece in pieces]),
        None,
        all(piece.are_targets_alike for piece in pieces),
        next((piece.shifts for piece in pieces if piece.shifts is not None), None),
    )
    return _distinct(joined)


def find_cells(job: Job, coded: list[tuple[str, ...]]) -> Cells:
    """Read the rows, and code each of some sets of columns within the groups."""
    grouping = job.spec.grouping
    return reduce_chunks(
        job.with_spec(grouping=Grouping()),  # the groups are coded, so nothing needs sorting
        "Finding levels",
        functools.partial(_cells_of, grouping=grouping, coded=coded),
        _merge_cells,
        more=grouping.stored_names,
        is_first_pass=True,
    )[0]
