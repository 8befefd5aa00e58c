"""From anything that `data=` accepts to a source."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.columns import bundles
from fastols.data.columns.rows import Column
from fastols.data.sources.base import MemorySource, Source, StreamSource, as_column, common_length
from fastols.data.sources.filters import FilteredView
from fastols.data.sources.paths import names_files
from fastols.data.sources.reading import Reading
from fastols.data.sources.schema import SchemaView
from fastols.errors import ArgumentError, ColumnError, DataError


def _from_mapping(data: Mapping[Any, Any]) -> Source:
    named = {str(name): values for name, values in data.items()}

    names = list(named)

    def column(place: int) -> Column:
        name = names[place]
        if getattr(named[name], "ndim", 1) != 1:
            raise ColumnError(
                f"Column {name!r} has shape {named[name].shape}, but must have one dimension."
            )
        return as_column(name, named[name])

    return MemorySource(names, column, common_length(named))


def _from_pandas(frame: Any) -> Source:
    labels = frame.columns.tolist()
    names, n_columns = list(map(str, labels)), len(labels)
    levels = [level for level in frame.index.names if level is not None and str(level) not in names]
    labels += levels
    names += map(str, levels)

    def column(place: int) -> Column:
        fetch = frame.__getitem__ if place < n_columns else frame.index.get_level_values
        return as_column(names[place], fetch(labels[place]))

    bundler = partial(bundles.from_pandas, frame)
    return MemorySource(names, column, len(frame), len(levels), bundler)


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


def _from_lazy_frame(frame: Any) -> Source:
    try:
        schema = pa.table(frame.clear().collect()).schema
    except Exception as error:  # Polars', of any kind
        raise DataError(f"The LazyFrame does not give a table of columns: {error}") from error

    def batches(names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        import polars

        # A name such as ^a$ would be a pattern, so columns are chosen by place.
        places = [schema.get_field_index(name) for name in names] or [0]
        for part in frame.select(polars.nth(places)).collect_batches():
            yield from pa.table(part).to_batches()

    return StreamSource(schema, batches, can_reread=True, chooses_columns=True)


def _from_records(records: Sequence[Mapping[Any, Any]]) -> Source:
    names = dict.fromkeys(name for record in records for name in record)
    return _from_mapping({name: [record.get(name) for record in records] for name in names})


def are_records(data: object) -> bool:
    """Tell whether data is a list of rows, each a dict."""
    is_filled_list = isinstance(data, list | tuple) and len(data) > 0
    return is_filled_list and all(isinstance(row, Mapping) for row in data)  # type: ignore[attr-defined]


def _open(data: Any, reading: Reading) -> Source:
    if isinstance(data, pa.RecordBatch):
        data = pa.Table.from_batches([data])
    if isinstance(data, pa.Table):
        return MemorySource(
            data.schema.names, data.column, data.num_rows, 0, partial(bundles.from_arrow, data)
        )
    if isinstance(data, Mapping):
        return _from_mapping(data)
    if are_records(data):
        return _from_records(data)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return _from_mapping({name: data[name] for name in data.dtype.names})
    if names_files(data):
        from fastols.data.sources.files import open_files

        return open_files(data, reading)
    # Other libraries are known by name, so that fastols never imports them.
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(data).__mro__}
    if ("pandas", "DataFrame") in kinds:
        return _from_pandas(data.copy(deep=False))
    if ("polars", "DataFrame") in kinds:
        frame = data.clone()
        return MemorySource(
            frame.columns,
            lambda place: as_column((series := frame.to_series(place)).name, series),
            frame.height,
            0,
            partial(bundles.from_polars, frame),
        )
    if ("polars", "LazyFrame") in kinds:
        return _from_lazy_frame(data.clone())
    if ("pyarrow", "Dataset") in kinds:
        from fastols.data.sources.datasets import DatasetSource

        return DatasetSource(data)
    if ("pyarrow", "Scanner") in kinds:
        return _from_stream(data.to_reader())
    if hasattr(type(data), "__arrow_c_stream__"):
        return _from_stream(data)
    raise DataError(
        f"fastols cannot read data from a {type(data).__name__}. Pass a table, a data frame, a "
        "dict of arrays or a path, or pass arrays as x= and y=."
    )


def open_source(data: Any, reading: Reading | None = None) -> Source:
    """Give the source for anything that `data=` accepts."""
    reading = reading or Reading()
    source = data if isinstance(data, Source) else SchemaView(_open(data, reading), reading.text)
    for option in ("separator", "skip_rows", "encoding"):
        if getattr(reading, option) is not None and not source.advice:
            raise ArgumentError(f"{option}= is for CSV files, and the data is not one.")
    if reading.filter is None or reading.filter is False:
        return source
    return FilteredView(source, reading.filter, reading.text)
