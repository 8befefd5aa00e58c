"""Order statistics and sorting, on values with no NaN.

Up to `FEW` values are ranked by comparing all pairs, which takes no branch. More are first cut
down by partitions, or sorted in runs that are then merged. Arrays need `FEW` spare places.
"""

import functools
import math
from collections.abc import Iterator

from llvmlite import ir

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import Floats
from fastols_kernels.linalg.pivots import FIRST_CHANCE, draw_pivot
from fastols_kernels.simd.bits import bits_of, count_bits, lowest_bit, marked_first
from fastols_kernels.simd.primitives import (
    I32,
    IR_VECTOR,
    IR_WORDS,
    LANES,
    NONE,
    VECTORS,
    Emitter,
    primitive,
)
from fastols_kernels.simd.vectors import (
    Registers,
    first_lanes,
    greatest,
    lane_of,
    load,
    maximum,
    minimum,
    registers,
    splat,
    store,
    where,
)

_PARTS = 4
_CURRENT_ROUNDING = 4
FEW = _PARTS * LANES
SHORTLIST = min(FEW, 16)  # values that a network keeps in each lane


def spare_size(count: int) -> int:
    """Count the scratch that it takes to rank or sort so many values."""
    return 2 * count + 4 * FEW


@inline
def _count_below(values: Floats, at: int, count: int, vectors: Registers, below: Registers) -> None:
    """Load a few values, padded with infinities, and count the values below each."""
    for part in range(_PARTS):
        is_present = first_lanes(count - part * LANES)
        vectors[part] = where(is_present, load(values, at + part * LANES), math.inf)
    if count <= FEW // 2:
        for index in range(count):
            for part in range(_PARTS // 2):
                below[part] = where(
                    values[at + index] < vectors[part], below[part] + 1.0, below[part]
                )
        for part in range(_PARTS // 2, _PARTS):
            below[part] = splat(FEW)
        return
    for index in range(count):
        for part in range(_PARTS):
            below[part] = where(values[at + index] < vectors[part], below[part] + 1.0, below[part])


@inline
def _nth_of_few(values: Floats, at: int, count: int, place: int) -> float:
    vectors, below = registers(), registers()
    _count_below(values, at, count, vectors, below)
    found = splat(-math.inf)
    for part in range(_PARTS):
        found = maximum(where(below[part] <= place, vectors[part], -math.inf), found)
    return lane_of(greatest(found), 0)


@inner
def nth_smallest(values: Floats, at: int, count: int, place: int, spare: Floats) -> float:
    """Give the value that would come at `place`, counting from 0, if they were sorted."""
    lower, upper, chance = 0, count + FEW, FIRST_CHANCE
    while count > FEW:
        pivot, chance = draw_pivot(values, at, count, chance)
        n_less, n_more = 0, 0
        for start in range(0, count, LANES):
            value, is_present = load(values, at + start), first_lanes(count - start)
            less = bits_of(is_present & (value < pivot))
            more = bits_of(is_present & (value > pivot))
            store(spare, lower + n_less, marked_first(value, less))
            store(spare, upper + n_more, marked_first(value, more))
            n_less, n_more = n_less + count_bits(less), n_more + count_bits(more)
        if n_less <= place < count - n_more:
            return float(pivot)
        is_low = place < n_less
        values, at = spare, lower if is_low else upper
        place, count = (place, n_less) if is_low else (place - (count - n_more), n_more)
    return _nth_of_few(values, at, count, place)


@inline
def _sort_few(keys: Floats, items: Floats, at: int, count: int, spare: Floats) -> None:
    vectors, below = registers(), registers()
    _count_below(keys, at, count, vectors, below)
    for part in range(_PARTS):
        store(spare, part * LANES, below[part])
        store(spare, FEW + part * LANES, vectors[part])
        store(spare, 2 * FEW + part * LANES, load(items, at + part * LANES))
    free = -1
    for index in range(count):
        # Equal keys have the same rank, so each takes the first free place from there.
        place = lowest_bit(free & -1 << int(spare[index]))
        free ^= 1 << place
        keys[at + place], items[at + place] = spare[FEW + index], spare[2 * FEW + index]


@inner
def sort_pairs(keys: Floats, items: Floats, at: int, count: int, spare: Floats) -> None:
    """Sort finite keys in place, each with its item."""
    for start in range(0, count, FEW):
        _sort_few(keys, items, at + start, min(FEW, count - start), spare)
    run, half = FEW, count + FEW
    while run < count:
        for start in range(0, count, LANES):
            store(spare, start, load(keys, at + start))
            store(spare, half + start, load(items, at + start))
        for start in range(0, count - run, 2 * run):
            left, right = start, start + run
            middle, stop = right, min(right + run, count)
            while left < middle:
                is_right = (right < stop) & (spare[right] < spare[left])
                source, place = left + is_right * (right - left), at + left + right - middle
                keys[place], items[place] = spare[source], spare[half + source]
                left, right = left + 1 - is_right, right + is_right
        run *= 2


def _merging_pairs(places: range) -> Iterator[tuple[int, int]]:
    """Give the comparisons of Batcher's odd-even merge of two sorted halves."""
    if len(places) == 2:
        yield places[0], places[1]
        return
    yield from _merging_pairs(places[::2])
    yield from _merging_pairs(places[1::2])
    yield from zip(places[1:-1:2], places[2::2], strict=True)


def _sorting_pairs(places: range) -> Iterator[tuple[int, int]]:
    if half := len(places) // 2:
        yield from _sorting_pairs(places[:half])
        yield from _sorting_pairs(places[half:])
        yield from _merging_pairs(places)


def _bitonic_pairs(places: range) -> Iterator[tuple[int, int]]:
    """Give the comparisons that sort values which rise and then fall."""
    if half := len(places) // 2:
        yield from zip(places[:half], places[half:], strict=True)
        yield from _bitonic_pairs(places[:half])
        yield from _bitonic_pairs(places[half:])


def _in_order(emit: Emitter, a: ir.Value, b: ir.Value) -> tuple[ir.Value, ir.Value]:
    if LANES != 8:
        return minimum(emit, a, b), maximum(emit, a, b)
    # AVX-512 finds the other of a pair in one logical step, which more of its units can take.
    low = emit.call("llvm.x86.avx512.min.pd.512", IR_VECTOR, a, b, I32(_CURRENT_ROUNDING))
    words = [emit.ir.bitcast(value, IR_WORDS) for value in (a, b, low)]
    return low, emit.ir.bitcast(functools.reduce(emit.ir.xor, words), IR_VECTOR)


@primitive(NONE, VECTORS, VECTORS)
def keep_least(emit: Emitter, kept: ir.Value, offered: ir.Value) -> None:
    """Lane by lane, leave in `kept` the least `SHORTLIST` of both. It is, and stays, sorted."""
    places = range(SHORTLIST)

    def read(vectors: ir.Value) -> list[ir.Value]:
        return [emit.ir.load(emit.ir.gep(vectors, [I32(place)])) for place in places]

    def order(values: list[ir.Value], pairs: Iterator[tuple[int, int]]) -> list[ir.Value]:
        for low, high in pairs:
            values[low], values[high] = _in_order(emit, values[low], values[high])
        return values

    falling = reversed(order(read(offered), _sorting_pairs(places)))
    least = [_in_order(emit, *pair)[0] for pair in zip(read(kept), falling, strict=True)]
    for place, value in enumerate(order(least, _bitonic_pairs(places))):
        emit.ir.store(value, emit.ir.gep(kept, [I32(place)]))
