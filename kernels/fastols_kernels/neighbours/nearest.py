"""Exact nearest neighbours: down each query's tree, or a block of queries against every leaf.

A *key* is a distance, squared if it is Euclidean. It is summed from differences, in the order of
the dimensions, so every search finds the same bits and a far offset costs no digits.

A query keeps every point within its *bound*. Whenever those grow many, the bound drops to the key
at the wanted depth, widened by rounding. So all points that tie at that depth are found.
"""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.neighbours.forest import LEAF, LEAF_VECTORS, Forest, find_levels, is_flat
from fastols_kernels.neighbours.ranking import FEW, nth_smallest, sort_pairs
from fastols_kernels.neighbours.screening import SCREENED, Screen, copy_query, passing, set_limit
from fastols_kernels.simd.bits import (
    bit_length,
    bits_of,
    count_bits,
    lowest_bit,
    marked_first,
    marked_lanes,
)
from fastols_kernels.simd.memory import address_of, byte_at, prefetch, store_word_at
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Registers,
    Vector,
    any_lane,
    first_lanes,
    lane_numbers,
    lane_of,
    least,
    load,
    maximum,
    minimum,
    multiply_add,
    registers,
    splat,
    store,
    where,
)

EUCLIDEAN, MANHATTAN, CHEBYSHEV = range(3)
_BUNCH = SCREENED // 2  # queries that share the registers in a block
QUERY_BITS = 2**32 - 1
UNANSWERABLE = 2**63 - 1
_SHARES = 16
_EACH_BYTE = 0x0101010101010101
_UNBOUNDED, _FARTHEST = 1e308, 1e150
_SUM_ROUNDING, _COORDINATE_ROUNDING = 2.0**-44, 2.0**-50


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


class Block(NamedTuple):
    """Queries that go through the leaves together, each with its own share of `kept`."""

    points: Floats
    bounds: Floats
    counts: Ints
    limits: Ints
    kept: Found
    screen: Screen
    singles: Floats  # the queries, and their limits, for the screen
    lengths: Floats
    is_screened: bool
    size: int
    room: int  # in a share


@inline
def widened(key: float, rounding: float, metric: int) -> float:
    """Give the largest key that ties with this one."""
    if rounding and metric == EUCLIDEAN:
        rounding *= 2.0 * math.sqrt(key) + rounding
    return key + key * _SUM_ROUNDING + rounding


@inline
def _with_gap(key: Vector, gap: Vector, metric: int) -> Vector:
    if metric == EUCLIDEAN:
        return multiply_add(gap, gap, key)
    return key + abs(gap) if metric == MANHATTAN else maximum(key, abs(gap))


@inline
def _box_keys(forest: Forest, node: int, points: Floats, at: int, metric: int) -> Vector:
    """Give the least key that each child of a node could hold."""
    keys = splat(0.0)
    for dim in range(forest.n_dims):
        low, value = (node * forest.n_dims + dim) * 2 * LANES, splat(points[at + dim])
        nearest = maximum(load(forest.boxes, low), minimum(load(forest.boxes, low + LANES), value))
        keys = _with_gap(keys, nearest - value, metric)
    return keys


@inline
def _add_dims(
    forest: Forest, leaf: int, points: Floats, at: int, count: int, metric: int, keys: Registers
) -> None:
    stride = forest.n_dims + 1
    for dim in range(forest.n_dims):
        for query in range(_BUNCH):
            if query < count:
                value = splat(points[at + query * stride + dim])
                for part in range(LEAF_VECTORS):
                    gap = load(forest.leaves, (leaf * stride + dim) * LEAF + part * LANES) - value
                    place = query * LEAF_VECTORS + part
                    keys[place] = _with_gap(keys[place], gap, metric)


@inline
def _leaf_keys(
    forest: Forest, leaf: int, points: Floats, at: int, count: int, metric: int, keys: Registers
) -> None:
    """Compute the keys from consecutive queries to a leaf, in a loop compiled for the metric."""
    if metric == EUCLIDEAN:
        _add_dims(forest, leaf, points, at, count, EUCLIDEAN, keys)
    elif metric == MANHATTAN:
        _add_dims(forest, leaf, points, at, count, MANHATTAN, keys)
    else:
        _add_dims(forest, leaf, points, at, count, CHEBYSHEV, keys)


