"""The simplex method for the least sum of w (q - [r < 0]) r over the residuals r.

It is Barrodale and Roberts' (1973, SIAM J. Numer. Anal. 10), in revised form: a step leaves one row
of the basis along the steepest edge, and goes on past other rows for as long as the loss falls.
That is a weighted quantile of the places where residuals change sign (Bloomfield and Steiger 1980).

Ties would allow steps of no length, and so cycles. Each *round* of steps therefore starts from
residuals that are jittered, far below their size and on their own side of the plane. Only rows of
the basis have a residual of zero. The estimates always come from the rows' exact values, and the
search ends when a round that starts from them takes no step.

Where many planes have the least loss, the one with the least coordinates, compared in order, is
taken. With an intercept that is the lowest plane, as for a sample quantile.
"""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import Floats
from fastols_kernels.quantile.basis import (
    FREE,
    Basis,
    Estimates,
    clear_basis,
    exchange,
    interpolate,
    invert_afresh,
)
from fastols_kernels.quantile.frames import Frame, Model
from fastols_kernels.quantile.rows import (
    Rows,
    add_pulls,
    multiply_rows,
    pull_of,
    residuals_at,
    total_pull,
)
from fastols_kernels.quantile.selecting import Pairs, append_pairs, select_weighted
from fastols_kernels.simd.bits import bits_of, lowest_bit
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Vector,
    first_lanes,
    greatest,
    lane_numbers,
    lane_of,
    load,
    maximum,
    multiply_add,
    splat,
    sqrt,
    store,
    total,
    where,
)

OPTIMAL, UNBOUNDED, UNFINISHED = range(3)

_JITTER = 2.0**-36  # as a share of a residual
_TIED_JITTER, _LEAST_JITTER = 2.0**-20, 1e-200  # as a share of a tied row's rounding, and at least
_CANCELLED = 2.0**-48  # a step that leaves this share of a residual has landed on its row
_ABOVE_UNDERFLOW = 1e-280
_SUM_NOISE, _SLOPE_NOISE = 2.0**-49, 2.0**-40  # shares of all the pulls, and of one row's pull
_MOST_WHITENING_NOISE, _MOST_FLAT = 2.0**-34, 1e-6
_NEGLIGIBLE = 1e-8  # an entry of an edge, as a share of its length
_LEAST_PIVOT = 1e-10  # a smaller cosine between a row and an edge may be only rounding
_ANY_STEP = 1e308
_MOST_ROUNDS = 200
# A round's jitter hides only what is ten digits below its steps. After so many optima the rounds
# have crossed the range of float64, and only rounding tells one from the next.
_ENOUGH_OPTIMA = 48
_ROUNDER = 1.5 * 2.0**52


class Search(NamedTuple):
    """The simplex method's scratch."""

    jitter: Floats  # per row, from -1/2 to 1/2
    rates: Floats  # per row: how fast the plane rises there along the edge
    crossings: Floats  # per row: the step at which the plane meets it
    pairs: Pairs
    spare: Pairs
    outside: Floats  # the pull of rows that were screened out, its carry, and its `total_pull`
    gradient: Floats  # the pull of all rows, and its carry
    direction: Floats
    gains: Floats  # per position: how fast the loss falls along its edge, the better way
    signs: Floats  # which way that is
    edge_lengths: Floats
    tolerances: Floats  # of the gains


@inline
def _fraction(value: Vector) -> Vector:
    return value - ((value + _ROUNDER) - _ROUNDER)


@inline
def _with_sign(value: Vector, signed: Vector) -> Vector:
    return where(signed > 0.0, abs(value), -abs(value))


@inner
def _draw_jitter(n_rows: int, jitter: Floats) -> None:
    """Hash the rows' numbers. A jitter that is linear in them would keep a trend's ties."""
    for at in range(0, n_rows, LANES):
        spread = _fraction((lane_numbers() + (at + 1)) * 0.6180339887498949)
        drawn = _fraction(spread * (spread + 0.7) * 40503.7)
        store(jitter, at, where(drawn == 0.0, 0.25, drawn))


@inner
def _start_round(
    rows: Rows, n_rows: int, model: Model, basis: Basis, estimates: Floats, jitter: Floats
) -> None:
    """Compute jittered residuals and their pulls. A tied row stays on the side where it was."""
    for at in range(0, n_rows, LANES):
        residual, rounding = residuals_at(rows, at, model.rank, estimates)
        drawn, before, weight = load(jitter, at), load(rows.residuals, at), load(rows.weights, at)
        side = where(before == 0.0, drawn, _with_sign(drawn, before))
        tied = side * multiply_add(rounding, _TIED_JITTER, _LEAST_JITTER)
        jittered = multiply_add(residual, drawn * _JITTER, residual)
        residual = where(abs(residual) < _LEAST_JITTER, tied, jittered)
        store(rows.residuals, at, where(weight > 0.0, residual, 0.0))
        store(rows.pulls, at, pull_of(residual, weight, model.q))
    for position in range(model.rank):
        row = basis.rows[position]
        if row != FREE:
            rows.residuals[row] = rows.pulls[row] = 0.0


