"""Penalised least squares at one strength, by an active-set method on a unit factor.

With columns and target of unit length, it minimises

    RSS / 2 + sum over j of (threshold × weight[j] × |b[j]| + (ridge[j] × b[j])² / 2).

The *active* columns are those whose coefficient is not zero. Given their signs, the minimum is a
least-squares problem, in which each has one more row that holds its ridge. It is solved by QR, so
no cross-product is formed. A column leaves when its coefficient reaches zero on the way to that
minimum, and enters when its gradient exceeds its threshold. Every step lowers the objective, and
the method stops when no column can enter: the Karush-Kuhn-Tucker conditions then hold.
See Osborne, Presnell and Turlach (2000), "A new approach to variable selection in least squares".

A vector of Q has its ridge rows first, in reverse order, so that its non-zero rows are one run.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import Floats, Ints, aligned, round_up
from fastols_kernels.linear.solve import FACTOR_NOISE
from fastols_kernels.selection.subsets import PERFECT
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import lane_of, load, multiply_add, splat, store, total

INACTIVE, ACTIVE, REJECTED = range(3)
TIE = 1e-12  # a gradient must exceed its threshold by this share
_SPANNED, _NEGLIGIBLE_RIDGE, _TINY_PIVOT = 1e-13, 1e-28, 1e-40
# A column that keeps less of its squared length is projected again. Without signs, no gradient is
# taken from Q, and the solution is stable however far Q is from orthogonal.
_CANCELLED, CANCELLED_UNSIGNED = 2.0**-10, 2.0**-30
_FEWEST_ENTERING = 8


class ActiveSet(NamedTuple):
    """Scratch for one model. The active columns are numbered by their *slots* in the factor."""

    q: Floats  # a vector for each slot, `length` apart
    r: Floats  # column by column, `stride` apart
    unexplained: Floats  # the part of the target outside Q
    pull: Floats  # Q × `pulls`, so that the residual is `unexplained` + threshold × `pull`
    residual: Floats  # in the unit factor's rows
    # For each slot:
    effects: Floats  # Q' × target
    pulls: Floats  # the solution of R' × pulls = signs × weights
    estimates: Floats
    signs: Floats  # 0 if the coefficient may take either
    solution: Floats
    cosines: Floats
    sines: Floats
    columns: Ints
    heights: Ints  # the unit factor's rows that its vector of Q reaches
    # For each column:
    weights: Floats  # infinite for a constant, and 0 for a column with no penalty
    ridges: Floats
    gradients: Floats
    excesses: Floats
    roles: Ints
    size: int
    pitch: int
    n_ridge_rows: int
    length: int
    capacity: int
    stride: int
    positive: bool
    most_steps: int


def new_active_set(
    size: int, pitch: int, has_ridge: bool, positive: bool, most_steps: int
) -> ActiveSet:
    """Allocate the scratch for so many predictors."""
    n_ridge_rows = round_up(size) * has_ridge
    capacity = size if has_ridge else min(size, pitch + 1)
    length, stride = n_ridge_rows + pitch, round_up(capacity + 1)
    q, r, unexplained, pull, residual, *rest = aligned(
        (capacity + 1) * length,
        capacity * stride,
        length,
        length,
        pitch,
        *[stride] * 7,
        *[size] * 4,
    )
    columns, heights, roles = np.zeros((3, size + 1), np.int64)
    fields: list[Any] = [q, r, unexplained, pull, residual, *rest[:7], columns, heights, *rest[7:]]
    fields += [roles, size, pitch, n_ridge_rows, length, capacity, stride, positive, most_steps]
    return ActiveSet._make(fields)


@inline
def product(first: Floats, at: int, second: Floats, other: int, length: int) -> float:
    """Multiply runs of whole vectors from two arrays."""
    result = splat(0.0)
    for part in range(length // LANES):
        offset = part * LANES
        result = multiply_add(load(first, at + offset), load(second, other + offset), result)
    return lane_of(total(result), 0)


@inline
def add_run(times: float, source: Floats, at: int, target: Floats, to: int, length: int) -> None:
    """Add a multiple of a run of whole vectors to a run of another array."""
    for part in range(length // LANES):
        offset = part * LANES
        value = multiply_add(times, load(source, at + offset), load(target, to + offset))
        store(target, to + offset, value)


@inline
def clear(values: Floats, at: int, length: int) -> None:
    """Zero a run of whole vectors."""
    for part in range(length // LANES):
        store(values, at + part * LANES, 0.0)


@inline
def height_of(work: ActiveSet, column: int) -> int:
    """Count the rows of a unit factor's column that may not be zero, in whole vectors."""
    return min((column + 1 + LANES) & -LANES, work.pitch)


@inline
def _run_of(work: ActiveSet, slot: int) -> tuple[int, int]:
    """Give the first row and the length of the run that a slot's vector of Q fills."""
    first = max(work.n_ridge_rows - 1 - slot, 0) & -LANES
    return first, work.n_ridge_rows + work.heights[slot] - first


