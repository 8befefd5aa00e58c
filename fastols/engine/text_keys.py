"""Compares, numbers and orders long columns of text keys."""

import secrets
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastols.engine.buffers import empty
from fastols_kernels.layout import Flags, Ints
from fastols_kernels.linear import text_keys
from fastols_kernels.linear.regroup import Codes
from fastols_kernels.linear.text_keys import BLOCK_ROWS, SLOT_SIZE, Texts

_FEWEST_ROWS = 2**14  # below this, Arrow is done before a kernel is loaded
_FIRST_SLOTS, _MOST_SPARSE_SLOTS = 2**13, 2**19
_OFFSET_TYPES: dict[pa.DataType, Any] = {
    **dict.fromkeys([pa.string(), pa.binary()], np.dtype(np.int32)),
    **dict.fromkeys([pa.large_string(), pa.large_binary()], np.dtype(np.int64)),
}
_SEED = secrets.randbits(63)  # so that no fixed set of keys always collides


def is_long_text(array: pa.Array) -> bool:
    """Tell whether the functions here take an array."""
    return len(array) >= _FEWEST_ROWS and any(array.type == kind for kind in _OFFSET_TYPES)


def _describe(array: pa.Array) -> tuple[Texts, Any]:
    validity, offsets, data = array.buffers()
    kind = _OFFSET_TYPES[array.type]
    bounds = np.frombuffer(offsets, kind, len(array) + 1, array.offset * kind.itemsize)
    bounds.setflags(write=False)  # so that the kernels have one signature for each width
    bitmap = validity.address if array.null_count else 0
    return Texts(data.address if data else 0, int(bounds[-1]), bitmap, array.offset), bounds


def text_changes(array: pa.Array) -> Flags:
    """Mark each row whose value, which may be null, differs from the next row's."""
    changed: Flags = empty(len(array) - 1, dtype=bool)
    text_keys.mark_changes(*_describe(array), changed)
    return changed


def text_codes(array: pa.Array) -> tuple[Codes, int]:
    """Number the distinct values, null among them, in the order of their first rows."""
    texts, offsets = _describe(array)
    codes, block = (
        empty(len(array), dtype=np.int32),
        np.empty((SLOT_SIZE + 1) * BLOCK_ROWS, np.int64),
    )
    row, n_codes, n_slots, slots = 0, 0, _FIRST_SLOTS, np.zeros(0, np.int64)
    while row < len(array):
        old_slots, slots = slots, empty(SLOT_SIZE * n_slots, dtype=np.int64)
        slots.fill(0)
        text_keys.move_slots(old_slots, _SEED, slots)
        del old_slots
        # A sparse table has fewer collisions, but a huge one must spare memory.
        most_codes = n_slots // (4 if n_slots <= _MOST_SPARSE_SLOTS else 2)
        row, n_codes = text_keys.code_texts(
            texts, offsets, row, n_codes, most_codes, _SEED, block, slots, codes
        )
        n_slots *= 8 if n_slots < _MOST_SPARSE_SLOTS else 2
    return codes, n_codes


def without_views(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Cast views of text or bytes to a type with 64-bit offsets, several times as fast as Arrow."""
    if len(array) < _FEWEST_ROWS:
        return array.cast(kind)
    _, views, *buffers = array.buffers()
    first_view = views.address + 16 * array.offset
    validity = array.is_valid().buffers()[1] if array.null_count else None
    offsets = empty(len(array) + 1, dtype=np.int64)
    text_keys.view_offsets(first_view, validity.address if validity else 0, offsets)
    data = pa.allocate_buffer(int(offsets[-1]) + 16)
    addresses = np.array([buffer.address if buffer else 0 for buffer in buffers], np.int64)
    text_keys.copy_views(first_view, addresses, offsets, data.address)
    parts = [validity, pa.py_buffer(offsets), data[:-16]]
    return pa.Array.from_buffers(kind, len(array), parts, array.null_count)


def text_order(array: pa.Array) -> Ints:
    """Give the rows of distinct values in ascending order, with null last."""
    if array.null_count:
        is_null = np.asarray(array.is_null())
        known = np.flatnonzero(~is_null)
        return np.append(known[text_order(array.take(known))], np.flatnonzero(is_null))
    words = empty(len(array), dtype=np.uint64)
    text_keys.leading_words(*_describe(array), words)
    order = np.argsort(words)
    words = words[order]
    ties = words[1:] == words[:-1]
    if ties.any():  # these differ further on, and so are sorted among themselves
        places = np.flatnonzero(np.append(ties, False) | np.append(False, ties))
        rows = order[places]
        order[places] = rows[pc.sort_indices(array.take(rows)).to_numpy()]
    return order
