"""Logarithms and the exponential on vectors, from their series."""

import math

from fastols_kernels.compiler.jit import inline
from fastols_kernels.simd.vectors import (
    Vector,
    exponent_of,
    maximum,
    multiply_add,
    power_of_two,
    splat,
    where,
)

_LOG_2 = math.log(2)
# The leading part has 32 bits, so its product with an exponent is exact.
_LOG_2_HIGH, _LOG_2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_ROUNDER = 1.5 * 2.0**52
_ODD_RECIPROCALS = tuple(1 / (2 * power + 1) for power in reversed(range(18)))
_FACTORIAL_RECIPROCALS = tuple(1 / math.factorial(power) for power in reversed(range(14)))


@inline
def polynomial(coefficients: tuple[float, ...], value: Vector) -> Vector:
    """Evaluate from the highest power down, in two chains that run side by side."""
    square, odd, even = value * value, splat(0.0), splat(0.0)
    for pair in range(len(coefficients) // 2):
        odd = multiply_add(odd, square, coefficients[2 * pair])
        even = multiply_add(even, square, coefficients[2 * pair + 1])
    return multiply_add(odd, value, even)


@inline
def log1p(value: Vector) -> Vector:
    """Give log(1 + value) for a value from 0 to 1."""
    ratio = value / (2.0 + value)
    return 2.0 * ratio * polynomial(_ODD_RECIPROCALS, ratio * ratio)


@inline
def log(value: Vector) -> Vector:
    """Give the logarithm of a positive, finite value, to a small absolute error."""
    tiny = value < 1e-300
    halved = value * where(tiny, 2.0**99, 0.5)
    exponent = exponent_of(halved)
    fraction = halved * power_of_two(-exponent) - 1.0
    return multiply_add(exponent + where(tiny, -99.0, 1.0), _LOG_2, log1p(fraction))


@inline
def exp(value: Vector) -> Vector:
    """Give the exponential of a value below 700."""
    value = maximum(-800.0, value)
    exponent = (value * (1 / _LOG_2) + _ROUNDER) - _ROUNDER
    rest = (value - exponent * _LOG_2_HIGH) - exponent * _LOG_2_LOW
    series = polynomial(_FACTORIAL_RECIPROCALS, rest)
    # Two steps reach the subnormal numbers.
    first = maximum(exponent, -1000.0)
    return series * power_of_two(first) * power_of_two(exponent - first)
