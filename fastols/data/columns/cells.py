"""The one rule that gives a type to text, in a CSV file, a JSON string or a folder's name.

A column has the first of these types that holds all of its cells: whole number, number, boolean,
date or timestamp, text.
"""

import contextlib
import enum
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.columns.dates import DateSpelling, DateSurvey
from fastols.data.columns.text import TextOptions
from fastols.errors import ColumnError

# A leading zero makes a label of a number.
_NUMERAL = r"^[+-]?(((0|[1-9]\d*)({0}\d*)?|{0}\d+)([eE][+-]?\d+)?|(?i:inf|infinity|nan))$"
_BOOLEAN = "^(?i:true|false)$"
_NULL = pa.scalar(None, pa.string())


class _Cells(enum.Flag):
    """What some cells hold, beside nothing."""

    WHOLE = enum.auto()
    NUMBER = enum.auto()
    BOOLEAN = enum.auto()
    TEXT = enum.auto()
    MARK = enum.auto()


def _without_marks(cells: pa.Array, text: TextOptions) -> pa.Array:
    marks = pa.array(["", *(text.missing if text.has_marks else ["NA"])], pa.string())
    is_mark = pc.is_in(cells, marks)
    return pc.if_else(is_mark, _NULL, cells) if is_mark.true_count else cells


def _all_match(values: pa.Array, pattern: str) -> bool:
    return not any(
        pc.match_substring_regex(part, pattern).false_count for part in (values[:1], values)
    )


def _are_whole(values: pa.Array) -> bool:
    """Tell whether text is integers that lose no spelling, as 007, +7 and 0x7 would."""
    with contextlib.suppress(pa.ArrowInvalid):
        values[:1].cast(pa.int64())  # a cast that fails is slow, so try one value first
        return values.cast(pa.int64()).cast(pa.string()).equals(values)
    return False


class CellType(NamedTuple):
    """A column's type, and how to bring its text to it."""

    kind: pa.DataType
    text: TextOptions
    spelling: DateSpelling | None = None

    def convert(self, name: str, cells: pa.Array) -> pa.Array:
        """Read cells, or refuse them. In text, a mark such as NA may be a name, and is kept."""
        if self.kind == pa.string():
            return cells
        if self.kind == pa.null():
            return pa.nulls(len(cells))
        if self.spelling:
            return self.spelling.parse(name, _without_marks(cells, self.text))
        if self.text.were_given:
            cells = _without_marks(cells, self.text)
        with contextlib.suppress(pa.ArrowInvalid):
            return self._cast(cells)
        cells = _without_marks(cells, self.text)
        with contextlib.suppress(pa.ArrowInvalid):
            return self._cast(cells)
        return self.text._replace(were_given=True).numbers(name, cells)  # this names the strays

    def _cast(self, cells: pa.Array) -> pa.Array:
        if self.text.decimal == ",":  # a point would be a thousands mark, so it must not pass
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
        return cells.cast(self.kind)


class Survey:
    """Finds a column's type, a chunk at a time."""

    def __init__(self, name: str, text: TextOptions, is_label: bool, is_quoted: bool) -> None:
        """A label must keep its spelling. Quoted text, as in JSON, can only be text or dates."""
        self._text, self._is_label = text, is_label
        self._found = _Cells.TEXT if is_quoted else _Cells(0)
        self._dates = DateSurvey(name, text.date_format)

    @property
    def is_text(self) -> bool:
        """Whether the column is text, whatever follows."""
        is_spelt = _Cells.TEXT in self._found or (self._is_label and _Cells.NUMBER in self._found)
        return is_spelt and bool(self._dates.is_text)

    @property
    def is_number(self) -> bool:
        """Whether only numbers have been seen, and not all of them whole."""
        return self._kind() == pa.float64()

    def _classify(self, values: pa.Array) -> _Cells:
        if self.is_number:
            with contextlib.suppress(ColumnError):
                CellType(pa.float64(), self._text).convert("", values)
                return _Cells.NUMBER
        if _are_whole(values):
            return _Cells.WHOLE
        if _all_match(values, _NUMERAL.format(f"[{self._text.decimal}]")):
            return _Cells.NUMBER
        return _Cells.BOOLEAN if _all_match(values, _BOOLEAN) else _Cells.TEXT

    def add(self, cells: pa.Array) -> None:
        """Take in more of the column."""
        values = _without_marks(cells, self._text)
        if values.null_count > cells.null_count:
            self._found |= _Cells.MARK
        if values.null_count == len(values):
            return
        values = values.drop_null() if values.null_count else values
        if _Cells.TEXT not in self._found:
            self._found |= self._classify(values)
        if self._text.date_format or self._kind() == pa.string():
            self._dates.add(values)

    def _kind(self) -> pa.DataType:
        values = self._found & ~_Cells.MARK
        if not values:
            return pa.string() if self._is_label and self._found else pa.null()
        if values & ~_Cells.WHOLE == _Cells.NUMBER and not self._is_label:
            return pa.float64()
        return {_Cells.WHOLE: pa.int64(), _Cells.BOOLEAN: pa.bool_()}.get(values, pa.string())

    def finish(self) -> CellType:
        """Give the type. Dates that are in doubt are refused, unless they serve as labels."""
        with contextlib.suppress(ColumnError) if self._is_label else contextlib.nullcontext():
            if spelling := self._dates.finish():
                return CellType(spelling.kind, self._text, spelling)
        return CellType(self._kind(), self._text)
