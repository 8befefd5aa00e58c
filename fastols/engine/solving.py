"""Solves many states at once."""

import numpy as np

from fastols.engine import workers
from fastols.engine.buffers import empty
from fastols.engine.scratch import reused
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.linalg.packs import widest_pack
from fastols_kernels.linalg.triangles import Triangles, new_triangles
from fastols_kernels.linear.solve import (
    N_SUMMARY,
    Settings,
    Solution,
    Workspace,
    new_workspace,
    solve_states,
    whitener_size,
)
from fastols_kernels.simd.primitives import LANES

_TASK_COST = 2**23
_MOST_SHARED = 500  # columns at which a wide pack is still small


def solution_rows(solution: Solution, rows: slice | Ints) -> Solution:
    """Give some models' rows."""
    return Solution(*(field[rows] if len(field) else field for field in solution))


def new_solution(n_models: int, settings: Settings, with_whitener: bool = False) -> Solution:
    """Allocate the solutions of some models."""
    n_columns = len(settings.precision)
    n_terms = n_columns - 2 + settings.intercept
    return Solution(
        empty(n_models, n_terms),
        empty(n_models, n_terms),
        empty(n_models, N_SUMMARY),
        empty(n_models if with_whitener else 0, whitener_size(n_columns)),
    )


def new_solving_scratch(n_columns: int, width: int) -> tuple[Triangles, Workspace, Ints]:
    """Allocate what `solve_states` needs."""
    return (
        new_triangles(n_columns, width),
        new_workspace(n_columns, width),
        np.empty(LANES, np.int64),
    )


_scratch = reused(new_solving_scratch)


def _starts_alike(states: Floats, n_columns: int) -> bool:
    """Tell whether the first states seem to share their predictors, so need one inverse."""
    corners = states[: 8 * LANES, -3]
    return n_columns > 2 and bool(corners[0] > 0 and (corners == corners[0]).all())


def solve(
    states: Floats,
    settings: Settings,
    threads: int,
    *,
    with_whitener: bool = False,
    out: Solution | None = None,
) -> Solution:
    """Solve each row of `states`."""
    n_models, n_columns = len(states), len(settings.precision)
    solution = out or new_solution(n_models, settings, with_whitener)
    width, cost = widest_pack(n_columns), n_columns**2 * (n_columns // 6 + 16)
    if n_models > 8 * LANES and n_columns <= _MOST_SHARED and _starts_alike(states, n_columns):
        width, cost = LANES, 4 * n_columns**2

    def solve_span(span: slice) -> None:
        part = solution if len(spans) == 1 else solution_rows(solution, span)
        solve_states(states[span], settings, *_scratch(n_columns, width), part)

    most = max(_TASK_COST // cost, 32 * LANES if width > 1 else 1)
    spans = workers.spans(n_models, most)
    workers.run(solve_span, spans, threads, n_models * cost)
    return solution
