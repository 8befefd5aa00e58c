"""Slow and obvious twins of the reweighted fits. `x` includes any column of ones."""

import mpmath
import numpy as np
from scipy.optimize import linprog

NORMAL_MEDIAN = 0.6744897501960817


def is_separated(x, y, top):
    """Ask a linear program for a direction that moves rows only toward their ends, 0 or `top`."""
    signs = (y == top) * 1.0 - (y == 0)
    ends, inside = (x * signs[:, None])[signs != 0], x[signs == 0]
    if not len(ends):
        return False
    found = linprog(
        -ends.sum(axis=0), -ends, np.zeros(len(ends)), inside, np.zeros(len(inside)), (-1, 1)
    )
    return -found.fun > 1e-7


def newton(x, y, family, start, offset=None, n_steps=6):
    """Give the estimates and errors of a logistic or Poisson model, by steps with 80 digits."""
    with mpmath.workdps(80):
        rows = [mpmath.matrix([mpmath.mpf(value) for value in row]) for row in x.tolist()]
        estimates = mpmath.matrix(list(start))
        for _ in range(n_steps):
            information, score = mpmath.zeros(x.shape[1]), mpmath.zeros(x.shape[1], 1)
            for index, row in enumerate(rows):
                odds = mpmath.exp((row.T * estimates)[0] + (0 if offset is None else offset[index]))
                mean = odds if family == "poisson" else odds / (1 + odds)
                information += row * row.T * (mean if family == "poisson" else mean / (1 + odds))
                score += row * (float(y[index]) - mean)
            inverse = information**-1
            estimates += inverse * score
        errors = [mpmath.sqrt(inverse[at, at]) for at in range(x.shape[1])]
        return np.array(list(estimates), float), np.array(errors, float)


def huber(x, y, tuning=1.345, n_steps=2000):
    """Give the estimates and the scale, by plain reweighting."""
    roots, scale = np.ones(len(y)), np.inf
    for _ in range(n_steps):
        estimates = np.linalg.lstsq(x * roots[:, None], y * roots)[0]
        sizes, earlier = abs(y - x @ estimates), scale
        scale = np.median(sizes) / NORMAL_MEDIAN
        if abs(scale - earlier) <= 1e-14 * scale or scale < 1e-12:
            break
        roots = np.sqrt(tuning * scale / np.maximum(sizes, tuning * scale))
    return estimates, scale
