"""The reweighting loop: what each model does with a sweep, in each phase.

Newton's steps are shortened while the loss rises. A model has converged when its step moves no
row's linear predictor by more than a trifle. That also proves that the likelihood has a maximum,
since with separated rows some row always moves by about 1.

Separation is proved too: by a direction that takes some rows toward their end of the range, and
moves no row otherwise (Albert and Anderson 1984). While steps fail to shrink, one is sought by
projecting the step on the directions in which the rows that stay behind do not move at all.
"""

import math

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import Floats
from fastols_kernels.reweighted import families, records
from fastols_kernels.reweighted.newton import (
    divide_point,
    ones_coordinate,
    solve_products,
    take_solution,
    whiten_again,
)
from fastols_kernels.reweighted.records import (
    COEFFICIENTS,
    DIRECTION,
    N_HALVINGS,
    N_STEPS,
    PHASE,
    POINT,
    REACH,
    Settings,
    Work,
    change,
    combine,
    copy_list,
    end,
    get,
    length_of,
    place,
)
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Mask,
    Vector,
    any_lane,
    first_lanes,
    is_finite,
    maximum,
    minimum,
    splat,
    sqrt,
    where,
)

MOST_STEPS, MOST_HUBER_STEPS, _MOST_SWEEPS = 100, 500, 3000
_TRIFLE = 1e-8  # in the linear predictor. The estimates take that step too, so err by its square
_SAFE_REACH = 1e-3  # within this the loss is a parabola, and only rounding can raise it
_TIE = 2.0**-40  # a row that goes the wrong way by this share of the furthest has not moved
_MOST_GROWTH = 1e3  # for each coordinate, before they are made orthonormal again
_MOST_MAGNIFIED = 1e13  # a row whose coordinates have grown more than this is placed by rounding
_HUBER_TRIFLE = 1e-9  # of the scale
_NORMAL_MEDIAN = 0.6744897501960817  # of |z|
_MOST_TRIMS = 12


@inline
def _is_every(work: Work, field: int, period: int) -> Mask:
    count = get(work.record, field) / period
    return (count + 2.0**52) - 2.0**52 == count


@inner
def _go_to(work: Work, chosen: Mask, phase: int) -> None:
    """Have the next sweep be at the end of the step."""
    combine(work, chosen, POINT, splat(1.0), splat(1.0))
    change(work.record, PHASE, chosen, splat(phase))


@inner
def _accept_or_shorten(work: Work, chosen: Mask, rises: Mask, shrink: Vector, again: int) -> Mask:
    """Shorten the steps that raised the loss. Take the others, and mask them."""
    record, tally = work.record, work.tally
    is_taken, is_refused = chosen & ~rises, chosen & rises
    if any_lane(is_refused):
        combine(work, is_refused, DIRECTION, splat(0.0), shrink)
        change(record, REACH, is_refused, get(record, REACH) * shrink)
        change(record, N_HALVINGS, is_refused, get(record, N_HALVINGS) + 1.0)
        _go_to(work, is_refused, again)
    copy_list(work, is_taken, POINT, COEFFICIENTS)
    change(record, records.LOSS, is_taken, get(tally, records.LOSS_SUM))
    change(record, records.SQUARES, is_taken, get(tally, records.SQUARES_SUM))
    change(record, N_HALVINGS, is_taken, splat(0.0))
    change(record, N_STEPS, is_taken, get(record, N_STEPS) + 1.0)
    return is_taken


@inner
def _read_survey(work: Work, chosen: Mask) -> Mask:
    """Keep what the first sweep found, end the models that it rules out, and mask the others."""
    record, tally = work.record, work.tally
    change(record, records.LEAST_LOSS, chosen, get(tally, records.LEAST_LOSS_SUM))
    change(record, records.SATURATED, chosen, get(tally, records.SATURATED_SUM))
    null_loss = get(record, records.NULL_LOSS) + get(tally, records.TARGET_LOG_SUM)
    change(record, records.NULL_LOSS, chosen, null_loss)
    change(record, records.LOSS, chosen, null_loss)
    end(work, chosen & (get(record, records.OUTCOME) == records.NO_MODEL), records.NO_MODEL)
    end(work, chosen & ~is_finite(get(tally, records.OFFSET_SUM)), records.INFINITE)
    end(work, chosen & (get(tally, records.HAS_IMPOSSIBLE) > 0.0), records.IMPOSSIBLE_TARGET)
    return get(record, PHASE) < records.DONE


