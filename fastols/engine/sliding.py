"""Solves every row's window: by cross-products where they are accurate, and else by merges."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastols.engine import workers
from fastols.engine.buffers import empty, sizes_of
from fastols.engine.factoring import with_targets
from fastols.engine.scratch import reused
from fastols.engine.solving import new_solution, solve
from fastols.engine.spanning import MOST_DECAY, Decay, window_states
from fastols_kernels.layout import N_COUNTS, Columns, Flags, Floats, Ints, state_size
from fastols_kernels.linalg.reading import BLOCK_ROWS
from fastols_kernels.linalg.triangles import Triangles, new_triangles
from fastols_kernels.linear import sliding
from fastols_kernels.linear.fading import sum_fading
from fastols_kernels.linear.sliding import NO_CORE, Blocks, Windows
from fastols_kernels.linear.solve import Settings, Solution
from fastols_kernels.linear.window_sums import block_rows
from fastols_kernels.simd.primitives import LANES

_TASK_COST = 2**25
_MERGED_CELLS = 2**23


@reused
def _scratch(n_columns: int) -> tuple[Triangles, sliding.Workspace]:
    return new_triangles(n_columns, LANES), sliding.new_workspace(n_columns)


def find_starts(ticks: Ints | None, bounds: Ints, length: int) -> Ints:
    """Give the first row of each row's window, which is `length` ticks long, or else rows."""
    starts = empty(int(bounds[-1]), dtype=np.int64)
    sliding.find_starts(np.arange(0) if ticks is None else ticks, bounds, length, starts)
    return starts


