"""A `pyarrow.dataset`, read a few fragments at a time, and so that a fault names its file."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
from pyarrow import dataset

from fastols.data.columns.rows import Rows
from fastols.data.sources.base import Source, blocks
from fastols.data.sources.formats import (
    BRIEF_BYTES,
    batch_rows,
    check_buffers,
    without_index,
)
from fastols.data.sources.locations import failing_as, locate
from fastols.engine import workers
from fastols.errors import ColumnError, DataError

_MOST_TOGETHER = 128


def _naming(fragment: Any) -> Any:
    return failing_as(f"Cannot read {getattr(fragment, 'path', 'the dataset')}")


def _with_far_dates(data: Any) -> Any:
    """Read INT96 times in microseconds, since nanoseconds wrap round after the year 2262."""
    schema, file_format = data.schema, getattr(data, "format", None)
    in_nanoseconds = {field.name for field in schema if field.type == pa.timestamp("ns")}
    if not in_nanoseconds or not isinstance(file_format, dataset.ParquetFileFormat):
        return data
    fragments = list(data.get_fragments())
    columns = fragments[0].metadata.schema if fragments else ()
    names = in_nanoseconds & {column.name for column in columns if column.physical_type == "INT96"}
    if not names:
        return data
    for place in map(schema.get_field_index, names):
        schema = schema.set(place, schema.field(place).with_type(pa.timestamp("us")))
    options = file_format.read_options
    options.coerce_int96_timestamp_unit = "us"
    file_format = dataset.ParquetFileFormat(options, file_format.default_fragment_scan_options)
    fragments = [
        file_format.make_fragment(old.path, old.filesystem, old.partition_expression)
        for old in fragments
    ]
    return dataset.FileSystemDataset(fragments, schema, file_format, data.filesystem)


class DatasetSource(Source):
    """A dataset's fragments, in order."""

    def __init__(self, data: Any) -> None:
        self._condition = self._filtered = None
        with _naming(data):
            try:
                fragments = data.get_fragments()
            except ValueError:  # a filtered dataset lists none, and can only be scanned whole
                self._filtered, fragments = data, ()
            else:
                data = _with_far_dates(data)
                fragments = data.get_fragments()
            self._fragments = list(fragments)
            self._schema, self.names = data.schema, data.schema.names
            paths = getattr(data, "files", ())
            self.files = [locate(path, data.filesystem).record() for path in paths]

    @property
    def free_names(self) -> Sequence[str]:
        """All but an index."""
        return without_index(self.names, self._schema)

    def types(self, name: str) -> Sequence[pa.DataType]:
        return [self._schema.field(name).type]

    def _pieces(self, names: Sequence[str]) -> Iterator[Any]:
        """Give what to scan at a time: a scanner reads ahead without limit, and starts slowly."""
        short: list[Any] = []
        for fragment in self._fragments:
            with _naming(fragment):
                folders = dataset.get_partition_keys(fragment.partition_expression)
                for name in set(names) - {*fragment.physical_schema.names, *folders}:
                    path = getattr(fragment, "path", "A part of the dataset")
                    raise ColumnError(f"{path} has no column {name!r}, though the dataset does.")
                is_parquet = isinstance(fragment, dataset.ParquetFileFragment)
                is_short = is_parquet and 8 * fragment.metadata.num_rows * len(names) < BRIEF_BYTES
                if is_parquet and self._condition is not None:
                    # If it stores a column in another type, it is read whole.
                    with contextlib.suppress(pa.ArrowException):
                        fragment = fragment.subset(self._condition, self._schema)
                if short and (not is_short or len(short) == _MOST_TOGETHER):
                    yield short
                    short = []
                if is_short:
                    short.append(fragment)
                elif is_parquet:
                    yield from ([group] for group in fragment.split_by_row_group())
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
            "batch_size": batch_rows(len(names)),
            "use_threads": threads > 1,
        }
        if self._filtered is not None:
            with _naming(self._filtered):
                for batch in self._filtered.to_batches(
                    batch_readahead=1, fragment_readahead=1, **options
                ):
                    yield check_buffers(batch, is_decoded=False)
        for first, *others in self._pieces(names):
            is_decoded = isinstance(first, dataset.ParquetFileFragment)
            try:
                with _naming(first):
                    if others:
                        batches = self._together([first, *others]).to_table(**options).to_batches()
                    else:
                        batches = first.to_batches(self._schema, **options)
                    yield from (check_buffers(batch, is_decoded) for batch in batches)
            except DataError:
                for other in others:  # the fault may be in any of them
                    with _naming(other):
                        other.to_table(self._schema, **options)
                raise

    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        schema = pa.schema([self._schema.field(name) for name in names])
        rows = blocks(self._batches(names, threads), schema)
        return workers.read_ahead(rows) if threads > 1 else rows

    def pruned(self, condition: Any, schema: pa.Schema) -> Source:
        part = copy.copy(self)
        part._condition = condition
        if self.files and self._fragments:
            try:
                part._fragments = list(self._together(self._fragments).get_fragments(condition))
            except pa.ArrowException:
                return self
        return part

    def shards(self, count: int) -> list[Source] | None:
        if not self.files or self._filtered is not None:
            return None
        n_fragments, shards = len(self._fragments), list[Source]()
        for span in workers.spans(n_fragments, -(-n_fragments // count)) or [slice(0)]:
            shard = copy.copy(self)
            shard._fragments, shard.files = self._fragments[span], ()
            shards.append(shard)
        return shards
