"""From the states of cells to the state of a model with many dummies.

A *cell* is the rows of a group that share a level of each of some factors. Within it, each of the
model's columns is a fixed multiple (1, -1 or mostly 0) of one of a few *base* columns: the ones, a
numeric predictor, or the target. So the few rows of the cell's factor of the base columns have
the same cross-products as all of its rows, and they are sparse. The model is factored from those:
by Cholesky where that keeps ten digits, and otherwise by QR.
"""

import math
from typing import NamedTuple

import numpy as np

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import N_COUNTS, N_DROPPED, N_ROWS, SHIFT, WEIGHT_SUM, Floats, Ints
from fastols_kernels.linalg.householder import Reflectors, fold_tile
from fastols_kernels.linalg.packs import factor_row
from fastols_kernels.linalg.tiles import Tile
from fastols_kernels.linalg.triangles import Triangles
from fastols_kernels.linear.factor import LARGEST, SMALLEST, Workspace, factor_square
from fastols_kernels.linear.swamping import target_size
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import any_lane, lane_of

# What became of a model. If it is UNEVEN, some cells' targets could swamp the others'. If it is
# REFUSED, it has no state: a cell was swamped, or a column is too large or small to square.
DONE, UNEVEN, REFUSED = range(3)
_UNEVEN = 1e4


class Patterns(NamedTuple):
    """The multiples that are not zero, for each combination of levels, as compressed rows."""

    bounds: Ints
    columns: Ints  # rising within a pattern
    multiples: Floats
    bases: Ints  # for each of the model's columns


class Cells(NamedTuple):
    """The cells of each group, which lie together."""

    states: Floats  # a row for each cell and target
    bounds: Ints  # of the groups
    patterns: Ints  # of each cell; -1 if a level is null, so that its rows are dropped
    n_targets: int
    n_bases: int


class SparseRow(NamedTuple):
    """Scratch: the entries of one row, and the model's shift and sizes."""

    columns: Ints
    values: Floats
    shift: Floats
    sizes: Floats
    n_columns: int


def new_row(n_columns: int) -> SparseRow:
    """Allocate the scratch."""
    values, shift, sizes = np.empty((3, n_columns))
    return SparseRow(np.empty(n_columns, np.int64), values, shift, sizes, n_columns)


@inline
def _size(n_columns: int) -> int:
    return factor_row(n_columns - 1, n_columns) + n_columns


@inline
def _place(cells: Cells, cell: int, model: int) -> int:
    return cell * cells.n_targets + model % cells.n_targets


@inline
def _is_used(cells: Cells, cell: int, model: int) -> bool:
    return cells.patterns[cell] >= 0 and cells.states[_place(cells, cell, model), N_ROWS] > 0.0


@inline
def _base_shift(state: Floats, base: int) -> float:
    return state[SHIFT + base] if base else 1.0


@inner
def _first_row(
    state: Floats, n_bases: int, patterns: Patterns, pattern: int, anchor: int, row: SparseRow
) -> int:
    """Write a cell's first row, moved to the model's shift, which has the `anchor`'s pattern."""
    top, count, n_columns = factor_row(0, n_bases), 1, row.n_columns
    row.columns[0], row.values[0] = 0, state[top]
    at, stop = patterns.bounds[pattern], patterns.bounds[pattern + 1]
    other, other_stop = patterns.bounds[anchor], patterns.bounds[anchor + 1]
    while at < stop or other < other_stop:
        ours = patterns.columns[at] if at < stop else n_columns
        theirs = patterns.columns[other] if other < other_stop else n_columns
        column = min(ours, theirs)
        base = patterns.bases[column]
        multiple = patterns.multiples[at] if ours == column else 0.0
        value = state[top] * (multiple * _base_shift(state, base) - row.shift[column])
        if base:
            value += multiple * state[top + base]
        row.columns[count], row.values[count] = column, value
        count += value != 0.0
        at += ours == column
        other += theirs == column
    return count


@inner
def _expand(
    cells: Cells, cell: int, model: int, index: int, patterns: Patterns, anchor: int, row: SparseRow
) -> int:
    """Write one row of a cell's factor in the model's columns, and count its entries."""
    state, pattern = cells.states[_place(cells, cell, model)], cells.patterns[cell]
    if not index:
        return _first_row(state, cells.n_bases, patterns, pattern, anchor, row)
    start, count = factor_row(index, cells.n_bases), 0
    for at in range(patterns.bounds[pattern], patterns.bounds[pattern + 1]):
        column = patterns.columns[at]
        base = patterns.bases[column]
        if base >= index and state[start + base] != 0.0:
            row.columns[count] = column
            row.values[count] = patterns.multiples[at] * state[start + base]
            count += 1
    return count


