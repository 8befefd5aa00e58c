"""What all files have in common, and one file in Parquet or Arrow IPC."""

import base64
import contextlib
import copy
import json
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from fastols.data.columns.kinds import register_pandas_types
from fastols.data.columns.rows import decoded
from fastols.data.sources.base import UNNAMED_INDEX
from fastols.data.sources.locations import Location
from fastols.errors import DataError, FastOLSError

BRIEF_BYTES = 2**18  # that are read in less time than it takes to start threads
_BATCH_CELLS = 2**21
# Bytes. Pages that are larger than the buffer are read without passing through it.
_LOCAL_BUFFER, _REMOTE_BUFFER = 2**14, 2**20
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


def without_index(names: Iterable[str], schema: pa.Schema) -> list[str]:
    """Leave out the columns that hold a frame's index, as pandas, R or a blank header tells."""
    index = []
    with contextlib.suppress(ValueError, LookupError, TypeError):
        index = list(json.loads(schema.metadata[b"pandas"])["index_columns"])
    return [name for name in names if name not in index and not UNNAMED_INDEX.fullmatch(name)]


def _has_unknown_pandas_types(schema: pa.Schema) -> bool:
    """Tell whether Arrow took periods or intervals for their storage, as pandas was not loaded."""
    return b"pandas." in schema.serialize().to_pybytes() and any(
        (field.metadata or {}).get(b"ARROW:extension:name", b"").startswith(b"pandas.")
        for field in schema
    )


class File(ABC):
    """One file, and what its footer and its folders say."""

    format: str
    n_rows: int | None = None
    causes = "it may be truncated, damaged or in another format"
    advice = ""  # for when a column seems to be missing

    def __init__(self, location: Location) -> None:
        self.location, self.name = location, location.name
        self.partition: dict[str, str | None] = {}  # as its folders' names spell it
        self.constants: dict[str, pa.Scalar] = {}  # columns that are not stored, as from folders
        with self._naming_errors():
            self.stamp = location.stamp()
            self.size = self.stamp[0]
            self.stored = self._describe()
            if _has_unknown_pandas_types(self.stored):
                with _registering, contextlib.suppress(ImportError):
                    register_pandas_types()
                self.stored = self._describe()
            self.names = self.stored.names
            self._types = dict(zip(self.names, self.stored.types, strict=True))
        self.has_repeats = len(self._types) < len(self.names)

    @abstractmethod
    def _describe(self) -> pa.Schema:
        """Give the stored columns."""

    @abstractmethod
    def _stored_batches(self, names: Sequence[str], threads: int) -> Iterable[pa.RecordBatch]:
        """Read some stored columns."""

    def stores(self, name: str) -> bool:
        """Tell whether a column is in the file itself."""
        return name in self._types

    def type_of(self, name: str) -> pa.DataType | None:
        """Give a column's type, if the file has the column."""
        return self.constants[name].type if name in self.constants else self._types.get(name)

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

    def _check_unchanged(self) -> None:
        if self.location.stamp() != self.stamp:
            raise DataError(f"{self.name} has changed since it was opened. Fit again.")

    def batches(self, schema: pa.Schema, threads: int) -> Iterator[pa.RecordBatch]:
        """Read the schema's columns, in its types."""
        names, n_rows = schema.names, 0
        stored = [name for name in names if name not in self.constants]
        with self._naming_errors():
            self._check_unchanged()
            for batch in self._stored_batches(stored, threads if self.size > BRIEF_BYTES else 1):
                n_rows += batch.num_rows
                if not names or (len(stored) == len(names) and batch.schema.equals(schema)):
                    yield batch if names else batch.select([])
                    del batch
                    continue
                columns = [
                    pa.repeat(self.constants[name], batch.num_rows)
                    if name in self.constants
                    else batch.column(name)
                    for name in names
                ]
                columns = [
                    column
                    if column.type == kind
                    else decoded(column).cast(kind, safe=not pa.types.is_floating(kind))
                    for column, kind in zip(columns, schema.types, strict=True)
                ]
                yield pa.RecordBatch.from_arrays(columns, schema=schema)
            if self.n_rows not in (None, n_rows):
                raise ValueError(f"It should have {self.n_rows:,} rows, but has {n_rows:,}.")


