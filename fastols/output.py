"""Writes tables to files. A failure leaves the old file whole, and an input is never replaced."""

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from fastols.errors import ArgumentError, DataError, listing


def _parquet_writer(sink: Any, schema: pa.Schema) -> Any:
    import pyarrow.parquet as pq

    # Results are mostly distinct floats, on which a dictionary is wasted.
    repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
    return pq.ParquetWriter(sink, schema, use_dictionary=repeating)


_WRITERS = {
    ".parquet": _parquet_writer,
    ".pq": _parquet_writer,
    ".arrow": pa.ipc.new_file,
    ".feather": pa.ipc.new_file,
    ".ipc": pa.ipc.new_file,
}


def check_output(output: str | os.PathLike[str], inputs: Sequence[Path]) -> Path:
    """Refuse, before any work is done, a path that cannot or must not be written."""
    path = Path(output).expanduser()
    if path.suffix.lower() not in _WRITERS:
        raise ArgumentError(f"The output {path} must end in one of {listing(list(_WRITERS))}.")
    if path.is_dir():
        raise DataError(f"The output {path} is a folder. Name a file.")
    if not path.parent.is_dir():
        raise DataError(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.exists() and any(file.exists() and path.samefile(file) for file in inputs):
        raise DataError(f"The output {path} is one of the inputs. Choose another place for it.")
    return path


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Give a hidden file to write, which takes the path's place only once it is complete."""
    target = path.resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            partial.chmod(target.stat().st_mode)
        partial.replace(target)
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"Cannot write {path}: {error}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_tables(tables: Iterable[pa.Table], path: Path) -> None:
    """Write one or more tables of the same schema, in the format of the path's extension."""
    with _replacing(path) as partial, contextlib.ExitStack() as stack:
        writer = None
        for table in tables:
            if writer is None:
                sink = stack.enter_context(pa.OSFile(str(partial), "wb"))
                writer = stack.enter_context(_WRITERS[path.suffix.lower()](sink, table.schema))
            writer.write_table(table)


def deliver(
    tables: Iterable[pa.Table], output: str | os.PathLike[str] | None, inputs: Sequence[Path]
) -> pa.Table:
    """Join tables and give the result, or stream them to a file and give None."""
    if output is None:
        return pa.concat_tables(tables)
    write_tables(tables, check_output(output, inputs))
    return None
