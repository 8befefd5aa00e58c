"""CSV and TSV files, through DuckDB's reader.

DuckDB guesses types from the first rows, and would round a later fraction in a column that began
with whole numbers. So it gives such columns as text, and a pass over all the rows settles their
types. What a pass decodes is kept for the next, while there is room.
"""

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
import pyarrow.compute as pc

from fastols.data import cells
from fastols.data.formats import BRIEF_BYTES, File, Room, UnalikeError, batch_rows, stamp_of
from fastols.data.reading import Reading
from fastols.errors import ColumnError, DataError, listing
from fastols_kernels.layout import Flags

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
_FORMATS = {"DATE": "dateformat", "TIMESTAMP": "timestampformat"}
_UNAMBIGUOUS = "%Y"
_BUFFER_BYTES = 2**22  # the default is inflated whole before any of it is parsed
_SMALL_BYTES, _MOST_ADOPTED_BYTES = 2**22, 2**26
_COLUMN = re.compile(r'(?i:column) "?c(\d+)"?')


class _Form(NamedTuple):
    """How a column is decoded."""

    name: str  # of a DuckDB type
    is_verbatim: bool = False  # a mark such as NA is not null
    tries_whole: bool = False


_VERBATIM, _LIKELY_WHOLE = _Form("VARCHAR", True), _Form("VARCHAR", False, True)


@functools.cache
def _database(threads: int, process: int) -> Any:
    """Give a database with no tables. Starting one takes far longer than reading a small file."""
    config: Any = {"autoinstall_known_extensions": False, "temp_directory": ""}
    database = duckdb.connect(config=config | {"threads": threads})
    database.execute("SET GLOBAL TimeZone = 'UTC'")
    return database


