"""Visiting every subset, at a constant amortised cost for each.

Terms are decided in order, on the triangle of the columns that are left. Taking a column in
discards its row. Leaving it out rotates its row into the others. Half of all the work is on the
last term, a quarter on the one before, and so on. The lanes take every choice of the first terms.

A subset's score is its RSS times `growth` to the power of its rank. Its weight is its score over
the best, to the power of minus half the rows: the exponential of minus half its criterion.
No later choice lowers the RSS or the rank, so a branch whose score is already negligible is only
counted.
"""

import math
from typing import NamedTuple

import numpy as np

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import Floats, Ints, aligned
from fastols_kernels.selection.leaders import Leaders, offer
from fastols_kernels.selection.subsets import (
    PERFECT,
    Bytes,
    Copy,
    Terms,
    UnitFactor,
    copy_listed,
    dot,
    eliminate,
)
from fastols_kernels.simd.elementary import exp, log
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Mask,
    Vector,
    any_lane,
    first_lanes,
    lane_of,
    load,
    maximum,
    minimum,
    multiply_add,
    splat,
    sqrt,
    store,
    total,
    where,
)

LANE_TERMS = LANES.bit_length() - 1
_NEGLIGIBLE = 60.0  # a weight below the exponential of minus this adds nothing

# Fields of a model's constants, and of its results. A weight for each term follows the results.
HALF_ROWS, GROWTH, MOST_RANK = range(3)
N_SUBSETS, BEST_SCORE, WEIGHT, TERM_WEIGHTS = range(4)
# The vectors of a level.
_RSS, _PENALTY, _RANK, _SIZE, _CHOSEN = range(5)
_N_FIELDS = 5


class Enumerator(NamedTuple):
    """The order of the terms, and scratch. A size of NaN marks a subset that is not allowed."""

    order: Ints  # forced terms, then those of the lanes, of the task, and of its loop
    n_forced: int
    n_looped: int
    checks: Ints  # pairs of levels, as in `Terms.needs`, sorted by the later of each pair
    check_bounds: Ints
    starts: Ints  # per level: its first column
    sources: Ints  # per level: where its triangle is
    triangles: Floats
    levels: Floats
    sums: Floats
    members: Bytes


def new_enumerator(terms: Terms, order: Ints, n_forced: int, n_looped: int) -> Enumerator:
    """Allocate the scratch."""
    pairs = np.argsort(order)[terms.needs].reshape(-1, 2)
    pairs = pairs[np.argsort(pairs.max(axis=1), kind="stable")]
    check_bounds = np.searchsorted(pairs.max(axis=1), np.arange(terms.n_terms + 1))
    starts = np.concatenate([[0], np.cumsum(np.diff(terms.bounds)[order])])
    n_levels, side = terms.n_terms + 1, terms.n_columns + 1
    triangles, levels, sums = aligned(
        (n_levels * side + 1) * side * LANES, n_levels * _N_FIELDS * LANES, (n_levels + 1) * LANES
    )
    sources, members = np.zeros(n_levels, np.int64), np.zeros(n_levels, np.int8)
    return Enumerator(
        order,
        n_forced,
        n_looped,
        pairs.ravel(),
        check_bounds,
        starts,
        sources,
        triangles,
        levels,
        sums,
        members,
    )


@inline
def _rotate_in(
    values: Floats, source: int, target: int, column: int, side: int, leaving: Mask
) -> Vector:
    """Fold the leaving lanes' row into the rows below it, and give what it adds to the RSS."""
    spare = source + column * side * LANES
    for row in range(column + 1, side - 1):
        at = row * (side + 1) * LANES
        diagonal = load(values, source + at)
        extra = where(leaving, load(values, spare + row * LANES), 0.0)
        squares = multiply_add(diagonal, diagonal, extra * extra)
        turning, scale = squares > 1e-280, 1.0 / sqrt(squares)
        cosine, sine = where(turning, diagonal * scale, 1.0), where(turning, extra * scale, 0.0)
        store(values, target + at, multiply_add(cosine, diagonal, sine * extra))
        for other in range(row + 1, side):
            upper = load(values, source + (row * side + other) * LANES)
            lower = where(leaving, load(values, spare + other * LANES), 0.0)
            store(
                values,
                target + (row * side + other) * LANES,
                multiply_add(cosine, upper, sine * lower),
            )
            store(values, other * LANES, multiply_add(cosine, lower, -sine * upper))
        spare = 0
    left = where(leaving, load(values, spare + (side - 1) * LANES), 0.0)
    return left * left


