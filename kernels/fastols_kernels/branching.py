"""Exact best subsets by branch and bound.

A *task* gives each term a role, and covers every subset that has its IN terms and any of its
FREE ones. It starts from the root, by Gram-Schmidt. If its free columns are ill-conditioned, it
splits on the worst term. With room for only a few
more terms, it may list them. Otherwise it is searched on V, the inverse of their cross-products.

There, dropping column j raises the RSS by b[j]² / V[j, j], so a node knows every child's RSS at
once. It sorts its free terms by that cost. Child i drops the i-th and keeps those before it, so
the largest subtrees have the worst bounds. A child needs just one row of its V, which is built
from the rows of its ancestors, as in a left-looking Cholesky. No matrix is copied or permuted.

A child that could gain from at most one more term is closed from the other side, by the same
steps on the cross-products. Cuts allow for V's rounding, and doubtful winners are fitted again.

A subset's *measure* is its count of terms or, under a criterion, its rank. Its score is its RSS
times `weights[rank]`, plus `weights[n_columns + 1 + rank]`.
"""

import math
from typing import NamedTuple

import numpy as np

from fastols_kernels.jit import inline, inner, kernel
from fastols_kernels.layout import Floats, Ints, aligned, round_up
from fastols_kernels.leaders import Leaders, offer
from fastols_kernels.primitives import LANES
from fastols_kernels.simd import (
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
from fastols_kernels.solve import ROUNDOFF
from fastols_kernels.subsets import (
    FREE,
    IN,
    OUT,
    PERFECT,
    Bytes,
    Copy,
    Root,
    Terms,
    copy_listed,
    dot,
    eliminate,
    evaluate,
    invert,
    list_columns,
    neighbours,
)

TIE = 1e-10  # scores this close, relatively, count as equal
_MANY_FREE = 64
_MOST_INFLATION = 1e10  # the sum of the free columns' VIFs

# Fields of a level's record: its free terms, the next child, the measures with all of them and
# with those before that child, the terms it keeps, its rows of V, and its first free vector.
_N_FREE, _CHILD, _TOP, _BOTTOM, _N_KEPT, _N_ROWS, _LOW = range(7)
_N_FIELDS = 8


class Goal(NamedTuple):
    """What a search has to beat."""

    leaders: Leaders
    weights: Floats
    by_size: bool
    limits: Floats  # per measure: the RSS that would get a subset in
    reach: Floats  # the greatest limit over each range of measures, a row for each top
    stride: int  # between those rows; 0 under a criterion, where limits only fall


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


def stack_margin(n_terms: int) -> int:
    """Give the room that a stack needs beyond its tasks, for a search that stops midway."""
    return (n_terms + 2) ** 2


@inner
def _renew_limits(goal: Goal, terms: Terms, changed: int) -> None:
    """Bring the limits up to date, for one size or, if `changed` is negative, for all."""
    n_measures = (terms.n_terms if goal.by_size else terms.n_columns) + 1
    is_one = goal.by_size and changed >= 0
    for measure in range(changed if is_one else 0, changed + 1 if is_one else n_measures):
        limit = goal.leaders.scores[measure * goal.leaders.n_best if goal.by_size else 0]
        if not goal.by_size:
            limit = (limit - goal.weights[n_measures + measure]) / goal.weights[measure]
        is_wanted = terms.min_size <= measure <= terms.max_size or not goal.by_size
        limit *= 1 - TIE
        goal.limits[measure] = limit if is_wanted and limit > PERFECT else -1.0
    # Row `top` of the reach is the row before it, raised to the limit at `top`.
    for top in range(max(changed, 0), n_measures if goal.by_size else 0):
        row, limit = top * goal.stride, goal.limits[top]
        for at in range(0, top + 1, LANES):
            before = where(
                first_lanes(top - at), load(goal.reach, max(row - goal.stride, 0) + at), -1.0
            )
            store(goal.reach, row + at, maximum(before, limit))
    most = -1.0
    for bottom in range(-1 if goal.by_size else n_measures - 1, -1, -1):
        most = goal.reach[bottom] = max(most, goal.limits[bottom])


@inline
def _reach(goal: Goal, bottom: int, top: int) -> float:
    return goal.reach[top * goal.stride + bottom]


@inner
def _consider(
    root: Root,
    terms: Terms,
    goal: Goal,
    members: Bytes,
    rss: float,
    doubt: float,
    rank: int,
    copy: Copy,
) -> None:
    """Offer a subset if it is allowed, after fitting it again if its RSS is in doubt."""
    size = 0
    for term in range(terms.n_terms):
        size += members[term]
    for need in range(terms.n_needs):
        if members[terms.needs[2 * need]] > members[terms.needs[2 * need + 1]]:
            return
    if not terms.min_size <= size <= terms.max_size:
        return
    if not doubt <= TIE * rss:
        rss, rank, _ = evaluate(root, terms, members, copy)
    score = max(rss, PERFECT)
    if not goal.by_size:
        score = score * goal.weights[rank] + goal.weights[terms.n_columns + 1 + rank]
    if offer(goal.leaders, size if goal.by_size else 0, score, members, terms.n_terms):
        _renew_limits(goal, terms, size)


@inner
def _settle(terms: Terms, roles: Bytes) -> int:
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
            tree.term_at[
                tree.orders[above * tree.stride + tree.records[above * _N_FIELDS + _CHILD]]
            ]
        ] = OUT
    for index in range(
        tree.records[level * _N_FIELDS + _CHILD] + 1, tree.records[level * _N_FIELDS + _N_FREE]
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
def _sort_free(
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
        own, even, odd = load(keys, part * LANES), splat(0.0), splat(0.0)
        for pair in range(n_free // 2):
            even = where(own < keys[orders[source + 2 * pair]], even + 1.0, even)
            odd = where(own < keys[orders[source + 2 * pair + 1]], odd + 1.0, odd)
        if n_free % 2:
            odd = where(own < keys[orders[source + n_free - 1]], odd + 1.0, odd)
        store(keys, stride + part * LANES, even + odd)
    lowest = stride
    for index in range(n_free):
        place = orders[source + index]
        orders[level * stride + int(keys[stride + place])] = place
        lowest = min(lowest, place)
    return lowest // LANES


@inner
def _close(
    root: Root,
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
        for index in range(tree.records[above * _N_FIELDS + _CHILD]):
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
    bottom = tree.records[record + _BOTTOM]
    if rss - doubt < goal.limits[bottom]:
        _write_child(terms, tree, level, OUT)
        _consider(root, terms, goal, tree.trial, rss, doubt, rank + count, copy)
    is_promising = first_lanes(0)
    for part in range(tree.records[record + _LOW], high):
        is_promising |= load(levels, gains + part * LANES) > rss - doubt - goal.limits[bottom + 1]
    for index in range(
        tree.records[record + _CHILD] + 1,
        tree.records[record + _N_FREE] if any_lane(is_promising) else 0,
    ):
        place = tree.orders[level * stride + index]
        if rss - levels[gains + place] - doubt < goal.limits[bottom + 1]:
            _write_child(terms, tree, level, OUT)
            tree.trial[tree.term_at[place]] = IN
            _consider(
                root,
                terms,
                goal,
                tree.trial,
                rss - levels[gains + place],
                doubt,
                rank + count + 1,
                copy,
            )


@inner
def _push(stack: Bytes, n_tasks: int, roles: Bytes) -> int:
    for term in range(stack.shape[1]):
        stack[n_tasks, term] = roles[term]
    return n_tasks + 1


@inner
def _split(stack: Bytes, n_tasks: int, roles: Bytes, term: int) -> int:
    """Push a task with the term, and one without it."""
    for role in (IN, OUT):
        roles[term] = role
        n_tasks = _push(stack, n_tasks, roles)
    return n_tasks


@inner
def _try_each(root: Root, terms: Terms, goal: Goal, tree: Tree, copy: Copy) -> None:
    """Finish a task that has room for one more term."""
    members, is_free, rss, ranks = tree.trial, tree.roles, tree.rises, tree.forward_rss
    for term in range(terms.n_terms):
        members[term], is_free[term] = is_free[term] == IN, is_free[term] == FREE
    _consider(root, terms, goal, members, 0.0, math.inf, 0, copy)
    neighbours(root, terms, members, is_free, copy, rss, ranks)
    for term in range(terms.n_terms):
        if (
            is_free[term]
            and rss[term] < goal.limits[terms.max_size if goal.by_size else int(ranks[term])]
        ):
            members[term] = IN
            _consider(root, terms, goal, members, rss[term], 0.0, int(ranks[term]), copy)
            members[term] = OUT


class _Start(NamedTuple):
    rss: float  # with every free term
    rank: int  # of the kept terms
    n_columns: int  # that are free
    error: float  # relative, in what V gives


@inner
def _descend(
    root: Root,
    terms: Terms,
    goal: Goal,
    tree: Tree,
    start: _Start,
    copy: Copy,
    stack: Bytes,
    n_tasks: int,
    budget: int,
) -> tuple[int, int]:
    """Search a prepared task. Once the budget of nodes is spent, push what is left as tasks."""
    stride, records, orders, levels = tree.stride, tree.records, tree.orders, tree.levels
    high, has_blocks = (start.n_columns + LANES - 1) // LANES, False
    for index in range(records[_N_FREE]):
        has_blocks |= tree.widths[orders[index]] != 1
    sure, room = 1 - start.error, len(stack) - (terms.n_terms + 2) ** 2 // 2
    level = 0
    while level >= 0:
        record = level * _N_FIELDS
        child = records[record + _CHILD] = records[record + _CHILD] - 1
        if child < 0:
            level -= 1
            continue
        place = orders[level * stride + child]
        width = tree.widths[place]
        measure = 1 if goal.by_size else width
        bottom = records[record + _BOTTOM] = records[record + _BOTTOM] - measure
        top, n_kept = records[record + _TOP] - measure, records[record + _N_KEPT] + child
        rise = tree.rises[level] + levels[(3 * level + 2) * stride + place]
        least = start.rss + rise * sure
        if not least < _reach(goal, bottom, top) or n_kept > terms.max_size:
            continue
        n_free = records[record + _N_FREE] - child - 1
        if (
            n_free > 2
            and not has_blocks
            and (n_kept + 2 > terms.max_size or not least < _reach(goal, bottom + 2, top))
        ):
            _close(
                root,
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
            n_changes = _settle(terms, tree.trial)
            if n_changes > 0 or (is_spent and n_changes == 0):
                n_tasks = _push(stack, n_tasks, tree.trial)
            if n_changes or is_spent:
                continue
        budget -= 1
        n_rows = records[record + _N_ROWS]
        low = records[record + _LOW]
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
            _consider(
                root,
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
            records[record + _LOW] = _sort_free(
                tree, level, (level - 1) * stride + child + 1, n_free, low, high, has_blocks
            )
            records[record + _N_FREE] = records[record + _CHILD] = n_free
            records[record + _TOP] = records[record + _BOTTOM] = top
            records[record + _N_KEPT], records[record + _N_ROWS] = n_kept, n_rows + width
            tree.rises[level] = rise
    return n_tasks, budget


@inner
def _plant(terms: Terms, tree: Tree, first: int, stop: int, copy: Copy) -> int:
    """Fill the tree's first level from the factor of the slots `first:stop`. Count its terms."""
    stride, n_columns = tree.stride, stop - first
    # Placing the costliest first makes deep nodes' free columns share the last few vectors.
    slot, n_free, spare = first, 0, (terms.n_terms + 1) * stride
    for term in range(terms.n_terms):
        if tree.roles[term] == FREE:
            cost, index = tree.keys[slot] ** 2 / tree.keys[stride + slot], n_free
            while index and tree.rises[index - 1] < cost:
                tree.rises[index], tree.orders[spare + index] = (
                    tree.rises[index - 1],
                    tree.orders[spare + index - 1],
                )
                tree.sequence[index] = tree.sequence[index - 1]
                index -= 1
            tree.rises[index], tree.orders[spare + index], tree.sequence[index] = cost, term, slot
            slot, n_free = slot + terms.bounds[term + 1] - terms.bounds[term], n_free + 1
    place, slots = 0, copy.listed
    for index in range(n_free):
        term = tree.orders[spare + index]
        tree.orders[spare + index], tree.term_at[place] = place, term
        tree.widths[place] = terms.bounds[term + 1] - terms.bounds[term]
        for column in range(tree.widths[place]):
            slots[place], place = tree.sequence[index] + column, place + 1
    for row in range(first, stop):  # the factor's columns become rows, to multiply as vectors
        for column in range(first, stop + 1):
            tree.rows[column * stride + row] = copy.factor[row * stride + column]
    low, end = first & -LANES, (stop + LANES - 1) & -LANES
    for column in range(first, stop + 1):
        for row in range(low, end):
            if not first <= row < stop:
                tree.rows[column * stride + row] = 0.0
    for place in range(n_columns):
        own = slots[place] * stride + low
        for other in range(place + 1):
            theirs = slots[other] * stride + low
            tree.inverse[place * stride + other] = tree.inverse[other * stride + place] = dot(
                copy.inverse, own, theirs, end - low
            )
            tree.products[place * stride + other] = tree.products[other * stride + place] = dot(
                tree.rows, own, theirs, end - low
            )
        for levels, diagonal, entry in (
            (tree.levels, tree.inverse[place * stride + place], tree.keys[slots[place]]),
            (
                tree.forward_levels,
                tree.products[place * stride + place],
                dot(tree.rows, own, stop * stride + low, end - low),
            ),
        ):
            levels[place] = diagonal
            levels[stride + place] = entry
            levels[2 * stride + place] = entry * entry / diagonal
    tree.rises[0], tree.sequence[0] = 0.0, 0
    tree.records[_LOW] = _sort_free(
        tree, 0, spare, n_free, 0, (n_columns + LANES - 1) // LANES, True
    )
    return n_free


@inner
def _worst_term(terms: Terms, tree: Tree, first: int, stop: int, copy: Copy) -> tuple[int, float]:
    """Invert the free slots. Give the term with the greatest VIF, and the sum of the VIFs."""
    invert(first, stop, copy)
    slot, stride, worst, most, inflation = first, copy.stride, -1, -1.0, 0.0
    for term in range(terms.n_terms):
        for _ in range(
            terms.bounds[term], terms.bounds[term + 1] if tree.roles[term] == FREE else 0
        ):
            tree.keys[slot] = copy.inverse[slot * stride + stop]
            copy.inverse[slot * stride + stop] = 0.0
            own = dot(copy.inverse, slot * stride, slot * stride, stride)
            tree.keys[stride + slot] = own = own if own > 0.0 else math.inf
            if own > most:
                worst, most = term, own
            slot, inflation = slot + 1, inflation + own
    return worst, inflation


@inner
def search(
    root: Root,
    terms: Terms,
    goal: Goal,
    tree: Tree,
    copy: Copy,
    stack: Bytes,
    n_tasks: int,
    budget: int,
) -> int:
    """Work through a stack of tasks until the budget of nodes is spent, and count those left."""
    roles, pitch = tree.roles, root.pitch
    _renew_limits(goal, terms, -1)
    while n_tasks and budget > 0 and n_tasks < len(stack) - (terms.n_terms + 2) ** 2 // 2:
        n_tasks, n_kept, n_free = n_tasks - 1, 0, 0
        for term in range(terms.n_terms):
            roles[term] = stack[n_tasks, term]
        if _settle(terms, roles) < 0:
            continue
        for term in range(terms.n_terms):
            n_kept += roles[term] == IN
        for term in range(terms.n_terms):
            if roles[term] == FREE and n_kept >= terms.max_size:
                roles[term] = OUT
            n_free += roles[term] == FREE
            tree.trial[term] = min(roles[term], IN)
        if n_free and n_kept + 1 == terms.max_size:
            _try_each(root, terms, goal, tree, copy)
            budget -= 1 + terms.max_size * terms.n_columns * pitch // 1000
            continue
        if n_free > _MANY_FREE and n_kept + 3 >= terms.max_size:  # listing them beats inverting
            term = 0
            while roles[term] != FREE:
                term += 1
            n_tasks = _split(stack, n_tasks, roles, term)
            continue
        first = list_columns(terms, roles, IN, 0, copy.listed)
        stop = list_columns(terms, roles, FREE, first, copy.listed)
        budget -= 1 + stop * stop * pitch // 1000
        copy_listed(root, terms.n_columns, stop, copy)
        rank = eliminate(0, first, stop, pitch, copy)
        tree.forward_rss[0] = dot(copy.columns, stop * pitch, stop * pitch, pitch)
        free_rank = eliminate(first, stop, stop, pitch, copy)
        rss = dot(copy.columns, stop * pitch, stop * pitch, pitch)
        bottom, top = (n_kept, n_kept + n_free) if goal.by_size else (rank, rank + free_rank)
        if n_kept > terms.max_size or not rss < _reach(goal, bottom, top):
            continue
        worst, inflation = _worst_term(terms, tree, first, stop, copy)
        if not inflation <= _MOST_INFLATION:
            n_tasks = _split(stack, n_tasks, roles, worst)
            continue
        records = tree.records
        records[_N_FREE] = records[_CHILD] = _plant(terms, tree, first, stop, copy)
        records[_TOP] = records[_BOTTOM] = top
        records[_N_KEPT], records[_N_ROWS] = n_kept, 0
        _consider(root, terms, goal, tree.trial, rss, 0.0, rank + free_rank, copy)
        start = _Start(rss, rank, stop - first, 8 * ROUNDOFF * (stop - first) * inflation)
        n_tasks, budget = _descend(root, terms, goal, tree, start, copy, stack, n_tasks, budget)
    return n_tasks


@kernel
def search_models(
    roots: Floats,
    noises: Floats,
    terms: Terms,
    goals: Goal,
    tree: Tree,
    copy: Copy,
    tasks: Bytes,
    budget: int,
    stack: Bytes,
    n_left: Ints,
) -> None:
    """Search each model from the same tasks. The stack ends with those that the last one left."""
    leaders = goals.leaders
    for model in range(len(roots)):
        for task in range(len(tasks)):
            _push(stack, task, tasks[task])
        own = Leaders(
            leaders.scores[model], leaders.slots[model], leaders.members[model], leaders.n_best
        )
        goal = Goal(
            own, goals.weights[model], goals.by_size, goals.limits, goals.reach, goals.stride
        )
        root = Root(roots[model], noises[model], roots.shape[1] // (terms.n_columns + 1))
        n_left[model] = search(root, terms, goal, tree, copy, stack, len(tasks), budget)
