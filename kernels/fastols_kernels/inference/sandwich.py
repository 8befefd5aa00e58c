"""Robust covariances.

The covariance is A M A', where A maps coordinates to estimates and A A' is the classical
covariance. The *meat* M is a square, stored row by row, that sums the outer products of
*scores*: a row's coordinates times its normalised residual. It is near the identity, whatever
the design's condition.
"""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inner, kernel
from fastols_kernels.inference.projection import (
    IMBALANCE,
    LEAST_SLACK,
    ROUNDING_FLOOR,
    ROUNDING_SHARE,
    ROWS_SEEN,
    SQUARES_SEEN,
    open_whitener,
    project,
    split_weight,
    squared_length,
)
from fastols_kernels.inference.rowwise import RSE
from fastols_kernels.inference.summing import (
    AS_CELLS,
    AS_ROWS,
    CLUSTER_MEATS,
    MOVING_MEATS,
    ROW_MEATS,
    Scoring,
    add_to_lane_cells,
    clear_cells,
    load_lane_cells,
    open_lane_cells,
    to_moving_sums,
    write_rows,
)
from fastols_kernels.layout import N_ROWS, Columns, Flags, Floats, Ints, Segments
from fastols_kernels.linalg.crossproducts import add_products, unblock
from fastols_kernels.linalg.packs import (
    EMPTY,
    Plan,
    across,
    fetch,
    gather_rows,
    plan_packs,
    put,
    scatter_rows,
)
from fastols_kernels.linalg.tiles import Tile, load_tile, open_pack
from fastols_kernels.linalg.triangles import Triangles
from fastols_kernels.linear.solve import (
    CONDITION,
    EXPLAINED_NORM,
    RESIDUAL_NORM,
    WHITENER_SCALE,
    WHITENER_SQUARE,
    N,
)
from fastols_kernels.simd.memory import fence
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Vector,
    lane_of,
    load,
    multiply_add,
    splat,
    sqrt,
    store,
    where,
)

_HIGHEST_FLOOR = 1e-6  # of the classical variance; beyond this, a worst case is too high a bar


class Workspace(NamedTuple):
    """Scratch for one pack."""

    whitener: Floats
    products: Floats
    packed: Floats


@inner
def _to_scores(
    tile: Tile, n_vectors: int, scoring: Scoring, frequency: bool, unit: Vector
) -> Vector:
    """Turn projections into scores, with the row's count in place of its residual.

    Give the sum of the squared normalised residuals.
    """
    values, pitch, last = tile.values, tile.pitch, tile.n_columns - 1
    squares, power = splat(0.0), scoring.power
    for vector in range(n_vectors):
        at = vector * LANES
        weight = load(tile.staging, at)
        count, precision = split_weight(weight, frequency)
        residual = load(values, last * pitch + at) * unit
        squares = multiply_add(weight * residual, residual, squares)
        multiple = residual * precision
        if frequency and scoring.form != AS_ROWS:
            multiple *= sqrt(count) if scoring.form == ROW_MEATS else count
        if power > 0:
            slack = 1.0 - squared_length(tile, at) * precision
            multiple /= where(slack > LEAST_SLACK, slack if power == 2 else sqrt(slack), math.nan)
        for column in range(last):
            store(values, column * pitch + at, load(values, column * pitch + at) * multiple)
        store(values, last * pitch + at, count)
    return squares


@inner
def _add_cell_products(
    members: Ints, n_cells: int, scoring: Scoring, tile: Tile, products: Floats
) -> None:
    """Sum the outer products of a wide pack's cells, and write its counts of clusters."""
    n_clusters = splat(0.0)
    for first in range(0, n_cells, tile.capacity):
        n_vectors = min(n_cells - first, tile.capacity)
        n_clusters += load_lane_cells(first, n_vectors, scoring, tile)
        add_products(tile, n_vectors, LANES, first == 0, products)
    for lane in range(LANES):
        if members[lane] != EMPTY:
            scoring.n_clusters[members[lane]] = lane_of(n_clusters, lane)


@inner
def _write_meats(
    factor: float, triangles: Triangles, work: Workspace, members: Ints, meats: Floats
) -> None:
    size, width = triangles.n_columns - 1, triangles.width
    unblock(work.products, triangles)
    for row in range(size):
        for column in range(row, size):
            entry = factor * fetch(triangles.factor, row * triangles.stride + column, width)
            put(work.packed, row * size + column, width, entry)
            put(work.packed, column * size + row, width, entry)
    scatter_rows(work.packed, width, members, meats)


