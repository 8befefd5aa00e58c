"""Many targets on one factorisation: each adds only its own column to the predictors' factor.

A lane holds a target. A *panel* is a few rows of `LANES` targets, shifted and weighted, and is
multiplied by a tile of the predictors. A *strip* is the targets whose sums stay in cache while the
rows go by. The products then finish a Cholesky factor, under the usual test of its accuracy.
"""

import math
from typing import NamedTuple

import numpy as np

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import (
    ADDRESS,
    ADJACENT,
    SHIFT,
    STRIDE,
    Columns,
    Flags,
    Floats,
    Ints,
    Segments,
    aligned,
    round_up,
    state_size,
)
from fastols_kernels.linalg.packs import EMPTY, factor_row, scatter_rows
from fastols_kernels.linalg.reading import is_plain, read_column
from fastols_kernels.linalg.tiles import Tile, load_tile, open_pack
from fastols_kernels.linalg.triangles import Triangles
from fastols_kernels.linear.factor import LARGEST, MOST_GROWTH, SMALLEST, error_growth
from fastols_kernels.simd.bits import bits_of
from fastols_kernels.simd.memory import address_of, load_at, load_some_at, prefetch
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Mask,
    Vector,
    first_lanes,
    is_finite,
    lane_of,
    load,
    multiply_add,
    registers,
    splat,
    sqrt,
    store,
    transpose,
    where,
)

TILE_CAPACITY = 256 // LANES
_STRIP = 64  # panels
_ACROSS_ROWS = 32  # in a panel whose targets lie side by side: each row is a stream from memory
_MOST_SUMS = 12
_SHIFTS, _SQUARES, _SIZES, _PRODUCTS = range(4)  # vectors among a panel's sums


class Workspace(NamedTuple):
    """Scratch for one strip."""

    panel: Floats
    staging: Floats
    sums: Floats
    squares: Floats  # per predictor
    slopes: Floats
    state: Floats
    rows: Ints
    sources: Ints
    sums_size: int  # of one panel


def new_workspace(n_columns: int) -> Workspace:
    """Allocate the scratch."""
    size, panel_size = (_PRODUCTS + n_columns + _MOST_SUMS) * LANES, TILE_CAPACITY * LANES * LANES
    panel, staging, sums, squares, slopes, state = aligned(
        panel_size, panel_size, _STRIP * size, size, size, round_up(state_size(n_columns)) * LANES
    )
    rows, sources = np.empty((2, LANES), np.int64)
    return Workspace(panel, staging, sums, squares, slopes, state, rows, sources, size)


@inner
def _take_shifts(
    columns: Columns, source: int, count: int, row: int, work: Workspace, at: int
) -> None:
    for lane in range(count):
        read_column(columns.layout[source + lane], row, 1, 0.0, work.staging, 0, 0)
        work.sums[at + _SHIFTS * LANES + lane] = work.staging[0]


@inline
def _put_row(value: Vector, root: float, work: Workspace, row: int) -> None:
    store(work.panel, row * LANES, where(splat(root) > 0.0, value * root, 0.0))


