"""Small Parquet files, decoded a bunch at a time.

Python that runs between one small file and the next costs about half as much as decoding it, and
holds the GIL. So a bunch's files are decoded in one loop, then checked and converted as one batch.
Which files form a bunch depends on the data alone, never on the threads or on what is cached.
"""

import contextlib
import itertools
import operator
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import partial
from typing import cast

import pyarrow as pa

from fastols.data.columns.rows import plain_type
from fastols.data.sources.formats import File, check_buffers, in_schema
from fastols.data.sources.locations import Location
from fastols.data.sources.parquet import ParquetFile
from fastols.data.sources.reading import Reading
from fastols.engine import workers

_MOST_FILES = 16
_SMALL_CELLS = 2**17  # in all of a file's columns
_KEPT_BYTES = 2**26
_MOST_THREADS = 8  # more would hold more bunches, and only wait for the GIL


def _is_small(file: File) -> bool:
    is_one_piece = isinstance(file, ParquetFile) and file.n_row_groups == 1
    return is_one_piece and 0 < (file.n_rows or 0) * len(file.names) <= _SMALL_CELLS


def _can_join(file: File, names: Iterable[str]) -> bool:
    """Tell whether columns can be joined as they are. Each file has its own dictionaries."""
    kinds = [file.header.types[name] for name in names]
    return bool(kinds) and all(
        plain_type(kind) == kind and not pa.types.is_nested(kind) for kind in kinds
    )


def _decoded(files: Sequence[File], names: Sequence[str]) -> pa.RecordBatch:
    tables = [cast(ParquetFile, file).read_whole(names) for file in files]
    if any(len(table) != file.n_rows for table, file in zip(tables, files, strict=True)):
        raise ValueError("A file has lost some rows.")
    (table := pa.concat_tables(tables)).validate()
    (batch,) = table.combine_chunks().to_batches()
    return check_buffers(batch, is_decoded=True)


def _form_bunch(files: Sequence[File], expected: Container[str]) -> None:
    first, n_rows = files[0], 0
    for file in files:
        file.bunch, file.first_row = first.location, n_rows
        n_rows += file.n_rows or 0
    names = [name for name in first.header.types if name in expected or "." in expected]
    if _can_join(first, names) and first.cache.n_bytes + 8 * n_rows * len(names) <= _KEPT_BYTES:
        with contextlib.suppress(Exception):  # a pass that needs these columns will name the fault
            first.cache.keep(first.location, names, [_decoded(files, names)])


def open_all(
    open_one: Callable[[Location], File],
    locations: Sequence[Location],
    reading: Reading,
    is_slow: bool,
) -> list[File]:
    """Open files and bunch the small ones, whose expected columns are decoded there and then.

    Opening is mostly Python, so threads take turns at it, unless it `is_slow` in other ways.
    """
    if not locations:
        return []
    first = open_one(locations[0])  # before the others, so that their header has its notes
    spans = workers.spans(len(locations), _MOST_FILES)
    turn = contextlib.nullcontext() if is_slow else threading.Lock()
    threads_each = -(-reading.threads // len(spans)) if is_slow else 1

    def open_span(span: slice) -> list[File]:
        with turn:
            others = workers.run(open_one, locations[max(span.start, 1) : span.stop], threads_each)
        files = others if span.start else [first, *others]
        for header, run in itertools.groupby(files, lambda file: _is_small(file) and file.header):
            if header and len(alike := list(run)) > 1:
                _form_bunch(alike, reading.expected)
        for file in files:
            if isinstance(file, ParquetFile):
                file.release()
        return files

    return list(itertools.chain(*workers.run(open_span, spans, reading.threads)))


def _repeated(files: Sequence[File], name: str) -> pa.Array:
    """Give a column that each file has one value of."""
    return pa.concat_arrays([pa.repeat(file.constants[name], file.n_rows) for file in files])


def _kept(files: Sequence[File], names: Sequence[str]) -> pa.RecordBatch | None:
    """Give some of a bunch's files from the cache, unless a filter has left gaps between them."""
    first, last = files[0], files[-1]
    n_rows = sum(file.n_rows or 0 for file in files)
    has_gaps = last.first_row + (last.n_rows or 0) - first.first_row > n_rows
    kept = first.bunch and not has_gaps and first.cache.get(first.bunch, names)
    return kept[0].slice(first.first_row, n_rows) if kept else None


def _read_bunch(schema: pa.Schema, files: Sequence[File]) -> list[pa.RecordBatch]:
    if _can_join(files[0], stored := files[0].stored_of(schema)):
        with contextlib.suppress(Exception):  # each file is then read alone, which names the fault
            for file in files:
                file.check_unchanged()
            batch = _kept(files, stored) or _decoded(files, stored)
            constants = {name: _repeated(files, name) for name in {*schema.names} - {*stored}}
            return [in_schema(batch, schema, constants)]
    return [batch for file in files for batch in file.batches(schema, 1)]


def _read_bunches(
    files: Iterable[File], schema: pa.Schema, threads: int
) -> Iterator[list[pa.RecordBatch]]:
    bunches = [list(bunch) for _, bunch in itertools.groupby(files, operator.attrgetter("bunch"))]
    is_decoded = all(_kept(bunch, bunch[0].stored_of(schema)) for bunch in bunches)
    return workers.stream(
        partial(_read_bunch, schema), bunches, 1 if is_decoded else min(threads, _MOST_THREADS)
    )


def read_files(files: Iterable[File], schema: pa.Schema, threads: int) -> Iterator[pa.RecordBatch]:
    """Read the schema's columns from each file in turn, or from a few bunches at once."""
    for is_alone, run in itertools.groupby(files, lambda file: file.bunch is None):
        if is_alone:
            for file in run:
                yield from file.batches(schema, threads)
        else:
            yield from itertools.chain.from_iterable(_read_bunches(run, schema, threads))