@inline
def _lowest(keys: Registers, first: int) -> Vector:
    lowest = keys[first]
    for part in range(1, LEAF_VECTORS):
        lowest = minimum(keys[first + part], lowest)
    return lowest


@inline
def _append(keys: Vector, points: Vector, bits: int, found: Found, end: int) -> int:
    store(found.keys, end, marked_first(keys, bits))
    store(found.points, end, marked_first(points, bits))
    return end + count_bits(bits)


@inline
def _keep(
    forest: Forest, leaf: int, keys: Registers, first: int, bound: float, found: Found, end: int
) -> int:
    """Append the points of a leaf that lie within the bound, and give the new end."""
    at = (leaf * (forest.n_dims + 1) + forest.n_dims) * LEAF
    for part in range(LEAF_VECTORS):
        part_keys, points = keys[first + part], load(forest.leaves, at + part * LANES)
        end = _append(part_keys, points, bits_of(part_keys <= bound), found, end)
    return end


@inner
def _tighten(
    found: Found, start: int, stop: int, depth: int, rounding: float, metric: int
) -> tuple[float, int]:
    """Lower a bound to the key at `depth`, drop what lies beyond, and give both it and the end."""
    key = nth_smallest(found.keys, start, stop - start, depth - 1, found.spare)
    bound, end = widened(key, rounding, metric), start
    for at in range(start, stop, LANES):
        keys = load(found.keys, at)
        bits = bits_of((keys <= bound) & first_lanes(stop - at))
        end = _append(keys, load(found.points, at), bits, found, end)
    return bound, end


