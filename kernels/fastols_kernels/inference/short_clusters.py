"""Clustered meats of short segments that `linear.in_place` can read where they lie.

A cell's scores add up to (Σ e z) U, over its rows' normalised residuals e and shifted predictors z,
where U is the inverse of the factor. So the cells are whitened, and not each of their rows.
"""

import numpy as np

from fastols_kernels.compiler.jit import inline, kernel
from fastols_kernels.inference.projection import IMBALANCE, ROWS_SEEN, SQUARES_SEEN
from fastols_kernels.inference.rowwise import RSE
from fastols_kernels.inference.summing import Scoring
from fastols_kernels.layout import Columns, Flags, Floats, Ints, Segments
from fastols_kernels.linear.in_place import MOST_VALUES, locate_values, read_values
from fastols_kernels.linear.solve import WHITENER_SCALE, WHITENER_SQUARE
from fastols_kernels.simd.memory import address_of, load_some_at, store_some_at
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Vector,
    first_lanes,
    lane_of,
    load,
    multiply_add,
    registers,
    splat,
    store,
    total,
    transpose,
    where,
)

# A cell's sums are one vector: those of e, of e times each predictor, and last of its rows.
IS_POSSIBLE = MOST_VALUES < LANES
# Vectors of scratch, before the cells'.
_SHIFTS, _SCALES, _MULTIPLES, _CELLS = range(0, 4 * LANES, LANES)


def scratch_size(most_cells: int) -> int:
    """Count the scratch that `cluster_meats` needs."""
    return _CELLS + most_cells * LANES


@inline
def _open_model(whitener: Floats, n_columns: int, rse: float, work: Floats) -> None:
    """Store each column's shift, its scale, and its multiple in the normalised residual."""
    last, present = n_columns - 1, first_lanes(n_columns)
    store(work, _SHIFTS, load_some_at(address_of(whitener, 0), present))
    store(work, _SCALES, load_some_at(address_of(whitener, WHITENER_SCALE * n_columns), present))
    store(work, _MULTIPLES, 0.0)
    unit = 1.0 / (whitener[WHITENER_SCALE * n_columns + last] * rse)
    for column in range(n_columns):
        work[_MULTIPLES + column] = whitener[(WHITENER_SQUARE + column) * n_columns + last] * unit


@inline
def _sum_cells(
    sources: Ints, start: int, stop: int, first_cell: int, scoring: Scoring, work: Floats
) -> Vector:
    """Add each row to its cell, and give the squared normalised residuals."""
    squares, values = splat(0.0), registers()
    for row in range(start, stop, LANES):
        usable = read_values(sources, row, stop, MOST_VALUES, values)
        residual = splat(work[_SCALES] * work[_MULTIPLES])
        for value in range(MOST_VALUES):
            shifted = where(usable, values[value] - work[_SHIFTS + 1 + value], 0.0)
            values[value] = shifted * work[_SCALES + 1 + value]
            residual = multiply_add(values[value], work[_MULTIPLES + 1 + value], residual)
        residual = where(usable, residual, 0.0)
        squares = multiply_add(residual, residual, squares)
        block = registers()
        block[0], block[MOST_VALUES] = residual * work[_SCALES], where(usable, 1.0, 0.0)
        for value in range(MOST_VALUES - 1):
            block[1 + value] = values[value] * residual
        transpose(block)
        for lane in range(LANES):  # rows past the end add zeros to the last row's cell
            cell = scoring.cells[np.uint64(min(row + lane, stop - 1))] - first_cell
            at = _CELLS + cell * LANES
            store(work, at, load(work, at) + block[lane])
    return squares


@inline
def _write_meat(
    whitener: Floats, size: int, n_cells: int, work: Floats, meat: Floats
) -> tuple[float, int]:
    """Whiten and clear the cells, and sum their outer products. Count the rows and the clusters."""
    inverse, sums, n_rows, n_clusters = registers(), registers(), 0.0, 0
    for row in range(MOST_VALUES):
        upper = first_lanes(size) & ~first_lanes(row)
        at = (WHITENER_SQUARE + min(row, size)) * (size + 1)
        inverse[row] = load_some_at(address_of(whitener, at), upper)
    for cell in range(n_cells):
        at, scores = _CELLS + cell * LANES, splat(0.0)
        for row in range(MOST_VALUES):
            scores = multiply_add(work[np.uint64(at + row)], inverse[row], scores)
        count = work[np.uint64(at + MOST_VALUES)]
        n_rows, n_clusters = n_rows + count, n_clusters + (count > 0.0)
        store(work, at, 0.0)
        for row in range(MOST_VALUES):
            sums[row] = multiply_add(lane_of(scores, row), scores, sums[row])
    for row in range(MOST_VALUES):
        if row < size:
            store_some_at(address_of(meat, row * size), first_lanes(size), sums[row])
    return n_rows, n_clusters


@kernel
def cluster_meats(
    columns: Columns,
    segments: Segments,
    wanted: Flags,
    whiteners: Floats,
    constants: Floats,
    scoring: Scoring,
    sources: Ints,
    tallies: Floats,
    meats: Floats,
) -> None:
    """Write the meat, the count of clusters and the tally of each wanted segment.

    The scratch starts as zeros.
    """
    n_columns, work = len(columns.layout) - segments.n_targets + 1, scoring.scratch
    locate_values(columns, segments.first_target, n_columns - 1, sources)
    for segment in range(len(wanted)):
        if not wanted[segment]:
            continue
        whitener, first_cell = whiteners[segment], scoring.cell_bounds[segment]
        _open_model(whitener, n_columns, constants[segment, RSE], work)
        start, stop = segments.starts[segment], segments.stops[segment]
        squares = _sum_cells(sources, start, stop, first_cell, scoring, work)
        n_cells = scoring.cell_bounds[segment + 1] - first_cell
        n_rows, n_clusters = _write_meat(whitener, n_columns - 1, n_cells, work, meats[segment])
        scoring.n_clusters[segment] = n_clusters
        tallies[segment, ROWS_SEEN], tallies[segment, IMBALANCE] = n_rows, 0.0
        tallies[segment, SQUARES_SEEN] = lane_of(total(squares), 0)
