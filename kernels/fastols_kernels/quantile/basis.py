"""A basis: as many rows as terms, which the plane passes through, with their inverse.

Column `j` of the inverse is an *edge*: the direction that lifts the plane by 1 at the row in
position `j`, and keeps it on the other rows. A position that has no row yet is free.
"""

import math
from typing import NamedTuple

import numpy as np

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import Floats, Ints, aligned, round_up
from fastols_kernels.quantile.frames import Frame
from fastols_kernels.quantile.rows import Rows, entry_of
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    exact_sum,
    lane_numbers,
    lane_of,
    load,
    multiply_add,
    product_error,
    splat,
    store,
    total,
    where,
)

FREE = -1
_MOST_CORRECTIONS = 30
_SETTLED = 2.0**-70  # residuals that are this share of their terms leave nothing to correct
_LAST_DIGITS = 2.0**-85  # of a double-double
_LEAK = 2.0**-44  # the share of a correction that rounding may spread to other coordinates


class Basis(NamedTuple):
    """Arrays have an entry for each position or term, and are padded to whole vectors."""

    stride: int
    rows: Ints
    earlier_rows: Ints
    weights: Floats  # 0 for a free position
    inverse: Floats  # a row for each coordinate
    products: Floats  # of an entering row with each edge
    values: Floats  # of the rows: each term and the target, with a lane for each position
    misses: Floats  # the rows' residuals
    correction: Floats


class Estimates(NamedTuple):
    """Scaled estimates, as sums of two parts."""

    high: Floats
    low: Floats


def new_basis(n_columns: int) -> Basis:
    """Allocate a basis."""
    stride = round_up(n_columns)
    square = n_columns * stride
    rows, earlier_rows = np.empty((2, stride), np.int64)
    return Basis(
        stride, rows, earlier_rows, *aligned(stride, square, stride, square, stride, stride)
    )


@inner
def clear_basis(basis: Basis, rank: int) -> None:
    """Free every position."""
    for left in range(0, rank, LANES):
        store(basis.weights, left, 0.0)
        for row in range(rank):
            store(
                basis.inverse,
                row * basis.stride + left,
                where(lane_numbers() == row - left, 1.0, 0.0),
            )
    for position in range(rank):
        basis.rows[position] = FREE


@inline
def _multiply_edges(basis: Basis, rank: int, vector: Floats, at: int, step: int) -> None:
    for left in range(0, rank, LANES):
        product = splat(0.0)
        for row in range(rank):
            edges = load(basis.inverse, row * basis.stride + left)
            product = multiply_add(vector[at + row * step], edges, product)
        store(basis.products, left, product)


@inline
def _pivot(basis: Basis, rank: int, position: int) -> None:
    """Take one step of Gauss-Jordan elimination, on the vector whose products are at hand."""
    reciprocal = 1.0 / basis.products[position]
    for row in range(rank):
        entry = basis.inverse[row * basis.stride + position] * reciprocal
        for left in range(0, rank, LANES):
            at = row * basis.stride + left
            edges = multiply_add(-entry, load(basis.products, left), load(basis.inverse, at))
            store(basis.inverse, at, where(lane_numbers() == position - left, entry, edges))


@inner
def exchange(basis: Basis, rank: int, position: int, rows: Rows, row: int) -> None:
    """Put a row in a position."""
    _multiply_edges(basis, rank, rows.coordinates, entry_of(row, rank), LANES)
    _pivot(basis, rank, position)
    basis.rows[position], basis.weights[position] = row, rows.weights[row]


@inner
def enter(basis: Basis, rank: int, vector: Floats, at: int, step: int, row: int) -> int:
    """Put a vector in the free position that has the largest pivot, and give that position."""
    _multiply_edges(basis, rank, vector, at, step)
    best, largest = 0, -1.0
    for position in range(rank):
        size = abs(basis.products[position]) if basis.rows[position] == FREE else -1.0
        best, largest = (position, size) if size > largest else (best, largest)
    _pivot(basis, rank, best)
    basis.rows[best] = row
    return best


