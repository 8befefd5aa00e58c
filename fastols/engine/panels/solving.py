"""Solves for the effects of each group and column, with the cheapest method that converges."""

from itertools import product
from typing import NamedTuple

import numpy as np

from fastols.engine import workers
from fastols.engine.buffers import empty, zeros
from fastols.engine.panels.tables import by_level
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.panels.elimination import new_factor, new_graph
from fastols_kernels.panels.solving import Panel, System, Vectors, measure_spreads, solve_groups
from fastols_kernels.simd.primitives import LANES

MOST_STEPS = 5000
_TASK_LINKS = 2**17


class Solved(NamedTuple):
    """Tables with a value for each group and column."""

    norms: Floats  # roughly
    failures: Floats


def _links_by_group(system: System) -> Ints:
    """Count the links of each pair of effects in each group."""
    owners = system.starts[system.pairs[:, 0]]
    return np.diff(np.take_along_axis(system.bounds, owners - owners[:, :1], axis=1), axis=1)


def solve_effects(
    system: System, sums: Floats, sizes: Floats, estimates: Floats, threads: int
) -> Solved:
    """Turn the first guess in `estimates` into the solution. `sizes` are sums of magnitudes."""
    starts, n_links = system.starts, _links_by_group(system)
    n_levels = np.diff(starts, axis=1)
    n_others, solved = int(n_levels[1:].sum()), Solved(zeros(*sizes.shape), zeros(*sizes.shape))
    firsts_size = len(system.pairs) + 1

    def solve_task(task: tuple[int, slice]) -> None:
        index, span = task
        panel = Panel(*(table[index] for table in (sums, estimates, sizes, *solved)))
        work = Vectors(*(empty(n_others * LANES) for _ in Vectors._fields))
        groups, firsts = np.arange(span.start, span.stop), np.empty(firsts_size, np.int64)
        scratch = new_graph(0, 0), new_factor(0, 0)
        solve_groups(system, groups, panel, *scratch, firsts, MOST_STEPS, work)
        groups = groups[by_level(panel.failures)[span].any(axis=1)]
        if not len(groups):
            return
        n_edges = n_entries = int(n_links[:, groups].max())
        graph = new_graph(n_others, n_edges)
        n_pivots = int(n_levels[1:, groups].sum(axis=0).max()) * (len(starts) - 1)
        has_room = False
        while not has_room:  # a factor has at most about 2 log(levels) entries for each edge
            n_entries *= 4
            factor = new_factor(n_pivots, n_entries)
            has_room = solve_groups(system, groups, panel, graph, factor, firsts, MOST_STEPS, work)

    costs = n_links.sum(axis=0) + n_levels.sum(axis=0)
    tasks = list(product(range(len(sums)), workers.balanced_spans(costs, _TASK_LINKS)))
    is_brief = costs.sum() * len(sums) < _TASK_LINKS // 8
    workers.run(solve_task, tasks, 1 if is_brief else threads, int(costs.sum()) * len(sums) * 32)
    return solved


def explained_spreads(system: System, sums: Floats, layers: Floats, norms: Floats) -> Floats:
    """Give a table of the norms, about their means, of what the effects explain in each group."""
    spreads = np.empty_like(norms)
    measure_spreads(system, sums, layers, norms, spreads)
    return spreads