@inline
def _decide(
    work: Enumerator, level: int, chosen: Mask, side: int, noise: float, growth: float
) -> None:
    values, levels, at = work.triangles, work.levels, level * _N_FIELDS * LANES
    source, rotated = work.sources[level], ((level + 1) * side + 1) * side * LANES
    rss = load(levels, at + _RSS * LANES)
    penalty = load(levels, at + _PENALTY * LANES)
    rank = load(levels, at + _RANK * LANES)
    for column in range(work.starts[level], work.starts[level + 1]):
        taken = chosen & (load(values, source + column * (side + 1) * LANES) > noise)
        penalty, rank = where(taken, penalty * growth, penalty), where(taken, rank + 1.0, rank)
        if any_lane(~taken):
            rss += _rotate_in(values, source, rotated, column, side, ~taken)
            source = rotated
    size = load(levels, at + _SIZE * LANES) + where(chosen, 1.0, 0.0)
    store(levels, at + _CHOSEN * LANES, where(chosen, 1.0, 0.0))
    for check in range(work.check_bounds[level], work.check_bounds[level + 1]):
        higher = load(levels, (work.checks[2 * check] * _N_FIELDS + _CHOSEN) * LANES)
        lower = load(levels, (work.checks[2 * check + 1] * _N_FIELDS + _CHOSEN) * LANES)
        size = where(higher > lower, math.nan, size)
    at += _N_FIELDS * LANES
    store(levels, at + _RSS * LANES, rss)
    store(levels, at + _PENALTY * LANES, penalty)
    store(levels, at + _RANK * LANES, rank)
    store(levels, at + _SIZE * LANES, size)
    work.sources[level + 1] = source


@inline
def _last_four(work: Enumerator, terms: Terms, side: int, noise: float, growth: float) -> Vector:
    """Score the four choices of the last two columns at once, and give the least.

    The least is zero where one is aliased, so that the four are then taken one by one.
    """
    level = terms.n_terms - 2
    at, row = level * _N_FIELDS * LANES, work.sources[level] + (side - 3) * (side + 1) * LANES
    values, below = work.triangles, row + (side + 1) * LANES
    first = load(values, row)
    shared = load(values, row + LANES)
    first_effect = load(values, row + 2 * LANES)
    second, second_effect = load(values, below), load(values, below + LANES)
    crossed = first_effect * second - second_effect * shared
    both = load(work.levels, at + _RSS * LANES)
    first_alone = multiply_add(second_effect, second_effect, both)
    second_alone = both + crossed * crossed / multiply_add(shared, shared, second * second)
    neither = multiply_add(first_effect, first_effect, first_alone)
    least = minimum(neither, growth * minimum(minimum(first_alone, second_alone), growth * both))
    least = where(
        (first > noise) & (second > noise), least * load(work.levels, at + _PENALTY * LANES), 0.0
    )
    return least


@inline
def _count_allowed(work: Enumerator, terms: Terms, level: int) -> Vector:
    """Count the choices of the terms from a level on that give an allowed size."""
    size, count = load(work.levels, (level * _N_FIELDS + _SIZE) * LANES), splat(0.0)
    n_left = terms.n_terms - level
    if not any_lane((size < terms.min_size) | (size > terms.max_size - n_left)):
        return where(size >= 0.0, float(1 << n_left), 0.0)
    n_ways = 1.0
    for more in range(n_left + 1):
        count += where(
            (size >= terms.min_size - more) & (size <= terms.max_size - more), n_ways, 0.0
        )
        n_ways = n_ways * (n_left - more) / (more + 1)
    return count


@inner
def _weigh(
    work: Enumerator, n_terms: int, score: Vector, best: float, half_rows: float, leaders: Leaders
) -> float:
    """Offer and weigh a vector of subsets, and give the best score so far."""
    for lane in range(LANES if any_lane(score < leaders.scores[0]) else 0):
        lane_score = lane_of(score, lane)
        for level in range(n_terms):
            work.members[work.order[level]] = work.levels[
                (level * _N_FIELDS + _CHOSEN) * LANES + lane
            ]
        offer(leaders, 0, lane_score, work.members, n_terms)
        if lane_score < best:
            for level in range(n_terms + 1):
                store(
                    work.sums,
                    level * LANES,
                    load(work.sums, level * LANES) * (lane_score / best) ** half_rows,
                )
            best = lane_score
    weight = where(score < math.inf, exp(-half_rows * log(score * (1 / best))), 0.0)
    for level in range(n_terms):
        chosen = load(work.levels, (level * _N_FIELDS + _CHOSEN) * LANES)
        store(
            work.sums, level * LANES, multiply_add(weight, chosen, load(work.sums, level * LANES))
        )
    store(work.sums, n_terms * LANES, load(work.sums, n_terms * LANES) + weight)
    return best


