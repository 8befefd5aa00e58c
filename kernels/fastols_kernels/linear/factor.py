"""From segments of rows to states, by Cholesky or by QR.

Each kernel works on the (segment, target) pairs that are `pending`, and clears the flag of
each one that it can answer accurately. What is left goes to the next, more careful, method.
"""

import math
from typing import NamedTuple

import numpy as np

from fastols_kernels.compiler.jit import inline, inner, kernel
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
    aligned,
    round_up,
    state_size,
)
from fastols_kernels.linalg.crossproducts import add_products, unblock
from fastols_kernels.linalg.householder import Reflectors, fold_tile
from fastols_kernels.linalg.packs import (
    EMPTY,
    Plan,
    across,
    factor_row,
    fetch,
    plan_packs,
    put,
    scatter_rows,
)
from fastols_kernels.linalg.tiles import Pack, Tile, choose_shift, load_tile, open_pack
from fastols_kernels.linalg.triangles import DEPTH, Triangles, cholesky, invert_panel
from fastols_kernels.linear.swamping import may_be_suspect
from fastols_kernels.simd.memory import ONES
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Mask,
    Vector,
    any_lane,
    first_lanes,
    is_finite,
    load,
    multiply_add,
    splat,
    store,
    unit_scale,
    where,
)

# The trace of the inverse of the scaled cross-products bounds the factor by which their
# rounding errors grow. Below this, ten digits are safe.
MOST_GROWTH = 1e5
# Columns of these sizes can be squared, rounding errors and all, without leaving float64.
SMALLEST, LARGEST = 1e-100, 1e100
# A shift this many variances from the weighted mean has cost the column two digits.
_FAR_SHIFT = 1e4


class Workspace(NamedTuple):
    """Scratch for one pack."""

    state: Floats
    sizes: Floats  # per column: the sum of its magnitudes
    squares: Floats  # per column: the sum of its squares
    lengths: Floats
    rows: Ints


def new_workspace(n_columns: int, width: int) -> Workspace:
    """Allocate the scratch."""
    state_entries = round_up(state_size(n_columns)) + LANES
    state, sizes, squares, lengths = aligned(state_entries * width, *[n_columns * LANES] * 3)
    return Workspace(state, sizes, squares, lengths, np.empty(LANES, np.int64))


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
        unsafe |= (size > LARGEST) | ((size < SMALLEST) & (size > 0.0))
        if column:
            put(state, SHIFT + column, width, load(tile.shift, column * LANES))
    corner = factor_row(0, tile.n_columns)
    put(state, corner, width, where(finite, fetch(state, corner, width), math.nan))
    return unsafe & finite


@inner
def deliver(
    segments: Segments,
    members: Ints,
    target: int,
    width: int,
    failed: Mask,
    work: Workspace,
    pending: Flags,
    states: Floats,
) -> None:
    """Write a pack's states, and leave pending only the models that failed."""
    store(work.sizes, 0, where(failed, 1.0, 0.0))
    for lane in range(width):
        segment = members[lane]
        work.rows[lane] = EMPTY
        if segment != EMPTY:
            work.rows[lane] = segments.slots[segment] * segments.n_targets + target
            pending[segment] = work.sizes[lane] > 0.0
    scatter_rows(work.state, width, work.rows, states)


@inner
def _growth_bound(work: Triangles, squares: Floats, lengths: Floats) -> Vector:
    """Bound the error growth from above, by a back substitution in which nothing cancels."""
    bound = splat(0.0)
    for row in range(work.n_columns - 1, -1, -1):
        length = splat(1.0)
        for column in range(work.n_columns - 1, row, -1):
            entry = fetch(work.factor, row * work.stride + column, work.width)
            length = multiply_add(abs(entry), load(lengths, column * LANES), length)
        length *= fetch(work.reciprocals, row, work.width)
        store(lengths, row * LANES, length)
        bound = multiply_add(length * length, load(squares, row * LANES), bound)
    return bound


@inner
def error_growth(work: Triangles, squares: Floats) -> Vector:
    """Give the trace of the inverse cross-products, scaled to a unit diagonal."""
    growth = splat(0.0)
    for begin in range(0, work.n_columns, work.panel):
        invert_panel(work, begin)
        stop = min(begin + work.panel, work.n_columns)
        for row in range(stop):
            length = splat(0.0)
            for part in range(DEPTH):
                entry = load(work.inverse, (row * work.stride + begin) * work.width + part * LANES)
                length = multiply_add(entry, entry, length)
            growth = multiply_add(length, load(squares, row * LANES), growth)
    return across(growth, work.width)


