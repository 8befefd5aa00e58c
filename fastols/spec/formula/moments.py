"""What `center`, `scale` and `poly` learn: the recurrence of a column's orthogonal polynomials.

A chunk of values is summed up by its Gauss rule, a few weighted points with the same leading
moments. Rules merge by concatenation, so one pass serves any degree, and no power is ever summed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastols_kernels.layout import Floats

_EXHAUSTED = 1e-9  # of the values' range: the points have run out


class Moments(NamedTuple):
    """p[k + 1] * spreads[k] = (x - centres[k]) * p[k] - spreads[k - 1] * p[k - 1], with p[0] = 1.

    So `centres[0]` is the mean, and `spreads[0]` is the standard deviation of the population.
    """

    n_values: float
    centres: tuple[float, ...]
    spreads: tuple[float, ...]


def moments_of(values: Floats, degree: int, weights: Floats | None = None) -> Moments:
    """Run Stieltjes's procedure on finite values. It stops early if too few are distinct."""
    if not len(values):
        return Moments(0, (), ())
    count = float(len(values) if weights is None else weights.sum())
    lowest, highest = float(values.min()), float(values.max())
    middle, radius = lowest / 2 + highest / 2, highest / 2 - lowest / 2
    points = (values - middle) / (radius or 1)
    current = np.sqrt((np.ones(len(values)) if weights is None else weights) / count)
    before: Floats | float = 0.0
    centres: list[float] = []
    spreads: list[float] = []
    while True:
        following = points * current - before
        centres.append(float((following * current).sum()))
        if len(spreads) == degree:
            break
        following -= centres[-1] * current
        spread = float(np.sqrt((following * following).sum()))
        if spread < _EXHAUSTED:
            break
        spreads.append(spread)
        before, current = spread * current, following / spread
    return Moments(
        count,
        tuple(middle + radius * centre for centre in centres),
        tuple(radius * spread for spread in spreads),
    )


def merge_moments(parts: Sequence[Moments], degree: int) -> Moments:
    """Give the moments of all the parts' values together."""
    parts = [part for part in parts if part.n_values]
    if len(parts) < 2:
        return parts[0] if parts else Moments(0, (), ())
    origin = parts[0].centres[0]
    points, weights = [], []
    for part in parts:
        nodes, vectors = np.linalg.eigh(
            np.diag(np.subtract(part.centres, origin)) + np.diag(part.spreads, -1)
        )
        points.append(nodes)
        weights.append(part.n_values * vectors[0] ** 2)
    merged = moments_of(np.concatenate(points), degree, np.concatenate(weights))
    return Moments(
        sum(part.n_values for part in parts),
        tuple(origin + centre for centre in merged.centres),
        merged.spreads,
    )


def orthogonal_columns(values: Floats, moments: Moments, degree: int) -> Floats:
    """Give a row for each degree from 1, scaled to unit length over the values that were learnt."""
    rows = np.empty((degree + 1, len(values)))
    rows[0] = moments.n_values**-0.5
    for k in range(degree):
        np.multiply(values - moments.centres[k], rows[k], out=rows[k + 1])
        if k:
            rows[k + 1] -= moments.spreads[k - 1] * rows[k - 1]
        rows[k + 1] /= moments.spreads[k]
    return rows[1:]