@inline
def restart(unit_factor: Floats, work: ActiveSet) -> None:
    """Empty the factor."""
    clear(work.unexplained, 0, work.n_ridge_rows)
    for at in range(0, work.pitch, LANES):
        store(
            work.unexplained, work.n_ridge_rows + at, load(unit_factor, work.size * work.pitch + at)
        )


@inner
def append(
    unit_factor: Floats, work: ActiveSet, slot: int, column: int, sign: float, may_be_spanned: bool
) -> bool:
    """Extend the factor by a column, by Gram-Schmidt, and tell whether it was taken.

    A column that the others span is taken only if trading them for it lowers the penalty. Its tiny
    pivot then makes the next step that trade, which goes on until one of them leaves.
    """
    if slot == work.capacity:
        return False
    q, at, entries, height = work.q, slot * work.length, slot * work.stride, height_of(work, column)
    clear(q, at, work.length)
    for row in range(0, height, LANES):
        store(q, at + work.n_ridge_rows + row, load(unit_factor, column * work.pitch + row))
    ridge = work.ridges[column]
    if work.n_ridge_rows:
        q[at + work.n_ridge_rows - 1 - slot] = ridge
    work.heights[slot] = max(height, work.heights[slot - 1]) if slot else height
    first, length = _run_of(work, slot)
    squares = 1.0 + ridge * ridge
    for repeat in range(3):
        for other in range(slot):
            start, count = _run_of(work, other)
            share = product(q, other * work.length + start, q, at + start, count)
            add_run(-share, q, other * work.length + start, q, at + start, count)
            work.r[entries + other] = work.r[entries + other] + share if repeat else share
        before, squares = squares, product(q, at + first, q, at + first, length)
        is_signed = sign != 0.0 or work.weights[column] == 0.0  # later columns may have signs
        if squares > (_CANCELLED if is_signed else CANCELLED_UNSIGNED) * before:
            break
    pull = sign * work.weights[column]
    for other in range(slot):
        pull -= work.r[entries + other] * work.pulls[other]
    pivot = math.sqrt(squares)
    reciprocal = 1.0 / pivot
    if pivot < _SPANNED and ridge < _NEGLIGIBLE_RIDGE:
        if not (may_be_spanned and sign * pull < -100 * TIE * work.weights[column]):
            return False
        pivot, reciprocal = _TINY_PIVOT, 0.0
    for row in range(first, first + length, LANES):
        store(q, at + row, load(q, at + row) * reciprocal)
    effect = product(q, at + first, work.unexplained, first, length)
    add_run(-effect, q, at + first, work.unexplained, first, length)
    work.r[entries + slot], work.effects[slot], work.pulls[slot] = pivot, effect, pull / pivot
    work.columns[slot], work.signs[slot], work.roles[column] = column, sign, ACTIVE
    return True


@inline
def _rotate(values: Floats, at: int, cosine: float, sine: float) -> None:
    upper, lower = values[at], values[at + 1]
    values[at], values[at + 1] = cosine * upper + sine * lower, cosine * lower - sine * upper


@inline
def _close_ridge_row(values: Floats, top: int, slot: int, last: int) -> None:
    for later in range(slot, last):
        values[top - later] = values[top - later - 1]
    values[top - last] = 0.0


@inline
def _remove(work: ActiveSet, slot: int, last: int) -> None:
    """Take a slot out of the factor, and restore its triangle by Givens rotations."""
    q, r, length = work.q, work.r, work.length
    work.roles[work.columns[slot]] = INACTIVE
    for new in range(slot, last):
        at = new * work.stride
        for row in range(new + 2):
            r[at + row] = r[at + work.stride + row]
        for row in range(slot, new):
            _rotate(r, at + row, work.cosines[row], work.sines[row])
        norm = math.sqrt(r[at + new] ** 2 + r[at + new + 1] ** 2)
        cosine, sine = r[at + new] / norm, r[at + new + 1] / norm
        r[at + new], work.cosines[new], work.sines[new] = norm, cosine, sine
        _rotate(work.effects, new, cosine, sine)
        _rotate(work.pulls, new, cosine, sine)
        first, count = _run_of(work, new + 1)
        for row in range(new * length + first, new * length + first + count, LANES):
            upper, lower = load(q, row), load(q, row + length)
            store(q, row, multiply_add(cosine, upper, sine * lower))
            store(q, row + length, multiply_add(cosine, lower, -sine * upper))
        work.columns[new], work.heights[new] = work.columns[new + 1], work.heights[new + 1]
        work.estimates[new], work.signs[new] = work.estimates[new + 1], work.signs[new + 1]
    add_run(work.effects[last], q, last * length, work.unexplained, 0, length)
    if work.n_ridge_rows:
        _close_ridge_row(work.unexplained, work.n_ridge_rows - 1, slot, last)
        for new in range(slot, last):
            _close_ridge_row(q, new * length + work.n_ridge_rows - 1, slot, last)


