"""How much of each window is left under a half-life.

With f for what a row's weight is multiplied by, that is Σ f and Σ f² over the usable rows. These
only set degrees of freedom, so a difference of running sums is accurate enough.
"""

import math

import numpy as np

from fastols_kernels.compiler.jit import inline, kernel
from fastols_kernels.layout import KIND, Columns, Floats, Ints
from fastols_kernels.linalg.reading import BLOCK_ROWS, read_column
from fastols_kernels.linear.sliding import Windows
from fastols_kernels.simd.memory import ONES


@inline
def _left(windows: Windows, row: int, later: int) -> float:
    """Give the share of a row's weight that is left at a later row."""
    return math.exp(np.uint64(windows.clock[later] - windows.clock[row]) * -windows.rate)


@kernel
def sum_fading(
    columns: Columns,
    windows: Windows,
    starts: Ints,
    stops: Ints,
    block: Floats,
    running: Floats,
    fading: Floats,
) -> None:
    """Write the two sums for some spans of rows, each within its last row's window.

    `columns` has one target. `running` has a row for each row: the sums before it, and whether it
    is usable.
    """
    for top in range(0, columns.n_rows, BLOCK_ROWS):
        count = min(BLOCK_ROWS, columns.n_rows - top)
        for row in range(count):
            running[top + row, 2] = 1.0
        for column in range(1 if columns.layout[0, KIND] == ONES else 0, len(columns.layout)):
            read_column(columns.layout[column], top, count, 0.0, block, 0, 0)
            for row in range(count):
                if math.isnan(block[row]) or (column == 0 and block[row] <= 0.0):
                    running[top + row, 2] = 0.0
    sums, squares = 0.0, 0.0
    for row in range(columns.n_rows):
        left = _left(windows, row - 1, row) if windows.starts[row] < row else 0.0
        running[row, 0], running[row, 1] = sums * left, squares * left * left
        sums, squares = running[row, 0] + running[row, 2], running[row, 1] + running[row, 2]
    for span in range(len(starts)):
        first, last = starts[span], stops[span] - 1
        fading[span, 0] = fading[span, 1] = 0.0
        if first <= last:
            left = _left(windows, first, last)
            fading[span, 0] = running[last, 0] + running[last, 2] - running[first, 0] * left
            fading[span, 1] = running[last, 1] + running[last, 2] - running[first, 1] * left * left
