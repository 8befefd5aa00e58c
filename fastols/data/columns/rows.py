"""Rows at hand: named columns of one length, held as Arrow or as NumPy."""

import functools
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from fastols.engine.text_keys import without_views
from fastols.engine.workers import spans

# A NumPy column holds numbers, and may be a matrix that stands for several columns.
# So may an Arrow table, if its columns have one numeric type.
Column: TypeAlias = Any

_SHORTEST_IN_PLACE = 2**15  # rows; shorter Arrow chunks cost less to join than to visit
# Few Arrow functions take views.
_WITHOUT_VIEWS = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}


_arrow_type = functools.cache(pa.from_numpy_dtype)


class Rows(NamedTuple):
    """A block of the data. Slicing copies nothing."""

    columns: dict[str, Column]
    first: int  # the position of the first row in the whole data
    n_rows: int

    def take(self, span: slice) -> "Rows":
        """View some of the rows."""
        n_rows = span.stop - span.start
        if n_rows == self.n_rows:
            return self
        columns = {name: column[span] for name, column in self.columns.items()}
        return Rows(columns, self.first + span.start, n_rows)

    def cut(self, most: int) -> list[slice]:
        """Cut into spans of at most `most` rows, each within an Arrow chunk unless it is short."""
        shortest = min(_SHORTEST_IN_PLACE, most // 4)
        if self.n_rows <= shortest:
            return spans(self.n_rows, most)
        edges = {0, self.n_rows}
        for column in self.columns.values():
            if isinstance(
                column, pa.ChunkedArray
            ) and 1 < column.num_chunks <= 4 * self.n_rows / max(shortest, 1):
                edges.update(accumulate(map(len, column.iterchunks())))
        kept = {0, self.n_rows}
        for start, stop in pairwise(sorted(edges)):
            if stop - start >= shortest:
                kept |= {start, stop}
        return [
            slice(start + span.start, start + span.stop)
            for start, stop in pairwise(sorted(kept))
            for span in spans(stop - start, most)
        ]


def rows_of(table: pa.Table, first: int) -> Rows:
    """Wrap an Arrow table."""
    return Rows(dict(zip(table.column_names, table.columns, strict=True)), first, table.num_rows)


def _joined(pieces: list[Column]) -> Column:
    if isinstance(pieces[0], pa.Table):
        return pa.concat_tables(pieces)
    return pa.chunked_array([chunk for piece in pieces for chunk in piece.chunks], pieces[0].type)


def join_rows(blocks: Sequence[Rows]) -> Rows:
    """Join consecutive blocks of an Arrow source, without copying."""
    if len(blocks) == 1:
        return blocks[0]
    columns = {name: _joined([rows.columns[name] for rows in blocks]) for name in blocks[0].columns}
    return Rows(columns, blocks[0].first, sum(rows.n_rows for rows in blocks))


def type_of(column: Column) -> pa.DataType:
    """Give the Arrow type of a column's items."""
    if isinstance(column, pa.Table):
        return column.schema.field(0).type
    return _arrow_type(column.dtype) if isinstance(column, np.ndarray) else column.type


def plain_type(kind: pa.DataType) -> pa.DataType:
    """Give the type of the values behind any encoding."""
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return plain_type(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    return _WITHOUT_VIEWS.get(kind.id, kind)


def is_dated(kind: pa.DataType) -> bool:
    """Tell whether a type holds points on the calendar."""
    return pa.types.is_date(kind) or pa.types.is_timestamp(kind)


def common_type(kinds: Iterable[pa.DataType]) -> pa.DataType | None:
    """Give a plain type that holds the values of all these types, if there is one."""
    schemas = [pa.schema([("", plain_type(kind))]) for kind in kinds]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def decoded(array: pa.Array) -> pa.Array:
    """Undo any encoding, to give an array of `plain_type`."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        return decoded(array.dictionary).take(array.indices)
    if pa.types.is_run_end_encoded(kind):
        places = np.arange(array.offset, array.offset + len(array))
        return decoded(array.values).take(
            np.searchsorted(array.run_ends.to_numpy(), places, "right")
        )
    if isinstance(kind, pa.BaseExtensionType):
        return decoded(array.storage)
    return without_views(array, plain_type(kind)) if kind.id in _WITHOUT_VIEWS else array


def one_array(column: Column) -> pa.Array:
    """Give a column as one Arrow array, decoded only if its chunks are encoded unalike."""
    if isinstance(column, np.ndarray):
        return pa.array(column, from_pandas=column.dtype.kind == "f")
    if not isinstance(column, pa.ChunkedArray):
        return column
    if column.num_chunks == 1 and len(column):
        return column.chunk(0)
    if column.num_chunks > 2 and plain_type(column.type) == column.type:
        return column.combine_chunks()
    chunks = [chunk for chunk in column.chunks if len(chunk)]
    if len(chunks) == 1:
        return chunks[0]
    if not chunks:
        return pa.nulls(0, plain_type(column.type))
    if pa.types.is_dictionary(column.type):  # whose order must not depend on the chunks
        dictionary = chunks[0].dictionary
        if all(chunk.dictionary.equals(dictionary) for chunk in chunks[1:]):
            indices = pa.concat_arrays([chunk.indices for chunk in chunks])
            return pa.DictionaryArray.from_arrays(
                indices, dictionary, ordered=column.type.ordered, safe=False
            )
        if column.type.ordered and not pa.types.is_nested(dictionary.type):
            return pa.concat_arrays(chunks)
    return pa.concat_arrays([decoded(chunk) for chunk in chunks])
