"""Meats from sums of scores: over clusters, and over moving windows.

These read what `row_results` wrote: rows of `values` hold the count, the normalised residual,
and the coordinates. A row that is not in its model holds NaN. Only the meat's lower triangle
is summed.
"""

from fastols_kernels.jit import inline, kernel
from fastols_kernels.layout import Floats, Ints

COUNT_ROW, NORMALISED_ROW, COORDINATE_ROWS = 0, 1, 2


@inline
def _add_outer(vector: Floats, size: int, times: float, meat: Floats) -> None:
    for row in range(size):
        multiple = times * vector[row]
        for column in range(row + 1):
            meat[row * size + column] += multiple * vector[column]


@kernel
def sum_clusters(
    values: Floats,
    bounds: Ints,
    clusters: Ints,
    latest: Ints,
    owners: Ints,
    examples: Ints,
    sums: Floats,
) -> int:
    """Sum the scores of each cluster in each segment into a cell, and count the cells.

    A cell has its sums, its segment in `owners`, and its cluster in `examples`. `latest` is
    scratch, with 0 for each cluster.
    """
    n_cells = 0
    for segment in range(len(bounds) - 1):
        first_cell = n_cells
        for row in range(bounds[segment], bounds[segment + 1]):
            if not values[COUNT_ROW, row] > 0:
                continue
            cell = latest[clusters[row]] - 1
            if cell < first_cell:
                cell = n_cells
                n_cells = latest[clusters[row]] = cell + 1
                owners[cell], examples[cell] = segment, clusters[row]
                for column in range(sums.shape[1]):
                    sums[cell, column] = 0.0
            multiple = values[COUNT_ROW, row] * values[NORMALISED_ROW, row]
            for column in range(sums.shape[1]):
                sums[cell, column] += multiple * values[COORDINATE_ROWS + column, row]
    return n_cells


@kernel
def add_cells(sums: Floats, owners: Ints, meats: Floats) -> None:
    """Add the outer product of each cell's sums to its owner's meat."""
    for cell in range(len(sums)):
        _add_outer(sums[cell], sums.shape[1], 1.0, meats[owners[cell]])


@kernel
def add_moving_sums(
    values: Floats,
    bounds: Ints,
    models: Ints,
    ring_bounds: Ints,
    rings: Floats,
    moving: Floats,
    positions: Ints,
    meats: Floats,
) -> None:
    """Add the outer product of each row's moving sum of scores. A negative model is passed over.

    Summed over every position of the window, these are Newey and West's meat times the window's
    length. A model's latest scores are the rows of `rings` between its `ring_bounds`.
    """
    size = moving.shape[1]
    for segment in range(len(models)):
        model = models[segment]
        if model < 0:
            continue
        first, length = ring_bounds[model], ring_bounds[model + 1] - ring_bounds[model]
        window, meat, position = moving[model], meats[model], positions[model]
        for row in range(bounds[segment], bounds[segment + 1]):
            count = values[COUNT_ROW, row]
            if not count > 0:
                continue
            # Once copies of one row fill the window, the sum stays as it is.
            n_steps = int(min(count, length))
            for step in range(n_steps):
                for column in range(size):
                    score = values[NORMALISED_ROW, row] * values[COORDINATE_ROWS + column, row]
                    window[column] += score - rings[first + position, column]
                    rings[first + position, column] = score
                position = position + 1 if position + 1 < length else 0
                _add_outer(window, size, 1.0 if step + 1 < n_steps else count - step, meat)
        positions[model] = position


@kernel
def drain_moving_sums(
    span: float, ring_bounds: Ints, rings: Floats, moving: Floats, positions: Ints, meats: Floats
) -> None:
    """Slide each model's window, of `span` rows, off the end of its rows."""
    size = moving.shape[1]
    for model in range(len(moving)):
        first, length = ring_bounds[model], ring_bounds[model + 1] - ring_bounds[model]
        window, meat = moving[model], meats[model]
        _add_outer(window, size, span - length, meat)
        for step in range(length - 1):
            for column in range(size):
                window[column] -= rings[first + (positions[model] + step) % length, column]
            _add_outer(window, size, 1.0, meat)
