"""The options that say how to read the data."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple, TypedDict

from fastols.data.columns.dates import check_date_format
from fastols.data.columns.text import TextOptions, text_options
from fastols.errors import ArgumentError

_NAME = re.compile(r"`([^`]*)`|([\w.]+)")


def names_in(text: str) -> set[str]:
    """Give all that may name a column in a formula or a condition, without parsing it."""
    return {text}.union(*_NAME.findall(text))


class ReadOptions(TypedDict, total=False):
    """The arguments that every function that reads rows takes. `ols` describes them."""

    filter: Any
    missing: Any
    decimal: str | None
    separator: str | None
    skip_rows: int | None
    encoding: str | None
    date_format: str | None
    filesystem: Any


class Reading(NamedTuple):
    """How to read a source."""

    text: TextOptions = TextOptions()
    separator: str | None = None
    skip_rows: int | None = None
    encoding: str | None = None
    date_format: str | None = None
    filter: Any = None
    filesystem: Any = None
    labels: frozenset[str] = frozenset()  # columns whose spelling matters, such as keys
    texts: frozenset[str] = frozenset()  # columns that must be text, as they were in a fit
    expected: frozenset[str] = frozenset()  # a guess at the columns to be read; a dot is all
    threads: int = 1

    def for_folders(self, partition_names: Iterable[str]) -> "Reading":
        """Expect the filter's columns too, or none at all if it may rule out whole folders."""
        if self.filter is None or not self.expected:
            return self
        tested = names_in(str(self.filter))
        may_skip = not tested.isdisjoint(partition_names)
        return self._replace(expected=frozenset() if may_skip else self.expected | tested)


def check_array_options(options: Iterable[str]) -> None:
    """Refuse the options that mean nothing for bare arrays."""
    if set(options) - {"missing", "decimal", "date_format"}:
        raise ArgumentError("filter= and the options for CSV go with data, not with arrays.")


def _check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError) as error:
        raise ArgumentError(
            f"encoding must be one that Python names, such as 'cp1252', not {encoding!r}."
        ) from error


def check_reading(
    missing: Any = None,
    decimal: Any = None,
    filter: Any = None,
    skip_rows: Any = None,
    filesystem: Any = None,
    **texts: Any,
) -> Reading:
    """Check the arguments in `ReadOptions`, and refuse any others."""
    for argument, value in texts.items():
        if argument not in ReadOptions.__annotations__:
            raise ArgumentError(
                f"This function takes no {argument}=. Its help lists the arguments."
            )
        if not isinstance(value, str | None):
            raise ArgumentError(f"{argument} must be text, not {value!r}.")
    if skip_rows is not None and (type(skip_rows) is not int or skip_rows < 0):
        raise ArgumentError(f"skip_rows must be a whole number from 0 up, not {skip_rows!r}.")
    reading = Reading(
        text_options(missing, decimal, texts.get("date_format")),
        skip_rows=skip_rows,
        filter=filter,
        filesystem=filesystem,
        **texts,
    )
    if reading.encoding is not None:
        _check_encoding(reading.encoding)
    if reading.date_format is not None:
        check_date_format(reading.date_format)
    if (separator := reading.separator) is None:
        return reading
    if not separator or set(separator) & set('"\r\n\0'):
        raise ArgumentError(f"separator must be text such as ';', not {separator!r}.")
    return reading._replace(separator=separator.replace("\\t", "\t"))  # as typed in a shell
