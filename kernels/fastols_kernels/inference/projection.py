"""Projecting rows onto a model's orthonormal basis, which every second pass starts from.

With U the inverse of the factor, a shifted row z becomes t = zU. Its squared length is the
row's leverage per unit of weight, and its last entry is the residual. The product is formed in
place, in register blocks of `_COLUMNS` columns by `_VECTORS` vectors, from the last block back.

An aliased column's entry is zero or, for new rows, how far the row is from obeying its relation.
"""

import math

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import Floats, Ints, aligned, round_up
from fastols_kernels.linalg.packs import fetch, gather_rows, put
from fastols_kernels.linalg.tiles import Tile
from fastols_kernels.linear.solve import (
    WHITENER_SCALE,
    WHITENER_SQUARE,
    WHITENER_TOLERANCE,
    whitener_size,
)
from fastols_kernels.simd.memory import prefetch
from fastols_kernels.simd.primitives import LANES, REGISTERS
from fastols_kernels.simd.vectors import (
    Vector,
    load,
    maximum,
    multiply_add,
    registers,
    splat,
    store,
    where,
)

_COLUMNS = 4
_VECTORS = 4 if REGISTERS == 32 else 2
# A row this near leverage 1 is fitted by itself, and what remains of its residual is rounding.
LEAST_SLACK = 1e-9

# Fields of a segment's tally, by which the caller can tell that the rows have not changed.
ROWS_SEEN, SQUARES_SEEN, IMBALANCE = range(3)
N_TALLIES = 3

# Fields of a meat's rounding. A coordinate's variance is uncertain by a share of itself, from
# the summing, plus a floor, from the residuals. See `sandwich.meat_roundings`.
ROUNDING_SHARE, ROUNDING_FLOOR = 0, 1
N_ROUNDING_FIELDS = 2


def new_whitener(n_columns: int, width: int) -> Floats:
    """Allocate room for a pack's whiteners."""
    return aligned(round_up(whitener_size(n_columns) + _COLUMNS) * width)[0]


@inner
def open_whitener(
    whiteners: Floats, rows: Ints, width: int, with_relations: bool, tile: Tile, whitener: Floats
) -> None:
    """Load a pack's whiteners, set the tile's shift, and make the square act on unscaled rows."""
    gather_rows(whiteners, rows, width, whitener)
    n_columns, last = tile.n_columns, tile.n_columns - 1
    square = WHITENER_SQUARE * n_columns
    unscale = 1.0 / fetch(whitener, WHITENER_SCALE * n_columns + last, width)
    for row in range(n_columns):
        store(tile.shift, row * LANES, fetch(whitener, row, width))
        scale = fetch(whitener, WHITENER_SCALE * n_columns + row, width)
        at = square + row * n_columns
        if with_relations:
            is_aliased = fetch(whitener, WHITENER_TOLERANCE * n_columns + row, width) > 0.0
            put(whitener, at + row, width, where(is_aliased, 1.0, fetch(whitener, at + row, width)))
        for column in range(row, last):
            entry = fetch(whitener, at + column, width)
            if with_relations and column > row:
                entry += fetch(whitener, square + column * n_columns + row, width)
            put(whitener, at + column, width, entry * scale)
        put(whitener, at + last, width, fetch(whitener, at + last, width) * unscale * scale)
        for column in range(row & -_COLUMNS, row):
            put(whitener, at + column, width, 0.0)


@inner
def project(tile: Tile, n_vectors: int, width: int, whitener: Floats) -> None:
    """Replace the tile's rows by their projections, and move their weights to its staging."""
    values, pitch, n_columns = tile.values, tile.pitch, tile.n_columns
    for vector in range(n_vectors):
        weight = load(values, vector * LANES)
        store(tile.staging, vector * LANES, weight)
        store(values, vector * LANES, where(weight > 0.0, 1.0, 0.0))
    for left in range((n_columns - 1) & -_COLUMNS, -1, -_COLUMNS):
        stop = min(left + _COLUMNS, n_columns)
        for top in range(0, n_vectors * LANES, _VECTORS * LANES):
            sums = registers()
            for row in range(stop):
                for column in range(_COLUMNS):
                    entry = fetch(
                        whitener, (WHITENER_SQUARE + row) * n_columns + left + column, width
                    )
                    for part in range(_VECTORS):
                        value = load(values, row * pitch + top + part * LANES)
                        at = column * _VECTORS + part
                        sums[at] = multiply_add(value, entry, sums[at])
            for column in range(_COLUMNS):
                if left + column < stop:
                    for part in range(_VECTORS):
                        at = top + part * LANES
                        prefetch(tile.upcoming[left + column] + at * 8)
                        store(values, (left + column) * pitch + at, sums[column * _VECTORS + part])


@inline
def squared_length(tile: Tile, at: int) -> Vector:
    """Give the leverage per unit of weight of one vector of projected rows."""
    length = splat(0.0)
    for column in range(tile.n_columns - 1):
        value = load(tile.values, column * tile.pitch + at)
        length = multiply_add(value, value, length)
    return length


@inline
def imbalance(tile: Tile, at: int) -> Vector:
    """Give one vector of projected rows' residuals, times their weights and a mix of coordinates.

    By the normal equations, these add up to zero over the rows that were fitted.
    """
    last = tile.n_columns - 1
    # Unequal shares keep the coordinates of a balanced design from cancelling.
    mix, step = splat(0.0), (math.sqrt(2.0) - 1.0) / last
    for column in range(last):
        mix = multiply_add(1.0 + column * step, load(tile.values, column * tile.pitch + at), mix)
    return mix * load(tile.staging, at) * load(tile.values, last * tile.pitch + at)


@inner
def robust_variance(tile: Tile, at: int, meat: Floats) -> Vector:
    """Give t M t' for one vector of projected rows t, or NaN where rounding could explain it.

    The meat M is followed by its rounding.
    """
    size = tile.n_columns - 1
    share, floor = meat[size * size + ROUNDING_SHARE], meat[size * size + ROUNDING_FLOOR]
    variance, rounding = splat(0.0), splat(0.0)
    for row in range(size):
        product, entry = splat(0.0), load(tile.values, row * tile.pitch + at)
        for column in range(size):
            value = load(tile.values, column * tile.pitch + at)
            product = multiply_add(meat[row * size + column], value, product)
        variance = multiply_add(entry, product, variance)
        rounding = multiply_add(entry * entry, share * meat[row * size + row] + floor, rounding)
    return where(variance >= rounding, variance, math.nan)


@inline
def clear_relations(tile: Tile, at: int, whitener: Floats) -> Vector:
    """Zero one vector of a narrow pack's aliased columns, and give their size in tolerances."""
    departure = splat(0.0)
    for column in range(tile.n_columns - 1):
        tolerance = whitener[WHITENER_TOLERANCE * tile.n_columns + column]
        if tolerance > 0.0:
            departure = maximum(
                departure, abs(load(tile.values, column * tile.pitch + at)) / tolerance
            )
            store(tile.values, column * tile.pitch + at, 0.0)
    return departure


@inline
def split_weight(weight: Vector, frequency: bool) -> tuple[Vector, Vector]:
    """Give how many rows each row stands for, and the inverse variance of each of those."""
    present = where(weight > 0.0, 1.0, 0.0)
    return (weight, present) if frequency else (present, weight)
