"""Penalised fits along a path of falling strengths, and their errors on held-out rows.

A path starts from no active column, and each point starts from the one before. The lasso's
estimates are linear in its threshold until the active set changes, so one solution serves every
point up to that change.
"""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, kernel
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.selection.active_set import (
    ACTIVE,
    INACTIVE,
    ActiveSet,
    add_run,
    append,
    back_substitute,
    clear,
    height_of,
    minimise,
    product,
    restart,
)
from fastols_kernels.selection.ridge import solve_ridge

LARGEST_RIDGE, LARGEST_THRESHOLD = 1e150, 1e300
_CLEAR_OF_ROUNDING = 1 + 1e-12


class Problems(NamedTuple):
    """What to minimise: RSS / 2 + alpha × multiple × (l1_ratio × |b| + (1 - l1_ratio) × b² / 2).

    All but `alphas` have a row for each unit factor.
    """

    unit_factors: Floats
    norms: Floats
    lengths: Floats  # of the predictors, in the units in which they are penalised; else infinite
    multiples: Floats
    owners: Ints  # its row of `alphas`
    alphas: Floats  # falling along each row
    l1_ratio: float


class HeldOut(NamedTuple):
    """For each unit factor, rows that it was not fitted to. All are empty if there are none."""

    unit_factors: Floats
    norms: Floats
    gaps: Floats  # their means less the fit's, times the root of their total weight
    scales: Floats  # what to multiply their squared error by, before it is squared again