@inner
def _price(rows: Rows, n_rows: int, model: Model, basis: Basis, search: Search, pull: float) -> int:
    """Find each edge's gain. Give the position of the steepest, else a free one, else -1."""
    rank, q, stride, gradient = model.rank, model.q, basis.stride, search.gradient
    for left in range(0, rank, LANES):
        store(gradient, left, load(search.outside, left))
        store(gradient, stride + left, load(search.outside, stride + left))
    add_pulls(rows, n_rows, rank, gradient, 0, stride)
    chosen, steepest = -1, 0.0
    for left in range(0, rank, LANES):
        dual, squares, weight = splat(0.0), splat(0.0), load(basis.weights, left)
        for row in range(rank):
            edges = load(basis.inverse, row * stride + left)
            dual = multiply_add(gradient[row] + gradient[stride + row], edges, dual)
            squares = multiply_add(edges, edges, squares)
        up, down, length = dual - weight * (1.0 - q), -dual - weight * q, sqrt(squares)
        gain = maximum(up, down)
        tolerance = _SUM_NOISE * pull * length + _SLOPE_NOISE * min(q, 1.0 - q) * weight
        store(search.gains, left, gain)
        store(search.signs, left, where(up >= down, 1.0, -1.0))
        store(search.edge_lengths, left, length)
        store(search.tolerances, left, tolerance)
        slope = where(gain > tolerance, gain / length, where(weight == 0.0, 1e-300, 0.0))
        slope = where(first_lanes(rank - left), slope, 0.0)
        best = greatest(slope)
        if lane_of(best, 0) > steepest:
            chosen, steepest = left + lowest_bit(bits_of(slope == best)), lane_of(best, 0)
    return chosen


@inline
def _follow_edge(
    rows: Rows, n_rows: int, rank: int, basis: Basis, position: int, search: Search
) -> None:
    for row in range(rank):
        edge = basis.inverse[row * basis.stride + position]
        search.direction[row] = search.signs[position] * edge
    multiply_rows(rows, n_rows, rank, search.direction, search.rates)


@inner
def _find_step(
    rows: Rows, n_rows: int, search: Search, position: int, gain: float, guess: float
) -> float:
    """Give the step at which the rows that were passed have used up the gain, or infinity.

    Only rows within a guessed step are ranked, if they suffice.
    """
    slowest = _LEAST_PIVOT * search.edge_lengths[position]
    for limit in (guess, 8.0 * guess, _ANY_STEP):
        count, passed = 0, splat(0.0)
        for at in range(0, n_rows, LANES):
            rate = load(search.rates, at)
            rate = where(abs(rate) > slowest * load(rows.lengths, at), rate, 0.0)
            store(search.rates, at, rate)
            crossing, cost = load(rows.residuals, at) / rate, load(rows.weights, at) * abs(rate)
            store(search.crossings, at, crossing)
            is_passed = (crossing > 0.0) & (crossing < limit)
            passed += where(is_passed, cost, 0.0)
            count = append_pairs(search.pairs, count, crossing, cost, is_passed)
        if count and lane_of(total(passed), 0) >= gain:
            return select_weighted(search.pairs, search.spare, count, gain)
    return math.inf


@inner
def _take_step(
    rows: Rows,
    n_rows: int,
    model: Model,
    basis: Basis,
    search: Search,
    position: int,
    step: float,
    keeps_sides: bool,
) -> None:
    """Move the plane along the edge, and exchange the row that it leaves for the one it meets."""
    fastest, found = splat(0.0), splat(0.0)
    for at in range(0, n_rows, LANES):
        before, rate = load(rows.residuals, at), load(search.rates, at)
        is_met = (load(search.crossings, at) == step) & (abs(rate) > fastest)
        fastest, found = where(is_met, abs(rate), fastest), where(is_met, at, found)
        residual, drawn = multiply_add(rate, -step, before), load(search.jitter, at)
        has_landed = abs(residual) <= _CANCELLED * abs(before)
        if keeps_sides:
            has_landed |= ~(_with_sign(residual, before) == residual)
            drawn = _with_sign(drawn, before)
        landed = drawn * multiply_add(abs(before), _CANCELLED, _ABOVE_UNDERFLOW)
        residual = where(before == 0.0, 0.0, where(has_landed, landed, residual))
        store(rows.residuals, at, residual)
        store(rows.pulls, at, pull_of(residual, load(rows.weights, at), model.q))
    lane = lowest_bit(bits_of(fastest == greatest(fastest)))
    entering, leaving = int(lane_of(found, lane)) + lane, basis.rows[position]
    if leaving != FREE:
        rises = search.signs[position] > 0.0
        rows.residuals[leaving] = -step if rises else step
        rows.pulls[leaving] = basis.weights[position] * (model.q - rises)
    # The way back, should the plane leave the entering row again.
    search.signs[position] = -1.0 if rows.residuals[entering] > 0.0 else 1.0
    rows.residuals[entering] = rows.pulls[entering] = 0.0
    exchange(basis, model.rank, position, rows, entering)


