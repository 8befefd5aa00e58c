"""The type that holds every cell of a column of a text file, and the cells in that type."""

import contextlib
import enum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.columns.text import TextOptions

_WHOLE = r"^(0|-?[1-9]\d*)$"
# A leading zero makes a label of a number.
_NUMERAL = r"^[+-]?(((0|[1-9]\d*)({0}\d*)?|{0}\d+)([eE][+-]?\d+)?|(?i:inf|infinity|nan))$"
_TRUTH = "^(?i:true|false)$"


class Cells(enum.Flag):
    """What some cells hold, beside nothing."""

    WHOLE = enum.auto()
    NUMBER = enum.auto()
    TRUTH = enum.auto()
    TEXT = enum.auto()
    MARK = enum.auto()


def null_marks(text: TextOptions) -> list[str]:
    """List the spellings of a missing number."""
    return ["", *(text.missing if text.has_marks else ["NA"])]


def as_whole(cells: pa.Array) -> pa.Array:
    """Give text as whole numbers if it all is, and else as it is."""
    letters = np.frombuffer(cells.buffers()[2] or b"", np.uint8)
    if not np.count_nonzero(letters | 32 == ord("x")):  # Arrow would take 0x1F for a number
        with contextlib.suppress(pa.ArrowInvalid):
            return cells.cast(pa.int64())
    return cells


def _without(cells: pa.Array, marks: list[str]) -> pa.Array:
    trimmed = pc.ascii_trim_whitespace(cells)
    is_mark = pc.is_in(trimmed, pa.array(marks, trimmed.type))
    return pc.if_else(is_mark, None, trimmed) if is_mark.true_count else trimmed


def survey(cells: pa.Array, text: TextOptions) -> Cells:
    """Tell what some cells hold."""
    if cells.type == pa.int64():
        return Cells.WHOLE
    filled = _without(pc.unique(cells), [""]).drop_null()
    values = _without(filled, null_marks(text)).drop_null()
    marks = Cells.MARK if len(values) < len(filled) else Cells(0)

    def all_match(pattern: str) -> bool:
        return all(
            not pc.match_substring_regex(own, pattern).false_count for own in (values[:1], values)
        )

    if not len(values):
        return marks
    if all_match(_WHOLE) and as_whole(values).type == pa.int64():
        return marks | Cells.WHOLE
    if all_match(_NUMERAL.format(f"[{text.decimal}]")):
        return marks | Cells.NUMBER
    return marks | (Cells.TRUTH if all_match(_TRUTH) else Cells.TEXT)


def type_for(found: Cells, is_label: bool) -> pa.DataType:
    """Give the type for a column's cells. A label must keep its spelling."""
    values = found & ~Cells.MARK
    if not values:
        return pa.string() if is_label and found else pa.null()
    if values in Cells.WHOLE | Cells.NUMBER and values != Cells.WHOLE and not is_label:
        return pa.float64()
    return {Cells.WHOLE: pa.int64(), Cells.TRUTH: pa.bool_()}.get(values, pa.string())


def converted(cells: pa.Array, kind: pa.DataType, text: TextOptions) -> pa.Array:
    """Give cells in a type that holds them. In text, a mark such as NA may be a name."""
    if kind == pa.null():
        return pa.nulls(len(cells))
    if cells.type == pa.string():
        cells = _without(cells, [""] if kind == pa.string() else null_marks(text))
        if kind == pa.float64() and text.decimal == ",":
            cells = pc.replace_substring(cells, ",", ".")
    return cells if cells.type == kind else cells.cast(kind, safe=False)
