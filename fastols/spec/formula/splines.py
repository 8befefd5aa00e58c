"""Spline bases, for rows whose groups each have their knots. The columns are formulaic's.

`knots` has a row for each group: its lower bound, its inner knots, and its upper bound. The
results have a row for each column of the basis.
"""

from typing import Any, NamedTuple

import numpy as np

from fastols_kernels.layout import Floats, Ints

EXTRAPOLATIONS = ("na", "extend", "clip", "zero", "raise")


class Spline(NamedTuple):
    """What `bs()` or `cr()` says about its basis."""

    n_knots: int  # between the bounds
    knots: tuple[float, ...] | None  # None if they are quantiles
    lower_bound: float | None
    upper_bound: float | None
    extrapolation: str
    degree: int = 3
    spans_constant: bool = False  # a B-spline basis that keeps its first column
    is_centred: bool = False  # a natural spline whose columns have mean zero

    @property
    def is_fixed(self) -> bool:
        """Whether the formula gives all that the basis needs, so that nothing is learnt."""
        has_knots = self.knots is not None or not self.n_knots
        has_bounds = self.lower_bound is not None and self.upper_bound is not None
        return has_knots and has_bounds and not self.is_centred

    def fixed_knots(self) -> Floats:
        """Give the one row of knots of a basis that is fixed."""
        return np.array([[self.lower_bound, *(self.knots or ()), self.upper_bound]], np.float64)


def _intervals(x: Floats, knots: Floats, groups: Any) -> Ints:
    """Give the interval between knots that holds each value. The outer ones go on for ever."""
    if len(knots) == 1:
        return np.searchsorted(knots[0, 1:-1], x, "right")
    intervals = np.zeros(len(x), np.int64)
    for knot in knots.T[1:-1]:
        intervals += x >= knot[groups]
    return intervals


def b_splines(x: Floats, knots: Floats, groups: Any, degree: int) -> Floats:
    """Give every B-spline of a degree, by the recursion of Cox and de Boor.

    B[i, d] = a[i] B[i, d - 1] + (1 - a[i + 1]) B[i + 1, d - 1], with a[i] = (x - t[i]) /
    (t[i + d] - t[i]). See de Boor, A Practical Guide to Splines (2001), chapter IX.
    """
    padded, intervals = (
        np.pad(knots, ((0, 0), (degree, degree)), "edge"),
        _intervals(x, knots, groups),
    )
    starts = groups * padded.shape[1] + intervals
    near = [padded.ravel()[starts + step] for step in range(2 * degree + 1)]
    values = [np.ones(len(x))]  # of the few splines that are not zero in the interval
    for reach in range(1, degree + 1):
        raised = [np.zeros(len(x))]
        for first, value in enumerate(values, degree - reach + 1):
            width = near[first + reach] - near[first]
            share = np.where(width > 0, (x - near[first]) / width, 0)
            raised[-1] += (1 - share) * value
            raised.append(share * value)
        values = raised
    basis, rows = np.zeros((knots.shape[1] + degree - 1, len(x))), np.arange(len(x))
    for step, value in enumerate(values):
        basis[intervals + step, rows] = value
    return basis


def _curvatures(knots: Floats) -> Floats:
    """Give each group's map from a natural spline's values at its knots to its curvatures there."""
    widths, n_knots = np.diff(knots), knots.shape[1]
    inner = np.arange(n_knots - 2)
    bands, slopes = np.zeros((2, len(knots), n_knots - 2, n_knots))
    before, after = widths[:, :-1], widths[:, 1:]
    for step, band, slope in (
        (0, before / 6, 1 / before),
        (1, (before + after) / 3, -1 / before - 1 / after),
        (2, after / 6, 1 / after),
    ):
        bands[:, inner, inner + step], slopes[:, inner, inner + step] = band, slope
    return np.pad(np.linalg.solve(bands[:, :, 1:-1], slopes), ((0, 0), (1, 1), (0, 0)))


def natural_splines(x: Floats, knots: Floats, groups: Any) -> Floats:
    """Give the natural cubic splines that are 1 at one knot and 0 at the others.

    They are linear beyond the bounds. See Wood, Generalized Additive Models (2017), section 5.3.1.
    """
    intervals, rows = _intervals(x, knots, groups), np.arange(len(x))
    # The basis has no unit, so the knots are put between 0 and 1, where nothing overflows.
    scaled = (knots - knots[:, :1]) / (knots[:, -1:] - knots[:, :1])
    low, high = knots[groups, intervals], knots[groups, intervals + 1]
    rising, falling = (x - low) / (high - low), (high - x) / (high - low)
    sixths = np.diff(scaled)[groups, intervals] ** 2 / 6
    curvatures, basis = _curvatures(scaled), np.zeros((len(x), knots.shape[1]))
    for step, share in enumerate((falling, rising)):
        # A share is above 1 only on the side of a bound, whose curvature is zero.
        bend = (np.clip(share, 0, 1) ** 3 - share) * sixths
        basis += bend[:, None] * curvatures[groups, intervals + step]
        basis[rows, intervals + step] += share
    return basis.T


def centred(basis: Floats, means: Floats, groups: Any) -> Floats:
    """Give one column fewer, each with mean zero, by reflecting `means` on to the first axis."""
    mirrors = means.copy()
    mirrors[:, 0] += np.copysign(np.linalg.norm(means, axis=1), means[:, 0])
    mirrors /= np.linalg.norm(mirrors, axis=1)[:, None]
    normals = np.broadcast_to(mirrors[groups], basis.T.shape).T
    return basis[1:] - 2 * normals[1:] * (normals * basis).sum(axis=0)
