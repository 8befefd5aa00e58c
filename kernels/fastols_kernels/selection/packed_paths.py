"""Penalised fits of small, well-conditioned models, with a model in each lane.

The problem is that of `active_set.py`. Each round guesses every coefficient's sign, solves the
normal equations under that guess, and corrects it wherever the Karush-Kuhn-Tucker conditions fail.
See Hintermüller, Ito and Kunisch (2002), "The primal-dual active set strategy as a semismooth
Newton method". Cross-products lose digits and the guesses can cycle, so a model that is nearly
collinear, fits perfectly or does not settle is left for `paths.py`.
"""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import Flags, Floats, Ints, aligned
from fastols_kernels.selection.active_set import TIE
from fastols_kernels.selection.paths import (
    LARGEST_RIDGE,
    LARGEST_THRESHOLD,
    HeldOut,
    Problems,
    add_error,
)
from fastols_kernels.simd.bits import bits_of
from fastols_kernels.simd.memory import address_of_table, gather_at
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Mask,
    Vector,
    any_lane,
    is_finite,
    lane_of,
    load,
    maximum,
    minimum,
    multiply_add,
    splat,
    sqrt,
    store,
    where,
)

MOST_COLUMNS = 30
_MOST_ROUNDS = 8
_LEAST_EIGENVALUE = 1e-3  # of the equations, scaled to a unit diagonal
_LEAST_RSS = 1e-12


class Pack(NamedTuple):
    """Scratch. Each entry is a vector, and a matrix has `size + 1` entries to a column."""

    columns: Floats  # the unit factors
    held_columns: Floats
    products: Floats  # of each column with those up to it
    factor: Floats  # L and the reciprocal of D, in L D L'
    # For each column:
    norms: Floats
    lengths: Floats
    held_norms: Floats
    gaps: Floats
    weights: Floats  # infinite for a constant
    units: Floats  # of its slope
    ridges: Floats  # squared
    signs: Floats  # 0 if it is inactive
    estimates: Floats
    row: Floats
    # For each point:
    alphas: Floats
    squares: Floats
    size: int


def new_pack(size: int, n_points: int) -> Pack:
    """Allocate the scratch for so many predictors and alphas."""
    counts = [(size + 2) ** 2] * 4 + [size + 2] * 10 + [n_points] * 2
    return Pack._make([*aligned(*(count * LANES for count in counts)), size])


@inline
def _get(values: Floats, place: int) -> Vector:
    return load(values, place * LANES)


@inline
def _put(values: Floats, place: int, value: Vector) -> None:
    store(values, place * LANES, value)


@inner
def _gather(table: Floats, rows: Ints, first: int, count: int, to: Floats, at: int) -> None:
    """Copy some columns of a table, with one of its rows in each lane."""
    for place in range(count):
        address = address_of_table(table) + 8 * (first + place)
        _put(to, at + place, gather_at(address, 8 * table.shape[1], rows))


@inner
def _gather_factors(table: Floats, rows: Ints, size: int, to: Floats) -> None:
    """Copy unit factors. A column ends one row below the diagonal."""
    pitch = table.shape[1] // (size + 1)
    for column in range(size + 1):
        _gather(table, rows, column * pitch, column + 2, to, column * (size + 2))


@inline
def _multiply_columns(pack: Pack) -> None:
    stride = pack.size + 2
    for column in range(pack.size + 1):
        for other in range(column + 1):
            product = splat(0.0)
            for row in range(other + 2):
                entry = _get(pack.columns, column * stride + row)
                product = multiply_add(entry, _get(pack.columns, other * stride + row), product)
            _put(pack.products, column * stride + other, product)


@inline
def _set_weights(pack: Pack) -> Vector:
    """Write the weights and units, mark every column that varies, and give the longest length."""
    longest, target = splat(0.0), _get(pack.norms, pack.size)
    for column in range(pack.size):
        length = _get(pack.lengths, column)
        longest = maximum(where(is_finite(length), length, 0.0), longest)
    for column in range(pack.size):
        varies = _get(pack.norms, column) > 0.0
        _put(pack.weights, column, where(varies, longest / _get(pack.lengths, column), math.inf))
        _put(pack.units, column, where(varies, target / _get(pack.norms, column), 0.0))
        _put(pack.signs, column, where(varies, 1.0, 0.0))
    return longest


