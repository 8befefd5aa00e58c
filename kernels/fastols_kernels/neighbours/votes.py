"""From each query's sorted neighbours to predictions, and to lists of rows.

Neighbours come in *bands* whose distances are equal up to rounding. The bands inside the k-th
place vote in full, and the band that holds it shares the places that are left.
"""

import math
from typing import NamedTuple

import numpy as np

from fastols_kernels.compiler.jit import inline, kernel
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.neighbours.keys import EUCLIDEAN, QUERY_BITS, Found, Queries, widened
from fastols_kernels.simd.memory import address_of, prefetch

_CACHED = 2**16  # so few targets need no prefetch
_AHEAD = 64


class Voters(NamedTuple):
    """What each point stands for, by its number. All but `means` may be empty."""

    means: Floats  # a row for each target
    squares: Floats  # of its rows' targets about their mean, weighted; else 0
    counts: Floats  # the places that it takes among the k; else 1
    weights: Floats  # else 1


class LeftOut(NamedTuple):
    """For each query, a row of its own that must not vote. Empty if there are none."""

    points: Ints
    weights: Floats
    targets: Floats  # a row for each target


@inline
def _distance(key: float, metric: int) -> float:
    return math.sqrt(key) if metric == EUCLIDEAN else key


@inline
def _sum_untied(
    found: Found, start: int, stop: int, rounding: float, metric: int, means: Floats, origin: float
) -> tuple[int, float, float]:
    """Sum equal votes up to the first tie, as bands of one would. Give where that is."""
    at, sums, squares = start, 0.0, 0.0
    while at < stop and found.keys[at + 1] > widened(found.keys[at], rounding, metric):
        gap = means[int(found.points[at])] - origin
        at, sums, squares = at + 1, sums + gap, squares + gap * gap
    return at, sums, squares


@kernel
def vote(
    queries: Queries,
    n_dims: int,
    found: Found,
    voters: Voters,
    left_out: LeftOut,
    ks: Ints,
    by_distance: bool,
    predictions: Floats,
    spreads: Floats,
) -> None:
    """Predict for each query, target and k. `spreads` may be empty.

    `ks` rises along its last axis, and has a row for each group and target, or one for all.
    """
    keys, points, metric = found.keys, found.points, queries.metric
    is_counted, is_weighted = len(voters.counts) > 0, len(voters.weights) > 0
    has_squares, leaves_out = voters.squares.shape[1] > 0, len(left_out.points) > 0
    is_plain = not (is_counted or is_weighted or has_squares or leaves_out or by_distance)
    last = found.ends[len(queries.order) - 1]
    for index in range(len(queries.order)):
        query = queries.order[index] & QUERY_BITS
        start, stop = found.ends[index - 1] if index else 0, found.ends[index]
        rounding = queries.points[query * (n_dims + 1) + n_dims]
        left_out_point = left_out.points[query] if leaves_out else -1
        later = queries.order[min(index + 8, len(queries.order) - 1)] & QUERY_BITS
        prefetch(address_of(queries.points, later * (n_dims + 1) + n_dims))
        for target in range(len(voters.means) if voters.means.size > _CACHED else 0):
            for at in range(start + _AHEAD, min(stop + _AHEAD, last)):
                prefetch(address_of(voters.means[target], int(points[at])))
        for target in range(len(voters.means)):
            row = queries.groups[query] * len(voters.means) + target if len(ks) > 1 else 0
            # Sums run from a target nearby. A row that is left out then adds nothing to them.
            origin = (
                left_out.targets[target, query]
                if leaves_out
                else voters.means[target, int(points[start])]
            )
            count = weight = sums = squares = 0.0
            band_count = band_weight = band_sums = band_squares = 0.0
            at, has_match = start, False
            if is_plain:
                inside = min(start + ks[row, 0], stop) - 1
                at, sums, squares = _sum_untied(
                    found, start, inside, rounding, metric, voters.means[target], origin
                )
                count = weight = float(at - start)
            for place in range(ks.shape[1]):
                k = ks[row, place]
                while count + band_count < k and at < stop:
                    count, weight = count + band_count, weight + band_weight
                    sums, squares = sums + band_sums, squares + band_squares
                    band_count = band_weight = band_sums = band_squares = 0.0
                    key, edge = keys[at], widened(keys[at], rounding, metric)
                    while at < stop and keys[at] <= edge:
                        point = np.uint64(int(points[at]))
                        gap = voters.means[target, point] - origin
                        share = voters.weights[point] if is_weighted else 1.0
                        band_count += voters.counts[point] if is_counted else 1.0
                        band_weight += share
                        band_sums += share * gap
                        band_squares += share * gap * gap
                        if has_squares:
                            band_squares += voters.squares[target, point]
                        if int(points[at]) == left_out_point:
                            band_count -= 1.0
                            band_weight -= left_out.weights[query]
                        at += 1
                    if by_distance:
                        # Points at the query's own place take all of the weight.
                        near = 1.0 / _distance(key, metric) if key else 1.0
                        near = near * (not has_match)
                        has_match = has_match or (key == 0.0 and band_count > 0.0)
                        band_weight, band_sums = band_weight * near, band_sums * near
                        band_squares *= near
                part = (k - count) / band_count if count + band_count >= k > 0 else math.nan
                whole = weight + part * band_weight
                mean = (sums + part * band_sums) / whole
                predictions[target, place, index] = origin + mean
                if len(spreads):
                    variance = (squares + part * band_squares) / whole - mean * mean
                    spreads[target, place, index] = 0.0 if variance < 0.0 else math.sqrt(variance)


@kernel
def list_rows(
    queries: Queries,
    n_dims: int,
    found: Found,
    next_copies: Ints,
    rows: Ints,
    distances: Floats,
) -> None:
    """List each query's nearest rows, the earliest first among ties, and fill up with -1.

    `next_copies` links a point's rows, and may be empty. The points in `found` are used up.
    """
    keys, points = found.keys, found.points
    for index in range(len(queries.order)):
        query = queries.order[index] & QUERY_BITS
        start, stop = found.ends[index - 1] if index else 0, found.ends[index]
        rounding = queries.points[query * (n_dims + 1) + n_dims]
        depth, n_listed = queries.depths[queries.groups[query]], 0
        while n_listed < depth and start < stop:
            edge = widened(keys[start], rounding, queries.metric)
            earliest, at = start, start + 1
            while at < stop and keys[at] <= edge:
                earliest = at if points[at] < points[earliest] else earliest
                at += 1
            if points[earliest] == math.inf:
                start = at
                continue
            row = int(points[earliest])
            rows[index, n_listed] = row
            distances[index, n_listed] = _distance(keys[earliest], queries.metric)
            following = next_copies[row] if len(next_copies) else -1
            points[earliest] = math.inf if following < 0 else following
            n_listed += 1
        for place in range(n_listed, rows.shape[1]):
            rows[index, place] = -1
