"""Householder reflections on stacks of tiny matrices, which stop after the leading columns.

A stack is shaped (rows, columns, matrices), so each lane holds one matrix and NumPy can multiply
them all by a shared matrix at once. The count of matrices is a multiple of `LANES`.
"""

from fastols_kernels.compiler.jit import kernel
from fastols_kernels.layout import Floats
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import load, multiply_add, splat, sqrt, store, where

_LEAST_SQUARE = 1e-280


@kernel
def fold_stacks(top: Floats, rows: Floats, n_columns: int, count: int) -> None:
    """Reflect each matrix [top; rows] until `rows` is zero below the leading triangle of `top`.

    Both stacks are flat, and are changed in place. The triangle's diagonal must not be negative,
    and stays so. The leading columns of `rows` are left holding scratch.
    """
    pitch = n_columns * count
    n_pivots, n_rows = len(top) // pitch, len(rows) // pitch
    for first in range(0, count, LANES):
        for pivot in range(n_pivots):
            leading = pivot * count + first
            diagonal = load(top, pivot * pitch + leading)
            squares = diagonal * diagonal
            for row in range(n_rows):
                entry = load(rows, row * pitch + leading)
                squares = multiply_add(entry, entry, squares)
            is_turned, norm = squares > _LEAST_SQUARE, sqrt(squares)
            head = diagonal + norm
            factor = where(is_turned, 1.0 / (norm * head), 0.0)
            store(top, pivot * pitch + leading, where(is_turned, norm, diagonal))
            for column in range(pivot + 1, n_columns):
                at = column * count + first
                upper, product = load(top, pivot * pitch + at), splat(0.0)
                for row in range(n_rows):
                    entry = load(rows, row * pitch + leading)
                    product = multiply_add(entry, load(rows, row * pitch + at), product)
                multiple = multiply_add(head, upper, product) * factor
                store(top, pivot * pitch + at, where(is_turned, multiple * head - upper, upper))
                for row in range(n_rows):
                    entry = load(rows, row * pitch + leading)
                    lower = load(rows, row * pitch + at)
                    store(rows, row * pitch + at, multiply_add(-multiple, entry, lower))
