"""KD-trees, one for each group, in flat arrays with no pointers.

    leaves   each holds `LEAF` points: a run for each dimension, then a run of the points' numbers.
             A tree's last leaf is padded with infinities.
    boxes    each node holds the tight boxes of its `LANES` children: for each dimension, a vector
             of lows and a vector of highs. A child that is absent lies at infinity.

The children of node `i` are items `i * LANES` onward of the level below, and those of level 0 are
leaves. A tree's levels lie one after another, the root last.

A range of leaves is split at its largest power of two, along its widest dimension, so every node
is a cell of the KD-tree. Until then it lies like one long leaf, in the place of its own leaves.

A small group is *flat*: it stays one long leaf, and has no boxes. To measure the distance to all of
its points is quicker than to walk a tree. If its rows lie together and need no scaling, it has no
leaves either, and is searched *in place* among the coordinates.
"""

import math
from typing import NamedTuple

import numpy as np

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.neighbours.ranking import nth_smallest
from fastols_kernels.simd.bits import bit_length, bits_of, count_bits, marked_first
from fastols_kernels.simd.memory import (
    address_of,
    store_some_at,
)
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Vector,
    first_lanes,
    greatest,
    is_finite,
    lane_of,
    least,
    load,
    maximum,
    minimum,
    multiply_add,
    splat,
    store,
    total,
    unit_scale,
    where,
)

LEAF_VECTORS = 4
LEAF = LEAF_VECTORS * LANES
MOST_LEVELS = 64
NOT_IN_PLACE = -1
_SAMPLE_VECTORS = 16
# Coordinates between these sizes can be squared. Others are brought near the largest.
_SMALLEST, _LARGEST = 2.0**-200, 2.0**330


class Forest(NamedTuple):
    """The trees. A stored coordinate is the point's, less its group's centre, times its unit."""

    leaves: Floats
    boxes: Floats
    first_leaves: Ints  # for each group, and one past the last
    first_nodes: Ints
    centres: Floats  # for each group and dimension
    units: Floats
    slacks: Floats  # in a constant dimension, how far rounding may take a value from the centre
    coordinates: Floats  # a row for each dimension
    first_rows: Ints  # for each group, where it lies in place; else NOT_IN_PLACE
    counts: Ints  # of each group's points
    n_dims: int
    is_scaled: bool  # to a standard deviation of 1
    most_flat: int  # the leaves that a flat group may have


class Scratch(NamedTuple):
    """Room to split one range of leaves."""

    mirror: Floats  # as large as the range
    spare: Floats  # for ranking one of its columns
    sides: Ints  # for each of its vectors, the lanes that go left
    stack: Ints


@inline
def is_flat(forest: Forest, group: int) -> bool:
    """Tell whether a group has no tree."""
    return forest.first_leaves[group + 1] - forest.first_leaves[group] <= forest.most_flat


@inner
def _moments(
    values: Floats, at: int, count: int, counts: Floats, members: Ints, first: int, is_counted: bool
) -> tuple[float, float]:
    """Give the mean and the standard deviation, summed in blocks to keep their last digits.

    Values are halved before they are subtracted, so that no difference overflows.
    """
    size = 0.0
    for row in range(count):
        size = max(size, abs(values[at + row] / 2 - values[at] / 2))
    unit = lane_of(unit_scale(size), 0)
    centre, variance = values[at] / 2, 0.0
    for _ in range(2):
        n, sums, squares = 0.0, 0.0, 0.0
        for start in range(0, count, 1024):
            block_sums, block_squares = 0.0, 0.0
            for row in range(start, min(start + 1024, count)):
                weight = counts[members[first + row]] if is_counted else 1.0
                gap = (values[at + row] / 2 - centre) * unit
                n += weight
                block_sums += weight * gap
                block_squares += weight * gap * gap
            sums, squares = sums + block_sums, squares + block_squares
        centre, variance = centre + sums / n / unit, squares / n - (sums / n) ** 2
    return 2 * centre, 2 * math.sqrt(max(variance, 0.0)) / unit


@inline
def _larger(values: Vector, count: int, sizes: Vector) -> Vector:
    """Raise `sizes` to the magnitudes of the first `count` values."""
    return maximum(where(first_lanes(count), abs(values), 0.0), sizes)


@inline
def _can_square(size: float) -> bool:
    return size == 0.0 or _SMALLEST <= size <= _LARGEST


