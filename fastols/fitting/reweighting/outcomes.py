"""What the loop is given, and what it finds."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.grouping.chunks import Chunk
from fastols.engine import reweighting
from fastols.engine.buffers import as_slice, empty
from fastols.fitting.job import Job
from fastols.fitting.models import Models
from fastols.fitting.passes import Visit, visits_to
from fastols_kernels.layout import N_DROPPED, N_ROWS, Flags, Floats, Ints
from fastols_kernels.linear.solve import WHITENER_SCALE, WHITENER_SHIFT
from fastols_kernels.reweighted.fitting import Tables
from fastols_kernels.reweighted.records import N_RESULTS, Settings


class Start(NamedTuple):
    """The least-squares fits of a job's models, and the loss that is to take over."""

    keys: list[pa.Array]
    models: Models
    settings: Settings

    @property
    def n_columns(self) -> int:
        """The ones, the predictors and a target."""
        return len(self.models.settings.precision)

    def group_sizes(self, chosen: Ints | slice = slice(None)) -> Floats:
        """Count the rows of some models' groups, with those that are dropped."""
        counts = self.models.counts[chosen]
        return counts[:, N_ROWS] + counts[:, N_DROPPED]

    def tables(self, chosen: Ints, n_fields: int = N_RESULTS) -> Tables:
        """Give new tables for some models."""
        rows, solution = as_slice(chosen), self.models.solution
        whiteners = self.models.packed_whiteners(chosen if len(solution.whitener) else rows)
        return reweighting.new_tables(solution.summary[rows], whiteners, self.n_columns, n_fields)

    def visits(self, chunk: Chunk, job: Job, slots: Ints) -> list[Visit]:
        """List a chunk's tasks. `slots` has a number for each model, or -1 to pass it over."""
        table = slots.reshape(-1, len(job.design.targets))
        return visits_to(chunk, job.spec.grouping.names, self.keys, table)


class Outcomes(NamedTuple):
    """A row for each model. Columns are the ones and the predictors, less their shifts."""

    results: Floats  # the first fields of a record
    estimates: Floats
    covariances: Floats  # for a dispersion of 1, and for the columns times their scales
    shifts: Floats
    scales: Floats

    @classmethod
    def of(cls, tables: Tables) -> "Outcomes":
        """Read finished tables."""
        size = tables.estimates.shape[1]
        shifts, scales = (
            tables.whiteners[:, row * (size + 1) :][:, :size]
            for row in (WHITENER_SHIFT, WHITENER_SCALE)
        )
        results = tables.records[:, :N_RESULTS]
        return cls(results, tables.estimates, tables.covariances, shifts, scales)

    @classmethod
    def new(cls, n_models: int, size: int) -> "Outcomes":
        """Allocate them."""
        return cls._make(empty(n_models, count) for count in (N_RESULTS, size, size**2, size, size))

    def fill(self, models: Ints, found: "Outcomes") -> None:
        """Write some models' rows."""
        rows = as_slice(models)
        for table, part in zip(self, found, strict=True):
            table[rows] = part


def numbered(is_chosen: Flags) -> Ints:
    """Give each chosen model its own number, and the others -1."""
    return np.where(is_chosen, np.arange(len(is_chosen)), -1)
