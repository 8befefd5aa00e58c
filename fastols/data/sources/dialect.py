"""How a delimited file is written, as DuckDB finds it, and the queries that read such files."""

import contextlib
import functools
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from fastols.data.columns import cells
from fastols.data.sources.formats import batch_rows
from fastols.data.sources.reading import Reading
from fastols.errors import DataError
from fastols_kernels.layout import Ints

_TYPES = {
    "BOOLEAN": pa.bool_(),
    "BIGINT": pa.int64(),
    "DOUBLE": pa.float64(),
    "DATE": pa.date32(),
    "TIME": pa.time64("us"),
    "TIMESTAMP": pa.timestamp("us"),
    "TIMESTAMP WITH TIME ZONE": pa.timestamp("us", "UTC"),
    "VARCHAR": pa.string(),
}
_NAMES = {kind: name for name, kind in _TYPES.items()}
_FORMATS = {pa.date32(): "dateformat", pa.timestamp("us"): "timestampformat"}
_UNAMBIGUOUS = "%Y"
_BUFFER_BYTES = 2**22  # the default would be inflated whole before any of it is parsed
_COLUMN = re.compile(r'(?i:column) "?c(\d+)"?')


class Form(NamedTuple):
    """How a column is decoded."""

    kind: pa.DataType
    is_verbatim: bool = False  # a mark such as NA is not null
    tries_whole: bool = False


VERBATIM, LIKELY_WHOLE = Form(pa.string(), True), Form(pa.string(), False, True)


@functools.cache
def _database(threads: int, process: int) -> Any:
    """Give a database with no tables. Starting one takes far longer than reading a small file."""
    config: Any = {"autoinstall_known_extensions": False, "temp_directory": "", "threads": threads}
    database = duckdb.connect(config=config)
    database.execute("SET GLOBAL TimeZone = 'UTC'")
    return database


def _literal(value: Any) -> str:
    """Spell a value in SQL. Text stays text."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_literal(own)}" for name, own in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, Path):
        value = glob.escape(str(value))
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else str(value)


def _arguments(paths: Any, options: dict[Any, Any]) -> str:
    given = (f", {name} = {_literal(own)}" for name, own in options.items() if own is not None)
    return _literal(paths) + "".join(given)


def _even(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    """Cut batches anew, since DuckDB's depend on its threads, and results must not."""
    pieces: list[pa.RecordBatch] = []
    n_wanted = length = batch_rows(4 * len(reader.schema))
    for batch in reader:
        while len(batch):
            pieces.append(batch[:n_wanted])
            batch, n_wanted = batch[n_wanted:], n_wanted - len(pieces[-1])
            if not n_wanted:
                yield pa.concat_batches(pieces)
                pieces, n_wanted = [], length
    if pieces:
        yield pa.concat_batches(pieces)


