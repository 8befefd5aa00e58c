"""Passes over rows that have a level of each absorbed effect.

`codes` has a row for each effect, and the levels of all the effects are numbered together. A
*table* has a value for each level and column. It is shaped (panels, levels * LANES): a panel holds
LANES columns, so one vector serves a level. Estimates come in layers, which are subtracted in turn,
so that a later one can hold the digits that an earlier one lacks.
"""

import math

import numpy as np

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import KIND, Columns, Flags, Floats, Ints
from fastols_kernels.linalg.reading import read_column
from fastols_kernels.linear.regroup import Codes
from fastols_kernels.simd.memory import ONES, address_of, store_some_at
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Vector,
    first_lanes,
    is_number,
    lane_of,
    load,
    multiply_add,
    registers,
    splat,
    store,
    total,
    transpose,
    where,
)

BLOCK_ROWS = 256


@inline
def add_to(table: Floats, level: int, factor: Vector, value: Vector) -> None:
    """Add a multiple of a vector to a level's."""
    store(table, level * LANES, multiply_add(factor, value, load(table, level * LANES)))


@inner
def _read_block(columns: Columns, shifts: Floats, start: int, count: int, block: Floats) -> bool:
    """Copy the weights and each column to a row of `block`, and tell whether any has a null."""
    sizes = splat(0.0)
    if columns.layout[0, KIND] == ONES:
        for at in range(0, count, LANES):
            store(block, at, splat(1.0))
    else:
        sizes = read_column(columns.layout[0], start, count, 0.0, block, 0, 0)
    for column in range(1, len(columns.layout)):
        at = column * BLOCK_ROWS
        sizes += read_column(columns.layout[column], start, count, shifts[column], block, at, 0)
    return math.isnan(lane_of(total(sizes), 0))


@inner
def _drop_nulls(n_columns: int, count: int, block: Floats) -> None:
    """Clear the weight of each row that has a null in one of the first columns."""
    for column in range(n_columns):
        for at in range(0, count, LANES):
            is_known = is_number(load(block, column * BLOCK_ROWS + at))
            store(block, at, where(is_known, load(block, at), 0.0))


@kernel
def mark_usable(
    columns: Columns,
    shifts: Floats,
    n_targets: int,
    block: Floats,
    is_usable: Flags,
    weights: Floats,
) -> bool:
    """Mark the rows that the first target can use, and tell whether all targets can use the same.

    The weights are copied too, unless `weights` is empty.
    """
    first_target, is_alike = len(columns.layout) - n_targets, True
    for start in range(0, columns.n_rows, BLOCK_ROWS):
        count = min(BLOCK_ROWS, columns.n_rows - start)
        if _read_block(columns, shifts, start, count, block):
            _drop_nulls(first_target, count, block)
            for target in range(first_target + 1, len(columns.layout)):
                for row in range(count):
                    is_null = math.isnan(block[target * BLOCK_ROWS + row])
                    is_first_null = math.isnan(block[first_target * BLOCK_ROWS + row])
                    is_alike &= is_null == is_first_null or block[row] == 0
            _drop_nulls(first_target + 1, count, block)
        marks, copies = is_usable[start:], weights[start:]
        for row in range(count):
            marks[row] = block[row] > 0
        for row in range(count if len(weights) else 0):
            copies[row] = block[row]
    return is_alike


@inner
def _to_rows(panel: int, count: int, block: Floats, by_row: Floats) -> None:
    vectors = registers()
    for at in range(0, count, LANES):
        for lane in range(LANES):
            vectors[lane] = load(block, (1 + panel * LANES + lane) * BLOCK_ROWS + at)
        transpose(vectors)
        for lane in range(LANES):
            store(by_row, (at + lane) * LANES, vectors[lane])


@inner
def _subtract(table: Floats, codes: Codes, count: int, by_row: Floats) -> None:
    for row in range(count):
        store(by_row, row * LANES, load(by_row, row * LANES) - load(table, codes[row] * LANES))


@inner
def _residual_rows(
    layers: Floats, codes: Codes, panel: int, start: int, count: int, block: Floats, by_row: Floats
) -> None:
    _to_rows(panel, count, block, by_row)
    for layer in range(len(layers)):
        for effect in range(len(codes)):
            _subtract(layers[layer, panel], codes[effect, start:], count, by_row)


@inner
def _add_rows(
    by_row: Floats, weights: Floats, codes: Codes, base: int, count: int, sums: Floats
) -> None:
    for row in range(count):
        if weights[row] > 0:
            add_to(sums, codes[row] + base, weights[row], load(by_row, row * LANES))


@inner
def _add_sizes(
    by_row: Floats,
    weights: Floats,
    codes: Codes,
    groups: Codes,
    base: int,
    count: int,
    sums: Floats,
) -> None:
    row = 0
    while row < count:  # a run of one group is added up in a register
        group, size = groups[codes[row]], splat(0.0)
        while row < count and groups[codes[row]] == group:
            if weights[row] > 0:
                size = multiply_add(weights[row], abs(load(by_row, row * LANES)), size)
            row += 1
        add_to(sums, group + base, 1.0, size)


@kernel
def sum_by_level(
    columns: Columns,
    shifts: Floats,
    codes: Codes,
    layers: Floats,
    is_kept: Flags,
    groups: Codes,
    bases: Ints,
    block: Floats,
    by_row: Floats,
    sums: Floats,
) -> None:
    """Add each row, less its estimates, to its levels' sums, and its magnitude to its group's.

    A level's place in `sums` is its code plus its effect's base. The last base is the groups'.
    `is_kept` marks the levels that are not dropped, and is empty if none is.
    """
    for start in range(0, columns.n_rows, BLOCK_ROWS):
        count = min(BLOCK_ROWS, columns.n_rows - start)
        if _read_block(columns, shifts, start, count, block):
            _drop_nulls(len(columns.layout), count, block)
        for effect in range(len(codes) if len(is_kept) else 0):
            for row in range(count):
                if not is_kept[np.uint32(codes[effect, start + row])]:
                    block[row] = 0
        for panel in range(len(sums)):
            _residual_rows(layers, codes, panel, start, count, block, by_row)
            for effect in range(len(codes)):
                _add_rows(by_row, block, codes[effect, start:], bases[effect], count, sums[panel])
            _add_sizes(by_row, block, codes[0, start:], groups, bases[-1], count, sums[panel])


@kernel
def subtract_estimates(
    columns: Columns,
    shifts: Floats,
    codes: Codes,
    layers: Floats,
    block: Floats,
    by_row: Floats,
    out: Floats,
) -> None:
    """Write each column but the weights, less its estimates, to its row of `out`."""
    vectors = registers()
    for start in range(0, columns.n_rows, BLOCK_ROWS):
        count = min(BLOCK_ROWS, columns.n_rows - start)
        _read_block(columns, shifts, start, count, block)
        for panel in range(layers.shape[1]):
            _residual_rows(layers, codes, panel, start, count, block, by_row)
            for at in range(0, count, LANES):
                for lane in range(LANES):
                    vectors[lane] = load(by_row, (at + lane) * LANES)
                transpose(vectors)
                for lane in range(LANES):
                    if panel * LANES + lane < len(out):
                        address = address_of(out[panel * LANES + lane], start + at)
                        store_some_at(address, first_lanes(count - at), vectors[lane])
