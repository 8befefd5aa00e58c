"""Writes tables to files. A failure leaves the old file whole, and an input is never replaced."""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from fastols.data.output.nulls import CountedOutput
from fastols.data.sources.locations import Location, locate
from fastols.errors import ArgumentError, DataError, listing


def _parquet_writer(sink: Any, schema: pa.Schema) -> Any:
    import pyarrow.parquet as pq

    # Results are mostly distinct floats, on which a dictionary and compression are wasted.
    repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
    codecs = {name: "snappy" if name in repeating else "none" for name in schema.names}
    return pq.ParquetWriter(
        sink, schema, use_dictionary=repeating, compression=codecs, write_page_checksum=True
    )


def _text_writer(delimiter: str | None, sink: Any, schema: pa.Schema) -> Any:
    from fastols.data.output.text import TextWriter

    return TextWriter(sink, schema, delimiter)


_WRITERS: dict[str, Callable[[Any, pa.Schema], Any]] = {
    **dict.fromkeys((".parquet", ".pq"), _parquet_writer),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), pa.ipc.new_file),
    ".arrows": pa.ipc.new_stream,
    ".csv": partial(_text_writer, ","),
    ".tsv": partial(_text_writer, "\t"),
    **dict.fromkeys((".jsonl", ".ndjson"), partial(_text_writer, None)),
}


class Pipe(NamedTuple):
    """An open binary file that stands for an output."""

    sink: Any
    suffix: str


def check_output(
    output: Any,
    inputs: Iterable[Any],
    suffixes: Sequence[str] = tuple(_WRITERS),
    filesystem: Any = None,
) -> Location:
    """Refuse, before any work is done, a place that cannot or must not be written."""
    if not isinstance(output, str | os.PathLike):
        raise ArgumentError(f"An output is a path, not a {type(output).__name__}.")
    place = locate(output, filesystem)
    if suffixes and place.suffix not in suffixes:
        raise ArgumentError(f"The output {place} must end in one of {listing(suffixes)}.")
    if (kind := place.kind()) == "folder":
        raise DataError(f"The output {place} is a folder. Name a file.")
    if not place.store and place.parent.kind() != "folder":  # an object store needs no folders
        raise DataError(f"Cannot write {place}: there is no folder {place.parent}.")
    if kind and any(place.is_same_file(locate(file)) for file in inputs):
        raise DataError(f"The output {place} is one of the inputs. Choose another place for it.")
    return place


@contextlib.contextmanager
def _replacing_local(place: Location, hidden_name: str) -> Iterator[Any]:
    target = Path(os.path.realpath(place))
    unfinished = target.with_name(hidden_name)
    try:
        with pa.OSFile(str(unfinished), "wb") as sink:
            yield sink
        with unfinished.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            unfinished.chmod(target.stat().st_mode)
        unfinished.replace(target)
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()


@contextlib.contextmanager
def _replacing_remote(place: Location, hidden_name: str) -> Iterator[Any]:
    # Arrow completes an upload even after a fault, so it must not go to the real name.
    unfinished = (place.parent / hidden_name).path
    try:
        with place.remote.open_output_stream(unfinished, compression=None) as sink:
            yield sink
        place.remote.move(unfinished, place.path)
    except BaseException:
        with contextlib.suppress(OSError, pa.ArrowException):
            place.remote.delete_file(unfinished)
        raise


@contextlib.contextmanager
def replacing(place: Location) -> Iterator[Any]:
    """Open a hidden binary file, which takes the place only once it is complete."""
    opened = _replacing_remote if place.store else _replacing_local
    try:
        with opened(place, f".{uuid.uuid4().hex}.partial") as sink:
            yield sink
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise DataError(f"Cannot write {place}: {error}") from error


def stream_tables(tables: Iterable[pa.Table], sink: Any, suffix: str) -> None:
    """Write one or more tables of the same schema to an open file, in an extension's format."""
    with contextlib.ExitStack() as stack:
        writer = None
        for table in tables:
            if writer is None:
                writer = stack.enter_context(
                    contextlib.closing(_WRITERS[suffix](sink, table.schema))
                )
            writer.write_table(table)
            del table


def write_tables(
    tables: Iterable[pa.Table], path: Any, suffix: str | None = None, filesystem: Any = None
) -> None:
    """Write tables to a file, by default in the format of its extension."""
    place = locate(path, filesystem)
    with replacing(place) as sink:
        stream_tables(tables, sink, suffix or place.suffix)


def deliver(
    tables: Iterable[pa.Table], output: Any, inputs: Iterable[Any], filesystem: Any = None
) -> pa.Table:
    """Join tables and give the result, or stream them to a file or a pipe and give None."""
    if isinstance(output, CountedOutput):
        tables, output = output.counting(tables), output.output
    if output is None:
        pieces = list(tables)
        return pieces[0] if len(pieces) == 1 else pa.concat_tables(pieces)
    if isinstance(output, Pipe):
        stream_tables(tables, *output)
    else:
        write_tables(tables, check_output(output, inputs, filesystem=filesystem))
    return None