class ParquetFile(File):
    """A Parquet file, or some of its row groups."""

    format = "Parquet"

    _footer: Any = None
    _batch_rows = 0  # or as many as suit the columns

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_footer": None}

    def _open(self, file: Any) -> Any:
        """Give the reader behind `pq.ParquetFile`, whose set-up outlasts a small file's rows."""
        from pyarrow.parquet import ParquetReader

        reader = ParquetReader()
        reader.open(
            file,
            metadata=self._footer,
            pre_buffer=False,  # which would hold on to the whole file
            buffer_size=_REMOTE_BUFFER if self.location.store else _LOCAL_BUFFER,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",  # nanoseconds wrap round after the year 2262
            arrow_extensions_enabled=True,
        )
        return reader

    def _describe(self) -> pa.Schema:
        with self.location.open() as file:
            reader = self._open(file)
        footer = self._footer = reader.metadata
        self.n_rows, groups = footer.num_rows, range(footer.num_row_groups)
        self._groups = {group: footer.row_group(group).num_rows for group in groups}
        if sum(self._groups.values()) != self.n_rows or min([0, *self._groups.values()]) < 0:
            raise ValueError("Its counts of rows do not add up.")
        return reader.schema_arrow

    def _leaves(self, reader: Any, names: Sequence[str]) -> list[int]:
        """Give Parquet's numbers for some columns. A nested column has one for each leaf."""
        leaves: dict[str, list[int]] = {}
        is_flat = reader.metadata.num_columns == len(self.names)
        for leaf, name in enumerate(self.names if is_flat else (p[0] for p in reader.column_paths)):
            leaves.setdefault(name, []).append(leaf)
        return [leaf for name in names for leaf in leaves[name]]

    def lost_categories(self) -> set[str]:
        """Arrow restores only categories of text, but keeps the schema that was written."""
        with self._naming_errors():
            written = (self._footer.metadata or {}).get(b"ARROW:schema")
            schema = written and pa.ipc.read_schema(pa.py_buffer(base64.b64decode(written)))
            return {
                name
                for name, kind in (zip(schema.names, schema.types, strict=True) if schema else ())
                if pa.types.is_dictionary(kind) and self._types.get(name) == kind.value_type
            }

    def _even_batch_rows(self, n_columns: int) -> int:
        """Give batches of one length, since a short one costs as much Python as a long one."""
        n_rows = self.n_rows or 1
        return -(-n_rows // max(round(n_rows / (2 * batch_rows(n_columns))), 1))

    def _stored_batches(self, names: Sequence[str], threads: int) -> Iterator[pa.RecordBatch]:
        with self.location.open() as file:
            reader = self._open(file)
            for batch in reader.iter_batches(
                self._batch_rows or self._even_batch_rows(len(names)),
                list(self._groups),
                self._leaves(reader, names),
                use_threads=threads > 1,
            ):
                yield check_buffers(batch, is_decoded=True)
                del batch  # so that the next can take its memory

    def pieces(self) -> dict[int, int]:
        """Give the row groups."""
        return {group: 8 * len(self.names) * n_rows for group, n_rows in self._groups.items()}

    def part(self, pieces: Iterable[int]) -> Self:
        """Give some of the row groups."""
        if (groups := {group: self._groups[group] for group in pieces}) == self._groups:
            return self
        part = copy.copy(self)
        part._groups, part._footer = groups, self._footer
        part.n_rows = sum(part._groups.values())
        return part

    def in_short_batches(self) -> Self:
        """Give a copy that decodes few rows at a time."""
        short = copy.copy(self)
        short._footer, short._batch_rows = self._footer, PREVIEW_ROWS
        return short

    def pruned(self, condition: Any) -> Self | None:
        """Keep the row groups whose statistics allow the condition."""
        from pyarrow import dataset

        constants = {name: value.type for name, value in self.constants.items()}
        with self._naming_errors():
            fragment = dataset.ParquetFileFormat().make_fragment(
                self.location.path, self.location.filesystem
            )
            try:
                kept = fragment.subset(condition, pa.schema(self._types | constants))
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):
                return self  # it stores a column in another type
            groups = [group.id for group in kept.row_groups]
        return self.part(groups) if groups else None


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
        fields = [self.stored.get_field_index(name) for name in names] or [0]
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=threads > 1)
        with self._open(options) as reader:
            is_stream = isinstance(reader, pa.RecordBatchReader)
            for batch in (
                reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
            ):
                yield check_buffers(batch, is_decoded=False)
