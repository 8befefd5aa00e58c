"""Every kind of input, behind one interface: names, types, and blocks of rows."""

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.columns.bundles import BUNDLE
from fastols.data.columns.rows import Column, Rows, rows_of, type_of
from fastols.data.columns.values import array_of, array_of_times
from fastols.data.sources.locations import Location
from fastols.errors import ColumnError, DataError, FastOLSError, suggestion

# What pandas, R and others call the index of a frame that they wrote or read.
UNNAMED_INDEX = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__")
_BLOCK_BYTES = 2**25
_PREVIEW_ROWS = 2**16


class Source(ABC):
    """Data that can be read from start to end, by column name."""

    names: Sequence[str]
    n_rows: int | None = None  # if it is known before reading
    n_stored_rows = 0  # in files, before any filter, if their footers say
    n_lone_files = 0  # that are not decoded in bunches
    is_in_memory = False
    files: Sequence[Location] = ()
    _n_index_names = 0  # the last of the names
    _places: dict[str, int] | None = None
    why_read_once: str | None = None  # why the rows cannot be read again
    is_text = False  # the types were inferred from text
    filter: str | None = None  # the condition that the rows were chosen by
    advice = ""  # for when a column seems to be missing
    offset = 0  # the rows of the data before these, if this is a shard
    is_shard = needs_offset = False
    saved_in: Sequence[Location] = ()  # the file of a loaded model

    @property
    def free_names(self) -> Sequence[str]:
        """The columns that a dot in a formula may stand for: all but those of a pandas index."""
        is_free = slice(len(self.names) - self._n_index_names)
        return [name for name in self.names[is_free] if not UNNAMED_INDEX.fullmatch(name)]

    @property
    def paths(self) -> list[Location]:
        """The files that no output may replace."""
        return [*self.files, *self.saved_in]

    @property
    def identities(self) -> list[str]:
        """What each file would be known again by. It is a hash, so it gives no path away."""
        identities = filter(None, (file.identity for file in self.files))
        return [hashlib.sha256(os.fsencode(text)).hexdigest()[:16] for text in identities]

    @property
    def places(self) -> dict[str, int]:
        """The number of each name among the columns."""
        if self._places is None:
            self._places = dict(zip(self.names, range(len(self.names)), strict=True))
        return self._places

    def check_rereadable(self, purpose: str) -> None:
        """Refuse a second pass over rows that cannot be read again."""
        if self.why_read_once:
            raise DataError(
                f"{purpose} takes a second pass over the rows, but {self.why_read_once}. Fit "
                "from a table or a file."
            )

    def check_names(self, wanted: Iterable[str]) -> None:
        """Refuse a name that is missing, or that two columns share."""
        known = self.places
        n_repeats = len(self.names) - len(known)
        for name in wanted:
            if name not in known and name != BUNDLE:
                raise ColumnError(
                    f"The data has no column {name!r}. {suggestion(name, self.names)}{self.advice}"
                )
            if n_repeats and self.names.count(name) > 1:
                raise ColumnError(
                    f"The data has several columns named {name!r}. Rename or drop all but one."
                )

    def pruned(self, condition: Any, schema: pa.Schema) -> "Source":
        """Leave out what certainly fails a condition on the columns of `schema`."""
        return self

    def shards(self, count: int) -> "list[Source] | None":
        """Cut into about so many consecutive sources that other processes can read, if possible."""
        return None

    def bundle(self, names: Sequence[str]) -> bool:
        """Offer these columns as one named `BUNDLE`, and tell whether that was possible."""
        return False

    def input_type(self, name: str) -> pa.DataType:
        """Give the type that the user gave a column, in which results give it back."""
        return self.types(name)[0]

    def preview(self, names: Sequence[str]) -> Iterator[Rows]:
        """Give the first rows or more, and leave them to be read."""
        return self.read(names, 1)

    @abstractmethod
    def types(self, name: str) -> Sequence[pa.DataType]:
        """Give the type that a column is read as, then any others that it is stored as."""

    @abstractmethod
    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        """Give these columns in order, in at least one block."""