@kernel
def score_rows(
    columns: Columns,
    segments: Segments,
    wanted: Flags,
    whiteners: Floats,
    constants: Floats,
    scoring: Scoring,
    frequency: bool,
    plan: Plan,
    tile: Tile,
    triangles: Triangles,
    work: Workspace,
    tallies: Floats,
    out: Floats,
) -> None:
    """Compute the scores of the wanted segments' rows, and write them to `out` in some form."""
    width, form = plan.width, scoring.form
    for index in range(plan_packs(segments, wanted, plan)):
        members = plan.members[index]
        pack = open_pack(segments, members, width, tile)
        open_whitener(whiteners, members, width, False, tile, work.whitener)
        gather_rows(constants, members, width, work.packed)
        unit = 1.0 / fetch(work.packed, RSE, width)
        store(tile.counts, N_ROWS * LANES, 0.0)
        squares = splat(0.0)
        if form == AS_CELLS:
            clear_cells(members, width, scoring.cell_bounds, out)
        n_cells = open_lane_cells(members, tile.n_columns, scoring) if form == CLUSTER_MEATS else 0
        n_steps = pack.longest + scoring.lags
        for offset in range(0, n_steps, pack.tile_rows):
            n_vectors = 0
            if offset < pack.longest:
                target = segments.first_target
                n_vectors = load_tile(columns, target, pack, offset, False, False, tile)
                project(tile, n_vectors, width, work.whitener)
                squares += _to_scores(tile, n_vectors, scoring, frequency, unit)
            if form == MOVING_MEATS:
                n_loaded, n_vectors = n_vectors, min(n_steps - offset, pack.tile_rows)
                to_moving_sums(tile, offset, n_loaded, n_vectors, scoring)
            if form == CLUSTER_MEATS:
                add_to_lane_cells(tile, members, offset, n_vectors, scoring)
            elif form >= AS_ROWS:
                write_rows(tile, pack, offset, n_vectors, scoring, out)
            else:
                add_products(tile, n_vectors, width, offset == 0, work.products)
        if form == CLUSTER_MEATS:
            _add_cell_products(members, n_cells, scoring, tile, work.products)
        if form < AS_ROWS:
            _write_meats(1 / (scoring.lags + 1), triangles, work, members, out)
        put(work.packed, ROWS_SEEN, width, across(load(tile.counts, N_ROWS * LANES), width))
        put(work.packed, SQUARES_SEEN, width, across(squares, width))
        put(work.packed, IMBALANCE, width, 0.0)  # this pass follows the fit at once
        scatter_rows(work.packed, width, members, tallies)
    fence()


@kernel
def meat_roundings(states: Floats, summary: Floats, size: int, roundings: Floats) -> None:
    """Write how large a robust variance rounding alone could give, where the true one is zero.

    Summing n rows' products leaves a share of each entry, which grows as √n. Errors in the
    estimates leave a floor, which grows with the condition and as the residuals shrink.
    """
    for model in range(len(roundings)):
        fit = summary[model]
        roundings[model, ROUNDING_SHARE] = 2.0**-50 * (
            math.sqrt(states[model, N_ROWS]) + 16 + size / 4
        )
        signal = fit[EXPLAINED_NORM] / fit[RESIDUAL_NORM]
        floor = (2.0**-42 * fit[CONDITION]) ** 2 * fit[N] * (1 + signal**2)
        roundings[model, ROUNDING_FLOOR] = floor if floor < _HIGHEST_FLOOR else _HIGHEST_FLOOR


@kernel
def robust_unit_errors(
    whiteners: Floats,
    meats: Floats,
    roundings: Floats,
    n_columns: int,
    width: int,
    rows: Ints,
    work: Workspace,
    errors: Floats,
) -> None:
    """Write the roots of the diagonal of A M A', for a residual standard error of 1.

    A variance that the meat's rounding could explain gives NaN.
    """
    size = n_columns - 1
    first_term = size - errors.shape[1]
    whitener, meat, square = work.whitener, work.products, WHITENER_SQUARE * n_columns
    for first in range(0, len(whiteners), width):
        for lane in range(width):
            rows[lane] = first + lane if first + lane < len(whiteners) else EMPTY
        gather_rows(whiteners, rows, width, whitener)
        gather_rows(meats, rows, width, meat)
        gather_rows(roundings, rows, width, work.packed)
        share = fetch(work.packed, ROUNDING_SHARE, width)
        floor = fetch(work.packed, ROUNDING_FLOOR, width)
        ones_size = 1.0 / fetch(whitener, WHITENER_SCALE * n_columns, width)
        for term in range(size - 1, first_term - 1, -1):
            scale = fetch(whitener, WHITENER_SCALE * n_columns + term, width)
            at = square + term * n_columns
            shift = fetch(whitener, term, width) * scale * ones_size
            variance, rounding = splat(0.0), splat(0.0)
            for row in range(term, size):
                entry = fetch(whitener, at + row, width)
                product = splat(0.0)
                for column in range(term, size):
                    product = multiply_add(
                        fetch(meat, row * size + column, width),
                        fetch(whitener, at + column, width),
                        product,
                    )
                variance = multiply_add(entry, product, variance)
                uncertainty = multiply_add(share, fetch(meat, row * size + row, width), floor)
                rounding = multiply_add(entry * entry, uncertainty, rounding)
                if term:  # the intercept's row, which comes last, undoes the shift
                    put(
                        whitener,
                        square + row,
                        width,
                        fetch(whitener, square + row, width) - shift * entry,
                    )
            error = where(variance >= rounding, sqrt(variance) * scale, math.nan)
            put(work.packed, term - first_term, width, error)
        scatter_rows(work.packed, width, rows, errors)