@inner
def _separates(work: Work) -> Mask:
    tie = _TIE * maximum(0.01 * get(work.record, records.CONDITION), 1.0)
    furthest = get(work.tally, records.FURTHEST)
    is_apart = get(work.tally, records.WRONG_WAY) <= minimum(tie, 1e-6) * furthest
    return is_apart & (furthest > 0.0) & is_finite(furthest)


@inner
def _after_start(work: Work, chosen: Mask, growth: Vector, family: int) -> None:
    """Keep the regression as the place to step to, and go to find the null model."""
    tally, unit = work.tally, ones_coordinate(work)
    combine(work, chosen, DIRECTION, splat(0.0), splat(0.0))
    take_solution(work, chosen & is_finite(growth), splat(1.0), DIRECTION)
    weight = get(tally, records.WEIGHT_SUM)
    level = families.rough_link(family, get(tally, records.TARGET_SUM) / weight)
    level -= get(tally, records.OFFSET_SUM) / weight
    combine(work, chosen, POINT, splat(0.0), splat(0.0))
    change(work.record, place(work, POINT, 0), chosen & (unit > 0.0), level / unit)
    change(work.record, records.RADIUS, chosen, splat(2.0))
    change(work.record, PHASE, chosen, splat(records.NULL))


@inner
def _after_null(work: Work, chosen: Mask) -> None:
    """Move the intercept, within a radius that halves at each turn. At the end, start to step."""
    record, tally, unit = work.record, work.tally, ones_coordinate(work)
    slope, last = get(tally, records.SLOPE_SUM), get(record, records.LAST_MOVE)
    move = where(unit > 0.0, slope / get(tally, records.CURVATURE_SUM), 0.0)
    radius = where(move * last < 0.0, 0.5 * abs(last), 2.0 * get(record, records.RADIUS))
    is_there = chosen & ((abs(move) < 1e-5) | (radius < 1e-9))
    loss = get(tally, records.LOSS_SUM)
    change(record, records.NULL_LOSS, is_there, loss - 0.5 * move * slope)
    change(record, records.LOSS, is_there, loss)
    copy_list(work, is_there, POINT, COEFFICIENTS)
    combine(work, is_there, DIRECTION, splat(-1.0), splat(1.0))
    change(record, REACH, is_there, splat(1e3))
    _go_to(work, is_there, records.STEP)
    is_moving = chosen & ~is_there
    # Where an exponential is far too large Newton's moves are just under 1, so those are stretched.
    move = where((abs(move) > 0.9) & (move * last > 0.0), move * radius, move)
    move = where(slope > 0.0, minimum(abs(move), radius), -minimum(abs(move), radius))
    at = place(work, POINT, 0)
    change(record, at, is_moving, get(record, at) + move / unit)
    change(record, records.RADIUS, is_moving, radius)
    change(record, records.LAST_MOVE, is_moving, move)


