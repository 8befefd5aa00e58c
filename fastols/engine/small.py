"""Fits one small model by calling the kernels directly, which is quicker than planning tasks."""

from typing import Any

import numpy as np

from fastols.engine.factoring import new_qr_scratch
from fastols.engine.refining import THOROUGH_ERROR
from fastols.engine.scratch import reused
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
    solve_states,
    whitener_size,
)

_MOST_COLUMNS, _MOST_COST = 66, 2**20

_factor, _solve = unchecked(factor_by_qr), unchecked(solve_states)


@reused
def _scratch(n_columns: int, intercept: bool) -> tuple[Any, ...]:
    """Allocate what the two kernels need for one model, and give the shapes of their results."""
    starts, stops, slots = np.zeros((3, 1), np.int64)
    segments = Segments(starts, stops, slots, 0, 1, 1)
    n_terms = n_columns - 2 + intercept
    sizes = state_size(n_columns), n_terms, n_terms, N_SUMMARY, whitener_size(n_columns)
    return (
        segments,
        np.ones((1, 1), bool),
        (new_plan(1, 1), *new_qr_scratch(n_columns, 1)),
        new_solving_scratch(n_columns, 1),
        [(1, size) for size in sizes],
    )


def is_small(n_rows: int, n_columns: int) -> bool:
    """Tell whether QR takes less time than the general way would to reach Cholesky."""
    return n_columns <= _MOST_COLUMNS and 0 < n_rows * n_columns**2 <= _MOST_COST


def solve_small(columns: Columns, settings: Settings) -> tuple[Floats, Solution] | None:
    """Give the state, and the solution with its whitener, unless they need more care than QR."""
    segments, pending, factoring, solving, shapes = _scratch(
        len(columns.layout), settings.intercept
    )
    segments.stops[0], pending[0, 0] = columns.n_rows, True
    states, *fields = map(np.empty, shapes)
    solution = Solution(*fields)
    _factor(columns, segments, False, *factoring, pending, states)
    _solve(states, settings, *solving, solution)
    if pending[0, 0] or solution.summary[0, ERROR] > THOROUGH_ERROR:
        return None
    return states, solution
