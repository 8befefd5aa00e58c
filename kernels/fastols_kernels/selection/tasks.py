"""Exact best subsets, as a stack of tasks.

A *task* gives each term a role, and covers every subset that has its IN terms and any of its
FREE ones. It starts from the unit factor, by Gram-Schmidt. If its free columns are
ill-conditioned, it splits on the worst term. With room for only a few more terms, it may list them.
Otherwise it goes to branch and bound.
"""

import math

from fastols_kernels.compiler.jit import inner, kernel
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.linear.solve import ROUNDOFF
from fastols_kernels.selection.branching import (
    BOTTOM,
    CHILD,
    LOW,
    N_FREE,
    N_KEPT,
    N_PIVOTS,
    TOP,
    Start,
    Tree,
    descend,
    push,
    settle,
    sort_free,
    stack_room,
)
from fastols_kernels.selection.goals import Goal, consider, reach_between, renew_limits
from fastols_kernels.selection.leaders import Leaders
from fastols_kernels.selection.subsets import (
    FREE,
    IN,
    OUT,
    Bytes,
    Copy,
    Terms,
    UnitFactor,
    copy_listed,
    dot,
    eliminate,
    invert,
    list_columns,
    neighbours,
)
from fastols_kernels.simd.primitives import LANES

_MANY_FREE = 64
_MOST_INFLATION = 1e10  # the sum of the free columns' VIFs


@inner
def _split(stack: Bytes, n_tasks: int, roles: Bytes, term: int) -> int:
    """Push a task with the term, and one without it."""
    for role in (IN, OUT):
        roles[term] = role
        n_tasks = push(stack, n_tasks, roles)
    return n_tasks


@inner
def _try_each(unit_factor: UnitFactor, terms: Terms, goal: Goal, tree: Tree, copy: Copy) -> None:
    """Finish a task that has room for one more term."""
    members, is_free, rss, ranks = tree.trial, tree.roles, tree.rises, tree.forward_rss
    for term in range(terms.n_terms):
        members[term], is_free[term] = is_free[term] == IN, is_free[term] == FREE
    consider(unit_factor, terms, goal, members, 0.0, math.inf, 0, copy)
    neighbours(unit_factor, terms, members, is_free, copy, rss, ranks)
    for term in range(terms.n_terms):
        if (
            is_free[term]
            and rss[term] < goal.limits[terms.max_size if goal.by_size else int(ranks[term])]
        ):
            members[term] = IN
            consider(unit_factor, terms, goal, members, rss[term], 0.0, int(ranks[term]), copy)
            members[term] = OUT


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
        start = slots[place] * stride + low
        for other in range(place + 1):
            theirs = slots[other] * stride + low
            tree.inverse[place * stride + other] = tree.inverse[other * stride + place] = dot(
                copy.inverse, start, theirs, end - low
            )
            tree.products[place * stride + other] = tree.products[other * stride + place] = dot(
                tree.rows, start, theirs, end - low
            )
        for levels, diagonal, entry in (
            (tree.levels, tree.inverse[place * stride + place], tree.keys[slots[place]]),
            (
                tree.forward_levels,
                tree.products[place * stride + place],
                dot(tree.rows, start, stop * stride + low, end - low),
            ),
        ):
            levels[place] = diagonal
            levels[stride + place] = entry
            levels[2 * stride + place] = entry * entry / diagonal
    tree.rises[0], tree.sequence[0] = 0.0, 0
    tree.records[LOW] = sort_free(tree, 0, spare, n_free, 0, (n_columns + LANES - 1) // LANES, True)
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
            variance = dot(copy.inverse, slot * stride, slot * stride, stride)
            tree.keys[stride + slot] = variance = variance if variance > 0.0 else math.inf
            if variance > most:
                worst, most = term, variance
            slot, inflation = slot + 1, inflation + variance
    return worst, inflation


@inner
def search(
    unit_factor: UnitFactor,
    terms: Terms,
    goal: Goal,
    tree: Tree,
    copy: Copy,
    stack: Bytes,
    n_tasks: int,
    budget: int,
) -> int:
    """Work through a stack of tasks until the budget of nodes is spent, and count those left."""
    roles, pitch = tree.roles, unit_factor.pitch
    renew_limits(goal, terms, -1)
    while n_tasks and budget > 0 and n_tasks < stack_room(stack, terms):
        n_tasks, n_kept, n_free = n_tasks - 1, 0, 0
        for term in range(terms.n_terms):
            roles[term] = stack[n_tasks, term]
        if settle(terms, roles) < 0:
            continue
        for term in range(terms.n_terms):
            n_kept += roles[term] == IN
        for term in range(terms.n_terms):
            if roles[term] == FREE and n_kept >= terms.max_size:
                roles[term] = OUT
            n_free += roles[term] == FREE
            tree.trial[term] = min(roles[term], IN)
        if n_free and n_kept + 1 == terms.max_size:
            _try_each(unit_factor, terms, goal, tree, copy)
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
        copy_listed(unit_factor, terms.n_columns, stop, copy)
        rank = eliminate(0, first, stop, pitch, copy)
        tree.forward_rss[0] = dot(copy.columns, stop * pitch, stop * pitch, pitch)
        free_rank = eliminate(first, stop, stop, pitch, copy)
        rss = dot(copy.columns, stop * pitch, stop * pitch, pitch)
        bottom, top = (n_kept, n_kept + n_free) if goal.by_size else (rank, rank + free_rank)
        if n_kept > terms.max_size or not rss < reach_between(goal, bottom, top):
            continue
        worst, inflation = _worst_term(terms, tree, first, stop, copy)
        if not inflation <= _MOST_INFLATION:
            n_tasks = _split(stack, n_tasks, roles, worst)
            continue
        records = tree.records
        records[N_FREE] = records[CHILD] = _plant(terms, tree, first, stop, copy)
        records[TOP] = records[BOTTOM] = top
        records[N_KEPT], records[N_PIVOTS] = n_kept, 0
        consider(unit_factor, terms, goal, tree.trial, rss, 0.0, rank + free_rank, copy)
        start = Start(rss, rank, stop - first, 8 * ROUNDOFF * (stop - first) * inflation)
        n_tasks, budget = descend(
            unit_factor, terms, goal, tree, start, copy, stack, n_tasks, budget
        )
    return n_tasks


@kernel
def search_models(
    unit_factors: Floats,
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
    for model in range(len(unit_factors)):
        for task in range(len(tasks)):
            push(stack, task, tasks[task])
        model_leaders = Leaders(
            leaders.scores[model], leaders.slots[model], leaders.members[model], leaders.n_best
        )
        goal = Goal(
            model_leaders,
            goals.weights[model],
            goals.by_size,
            goals.limits,
            goals.reach,
            goals.stride,
        )
        unit_factor = UnitFactor(
            unit_factors[model], noises[model], unit_factors.shape[1] // (terms.n_columns + 1)
        )
        n_left[model] = search(unit_factor, terms, goal, tree, copy, stack, len(tasks), budget)
