"""The passes over the data that estimate a job's models."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data import keys as keying
from fastols.data.rows import plain_type
from fastols.data.windows import Part, Window
from fastols.engine import workers
from fastols.engine.buffers import empty
from fastols.engine.factoring import factor_segments
from fastols.engine.merging import assign_slots, merge_slots
from fastols.engine.refining import Refinement, needs_refining
from fastols.engine.solving import solve
from fastols.job import Job
from fastols.progress import Progress
from fastols_kernels.layout import Floats, Ints, Segments, state_size
from fastols_kernels.solve import Settings, Solution

_TASK_CELLS = 2**23
_UNMERGED_BYTES = 2**26
_THOROUGH_CELLS = 2**20
_MOST_REFINEMENTS = 4


class Groups(NamedTuple):
    """The states of some groups, shaped (groups, targets, state)."""

    keys: list[pa.Array]  # distinct and in order; no columns if there is one group
    states: Floats


class Estimates(NamedTuple):
    """A state and a solution for each model: group by group, then target by target."""

    keys: list[pa.Array]
    states: Floats
    settings: Settings
    solution: Solution


def _cost(window: Window, job: Job) -> int:
    n_columns = job.design.n_columns
    return (window.n_rows + len(window.groups) * n_columns) * n_columns**2 * len(job.design.targets)


def _factor_window(window: Window, job: Job, progress: Progress) -> Groups:
    n_columns, n_targets = job.design.n_columns, len(job.design.targets)
    slots = assign_slots(window.groups, window.n_groups)
    states = empty(len(window.groups), n_targets, state_size(n_columns))
    flat = states.reshape(-1, states.shape[2])

    def factor(task: tuple[Part, slice]) -> None:
        part, targets = task
        own_slots = slots.of_parts[part.segments]
        segments = Segments(
            part.bounds[:-1], part.bounds[1:], own_slots, targets.start, targets.stop, n_targets
        )
        numbers = part.numbers()
        factor_segments(numbers.columns, segments, flat)
        progress.advance(numbers.columns.n_rows * (targets.stop - targets.start) / n_targets)

    tasks = [
        (part, targets)
        for part in window.parts
        for targets in workers.spans(
            n_targets, _TASK_CELLS // (n_columns * (int(part.bounds[-1]) + n_columns))
        )
    ]
    workers.run(factor, tasks, job.threads, _cost(window, job))
    return Groups(window.keys, merge_slots(states, slots, n_columns, job.threads))


def merge_groups(pieces: Sequence[Groups], n_columns: int, threads: int) -> Groups:
    """Join the groups of several stretches of rows, merging those that share a key."""
    if len(pieces) == 1:
        return pieces[0]
    groups = np.zeros(len(pieces), np.int64)
    keys: list[pa.Array] = []
    if pieces[0].keys:
        groups, keys = keying.rank(keying.concatenate([piece.keys for piece in pieces]))
    slots = assign_slots(groups, len(keys[0]) if keys else 1)
    states = empty(len(groups), *pieces[0].states.shape[1:])
    first = 0
    for piece in pieces:
        states[slots.of_parts[first : first + len(piece.states)]] = piece.states
        first += len(piece.states)
    return Groups(keys, merge_slots(states, slots, n_columns, threads))


def _no_groups(job: Job) -> Groups:
    keys = [pa.nulls(0, plain_type(job.source.types(name)[0])) for name in job.grouping.names]
    return Groups(keys, np.empty((0, len(job.design.targets), state_size(job.design.n_columns))))


def _refine_window(window: Window, models: Ints, refinement: Refinement, job: Job) -> None:
    """Add a window's gradients. `models` has a row per group and a column per target."""
    n_targets = models.shape[1]

    def gradients(task: tuple[Part, int, Ints]) -> Floats:
        part, target, own_models = task
        segments = Segments(
            part.bounds[:-1], part.bounds[1:], own_models, target, target + 1, n_targets
        )
        numbers = part.numbers()
        return refinement.sum_gradients(numbers.columns, segments, own_models)

    tasks = []
    for part in window.parts:
        own = models[window.groups[part.segments]]
        tasks += [
            (part, int(target), own[:, target].copy())
            for target in np.flatnonzero((own >= 0).any(axis=0))
        ]
    for sums, task in zip(workers.run(gradients, tasks, job.threads), tasks, strict=True):
        refinement.add(sums, task[2])


def _refine(estimates: Estimates, windows: Callable[[], Iterable[Window]], job: Job) -> None:
    """Refine the ill-conditioned models, with a pass over the windows for each step."""
    chosen = needs_refining(estimates.solution, estimates.settings)
    if not len(chosen):
        return
    n_targets = len(job.design.targets)
    refinement = Refinement(
        chosen, estimates.states, estimates.solution, estimates.settings, job.threads
    )
    groups = chosen // n_targets
    is_first = np.diff(groups, prepend=-1) > 0
    places = (np.cumsum(is_first) - 1) * n_targets + chosen % n_targets
    keys = keying.take(estimates.keys, groups[is_first]) if estimates.keys else []
    for _ in range(_MOST_REFINEMENTS):
        unfinished = refinement.unfinished()
        if not len(unfinished):
            break
        # The spare last row answers for the groups that are not chosen.
        models = np.full((np.count_nonzero(is_first) + 1, n_targets), -1)
        models.reshape(-1)[places[unfinished]] = unfinished
        with Progress("Refining", job.source.n_rows, job.progress and None) as progress:
            for window in windows():
                rows = keying.locate(window.keys, keys) if keys else [0]
                _refine_window(window, models[rows], refinement, job)
                progress.advance(window.n_rows)
        refinement.end_pass()


def estimate(job: Job) -> Estimates:
    """Fit every model of a job."""
    design = job.design
    pieces: list[Groups] = []
    only_window, n_rows = None, 0
    with Progress("Fitting", job.source.n_rows, job.progress) as progress:
        for window in job.windows():
            only_window = None if pieces else window
            n_rows += window.n_rows
            pieces.append(_factor_window(window, job, progress))
            del window
            # Merging when the states have doubled bounds both the memory and the total work.
            if sum(piece.states.nbytes for piece in pieces[1:]) > max(
                pieces[0].states.nbytes, _UNMERGED_BYTES
            ):
                pieces = [merge_groups(pieces, design.n_columns, job.threads)]
    keys, states = (
        merge_groups(pieces, design.n_columns, job.threads) if pieces else _no_groups(job)
    )
    del pieces
    states = states.reshape(-1, states.shape[2])
    thorough = n_rows * design.n_columns <= _THOROUGH_CELLS
    settings = Settings(
        np.array([0.0, *design.precision, 0.0]), design.intercept, job.frequency, thorough
    )
    estimates = Estimates(keys, states, settings, solve(states, settings, job.threads))
    if only_window:
        _refine(estimates, lambda: [only_window], job)
    elif job.source.can_reread:
        _refine(estimates, job.windows, job)
    return estimates