def _literal(value: Any) -> str:
    """Spell a value in SQL. Text stays text."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_literal(own)}" for name, own in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else str(value)


def _arguments(options: dict[Any, Any]) -> str:
    return "".join(
        f", {name} = {_literal(own)}" for name, own in options.items() if own is not None
    )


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


class DelimitedFile(File):
    """A text file with a header. In queries its columns are c0, c1 and so on."""

    format = "CSV"

    def __init__(
        self, path: Path, partition: dict[str, pa.Scalar], room: Room, reading: Reading
    ) -> None:
        self._reading, self._folders, self._expected = reading, partition, set[str]()
        self._settled: dict[str, pa.DataType | None] = {}
        self._held: tuple[dict[str, _Form], list[pa.RecordBatch]] = {}, []
        super().__init__(path, partition, room)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_held": ({}, []), "_room": Room(0)}

    @contextlib.contextmanager
    def _connection(self, threads: int) -> Iterator[Any]:
        threads = 1 if self.size < BRIEF_BYTES else threads
        try:
            with _database(threads, os.getpid()).cursor() as cursor:
                cursor.execute("SET enable_progress_bar = false")
                yield cursor
        except (duckdb.Error, OSError, pa.ArrowException) as error:
            cause = " ".join(str(error).partition("\n\n")[0].split())[:600]
            names = dict(enumerate(self._stored.names)) if hasattr(self, "_stored") else {}
            cause = _COLUMN.sub(lambda own: f"column {names.get(int(own[1]))!r}", cause)
            raise DataError(
                f"Cannot read {self.name} as CSV. {cause} If the file is saved another way, pass "
                "separator=, skip_rows=, encoding= ('utf-8', 'utf-16' or 'latin-1'), decimal=, "
                "date_format= or missing=."
            ) from error

    def _describe(self) -> pa.Schema:
        if not self.size:
            raise DataError(f"{self.name} is empty. A CSV file begins with a header.")
        reading, text = self._reading, self._reading.text
        given = {
            "header": True,
            "buffer_size": _BUFFER_BYTES,
            "quote": '"',
            "escape": '"',
            "comment": "",
            "nullstr": cells.null_marks(text),
            "decimal_separator": text.decimal,
            "delim": reading.separator,
            "skip": reading.skip_rows,
            "encoding": reading.encoding,
            "dateformat": reading.date_format,
            "timestampformat": reading.date_format,
        }
        given = {name: value for name, value in given.items() if value is not None}
        self._options: dict[str | None, Any] = {}
        fields = "Delimiter, SkipRows, DateFormat, TimestampFormat, Columns"
        with self._connection(reading.threads) as connection:
            path = _literal(glob.escape(str(self.path)))
            query = f"SELECT {fields} FROM sniff_csv({path}{_arguments(given)})"
            ((*found, columns),) = connection.execute(query).fetchall()
        sniffed = zip(("delim", "skip", "dateformat", "timestampformat"), found, strict=True)
        self._options.update(given, **{name: own for name, own in sniffed if name not in given})
        names = [column["name"] for column in columns]
        self.advice = (
            f" The header of {self.name} was read as {listing(names, 6)}. If a title lies above "
            "it, pass skip_rows=. If the columns were not split, pass separator=, or mend a row "
            "that has too many or too few."
        )
        return pa.schema(
            [(column["name"], _TYPES.get(column["type"], pa.string())) for column in columns]
        )

    @functools.cached_property
    def _head(self) -> bytes:
        """The file's text to the end of its header, if that is plain to see and has rows below."""
        with open(self.path, "rb") as file:
            lines = [file.readline(_SMALL_BYTES) for _ in range(min(self._options["skip"], 99) + 1)]
            has_rows = bool(file.readline(_SMALL_BYTES).strip())
        is_header = all(name.encode() in lines[-1] for name in self._stored.names)
        return b"".join(lines) if is_header and has_rows else b""

    def adopt(self, path: Path, partition: dict[str, pa.Scalar]) -> bool:
        """Take a small file that begins alike: a query costs as much as reading a megabyte."""
        is_kin = (partition, path.suffix) == (self._folders, self.path.suffix)
        if not is_kin or self.size > _MOST_ADOPTED_BYTES:
            return False
        with contextlib.suppress(OSError), open(path, "rb") as file:
            stamp = stamp_of(path)
            if stamp[0] < _SMALL_BYTES and self._head and file.read(len(self._head)) == self._head:
                self._stamps[path.absolute()] = stamp
                self.size += stamp[0]
                return True
        return False

    def apart(self) -> list[File]:
        """Give each file on its own."""
        if len(self.paths) == 1:
            return [self]
        files = [DelimitedFile(own, self._folders, self._room, self._reading) for own in self.paths]
        for file in files:
            file.expect(list(self._expected))
        return list(files)

    def _table(self, types: dict[int, str], **more: Any) -> str:
        columns = {f"c{at}": types.get(at, "VARCHAR") for at in range(len(self._stored))}
        fixed = {"columns": columns, "auto_detect": False, "hive_partitioning": False}
        paths = _literal([glob.escape(str(path)) for path in self.paths])
        return f"read_csv({paths}{_arguments({**self._options, **fixed, **more})})"

    def _is_doubtful(self, kind: pa.DataType) -> bool:
        """Tell whether a type's format may have the day where the month should be."""
        option = _FORMATS.get(_NAMES[kind])
        is_guess = self._reading.date_format is None
        return is_guess and not (self._options.get(option) or _UNAMBIGUOUS).startswith(_UNAMBIGUOUS)

    def _form(self, name: str) -> _Form:
        kind, reading = self._types[name], self._reading
        if name in reading.texts:
            return _VERBATIM
        if pa.types.is_temporal(kind) or (kind == pa.float64() and name not in reading.labels):
            return _Form(_NAMES[kind])
        return _LIKELY_WHOLE if kind == pa.int64() and name not in reading.labels else _VERBATIM

    def _cast(self, column: str, form: _Form) -> str:
        """Decode a column that was read as text."""
        if form.is_verbatim:
            return column
        options = self._options
        value = f"CASE WHEN {column} NOT IN {_literal(options['nullstr'])} THEN {column} END"
        if form.name == "DOUBLE" and options["decimal_separator"] == ",":
            value = f"translate({value}, ',.', '.,')"
        elif spelling := options.get(_FORMATS.get(form.name)):
            value = f"strptime({value}, {_literal(spelling)})"
        return f"({value})::{form.name}"

    def _query(self, query: str, threads: int) -> Iterator[pa.RecordBatch]:
        with self._connection(threads) as connection:
            yield from _even(pa.RecordBatchReader.from_stream(connection.sql(query)))

    def _filled_rows(self, threads: int) -> Flags:
        """Mark the rows that hold some text."""
        n_columns = len(self._stored)
        table = self._table({}, nullstr="", allow_quoted_nulls=n_columns > 1)
        is_filled = " OR ".join(f"c{at} IS NOT NULL" for at in range(n_columns))
        batches = self._query(f"SELECT {is_filled} FROM {table}", threads)
        return np.concatenate([np.asarray(batch.column(0)) for batch in batches])

    def _decode(self, forms: dict[str, _Form], threads: int) -> Iterator[pa.RecordBatch]:
        """Read some columns, and one more that is nameless. An empty row is no row."""
        places = {self._stored.get_field_index(name): form for name, form in forms.items()}
        if _VERBATIM in forms.values():  # the reader's marks of a null hold for every column
            table = self._table({}, nullstr="")
            values = [self._cast(f"c{at}", form) for at, form in places.items()]
        else:
            table = self._table({at: form.name for at, form in places.items()})
            values = [f"c{at}" for at in places]
        # Only where these are null does it take every column to tell.
        values.append(" AND ".join(f"c{at} IS NULL" for at in {0, *places}))
        first = 0
        filled_rows = functools.cache(lambda: self._filled_rows(threads))
        for batch in self._query(f"SELECT {', '.join(values)} FROM {table}", threads):
            first += len(batch)
            if batch.column(len(forms)).true_count:
                batch = batch.filter(filled_rows()[first - len(batch) : first])
            columns = [
                cells.as_whole(column) if form.tries_whole else column
                for column, form in zip(batch.columns, forms.values(), strict=False)
            ]
            yield pa.record_batch([*columns, batch.column(len(forms))], names=[*forms, ""])

    def _read(self, forms: dict[str, _Form], threads: int) -> Iterator[pa.RecordBatch]:
        """Give batches that have these columns, and keep them if there is room."""
        held_forms, held = self._held
        if held and forms.items() <= held_forms.items():
            yield from held
            return
        self._held = {}, []
        self._room.n_bytes += sum(batch.nbytes for batch in held)
        if self.size > self._room.n_bytes:
            yield from self._decode(forms, threads)
            return
        forms = {name: self._form(name) for name in self._in_use()} | forms
        held, size = [], 0
        for batch in self._decode(forms, threads):
            size += batch.nbytes
            held.append(batch)
            if size > self._room.n_bytes:
                held.clear()
            yield batch
        if held:
            self._held = forms, held
            self._room.n_bytes -= size

    def _in_use(self) -> list[str]:
        return [name for name in self._stored.names if name in self._expected]

    def _settle(self) -> None:
        reading = self._reading
        names = [name for name in self._in_use() if name not in self._settled]
        forms = {name: self._form(name) for name in names if name not in reading.texts}
        found = {name: cells.Cells(0) for name, form in forms.items() if form.name == "VARCHAR"}
        doubtful = {
            name for name in forms if name not in found and self._is_doubtful(self._types[name])
        }
        unsettled = (
            forms if len(self.paths) > 1 else {name: forms[name] for name in [*found, *doubtful]}
        )
        for batch in self._read(unsettled, reading.threads) if unsettled else ():
            for name in found:
                if cells.Cells.TEXT not in found[name]:
                    found[name] |= cells.survey(batch.column(name), reading.text)
            doubtful -= {
                name for name in doubtful if (pc.max(pc.day(batch.column(name))).as_py() or 0) > 12
            }
        self._settled |= {
            name: self._types[name] if name in forms else pa.string() for name in names
        }
        self._settled |= dict.fromkeys(doubtful)
        for name, own in found.items():
            self._settled[name] = cells.type_for(own, name in reading.labels)

    def _settle_together(self) -> None:
        """Settle adopted files, unless the first one's types may not be those of the others."""
        try:
            self._settle()
        except DataError as error:
            raise UnalikeError from error
        texts = [name for name, kind in self._settled.items() if kind == pa.string()]
        if texts:  # they may be dates, where the first file has none
            first = next(self._read(dict.fromkeys(texts, _VERBATIM), self._reading.threads))
            cells_of_first = (cells.survey(first[name][:1], self._reading.text) for name in texts)
            if not all(own & ~cells.Cells.MARK for own in cells_of_first):
                raise UnalikeError

    def expect(self, names: Sequence[str]) -> None:
        """Note columns to settle together."""
        self._expected.update(names)

    def type_of(self, name: str) -> pa.DataType | None:
        """Give the type that holds every value of a column."""
        if name in self.partition or name not in self._types:
            return super().type_of(name)
        if name not in self._settled:
            self._expected.add(name)
            (self._settle if len(self.paths) == 1 else self._settle_together)()
        if self._settled[name] is None:
            raise ColumnError(
                f"The dates in column {name!r} of {self.name} could have the day or the month "
                "first. Pass date_format=, such as '%d/%m/%Y'."
            )
        return self._settled[name]

    def _stored_batches(self, schema: pa.Schema, threads: int) -> Iterator[pa.RecordBatch]:
        kinds = {name: self.type_of(name) for name in schema.names}
        forms = {name: self._form(name) for name in kinds}
        for name, kind in zip(schema.names, schema.types, strict=True):
            if kind == pa.string():  # perhaps for the sake of another file
                kinds[name], forms[name] = kind, _VERBATIM
        for batch in self._read(forms, threads):
            columns = [
                cells.converted(batch.column(name), kind, self._reading.text)
                for name, kind in kinds.items()
            ]
            yield pa.record_batch(columns, names=schema.names) if columns else batch
