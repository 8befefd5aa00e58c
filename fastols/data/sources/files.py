"""Many files as one source, read by column name, a batch at a time, ahead of the arithmetic."""

import copy
import itertools
import operator
import os
import queue
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.columns.bundles import BUNDLE, is_plain
from fastols.data.columns.rows import Rows, common_type, rows_of
from fastols.data.sources.base import Source, stretches
from fastols.data.sources.formats import (
    BRIEF_BYTES,
    File,
    IpcFile,
    JsonFile,
    ParquetFile,
    UnalikeError,
)
from fastols.data.sources.paths import find_files, partition_columns
from fastols.data.sources.reading import Reading
from fastols.data.sources.room import Room
from fastols.engine import workers
from fastols.errors import ColumnError

_DELIMITED = (".csv", ".tsv", ".tab", ".txt")
_FORMATS: dict[str, type[File]] = {
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), IpcFile),
    **dict.fromkeys((".jsonl", ".ndjson"), JsonFile),
}


def _open(path: Path, partition: dict[str, pa.Scalar], reading: Reading, room: Room) -> File:
    _, suffix = os.path.splitext(path.name.lower().removesuffix(".gz").removesuffix(".zst"))
    if suffix in _DELIMITED:
        from fastols.data.sources.delimited import DelimitedFile

        return DelimitedFile(path, partition, room, reading)
    return _FORMATS.get(suffix, ParquetFile)(path, partition, room)


def read_ahead(rows: Iterator[Rows]) -> Iterator[Rows]:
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


def _with_bundle(names: Sequence[str], width: int, table: pa.Table, first: int) -> Rows:
    """Wrap a table whose first columns are a bundle."""
    bundle = table.select(range(width))
    return Rows(
        {name: bundle if name == BUNDLE else table[name] for name in names}, first, len(table)
    )


class FileSource(Source):
    """Files whose columns may differ in order, and in type where one type holds them all."""

    def __init__(self, patterns: Iterable[str | os.PathLike[str]], reading: Reading) -> None:
        paths = find_files(patterns)
        self._files: list[File] = []
        room = Room()
        for path, partition in zip(paths, partition_columns(paths), strict=True):
            if not (self._files and self._files[-1].adopt(path, partition)):
                self._files.append(_open(path, partition, reading, room))
        self.files = [path for file in self._files for path in file.paths]
        first, known = self._files[0], set(self._files[0].names)
        later = dict.fromkeys(name for file in self._files[1:] for name in file.names)
        self.names = first.names + [name for name in later if name not in known]
        self.advice, self.is_text = first.advice, all(file.format == "CSV" for file in self._files)
        self._texts = reading.texts
        self._types: dict[str, list[pa.DataType]] = {}
        self._read_only(self._files)

    def _read_only(self, files: list[File]) -> None:
        counts = [file.n_rows for file in files]
        self._to_read, self.n_rows = files, None if None in counts else sum(filter(None, counts))
        self.n_stored_rows = self.n_rows or 0

    def check_names(self, wanted: Iterable[str]) -> None:
        names = list(wanted)
        super().check_names(names)
        for file in self._files if self.is_text else ():
            file.expect(names)

    def _find_types(self, name: str) -> list[pa.DataType]:
        homes = {}
        for file in self._files:
            if (kind := file.type_of(name)) is None:
                raise ColumnError(f"{file.name} has no column {name!r}, though other files do.")
            homes[kind] = file.name
        is_folder = all(name in file.partition for file in self._files)
        if (is_folder and name in self._texts) or (self.is_text and pa.string() in homes):
            return [pa.string()]
        if len(homes) == 1:
            return list(homes)
        if (common := common_type(homes)) is None:
            found = " and ".join(f"{kind} in {file}" for kind, file in homes.items())
            raise ColumnError(f"Column {name!r} is {found}. Store it in one type.")
        return [common, *homes]

    def types(self, name: str) -> Sequence[pa.DataType]:
        if name not in self._types:
            try:
                self._types[name] = self._find_types(name)
            except UnalikeError:
                parts = {file: file.apart() for file in self._files}
                self._files = list(itertools.chain(*parts.values()))
                self._read_only(
                    [part for file in self._to_read for part in parts.get(file, [file])]
                )
                self._types[name] = self._find_types(name)
        return self._types[name]

    def bundle(self, names: Sequence[str]) -> bool:
        kind = self.types(names[0])[0]
        kinds = (file.type_of(name) for file in self._files for name in names)
        if not is_plain(kind) or any(own is None or own != kind for own in kinds):
            return False
        self._bundled, self._types[BUNDLE] = list(names), [kind]
        return True

    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        kinds = {name: self.types(name)[0] for name in names}
        if BUNDLE in kinds:
            kinds = dict.fromkeys(self._bundled, kinds.pop(BUNDLE)) | kinds
        schema = pa.schema(list(kinds.items()))
        if sum(file.size for file in self._to_read) < BRIEF_BYTES:
            threads = 1
        batches = (batch for file in self._to_read for batch in file.batches(schema, threads))
        wrap = rows_of if BUNDLE not in names else partial(_with_bundle, names, len(self._bundled))
        rows = stretches(batches, schema, self.n_stored_rows > 0 or not self.n_rows, wrap)
        return read_ahead(rows) if threads > 1 else rows

    def _of(self, files: list[File]) -> "FileSource":
        part = copy.copy(self)
        part._read_only(files)
        return part

    def pruned(self, condition: Any, schema: pa.Schema) -> Source:
        from pyarrow import compute, dataset, fs

        def guarantee(file: File) -> Any:
            known = compute.scalar(True)
            for name in set(file.partition) & set(schema.names):
                value = file.partition[name].cast(schema.field(name).type)
                known &= (
                    compute.field(name) == value
                    if value.is_valid
                    else compute.field(name).is_null()
                )
            return known

        files = {file.path.as_posix(): file for file in self._to_read}
        folders = dataset.FileSystemDataset.from_paths(
            list(files),
            schema,
            dataset.IpcFileFormat(),
            fs.LocalFileSystem(),
            list(map(guarantee, files.values())),
        )
        kept = (
            files[fragment.path].pruned(condition) for fragment in folders.get_fragments(condition)
        )
        return self._of([file for file in kept if file is not None])

    def shards(self, count: int) -> list[Source] | None:
        pieces = [(file, *piece) for file in self._to_read for piece in file.pieces().items()]
        sizes = np.array([size for *_, size in pieces], np.int64)
        shards: list[Source] = []
        for span in workers.balanced_spans(sizes, int(sizes.sum()) // count + 1) or [slice(0)]:
            by_file = itertools.groupby(pieces[span], operator.itemgetter(0))
            shard = self._of([file.part([piece for _, piece, _ in own]) for file, own in by_file])
            shard._files = shard._to_read or self._files[:1]
            shard.files = ()
            shard.n_stored_rows = 0
            shards.append(shard)
        return shards
