"""Arithmetic on rows of scores, which the clustered and the Newey-West meats share.

A row of `scores` holds one row's `size` scores and then its count, padded to whole vectors.
A dropped row is all zeros. Sums of scores, and the rows of a meat while it is summed, are
padded alike.
"""

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import Floats
from fastols_kernels.simd.memory import address_of, store_some_at
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import first_lanes, load, multiply_add, registers, store

CACHED_ROWS = 128  # few enough to stay in the cache while they are read several times


@inline
def add_multiple(times: float, vector: Floats, row_size: int, out: Floats, at: int) -> None:
    """Add a multiple of a padded row to `out[at:]`."""
    # Most rows are one vector, which is not worth entering a loop for.
    store(out, at, multiply_add(times, load(vector, 0), load(out, at)))
    for part in range(1, row_size // LANES):
        place = at + part * LANES
        store(out, place, multiply_add(times, load(vector, part * LANES), load(out, place)))


@inline
def add_outer(times: float, vector: Floats, size: int, row_size: int, meat: Floats) -> None:
    """Add a multiple of one row's outer product to a padded meat."""
    for row in range(size):
        add_multiple(times * vector[row], vector, row_size, meat, row * row_size)


@inner
def add_outers(rows: Floats, start: int, stop: int, size: int, meat: Floats) -> None:
    """Add the outer products of a few rows to a padded meat, a block of registers at a time."""
    row_size = rows.shape[1]
    for top in range(0, size, LANES):
        for left in range(0, size, LANES):
            sums = registers()
            for row in range(start, stop):
                vector = load(rows[row], left)
                for index in range(LANES):
                    sums[index] = multiply_add(rows[row, top + index], vector, sums[index])
            for index in range(LANES):
                if top + index < size:
                    at = (top + index) * row_size + left
                    store(meat, at, load(meat, at) + sums[index])


@inline
def clear(values: Floats, count: int) -> None:
    """Zero a whole number of vectors."""
    store(values, 0, 0.0)
    for part in range(1, count // LANES):
        store(values, part * LANES, 0.0)


@inner
def move_meat(factor: float, padded: Floats, size: int, row_size: int, meat: Floats) -> None:
    """Write a multiple of a padded meat without its padding, and clear it for the next model."""
    for row in range(size):
        for left in range(0, size, LANES):
            at, address = row * row_size + left, address_of(meat, row * size + left)
            store_some_at(address, first_lanes(size - left), factor * load(padded, at))
            store(padded, at, 0.0)
