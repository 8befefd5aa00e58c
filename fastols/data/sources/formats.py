"""One file in Parquet, Arrow IPC or JSON Lines, and what all files have in common."""

import contextlib
import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from fastols.data.columns.rows import decoded
from fastols.data.sources.room import Room
from fastols.errors import DataError

BRIEF_BYTES = 2**18  # that are read in less time than it takes to start threads
_BATCH_CELLS = 2**21


def batch_rows(n_columns: int) -> int:
    """Give the rows to decode at a time."""
    return max(_BATCH_CELLS // (n_columns + 1), 2**12)


def stamp_of(path: Path) -> tuple[int, int]:
    """Give a file's size, and when it last changed."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


class UnalikeError(DataError):
    """Files that were taken as one must be read apart."""


class File(ABC):
    """One file, and what its footer and its folders say."""

    format: str
    n_rows: int | None = None
    advice = ""  # for when a column seems to be missing

    def __init__(self, path: Path, partition: dict[str, pa.Scalar], room: Room) -> None:
        self.path, self.partition, self.name = path.absolute(), partition, str(path)
        self._room = room
        with self._naming_errors():
            self._stamps = {self.path: stamp_of(self.path)}
            self.size = self._stamps[self.path][0]
            self._stored = self._describe()
        self._types = {name: value.type for name, value in partition.items()}
        own = dict(zip(names := self._stored.names, self._stored.types, strict=True))
        self._types |= own
        self.partition = {name: value for name, value in partition.items() if name not in own}
        self.names = names + list(self.partition)

    @property
    def paths(self) -> list[Path]:
        """This file, and any that it has adopted."""
        return list(self._stamps)

    @abstractmethod
    def _describe(self) -> pa.Schema:
        """Give the stored columns."""

    @abstractmethod
    def _stored_batches(self, schema: pa.Schema, threads: int) -> Iterable[pa.RecordBatch]:
        """Read some stored columns. They need not have the schema's types yet."""

    def adopt(self, path: Path, partition: dict[str, pa.Scalar]) -> bool:
        """Take the next file as more of this one, if that is quicker, and tell whether it is."""
        return False

    def apart(self) -> "list[File]":
        """Undo `adopt`."""
        return [self]

    def expect(self, names: Sequence[str]) -> None:  # noqa: B027
        """Note that these columns' types will be asked for."""

    def type_of(self, name: str) -> pa.DataType | None:
        """Give a column's type, if the file has the column."""
        return self._types.get(name)

    def pieces(self) -> dict[int, int]:
        """Number the pieces that can be read apart, and guess their sizes."""
        return {0: self.size}

    def part(self, pieces: Iterable[int]) -> Self:
        """Give some of the pieces."""
        return self

    def pruned(self, condition: Any) -> Self | None:
        """Leave out what cannot meet a condition."""
        return self

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise DataError(
                f"Cannot read {self.name} as {self.format}; it may be truncated, damaged or in "
                f"another format. {error}"
            ) from error

    def batches(self, schema: pa.Schema, threads: int) -> Iterator[pa.RecordBatch]:
        """Read the schema's columns, in its types."""
        stored = schema
        if self.partition:
            stored = pa.schema([field for field in schema if field.name not in self.partition])
        with self._naming_errors():
            for path, stamp in self._stamps.items():
                if stamp_of(path) != stamp:
                    raise DataError(f"{path} has changed since it was opened. Fit again.")
            for batch in self._stored_batches(stored, threads if self.size > BRIEF_BYTES else 1):
                if not len(schema) or batch.schema.equals(schema):
                    yield batch if len(schema) else batch.select([])
                    continue
                columns = [
                    pa.repeat(self.partition[name], batch.num_rows)
                    if name in self.partition
                    else batch.column(name)
                    for name in schema.names
                ]
                columns = [
                    column
                    if column.type == kind
                    else decoded(column).cast(kind, safe=not pa.types.is_floating(kind))
                    for column, kind in zip(columns, schema.types, strict=True)
                ]
                yield pa.RecordBatch.from_arrays(columns, schema=schema)


class ParquetFile(File):
    """A Parquet file, or some of its row groups."""

    format = "Parquet"

    _footer: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_footer": None}

    def _open(self) -> Any:
        import pyarrow.parquet as pq

        # Buffering ahead would hold on to the whole file.
        return pq.ParquetFile(
            pa.OSFile(str(self.path)),
            metadata=self._footer,
            pre_buffer=False,
            buffer_size=2**20,
            page_checksum_verification=True,
        )

    def _describe(self) -> pa.Schema:
        with self._open() as file:
            footer = self._footer = file.metadata
            self.n_rows, groups = footer.num_rows, range(footer.num_row_groups)
            self._groups = {group: footer.row_group(group).num_rows for group in groups}
            return file.schema_arrow

    def _stored_batches(self, schema: pa.Schema, threads: int) -> Iterator[pa.RecordBatch]:
        with self._open() as file:
            yield from file.iter_batches(
                batch_rows(len(schema)), list(self._groups), schema.names, use_threads=threads > 1
            )

    def pieces(self) -> dict[int, int]:
        """Give the row groups."""
        return {group: 8 * len(self._stored) * n_rows for group, n_rows in self._groups.items()}

    def part(self, pieces: Iterable[int]) -> Self:
        """Give some of the row groups."""
        if (groups := {own: self._groups[own] for own in pieces}) == self._groups:
            return self
        part = copy.copy(self)
        part._groups, part._footer = groups, self._footer
        part.n_rows = sum(part._groups.values())
        return part

    def pruned(self, condition: Any) -> Self | None:
        """Keep the row groups whose statistics allow the condition."""
        from pyarrow import dataset, fs

        with self._naming_errors():
            fragment = dataset.ParquetFileFormat().make_fragment(
                str(self.path), fs.LocalFileSystem()
            )
            schema = pa.schema(list(self._types.items()))
            try:
                groups = [group.id for group in fragment.subset(condition, schema).row_groups]
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # it stores a column otherwise
                return self
        return self.part(groups) if groups else None


class IpcFile(File):
    """An Arrow IPC file or stream."""

    format = "Arrow IPC"

    @contextlib.contextmanager
    def _open(self, options: Any = None) -> Iterator[Any]:
        with pa.OSFile(str(self.path)) as file:
            is_random_access = file.read(6) == b"ARROW1"
            file.seek(0)
            yield (pa.ipc.open_file if is_random_access else pa.ipc.open_stream)(
                file, options=options
            )

    def _describe(self) -> pa.Schema:
        with self._open() as reader:
            return reader.schema

    def _stored_batches(self, schema: pa.Schema, threads: int) -> Iterator[pa.RecordBatch]:
        fields = [self._stored.get_field_index(name) for name in schema.names] or [0]
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=threads > 1)
        with self._open(options) as reader:
            if isinstance(reader, pa.RecordBatchReader):
                yield from reader
            else:
                yield from map(reader.get_batch, range(reader.num_record_batches))


class JsonFile(File):
    """A JSON Lines file. Its types are known only at its end, so it is read whole."""

    format = "JSON Lines"

    def _read(self) -> pa.Table:
        from pyarrow import json

        return json.read_json(str(self.path))

    def _describe(self) -> pa.Schema:
        table = self._read()
        self.n_rows = table.num_rows
        self._room.keep(self.path, table, table.nbytes)
        return table.schema

    def _stored_batches(self, schema: pa.Schema, threads: int) -> Iterable[pa.RecordBatch]:
        kept = self._room.get(self.path)
        return (self._read() if kept is None else kept).to_batches()
