"""Families and links: what one row adds to a Newton step (McCullagh and Nelder 1989, section 2.5).

Each function takes a row's target y and linear predictor η, and gives its `RowTerms` per unit of
prior weight. A binomial target is a share of its trials.
"""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import Floats
from fastols_kernels.reweighted.special import scaled_erfc, stirling_remainder, times_log
from fastols_kernels.simd.elementary import exp, log, log1p, polynomial
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Mask,
    Vector,
    any_lane,
    is_number,
    load,
    maximum,
    minimum,
    splat,
    sqrt,
    store,
    where,
)

LOGIT, PROBIT, POISSON, GAMMA, HUBER = range(5)

_LEAST_ROOT = 1e-100  # of a working weight; a residual is divided by it, and then squared
_EXCESS_SERIES = tuple(1 / math.factorial(power + 2) for power in reversed(range(8)))
_DENSITY, _ROOT_HALF = 1 / math.sqrt(2 * math.pi), math.sqrt(0.5)


class RowTerms(NamedTuple):
    """With l the row's log-likelihood as a function of η, and w = -l'' its working weight."""

    root: Vector  # √w
    residual: Vector  # l' / √w
    loss: Vector  # half the deviance, plus `least_loss`
    pearson: Vector  # (y - μ) / √V(μ)


@inline
def _half_exp(value: Vector) -> Vector:
    return maximum(_LEAST_ROOT, exp(minimum(345.0, 0.5 * value)))


@inline
def _excess(value: Vector, power: Vector) -> Vector:
    """Give exp(t) - 1 - t. Near 0 it comes from the series, since those terms cancel."""
    series = value * value * polynomial(_EXCESS_SERIES, value)
    return where(abs(value) < 0.03, series, power - 1.0 - value)


@inline
def exponential(family: int, log_target: Vector, linear: Vector) -> Vector:
    """Give the exponential that `row_terms` needs. In a loop of their own, many run at once."""
    if family == PROBIT:
        return exp(-0.5 * linear * linear)
    if family == LOGIT:
        return _half_exp(-abs(linear))
    return _half_exp(linear if family == POISSON else log_target - linear)


@inline
def logit_terms(target: Vector, linear: Vector, half: Vector) -> RowTerms:
    """Give a row's terms from exp(-|η| / 2), but leave log(1 + exp(-|η|)) out of the loss."""
    is_positive, size = linear > 0.0, abs(linear)
    unlikely = where(is_positive, 1.0 - target, target)
    odds = half * half
    inverse = 1.0 / (half * (1.0 + odds))
    residual = (1.0 - unlikely) * half - unlikely * (inverse * (1.0 + odds))
    residual = where(is_positive, residual, -residual)
    return RowTerms(odds * inverse, residual, unlikely * size, residual)


@inline
def _probit(target: Vector, linear: Vector, bell: Vector, expected: bool) -> RowTerms:
    is_positive, size = linear > 0.0, minimum(1e100, abs(linear))
    unlikely = where(is_positive, 1.0 - target, target)
    likely = 1.0 - unlikely
    scaled_tail = 0.5 * scaled_erfc(size * _ROOT_HALF)
    tail = scaled_tail * bell
    # The normal density over the chance of each outcome.
    tail_ratio, body_ratio = _DENSITY / scaled_tail, _DENSITY * bell / (1.0 - tail)
    score = likely * body_ratio - unlikely * tail_ratio
    score = where(is_positive, score, -score)
    tail_weight = where(size < 1e4, tail_ratio * (tail_ratio - size), 1.0)
    observed = likely * body_ratio * (body_ratio + size) + unlikely * tail_weight
    expected_root = maximum(_LEAST_ROOT, sqrt(tail_ratio * body_ratio))
    root = expected_root if expected else maximum(_LEAST_ROOT, sqrt(observed))
    loss = likely * log1p(tail / (1.0 - tail)) + unlikely * (0.5 * size * size - log(scaled_tail))
    return RowTerms(root, score / root, loss, score / expected_root)


@inline
def _poisson(target: Vector, log_target: Vector, linear: Vector, root: Vector) -> RowTerms:
    mean, gap = root * root, linear - log_target
    series = target * gap * gap * polynomial(_EXCESS_SERIES, gap)
    loss = where((abs(gap) < 0.03) & (target > 0.0), series, mean - target - target * gap)
    residual = (target - mean) / root
    return RowTerms(root, residual, loss, residual)