@inner
def _set_ridges(pack: Pack, strength: Vector) -> None:
    root = minimum(sqrt(strength), LARGEST_THRESHOLD)
    for column in range(pack.size):
        ridge = minimum(root / _get(pack.lengths, column), LARGEST_RIDGE)
        _put(pack.ridges, column, ridge * ridge)


@inner
def _solve(pack: Pack, threshold: Vector, share: float) -> Vector:
    """Minimise under the signs, with a share of the equations' diagonal. Give the least pivot."""
    size, stride, factor, least = pack.size, pack.size + 2, pack.factor, splat(1.0)
    for column in range(size):
        at, sign = column * stride, _get(pack.signs, column)
        diagonal = _get(pack.products, at + column) + _get(pack.ridges, column)
        pull = threshold * sign * minimum(_get(pack.weights, column), LARGEST_THRESHOLD)
        pivot, effect = share * diagonal, _get(pack.products, size * stride + column) - pull
        for other in range(column):
            entry = _get(pack.products, at + other)
            for earlier in range(other):
                lower = _get(factor, other * stride + earlier)
                entry = multiply_add(-lower, _get(pack.row, earlier), entry)
            lower = entry * _get(factor, other * stride + other)
            _put(pack.row, other, entry)
            _put(factor, at + other, lower)
            pivot = multiply_add(-lower, entry, pivot)
            effect = multiply_add(-entry, _get(pack.estimates, other), effect)
        # An inactive column has an infinite pivot, so it takes no part in later ones.
        reciprocal = where(sign == 0.0, 0.0, 1.0 / pivot)
        _put(factor, at + column, reciprocal)
        _put(pack.estimates, column, where(sign == 0.0, 0.0, effect * reciprocal))
        least = minimum(where(sign == 0.0, 1.0, pivot), least)
    for column in range(size - 1, 0, -1):
        estimate = -_get(pack.estimates, column)
        for other in range(column):
            lower = _get(factor, column * stride + other)
            _put(pack.estimates, other, multiply_add(lower, estimate, _get(pack.estimates, other)))
    return least


@inner
def _correct_signs(pack: Pack, threshold: Vector, positive: bool) -> Mask:
    """Drop each column whose sign was wrong, and add each that would help. Mark where any did."""
    size, stride, changes = pack.size, pack.size + 2, splat(0.0)
    for column in range(size):
        sign, gradient = _get(pack.signs, column), _get(pack.products, size * stride + column)
        for other in range(size if any_lane(sign == 0.0) else 0):
            product = _get(pack.products, max(column, other) * stride + min(column, other))
            gradient = multiply_add(-product, _get(pack.estimates, other), gradient)
        limit = threshold * _get(pack.weights, column) * (1 + TIE) + 1e-15
        entering = where(gradient < -limit, 0.0 if positive else -1.0, 0.0)
        entering = where(gradient > limit, 1.0, entering)
        staying = where(sign * _get(pack.estimates, column) > 0.0, sign, 0.0)
        corrected = where(sign == 0.0, entering, staying)
        corrected = where(_get(pack.weights, column) == 0.0, 1.0, corrected)  # it has no penalty
        _put(pack.signs, column, corrected)
        changes += abs(corrected - sign)
    return changes > 0.0


@inner
def _residual_squares(columns: Floats, size: int, multiples: Floats) -> Vector:
    """Give the squared length of a combination of a unit factor's columns."""
    squares = splat(0.0)
    for row in range(size + 2):
        entry = splat(0.0)
        for column in range(max(row - 1, 0), size + 1):
            value = _get(columns, column * (size + 2) + row)
            entry = multiply_add(value, _get(multiples, column), entry)
        squares = multiply_add(entry, entry, squares)
    return squares


