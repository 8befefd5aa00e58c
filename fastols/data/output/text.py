"""Tables as CSV, TSV and JSON Lines. Users' text stays text in a spreadsheet."""

import json
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.columns.rows import decoded
from fastols.data.columns.text import is_text

_FORMULA_START = r"^(\s*[=+\-@]|[\t\r])"
_BATCH_CELLS = 2**18


def _each_distinct(array: pa.Array, spell: Callable[[Any], str]) -> pa.Array:
    """Spell the values in Python, each only once if Arrow can tell which are equal."""
    if pa.types.is_nested(array.type) or pa.types.is_interval(array.type):
        return pa.array(
            [None if item is None else spell(item) for item in array.to_pylist()], pa.string()
        )
    encoded = array.dictionary_encode()
    return pa.array(map(spell, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def _as_json(value: Any) -> str:
    return json.dumps(
        value,
        ensure_ascii=False,
        default=lambda item: item.hex() if isinstance(item, bytes) else str(item),
    )


def _is_scalar(kind: pa.DataType) -> bool:
    """Tell whether Arrow spells a type's values as numbers, truths or times."""
    is_plain = pa.types.is_primitive(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind)
    return is_plain and not pa.types.is_interval(kind)


def _quoted(texts: pa.Array) -> pa.Array:
    """Quote text for CSV, with an apostrophe before what a spreadsheet would run as a formula."""
    inert = pc.replace_substring_regex(texts.cast(pa.string()), _FORMULA_START, r"'\1")
    return pc.binary_join_element_wise('"', pc.replace_substring(inert, '"', '""'), '"', "")


def _spelt(array: pa.Array) -> pa.Array:
    """Spell scalars. NaN is null, and a float keeps its point, or readers would guess integers."""
    if not pa.types.is_floating(array.type):
        return array.cast(pa.string())
    if array.type == pa.float16():
        array = array.cast(pa.float32())
    if (is_nan := pc.is_nan(array)).true_count:
        array = pc.if_else(is_nan, None, array)
    texts = array.cast(pa.string())
    if pc.equal(pc.trunc(array), array).true_count:
        return pc.replace_substring_regex(texts, r"^(-?\d+)$", r"\1.0")
    return texts


def _cells(array: pa.Array) -> pa.Array:
    if _is_scalar(array.type):
        return _spelt(array)
    return _quoted(array if is_text(array.type) else _each_distinct(array, _as_json))


def _json_values(array: pa.Array) -> pa.Array:
    if not _is_scalar(array.type):
        return _each_distinct(array, _as_json)
    texts = _spelt(array)
    if pa.types.is_temporal(array.type) or pa.types.is_floating(array.type):
        quoted = pc.binary_join_element_wise('"', texts, '"', "")
        is_number = pa.types.is_floating(array.type) and pc.is_finite(array)  # JSON has no infinity
        return pc.if_else(is_number, texts, quoted)
    return texts


class TextWriter:
    """Writes delimited text, or JSON Lines if there is no delimiter."""

    def __init__(self, sink: BinaryIO, schema: pa.Schema, delimiter: str | None) -> None:
        self._sink, n_others = sink, len(schema) - 1
        if delimiter:
            self._spell, self._before, self._end = _cells, ["", *[delimiter] * n_others], "\n"
            self._null = "" if n_others else '""'  # readers pass over a blank line
            self._write_lines([_quoted(pa.array([name])) for name in schema.names])
        else:
            self._spell, self._null, self._end = _json_values, "null", "}\n"
            marks = zip("{" + "," * n_others, schema.names, strict=True)
            self._before = [f"{mark}{_as_json(name)}:" for mark, name in marks]

    def _write_lines(self, columns: list[pa.Array]) -> None:
        parts = [part for pair in zip(self._before, columns, strict=True) for part in pair]
        lines = pc.binary_join_element_wise(
            *parts, self._end, "", null_handling="replace", null_replacement=self._null
        )
        _, offsets, text = lines.buffers()
        self._sink.write(text[: np.frombuffer(offsets, np.int32)[len(lines)]])

    def write_table(self, table: pa.Table) -> None:
        """Add a table's rows."""
        n_rows = max(_BATCH_CELLS // table.num_columns, 1)
        for batch in filter(len, table.to_batches(n_rows)):
            self._write_lines([self._spell(decoded(column)) for column in batch.columns])

    def close(self) -> None:
        """Do nothing: text has no footer."""
