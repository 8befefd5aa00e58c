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
_BATCH_ROWS = 2**16


def _each_distinct(array: pa.Array, spell: Callable[[Any], str]) -> pa.Array:
    """Spell the values in Python, each only once if Arrow can tell which are equal."""
    if pa.types.is_nested(array.type) or pa.types.is_interval(array.type):
        return pa.array(
            [None if own is None else spell(own) for own in array.to_pylist()], pa.string()
        )
    encoded = array.dictionary_encode()
    return pa.array(map(spell, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def _as_json(value: Any) -> str:
    return json.dumps(
        value,
        ensure_ascii=False,
        default=lambda own: own.hex() if isinstance(own, bytes) else str(own),
    )


def _is_scalar(kind: pa.DataType) -> bool:
    """Tell whether Arrow spells a type's values as numbers, truths or times."""
    is_plain = pa.types.is_primitive(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind)
    return is_plain and not pa.types.is_interval(kind)


def _inert(texts: pa.Array) -> pa.Array:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return pc.replace_substring_regex(texts, _FORMULA_START, r"'\1")


def _cells(array: pa.Array) -> pa.Array:
    if _is_scalar(array.type):
        return array
    return _inert(array if is_text(array.type) else _each_distinct(array, _as_json))


def _json_values(array: pa.Array) -> pa.Array:
    if not _is_scalar(array.type):
        return _each_distinct(array, _as_json)
    texts = array.cast(pa.string())
    if pa.types.is_temporal(array.type) or pa.types.is_floating(array.type):
        quoted = pc.binary_join_element_wise('"', texts, '"', "")
        is_number = pa.types.is_floating(array.type) and pc.is_finite(array)  # JSON has no infinity
        return pc.if_else(is_number, texts, quoted)
    return texts


class TextWriter:
    """Writes delimited text, or JSON Lines if there is no delimiter."""

    def __init__(self, sink: BinaryIO, schema: pa.Schema, delimiter: str | None) -> None:
        self._sink, self._names, self._delimiter = sink, schema.names, delimiter
        if delimiter:
            self._write_csv([_inert(pa.array([name])) for name in schema.names])

    def _write_csv(self, columns: list[pa.Array]) -> None:
        from pyarrow import csv

        page = pa.BufferOutputStream()
        options = csv.WriteOptions(include_header=False, delimiter=self._delimiter)
        csv.write_csv(pa.table(columns, names=self._names), page, options)
        self._sink.write(page.getvalue())

    def _write_json(self, columns: list[pa.Array]) -> None:
        parts: list[Any] = []
        for name, column in zip(self._names, columns, strict=True):
            parts += [("," if parts else "{") + f"{_as_json(name)}:", column.fill_null("null")]
        lines = pc.binary_join_element_wise(*parts, "}\n", "")
        _, offsets, text = lines.buffers()
        self._sink.write(text[: np.frombuffer(offsets, np.int32)[len(lines)]])

    def write_table(self, table: pa.Table) -> None:
        """Add a table's rows."""
        for batch in filter(len, table.to_batches(_BATCH_ROWS)):
            if self._delimiter:
                self._write_csv([_cells(decoded(column)) for column in batch.columns])
            else:
                self._write_json([_json_values(decoded(column)) for column in batch.columns])

    def close(self) -> None:
        """Do nothing: text has no footer."""