@inner
def _after_step(work: Work, chosen: Mask, growth: Vector, settings: Settings) -> bool:
    """Take a step of a generalised linear model, and tell whether any coordinates changed."""
    record, tally, family = work.record, work.tally, settings.family
    last_reach, n_halvings = get(record, REACH), get(record, N_HALVINGS)
    rounding = 1e-12 * get(record, records.LOSS) + 1e-15 * get(tally, records.WEIGHT_SUM)
    rises = ~(get(tally, records.LOSS_SUM) <= get(record, records.LOSS) + rounding)
    shrink = where(n_halvings < 3.0, 0.5, 0.125)
    # The first step is only a guess, and may not lead downhill at all.
    shrink = where((get(record, N_STEPS) == 0.0) & (n_halvings > 0.0), 0.0, shrink)
    chosen = _accept_or_shorten(
        work, chosen, rises & (last_reach > _SAFE_REACH), shrink, records.STEP
    )
    take_solution(work, chosen, splat(1.0), DIRECTION)
    reach = length_of(work, DIRECTION, splat(1.0)) * sqrt(get(tally, records.LONGEST_SQUARED))
    change(record, REACH, chosen, reach)
    n_steps = get(record, N_STEPS)
    is_lost = chosen & ~(is_finite(growth) & is_finite(reach) & (n_steps <= MOST_STEPS))
    end(work, is_lost, records.NOT_CONVERGED)
    chosen &= ~is_lost

    is_slow = (reach > 0.3 * last_reach) & (n_steps > 1.0)
    is_skewed = growth > _MOST_GROWTH * work.size
    # A small step that no longer shrinks is only rounding.
    is_small = (reach <= _TRIFLE) | (is_slow & (reach <= _SAFE_REACH) & (n_halvings == 0.0))
    has_converged = chosen & is_small & ~is_skewed
    combine(work, has_converged, COEFFICIENTS, splat(1.0), splat(1.0))
    has_expectation = family == families.PROBIT or family == families.GAMMA
    is_final = has_converged & first_lanes(0 if has_expectation else LANES)
    # New coordinates magnify rounding, which could hide separation, so it is sought first.
    may_separate = first_lanes(0 if family == families.GAMMA else LANES)
    is_doubted = chosen & is_skewed & may_separate & (get(record, records.HAS_PROBED) == 0.0)
    is_renewed = chosen & is_skewed & ~is_doubted
    change(record, records.HAS_PROBED, chosen, where(is_doubted, 1.0, 0.0))
    if any_lane(is_final | is_renewed):
        whiten_again(work, is_final | is_renewed)
    _go_to(work, chosen, records.STEP)
    copy_list(work, has_converged, COEFFICIENTS, POINT)
    change(record, PHASE, has_converged, where(is_final, records.DONE, records.FINISH))
    mean_weight = get(tally, records.CURVATURE_SUM) / get(tally, records.ROW_SUM)
    is_blurred = get(tally, records.LONGEST_SQUARED) * mean_weight > _MOST_MAGNIFIED**2
    end(work, has_converged & is_blurred, records.NOT_CONVERGED)

    is_suspect = chosen & may_separate & is_slow & (reach > records.SEPARATED_REACH)
    is_suspect = is_doubted | (is_suspect & (n_steps > 5.0) & _is_every(work, N_STEPS, 2))
    if any_lane(is_suspect):
        # Rows that ran off long ago have no say in the step, so the coefficients take turns.
        is_late = is_doubted | ((n_steps > 10.0) & _is_every(work, N_STEPS, 4))
        combine(work, is_suspect, POINT, where(is_late, 0.25, 0.0), where(is_late, 0.0, 20.0))
        change(record, PHASE, is_suspect, splat(records.PROBE))
    return any_lane(is_renewed)


@inner
def _residual_rounding(work: Work, precision: float) -> Vector:
    """Give the size of a weighted residual at the point that rounding alone could explain."""
    record = work.record
    unit = maximum(abs(get(record, place(work, POINT, 0))), get(record, records.MEDIAN)) + 1e-300
    fitted = unit * minimum(length_of(work, POINT, unit), 1e150)
    shifted = abs(get(record, records.TARGET_SHIFT)) * sqrt(get(work.tally, records.WEIGHT_SUM))
    share = 2.0**-50 * minimum(get(record, records.CONDITION), 1e6) + precision
    return (share * fitted + precision * shifted) / sqrt(get(record, records.N))


@inner
def _next_scale(work: Work, chosen: Mask, proposal: Vector) -> Vector:
    """Give the scale to fit with next: the secant's guess at the one that proposes itself."""
    record = work.record
    scale, n_steps = get(record, records.SCALE), get(record, N_STEPS)
    slope = (proposal - get(record, records.LAST_PROPOSAL)) / (
        scale - get(record, records.EARLIER_SCALE)
    )
    # While the same rows are clipped, the fit and its median are linear in the scale.
    is_linear = (get(record, records.N_SETTLED) > 1.0) & (get(record, N_HALVINGS) == 0.0)
    slope = where(is_finite(slope) & (n_steps > 2.0), maximum(slope, -9.0), 0.0)
    slope = minimum(slope, where(is_linear, 0.9999, 0.5))
    move, radius = proposal - scale, get(record, records.RADIUS)
    turns = (move > 0.0) & (get(record, records.LAST_MOVE) < 0.0)
    turns |= (move < 0.0) & (get(record, records.LAST_MOVE) > 0.0)
    radius = where(turns & (n_steps > 6.0), 0.25 * radius, minimum(1.5 * radius, 0.9))
    change(record, records.RADIUS, chosen, radius)
    change(record, records.LAST_MOVE, chosen, move)
    beyond, limit = move * (slope / (1.0 - slope)), radius * proposal
    guess = proposal + where(slope > 0.0, maximum(minimum(beyond, limit), -limit), beyond)
    # Where the scale creeps, the fit moves in step with it, and can be carried along.
    chosen &= (get(record, N_HALVINGS) == 0.0) & (get(record, records.N_TRIMS) == 0.0)
    is_carried = chosen & (slope > 0.5)
    ratio = (guess - scale) / (scale - get(record, records.EARLIER_SCALE))
    for at in range(work.size):
        point = get(record, place(work, POINT, at))
        move = point - get(record, place(work, records.EARLIER_POINT, at))
        change(record, place(work, records.EARLIER_POINT, at), chosen, point)
        change(record, place(work, POINT, at), is_carried, point + move * ratio)
    change(record, REACH, is_carried, splat(0.0))  # so that no rise refuses it
    change(record, records.N_SETTLED, is_carried, splat(0.0))
    return guess