@inline
def back_substitute(work: ActiveSet, count: int) -> None:
    """Replace `solution` by the inverse of R times it."""
    for slot in range(count - 1, -1, -1):
        at = slot * work.stride
        value = work.solution[slot] = work.solution[slot] / work.r[at + slot]
        whole = slot & -LANES
        add_run(-value, work.r, at, work.solution, 0, whole)
        for row in range(whole, slot):
            work.solution[row] -= value * work.r[at + row]


@inline
def _descend(work: ActiveSet, threshold: float, count: int, n_old: int) -> tuple[int, bool]:
    """Reach the minimum over the active columns, dropping those that would change sign.

    Give the number that remain, and whether any of the slots from `n_old` on has moved.
    """
    has_moved = False
    for _ in range(count + 1):
        for slot in range(count):
            work.solution[slot] = work.effects[slot] - threshold * work.pulls[slot]
        back_substitute(work, count)
        share, blocker = 1.0, -1
        for slot in range(count):
            now, sign = work.estimates[slot], work.signs[slot]
            if sign and sign * work.solution[slot] <= 0.0:
                limit = now / (now - work.solution[slot]) if sign * now > 0.0 else 0.0
                if limit <= share:
                    share, blocker = limit, slot
        has_moved |= share > 0.0 and count > n_old
        if blocker < 0:
            for slot in range(count):
                work.estimates[slot] = work.solution[slot]
            break
        for slot in range(count):
            work.estimates[slot] += share * (work.solution[slot] - work.estimates[slot])
        count, n_old = count - 1, n_old - (blocker < n_old)
        _remove(work, blocker, count)
    return count, has_moved


@inline
def _update_residual(work: ActiveSet, threshold: float, count: int) -> float:
    """Write `pull` and `residual`, in the unit factor's rows. Give the RSS."""
    first, pitch = work.n_ridge_rows, work.pitch
    clear(work.pull, 0, pitch)
    for slot in range(count if threshold else 0):
        at = slot * work.length + first
        add_run(work.pulls[slot], work.q, at, work.pull, 0, work.heights[slot])
    # What is left of a perfect fit is rounding, which would pull on the other columns.
    is_left = first > 0 or product(work.unexplained, 0, work.unexplained, 0, pitch) > PERFECT
    for at in range(0, pitch, LANES):
        unexplained = load(work.unexplained, first + at) * (1.0 if is_left else 0.0)
        store(work.residual, at, multiply_add(threshold, load(work.pull, at), unexplained))
    return product(work.residual, 0, work.residual, 0, pitch)


@inline
def _find_excesses(unit_factor: Floats, work: ActiveSet, threshold: float, rss: float) -> None:
    """Write each inactive column's gradient, and how far it is beyond its threshold."""
    rounding = FACTOR_NOISE * math.sqrt(rss)
    for column in range(work.size):
        work.excesses[column] = 0.0
        if work.roles[column] != ACTIVE and work.weights[column] < math.inf:
            gradient = product(
                unit_factor, column * work.pitch, work.residual, 0, height_of(work, column)
            )
            work.gradients[column] = gradient
            if work.roles[column] == INACTIVE:
                limit = threshold * work.weights[column] * (1 + TIE) + rounding
                work.excesses[column] = (gradient if work.positive else abs(gradient)) - limit


@inner
def minimise(
    unit_factor: Floats, work: ActiveSet, threshold: float, count: int
) -> tuple[int, float]:
    """Go from the first `count` slots to the minimum. Give its count of slots, and its RSS.

    The RSS is NaN if the minimum was not reached.
    """
    n_old, strongest = count, -1
    for _ in range(work.most_steps):
        count, has_moved = _descend(work, threshold, count, n_old)
        if has_moved or strongest < 0:
            for column in range(work.size):
                if work.roles[column] == REJECTED:
                    work.roles[column] = INACTIVE
        elif work.roles[strongest] == INACTIVE:  # only rounding made it seem to help
            work.roles[strongest] = REJECTED
        rss = _update_residual(work, threshold, count)
        if not rss < math.inf:
            break
        if count == work.size:
            return count, rss
        _find_excesses(unit_factor, work, threshold, rss)
        n_old = count
        for place in range(_FEWEST_ENTERING + count // 4):
            best, most = -1, 0.0
            for column in range(work.size):
                if work.excesses[column] > most:
                    best, most = column, work.excesses[column]
            if place == 0:
                strongest = best
            if best < 0:
                break
            work.excesses[best], work.estimates[count] = 0.0, 0.0
            sign = math.copysign(1.0, work.gradients[best])
            if not append(unit_factor, work, count, best, sign, place == 0):
                break
            count += 1
            if work.r[(count - 1) * (work.stride + 1)] == _TINY_PIVOT:
                break
        if strongest < 0:
            return count, rss
    return count, math.nan
