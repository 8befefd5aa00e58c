"""From segments of rows to states, by Cholesky or by QR.

Each kernel works on the (segment, target) pairs that are `pending`, and clears the flag of
each one that it can answer accurately. What is left goes to the next, more careful, method.
"""

import math

from fastols_kernels.crossproducts import add_products, unblock
from fastols_kernels.householder import Reflectors, fold_tile
from fastols_kernels.jit import inline, inner, kernel
from fastols_kernels.layout import (
    KIND,
    N_COUNTS,
    N_DROPPED,
    N_ROWS,
    SHIFT,
    Columns,
    Flags,
    Floats,
    Ints,
    Segments,
)
from fastols_kernels.memory import ONES
from fastols_kernels.packs import (
    EMPTY,
    Plan,
    across,
    factor_row,
    fetch,
    plan_packs,
    put,
    scatter_rows,
)
from fastols_kernels.primitives import LANES
from fastols_kernels.simd import (
    Mask,
    any_lane,
    first_lanes,
    is_finite,
    lane_of,
    load,
    multiply_add,
    splat,
    store,
    total,
    unit_scale,
    where,
)
from fastols_kernels.tiles import Pack, Tile, choose_shift, load_tile, open_pack
from fastols_kernels.triangles import Triangles, cholesky, invert_panel

# The trace of the inverse of the scaled cross-products bounds the factor by which their
# rounding errors grow. Below this, ten digits are safe.
_MOST_GROWTH = 1e5
# Columns of these sizes can be squared, rounding errors and all, without leaving float64.
_SMALLEST, _LARGEST = 1e-100, 1e100
# A shift this many variances from the weighted mean has cost the column two digits.
_FAR_SHIFT = 1e4


@inner
def _start(tile: Tile, sizes: Floats) -> None:
    for count in range(N_COUNTS):
        store(tile.counts, count * LANES, 0.0)
    for column in range(tile.n_columns):
        store(sizes, column * LANES, 0.0)


@inline
def _add_sizes(tile: Tile, sizes: Floats) -> None:
    for column in range(tile.n_columns):
        at = column * LANES
        store(sizes, at, load(sizes, at) + load(tile.sizes, at))


@inner
def _finish(tile: Tile, pack: Pack, sizes: Floats, state: Floats) -> Mask:
    """Write the counts and the shift, mark infinities, and mask the models out of safe range."""
    width = pack.width
    for count in range(N_COUNTS):
        put(state, count, width, across(load(tile.counts, count * LANES), width))
    length = splat(pack.longest) if width == 1 else load(tile.lengths, 0)
    put(state, N_DROPPED, width, length - fetch(state, N_ROWS, width))
    unsafe, finite = first_lanes(0), first_lanes(LANES)
    for column in range(tile.n_columns):
        size = across(load(sizes, column * LANES), width)
        finite &= is_finite(size)
        unsafe |= (size > _LARGEST) | ((size < _SMALLEST) & (size > 0.0))
        if column:
            put(state, SHIFT + column, width, load(tile.shift, column * LANES))
    corner = factor_row(0, tile.n_columns)
    put(state, corner, width, where(finite, fetch(state, corner, width), math.nan))
    return unsafe & finite


@inner
def _error_growth(work: Triangles, squares: Floats) -> float:
    """Give the trace of the inverse cross-products, scaled to a unit diagonal."""
    growth = splat(0.0)
    for begin in range(0, work.n_columns, work.panel):
        invert_panel(work, begin)
        stop = min(begin + work.panel, work.n_columns)
        for row in range(stop):
            length = splat(0.0)
            for at in range(begin, stop, LANES):
                entry = load(work.inverse, row * work.stride + at)
                length = multiply_add(entry, entry, length)
            growth = multiply_add(length, squares[row], growth)
    return float(lane_of(total(growth), 0))