@inner
def _load_panel(
    columns: Columns,
    source: int,
    count: int,
    first: int,
    n_rows: int,
    tile: Tile,
    top: int,
    work: Workspace,
    at: int,
) -> None:
    """Copy `count` targets, from row `first`, whose predictors lie in the tile from row `top`."""
    field = columns.layout[source]
    shifts = load(work.sums, at + _SHIFTS * LANES)
    roots = tile.values
    if field[ADJACENT] >= count:
        address, wanted = field[ADDRESS] + first * field[STRIDE], first_lanes(count)
        for row in range(n_rows):
            prefetch(address + row * field[STRIDE] + 4 * LANES * 8)
            value = load_some_at(address + row * field[STRIDE], wanted) - shifts
            _put_row(value, roots[top + row], work, row)
        return
    for lane in range(LANES):
        field = columns.layout[source + min(lane, count - 1)]
        if is_plain(field) and first + (n_rows + LANES - 1) // LANES * LANES <= columns.n_rows:
            work.sources[lane] = field[ADDRESS] + first * 8
        else:
            shift, place = work.sums[at + _SHIFTS * LANES + lane], lane * TILE_CAPACITY * LANES
            read_column(field, first, n_rows, shift, work.staging, place, 0)
            work.sources[lane] = address_of(work.staging, place)
            shifts = where(first_lanes(lane + 1) & ~first_lanes(lane), 0.0, shifts)
    later = min(source + LANES, len(columns.layout) - LANES)
    for row in range(0, n_rows, LANES):
        block = registers()
        for lane in range(LANES):
            block[lane] = load_at(work.sources[lane] + row * 8)
            prefetch(columns.layout[max(later + lane, 0), ADDRESS] + (first + row) * 8)
        transpose(block)
        for lane in range(LANES):
            _put_row(block[lane] - shifts, roots[top + row + lane], work, row + lane)


@inline
def _multiply(
    tile: Tile, top: int, n_rows: int, left: int, count: int, work: Workspace, at: int
) -> None:
    sums, squares, sizes = registers(), splat(0.0), splat(0.0)
    for row in range(n_rows):
        value = load(work.panel, row * LANES)
        squares, sizes = multiply_add(value, value, squares), sizes + abs(value)
        for index in range(_MOST_SUMS):
            if index < count:
                entry = tile.values[(left + index) * tile.pitch + top + row]
                sums[index] = multiply_add(entry, value, sums[index])
    for index in range(_MOST_SUMS):
        if index < count:
            place = at + (_PRODUCTS + left + index) * LANES
            store(work.sums, place, load(work.sums, place) + sums[index])
    if not left:
        store(work.sums, at + _SQUARES * LANES, load(work.sums, at + _SQUARES * LANES) + squares)
        store(work.sums, at + _SIZES * LANES, load(work.sums, at + _SIZES * LANES) + sizes)


@inner
def _add_products(tile: Tile, top: int, n_rows: int, work: Workspace, at: int) -> None:
    for left in range(0, tile.n_columns, _MOST_SUMS):
        if tile.n_columns - left > 7:
            _multiply(tile, top, n_rows, left, _MOST_SUMS, work, at)
        else:
            _multiply(tile, top, n_rows, left, 7, work, at)


@inner
def _open_base(base: Floats, tile: Tile, triangles: Triangles, work: Workspace) -> float:
    """Set up a segment's factor of its predictors, and give its error growth."""
    n_shared, stride, state = tile.n_columns, triangles.stride, work.state
    for entry in range(SHIFT + n_shared):
        store(state, entry * LANES, base[entry])
    is_safe = True
    for column in range(n_shared):
        store(tile.shift, column * LANES, base[SHIFT + column] if column else 0.0)
        squares, size = 0.0, 0.0
        for row in range(column + 1):
            entry = base[factor_row(row, n_shared) + column]
            store(state, (factor_row(row, n_shared + 1) + column) * LANES, entry)
            triangles.factor[row * stride + column] = entry
            squares, size = squares + entry * entry, size + abs(entry)
        store(work.squares, column * LANES, squares)
        triangles.reciprocals[column] = (
            1.0 / triangles.factor[column * (stride + 1)] if size else 0.0
        )
        is_safe &= size == 0.0 or SMALLEST < size < LARGEST
    return lane_of(error_growth(triangles, work.squares), 0) if is_safe else math.inf


