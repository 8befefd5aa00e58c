"""Fitted values straight from the estimates, for rows that each have a model of their own."""

import math

from fastols_kernels.compiler.jit import kernel
from fastols_kernels.layout import KIND, Columns, Flags, Floats, Ints
from fastols_kernels.linalg.reading import BLOCK_ROWS, read_column
from fastols_kernels.linear.solve import RANK, RESIDUAL_NORM, ROUNDOFF, N, Solution
from fastols_kernels.simd.memory import ONES

# Adding up the terms may lose this share of the residual standard error, and no more.
_MOST_ERROR = 1e-11


@kernel
def apply_estimates(
    columns: Columns,
    target: int,
    n_targets: int,
    windows: Ints,
    solution: Solution,
    block: Floats,
    fitted: Floats,
    residuals: Floats,
    pending: Flags,
) -> None:
    """Write each row's fitted value and residual under its window's model; NaN if that is -1.

    A row stays pending if it needs the model's basis: where terms cancel, or a term is aliased, or
    the fit is perfect. `block` has room for `BLOCK_ROWS` rows of each column.
    """
    last, estimates, summary = len(columns.layout) - n_targets, solution.estimates, solution.summary
    first_term, is_weighted = last - estimates.shape[1], columns.layout[0, KIND] != ONES
    for start in range(0, columns.n_rows, BLOCK_ROWS):
        count = min(BLOCK_ROWS, columns.n_rows - start)
        for column in range(0 if is_weighted else 1, last + 1):
            field = columns.layout[column + target if column == last else column]
            read_column(field, start, count, 0.0, block, column * BLOCK_ROWS, 0)
        for at in range(count):
            row, value, is_pending = start + at, math.nan, False
            model, observed = windows[row] * n_targets + target, block[last * BLOCK_ROWS + at]
            is_used = math.isfinite(observed) and (block[at] > 0.0 or not is_weighted)
            if is_used and model >= 0 and not math.isnan(summary[model, RANK]):
                value = 0.0 if first_term else estimates[model, 0]
                size, has_null = abs(value), False
                for column in range(1, last):
                    entry = block[column * BLOCK_ROWS + at]
                    term = entry * estimates[model, column - first_term]
                    value, size, has_null = (
                        value + term,
                        size + abs(term),
                        has_null | (entry != entry),
                    )
                # The row's noise is the residual norm over the root of n times its weight.
                error = size * (ROUNDOFF / _MOST_ERROR) / summary[model, RESIDUAL_NORM]
                spread = error * error * summary[model, N] * (block[at] if is_weighted else 1.0)
                is_pending = not (has_null or spread < 1.0)
            fitted[row], residuals[row], pending[row] = value, observed - value, is_pending