@kernel
def find_in_place(
    coordinates: Floats, members: Ints, bounds: Ints, most: int, first_rows: Ints
) -> None:
    """Give the first row of each group of at most `most` members that can be searched in place."""
    for group in range(len(first_rows)):
        first_rows[group], count = NOT_IN_PLACE, bounds[group + 1] - bounds[group]
        if not 0 < count <= most:
            continue
        row, sizes = members[bounds[group]], splat(0.0)
        # A search reads whole leaves' worth of rows, so it would run past the last groups' end.
        if (
            members[bounds[group + 1] - 1] >= row + count
            or row + count + LEAF > coordinates.shape[1]
        ):
            continue
        for dim in range(len(coordinates)):
            for at in range(0, count, LANES):
                sizes = _larger(load(coordinates[dim], row + at), count - at, sizes)
        if _can_square(lane_of(greatest(sizes), 0)):
            first_rows[group] = row


@kernel
def fill(
    forest: Forest,
    roundings: Floats,
    counts: Floats,
    members: Ints,
    bounds: Ints,
    first_group: int,
    stop_group: int,
) -> None:
    """Copy each group's members to its leaves, unsplit. `counts` may be empty, for ones.

    `roundings` has a row of the dimensions' relative errors, and one of their absolute errors.
    Scaling takes a dimension that varies by no more than those for a constant, as `ols` does.
    """
    leaves, coordinates, n_dims = forest.leaves, forest.coordinates, forest.n_dims
    for group in range(first_group, stop_group):
        first = bounds[group]
        count = forest.counts[group] if forest.first_rows[group] == NOT_IN_PLACE else 0
        length = (forest.first_leaves[group + 1] - forest.first_leaves[group]) * LEAF
        start = forest.first_leaves[group] * LEAF * (n_dims + 1)
        sizes = splat(0.0)
        for dim in range(n_dims + 1):
            at = start + dim * length
            for row in range(count):
                member = members[np.uint64(first + row)]
                value = member if dim == n_dims else coordinates[dim, np.uint64(member)]
                leaves[np.uint64(at + row)] = value
            for row in range(count, length):
                leaves[at + row] = math.inf
            for row in range(0, count if dim < n_dims else 0, LANES):
                sizes = _larger(load(leaves, at + row), count - row, sizes)
        size, common = lane_of(greatest(sizes), 0), 1.0
        if not _can_square(size):
            common = lane_of(unit_scale(size), 0) * (_LARGEST / 4 if size > 1.0 else 1.0)
        for dim in range(n_dims):
            at, centre, unit, slack = start + dim * length, 0.0, common, 0.0
            if forest.is_scaled and count:
                centre, spread = _moments(
                    leaves, at, count, counts, members, first, len(counts) > 0
                )
                unit, rounding = 1.0 / spread, roundings[0, dim] * abs(centre) + roundings[1, dim]
                if not spread > max(rounding, 1e-305):
                    unit = 1.0
                    for place in range(at, at + count):
                        slack = max(slack, abs(leaves[place] - centre) + rounding)
                        leaves[place] = centre
            forest.slacks[group * n_dims + dim] = slack
            forest.centres[group * n_dims + dim], forest.units[group * n_dims + dim] = centre, unit
            if centre != 0.0 or unit != 1.0:
                for place in range(at, at + length, LANES):
                    store(leaves, place, (load(leaves, place) - centre) * unit)


