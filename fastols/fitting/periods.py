"""Which rows of a pass in order belong to one period: those with one value of `order_by`."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.columns.rows import decoded, plain_type, type_of
from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Chunk, Part
from fastols.data.grouping.ordering import order_key
from fastols_kernels.layout import Ints

EVERY_ROW: Ints = np.empty(0, np.int64)  # stands for labels that all differ
_NULL = np.iinfo(np.int64).min


def _has_bits(kind: pa.DataType) -> bool:
    types = pa.types
    is_time = types.is_temporal(kind) and not types.is_interval(kind)
    return bool(is_time or types.is_integer(kind) or types.is_floating(kind))


def is_in_order(chunk: Chunk, order_by: str) -> bool:
    """Tell whether each group's rows certainly lie together and in order."""
    steps = np.diff(chunk.groups, prepend=-1)
    if chunk.places or not chunk.n_rows or (steps < 0).any():
        return False
    key = order_key(chunk.rows.columns[order_by])
    if key.null_count or not _has_bits(key.type) or key.type == pa.float16():
        return False
    starts = np.concatenate([part.first_row + part.bounds[:-1] for part in chunk.parts])
    rises = pc.less_equal(key[:-1], key[1:])  # which is false beside a NaN
    return bool(rises.false_count == rises.take(starts[steps > 0][1:] - 1).false_count)


def _bits(values: pa.Array) -> Ints:
    """Label numbers or times by their bits."""
    if pa.types.is_floating(values.type):
        numbers = np.asarray(values.cast(pa.float64())) + 0.0  # which turns -0.0 into 0.0
        return np.where(np.isnan(numbers), _NULL, numbers.view(np.int64))
    integers = values.view(getattr(pa, f"int{values.type.bit_width}")())
    if integers.null_count:
        integers = integers.cast(pa.int64()).fill_null(_NULL)
    return np.asarray(integers).astype(np.int64)


class PeriodLabels:
    """Gives rows whole numbers that are equal where a group's rows share a period."""

    def __init__(self, order_by: str | None) -> None:
        self._order_by, self._n_labels = order_by, 0
        # The periods with which segments ended, because a later chunk may go on with them.
        self._open_values: list[pa.Array] = []
        self._open_labels: Ints = np.empty(0, np.int64)

    def of_chunk(self, chunk: Chunk) -> Callable[[Part], Ints]:
        """Give a function from a part of the next chunk to its rows' labels."""
        if self._order_by is None or not chunk.n_rows:
            return lambda _: EVERY_ROW
        values_of = chunk.by_part(self._order_by)
        if _has_bits(plain_type(type_of(chunk.rows.columns[self._order_by]))):
            return lambda part: _bits(decoded(values_of(part)))
        pieces = [decoded(values_of(part)) for part in chunk.parts]
        values, n_open = pa.concat_arrays([*self._open_values, *pieces]), len(self._open_labels)
        codes, n_codes = keying.exact_codes([values])
        label_of_code = np.arange(self._n_labels, self._n_labels + n_codes)
        label_of_code[codes[:n_open]] = self._open_labels
        labels = label_of_code[codes]
        last_rows = [n_open + part.first_row + part.bounds[1:] - 1 for part in chunk.parts]
        rows = np.concatenate([np.arange(n_open), *last_rows])
        self._open_labels, distinct = np.unique(labels[rows], return_index=True)
        self._open_values = keying.take([values], rows[distinct])
        self._n_labels += n_codes
        return lambda part: labels[n_open:][part.span]
