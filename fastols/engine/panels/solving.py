"""Solves for the effects of each group and column, with the cheapest method that converges."""

import itertools
from functools import partial
from typing import NamedTuple

import numpy as np

from fastols.engine import workers
from fastols.engine.buffers import on_lines, zeros
from fastols.engine.panels.tables import by_level
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.panels import solving as kernels
from fastols_kernels.panels.elimination import new_factor, new_graph
from fastols_kernels.panels.solving import SOLVED, WAITING, Method, Panel, System, Vectors
from fastols_kernels.simd.primitives import LANES

MOST_STEPS = 5000
_TASK_LINKS = 2**17
_MOST_SHARES, _LINKS_PER_SHARED_LEVEL = 16, 256


class Solved(NamedTuple):
    """Tables with a value for each group and column."""

    norms: Floats  # roughly
    failures: Floats


def _links_by_group(system: System) -> Ints:
    """Count the links of each pair of effects in each group."""
    owners = system.starts[system.pairs[:, 0]]
    return np.diff(np.take_along_axis(system.bounds, owners - owners[:, :1], axis=1), axis=1)


def _run(
    system: System, groups: Ints, panel: Panel, method: Method, work: Vectors, threads: int
) -> bool:
    """Solve some groups, and tell whether the method had room to."""
    step = -1
    while (outcome := kernels.solve_groups(system, groups, panel, method, work, step)) == WAITING:
        step += 1
        multiply = partial(kernels.multiply_share, system, int(groups[0]), panel.sums, work, step)
        workers.run(multiply, range(len(work.shares)), threads)
    return outcome == SOLVED


def _solve_span(
    system: System, span: slice, panel: Panel, n_links: Ints, n_shares: int, threads: int
) -> None:
    """Try the levels' weights as the preconditioner, and then factors where those are too slow."""
    starts, firsts = system.starts, np.empty(len(system.pairs) + 1, np.int64)
    n_others = int(starts[-1, -1] - starts[0, -1])
    residual, direction, product, spare = on_lines(4, n_others * LANES)
    shares, state = on_lines(n_shares, n_others * LANES), np.empty(kernels.STATE_SIZE)
    work = Vectors(residual, direction, product, spare, shares, state)
    groups = np.arange(span.start, span.stop)
    method = Method(False, new_graph(0, 0), new_factor(0, 0), firsts, MOST_STEPS)
    _run(system, groups, panel, method, work, threads)
    groups = groups[by_level(panel.failures)[span].any(axis=1)]
    if not len(groups):
        return
    n_edges = n_entries = int(n_links[:, groups].max())
    graph, n_levels = new_graph(n_others, n_edges), starts[1:, groups + 1] - starts[1:, groups]
    n_pivots, has_room = int(n_levels.sum(axis=0).max()) * (len(starts) - 1), False
    while not has_room:  # a factor has at most about 2 log(levels) entries for each edge
        n_entries *= 4
        method = Method(True, graph, new_factor(n_pivots, n_entries), firsts, MOST_STEPS)
        has_room = _run(system, groups, panel, method, work, threads)


def solve_effects(
    system: System, sums: Floats, sizes: Floats, estimates: Floats, threads: int
) -> Solved:
    """Turn the first guess in `estimates` into the solution. `sizes` are sums of magnitudes."""
    n_links, n_levels = _links_by_group(system), np.diff(system.starts, axis=1)
    solved, costs = Solved(zeros(*sizes.shape), zeros(*sizes.shape)), n_links.sum(axis=0)
    # Threads share the products of a lone large group. How it is cut depends on the data alone.
    n_shares = 0
    if len(costs) == 1 and costs[0] > 2 * _TASK_LINKS:
        n_pairs = costs[0] // max(_LINKS_PER_SHARED_LEVEL * n_levels[1:].sum(), _TASK_LINKS)
        n_shares = 2 * int(np.clip(n_pairs, 1, _MOST_SHARES // 2))

    def solve_task(task: tuple[int, slice]) -> None:
        panel = Panel(*(table[task[0]] for table in (sums, estimates, sizes, *solved)))
        _solve_span(system, task[1], panel, n_links, n_shares, threads)

    costs += n_levels.sum(axis=0)
    tasks = list(itertools.product(range(len(sums)), workers.balanced_spans(costs, _TASK_LINKS)))
    cost = int(costs.sum()) * len(sums)
    is_serial = n_shares or cost < _TASK_LINKS // 8
    workers.run(solve_task, tasks, 1 if is_serial else threads, 32 * cost)
    return solved


def explained_spreads(system: System, sums: Floats, layers: Floats, norms: Floats) -> Floats:
    """Give a table of the norms, about their means, of what the effects explain in each group."""
    spreads = np.empty_like(norms)
    kernels.measure_spreads(system, sums, layers, norms, spreads)
    return spreads
