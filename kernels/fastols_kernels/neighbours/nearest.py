"""Exact nearest neighbours: down each query's tree, or a block of queries against every leaf."""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.neighbours.flat import pack_length, search_flat, search_pack
from fastols_kernels.neighbours.forest import LEAF, LEAF_VECTORS, Forest, find_levels, is_flat
from fastols_kernels.neighbours.keys import (
    CHEBYSHEV,
    EUCLIDEAN,
    MANHATTAN,
    QUERY_BITS,
    UNANSWERABLE,
    UNBOUNDED,
    Found,
    Queries,
    append,
    finish,
    tighten,
    with_gap,
)
from fastols_kernels.neighbours.screening import SCREENED, Screen, copy_query, passing, set_limit
from fastols_kernels.simd.bits import (
    bit_length,
    bits_of,
    lowest_bit,
)
from fastols_kernels.simd.memory import address_of, prefetch
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Registers,
    Vector,
    any_lane,
    lane_numbers,
    lane_of,
    least,
    load,
    maximum,
    minimum,
    registers,
    splat,
    store,
    where,
)

_BUNCH = SCREENED // 2  # queries that share the registers in a block
_FARTHEST, _COORDINATE_ROUNDING = 1e150, 2.0**-50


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
def _box_keys(forest: Forest, node: int, points: Floats, at: int, metric: int) -> Vector:
    """Give the least key that each child of a node could hold."""
    keys = splat(0.0)
    for dim in range(forest.n_dims):
        low, value = (node * forest.n_dims + dim) * 2 * LANES, splat(points[at + dim])
        nearest = maximum(load(forest.boxes, low), minimum(load(forest.boxes, low + LANES), value))
        keys = with_gap(keys, nearest - value, metric)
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
                    keys[place] = with_gap(keys[place], gap, metric)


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
def _keep(
    forest: Forest, leaf: int, keys: Registers, first: int, bound: float, found: Found, end: int
) -> int:
    """Append the points of a leaf that lie within the bound, and give the new end."""
    at = (leaf * (forest.n_dims + 1) + forest.n_dims) * LEAF
    for part in range(LEAF_VECTORS):
        part_keys, points = keys[first + part], load(forest.leaves, at + part * LANES)
        end = append(part_keys, points, bits_of(part_keys <= bound), found, end)
    return end


@inline
def _next_limit(n_kept: int) -> int:
    """Give the count at which to tighten again."""
    return n_kept + max(n_kept // 2, 1)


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
    forest: Forest, queries: Queries, levels: Ints, waiting: Floats, scratch: Floats, found: Found
) -> tuple[int, int]:
    """Answer queries until `found` is full. Count them, and the leaves that they scanned."""
    points, metric, stride = queries.points, queries.metric, forest.n_dims + 1
    current, top, end, n_scanned, n_answered = -1, 0, 0, 0, 0
    for index in range(len(queries.order)):
        later = queries.order[min(index + 4, len(queries.order) - 1)] & QUERY_BITS
        prefetch(address_of(points, later * stride))
        if index < n_answered:
            continue
        query = queries.order[index] & QUERY_BITS
        group, at = queries.groups[query], query * stride
        if is_flat(forest, group):
            count = pack_length(queries, index, len(queries.order))
            if count:
                n_answered = index + search_pack(forest, queries, index, count, scratch, found)
                if n_answered < index + count:
                    return n_answered, n_scanned
                end = found.ends[n_answered - 1]
                continue
            end = found.ends[index] = search_flat(forest, queries, query, found, end)
            if end < 0:
                return index, n_scanned
            continue
        if group != current:
            current, top = group, find_levels(forest, group, levels)
        depth, first_leaf = queries.depths[group], forest.first_leaves[group]
        start, limit, bound, rounding = end, depth, UNBOUNDED, points[at + stride - 1]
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
                    bound, end = tighten(found, start, end, depth, rounding, metric)
                    limit = _next_limit(end - start)
        end = found.ends[index] = finish(found, start, end, depth, rounding, metric)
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
                    bound, end = tighten(block.kept, start, start + count, depth, rounding, metric)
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
            end = search_flat(forest, queries, order[done] & QUERY_BITS, found, end)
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
            _set_bound(UNBOUNDED, count, group, forest.n_dims, block)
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
            end = finish(found, end, end + block.counts[place], depth, rounding, queries.metric)
            found.ends[done + place] = end
        done += count
    return done