@inline
def _gamma(gap: Vector, half: Vector, expected: bool) -> RowTerms:
    root, loss = splat(1.0) if expected else half, _excess(gap, half * half)
    score = where(abs(gap) < 0.03, gap + loss, half * half - 1.0)
    return RowTerms(root, score / root, loss, score)


@inline
def row_terms(
    family: int, target: Vector, log_target: Vector, linear: Vector, power: Vector, expected: bool
) -> RowTerms:
    """Give a row's terms. If `expected`, its weight is the mean of -l'' over all targets."""
    if family == LOGIT:
        root, residual, loss, pearson = logit_terms(target, linear, power)
        return RowTerms(root, residual, loss + log1p(power * power), pearson)
    if family == POISSON:
        return _poisson(target, log_target, linear, power)
    if family == GAMMA:
        return _gamma(log_target - linear, power, expected)
    return _probit(target, linear, power, expected)


@inline
def is_binomial(family: int) -> bool:
    """Tell whether targets are shares."""
    return family <= PROBIT


@inline
def is_impossible(family: int, target: Vector) -> Mask:
    """Mask the targets that the family cannot give."""
    if family == GAMMA:
        return target <= 0.0
    return (target < 0.0) | (target > (1.0 if is_binomial(family) else math.inf))


@inline
def log_of_target(target: Vector) -> Vector:
    """Give log y, or 0 where there is none."""
    return log(where(target > 0.0, target, 1.0))


@inline
def least_loss(family: int, target: Vector) -> Vector:
    """Give the loss of a row whose mean is its target: the entropy of a share, and else 0."""
    if is_binomial(family) and any_lane((target > 0.0) & (target < 1.0)):
        return -(times_log(target) + times_log(1.0 - target))
    return splat(0.0)


@inline
def saturated_likelihood(family: int, target: Vector, trials: Vector) -> Vector:
    """Give the log-likelihood of a count whose mean is its target."""
    if family == POISSON:
        return -stirling_remainder(target)
    if is_binomial(family) and any_lane((target > 0.0) & (target < 1.0)):
        parts = stirling_remainder(trials * target) + stirling_remainder(trials * (1.0 - target))
        return stirling_remainder(trials) - parts
    return splat(0.0)


@inner
def saturated_gamma_likelihood(log_target: Vector, shape: Vector) -> Vector:
    """Give k log k - k - log Γ(k) - log y, for the shape k."""
    return log(shape) - stirling_remainder(shape) - log_target


@inner
def rough_link(family: int, mean: Vector) -> Vector:
    """Give the linear predictor of a mean, nearly enough to start from."""
    if not is_binomial(family):
        return log(maximum(mean, 1e-200))
    logit = log(maximum(mean, 1e-30) / maximum(1.0 - mean, 1e-30))
    return logit if family == LOGIT else logit / sqrt(2.55 + 0.5 * abs(logit))


@inline
def starting_mean(family: int, target: Vector, trials: Vector) -> Vector:
    """Move a target just inside the means that have a linear predictor."""
    if is_binomial(family):
        return (trials * target + 0.5) / (trials + 1.0)
    return target + (0.1 if family == POISSON else 0.0)


@kernel
def write_row_terms(
    family: int, expected: bool, targets: Floats, linear: Floats, out: Floats
) -> None:
    """Write a row of `out` for each of `RowTerms`, but the deviance for the loss.

    The arrays hold whole vectors.
    """
    for at in range(0, len(targets), LANES):
        target = load(targets, at)
        log_target = log_of_target(target)
        power = exponential(family, log_target, load(linear, at))
        terms = row_terms(family, target, log_target, load(linear, at), power, expected)
        is_known = is_number(target + load(linear, at)) & ~is_impossible(family, target)
        blank = where(is_known, 0.0, math.nan)
        store(out[0], at, blank + terms.root)
        store(out[1], at, blank + terms.residual)
        store(out[2], at, blank + 2.0 * maximum(0.0, terms.loss - least_loss(family, target)))
        store(out[3], at, blank + terms.pearson)
