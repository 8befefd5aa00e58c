"""`bs`, `cr`, `winsor` and `rank`: what they keep of sorted values, and their columns."""

from typing import Any, NamedTuple

import numpy as np

from fastols.engine import workers
from fastols.engine.buffers import bounds_of, ranges, sizes_of
from fastols.errors import ColumnError
from fastols.spec.formula.splines import Spline, b_splines, centred, natural_splines
from fastols.spec.formula.syntax import Node
from fastols_kernels.layout import Flags, Floats, Ints

_BATCH_ROWS = 2**16
_MOST_REPEATS = 10**8


class Sorted(NamedTuple):
    """Some numbers for each group: its values in order, its knots, or the limits of `winsor`."""

    values: Floats
    bounds: Ints
    counts: Floats | None = None  # how often each occurs, while learning with frequency weights

    @classmethod
    def of_rows(cls, table: Floats) -> "Sorted":
        """Give each group a row of a table."""
        return cls(table.ravel(), np.arange(len(table) + 1) * table.shape[1])

    @property
    def table(self) -> Floats:
        """A row for each group, if all have as many numbers."""
        return self.values.reshape(len(self.bounds) - 1, -1)

    @property
    def owners(self) -> Ints:
        """The group of each number."""
        return np.repeat(np.arange(len(self.bounds) - 1), sizes_of(self.bounds))

    def take(self, groups: Any) -> "Sorted":
        """Give some groups' numbers."""
        sizes = sizes_of(self.bounds)[groups]
        return Sorted(self.values[ranges(self.bounds[:-1][groups], sizes)], bounds_of(sizes))

    def keeping(self, is_kept: Flags) -> "Sorted":
        """Give some of the numbers."""
        counts = None if self.counts is None else self.counts[is_kept]
        return Sorted(self.values[is_kept], bounds_of(is_kept)[self.bounds], counts)

    def repeated(self) -> "Sorted":
        """Give each number as often as it occurs."""
        if self.counts is None:
            return self
        if self.counts.sum() - len(self.counts) > _MOST_REPEATS:
            raise ColumnError(
                "rank() keeps a value for each row that the frequency weights stand for, and they "
                f"add more than {_MOST_REPEATS:,}. Add the ranks to the data as a column."
            )
        counts = self.counts.astype(np.int64)
        return Sorted(self.values.repeat(counts), bounds_of(counts)[self.bounds])

    def quantiles(self, shares: Any) -> Floats:
        """Give a row for each group, interpolated linearly; zeros for one that is empty."""
        starts = None if self.counts is None else bounds_of(self.counts.astype(np.int64))
        bounds = self.bounds if starts is None else starts[self.bounds]
        sizes = sizes_of(bounds)[:, None]
        places, parts = np.divmod(np.maximum(sizes - 1, 0) * np.asarray(shares, np.float64), 1)
        below, values = bounds[:-1, None] + places.astype(np.int64), np.append(self.values, 0)
        ends = np.stack([below, below + (parts > 0)])
        low, high = values[ends if starts is None else np.searchsorted(starts, ends, "right") - 1]
        between = np.where(np.isinf(low) | (low == high), low, low + (high - low) * parts)
        return np.where(sizes > 0, between, 0)

    def count_below(self, x: Floats, groups: Any, side: Any) -> Ints:
        """Do as `searchsorted` does, each value within its group."""
        if len(self.bounds) == 2:
            return np.searchsorted(self.values, x, side)
        precedes = np.less if side == "left" else np.less_equal
        lows, stops, values = (
            self.bounds[groups],
            self.bounds[groups + 1],
            np.append(self.values, 0),
        )
        for bit in reversed(range(int((stops - lows).max(initial=0)).bit_length())):
            ahead = np.minimum(lows + (1 << bit), stops)
            lows = np.where(precedes(values[ahead - 1], x), ahead, lows)
        return lows - self.bounds[groups]


def sort_by_group(
    values: Floats, groups: Ints, n_groups: int, counts: Floats | None = None
) -> Sorted:
    """Sort each group's values that are not null, with any counts that are not 0."""
    if counts is not None:
        if counts.sum() > 2**53:  # beyond which a float cannot number the rows
            raise ColumnError(
                "The frequency weights add up to more than 2^53 rows, too many to put in order. "
                "If they are not counts, leave out weight_kind=."
            )
        values = np.where(counts > 0, values, np.nan)
        groups = groups if n_groups > 1 else np.zeros(len(values), np.int64)
    elif n_groups == 1:
        values = np.sort(values[~np.isnan(values)])
        return Sorted(values, np.array([0, len(values)]))
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
    groups = groups[order].astype(np.min_scalar_type(n_groups))  # narrow numbers sort by radix
    sizes = np.bincount(groups, minlength=n_groups)
    order = order[np.argsort(groups, kind="stable")]
    return Sorted(values[order], bounds_of(sizes), None if counts is None else counts[order])


