"""Every kind of input, behind one interface: names, types, and stretches of rows."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data import bundles
from fastols.data.bundles import BUNDLE
from fastols.data.rows import Column, Rows, rows_of, type_of
from fastols.errors import ColumnError, DataError, suggestion

_STRETCH_BYTES = 2**25


class Source(ABC):
    """Data that can be read from start to end, by column name."""

    names: Sequence[str]
    n_rows: int | None = None  # if it is known before reading
    files: Sequence[Path] = ()
    _n_index_names = 0  # the last of the names
    obstacle: str | None = None  # why the rows cannot be read again

    @property
    def free_names(self) -> Sequence[str]:
        """The columns that a dot in a formula may stand for: all but those of a pandas index."""
        is_free = slice(len(self.names) - self._n_index_names)
        return [name for name in self.names[is_free] if not name.startswith("__index_level_")]

    def check_rereadable(self, purpose: str) -> None:
        """Refuse a second pass over rows that cannot be read again."""
        if self.obstacle:
            raise DataError(
                f"{purpose} takes a second pass over the rows, but {self.obstacle}. Fit from a "
                "table or a file."
            )

    def check_names(self, wanted: Iterable[str]) -> None:
        """Refuse a name that is missing, or that two columns share."""
        known = set(self.names)
        n_repeats = len(self.names) - len(known)
        known.add(BUNDLE)
        for name in wanted:
            if name not in known:
                raise ColumnError(
                    f"The data has no column {name!r}. {suggestion(name, self.names)}"
                )
            if n_repeats and self.names.count(name) > 1:
                raise ColumnError(
                    f"The data has several columns named {name!r}. Rename or drop all but one."
                )

    def bundle(self, names: Sequence[str]) -> bool:
        """Offer these columns as one named `BUNDLE`, and tell whether that was possible."""
        return False

    @abstractmethod
    def types(self, name: str) -> Sequence[pa.DataType]:
        """Give the type that a column is read as, then any others that it is stored as."""

    @abstractmethod
    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        """Give these columns in order, in at least one stretch."""


class AbsentSource(Source):
    """Stands for rows that are gone."""

    def __init__(self, reason: str) -> None:
        self.names, self.obstacle = [], reason

    def types(self, name: str) -> Sequence[pa.DataType]:
        raise DataError(f"Column {name!r} cannot be read: {self.obstacle}.")

    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        raise DataError(f"The rows cannot be read: {self.obstacle}.")


def as_column(name: str, values: Any) -> Column:
    """Give anything array-like as NumPy numbers or as Arrow, without a copy where possible."""
    if isinstance(values, pa.ChunkedArray):
        return values
    try:
        dtype = getattr(values, "dtype", None)
        if isinstance(dtype, np.dtype) and dtype.kind != "O":
            if dtype.kind in "fiub" and not np.ma.is_masked(values):
                native = np.float64 if dtype.itemsize > 8 else dtype.newbyteorder("=")
                return np.asarray(values, native)
            if dtype.kind in "mM" and np.datetime_data(dtype)[0] not in ("s", "ms", "us", "ns"):
                in_days = dtype.kind == "M" and np.datetime_data(dtype)[0] in "YMWD"
                values = values.astype(f"{dtype.kind}8[{'D' if in_days else 's'}]")
        elif type(values).__module__.startswith("polars"):
            return pa.chunked_array(values)
        array = pa.array(values, from_pandas=not isinstance(values, pa.Array))
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise ColumnError(f"Column {name!r} is not a flat array of one type: {error}") from error
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])


class MemorySource(Source):
    """Columns in memory. Only those that are used are looked at."""

    def __init__(
        self,
        names: Sequence[str],
        column: Callable[[str], Column],
        n_rows: int,
        n_index_names: int = 0,
        bundler: Callable[[Sequence[str]], Column | None] = lambda _: None,
    ) -> None:
        self.names, self.n_rows = names, n_rows
        self._n_index_names = n_index_names
        self._fetch, self._bundler = column, bundler
        self._columns: dict[str, Column] = {}

    def bundle(self, names: Sequence[str]) -> bool:
        self._columns[BUNDLE] = self._bundler(names)
        return self._columns[BUNDLE] is not None

    def _column(self, name: str) -> Column:
        if name not in self._columns:
            self._columns[name] = self._fetch(name)
        return self._columns[name]

    def types(self, name: str) -> Sequence[pa.DataType]:
        return [type_of(self._column(name))]

    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        yield Rows({name: self._column(name) for name in names}, 0, self.n_rows or 0)


def stretches(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> Iterator[Rows]:
    """Gather batches into stretches that are long enough to share among threads."""
    held: list[pa.RecordBatch] = []
    first, size = 0, 0
    for batch in batches:
        if size >= _STRETCH_BYTES:
            rows = rows_of(pa.Table.from_batches(held, schema), first)
            held, first, size = [], first + rows.n_rows, 0
            yield rows
        held.append(batch)
        size += batch.num_rows * 8 * (batch.num_columns + 1)
    yield rows_of(pa.Table.from_batches(held, schema), first)


class StreamSource(Source):
    """Record batches from a reader, a dataset or another library."""

    def __init__(
        self,
        schema: pa.Schema,
        batches: Callable[[list[str]], Iterable[pa.RecordBatch]],
        can_reread: bool,
    ) -> None:
        self.names = schema.names
        self.obstacle = None if can_reread else "they come from a stream that can be read only once"
        self._schema, self._batches = schema, batches

    def types(self, name: str) -> Sequence[pa.DataType]:
        return [self._schema.field(name).type]

    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        schema = pa.schema([self._schema.field(name) for name in names])
        try:
            for rows in stretches(
                (batch.select(names) for batch in self._batches(list(names))), schema
            ):
                yield rows
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"The data could not be read to its end: {error}") from error
        n_rows = rows.first + rows.n_rows
        if self.n_rows not in (None, n_rows):
            raise DataError(
                f"The data has changed, or can be read only once: it gave {self.n_rows:,} rows, "
                f"then {n_rows:,}. Collect it in a table."
            )
        self.n_rows = n_rows


def common_length(columns: Mapping[str, Any]) -> int:
    """Give the length that all columns share, or refuse them."""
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


def _from_mapping(data: Mapping[Any, Any]) -> Source:
    named = {str(name): values for name, values in data.items()}

    def column(name: str) -> Column:
        if getattr(named[name], "ndim", 1) != 1:
            raise ColumnError(
                f"Column {name!r} has shape {named[name].shape}, but must have one dimension."
            )
        return as_column(name, named[name])

    return MemorySource(list(named), column, common_length(named))


def _from_pandas(frame: Any) -> Source:
    originals = frame.columns.tolist()
    names = list(map(str, originals))
    labels = dict(zip(names, originals, strict=True))
    levels = {
        str(level): level
        for level in frame.index.names
        if level is not None and str(level) not in labels
    }

    def column(name: str) -> Column:
        values = (
            frame[labels[name]] if name in labels else frame.index.get_level_values(levels[name])
        )
        return as_column(name, values)

    def bundler(wanted: Sequence[str]) -> Column | None:
        own = list(map(labels.get, wanted))
        return None if None in own else bundles.from_pandas(frame, own)

    return MemorySource([*names, *levels], column, len(frame), len(levels), bundler)


def _from_stream(data: Any) -> Source:
    def new_reader() -> pa.RecordBatchReader:
        try:
            return (
                data
                if isinstance(data, pa.RecordBatchReader)
                else pa.RecordBatchReader.from_stream(data)
            )
        except Exception as error:  # another library's, of any kind
            raise DataError(
                f"The {type(data).__name__} does not give a table of columns: {error}"
            ) from error

    unread = [new_reader()]
    is_one_shot = isinstance(data, pa.RecordBatchReader) or hasattr(data, "__next__")
    return StreamSource(
        unread[0].schema, lambda _: unread.pop() if unread else new_reader(), not is_one_shot
    )


def _is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def open_source(data: Any) -> Source:
    """Give the source for anything that `data=` accepts."""
    if isinstance(data, pa.RecordBatch):
        data = pa.Table.from_batches([data])
    if isinstance(data, pa.Table):
        return MemorySource(
            data.schema.names, data.column, data.num_rows, 0, partial(bundles.from_arrow, data)
        )
    if isinstance(data, Mapping):
        return _from_mapping(data)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return _from_mapping({name: data[name] for name in data.dtype.names})
    if _is_path(data) or (isinstance(data, list | tuple) and all(map(_is_path, data))):
        from fastols.data.files import FileSource

        return FileSource([data] if _is_path(data) else data)
    # Other libraries are known by name, so that fastols never imports them.
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(data).__mro__}
    if ("pandas", "DataFrame") in kinds:
        return _from_pandas(data.copy(deep=False))
    if ("polars", "DataFrame") in kinds:
        frame = data.clone()
        return MemorySource(
            frame.columns,
            lambda name: as_column(name, frame[name]),
            frame.height,
            0,
            partial(bundles.from_polars, frame),
        )
    if ("pyarrow", "Dataset") in kinds:
        source = StreamSource(data.schema, lambda names: data.to_batches(columns=names), True)
        source.files = [Path(file) for file in getattr(data, "files", ())]
        return source
    if ("pyarrow", "Scanner") in kinds:
        return _from_stream(data.to_reader())
    if hasattr(type(data), "__arrow_c_stream__"):
        return _from_stream(data)
    mend = "Pass a table, a data frame, a dict of arrays or a path, or pass arrays as x= and y=."
    if ("polars", "LazyFrame") in kinds:
        mend = "Call its collect() first."
    raise DataError(f"fastols cannot read data from a {type(data).__name__}. {mend}")
