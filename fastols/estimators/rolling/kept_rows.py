"""The rows that a rolling fit keeps, which may be the user's arrays and so may be edited."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import Column, Rows
from fastols.engine import workers
from fastols.errors import DataError
from fastols_kernels.linalg.checksum import checksum

_WORTH_THREADS = 2**16  # rows


def _memory(column: Column) -> Iterator[Any]:
    """Give a column's values as contiguous arrays. Text is left out, since no editor shares it."""
    if isinstance(column, np.ndarray):
        yield np.ascontiguousarray(column.T if column.flags.f_contiguous else column)
    elif isinstance(column, pa.Table | pa.ChunkedArray):
        for part in column.columns if isinstance(column, pa.Table) else column.chunks:
            yield from _memory(part)
    elif isinstance(column, pa.ExtensionArray):
        yield from _memory(column.storage)
    elif isinstance(column, pa.DictionaryArray):
        yield from _memory(column.indices)
        yield from _memory(column.dictionary)
    elif pa.types.is_primitive(column.type) and len(column) > column.null_count:
        width = column.type.bit_width // 8
        yield np.frombuffer(
            column.buffers()[1], np.uint8, len(column) * width, column.offset * width
        )


def _checksum(column: Column) -> int:
    result = 0
    for values in _memory(column):
        result = checksum(values.ctypes.data, values.nbytes, result)
    return result


def _copied(column: Column) -> Column:
    if isinstance(column, np.ndarray):
        return column.copy()
    if isinstance(column, pa.ChunkedArray):
        return pa.chunked_array(list(map(_copied, column.chunks)), column.type)
    return column if next(_memory(column), None) is None else pa.concat_arrays([column])


class KeptRows:
    """Some rows. The columns that label the models are copied, and the rest have a checksum."""

    def __init__(self, rows: Rows, labelling: Collection[str], threads: int) -> None:
        copies = {name: _copied(rows.columns[name]) for name in labelling}
        self.rows = rows._replace(columns=rows.columns | copies)
        self._labelling, self._threads = labelling, threads if rows.n_rows > _WORTH_THREADS else 1
        self._checksums = self._current_checksums()

    def _current_checksums(self) -> list[int]:
        shared = [
            column for name, column in self.rows.columns.items() if name not in self._labelling
        ]
        return workers.run(_checksum, shared, self._threads)

    def check(self) -> None:
        """Refuse to go on if the rows are not as they were."""
        if self._current_checksums() != self._checksums:
            raise DataError(
                "This needs the rows again, but they have changed since the fit. Fit again, or fit "
                "a copy of the arrays that you mean to edit."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        """Take the checksums anew, because pickling may lay the values out differently."""
        self.check()
        return KeptRows, (self.rows, self._labelling, self._threads)
