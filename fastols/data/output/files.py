"""Writes tables to files. A failure leaves the old file whole, and an input is never replaced."""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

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
    output: Any, inputs: Sequence[Path], suffixes: Sequence[str] = tuple(_WRITERS)
) -> Path:
    """Refuse, before any work is done, a path that cannot or must not be written."""
    if not isinstance(output, str | os.PathLike):
        raise ArgumentError(f"An output is a path, not a {type(output).__name__}.")
    path = Path(output).expanduser()
    if suffixes and path.suffix.lower() not in suffixes:
        raise ArgumentError(f"The output {path} must end in one of {listing(suffixes)}.")
    if path.is_dir():
        raise DataError(f"The output {path} is a folder. Name a file.")
    if not path.parent.is_dir():
        raise DataError(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.exists() and any(file.exists() and path.samefile(file) for file in inputs):
        raise DataError(f"The output {path} is one of the inputs. Choose another place for it.")
    return path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a hidden file to write, which takes the path's place only once it is complete."""
    target = path.resolve()
    unfinished = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield unfinished
        with unfinished.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            unfinished.chmod(target.stat().st_mode)
        unfinished.replace(target)
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"Cannot write {path}: {error}") from error
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()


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


def write_tables(tables: Iterable[pa.Table], path: Path, suffix: str | None = None) -> None:
    """Write tables to a file, by default in the format of its extension."""
    with replacing(path) as unfinished, pa.OSFile(str(unfinished), "wb") as sink:
        stream_tables(tables, sink, suffix or path.suffix.lower())


def deliver(tables: Iterable[pa.Table], output: Any, inputs: Sequence[Path]) -> pa.Table:
    """Join tables and give the result, or stream them to a file or a pipe and give None."""
    if output is None:
        pieces = list(tables)
        return pieces[0] if len(pieces) == 1 else pa.concat_tables(pieces)
    if isinstance(output, Pipe):
        stream_tables(tables, *output)
    else:
        write_tables(tables, check_output(output, inputs))
    return None
