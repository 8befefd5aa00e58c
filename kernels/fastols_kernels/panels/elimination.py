"""An approximate Cholesky factor of a graph's Laplacian, about as sparse as the graph.

Eliminating a vertex would join all of its neighbours to each other. A random tree on them, whose
expected Laplacian is the same, stands for that clique, so the edges never grow in number. See Gao,
Kyng and Spielman (2023), "Robust and practical solution of Laplacian equations by approximate
elimination". The random numbers are a fixed sequence.
"""

from typing import NamedTuple

import numpy as np

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.linear.regroup import Codes
from fastols_kernels.panels.rows import add_to
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import load, multiply_add, store

N_EDGES, N_PIVOTS, N_DRAWS, CAPACITY = range(4)
_GOLDEN = 0.6180339887498949


class Graph(NamedTuple):
    """Edge `e` has the halves `2 e` and `2 e + 1`, one in the list of each of its vertices."""

    counters: Ints
    heads: Ints  # of each vertex's list, or -1
    degrees: Ints
    places: Ints  # of a vertex in the star, or -1
    following: Ints  # for each half, the next in its list
    ends: Codes  # for each half, the vertex that it leads to
    weights: Floats  # for each edge; 0 once it is gone
    # The star: the distinct neighbours of the vertex that is being eliminated.
    star_halves: Ints
    star_weights: Floats
    star_tails: Floats  # the weight of a neighbour and of all the later ones


class Factor(NamedTuple):
    """The pivots in their order. Pivot `t` has the entries from `bounds[t]` to `bounds[t + 1]`."""

    vertices: Codes
    reciprocals: Floats
    bounds: Ints
    neighbours: Codes
    shares: Floats


def new_graph(n_vertices: int, n_edges: int) -> Graph:
    """Allocate a graph."""
    heads, degrees, places, halves = np.empty((4, n_vertices + 1), np.int64)
    weights, tails = np.empty((2, n_vertices + 1))
    edges = np.empty(2 * n_edges, np.int64), np.empty(2 * n_edges, np.int32), np.empty(n_edges)
    return Graph(np.zeros(4, np.int64), heads, degrees, places, *edges, halves, weights, tails)


def new_factor(n_pivots: int, n_entries: int) -> Factor:
    """Allocate a factor."""
    pivots = np.empty(n_pivots, np.int32), np.empty(n_pivots), np.zeros(n_pivots + 1, np.int64)
    return Factor(*pivots, np.empty(n_entries, np.int32), np.empty(n_entries))


@inline
def _attach(graph: Graph, half: int, vertex: int) -> None:
    graph.following[half], graph.heads[vertex] = graph.heads[vertex], half
    graph.ends[half ^ 1] = vertex
    graph.degrees[vertex] += 1


@inner
def add_edge(graph: Graph, vertex: int, other: int, weight: float) -> None:
    """Join two vertices."""
    edge = graph.counters[N_EDGES]
    graph.counters[N_EDGES] += 1
    graph.weights[edge] = weight
    _attach(graph, 2 * edge, vertex)
    _attach(graph, 2 * edge + 1, other)


@inner
def add_vertices(graph: Graph, factor: Factor, first: int, stop: int) -> None:
    """Add some vertices, with no edges, to those that are waiting to be pivots."""
    for vertex in range(first, stop):
        graph.heads[vertex], graph.degrees[vertex], graph.places[vertex] = -1, 0, -1
        factor.vertices[graph.counters[N_PIVOTS]] = vertex
        graph.counters[N_PIVOTS] += 1


@inner
def order_star(graph: Graph, size: int) -> None:
    """Sort the star by rising weight (Shell's sort), and add up its tails."""
    halves, weights, gap = graph.star_halves, graph.star_weights, size
    while gap > 1:
        gap = gap // 3 + 1 if gap > 8 else 1
        for first in range(gap, size):
            half, weight, place = halves[first], weights[first], first
            while place >= gap and weights[place - gap] > weight:
                halves[place], weights[place] = halves[place - gap], weights[place - gap]
                place -= gap
            halves[place], weights[place] = half, weight
    graph.star_tails[size] = 0.0
    for place in range(size - 1, -1, -1):
        graph.star_tails[place] = graph.star_tails[place + 1] + weights[place]