@inline
def add_error(held: HeldOut, model: int, error: float, sums: Floats, row: int, point: int) -> None:
    """Add a fold's squared error to the first half of a row, and its square to the second."""
    sums[row, point] += error
    sums[row, sums.shape[1] // 2 + point] += (error * held.scales[model]) ** 2


@inline
def _fall(alphas: Floats, first: int, point: int) -> float:
    """Give the share by which alpha falls from one point to another."""
    return (alphas[first] - alphas[point]) / alphas[first] if alphas[first] else 0.0


@inline
def _set_ridges(lengths: Floats, strength: float, work: ActiveSet) -> None:
    root = min(math.sqrt(strength), LARGEST_THRESHOLD)
    for column in range(work.size):
        work.ridges[column] = min(root / lengths[column], LARGEST_RIDGE) if root else 0.0


@inline
def _refactor(unit_factor: Floats, work: ActiveSet, count: int, takes_all: bool) -> int:
    """Factor the active columns, or all that vary, under new ridges. Give their count."""
    restart(unit_factor, work)
    n_taken = 0
    for column in range(0 if count or takes_all else work.size):
        if work.weights[column] == 0.0:  # it has no penalty, so it is active from the start
            work.columns[count], work.signs[count], work.estimates[count] = column, 0.0, 0.0
            count += 1
    for slot in range(work.size if takes_all else count):
        column, sign = (slot, 0.0) if takes_all else (work.columns[slot], work.signs[slot])
        work.roles[column], work.estimates[n_taken] = INACTIVE, work.estimates[slot]
        if work.weights[column] < math.inf:
            n_taken += append(unit_factor, work, n_taken, column, sign, False)
        if work.weights[column] == 0.0 and work.roles[column] == INACTIVE:
            work.weights[column] = math.inf  # other columns with no penalty span it
    return n_taken


@inline
def _room_to_fall(unit_factor: Floats, work: ActiveSet, threshold: float, count: int) -> float:
    """Give how far the lasso's threshold can fall before the active set changes.

    `solution` is left with how much each estimate would rise if the threshold fell to zero.
    """
    for slot in range(count):
        work.solution[slot] = work.pulls[slot]
    back_substitute(work, count)
    room = math.inf
    for slot in range(count):
        if work.signs[slot] * work.solution[slot] < 0.0:
            room = min(room, -work.estimates[slot] / work.solution[slot])
        work.solution[slot] *= threshold
    for column in range(work.size):
        weight = work.weights[column]
        if work.roles[column] != ACTIVE and weight < math.inf:
            rate = product(unit_factor, column * work.pitch, work.pull, 0, height_of(work, column))
            for sign in (1.0, 1.0 if work.positive else -1.0):
                if weight > sign * rate:
                    slack = threshold * weight - sign * work.gradients[column]
                    room = min(room, slack / (weight - sign * rate))
    return room


@inline
def _held_out_squares(
    held: HeldOut, model: int, norms: Floats, work: ActiveSet, count: int, scratch: Floats
) -> tuple[float, float, float]:
    """Give the held-out squared error as a quadratic in `_fall`, the constant first."""
    unit_factor, held_norms, gaps = held.unit_factors[model], held.norms[model], held.gaps[model]
    size = work.size
    pitch = held.unit_factors.shape[1] // (size + 1)
    clear(scratch, 0, 2 * pitch)
    add_run(held_norms[size], unit_factor, size * pitch, scratch, 0, pitch)
    gap, gap_rate = gaps[size], 0.0
    for slot in range(count):
        column = work.columns[slot]
        unit = norms[size] / norms[column]
        slope, rate = work.estimates[slot] * unit, work.solution[slot] * unit
        add_run(-slope * held_norms[column], unit_factor, column * pitch, scratch, 0, pitch)
        add_run(-rate * held_norms[column], unit_factor, column * pitch, scratch, pitch, pitch)
        gap, gap_rate = gap - slope * gaps[column], gap_rate - rate * gaps[column]
    return (
        product(scratch, 0, scratch, 0, pitch) + gap * gap,
        2 * (product(scratch, 0, scratch, pitch, pitch) + gap * gap_rate),
        product(scratch, pitch, scratch, pitch, pitch) + gap_rate * gap_rate,
    )


@inline
def _write_points(
    alphas: Floats,
    first: int,
    stop: int,
    norms: Floats,
    work: ActiveSet,
    count: int,
    rss: float,
    slopes: Floats,
) -> None:
    for point in range(first, stop):
        for column in range(work.size):
            slopes[point, column] = 0.0 * rss
    for slot in range(0 if math.isnan(rss) else count):
        column = work.columns[slot]
        unit = norms[work.size] / norms[column]
        for point in range(first, stop):
            rise = _fall(alphas, first, point) * work.solution[slot]
            slopes[point, column] = (work.estimates[slot] + rise) * unit


@inline
def _write_rss(
    alphas: Floats,
    first: int,
    stop: int,
    work: ActiveSet,
    rss: float,
    shares: Floats,
) -> None:
    """Write the RSS at each point: the lasso's exceeds the least by a multiple of alpha squared."""
    shares[first] = rss
    if stop > first + 1:
        least = product(work.unexplained, 0, work.unexplained, 0, work.pitch)
        for point in range(first + 1, stop):
            shares[point] = least + max(rss - least, 0.0) * (1 - _fall(alphas, first, point)) ** 2


@kernel
def follow_paths(
    problems: Problems,
    models: Ints,
    held: HeldOut,
    work: ActiveSet,
    scratch: Floats,
    first_owner: int,
    slopes: Floats,
    squares: Floats,
) -> None:
    """Fit some unit factors at each of their alphas. A point that does not converge gets NaN.

    The results go in the owner's row, counted from `first_owner`. They are the slopes, and in
    `squares` the RSS as a share of the total. If rows are held out, their squared errors are added
    to `squares` instead, by `add_error`.
    """
    size, n_points, l1_ratio = work.size, problems.alphas.shape[1], problems.l1_ratio
    is_ridge = l1_ratio == 0.0 and not work.positive
    for index in range(len(models)):
        model = models[index]
        unit_factor, norms, lengths = (
            problems.unit_factors[model],
            problems.norms[model],
            problems.lengths[model],
        )
        alphas, row = problems.alphas[problems.owners[model]], problems.owners[model] - first_owner
        multiple, longest = problems.multiples[model], 0.0
        for column in range(size):
            longest = max(longest, lengths[column] if lengths[column] < math.inf else 0.0)
        for column in range(size):
            varies = norms[column] > 0.0 and norms[size] > 0.0
            work.weights[column] = longest / lengths[column] if varies else math.inf
            work.roles[column] = INACTIVE
        per_alpha = min(multiple * l1_ratio / longest / norms[size], LARGEST_THRESHOLD)
        per_alpha = per_alpha if l1_ratio and longest > 0.0 and norms[size] > 0.0 else 0.0
        count, point, is_stale = 0, 0, True
        while point < n_points:  # each round writes at least one point
            threshold = min(alphas[point] * per_alpha, LARGEST_THRESHOLD)
            if is_stale or l1_ratio < 1.0:
                _set_ridges(lengths, alphas[point] * multiple * (1 - l1_ratio), work)
            rss = math.nan
            if is_ridge:
                count, rss = solve_ridge(unit_factor, work)
            if math.isnan(rss):
                if is_stale or l1_ratio < 1.0:
                    count = _refactor(unit_factor, work, count, is_ridge)
                count, rss = minimise(unit_factor, work, threshold, count)
            stop, is_stale = point + 1, math.isnan(rss)
            if (
                l1_ratio == 1.0
                and stop < n_points
                and not is_stale
                and threshold < LARGEST_THRESHOLD
            ):
                lowest = threshold * _CLEAR_OF_ROUNDING - _room_to_fall(
                    unit_factor, work, threshold, count
                )
                while stop < n_points and alphas[stop] * per_alpha > lowest:
                    stop += 1
            for slot in range(count if stop == point + 1 else 0):
                work.solution[slot] = 0.0
            if len(held.unit_factors):
                constant, linear, square = _held_out_squares(
                    held, model, norms, work, count, scratch
                )
                for at in range(point, stop):
                    fall = _fall(alphas, point, at)
                    error = max(constant + fall * (linear + fall * square), 0.0) + 0.0 * rss
                    add_error(held, model, error, squares, row, at)
            else:
                _write_points(alphas, point, stop, norms, work, count, rss, slopes[row])
                _write_rss(alphas, point, stop, work, rss, squares[row])
            point = stop
