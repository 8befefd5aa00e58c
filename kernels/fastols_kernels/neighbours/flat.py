"""Searches a flat group, by measuring the distance to all of its points.

A lone query has points in the lanes. Where a group has several queries that want few points, each
takes a lane, and a sorting network picks their nearest without a branch.
"""

import math
from typing import NamedTuple

from llvmlite import ir

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import Floats
from fastols_kernels.neighbours.forest import LEAF, LEAF_VECTORS, NOT_IN_PLACE, Forest
from fastols_kernels.neighbours.keys import (
    EUCLIDEAN,
    QUERY_BITS,
    UNBOUNDED,
    Found,
    Queries,
    finish,
    widened,
    with_gap,
)
from fastols_kernels.neighbours.ranking import SHORTLIST, keep_least, nth_smallest, sort_pairs
from fastols_kernels.simd.bits import (
    bits_of,
    count_bits,
    marked_lanes,
)
from fastols_kernels.simd.memory import (
    address_of,
    address_of_table,
    byte_at,
    load_at,
    number_at,
    prefetch,
    store_word_at,
    word_at,
)
from fastols_kernels.simd.primitives import (
    INT,
    IR_VECTOR,
    IR_WORDS,
    LANES,
    VECTOR,
    Emitter,
    primitive,
)
from fastols_kernels.simd.vectors import (
    first_lanes,
    load,
    maximum,
    minimum,
    registers,
    splat,
    store,
    where,
)

_SHARES = 16
_EACH_BYTE = 0x0101010101010101
_TAG_BITS = 2**12 - 1
_TAG_ERROR = 2.0**-38  # relative
_TINY = 1e-300  # keeps a tagged key out of the subnormal numbers, which may be taken for zero


class _Points(NamedTuple):
    """Where a flat group lies. Whatever follows its points can be read, to the end of a leaf."""

    address: int
    stride: int  # bytes from one dimension to the next
    ahead: int  # bytes to where the next group is likely to lie
    size: int
    n_dims: int
    first_row: int


@inline
def _locate(forest: Forest, group: int) -> _Points:
    count, n_dims, row = forest.counts[group], forest.n_dims, forest.first_rows[group]
    if row != NOT_IN_PLACE:
        address = address_of_table(forest.coordinates) + 8 * row
        return _Points(address, 8 * forest.coordinates.shape[1], 8 * count, count, n_dims, row)
    address = address_of(forest.leaves, forest.first_leaves[group] * LEAF * (n_dims + 1))
    stride = 8 * ((count + LEAF - 1) & -LEAF)
    return _Points(address, stride, stride * (n_dims + 1), count, n_dims, row)


@inline
def _address(group: _Points, dim: int, row: int) -> int:
    return group.address + dim * group.stride + 8 * row


@inline
def _number(group: _Points, row: int) -> float:
    if group.first_row == NOT_IN_PLACE:
        return number_at(_address(group, group.n_dims, row))
    return float(group.first_row + row)


@inline
def _prefetch_next(group: _Points, row: int) -> None:
    for dim in range(group.n_dims + (group.first_row == NOT_IN_PLACE)):
        prefetch(_address(group, dim, row) + group.ahead)


@inline
def _flat_keys(group: _Points, points: Floats, at: int, metric: int, found: Found) -> None:
    """Write a leaf's worth of low keys to `spare`, rising in each lane, and then every point's."""
    lowest = registers()
    for part in range(LEAF_VECTORS):
        lowest[part] = splat(math.inf)
    for row in range(0, group.size, LEAF):
        keys = registers()
        for dim in range(group.n_dims):
            value = splat(points[at + dim])
            for part in range(LEAF_VECTORS):
                gap = load_at(_address(group, dim, row + part * LANES)) - value
                keys[part] = with_gap(keys[part], gap, metric)
        for part in range(LEAF_VECTORS):
            keys[part] = where(first_lanes(group.size - row - part * LANES), keys[part], math.inf)
            store(found.spare, LEAF + row + part * LANES, keys[part])
            lowest[part] = minimum(keys[part], lowest[part])
    lows = minimum(lowest[0], lowest[1]), minimum(lowest[2], lowest[3])
    highs = maximum(lowest[0], lowest[1]), maximum(lowest[2], lowest[3])
    middles = maximum(lows[0], lows[1]), minimum(highs[0], highs[1])
    store(found.spare, 0, minimum(lows[0], lows[1]))
    store(found.spare, LANES, minimum(middles[0], middles[1]))
    store(found.spare, 2 * LANES, maximum(middles[0], middles[1]))
    store(found.spare, 3 * LANES, maximum(highs[0], highs[1]))


@inner
def search_flat(forest: Forest, queries: Queries, query: int, found: Found, start: int) -> int:
    """Answer a query of a flat group. Give the end of its points, or -1 if they might not fit."""
    group, at, metric = queries.groups[query], query * (forest.n_dims + 1), queries.metric
    points = _locate(forest, group)
    length = (points.size + LEAF - 1) & -LEAF
    depth, rounding = queries.depths[group], queries.points[at + forest.n_dims]
    if start + length > found.capacity:
        return -1
    for row in range(8 * (query % _SHARES), length, 8 * _SHARES):  # a share of the next group
        _prefetch_next(points, row)
    if metric == EUCLIDEAN:
        _flat_keys(points, queries.points, at, EUCLIDEAN, found)
    else:
        _flat_keys(points, queries.points, at, metric, found)
    # The low keys belong to different points, so the one at the depth is a bound, and a close one.
    bound, end = UNBOUNDED, start
    if depth <= LEAF:
        n_ranked = LEAF // 2 if depth <= LEAF // 3 else LEAF
        key = nth_smallest(found.spare, 0, n_ranked, depth - 1, found.spare)
        bound = min(bound, widened(key, rounding, metric))
    # Few points are within it, so listing their places as bytes is quicker than moving vectors.
    places = address_of(found.spare, LEAF + length)
    for top in range(0, length, 256):
        count = 0
        for leaf in range(0, min(length - top, 256), LEAF):
            for part in range(LEAF_VECTORS):
                row = leaf + part * LANES
                bits = bits_of(load(found.spare, LEAF + top + row) <= bound)
                store_word_at(places + count, marked_lanes(bits) + row * _EACH_BYTE)
                count += count_bits(bits)
        for place in range(count):
            row = top + byte_at(places + place)
            found.keys[end + place] = found.spare[LEAF + row]
            found.points[end + place] = _number(points, row)
        end += count
    return finish(found, start, end, depth, rounding, metric)


