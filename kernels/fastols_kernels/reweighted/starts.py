"""Where a model starts, from its least-squares fit."""

from fastols_kernels.compiler.jit import inner
from fastols_kernels.layout import Floats
from fastols_kernels.linalg.packs import fetch, put
from fastols_kernels.linear import solve
from fastols_kernels.reweighted import families, records
from fastols_kernels.reweighted.newton import column_scale, ones_coordinate, square_entry
from fastols_kernels.reweighted.records import (
    COEFFICIENTS,
    DIRECTION,
    POINT,
    Settings,
    Work,
    change,
    combine,
    get,
    place,
)
from fastols_kernels.reweighted.special import times_log
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Mask,
    Vector,
    first_lanes,
    is_finite,
    maximum,
    minimum,
    multiply_add,
    splat,
    sqrt,
    store,
    where,
)


@inner
def _is_needless(shift: Vector, distance: Vector) -> Mask:
    """Mask the shifts that are not much nearer to their column's mean than 0 is.

    A shift is one row's value. If that row is an outlier, the shift rounds all the others.
    """
    return abs(shift) < 4.0 * abs(distance)


@inner
def _drop_needless_shifts(work: Work) -> None:
    whitener, width, means = work.whitener, work.width, work.spare
    store(means, 0, column_scale(work, 0))
    for column in range(1, work.size):  # each coordinate after the first has a mean of 0
        mean, pivot = splat(0.0), fetch(whitener, square_entry(work, column, column), width)
        for row in range(column):
            entry = fetch(whitener, square_entry(work, row, column), width)
            mean = multiply_add(get(means, row), entry, mean)
        store(means, column * LANES, where(pivot > 0.0, -mean / pivot, 0.0))
    for row in range(1, work.size):
        shift = fetch(whitener, row, width)
        scaled = shift * column_scale(work, row)
        is_dropped = _is_needless(scaled, get(means, row))
        put(whitener, row, width, where(is_dropped, 0.0, shift))
        moved = where(is_dropped, -scaled / column_scale(work, 0), 0.0)
        for column in range(row, work.size):
            top = square_entry(work, 0, column)
            entry = fetch(whitener, square_entry(work, row, column), width)
            put(whitener, top, width, multiply_add(moved, entry, fetch(whitener, top, width)))


@inner
def _start_from_least_squares(work: Work, mean: Vector, summary: Floats, family: int) -> None:
    """Step from the null model to a multiple of least squares, where that is a fair guess.

    For normal predictors the slopes are right: by Fisher's linear discriminant for a yes or no,
    and by Stein's lemma for a count.
    """
    record, unit = work.record, ones_coordinate(work)
    if family == families.POISSON:
        gain = 1.0 / mean
        spread = get(summary, solve.EXPLAINED_NORM) * unit * gain  # of the linear predictor
        chosen = (unit > 0.0) & (mean > 1e-12) & (mean < 1e3) & (spread < 2.0)
        lift = -0.5 * spread * spread
        loss = -times_log(mean)  # the first sweep adds the rest
    else:
        chosen = (unit > 0.0) & (mean > 1e-12) & (mean < 1.0 - 1e-12)
        r2 = minimum(maximum(get(summary, solve.R2), 0.0), 0.75)
        gain = (1.0 if family == families.LOGIT else 0.6) / (mean * (1.0 - mean) * (1.0 - r2))
        lift = gain * r2 * (mean - 0.5)
        loss = -(times_log(mean) + times_log(1.0 - mean))
    combine(work, chosen, DIRECTION, gain, splat(0.0))
    combine(work, chosen, COEFFICIENTS, splat(0.0), splat(0.0))
    change(record, place(work, DIRECTION, 0), chosen, lift / unit)
    change(record, place(work, COEFFICIENTS, 0), chosen, families.rough_link(family, mean) / unit)
    change(record, records.NULL_LOSS, chosen, loss / (unit * unit))
    change(record, records.REACH, chosen, splat(1e3))
    change(record, records.PHASE, chosen, splat(records.STEP))


@inner
def begin(summary: Floats, is_present: Mask, settings: Settings, work: Work) -> None:
    """Fill in the records, and make the whiteners leave the targets as they are."""
    record, whitener, size, width = work.record, work.whitener, work.size, work.width
    every = first_lanes(LANES)
    records.clear(record, 0, place(work, records.N_LISTS, 0))
    store(record, records.N * LANES, get(summary, solve.N))
    store(record, records.RANK * LANES, get(summary, solve.RANK))
    store(record, records.CONDITION * LANES, get(summary, solve.CONDITION))
    unscale = 1.0 / column_scale(work, size)
    for row in range(size):
        effect = fetch(whitener, square_entry(work, size, row), width) * unscale
        change(record, place(work, COEFFICIENTS, row), is_finite(effect), effect)
        put(whitener, square_entry(work, row, size), width, 0.0)
    put(whitener, square_entry(work, size, size), width, 1.0)
    put(whitener, solve.WHITENER_SCALE * (size + 1) + size, width, 1.0)
    _drop_needless_shifts(work)

    unit, shift = ones_coordinate(work), fetch(whitener, size, width)
    first = get(record, place(work, COEFFICIENTS, 0))
    if settings.family == families.HUBER:
        is_dropped = (unit > 0.0) & _is_needless(shift, first * unit)
        change(record, place(work, COEFFICIENTS, 0), is_dropped, first + shift / unit)
        shift = where(is_dropped, 0.0, shift)
        spread = get(summary, solve.RESIDUAL_NORM) / sqrt(get(summary, solve.N))
        store(record, records.MEDIAN * LANES, where(spread > 0.0, 0.6 * spread, 1.0))
        store(record, records.DAMPING * LANES, 1.0)
        store(record, records.RADIUS * LANES, 0.5)
        store(record, records.PHASE * LANES, records.MEASURE)
    else:
        if settings.family != families.GAMMA and not settings.has_extras:
            _start_from_least_squares(work, first * unit + shift, summary, settings.family)
        shift = splat(0.0)
    put(whitener, size, width, shift)
    store(record, records.TARGET_SHIFT * LANES, shift)
    combine(work, every, POINT, splat(1.0), splat(1.0))
    # A model that has no fit takes one sweep, which only checks its targets.
    has_none = ~(get(summary, solve.RANK) >= 0.0)
    change(record, records.OUTCOME, has_none, splat(records.NO_MODEL))
    change(record, records.PHASE, has_none, splat(records.CHECK))
    is_unchecked = first_lanes(LANES if settings.family == families.HUBER else 0)
    is_unchecked |= get(summary, solve.STATUS) == solve.NON_FINITE
    records.end(work, ~is_present | (has_none & is_unchecked), records.NO_MODEL)
