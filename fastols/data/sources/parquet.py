"""One Parquet file."""

import base64
import copy
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import pyarrow as pa

from fastols.data.sources.formats import PREVIEW_ROWS, File, batch_rows, check_buffers

# Bytes. Pages that are larger than the buffer are read without passing through it.
_LOCAL_BUFFER, _REMOTE_BUFFER = 2**14, 2**20
_WHOLE_BYTES = 2**16  # Arrow reads this much of a file to find its footer


@functools.cache
def _reader_type() -> Any:
    """Give the reader behind `pq.ParquetFile`, whose set-up outlasts a small file's rows."""
    from pyarrow.parquet import ParquetReader  # which is slow to import

    return ParquetReader


class ParquetFile(File):
    """A Parquet file, or some of its row groups."""

    format = "Parquet"

    _footer: Any = None
    _reader: Any = None  # of a file that was read whole, until `release`
    _batch_rows = 0  # or as many as suit the columns

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_footer": None}

    def _open(self, file: Any) -> Any:
        reader = _reader_type()()
        reader.open(
            file.read_buffer(self.size) if self.size <= _WHOLE_BYTES else file,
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
        footer = reader.metadata
        self.n_rows, groups = footer.num_rows, range(footer.num_row_groups)
        self._groups = {group: footer.row_group(group).num_rows for group in groups}
        if sum(self._groups.values()) != self.n_rows or min([0, *self._groups.values()]) < 0:
            raise ValueError("Its counts of rows do not add up.")
        self._footer, self._reader = (footer, None) if self.size > _WHOLE_BYTES else (None, reader)
        return reader.schema_arrow

    def release(self) -> None:
        """Let go of the bytes that were read with the footer."""
        self._reader = None

    @property
    def n_row_groups(self) -> int:
        """The number of row groups to read."""
        return len(self._groups)

    def _leaves(self, reader: Any, names: Sequence[str]) -> list[int]:
        """Give Parquet's numbers for some columns. A nested column has one for each leaf."""
        if reader.metadata.num_columns == len(self.names):
            return list(map(self.header.places.__getitem__, names))
        leaves: dict[str, list[int]] = {}
        for leaf, path in enumerate(reader.column_paths):
            leaves.setdefault(path[0], []).append(leaf)
        return [leaf for name in names for leaf in leaves[name]]

    def lost_categories(self) -> set[str]:
        """Arrow restores only categories of text, but keeps the schema that was written."""
        with self._naming_errors():
            if (footer := self._footer) is None:  # a file that is read whole keeps none
                with self.location.open() as file:
                    footer = self._open(file).metadata
            written = (footer.metadata or {}).get(b"ARROW:schema")
            schema = written and pa.ipc.read_schema(pa.py_buffer(base64.b64decode(written)))
            return {
                name
                for name, kind in (zip(schema.names, schema.types, strict=True) if schema else ())
                if pa.types.is_dictionary(kind) and self.header.types.get(name) == kind.value_type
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

    def read_whole(self, names: Sequence[str]) -> pa.Table:
        """Decode some columns of all the rows, which are not yet safe to read."""
        if self._reader:
            return self._reader.read_all(self._leaves(self._reader, names), False)
        with self.location.open() as file:
            reader = self._open(file)
            return reader.read_all(self._leaves(reader, names), False)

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
        """Give the file, so that it decodes few rows at a time."""
        if (self.n_rows or 0) <= PREVIEW_ROWS:
            return self
        short = copy.copy(self)
        short._footer, short._batch_rows = self._footer, PREVIEW_ROWS
        return short

    def pruned(self, condition: Any) -> Self | None:
        """Keep the row groups whose statistics allow the condition."""
        if self.bunch and self.size <= _WHOLE_BYTES:
            return self  # decoding it takes less time than Arrow takes to test its statistics
        from pyarrow import dataset

        constants = {name: value.type for name, value in self.constants.items()}
        with self._naming_errors():
            fragment = dataset.ParquetFileFormat().make_fragment(
                self.location.path, self.location.filesystem
            )
            try:
                kept = fragment.subset(condition, pa.schema(self.header.types | constants))
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):
                return self  # it stores a column in another type
            groups = [group.id for group in kept.row_groups]
        return self.part(groups) if groups else None
