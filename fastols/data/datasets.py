"""A `pyarrow.dataset`, read a fragment at a time so that a fault names its file."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import dataset

from fastols.data.files import read_ahead
from fastols.data.formats import batch_rows
from fastols.data.rows import Rows
from fastols.data.sources import Source, stretches
from fastols.engine import workers
from fastols.errors import ColumnError, DataError


class DatasetSource(Source):
    """A dataset's fragments, in order."""

    def __init__(self, data: Any) -> None:
        self._schema, self.names = data.schema, data.schema.names
        # A dataset hides its own filter, and then refuses to list its fragments.
        self._condition = getattr(data, "_scan_options", {}).get("filter")
        self._fragments = list(data._get_fragments(self._condition))
        self.files = [Path(file) for file in getattr(data, "files", ())]

    def types(self, name: str) -> Sequence[pa.DataType]:
        return [self._schema.field(name).type]

    def _batches(self, names: Sequence[str], threads: int) -> Iterator[pa.RecordBatch]:
        for fragment in self._fragments:
            path = getattr(fragment, "path", "the dataset")
            try:
                folders = dataset.get_partition_keys(fragment.partition_expression)
                for name in set(names) - {*fragment.physical_schema.names, *folders}:
                    raise ColumnError(f"{path} has no column {name!r}, though the dataset does.")
                is_parquet = isinstance(fragment, dataset.ParquetFileFragment)
                # A scanner reads ahead without limit, so it gets one row group at a time.
                for piece in (
                    fragment.split_by_row_group(self._condition, self._schema)
                    if is_parquet
                    else [fragment]
                ):
                    yield from piece.to_batches(
                        self._schema,
                        columns=list(names),
                        filter=self._condition,
                        batch_size=batch_rows(len(names)),
                        use_threads=threads > 1,
                    )
            except (pa.ArrowException, OSError) as error:
                raise DataError(f"Cannot read {path}: {error}") from error

    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        schema = pa.schema([self._schema.field(name) for name in names])
        rows = stretches(self._batches(names, threads), schema)
        return read_ahead(rows) if threads > 1 else rows

    def pruned(self, condition: Any, schema: pa.Schema) -> Source:
        part = copy.copy(self)
        part._condition = condition if self._condition is None else self._condition & condition
        if self.files and self._fragments:
            first = self._fragments[0]
            whole = dataset.FileSystemDataset(
                self._fragments, self._schema, first.format, first.filesystem
            )
            part._fragments = list(whole.get_fragments(condition))
        return part

    def shards(self, count: int) -> list[Source] | None:
        if not self.files:
            return None
        shards: list[Source] = []
        for span in workers.spans(len(self._fragments), -(-len(self._fragments) // count)) or [
            slice(0)
        ]:
            shard = copy.copy(self)
            shard._fragments, shard.files = self._fragments[span], ()
            shards.append(shard)
        return shards
