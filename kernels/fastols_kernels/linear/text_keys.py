"""Comparing, numbering and ordering text keys, which are read in Arrow's own buffers.

A hash table of many keys outgrows the cache, so a block of rows is hashed first, and the slots
that it will look at are prefetched. Codes follow the keys' first rows, so the hash never shows.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import Flags, Ints
from fastols_kernels.linalg.reading import is_null
from fastols_kernels.linear.regroup import Codes
from fastols_kernels.simd.memory import byte_at, prefetch, store_word_at, word_address, word_at

BLOCK_ROWS = 64
# A slot holds a key's three words, then its first row above its code. A free slot is all zeros.
SLOT_SIZE = 4
_SLOT_BYTES = 8 * SLOT_SIZE
_NULL = -1  # stands for a length
_SHORT = 16  # bytes, which two words hold whole
_INLINE = 12  # bytes, which a view holds itself
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_LOW_HALF = 2**32 - 1


class Texts(NamedTuple):
    """An Arrow array of text or bytes. Its offsets go beside it."""

    address: int
    n_bytes: int  # that may be read
    validity: int  # the address of a bitmap, or 0
    bit_offset: int


@inline
def _mix(hashed: int, word: int) -> int:
    product = (np.uint64(hashed) ^ np.uint64(word)) * _MULTIPLIER
    return np.int64(product ^ (product >> np.uint64(32)))  # type: ignore[return-value]


@inline
def _short_word(texts: Texts, start: int, length: int) -> int:
    """Read fewer than eight bytes as a word."""
    if start + 8 <= texts.n_bytes:
        return word_at(texts.address + start) & ((1 << 8 * length) - 1)
    word = 0
    for at in range(length):
        word |= byte_at(texts.address + start + at) << 8 * at
    return word


@inline
def _words_of(texts: Texts, offsets: Ints, row: int, seed: int) -> tuple[int, int, int]:
    """Give a key's first and last eight bytes, and its length plus 2, which is never zero.

    Those tell short keys apart. A long one has its middle hashed into its first word.
    """
    start = np.int64(offsets[np.uint64(row)])
    length = offsets[np.uint64(row + 1)] - start
    if is_null(texts.validity, texts.bit_offset + row):
        return 0, 0, _NULL + 2
    if length < 8:
        return _short_word(texts, start, length), 0, length + 2  # type: ignore[arg-type]
    address = texts.address + start
    head = word_at(address)
    if length > _SHORT:
        for at in range(8, length - 8, 8):
            head = _mix(head ^ seed, 0) ^ word_at(address + at)
    return head, word_at(address + length - 8), length + 2


@inner
def _same_long_keys(texts: Texts, offsets: Ints, row: int, other: int) -> bool:
    """Compare two keys of one length, whose last eight bytes are known to be the same."""
    first, second, differences = texts.address + offsets[row], texts.address + offsets[other], 0
    for at in range(0, offsets[row + 1] - offsets[row] - 8, 8):
        differences |= word_at(first + at) ^ word_at(second + at)
    return differences == 0


@kernel
def mark_changes(texts: Texts, offsets: Ints, changed: Flags) -> None:
    """Mark each row whose key differs from the next row's."""
    head, tail, size = _words_of(texts, offsets, 0, 0)
    for row in range(len(changed)):
        next_head, next_tail, next_size = _words_of(texts, offsets, row + 1, 0)
        differs = (head ^ next_head) | (tail ^ next_tail) | (size ^ next_size) != 0
        if size > _SHORT + 2 and not differs:
            differs = not _same_long_keys(texts, offsets, row, row + 1)
        changed[np.uint64(row)] = differs
        head, tail, size = next_head, next_tail, next_size


@inline
def _home(head: int, tail: int, size: int, seed: int, mask: int) -> int:
    """Give the offset in bytes of the first slot in which to look for a key."""
    hashed = np.uint64(_mix(_mix(seed + size, head), tail)) * _MULTIPLIER
    return np.int64(hashed >> np.uint64(24)) & mask  # type: ignore[return-value]


@inline
def _fill_slot(slot: int, head: int, tail: int, size: int, row_and_code: int) -> None:
    store_word_at(slot, head)
    store_word_at(slot + 8, tail)
    store_word_at(slot + 16, size)
    store_word_at(slot + 24, row_and_code)


@inline
def _differences(slot: int, other: int) -> int:
    heads, tails = word_at(slot) ^ word_at(other), word_at(slot + 8) ^ word_at(other + 8)
    return heads | tails | (word_at(slot + 16) ^ word_at(other + 16))


