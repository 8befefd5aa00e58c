"""What `center`, `scale` and `poly` learn: the recurrence of a column's orthogonal polynomials.

A chunk of values is summed up by its Gauss rule, a few weighted points with the same leading
moments. Rules merge by concatenation, so one pass serves any degree, and no power is ever summed.
See Gautschi, Orthogonal Polynomials: Computation and Approximation (2004), sections 2.2 and 3.1.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastols_kernels.layout import Floats, Ints

_EXHAUSTED = 1e-9  # of the values' range: the distinct values have run out
_VANISHED = 1e-6  # of a polynomial's usual size


class Moments(NamedTuple):
    """p[k + 1] * spreads[k] = (x - centres[k]) * p[k] - spreads[k - 1] * p[k - 1], with p[0] = 1.

    Each array has a last axis for the groups. `centres[0]` is the mean, and `spreads[0]` is the
    standard deviation of the population. A spread is 0 where too few values are distinct.
    """

    n_values: Floats
    centres: Floats
    spreads: Floats

    @property
    def degree(self) -> int:
        """The highest degree that was learnt."""
        return len(self.spreads)

    def take(self, groups: Any) -> "Moments":
        """Give the moments of some groups."""
        return Moments(*(field[..., groups] for field in self))

    def equals(self, other: "Moments") -> bool:
        """Tell whether all the numbers are the same."""
        return all(map(np.array_equal, self, other))

    def without_spread_below(self, noise: Floats) -> "Moments":
        """Take each group whose values vary by no more than their rounding for a constant."""
        return self._replace(spreads=self.spreads * (self.spreads[0] > noise))


def moments_of(
    values: Floats, groups: Ints, n_groups: int, degree: int, weights: Floats | None = None
) -> Moments:
    """Run Stieltjes's procedure on each group's finite values."""

    def sums(terms: Floats) -> Any:
        return terms.sum(keepdims=True) if n_groups == 1 else np.bincount(groups, terms, n_groups)

    def each_row(per_group: Floats) -> Floats:
        return per_group if n_groups == 1 else per_group.take(groups)

    # One of a group's own values is its origin, so that a constant gives exact zeros.
    origin, radius = np.zeros((2, n_groups))
    if n_groups == 1:
        origin[: len(values)] = values[:1]
    else:
        origin[groups] = values
    points = values / 2 - each_row(origin / 2)
    if n_groups == 1:
        radius[0] = abs(points).max(initial=0)
    else:
        np.maximum.at(radius, groups, abs(points))
    points /= each_row(np.where(radius > 0, radius, 1))
    weights = np.ones(len(values)) if weights is None else weights
    counts = sums(weights)
    current = np.sqrt(weights / each_row(np.where(counts > 0, counts, 1)))
    before: Floats | float = 0.0
    centres, spreads = np.zeros((degree + 1, n_groups)), np.zeros((degree, n_groups))
    for k in range(degree + 1):
        following = points * current - before
        centres[k] = sums(following * current)
        if k < degree:
            following -= each_row(centres[k]) * current
            spread = np.sqrt(sums(following * following))
            spreads[k] = np.where(spread < _EXHAUSTED, 0, spread)
            before = each_row(spreads[k]) * current
            current = following / each_row(np.where(spreads[k] > 0, spread, np.inf))
    return Moments(counts, origin + radius * centres + radius * centres, 2 * (radius * spreads))


def _gauss_rules(moments: Moments, origin: Floats) -> tuple[Floats, Floats]:
    """Give each group's points, less its origin, and their weights: (groups, degree + 1)."""
    if moments.degree == 1:  # two even points have the right mean and variance, which is enough
        points = (moments.centres[0] - origin)[:, None] + moments.spreads[0][:, None] * [-1, 1]
        return points, moments.n_values[:, None] * [0.5, 0.5]
    places = np.arange(moments.degree + 1)
    jacobi = np.zeros((len(origin), len(places), len(places)))
    jacobi[:, places, places] = (moments.centres - origin).T
    jacobi[:, places[1:], places[:-1]] = moments.spreads.T
    points, vectors = np.linalg.eigh(jacobi)
    return points, moments.n_values[:, None] * vectors[:, 0] ** 2


def merge_moments(parts: Sequence[Moments], groups: Ints, n_groups: int) -> Moments:
    """Give the moments of all the parts' values. `groups` places each group of each part."""
    joined = Moments(*(np.concatenate(fields, axis=-1) for fields in zip(*parts, strict=True)))
    is_filled, degree = joined.n_values > 0, joined.degree
    joined, groups = joined.take(is_filled), groups[is_filled]
    merged = Moments(
        np.zeros(n_groups), *np.split(np.zeros((2 * degree + 1, n_groups)), [degree + 1])
    )
    for field, values in zip(merged, joined, strict=True):
        field[..., groups] = values
    is_split = np.bincount(groups, minlength=n_groups)[groups] > 1
    if is_split.any():
        split, places = np.unique(groups[is_split], return_inverse=True)
        origin = merged.centres[0, split]
        points, weights = _gauss_rules(joined.take(is_split), origin[places])
        is_real = weights.ravel() > 0
        owners = places.repeat(degree + 1)[is_real]
        found = moments_of(
            points.ravel()[is_real], owners, len(split), degree, weights.ravel()[is_real]
        )
        merged.n_values[split] = found.n_values.round()
        merged.centres[:, split], merged.spreads[:, split] = found.centres + origin, found.spreads
    return merged


def transformed(
    values: Any, operation: str, degree: int, moments: Moments, groups: Any
) -> list[Any]:
    """Give a transform's columns, for values in these groups. Values need only have arithmetic.

    center(x) = x - mean, and scale(x) = (x - mean) / s, with the sample's standard deviation s.
    poly gives p[1] to p[degree], each of unit length over the values that were learnt. Where a
    spread is 0, the division by it is left out, and the column is zero on those values.
    """
    n_values = np.maximum(moments.n_values, 1)
    if operation == "center":
        return [values - moments.centres[0][groups]]
    spread = np.where(moments.spreads[0] > 0, moments.spreads[0], 1)
    if operation == "scale":
        sample_spread = spread * np.sqrt(n_values / np.maximum(n_values - 1, 1))
        return [(values - moments.centres[0][groups]) / sample_spread[groups]]
    columns = [(n_values**-0.5)[groups]]
    for k in range(degree):
        following = (values - moments.centres[k][groups]) * columns[k]
        if k:
            following = following - columns[k - 1] * moments.spreads[k - 1][groups]
        columns.append(
            following / np.where(moments.spreads[k] > 0, moments.spreads[k], spread)[groups]
        )
    return columns[1:]


def cleared(columns: Floats, moments: Moments, groups: Any) -> Floats:
    """Make exact the zeros of polynomials whose degree is beyond a group's distinct values."""
    is_exhausted = (moments.spreads[: len(columns)] == 0) & (moments.spreads[0] > 0)
    if not is_exhausted.any():
        return columns
    limits = is_exhausted * _VANISHED / np.sqrt(np.maximum(moments.n_values, 1))
    return np.where(abs(columns) < limits[:, groups], 0, columns)
