"""What all files have in common, and one file in Arrow IPC."""

import contextlib
import json
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from fastols.data.columns.kinds import register_pandas_types
from fastols.data.columns.rows import decoded
from fastols.data.sources.base import UNNAMED_INDEX
from fastols.data.sources.file_cache import FileCache, Header
from fastols.data.sources.locations import Location
from fastols.errors import DataError, FastOLSError

BRIEF_BYTES = 2**18  # that are read in less time than it takes to start threads
_BATCH_CELLS = 2**21
PREVIEW_ROWS = 2**16
_DATE64 = pa.date64().id
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_WORKBOOK = "Save the sheet as CSV, or pass pandas.read_excel(path)"
# What a file's first bytes say that it is, for when it cannot be read.
_SIGNATURES = {
    b"PK\3\4": f"a workbook, as from Excel, or another zip archive. {_WORKBOOK}; unpack an archive",
    b"\xd0\xcf\x11\xe0": f"an Excel workbook. {_WORKBOOK}",
    b"\xfd7zXZ": "compressed with xz. Unpack it",
    b"\xff\xfe": "UTF-16 text. Pass encoding='utf-16'",
    b"\xfe\xff": "UTF-16 text. Pass encoding='utf-16'",
}

_registering = threading.Lock()  # files are opened on several threads


