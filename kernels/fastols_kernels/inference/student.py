"""Two-sided tails of Student's t, from a series that has one length for every value.

With T = df / 2 - 1/4 and w = log(1 + t² / df), the tail is in proportion to the integral of
exp(-T s) f(s) / √s from w on, where f(s) = √((s / 2) / sinh(s / 2)). Integrating f's power series
by parts leaves erfc(√(T w)) and a polynomial in w (DiDonato and Morris 1992, section 9). That is
several times quicker than the fraction in `tails`, which must take few df and the farthest tails.
"""

import math

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import Floats, Ints, round_up
from fastols_kernels.linalg.packs import gather_rows, scatter_rows
from fastols_kernels.simd.elementary import exp, log1p, polynomial
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Vector,
    any_lane,
    exponent_of,
    load,
    minimum,
    multiply_add,
    power_of_two,
    splat,
    sqrt,
    store,
    where,
)

# Within these limits, what the series leaves out is below the last digit.
FEWEST_DF, _DEGREE, _MOST_W, _MOST_W_OVER_T = 16.0, 36, 2.2, 1 / 7
_LEFT_OUT = -1.0
# Chebyshev's approximation of (1 + 2 z) exp(z²) erfc(z), in falling powers of (z - 4) / (z + 4).
_ERFC = (
    -1.4311318470997198e-10, -2.6557266163166603e-10, 1.8256951189580241e-09, 3.167261111938523e-09,
    -1.4806988146936573e-08, -2.055453136986522e-08, 1.1025271999001781e-07, 7.746068635682833e-08,
    -8.250783386812607e-07, 2.919821908454748e-07, 5.709314113532502e-06, -1.122129261531427e-05,
    -2.4398994455762105e-05, 0.00015062149237837335, -0.00019925676026410458, -0.000757773262030915,
    0.0050319699895242515, -0.01619773405968329, 0.03716751553632399, -0.06633036581219905,
    0.0937328349984105, -0.1010390660362999, 0.0680970542546913, 0.01537965210261959,
    -0.1396211168405625, 1.2329951186255526,
)  # fmt: skip


def _power_series() -> tuple[float, ...]:
    """Give f's coefficients, by Miller's recurrence for a power of a series."""
    base = [0.0 if k % 2 else 0.5**k / math.factorial(k + 1) for k in range(_DEGREE + 1)]
    series = [1.0]
    for n in range(1, _DEGREE + 1):
        series.append(sum((k / 2 - n) * base[k] * series[n - k] for k in range(1, n + 1)) / n)
    return tuple(series)


_SERIES = _power_series()


def scratch_size(per_model: int) -> int:
    """Count the scratch that `student_tails` needs."""
    return (_DEGREE + 1 + 2 * round_up(per_model)) * LANES


@inner
def _prepare(half: Vector, scratch: Floats) -> None:
    """Store the polynomial's coefficients, after the scale that makes the whole tail 1."""
    coefficient, reciprocal = splat(0.0), 1.0 / half
    for power in range(_DEGREE, -1, -1):
        coefficient = multiply_add(coefficient, (power + 0.5) * reciprocal, _SERIES[power])
        store(scratch, power * LANES, coefficient)
    store(scratch, 0, 1.0 / (coefficient * half * math.sqrt(math.pi)))


@inline
def _log_ratio(t: Vector, df: Vector) -> Vector:
    """Give w, to a small relative error."""
    ratio = minimum(1e9, t * t / df)
    halvings = exponent_of(1.0 + ratio)
    rest = where(halvings > 0.0, (1.0 + ratio) * power_of_two(-halvings) - 1.0, ratio)
    return multiply_add(halvings, math.log(2.0), log1p(rest))


@inline
def _scaled_tail(w: Vector, z: Vector, scratch: Floats) -> Vector:
    """Give the tail times exp(z²), where z² is T w."""
    square, odd, even = w * w, splat(0.0), splat(0.0)
    for power in range(_DEGREE, 0, -2):
        even = multiply_add(even, square, load(scratch, power * LANES))
        odd = multiply_add(odd, square, load(scratch, (power - 1) * LANES))
    reciprocal = 1.0 / ((z + 4.0) * multiply_add(z, 2.0, 1.0))
    y = (z - 4.0) * multiply_add(z, 2.0, 1.0) * reciprocal
    scaled = polynomial(_ERFC, y) * (z + 4.0) * reciprocal
    return multiply_add(multiply_add(even, w, odd), z * load(scratch, 0), scaled)


@kernel
def student_tails(
    t: Floats, df: Floats, rows: Ints, scratch: Floats, tails: Floats, left_out: Ints
) -> int:
    """Give P(|T| > |t|) for a row of t per model. List and count the flat places left out."""
    per_model, packed, n_left = t.shape[1], scratch[(_DEGREE + 1) * LANES :], 0
    scaled, prepared = packed[(per_model + LANES - 1) // LANES * LANES * LANES :], splat(math.nan)
    for first in range(0, len(t), LANES):
        for lane in range(LANES):
            rows[lane] = min(first + lane, len(t) - 1)
            packed[lane] = df[rows[lane]]
        dfs = load(packed, 0)
        half = 0.5 * dfs - 0.25
        if any_lane(~(dfs == prepared)):
            _prepare(half, scratch)
            prepared = dfs
        gather_rows(t, rows, LANES, packed)
        # In loops of their own, the long chains of different values overlap.
        for at in range(0, per_model * LANES, LANES):
            store(packed, at, _log_ratio(load(packed, at), dfs))
        for at in range(0, per_model * LANES, LANES):
            store(scaled, at, sqrt(half * load(packed, at)))
        for at in range(0, per_model * LANES, LANES):
            store(scaled, at, _scaled_tail(load(packed, at), load(scaled, at), scratch))
        most_w = where(dfs >= FEWEST_DF, minimum(half * _MOST_W_OVER_T, _MOST_W), -1.0)
        least = splat(0.0)
        for at in range(0, per_model * LANES, LANES):
            w = load(packed, at)
            tail = where(w > 0.0, minimum(exp(-half * w) * load(scaled, at), 1.0), 1.0)
            tail = where(w <= most_w, tail, _LEFT_OUT)
            store(packed, at, tail)
            least = minimum(tail, least)
        scatter_rows(packed, LANES, rows, tails)
        if any_lane(least < 0.0):
            for lane in range(min(LANES, len(t) - first)):
                for term in range(per_model):
                    left_out[n_left] = (first + lane) * per_model + term
                    n_left += packed[term * LANES + lane] < 0.0
    return n_left
