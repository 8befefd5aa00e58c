"""The linear algebra of a step: solving the products, and changing a model's coordinates."""

import math

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import Floats
from fastols_kernels.linalg.crossproducts import unblock
from fastols_kernels.linalg.packs import fetch, put
from fastols_kernels.linalg.triangles import cholesky, invert_panel
from fastols_kernels.linear.solve import WHITENER_SCALE, WHITENER_SQUARE
from fastols_kernels.reweighted.records import DIRECTION, POINT, Work, change, get, place
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import Mask, Vector, multiply_add, splat, store, where

# Each diagonal product grows by this share, so that rounding cannot make the matrix indefinite.
_CUSHION = 2.0**-46


@inline
def square_entry(work: Work, row: int, column: int) -> int:
    """Give the place of an entry of the whitener's square."""
    return (WHITENER_SQUARE + row) * (work.size + 1) + column


@inline
def column_scale(work: Work, column: int) -> Vector:
    """Give the power of two that a column is multiplied by, before the whitener's square."""
    return fetch(work.whitener, WHITENER_SCALE * (work.size + 1) + column, work.width)


@inline
def ones_coordinate(work: Work) -> Vector:
    """Give every row's first coordinate, which is 0 if the model has no intercept."""
    return fetch(work.whitener, square_entry(work, 0, 0), work.width) * column_scale(work, 0)


@inline
def inverse_entry(work: Work, row: int, column: int) -> Vector:
    """Give an entry of the inverse of the factor that `solve_products` found."""
    return fetch(work.triangles.inverse, row * work.triangles.stride + column, work.width)


@inner
def solve_products(products: Floats, ridge: float, work: Work) -> Vector:
    """Factor and invert the products, with this share of their trace added to the diagonal.

    Give the factor by which their rounding errors grow, or infinity if they are not definite.
    """
    triangles, size, width = work.triangles, work.size, work.width
    square, diagonal = triangles.factor, triangles.stride + 1
    unblock(products, triangles)
    trace = splat(0.0)
    for column in range(size):
        trace += fetch(square, column * diagonal, width)
    extra = where(trace > 0.0, trace, 1.0) * ridge
    for column in range(size):
        entry = multiply_add(fetch(square, column * diagonal, width), 1.0 + _CUSHION, extra)
        put(square, column * diagonal, width, entry)
        store(work.spare, column * LANES, entry)
    put(square, size * diagonal, width, 0.0)  # so that the residuals need no pivot
    is_definite = cholesky(triangles)
    put(triangles.reciprocals, size, width, 1.0)
    for begin in range(0, size + 1, triangles.panel):
        invert_panel(triangles, begin)
    growth = splat(0.0)
    for row in range(size):
        squares = splat(0.0)
        for column in range(row, size):
            entry = inverse_entry(work, row, column)
            squares = multiply_add(entry, entry, squares)
        growth = multiply_add(squares, get(work.spare, row), growth)
    return where(is_definite, growth, math.inf)


@inner
def take_solution(work: Work, chosen: Mask, unit: Vector, out: int) -> None:
    """Set one of the lists to the regression of the residuals on the coordinates, times `unit`."""
    for row in range(work.size):
        solution = -inverse_entry(work, row, work.size) * unit
        change(work.record, place(work, out, row), chosen, solution)


@inner
def divide_point(work: Work, chosen: Mask) -> None:
    """Multiply the point by the inverse of the products, and bring it back to a modest size."""
    record, size = work.record, splat(0.0)
    for column in range(work.size):
        value = splat(0.0)
        for row in range(column + 1):
            entry = get(record, place(work, POINT, row))
            value = multiply_add(inverse_entry(work, row, column), entry, value)
        store(work.spare, column * LANES, value)
        size += abs(value)
    for row in range(work.size):
        value = splat(0.0)
        for column in range(row, work.size):
            value = multiply_add(inverse_entry(work, row, column), get(work.spare, column), value)
        change(record, place(work, POINT, row), chosen, value / size)


@inner
def whiten_again(work: Work, chosen: Mask) -> None:
    """Make the coordinates orthonormal under the weights of the products that were last solved."""
    triangles, width = work.triangles, work.width
    for row in range(work.size):
        for column in range(work.size - 1, row - 1, -1):
            entry = splat(0.0)
            for between in range(row, column + 1):
                part = fetch(work.whitener, square_entry(work, row, between), width)
                entry = multiply_add(part, inverse_entry(work, between, column), entry)
            at = square_entry(work, row, column)
            put(work.whitener, at, width, where(chosen, entry, fetch(work.whitener, at, width)))
        for which in range(DIRECTION + 1):
            value = splat(0.0)
            for column in range(row, work.size):
                part = fetch(triangles.factor, row * triangles.stride + column, width)
                value = multiply_add(part, get(work.record, place(work, which, column)), value)
            change(work.record, place(work, which, row), chosen, value)
