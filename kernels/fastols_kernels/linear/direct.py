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
from fastols_kernels.linear import solve
from fastols_kernels.linear.factor import MOST_GROWTH
from fastols_kernels.linear.solve import Settings
from fastols_kernels.linear.window_sums import entry_of
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Mask,
    Vector,
    any_lane,
    first_lanes,
    load,
    multiply_add,
    registers,
    splat,
    sqrt,
    store,
    where,
)

MOST_COLUMNS = 16  # above this, the blocked Cholesky factorisation is quicker


class Products(NamedTuple):
    """A pack of `window_sums`."""

    packs: Floats
    at: int
    n_columns: int


class Workspace(NamedTuple):
    """Scratch and results, one vector an entry."""

    triangle: Floats  # V, column by column
    reciprocals: Floats  # of D
    variances: Floats  # the diagonal of the inverse of the predictors' products
    estimates: Floats
    errors: Floats
    summary: Floats


def new_workspace(n_columns: int) -> Workspace:
    """Allocate the scratch."""
    size = min(n_columns, MOST_COLUMNS)
    per_column = [round_up(size) * LANES] * 4
    return Workspace(*aligned(size * size * LANES, *per_column, round_up(solve.N_SUMMARY) * LANES))


@inline
def _product(products: Products, row: int, column: int) -> Vector:
    return load(products.packs, products.at + entry_of(row, column))


@inline
def _entry(work: Workspace, row: int, column: int) -> Vector:
    return load(work.triangle, entry_of(row, column))


@inline
def _add_column(
    column: int, products: Products, state: Floats, work: Workspace
) -> tuple[Vector, Vector, Vector]:
    """Write a column of V and, for a predictor, add its share to the variances.

    Give its entry of D, the part of its squares that slopes explain, and the intercept's entry in
    it with the shift undone.
    """
    entries, explained = registers(), splat(0.0)  # first the multiples of V's earlier columns
    mean = entries[0] = _product(products, 0, column) * load(work.reciprocals, 0)
    for earlier in range(1, column):
        overlap = _product(products, earlier, column)
        for row in range(earlier):
            part = _entry(work, row, earlier)
            overlap = multiply_add(part, _product(products, row, column), overlap)
        entries[earlier] = overlap * load(work.reciprocals, earlier * LANES)
        explained = multiply_add(overlap, entries[earlier], explained)
    pivot = _product(products, column, column) - mean * _product(products, 0, column) - explained
    for later in range(1, column):
        for row in range(later):
            entries[row] = multiply_add(_entry(work, row, later), entries[later], entries[row])
    top = -entries[0] - load(state, (SHIFT + column) * LANES)
    for row in range(1, column):
        top = multiply_add(entries[row], load(state, (SHIFT + row) * LANES), top)
    for row in range(column):
        store(work.triangle, entry_of(row, column), -entries[row])
    if column < products.n_columns - 1:
        reciprocal = 1.0 / pivot
        store(work.reciprocals, column * LANES, reciprocal)
        store(work.variances, column * LANES, reciprocal)
        for row in range(column):
            entry, variance = entries[row], load(work.variances, row * LANES)
            store(work.variances, row * LANES, multiply_add(entry * reciprocal, entry, variance))
    return pivot, explained, top


@inline
def _add_any_column(
    column: int, products: Products, state: Floats, work: Workspace
) -> tuple[Vector, Vector, Vector]:
    """Give the first columns code without loops, whose steering would outlast the arithmetic."""
    if column == 1:
        return _add_column(1, products, state, work)
    if column == 2:
        return _add_column(2, products, state, work)
    if column == 3:
        return _add_column(3, products, state, work)
    if column == 4:
        return _add_column(4, products, state, work)
    if column == 5:
        return _add_column(5, products, state, work)
    if column == 6:
        return _add_column(6, products, state, work)
    return _add_column(column, products, state, work)


@inline
def _is_clear(
    rss: Vector,
    settings: Settings,
    state: Floats,
    products: Products,
    work: Workspace,
) -> tuple[Mask, Vector]:
    """Mask the models that keep ten digits and are far from losing rank. Give their condition."""
    last, root_weight = products.n_columns - 1, sqrt(_product(products, 0, 0))
    condition, bulk, noise = splat(0.0), _product(products, last, last), splat(0.0)
    for row in range(last):
        squares, variance = _product(products, row, row), load(work.variances, row * LANES)
        slope = _entry(work, row, last)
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
    return is_accurate & (noise * products.n_columns < 0.1), condition


@inline
def solve_products(products: Products, settings: Settings, state: Floats, work: Workspace) -> bool:
    """Solve models with an intercept into `work`, and tell whether that answered all of them.

    `state` holds their counts and their shift.
    """
    last, is_definite = products.n_columns - 1, first_lanes(LANES)
    intercept_variance = 1.0 / _product(products, 0, 0)
    store(work.reciprocals, 0, intercept_variance)
    store(work.variances, 0, intercept_variance)
    column = 1
    while True:
        pivot, explained, top = _add_any_column(column, products, state, work)
        if column == last:
            break
        is_definite &= pivot > 0.0
        reciprocal = load(work.reciprocals, column * LANES)
        intercept_variance = multiply_add(top * reciprocal, top, intercept_variance)
        column += 1
    rss = pivot
    is_clear, condition = _is_clear(rss, settings, state, products, work)
    n_rows = load(state, (WEIGHT_SUM if settings.frequency else N_ROWS) * LANES)
    is_short = load(state, N_ROWS * LANES) < settings.min_rows
    if any_lane(~(is_short | (is_clear & is_definite & (n_rows > last)))):
        return False

    blank = where(is_short, math.nan, 0.0)
    residual_norm = sqrt(rss) + blank
    rse = sqrt(rss / (n_rows - last)) + blank
    store(work.estimates, 0, blank - top)
    store(work.errors, 0, rse * sqrt(intercept_variance))
    for row in range(1, last):
        slope = blank - _entry(work, row, last)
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
