"""Second passes: going over rows again, each with its fitted model."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Chunk, Part
from fastols.engine import workers
from fastols.engine.buffers import as_slice, empty, sizes_of
from fastols.engine.caching import cached
from fastols.engine.progress import Progress
from fastols.engine.projecting import Fitted
from fastols.errors import changed_data
from fastols.fitting.job import Job
from fastols.fitting.models import Models
from fastols.fitting.periods import PeriodLabels, is_in_order
from fastols_kernels.inference import rowwise
from fastols_kernels.inference.projection import IMBALANCE, N_TALLIES, ROWS_SEEN, SQUARES_SEEN
from fastols_kernels.layout import N_DROPPED, N_ROWS, SHIFT, Flags, Floats, Ints, Segments
from fastols_kernels.linear import solve as fields

# It takes a task's values, its segments' bounds and models, and its rows' periods.
Consumer = Callable[[Floats, Ints, Ints, Ints], None]


class Visit(NamedTuple):
    """One task: a part, a target, and each segment's model or -1."""

    part: Part
    target: int
    models: Ints

    def segments(self, n_targets: int) -> Segments:
        """Describe the task to a kernel."""
        bounds = self.part.bounds
        return Segments(
            bounds[:-1], bounds[1:], self.models, self.target, self.target + 1, n_targets
        )


def groups_of(chunk: Chunk, names: Sequence[str], known: Sequence[pa.Array]) -> Ints:
    """Find the chunk's keys among the fit's. New data may hold them in other types."""
    return keying.find(names, chunk.keys, known) if known else np.zeros(1, np.int64)


def visits_to(
    chunk: Chunk, names: Sequence[str], keys: Sequence[pa.Array], models: Ints
) -> list[Visit]:
    """List the tasks that have a model. `models` has a row for each key and a column per target."""
    groups = groups_of(chunk, names, keys) if keys else None
    visits = []
    for part in chunk.parts if len(models) else ():
        of_segments = models
        if groups is not None:
            part_groups = groups[chunk.groups[part.segments]]
            of_segments = np.where(part_groups[:, None] < 0, -1, models[part_groups])
        highest = of_segments[0] if len(of_segments) == 1 else of_segments.max(axis=0)
        targets = [target for target, model in enumerate(highest.tolist()) if model >= 0]
        shared = part.shared(len(targets))
        visits += [Visit(shared, target, of_segments[:, target].copy()) for target in targets]
    return visits


def model_constants(models: Models) -> Floats:
    """Give what the row kernels need to know of each model, beside its whitener."""
    constants: Floats = empty(len(models.rank), rowwise.N_CONSTANTS)
    constants[:, rowwise.RSE], constants[:, rowwise.DF_RESID] = models.rse, models.df_resid
    constants[:, rowwise.RANK], constants[:, rowwise.CRITICAL] = models.rank, 0
    return constants


def _most_imbalance(models: Models) -> Floats:
    """Give how far rounding may leave the normal equations from zero, with room to spare."""
    summary, n_columns = models.solution.summary, len(models.settings.precision)
    offset = abs(models.states[:, SHIFT + 2 * n_columns - 1])  # of the target, from its shift
    size = offset + summary[:, fields.EXPLAINED_NORM] + summary[:, fields.RESIDUAL_NORM]
    return (1e-8 + 1e-11 * summary[:, fields.CONDITION]) * n_columns**0.5 * size


def check_unchanged(models: Models, seen: Floats, purpose: str) -> None:
    """Refuse a pass whose tallies, a row for each kind, are not those of the fit's rows.

    Those rows have the fit's count and its RSS, and their residuals are orthogonal to the columns.
    """
    with np.errstate(all="ignore"):
        is_changed = models.has_sure_residuals & ~(
            abs(seen[SQUARES_SEEN] - models.df_resid) <= 1e-5 * models.df_resid
        )
        is_changed |= ~(abs(seen[IMBALANCE]) <= _most_imbalance(models))
    is_changed &= ~models.has_lost_digits
    is_changed |= seen[ROWS_SEEN] != models.states[:, N_ROWS]
    if np.count_nonzero(is_changed & ~np.isnan(models.rank)):
        raise changed_data(purpose)


class _Produced(NamedTuple):
    """A `Consumer`'s arguments."""

    values: Floats
    bounds: Ints
    models: Ints
    periods: Ints


