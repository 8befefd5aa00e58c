"""The sums that `refine` needs, for a model with many dummies, from the base columns of its cells.

Within a cell the residual is a combination of the few base columns. So a row costs only those
products, and each cell's gradient is then spread to the model's columns that are not zero in it.
Every sum is in double-double arithmetic.
"""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import KIND, N_ROWS, Columns, Floats, Ints, Segments, aligned
from fastols_kernels.linalg.packs import across
from fastols_kernels.linalg.tiles import Tile, load_tile, open_pack
from fastols_kernels.linear.cells import Patterns
from fastols_kernels.linear.solve import WHITENER_SQUARE, Solution
from fastols_kernels.simd.memory import FLOAT
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Vector,
    exact_sum,
    lane_of,
    load,
    multiply_add,
    product_error,
    splat,
    store,
)


class Workspace(NamedTuple):
    """Scratch. All but `slopes` hold pairs: a vector of high parts, then one of low parts."""

    slopes: Floats  # per column of the model: its part in the residual.
    constant: Floats  # of the residual, where every column is zero
    multiples: Floats  # per base: its part in a cell's residual
    cell: Floats  # per base: a cell's gradient, and last its sum of squares
    model: Floats  # the same per column of the model, before the shift is taken off


def new_workspace(n_columns: int, n_bases: int) -> Workspace:
    """Allocate the scratch."""
    pairs = (2 * LANES * count for count in (1, n_bases, n_bases, n_columns))
    return Workspace(*aligned(n_columns, *pairs))


@inline
def _pair(pairs: Floats, at: int) -> tuple[Vector, Vector]:
    return load(pairs, 2 * at * LANES), load(pairs, (2 * at + 1) * LANES)


@inline
def _set(pairs: Floats, at: int, high: Vector, low: Vector) -> None:
    store(pairs, 2 * at * LANES, high)
    store(pairs, (2 * at + 1) * LANES, low)


@inline
def _plus(
    total: tuple[Vector, Vector], pair: tuple[Vector, Vector], times: Vector
) -> tuple[Vector, Vector]:
    high, error = exact_sum(total[0], pair[0] * times)
    return high, total[1] + multiply_add(pair[1], times, error + product_error(pair[0], times))


@inner
def _add(pairs: Floats, at: int, high: Vector, low: Vector, times: float) -> None:
    high, low = _plus(_pair(pairs, at), (high, low), splat(times))
    high, low = exact_sum(high, low)
    _set(pairs, at, high, low)


@inner
def _open_model(
    whitener: Floats, estimates: Floats, first_term: int, n_columns: int, work: Workspace
) -> None:
    """Write the residual, in the target's scaled units, as a combination of unshifted columns."""
    last, zero = n_columns - 1, splat(0.0)
    target_scale = whitener[n_columns + last]
    at_shift = whitener[WHITENER_SQUARE * n_columns + last]
    _set(work.constant, 0, splat(at_shift * whitener[n_columns]), zero)
    _set(work.model, 0, zero, zero)
    for column in range(1, n_columns):
        estimate = estimates[column - first_term] if column < last else -1.0
        work.slopes[column] = 0.0 if math.isnan(estimate) else -estimate * target_scale
        _add(work.constant, 0, splat(work.slopes[column]), zero, -whitener[column])
        _set(work.model, column, zero, zero)


@inner
def _open_cell(
    columns: Columns,
    target: int,
    patterns: Patterns,
    pattern: int,
    whitener: Floats,
    tile: Tile,
    work: Workspace,
) -> None:
    """Write a cell's residual as a combination of its bases, less the tile's shift."""
    last, zero = tile.n_columns - 1, splat(0.0)
    for base in range(last + 1):
        _set(work.multiples, base, zero, zero)
        _set(work.cell, base, zero, zero)
        store(tile.shift, base * LANES, 0.0)
    for at in range(patterns.bounds[pattern], patterns.bounds[pattern + 1]):
        column, multiple = patterns.columns[at], patterns.multiples[at]
        base = patterns.bases[column]
        _add(work.multiples, base, splat(work.slopes[column]), zero, multiple)
        # Integers shift exactly, and may not fit a float64 otherwise. Floats would round.
        is_integer = columns.layout[base + target * (base == last), KIND] != FLOAT
        if base and is_integer and whitener[column] != 0.0:
            store(tile.shift, base * LANES, whitener[column] * multiple)
    high, low = _pair(work.constant, 0)
    _add(work.multiples, 0, high, low, 1.0)
    for base in range(1, last + 1):
        high, low = _pair(work.multiples, base)
        _add(work.multiples, 0, high, low, tile.shift[base * LANES])


