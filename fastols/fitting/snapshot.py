"""A copy of some of a fit's input, by which a later pass can tell that the user has edited it.

A fit reads arrays in place, and keeps them for `diagnostics` and `checks`. A pass notices edits
that change the model, but not those that only reorder its rows. Copying all of a large input
would slow every fit, so small inputs are copied whole, and large ones are sampled.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import Column

_WHOLE_CELLS, _SAMPLED_CELLS = 2**15, 2**8
_MOST_ARRAYS, _MOST_OF_A_TABLE = 64, 8
_WORDS = {bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)}


def _views(columns: Iterable[Column]) -> Iterator[Any]:
    """View the memory of columns that may be the user's. Text is always a copy."""
    for column in columns:
        if isinstance(column, np.ndarray):
            yield column
        elif isinstance(column, pa.Table):
            yield from _views(islice(column.itercolumns(), _MOST_OF_A_TABLE))
        elif isinstance(column, pa.ChunkedArray) and column.num_chunks:
            array = column.chunk(0)
            if isinstance(array, pa.DictionaryArray):
                array = array.indices
            if isinstance(array, pa.NumericArray) and len(array):  # times are numeric here too
                word = _WORDS[array.type.bit_width]
                yield np.frombuffer(
                    array.buffers()[1], word, len(array), array.offset * word.itemsize
                )


class Snapshot:
    """Views of some arrays, or of evenly spread rows of them, and the bytes that those held."""

    __slots__ = ("_bytes", "_views")

    def __init__(self, arrays: Sequence[Any]) -> None:
        n_cells = 0
        for array in arrays:
            n_cells += array.size
        if n_cells > _WHOLE_CELLS:
            step = n_cells // _SAMPLED_CELLS | 1  # odd, to miss the common sizes of groups
            arrays = [array[::step] for array in arrays]
        self._views, self._bytes = arrays, [_bytes_of(array) for array in arrays]

    def is_current(self) -> bool:
        """Tell whether the arrays still hold the same bytes."""
        return [_bytes_of(view) for view in self._views] == self._bytes


def _bytes_of(array: Any) -> Any:
    # `tobytes` alone is slow on an array with gaps.
    return array.ravel("K").tobytes()


def take_snapshot(columns: Iterable[Column]) -> Snapshot:
    """Give the snapshot of some columns."""
    return Snapshot(list(islice(_views(columns), _MOST_ARRAYS)))