@kernel
def code_texts(
    texts: Texts,
    offsets: Ints,
    first_row: int,
    n_codes: int,
    most_codes: int,
    seed: int,
    block: Ints,
    slots: Ints,
    codes: Codes,
) -> tuple[int, int]:
    """Code the rows from `first_row`, until there are `most_codes`. Give the next row and code."""
    table, mask = word_address(slots), 8 * len(slots) - _SLOT_BYTES
    words, left = word_address(block), block[SLOT_SIZE * BLOCK_ROWS :]
    while first_row < len(codes) and n_codes < most_codes:
        count = min(BLOCK_ROWS, len(codes) - first_row)
        for index in range(count):
            head, tail, size = _words_of(texts, offsets, first_row + index, seed)
            home = _home(head, tail, size, seed, mask)
            prefetch(table + home)
            _fill_slot(words + index * _SLOT_BYTES, head, tail, size, home)
        n_left = 0
        for index in range(count):
            # Most keys are short and at home. A branch for the others would often be mispredicted.
            at = words + index * _SLOT_BYTES
            slot = table + word_at(at + 24)
            codes[np.uint64(first_row + index)] = word_at(slot + 24) & _LOW_HALF
            prefetch(slot + _SLOT_BYTES)
            left[np.uint64(n_left)] = index
            n_left += (_differences(slot, at) != 0) | (word_at(at + 16) > _SHORT + 2)
        for turn in range(n_left):
            row, at = first_row + left[turn], words + left[turn] * _SLOT_BYTES
            size, place = word_at(at + 16), word_at(at + 24)
            while True:
                slot = table + place
                found = word_at(slot + 24)
                if _differences(slot, at) == 0 and (
                    size <= _SHORT + 2 or _same_long_keys(texts, offsets, row, found >> 32)
                ):
                    break
                if word_at(slot + 16) == 0:
                    found, n_codes = row << 32 | n_codes, n_codes + 1
                    _fill_slot(slot, word_at(at), word_at(at + 8), size, found)
                    break
                place = (place + _SLOT_BYTES) & mask
            codes[np.uint64(row)] = found & _LOW_HALF
        first_row += count
    return first_row, n_codes


@kernel
def move_slots(old: Ints, seed: int, new: Ints) -> None:
    """Put the keys of a table in a larger one, which is empty."""
    table, mask = word_address(new), 8 * len(new) - _SLOT_BYTES
    for at in range(0, len(old), SLOT_SIZE):
        head, tail, size = old[at], old[at + 1], old[at + 2]
        if size:
            place = _home(head, tail, size, seed, mask)
            while word_at(table + place + 16):
                place = (place + _SLOT_BYTES) & mask
            _fill_slot(table + place, head, tail, size, old[at + 3])


@kernel
def view_offsets(views: int, validity: int, offsets: Ints) -> None:
    """Write where each of Arrow's views of text would begin, if they lay end to end."""
    offsets[0] = end = 0
    for row in range(len(offsets) - 1):
        if not is_null(validity, row):
            end += word_at(views + 16 * row) & _LOW_HALF
        offsets[np.uint64(row + 1)] = end


@kernel
def copy_views(views: int, buffers: Ints, offsets: Ints, out: int) -> None:
    """Copy the texts of some views end to end. `out` has 16 bytes to spare."""
    for row in range(len(offsets) - 1):
        view, start = views + 16 * row, offsets[np.uint64(row)]
        length, to = offsets[np.uint64(row + 1)] - start, out + start
        if length <= _INLINE:
            store_word_at(to, word_at(view + 4))
            store_word_at(to + 4, word_at(view + 8))
            continue
        place = word_at(view + 8)
        source = buffers[place & _LOW_HALF] + (place >> 32)
        for at in range(0, length - 8, 8):
            store_word_at(to + at, word_at(source + at))
        store_word_at(to + length - 8, word_at(source + length - 8))


@kernel
def leading_words(texts: Texts, offsets: Ints, words: NDArray[np.uint64]) -> None:
    """Give each text's eight bytes after those that all share, as a number that sorts alike."""
    n_shared = offsets[1] - offsets[0]
    for row in range(len(words)):
        n_shared = min(n_shared, offsets[row + 1] - offsets[row])
        for at in range(n_shared):
            if byte_at(texts.address + offsets[row] + at) != byte_at(
                texts.address + offsets[0] + at
            ):
                n_shared = at
                break
    for row in range(len(words)):
        word, start = 0, offsets[row] + n_shared
        for at in range(min(8, offsets[row + 1] - start)):
            word |= byte_at(texts.address + start + at) << 56 - 8 * at
        words[row] = word
