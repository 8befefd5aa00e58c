"""From the cross-products of a wide pack straight to its solutions, where nothing is in doubt.

With A the products, this builds the unit upper triangle V for which V'AV is a diagonal D, a column
at a time. V's last column is minus the coefficients, D's last entry is the residual sum of squares,
and the inverse of A is V D⁻¹ V'. That needs no scaling and few square roots. A pack that has a
model near to any of `solve`'s special cases is left to it.
"""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inline
from fastols_kernels.layout import N_ROWS, SHIFT, WEIGHT_SUM, Floats, aligned, round_up
from fastols_kernels.linalg.triangles import Triangles
from fastols_kernels.linear import solve
from fastols_kernels.linear.factor import MOST_GROWTH
from fastols_kernels.linear.solve import Settings
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Mask,
    Vector,
    any_lane,
    first_lanes,
    load,
    multiply_add,
    splat,
    sqrt,
    store,
    where,
)

MOST_COLUMNS = 16  # above this, the blocked Cholesky factorisation is quicker


class Workspace(NamedTuple):
    """Scratch and results, one vector an entry."""

    triangle: Floats  # V, column by column
    reciprocals: Floats  # of D
    multiples: Floats
    variances: Floats  # the diagonal of the inverse of the predictors' products
    estimates: Floats
    errors: Floats
    summary: Floats


def new_workspace(n_columns: int) -> Workspace:
    """Allocate the scratch."""
    size = min(n_columns, MOST_COLUMNS)
    per_column = [round_up(size) * LANES] * 5
    return Workspace(*aligned(size * size * LANES, *per_column, round_up(solve.N_SUMMARY) * LANES))


@inline
def _product(triangles: Triangles, row: int, column: int) -> Vector:
    return load(triangles.factor, (row * triangles.stride + column) * LANES)


@inline
def _add_column(
    column: int, n_columns: int, triangles: Triangles, work: Workspace
) -> tuple[Vector, Vector]:
    """Write a column of V. Give its entry of D, and the part of its squares that slopes explain."""
    mean = _product(triangles, 0, column) * load(work.reciprocals, 0)
    explained = splat(0.0)
    store(work.multiples, 0, mean)
    for earlier in range(1, column):
        overlap = _product(triangles, earlier, column)
        for row in range(earlier):
            entry = load(work.triangle, (earlier * n_columns + row) * LANES)
            overlap = multiply_add(entry, _product(triangles, row, column), overlap)
        multiple = overlap * load(work.reciprocals, earlier * LANES)
        store(work.multiples, earlier * LANES, multiple)
        explained = multiply_add(overlap, multiple, explained)
    for row in range(column):
        entry = load(work.multiples, row * LANES)
        for later in range(row + 1, column):
            part = load(work.triangle, (later * n_columns + row) * LANES)
            entry = multiply_add(part, load(work.multiples, later * LANES), entry)
        store(work.triangle, (column * n_columns + row) * LANES, -entry)
    centred = _product(triangles, column, column) - mean * _product(triangles, 0, column)
    return centred - explained, explained


@inline
def _unshifted_top(column: int, n_columns: int, state: Floats, work: Workspace) -> Vector:
    """Give the intercept's entry in a column of V, with the shift undone."""
    entry = load(work.triangle, column * n_columns * LANES) - load(state, (SHIFT + column) * LANES)
    for row in range(1, column):
        part = load(work.triangle, (column * n_columns + row) * LANES)
        entry = multiply_add(-part, load(state, (SHIFT + row) * LANES), entry)
    return entry


