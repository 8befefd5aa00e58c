"""The passes over the data that estimate a job's models."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastols.analysis import Analysis
from fastols.cluster import Cluster
from fastols.data import keys as keying
from fastols.data.sources import Source, number_shards
from fastols.data.windows import Part, Window, looks_scattered
from fastols.engine import workers
from fastols.engine.buffers import as_slice, check_fits, empty
from fastols.engine.factoring import factor_segments
from fastols.engine.merging import assign_slots, merge_slots
from fastols.engine.refining import Refinement, needs_refining
from fastols.engine.small import MOST_COLUMNS, solve_small
from fastols.engine.solving import solve
from fastols.errors import DataError
from fastols.job import Job
from fastols.labels import Labels
from fastols.models import Models
from fastols.passes import Visit, visits_to
from fastols.progress import Progress
from fastols_kernels.layout import Floats, Ints, Segments, state_size
from fastols_kernels.solve import Settings, Solution

_TASK_CELLS, _FEWEST_TARGETS = 2**21, 512
_SHARD_CELLS = 2**22
_UNMERGED_BYTES = 2**25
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


def _new_states(n_groups: int, job: Job) -> Floats:
    design = job.design
    shape = n_groups, len(design.targets), state_size(design.n_columns)
    if 8 * math.prod(shape) > 2**30:
        widest = max(design.effects, key=lambda effect: len(effect.places), default=None)
        mend = (
            f"Use fewer groups, or fewer columns: {widest.name} has {len(widest.places):,}."
            if widest
            else "Use fewer groups."
        )
        check_fits(
            8 * math.prod(shape),
            f"{n_groups * shape[1]:,} models of {len(design.terms):,} terms",
            mend,
        )
    return empty(*shape)


def _factor_window(window: Window, job: Job, advance: Callable[[float], None]) -> Groups:
    n_columns, n_targets = job.design.n_columns, len(job.design.targets)
    slots = assign_slots(window.groups, window.n_groups)
    states = _new_states(len(window.groups), job)
    flat = states.reshape(-1, states.shape[2])

    def factor(task: tuple[Part, slice]) -> None:
        part, targets = task
        own_slots = slots.of_parts[part.segments]
        segments = Segments(
            part.bounds[:-1], part.bounds[1:], own_slots, targets.start, targets.stop, n_targets
        )
        numbers = part.numbers()
        factor_segments(numbers.columns, segments, flat)
        advance(numbers.columns.n_rows * (targets.stop - targets.start) / n_targets)

    tasks: list[tuple[Part, slice]] = []
    for part in window.parts:
        n_cells = int(part.bounds[-1]) + n_columns * (len(part.bounds) - 1) * n_columns
        spans = workers.spans(n_targets, max(_TASK_CELLS // n_cells, _FEWEST_TARGETS))
        tasks += itertools.product([part.shared(len(spans))], spans)
    workers.run(factor, tasks, job.threads, _cost(window, job))
    return Groups(window.keys, merge_slots(states, slots, n_columns, job.threads))


def merge_groups(pieces: Sequence[Groups], job: Job) -> Groups:
    """Join the groups of several stretches of rows, merging those that share a key."""
    if len(pieces) == 1:
        return pieces[0]
    groups = np.zeros(len(pieces), np.int64)
    keys: list[pa.Array] = []
    if pieces[0].keys:
        groups, keys = keying.rank(keying.concatenate([piece.keys for piece in pieces]))
    slots = assign_slots(groups, len(keys[0]) if keys else 1)
    states = _new_states(len(groups), job)
    ends = itertools.accumulate(len(piece.states) for piece in pieces)

    def place(item: tuple[Groups, int]) -> None:
        (_, own), end = item
        rows = slots.of_parts[end - len(own) : end]
        for span in (slice(1), slice(1, -1), slice(-1, None)):  # the ends may be spare slots
            states[as_slice(rows[span])] = own[span]

    threads = job.threads if states.nbytes > _UNMERGED_BYTES // 8 else 1
    workers.run(place, list(zip(pieces, ends, strict=True)), threads)
    return Groups(keys, merge_slots(states, slots, job.design.n_columns, job.threads))


def _refine_window(visits: list[Visit], refinement: Refinement, job: Job) -> None:
    def gradients(visit: Visit) -> Floats:
        numbers = visit.part.numbers()
        return refinement.sum_gradients(
            numbers.columns, visit.segments(len(job.design.targets)), visit.models
        )

    for sums, visit in zip(workers.run(gradients, visits, job.threads), visits, strict=True):
        refinement.add(sums, visit.models)


def _refining_pass(
    job: Job, windows: Iterable[Window], refinement: Refinement, keys: list[pa.Array], models: Ints
) -> None:
    with Progress("Refining", job.source.n_rows, job.progress and None) as progress:
        for window in windows:
            _refine_window(visits_to(window, job.grouping.names, keys, models), refinement, job)
            progress.advance(window.n_rows)


def _shard_gradients(source: Source, job: Job, refinement: Refinement, *visited: Any) -> Floats:
    job = job.on_shard(source)
    _refining_pass(job, job.windows(), refinement, *visited)
    return refinement.totals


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
        models = np.full((np.count_nonzero(is_first), n_targets), -1)
        models.reshape(-1)[places[unfinished]] = unfinished
        if job.cluster:
            for totals in job.cluster.gather(
                job.source, _shard_gradients, job, refinement, keys, models
            ):
                refinement.add(np.array(totals), np.arange(len(totals)))
        else:
            _refining_pass(job, windows(), refinement, keys, models)
        refinement.end_pass()


def _shard_states(
    source: Source, job: Job, threads: int = 1
) -> tuple[Groups, tuple[dict[str, pa.Array], int]]:
    job = replace(job.on_shard(source, threads), declared={})
    groups, _, n_rows = _gather(job)
    return groups, (job.declared, n_rows)


def _merge_shards(pieces: Sequence[Any], job: Job) -> Groups:
    return merge_groups([Groups(*piece) for piece in pieces], replace(job, threads=1))


def _gather_on_cluster(job: Job, cluster: Cluster) -> tuple[Groups, None, int]:
    shards = cluster.map(job.source, _shard_states, job)
    notes = cluster.results(cluster.part(shards, 1))
    for declared, _ in reversed(notes):
        job.declared.update(declared)
    pieces = cluster.merge_by_key(cluster.part(shards, 0), _merge_shards, job)
    states = _new_states(sum(len(own) for _, own in pieces), job)
    np.concatenate([own for _, own in pieces], out=states)
    keys = keying.concatenate([own for own, _ in pieces])
    return Groups(keys, states), None, sum(n_rows for _, n_rows in notes)


def _local_shards(job: Job) -> list[Source]:
    """Cut large files for the threads, unless their keys are shuffled: long sorts are quicker."""
    if not job.source.n_stored_rows:
        return []
    n_inputs = max(len(job.inputs), len(job.design.targets))  # a bundle has one name
    count = job.source.n_stored_rows * (n_inputs + 1) // _SHARD_CELLS
    shards = (count > 1 and not job.source.needs_offset and job.source.shards(count)) or []
    if len(shards) > 1 and job.grouping.names:
        keys = next(shards[0].read(job.grouping.names, 1))
        if looks_scattered(keys, job.grouping, job.design.n_columns):
            return []
    return shards


def _pieces(job: Job, progress: Progress) -> Iterator[tuple[Groups, Window | None, int]]:
    """Factor each window, or each shard of large files, which one thread then also decodes."""
    shards = _local_shards(job)
    if len(shards) < 2:
        for window in job.windows():
            yield _factor_window(window, job, progress.advance), window, window.n_rows
            del window
        return
    number_shards(shards, [shard.n_rows or 0 for shard in shards])
    inner = -(-job.threads // len(shards))
    for wave in workers.spans(len(shards), 3 * job.threads):
        results = workers.run(lambda own: _shard_states(own, job, inner), shards[wave], job.threads)
        while results:
            groups, (declared, n_rows) = results.pop(0)
            job.declared.update(declared | job.declared)
            progress.advance(n_rows)
            yield groups, None, n_rows


def _gather(job: Job) -> tuple[Groups, Window | None, int]:
    """Give every group's states, the window if there was only one, and the count of rows."""
    if job.cluster:
        return _gather_on_cluster(job, job.cluster)
    if not job.progress and (small := job.small_window()):
        return _factor_window(small, job, lambda _: None), small, small.n_rows
    pieces: list[Groups] = []
    only_window, n_rows = None, 0
    with Progress("Fitting", job.source.n_rows, job.progress) as progress:
        for groups, window, n_own in _pieces(job, progress):
            only_window = None if pieces or n_own < job.source.n_stored_rows else window
            n_rows += n_own
            pieces.append(groups)
            del groups, window
            # Merging when the states have doubled bounds both the memory and the total work.
            unmerged = sum(piece.states.nbytes for piece in pieces[1:])
            if unmerged > max(pieces[0].states.nbytes, _UNMERGED_BYTES):
                pieces = [merge_groups(pieces, job)]
    return merge_groups(pieces, job), only_window, n_rows


