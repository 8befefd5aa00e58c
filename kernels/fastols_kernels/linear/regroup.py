"""A counting sort that brings scattered rows together by group.

The sorted rows are written row by row, each padded to whole cache lines and streamed past
the cache, so a write to a random place waits for no read. Every item takes eight bytes:
int64 columns stay integers, and the rest become float64.
"""

import numpy as np
from numpy.typing import NDArray

from fastols_kernels.compiler.jit import inner, kernel
from fastols_kernels.layout import (
    ADDRESS,
    BIT_OFFSET,
    KIND,
    SIZE,
    STRIDE,
    VALIDITY,
    Columns,
    Floats,
    Ints,
)
from fastols_kernels.linalg.reading import is_null, read_column
from fastols_kernels.simd.bits import lowest_bit
from fastols_kernels.simd.memory import (
    NULL_TICKS,
    SIGNED,
    TICKS,
    address_of,
    address_of_table,
    fence,
    store_word_at,
    stream_to,
    word_at,
)
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import load, registers, store, transpose

Codes = NDArray[np.int32]

BLOCK_ROWS = 64
RUN_BLOCK_ROWS = 2**10
_ROWS_AHEAD = 4 * BLOCK_ROWS


def stays_integer(layout: Ints) -> NDArray[np.bool_]:
    """Tell which columns the sort copies as int64, with the lowest value for null."""
    kinds = layout[:, KIND]
    return ((kinds == SIGNED) | (kinds == TICKS)) & (layout[:, SIZE] == 8)


@kernel
def tally(codes: Codes, tallies: Codes) -> None:
    """Count each code's rows in `tallies[code, 0]`, and note its last row in `tallies[code, 1]`."""
    for row in range(len(codes)):
        code = np.uint32(codes[row])
        tallies[code, 0] += 1
        tallies[code, 1] = row


@inner
def _copy_words(field: Ints, first: int, count: int, out: Floats, at: int) -> None:
    for row in range(count):
        word = word_at(field[ADDRESS] + (first + row) * field[STRIDE])
        if field[KIND] == SIGNED:
            word = max(word, NULL_TICKS + 1)
        if is_null(field[VALIDITY], field[BIT_OFFSET] + first + row):
            word = NULL_TICKS
        store_word_at(address_of(out, at + row), word)


@kernel
def scatter(
    columns: Columns,
    integers: NDArray[np.bool_],
    codes: Codes,
    cursors: Codes,
    by_column: Floats,
    by_row: Floats,
    out: Floats,
) -> None:
    """Copy each row to row `cursors[code]` of `out`, and advance that cursor.

    Each code is replaced by its row's new place.
    """
    row_size, base = out.shape[1], address_of_table(out)
    for first in range(0, columns.n_rows, BLOCK_ROWS):
        count = min(BLOCK_ROWS, columns.n_rows - first)
        for row in range(count):
            code = np.uint32(codes[first + row])
            codes[first + row] = cursors[code]
            cursors[code] += 1
        for left in range(0, len(integers), LANES):
            for index in range(min(LANES, len(integers) - left)):
                field = columns.layout[left + index]
                ahead = field[ADDRESS] + (first + _ROWS_AHEAD) * field[STRIDE]
                if integers[left + index]:
                    _copy_words(field, first, count, by_column, index * BLOCK_ROWS)
                else:
                    read_column(field, first, count, 0.0, by_column, index * BLOCK_ROWS, ahead)
            for top in range(0, count, LANES):
                block = registers()
                for index in range(LANES):
                    block[index] = load(by_column, index * BLOCK_ROWS + top)
                transpose(block)
                for row in range(LANES):
                    store(by_row, (top + row) * row_size + left, block[row])
        for row in range(count):
            for part in range(row_size // LANES):
                at = part * LANES
                stream_to(
                    base + (codes[first + row] * row_size + at) * 8,
                    load(by_row, row * row_size + at),
                )
    fence()


@kernel
def place_by_code(codes: Ints, cursors: Ints, places: Ints) -> None:
    """Give each row the place where its code's cursor points, and advance that cursor."""
    for row in range(len(codes)):
        code = np.uint64(codes[row])
        places[row] = cursors[code]
        cursors[code] += 1


@kernel
def find_runs(
    values: NDArray[np.integer], starts: Ints, heads: NDArray[np.integer]
) -> tuple[np.int64, bool]:
    """Write each run's first row and its value. Count the runs, and tell whether they rise.

    The count is 0 if `starts` might be too short.
    """
    starts[0], count = 0, np.uint64(1)
    for first in range(1, len(values), RUN_BLOCK_ROWS):
        if np.int64(count) + RUN_BLOCK_ROWS >= len(starts):
            return np.int64(0), False
        for start in range(first, min(first + RUN_BLOCK_ROWS, len(values)), 64):
            changes = np.int64(0)  # a bit for each row, which are found a vector at a time
            for bit in range(min(64, len(values) - start)):
                row = np.uint64(start + bit)
                changes |= np.int64(values[row] != values[row - np.uint64(1)]) << bit
            while changes:
                starts[count] = start + lowest_bit(changes)
                count += np.uint64(1)
                changes &= changes - 1
    is_rising, heads[0] = True, values[0]
    for run in range(1, np.int64(count)):
        heads[run] = values[starts[run]]
        is_rising &= heads[run] > heads[run - 1]
    starts[count] = len(values)
    return np.int64(count), is_rising
