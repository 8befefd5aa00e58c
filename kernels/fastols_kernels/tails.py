"""Upper tails of the F distribution, and so of t, accurate far into the tail.

The tail is the incomplete beta function I_x(a, b), with a and b half the denominator's and
the numerator's degrees of freedom. It is a power term over DiDonato and Morris's continued
fraction, which is written in x and y = 1 - x so that nothing cancels when a is large. Near
the centre, the fraction for the other tail converges sooner, and is used in its place.
"""

import math

from fastols_kernels.elementary import exp, log, log1p
from fastols_kernels.jit import inner, kernel
from fastols_kernels.layout import Floats
from fastols_kernels.memory import address_of, load_some_at, store_some_at
from fastols_kernels.primitives import LANES
from fastols_kernels.simd import (
    Mask,
    Vector,
    any_lane,
    first_lanes,
    load,
    minimum,
    multiply_add,
    splat,
    sqrt,
    unit_scale,
    where,
)

_MOST_CHECKS, _TERMS_PER_CHECK = 100_000, 6
_STIRLING_FROM = 15.0


@inner
def _stirling_rest(x: float) -> float:
    """Give what Stirling's formula lacks of log gamma."""
    t = 1 / (x * x)
    return (1 / 12 - t * (1 / 360 - t * (1 / 1260 - t * (1 / 1680 - t / 1188)))) / x


@inner
def _log_beta(a: float, b: float) -> float:
    small, large = min(a, b), max(a, b)
    if large < _STIRLING_FROM:
        return math.lgamma(small) + math.lgamma(large) - math.lgamma(small + large)
    # The two large log gammas are subtracted on paper, where it costs no digits.
    rest = _stirling_rest(large) - _stirling_rest(large + small)
    growth = small * math.log(large + small) + (large - 0.5) * math.log1p(small / large) - small
    return math.lgamma(small) - growth + rest


@inner
def _fraction(a: Vector, b: Vector, x: Vector, excess: Vector, pending: Mask) -> Vector:
    """Evaluate the continued fraction in the pending lanes. `excess` is a y - b x."""
    result = splat(math.nan)
    reciprocal = 1.0 / (a + 1.0)
    upper_before, upper = splat(1.0), a * (excess + 1.0) * reciprocal
    lower_before, lower = splat(0.0), splat(1.0)
    level = splat(0.0)
    for _ in range(_MOST_CHECKS):
        for _ in range(_TERMS_PER_CHECK):
            part = x * reciprocal
            numerator = (a + level) * part * (a + b + level)
            level += 1.0
            part *= level * (b - level)
            reciprocal = 1.0 / multiply_add(level, 2.0, a + 1.0)
            rest = multiply_add(level, 2.0 - x, excess + 1.0)
            denominator = multiply_add((a + level) * reciprocal, rest, level + part)
            numerator *= part
            upper_before, upper = upper, multiply_add(denominator, upper, numerator * upper_before)
            lower_before, lower = lower, multiply_add(denominator, lower, numerator * lower_before)
        cross = upper * lower_before
        settled = pending & ~(abs(cross - upper_before * lower) > 1e-15 * abs(cross))
        result = where(settled, upper / lower, result)
        pending &= ~settled
        if not any_lane(pending):
            break
        scale = unit_scale(abs(upper))
        upper_before, upper = upper_before * scale, upper * scale
        lower_before, lower = lower_before * scale, lower * scale
    return result


@inner
def _tail(root: Vector, a: Vector, b: Vector, log_beta: Vector) -> Vector:
    """Give the probability that F exceeds `root` squared."""
    ratio = abs(root) * sqrt(b / a)  # its square is y / x
    is_large = ratio > 1.0
    small = where(is_large, 1.0 / ratio, ratio)
    log_near_one = -log1p(small * small)
    log_near_zero = multiply_add(2.0, log(small), log_near_one)
    near_one = 1.0 / multiply_add(small, small, 1.0)
    near_zero = small * small * near_one
    x, y = where(is_large, near_zero, near_one), where(is_large, near_one, near_zero)
    log_x = where(is_large, log_near_zero, log_near_one)
    log_y = where(is_large, log_near_one, log_near_zero)
    power = exp(multiply_add(a, log_x, b * log_y) - log_beta)
    excess = a * y - b * x
    swap = excess < minimum(0.25 * a, 2.0) * x
    fraction = _fraction(
        where(swap, b, a),
        where(swap, a, b),
        where(swap, y, x),
        where(swap, -excess, excess),
        small > 0.0,
    )
    tail = where(swap, 1.0 - power / fraction, power / fraction)
    return where(small == 0.0, where(is_large, 0.0, 1.0), tail)


@kernel
def upper_tails(
    roots: Floats, df_num: Floats, df_den: Floats, scratch: Floats, tails: Floats
) -> None:
    """Give P(F > root²) for a row of roots per model. A t statistic is a root with `df_num` 1.

    The result is NaN where a root is, or where the degrees of freedom are not positive.
    """
    per_model = roots.shape[1]
    flat_roots, flat_tails = roots.reshape(-1), tails.reshape(-1)
    model, left = -1, 0
    a, b, log_beta = math.nan, math.nan, math.nan
    for at in range(0, len(flat_roots), LANES):
        for lane in range(min(LANES, len(flat_roots) - at)):
            if left == 0:
                model, left = model + 1, per_model
                if a != df_den[model] / 2 or b != df_num[model] / 2:
                    a, b = df_den[model] / 2, df_num[model] / 2
                    if not (a > 0 and b > 0):
                        a = b = math.nan
                    log_beta = _log_beta(a, b)
            left -= 1
            scratch[lane], scratch[LANES + lane], scratch[2 * LANES + lane] = a, b, log_beta
        present = first_lanes(len(flat_roots) - at)
        root = load_some_at(address_of(flat_roots, at), present)
        tail = _tail(root, load(scratch, 0), load(scratch, LANES), load(scratch, 2 * LANES))
        store_some_at(address_of(flat_tails, at), present, tail)
