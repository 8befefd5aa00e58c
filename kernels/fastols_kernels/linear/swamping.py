"""Telling a perfect fit from one whose residuals were swamped by the rounding of a huge row.

Both have a residual norm that is tiny beside the target. But if some of a model's rows have a clear
residual on their own, no fit to all of them is perfect. A state records that as a negative sign on
its last entry, which leaves R'R as it was.
"""

import math

from fastols_kernels.compiler.jit import inline, kernel
from fastols_kernels.layout import (
    KIND,
    LOG_WEIGHT_SUM,
    N_ROWS,
    SHIFT,
    WEIGHT_SUM,
    Columns,
    Floats,
    Ints,
)
from fastols_kernels.linalg.packs import factor_row, fetch
from fastols_kernels.linalg.reading import BLOCK_ROWS, read_column
from fastols_kernels.simd.memory import ONES
from fastols_kernels.simd.vectors import Vector, any_lane, splat

# Residual norms, as shares of the target's size. Rounding cannot bridge the gap between them.
TINY_RESIDUAL, CLEAR_RESIDUAL = 1e-12, 1e-9
LEAST_MARK = 1e-30  # the share that stands for a residual of zero, which cannot be negative
_SINGLE_ROUNDING = 1e-6  # a few times the rounding of float32
_UNEVEN = 14.0  # the logarithm of the weights' mean over their geometric mean


@inline
def target_size(state: Floats, n_columns: int, width: int) -> Vector:
    """Bound the target's norm from above, whether or not it is shifted."""
    last, size = n_columns - 1, splat(0.0)
    for row in range(n_columns):
        size += abs(fetch(state, factor_row(row, n_columns) + last, width))
    return size + abs(
        fetch(state, factor_row(0, n_columns), width) * fetch(state, SHIFT + last, width)
    )


@inline
def may_be_suspect(state: Floats, n_columns: int, width: int) -> bool:
    """Tell whether `find_suspects` could list any model of a pack."""
    residual = fetch(state, factor_row(n_columns - 1, n_columns) + n_columns - 1, width)
    is_small = residual < 2 * _SINGLE_ROUNDING * target_size(state, n_columns, width)
    return any_lane(is_small & (fetch(state, N_ROWS, width) >= n_columns))


@inline
def _size(states: Floats, model: int, n_columns: int) -> float:
    """Give one state's `target_size`, or 0 if its target is constant."""
    last, spread = n_columns - 1, 0.0
    top = entry = SHIFT + n_columns + last
    for row in range(1, n_columns):
        entry += n_columns - row
        spread += abs(states[model, entry])
    shift = states[model, top - last] * states[model, SHIFT + last]
    return spread + abs(states[model, top]) + abs(shift) if spread > 0.0 else 0.0


@kernel
def find_suspects(states: Floats, rows: Ints, n_columns: int, places: Ints, sizes: Floats) -> int:
    """List the places in `rows` of unmarked states that may seem perfect, with their sizes."""
    count = 0
    for place in range(len(rows)):
        model = rows[place]
        residual, size = states[model, states.shape[1] - 1], _size(states, model, n_columns)
        n_rows = states[model, N_ROWS]
        if not (0.0 <= residual < _SINGLE_ROUNDING * size and n_rows >= n_columns):
            continue
        # Under a heavy row, the target can also pass for a constant with its type's rounding.
        mean_log = states[model, LOG_WEIGHT_SUM] / n_rows
        is_uneven = math.log(states[model, WEIGHT_SUM] / n_rows) - mean_log > _UNEVEN
        if residual < TINY_RESIDUAL * size or is_uneven:
            places[count], sizes[count] = place, size
            count += 1
    return count


@kernel
def mark_small_rows(
    columns: Columns,
    starts: Ints,
    stops: Ints,
    limit: float,
    block: Floats,
    is_small: Floats,
    running: Ints,
    counts: Ints,
) -> None:
    """Write 1 for the rows of some runs whose weighted target is below a limit, and else 0.

    Count each run's. A row that consecutive runs share is read once. `running` is scratch.
    """
    weights, target = columns.layout[0], columns.layout[len(columns.layout) - 1]
    known_from = known_to = -1
    for run in range(len(starts)):
        if not known_from <= starts[run] <= known_to:
            known_from = known_to = starts[run]
            running[known_to] = 0
        while known_to < stops[run]:
            count = min(stops[run] - known_to, BLOCK_ROWS)
            read_column(target, known_to, count, 0.0, block, 0, 0)
            if weights[KIND] != ONES:
                read_column(weights, known_to, count, 0.0, block, BLOCK_ROWS, 0)
            for row in range(count):
                weight = 1.0 if weights[KIND] == ONES else block[BLOCK_ROWS + row]
                small = weight > 0 and abs(block[row]) * math.sqrt(weight) < limit
                is_small[known_to + row] = small
                running[known_to + row + 1] = running[known_to + row] + small
            known_to += count
        counts[run] = running[stops[run]] - running[starts[run]]
