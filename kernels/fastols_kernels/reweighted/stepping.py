"""Taking a step, or shortening one that raised the loss."""

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.reweighted import records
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
    get,
)
from fastols_kernels.simd.vectors import (
    Mask,
    Vector,
    any_lane,
    splat,
)


@inline
def is_every(work: Work, field: int, period: int) -> Mask:
    """Mask the models where a count is a multiple of the period."""
    count = get(work.record, field) / period
    return (count + 2.0**52) - 2.0**52 == count


@inner
def go_to(work: Work, chosen: Mask, phase: int) -> None:
    """Have the next sweep be at the end of the step."""
    combine(work, chosen, POINT, splat(1.0), splat(1.0))
    change(work.record, PHASE, chosen, splat(phase))


@inner
def accept_or_shorten(work: Work, chosen: Mask, rises: Mask, shrink: Vector, again: int) -> Mask:
    """Shorten the steps that raised the loss. Take the others, and mask them."""
    record, tally = work.record, work.tally
    is_taken, is_refused = chosen & ~rises, chosen & rises
    if any_lane(is_refused):
        combine(work, is_refused, DIRECTION, splat(0.0), shrink)
        change(record, REACH, is_refused, get(record, REACH) * shrink)
        change(record, N_HALVINGS, is_refused, get(record, N_HALVINGS) + 1.0)
        go_to(work, is_refused, again)
    copy_list(work, is_taken, POINT, COEFFICIENTS)
    change(record, records.LOSS, is_taken, get(tally, records.LOSS_SUM))
    change(record, records.SQUARES, is_taken, get(tally, records.SQUARES_SUM))
    change(record, records.CURVATURE, is_taken, get(tally, records.CURVATURE_SUM))
    change(record, N_HALVINGS, is_taken, splat(0.0))
    change(record, N_STEPS, is_taken, get(record, N_STEPS) + 1.0)
    return is_taken
