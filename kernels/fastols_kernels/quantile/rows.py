"""The rows that the simplex method works on, and the sums that it takes over them.

A table of rows is stored a vector of rows at a time, with that vector's columns side by side.
"""

from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import Columns, Floats, aligned, round_up
from fastols_kernels.linalg.reading import BLOCK_ROWS
from fastols_kernels.quantile.frames import Frame, Model, read_block, weight_scale
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Vector,
    exact_sum,
    first_lanes,
    lane_of,
    load,
    multiply_add,
    registers,
    splat,
    sqrt,
    store,
    total,
    totals,
    where,
)

_TIED = 2.0**-50  # a residual is rounding if it is this share of the terms that cancelled in it


class Rows(NamedTuple):
    """Two tables, and arrays with a number for each row. A row with no weight is all zeros."""

    values: Floats  # the scaled terms and target
    coordinates: Floats
    weights: Floats
    lengths: Floats  # of the coordinates
    residuals: Floats
    pulls: Floats  # the slope of each row's loss, or any other multiplier of its coordinates


def row_sizes(n_columns: int, capacity: int) -> list[int]:
    """Count the numbers in each array of `Rows`."""
    capacity = round_up(capacity)
    return [capacity * n_columns, capacity * (n_columns - 1), *[capacity] * 4]


def new_rows(n_columns: int, capacity: int = BLOCK_ROWS) -> Rows:
    """Allocate room for some rows. Pages that no row reaches take no memory."""
    return Rows(*aligned(*row_sizes(n_columns, capacity)))


@inline
def entry_of(row: int, width: int) -> int:
    """Give where a row's first column lies in a table. Its others follow at steps of `LANES`."""
    return (row & -LANES) * width + (row & (LANES - 1))


@inner
def _whiten(rows: Rows, first: int, stop: int, rank: int, frame: Frame) -> None:
    for at in range(first, stop, LANES):
        squares = splat(0.0)
        for column in range(rank):
            coordinate = splat(0.0)
            for place in range(column + 1):
                value = load(rows.values, at * (rank + 1) + place * LANES)
                entry = frame.whitener[place * frame.stride + column]
                coordinate = multiply_add(value, entry, coordinate)
            store(rows.coordinates, at * rank + column * LANES, coordinate)
            squares = multiply_add(coordinate, coordinate, squares)
        store(rows.lengths, at, sqrt(squares))


@inner
def append_rows(
    columns: Columns, model: Model, frame: Frame, first: int, count: int, rows: Rows, n_rows: int
) -> int:
    """Add up to a block of the model's rows, and give the new count, which is whole vectors."""
    rank = model.rank
    read_block(columns, model, frame, first, count)
    for at in range(0, count, LANES):
        weight = load(frame.block, (rank + 1) * BLOCK_ROWS + at) * weight_scale(frame, rank)
        store(rows.weights, n_rows + at, weight)
        store(rows.residuals, n_rows + at, 0.0)
        for place in range(rank + 1):
            value = load(frame.block, place * BLOCK_ROWS + at) * frame.scales[place]
            entry = (n_rows + at) * (rank + 1) + place * LANES
            store(rows.values, entry, where(weight > 0.0, value, 0.0))
    stop = n_rows + (count + LANES - 1 & -LANES)
    _whiten(rows, n_rows, stop, rank, frame)
    return stop


@inner
def copy_row(source: Rows, row: int, rank: int, rows: Rows, to: int) -> None:
    """Copy a row to the end of some others, and keep the rest of its vector clear."""
    if to % LANES == 0:
        for place in range(rank + 1):
            store(rows.values, to * (rank + 1) + place * LANES, 0.0)
        for place in range(rank):
            store(rows.coordinates, to * rank + place * LANES, 0.0)
        store(rows.weights, to, 0.0)
        store(rows.lengths, to, 0.0)
        store(rows.residuals, to, 0.0)
    for offset in range(0, (rank + 1) * LANES, LANES):
        rows.values[entry_of(to, rank + 1) + offset] = source.values[
            entry_of(row, rank + 1) + offset
        ]
    for offset in range(0, rank * LANES, LANES):
        rows.coordinates[entry_of(to, rank) + offset] = source.coordinates[
            entry_of(row, rank) + offset
        ]
    rows.weights[to], rows.lengths[to] = source.weights[row], source.lengths[row]


@inline
def residuals_at(rows: Rows, at: int, rank: int, estimates: Floats) -> tuple[Vector, Vector]:
    """Give a vector of residuals, which are zero if rounding explains them, and that rounding."""
    residual = load(rows.values, at * (rank + 1) + rank * LANES)
    size = abs(residual)
    for place in range(rank):
        value = load(rows.values, at * (rank + 1) + place * LANES)
        residual = multiply_add(value, -estimates[place], residual)
        size = multiply_add(abs(value), abs(estimates[place]), size)
    return where(abs(residual) > _TIED * size, residual, 0.0), _TIED * size


@inline
def pull_of(residual: Vector, weight: Vector, q: float) -> Vector:
    """Give the slope of the check loss, w (q - [r < 0]), and 0 for a row on the plane."""
    return weight * where(residual > 0.0, q, where(residual < 0.0, q - 1.0, 0.0))


@inner
def total_pull(rows: Rows, n_rows: int) -> float:
    """Bound the length of the pulls' sum, to which its rounding is proportional."""
    size = splat(0.0)
    for at in range(0, n_rows, LANES):
        size = multiply_add(abs(load(rows.pulls, at)), load(rows.lengths, at), size)
    return lane_of(total(size), 0)


@inner
def add_pulls(rows: Rows, n_rows: int, rank: int, sums: Floats, at: int, carry: int) -> None:
    """Add up the coordinates times their pulls, into `sums[at:]`.

    What rounding takes from the sums goes to `sums[carry:]`. Sorted rows would let it pile up.
    """
    for first in range(0, n_rows, BLOCK_ROWS):
        for left in range(0, rank, LANES):
            parts = registers()
            for row in range(first, min(first + BLOCK_ROWS, n_rows), LANES):
                pull = load(rows.pulls, row)
                for index in range(LANES):
                    if left + index < rank:
                        value = load(rows.coordinates, row * rank + (left + index) * LANES)
                        parts[index] = multiply_add(pull, value, parts[index])
            rounded, lost = exact_sum(load(sums, at + left), totals(parts, 0))
            store(sums, at + left, rounded)
            store(sums, carry + left, load(sums, carry + left) + lost)


@inner
def multiply_rows(rows: Rows, n_rows: int, rank: int, direction: Floats, products: Floats) -> None:
    """Multiply each row's coordinates by a direction."""
    for first in range(0, n_rows, BLOCK_ROWS):
        for left in range(0, rank, LANES):
            entries, is_later = registers(), first_lanes(LANES if left else 0)
            for index in range(LANES):
                entries[index] = splat(direction[left + index])
            for row in range(first, min(first + BLOCK_ROWS, n_rows), LANES):
                product = where(is_later, load(products, row), 0.0)
                for index in range(LANES):
                    if left + index < rank:
                        value = load(rows.coordinates, row * rank + (left + index) * LANES)
                        product = multiply_add(entries[index], value, product)
                store(products, row, product)
