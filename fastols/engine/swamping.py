"""Marks the states that look like perfect fits only because of a few huge or heavy rows.

Such a state's small rows are fitted again on their own. If they have a clear residual, it is marked
as `fastols_kernels.linear.swamping` describes.
"""

from collections.abc import Callable

import numpy as np

from fastols.engine.buffers import bounds_of, numpy_fields
from fastols.engine.solving import solve
from fastols_kernels.layout import (
    ADDRESS,
    BIT_OFFSET,
    KIND,
    LOG_WEIGHT_SUM,
    N_COUNTS,
    N_ROWS,
    STRIDE,
    WEIGHT_SUM,
    Columns,
    Flags,
    Floats,
    Ints,
    aligned,
)
from fastols_kernels.linalg.reading import BLOCK_ROWS, copy_columns
from fastols_kernels.linear.solve import RANK, RESIDUAL_NORM, Settings
from fastols_kernels.linear.swamping import (
    CLEAR_RESIDUAL,
    LEAST_MARK,
    TINY_RESIDUAL,
    measure_targets,
)
from fastols_kernels.simd.memory import ONES

# Gives the states of some runs of rows, from their starts and stops.
Factoriser = Callable[[Columns, Ints, Ints], Floats]

_SMALL_ROW = 1e-5  # of the target's root mean square
_SINGLE_ROUNDING = 1e-6  # a few times the rounding of float32
_UNEVEN = 14.0  # the logarithm of the weights' mean over their geometric mean
_MOST_TIERS = 4  # of huge rows, each of which hides the next
_LIMIT_BITS = 8  # states whose limits differ by less than this many bits share the lower one


def _target_sizes(states: Floats, rows: Ints, n_columns: int) -> Floats:
    sizes = np.empty(len(rows))
    measure_targets(states, rows, n_columns, sizes)
    return sizes


def look_perfect(states: Floats, rows: Ints, n_columns: int) -> Flags:
    """Tell which of some states have a tiny residual norm, with rows to spare and no mark."""
    residuals, sizes = states[rows, -1], _target_sizes(states, rows, n_columns)
    is_tiny: Flags = (residuals < _SINGLE_ROUNDING * sizes) & (residuals >= 0)
    counts = states[rows[is_tiny], :N_COUNTS]
    n_rows = counts[:, N_ROWS]
    # Under a heavy row, the target can also pass for a constant with its type's rounding.
    with np.errstate(all="ignore"):
        unevenness = np.log(counts[:, WEIGHT_SUM] / n_rows) - counts[:, LOG_WEIGHT_SUM] / n_rows
    is_hidden = (residuals[is_tiny] < TINY_RESIDUAL * sizes[is_tiny]) | (unevenness > _UNEVEN)
    is_tiny[is_tiny] = is_hidden & (n_rows >= n_columns)
    return is_tiny


def _some_rows(columns: Columns, first: int, stop: int) -> Columns:
    layout = columns.layout.copy()
    layout[:, ADDRESS] += first * layout[:, STRIDE]
    layout[:, BIT_OFFSET] += first
    return Columns(layout, stop - first)


def _row_sizes(columns: Columns) -> Floats:
    """Give the size of each row's weighted target, or NaN if it has no weight."""
    layout = columns.layout[[-1] if columns.layout[0, KIND] == ONES else [-1, 0]]
    values, (shifts, totals) = np.empty((len(layout), columns.n_rows)), np.zeros((2, len(layout)))
    (block,) = aligned(BLOCK_ROWS)
    copy_columns(Columns(layout, columns.n_rows), shifts, block, values, 0, totals)
    if len(layout) == 1:
        return abs(values[0])
    with np.errstate(all="ignore"):
        return np.where(values[1] > 0, abs(values[0]) * np.sqrt(values[1]), np.nan)


def _limits(states: Floats, rows: Ints, n_columns: int) -> Floats:
    """Give the size below which a row counts as small, as a power of two."""
    limits = _SMALL_ROW * _target_sizes(states, rows, n_columns) / np.sqrt(states[rows, N_ROWS])
    return np.ldexp(1.0, np.frexp(limits)[1] // _LIMIT_BITS * _LIMIT_BITS)


def _have_residuals(
    columns: Columns, starts: Ints, stops: Ints, limits: Floats, factorise: Factoriser
) -> Flags:
    """Tell which runs of rows have a clear residual among their rows below a limit."""
    n_columns, row_sizes = len(columns.layout), _row_sizes(columns)
    settings = Settings(np.zeros(n_columns), np.zeros(n_columns), True, False, False)
    found = np.zeros(len(starts), bool)
    for _ in range(_MOST_TIERS):
        next_limits = np.zeros(len(starts))
        for limit in np.unique(limits[limits > 0]):
            is_small, runs = row_sizes < limit, np.flatnonzero(limits == limit)
            counts = bounds_of(is_small)
            runs = runs[counts[stops[runs]] - counts[starts[runs]] > 2]
            if not len(runs):
                continue
            layout, weights = columns.layout.copy(), is_small.astype(np.float64)
            layout[0] = numpy_fields(weights)
            states = factorise(Columns(layout, columns.n_rows), starts[runs], stops[runs])
            rows, summary = np.arange(len(runs)), solve(states, settings, 1).summary
            clear = CLEAR_RESIDUAL * _target_sizes(states, rows, n_columns)
            found[runs] = ~(summary[:, RESIDUAL_NORM] <= clear) & ~np.isnan(summary[:, RANK])
            rows = rows[look_perfect(states, rows, n_columns)]
            next_limits[runs[rows]] = _limits(states, rows, n_columns)
        limits = np.where(found, 0, next_limits)
    return found


def mark_swamped(
    columns: Columns, starts: Ints, stops: Ints, states: Floats, rows: Ints, factorise: Factoriser
) -> None:
    """Check some `rows` of states that `look_perfect`, each against its run of a target's rows."""
    if not len(rows):
        return
    n_columns, first = len(columns.layout), int(starts.min())
    columns, limits = _some_rows(columns, first, int(stops.max())), _limits(states, rows, n_columns)
    rows = rows[_have_residuals(columns, starts - first, stops - first, limits, factorise)]
    least = LEAST_MARK * _target_sizes(states, rows, n_columns)
    states[rows, -1] = -np.maximum(states[rows, -1], least)
