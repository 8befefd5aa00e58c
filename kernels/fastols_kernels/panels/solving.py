"""Solves D'WD a = D'Wx for the effects `a` of each column x, where D holds the dummies.

Effect 0 has the most levels, and is eliminated exactly. What is left for the *other* levels, its
Schur complement, is solved by conjugate gradients, a column in each lane. The levels' weights
precondition well-connected data. Badly connected data needs more: each pair of effects forms a
graph's Laplacian, and the inverses of their approximate factors are added up (additive Schwarz).

Scratch vectors leave effect 0 out, so they begin at level `starts[1, 0]`.
"""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.linear.regroup import Codes
from fastols_kernels.panels import elimination
from fastols_kernels.panels.elimination import CAPACITY, N_DRAWS, N_EDGES, N_PIVOTS, Factor, Graph
from fastols_kernels.panels.rows import add_to
from fastols_kernels.simd.memory import address_of, prefetch
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Mask,
    Vector,
    any_lane,
    first_lanes,
    is_finite,
    load,
    maximum,
    minimum,
    multiply_add,
    splat,
    sqrt,
    store,
    unit_scale,
    where,
)

LINKS_AHEAD = 24  # whose levels are prefetched. A row of partners has so many spare places
SOLVED, WAITING, LACKS_ROOM = range(3)
_SCALE, _ERROR, _LEAST, _ALLOWED, _IS_ACTIVE, STATE_SIZE = range(0, 6 * LANES, LANES)

# Squared errors, as shares of a column's squared norm.
_WANTED = 2.0**-84
_ACCEPTED = 1e-20  # if rounding allows no better
_DIVERGING = 1e4  # times the least error so far
_SLOWEST_RATE, _TRIAL_STEPS = 0.3, 6  # at which the weights are still the quicker preconditioner
_FEW_LEVELS = 32  # however badly so few are connected, they cost only as many steps


class System(NamedTuple):
    """The matrix D'WD, with a block for each group.

    The pairs of effects come as (0, 1), (0, 2), ..., (1, 2), ... For each, a row of `bounds`,
    `partners` and `shared` holds the links of the earlier effect's levels.
    """

    starts: Ints  # (effects, groups + 1): the first level of each effect in each group
    weights: Floats  # of each level; 0 if it has no rows
    pairs: Ints
    bounds: Ints
    partners: Codes
    shared: Floats


class Panel(NamedTuple):
    """LANES columns. The first two have a vector for each level, and the rest for each group."""

    sums: Floats
    estimates: Floats  # those of the other levels are also the first guess
    sizes: Floats  # the weighted sum of a column's magnitudes
    norms: Floats  # about its norm
    failures: Floats  # 1 where a column has not converged, else 0


class Vectors(NamedTuple):
    """Scratch, with a vector for each of the other levels."""

    residual: Floats
    direction: Floats
    product: Floats
    spare: Floats
    shares: Floats  # a row for each part of a product that threads share; else no rows
    state: Floats  # `STATE_SIZE` numbers that pass from step to step


class Method(NamedTuple):
    """How to precondition, and for how long to try."""

    is_factored: bool
    graph: Graph
    factor: Factor
    firsts: Ints  # the first pivot of each pair
    most_steps: int


@inline
def _look_ahead(values: Floats, level: int) -> None:
    prefetch(address_of(values, 0) + level * LANES * 8)


@inline
def _times(values: Floats, base: int, partners: Codes, shared: Floats, links: range) -> Vector:
    result = splat(0.0)
    for link in links:
        _look_ahead(values, partners[link + LINKS_AHEAD] - base)
        result = multiply_add(shared[link], load(values, (partners[link] - base) * LANES), result)
    return result


@inline
def _spread(
    value: Vector, base: int, partners: Codes, shared: Floats, links: range, out: Floats
) -> None:
    for link in links:
        _look_ahead(out, partners[link + LINKS_AHEAD] - base)
        add_to(out, partners[link] - base, shared[link], value)


@inline
def _links(bounds: Ints, owner: int) -> range:
    return range(bounds[owner], bounds[owner + 1])


@inline
def _explained(system: System, level: int, values: Floats, base: int) -> Vector:
    """Sum what the other levels' values give the rows of a level of effect 0."""
    result = splat(0.0)
    for pair in range(len(system.starts) - 1):
        links = _links(system.bounds[pair], level)
        result += _times(values, base, system.partners[pair], system.shared[pair], links)
    return result


@inline
def _scaled(sums: Floats, level: int, scale: Vector) -> Vector:
    return where(scale > 0.0, load(sums, level * LANES) * scale, 0.0)