def _knots(node: Node, found: Sorted, noise: Any) -> Floats:
    """Give each group's bounds, and between them the listed knots or else even quantiles."""
    spline: Spline = node.value
    bounds = spline.lower_bound, spline.upper_bound
    least, most = (
        -np.inf if bounds[0] is None else bounds[0],
        np.inf if bounds[1] is None else bounds[1],
    )
    inside = found.keeping((found.values >= least) & (found.values <= most))
    if node.operation == "cr":  # whose knots are quantiles of the distinct values
        is_new = np.diff(inside.values, prepend=np.nan) != 0
        inside = inside.keeping(is_new | (np.diff(inside.owners, prepend=-1) != 0))
        inside = inside._replace(counts=None)
    knots = inside.quantiles(np.linspace(0, 1, spline.n_knots + 2))
    for place, bound in zip((0, -1), bounds, strict=True):
        knots[:, place] = knots[:, place] if bound is None else bound
    lower, upper = knots[:, :1], knots[:, -1:]
    room = np.where(lower != 0, abs(lower), 1.0)
    if spline.knots:  # a group that stops short of a listed knot gets a bound beyond it
        knots[:, 1:-1], room = spline.knots, np.maximum(upper - lower, np.ptp(spline.knots) or room)
        lower[:] = np.where(lower < spline.knots[0], lower, spline.knots[0] - room)
        upper[:] = np.where(upper > spline.knots[-1], upper, spline.knots[-1] + room)
        return knots
    # Wide bounds make the columns of a constant constant too, so that they have no estimates.
    steps = np.diff(knots)
    is_flat = (upper - lower <= 2 * noise(lower)) | (steps < 0).any(axis=1, keepdims=True)
    if node.operation == "cr":
        is_flat |= (steps == 0).any(axis=1, keepdims=True)
    even = np.linspace(0, 1, knots.shape[1])
    is_bounded = None not in bounds
    start, span = (lower, upper - lower) if is_bounded else (lower - room, 2 * room)
    return np.where(is_flat, start + span * even, knots)


def learn_from_sorted(node: Node, found: Sorted, noise: Any) -> Sorted:
    """Give what a transform keeps of each group's values. `noise` gives their rounding errors."""
    if node.operation == "rank":
        return found.repeated()
    with np.errstate(all="ignore"):
        if node.operation == "winsor":
            return Sorted.of_rows(found.quantiles([node.value, 1 - node.value]))
        found = found.keeping(np.isfinite(found.values))
        knots = _knots(node, found, noise)
    if not node.value.is_centred:
        return Sorted.of_rows(knots)
    plain, sums, owners = node.value._replace(is_centred=False), np.zeros_like(knots), found.owners
    for span in workers.spans(len(owners), _BATCH_ROWS):
        basis = spline_columns("cr", plain, found.values[span], knots, owners[span])
        basis = basis if found.counts is None else basis * found.counts[span]
        np.add.at(sums, owners[span], np.nan_to_num(basis.T))
    sums[~sums.any(axis=1)] = 1  # a group with no values has no model
    return Sorted.of_rows(np.hstack([knots, sums / sums.sum(axis=1, keepdims=True)]))


def spline_columns(name: str, spline: Spline, x: Floats, table: Floats, groups: Any) -> Floats:
    """Give a row for each column. `table` has each group's knots, and then any means of columns."""
    if np.ndim(groups):
        present, groups = np.unique(groups, return_inverse=True)
        table = table[present]
    knots, means = np.split(table, [spline.n_knots + 2], axis=1)
    bounded = np.clip(x, knots[groups, 0], knots[groups, -1])
    is_beyond = np.isfinite(x) & (bounded != x)
    if spline.extrapolation == "raise" and is_beyond.any():
        raise ColumnError(
            f"{x[is_beyond][0]} lies beyond the bounds of {name}(). Widen them, or pass "
            "extrapolation='na', 'extend' or 'clip'."
        )
    inside = x if spline.extrapolation == "extend" else bounded
    with np.errstate(all="ignore"):
        if name == "bs":
            basis = b_splines(inside, knots, groups, spline.degree)[1 - spline.spans_constant :]
        else:
            basis = natural_splines(inside, knots, groups)
            basis = centred(basis, means, groups) if spline.is_centred else basis
    if spline.extrapolation in ("na", "zero"):
        basis[:, is_beyond] = np.nan if spline.extrapolation == "na" else 0
    basis[:, ~np.isfinite(x)] = x[~np.isfinite(x)]
    return basis


def applied(node: Node, x: Floats, kept: Sorted, groups: Any) -> Floats:
    """Give a transform's values, for rows in these groups.

    winsor(x) is x, moved to the nearer of two quantiles if it lies beyond them. rank(x) is the
    count of learnt values below x, plus half of one more than the count of those equal to it.
    """
    if node.operation == "winsor":
        return np.clip(x, kept.table[groups, 0], kept.table[groups, 1])
    if node.operation != "rank":
        return spline_columns(node.operation, node.value, x, kept.table, groups)
    ranks = (kept.count_below(x, groups, "left") + kept.count_below(x, groups, "right") + 1) / 2
    if node.value:
        ranks /= np.maximum(sizes_of(kept.bounds)[groups], 1)
    return np.where(np.isnan(x), np.nan, ranks)