@inline
def _held_out_squares(pack: Pack) -> Vector:
    gap = _get(pack.gaps, pack.size)
    for column in range(pack.size):
        slope = _get(pack.estimates, column) * _get(pack.units, column)
        _put(pack.row, column, slope * _get(pack.held_norms, column))
        gap = multiply_add(-slope, _get(pack.gaps, column), gap)
    _put(pack.row, pack.size, -_get(pack.held_norms, pack.size))
    return multiply_add(gap, gap, _residual_squares(pack.held_columns, pack.size, pack.row))


@kernel
def follow_packed_paths(
    problems: Problems,
    models: Ints,
    owners: Ints,
    held: HeldOut,
    pack: Pack,
    positive: bool,
    first_owner: int,
    slopes: Floats,
    squares: Floats,
    is_solved: Flags,
) -> None:
    """Do as `follow_paths` does, for the models that this marks as solved.

    `models`, and their `owners`, are longer than `is_solved`: they fill whole packs.
    """
    size, n_points, l1_ratio = pack.size, problems.alphas.shape[1], problems.l1_ratio
    has_signs, is_held = l1_ratio > 0.0 or positive, len(held.unit_factors) > 0
    for first in range(0, len(is_solved), LANES):
        rows, count = models[first:], min(len(is_solved) - first, LANES)
        _gather_factors(problems.unit_factors, rows, size, pack.columns)
        _gather(problems.norms, rows, 0, size + 1, pack.norms, 0)
        _gather(problems.lengths, rows, 0, size, pack.lengths, 0)
        _gather(problems.alphas, owners[first:], 0, n_points, pack.alphas, 0)
        for lane in range(LANES):
            pack.row[lane] = problems.multiples[rows[lane]]
        multiple, longest = _get(pack.row, 0), _set_weights(pack)
        _multiply_columns(pack)
        _set_ridges(pack, _get(pack.alphas, n_points - 1) * multiple * (1 - l1_ratio))
        # The pivots stay positive only if less than the least eigenvalue is taken off.
        is_sound = _solve(pack, splat(0.0), 1 - _LEAST_EIGENVALUE) > 0.0
        if not any_lane(is_sound):
            continue
        if is_held:
            _gather_factors(held.unit_factors, rows, size, pack.held_columns)
            _gather(held.norms, rows, 0, size + 1, pack.held_norms, 0)
            _gather(held.gaps, rows, 0, size + 1, pack.gaps, 0)
        for column in range(size if has_signs else 0):
            _put(pack.signs, column, splat(0.0))
            _put(pack.estimates, column, splat(0.0))
        per_alpha = multiple * l1_ratio / longest / _get(pack.norms, size)
        for point in range(n_points):
            alpha = _get(pack.alphas, point)
            threshold = alpha * per_alpha
            if n_points > 1:
                _set_ridges(pack, alpha * multiple * (1 - l1_ratio))
            if has_signs and point == 0:
                _correct_signs(pack, threshold, positive)
            is_unsettled = ~is_sound
            for _ in range(_MOST_ROUNDS):
                _solve(pack, threshold, 1.0)
                if has_signs:
                    is_unsettled = _correct_signs(pack, threshold, positive)
                if not any_lane(is_unsettled & is_sound):
                    break
            _put(pack.estimates, size, splat(-1.0))
            rss = _residual_squares(pack.columns, size, pack.estimates)
            is_sound &= ~is_unsettled & (rss > _LEAST_RSS) & is_finite(rss + threshold)
            _put(pack.squares, point, _held_out_squares(pack) if is_held else rss)
            for column in range(0 if is_held else size):
                slope = _get(pack.estimates, column) * _get(pack.units, column)
                for lane in range(count):
                    slopes[owners[first + lane], point, column] = lane_of(slope, lane)
        for lane in range(count):
            is_solved[first + lane], row = bits_of(is_sound) >> lane & 1, owners[first + lane]
            for point in range(n_points if is_solved[first + lane] else 0):
                value = pack.squares[point * LANES + lane]
                if is_held:
                    add_error(held, rows[lane], value, squares, row - first_owner, point)
                else:
                    squares[row, point] = value