@inner
def _extend(growth: float, triangles: Triangles, work: Workspace, at: int) -> Mask:
    """Write a panel's columns of the states, and mask those that are accurate."""
    last, stride, state, slopes = triangles.n_columns, triangles.stride, work.state, work.slopes
    squares, size = load(work.sums, at + _SQUARES * LANES), load(work.sums, at + _SIZES * LANES)
    rest = spread = squares
    for column in range(last):
        entry = load(work.sums, at + (_PRODUCTS + column) * LANES)
        for row in range(column):
            entry = multiply_add(
                -triangles.factor[row * stride + column], load(slopes, row * LANES), entry
            )
        entry *= triangles.reciprocals[column]
        store(slopes, column * LANES, entry)
        store(state, (factor_row(column, last + 1) + last) * LANES, entry)
        rest -= entry * entry
    for row in range(last - 1, -1, -1):
        slope = load(slopes, row * LANES)
        for column in range(last - 1, row, -1):
            slope = multiply_add(
                -triangles.factor[row * stride + column], load(slopes, column * LANES), slope
            )
        slope *= triangles.reciprocals[row]
        store(slopes, row * LANES, slope)
        spread = multiply_add(slope * slope, load(work.squares, row * LANES), spread)
    store(state, (SHIFT + last) * LANES, load(work.sums, at + _SHIFTS * LANES))
    store(state, (factor_row(last, last + 1) + last) * LANES, sqrt(rest))
    is_tame = (spread <= rest * (MOST_GROWTH - growth)) & (rest > 0.0)
    return (is_tame & (size > SMALLEST) & (size < LARGEST)) | (size == 0.0)


@kernel
def extend_factors(
    columns: Columns,
    segments: Segments,
    predictor_states: Floats,
    tile: Tile,
    triangles: Triangles,
    work: Workspace,
    pending: Flags,
    is_inexact: Flags,
    states: Floats,
) -> None:
    """Make states from `predictor_states`, which are those of each segment's predictors alone.

    A target stays pending if it has a null or an infinity, or else if it `is_inexact`.
    """
    first_source, step = tile.n_columns, TILE_CAPACITY * LANES
    if columns.layout[first_source + segments.first_target, ADJACENT] > 1:
        step = _ACROSS_ROWS
    for segment in range(len(segments.starts)):
        growth = _open_base(predictor_states[segment], tile, triangles, work)
        work.rows[0] = segment
        pack, start = open_pack(segments, work.rows, 1, tile), segments.starts[segment]
        for begin in range(segments.first_target, segments.stop_target, _STRIP * LANES):
            end, has_shifts = min(begin + _STRIP * LANES, segments.stop_target), False
            for at in range(0, (end - begin + LANES - 1) // LANES * work.sums_size, LANES):
                store(work.sums, at, 0.0)
            for offset in range(0, pack.longest, pack.tile_rows):
                load_tile(columns, 0, pack, offset, True, False, tile)
                n_rows, usable = min(pack.longest - offset, pack.tile_rows), 0
                while not has_shifts and usable < n_rows and not tile.values[usable] > 0.0:
                    usable += 1
                for top in range(0, n_rows if usable < n_rows else 0, step):
                    for target in range(begin, end, LANES):
                        source, count = first_source + target, min(end - target, LANES)
                        at = (target - begin) // LANES * work.sums_size
                        height = min(step, n_rows - top)
                        if not has_shifts:
                            _take_shifts(columns, source, count, start + offset + usable, work, at)
                        _load_panel(
                            columns,
                            source,
                            count,
                            start + offset + top,
                            height,
                            tile,
                            top,
                            work,
                            at,
                        )
                        _add_products(tile, top, height, work, at)
                    has_shifts = True
            for target in range(begin, end, LANES):
                at = (target - begin) // LANES * work.sums_size
                done = bits_of(_extend(growth, triangles, work, at)) if growth < MOST_GROWTH else 0
                clean = bits_of(is_finite(load(work.sums, at + _SIZES * LANES)))
                for lane in range(LANES):
                    work.rows[lane] = EMPTY
                    if target + lane < end:
                        place = target + lane - segments.first_target
                        pending[place, segment] = not done >> lane & 1
                        is_inexact[place, segment] = (clean & ~done) >> lane & 1
                        work.rows[lane] = (
                            segments.slots[segment] * segments.n_targets + target + lane
                        )
                scatter_rows(work.state, LANES, work.rows, states)
