"""Row filters: which rows a condition keeps, and which files and row groups it cannot match."""

import datetime
import functools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.columns import comparisons
from fastols.data.columns.kinds import FACTOR, NUMBER, kind_of
from fastols.data.columns.rows import Column, Rows, decoded, one_array, plain_type
from fastols.data.columns.text import TextOptions
from fastols.data.columns.values import as_written, dates_from_text, without_nans
from fastols.data.sources import conditions
from fastols.data.sources.base import Source
from fastols.data.sources.conditions import Condition, Field
from fastols.data.sources.schema import Conversion, text_as_dates, text_as_numbers
from fastols.data.sources.views import View
from fastols.engine import workers
from fastols.errors import ArgumentError, ColumnError

_EXAMPLE = "such as \"year >= 2020 and region in ['N', 'S']\""
_TASK_ROWS = 2**20
_MOST_LISTED = 64  # values of `in` that are looked for one by one in a file's statistics
_OPPOSITES = {"equal": "not_equal", "less": "greater_equal", "less_equal": "greater"}
_OPPOSITES |= {opposite: operation for operation, opposite in _OPPOSITES.items()}
_FAULTS = (SyntaxError, ValueError, TypeError, LookupError, RecursionError, pa.ArrowException)


def _is_date(constant: Any) -> bool:
    if isinstance(constant, str):
        try:
            return dates_from_text("", pa.array([constant])) is not None
        except ColumnError:
            return False
    return isinstance(constant, datetime.date | np.datetime64)


def is_compared_as_dates(source: Source, operation: str, others: Sequence[Any]) -> bool:
    """Tell whether text would be compared by its order or with dates, so must be read as dates."""
    is_ordering = operation in comparisons.MIRRORED and operation not in comparisons.EQUALITIES
    return is_ordering or any(
        kind_of(source.types(other.name)[0]).is_dated
        if isinstance(other, Field)
        else _is_date(other)
        for other in others[:1]
    )


def _text_conversion(
    source: Source, name: str, operation: str, others: Sequence[Any], text: TextOptions
) -> Conversion | None:
    """Give the way to read a text column that is compared with dates or with numbers."""
    if kind_of(source.types(name)[0]) != FACTOR:
        return None
    if is_compared_as_dates(source, operation, others) and (
        dates := text_as_dates(source, name, text)
    ):
        return dates
    is_numeric = any(
        kind_of(source.types(other.name)[0]) == NUMBER
        if isinstance(other, Field)
        else isinstance(other, int | float)
        for other in others[:1]
    )
    return text_as_numbers(name, text) if is_numeric and text.were_given else None


