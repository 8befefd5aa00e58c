"""What Huber's fit does with a sweep, in each phase.

It seeks coefficients that minimise the loss at a scale, and a scale that their own median absolute
residual proposes. The two are moved in turn.
"""

from fastols_kernels.compiler.jit import inner
from fastols_kernels.reweighted import records
from fastols_kernels.reweighted.newton import (
    take_solution,
)
from fastols_kernels.reweighted.records import (
    COEFFICIENTS,
    DIRECTION,
    N_HALVINGS,
    N_STEPS,
    PHASE,
    POINT,
    REACH,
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
from fastols_kernels.simd.vectors import (
    Mask,
    Vector,
    is_finite,
    maximum,
    minimum,
    splat,
    sqrt,
    where,
)

MOST_HUBER_STEPS = 500
_HUBER_TRIFLE = 1e-9  # of the scale
_NORMAL_MEDIAN = 0.6744897501960817  # of |z|
_MOST_TRIMS = 12


@inner
def _residual_rounding(work: Work, precision: float) -> Vector:
    """Give the size of a weighted residual at the point that rounding alone could explain."""
    record = work.record
    unit = maximum(abs(get(record, place(work, POINT, 0))), get(record, records.MEDIAN)) + 1e-300
    fitted = unit * minimum(length_of(work, POINT, unit), 1e150)
    # A fit that is 0 everywhere has no size, so the least target that is not 0 lends it one.
    inverse = get(work.tally, records.INVERSE_OF_LEAST)
    root_weight = sqrt(get(work.tally, records.WEIGHT_SUM))
    fitted += where(inverse > 0.0, root_weight / inverse, 0.0)
    shifted = abs(get(record, records.TARGET_SHIFT)) * root_weight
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
    chosen &= (get(record, N_HALVINGS) == 0.0) & (get(record, records.N_TRIMS) == 0.0)
    change(record, records.RADIUS, chosen, radius)
    change(record, records.LAST_MOVE, chosen, move)
    beyond, limit = move * (slope / (1.0 - slope)), radius * proposal
    guess = proposal + where(slope > 0.0, maximum(minimum(beyond, limit), -limit), beyond)
    # Where the scale creeps, the fit moves in step with it, and can be carried along.
    is_carried = chosen & (slope > 0.5)
    ratio = (guess - scale) / (scale - get(record, records.EARLIER_SCALE))
    for at in range(work.size):
        point = get(record, place(work, POINT, at))
        move = point - get(record, place(work, records.EARLIER_POINT, at))
        change(record, place(work, records.EARLIER_POINT, at), chosen, point)
        change(record, place(work, POINT, at), is_carried, point + move * ratio)
    change(record, REACH, is_carried, splat(0.0))  # so that no rise refuses it
    change(record, records.N_SETTLED, is_carried, splat(-1.0))
    change(record, records.N_CARRIES, is_carried, get(record, records.N_CARRIES) + 1.0)
    return guess


@inner
def _begin_trimming(work: Work, chosen: Mask) -> None:
    record = work.record
    # Any `rank` rows lie on a plane, so a half that is no more than those shows nothing.
    chosen &= get(record, records.N) >= 2.0 * get(record, records.RANK)
    copy_list(work, chosen, COEFFICIENTS, POINT)
    change(record, records.N_TRIMS, chosen, splat(1.0))
    change(record, records.TRIAL_SCALE, chosen, get(record, records.MEDIAN) * (1.0 + 1e-6))
    change(record, PHASE, chosen, splat(records.TRIM))


@inner
def after_measure(work: Work, chosen: Mask, precision: float) -> None:
    """End the models that fit over half of their rows exactly, and give the others a scale."""
    record, median = work.record, get(work.tally, records.MEDIAN_FOUND)
    n_trims = get(record, records.N_TRIMS)
    has_stalled = (n_trims > 1.0) & ~(median < 0.8 * get(record, records.MEDIAN))
    change(record, records.MEDIAN, chosen, median)
    change(record, records.ROUNDING, chosen, _residual_rounding(work, precision))
    is_exact = chosen & (median <= get(record, records.ROUNDING)) & (median < 1e300)
    is_trimming = chosen & (n_trims > 0.0)
    # A scale that creeps to 0 is stopped by rounding some way short of it.
    has_crept = chosen & ~is_exact & ~is_trimming & (get(record, records.N_CARRIES) > 3.0)
    has_crept &= median <= minimum(1e5 * get(record, records.ROUNDING), 1e300)
    change(record, records.ROUNDING, has_crept, median)
    is_exact |= has_crept
    scale = _next_scale(work, chosen & ~is_exact, median / _NORMAL_MEDIAN)
    change(record, records.TRIAL_SCALE, chosen, where(is_trimming, median, scale))
    change(record, PHASE, chosen, where(is_trimming, records.TRIM, records.STEP))
    change(
        record, PHASE, is_trimming & (has_stalled | (n_trims > _MOST_TRIMS)), splat(records.DONE)
    )
    copy_list(work, is_exact, POINT, COEFFICIENTS)
    change(record, records.SCALE, is_exact, splat(0.0))
    end(work, is_exact, records.CONVERGED)
    _begin_trimming(work, has_crept)


@inner
def after_huber_step(work: Work, chosen: Mask, growth: Vector) -> None:
    """Take a step of Huber's fit.

    A clipped row has no curvature. It keeps its whole weight at first, as in plain reweighting,
    and less while the steps succeed, which makes them Newton's.
    """
    record, tally = work.record, work.tally
    n_steps, damping = get(record, N_STEPS), get(record, records.DAMPING)
    scale, n_halvings = get(record, records.TRIAL_SCALE), get(record, N_HALVINGS)
    keeps_inliers = get(record, records.CURVATURE) == get(tally, records.CURVATURE_SUM)
    was_carried = get(record, records.N_SETTLED) < 0.0
    rises = ~(get(tally, records.EARLIER_LOSS_SUM) <= get(record, records.LOSS) * (1.0 + 1e-13))
    rises &= (n_steps > 0.0) & (get(record, REACH) > 1e-6)
    # A huge outlier can hide any rise in the loss, and plain reweighting never has one.
    is_hidden = (get(tally, records.LOSS_SUM) > 1e6 * get(record, records.N)) & (n_steps > 60.0)
    least = where(is_hidden & is_every(work, N_STEPS, 4), 1.0, 1e-6)
    damping = where(rises, minimum(damping * 8.0, 1.0), maximum(damping * 0.02, least))
    change(record, records.DAMPING, chosen, damping)
    shrink = where(n_halvings < 2.0, 0.5, 0.125)
    chosen = accept_or_shorten(work, chosen, rises, shrink, records.MEASURE)
    proposal = get(record, records.MEDIAN) / _NORMAL_MEDIAN
    change(record, records.EARLIER_SCALE, chosen, get(record, records.SCALE))
    change(record, records.LAST_PROPOSAL, chosen, proposal)
    change(record, records.SCALE, chosen, scale)
    is_settled = keeps_inliers & (n_halvings == 0.0) & (damping < 1e-5)
    change(
        record,
        records.N_SETTLED,
        chosen,
        where(is_settled, get(record, records.N_SETTLED) + 1.0, 0.0),
    )
    take_solution(work, chosen, scale, DIRECTION)
    reach = length_of(work, DIRECTION, scale) / sqrt(get(record, records.N))
    # Where no row that is not clipped holds it back, a step has no end.
    furthest = maximum(8.0 * get(record, REACH), 2.0)
    combine(work, chosen & (reach > furthest), DIRECTION, splat(0.0), furthest / reach)
    change(record, REACH, chosen, minimum(reach, furthest))
    go_to(work, chosen, records.MEASURE)

    # Rounding excuses a step only while it is too small to be the scale itself collapsing.
    trifle = _HUBER_TRIFLE + minimum(0.25 * get(record, records.ROUNDING) / scale, 1e-3)
    has_converged = (
        chosen & ~was_carried & (reach <= trifle) & (abs(proposal - scale) <= trifle * scale)
    )
    copy_list(work, has_converged, POINT, COEFFICIENTS)
    is_lost = ~(is_finite(growth) & is_finite(reach) & (n_steps < MOST_HUBER_STEPS))
    end(work, has_converged, records.CONVERGED)
    end(work, chosen & ~has_converged & is_lost, records.NOT_CONVERGED)
    _begin_trimming(work, chosen & (has_converged | is_lost))


@inner
def after_trim(work: Work, chosen: Mask, growth: Vector) -> None:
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
