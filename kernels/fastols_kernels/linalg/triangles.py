"""Blocked Cholesky, inversion and column deletion, on the upper triangles of a pack.

Entry (i, j) of a square is entry `i * stride + j` of a pack's array. The work goes by
panels: the columns that fill `DEPTH` vectors. A panel's row is a combination of its other
rows, summed in registers, while the panel stays in cache.

A column takes no part if its entry in `reciprocals` is zero.
"""

from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import Floats, aligned, round_up
from fastols_kernels.linalg.packs import fetch, put
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Mask,
    Registers,
    Vector,
    first_lanes,
    lane_numbers,
    load,
    multiply_add,
    registers,
    splat,
    sqrt,
    store,
    where,
)

DEPTH = 4


class Triangles(NamedTuple):
    """A factor and its inverse."""

    factor: Floats
    inverse: Floats
    reciprocals: Floats  # of the factor's diagonal
    n_columns: int
    stride: int
    width: int
    panel: int  # columns in a panel


def new_triangles(n_columns: int, width: int) -> Triangles:
    """Allocate the squares for a pack of this width."""
    panel = DEPTH * LANES // width
    # The extra vector covers the overhang of a block of products, and staggers the rows in cache.
    stride = round_up(n_columns, panel) + max(LANES, 4) // width
    size = (n_columns + 4) * stride * width
    factor, inverse, reciprocals = aligned(size, size, stride * width)
    return Triangles(factor, inverse, reciprocals, n_columns, stride, width, panel)


@inline
def _combine(
    square: Floats,
    at: int,
    first: int,
    stop: int,
    entry: int,
    step: int,
    work: Triangles,
    sums: Registers,
) -> None:
    """Subtract a panel's rows, up or down to `stop`, times factor entries `entry + row * step`."""
    direction = 1 if first < stop else -1
    for index in range(abs(stop - first)):
        row = first + index * direction
        multiple = -fetch(work.factor, entry + row * step, work.width)
        start = (row * work.stride + at) * work.width
        for part in range(DEPTH):
            sums[part] = multiply_add(multiple, load(square, start + part * LANES), sums[part])


@inline
def _columns_of(work: Triangles, begin: int, part: int) -> Vector:
    """Give the column that each lane holds in one vector of a panel's row."""
    return lane_numbers() + (begin + part * LANES) if work.width == 1 else splat(begin + part)


@inner
def cholesky(work: Triangles) -> Mask:
    """Factor products in place, and mask the models where they were positive definite.

    A column of zeros is passed over.
    """
    square, stride, width = work.factor, work.stride, work.width
    definite = first_lanes(LANES)
    for begin in range(0, work.n_columns, work.panel):
        for row in range(min(begin + work.panel, work.n_columns)):
            start = (row * stride + begin) * width
            sums = registers()
            for part in range(DEPTH):
                sums[part] = load(square, start + part * LANES)
            _combine(square, begin, 0, row, row, stride, work, sums)
            if row >= begin:
                is_zero = fetch(square, row * stride + row, width) == 0.0
                for part in range(DEPTH):
                    store(square, start + part * LANES, sums[part])
                pivot = fetch(square, row * stride + row, width)
                definite &= (pivot > 0.0) | is_zero
                put(work.reciprocals, row, width, where(pivot > 0.0, 1.0 / sqrt(pivot), 0.0))
            reciprocal = fetch(work.reciprocals, row, width)
            for part in range(DEPTH):
                is_upper = _columns_of(work, begin, part) >= row
                store(square, start + part * LANES, where(is_upper, sums[part] * reciprocal, 0.0))
    return definite


@inner
def invert_panel(work: Triangles, begin: int) -> None:
    """Compute one panel of the inverse by back substitution. It needs no later column."""
    width, stride = work.width, work.stride
    stop = min(begin + work.panel, work.n_columns)
    for row in range(stop - 1, -1, -1):
        sums = registers()
        for part in range(DEPTH):
            sums[part] = where(_columns_of(work, begin, part) == row, 1.0, 0.0)
        # The newest row comes last, so that only the last step waits for it.
        _combine(work.inverse, begin, stop - 1, row, row * stride, 1, work, sums)
        reciprocal = fetch(work.reciprocals, row, width)
        start = (row * stride + begin) * width
        for part in range(DEPTH):
            store(work.inverse, start + part * LANES, sums[part] * reciprocal)


@inner
def delete_column(work: Triangles, column: int, chosen: Mask) -> None:
    """Take a column out of the chosen lanes' factors, by rotating its row into those below."""
    square, width, stride = work.factor, work.width, work.stride
    spare = work.n_columns * stride
    for other in range(column, work.n_columns):
        entry = fetch(square, column * stride + other, width)
        put(square, spare + other, width, where(chosen, entry, 0.0))
        put(square, column * stride + other, width, where(chosen, 0.0, entry))
    for row in range(column + 1, work.n_columns):
        diagonal = fetch(square, row * stride + row, width)
        extra = fetch(square, spare + row, width)
        norm = sqrt(multiply_add(diagonal, diagonal, extra * extra))
        turning = abs(extra) > 1e-140
        cosine, sine = where(turning, diagonal / norm, 1.0), where(turning, extra / norm, 0.0)
        for at in range((row * width) & -LANES, work.n_columns * width, LANES):
            upper = load(square, row * stride * width + at)
            lower = load(square, spare * width + at)
            store(square, row * stride * width + at, multiply_add(cosine, upper, sine * lower))
            store(square, spare * width + at, multiply_add(cosine, lower, -sine * upper))
