"""Numbers and orders long columns of text keys."""

import secrets
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastols.engine.buffers import empty
from fastols_kernels.layout import Ints
from fastols_kernels.linear import text_keys
from fastols_kernels.linear.regroup import Codes
from fastols_kernels.linear.text_keys import BLOCK_ROWS, ENTRY_SIZE, Texts

_FEWEST_ROWS = 2**14  # below this, Arrow is done before a kernel is loaded
_FIRST_ENTRIES, _SLOTS_PER_ENTRY = 2**11, 4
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


def text_codes(array: pa.Array) -> tuple[Codes, int]:
    """Number the distinct values, null among them, in the order of their first rows."""
    texts, offsets = _describe(array)
    codes, block = empty(len(array), dtype=np.int32), np.empty(4 * BLOCK_ROWS, np.int64)
    slots = entries = np.zeros(0, np.int64)
    row, n_codes, capacity = 0, 0, _FIRST_ENTRIES
    while row < len(array):
        old_slots, slots = slots, empty(_SLOTS_PER_ENTRY * capacity, dtype=np.int64)
        slots.fill(0)
        text_keys.move_slots(old_slots, slots)
        old_entries, entries = entries, empty(ENTRY_SIZE * capacity, dtype=np.int64)
        entries[: len(old_entries)] = old_entries
        del old_slots, old_entries
        row, n_codes = text_keys.code_texts(
            texts, offsets, row, n_codes, _SEED, block, slots, entries, codes
        )
        capacity *= 8 if capacity < 2**17 else 2
    return codes, n_codes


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