class AbsentSource(Source):
    """Stands for rows that are gone."""

    def __init__(self, reason: str, *earlier: Source) -> None:
        self.names, self.why_read_once = [], reason
        self.files = [file for source in earlier for file in source.files]
        self.filter = earlier[0].filter if len(earlier) == 1 else None

    def types(self, name: str) -> Sequence[pa.DataType]:
        raise DataError(f"Column {name!r} cannot be read: {self.why_read_once}.")

    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        raise DataError(f"The rows cannot be read: {self.why_read_once}.")


def is_masked(values: Any) -> bool:
    """Tell whether an array has masked values. A plain one spares the import of `numpy.ma`."""
    return type(values) is not np.ndarray and np.ma.is_masked(values)


def as_column(name: str, values: Any) -> Column:
    """Give anything array-like as NumPy numbers or as Arrow, without a copy where possible."""
    if isinstance(values, pa.ChunkedArray):
        return values
    dtype: Any = getattr(values, "dtype", None)
    letter = dtype.kind if isinstance(dtype, np.dtype) else "O"
    try:
        if letter in "fiub" and not is_masked(values):
            return np.asarray(values, np.float64 if dtype.itemsize > 8 else dtype.newbyteorder("="))
        if letter in "mM":
            array = array_of_times(values)
        elif type(values).__module__.startswith("polars"):
            array = pa.chunked_array(values)
        else:
            array = values if isinstance(values, pa.Array) else _with_masks(values)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise ColumnError(f"Column {name!r} is not a flat array of one type: {error}") from error
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])


def _with_masks(values: Any) -> pa.Array:
    """Make an array of Python's objects, among which may be NumPy's mark of a masked value."""
    try:
        return array_of(values, nan_is_null=True)
    except pa.ArrowException:
        return array_of([None if value is np.ma.masked else value for value in values], True)


class MemorySource(Source):
    """Columns in memory. Only those that are used are looked at."""

    is_in_memory = True

    def __init__(
        self,
        names: Sequence[str],
        column: Callable[[int], Column],
        n_rows: int,
        n_index_names: int = 0,
        bundler: Callable[[list[int]], Column | None] = lambda _: None,
    ) -> None:
        self.names, self.n_rows = names, n_rows
        self._n_index_names = n_index_names
        self._fetch, self._bundler = column, bundler
        self._columns: dict[str, Column] = {}

    @classmethod
    def of(cls, columns: Mapping[str, Column], n_rows: int) -> "MemorySource":
        """Wrap columns that are ready."""
        return cls(list(columns), list(columns.values()).__getitem__, n_rows)

    def bundle(self, names: Sequence[str]) -> bool:
        self._columns[BUNDLE] = self._bundler(list(map(self.places.__getitem__, names)))
        return self._columns[BUNDLE] is not None

    def _column(self, name: str) -> Column:
        if name not in self._columns:
            self._columns[name] = self._fetch(self.places[name])
        return self._columns[name]

    def types(self, name: str) -> Sequence[pa.DataType]:
        return [type_of(self._column(name))]

    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        yield Rows({name: self._column(name) for name in names}, 0, self.n_rows or 0)


