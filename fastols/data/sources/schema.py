"""Brings every source's columns to their kinds, and new rows to the kinds of a model's."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.columns import comparisons, values
from fastols.data.columns.bundles import BUNDLE
from fastols.data.columns.dates import DateSpelling, find_spelling
from fastols.data.columns.kinds import (
    DATE,
    FACTOR,
    NUMBER,
    SECONDS_PER_DAY,
    TIME,
    Kind,
    canonical,
    canonical_type,
    kind_of,
    period_type,
)
from fastols.data.columns.numbers import as_floats
from fastols.data.columns.rows import Column, Rows, decoded, one_array, plain_type
from fastols.data.columns.text import TextOptions, check_sortable, looks_numeric
from fastols.data.sources.base import Source
from fastols.data.sources.views import View
from fastols.engine import workers
from fastols.errors import ColumnError

_TASK_ROWS, _PREVIEW_ROWS = 2**19, 2**16
_UNTIMED = ("number", "factor", "key")


class Conversion(NamedTuple):
    """How each chunk of a column is converted, and the type that it then has."""

    arrow_type: pa.DataType
    convert: Callable[[pa.Array], pa.Array]

    def apply(self, column: Column, threads: int = 1) -> pa.ChunkedArray:
        """Convert a whole column."""
        chunks = getattr(column, "chunks", None)
        pieces = [
            chunk[span]
            for chunk in ([one_array(column)] if chunks is None else chunks)
            for span in workers.spans(len(chunk), _TASK_ROWS)
        ]
        threads = threads if len(column) > _TASK_ROWS else 1
        return pa.chunked_array(workers.run(self.convert, pieces, threads), self.arrow_type)


class ConvertedView(View):
    """Another source, with some columns converted."""

    def __init__(self, source: Source, conversions: Mapping[str, Conversion | None]) -> None:
        super().__init__(source)
        self.n_rows, self._conversions = source.n_rows, dict(conversions)
        self._converted: dict[str, Column] = {}
        self._types: dict[str, Sequence[pa.DataType]] = {}  # each check of a column asks again

    @property
    def unconverted(self) -> Source:
        """The source behind this one, which has the same rows."""
        return self._source

    def _conversion(self, name: str) -> Conversion | None:
        return self._conversions.get(name)

    def types(self, name: str) -> Sequence[pa.DataType]:
        if name not in self._types:
            conversion = self._conversion(name)
            self._types[name] = [conversion.arrow_type] if conversion else self._source.types(name)
        return self._types[name]

    def input_type(self, name: str) -> pa.DataType:
        conversion = self._conversion(name)
        return conversion.arrow_type if conversion else self._source.input_type(name)

    def bundle(self, names: Sequence[str]) -> bool:
        return self._conversions.keys().isdisjoint(names) and self._source.bundle(names)

    def _column(self, name: str, column: Column, threads: int) -> Column:
        conversion = self._conversion(name)
        if conversion is None:
            return column
        if not self.is_in_memory:
            return conversion.apply(column, threads)
        if name not in self._converted:  # rows in memory come all at once, so later passes share it
            self._converted[name] = conversion.apply(column, threads)
        return self._converted[name]

    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        return self._converting(self._source.read(names, threads), names, threads)

    def preview(self, names: Sequence[str]) -> Iterator[Rows]:
        return self._converting(self._source.preview(names), names, 1)

    def _converting(
        self, blocks: Iterator[Rows], names: Sequence[str], threads: int
    ) -> Iterator[Rows]:
        def convert(rows: Rows) -> Rows:
            columns = {name: self._column(name, rows.columns[name], threads) for name in names}
            return rows._replace(columns=columns)

        return map(convert, blocks) if any(map(self._conversion, names)) else blocks


def _without_marks(marks: list[Any], array: pa.Array) -> pa.Array:
    array = canonical(array)
    is_mark = comparisons.is_among("", array, marks).fill_null(False)
    if not is_mark.true_count:
        return array
    return array.take(pa.array(np.arange(len(array)), mask=np.asarray(is_mark)))


class SchemaView(ConvertedView):
    """A source in canonical types, in which numbers that mark a missing value are null."""

    def __init__(self, source: Source, text: TextOptions) -> None:
        super().__init__(source, {})
        self._marks = text.numeric_marks

    def _find_conversion(self, stored: pa.DataType) -> Conversion | None:
        if self._marks and kind_of(stored) == NUMBER and plain_type(stored) != pa.bool_():
            return Conversion(canonical_type(stored), partial(_without_marks, self._marks))
        wanted = canonical_type(stored)
        return None if wanted is stored or wanted == stored else Conversion(wanted, canonical)

    def _conversion(self, name: str) -> Conversion | None:
        self.types(name)
        return self._conversions[name]

    def types(self, name: str) -> Sequence[pa.DataType]:
        if name not in self._types:
            stored = self._source.types(name)
            conversion = self._conversions[name] = self._find_conversion(stored[0])
            self._types[name] = [conversion.arrow_type, *stored[1:]] if conversion else stored
        return self._types[name]

    def input_type(self, name: str) -> pa.DataType:
        stored = self._source.types(name)[0]
        # pandas could not take back a dictionary of its own intervals or periods.
        is_wrapped = pa.types.is_dictionary(stored) and isinstance(
            stored.value_type, pa.BaseExtensionType
        )
        return stored.value_type if is_wrapped else stored

    def bundle(self, names: Sequence[str]) -> bool:
        self._types.pop(BUNDLE, None)
        return not self._marks and self._source.bundle(names)

    def pruned(self, condition: Any, schema: pa.Schema) -> Source:
        view = SchemaView(self._source.pruned(condition, schema), TextOptions())
        view._marks = self._marks
        return view

    def _column(self, name: str, column: Column, threads: int) -> Column:
        if getattr(column, "ndim", 1) == 1 or not self._marks:
            return super()._column(name, column, threads)
        numbers = column if column.dtype.kind == "f" else column.astype(np.float64)
        marks = np.array(self._marks, np.float64).astype(numbers.dtype)
        return np.where(np.isin(numbers, marks), np.nan, numbers)


def converted(source: Source, conversions: Mapping[str, Conversion | None]) -> Source:
    """Give a source with some columns converted, if any are."""
    wanted = {name: conversion for name, conversion in conversions.items() if conversion}
    return ConvertedView(source, wanted) if wanted else source


def _parse_dates(name: str, spelling: DateSpelling, text: TextOptions, array: pa.Array) -> pa.Array:
    return spelling.parse(name, decoded(text.without_marks(array)))


def _previewed(source: Source, name: str, text: TextOptions) -> Iterator[pa.Array]:
    """Give a column's decoded values, a few at first, for a look at what they are."""
    for rows in source.preview([name]):
        for span in rows.cut(_PREVIEW_ROWS) or [slice(0, 0)]:
            yield decoded(text.without_marks(one_array(rows.take(span).columns[name])))


