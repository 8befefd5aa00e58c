"""Second passes: going over rows again, each with its fitted model."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.grouping import keys as keying
from fastols.data.grouping.windows import Part, Window
from fastols.engine import workers
from fastols.engine.buffers import as_slice, empty
from fastols.engine.progress import Progress
from fastols.engine.projecting import Fitted
from fastols.errors import DataError
from fastols.fitting.job import Job
from fastols.fitting.models import Models
from fastols_kernels.inference import rowwise
from fastols_kernels.inference.projection import N_TALLIES, ROWS_SEEN, SQUARES_SEEN
from fastols_kernels.layout import N_ROWS, Floats, Ints, Segments

Consumer = Callable[[Floats, Ints, Ints], None]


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


def groups_of(window: Window, names: Sequence[str], known: Sequence[pa.Array]) -> Ints:
    """Find the window's keys among the fit's. New data may hold them in other types."""
    if not known:
        return np.zeros(1, np.int64)
    if all(key.type == other.type for key, other in zip(window.keys, known, strict=True)):
        return keying.locate(window.keys, known)
    pairs = [
        keying.conformed(f"Key column {name!r}", key, other.type)
        for name, key, other in zip(names, window.keys, known, strict=True)
    ]
    places, distinct = keying.rank([key for key, _ in pairs])
    is_foreign = np.any([own for _, own in pairs], axis=0)
    return np.where(is_foreign, -1, keying.locate(distinct, known)[places])


def visits_to(
    window: Window, names: Sequence[str], keys: Sequence[pa.Array], models: Ints
) -> list[Visit]:
    """List the tasks that have a model. `models` has a row for each key and a column per target."""
    groups = groups_of(window, names, keys) if keys else None
    visits = []
    for part in window.parts if len(models) else ():
        own = models
        if groups is not None:
            own_groups = groups[window.groups[part.segments]]
            own = np.where(own_groups[:, None] < 0, -1, models[own_groups])
        highest = own[0] if len(own) == 1 else own.max(axis=0)
        targets = [target for target, model in enumerate(highest.tolist()) if model >= 0]
        shared = part.shared(len(targets))
        visits += [Visit(shared, target, own[:, target].copy()) for target in targets]
    return visits


def model_constants(models: Models) -> Floats:
    """Give what the row kernels need to know of each model, beside its basis."""
    constants: Floats = empty(len(models.rank), rowwise.N_CONSTANTS)
    constants[:, rowwise.RSE], constants[:, rowwise.DF_RESID] = models.rse, models.df_resid
    constants[:, rowwise.RANK], constants[:, rowwise.CRITICAL] = models.rank, 0
    return constants


def check_unchanged(models: Models, seen: Floats, purpose: str) -> None:
    """Refuse a pass whose tallies, a row for each kind, are not those of the fit's rows."""
    is_changed = (seen[ROWS_SEEN] != models.states[:, N_ROWS]) & ~np.isnan(models.rank)
    is_changed |= models.has_sure_residuals & ~(
        abs(seen[SQUARES_SEEN] - models.df_resid) <= 1e-5 * models.df_resid
    )
    if np.count_nonzero(is_changed):
        raise DataError(
            f"{purpose} takes a second pass over the rows, but the data has changed since the "
            "fit. Fit again."
        )


class Pass:
    """A pass over a job's rows. If they are the rows of the fit, it checks that they still are."""

    def __init__(
        self,
        job: Job,
        models: Models,
        keys: Sequence[pa.Array],
        purpose: str,
        at_hand: Window | None = None,
    ) -> None:
        if not job.predicting:
            job.source.check_rereadable(purpose)
        self.job, self.models = job, models
        self._keys, self._purpose, self._at_hand = keys, purpose, at_hand
        numbers = np.arange(len(models.rank))
        numbers[np.isnan(models.rank)] = -1
        self._numbers = numbers.reshape(-1, len(job.design.targets))
        self.constants = model_constants(models)
        self._noted: list[tuple[Ints, Floats]] = []

    def windows(self, more: Sequence[str] = ()) -> Iterator[tuple[Window, list[Visit]]]:
        """Give each window with its tasks."""
        job, is_checked = self.job, not (self.job.predicting or self._at_hand)
        seen = np.zeros((N_TALLIES, len(self.constants) + 1))  # last, segments with no model
        with Progress(self._purpose, job.source.n_rows, job.progress and None) as progress:
            for window in [self._at_hand] if self._at_hand else job.windows(more):
                yield window, visits_to(window, job.grouping.names, self._keys, self._numbers)
                for models, tallies in self._noted if is_checked else ():
                    for field in range(N_TALLIES):
                        np.add.at(seen[field], models, tallies[:, field])
                self._noted.clear()
                progress.advance(window.n_rows)
                del window  # before the next one is sorted
        self.seen = seen[:, :-1]
        if is_checked and not job.source.is_shard:
            check_unchanged(self.models, self.seen, self._purpose)

    def fitted(self, visit: Visit) -> Fitted:
        """Give a task's rows and models."""
        rows = as_slice(np.maximum(visit.models, 0))
        constants = self.constants[rows].copy()
        constants[:, rowwise.RANK][visit.models < 0] = np.nan
        bases = self.models.packed_bases(rows)
        numbers = visit.part.numbers()
        return Fitted(
            numbers.columns,
            visit.segments(len(self.job.design.targets)),
            bases,
            constants,
            self.job.frequency,
            numbers.owners,
        )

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
        self, produce: Callable[[Fitted], tuple[Floats, Floats]], consume: Consumer
    ) -> None:
        """Turn each task's rows into values and tallies, and pass the values on in row order.

        The consumer also gets the segments' bounds and models. Threads share the models, not
        the rows, and each sees -1 for the models of the others.
        """

        def values_of(visit: Visit) -> Floats:
            values, tallies = produce(self.fitted(visit))
            self.note(visit, tallies)
            return values

        for _, visits in self.windows():
            for first in range(0, len(visits), self.job.threads):
                wave = visits[first : first + self.job.threads]
                self._consume_wave(wave, self.run(values_of, wave), consume)

    def _consume_wave(
        self,
        wave: Sequence[Visit],
        values: Sequence[Floats],
        consume: Consumer,
    ) -> None:
        if len(wave) == 1:
            return consume(values[0], wave[0].part.bounds, wave[0].models)
        numbers = np.concatenate([visit.models[visit.models >= 0] for visit in wave])
        lowest, n_models = numbers.min(), int(np.ptp(numbers)) + 1

        def consume_share(share: slice) -> None:
            for visit, own_values in zip(wave, values, strict=True):
                is_own = (visit.models >= lowest + share.start) & (
                    visit.models < lowest + share.stop
                )
                consume(own_values, visit.part.bounds, np.where(is_own, visit.models, -1))

        shares = workers.spans(n_models, -(-n_models // len(wave)))
        workers.run(
            consume_share,
            shares,
            self.job.threads,
            sum(own.size for own in values) * self.job.design.n_columns,
        )