@inner
def _widest(values: Floats, start: int, length: int, n_dims: int) -> int:
    """Find the dimension of most variance, in a sample of the rows."""
    n_vectors = min(length // LANES, _SAMPLE_VECTORS)
    step = length // LANES // n_vectors * LANES
    widest, most = 0, -1.0
    for dim in range(n_dims if n_dims > 1 else 0):
        at, sums, squares = start + dim * length, splat(0.0), splat(0.0)
        for vector in range(n_vectors):
            gap = load(values, at + vector * step) - values[at]
            gap = where(is_finite(gap), gap, 0.0)
            sums, squares = sums + gap, multiply_add(gap, gap, squares)
        sums = total(sums)
        spread = lane_of(total(squares) * (n_vectors * LANES) - sums * sums, 0)
        widest, most = dim if spread > most else widest, max(spread, most)
    return widest


@inner
def _halve(
    source: Floats,
    start: int,
    length: int,
    n_left: int,
    n_dims: int,
    target: Floats,
    target_start: int,
    work: Scratch,
) -> None:
    """Write the `n_left` lowest rows along the widest dimension, and then the others."""
    at, sides = start + _widest(source, start, length, n_dims) * length, work.sides
    pivot = nth_smallest(source, at, length, n_left - 1, work.spare)
    excess = -n_left
    for vector in range(length // LANES):
        sides[vector] = bits_of(load(source, at + vector * LANES) <= pivot)
        excess += count_bits(sides[vector])
    for vector in range(length // LANES - 1, -1, -1):  # the last rows that equal the pivot go right
        if excess <= 0:
            break
        equal = bits_of(load(source, at + vector * LANES) == pivot)
        while count_bits(equal) > excess:
            equal &= equal - 1
        sides[vector] ^= equal
        excess -= count_bits(equal)
    for column in range(n_dims + 1):
        left = address_of(target, target_start + column * n_left)
        right = address_of(
            target, target_start + (n_dims + 1) * n_left + column * (length - n_left)
        )
        for vector in range(length // LANES):
            count = count_bits(sides[vector])
            value = marked_first(
                load(source, start + column * length + vector * LANES), sides[vector]
            )
            store_some_at(left, first_lanes(count), value)
            store_some_at(right - 8 * count, ~first_lanes(count), value)
            left, right = left + 8 * count, right + 8 * (LANES - count)


@kernel
def split(forest: Forest, firsts: Ints, counts: Ints, most: int, work: Scratch) -> None:
    """Split ranges of leaves until no piece has more than `most`."""
    leaf_size, stack = LEAF * (forest.n_dims + 1), work.stack
    for index in range(len(firsts)):
        leaves = forest.leaves[firsts[index] * leaf_size :]
        stack[0], stack[1], stack[2], top = 0, counts[index], 0, 3
        while top:
            top -= 3
            first, count, is_mirrored = stack[top], stack[top + 1], stack[top + 2]
            start = first * leaf_size
            if count <= most:
                for at in range(start, start + is_mirrored * count * leaf_size, LANES):
                    store(leaves, at, load(work.mirror, at))
                continue
            n_left = 1 << (bit_length(count - 1) - 1)
            source, target = (work.mirror, leaves) if is_mirrored else (leaves, work.mirror)
            _halve(source, start, count * LEAF, n_left * LEAF, forest.n_dims, target, start, work)
            stack[top], stack[top + 1] = first + n_left, count - n_left
            stack[top + 3], stack[top + 4] = first, n_left
            stack[top + 2] = stack[top + 5] = 1 - is_mirrored
            top += 6


@inner
def find_levels(forest: Forest, group: int, levels: Ints) -> int:
    """Write the first node of each of a tree's levels, and give the root's level."""
    count, top = forest.first_leaves[group + 1] - forest.first_leaves[group], 0
    levels[0] = forest.first_nodes[group]
    while count > LANES and not is_flat(forest, group):
        count = (count + LANES - 1) // LANES
        levels[top + 1] = levels[top] + count
        top += 1
    return top


@kernel
def fit_boxes(forest: Forest, first_group: int, stop_group: int, levels: Ints) -> None:
    """Compute the boxes of trees whose leaves are split."""
    boxes, n_dims = forest.boxes, forest.n_dims
    for group in range(first_group, stop_group):
        if is_flat(forest, group):
            continue
        first_leaf = forest.first_leaves[group]
        n_children = forest.first_leaves[group + 1] - first_leaf
        for level in range(find_levels(forest, group, levels) + 1):
            n_nodes = (n_children + LANES - 1) // LANES
            for child in range(n_nodes * LANES):
                for dim in range(n_dims):
                    low, high = splat(math.inf), splat(-math.inf)
                    if child < n_children and level:
                        at = ((levels[level - 1] + child) * n_dims + dim) * 2 * LANES
                        low, high = load(boxes, at), load(boxes, at + LANES)
                    elif child < n_children:
                        at = ((first_leaf + child) * (n_dims + 1) + dim) * LEAF
                        for part in range(LEAF_VECTORS):
                            value = load(forest.leaves, at + part * LANES)
                            low = minimum(value, low)
                            high = maximum(where(is_finite(value), value, high), high)
                    node, lane = levels[level] + child // LANES, child % LANES
                    at = (node * n_dims + dim) * 2 * LANES + lane
                    boxes[at] = lane_of(least(low), 0)
                    boxes[at + LANES] = lane_of(greatest(high), 0)
            n_children = n_nodes
