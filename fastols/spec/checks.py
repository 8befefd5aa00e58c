"""Checks of single arguments."""

import numbers
from collections import Counter
from typing import Any

import pyarrow as pa

from fastols.data.columns.numbers import is_numeric
from fastols.data.columns.rows import plain_type
from fastols.data.sources.base import Source
from fastols.errors import ArgumentError, ColumnError


def whole_number(argument: str, value: Any, least: int) -> int:
    """Refuse a value that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{argument} must be a whole number from {least} up, not {value!r}.")
    return int(value)


def check_level(level: Any, argument: str = "level") -> float:
    """Refuse a level that is not a probability."""
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ArgumentError(
            f"{argument} must lie between 0 and 1, such as 0.95 or 0.05, not {level!r}."
        )
    return float(level)


def column_names(argument: str, value: Any) -> list[str]:
    """Give an argument that names one column or several as a list."""
    if value is None:
        return []
    names = [value] if isinstance(value, str) or not hasattr(value, "__len__") else value
    if not all(issubclass(kind, str) for kind in set(map(type, names))):
        raise ArgumentError(
            f"With data, {argument}= takes column names, as text. "
            "To use an array, add it to the data as a column, or pass only arrays."
        )
    names = list(map(str, names))
    if len(set(names)) < len(names):
        raise ArgumentError(f"{argument}= names {Counter(names).most_common(1)[0][0]!r} twice.")
    return names


def one_column(argument: str, value: Any, source: Source) -> str:
    """Give the one column of the data that an argument names."""
    names = column_names(argument, value)
    if len(names) != 1:
        raise ArgumentError(f"{argument}= takes one column.")
    source.check_names(names)
    return names[0]


def check_weights(name: str, source: Source) -> None:
    """Refuse a column whose type cannot hold weights."""
    kind = source.types(name)[0]
    if not is_numeric(kind) or pa.types.is_temporal(plain_type(kind)):
        raise ColumnError(f"Column {name!r} has type {kind}, but a weight must be a number.")
