"""Branch and bound within one task, on V, the inverse of its free columns' cross-products.

Dropping column j raises the RSS by b[j]² / V[j, j], so a node knows every child's RSS at
once. It sorts its free terms by that cost. Child i drops the i-th and keeps those before it, so
the largest subtrees have the worst bounds. A child needs just one row of its V, which is built
from the rows of its ancestors, as in a left-looking Cholesky. No matrix is copied or permuted.
A child that could gain from at most one more term is closed from the other side, by the same
steps on the cross-products. Cuts allow for V's rounding, and doubtful winners are fitted again.
"""

import math
from typing import NamedTuple

import numpy as np

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import Floats, Ints, aligned, round_up
from fastols_kernels.selection.goals import Goal, consider, reach_between
from fastols_kernels.selection.subsets import FREE, IN, OUT, Bytes, Copy, Terms, UnitFactor
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    any_lane,
    first_lanes,
    lane_numbers,
    load,
    maximum,
    multiply_add,
    splat,
    store,
    tagged,
    where,
)

# Fields of a level's record: its free terms, the next child, the measures with all of them and
# with those before that child, the terms it keeps, its rows of V, and its first free vector.
N_FREE, CHILD, TOP, BOTTOM, N_KEPT, N_PIVOTS, LOW = range(7)
_N_FIELDS = 8


class Tree(NamedTuple):
    """Scratch for one task. Its free columns have *places*, the costliest first."""

    inverse: Floats  # V
    rows: Floats  # of the Cholesky factor of the dropped part of V
    levels: Floats  # per level: V's diagonal, the estimates, and the costs
    products: Floats
    forward_rows: Floats
    forward_levels: Floats
    rises: Floats  # per level: the RSS above the task's
    forward_rss: Floats
    keys: Floats
    records: Ints
    orders: Ints  # per level: the places at which its free terms start
    term_at: Ints
    widths: Ints
    sequence: Ints  # the places that the forward rows stand for; its length comes first
    roles: Bytes
    trial: Bytes
    stride: int


def new_tree(n_columns: int, n_terms: int) -> Tree:
    """Allocate the scratch."""
    stride = round_up(n_columns + 1)
    square = (stride + 1) * stride
    floats = aligned(
        square, square, 3 * square, square, square, 3 * square, stride, stride, 2 * stride
    )
    sizes = ((n_terms + 2) * _N_FIELDS, (n_terms + 2) * stride, stride, stride, stride + 1)
    arrays = [
        *floats,
        *(np.zeros(size, np.int64) for size in sizes),
        *np.zeros((2, n_terms + 1), np.int8),
    ]
    return Tree(*arrays, stride)  # type: ignore[call-arg, arg-type]


@inner
def settle(terms: Terms, roles: Bytes) -> int:
    """Apply what terms need of one another. Count the changes, or give -1 if they conflict."""
    n_changes = 0
    for need in range(terms.n_needs):
        higher, lower = terms.needs[2 * need], terms.needs[2 * need + 1]
        if roles[higher] == IN and roles[lower] == OUT:
            return -1
        if roles[higher] == FREE and roles[lower] == OUT:
            roles[higher], n_changes = OUT, n_changes + 1
        elif roles[higher] == IN and roles[lower] == FREE:
            roles[lower] = IN
    return n_changes


@inner
def _write_child(terms: Terms, tree: Tree, level: int, free_role: int) -> None:
    """Put the roles of a level's current child in `trial`, with its free terms in `free_role`."""
    for term in range(terms.n_terms):
        tree.trial[term] = min(tree.roles[term], IN)
    for above in range(level + 1):
        tree.trial[
            tree.term_at[tree.orders[above * tree.stride + tree.records[above * _N_FIELDS + CHILD]]]
        ] = OUT
    for index in range(
        tree.records[level * _N_FIELDS + CHILD] + 1, tree.records[level * _N_FIELDS + N_FREE]
    ):
        tree.trial[tree.term_at[tree.orders[level * tree.stride + index]]] = free_role


