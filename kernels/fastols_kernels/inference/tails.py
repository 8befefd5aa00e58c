"""Upper tails of the F distribution, and so of t, accurate far into the tail.

The tail is the incomplete beta function I_x(a, b), with a and b half the denominator's and
the numerator's degrees of freedom. It is a power term over DiDonato and Morris's continued
fraction, which is written in x and y = 1 - x so that nothing cancels when a is large. Near
the centre, the fraction for the other tail converges sooner, and is used in its place.
"""

import math

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import Floats
from fastols_kernels.simd.elementary import exp, log, log1p
from fastols_kernels.simd.memory import address_of_table, load_some_at, store_some_at
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Vector,
    any_lane,
    first_lanes,
    load,
    minimum,
    multiply_add,
    splat,
    sqrt,
    store,
    unit_scale,
    where,
)

_MOST_CHECKS, _TERMS_PER_CHECK = 100_000, 4
_STIRLING_FROM = 15.0
_BUNCH = 16 * LANES  # values
SCRATCH_SIZE = 6 * _BUNCH  # six terms pass from the power term to the fraction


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
def _fraction(a: Vector, b: Vector, x: Vector, excess: Vector) -> Vector:
    """Evaluate the continued fraction. `excess` is a y - b x."""
    top, bottom, pending = splat(math.nan), splat(1.0), first_lanes(LANES)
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
        top, bottom = where(settled, upper, top), where(settled, lower, bottom)
        pending &= ~settled
        if not any_lane(pending):
            break
        scale = unit_scale(abs(upper))
        upper_before, upper = upper_before * scale, upper * scale
        lower_before, lower = lower_before * scale, lower * scale
    return top / bottom


@inline
def _prepare(root: Vector, terms: Floats, at: int) -> None:
    """Replace a, b and log beta by the fraction's arguments for its side, and the power term."""
    a, b, log_beta = load(terms, at), load(terms, at + _BUNCH), load(terms, at + 2 * _BUNCH)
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
    power = where(small == 0.0, 0.0, exp(multiply_add(a, log_x, b * log_y) - log_beta))
    excess = a * y - b * x
    swap = excess < minimum(0.25 * a, 2.0) * x
    store(terms, at, where(swap, b, a))
    store(terms, at + _BUNCH, where(swap, a, b))
    store(terms, at + 2 * _BUNCH, where(swap, y, x))
    store(terms, at + 3 * _BUNCH, where(swap, -excess, excess))
    store(terms, at + 4 * _BUNCH, where(swap, -power, power))
    store(terms, at + 5 * _BUNCH, where(swap, 1.0, 0.0))


@kernel
def upper_tails(
    roots: Floats, df_num: Floats, df_den: Floats, scratch: Floats, tails: Floats
) -> None:
    """Give P(F > root²) for a row of roots per model. A t statistic is a root with `df_num` 1.

    The result is NaN where a root is, or where the degrees of freedom are not positive.
    """
    source, target = address_of_table(roots), address_of_table(tails)
    model, n_left = -1, 0
    a, b, log_beta = math.nan, math.nan, math.nan
    for first in range(0, roots.size, _BUNCH):
        count = min(_BUNCH, roots.size - first)
        for place in range(count):
            if not n_left:
                model, n_left = model + 1, roots.shape[1]
                if a != df_den[model] / 2 or b != df_num[model] / 2:
                    a, b = df_den[model] / 2, df_num[model] / 2
                    if not (a > 0 and b > 0):
                        a = b = math.nan
                    log_beta = _log_beta(a, b)
            n_left -= 1
            scratch[place], scratch[_BUNCH + place], scratch[2 * _BUNCH + place] = a, b, log_beta
        # In a loop of their own, the long chains of the power terms overlap.
        for at in range(0, count, LANES):
            present = first_lanes(count - at)
            root = where(present, load_some_at(source + 8 * (first + at), present), math.nan)
            _prepare(root, scratch, at)
        for at in range(0, count, LANES):
            fraction = _fraction(
                load(scratch, at),
                load(scratch, at + _BUNCH),
                load(scratch, at + 2 * _BUNCH),
                load(scratch, at + 3 * _BUNCH),
            )
            tail = load(scratch, at + 5 * _BUNCH) + load(scratch, at + 4 * _BUNCH) / fraction
            store_some_at(target + 8 * (first + at), first_lanes(count - at), tail)
