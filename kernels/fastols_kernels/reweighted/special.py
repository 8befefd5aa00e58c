"""The special functions that likelihoods need, on vectors."""

import math

import numpy as np

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import Floats
from fastols_kernels.simd.elementary import log, polynomial
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Vector,
    any_lane,
    first_lanes,
    load,
    maximum,
    minimum,
    splat,
    where,
)

_HALF_LOG_2_PI = math.log(2 * math.pi) / 2
_STIRLING = (-691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_STIRLING_FROM = 10  # here the series has 15 digits
_SMALL_COUNTS = 128
_LOGS = np.array([math.log(max(count, 1)) for count in range(_SMALL_COUNTS)])
_REMAINDERS = np.array(
    [math.lgamma(count + 1) - count * _LOGS[count] + count for count in range(_SMALL_COUNTS)]
)
# The polynomial in (x - 3.75) / (x + 3.75) that meets (1 + 2x) exp(x²) erfc(x) at 24 Chebyshev
# points, from the highest power down. The change of variable is Shepherd and Laframboise's (1981).
_ERFC = (
    3.2052623379289157e-10, -2.618520156503145e-09, -3.798189797736207e-09,
    3.195398612057818e-08, 2.3398534313040898e-08, -2.4851108650210706e-07,
    -5.741076073013916e-08, 1.7419011945194367e-06, -9.733875167494142e-07,
    -1.1437980374495534e-05, 2.2384138525656757e-05, 5.164649341002877e-05,
    -0.00029015404203352704, 0.000293714390578856, 0.001755625843431864,
    -0.00974657968596217, 0.028362277420377335, -0.05869339857631061,
    0.09230432116025894, -0.10880393014246645, 0.08227673849014977,
    0.003585415485479575, -0.14024059858554702, 1.2375126308378275,
)  # fmt: skip


@inline
def scaled_erfc(value: Vector) -> Vector:
    """Give exp(x²) erfc(x), for x of 0 or more."""
    return polynomial(_ERFC, (value - 3.75) / (value + 3.75)) / (1.0 + 2.0 * value)


@inline
def times_log(value: Vector) -> Vector:
    """Give x log x, which is 0 at 0."""
    return value * log(where(value > 0.0, value, 1.0))


@inner
def stirling_remainder(value: Vector) -> Vector:
    """Give log x! - (x log x - x), for x of 0 or more, without subtracting large numbers."""
    is_small, small = value < _STIRLING_FROM, minimum(value, _STIRLING_FROM)
    # A small x is moved up, by x! = (x + k)! / ((x + 1) ... (x + k)).
    large = where(is_small, value + _STIRLING_FROM, maximum(value, 1.0))
    rising = splat(1.0)
    for step in range(1, _STIRLING_FROM + 1):
        rising *= small + step
    inverse, log_large = 1.0 / large, log(large)
    series = inverse * polynomial(_STIRLING, inverse * inverse)
    moved = large * log_large - _STIRLING_FROM - log(rising) - times_log(small)
    remainder = _HALF_LOG_2_PI + 0.5 * log_large + series + where(is_small, moved, 0.0)
    return where(value > 0.0, remainder, 0.0)


@inner
def look_up_counts(
    values: Floats, first: int, count: int, logs: Floats, remainders: Floats
) -> bool:
    """Write log x and `stirling_remainder` from tables if all are small counts, and tell if so."""
    is_small = first_lanes(LANES)
    for at in range(first, first + count, LANES):
        value = load(values, at)
        is_small &= (
            (value >= 0.0) & (value < _SMALL_COUNTS) & ((value + 2.0**52) - 2.0**52 == value)
        )
    if any_lane(~is_small):
        return False
    for at in range(count):
        index = int(values[first + at]) & (_SMALL_COUNTS - 1)
        logs[at], remainders[at] = _LOGS[index], _REMAINDERS[index]
    return True
