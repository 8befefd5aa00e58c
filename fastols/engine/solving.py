"""Solves many states at once."""

import numpy as np

from fastols.engine import workers
from fastols.engine.buffers import empty
from fastols_kernels.layout import Floats
from fastols_kernels.packs import WIDE_PACK_COLUMNS
from fastols_kernels.primitives import LANES
from fastols_kernels.solve import (
    N_SUMMARY,
    Settings,
    Solution,
    basis_size,
    new_workspace,
    solve_states,
)
from fastols_kernels.triangles import new_triangles

_TASK_COST = 2**23


def solution_rows(solution: Solution, rows: slice) -> Solution:
    """View some models' rows."""
    return Solution(*(field[rows] for field in solution))


def solve(
    states: Floats, settings: Settings, threads: int, *, with_basis: bool = False
) -> Solution:
    """Solve each row of `states`."""
    n_models, n_columns = len(states), len(settings.precision)
    n_terms = n_columns - 2 + settings.intercept
    solution = Solution(
        empty(n_models, n_terms),
        empty(n_models, n_terms),
        empty(n_models, N_SUMMARY),
        empty(n_models if with_basis else 0, basis_size(n_columns)),
    )
    width = LANES if n_columns <= WIDE_PACK_COLUMNS else 1

    def solve_span(span: slice) -> None:
        solve_states(
            states[span],
            settings,
            new_triangles(n_columns, width),
            new_workspace(n_columns, width),
            np.empty(LANES, np.int64),
            solution_rows(solution, span),
        )

    cost = n_columns**2 * (n_columns // 6 + 16)
    workers.run(solve_span, workers.spans(n_models, _TASK_COST // cost), threads, n_models * cost)
    return solution
