"""Many files as one source, read by column name, a batch at a time, ahead of the arithmetic."""

import copy
import itertools
import operator
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from fastols.data.columns.bundles import BUNDLE, is_plain
from fastols.data.columns.rows import Rows, rows_of
from fastols.data.sources.base import Source, blocks
from fastols.data.sources.bunches import read_files
from fastols.data.sources.formats import BRIEF_BYTES, PREVIEW_ROWS, File
from fastols.engine import workers


def _with_bundle(names: Sequence[str], width: int, table: pa.Table, first: int) -> Rows:
    """Wrap a table whose first columns are a bundle."""
    bundle = table.select(range(width))
    return Rows(
        {name: bundle if name == BUNDLE else table[name] for name in names}, first, len(table)
    )


class FileSource(Source):
    """Files whose columns may differ in order, and in type where one type holds them all."""

    def __init__(self, files: list[File], names: Sequence[str]) -> None:
        self._files, self.names = files, names
        self.files = [file.location.record(file.stamp) for file in files]
        self._types: dict[str, list[pa.DataType]] = {}
        self._read_only(files)

    def _read_only(self, files: list[File]) -> None:
        counts = [file.n_rows for file in files]
        self._to_read, self.n_rows = files, None if None in counts else sum(filter(None, counts))
        self.n_stored_rows = self.n_rows or 0
        self.n_lone_files = sum(file.bunch is None for file in files)

    @abstractmethod
    def _find_types(self, name: str) -> list[pa.DataType]:
        """Give the type that a column is read as, then any others that it is stored as."""

    def types(self, name: str) -> Sequence[pa.DataType]:
        if name not in self._types:
            self._types[name] = self._find_types(name)
        return self._types[name]

    def bundle(self, names: Sequence[str]) -> bool:
        kinds = self.types(names[0])
        if (
            len(kinds) > 1
            or not is_plain(kinds[0])
            or any(self.types(name) != kinds for name in names)
        ):
            return False
        self._bundled, self._types[BUNDLE] = list(names), list(kinds)
        return True

    def _batches(
        self, files: Iterable[File], schema: pa.Schema, threads: int
    ) -> Iterator[pa.RecordBatch]:
        return read_files(files, schema, threads)

    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        kinds = {name: self.types(name)[0] for name in names}
        if BUNDLE in kinds:
            kinds = dict.fromkeys(self._bundled, kinds.pop(BUNDLE)) | kinds
        schema = pa.schema(list(kinds.items()))
        if sum(file.size for file in self._to_read) < BRIEF_BYTES:
            threads = 1
        batches = self._batches(self._to_read, schema, threads)
        wrap = rows_of if BUNDLE not in names else partial(_with_bundle, names, len(self._bundled))
        rows = blocks(batches, schema, self.n_stored_rows > 0 or not self.n_rows, wrap)
        return workers.read_ahead(rows) if threads > 1 else rows

    def preview(self, names: Sequence[str]) -> Iterator[Rows]:
        schema, first = pa.schema([(name, self.types(name)[0]) for name in names]), 0
        files = (file.in_short_batches() for file in self._to_read)
        held, n_held = [], 0
        for batch in self._batches(files, schema, 1):
            held.append(batch)
            if (n_held := n_held + len(batch)) >= PREVIEW_ROWS:
                yield rows_of(pa.Table.from_batches(held, schema), first)
                held, n_held, first = [], 0, first + n_held
        if n_held or not first:
            yield rows_of(pa.Table.from_batches(held, schema), first)

    def _of(self, files: list[File]) -> Self:
        part = copy.copy(self)
        part._read_only(files)
        return part

    def pruned(self, condition: Any, schema: pa.Schema) -> Source:
        from pyarrow import compute, dataset, fs

        def guarantee(file: File) -> Any:
            known = compute.scalar(True)
            for name in set(file.constants) & set(schema.names):
                value, column = (
                    file.constants[name].cast(schema.field(name).type),
                    compute.field(name),
                )
                if (plain := value.as_py()) == plain:  # NaN tells nothing
                    known &= column == value if value.is_valid else column.is_null()
            return known

        for name in set(schema.names).intersection(self.names):
            self.types(name)  # which reads the values in folders' names
        try:
            # Arrow tests the guarantees. The files are only numbers to it, and are never opened.
            numbered = dataset.FileSystemDataset.from_paths(
                list(map(str, range(len(self._to_read)))),
                schema,
                dataset.IpcFileFormat(),
                fs.LocalFileSystem(),
                list(map(guarantee, self._to_read)),
            )
            files = [self._to_read[int(kept.path)] for kept in numbered.get_fragments(condition)]
        except (pa.ArrowException, ValueError, OverflowError):
            return self
        tested = set(schema.names)
        kept = (
            file if tested <= file.constants.keys() else file.pruned(condition) for file in files
        )
        return self._of(list(filter(None, kept)))

    def shards(self, count: int) -> list[Source] | None:
        pieces = [(file, *piece) for file in self._to_read for piece in file.pieces().items()]
        sizes = np.array([size for *_, size in pieces], np.int64)
        shards: list[Source] = []
        for span in workers.balanced_spans(sizes, int(sizes.sum()) // count + 1) or [slice(0)]:
            by_file = itertools.groupby(pieces[span], operator.itemgetter(0))
            shard = self._of([file.part([piece for _, piece, _ in run]) for file, run in by_file])
            shard._files = shard._to_read or self._files[:1]
            shard.files = ()
            shard.n_stored_rows = 0
            shards.append(shard)
        return shards