@inner
def factor_square(triangles: Triangles, work: Workspace) -> Mask:
    """Put the products' Cholesky factor in the state, and mask the models where it is accurate."""
    n_columns, stride, width = triangles.n_columns, triangles.stride, triangles.width
    for column in range(n_columns):
        store(work.squares, column * LANES, fetch(triangles.factor, column * (stride + 1), width))
    accurate = cholesky(triangles)
    for row in range(n_columns):
        source, at = (row * stride + row) * width, (factor_row(row, n_columns) + row) * width
        # A narrow row runs over into the next one's place, which is written after it.
        for part in range(((n_columns - row) * width + LANES - 1) // LANES):
            store(work.state, at + part * LANES, load(triangles.factor, source + part * LANES))
    is_tame = _growth_bound(triangles, work.squares, work.lengths) <= MOST_GROWTH
    if any_lane(accurate & ~is_tame):
        is_tame |= error_growth(triangles, work.squares) <= MOST_GROWTH
    return accurate & is_tame


@kernel
def factor_by_cholesky(
    columns: Columns,
    segments: Segments,
    plan: Plan,
    tile: Tile,
    triangles: Triangles,
    products: Floats,
    work: Workspace,
    pending: Flags,
    states: Floats,
) -> bool:
    """Factor segments from their cross-products, where that keeps ten digits.

    Tell whether any may look like a perfect fit. Only a heavy row behind the shift lets one pass.
    """
    weighted, has_suspects = columns.layout[0, KIND] != ONES, False
    for target in range(segments.first_target, segments.stop_target):
        wanted = pending[target - segments.first_target]
        for index in range(plan_packs(segments, wanted, plan)):
            members = plan.members[index]
            pack = open_pack(segments, members, plan.width, tile)
            choose_shift(columns, target, pack, False, tile)
            _start(tile, work.sizes)
            for offset in range(0, pack.longest, pack.tile_rows):
                n_vectors = load_tile(columns, target, pack, offset, True, False, tile)
                _add_sizes(tile, work.sizes)
                add_products(tile, n_vectors, pack.width, offset == 0, products)
            unblock(products, triangles)
            failed = ~factor_square(triangles, work)
            failed |= _finish(tile, pack, work.sizes, work.state)
            has_suspects |= weighted and may_be_suspect(work.state, tile.n_columns, pack.width)
            deliver(segments, members, target, pack.width, failed, work, wanted, states)
    return has_suspects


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
    reflectors: Reflectors,
    work: Workspace,
    pending: Flags,
    states: Floats,
) -> bool:
    """Factor segments by Householder QR, and tell whether any may look like a perfect fit.

    A `careful` run first finds the heaviest row and the size of each column, and always answers.
    """
    state, sizes = work.state, work.sizes
    n_columns, has_suspects = tile.n_columns, False
    weighted = columns.layout[0, KIND] != ONES
    for target in range(segments.first_target, segments.stop_target):
        wanted = pending[target - segments.first_target]
        for index in range(plan_packs(segments, wanted, plan)):
            members = plan.members[index]
            pack = open_pack(segments, members, plan.width, tile)
            choose_shift(columns, target, pack, careful, tile)
            for at in range(0, states.shape[1] * pack.width, LANES):
                store(state, at, 0.0)
            for is_survey in range(careful, -1, -1):
                _start(tile, sizes)
                for offset in range(0, pack.longest, pack.tile_rows):
                    n_vectors = load_tile(columns, target, pack, offset, True, careful, tile)
                    _add_sizes(tile, sizes)
                    if not is_survey:
                        fold_tile(tile, n_vectors, 0, pack.width, reflectors, state)
                if is_survey:
                    for at in range(0, n_columns * LANES, LANES):
                        store(tile.scale, at, unit_scale(across(load(sizes, at), pack.width)))
            if careful:
                rescale(n_columns, pack.width, tile.scale, True, state)
            doubtful = _finish(tile, pack, sizes, state)
            if weighted:
                doubtful |= _shift_is_far(n_columns, pack.width, state)
            failed = doubtful & first_lanes(0 if careful else LANES)
            has_suspects |= may_be_suspect(state, n_columns, pack.width)
            deliver(segments, members, target, pack.width, failed, work, wanted, states)
    return has_suspects
