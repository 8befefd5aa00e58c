"""Bare arrays, passed as `x=` and `y=`, as a source with named columns."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import Column
from fastols.data.sources.base import (
    MemorySource,
    Source,
    as_column,
    check_same_labels,
    common_length,
    is_masked,
)
from fastols.data.sources.opening import open_source
from fastols.errors import ArgumentError, ColumnError

STACK_KEY = "model"
GROUP_KEY = "group"


class Arrays(NamedTuple):
    """A source, and the roles of its columns. A matrix is one column with several labels."""

    source: Source
    predictors: dict[str, tuple[str, ...] | None]
    targets: dict[str, tuple[str, ...] | None]
    keys: list[str]
    n_stacks: int | None
    controls: dict[str, tuple[str, ...] | None]


def as_array(name: str, values: Any, may_be_text: bool = False) -> Column:
    """Give an argument as one column, or as a NumPy array of more dimensions."""
    is_list = isinstance(values, list | tuple) and len(values) > 0
    if isinstance(values, str) or (is_list and isinstance(values[0], str) and not may_be_text):
        raise ArgumentError(
            f"{name}= names columns, so pass the table that has them as the first argument."
        )
    first = values[0] if is_list else None
    is_nested = isinstance(first, list | tuple | range) or getattr(first, "ndim", 0) > 0
    if not is_nested and getattr(values, "ndim", 1) == 1:
        return as_column(name, values)
    try:
        if is_list and any(map(is_masked, values)):
            values = np.ma.array(values)
        if is_masked(values):
            values = np.ma.filled(values.astype(np.result_type(values.dtype, np.float32)), np.nan)
        array = np.asarray(values)
        if array.dtype.kind == "O":
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ColumnError(f"{name} is not a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "fiub" or array.ndim == 0:
        raise ColumnError(
            f"{name} must be an array of numbers, not of type {array.dtype} and shape "
            f"{array.shape}."
        )
    return as_column(name, array)


@functools.lru_cache(maxsize=4)
def _numbered(name: str, count: int) -> tuple[str, ...]:
    return tuple([f"{name}{index}" for index in range(count)])


def _add(columns: dict[str, Column], name: str, column: Column) -> None:
    if columns.setdefault(name, column) is not column:
        raise ColumnError(
            f"Two of the arrays are named {name!r}. Pass one table and the names of its columns."
        )


def _labelled(
    name: str, values: Any, columns: dict[str, Column]
) -> dict[str, tuple[str, ...] | None]:
    """Add an argument's columns, and give their labels where those are not their names."""
    if hasattr(values, "columns"):
        frame = open_source(values)
        names = [str(label) for label in getattr(values, "column_names", values.columns)]
        frame.check_names(names)
        for label, column in next(frame.read(names, 1)).columns.items():
            _add(columns, label, column)
        return dict.fromkeys(names)
    array = as_array(name, values)
    n_dimensions = getattr(array, "ndim", 1)
    if n_dimensions > 2:
        raise ColumnError(
            f"{name} has shape {array.shape}, which does not suit x of one or two dimensions."
        )
    own_name = "x0" if name == "x" and n_dimensions == 1 else name
    _add(columns, own_name, array)
    return {own_name: _numbered(name, array.shape[1]) if n_dimensions == 2 else None}


def _from_stacks(x: Column, others: Mapping[str, Any]) -> Arrays:
    n_models, n_rows, n_predictors = x.shape
    columns = {"x": x.reshape(n_models * n_rows, n_predictors)}
    for name, values in others.items():
        array = np.asarray(as_array(name, values))
        if array.shape != (n_models, n_rows) and (name == "y" or array.shape != (n_rows,)):
            raise ColumnError(
                f"x has shape {x.shape}, so {name} must have shape {(n_models, n_rows)}, not "
                f"{array.shape}."
            )
        columns[name] = as_column(name, np.broadcast_to(array, (n_models, n_rows)).reshape(-1))
    columns[STACK_KEY] = pa.chunked_array([], pa.int64())  # the stacks stand in for its rows
    source = MemorySource.of(columns, n_models * n_rows)
    labels = _numbered("x", n_predictors)
    return Arrays(source, {"x": labels}, {"y": None}, [STACK_KEY], n_models, {})


def from_arrays(x: Any, y: Any, by: Any, others: Mapping[str, Any], controls: Any = None) -> Arrays:
    """Name the arrays of a call that has no `data`. Those in `others` keep their names."""
    others = {name: values for name, values in others.items() if values is not None}
    check_same_labels({"x": x, "y": y, "by": by, "controls": controls, **others})
    if isinstance(x, list | tuple):
        x = as_array("x", x)
    if getattr(x, "ndim", 0) == 3:
        if by is not None:
            raise ArgumentError(
                "A three-dimensional x is already one model per stack, so leave out by=."
            )
        if controls is not None:
            raise ArgumentError("Stacks take no controls=. Pass flat arrays with by=.")
        return _from_stacks(as_array("x", x), others if y is None else {"y": y, **others})
    columns: dict[str, Column] = {}
    predictors = _labelled("x", x, columns)
    targets = {} if y is None else _labelled("y", y, columns)
    fixed = {} if controls is None else _labelled("control", controls, columns)
    for name, values in (others if by is None else {"by": by, **others}).items():
        column = as_array(name, values, may_be_text=True)
        if getattr(column, "ndim", 1) != 1:
            raise ColumnError(f"{name} has shape {column.shape}, but must have one dimension.")
        _add(columns, GROUP_KEY if name == "by" else name, column)
    source = MemorySource.of(columns, common_length(columns))
    return Arrays(source, predictors, targets, [] if by is None else [GROUP_KEY], None, fixed)