@inner
def _add_tile(tile: Tile, n_vectors: int, work: Workspace) -> None:
    values, pitch, last = tile.values, tile.pitch, tile.n_columns - 1
    for vector in range(n_vectors):
        at = vector * LANES
        residual = _pair(work.multiples, 0)
        for base in range(1, last + 1):
            residual = _plus(residual, _pair(work.multiples, base), load(values, base * pitch + at))
        residual = exact_sum(residual[0], residual[1])
        weighted = _plus((splat(0.0), splat(0.0)), residual, load(values, at))
        store(values, at, 1.0)
        store(values, last * pitch + at, residual[0])
        for base in range(last + 1):
            high, low = _plus(_pair(work.cell, base), weighted, load(values, base * pitch + at))
            _set(work.cell, base, high, low)


@inner
def _close_cell(patterns: Patterns, pattern: int, tile: Tile, work: Workspace) -> None:
    """Total the lanes, undo the tile's shift, and add the cell's sums to the model's."""
    last = tile.n_columns - 1
    for base in range(last + 1):
        high, low = splat(0.0), across(_pair(work.cell, base)[1], 1)
        for lane in range(LANES):
            high, error = exact_sum(high, work.cell[2 * base * LANES + lane])
            low += error
        _set(work.cell, base, high, low)
        if 0 < base < last:
            high, low = _pair(work.cell, 0)
            _add(work.cell, base, high, low, tile.shift[base * LANES])
    high, low = _pair(work.cell, 0)
    _add(work.model, 0, high, low, 1.0)
    for at in range(patterns.bounds[pattern], patterns.bounds[pattern + 1]):
        high, low = _pair(work.cell, patterns.bases[patterns.columns[at]])
        _add(work.model, patterns.columns[at], high, low, patterns.multiples[at])


@inner
def _close_model(
    whitener: Floats, n_columns: int, half: int, work: Workspace, sums: Floats
) -> None:
    """Shift and scale the gradient as the whitener is, and write it with the sum of squares."""
    ones_high, ones_low = _pair(work.model, 0)
    for column in range(n_columns):
        is_gradient = column < n_columns - 1
        if column and is_gradient:
            _add(work.model, column, ones_high, ones_low, -whitener[column])
        high, low = _pair(work.model, column)
        scale = whitener[n_columns + column] if is_gradient else 1.0
        sums[column], sums[half + column] = lane_of(high, 0) * scale, lane_of(low, 0) * scale


@kernel
def sum_cell_gradients(
    columns: Columns,
    segments: Segments,
    bounds: Ints,
    models: Ints,
    patterns: Patterns,
    solution: Solution,
    members: Ints,
    tile: Tile,
    work: Workspace,
    sums: Floats,
) -> None:
    """Write a row of zeroed `sums` for each of some models, given as rows of `solution`.

    Model `i` has the segments from `bounds[i]` to `bounds[i + 1]`, whose slots are their patterns.
    """
    n_columns, target = len(patterns.bases), segments.first_target
    first_term = n_columns - 1 - solution.estimates.shape[1]
    for place in range(len(models)):
        whitener = solution.whitener[models[place]]
        _open_model(whitener, solution.estimates[models[place]], first_term, n_columns, work)
        store(tile.counts, N_ROWS * LANES, 0.0)
        for segment in range(bounds[place], bounds[place + 1]):
            members[0], pattern = segment, segments.slots[segment]
            pack = open_pack(segments, members, 1, tile)
            _open_cell(columns, target, patterns, pattern, whitener, tile, work)
            for offset in range(0, pack.longest, pack.tile_rows):
                _add_tile(tile, load_tile(columns, target, pack, offset, False, False, tile), work)
            _close_cell(patterns, pattern, tile, work)
        _close_model(whitener, n_columns, sums.shape[1] // 2, work, sums[place])
        sums[place, n_columns] = lane_of(across(load(tile.counts, N_ROWS * LANES), 1), 0)
