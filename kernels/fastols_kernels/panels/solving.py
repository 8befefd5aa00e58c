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
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Mask,
    Vector,
    any_lane,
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


@inline
def _times(values: Floats, base: int, partners: Codes, shared: Floats, links: range) -> Vector:
    result = splat(0.0)
    for link in links:
        result = multiply_add(shared[link], load(values, (partners[link] - base) * LANES), result)
    return result


@inline
def _spread(
    value: Vector, base: int, partners: Codes, shared: Floats, links: range, out: Floats
) -> None:
    for link in links:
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


@inner
def _multiply(
    system: System, group: int, values: Floats, sums: Floats, scale: Vector, out: Floats
) -> None:
    """Multiply by the Schur complement, and take off its right side in lanes that have a scale."""
    starts, has_sums = system.starts, any_lane(scale > 0.0)
    base, n_others = starts[1, 0], len(starts) - 1
    for effect in range(1, len(starts)):
        for level in range(starts[effect, group], starts[effect, group + 1]):
            value = load(values, (level - base) * LANES) * system.weights[level]
            if has_sums:
                value -= _scaled(sums, level, scale)
            store(out, (level - base) * LANES, value)
    for level in range(starts[0, group], starts[0, group + 1]):
        if system.weights[level] > 0:
            value = -_explained(system, level, values, base)
            if has_sums:
                value += _scaled(sums, level, scale)
            value *= 1.0 / system.weights[level]
            for pair in range(n_others):
                links = _links(system.bounds[pair], level)
                _spread(value, base, system.partners[pair], system.shared[pair], links, out)
    for pair in range(n_others, len(system.pairs)):
        effect, partners, shared = system.pairs[pair, 0], system.partners[pair], system.shared[pair]
        for level in range(starts[effect, group], starts[effect, group + 1]):
            links = _links(system.bounds[pair], level - starts[effect, 0])
            add_to(out, level - base, 1.0, _times(values, base, partners, shared, links))
            _spread(load(values, (level - base) * LANES), base, partners, shared, links, out)


@inline
def _scaled(sums: Floats, level: int, scale: Vector) -> Vector:
    return where(scale > 0.0, load(sums, level * LANES) * scale, 0.0)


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
def _iterate(
    system: System,
    group: int,
    panel: Panel,
    scale: Vector,
    factor: Factor,
    firsts: Ints,
    is_factored: bool,
    most_steps: int,
    work: Vectors,
) -> Mask:
    """Solve for the other levels, in units where a column's norm is 1. Mask the failures."""
    n_effects, offset = len(system.starts), system.starts[1, 0] * LANES
    for effect in range(1, n_effects):
        for at in _places(system, effect, group):
            guess = load(panel.estimates, offset + at)
            store(work.direction, at, where(is_finite(guess), guess * scale, 0.0))
            store(panel.estimates, offset + at, load(work.direction, at))
    _multiply(system, group, work.direction, panel.sums, scale, work.residual)
    error = least = allowed = _precondition(system, group, factor, firsts, is_factored, work)
    is_active, kept_share = error > _WANTED, splat(0.0)
    for step in range(most_steps):
        is_slow = (
            step >= _TRIAL_STEPS and not is_factored and any_lane(is_active & (least > allowed))
        )
        if is_slow or not any_lane(is_active):
            break
        for effect in range(1, n_effects):
            for at in _places(system, effect, group):
                value = multiply_add(kept_share, load(work.direction, at), load(work.product, at))
                store(work.direction, at, where(is_active, value, 0.0))
        _multiply(system, group, work.direction, panel.sums, splat(0.0), work.product)
        curvature = _inner_product(system, group, work.direction, work.product)
        is_active &= curvature > 0.0
        length = where(is_active, -error / curvature, 0.0)
        for effect in range(1, n_effects):
            for at in _places(system, effect, group):
                add_to(panel.estimates, (offset + at) // LANES, length, load(work.direction, at))
                add_to(work.residual, at // LANES, length, load(work.product, at))
        last, error = error, _precondition(system, group, factor, firsts, is_factored, work)
        kept_share, least, allowed = error / last, minimum(error, least), allowed * _SLOWEST_RATE
        # In a singular system, rounding leaves a residual that no step can remove.
        is_active &= (error > _WANTED) & ((least > _ACCEPTED) | (error < _DIVERGING * least))
    return ~(error <= _ACCEPTED * _DIVERGING) | (is_active & (error > _WANTED))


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
def solve_groups(
    system: System,
    groups: Ints,
    panel: Panel,
    graph: Graph,
    factor: Factor,
    firsts: Ints,
    most_steps: int,
    work: Vectors,
) -> bool:
    """Solve some groups, with the pairs' factors if `factor` has any room. Tell if it had enough.

    A column with an infinity gets estimates of zero, so that its rows still show the infinity.
    """
    is_factored = len(factor.vertices) > 0
    graph.counters[CAPACITY] = len(factor.shares)
    for group in groups:
        norm = _measure(system, group, panel)
        store(panel.norms, group * LANES, norm)
        scale = where(is_finite(norm) & (norm > 0.0), unit_scale(norm), 0.0)
        if len(system.starts) > 1:
            if is_factored and not _factor_pairs(system, group, graph, factor, firsts):
                return False
            has_failed = _iterate(
                system, group, panel, scale, factor, firsts, is_factored, most_steps, work
            )
            store(panel.failures, group * LANES, where(has_failed & (scale > 0.0), 1.0, 0.0))
        _finish(system, group, panel, scale)
    return True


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