class Slider:
    """The windows that end at each of some rows, for every target.

    `ends` gives the row whose window each row shares, if that may be a later one.
    """

    def __init__(
        self,
        columns: Columns,
        owners: object,
        starts: Ints,
        ends: Ints | None,
        places: Ints | None,
        decay: Decay | None,
        settings: Settings,
        threads: int,
    ) -> None:
        clock, rate = (decay.clock, decay.rate) if decay else (np.arange(0), 0.0)
        self._windows = Windows(starts, np.arange(0) if places is None else places, clock, rate)
        self._columns, self._ends = columns, ends
        self._decay = decay
        self._settings = settings
        self._threads = threads
        self.n_columns = len(settings.precision)
        self.n_targets = len(columns.layout) - self.n_columns + 1
        self._n_models = len(starts) * self.n_targets
        self._owners = owners  # keeps the columns' memory alive

    def _states(self, target: int, starts: Ints, stops: Ints) -> Floats:
        if not len(starts):
            return np.empty((0, state_size(self.n_columns)))
        columns = with_targets(self._columns, self.n_columns, [target])
        return window_states(columns, starts, stops, self._decay, self._threads)

    def states_between(self, starts: Ints, stops: Ints) -> Floats:
        """Give the states of any spans of rows whose ends do not fall: (spans, targets, state)."""
        return np.stack(
            [self._states(target, starts, stops) for target in range(self.n_targets)], 1
        )

    def states_at(self, rows: Ints) -> Floats:
        """Give the states of the windows that end at some rising rows: (rows, targets, state)."""
        shared: Any = slice(None)
        if self._ends is not None:
            rows, shared = np.unique(self._ends[rows], return_inverse=True)
        return self.states_between(self._windows.starts[rows], rows + 1)[shared]

    def fading_between(self, starts: Ints, stops: Ints) -> Floats:
        """Give Σ f and Σ f² for spans of rows, where weights fade by f: (spans, targets, 2)."""
        fading = empty(self.n_targets, len(starts), 2)

        def add_up(target: int) -> None:
            columns = with_targets(self._columns, self.n_columns, [target])
            scratch = np.empty(BLOCK_ROWS), empty(columns.n_rows, 3)
            sum_fading(columns, self._windows, starts, stops, *scratch, fading[target])

        workers.run(add_up, range(self.n_targets), self._threads)
        return fading.transpose(1, 0, 2)

    def _by_products(
        self, blocks: Blocks, states: Floats, solution: Solution, advance: Callable[[float], Any]
    ) -> Flags:
        n_columns, edges = self.n_columns, blocks.edges
        pending = empty(len(self._windows.starts), dtype=bool)

        def roll(span: slice) -> None:
            sliding.roll(
                self._columns,
                self._windows,
                blocks._replace(edges=edges[span.start : span.stop + 1], cores=blocks.cores[span]),
                self._settings,
                *_scratch(n_columns),
                pending,
                states,
                solution,
            )
            advance((edges[span.stop] - edges[span.start]) / self.n_targets)

        cost = n_columns**2 * (n_columns // 3 + 20)
        most = min(_TASK_COST // cost, max(len(pending) // 8, _TASK_COST // (16 * cost)))
        spans = workers.balanced_spans(sizes_of(edges), most)
        workers.run(roll, spans, self._threads, len(pending) * cost)
        return pending

    def _models(self, rows: Ints, target: int) -> Ints:
        places = self._windows.places
        return (places[rows] if len(places) else rows) * self.n_targets + target

    def _by_merges(self, target: int, pending: Ints, states: Floats, solution: Solution) -> None:
        starts = self._windows.starts
        longest = int((pending - starts[pending]).max())
        most = max(_MERGED_CELLS // state_size(self.n_columns), longest // 4)
        for span in workers.spans(len(pending), most):
            rows = pending[span]
            merged = self._states(target, starts[rows], rows + 1)
            models = self._models(rows, target)
            states[models] = merged[:, : states.shape[1]]
            if len(solution.summary):
                solved = solve(merged, self._settings, self._threads)
                for whole, part in zip(solution[:-1], solved, strict=False):
                    whole[models] = part

    def _roll(self, states: Floats, solution: Solution, advance: Callable[[float], Any]) -> None:
        starts, most = self._windows.starts, block_rows(self.n_columns)
        edges = empty(len(starts) + 1, dtype=np.int64)
        edges = edges[: sliding.plan_blocks(self._windows, most, MOST_DECAY, edges) + 1]
        pivots, shared = edges[:-1], starts[edges[1:] - 1]
        is_long = pivots - shared > most
        cores = np.where(is_long, np.cumsum(is_long) - 1, NO_CORE)
        ends = np.arange(0) if self._ends is None else self._ends
        sharers = np.flatnonzero(ends != np.arange(len(ends)))
        for target in range(self.n_targets):
            core_states = self._states(target, shared[is_long], pivots[is_long])
            blocks = Blocks(edges, cores, core_states, target, self.n_targets)
            pending = self._by_products(blocks, states, solution, advance)
            pending[sharers] = False
            if len(rows := pending.nonzero()[0]):
                self._by_merges(target, rows, states, solution)
            if len(sharers):
                copies, originals = (
                    self._models(sharers, target),
                    self._models(ends[sharers], target),
                )
                for table in filter(len, (states, *solution)):
                    table[copies] = table.take(originals, axis=0)

    def solve(self, advance: Callable[[float], Any]) -> tuple[Floats, Solution]:
        """Give every window's counts and solution."""
        counts = empty(self._n_models, N_COUNTS)
        solution = new_solution(self._n_models, self._settings)
        self._roll(counts, solution, advance)
        return counts, solution

    def states(self) -> Floats:
        """Give every window's state."""
        states = empty(self._n_models, state_size(self.n_columns))
        self._roll(states, new_solution(0, self._settings), lambda _: None)
        return states


class Spans(NamedTuple):
    """The rows of each row's window, which may be none. Neither end ever falls."""

    starts: Ints
    stops: Ints


class GapSlider:
    """Windows that end before their rows. Most are a slider's own, and the rest are merged."""

    def __init__(self, slider: Slider, spans: Spans) -> None:
        self._slider, self._spans = slider, spans
        self.n_columns, self.n_targets = slider.n_columns, slider.n_targets
        self.fading_between = slider.fading_between

    def states_at(self, rows: Ints) -> Floats:
        """Give the states of some rising rows' windows: (rows, targets, state)."""
        starts, stops = self._spans.starts[rows], self._spans.stops[rows]
        is_new = (np.diff(starts, prepend=-1) != 0) | (np.diff(stops, prepend=-1) != 0)
        starts, stops = starts[is_new], stops[is_new]
        states = np.zeros((len(starts), self.n_targets, state_size(self.n_columns)))
        has_rows = starts < stops
        states[has_rows] = self._slider.states_between(starts[has_rows], stops[has_rows])
        return states[np.cumsum(is_new) - 1]

    def _moved(
        self, tables: list[Floats], finish: Callable[[Floats], list[Floats]]
    ) -> list[Floats]:
        """Turn tables of the slider's windows into ours. `finish` makes their rows from states."""
        slider, (starts, stops) = self._slider, self._spans
        rows, lasts = np.arange(len(stops)), np.maximum(stops - 1, 0)
        is_shared = (starts < stops) & (slider._windows.starts[lasts] == starts)
        if slider._ends is not None:
            is_shared &= slider._ends[lasts] == lasts
        sources = empty(len(rows) * self.n_targets, dtype=np.int64)
        for target in range(self.n_targets):
            sources[slider._models(rows, target)] = slider._models(lasts, target)
        tables = [table.take(sources, axis=0) for table in tables]
        others, size = np.flatnonzero(~is_shared), state_size(self.n_columns)
        for span in workers.spans(len(others), max(_MERGED_CELLS // (size * self.n_targets), 1)):
            states = self.states_at(others[span])
            for target in range(self.n_targets):
                models = slider._models(others[span], target)
                for table, part in zip(tables, finish(states[:, target].copy()), strict=True):
                    table[models] = part
        return tables

    def solve(self, advance: Callable[[float], Any]) -> tuple[Floats, Solution]:
        """Give every window's counts and solution."""
        slider = self._slider

        def finish(states: Floats) -> list[Floats]:
            return [states[:, :N_COUNTS], *solve(states, slider._settings, slider._threads)[:-1]]

        counts, solution = slider.solve(advance)
        counts, estimates, errors, summary = self._moved([counts, *solution[:-1]], finish)
        return counts, Solution(estimates, errors, summary, solution.whitener[:0])

    def states(self) -> Floats:
        """Give every window's state."""
        return self._moved([self._slider.states()], lambda states: [states])[0]
