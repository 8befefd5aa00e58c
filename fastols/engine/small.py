"""One small model, by direct calls of the kernels: scheduling them would outlast them."""

import functools

import numpy as np

from fastols.engine.factoring import new_qr_scratch
from fastols.engine.refining import THOROUGH_ERROR
from fastols.engine.solving import new_solving_scratch
from fastols_kernels.compiler.jit import unchecked
from fastols_kernels.layout import Columns, Floats, Segments, state_size
from fastols_kernels.linalg.packs import new_plan
from fastols_kernels.linear.factor import factor_by_qr
from fastols_kernels.linear.solve import (
    ERROR,
    N_SUMMARY,
    Settings,
    Solution,
    basis_size,
    solve_states,
)

_MOST_COLUMNS, _MOST_COST = 66, 2**20

_factor, _solve = unchecked(factor_by_qr), unchecked(solve_states)


class _Solver:
    def __init__(self, n_columns: int, intercept: bool) -> None:
        starts, self._stops, slots = np.zeros((3, 1), np.int64)
        self._pending = np.ones((1, 1), bool)
        self._factoring = (
            Segments(starts, self._stops, slots, 0, 1, 1),
            False,
            new_plan(1, 1),
            *new_qr_scratch(n_columns, 1),
            self._pending,
        )
        self._solving = new_solving_scratch(n_columns, 1)
        n_terms = n_columns - 2 + intercept
        sizes = state_size(n_columns), n_terms, n_terms, N_SUMMARY, basis_size(n_columns)
        self._shapes = [(1, size) for size in sizes]

    def __call__(self, columns: Columns, settings: Settings) -> tuple[Floats, Solution] | None:
        self._stops[0], self._pending[0, 0] = columns.n_rows, True
        states, *fields = map(np.empty, self._shapes)
        solution = Solution(*fields)
        _factor(columns, *self._factoring, states)
        _solve(states, settings, *self._solving, solution)
        if self._pending[0, 0] or solution.summary[0, ERROR] > THOROUGH_ERROR:
            return None
        return states, solution


@functools.lru_cache(maxsize=16)
def _idle_solvers(n_columns: int, intercept: bool) -> list[_Solver]:
    return []


def is_small(n_rows: int, n_columns: int) -> bool:
    """Tell whether QR takes less time than the general way would to reach Cholesky."""
    return n_columns <= _MOST_COLUMNS and 0 < n_rows * n_columns**2 <= _MOST_COST


def solve_small(columns: Columns, settings: Settings) -> tuple[Floats, Solution] | None:
    """Give the state, and the solution with its basis, unless they need more care than QR."""
    shape = len(columns.layout), settings.intercept
    idle = _idle_solvers(*shape)
    try:
        solver = idle.pop()
    except IndexError:
        solver = _Solver(*shape)
    solved = solver(columns, settings)
    idle.append(solver)
    return solved