def pack_scratch_size(forest: Forest) -> int:
    """Count the scratch that `search_pack` needs."""
    return (2 * SHORTLIST + forest.n_dims + forest.most_flat * LEAF) * LANES


@inline
def pack_length(queries: Queries, first: int, stop: int) -> int:
    """Count the queries of one flat group, from `first` in the order, that are worth a pack."""
    group, count = queries.groups[queries.order[first] & QUERY_BITS], 0
    for index in range(first, min(first + LANES, stop)):
        count += queries.groups[queries.order[index] & QUERY_BITS] == group
    return count if 2 * count >= LANES and queries.depths[group] < SHORTLIST else 0


@primitive(VECTOR, VECTOR, INT)
def _tagged(emit: Emitter, keys: ir.Value, row: ir.Value) -> ir.Value:
    """Put a row's number in the keys' last bits."""
    high = emit.ir.and_(emit.ir.bitcast(keys, IR_WORDS), IR_WORDS([~_TAG_BITS] * LANES))
    result = emit.ir.bitcast(emit.ir.or_(high, emit.splat(row)), IR_VECTOR)
    # Without this step LLVM would go on in integers, and lose its quick minimum and maximum.
    return emit.ir.fadd(result, IR_VECTOR(None))


@inline
def _shortlist(group: _Points, metric: int, scratch: Floats) -> None:
    """Write every point's keys, and each lane's least keys in order, tagged with their points."""
    n_dims, nearest = group.n_dims, registers()
    for place in range(SHORTLIST):
        nearest[place] = splat(UNBOUNDED)
    for row in range(0, group.size, SHORTLIST):
        keys = registers()
        for place in range(0, SHORTLIST, 8):
            _prefetch_next(group, row + place)
        for dim in range(n_dims):
            values = load(scratch, (2 * SHORTLIST + dim) * LANES)
            for place in range(SHORTLIST):
                gap = number_at(_address(group, dim, row + place)) - values
                keys[place] = with_gap(keys[place], gap, metric)
        if row + SHORTLIST > group.size:
            for place in range(SHORTLIST):
                keys[place] = keys[place] if row + place < group.size else splat(math.inf)
        for place in range(SHORTLIST):
            store(scratch, (2 * SHORTLIST + n_dims + row + place) * LANES, keys[place])
            keys[place] = _tagged(minimum(keys[place] + _TINY, UNBOUNDED / 2), row + place)
        keep_least(nearest, keys)
    for place in range(SHORTLIST):
        store(scratch, place * LANES, nearest[place])
        floor = nearest[place] * (1.0 - _TAG_ERROR) - _TINY  # of this key and of all later ones
        store(scratch, (SHORTLIST + place) * LANES, floor)


@inner
def search_pack(
    forest: Forest, queries: Queries, first: int, count: int, scratch: Floats, found: Found
) -> int:
    """Answer some queries of one flat group, from `first` in the order. Count those that fit."""
    group, n_dims = queries.groups[queries.order[first] & QUERY_BITS], forest.n_dims
    points, depth, metric = _locate(forest, group), queries.depths[group], queries.metric
    end = found.ends[first - 1] if first else 0
    for lane in range(LANES):
        at = (queries.order[first + min(lane, count - 1)] & QUERY_BITS) * (n_dims + 1)
        for dim in range(n_dims):
            scratch[(2 * SHORTLIST + dim) * LANES + lane] = queries.points[at + dim]
    if metric == EUCLIDEAN:
        _shortlist(points, EUCLIDEAN, scratch)
    else:
        _shortlist(points, metric, scratch)
    for lane in range(count):
        if end + SHORTLIST > found.capacity:
            return lane
        query = queries.order[first + lane] & QUERY_BITS
        rounding = queries.points[query * (n_dims + 1) + n_dims]
        n_kept, largest, bound, is_sorted = 0, 0.0, math.inf, True
        while n_kept < SHORTLIST and scratch[(SHORTLIST + n_kept) * LANES + lane] <= bound:
            row = word_at(address_of(scratch, n_kept * LANES + lane)) & _TAG_BITS
            key = scratch[(2 * SHORTLIST + n_dims + row) * LANES + lane]
            found.keys[end + n_kept] = key
            found.points[end + n_kept] = _number(points, row)
            n_kept, largest, is_sorted = n_kept + 1, max(key, largest), is_sorted & (key >= largest)
            if n_kept == depth:
                bound = widened(largest, rounding, metric)
        if n_kept == SHORTLIST:  # more may tie
            end = search_flat(forest, queries, query, found, end)
            if end < 0:
                return lane
        else:
            if not is_sorted:  # the tags outweighed a difference
                sort_pairs(found.keys, found.points, end, n_kept, found.spare)
            end += n_kept
        found.ends[first + lane] = end
    return count