@kernel
def factor_by_cholesky(
    columns: Columns,
    segments: Segments,
    short_rows: int,
    tile: Tile,
    work: Triangles,
    scratch: tuple[Floats, Floats, Floats],
    members: Ints,
    pending: Flags,
    states: Floats,
) -> None:
    """Factor the long segments from their cross-products, where that keeps ten digits."""
    products, sizes, squares = scratch
    n_columns = tile.n_columns
    for segment in range(len(segments.starts)):
        if segments.stops[segment] - segments.starts[segment] <= short_rows:
            continue
        members[0] = segment
        pack = open_pack(segments, members, short_rows, tile)
        for target in range(segments.first_target, segments.stop_target):
            choose_shift(columns, target, pack, False, tile)
            _start(tile, sizes)
            for offset in range(0, pack.longest, pack.tile_rows):
                add_products(
                    tile, load_tile(columns, target, pack, offset, True, False, tile), products
                )
                _add_sizes(tile, sizes)
            unblock(products, n_columns, work.factor, work.stride)
            for column in range(n_columns):
                squares[column] = work.factor[column * work.stride + column]
            if not (cholesky(work) and _error_growth(work, squares) <= _MOST_GROWTH):
                continue
            state = states[segments.slots[segment] * segments.n_targets + target]
            for row in range(n_columns):
                at = factor_row(row, n_columns)
                for column in range(row, n_columns):
                    state[at + column] = work.factor[row * work.stride + column]
            unsafe = any_lane(_finish(tile, pack, sizes, state))
            pending[target - segments.first_target, segment] = unsafe


@inner
def _shift_is_far(n_columns: int, width: int, state: Floats) -> Mask:
    """Mask the models whose shift, a row of little weight, is far from the weighted mean."""
    far = first_lanes(0)
    for column in range(1, n_columns):
        spread = splat(0.0)
        for row in range(1, column + 1):
            entry = fetch(state, factor_row(row, n_columns) + column, width)
            spread = multiply_add(entry, entry, spread)
        offset = fetch(state, factor_row(0, n_columns) + column, width)
        far |= offset * offset > _FAR_SHIFT * spread
    return far


@inner
def rescale(n_columns: int, width: int, scale: Floats, undo: bool, state: Floats) -> None:
    """Multiply each column of a factor by its scale, or undo that."""
    for column in range(n_columns):
        multiple = load(scale, column * LANES)
        if undo:
            multiple = 1.0 / multiple
        for row in range(column + 1):
            at = factor_row(row, n_columns) + column
            put(state, at, width, fetch(state, at, width) * multiple)


@kernel
def factor_by_qr(
    columns: Columns,
    segments: Segments,
    careful: bool,
    plan: Plan,
    tile: Tile,
    work: Reflectors,
    scratch: tuple[Floats, Floats],
    rows: Ints,
    pending: Flags,
    states: Floats,
) -> None:
    """Factor segments by Householder QR.

    A `careful` run first finds the heaviest row and the size of each column, and always answers.
    """
    state, sizes = scratch
    n_columns = tile.n_columns
    weighted = columns.layout[0, KIND] != ONES
    for target in range(segments.first_target, segments.stop_target):
        wanted = pending[target - segments.first_target]
        for index in range(plan_packs(segments, wanted, plan)):
            members = plan.members[index]
            pack = open_pack(segments, members, plan.short_rows, tile)
            choose_shift(columns, target, pack, careful, tile)
            for at in range(0, states.shape[1] * pack.width, LANES):
                store(state, at, 0.0)
            for is_survey in range(careful, -1, -1):
                _start(tile, sizes)
                for offset in range(0, pack.longest, pack.tile_rows):
                    n_vectors = load_tile(columns, target, pack, offset, True, careful, tile)
                    _add_sizes(tile, sizes)
                    if not is_survey:
                        fold_tile(tile, n_vectors, 0, pack.width, work, state)
                if is_survey:
                    for at in range(0, n_columns * LANES, LANES):
                        store(tile.scale, at, unit_scale(across(load(sizes, at), pack.width)))
            if careful:
                rescale(n_columns, pack.width, tile.scale, True, state)
            doubtful = _finish(tile, pack, sizes, state)
            if weighted:
                doubtful |= _shift_is_far(n_columns, pack.width, state)
            store(sizes, 0, where(doubtful, 1.0, 0.0))
            for lane in range(pack.width):
                segment = members[lane]
                rows[lane] = EMPTY
                if segment != EMPTY:
                    rows[lane] = segments.slots[segment] * segments.n_targets + target
                    wanted[segment] = sizes[lane] > 0.0 and not careful
            scatter_rows(state, pack.width, rows, states)