def blocks(
    batches: Iterable[pa.RecordBatch],
    schema: pa.Schema,
    is_shared: bool = True,
    wrap: Callable[[pa.Table, int], Rows] = rows_of,
) -> Iterator[Rows]:
    """Gather batches into blocks: long enough to share among threads, or to stay in cache."""
    held: list[pa.RecordBatch] = []
    first, size = 0, 0
    for batch in batches:
        held.append(batch)
        size += batch.num_rows * 8 * (batch.num_columns + 1)
        del batch  # so that the next block can take this one's memory
        if size >= (_BLOCK_BYTES if is_shared else _BLOCK_BYTES // 4):
            rows = wrap(pa.Table.from_batches(held, schema), first)
            held, first, size = [], first + rows.n_rows, 0
            yield rows
            del rows
    if size or not first:
        yield wrap(pa.Table.from_batches(held, schema), first)


class StreamSource(Source):
    """Record batches from a reader or another library."""

    def __init__(
        self,
        schema: pa.Schema,
        batches: Callable[[Sequence[str]], Iterable[pa.RecordBatch]],
        can_reread: bool,
        chooses_columns: bool = False,
    ) -> None:
        """`batches` is told the wanted columns. Unless it `chooses_columns`, it gives them all."""
        self._chooses_columns = chooses_columns
        self.names = schema.names
        self.why_read_once = (
            None if can_reread else "they come from a stream that can be read only once"
        )
        self._schema, self._open = schema, batches
        self._head: list[pa.RecordBatch] | None = None
        self._unread: Iterator[pa.RecordBatch] | None = None  # a stream that a preview began

    def types(self, name: str) -> Sequence[pa.DataType]:
        return [self._schema.field(name).type]

    def _batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        try:
            yield from self._open(names)
        except FastOLSError:
            raise
        except Exception as error:  # another library's, of any kind
            raise DataError(f"The data could not be read to its end: {error}") from error

    def _blocks(self, batches: Iterable[pa.RecordBatch], names: Sequence[str]) -> Iterator[Rows]:
        schema = pa.schema([self._schema.field(name) for name in names])
        return blocks((batch.select(names) for batch in batches), schema)

    def preview(self, names: Sequence[str]) -> Iterator[Rows]:
        if self._chooses_columns:
            return self.read(names, 1)
        if self._head is None:
            rest, self._head, n_rows = self._batches(names), [], 0
            while n_rows < _PREVIEW_ROWS and (batch := next(rest, None)) is not None:
                self._head.append(batch)
                n_rows += batch.num_rows
            self._unread = chain(self._head, rest)
        return self._blocks(self._head, names)

    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        batches, self._unread = self._unread or self._batches(names), None
        for rows in self._blocks(batches, names):
            yield rows
        n_rows = rows.first + rows.n_rows
        if self.n_rows not in (None, n_rows):
            raise DataError(
                f"The data has changed, or can be read only once: it gave {self.n_rows:,} rows, "
                f"then {n_rows:,}. Collect it in a table."
            )
        self.n_rows = n_rows


def check_same_labels(arrays: Mapping[str, Any]) -> None:
    """Refuse pandas objects whose rows would pair by place otherwise than by label."""
    indexes = [(name, array.index) for name, array in arrays.items() if hasattr(array, "iloc")]
    for name, index in indexes[1:]:
        if len(index) == len(indexes[0][1]) and not index.equals(indexes[0][1]):
            raise ColumnError(
                f"{indexes[0][0]!r} and {name!r} have different indexes, so their rows may not "
                "belong together. Align them, as with reindex(), or pair them by place with "
                "to_numpy()."
            )


def common_length(columns: Mapping[str, Any]) -> int:
    """Give the length that all columns share, or refuse them."""
    check_same_labels(columns)
    lengths = {}
    for name, column in columns.items():
        if (
            isinstance(column, str | bytes)
            or not hasattr(column, "__len__")
            or getattr(column, "ndim", 1) == 0
        ):
            raise ColumnError(f"Column {name!r} is a single {type(column).__name__}, not an array.")
        lengths[len(column)] = name
    if len(lengths) > 1:
        found = ", ".join(
            f"{name!r} has {length:,} rows" for length, name in list(lengths.items())[:3]
        )
        raise ColumnError(f"The columns must have the same length, but {found}.")
    return next(iter(lengths), 0)


def number_shards(shards: Sequence[Source], counts: Sequence[int]) -> None:
    """Tell each shard how many rows lie before it, so that messages name the user's rows."""
    for shard, offset in zip(shards, accumulate([0, *counts]), strict=False):
        shard.offset, shard.is_shard = offset, True
