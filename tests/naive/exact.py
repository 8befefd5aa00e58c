"""Least squares in rational arithmetic, from the normal equations. Slow, obvious and exact."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np


class Exact(NamedTuple):
    params: np.ndarray
    bse: np.ndarray
    rss: float
    r2: float


def rational(values):
    return np.vectorize(Fraction, otypes=[object])(np.asarray(values).astype(object))


def inverse(matrix):
    size = len(matrix)
    rows = np.concatenate([matrix, rational(np.eye(size, dtype=int))], axis=1)
    for pivot in range(size):
        rows[pivot] /= rows[pivot, pivot]
        for row in range(size):
            if row != pivot:
                rows[row] -= rows[row, pivot] * rows[pivot]
    return rows[:, size:]


def least_squares(x, y, weights=None, intercept=True):
    x, y = rational(x).reshape(len(y), -1), rational(y)
    weights = rational(np.ones(len(y), int) if weights is None else weights)
    if intercept:
        x = np.column_stack([rational(np.ones(len(y), int)), x])
    bread = inverse((x.T * weights) @ x)
    params = bread @ ((x.T * weights) @ y)
    rss = (weights * (y - x @ params) ** 2).sum()
    centre = (weights * y).sum() / weights.sum() if intercept else 0
    tss = (weights * (y - centre) ** 2).sum()
    variances = bread.diagonal() * rss / (len(y) - x.shape[1])
    bse = [math.sqrt(variance) for variance in variances]
    return Exact(params.astype(float), np.array(bse), float(rss), float(1 - rss / tss))
