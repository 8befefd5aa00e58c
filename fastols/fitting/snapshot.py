"""A copy of some of a fit's input, by which a later pass can tell that the user has edited it.

A fit reads arrays in place, and keeps them for `diagnostics` and `checks`. A pass notices edits
that change the model, but not those that only reorder its rows. Copying all of a large input
would slow every fit, so small inputs are copied whole, and large ones are sampled.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import Column

_WHOLE_CELLS, _SAMPLED_CELLS = 2**16, 2**11
_MOST_ARRAYS = 64


def _views(columns: Collection[Column]) -> Iterator[Any]:
    """View the memory of columns that may be the user's. Text is always a copy."""
    for column in columns:
        if isinstance(column, np.ndarray):
            yield column
        elif isinstance(column, pa.Table):
            yield from _views(column.select(range(min(column.num_columns, 8))).columns)
        elif isinstance(column, pa.ChunkedArray) and column.num_chunks:
            array = column.chunk(0)
            if pa.types.is_dictionary(array.type):
                array = array.indices
            if pa.types.is_primitive(array.type) and array.type.bit_width >= 8 and len(array):
                width = array.type.byte_width
                yield np.frombuffer(
                    array.buffers()[1], f"V{width}", len(array), array.offset * width
                )


class Snapshot:
    """Views of the input, and the bytes that they held at the fit."""

    __slots__ = ("_bytes", "_views")

    def __init__(self, views: Sequence[Any]) -> None:
        self._views, self._bytes = views, [view.tobytes("A") for view in views]

    def is_current(self) -> bool:
        """Tell whether the input still holds the same bytes."""
        return Snapshot(self._views)._bytes == self._bytes


def take_snapshot(columns: Collection[Column]) -> Snapshot:
    """Copy some columns, or evenly spread rows of them."""
    views = list(islice(_views(columns), _MOST_ARRAYS))
    n_cells = sum([view.size for view in views])
    if n_cells <= _WHOLE_CELLS:
        return Snapshot(views)
    step = n_cells // _SAMPLED_CELLS | 1  # odd, to miss the common sizes of groups
    return Snapshot([view[::step] for view in views])