def group_states(job: Job) -> Groups:
    """Give every group's states."""
    return _gather(job)[0]


def _fit(job: Job, refine: bool) -> tuple[Estimates, Window | None]:
    design = job.design
    is_narrow = len(design.targets) == 1 and design.n_columns <= MOST_COLUMNS
    if is_narrow and not job.progress and (small := job.small_window()):
        settings = job.settings(thorough=True)
        if solved := solve_small(small.parts[0].numbers().columns, settings):
            return Estimates([], solved[0], settings, solved[1]), small
    (keys, states), only_window, n_rows = _gather(job)
    states = states.reshape(-1, states.shape[2])
    settings = job.settings(thorough=n_rows * design.n_columns <= _THOROUGH_CELLS)
    estimates = Estimates(keys, states, settings, solve(states, settings, job.threads))
    if refine and only_window:
        _refine(estimates, lambda: [only_window], job)
    elif refine and not job.source.obstacle:
        # Another library's stream may prove to be one-shot, and then keeps QR's accuracy.
        with contextlib.nullcontext() if job.source.files else contextlib.suppress(DataError):
            _refine(estimates, job.windows, job)
    return estimates, only_window


def estimate(job: Job, refine: bool = True) -> tuple[Analysis, Window | None]:
    """Fit every model with the classical covariance. Give its window too, if there was only one."""
    (keys, states, settings, solution), only_window = _fit(job, refine)
    models = Models(states, settings, solution, job.threads, job.design.factor_columns)
    # A level that only dropped rows have would leave every model short of full rank.
    is_suspect = (
        job.design.factors
        and models.n_dropped.any()
        and not (models.rank == len(job.design.terms)).any()
    )
    if is_suspect and (narrower := job.without_unused_levels()):
        return estimate(narrower, refine)
    labels = Labels(job.key_fields, keys, job.declared, job.design.targets)
    return Analysis(job, models, labels), only_window
