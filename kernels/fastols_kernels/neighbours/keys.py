"""What every search shares: queries, their keys, and the points found for them.

A *key* is a distance, squared if it is Euclidean. It is summed from differences, in the order of
the dimensions, so every search finds the same bits and a far offset costs no digits.

A query keeps every point within its *bound*. Whenever those grow many, the bound drops to the key
at the wanted depth, widened by rounding. So all points that tie at that depth are found.
"""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.neighbours.ranking import FEW, nth_smallest, sort_pairs
from fastols_kernels.simd.bits import (
    bits_of,
    count_bits,
    marked_first,
)
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Vector,
    first_lanes,
    load,
    maximum,
    multiply_add,
    store,
)

EUCLIDEAN, MANHATTAN, CHEBYSHEV = range(3)
QUERY_BITS = 2**32 - 1
UNANSWERABLE = 2**63 - 1
UNBOUNDED = 1e308
_SUM_ROUNDING = 2.0**-44


class Queries(NamedTuple):
    """Points to search for."""

    points: Floats  # each has its stored coordinates, then the rounding error in them
    groups: Ints
    order: Ints  # those to answer: each one's nearest node, above its number in `QUERY_BITS`
    depths: Ints  # for each group, how many points to find
    metric: int


class Found(NamedTuple):
    """The neighbours of some queries, each one's sorted by key."""

    keys: Floats
    points: Floats  # their numbers
    ends: Ints  # for each query
    spare: Floats
    capacity: int  # there is room for `LEAF` more


@inline
def widened(key: float, rounding: float, metric: int) -> float:
    """Give the largest key that ties with this one."""
    if rounding and metric == EUCLIDEAN:
        rounding *= 2.0 * math.sqrt(key) + rounding
    return key + key * _SUM_ROUNDING + rounding


@inline
def with_gap(key: Vector, gap: Vector, metric: int) -> Vector:
    if metric == EUCLIDEAN:
        return multiply_add(gap, gap, key)
    return key + abs(gap) if metric == MANHATTAN else maximum(key, abs(gap))


@inline
def append(keys: Vector, points: Vector, bits: int, found: Found, end: int) -> int:
    store(found.keys, end, marked_first(keys, bits))
    store(found.points, end, marked_first(points, bits))
    return end + count_bits(bits)


@inner
def tighten(
    found: Found, start: int, stop: int, depth: int, rounding: float, metric: int
) -> tuple[float, int]:
    """Lower a bound to the key at `depth`, drop what lies beyond, and give both it and the end."""
    key = nth_smallest(found.keys, start, stop - start, depth - 1, found.spare)
    bound, end = widened(key, rounding, metric), start
    for at in range(start, stop, LANES):
        keys = load(found.keys, at)
        bits = bits_of((keys <= bound) & first_lanes(stop - at))
        end = append(keys, load(found.points, at), bits, found, end)
    return bound, end


@inner
def finish(found: Found, start: int, end: int, depth: int, rounding: float, metric: int) -> int:
    """Sort a query's points, and give the end of those within the final bound."""
    if end - start > max(FEW, depth):
        end = tighten(found, start, end, depth, rounding, metric)[1]
    sort_pairs(found.keys, found.points, start, end - start, found.spare)
    return end