class Pass:
    """A pass over a job's rows. If they are the rows of the fit, it checks that they still are.

    A chunk `at_hand` holds all the rows. With `order_by`, each group's rows come in its order.
    """

    def __init__(
        self,
        job: Job,
        models: Models,
        keys: Sequence[pa.Array],
        purpose: str,
        at_hand: Chunk | None = None,
        order_by: str | None = None,
    ) -> None:
        if not job.predicting:
            job.source.check_rereadable(purpose)
            if not at_hand and models.snapshot and not models.snapshot.is_current():
                raise changed_data(purpose)
        if order_by and not (at_hand and is_in_order(at_hand, order_by)):
            job, at_hand = job.in_order(order_by), None
        self.job, self.models, self.order_by = job, models, order_by
        self._keys, self._purpose, self._at_hand = keys, purpose, at_hand
        numbers = np.arange(len(models.rank))
        numbers[np.isnan(models.rank)] = -1
        self._numbers = numbers.reshape(-1, len(job.design.targets))
        self.constants = model_constants(models)
        self._noted: list[tuple[Ints, Floats]] = []

    def chunks(self, more: Sequence[str] = ()) -> Iterator[tuple[Chunk, list[Visit]]]:
        """Give each chunk with its tasks."""
        job, is_checked = self.job, not (self.job.predicting or self._at_hand)
        seen = np.zeros((N_TALLIES, len(self.constants) + 1))  # last, segments with no model
        with Progress(
            self._purpose, job.source.n_rows, job.execution.progress and None
        ) as progress:
            for chunk in [self._at_hand] if self._at_hand else job.chunks(more):
                yield chunk, visits_to(chunk, job.spec.grouping.names, self._keys, self._numbers)
                for models, tallies in self._noted if is_checked else ():
                    for field in range(N_TALLIES):
                        np.add.at(seen[field], models, tallies[:, field])
                self._noted.clear()
                progress.advance(chunk.n_rows)
                del chunk  # before the next one is sorted
        self.seen = seen[:, :-1]
        if is_checked and not job.source.is_shard:
            check_unchanged(self.models, self.seen, self._purpose)

    def fitted(self, visit: Visit) -> Fitted:
        """Give a task's rows and models."""
        rows = as_slice(np.maximum(visit.models, 0))
        constants = self.constants[rows].copy()
        constants[:, rowwise.RANK][visit.models < 0] = np.nan
        whiteners = self.models.packed_whiteners(rows)
        numbers = visit.part.numbers()
        return Fitted(
            numbers.columns,
            visit.segments(len(self.job.design.targets)),
            whiteners,
            constants,
            self.job.spec.frequency,
            numbers.owners,
        )

    @cached
    def _group_sizes(self) -> Floats:
        return self.models.states[:, N_ROWS] + self.models.states[:, N_DROPPED]

    def split(self, part: Part, models: Ints) -> tuple[Flags, Flags]:
        """Mark the segments that have all the rows of a model's group, and those that have some."""
        has_model = models >= 0
        n_rows = self._group_sizes[models]
        is_whole = has_model & (sizes_of(part.bounds) == n_rows)
        return is_whole, has_model ^ is_whole

    def note(self, visit: Visit, tallies: Floats) -> None:
        """Record what a task saw."""
        self._noted.append((visit.models, tallies))

    def run(
        self, task: Callable[[Visit], workers.Result], visits: Sequence[Visit]
    ) -> list[workers.Result]:
        """Run a task for each visit, on the job's threads."""
        cost = sum(int(visit.part.bounds[-1]) for visit in visits) * self.job.design.n_columns**2
        return workers.run(task, visits, self.job.threads, cost)

    def in_row_order(
        self, produce: Callable[[Visit, Ints], tuple[Floats, Ints]], consume: Consumer
    ) -> bool:
        """Turn each task's rows into values, and pass them on in row order. Tell if there were any.

        `produce` gets a task and its rows' periods. It gives the values, and for each segment the
        model to pass on, or -1. Threads that consume share out the models, not the rows.
        """

        def run_task(periods_of: Callable[[Part], Ints], visit: Visit) -> _Produced:
            periods = periods_of(visit.part)
            values, models = produce(visit, periods)
            return _Produced(values, visit.part.bounds, models, periods)

        labels, has_consumed = PeriodLabels(self.order_by), False
        for chunk, visits in self.chunks([self.order_by] if self.order_by else []):
            task = functools.partial(run_task, labels.of_chunk(chunk))
            for first in range(0, len(visits), self.job.threads):
                wave = self.run(task, visits[first : first + self.job.threads])
                if wave := [produced for produced in wave if produced.values.size]:
                    self._consume_wave(wave, consume)
                    has_consumed = True
        return has_consumed

    def _consume_wave(self, wave: Sequence[_Produced], consume: Consumer) -> None:
        if len(wave) == 1:
            return consume(*wave[0])
        numbers = np.concatenate([models[models >= 0] for _, _, models, _ in wave])
        lowest, n_models = numbers.min(), int(np.ptp(numbers)) + 1

        def consume_share(share: slice) -> None:
            for values, bounds, models, periods in wave:
                is_in_share = (models >= lowest + share.start) & (models < lowest + share.stop)
                consume(values, bounds, np.where(is_in_share, models, -1), periods)

        shares = workers.spans(n_models, -(-n_models // len(wave)))
        cost = sum(produced.values.size for produced in wave) * self.job.design.n_columns
        workers.run(consume_share, shares, self.job.threads, cost)