@inner
def _survey(cells: Cells, model: int, out: Floats) -> tuple[int, bool, int]:
    """Add up the counts. Give the heaviest cell or -1, whether all are finite, and the outcome."""
    heaviest, most_weight, is_finite, is_marked = -1, 0.0, True, False
    smallest, largest, group = math.inf, 0.0, model // cells.n_targets
    for cell in range(cells.bounds[group], cells.bounds[group + 1]):
        state = cells.states[_place(cells, cell, model)]
        if not _is_used(cells, cell, model):
            out[N_DROPPED] += state[N_ROWS] + state[N_DROPPED]
            continue
        for count in range(N_COUNTS):
            out[count] += state[count]
        if heaviest < 0 or state[WEIGHT_SUM] > most_weight:
            heaviest, most_weight = cell, state[WEIGHT_SUM]
        for entry in range(N_COUNTS, _size(cells.n_bases)):
            is_finite &= math.isfinite(state[entry])
        is_marked |= state[_size(cells.n_bases) - 1] < 0.0
        size = lane_of(target_size(state, cells.n_bases, 1), 0) / math.sqrt(state[N_ROWS])
        smallest, largest = min(smallest, size), max(largest, size)
    outcome = UNEVEN if largest > _UNEVEN * smallest else DONE
    return heaviest, is_finite, REFUSED if is_marked and is_finite else outcome


@inner
def _sum_products(
    cells: Cells, model: int, patterns: Patterns, anchor: int, row: SparseRow, triangles: Triangles
) -> None:
    """Sum the rows' cross-products. The inverse's square holds Kahan's corrections."""
    sums, errors, group = triangles.factor, triangles.inverse, model // cells.n_targets
    for entry in range(triangles.n_columns * triangles.stride):
        sums[entry] = errors[entry] = 0.0
    for cell in range(cells.bounds[group], cells.bounds[group + 1]):
        for index in range(cells.n_bases if _is_used(cells, cell, model) else 0):
            count = _expand(cells, cell, model, index, patterns, anchor, row)
            for first in range(count):
                row.sizes[row.columns[first]] += abs(row.values[first])
                start = row.columns[first] * triangles.stride
                for second in range(first, count):
                    entry = start + row.columns[second]
                    term = row.values[first] * row.values[second] - errors[entry]
                    total = sums[entry] + term
                    errors[entry] = (total - sums[entry]) - term
                    sums[entry] = total


@inner
def _fold_rows(
    cells: Cells,
    model: int,
    patterns: Patterns,
    anchor: int,
    row: SparseRow,
    tile: Tile,
    reflectors: Reflectors,
    state: Floats,
) -> None:
    """Factor the rows by QR, a tile at a time."""
    group, n_held = model // cells.n_targets, 0
    for entry in range(_size(tile.n_columns)):
        state[entry] = 0.0
    for cell in range(cells.bounds[group], cells.bounds[group + 1]):
        for index in range(cells.n_bases if _is_used(cells, cell, model) else 0):
            count = _expand(cells, cell, model, index, patterns, anchor, row)
            if count and not n_held:
                for entry in range(tile.n_columns * tile.pitch):
                    tile.values[entry] = 0.0
            for at in range(count):
                tile.values[row.columns[at] * tile.pitch + n_held] = row.values[at]
            n_held += count > 0
            if n_held == tile.capacity * LANES:
                fold_tile(tile, tile.capacity, 0, 1, reflectors, state)
                n_held = 0
    if n_held:
        fold_tile(tile, (n_held + LANES - 1) // LANES, 0, 1, reflectors, state)


@kernel
def factor_cells(
    cells: Cells,
    patterns: Patterns,
    first_model: int,
    stop_model: int,
    row: SparseRow,
    triangles: Triangles,
    work: Workspace,
    tile: Tile,
    reflectors: Reflectors,
    states: Floats,
    outcomes: Ints,
) -> None:
    """Write the state and the outcome of each of some models."""
    n_columns = row.n_columns
    for model in range(first_model, stop_model):
        out, corner = states[model], factor_row(0, n_columns)
        for entry in range(len(out)):
            out[entry] = 0.0
        heaviest, is_finite, outcomes[model] = _survey(cells, model, out)
        if not is_finite:
            out[corner] = math.nan
        if heaviest < 0 or not is_finite or outcomes[model] == REFUSED:
            continue
        # As in a merge, the heaviest part lends its shift.
        anchor, heavy = cells.patterns[heaviest], cells.states[_place(cells, heaviest, model)]
        for column in range(n_columns):
            row.shift[column] = row.sizes[column] = 0.0
        for at in range(patterns.bounds[anchor], patterns.bounds[anchor + 1]):
            column = patterns.columns[at]
            shift = patterns.multiples[at] * _base_shift(heavy, patterns.bases[column])
            row.shift[column] = out[SHIFT + column] = shift
        _sum_products(cells, model, patterns, anchor, row, triangles)
        for column in range(n_columns):
            if not (SMALLEST <= row.sizes[column] <= LARGEST or row.sizes[column] == 0.0):
                outcomes[model] = REFUSED
        if outcomes[model] == REFUSED:
            continue
        if not any_lane(factor_square(triangles, work)):
            _fold_rows(cells, model, patterns, anchor, row, tile, reflectors, work.state)
        for entry in range(corner, len(out)):
            out[entry] = work.state[entry]
