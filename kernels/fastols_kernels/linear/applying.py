"""Fitted values straight from the estimates, for rows that each have a different model."""

import math

import numpy as np

from fastols_kernels.compiler.jit import inline, kernel
from fastols_kernels.layout import ADDRESS, KIND, STRIDE, Columns, Flags, Floats, Ints
from fastols_kernels.linalg.reading import BLOCK_ROWS, read_column
from fastols_kernels.linear.solve import RANK, RESIDUAL_NORM, ROUNDOFF, N, Solution
from fastols_kernels.simd.bits import bits_of
from fastols_kernels.simd.memory import (
    ONES,
    address_of,
    address_of_table,
    gather_at,
    prefetch,
    store_some_at,
)
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Vector,
    first_lanes,
    is_finite,
    is_number,
    load,
    splat,
    where,
)

# Adding up the terms may lose this share of a row's noise, and no more.
_MOST_ERROR = 1e-11
_MODELS_AHEAD = 96  # neighbouring rows mostly have neighbouring models


@inline
def _gather(table: Floats, column: int, models: Ints) -> Vector:
    return gather_at(address_of_table(table) + 8 * column, 8 * table.shape[1], models)


@inline
def _prefetch_row(table: Floats, row: int) -> None:
    prefetch(address_of_table(table) + 8 * table.shape[1] * row)


@kernel
def apply_estimates(
    columns: Columns,
    target: int,
    n_targets: int,
    windows: Ints,
    solution: Solution,
    block: Floats,
    models: Ints,
    fitted: Floats,
    residuals: Floats,
    pending: Flags,
) -> None:
    """Write each row's fitted value and residual under its window's model; NaN if that is -1.

    A row stays pending if it needs the whitener: where terms cancel, or a term is aliased, or
    the fit is perfect. `block` has room for `BLOCK_ROWS` rows of each column.
    """
    last, estimates, summary = len(columns.layout) - n_targets, solution.estimates, solution.summary
    first_term, is_weighted = last - estimates.shape[1], columns.layout[0, KIND] != ONES
    for start in range(0, columns.n_rows, BLOCK_ROWS):
        count = min(BLOCK_ROWS, columns.n_rows - start)
        for column in range(0 if is_weighted else 1, last + 1):
            field = columns.layout[column + target if column == last else column]
            ahead = field[ADDRESS] + (start + BLOCK_ROWS) * field[STRIDE]
            read_column(field, start, count, 0.0, block, column * BLOCK_ROWS, ahead)
        for row in range(start, start + count):
            pending[np.uint64(row)] = False
        for at in range(0, count, LANES):
            observed = load(block, last * BLOCK_ROWS + at)
            weight = load(block, at) if is_weighted else splat(1.0)
            for lane in range(LANES):
                window = windows[np.uint64(start + min(at + lane, count - 1))]
                models[lane], block[at + lane] = max(window, 0) * n_targets + target, window
                _prefetch_row(estimates, models[lane] + _MODELS_AHEAD)
                _prefetch_row(summary, models[lane] + _MODELS_AHEAD)
            is_used = (load(block, at) >= 0.0) & is_finite(observed) & (weight > 0.0)
            is_used &= is_number(_gather(summary, RANK, models))
            value = splat(0.0) if first_term else _gather(estimates, 0, models)
            size = abs(value)
            for column in range(1, last):
                entry = load(block, column * BLOCK_ROWS + at)
                term = entry * _gather(estimates, column - first_term, models)
                value, size = value + term, size + abs(term)
                is_used &= is_number(entry)
            # A row's noise is the residual norm over the root of n times its weight.
            error = size * (ROUNDOFF / _MOST_ERROR) / _gather(summary, RESIDUAL_NORM, models)
            doubtful = bits_of(
                is_used & ~(error * error * _gather(summary, N, models) * weight < 1.0)
            )
            value, present = where(is_used, value, math.nan), first_lanes(count - at)
            store_some_at(address_of(fitted, start + at), present, value)
            store_some_at(address_of(residuals, start + at), present, observed - value)
            for lane in range(min(LANES, count - at) if doubtful else 0):
                pending[start + at + lane] = doubtful >> lane & 1