@inner
def invert_afresh(basis: Basis, rank: int, rows: Rows) -> None:
    """Rid the inverse of the rounding that exchanges left. Rows may change their positions."""
    for position in range(rank):
        basis.earlier_rows[position] = basis.rows[position]
    clear_basis(basis, rank)
    for index in range(rank):
        row = basis.earlier_rows[index]
        if row != FREE:
            position = enter(basis, rank, rows.coordinates, entry_of(row, rank), LANES, row)
            basis.weights[position] = rows.weights[row]


@inline
def _measure_misses(
    basis: Basis, rank: int, estimates: Estimates, floor: float
) -> tuple[float, bool]:
    """Find the rows' residuals in double-double. Give their size, and whether it is negligible."""
    missed, unsettled = splat(0.0), splat(0.0)
    for left in range(0, rank, LANES):
        high, low = load(basis.values, rank * basis.stride + left), splat(0.0)
        size = abs(high) + floor
        for place in range(rank):
            value, estimate = (
                -load(basis.values, place * basis.stride + left),
                estimates.high[place],
            )
            high, lost = exact_sum(high, value * estimate)
            low += lost + multiply_add(value, estimates.low[place], product_error(value, estimate))
            size += abs(value * estimate)
        store(basis.misses, left, high + low)
        missed += abs(high + low)
        unsettled += where(abs(high + low) > _SETTLED * size, 1.0, 0.0)
    return lane_of(total(missed), 0), lane_of(total(unsettled), 0) == 0.0


@inline
def _correct(
    basis: Basis, rank: int, frame: Frame, estimates: Estimates, floor: float, is_last: bool
) -> None:
    """Move the plane by the misses. At last, make zero of what is no more than their noise."""
    largest = 0.0
    for row in range(rank):
        change = splat(0.0)
        for left in range(0, rank, LANES):
            edges = load(basis.inverse, row * basis.stride + left)
            change = multiply_add(edges, load(basis.misses, left), change)
        basis.correction[row] = lane_of(total(change), 0)
        largest = max(largest, abs(basis.correction[row]))
    for place in range(rank):
        step, reach = 0.0, 0.0
        for column in range(place, rank):
            entry = frame.whitener[place * frame.stride + column]
            step, reach = step + entry * basis.correction[column], reach + abs(entry)
        high, lost = exact_sum(estimates.high[place], step)
        high, low = exact_sum(high, lost + estimates.low[place])
        if is_last:
            is_noise = abs(high) <= 4.0 * abs(step) + reach * (
                _LEAK * largest + _LAST_DIGITS * floor
            )
            high, low = where(is_noise, 0.0, high), where(is_noise, 0.0, low)
        estimates.high[place], estimates.low[place] = lane_of(high, 0), lane_of(low, 0)


@inner
def interpolate(basis: Basis, rank: int, rows: Rows, frame: Frame, estimates: Estimates) -> None:
    """Move the plane onto the basis, by iterative refinement on the rows' exact values."""
    is_complete, floor = True, math.inf  # the least target that is not zero
    for place in range(rank + 1):
        for left in range(0, rank, LANES):
            store(basis.values, place * basis.stride + left, 0.0)
    for position in range(rank):
        row = basis.rows[position]
        is_complete &= row != FREE
        for place in range(rank + 1 if row != FREE else 0):
            value = rows.values[entry_of(row, rank + 1) + place * LANES]
            basis.values[place * basis.stride + position] = value
        target = abs(basis.values[rank * basis.stride + position])
        floor = min(floor, target) if target else floor
    floor = floor if floor < math.inf else 0.0
    # An outlier may have put the old estimates far away, so they are kept only where needed.
    for place in range(rank if is_complete else 0):
        estimates.high[place] = estimates.low[place] = 0.0
    before = math.inf
    for index in range(_MOST_CORRECTIONS):
        missed, is_settled = _measure_misses(basis, rank, estimates, floor)
        is_last = (
            is_settled
            or (index > 2 and not missed < 0.5 * before)
            or index == _MOST_CORRECTIONS - 1
        )
        _correct(basis, rank, frame, estimates, floor, is_last)
        if is_last:
            break
        before = missed
