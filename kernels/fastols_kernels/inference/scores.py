"""Meats from sums of scores: over clusters, and over moving windows.

A row of `scores` holds one row's `size` scores and then its count, padded to whole vectors.
Sums of scores, and the rows of a meat while it is summed, are padded alike.
"""

from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, kernel
from fastols_kernels.layout import Flags, Floats, Ints
from fastols_kernels.linear.regroup import Codes
from fastols_kernels.simd.memory import address_of_table, prefetch
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import load, multiply_add, store

_ROWS_AHEAD = 32


@inline
def _prefetch_row(scores: Floats, row: int) -> None:
    prefetch(address_of_table(scores) + row * scores.shape[1] * 8)


@inline
def _add_multiple(times: float, vector: Floats, row_size: int, out: Floats, at: int) -> None:
    # Most rows are one vector, which is not worth entering a loop for.
    store(out, at, multiply_add(times, load(vector, 0), load(out, at)))
    for part in range(1, row_size // LANES):
        place = at + part * LANES
        store(out, place, multiply_add(times, load(vector, part * LANES), load(out, place)))


@inline
def _add_outer(times: float, vector: Floats, size: int, row_size: int, meat: Floats) -> None:
    for row in range(size):
        _add_multiple(times * vector[row], vector, row_size, meat, row * row_size)


@inline
def _clear(values: Floats, count: int) -> None:
    for part in range(count // LANES):
        store(values, part * LANES, 0.0)


class Cells(NamedTuple):
    """Sums of scores, each for one cluster in one segment."""

    sums: Floats
    segments: Ints
    rows: Ints  # one of the cluster's


@kernel
def sum_clusters(
    scores: Floats,
    size: int,
    bounds: Ints,
    is_wanted: Flags,
    is_whole: Flags,
    clusters: Codes,
    latest: Ints,
    cells: Cells,
    meat: Floats,
    counts: Floats,
    meats: Floats,
) -> int:
    """Sum each cluster's scores in each wanted segment, and count the cells that are left.

    A segment that is a whole model gets its meat and its count of clusters, and leaves no cell.
    `latest` is scratch, with 0 for each cluster.
    """
    row_size, n_cells = scores.shape[1], 0
    for segment in range(len(is_wanted)):
        first_cell = n_cells
        for row in range(bounds[segment], bounds[segment + 1] if is_wanted[segment] else 0):
            _prefetch_row(scores, row + _ROWS_AHEAD)
            if not scores[row, size] > 0:
                continue
            if not latest[clusters[row]]:
                cells.segments[n_cells], cells.rows[n_cells] = segment, row
                _clear(cells.sums[n_cells], row_size)
                n_cells = latest[clusters[row]] = n_cells + 1
            _add_multiple(
                scores[row, size], scores[row], row_size, cells.sums[latest[clusters[row]] - 1], 0
            )
        for cell in range(first_cell, n_cells):
            latest[clusters[cells.rows[cell]]] = 0
        if is_whole[segment]:
            _clear(meat, size * row_size)
            for cell in range(first_cell, n_cells):
                _add_outer(1.0, cells.sums[cell], size, row_size, meat)
            for row in range(size):
                for column in range(size):
                    meats[segment, row * size + column] = meat[row * row_size + column]
            counts[segment], n_cells = n_cells - first_cell, first_cell
    return n_cells


@kernel
def add_cells(sums: Floats, size: int, owners: Ints, meats: Floats) -> None:
    """Add the outer product of each cell's sums to its owner's padded meat."""
    for cell in range(len(sums)):
        _add_outer(1.0, sums[cell], size, sums.shape[1], meats[owners[cell]])


class Windows(NamedTuple):
    """Each model's moving window. Its latest scores are the `rings` between its `bounds`."""

    bounds: Ints
    rings: Floats
    sums: Floats
    positions: Ints
    meats: Floats


@kernel
def add_moving_sums(
    scores: Floats, size: int, bounds: Ints, models: Ints, windows: Windows
) -> None:
    """Add the outer product of each row's moving sum of scores. A negative model is passed over.

    Over every position of the window, these add up to Newey and West's meat times its length.
    """
    row_size = scores.shape[1]
    for segment in range(len(models)):
        model = models[segment]
        if model < 0:
            continue
        first, stop = windows.bounds[model], windows.bounds[model + 1]
        moving, meat, position = windows.sums[model], windows.meats[model], windows.positions[model]
        for row in range(bounds[segment], bounds[segment + 1]):
            _prefetch_row(scores, row + _ROWS_AHEAD)
            # Once copies of one row fill the window, the sum stays as it is.
            n_steps = int(min(scores[row, size], stop - first))
            for step in range(n_steps):
                oldest = windows.rings[first + position]
                for part in range(row_size // LANES):
                    at = part * LANES
                    newest = load(scores[row], at)
                    store(moving, at, load(moving, at) + (newest - load(oldest, at)))
                    store(oldest, at, newest)
                position = position + 1 if first + position + 1 < stop else 0
                _add_outer(
                    1.0 if step + 1 < n_steps else scores[row, size] - step,
                    moving,
                    size,
                    row_size,
                    meat,
                )
        windows.positions[model] = position


@kernel
def drain_moving_sums(size: int, span: float, windows: Windows) -> None:
    """Slide each model's window, of `span` rows, off the end of its rows."""
    row_size = windows.sums.shape[1]
    for model in range(len(windows.sums)):
        first, length = windows.bounds[model], windows.bounds[model + 1] - windows.bounds[model]
        moving, meat = windows.sums[model], windows.meats[model]
        _add_outer(span - length, moving, size, row_size, meat)
        for step in range(length - 1):
            _add_multiple(
                -1.0,
                windows.rings[first + (windows.positions[model] + step) % length],
                row_size,
                moving,
                0,
            )
            _add_outer(1.0, moving, size, row_size, meat)