class _Tree:
    """A condition that was given as text or as tuples."""

    def __init__(self, condition: Condition, source: Source, text: TextOptions) -> None:
        self._condition, self._text = condition, text
        self.names = list(dict.fromkeys(name for test in condition.tests() for name in test.names))
        source.check_names(self.names)
        self._conversions: dict[str, Conversion | None] = {}
        for test in condition.tests():
            others = test.other if test.operation == "in" else [test.other]
            for name, against in zip(test.names, (others, [Field(test.name)]), strict=False):
                self._conversions[name] = self._conversions.get(name) or _text_conversion(
                    source, name, test.operation, against, text
                )

    def _holds(self, condition: Condition, columns: dict[str, pa.Array], n_rows: int) -> pa.Array:
        operation, name, other, parts = condition
        results = [self._holds(part, columns, n_rows) for part in parts]
        if operation == "not":
            return pc.invert(results[0])
        if operation in ("and", "or"):
            join = pc.and_kleene if operation == "and" else pc.or_kleene
            return functools.reduce(join, results or [pa.repeat(operation == "and", n_rows)])
        if operation == "is_null":
            return comparisons.is_null(columns[name])
        if operation == "is_true":
            if plain_type(columns[name].type) not in (pa.bool_(), pa.null()):
                raise ColumnError(f"Column {name!r} is not true or false. Compare it with a value.")
            return decoded(columns[name]).cast(pa.bool_())
        if operation == "in":
            return comparisons.is_among(name, columns[name], other)
        if isinstance(other, Field):
            names = name, other.name
            return comparisons.compare_columns(names, columns[name], operation, columns[other.name])
        return comparisons.compare_with_constant(name, columns[name], operation, other)

    def holds(self, columns: dict[str, pa.Array], n_rows: int) -> pa.Array:
        """Tell whether each row meets the condition; null where that is unknown."""
        for name, array in columns.items():
            conversion = self._conversions[name]
            columns[name] = (conversion.convert if conversion else self._text.without_marks)(array)
        return self._holds(self._condition, columns, n_rows)

    def _test_pruner(self, test: Condition, is_negated: bool, source: Source) -> Any:
        operation, name, other, _ = test
        arrow_type, field = source.types(name)[0], pc.field(name)
        is_plain = arrow_type == source.input_type(name) and not self._conversions[name]
        if not is_plain or isinstance(other, Field) or not _has_statistics(arrow_type):
            return None
        if operation == "is_null":  # statistics count neither NaN nor a mark as null
            is_hidden = pa.types.is_floating(plain_type(arrow_type)) or self._text.missing
            return field.is_valid() if is_negated else None if is_hidden else field.is_null()
        if operation == "is_true":
            return field == (not is_negated)
        if operation == "in":
            if is_negated or not other:
                return None
            if len(other) > _MOST_LISTED:
                bounds = (comparisons.bound(name, arrow_type, "equal", value) for value in other)
                values = [value for _, value in bounds]
                return (
                    None if pa.types.is_floating(values[0].type) else field.isin(pa.array(values))
                )
            tests = tuple(Condition("equal", name, value) for value in other)
            return self._pruner(Condition("or", parts=tests), False, source)
        operation = _OPPOSITES[operation] if is_negated else operation
        operation, value = comparisons.bound(name, arrow_type, operation, other)
        return getattr(pc, operation)(field, pc.scalar(value))

    def _pruner(self, condition: Condition, is_negated: bool, source: Source) -> Any:
        if condition.operation == "not":
            return self._pruner(condition.parts[0], not is_negated, source)
        if condition.operation not in ("and", "or"):
            return self._test_pruner(condition, is_negated, source)
        parts = [self._pruner(part, is_negated, source) for part in condition.parts]
        known = [part for part in parts if part is not None]
        needs_all = (condition.operation == "and") != is_negated
        if not known or (not needs_all and len(known) < len(parts)):
            return None
        return functools.reduce(operator.and_ if needs_all else operator.or_, known)

    def pruner(self, source: Source) -> Any:
        """Give an expression that every kept row meets as it is stored, or None."""
        return self._pruner(self._condition, False, source)


def _has_statistics(arrow_type: pa.DataType) -> bool:
    """Tell whether a type's least and greatest stored values bound what a comparison sees."""
    plain = plain_type(arrow_type)
    is_odd = plain in (pa.float16(), pa.null()) or kind_of(arrow_type).name in ("period", "key")
    is_narrow = pa.types.is_decimal(plain) and plain.bit_width < 128
    return not (is_odd or is_narrow or comparisons.has_own_order(arrow_type))


def _prints_otherwise(arrow_type: pa.DataType) -> bool:
    """Tell whether Arrow would compare a type's 0.2 as unequal to the constant 0.2."""
    plain = plain_type(arrow_type)
    return plain in (pa.float16(), pa.float32()) or pa.types.is_decimal(plain)


class _Expression:
    """A pyarrow expression. Arrow does not show its parts, so its constants keep their types."""

    def __init__(self, expression: Any, source: Source, text: TextOptions) -> None:
        self._expression, self._text, self._spelt = expression, text, str(expression)
        self.names = [
            name
            for name in source.names
            if name in self._spelt and re.search(rf"(?<!\w){re.escape(name)}(?!\w)", self._spelt)
        ]
        source.check_names(self.names)
        for name in self.names:
            is_ordered = re.search(
                rf"\({re.escape(name)} [<>]|[<>]=? {re.escape(name)}\)", self._spelt
            )
            if is_ordered and comparisons.has_own_order(source.types(name)[0]):
                raise ValueError(f"Arrow ignores the order of {name!r}, so give the filter as text")

    def _evaluate(self, columns: dict[str, pa.Array], n_rows: int) -> pa.Array:
        from pyarrow import dataset

        table = pa.table({**columns, "": pa.nulls(n_rows)})
        results = dataset.dataset(table).to_table({"": self._expression}, use_threads=False)
        if results[0].type != pa.bool_():
            raise ValueError("it is not true or false")
        return results[0].combine_chunks()

    def holds(self, columns: dict[str, pa.Array], n_rows: int) -> pa.Array:
        """Tell whether each row meets the condition; null where that is unknown."""
        columns = {
            name: self._text.without_marks(decoded(array)) for name, array in columns.items()
        }
        if "is_nan(" not in self._spelt:
            columns = {name: without_nans(array) for name, array in columns.items()}
        results = self._evaluate(columns, n_rows)
        inexact = {name: array for name, array in columns.items() if _prints_otherwise(array.type)}
        written = columns | {name: as_written(array) for name, array in inexact.items()}
        if inexact and not self._evaluate(written, n_rows).equals(results):
            raise ColumnError(
                f"The rows that the filter {self._spelt[:200]} keeps depend on how column "
                f"{next(iter(inexact))!r} is rounded. Give the filter as text, whose constants "
                "take their column's type."
            )
        return results

    def pruner(self, source: Source) -> Any:
        """Give an expression that every kept row meets as it is stored, or None."""
        types = [source.types(name)[0] for name in self.names]
        has_hidden_nulls = self._text.missing or any(map(pa.types.is_floating, types))
        sees_nulls = re.search(r"is_null|is_valid|is_nan|is_in|coalesce|if_else", self._spelt)
        is_changed = types != list(map(source.input_type, self.names))
        if is_changed or (has_hidden_nulls and sees_nulls) or any(map(_prints_otherwise, types)):
            return None
        return self._expression