@inner
def draw_partner(graph: Graph, place: int, size: int) -> tuple[int, float]:
    """Choose a later neighbour, in proportion to its weight, and give the new edge's weight."""
    graph.counters[N_DRAWS] += 1
    tails = graph.star_tails
    drawn = graph.counters[N_DRAWS] * _GOLDEN % 1.0 * tails[place + 1]
    low, high = place + 1, size - 1
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if tails[middle] > drawn else (low, middle - 1)
    return low, graph.star_weights[place] * (tails[place + 1] / tails[0])


@inner
def _collect_star(graph: Graph, vertex: int) -> int:
    """Remove a vertex's edges, and list its distinct neighbours. Give their number."""
    size, half = 0, graph.heads[vertex]
    while half >= 0:
        weight, neighbour = graph.weights[half >> 1], graph.ends[half]
        if weight > 0:
            graph.weights[half >> 1] = 0.0
            graph.degrees[neighbour] -= 1
            if graph.places[neighbour] < 0:
                graph.places[neighbour] = size
                graph.star_halves[size], graph.star_weights[size] = half, 0.0
                size += 1
            graph.star_weights[graph.places[neighbour]] += weight
        half = graph.following[half]
    for place in range(size):
        graph.places[graph.ends[graph.star_halves[place]]] = -1
    return size


@inner
def _eliminate(graph: Graph, factor: Factor, pivot: int) -> bool:
    """Eliminate a pivot's vertex, unless the factor has no room for it."""
    size, first = _collect_star(graph, factor.vertices[pivot]), factor.bounds[pivot]
    if first + size > graph.counters[CAPACITY]:
        return False
    order_star(graph, size)
    factor.bounds[pivot + 1] = first + size
    factor.reciprocals[pivot] = 1.0 / graph.star_tails[0] if size else 0.0
    for place in range(size):
        factor.neighbours[first + place] = graph.ends[graph.star_halves[place]]
        factor.shares[first + place] = graph.star_weights[place] / graph.star_tails[0]
    for place in range(size - 1):  # the neighbour's old edge now leads to its partner
        partner, weight = draw_partner(graph, place, size)
        half = graph.star_halves[place]
        graph.weights[half >> 1] = weight
        graph.degrees[factor.neighbours[first + place]] += 1
        _attach(graph, half, factor.neighbours[first + partner])
    return True


@inner
def eliminate_all(graph: Graph, factor: Factor, first: int) -> bool:
    """Eliminate the waiting vertices, from pivot `first` on, and tell whether there was room.

    Each sweep takes the vertices with no more edges than the mean.
    """
    stop, vertices = graph.counters[N_PIVOTS], factor.vertices
    while first < stop:
        n_halves = 0
        for pivot in range(first, stop):
            n_halves += graph.degrees[vertices[pivot]]
        most = max(n_halves // (stop - first), 2)
        for pivot in range(first, stop):
            if graph.degrees[vertices[pivot]] <= most:
                vertices[first], vertices[pivot] = vertices[pivot], vertices[first]
                if not _eliminate(graph, factor, first):
                    return False
                first += 1
    return True


@inner
def substitute(factor: Factor, first: int, stop: int, values: Floats) -> None:
    """Solve in place with some pivots. The last vertex of each connected part gets 0."""
    for pivot in range(first, stop):
        value = load(values, factor.vertices[pivot] * LANES)
        for entry in range(factor.bounds[pivot], factor.bounds[pivot + 1]):
            add_to(values, factor.neighbours[entry], factor.shares[entry], value)
    for pivot in range(stop - 1, first - 1, -1):
        value = load(values, factor.vertices[pivot] * LANES) * factor.reciprocals[pivot]
        for entry in range(factor.bounds[pivot], factor.bounds[pivot + 1]):
            solved = load(values, factor.neighbours[entry] * LANES)
            value = multiply_add(factor.shares[entry], solved, value)
        store(values, factor.vertices[pivot] * LANES, value)
