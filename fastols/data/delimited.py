"""CSV and TSV files, through DuckDB's reader.

DuckDB guesses types from the first rows, and would round a later fraction in a column that began
with whole numbers. So one query over all rows settles the types of the columns in use.
"""

import contextlib
import functools
import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from fastols.data.formats import File
from fastols.data.reading import Reading
from fastols.errors import ColumnError, DataError, listing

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
_WHOLE, _NUMBER, _TRUTH, _TEXT, _MARK = 1, 2, 4, 8, 16
# A leading zero makes a label of a number.
_NUMERAL = r"\s*[+-]?(((0|[1-9]\d*)({0}\d*)?|{0}\d+)([eE][+-]?\d+)?|(?i:inf|infinity|nan))\s*"
_UNAMBIGUOUS = "%Y"


@functools.cache
def _database(threads: int | None, process: int) -> Any:
    """Give a database with no tables. Starting one takes far longer than reading a small file."""
    config: Any = {"autoinstall_known_extensions": False, "temp_directory": ""}
    database = duckdb.connect(config=config | ({"threads": threads} if threads else {}))
    database.execute("SET GLOBAL TimeZone = 'UTC'")
    return database


def _literal(value: Any) -> str:
    """Spell a value in SQL. Text stays text."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_literal(own)}" for name, own in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else str(value)


def _kinds_of_value(column: str, marks: list[str], decimal: str) -> str:
    return f"""bit_or(CASE
        WHEN {column} IS NULL THEN 0
        WHEN {column} IN {_literal(marks)} THEN {_MARK}
        WHEN TRY_CAST({column} AS BIGINT)::VARCHAR = trim({column}) THEN {_WHOLE}
        WHEN regexp_full_match({column}, '{_NUMERAL.format(f"[{decimal}]")}') THEN {_NUMBER}
        WHEN lower(trim({column})) IN ('true', 'false') THEN {_TRUTH}
        ELSE {_TEXT} END)"""


class DelimitedFile(File):
    """A text file with a header. In queries its columns are c0, c1 and so on."""

    format = "CSV"

    def __init__(self, path: Path, partition: dict[str, pa.Scalar], reading: Reading) -> None:
        self._reading, self._expected, self._marked = reading, set[str](), set[str]()
        self._settled: dict[str, pa.DataType | None] = {}
        super().__init__(path, partition)

    @contextlib.contextmanager
    def _connection(self, threads: int | None = None) -> Iterator[Any]:
        try:
            with _database(threads, os.getpid()).cursor() as cursor:
                cursor.execute("SET enable_progress_bar = false")
                yield cursor
        except (duckdb.Error, OSError, pa.ArrowException) as error:
            cause = " ".join(str(error).partition("\n\n")[0].split())[:600]
            raise DataError(
                f"Cannot read {self.name} as CSV. {cause} If the file is saved another way, pass "
                "separator=, skip_rows=, encoding= ('utf-8', 'utf-16' or 'latin-1'), decimal=, "
                "date_format= or missing=."
            ) from error

    def _describe(self) -> pa.Schema:
        if not self._stamp[0]:
            raise DataError(f"{self.name} is empty. A CSV file begins with a header.")
        reading, text = self._reading, self._reading.text
        given = {
            "header": True,
            "quote": '"',
            "escape": '"',
            "comment": "",
            "nullstr": ["", *(text.missing if text.has_marks else ["NA"])],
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
        with self._connection() as connection:
            query = f"SELECT {fields} FROM sniff_csv({self._arguments(given)})"
            ((*found, columns),) = connection.sql(query).fetchall()
        sniffed = zip(("delim", "skip", "dateformat", "timestampformat"), found, strict=True)
        self._options.update(given, **{name: own for name, own in sniffed if name not in given})
        names = [column["name"] for column in columns]
        self.advice = (
            f" The header of {self.name} was read as {listing(names, 6)}. If a title lies above "
            "it, "
            "pass skip_rows=. If the columns were not split, pass separator=, or mend a row that "
            "has too many or too few."
        )
        return pa.schema(
            [(column["name"], _TYPES.get(column["type"], pa.string())) for column in columns]
        )

    def _arguments(self, options: dict[Any, Any]) -> str:
        given = (f", {name} = {_literal(own)}" for name, own in options.items() if own is not None)
        return _literal(glob.escape(str(self.path))) + "".join(given)

    def _table(self, types: dict[int, str], **more: Any) -> str:
        columns = {f"c{at}": types.get(at, "VARCHAR") for at in range(len(self._stored))}
        fixed = {"columns": columns, "auto_detect": False, "hive_partitioning": False}
        return f"read_csv({self._arguments({**self._options, **fixed, **more})})"

    def _is_doubtful(self, kind: pa.DataType) -> bool:
        """Tell whether a type's format may have the day where the month should be."""
        option = {pa.date32(): "dateformat", pa.timestamp("us"): "timestampformat"}.get(kind)
        is_guess = self._reading.date_format is None
        return is_guess and not (self._options.get(option) or _UNAMBIGUOUS).startswith(_UNAMBIGUOUS)

    def _aggregate(self, queries: dict[str, str], table: str) -> dict[str, Any]:
        if not queries:
            return {}
        with self._connection() as connection:
            (found,) = connection.sql(
                f"SELECT {', '.join(queries.values())} FROM {table}"
            ).fetchall()
        return dict(zip(queries, found, strict=True))

    def _settle(self, names: Sequence[str]) -> None:
        reading, types, days, kinds = self._reading, {}, {}, {}
        for name in names:
            at, kind = self._stored.get_field_index(name), self._types[name]
            is_plain = kind == pa.float64() and name not in reading.labels
            if name in reading.texts or not (is_plain or pa.types.is_temporal(kind)):
                kinds[name] = _kinds_of_value(
                    f"c{at}", self._options["nullstr"], reading.text.decimal
                )
            elif self._is_doubtful(kind):
                types[at], days[name] = _NAMES[kind], f"max(day(c{at}))"
        settled = {name: self._types[name] for name in names}
        for name, latest in self._aggregate(days, self._table(types)).items():
            settled[name] = settled[name] if latest > 12 else None
        for name, found in self._aggregate(kinds, self._table({}, nullstr="")).items():
            known = {0: pa.null(), _WHOLE: pa.int64(), _TRUTH: pa.bool_()}
            if name not in reading.labels:
                known |= dict.fromkeys((_NUMBER, _NUMBER | _WHOLE), pa.float64())
            elif found == _MARK:
                known = {}
            kind = known.get((found or 0) & ~_MARK, pa.string())
            settled[name] = pa.string() if name in reading.texts else kind
            self._marked.update([name] if (found or 0) & _MARK else [])
        self._settled |= settled

    def expect(self, names: Sequence[str]) -> None:
        """Note columns to settle together."""
        self._expected.update(names)

    def type_of(self, name: str) -> pa.DataType | None:
        """Give the type that holds every value of a column."""
        if name in self.partition or name not in self._types:
            return super().type_of(name)
        if name not in self._settled:
            wanted = (self._expected | {name}) - {*self._settled, *self.partition}
            self._settle([own for own in self._stored.names if own in wanted])
        if self._settled[name] is None:
            raise ColumnError(
                f"The dates in column {name!r} of {self.name} could have the day or the month "
                "first. Pass date_format=, such as '%d/%m/%Y'."
            )
        return self._settled[name]

    def _stored_batches(self, schema: pa.Schema, threads: int) -> Iterator[pa.RecordBatch]:
        places = [self._stored.get_field_index(name) for name in schema.names]
        kinds = [
            pa.string() if pa.types.is_string(field.type) else self.type_of(field.name)
            for field in schema
        ]
        types = {at: _NAMES.get(kind, "VARCHAR") for at, kind in zip(places, kinds, strict=True)}
        tables, values = f"{self._table(types)} AS typed", [f"typed.c{at}" for at in places]
        for index, (name, kind) in enumerate(zip(schema.names, kinds, strict=True)):
            if kind == pa.string() and name in self._marked:  # in text, NA may be a name
                values[index] = f"spelt.c{places[index]}"
            if kind == pa.string():
                values[index] = f"nullif(trim({values[index]}), '')"
        if any("spelt" in value for value in values):
            tables += f" POSITIONAL JOIN {self._table({}, nullstr='')} AS spelt"
        # An empty row is no row.
        cells = dict.fromkeys([*values, *(f"typed.c{at}" for at in range(len(self._stored)))])
        is_filled = " OR ".join(f"{cell} IS NOT NULL" for cell in cells)
        with self._connection(threads) as connection:
            query = f"SELECT {', '.join(values) or 0} FROM {tables} WHERE {is_filled}"
            chosen = connection.sql(query)
            for batch in pa.RecordBatchReader.from_stream(chosen):
                columns = [
                    pa.nulls(len(batch)) if kind == pa.null() else column
                    for column, kind in zip(batch.columns, kinds, strict=False)
                ]
                yield pa.record_batch(columns, names=schema.names) if columns else batch