@inner
def _multiply_share(
    system: System, group: int, sums: Floats, work: Vectors, step: int, share: int, out: Floats
) -> None:
    """Write what a share of effect 0's levels adds to the product. See `_multiply_rest`."""
    starts, base, scale = system.starts, system.starts[1, 0], load(work.state, _SCALE)
    for effect in range(1, len(starts)):
        for at in _places(system, effect, group):
            store(out, at, splat(0.0))
    first, count = starts[0, group], starts[0, group + 1] - starts[0, group]
    n_shares = max(len(work.shares), 1)
    for level in range(first + count * share // n_shares, first + count * (share + 1) // n_shares):
        if system.weights[level] > 0:
            value = -_explained(system, level, work.direction, base)
            if not step:
                value += _scaled(sums, level, scale)
            value *= 1.0 / system.weights[level]
            for pair in range(len(starts) - 1):
                links = _links(system.bounds[pair], level)
                _spread(value, base, system.partners[pair], system.shared[pair], links, out)


@inner
def _multiply_rest(system: System, group: int, sums: Floats, work: Vectors, step: int) -> None:
    """Finish the Schur complement times the direction. In step 0, take off the right side."""
    starts, base, scale = system.starts, system.starts[1, 0], load(work.state, _SCALE)
    values, out = work.direction, work.product
    for effect in range(1, len(starts)):
        for level in range(starts[effect, group], starts[effect, group + 1]):
            at = (level - base) * LANES
            value = splat(0.0) if len(work.shares) else load(out, at)
            for share in range(len(work.shares)):
                value += load(work.shares[share], at)
            value = multiply_add(system.weights[level], load(values, at), value)
            store(out, at, value if step else value - _scaled(sums, level, scale))
    for pair in range(len(starts) - 1, len(system.pairs)):
        effect, partners, shared = system.pairs[pair, 0], system.partners[pair], system.shared[pair]
        for level in range(starts[effect, group], starts[effect, group + 1]):
            links = _links(system.bounds[pair], level - starts[effect, 0])
            add_to(out, level - base, 1.0, _times(values, base, partners, shared, links))
            _spread(load(values, (level - base) * LANES), base, partners, shared, links, out)


@inline
def _has_few_levels(system: System, effect: int, group: int) -> bool:
    return system.starts[effect, group + 1] - system.starts[effect, group] <= _FEW_LEVELS


@inner
def _factor_pairs(system: System, group: int, graph: Graph, factor: Factor, firsts: Ints) -> bool:
    """Factor each pair's graph, and tell whether there was room. `firsts` bounds their pivots."""
    starts, base = system.starts, system.starts[1, 0]
    graph.counters[N_PIVOTS] = graph.counters[N_DRAWS] = firsts[0] = 0
    for pair in range(len(system.pairs)):
        effect, other = system.pairs[pair, 0], system.pairs[pair, 1]
        partners, shared = system.partners[pair], system.shared[pair]
        firsts[pair + 1], graph.counters[N_EDGES] = firsts[pair], 0
        if _has_few_levels(system, other, group) or (
            effect and _has_few_levels(system, effect, group)
        ):
            continue
        for side in (effect, other):
            if side:
                first, stop = starts[side, group] - base, starts[side, group + 1] - base
                elimination.add_vertices(graph, factor, first, stop)
        for level in range(starts[effect, group], starts[effect, group + 1]):
            size = 0
            for link in _links(system.bounds[pair], level - starts[effect, 0]):
                if effect:
                    elimination.add_edge(graph, level - base, partners[link] - base, shared[link])
                else:  # the level is eliminated at once, and its star lists vertices
                    graph.star_halves[size] = partners[link] - base
                    graph.star_weights[size] = shared[link]
                    size += 1
            elimination.order_star(graph, size)
            for place in range(size - 1):
                partner, weight = elimination.draw_partner(graph, place, size)
                if weight > 0:
                    star = graph.star_halves
                    elimination.add_edge(graph, star[place], star[partner], weight)
        firsts[pair + 1] = graph.counters[N_PIVOTS]
        if not elimination.eliminate_all(graph, factor, firsts[pair]):
            return False
    return True


@inner
def _precondition(
    system: System, group: int, factor: Factor, firsts: Ints, is_factored: bool, work: Vectors
) -> Vector:
    """Solve roughly for the residual, into `product`. Give the two's inner product."""
    starts, base = system.starts, system.starts[1, 0]
    for effect in range(1, len(starts)):
        is_diagonal = not is_factored or _has_few_levels(system, effect, group)
        for level in range(starts[effect, group], starts[effect, group + 1]):
            weight, at = system.weights[level], (level - base) * LANES
            reciprocal = 1.0 / weight if is_diagonal and weight > 0 else 0.0
            store(work.product, at, load(work.residual, at) * reciprocal)
    for pair in range(len(system.pairs) if is_factored else 0):
        # With one effect's signs turned, a pair's block is a Laplacian.
        turning = starts[system.pairs[pair, 1], 0] - base
        for pivot in range(firsts[pair], firsts[pair + 1]):
            vertex = factor.vertices[pivot]
            sign = 1.0 if vertex >= turning else -1.0
            store(work.spare, vertex * LANES, load(work.residual, vertex * LANES) * sign)
        elimination.substitute(factor, firsts[pair], firsts[pair + 1], work.spare)
        for pivot in range(firsts[pair], firsts[pair + 1]):
            vertex = factor.vertices[pivot]
            sign = 1.0 if vertex >= turning else -1.0
            add_to(work.product, vertex, sign, load(work.spare, vertex * LANES))
    return _inner_product(system, group, work.residual, work.product)


@inline
def _places(system: System, effect: int, group: int) -> range:
    """Give where an effect's levels lie in the scratch vectors."""
    starts, base = system.starts, system.starts[1, 0]
    first, stop = starts[effect, group] - base, starts[effect, group + 1] - base
    return range(first * LANES, stop * LANES, LANES)


@inner
def _inner_product(system: System, group: int, left: Floats, right: Floats) -> Vector:
    result = splat(0.0)
    for effect in range(1, len(system.starts)):
        for at in _places(system, effect, group):
            result = multiply_add(load(left, at), load(right, at), result)
    return result


@inner
def _begin(system: System, group: int, panel: Panel, work: Vectors) -> None:
    """Bring the first guess to units in which a column's norm is 1, and make it the direction."""
    scale, offset = load(work.state, _SCALE), system.starts[1, 0] * LANES
    for effect in range(1, len(system.starts)):
        for at in _places(system, effect, group):
            guess = load(panel.estimates, offset + at)
            store(work.direction, at, where(is_finite(guess), guess * scale, 0.0))
            store(panel.estimates, offset + at, load(work.direction, at))


@inner
def _move(system: System, group: int, panel: Panel, work: Vectors, step: int) -> Mask:
    """Use the product: move along the direction, or in step 0 take the first residual."""
    is_active, length = first_lanes(LANES), splat(0.0)
    if step:
        curvature = _inner_product(system, group, work.direction, work.product)
        is_active = (load(work.state, _IS_ACTIVE) > 0.0) & (curvature > 0.0)
        length = where(is_active, -load(work.state, _ERROR) / curvature, 0.0)
    for effect in range(1, len(system.starts)):
        for at in _places(system, effect, group):
            if step:
                level = system.starts[1, 0] + at // LANES
                add_to(panel.estimates, level, length, load(work.direction, at))
                add_to(work.residual, at // LANES, length, load(work.product, at))
            else:
                store(work.residual, at, load(work.product, at))
    return is_active


@inner
def _take_step(
    system: System, group: int, panel: Panel, method: Method, work: Vectors, step: int
) -> bool:
    """Take a step of conjugate gradients, and tell whether to take another."""
    state, is_active = work.state, _move(system, group, panel, work, step)
    error = _precondition(system, group, method.factor, method.firsts, method.is_factored, work)
    kept_share = error / load(state, _ERROR) if step else splat(0.0)
    least = minimum(error, load(state, _LEAST)) if step else error
    allowed = load(state, _ALLOWED) * _SLOWEST_RATE if step else error
    # In a singular system, rounding leaves a residual that no step can remove.
    is_active &= (error > _WANTED) & ((least > _ACCEPTED) | (error < _DIVERGING * least))
    is_slow = step >= _TRIAL_STEPS and any_lane(is_active & (least > allowed))
    if step == method.most_steps or (is_slow and not method.is_factored) or not any_lane(is_active):
        has_failed = (is_active | ~(error <= _ACCEPTED * _DIVERGING)) & (load(state, _SCALE) > 0.0)
        store(panel.failures, group * LANES, where(has_failed, 1.0, 0.0))
        return False
    store(state, _ERROR, error)
    store(state, _LEAST, least)
    store(state, _ALLOWED, allowed)
    store(state, _IS_ACTIVE, where(is_active, 1.0, 0.0))
    for effect in range(1, len(system.starts)):
        for at in _places(system, effect, group):
            value = multiply_add(kept_share, load(work.direction, at), load(work.product, at))
            store(work.direction, at, where(is_active, value, 0.0))
    return True


@inner
def _measure(system: System, group: int, panel: Panel) -> Vector:
    """Give about each column's norm, with no overflow. It is not finite if a value is not."""
    starts, total_weight = system.starts, 0.0
    for level in range(starts[0, group], starts[0, group + 1]):
        total_weight += system.weights[level]
    rough = load(panel.sizes, group * LANES) / math.sqrt(total_weight)
    scale, most = unit_scale(rough), splat(0.0)
    for effect in range(len(starts)):
        squares = splat(0.0)
        for level in range(starts[effect, group], starts[effect, group + 1]):
            if system.weights[level] > 0:
                value = load(panel.sums, level * LANES) * scale
                squares = multiply_add(value * (1.0 / system.weights[level]), value, squares)
        most = maximum(squares, most)
    return maximum(sqrt(most) / scale, rough)


@inner
def _finish(system: System, group: int, panel: Panel, scale: Vector) -> None:
    """Undo the scale, and solve for effect 0. A level with no rows gets NaN."""
    starts, unscale = system.starts, 1.0 / scale
    for effect in range(len(starts) - 1, -1, -1):
        for level in range(starts[effect, group], starts[effect, group + 1]):
            weight = system.weights[level]
            if effect:
                value = load(panel.estimates, level * LANES) * unscale
            else:
                value = load(panel.sums, level * LANES)
                value = (value - _explained(system, level, panel.estimates, 0)) / weight
            value = where(scale > 0.0, value, 0.0) if weight > 0 else splat(math.nan)
            store(panel.estimates, level * LANES, value)


@kernel
def multiply_share(
    system: System, group: int, sums: Floats, work: Vectors, step: int, share: int
) -> None:
    """Write one of `work.shares`, for a step that `solve_groups` is waiting on."""
    _multiply_share(system, group, sums, work, step, share, work.shares[share])


@kernel
def solve_groups(
    system: System, groups: Ints, panel: Panel, method: Method, work: Vectors, ready_step: int
) -> int:
    """Solve some groups, and give `SOLVED`, or `LACKS_ROOM` if the factor is too small.

    If `work` has shares, threads multiply for one large group. This then gives `WAITING` at each
    step, and is called again with the step whose shares are ready, which at first is -1.

    A column with an infinity gets estimates of zero, so that its rows still show the infinity.
    """
    graph, factor, has_others = method.graph, method.factor, len(system.starts) > 1
    graph.counters[CAPACITY] = len(factor.shares)
    for group in groups:
        if ready_step < 0:
            norm = _measure(system, group, panel)
            store(panel.norms, group * LANES, norm)
            store(work.state, _SCALE, where(is_finite(norm) & (norm > 0.0), unit_scale(norm), 0.0))
            if method.is_factored and not _factor_pairs(
                system, group, graph, factor, method.firsts
            ):
                return LACKS_ROOM
            if has_others:
                _begin(system, group, panel, work)
        step, goes_on = max(ready_step, 0), has_others
        while goes_on:
            if not len(work.shares):
                _multiply_share(system, group, panel.sums, work, step, 0, work.product)
            elif step > ready_step:
                return WAITING
            _multiply_rest(system, group, panel.sums, work, step)
            goes_on = _take_step(system, group, panel, method, work, step)
            step += 1
        _finish(system, group, panel, load(work.state, _SCALE))
    return SOLVED


@kernel
def measure_spreads(
    system: System, sums: Floats, layers: Floats, norms: Floats, spreads: Floats
) -> None:
    """Write the norm about its mean of each column's projection D a, from a' D'W x."""
    starts = system.starts
    for panel in range(len(sums)):
        for group in range(starts.shape[1] - 1):
            scale = unit_scale(load(norms[panel], group * LANES))
            mean, total_weight, squares = splat(0.0), 0.0, splat(0.0)
            for level in range(starts[0, group], starts[0, group + 1]):
                mean += load(sums[panel], level * LANES)
                total_weight += system.weights[level]
            mean /= total_weight
            for effect in range(len(starts)):
                for level in range(starts[effect, group], starts[effect, group + 1]):
                    if system.weights[level] > 0:
                        estimate = splat(0.0) if effect else -mean
                        for layer in range(len(layers)):
                            estimate += load(layers[layer, panel], level * LANES)
                        centred = load(sums[panel], level * LANES) - mean * system.weights[level]
                        squares = multiply_add(estimate * scale, centred * scale, squares)
            store(spreads[panel], group * LANES, sqrt(maximum(squares, 0.0)) / scale)
