"""Gathers the gradients of ill-conditioned models over a pass, and corrects their solutions."""

from collections.abc import Callable

import numpy as np

from fastols.engine import workers
from fastols.engine.buffers import as_slice, empty
from fastols.engine.solving import new_solution, solution_rows, solve
from fastols_kernels.layout import N_ROWS, Columns, Floats, Ints, Segments
from fastols_kernels.linalg.packs import new_plan, split_by_width
from fastols_kernels.linalg.tiles import new_tile
from fastols_kernels.linear import refine
from fastols_kernels.linear.solve import ERROR, RESIDUAL_NORM, Settings, Solution
from fastols_kernels.simd.primitives import LANES

THOROUGH_ERROR, _ERROR = 1e-14, 1e-10
_TILE_CAPACITY = 32
_TASK_MODELS, _TASK_COST = 2**13, 2**25


def needs_refining(solution: Solution, settings: Settings) -> Ints:
    """List the models whose estimated error is above what the engine promises."""
    return np.flatnonzero(
        solution.summary[:, ERROR] > (THOROUGH_ERROR if settings.thorough else _ERROR)
    )


class Refinement:
    """Passes for some models, which are numbered from zero here."""

    def __init__(
        self, models: Ints, states: Floats, solution: Solution, settings: Settings, threads: int
    ) -> None:
        self._models = models
        self._whole, self._settings = solution, settings
        self._threads = threads
        self._n_columns = len(settings.precision)
        self._states = empty(len(models), states.shape[1])
        self._solution = new_solution(len(models), settings, with_whitener=True)

        def start(span: slice) -> None:
            some, its_states, part = models[span], self._states[span], self._part(span)
            states.take(some, axis=0, out=its_states, mode="clip")
            # Without its mark, a model whose digits were lost has estimates to start from.
            its_states[:, -1] = abs(its_states[:, -1])
            solve(its_states, settings, 1, out=part)
            solution.errors.take(some, axis=0, out=part.errors, mode="clip")
            solution.summary.take(some, axis=0, out=part.summary, mode="clip")
            is_kept = ~np.isnan(part.summary[:, RESIDUAL_NORM])
            part.estimates[as_slice(np.flatnonzero(is_kept))] = solution.estimates[some[is_kept]]

        self._on_threads(start)
        self.totals = np.zeros((len(models), refine.sums_size(self._n_columns)))

    def _part(self, span: slice) -> Solution:
        return solution_rows(self._solution, span)

    def _on_threads(self, task: Callable[[slice], None]) -> None:
        cost = self._n_columns**3
        spans = workers.spans(len(self._models), min(_TASK_COST // cost, _TASK_MODELS))
        workers.run(task, spans, self._threads, len(self._models) * cost)

    def __getstate__(self) -> dict[str, object]:
        """Leave behind the models that need no refining, when this goes to another process."""
        return {**vars(self), "_whole": None}

    @property
    def solution(self) -> Solution:
        """The models as they stand, with their whiteners."""
        return self._solution

    def unfinished(self) -> Ints:
        """List the models that need another pass."""
        return needs_refining(self._solution, self._settings)

    def sum_gradients(self, columns: Columns, segments: Segments, models: Ints) -> Floats:
        """Give a row of sums for each segment, given its model or -1. Safe on any thread."""
        sums = np.empty((len(models), self.totals.shape[1]))
        for width, wanted in split_by_width(
            segments.stops - segments.starts, models >= 0, self._n_columns
        ):
            refine.sum_gradients(
                columns,
                segments,
                models,
                wanted,
                self._solution,
                new_plan(len(models), width),
                new_tile(self._n_columns, _TILE_CAPACITY),
                refine.new_workspace(self._n_columns, width),
                np.empty(LANES, np.int64),
                sums,
            )
        return sums

    def add(self, sums: Floats, models: Ints) -> None:
        """Add the segments' sums to their models', in the order of the calls."""
        refine.add_sums(sums, models, self.totals)

    def end_pass(self) -> None:
        """Correct the models, in the solution that was given."""

        def correct(span: slice) -> None:
            n_rows, part = self._states[span, N_ROWS].copy(), self._part(span)
            refine.apply_corrections(
                self.totals[span], n_rows, self._n_columns, np.empty(self._n_columns), part
            )
            self.totals[span] = 0
            found = as_slice(np.flatnonzero(~np.isnan(part.summary[:, RESIDUAL_NORM])))
            rows = as_slice(self._models[span][found])
            for whole, refined in zip(self._whole[:-1], part, strict=False):
                whole[rows] = refined[found]

        self._on_threads(correct)