@inline
def _pivot(
    matrix: Floats,
    rows: Floats,
    n_rows: int,
    place: int,
    levels: Floats,
    source: int,
    target: int,
    low: int,
    high: int,
    stride: int,
) -> float:
    """Eliminate a place and give its cost. Add its row; renew the diagonal, vector and costs."""
    pivot, entry = levels[source + place], levels[source + stride + place]
    scale = 1 / math.sqrt(pivot)
    for part in range(low, high):
        at = part * LANES
        even, odd = load(matrix, place * stride + at), splat(0.0)
        for pair in range(n_rows // 2):
            row = 2 * pair * stride
            even = multiply_add(-rows[row + place], load(rows, row + at), even)
            odd = multiply_add(-rows[row + stride + place], load(rows, row + stride + at), odd)
        if n_rows % 2:
            row = (n_rows - 1) * stride
            odd = multiply_add(-rows[row + place], load(rows, row + at), odd)
        new = (even + odd) * scale
        store(rows, n_rows * stride + at, new)
        diagonal = multiply_add(-new, new, load(levels, source + at))
        vector = multiply_add(-new, entry * scale, load(levels, source + stride + at))
        store(levels, target + at, diagonal)
        store(levels, target + stride + at, vector)
        store(levels, target + 2 * stride + at, vector * vector / diagonal)
    return entry * entry / pivot


@inline
def sort_free(
    tree: Tree, level: int, source: int, n_free: int, low: int, high: int, has_blocks: bool
) -> int:
    """Sort the places at `orders[source:]` into the level's order, and give their first vector.

    Each one's position is the count of greater costs, which takes no branch.
    """
    costs, keys, orders, stride = (3 * level + 2) * tree.stride, tree.keys, tree.orders, tree.stride
    for index in range(n_free if has_blocks else 0):  # a factor costs at least what any column does
        place = orders[source + index]
        for other in range(place + 1, place + tree.widths[place]):
            tree.levels[costs + place] = max(tree.levels[costs + place], tree.levels[costs + other])
    for part in range(low, high):
        at = part * LANES
        store(keys, at, tagged(maximum(load(tree.levels, costs + at), 1e-300), lane_numbers() + at))
    for part in range(low, high):
        lane_keys, even, odd = load(keys, part * LANES), splat(0.0), splat(0.0)
        for pair in range(n_free // 2):
            even = where(lane_keys < keys[orders[source + 2 * pair]], even + 1.0, even)
            odd = where(lane_keys < keys[orders[source + 2 * pair + 1]], odd + 1.0, odd)
        if n_free % 2:
            odd = where(lane_keys < keys[orders[source + n_free - 1]], odd + 1.0, odd)
        store(keys, stride + part * LANES, even + odd)
    lowest = stride
    for index in range(n_free):
        place = orders[source + index]
        orders[level * stride + int(keys[stride + place])] = place
        lowest = min(lowest, place)
    return lowest // LANES


@inner
def _close(
    unit_factor: UnitFactor,
    terms: Terms,
    goal: Goal,
    tree: Tree,
    level: int,
    high: int,
    rank: int,
    doubt: float,
    copy: Copy,
) -> None:
    """Consider the current child's kept terms, alone and with each of its free terms."""
    stride, sequence, levels, count = tree.stride, tree.sequence, tree.forward_levels, 0
    for above in range(level + 1):
        for index in range(tree.records[above * _N_FIELDS + CHILD]):
            place = tree.orders[above * stride + index]
            if count >= sequence[0] or sequence[count + 1] != place:
                source = 3 * count * stride
                gain = _pivot(
                    tree.products,
                    tree.forward_rows,
                    count,
                    place,
                    levels,
                    source,
                    source + 3 * stride,
                    0,
                    high,
                    stride,
                )
                tree.forward_rss[count + 1] = tree.forward_rss[count] - gain
                sequence[0], sequence[count + 1] = count + 1, place
            count += 1
    record, rss, gains = level * _N_FIELDS, tree.forward_rss[count], (3 * count + 2) * stride
    bottom = tree.records[record + BOTTOM]
    if rss - doubt < goal.limits[bottom]:
        _write_child(terms, tree, level, OUT)
        consider(unit_factor, terms, goal, tree.trial, rss, doubt, rank + count, copy)
    is_promising = first_lanes(0)
    for part in range(tree.records[record + LOW], high):
        is_promising |= load(levels, gains + part * LANES) > rss - doubt - goal.limits[bottom + 1]
    for index in range(
        tree.records[record + CHILD] + 1,
        tree.records[record + N_FREE] if any_lane(is_promising) else 0,
    ):
        place = tree.orders[level * stride + index]
        if rss - levels[gains + place] - doubt < goal.limits[bottom + 1]:
            _write_child(terms, tree, level, OUT)
            tree.trial[tree.term_at[place]] = IN
            consider(
                unit_factor,
                terms,
                goal,
                tree.trial,
                rss - levels[gains + place],
                doubt,
                rank + count + 1,
                copy,
            )


def stack_margin(n_terms: int) -> int:
    """Give the room that a stack needs beyond its tasks, for a search that stops midway."""
    return (n_terms + 2) ** 2


@inline
def stack_room(stack: Bytes, terms: Terms) -> int:
    """Give the count of tasks at which a search must stop, with half of that margin left."""
    return len(stack) - (terms.n_terms + 2) ** 2 // 2


@inner
def push(stack: Bytes, n_tasks: int, roles: Bytes) -> int:
    """Put a task on the stack, and give the new count."""
    for term in range(stack.shape[1]):
        stack[n_tasks, term] = roles[term]
    return n_tasks + 1


class Start(NamedTuple):
    """What is known of a task before its descent."""

    rss: float  # with every free term
    rank: int  # of the kept terms
    n_columns: int  # that are free
    error: float  # relative, in what V gives


@inner
def descend(
    unit_factor: UnitFactor,
    terms: Terms,
    goal: Goal,
    tree: Tree,
    start: Start,
    copy: Copy,
    stack: Bytes,
    n_tasks: int,
    budget: int,
) -> tuple[int, int]:
    """Search a prepared task. Once the budget of nodes is spent, push what is left as tasks."""
    stride, records, orders, levels = tree.stride, tree.records, tree.orders, tree.levels
    high, has_blocks = (start.n_columns + LANES - 1) // LANES, False
    for index in range(records[N_FREE]):
        has_blocks |= tree.widths[orders[index]] != 1
    sure, room = 1 - start.error, stack_room(stack, terms)
    level = 0
    while level >= 0:
        record = level * _N_FIELDS
        child = records[record + CHILD] = records[record + CHILD] - 1
        if child < 0:
            level -= 1
            continue
        place = orders[level * stride + child]
        width = tree.widths[place]
        measure = 1 if goal.by_size else width
        bottom = records[record + BOTTOM] = records[record + BOTTOM] - measure
        top, n_kept = records[record + TOP] - measure, records[record + N_KEPT] + child
        rise = tree.rises[level] + levels[(3 * level + 2) * stride + place]
        least = start.rss + rise * sure
        if not least < reach_between(goal, bottom, top) or n_kept > terms.max_size:
            continue
        n_free = records[record + N_FREE] - child - 1
        if (
            n_free > 2
            and not has_blocks
            and (n_kept + 2 > terms.max_size or not least < reach_between(goal, bottom + 2, top))
        ):
            _close(
                unit_factor,
                terms,
                goal,
                tree,
                level,
                high,
                start.rank,
                start.error * tree.forward_rss[0],
                copy,
            )
            budget -= 1
            continue
        is_spent = budget <= 0 or n_tasks >= room
        if terms.n_needs or is_spent:
            _write_child(terms, tree, level, FREE)
            n_changes = settle(terms, tree.trial)
            if n_changes > 0 or (is_spent and n_changes == 0):
                n_tasks = push(stack, n_tasks, tree.trial)
            if n_changes or is_spent:
                continue
        budget -= 1
        n_rows = records[record + N_PIVOTS]
        low = records[record + LOW]
        target = 3 * (level + 1) * stride
        if n_free or width > 1:
            rise = tree.rises[level]
            for column in range(width):
                source = target if column else target - 3 * stride
                rise += _pivot(
                    tree.inverse,
                    tree.rows,
                    n_rows + column,
                    place + column,
                    levels,
                    source,
                    target,
                    low,
                    high,
                    stride,
                )
        if start.rss + rise * sure < goal.limits[top]:
            _write_child(terms, tree, level, IN)
            consider(
                unit_factor,
                terms,
                goal,
                tree.trial,
                start.rss + rise,
                rise * start.error,
                start.rank + start.n_columns - n_rows - width,
                copy,
            )
        if n_free:
            level, record = level + 1, record + _N_FIELDS
            records[record + LOW] = sort_free(
                tree, level, (level - 1) * stride + child + 1, n_free, low, high, has_blocks
            )
            records[record + N_FREE] = records[record + CHILD] = n_free
            records[record + TOP] = records[record + BOTTOM] = top
            records[record + N_KEPT], records[record + N_PIVOTS] = n_kept, n_rows + width
            tree.rises[level] = rise
    return n_tasks, budget
