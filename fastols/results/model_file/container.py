"""The Parquet file that holds a model: a table, and a description in JSON with its digest."""

import base64
import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

import fastols
from fastols.data.output.files import check_output, write_tables
from fastols.data.sources.locations import Location, locate
from fastols.errors import DataError, FastOLSError
from fastols_kernels.layout import Floats

VERSION = 2
_DESCRIPTION, _DIGEST = b"fastols", b"fastols.sha256"
_ROW_GROUP_BYTES = 2**26


class Contents(NamedTuple):
    """What a model file holds."""

    table: pa.Table
    description: dict[str, Any]


def pack_array(array: pa.Array) -> str:
    """Give an array of any type as text: an Arrow IPC stream in base 64."""
    page, batch = pa.BufferOutputStream(), pa.record_batch([array], names=["values"])
    with pa.ipc.new_stream(page, batch.schema) as writer:
        writer.write_batch(batch)
    return base64.b64encode(page.getvalue()).decode()


def unpack_array(text: str) -> pa.Array:
    """Undo `pack_array`."""
    batch = pa.ipc.open_stream(base64.b64decode(text)).read_next_batch()
    batch.validate(full=True)
    return batch.column(0)


def lists(values: np.ndarray) -> pa.Array:
    """Make a column with a list of each model's numbers. NaN stays NaN."""
    flat, size = np.ascontiguousarray(values).reshape(-1), int(np.prod(values.shape[1:]))
    return pa.LargeListArray.from_arrays(np.arange(len(values) + 1) * size, flat)


def numbers(column: pa.ChunkedArray, *shape: int) -> Floats:
    """Undo `lists`, for lists that must have this shape."""
    pieces = [np.asarray(chunk.flatten(), np.float64) for chunk in column.chunks]
    return np.concatenate([np.empty(0), *pieces]).reshape(len(column), *shape)


def write(
    table: pa.Table,
    description: dict[str, Any],
    output: Any,
    inputs: Sequence[Any],
    filesystem: Any = None,
) -> None:
    """Write a model file."""
    head = {"version": VERSION, "written_by": fastols.__version__, "n_rows": table.num_rows}
    text = json.dumps(head | description).encode()
    table = table.replace_schema_metadata(
        {_DESCRIPTION: text, _DIGEST: hashlib.sha256(text).hexdigest()}
    )
    step = max(table.num_rows * _ROW_GROUP_BYTES // max(table.nbytes, 1), 1)
    pieces = (table[first : first + step] for first in range(0, max(table.num_rows, 1), step))
    write_tables(pieces, check_output(output, inputs, (), filesystem), ".parquet")


@contextlib.contextmanager
def opened(
    given: str | os.PathLike[str], filesystem: Any = None
) -> Iterator[tuple[pa.Table, dict[str, Any], Location]]:
    """Give a model file's table and description. Any fault in using them is the file's."""
    import pyarrow.parquet as pq

    path = locate(given, filesystem)
    if path.kind() != "file":
        raise DataError(f"There is no model file {path}.")
    try:
        with pq.ParquetFile(path.open(), page_checksum_verification=True) as file:
            metadata = file.metadata.metadata or {}
            if _DESCRIPTION not in metadata:
                raise DataError(f"{path} is a Parquet file, but not a model that fastols saved.")
            description = json.loads(metadata[_DESCRIPTION])
            if hashlib.sha256(metadata[_DESCRIPTION]).hexdigest().encode() != metadata[_DIGEST]:
                raise ValueError("its description does not match its checksum")
            if description["version"] > VERSION:
                raise DataError(
                    f"{path} is in format version {description['version']}, and this fastols reads "
                    f"up to {VERSION}. Upgrade to fastols {description['written_by']} or later."
                )
            table = file.read()
        if table.num_rows != description["n_rows"]:
            raise ValueError("some of its rows are missing")
        yield table, description, path.record()
    except DataError:
        raise
    except (
        FastOLSError,
        pa.ArrowException,
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        raise DataError(f"{path} is damaged, or is not a saved model: {error}") from error