@inner
def _begin(unit_factor: UnitFactor, terms: Terms, work: Enumerator, copy: Copy) -> float:
    """Fill the first level, and give the size below which a pivot is rounding."""
    count, side, noise = terms.n_columns, terms.n_columns + 1, 0.0
    for level in range(terms.n_terms):
        for column in range(work.starts[level], work.starts[level + 1]):
            copy.listed[column] = terms.bounds[work.order[level]] + column - work.starts[level]
            noise += unit_factor.noise[column] ** 2
        store(work.sums, level * LANES, 0.0)
    store(work.sums, terms.n_terms * LANES, 0.0)
    copy_listed(unit_factor, count, count, copy)
    eliminate(0, count, count, unit_factor.pitch, copy)
    work.sources[0] = side * LANES
    for row in range(count):
        for column in range(row, side):
            store(
                work.triangles,
                ((row + 1) * side + column) * LANES,
                copy.factor[row * copy.stride + column],
            )
    store(
        work.levels,
        _RSS * LANES,
        dot(copy.columns, count * unit_factor.pitch, count * unit_factor.pitch, unit_factor.pitch),
    )
    store(work.levels, _PENALTY * LANES, 1.0)
    store(work.levels, _RANK * LANES, 0.0)
    n_lanes = 1 << min(LANE_TERMS, terms.n_terms - work.n_forced)
    store(work.levels, _SIZE * LANES, where(first_lanes(n_lanes), 0.0, math.nan))
    return math.sqrt(noise)


@kernel
def enumerate_subsets(
    unit_factors: Floats,
    noises: Floats,
    constants: Floats,
    terms: Terms,
    owners: Ints,
    choices: Ints,
    work: Enumerator,
    copy: Copy,
    all_leaders: Leaders,
    results: Floats,
) -> None:
    """Run each task: a model, and a bit for each term between the lanes' and the loop's.

    A task's results come with the best score so far.
    """
    n_terms, side = terms.n_terms, terms.n_columns + 1
    end = n_terms * _N_FIELDS * LANES
    # If the last two terms are plain columns with no rules, four subsets are scored at once.
    quick_level = n_terms - 2
    if (
        work.n_looped < 2
        or work.starts[quick_level] != side - 3
        or work.check_bounds[quick_level] < terms.n_needs
    ):
        quick_level = -1
    free_level = n_terms - work.n_looped  # from here on, no term has a rule
    while work.check_bounds[free_level] < terms.n_needs:
        free_level += 1
    for task in range(len(owners)):
        model = owners[task]
        unit_factor = UnitFactor(unit_factors[model], noises[model], unit_factors.shape[1] // side)
        leaders = Leaders(
            all_leaders.scores[task],
            all_leaders.slots[task],
            all_leaders.members[task],
            all_leaders.n_best,
        )
        half_rows = constants[model, HALF_ROWS]
        growth = constants[model, GROWTH]
        most_rank = constants[model, MOST_RANK]
        noise, margin = _begin(unit_factor, terms, work, copy), math.exp(_NEGLIGIBLE / half_rows)
        best, count, first = results[task, BEST_SCORE], splat(0.0), 0
        limit = max(best * margin, leaders.scores[0])
        leaf = 0
        while leaf < 1 << work.n_looped:
            left_out, n_passed = choices[task] << work.n_looped | leaf, 0
            if leaf:
                first = n_terms - 1
                while not leaf >> (n_terms - 1 - first) & 1:
                    first -= 1
            for level in range(first, n_terms):
                if level >= free_level and (level > first or not leaf):  # a whole branch begins
                    at = level * _N_FIELDS * LANES
                    least = load(work.levels, at + _RSS * LANES)
                    least *= load(work.levels, at + _PENALTY * LANES)
                    if level == quick_level:
                        least = _last_four(work, terms, side, noise, growth)
                    if not any_lane(least < limit):
                        count += _count_allowed(work, terms, level)
                        n_passed = 1 << n_terms - level
                        break
                is_out = level >= work.n_forced and left_out >> (n_terms - 1 - level) & 1
                chosen = first_lanes(0 if is_out else LANES)
                if not leaf and 0 <= level - work.n_forced < LANE_TERMS:
                    for lane in range(LANES):
                        work.sums[(n_terms + 1) * LANES + lane] = (
                            lane >> (level - work.n_forced) & 1
                        )
                    chosen = load(work.sums, (n_terms + 1) * LANES) > 0.0
                _decide(work, level, chosen, side, noise, growth)
            leaf += max(n_passed, 1)
            if n_passed:
                continue
            size = load(work.levels, end + _SIZE * LANES)
            is_allowed = (size >= terms.min_size) & (size <= terms.max_size)
            count += where(is_allowed, 1.0, 0.0)
            score = maximum(load(work.levels, end + _RSS * LANES), PERFECT) * load(
                work.levels, end + _PENALTY * LANES
            )
            score = where(
                is_allowed & (load(work.levels, end + _RANK * LANES) <= most_rank), score, math.inf
            )
            if any_lane(score < limit):
                best = _weigh(work, n_terms, score, best, half_rows, leaders)
                limit = max(best * margin, leaders.scores[0])
        results[task, N_SUBSETS], results[task, BEST_SCORE] = lane_of(total(count), 0), best
        for level in range(n_terms + 1):
            place = TERM_WEIGHTS + work.order[level] if level < n_terms else WEIGHT
            results[task, place] = lane_of(total(load(work.sums, level * LANES)), 0)
