"""Marks the states that look like perfect fits only because of a few huge or heavy rows.

Such a state's small rows are fitted again on their own. If they have a clear residual, it is marked
as `fastols_kernels.linear.swamping` describes.
"""

from collections.abc import Callable

import numpy as np

from fastols.engine.buffers import empty, numpy_fields, some_rows
from fastols.engine.solving import solve
from fastols_kernels.layout import (
    N_ROWS,
    SHIFT,
    Columns,
    Flags,
    Floats,
    Ints,
    aligned,
)
from fastols_kernels.linalg.reading import BLOCK_ROWS
from fastols_kernels.linear.solve import EXPLAINED_NORM, RESIDUAL_NORM, Settings
from fastols_kernels.linear.swamping import (
    CLEAR_RESIDUAL,
    LEAST_MARK,
    find_suspects,
    mark_small_rows,
)

# Gives the states of some runs of rows, from their starts and stops.
Factoriser = Callable[[Columns, Ints, Ints], Floats]

_SMALL_ROW = 1e-5  # of the target's root mean square
_MOST_TIERS = 4  # of huge rows, each of which hides the next
_LIMIT_BITS = 8  # states whose limits differ by less than this many bits share the lower one


def look_perfect(states: Floats, rows: Ints, n_columns: int) -> tuple[Ints, Floats]:
    """Find the places in `rows` of states that need checking, and the sizes of their targets."""
    places, sizes = np.empty(len(rows), np.int64), np.empty(len(rows))
    count = find_suspects(states, rows, n_columns, places, sizes)
    return places[:count], sizes[:count]


def _limits(sizes: Floats, n_rows: Floats) -> Floats:
    """Give the size below which a row counts as small, as a power of two."""
    limits = _SMALL_ROW * sizes / np.sqrt(n_rows)
    return np.ldexp(1.0, np.frexp(limits)[1] // _LIMIT_BITS * _LIMIT_BITS)


def _have_residuals(
    columns: Columns, starts: Ints, stops: Ints, limits: Floats, factorise: Factoriser
) -> Flags:
    """Tell which runs of rows have a clear residual among their rows below a limit."""
    n_columns, (block,) = len(columns.layout), aligned(2 * BLOCK_ROWS)
    weights, running = empty(columns.n_rows), empty(columns.n_rows + 1, dtype=np.int64)
    small_rows = columns._replace(layout=columns.layout.copy())
    small_rows.layout[0] = numpy_fields(weights)
    settings = Settings(np.zeros(n_columns), np.zeros(n_columns), True, False, False)
    found = np.zeros(len(starts), bool)
    for _ in range(_MOST_TIERS):
        next_limits = np.zeros(len(starts))
        for limit in np.unique(limits[limits > 0]):
            runs = np.flatnonzero(limits == limit)
            counts = np.empty(len(runs), np.int64)
            mark_small_rows(
                columns, starts[runs], stops[runs], limit, block, weights, running, counts
            )
            if not len(runs := runs[counts > 2]):
                continue
            states = factorise(small_rows, starts[runs], stops[runs])
            summary = solve(states, settings, 1).summary
            shifts = np.sqrt(states[:, N_ROWS]) * abs(states[:, SHIFT + n_columns - 1])
            clear = CLEAR_RESIDUAL * (summary[:, EXPLAINED_NORM] + shifts)
            found[runs] = (summary[:, RESIDUAL_NORM] > clear) | (states[:, -1] < 0)
            rows, sizes = look_perfect(states, np.arange(len(runs)), n_columns)
            next_limits[runs[rows]] = _limits(sizes, states[rows, N_ROWS])
        limits = np.where(found, 0, next_limits)
    return found


def mark_swamped(
    columns: Columns, starts: Ints, stops: Ints, states: Floats, rows: Ints, factorise: Factoriser
) -> None:
    """Check some `rows` of states, each against its run of a single target's rows."""
    places, sizes = look_perfect(states, rows, len(columns.layout))
    if not len(places):
        return
    starts, stops, rows = starts[places], stops[places], rows[places]
    first, limits = int(starts.min()), _limits(sizes, states[rows, N_ROWS])
    columns = some_rows(columns, first, int(stops.max()))
    found = _have_residuals(columns, starts - first, stops - first, limits, factorise)
    states[rows[found], -1] = -np.maximum(states[rows[found], -1], LEAST_MARK * sizes[found])