@inner
def _after_measure(work: Work, chosen: Mask, precision: float) -> None:
    """End the models that fit over half of their rows exactly, and give the others a scale."""
    record, median = work.record, get(work.tally, records.MEDIAN_FOUND)
    n_trims = get(record, records.N_TRIMS)
    has_stalled = (n_trims > 1.0) & ~(median < 0.8 * get(record, records.MEDIAN))
    change(record, records.MEDIAN, chosen, median)
    change(record, records.ROUNDING, chosen, _residual_rounding(work, precision))
    is_exact = chosen & (median <= get(record, records.ROUNDING)) & (median < 1e300)
    is_trimming = chosen & (n_trims > 0.0)
    scale = _next_scale(work, chosen & ~is_exact, median / _NORMAL_MEDIAN)
    change(record, records.TRIAL_SCALE, chosen, where(is_trimming, median, scale))
    change(record, PHASE, chosen, where(is_trimming, records.TRIM, records.STEP))
    change(
        record, PHASE, is_trimming & (has_stalled | (n_trims > _MOST_TRIMS)), splat(records.DONE)
    )
    copy_list(work, is_exact, POINT, COEFFICIENTS)
    change(record, records.SCALE, is_exact, splat(0.0))
    end(work, is_exact, records.CONVERGED)


@inner
def _after_huber_step(work: Work, chosen: Mask, growth: Vector) -> None:
    """Take a step of Huber's fit.

    A clipped row has no curvature. It keeps its whole weight at first, as in plain reweighting,
    and less while the steps succeed, which makes them Newton's.
    """
    record, tally = work.record, work.tally
    n_steps, damping = get(record, N_STEPS), get(record, records.DAMPING)
    scale, n_halvings = get(record, records.TRIAL_SCALE), get(record, N_HALVINGS)
    rises = ~(get(tally, records.EARLIER_LOSS_SUM) <= get(record, records.LOSS) * (1.0 + 1e-13))
    rises &= (n_steps > 0.0) & (get(record, REACH) > 1e-6)
    # A huge outlier can hide any rise in the loss, and plain reweighting never has one.
    is_hidden = (get(tally, records.LOSS_SUM) > 1e6 * get(record, records.N)) & (n_steps > 60.0)
    least = where(is_hidden & _is_every(work, N_STEPS, 4), 1.0, 1e-6)
    damping = where(rises, minimum(damping * 8.0, 1.0), maximum(damping * 0.02, least))
    change(record, records.DAMPING, chosen, damping)
    shrink = where(n_halvings < 2.0, 0.5, 0.125)
    chosen = _accept_or_shorten(work, chosen, rises, shrink, records.MEASURE)
    proposal = get(record, records.MEDIAN) / _NORMAL_MEDIAN
    change(record, records.EARLIER_SCALE, chosen, get(record, records.SCALE))
    change(record, records.LAST_PROPOSAL, chosen, proposal)
    change(record, records.SCALE, chosen, scale)
    is_settled = (
        (get(record, records.N_INLIERS) == get(tally, records.CURVATURE_SUM))
        & (n_halvings == 0.0)
        & (damping < 1e-3)
    )
    change(
        record,
        records.N_SETTLED,
        chosen,
        where(is_settled, get(record, records.N_SETTLED) + 1.0, 0.0),
    )
    change(record, records.N_INLIERS, chosen, get(tally, records.CURVATURE_SUM))
    take_solution(work, chosen, scale, DIRECTION)
    reach = length_of(work, DIRECTION, scale) / sqrt(get(record, records.N))
    change(record, REACH, chosen, reach)
    _go_to(work, chosen, records.MEASURE)

    # Rounding excuses a step only while it is too small to be the scale itself collapsing.
    trifle = _HUBER_TRIFLE + minimum(0.25 * get(record, records.ROUNDING) / scale, 1e-3)
    has_converged = chosen & (reach <= trifle) & (abs(proposal - scale) <= trifle * scale)
    copy_list(work, has_converged, POINT, COEFFICIENTS)
    is_lost = ~(is_finite(growth) & is_finite(reach) & (n_steps < MOST_HUBER_STEPS))
    end(work, has_converged, records.CONVERGED)
    end(work, chosen & ~has_converged & is_lost, records.NOT_CONVERGED)
    # Any `rank` rows lie on a plane, so a half that is no more than those shows nothing.
    may_trim = get(record, records.N) >= 2.0 * get(record, records.RANK)
    is_trimmed = chosen & (has_converged | is_lost) & may_trim
    copy_list(work, is_trimmed, COEFFICIENTS, POINT)
    change(record, records.N_TRIMS, is_trimmed, splat(1.0))
    change(record, records.TRIAL_SCALE, is_trimmed, get(record, records.MEDIAN) * (1.0 + 1e-6))
    change(record, PHASE, is_trimmed, splat(records.TRIM))