def _kept(column: Column, is_kept: pa.Array) -> pa.ChunkedArray:
    """Copy the marked rows. Chunks keep their own dictionaries."""
    if not isinstance(column, pa.ChunkedArray):
        column = pa.chunked_array([one_array(column)])
    return column.filter(is_kept)


class FilteredView(View):
    """The rows that meet a condition. Files and row groups that cannot are never read."""

    def __init__(self, source: Source, condition: Any, text: TextOptions) -> None:
        try:
            if isinstance(condition, pc.Expression):
                self._filter: _Tree | _Expression = _Expression(condition, source, text)
            else:
                read = (
                    conditions.from_text if isinstance(condition, str) else conditions.from_tuples
                )
                self._filter = _Tree(read(condition), source, text)
            schema = pa.schema([(name, source.types(name)[0]) for name in self._filter.names])
            self._filter.holds({field.name: pa.nulls(0, field.type) for field in schema}, 0)
            pruner = self._filter.pruner(source)
        except _FAULTS as error:
            cause = str(error).partition("\n")[0][:400].rstrip(".")
            raise ArgumentError(
                f"Cannot apply the filter {str(condition)[:200]!r}: {cause}. A filter is a "
                f"condition {_EXAMPLE}, or a pyarrow expression."
            ) from error
        files = source.files
        if pruner is not None:
            stored = pa.schema([(name, source.input_type(name)) for name in schema.names])
            source = source.pruned(pruner, stored)
        super().__init__(source)
        self.filter, self.files = str(condition), files

    def _marks(self, rows: Rows) -> pa.Array:
        def columns(part: Rows) -> dict[str, pa.Array]:
            return {name: one_array(part.columns[name]) for name in self._filter.names}

        try:
            return self._filter.holds(columns(rows), rows.n_rows).fill_null(False)
        except pa.ArrowException as error:
            raise ArgumentError(f"Cannot apply the filter {self.filter!r}: {error}") from error

    def preview(self, names: Sequence[str]) -> Iterator[Rows]:
        if self.why_read_once:  # none of its first rows may pass
            return self._source.preview(names)
        return self._passing(self._source.preview(self._with_tested(names)), names, 1)

    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        return self._passing(self._source.read(self._with_tested(names), threads), names, threads)

    def _with_tested(self, names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys([*names, *self._filter.names]))

    def _passing(
        self, blocks: Iterator[Rows], names: Sequence[str], threads: int
    ) -> Iterator[Rows]:
        """Give the rows that pass, numbered as if there were no others."""
        first = 0
        for rows in blocks:
            parts = [rows.take(span) for span in rows.cut(_TASK_ROWS)] or [rows]
            is_kept = pa.concat_arrays(workers.run(self._marks, parts, threads))
            copy = functools.partial(_kept, is_kept=is_kept)
            sharing = threads if rows.n_rows > _TASK_ROWS // 16 else 1
            columns = workers.run(copy, [rows.columns[name] for name in names], sharing)
            kept = Rows(dict(zip(names, columns, strict=True)), first, is_kept.true_count)
            if kept.n_rows:
                yield kept
            first += kept.n_rows
        if not first:
            yield kept
