"""Quantile regression as a linear program, and its kernel errors, straight from the formulas."""

import itertools
from fractions import Fraction

import numpy as np
from scipy import sparse, stats
from scipy.optimize import linprog


def check_loss(residuals, q, weights=1.0):
    return float(np.sum(weights * residuals * (q - (residuals < 0))))


def linear_program(x, y, q, weights=None):
    """Give a minimiser: HiGHS's multipliers of max y'd, for x'd = 0 and q - 1 <= d / w <= q."""
    weights = np.ones(len(y)) if weights is None else weights
    bounds = np.column_stack([(q - 1) * weights, q * weights])
    solved = linprog(-y, A_eq=sparse.csr_array(x.T), b_eq=np.zeros(x.shape[1]), bounds=bounds)
    assert solved.success
    return -solved.eqlin.marginals


def _interpolate(rows):
    """Solve rows of fractions [x | y] exactly, or give None if they are singular."""
    rows = [list(row) for row in rows]
    for at in range(len(rows)):
        rows[at:] = sorted(rows[at:], key=lambda row: row[at] == 0)
        if rows[at][at] == 0:
            return None
        pivot = [value / rows[at][at] for value in rows[at]]
        rows = [[a - row[at] * b for a, b in zip(row, pivot, strict=True)] for row in rows]
        rows[at] = pivot
    return [row[-1] for row in rows]


def exact_minimisers(x, y, q, weights=None):
    """Try the plane through every choice of rows, in fractions, and give those of least loss."""
    rows = [[*map(Fraction, row), Fraction(value)] for row, value in zip(x, y, strict=True)]
    weights = [1] * len(rows) if weights is None else list(map(Fraction, weights))
    losses, q = {}, Fraction(str(q))
    for chosen in itertools.combinations(rows, len(rows[0]) - 1):
        if (plane := _interpolate(chosen)) is not None:
            misses = [
                row[-1] - sum(a * b for a, b in zip(row, plane, strict=False)) for row in rows
            ]
            losses[tuple(plane)] = sum(
                weight * miss * (q - (miss < 0))
                for weight, miss in zip(weights, misses, strict=True)
            )
    least = min(losses.values())
    return [list(map(float, plane)) for plane, loss in losses.items() if loss == least]


def kernel_covariance(x, residuals, q):
    """Give Powell's sandwich, with a normal kernel and the bandwidth of Hall and Sheather."""
    normal = stats.norm
    z = normal.ppf(q)
    h = (normal.ppf(0.975) ** 2 * 1.5 * normal.pdf(z) ** 2 / (2 * z**2 + 1) / len(x)) ** (1 / 3)
    while not h < q < 1 - h:
        h /= 2
    spread = min(residuals.std(ddof=1), stats.iqr(residuals) / 1.34)
    densities = normal.pdf(residuals, scale=(normal.ppf(q + h) - normal.ppf(q - h)) * spread)
    bread = np.linalg.inv(x.T @ (x * densities[:, None]))
    return q * (1 - q) * bread @ x.T @ x @ bread