@inner
def _after_trim(work: Work, chosen: Mask, growth: Vector) -> None:
    """Move to the fit of the closer half: a concentration step (Rousseeuw and Van Driessen 2006).

    If over half of the rows lie on a plane, that is the answer, though reweighting can stop short.
    """
    record = work.record
    take_solution(work, chosen, get(record, records.TRIAL_SCALE), DIRECTION)
    is_spanned = growth < 1e9
    for at in range(work.size):
        point = get(record, place(work, POINT, at)) + get(record, place(work, DIRECTION, at))
        change(record, place(work, POINT, at), chosen, point)
    change(record, records.N_TRIMS, chosen, get(record, records.N_TRIMS) + 1.0)
    change(record, PHASE, chosen, where(is_spanned, records.MEASURE, records.DONE))


@inner
def advance(phase: int, products: Floats, settings: Settings, work: Work) -> bool:
    """Move on the models in this phase, and tell whether their rows must be loaded again."""
    record, family = work.record, settings.family
    chosen, n_sweeps = get(record, PHASE) == phase, get(record, records.N_SWEEPS)
    change(record, records.N_SWEEPS, chosen, n_sweeps + 1.0)
    change(record, records.N_ROWS_SEEN, chosen, get(work.tally, records.ROW_SUM))
    if any_lane(chosen & (n_sweeps == 0.0)):
        chosen &= _read_survey(work, chosen & (n_sweeps == 0.0))
    if family < families.GAMMA and phase != records.START and phase != records.FINISH:
        is_separated = chosen & _separates(work)
        copy_list(work, is_separated, POINT, COEFFICIENTS)
        end(work, is_separated, records.SEPARATED)
        chosen &= ~is_separated
    growth, has_changed = splat(math.inf), False
    if phase != records.NULL and phase != records.CHECK and phase != records.MEASURE:
        growth = solve_products(products, 1e-12 if phase == records.PROBE else 0.0, work)
    if phase == records.START:
        _after_start(work, chosen, growth, family)
    elif phase == records.NULL:
        _after_null(work, chosen)
    elif phase == records.PROBE:
        for _ in range(3):
            divide_point(work, chosen)
        change(record, PHASE, chosen, splat(records.CHECK))
    elif phase == records.CHECK:
        _go_to(work, chosen, records.STEP)
    elif phase == records.MEASURE:
        _after_measure(work, chosen, settings.precision)
    elif phase == records.TRIM:
        _after_trim(work, chosen, growth)
    elif phase == records.FINISH:
        whiten_again(work, chosen)
        if family == families.GAMMA:
            change(record, records.SATURATED, chosen, get(work.tally, records.LIKELIHOOD_SUM))
        end(work, chosen, records.NOT_CONVERGED)
        end(work, chosen & is_finite(growth), records.CONVERGED)
    elif family == families.HUBER:
        _after_huber_step(work, chosen, growth)
    else:
        has_changed = _after_step(work, chosen, growth, settings)
    is_endless = (n_sweeps > _MOST_SWEEPS) & (get(record, PHASE) < records.DONE)
    end(work, is_endless, records.NOT_CONVERGED)
    return has_changed
