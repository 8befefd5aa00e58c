"""The one way to describe a job: checks the arguments that every entry point shares."""

import numbers
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.arrays import from_arrays
from fastols.data.numbers import Numbers, check_numeric, describe, readable
from fastols.data.rows import Column, Rows, decoded, plain_type
from fastols.data.sources import Source, open_source
from fastols.data.windows import Grouping, Walk, Window, windows
from fastols.errors import ArgumentError, ColumnError, check_choice
from fastols.formula.design import Design, plain_design
from fastols.formula.parse import parse


@dataclass
class Job:
    """The data, the model, and how to run."""

    source: Source
    design: Design
    grouping: Grouping
    weights: str | None
    frequency: bool  # the weights count rows
    threads: int
    progress: bool | None
    # The values of each ordered dictionary key, as the data first declared them.
    declared: dict[str, pa.Array] = field(default_factory=dict)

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
                    f"{rows.first + row:,}, "
                    f"which is {fault}. Mend or filter such rows."
                )
        return column

    def numbers(self, rows: Rows) -> Numbers:
        """Give the weights and the model's columns for some rows."""
        return describe(self._checked_weights(rows), self.design.columns(rows), rows.n_rows)

    def _note_declared(self, rows: Rows) -> Rows:
        for name in set(self.grouping.names) - set(self.declared):
            chunks = getattr(rows.columns.get(name), "chunks", None)
            if chunks and getattr(chunks[0].type, "ordered", False):
                self.declared[name] = decoded(chunks[0].dictionary)
        return rows

    def windows(self) -> Iterator[Window]:
        """Read the data from its start."""
        design, grouping = self.design, self.grouping
        names = [*design.inputs, *(() if grouping.n_stacks else grouping.names)]
        names += [] if self.weights is None else [self.weights]
        stretches = self.source.read(list(dict.fromkeys(names)), self.threads)
        walk = Walk(grouping, self.numbers, design.n_columns, len(design.targets), self.threads)
        return windows(map(self._note_declared, stretches), walk)


def thread_count(threads: Any) -> int:
    """Give the threads to use: those asked for, else `FASTOLS_THREADS`, else the usable cores."""
    origin = "threads"
    if threads is None:
        origin, threads = "FASTOLS_THREADS", os.environ.get("FASTOLS_THREADS", "").strip()
        if not threads:
            return (
                len(os.sched_getaffinity(0))
                if hasattr(os, "sched_getaffinity")
                else os.cpu_count() or 1
            )
        threads = int(threads) if threads.isdecimal() else threads
    if isinstance(threads, bool) or not isinstance(threads, numbers.Integral) or int(threads) < 1:
        raise ArgumentError(f"{origin} must be a whole number from 1 up, not {threads!r}.")
    return int(threads)


def column_names(argument: str, value: Any) -> list[str]:
    """Give an argument that names one column or several as a list."""
    if value is None:
        return []
    names = [value] if isinstance(value, str) or not hasattr(value, "__iter__") else value
    names = list(names) if all(isinstance(name, str) for name in names) else None
    if names is None:
        raise ArgumentError(
            f"With data, {argument}= takes column names, not {type(value).__name__} values. "
            "Add the values to the data as a column, or pass only arrays."
        )
    if len(set(names)) < len(names):
        raise ArgumentError(f"{argument}= names {Counter(names).most_common(1)[0][0]!r} twice.")
    return [str(name) for name in names]


def _design_from_data(
    source: Source, formula: Any, y: Any, x: Any, intercept: bool | None, taken: list[str]
) -> Design:
    if formula is None:
        if y is None or x is None:
            raise ArgumentError(
                "Describe the model with a formula such as 'y ~ a + b', or with both y= and x=."
            )
        targets, predictors = column_names("y", y), column_names("x", x)
    else:
        if not isinstance(formula, str):
            raise ArgumentError(
                f"The formula must be text such as 'y ~ a + b', not a {type(formula).__name__}."
            )
        if y is not None or x is not None:
            raise ArgumentError("Pass a formula, or y= and x=, but not both.")
        targets, predictors, own_intercept = parse(
            formula, [name for name in source.names if name not in taken]
        )
        if intercept is not None and intercept != own_intercept:
            raise ArgumentError(
                "A formula sets its own intercept: write '0 +' to have none, and leave out "
                "intercept=."
            )
        intercept = own_intercept
    return plain_design(
        source,
        {name: [name] for name in predictors},
        {name: [name] for name in targets},
        intercept is not False,
    )


def make_job(
    data: Any,
    formula: str | None,
    *,
    y: Any,
    x: Any,
    by: Any,
    weights: Any,
    weight_kind: str,
    intercept: bool | None,
    threads: int | None,
    progress: bool | None,
) -> Job:
    """Check a call's arguments, without reading any rows."""
    check_choice("weight_kind", weight_kind, ("variance", "frequency"))
    if intercept is not None and not isinstance(intercept, bool | np.bool_):
        raise ArgumentError(f"intercept must be True or False, not {intercept!r}.")
    intercept = None if intercept is None else bool(intercept)
    n_threads, n_stacks = thread_count(threads), None
    if data is None:
        if formula is not None:
            raise ArgumentError(
                "A formula names columns, so pass the table that has them as the first argument."
            )
        source, predictors, targets, keys, weights, n_stacks = from_arrays(x, y, by, weights)
        design = plain_design(source, predictors, targets, intercept is not False)
    else:
        if isinstance(data, str) and "~" in data[1:] and not isinstance(formula, str | None):
            raise ArgumentError("The data comes first and the formula second: ols(data, 'y ~ x').")
        source, keys, weight_names = (
            open_source(data),
            column_names("by", by),
            column_names("weights", weights),
        )
        if len(weight_names) > 1:
            raise ArgumentError("weights= takes one column.")
        weights = weight_names[0] if weight_names else None
        source.check_names(keys + weight_names)
        design = _design_from_data(source, formula, y, x, intercept, keys + weight_names)
    for name in keys:
        source.types(name)
    if weights is not None:
        kind = source.types(weights)[0]
        check_numeric(weights, kind, "a weight")
        if pa.types.is_temporal(plain_type(kind)):
            raise ColumnError(f"Weight column {weights!r} has type {kind}. Convert it to numbers.")
    grouping = Grouping(tuple(keys), n_stacks)
    return Job(source, design, grouping, weights, weight_kind == "frequency", n_threads, progress)