class Dialect:
    """A file's options, and its types as its first rows suggest. Queries name columns c0, c1..."""

    def __init__(self, path: Path, name: str, reading: Reading, threads: int) -> None:
        self._name, self._has_date_format = name, reading.date_format is not None
        self.schema = pa.schema([])
        given = {
            "header": True,
            "buffer_size": _BUFFER_BYTES,
            "quote": '"',
            "escape": '"',
            "comment": "",
            "nullstr": cells.null_marks(reading.text),
            "decimal_separator": reading.text.decimal,
            "delim": reading.separator,
            "skip": reading.skip_rows,
            "encoding": reading.encoding,
            "dateformat": reading.date_format,
            "timestampformat": reading.date_format,
        }
        fields = "Delimiter, SkipRows, DateFormat, TimestampFormat, Columns"
        with self._connection(threads) as connection:
            query = f"SELECT {fields} FROM sniff_csv({_arguments(path, given)})"
            ((*found, columns),) = connection.execute(query).fetchall()
        sniffed = zip(("delim", "skip", "dateformat", "timestampformat"), found, strict=True)
        self._options: dict[Any, Any] = given | {
            option: own for option, own in sniffed if given[option] is None
        }
        self.schema = pa.schema(
            [(column["name"], _TYPES.get(column["type"], pa.string())) for column in columns]
        )

    @contextlib.contextmanager
    def _connection(self, threads: int) -> Iterator[Any]:
        try:
            with _database(threads, os.getpid()).cursor() as cursor:
                cursor.execute("SET enable_progress_bar = false")
                yield cursor
        except (duckdb.Error, OSError, pa.ArrowException) as error:
            cause = " ".join(str(error).partition("\n\n")[0].split())[:600]
            names = {str(at): f"column {name!r}" for at, name in enumerate(self.schema.names)}
            cause = _COLUMN.sub(lambda match: names.get(match[1], match[0]), cause)
            raise DataError(
                f"Cannot read {self._name} as CSV. {cause} If the file is saved another way, pass "
                "separator=, skip_rows=, encoding= ('utf-8', 'utf-16' or 'latin-1'), decimal=, "
                "date_format= or missing=."
            ) from error

    def head_of(self, text: bytes) -> bytes:
        """Cut a file's text after its header, if that is plain to see and has a row below it."""
        *above, rest = text.split(b"\n", self._options["skip"] + 1)
        header = above[-1].decode("utf-8-sig", "replace") if above else ""
        names = [name.strip(' "\r') for name in header.split(self._options["delim"])]
        return text[: -len(rest)] if names == self.schema.names and rest.strip() else b""

    def may_swap_days(self, kind: pa.DataType) -> bool:
        """Tell whether a type's format may have the day where the month should be."""
        spelling = self._options.get(_FORMATS.get(kind)) or _UNAMBIGUOUS
        return not (self._has_date_format or spelling.startswith(_UNAMBIGUOUS))

    def _table(self, paths: Sequence[Path], kinds: dict[int, pa.DataType], **more: Any) -> str:
        columns = {f"c{at}": _NAMES[kinds.get(at, pa.string())] for at in range(len(self.schema))}
        fixed = {"columns": columns, "auto_detect": False, "hive_partitioning": False}
        return f"read_csv({_arguments(paths, self._options | fixed | more)})"

    def _cast(self, column: str, form: Form) -> str:
        """Decode a column that was read as text."""
        if form.is_verbatim:
            return column
        options = self._options
        value = f"CASE WHEN {column} NOT IN {_literal(options['nullstr'])} THEN {column} END"
        if form.kind == pa.float64() and options["decimal_separator"] == ",":
            value = f"translate({value}, ',.', '.,')"
        elif spelling := options.get(_FORMATS.get(form.kind)):
            value = f"strptime({value}, {_literal(spelling)})"
        return f"({value})::{_NAMES[form.kind]}"

    def _query(self, values: list[str], table: str, threads: int) -> Iterator[pa.RecordBatch]:
        with self._connection(threads) as connection:
            chosen = connection.sql(f"SELECT {', '.join(values)} FROM {table}")
            yield from _even(pa.RecordBatchReader.from_stream(chosen))

    def _empty_rows(self, paths: Sequence[Path], threads: int) -> Ints:
        n_columns, found, first = len(self.schema), [], 0
        table = self._table(paths, {}, nullstr="", allow_quoted_nulls=n_columns > 1)
        is_empty = " AND ".join(f"c{at} IS NULL" for at in range(n_columns))
        for batch in self._query([is_empty], table, threads):
            found.append(first + np.flatnonzero(batch.column(0)))
            first += len(batch)
        return np.concatenate(found)

    def decode(
        self, paths: Sequence[Path], forms: dict[str, Form], threads: int
    ) -> Iterator[pa.RecordBatch]:
        """Read some columns, and one more that is nameless. An empty row is no row."""
        places = {self.schema.get_field_index(name): form for name, form in forms.items()}
        if VERBATIM in forms.values():  # the reader's marks of a null hold for every column
            table = self._table(paths, {}, nullstr="")
            values = [self._cast(f"c{at}", form) for at, form in places.items()]
        else:
            table = self._table(paths, {at: form.kind for at, form in places.items()})
            values = [f"c{at}" for at in places]
        # Only where these are null does it take every column to tell.
        values.append(" AND ".join(f"c{at} IS NULL" for at in {0, *places}))
        empty_rows, stop = functools.cache(lambda: self._empty_rows(paths, threads)), 0
        for batch in self._query(values, table, threads):
            start, stop = stop, stop + len(batch)
            if batch.column(len(forms)).true_count:
                empty = empty_rows()[slice(*np.searchsorted(empty_rows(), [start, stop]))]
                batch = batch.take(np.delete(np.arange(len(batch)), empty - start))
            columns = [
                cells.as_whole(column) if form.tries_whole else column
                for column, form in zip(batch.columns, forms.values(), strict=False)
            ]
            yield pa.record_batch([*columns, batch.column(len(forms))], names=[*forms, ""])