@inline
def _is_clear(
    n_columns: int,
    rss: Vector,
    settings: Settings,
    state: Floats,
    triangles: Triangles,
    work: Workspace,
) -> tuple[Mask, Vector]:
    """Mask the models that keep ten digits and are far from losing rank. Give their condition."""
    last, root_weight = n_columns - 1, sqrt(_product(triangles, 0, 0))
    condition, bulk, noise = splat(0.0), _product(triangles, last, last), splat(0.0)
    for row in range(last):
        squares, variance = _product(triangles, row, row), load(work.variances, row * LANES)
        slope = load(work.triangle, (last * n_columns + row) * LANES)
        condition = multiply_add(variance, squares, condition)
        bulk = multiply_add(slope * squares, slope, bulk)
        if row:  # the uncentred norm is at most the shift's and the shifted column's together
            shift_norm = abs(load(state, (SHIFT + row) * LANES)) * root_weight
            rounding = solve.input_rounding(settings, row, shift_norm, root_weight)
            noise = multiply_add(rounding * variance, rounding, noise)
            noise = multiply_add(settings.precision[row] ** 2, variance * squares, noise)
    shift_norm = abs(load(state, (SHIFT + last) * LANES)) * root_weight
    rounding = solve.input_rounding(settings, last, shift_norm + sqrt(bulk), root_weight)
    is_accurate = (sqrt(rss) > rounding) & (bulk <= rss * (MOST_GROWTH - condition))
    return is_accurate & (noise * n_columns < 0.1), condition


@inline
def solve_products(
    n_columns: int, settings: Settings, state: Floats, triangles: Triangles, work: Workspace
) -> bool:
    """Solve models with an intercept into `work`, and tell whether that answered all of them.

    `state` holds their counts and their shift.
    """
    last, is_definite = n_columns - 1, first_lanes(LANES)
    intercept_variance = 1.0 / _product(triangles, 0, 0)
    store(work.reciprocals, 0, intercept_variance)
    store(work.variances, 0, intercept_variance)
    for column in range(1, last):
        pivot, _ = _add_column(column, n_columns, triangles, work)
        is_definite &= pivot > 0.0
        reciprocal = 1.0 / pivot
        store(work.reciprocals, column * LANES, reciprocal)
        store(work.variances, column * LANES, reciprocal)
        for row in range(column):
            entry = load(work.triangle, (column * n_columns + row) * LANES)
            variance = multiply_add(entry * reciprocal, entry, load(work.variances, row * LANES))
            store(work.variances, row * LANES, variance)
        top = _unshifted_top(column, n_columns, state, work)
        intercept_variance = multiply_add(top * reciprocal, top, intercept_variance)
    rss, explained = _add_column(last, n_columns, triangles, work)
    is_clear, condition = _is_clear(n_columns, rss, settings, state, triangles, work)
    n_rows = load(state, (WEIGHT_SUM if settings.frequency else N_ROWS) * LANES)
    is_short = load(state, N_ROWS * LANES) < settings.min_rows
    if any_lane(~(is_short | (is_clear & is_definite & (n_rows > last)))):
        return False

    blank = where(is_short, math.nan, 0.0)
    residual_norm = sqrt(rss) + blank
    rse = sqrt(rss / (n_rows - last)) + blank
    store(work.estimates, 0, blank - _unshifted_top(last, n_columns, state, work))
    store(work.errors, 0, rse * sqrt(intercept_variance))
    for row in range(1, last):
        slope = blank - load(work.triangle, (last * n_columns + row) * LANES)
        store(work.estimates, row * LANES, slope)
        store(work.errors, row * LANES, rse * sqrt(load(work.variances, row * LANES)))
    store(work.summary, solve.STATUS * LANES, where(is_short, solve.TOO_FEW_ROWS, solve.OK))
    store(work.summary, solve.RANK * LANES, blank + last)
    store(work.summary, solve.RESIDUAL_NORM * LANES, residual_norm)
    store(work.summary, solve.EXPLAINED_NORM * LANES, sqrt(explained) + blank)
    store(work.summary, solve.R2 * LANES, explained / (explained + rss) + blank)
    store(work.summary, solve.ERROR * LANES, 0.0)
    store(work.summary, solve.CONDITION * LANES, sqrt(condition) + blank)
    store(work.summary, solve.N * LANES, n_rows)
    return True
