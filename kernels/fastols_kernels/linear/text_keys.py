"""Numbering and ordering text keys, which are read in Arrow's own buffers.

A hash table of many keys outgrows the cache, so a block of rows is hashed first, and what it
will look at is prefetched. Codes follow the keys' first rows, so the hash never shows in them.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import Ints
from fastols_kernels.linear.regroup import Codes
from fastols_kernels.simd.memory import byte_at, prefetch, word_at

BLOCK_ROWS = 64
# What is kept of each distinct key. Its first and last eight bytes are all of a short one.
HEAD, TAIL, LENGTH, START = range(4)
ENTRY_SIZE = 4
_NULL_LENGTH = -1
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_CODE_BITS = 2**32 - 1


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


@inner
def _same_middles(first: int, second: int, length: int) -> bool:
    differences = 0
    for at in range(8, length - 8, 8):
        differences |= word_at(first + at) ^ word_at(second + at)
    return differences == 0


@inline
def _home(tag: int, mask: int) -> int:
    return (tag >> 32) & mask


@kernel
def code_texts(
    texts: Texts,
    offsets: Ints,
    first_row: int,
    n_codes: int,
    seed: int,
    block: Ints,
    slots: Ints,
    entries: Ints,
    codes: Codes,
) -> tuple[int, int]:
    """Code the rows from `first_row`, until `entries` is nearly full. Give the next row and code.

    A slot is 0 if it is free, or else the upper half of a key's hash above its code plus 1.
    """
    mask, n_rows = len(slots) - 1, len(codes)
    slots_at, entries_at = np.int64(slots.ctypes.data), np.int64(entries.ctypes.data)
    while first_row < n_rows and (n_codes + BLOCK_ROWS) * ENTRY_SIZE <= len(entries):
        count = min(BLOCK_ROWS, n_rows - first_row)
        for index in range(count):
            row = np.uint64(first_row + index)
            start: Any = np.int64(offsets[row])
            length, head, tail, hashed = offsets[row + np.uint64(1)] - start, 0, 0, seed
            bit = texts.bit_offset + first_row + index
            if texts.validity and not byte_at(texts.validity + (bit >> 3)) >> (bit & 7) & 1:
                length = _NULL_LENGTH
            elif length < 8:
                head = _short_word(texts, start, length)
            else:
                address = texts.address + start
                head, tail = word_at(address), word_at(address + length - 8)
                for at in range(8, length - 8, 8):
                    hashed = _mix(hashed, word_at(address + at))
            tag = _mix(_mix(_mix(hashed, head), tail), length) & ~_CODE_BITS
            prefetch(slots_at + 8 * _home(tag, mask))
            at = 4 * index
            block[at], block[at + 1], block[at + 2], block[at + 3] = head, tail, length, tag
        for index in range(count):
            slot = slots[np.uint64(_home(block[4 * index + 3], mask))]
            prefetch(entries_at + 8 * ENTRY_SIZE * ((slot & _CODE_BITS) - 1))
        for index in range(count):
            at = 4 * index
            head, tail, length, tag = block[at], block[at + 1], block[at + 2], block[at + 3]
            place = _home(tag, mask)
            while True:
                slot = slots[np.uint64(place)]
                code = (slot & _CODE_BITS) - 1
                if slot == 0:
                    code, n_codes = n_codes, n_codes + 1
                    slots[place], entry = tag | n_codes, entries[code * ENTRY_SIZE :]
                    entry[HEAD], entry[TAIL], entry[LENGTH] = head, tail, length
                    entry[START] = offsets[first_row + index]
                    break
                known = entries_at + 8 * ENTRY_SIZE * code
                if (
                    slot & ~_CODE_BITS == tag
                    and word_at(known + 8 * HEAD) == head
                    and word_at(known + 8 * TAIL) == tail
                    and word_at(known + 8 * LENGTH) == length
                    and (
                        length <= 16
                        or _same_middles(
                            texts.address + word_at(known + 8 * START),
                            texts.address + offsets[first_row + index],
                            length,
                        )
                    )
                ):
                    break
                place = (place + 1) & mask
            codes[np.uint64(first_row + index)] = code
        first_row += count
    return first_row, n_codes


@kernel
def move_slots(old: Ints, new: Ints) -> None:
    """Put the slots of a table in a larger one, which is empty."""
    mask = len(new) - 1
    for slot in old:
        if slot:
            place = _home(slot, mask)
            while new[place]:
                place = (place + 1) & mask
            new[place] = slot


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