def text_as_dates(source: Source, name: str, text: TextOptions) -> Conversion | None:
    """Give the way to read a column as dates, if it is text that holds them."""
    arrow_type = source.types(name)[0]
    if kind_of(arrow_type) != FACTOR or comparisons.has_own_order(arrow_type):
        return None
    spelling = find_spelling(name, _previewed(source, name, text), text.date_format)
    return spelling and Conversion(spelling.kind, partial(_parse_dates, name, spelling, text))


def text_as_numbers(name: str, text: TextOptions) -> Conversion:
    """Give the way to read a text column as numbers."""
    return Conversion(pa.float64(), partial(text.numbers, name))


def with_dates(source: Source, names: Iterable[str], text: TextOptions) -> Source:
    """Read those of some columns as dates that hold them as text."""
    return converted(source, {name: text_as_dates(source, name, text) for name in names})


def with_order(source: Source, name: str, text: TextOptions) -> Source:
    """Make a column fit to order rows by. Text must not sort by an accident of its spelling."""
    source = with_dates(source, [name], text)
    arrow_type = source.types(name)[0]
    if kind_of(arrow_type) != FACTOR or comparisons.has_own_order(arrow_type):
        return source
    first = pc.unique(next(_previewed(source, name, text))).drop_null()
    if text.were_given and looks_numeric(first[: _PREVIEW_ROWS // 16].to_pylist()):
        return converted(source, {name: text_as_numbers(name, text)})
    check_sortable(name, first, source.is_text)
    return source


def _parse_periods(name: str, frequency: str, array: pa.Array) -> pa.Array:
    texts = decoded(array).dictionary_encode()
    ordinals = values.period_ordinals(texts.dictionary.to_pylist(), frequency)
    if ordinals.null_count:
        stray = texts.dictionary.filter(ordinals.is_null())[0].as_py()
        raise ColumnError(f"Column {name!r} holds {stray!r}, which is no period of {frequency}.")
    return period_type(frequency).wrap_array(ordinals.take(texts.indices))


def _to_zone(zone: str | None, array: pa.Array) -> pa.Array:
    return values.in_zone(decoded(array), zone)


def _conversion_to(wanted: Kind, source: Source, name: str) -> Conversion | None:
    """Give the way to bring a column to a model's kind, or refuse it.

    Timestamps for a model of dates stay timestamps, so that noon counts as half a day.
    """
    arrow_type = source.types(name)[0]
    found = kind_of(arrow_type)
    if found == wanted or pa.types.is_null(arrow_type):
        return None
    if found.name in _UNTIMED and wanted.name in _UNTIMED:
        return None  # text may hold numbers, and levels and keys are matched by value
    if found.is_dated and wanted == FACTOR:
        return None
    if found == FACTOR and wanted.name == "period":
        unit = str(wanted.unit)
        return Conversion(period_type(unit), partial(_parse_periods, name, unit))
    if found.is_dated and wanted.is_dated and values.are_same_clock(found, wanted):
        unit = getattr(plain_type(arrow_type), "unit", "s")
        return Conversion(pa.timestamp(unit, wanted.zone), partial(_to_zone, wanted.zone))
    raise ColumnError(
        f"Column {name!r} holds {found} here, but held {wanted} in the fit. Convert it."
    )


def _likely_kind(unknown: Kind, source: Source, name: str) -> Kind:
    """Tell what a model that recorded no kinds was fitted to: days and seconds differ in size."""
    found = kind_of(source.types(name)[0])
    if not found.is_dated or not unknown.typical:
        return unknown
    sizes = abs(as_floats(next(_previewed(source, name, TextOptions()))))
    if not len(sizes := sizes[sizes > 0]):
        return unknown
    days = float(np.median(sizes)) / (1 if found == DATE else SECONDS_PER_DAY)
    if abs(math.log(days / unknown.typical)) < abs(
        math.log(days * SECONDS_PER_DAY / unknown.typical)
    ):
        return DATE
    return TIME if found == DATE else found


def conform(
    source: Source, kinds: Mapping[str, Kind], names: Iterable[str], text: TextOptions
) -> tuple[Source, dict[str, Kind]]:
    """Bring new rows to the kinds of a model's columns. Give the kinds that they now stand for."""
    known = {name: kinds[name] for name in names if name in kinds}
    dated = [name for name, kind in known.items() if kind.is_dated or kind.typical]
    source = with_dates(source, dated, text)
    known |= {
        name: _likely_kind(known[name], source, name) for name in dated if known[name].typical
    }
    conversions = {
        name: _conversion_to(kind, source, name) for name, kind in known.items() if kind.name
    }
    return converted(source, conversions), {**kinds, **known}
