"""The layout of what kernels exchange with their callers.

A model has `n_columns` columns: ones, its predictors, and its target, in that order.
Its *state* is one row of float64:

    counts   the rows used, the rows dropped, the sum of the weights and of their logarithms
    shift    for each column but the ones, the value that was subtracted from it
    factor   the upper triangle R, row by row, where R'R = Z'WZ and Z is the shifted columns

A NaN in the factor means that the model met an infinity. A NaN in the shift marks a column of
zeros that selection left out of the model. A negative last entry marks rows that are known to have
residuals, however small these are beside the target.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastols_kernels.simd.primitives import LANES

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

N_ROWS, N_DROPPED, WEIGHT_SUM, LOG_WEIGHT_SUM = range(4)
N_COUNTS = 4
SHIFT = N_COUNTS - 1  # the shift of column c is at SHIFT + c

# Fields of a row of `Columns.layout`.
ADDRESS = 0
STRIDE = 1  # bytes from one row to the next
SIZE = 2  # bytes in an item
KIND = 3  # one of the kinds in `memory`
VALIDITY = 4  # address of a bitmap whose clear bits are nulls, or 0
BIT_OFFSET = 5
DIVISOR = 6  # items are divided by this, to turn nanoseconds into seconds, say
ADJACENT = 7  # float64 columns that lie side by side in each row, from this one on
POSITION = 8  # how many such columns come before this one
N_FIELDS = 9


class Columns(NamedTuple):
    """Where the rows at hand lie in memory: the weights, the predictors, then every target."""

    layout: Ints
    n_rows: int


class Segments(NamedTuple):
    """Runs of rows that each belong to one group, and the targets to work on.

    The results for segment `i` and target `t` belong in row `slots[i] * n_targets + t`.
    """

    starts: Ints
    stops: Ints
    slots: Ints
    first_target: int
    stop_target: int
    n_targets: int


def state_size(n_columns: int) -> int:
    """Count the numbers in one state."""
    return SHIFT + n_columns + n_columns * (n_columns + 1) // 2


def round_up(count: int, multiple: int = LANES) -> int:
    """Round a count up to a multiple."""
    return -(-count // multiple) * multiple


def aligned(*sizes: int) -> list[Floats]:
    """Allocate zeroed scratch arrays that each start on a cache line."""
    padded = [-(-size // 8) * 8 for size in sizes]
    block = np.zeros(sum(padded) + 8)
    at = -block.ctypes.data // 8 % 8
    arrays = []
    for size in padded:
        arrays.append(block[at : at + size])
        at += size
    return arrays
