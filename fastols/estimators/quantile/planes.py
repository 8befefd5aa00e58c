"""The passes of a quantile fit: one for its planes, and a later one for their covariances.

Least squares comes first. It decides each model's rank and status, and gives the coordinates in
which the simplex method works. Models come by group, then quantile, then target.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Chunk, Part
from fastols.engine import quantiles as engine
from fastols.engine import workers
from fastols.engine.buffers import as_slice, check_fits, sizes_of
from fastols.engine.machine import usable_memory
from fastols.engine.progress import Progress
from fastols.errors import changed_data
from fastols.fitting.estimation import narrower_job
from fastols.fitting.job import Job
from fastols.fitting.models import Models
from fastols.fitting.passes import groups_of
from fastols.fitting.prepared import whole_groups
from fastols.fitting.snapshot import take_snapshot
from fastols.fitting.states import factor_chunk
from fastols_kernels.layout import Columns, Flags, Floats, Ints
from fastols_kernels.linear.solve import CONDITION
from fastols_kernels.quantile.models import LOSS, Planes, Problems
from fastols_kernels.quantile.sandwich import Sandwiches

_TASK_COST = 2**22  # the models' rows, times the square of their columns
_MOST_KEPT_CELLS = 2**22


def _task_rows(job: Job) -> int:
    return max(_TASK_COST // max(job.design.n_columns, 8) ** 2, 1)


def _checked_bytes(job: Job, n_rows: int) -> int:
    """Give the scratch that a model of so many rows may need, or refuse it."""
    design = job.design
    n_bytes = engine.workspace_bytes(n_rows, design.n_columns)
    most_rows = int(n_rows * min(usable_memory() / 2 / n_bytes, 1))
    check_fits(
        n_bytes,
        f"A quantile model of {n_rows:,} rows and {len(design.terms):,} terms",
        f"Its rows must be in memory together, and the limit is half of that: about {most_rows:,} "
        "rows. Fit a sample or smaller groups, or use huber, which reads files in pieces.",
    )
    return n_bytes


def _for_models(
    chunk: Chunk,
    job: Job,
    groups: Ints,
    least_squares: Models,
    quantiles: Floats,
    is_wanted: Flags,
    compute: Callable[[Columns, Problems], None],
    progress: Progress,
) -> None:
    """Run a kernel on the wanted models of a chunk. `groups` has each segment's group."""
    n_targets = len(job.design.targets)
    per_group = len(quantiles) * n_targets

    def run(task: tuple[Part, Ints]) -> None:
        part, models = task
        segments, members = np.divmod(models, per_group)
        variants, targets = np.divmod(members, n_targets)
        of_models = groups[part.segments][segments]
        states = of_models * n_targets + targets
        problems = Problems(
            part.bounds[segments],
            part.bounds[segments + 1],
            targets,
            quantiles[variants],
            of_models * per_group + members,
            least_squares.packed_whiteners(as_slice(states)),
            least_squares.solution.summary[states, CONDITION],
        )
        numbers = part.numbers()
        compute(numbers.columns, problems)
        progress.advance((problems.stops - problems.starts).sum() / per_group)

    tasks: list[tuple[Part, Ints]] = []
    longest = 0
    for part in chunk.parts:
        models = np.flatnonzero(is_wanted.reshape(-1, per_group)[groups[part.segments]])
        sizes = sizes_of(part.bounds)[models // per_group]
        spans = workers.balanced_spans(sizes, 2 * _task_rows(job))
        shared = part.shared(len(spans))
        tasks += [(shared, models[span]) for span in spans]
        longest = max(longest, int(sizes.max(initial=0)))
    threads = int(min(job.threads, usable_memory() / 2 / _checked_bytes(job, longest)))
    workers.run(run, tasks, threads, 16 * chunk.n_rows * per_group * job.design.n_columns**2)


def _for_each_quantile(values: Any, n_targets: int, n_quantiles: int) -> Any:
    return np.repeat(values.reshape(-1, n_targets), n_quantiles, axis=0).ravel()


@dataclass
class FittedPlanes:
    """The planes of a job, with what it takes to estimate their covariances later."""

    job: Job
    quantiles: Floats
    keys: list[pa.Array]
    least_squares: Models
    planes: Planes
    kept: Sequence[Chunk] | None  # the rows, if they are few or cannot be read again

    @property
    def states(self) -> Ints:
        """The place of each model among those of least squares."""
        numbers = np.arange(len(self.least_squares.states))
        return _for_each_quantile(numbers, len(self.job.design.targets), len(self.quantiles))

    @property
    def model_quantiles(self) -> Floats:
        """The quantile of each model."""
        n_targets = len(self.job.design.targets)
        return np.tile(
            self.quantiles.repeat(n_targets), len(self.least_squares.states) // n_targets
        )

    def _chunks(self) -> Iterator[Chunk]:
        if self.kept is not None:
            return iter(self.kept)
        if (snapshot := self.least_squares.snapshot) and not snapshot.is_current():
            raise changed_data("A standard error")
        return whole_groups(self.job, part_rows=_task_rows(self.job))

    def covariances(self) -> Floats:
        """Go over the rows again, and give the terms' covariances in the planes' units."""
        job, models, losses = self.job, self.least_squares, self.planes.outcomes[:, LOSS]
        size, is_wanted = job.design.n_columns - 1, ~np.isnan(losses)
        check_fits(8 * len(losses) * size**2, f"The covariances of {len(losses):,} models")
        sandwiches = Sandwiches(
            engine.bandwidth_factors(self.model_quantiles, np.nan_to_num(models.n[self.states])),
            job.spec.frequency,
            np.full((len(losses), size, size), np.nan).reshape(len(losses), size**2),
            np.full(len(losses), np.nan),
        )
        compute = partial(engine.find_covariances, self.planes, sandwiches)
        wanted = job.execution.progress and None
        with Progress("Standard errors", job.source.n_rows, wanted) as progress:
            for chunk in self._chunks() if is_wanted.any() else ():
                groups = groups_of(chunk, job.spec.grouping.names, self.keys)[chunk.groups]
                if (groups < 0).any():
                    raise changed_data("A standard error")
                _for_models(
                    chunk, job, groups, models, self.quantiles, is_wanted, compute, progress
                )
        if not np.allclose(sandwiches.losses, losses, rtol=1e-9, atol=0, equal_nan=True):
            raise changed_data("A standard error")
        terms = slice(0 if job.design.intercept else 1, None)
        return sandwiches.covariances.reshape(len(losses), size, size)[:, terms, terms]


def _fit_chunk(chunk: Chunk, job: Job, quantiles: Floats, progress: Progress) -> FittedPlanes:
    design = job.design
    states = factor_chunk(chunk, job).states
    models = job.models(states.reshape(-1, states.shape[2]))
    n_models = len(models.states) * len(quantiles)
    check_fits(64 * n_models * design.n_columns, f"{n_models:,} quantile models")
    is_wanted = _for_each_quantile(~np.isnan(models.rank), len(design.targets), len(quantiles))
    planes = engine.new_planes(n_models, design.n_columns)
    compute = partial(engine.fit_planes, planes)
    _for_models(chunk, job, chunk.groups, models, quantiles, is_wanted, compute, progress)
    return FittedPlanes(job, quantiles, chunk.keys, models, planes, None)


def _joined(pieces: Sequence[FittedPlanes]) -> FittedPlanes:
    """Put the groups of several chunks in the order of their keys."""
    if len(pieces) == 1:
        return pieces[0]
    places, keys = keying.rank(keying.concatenate([piece.keys for piece in pieces]))
    order, job = np.argsort(places), pieces[0].job

    def in_order(arrays: Sequence[Floats]) -> Floats:
        rows = np.concatenate(arrays)
        return rows.reshape(len(order), -1)[order].reshape(rows.shape)

    models = job.models(in_order([piece.least_squares.states for piece in pieces]))
    planes = Planes._make(map(in_order, zip(*(piece.planes for piece in pieces), strict=True)))
    return FittedPlanes(job, pieces[0].quantiles, keys, models, planes, None)


def fit_planes(job: Job, quantiles: Floats) -> FittedPlanes:
    """Fit every model of a job at each quantile."""
    source, pieces, n_cells = job.source, [], 0
    kept: list[Chunk] | None = []
    if not job.spec.grouping.names:
        _checked_bytes(job, source.n_rows or 0)
    with Progress("Fitting", source.n_rows, job.execution.progress) as progress:
        for chunk in whole_groups(job, part_rows=_task_rows(job)):
            pieces.append(_fit_chunk(chunk, job, quantiles, progress))
            n_cells += chunk.n_rows * (job.design.n_columns + len(job.design.targets))
            is_let_go = source.files and n_cells > _MOST_KEPT_CELLS
            kept = None if kept is None or is_let_go else [*kept, chunk]
    fitted = _joined(pieces)
    if narrower := narrower_job(job, fitted.least_squares):
        return fit_planes(narrower, quantiles)
    if source.is_in_memory:
        fitted.least_squares.snapshot = take_snapshot(chunk.rows.columns.values())
    else:
        fitted.kept = kept
    return fitted