@inline
def _next_limit(n_kept: int) -> int:
    """Give the count at which to tighten again."""
    return n_kept + max(n_kept // 2, 1)


@inner
def _finish(found: Found, start: int, end: int, depth: int, rounding: float, metric: int) -> int:
    """Sort a query's points, and give the end of those within the final bound."""
    if end - start > max(FEW, depth):
        end = _tighten(found, start, end, depth, rounding, metric)[1]
    sort_pairs(found.keys, found.points, start, end - start, found.spare)
    return end


@inline
def _flat_keys(
    forest: Forest, start: int, length: int, points: Floats, at: int, metric: int, found: Found
) -> None:
    """Write a leaf's worth of low keys to `spare`, rising in each lane, and then every point's."""
    lowest = registers()
    for part in range(LEAF_VECTORS):
        lowest[part] = splat(math.inf)
    for row in range(0, length, LEAF):
        keys = registers()
        for dim in range(forest.n_dims):
            value = splat(points[at + dim])
            for part in range(LEAF_VECTORS):
                gap = load(forest.leaves, start + dim * length + row + part * LANES) - value
                keys[part] = _with_gap(keys[part], gap, metric)
        for part in range(LEAF_VECTORS):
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
def _search_flat(forest: Forest, queries: Queries, query: int, found: Found, start: int) -> int:
    """Answer a query of a flat group. Give the end of its points, or -1 if they might not fit."""
    group, at, metric = queries.groups[query], query * (forest.n_dims + 1), queries.metric
    first = forest.first_leaves[group] * LEAF * (forest.n_dims + 1)
    length = (forest.first_leaves[group + 1] - forest.first_leaves[group]) * LEAF
    depth, rounding = queries.depths[group], queries.points[at + forest.n_dims]
    if start + length > found.capacity:
        return -1
    share = length * (forest.n_dims + 1) // _SHARES  # each query asks for some of the next group
    for ahead in range(0, share, 8):
        prefetch(
            address_of(forest.leaves, first) + 8 * (share * (_SHARES + query % _SHARES) + ahead)
        )
    if metric == EUCLIDEAN:
        _flat_keys(forest, first, length, queries.points, at, EUCLIDEAN, found)
    else:
        _flat_keys(forest, first, length, queries.points, at, metric, found)
    # The low keys belong to different points, so the one at the depth is a bound, and a close one.
    bound, end = _UNBOUNDED, start
    if depth <= LEAF:
        n_ranked = LEAF // 2 if depth <= LEAF // 3 else LEAF
        key = nth_smallest(found.spare, 0, n_ranked, depth - 1, found.spare)
        bound = min(bound, widened(key, rounding, metric))
    # Few points are within it, so listing their places as bytes is quicker than moving vectors.
    places, numbers = address_of(found.spare, LEAF + length), first + forest.n_dims * length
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
            found.points[end + place] = forest.leaves[numbers + row]
        end += count
    return _finish(found, start, end, depth, rounding, metric)


@kernel
def place_queries(
    forest: Forest,
    coordinates: Floats,
    rows: Ints,
    is_rounded: Floats,
    queries: Queries,
    first: int,
    stop: int,
    levels: Ints,
) -> None:
    """Store some rows as queries, and write their entries of `order`, which is still to sort."""
    n_dims, points, current, top = forest.n_dims, queries.points, -1, 0
    for query in range(first, stop):
        group, at = queries.groups[query], query * (n_dims + 1)
        queries.order[query] = UNANSWERABLE
        if group < 0 or not queries.depths[group]:
            continue
        size, rounded = 0.0, 0.0
        for dim in range(n_dims):
            value, unit = coordinates[dim, rows[query]], forest.units[group * n_dims + dim]
            gap = value - forest.centres[group * n_dims + dim]
            points[at + dim] = (
                0.0 if abs(gap) <= forest.slacks[group * n_dims + dim] else gap * unit
            )
            size += abs(points[at + dim])
            rounded += is_rounded[dim] * abs(value) * unit
        if not size < _FARTHEST:
            continue
        points[at + n_dims] = _COORDINATE_ROUNDING * (rounded + size * forest.is_scaled)
        if group != current:
            current, top = group, find_levels(forest, group, levels)
        node = 0
        for level in range(top, 0, -1):
            keys = _box_keys(forest, levels[level] + node, points, at, queries.metric)
            node = node * LANES + lowest_bit(bits_of(keys == least(keys)))
        queries.order[query] = (levels[0] + node) << 32 | query


@kernel
def search_trees(
    forest: Forest, queries: Queries, levels: Ints, waiting: Floats, found: Found
) -> tuple[int, int]:
    """Answer queries until `found` is full. Count them, and the leaves that they scanned."""
    points, metric, stride = queries.points, queries.metric, forest.n_dims + 1
    current, top, end, n_scanned = -1, 0, 0, 0
    for index in range(len(queries.order)):
        later = queries.order[min(index + 4, len(queries.order) - 1)] & QUERY_BITS
        prefetch(address_of(points, later * stride))
        query = queries.order[index] & QUERY_BITS
        group, at = queries.groups[query], query * stride
        if is_flat(forest, group):
            end = found.ends[index] = _search_flat(forest, queries, query, found, end)
            if end < 0:
                return index, n_scanned
            continue
        if group != current:
            current, top = group, find_levels(forest, group, levels)
        depth, first_leaf = queries.depths[group], forest.first_leaves[group]
        start, limit, bound, rounding = end, depth, _UNBOUNDED, points[at + stride - 1]
        level, node = top, 0
        children = _box_keys(forest, levels[top], points, at, metric)
        while True:
            nearest = least(children)
            if not lane_of(nearest, 0) <= bound:
                if level == top:
                    break
                level, node = level + 1, node // LANES
                children = load(waiting, level * LANES)
                continue
            lane = lowest_bit(bits_of(children == nearest))
            children = where(lane_numbers() == lane, math.inf, children)
            if level:
                store(waiting, level * LANES, children)
                level, node = level - 1, node * LANES + lane
                children = _box_keys(forest, levels[level] + node, points, at, metric)
                continue
            leaf, keys = first_leaf + node * LANES + lane, registers()
            _leaf_keys(forest, leaf, points, at, 1, metric, keys)
            n_scanned += 1
            if any_lane(_lowest(keys, 0) <= bound):
                if end + LEAF > found.capacity:
                    return index, n_scanned
                end = _keep(forest, leaf, keys, 0, bound, found, end)
                if end - start >= limit:
                    bound, end = _tighten(found, start, end, depth, rounding, metric)
                    limit = _next_limit(end - start)
        end = found.ends[index] = _finish(found, start, end, depth, rounding, metric)
    return len(queries.order), n_scanned


@inline
def _keep_in_block(
    forest: Forest, leaf: int, keys: Registers, first: int, query: int, block: Block
) -> bool:
    """Add a leaf's points within a query's bound to its share, and tell if there were any."""
    if not any_lane(_lowest(keys, first) <= block.bounds[query]):
        return False
    start = query * block.room
    end = _keep(
        forest, leaf, keys, first, block.bounds[query], block.kept, start + block.counts[query]
    )
    block.counts[query] = end - start
    return True


@inline
def _visit(forest: Forest, leaf: int, first: int, metric: int, block: Block) -> int:
    """Take `SCREENED` queries through a leaf, and give a bit for each that kept a point."""
    stride, hits = forest.n_dims + 1, 0
    if block.is_screened:
        doubtful = passing(block.screen, leaf, forest.n_dims, block.singles, first)
        while doubtful:
            member, doubtful, keys = lowest_bit(doubtful), doubtful & doubtful - 1, registers()
            _add_dims(forest, leaf, block.points, (first + member) * stride, 1, EUCLIDEAN, keys)
            hits |= _keep_in_block(forest, leaf, keys, 0, first + member, block) << member
        return hits
    for top in range(0, SCREENED, _BUNCH):
        if block.bounds[first + top] < 0.0:
            break
        keys = registers()
        _leaf_keys(forest, leaf, block.points, (first + top) * stride, _BUNCH, metric, keys)
        for member in range(_BUNCH):
            query = first + top + member
            hits |= (
                _keep_in_block(forest, leaf, keys, member * LEAF_VECTORS, query, block)
                << top + member
            )
    return hits


@inline
def _set_bound(bound: float, query: int, group: int, n_dims: int, block: Block) -> None:
    block.bounds[query] = bound
    if block.is_screened:
        set_limit(block.screen, group, n_dims, bound, block.lengths[query], query, block.singles)


@inner
def _scan_all(
    forest: Forest, group: int, home: int, n_queries: int, depth: int, metric: int, block: Block
) -> bool:
    """Take a block through a group's leaves, from the nearest cells out. Tell if it had room."""
    first_leaf, room = forest.first_leaves[group], block.room
    n_leaves = forest.first_leaves[group + 1] - first_leaf
    for step in range(1 << bit_length(n_leaves - 1)):
        for first in range(0, n_queries if step ^ home < n_leaves else 0, SCREENED):
            hits = _visit(forest, first_leaf + (step ^ home), first, metric, block)
            while hits:
                query, hits = first + lowest_bit(hits), hits & hits - 1
                start, count = query * room, block.counts[query]
                if count >= min(block.limits[query], room - LEAF):
                    rounding = block.points[(query + 1) * (forest.n_dims + 1) - 1]
                    bound, end = _tighten(block.kept, start, start + count, depth, rounding, metric)
                    _set_bound(bound, query, group, forest.n_dims, block)
                    block.counts[query], block.limits[query] = end - start, _next_limit(end - start)
                    if end - start > room // 2:
                        return False
    return True


@kernel
def search_blocks(forest: Forest, queries: Queries, block: Block, found: Found) -> int:
    """Answer queries by brute force until `found` or a block is full, and count them."""
    order, stride, room = queries.order, forest.n_dims + 1, block.room
    done, end = 0, 0
    while done < len(order):
        group, count = queries.groups[order[done] & QUERY_BITS], 0
        if is_flat(forest, group):
            end = _search_flat(forest, queries, order[done] & QUERY_BITS, found, end)
            if end < 0:
                return done
            found.ends[done] = end
            done += 1
            continue
        depth = queries.depths[group]
        for place in range(block.size):
            block.lengths[place] = math.inf
            _set_bound(-1.0, place, group, forest.n_dims, block)
        while count < min(block.size, len(order) - done):
            query = order[done + count] & QUERY_BITS
            if queries.groups[query] != group:
                break
            for dim in range(stride):
                block.points[count * stride + dim] = queries.points[query * stride + dim]
            if block.is_screened:
                block.lengths[count] = copy_query(
                    block.screen, group, forest.n_dims, block.points, count, block.singles
                )
            _set_bound(_UNBOUNDED, count, group, forest.n_dims, block)
            block.counts[count], block.limits[count] = 0, depth
            count += 1
        home = ((order[done + count // 2] >> 32) - forest.first_nodes[group]) * LANES
        if end + count * room > found.capacity or not _scan_all(
            forest, group, home, count, depth, queries.metric, block
        ):
            return done
        for place in range(count):
            for at in range(0, block.counts[place], LANES):
                store(found.keys, end + at, load(block.kept.keys, place * room + at))
                store(found.points, end + at, load(block.kept.points, place * room + at))
            rounding = block.points[(place + 1) * stride - 1]
            end = _finish(found, end, end + block.counts[place], depth, rounding, queries.metric)
            found.ends[done + place] = end
        done += count
    return done
