"""A `pyarrow.dataset`, read a few fragments at a time, and so that a fault names its file."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import dataset

from fastols.data.columns.rows import Rows
from fastols.data.sources.base import Source, stretches
from fastols.data.sources.files import read_ahead
from fastols.data.sources.formats import BRIEF_BYTES, batch_rows
from fastols.engine import workers
from fastols.errors import ColumnError, DataError

_MOST_TOGETHER = 128


@contextlib.contextmanager
def _naming(path: str) -> Iterator[str]:
    try:
        yield path
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"Cannot read {path}: {error}") from error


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

    def _pieces(self, names: Sequence[str]) -> Iterator[Any]:
        """Give what to scan at a time: a scanner reads ahead without limit, and starts slowly."""
        short: list[Any] = []
        for fragment in self._fragments:
            with _naming(getattr(fragment, "path", "the dataset")) as path:
                folders = dataset.get_partition_keys(fragment.partition_expression)
                for name in set(names) - {*fragment.physical_schema.names, *folders}:
                    raise ColumnError(f"{path} has no column {name!r}, though the dataset does.")
                is_parquet = isinstance(fragment, dataset.ParquetFileFragment)
                is_short = is_parquet and 8 * fragment.metadata.num_rows * len(names) < BRIEF_BYTES
                if short and (not is_short or len(short) == _MOST_TOGETHER):
                    yield short
                    short = []
                if is_short:
                    short.append(fragment)
                elif is_parquet:
                    groups = fragment.split_by_row_group(self._condition, self._schema)
                    yield from ([group] for group in groups)
                else:
                    yield [fragment]
        if short:
            yield short

    def _together(self, fragments: list[Any]) -> Any:
        first = fragments[0]
        return dataset.FileSystemDataset(fragments, self._schema, first.format, first.filesystem)

    def _batches(self, names: Sequence[str], threads: int) -> Iterator[pa.RecordBatch]:
        options = {
            "columns": list(names),
            "filter": self._condition,
            "batch_size": batch_rows(len(names)),
            "use_threads": threads > 1,
        }
        for first, *others in self._pieces(names):
            try:
                with _naming(getattr(first, "path", "the dataset")):
                    if others:
                        yield from self._together([first, *others]).to_table(**options).to_batches()
                    else:
                        yield from first.to_batches(self._schema, **options)
            except DataError:
                for other in others:  # the fault may be in any of them
                    with _naming(other.path):
                        other.to_table(self._schema, **options)
                raise

    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        schema = pa.schema([self._schema.field(name) for name in names])
        rows = stretches(self._batches(names, threads), schema)
        return read_ahead(rows) if threads > 1 else rows

    def pruned(self, condition: Any, schema: pa.Schema) -> Source:
        part = copy.copy(self)
        part._condition = condition if self._condition is None else self._condition & condition
        if self.files and self._fragments:
            part._fragments = list(self._together(self._fragments).get_fragments(condition))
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
