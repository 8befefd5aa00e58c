"""Merging the states of one model's parts into the state of all its rows.

The heaviest part lends its shift. The others' factors are moved to that shift, which changes
only their first rows, and are folded in by QR. Columns are scaled first, so no square overflows.
"""

from fastols_kernels.factor import rescale
from fastols_kernels.householder import Reflectors, fold_tile
from fastols_kernels.jit import inner, kernel
from fastols_kernels.layout import N_COUNTS, N_ROWS, SHIFT, WEIGHT_SUM, Floats, Ints
from fastols_kernels.packs import factor_row
from fastols_kernels.primitives import LANES
from fastols_kernels.simd import store, unit_scale
from fastols_kernels.tiles import Tile


@inner
def _entry(part: Floats, merged: Floats, n_columns: int, row: int, column: int) -> float:
    """Read an entry of a part's factor, as it is at the merged state's shift."""
    at = factor_row(row, n_columns)
    if row == 0 and column > 0:
        return float(part[at + column] + part[at] * (part[SHIFT + column] - merged[SHIFT + column]))
    return float(part[at + column])


@inner
def _flush(tile: Tile, n_rows: int, first_column: int, work: Reflectors, merged: Floats) -> None:
    n_vectors = (n_rows + LANES - 1) // LANES
    for column in range(first_column, tile.n_columns):
        for row in range(n_rows, n_vectors * LANES):
            tile.values[column * tile.pitch + row] = 0.0
    fold_tile(tile, n_vectors, first_column, 1, work, merged)


@inner
def _merge(
    states: Floats, parts: Ints, n_parts: int, tile: Tile, work: Reflectors, merged: Floats
) -> None:
    n_columns = tile.n_columns
    heaviest = parts[0]
    for index in range(n_parts):
        if states[parts[index], WEIGHT_SUM] > states[heaviest, WEIGHT_SUM]:
            heaviest = parts[index]
    for entry in range(states.shape[1]):
        merged[entry] = states[heaviest, entry]
    for column in range(n_columns):
        size = 0.0
        for index in range(n_parts):
            for row in range(column + 1):
                size += abs(_entry(states[parts[index]], merged, n_columns, row, column))
        store(tile.scale, column * LANES, unit_scale(size))
    rescale(n_columns, 1, tile.scale, False, merged)
    n_rows, first_column = 0, n_columns
    for index in range(n_parts):
        if parts[index] == heaviest:
            continue
        state = states[parts[index]]
        for count in range(N_COUNTS):
            merged[count] += state[count]
        for row in range(n_columns if state[N_ROWS] else 0):
            for column in range(n_columns):
                value = _entry(state, merged, n_columns, row, column) if column >= row else 0.0
                tile.values[column * tile.pitch + n_rows] = value * tile.scale[column * LANES]
            n_rows, first_column = n_rows + 1, min(first_column, row)
            if n_rows == tile.capacity * LANES:
                _flush(tile, n_rows, first_column, work, merged)
                n_rows, first_column = 0, n_columns
    _flush(tile, n_rows, first_column, work, merged)
    rescale(n_columns, 1, tile.scale, True, merged)


@kernel
def merge_states(
    states: Floats, parts: Ints, bounds: Ints, tile: Tile, work: Reflectors, merged: Floats
) -> None:
    """Merge the rows `parts[bounds[i] : bounds[i + 1]]` of `states` into the first of them."""
    for model in range(len(bounds) - 1):
        own_parts = parts[bounds[model] : bounds[model + 1]]
        _merge(states, own_parts, len(own_parts), tile, work, merged)
        for entry in range(states.shape[1]):
            states[own_parts[0], entry] = merged[entry]
