"""Bare arrays, passed as `x=` and `y=`, as a source with named columns."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.rows import Column
from fastols.data.sources import MemorySource, Source, as_column, common_length, open_source
from fastols.errors import ArgumentError, ColumnError

STACK_KEY = "model"


class Arrays(NamedTuple):
    """A source, and the roles of its columns. A matrix is one column with several labels."""

    source: Source
    predictors: dict[str, list[str]]
    targets: dict[str, list[str]]
    keys: list[str]
    weights: str | None
    n_stacks: int | None


def _as_array(name: str, values: Any) -> Column:
    if isinstance(values, str) or (
        isinstance(values, list | tuple)
        and values
        and isinstance(values[0], str)
        and name != "group"
    ):
        raise ArgumentError(
            f"{name}= names columns, so pass the table that has them as the first argument."
        )
    is_nested = isinstance(values, list | tuple) and values and np.ndim(values[0]) > 0
    if not is_nested and getattr(values, "ndim", 1) == 1:
        return as_column(name, values)
    try:
        if np.ma.is_masked(values):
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


def _labelled(name: str, values: Any, columns: dict[str, Column]) -> dict[str, list[str]]:
    """Add an argument's columns, and give their labels."""
    if hasattr(values, "columns"):
        frame = open_source(values)
        names = [str(label) for label in getattr(values, "column_names", values.columns)]
        frame.check_names(names)
        own = next(frame.read(names, 1)).columns
        columns.update({f"{name}[{label}]": own[label] for label in names})
        return {f"{name}[{label}]": [label] for label in names}
    array = columns[name] = _as_array(name, values)
    if getattr(array, "ndim", 1) > 2:
        raise ColumnError(
            f"{name} has shape {array.shape}, which does not suit x of one or two dimensions."
        )
    if getattr(array, "ndim", 1) == 2:
        return {name: [f"{name}{index}" for index in range(array.shape[1])]}
    return {name: ["x0" if name == "x" else name]}


def _from_stacks(x: Column, y: Any, weights: Any) -> Arrays:
    n_models, n_rows, n_predictors = x.shape
    columns = {"x": x.reshape(n_models * n_rows, n_predictors)}
    for name, values in (("y", y), ("weights", weights)):
        if values is None:
            continue
        array = np.asarray(_as_array(name, values))
        if array.shape != (n_models, n_rows) and not (
            name == "weights" and array.shape == (n_rows,)
        ):
            raise ColumnError(
                f"x has shape {x.shape}, so {name} must have shape {(n_models, n_rows)}, not "
                f"{array.shape}."
            )
        columns[name] = as_column(name, np.broadcast_to(array, (n_models, n_rows)).reshape(-1))
    columns[STACK_KEY] = pa.chunked_array([], pa.int64())  # the stacks stand in for its rows
    source = MemorySource(list(columns), columns.__getitem__, n_models * n_rows)
    predictors = {"x": [f"x{index}" for index in range(n_predictors)]}
    return Arrays(
        source,
        predictors,
        {"y": ["y"]},
        [STACK_KEY],
        None if weights is None else "weights",
        n_models,
    )


def from_arrays(x: Any, y: Any, by: Any, weights: Any) -> Arrays:
    """Name the arrays of a call that has no `data`."""
    if x is None or y is None:
        raise ArgumentError(
            "Pass data with a formula or with y= and x=, or pass arrays as both x= and y=."
        )
    if isinstance(x, list | tuple):
        x = _as_array("x", x)
    if getattr(x, "ndim", 0) == 3:
        if by is not None:
            raise ArgumentError(
                "A three-dimensional x is already one model per stack, so leave out by=."
            )
        return _from_stacks(_as_array("x", x), y, weights)
    columns: dict[str, Column] = {}
    predictors, targets = _labelled("x", x, columns), _labelled("y", y, columns)
    if isinstance(by, str):
        raise ArgumentError(
            "by= names a column, so pass the table that has it as the first argument."
        )
    for name, values in (("group", by), ("weights", weights)):
        if values is not None:
            columns[name] = _as_array(name, values)
            if getattr(columns[name], "ndim", 1) != 1:
                raise ColumnError(
                    f"The {name} array has shape {columns[name].shape}, but must have one "
                    "dimension."
                )
    source = MemorySource(list(columns), columns.__getitem__, common_length(columns))
    keys = [] if by is None else ["group"]
    return Arrays(source, predictors, targets, keys, None if weights is None else "weights", None)