@inline
def _most_steps(rank: int) -> int:
    return 100 + 20 * rank


@inner
def _descend(
    rows: Rows, n_rows: int, model: Model, basis: Basis, search: Search, pull: float
) -> tuple[int, int]:
    """Take one round of steps. Give the outcome and their number."""
    distance, descent = 0.0, 0.0  # of recent steps, whose ratio foretells the next
    for n_steps in range(_most_steps(model.rank)):
        position = _price(rows, n_rows, model, basis, search, pull)
        if position < 0:
            return OPTIMAL, n_steps
        _follow_edge(rows, n_rows, model.rank, basis, position, search)
        # Stop where the loss becomes flat, to within rounding.
        tolerance, length = search.tolerances[position], search.edge_lengths[position]
        gain = max(search.gains[position] - 0.5 * tolerance, 0.0)
        slope, weight = gain / length, basis.weights[position]
        guess = distance / descent * (1.5 * slope + 4.0 * weight) / length if n_steps else _ANY_STEP
        step = _find_step(rows, n_rows, search, position, gain, guess)
        if step == math.inf:
            return UNBOUNDED, n_steps
        _take_step(rows, n_rows, model, basis, search, position, step, False)
        distance, descent = 0.5 * distance + step * length, 0.5 * descent + slope + 0.5 * weight
    return UNFINISHED, _most_steps(model.rank)


@inner
def _lowering_edge(rank: int, basis: Basis, search: Search) -> int:
    """Give the flat edge that lowers the earliest coordinate, or -1. Others have no sign."""
    chosen, earliest = -1, rank
    for position in range(rank):
        if search.signs[position] == 0.0:
            continue
        squares = 0.0
        for row in range(rank):
            squares += basis.inverse[row * basis.stride + position] ** 2
        search.edge_lengths[position] = math.sqrt(squares)
        for row in range(earliest):
            entry = search.signs[position] * basis.inverse[row * basis.stride + position]
            if abs(entry) > _NEGLIGIBLE * search.edge_lengths[position]:
                if entry < 0.0:
                    chosen, earliest = position, row
                break
    return chosen


@inner
def _lower(
    rows: Rows, n_rows: int, model: Model, basis: Basis, search: Search, noise: float
) -> tuple[int, int]:
    """Go from a priced optimum to the least one. Give the outcome and the number of steps.

    By complementary slackness, the optima are the planes that leave the basis only along flat
    edges, and cross no row.
    """
    for position in range(model.rank):
        whitening = min(noise * search.edge_lengths[position], _MOST_FLAT * basis.weights[position])
        if search.gains[position] < -(search.tolerances[position] + whitening):
            search.signs[position] = 0.0
    for n_steps in range(_MOST_ROUNDS * _most_steps(model.rank)):
        position = _lowering_edge(model.rank, basis, search)
        if position < 0:
            return OPTIMAL, n_steps
        _follow_edge(rows, n_rows, model.rank, basis, position, search)
        step = _find_step(rows, n_rows, search, position, 0.0, _ANY_STEP)
        if step == math.inf:
            return UNBOUNDED, n_steps
        _take_step(rows, n_rows, model, basis, search, position, step, True)
    return UNFINISHED, _MOST_ROUNDS * _most_steps(model.rank)


@inner
def minimise(
    rows: Rows,
    n_rows: int,
    model: Model,
    frame: Frame,
    basis: Basis,
    search: Search,
    condition: float,
    estimates: Estimates,
) -> tuple[int, int]:
    """Move the estimates to the least optimum. Give the outcome and the number of steps."""
    rank, n_steps, n_optima = model.rank, 0, 0
    clear_basis(basis, rank)
    _draw_jitter(n_rows, search.jitter)
    for _ in range(_MOST_ROUNDS):
        _start_round(rows, n_rows, model, basis, estimates.high, search.jitter)
        pull = total_pull(rows, n_rows) + search.outside[2 * basis.stride]
        outcome, n_taken = _descend(rows, n_rows, model, basis, search, pull)
        n_optima += outcome == OPTIMAL
        if outcome == OPTIMAL and (n_taken == 0 or n_optima == _ENOUGH_OPTIMA):
            noise = min(_SUM_NOISE * condition, _MOST_WHITENING_NOISE) * pull
            outcome, n_more = _lower(rows, n_rows, model, basis, search, noise)
            if n_taken + n_more:
                invert_afresh(basis, rank, rows)
                interpolate(basis, rank, rows, frame, estimates)
            return outcome, n_steps + n_taken + n_more
        n_steps += n_taken
        invert_afresh(basis, rank, rows)
        interpolate(basis, rank, rows, frame, estimates)
        if outcome == UNBOUNDED:
            return UNBOUNDED, n_steps
    return UNFINISHED, n_steps
