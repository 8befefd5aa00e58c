"""What a search for the best subsets has to beat.

A subset's *measure* is its count of terms or, under a criterion, its rank. Its score is its RSS
times `weights[rank]`, plus `weights[n_columns + 1 + rank]`.
"""

from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import Floats
from fastols_kernels.selection.leaders import Leaders, offer
from fastols_kernels.selection.subsets import PERFECT, Bytes, Copy, Terms, UnitFactor, evaluate
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import first_lanes, load, maximum, store, where

TIE = 1e-10  # scores this close, relatively, count as equal


class Goal(NamedTuple):
    """What a search has to beat."""

    leaders: Leaders
    weights: Floats
    by_size: bool
    limits: Floats  # per measure: the RSS that would get a subset in
    reach: Floats  # the greatest limit over each range of measures, a row for each top
    stride: int  # between those rows; 0 under a criterion, where limits only fall


@inner
def renew_limits(goal: Goal, terms: Terms, changed: int) -> None:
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
def reach_between(goal: Goal, bottom: int, top: int) -> float:
    """Give the greatest limit over a range of measures."""
    return goal.reach[top * goal.stride + bottom]


@inner
def consider(
    unit_factor: UnitFactor,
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
        rss, rank, _ = evaluate(unit_factor, terms, members, copy)
    score = max(rss, PERFECT)
    if not goal.by_size:
        score = score * goal.weights[rank] + goal.weights[terms.n_columns + 1 + rank]
    if offer(goal.leaders, size if goal.by_size else 0, score, members, terms.n_terms):
        renew_limits(goal, terms, size)
