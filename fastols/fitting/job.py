"""A job: the data, the model, and how to run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.columns.numbers import Numbers, as_floats, describe, is_readable, readable
from fastols.data.columns.rows import Column, Rows
from fastols.data.grouping.chunks import (
    Chunk,
    ChunkPlan,
    Grouping,
    chunks,
    is_one_task,
    whole_chunk,
)
from fastols.data.sources.base import AbsentSource, Source
from fastols.data.sources.views import GroupView, OrderedView
from fastols.engine.solving import solve
from fastols.errors import faulty_row
from fastols.fitting.batches import Batch
from fastols.fitting.labels import Labels
from fastols.fitting.models import Models
from fastols.spec.arguments import Request, make_request
from fastols.spec.execution import Execution
from fastols.spec.formula.design import Design, make_design
from fastols.spec.formula.learning import with_used_levels
from fastols.spec.formula.survey import Survey
from fastols.spec.model import ModelSpec
from fastols.spec.options import ModelArguments
from fastols_kernels.layout import Flags, Floats
from fastols_kernels.linear import solve as fields
from fastols_kernels.linear.solve import Settings, Solution


def _blank(solution: Solution, is_short: Flags) -> None:
    """Mark some models as having too few rows, and leave them only their counts."""
    counts = solution.summary[is_short, fields.N]
    solution.estimates[is_short] = solution.errors[is_short] = solution.summary[is_short] = np.nan
    solution.summary[is_short, fields.N] = counts
    solution.summary[is_short, fields.STATUS] = fields.TOO_FEW_ROWS
    solution.summary[is_short, fields.ERROR] = 0


@dataclass
class Job:
    """A model, its rows, and how to run. It turns the rows into chunks of the model's numbers."""

    spec: ModelSpec
    source: Source
    execution: Execution
    predicting: bool = False  # the rows have no targets
    batches: Sequence[Batch] | None = None  # that the models hold, if not just the source's rows

    @classmethod
    def of(cls, request: Request) -> "Job":
        """Give the job of a checked call."""
        return cls(request.learn(), request.source, request.execution)

    def __getstate__(self) -> dict[str, Any]:
        source = AbsentSource("the rows were not pickled with the fit", self.source)
        return {**vars(self), "source": source, "execution": self.execution._replace(dask=None)}

    @property
    def design(self) -> Design:
        """The model's columns."""
        return self.spec.design

    @property
    def threads(self) -> int:
        """The number of threads to work on."""
        return self.execution.threads

    @property
    def inputs(self) -> list[str]:
        """The data's columns that the job reads."""
        return self.spec.inputs(with_targets=not self.predicting)

    def with_spec(self, **changes: Any) -> "Job":
        """Give the job of a changed model."""
        return replace(self, spec=self.spec._replace(**changes))

    def _checked_weights(self, rows: Rows) -> Column | None:
        if self.spec.weights is None:
            return None
        column = readable(rows.columns[self.spec.weights])
        values = np.asarray(column)
        faults = {"negative": values < 0}
        if self.spec.frequency and values.dtype.kind == "f":
            faults["fractional, though frequency weights count rows"] = values > np.floor(values)
        for fault, at_fault in faults.items():
            if at_fault.any():
                row = int(at_fault.argmax())
                name, place = (
                    f"Weight column {self.spec.weights!r}",
                    self.source.offset + rows.first,
                )
                raise faulty_row(name, values[row], place + row, f"which is {fault}")
        return column

    def _columns(self, rows: Rows) -> list[Column]:
        return self.design.columns(rows, list(self.spec.roles.values()), predicting=self.predicting)

    def numbers(self, rows: Rows) -> Numbers:
        """Give the weights and the model's columns for some rows."""
        return describe(self._checked_weights(rows), self._columns(rows), rows.n_rows)

    def _loader(self, rows: Rows, n_spans: int) -> Callable[[slice], Numbers]:
        """Give what `numbers` does for a span. Columns that lie ready are described once."""
        is_plain = type(self).numbers is Job.numbers  # a subclass may compute its own
        if n_spans > 2 and is_plain and self.spec.weights is None and not self.design.is_built:
            no_rows = rows.take(slice(0, 0))
            wholes = {id(part): rows.columns[name] for name, part in no_rows.columns.items()}
            columns = [wholes.get(id(column)) for column in self._columns(no_rows)]
            if all(map(is_readable, columns)):
                return describe(None, columns, rows.n_rows).take
        return lambda span: self.numbers(rows.take(span))

    def chunk_plan(self) -> ChunkPlan:
        """Give what it takes to turn the rows into chunks."""
        design = self.design
        return ChunkPlan(
            self.spec.grouping,
            self._loader,
            design.n_columns,
            len(design.targets),
            design.is_built,
            self.threads,
            self.source.is_in_memory,
            self.source.is_shard,
        )

    def settings(self, thorough: bool = False, min_rows: float = 0.0) -> Settings:
        """Give what the solver needs to know of the model."""
        design = self.design
        precision, noise = map(np.ndarray.copy, design.column_rounding)  # a scan edits its own
        return Settings(precision, noise, design.intercept, self.spec.frequency, thorough, min_rows)

    def models(
        self, states: Floats, settings: Settings | None = None, solution: Solution | None = None
    ) -> Models:
        """Give the models of some states, which are solved here unless they have been."""
        settings = settings or self.settings()
        solution = solution or solve(states, settings, self.threads)
        if self.spec.min_rows:
            _blank(solution, solution.summary[:, fields.N] < min(self.spec.min_rows, 2**63))
        return Models(states, settings, solution, self.threads, self.design.factor_columns)

    def labels(self, keys: list[pa.Array]) -> Labels:
        """Name the models of some groups."""
        return Labels(self.spec.key_fields, keys, self.spec.key_orders, self.design.targets)

    def blocks(self, more: Sequence[str] = ()) -> Iterator[Rows]:
        """Read the data from its start, with some more columns if wanted."""
        names = list(dict.fromkeys([*self.inputs, *more]))
        return self.source.read(names, self.threads)

    def small_chunk(self, more: Sequence[str] = ()) -> Chunk | None:
        """Give all the rows, if they are one group, at hand, and too few to cut up."""
        source, design = self.source, self.design
        n_cells = (source.n_rows or 0) * (design.n_columns + len(design.targets))
        if self.spec.grouping.names or not source.is_in_memory or not is_one_task(n_cells):
            return None
        (rows,) = source.read([*self.inputs, *more], 1)
        return whole_chunk(rows, self.numbers(rows))

    def chunks(self, more: Sequence[str] = ()) -> Iterator[Chunk]:
        """Read the data from its start, as chunks."""
        if small := self.small_chunk(more):
            return iter([small])
        return chunks(self.blocks(more), self.chunk_plan())

    def on_shard(self, source: Source, threads: int = 1) -> "Job":
        """Give the job of one task, on a thread or on a Dask worker."""
        return replace(self, source=source, execution=Execution(threads, progress=False))

    def for_new_rows(self, source: Source, grouping: Grouping, weights: str | None = None) -> "Job":
        """Give the job of predicting some rows."""
        spec = self.spec._replace(grouping=grouping, weights=weights, frequency=False, roles={})
        return Job(spec, source, self.execution, predicting=True)

    def for_group(self, key: Sequence[pa.Array], targets: Sequence[str]) -> "Job":
        """Give the job of some targets in one group, as if its rows were all the data."""
        grouping = self.spec.grouping
        source = GroupView(self.source, grouping, key) if grouping.names else self.source
        return replace(self, spec=self.spec.for_group(key, targets), source=source)

    def in_order(self, order_by: str | None) -> "Job":
        """Give the job with each group's rows in the order of a column, or in input order."""
        if order_by is None:
            return self
        return replace(self, source=OrderedView(self.source, self.spec.grouping, order_by))

    def usable(self, rows: Rows) -> Flags:
        """Mark the rows that some target's model uses."""
        n_predictors = len(self.design.pieces)
        usable, has_target = np.ones(rows.n_rows, bool), np.zeros(rows.n_rows, bool)
        for place, column in enumerate(self._columns(rows)):
            is_null = np.isnan(as_floats(column))
            if place < n_predictors:
                usable &= ~(is_null.any(axis=1) if is_null.ndim > 1 else is_null)
            else:
                has_target |= ~(is_null.all(axis=1) if is_null.ndim > 1 else is_null)
        usable &= has_target
        return (
            usable
            if self.spec.weights is None
            else usable & (as_floats(rows.columns[self.spec.weights]) > 0)
        )

    def without_unused_levels(self, is_part: bool = False) -> "Job | None":
        """Give the job without the levels that occur only in dropped rows, if there are any."""
        old, usable = self.design.learnt, (self.inputs, self.usable)
        survey = Survey(self.source, self.execution, usable=usable)
        new = with_used_levels(self.design.factors, old, survey, is_part)
        if all(
            len(new.levels[node].values) in (0, len(levels.values))
            for node, levels in old.levels.items()
        ):
            return None
        return self.with_spec(design=make_design(self.spec.parsed, new))


def make_job(
    data: Any,
    formula: str | None,
    model: ModelArguments,
    options: Mapping[str, Any],
    second_pass: str | None = None,
) -> Job:
    """Check a call's arguments, and learn its formula. `second_pass` says why it reads twice."""
    request = make_request(data, formula, model, options)
    if second_pass:
        request.source.check_rereadable(second_pass)
    return Job.of(request)