def batch_rows(n_columns: int) -> int:
    """Give the rows to decode at a time."""
    return max(_BATCH_CELLS // (n_columns + 1), 2**12)


def check_buffers(batch: pa.RecordBatch, is_decoded: bool) -> pa.RecordBatch:
    """Raise unless a batch is safe to read: Arrow trusts the sizes and offsets in a file.

    If Arrow itself decoded the batch, as from Parquet, only text and dictionaries can be wrong.
    """
    batch.validate()
    for place, kind in enumerate(batch.schema.types):
        if kind.id == _DATE64 or (is_decoded and pa.types.is_primitive(kind)):
            continue  # some writers put times in a date64, which does no harm
        column = batch.column(place)
        if is_decoded and (pa.types.is_string(kind) or pa.types.is_large_string(kind)):
            if np.frombuffer(column.buffers()[2] or b"", np.uint8).max(initial=0) < 128:
                continue
        elif is_decoded and not pa.types.is_dictionary(kind):
            continue
        column.validate(full=True)
    return batch


def in_schema(
    batch: pa.RecordBatch, schema: pa.Schema, constants: Mapping[str, pa.Array]
) -> pa.RecordBatch:
    """Give a schema's columns in its types, from those that were stored and those that were not."""
    if not len(schema):
        return batch.select([])
    if not constants and batch.schema.equals(schema):
        return batch
    columns = [constants[name] if name in constants else batch[name] for name in schema.names]
    columns = [
        column
        if column.type == kind
        else decoded(column).cast(kind, safe=not pa.types.is_floating(kind))
        for column, kind in zip(columns, schema.types, strict=True)
    ]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def without_index(names: Iterable[str], schema: pa.Schema) -> list[str]:
    """Leave out the columns that hold a frame's index, as pandas, R or a blank header tells."""
    index = []
    with contextlib.suppress(ValueError, LookupError, TypeError):
        index = list(json.loads(schema.metadata[b"pandas"])["index_columns"])
    return [name for name in names if name not in index and not UNNAMED_INDEX.fullmatch(name)]


def _has_unknown_pandas_types(schema: pa.Schema) -> bool:
    """Tell whether Arrow took periods or intervals for their storage, as pandas was not loaded."""
    return any(
        (field.metadata or {}).get(b"ARROW:extension:name", b"").startswith(b"pandas.")
        for field in schema
    )


class File(ABC):
    """One file, and what its footer and its folders say."""

    format: str
    n_rows: int | None = None
    causes = "it may be truncated, damaged or in another format"
    bunch: Location | None = None  # the first of the small files that this is decoded with
    first_row = 0  # in its bunch
    advice = ""  # for when a column seems to be missing

    def __init__(self, location: Location, cache: FileCache) -> None:
        self.location, self.name, self.cache = location, location.name, cache
        self.partition: dict[str, str | None] = {}  # as its folders' names spell it
        self.constants: dict[str, pa.Scalar] = {}  # columns that are not stored, as from folders
        with self._naming_errors():
            self.stamp = location.stamp()
            self.size = self.stamp[0]
            self.header = self._shared_header()
        self.names = self.header.names

    def _shared_header(self) -> Header:
        """Give one header to all files with the same columns, whatever else their schemas note."""
        schema, headers = self._describe(), self.cache.headers
        columns = schema.remove_metadata().serialize().to_pybytes()
        if columns not in headers:
            if b"pandas." in columns and _has_unknown_pandas_types(schema):
                with _registering, contextlib.suppress(ImportError):
                    register_pandas_types()
                schema = self._describe()
            headers.setdefault(columns, Header(schema))  # another thread may have been quicker
        return headers[columns]

    @abstractmethod
    def _describe(self) -> pa.Schema:
        """Give the stored columns."""

    @abstractmethod
    def _stored_batches(self, names: Sequence[str], threads: int) -> Iterable[pa.RecordBatch]:
        """Read some stored columns."""

    def stores(self, name: str) -> bool:
        """Tell whether a column is in the file itself."""
        return name in self.header.types

    def stored_of(self, schema: pa.Schema) -> list[str]:
        """Name those of a schema's columns that must be read from the file itself."""
        return [name for name in schema.names if name not in self.constants]

    def type_of(self, name: str) -> pa.DataType | None:
        """Give a column's type, if the file has the column."""
        return self.constants[name].type if name in self.constants else self.header.types.get(name)

    def lost_categories(self) -> set[str]:
        """Name the columns that were written as categories, but read as plain values."""
        return set()

    def pieces(self) -> dict[int, int]:
        """Number the pieces that can be read apart, and guess their sizes."""
        return {0: self.size}

    def part(self, pieces: Iterable[int]) -> Self:
        """Give some of the pieces."""
        return self

    def in_short_batches(self) -> Self:
        """Give the file for a reader that may stop after its first rows."""
        return self

    def pruned(self, condition: Any) -> Self | None:
        """Leave out what cannot meet a condition."""
        return self

    def _unreadable(self, cause: str) -> DataError:
        with contextlib.suppress(Exception), self.location.open() as file:
            start = file.read(8)
            for signature, what in _SIGNATURES.items():
                if start.startswith(signature):
                    return DataError(f"Cannot read {self.name} as {self.format}. It is {what}.")
        return DataError(f"Cannot read {self.name} as {self.format}{cause}")

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except FastOLSError:
            raise
        except Exception as error:  # a damaged file can make Arrow raise nearly anything
            raise self._unreadable(f"; {self.causes}. {str(error)[:600]}") from error

    def check_unchanged(self) -> None:
        """Refuse a file that is no longer as it was when it was opened."""
        if self.location.stamp() != self.stamp:
            raise DataError(f"{self.name} has changed since it was opened. Fit again.")

    def batches(self, schema: pa.Schema, threads: int) -> Iterator[pa.RecordBatch]:
        """Read the schema's columns, in its types."""
        stored, n_rows = self.stored_of(schema), 0
        constants = [(name, self.constants[name]) for name in {*schema.names} - {*stored}]
        with self._naming_errors():
            self.check_unchanged()
            for batch in self._stored_batches(stored, threads if self.size > BRIEF_BYTES else 1):
                n_rows += batch.num_rows
                repeated = {name: pa.repeat(value, batch.num_rows) for name, value in constants}
                yield in_schema(batch, schema, repeated)
                del batch
            if self.n_rows not in (None, n_rows):
                raise ValueError(f"It should have {self.n_rows:,} rows, but has {n_rows:,}.")


class IpcFile(File):
    """An Arrow IPC file or stream."""

    format = "Arrow IPC"

    @contextlib.contextmanager
    def _open(self, options: Any = None) -> Iterator[Any]:
        with self.location.open() as file:
            is_stream = file.read(6) != b"ARROW1"
            file.seek(max(self.size - len(_END_OF_STREAM), 0))
            if is_stream and file.read() != _END_OF_STREAM:  # Arrow would stop short in silence
                raise ValueError("It lacks the mark that ends a stream.")
            file.seek(0)
            yield (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(file, options=options)

    def _describe(self) -> pa.Schema:
        with self._open() as reader:
            return reader.schema

    def _stored_batches(self, names: Sequence[str], threads: int) -> Iterator[pa.RecordBatch]:
        fields = [self.header.places[name] for name in names] or [0]
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=threads > 1)
        with self._open(options) as reader:
            is_stream = isinstance(reader, pa.RecordBatchReader)
            for batch in (
                reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
            ):
                yield check_buffers(batch, is_decoded=False)
