"""JSON Lines files."""

from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json

from fastols.data.sources.text_files import TextFile
from fastols.errors import ArgumentError, ColumnError

_BLOCK_BYTES = 2**22  # and so the longest line that is sure to be read


class JsonFile(TextFile):
    """A file with an object on each line. Its columns are known only at its end."""

    format = "JSON Lines"
    is_quoted = True
    causes = "it may be truncated, hold NaN for null, or have a key with both text and numbers"
    advice = " In JSON Lines, each line is an object, and its keys name the columns."

    def _read(self) -> pa.Table:
        with self._open() as file:
            text = file.read().removeprefix("\ufeff").encode()
        if text.lstrip()[:1] == b"[":
            raise self._unreadable(
                ": it is a JSON array. Write one object to a line, or pass pandas.read_json(path)."
            )

        def parse(data: bytes, texts: list[str]) -> pa.Table:
            options = json.ParseOptions(
                explicit_schema=pa.schema(dict.fromkeys(texts, pa.string()))
            )
            blocks = json.ReadOptions(
                use_threads=self._reading.threads > 1, block_size=_BLOCK_BYTES
            )
            return json.read_json(pa.BufferReader(data), blocks, options)

        def timestamps(table: pa.Table) -> list[str]:
            return [field.name for field in table.schema if pa.types.is_timestamp(field.type)]

        # Arrow has its own rule for dates, so ask for text wherever it would apply that.
        first = parse(text.lstrip().partition(b"\n")[0], [])
        table = parse(text, timestamps(first))
        if late := timestamps(table):
            table = parse(text, timestamps(first) + late)
        return table.select(list(dict.fromkeys(first.column_names + table.column_names)))

    def _describe(self) -> pa.Schema:
        if self._reading.separator is not None or self._reading.skip_rows is not None:
            raise ArgumentError(f"separator= and skip_rows= are for CSV files, not {self.name}.")
        table = self._read()
        table.validate(full=True)
        for name in self._reading.labels.intersection(table.column_names):
            if table[name].type == pa.float64() and (pc.max(table[name]).as_py() or 0) >= 2**63:
                raise ColumnError(
                    f"The keys in column {name!r} of {self.name} are too large to tell apart as "
                    "numbers. Write them in quotes."
                )
        self.n_rows = table.num_rows
        self.cache.keep(self.location, table.column_names, table.to_batches())
        return table.schema

    def _parse(self, names: Sequence[str], threads: int) -> Iterable[pa.RecordBatch]:
        return self._read().to_batches()
