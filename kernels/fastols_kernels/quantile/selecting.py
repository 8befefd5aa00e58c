"""Weighted order statistics, by partitions (Hoare's selection, with weights in place of counts)."""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import Floats
from fastols_kernels.linalg.pivots import FIRST_CHANCE, draw_pivot
from fastols_kernels.simd.bits import bits_of, count_bits, marked_first
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Mask,
    Vector,
    first_lanes,
    greatest,
    lane_of,
    least,
    load,
    maximum,
    minimum,
    registers,
    splat,
    store,
    total,
    where,
)

_PARTS = 3
FEW = _PARTS * LANES


class Pairs(NamedTuple):
    """Keys with their weights. Both arrays need `FEW` spare places."""

    keys: Floats
    weights: Floats


@inline
def append_pairs(pairs: Pairs, count: int, key: Vector, weight: Vector, chosen: Mask) -> int:
    """Add the chosen lanes, and give the new count."""
    bits = bits_of(chosen)
    store(pairs.keys, count, marked_first(key, bits))
    store(pairs.weights, count, marked_first(weight, bits))
    return int(count + count_bits(bits))


@inline
def _select_among_few(pairs: Pairs, count: int, wanted: float) -> float:
    """Compare all pairs, which takes no branch."""
    keys, reached = registers(), registers()
    for part in range(_PARTS):
        is_present = first_lanes(count - part * LANES)
        keys[part] = where(is_present, load(pairs.keys, part * LANES), -math.inf)
    for index in range(count):
        key, weight = pairs.keys[index], pairs.weights[index]
        for part in range(_PARTS):
            reached[part] = where(key <= keys[part], reached[part] + weight, reached[part])
    found, last = splat(math.inf), splat(-math.inf)
    for part in range(_PARTS):
        is_enough = first_lanes(count - part * LANES) & (reached[part] >= wanted)
        found = minimum(where(is_enough, keys[part], math.inf), found)
        last = maximum(keys[part], last)
    return lane_of(minimum(least(found), greatest(last)), 0)


@inner
def select_weighted(pairs: Pairs, spare: Pairs, count: int, wanted: float) -> float:
    """Give the least key whose weight, with that of the smaller keys, reaches `wanted`.

    If none does, give the greatest. The pairs are overwritten.
    """
    chance = FIRST_CHANCE
    while count > FEW:
        pivot, chance = draw_pivot(pairs.keys, 0, count, chance)
        n_less, n_more, below, equal = 0, 0, splat(0.0), splat(0.0)
        for at in range(0, count, LANES):
            key, is_present = load(pairs.keys, at), first_lanes(count - at)
            weight = where(is_present, load(pairs.weights, at), 0.0)
            below += where(key < pivot, weight, 0.0)
            equal += where(key == pivot, weight, 0.0)
            n_less = append_pairs(spare, n_less, key, weight, is_present & (key < pivot))
            n_more = append_pairs(pairs, n_more, key, weight, is_present & (key > pivot))
        if n_less and lane_of(total(below), 0) >= wanted:
            pairs, spare, count = spare, pairs, n_less
            continue
        wanted, count = wanted - lane_of(total(below + equal), 0), n_more
        if wanted <= 0.0 or not count:
            return float(pivot)
    return _select_among_few(pairs, count, wanted)
