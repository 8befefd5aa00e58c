"""Copying users' columns, of any type and stride, into float64 scratch.

Each copy subtracts a shift, turns nulls into NaN, pads with zeros, and gives the sum of
the magnitudes that it wrote. That sum is NaN if a row is null, so clean data needs no
second look.
"""

import math

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import (
    ADDRESS,
    BIT_OFFSET,
    DIVISOR,
    KIND,
    SIZE,
    STRIDE,
    VALIDITY,
    Columns,
    Floats,
    Ints,
)
from fastols_kernels.simd.memory import (
    FLOAT,
    address_of,
    bits_at,
    byte_at,
    load_at,
    numbers_at,
    prefetch,
    store_some_at,
    word_at,
)
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Vector,
    first_lanes,
    lane_of,
    load,
    product_error,
    splat,
    store,
    total,
    where,
)

BLOCK_ROWS = 256
_NULL_COUNT, _OFFSET, _BUFFERS, _CHILDREN = 8, 16, 40, 48  # bytes into an `ArrowArray`


@inline
def is_null(validity: int, bit: int) -> bool:
    """Tell whether a bitmap, which is absent if its address is 0, marks a row as null."""
    return validity != 0 and not byte_at(validity + (bit >> 3)) >> (bit & 7) & 1


@inline
def is_float64(field: Ints) -> bool:
    """Tell whether a column is float64 with no bitmap."""
    return (field[KIND] == FLOAT) & (field[SIZE] == 8) & (field[VALIDITY] == 0)


@inline
def is_plain(field: Ints) -> bool:
    """Tell whether a column is contiguous float64 with no bitmap."""
    return is_float64(field) & (field[STRIDE] == 8)


@inner
def read_column(
    field: Ints, first: int, count: int, shift: float, out: Floats, at: int, ahead: int
) -> Vector:
    """Copy `count` rows to `out[at:]`, padded to whole vectors. Prefetch from `ahead`, unless 0."""
    stride, validity = field[STRIDE], field[VALIDITY]
    address = field[ADDRESS] + first * stride
    size = splat(0.0)
    done = 0
    if is_plain(field):
        done = count & -LANES
        for vector in range(done // LANES):
            value = load_at(address + vector * LANES * 8) - shift
            if ahead:
                prefetch(ahead + vector * LANES * 8)
            store(out, at + vector * LANES, value)
            size += abs(value)
    # Shifting before rounding keeps every digit of a 64-bit integer or timestamp.
    divisor = float(field[DIVISOR])
    shift_high, shift_low = splat(shift * divisor), product_error(shift, divisor)
    item_size, kind, bit = field[SIZE], field[KIND], field[BIT_OFFSET] + first
    while done < count:
        if ahead:
            prefetch(ahead + done * item_size)
        present = first_lanes(count - done)
        high, low = numbers_at(address + done * stride, stride, item_size, kind, present)
        value = (high - shift_high) + (low - shift_low)
        if divisor != 1.0:
            value /= divisor
        if validity:
            value = where(bits_at(validity, bit + done, min(count - done, LANES)), value, math.nan)
        value = where(present, value, 0.0)
        store(out, at + done, value)
        size += abs(value)
        done += LANES
    return size


@kernel
def copy_columns(
    columns: Columns, shifts: Floats, block: Floats, out: Floats, first: int, sizes: Floats
) -> None:
    """Copy each column to its row of `out`, from place `first`, and add up its magnitudes."""
    for start in range(0, columns.n_rows, BLOCK_ROWS):
        count = min(BLOCK_ROWS, columns.n_rows - start)
        for column in range(len(shifts)):
            size = read_column(columns.layout[column], start, count, shifts[column], block, 0, 0)
            sizes[column] += lane_of(total(size), 0)
            for at in range(0, count, LANES):
                address = address_of(out[column], first + start + at)
                store_some_at(address, first_lanes(count - at), load(block, at))


@kernel
def locate_children(parent: int, layout: Ints) -> None:
    """Fill in the addresses of the primitive children of an `ArrowArray`, given their sizes."""
    for column in range(len(layout)):
        child = word_at(word_at(parent + _CHILDREN) + 8 * column)
        offset, buffers = word_at(child + _OFFSET), word_at(child + _BUFFERS)
        layout[column, ADDRESS] = word_at(buffers + 8) + offset * layout[column, SIZE]
        layout[column, VALIDITY] = word_at(buffers) if word_at(child + _NULL_COUNT) else 0
        layout[column, BIT_OFFSET] = offset
