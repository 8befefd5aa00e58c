"""One small model, whose arithmetic takes less time than making scratch would. So that is kept."""

import numpy as np

from fastols.engine.buffers import numpy_fields
from fastols.engine.refining import THOROUGH_ERROR
from fastols_kernels import factor, householder, solve
from fastols_kernels.jit import unchecked
from fastols_kernels.layout import ADDRESS, KIND, STRIDE, Columns, Floats, Segments, state_size
from fastols_kernels.memory import ONES
from fastols_kernels.packs import new_plan
from fastols_kernels.primitives import LANES
from fastols_kernels.solve import ERROR, N_SUMMARY, Settings, Solution
from fastols_kernels.tiles import new_tile
from fastols_kernels.triangles import new_triangles


class SmallSolver:
    """Scratch for one thread."""

    def __init__(self, settings: Settings) -> None:
        self._settings, n_columns = settings, len(settings.precision)
        self._layout = np.tile(numpy_fields(np.empty(1)), (n_columns, 1))
        self._layout[0, KIND], self._positions = ONES, np.arange(n_columns - 2)
        starts, self._stops, slots = np.zeros((3, 1), np.int64)
        self._pending = np.ones((1, 1), bool)
        self._factoring = (
            Segments(starts, self._stops, slots, 0, 1, 1),
            False,
            new_plan(1, 1),
            new_tile(n_columns, householder.tile_capacity(n_columns)),
            householder.new_reflectors(n_columns),
            factor.new_workspace(n_columns, 1),
            self._pending,
        )
        self._solving = (
            new_triangles(n_columns, 1),
            solve.new_workspace(n_columns, 1),
            np.empty(LANES, np.int64),
        )
        self._n_terms, self._size = n_columns - 2 + settings.intercept, state_size(n_columns)
        self._no_basis = np.empty((0, solve.basis_size(n_columns)))
        self._factor, self._solve = unchecked(factor.factor_by_qr), unchecked(solve.solve_states)

    def __call__(self, x: Floats, y: Floats) -> tuple[Floats, Solution] | None:
        """Give the state and the solution, unless they need more care than QR."""
        self._stops[0], self._pending[0, 0] = len(y), True
        layout, empty = self._layout, np.empty
        layout[1:-1, ADDRESS] = self._positions * x.strides[1] + x.ctypes.data
        layout[1:-1, STRIDE], layout[-1, STRIDE] = x.strides[0], y.strides[0]
        layout[-1, ADDRESS] = y.ctypes.data
        states, summary = empty((1, self._size)), empty((1, N_SUMMARY))
        self._factor(Columns(layout, len(y)), *self._factoring, states)
        solution = Solution(
            empty((1, self._n_terms)), empty((1, self._n_terms)), summary, self._no_basis
        )
        self._solve(states, self._settings, *self._solving, solution)
        return (
            None
            if self._pending[0, 0] or summary[0, ERROR] > THOROUGH_ERROR
            else (states, solution)
        )
