"""What a generalised linear model does with a sweep, in each phase.

Newton's steps are shortened while the loss rises. A model has converged when its step moves no
row's linear predictor by more than a trifle. That also proves that the likelihood has a maximum,
since with separated rows some row always moves by about 1.

Separation is proved too: by a direction that takes some rows toward their end of the range, and
moves no row otherwise (Albert and Anderson 1984). While steps fail to shrink, one is sought by
projecting the step on the directions in which the rows that stay behind do not move at all.
"""

from fastols_kernels.compiler.jit import inner
from fastols_kernels.reweighted import families, records
from fastols_kernels.reweighted.newton import (
    ones_coordinate,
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
from fastols_kernels.reweighted.stepping import accept_or_shorten, go_to, is_every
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

MOST_STEPS = 100
_TRIFLE = 1e-8  # in the linear predictor. The estimates take that step too, so err by its square
_SAFE_REACH = 1e-3  # within this the loss is a parabola, and only rounding can raise it
_TIE = 2.0**-40  # a row that goes the wrong way by this share of the furthest has not moved
_MOST_GROWTH = 1e3  # for each coordinate, before they are made orthonormal again
_MOST_MAGNIFIED = 1e13  # a row whose coordinates have grown more than this is placed by rounding


@inner
def read_survey(work: Work, chosen: Mask) -> Mask:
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
def separates(work: Work) -> Mask:
    """Mask the models whose point moves some rows toward their ends, and no row otherwise."""
    tie = _TIE * maximum(0.01 * get(work.record, records.CONDITION), 1.0)
    furthest = get(work.tally, records.FURTHEST)
    is_apart = get(work.tally, records.WRONG_WAY) <= minimum(tie, 1e-6) * furthest
    return is_apart & (furthest > 0.0) & is_finite(furthest)


@inner
def after_start(work: Work, chosen: Mask, growth: Vector, family: int) -> None:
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
def after_null(work: Work, chosen: Mask) -> None:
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
    go_to(work, is_there, records.STEP)
    is_moving = chosen & ~is_there
    # Where an exponential is far too large Newton's moves are just under 1, so those are stretched.
    move = where((abs(move) > 0.9) & (move * last > 0.0), move * radius, move)
    move = where(slope > 0.0, minimum(abs(move), radius), -minimum(abs(move), radius))
    at = place(work, POINT, 0)
    change(record, at, is_moving, get(record, at) + move / unit)
    change(record, records.RADIUS, is_moving, radius)
    change(record, records.LAST_MOVE, is_moving, move)


@inner
def after_step(work: Work, chosen: Mask, growth: Vector, settings: Settings) -> bool:
    """Take a step of a generalised linear model, and tell whether any coordinates changed."""
    record, tally, family = work.record, work.tally, settings.family
    last_reach, n_halvings = get(record, REACH), get(record, N_HALVINGS)
    rounding = 1e-12 * get(record, records.LOSS) + 1e-15 * get(tally, records.WEIGHT_SUM)
    rises = ~(get(tally, records.LOSS_SUM) <= get(record, records.LOSS) + rounding)
    shrink = where(n_halvings < 3.0, 0.5, 0.125)
    # The first step is only a guess, and may not lead downhill at all.
    shrink = where((get(record, N_STEPS) == 0.0) & (n_halvings > 0.0), 0.0, shrink)
    chosen = accept_or_shorten(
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
    go_to(work, chosen, records.STEP)
    copy_list(work, has_converged, COEFFICIENTS, POINT)
    change(record, PHASE, has_converged, where(is_final, records.DONE, records.FINISH))
    mean_weight = get(tally, records.CURVATURE_SUM) / get(tally, records.ROW_SUM)
    is_blurred = get(tally, records.LONGEST_SQUARED) * mean_weight > _MOST_MAGNIFIED**2
    end(work, has_converged & is_blurred, records.NOT_CONVERGED)

    is_suspect = chosen & may_separate & is_slow & (reach > records.SEPARATED_REACH)
    is_suspect = is_doubted | (is_suspect & (n_steps > 5.0) & is_every(work, N_STEPS, 2))
    if any_lane(is_suspect):
        # Rows that ran off long ago have no say in the step, so the coefficients take turns.
        is_late = is_doubted | ((n_steps > 10.0) & is_every(work, N_STEPS, 4))
        combine(work, is_suspect, POINT, where(is_late, 0.25, 0.0), where(is_late, 0.0, 20.0))
        change(record, PHASE, is_suspect, splat(records.PROBE))
    return any_lane(is_renewed)
