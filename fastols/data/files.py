"""Parquet and Arrow IPC files, read by column name, a batch at a time, ahead of the arithmetic."""

import contextlib
import os
import queue
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fastols.data.paths import find_files, partition_columns
from fastols.data.rows import Rows, decoded, plain_type
from fastols.data.sources import Source, stretches
from fastols.errors import ColumnError, DataError

_BATCH_CELLS = 2**21
_IPC_SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")


class _File:
    """One file, and what its footer and its folders say."""

    def __init__(self, path: Path, partition: dict[str, pa.Scalar]) -> None:
        self.path, self._partition = path.absolute(), partition
        self.name = str(path)
        if path.suffix.lower() in (".csv", ".tsv"):
            raise DataError(f"{path} is a text file. fastols reads Parquet and Arrow IPC files.")
        self._is_ipc = path.suffix.lower() in _IPC_SUFFIXES
        with self._naming_errors(), self._open() as reader:
            self._stamp = self._current_stamp()
            self._stored = reader.schema if self._is_ipc else reader.schema_arrow
            self.n_rows = None if self._is_ipc else reader.metadata.num_rows
        own = set(self._stored.names)
        self.names = self._stored.names + [name for name in partition if name not in own]
        self.types = {name: value.type for name, value in partition.items()}
        self.types.update(zip(self._stored.names, self._stored.types, strict=True))

    def _current_stamp(self) -> tuple[int, int]:
        status = os.stat(self.path)
        return status.st_size, status.st_mtime_ns

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            kind = "Arrow IPC" if self._is_ipc else "Parquet"
            raise DataError(
                f"Cannot read {self.name} as {kind}; it may be truncated, damaged or in another "
                f"format. {error}"
            ) from error

    @contextlib.contextmanager
    def _open(self, options: Any = None) -> Iterator[Any]:
        with pa.OSFile(str(self.path)) as file:
            if self._is_ipc:
                is_random_access = file.read(6) == b"ARROW1"
                file.seek(0)
                yield (pa.ipc.open_file if is_random_access else pa.ipc.open_stream)(
                    file, options=options
                )
            else:
                # Buffering ahead would hold on to the whole file.
                yield pq.ParquetFile(
                    file, pre_buffer=False, buffer_size=2**20, page_checksum_verification=True
                )

    def _stored_batches(self, names: list[str], threads: int) -> Iterator[pa.RecordBatch]:
        if not self._is_ipc:
            with self._open() as file:
                batch_rows = max(_BATCH_CELLS // (len(names) + 1), 2**12)
                yield from file.iter_batches(batch_rows, columns=names, use_threads=threads > 1)
            return
        fields = [self._stored.get_field_index(name) for name in names] or [0]
        with self._open(
            pa.ipc.IpcReadOptions(included_fields=fields, use_threads=threads > 1)
        ) as reader:
            if isinstance(reader, pa.RecordBatchReader):
                yield from reader
            else:
                yield from map(reader.get_batch, range(reader.num_record_batches))

    def batches(self, schema: pa.Schema, threads: int) -> Iterator[pa.RecordBatch]:
        """Read the schema's columns, in its types."""
        stored = set(self._stored.names)
        with self._naming_errors():
            if self._current_stamp() != self._stamp:
                raise DataError(f"{self.name} has changed since it was opened. Fit again.")
            for batch in self._stored_batches(
                [name for name in schema.names if name in stored], threads
            ):
                columns = [
                    batch.column(name)
                    if name in stored
                    else pa.repeat(self._partition[name], batch.num_rows)
                    for name in schema.names
                ]
                columns = [
                    column
                    if column.type == kind
                    else decoded(column).cast(kind, safe=not pa.types.is_floating(kind))
                    for column, kind in zip(columns, schema.types, strict=True)
                ]
                yield pa.RecordBatch.from_arrays(columns, schema=schema)


def _read_ahead(rows: Iterator[Rows]) -> Iterator[Rows]:
    """Decode the next stretch on another thread while this one is in use."""
    ready: queue.SimpleQueue[Rows | BaseException | None] = queue.SimpleQueue()
    wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def read() -> None:
        try:
            while wanted.get():
                ready.put(next(rows, None))
        except BaseException as error:
            ready.put(error)

    threading.Thread(target=read, name="fastols-reader", daemon=True).start()
    try:
        wanted.put(True)
        while (item := ready.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            wanted.put(True)
            yield item
    finally:
        wanted.put(False)


class FileSource(Source):
    """Files whose columns may differ in order, and in type where one type holds them all."""

    def __init__(self, patterns: Iterable[str | os.PathLike[str]]) -> None:
        paths = find_files(patterns)
        self._files = [_File(*pair) for pair in zip(paths, partition_columns(paths), strict=True)]
        self.files = [file.path for file in self._files]
        later = dict.fromkeys(name for file in self._files[1:] for name in file.names)
        first = self._files[0]
        self.names = first.names + [name for name in later if name not in first.types]
        counts = [file.n_rows for file in self._files]
        self.n_rows = None if None in counts else sum(filter(None, counts))

    def types(self, name: str) -> Sequence[pa.DataType]:
        homes = {}
        for file in self._files:
            if name not in file.types:
                raise ColumnError(f"{file.name} has no column {name!r}, though other files do.")
            homes[file.types[name]] = file.name
        if len(homes) == 1:
            return list(homes)
        try:
            schemas = [pa.schema([(name, plain_type(kind))]) for kind in homes]
            common = pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except pa.ArrowException as error:
            found = " and ".join(f"{kind} in {file}" for kind, file in homes.items())
            raise ColumnError(f"Column {name!r} is {found}. Store it in one type.") from error
        return [common, *homes]

    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        schema = pa.schema([(name, self.types(name)[0]) for name in names])
        rows = stretches(
            (batch for file in self._files for batch in file.batches(schema, threads)), schema
        )
        return _read_ahead(rows) if threads > 1 else rows
