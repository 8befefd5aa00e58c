"""Telling a perfect fit from one whose residuals were swamped by the rounding of a huge row.

Both have a residual norm that is tiny beside the target. But if some of a model's rows have a clear
residual on their own, no fit to all of them is perfect. A state records that as a negative sign on
its last entry, which leaves R'R as it was.
"""

from fastols_kernels.compiler.jit import inline, kernel
from fastols_kernels.layout import SHIFT, Floats, Ints
from fastols_kernels.linalg.packs import factor_row, fetch
from fastols_kernels.simd.vectors import Vector, lane_of, splat

# Residual norms, as shares of the target's size. Rounding cannot bridge the gap between them.
TINY_RESIDUAL, CLEAR_RESIDUAL = 1e-12, 1e-9
LEAST_MARK = 1e-30  # the share that stands for a residual of zero, which cannot be negative


@inline
def target_size(state: Floats, n_columns: int, width: int) -> Vector:
    """Bound the target's norm from above, whether or not it is shifted."""
    last, size = n_columns - 1, splat(0.0)
    for row in range(n_columns):
        size += abs(fetch(state, factor_row(row, n_columns) + last, width))
    return size + abs(
        fetch(state, factor_row(0, n_columns), width) * fetch(state, SHIFT + last, width)
    )


@kernel
def measure_targets(states: Floats, rows: Ints, n_columns: int, sizes: Floats) -> None:
    """Give the size of some states' targets, or 0 for one that is constant."""
    for index in range(len(rows)):
        state = states[rows[index]]
        spread = 0.0
        for row in range(1, n_columns):
            spread += abs(state[factor_row(row, n_columns) + n_columns - 1])
        size = lane_of(target_size(state, n_columns, 1), 0)
        sizes[index] = size if spread > 0.0 else 0.0
