"""A job: the data, the model, and how to run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.dask import Cluster
from fastols.data.columns.numbers import Numbers, as_floats, describe, readable
from fastols.data.columns.rows import Column, Rows, decoded
from fastols.data.grouping.chunks import Grouping, Walk, Window, is_one_task, whole_window, windows
from fastols.data.sources.base import AbsentSource, Source
from fastols.data.sources.views import GroupView, OrderedView
from fastols.engine.solving import solve
from fastols.errors import ColumnError
from fastols.fitting.batches import Batch
from fastols.fitting.labels import Labels
from fastols.fitting.models import Models
from fastols.spec.formula.design import Design, make_design
from fastols.spec.formula.learning import with_used_levels
from fastols.spec.formula.parse import Parsed
from fastols.spec.formula.survey import Survey
from fastols_kernels.layout import Flags, Floats
from fastols_kernels.linear.solve import Settings, Solution


@dataclass
class Job:
    """The data, the model, and how to run."""

    source: Source
    parsed: Parsed
    design: Design
    grouping: Grouping
    key_fields: list[pa.Field]  # in their input types
    weights: str | None
    frequency: bool  # the weights count rows
    threads: int
    progress: bool | None
    cluster: Cluster | None
    # More columns by their role, such as `cluster`. A row with a null in one is dropped.
    roles: dict[str, str] = field(default_factory=dict)
    predicting: bool = False  # the rows have no targets
    # The values of each ordered dictionary key, as the data first declared them.
    declared: dict[str, pa.Array] = field(default_factory=dict)
    batches: Sequence[Batch] | None = None  # that the models hold, if not just the source's rows

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "source": AbsentSource("the rows were not pickled with the fit", self.source),
            "cluster": None,
        }

    @property
    def inputs(self) -> list[str]:
        """The data's columns that the job reads."""
        names = self.design.predictor_inputs if self.predicting else self.design.inputs
        weights = [] if self.weights is None else [self.weights]
        keys = [*self.grouping.stored_names, *self.design.learnt.key_names]
        return list(dict.fromkeys([*names, *weights, *self.roles.values(), *keys]))

    def _checked_weights(self, rows: Rows) -> Column | None:
        if self.weights is None:
            return None
        column = readable(rows.columns[self.weights])
        values = np.asarray(column)
        faults = {"negative": values < 0}
        if self.frequency and values.dtype.kind == "f":
            faults["fractional, though frequency weights count rows"] = values > np.floor(values)
        for fault, at_fault in faults.items():
            if at_fault.any():
                row = int(at_fault.argmax())
                raise ColumnError(
                    f"Weight column {self.weights!r} has {values[row]} at row "
                    f"{self.source.offset + rows.first + row:,}, which is {fault}. Mend or filter "
                    "such rows."
                )
        return column

    def _columns(self, rows: Rows) -> list[Column]:
        return self.design.columns(rows, list(self.roles.values()), predicting=self.predicting)

    def numbers(self, rows: Rows) -> Numbers:
        """Give the weights and the model's columns for some rows."""
        return describe(self._checked_weights(rows), self._columns(rows), rows.n_rows)

    def _note_declared(self, rows: Rows) -> Rows:
        for name in set(self.grouping.names) - set(self.declared):
            chunks = getattr(rows.columns.get(name), "chunks", None)
            if chunks and getattr(chunks[0].type, "ordered", False):
                self.declared[name] = decoded(chunks[0].dictionary)
        return rows

    def settings(self, thorough: bool = False, min_rows: float = 0.0) -> Settings:
        """Give what the solver needs to know of the model."""
        design = self.design
        precision = np.array([0.0, *design.precision, design.target_rounding.relative])
        noise = np.array([0.0, *design.noise, design.target_rounding.absolute])
        return Settings(precision, noise, design.intercept, self.frequency, thorough, min_rows)

    def models(
        self, states: Floats, settings: Settings | None = None, solution: Solution | None = None
    ) -> Models:
        """Give the models of some states, which are solved here unless they have been."""
        settings = settings or self.settings()
        solution = solution or solve(states, settings, self.threads)
        return Models(states, settings, solution, self.threads, self.design.factor_columns)

    def labels(self, keys: list[pa.Array]) -> Labels:
        """Name the models of some groups."""
        return Labels(self.key_fields, keys, self.declared, self.design.targets)

    def stretches(self, more: Sequence[str] = ()) -> Iterator[Rows]:
        """Read the data from its start, with some more columns if wanted."""
        names = list(dict.fromkeys([*self.inputs, *more]))
        return map(self._note_declared, self.source.read(names, self.threads))

    def small_window(self, more: Sequence[str] = ()) -> Window | None:
        """Give all the rows, if they are one group, at hand, and too few to cut up."""
        source, design = self.source, self.design
        n_cells = (source.n_rows or 0) * (design.n_columns + len(design.targets))
        if self.grouping.names or not source.is_in_memory or not is_one_task(n_cells):
            return None
        (rows,) = source.read([*self.inputs, *more], 1)
        return whole_window(rows, self.numbers(rows))

    def windows(self, more: Sequence[str] = ()) -> Iterator[Window]:
        """Read the data from its start, as windows."""
        if small := self.small_window(more):
            return iter([small])
        design = self.design
        walk = Walk(
            self.grouping,
            self.numbers,
            design.n_columns,
            len(design.targets),
            design.is_built,
            self.threads,
            self.source.is_in_memory,
            self.source.is_shard,
        )
        return windows(self.stretches(more), walk)

    def on_shard(self, source: Source, threads: int = 1) -> "Job":
        """Give the job of one task, on a thread or in a cluster."""
        return replace(self, source=source, threads=threads, progress=False, cluster=None)

    def for_new_rows(self, source: Source, grouping: Grouping, weights: str | None = None) -> "Job":
        """Give the job of predicting some rows."""
        cleared: dict[str, Any] = {"frequency": False, "roles": {}, "declared": {}}
        return replace(
            self, source=source, grouping=grouping, weights=weights, predicting=True, **cleared
        )

    def for_group(self, key: Sequence[pa.Array], targets: Sequence[str]) -> "Job":
        """Give the job of some targets in one group, as if its rows were all the data."""
        source = GroupView(self.source, self.grouping, key) if self.grouping.names else self.source
        return replace(
            self,
            source=source,
            grouping=Grouping(),
            key_fields=[],
            design=replace(
                self.design.for_targets(targets), learnt=self.design.learnt.for_group(key)
            ),
        )

    def in_order(self, order_by: str | None) -> "Job":
        """Give the job with each group's rows in the order of a column, or in input order."""
        if order_by is None:
            return self
        return replace(self, source=OrderedView(self.source, self.grouping, order_by))

    def usable(self, rows: Rows) -> Flags:
        """Mark the rows that some target's model uses."""
        is_known = [
            ~np.isnan(np.atleast_2d(as_floats(column).T).T) for column in self._columns(rows)
        ]
        n_predictors = len(self.design.pieces)
        usable = np.any(np.hstack(is_known[n_predictors:]), axis=1)
        for block in is_known[:n_predictors]:
            usable &= block.all(axis=1)
        return (
            usable if self.weights is None else usable & (as_floats(rows.columns[self.weights]) > 0)
        )

    def without_unused_levels(self, is_part: bool = False) -> "Job | None":
        """Give the job without the levels that occur only in dropped rows, if there are any."""
        old, usable = self.design.learnt, (self.inputs, self.usable)
        survey = Survey(self.source, self.threads, self.progress, self.cluster, usable=usable)
        new = with_used_levels(self.design.factors, old, survey, is_part)
        if all(
            len(new.levels[node].values) in (0, len(levels.values))
            for node, levels in old.levels.items()
        ):
            return None
        return replace(self, design=make_design(self.parsed, new))
