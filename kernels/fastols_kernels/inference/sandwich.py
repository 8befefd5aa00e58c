"""Robust covariances.

The covariance is A M A', where A maps coordinates to estimates and A A' is the classical
covariance. The *meat* M is a square, stored row by row, that sums the outer products of
*scores*: a row's coordinates times its normalised residual. It is near the identity, whatever
the design's condition.
"""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.inference.projection import (
    IMBALANCE,
    LEAST_SLACK,
    ROUNDING_FLOOR,
    ROUNDING_SHARE,
    ROWS_SEEN,
    SQUARES_SEEN,
    open_basis,
    project,
    split_weight,
    squared_length,
)
from fastols_kernels.inference.rowwise import RSE
from fastols_kernels.inference.scores import clear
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
from fastols_kernels.linalg.tiles import Pack, Tile, load_tile, open_pack
from fastols_kernels.linalg.triangles import Triangles
from fastols_kernels.linear.regroup import Codes
from fastols_kernels.linear.solve import (
    BASIS_SCALE,
    BASIS_SQUARE,
    CONDITION,
    EXPLAINED_NORM,
    RESIDUAL_NORM,
    N,
)
from fastols_kernels.simd.bits import bits_of
from fastols_kernels.simd.memory import address_of_table, fence, stream_to
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Registers,
    Vector,
    lane_of,
    load,
    multiply_add,
    registers,
    splat,
    sqrt,
    store,
    transpose,
    where,
)

AS_MEATS, AS_ROWS, AS_CELLS = range(3)
_HIGHEST_FLOOR = 1e-6  # of the classical variance; beyond this, a worst case is too high a bar


class Scoring(NamedTuple):
    """What becomes of the scores.

    `AS_MEATS` gives each segment's meat. `AS_ROWS` gives each row's scores and then its count, and
    `AS_CELLS` adds those to the row's cell.
    """

    form: int
    power: int  # of (1 - leverage), by which a squared residual is divided
    cells: Codes  # of each row
    cell_bounds: Ints  # of each segment's cells
    # With lags, the meats are of moving sums, as in `moving_sums`. The packs must then be wide,
    # and every row a period.
    lags: int
    ring: Floats


class Workspace(NamedTuple):
    """Scratch for one pack."""

    basis: Floats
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
            multiple *= sqrt(count) if scoring.form == AS_MEATS else count
        if power > 0:
            slack = 1.0 - squared_length(tile, at) * precision
            multiple /= where(slack > LEAST_SLACK, slack if power == 2 else sqrt(slack), math.nan)
        for column in range(last):
            store(values, column * pitch + at, load(values, column * pitch + at) * multiple)
        store(values, last * pitch + at, count)
    return squares


@inner
def _clear_cells(members: Ints, width: int, bounds: Ints, sums: Floats) -> None:
    """Zero a pack's cells just before they are used, which also brings them into the cache."""
    for lane in range(width):
        if members[lane] != EMPTY:
            for cell in range(bounds[members[lane]], bounds[members[lane] + 1]):
                clear(sums[cell], sums.shape[1])


@inline
def _add_to_cells(
    tile: Tile, pack: Pack, row: int, block: Registers, left: int, cells: Codes, sums: Floats
) -> None:
    """Add a vector of each lane's row to its cell, unless the row is past its segment's end."""
    # Looking up every cell first keeps each load from waiting for the store before it.
    places, remaining = registers(), load(tile.lengths, 0) - row
    for lane in range(LANES):
        places[lane] = splat(cells[min(tile.starts[lane] + row, pack.end - 1)])
    present = bits_of(remaining > 0.0)
    for lane in range(LANES):
        if present >> lane & 1:
            cell = sums[int(lane_of(places[lane], 0))]
            store(cell, left, load(cell, left) + block[lane])


@inner
def _write_rows(
    tile: Tile, pack: Pack, offset: int, n_vectors: int, scoring: Scoring, out: Floats
) -> None:
    """Write each of the tile's rows to its row of `out`, or add it to its cell's."""
    base, row_size, step = address_of_table(out), out.shape[1], LANES // pack.width
    for vector in range(n_vectors):
        row = offset + vector * step
        for left in range(0, row_size, LANES):
            block = registers()
            for index in range(LANES):
                block[index] = load(tile.values, (left + index) * tile.pitch + vector * LANES)
            transpose(block)
            if scoring.form == AS_CELLS:
                _add_to_cells(tile, pack, row, block, left, scoring.cells, out)
                continue
            for lane in range(LANES):
                if row < tile.lengths[lane]:
                    address = base + ((tile.starts[lane] + row) * row_size + left) * 8
                    stream_to(address, block[lane])


@inner
def _to_moving_sums(
    tile: Tile, offset: int, n_loaded: int, n_vectors: int, scoring: Scoring
) -> None:
    """Replace a wide pack's scores by their moving sums, which go on past the loaded rows."""
    span, ring = scoring.lags + 1, scoring.ring
    first_position = offset % span
    for column in range(tile.n_columns - 1):
        start, position = column * (span + 1), first_position  # the sum itself follows the span
        moving = load(ring, (start + span) * LANES) if offset else splat(0.0)
        for vector in range(n_vectors):
            at, oldest = column * tile.pitch + vector * LANES, (start + position) * LANES
            entering = load(tile.values, at) if vector < n_loaded else splat(0.0)
            moving += entering - (load(ring, oldest) if offset + vector >= span else splat(0.0))
            store(ring, oldest, entering)
            store(tile.values, at, moving)
            position = position + 1 if position + 1 < span else 0
        store(ring, (start + span) * LANES, moving)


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
    bases: Floats,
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
    width = plan.width
    for index in range(plan_packs(segments, wanted, plan)):
        members = plan.members[index]
        pack = open_pack(segments, members, width, tile)
        open_basis(bases, members, width, False, tile, work.basis)
        gather_rows(constants, members, width, work.packed)
        unit = 1.0 / fetch(work.packed, RSE, width)
        store(tile.counts, N_ROWS * LANES, 0.0)
        squares = splat(0.0)
        if scoring.form == AS_CELLS:
            _clear_cells(members, width, scoring.cell_bounds, out)
        n_steps = pack.longest + scoring.lags
        for offset in range(0, n_steps, pack.tile_rows):
            n_vectors = 0
            if offset < pack.longest:
                target = segments.first_target
                n_vectors = load_tile(columns, target, pack, offset, False, False, tile)
                project(tile, n_vectors, width, work.basis)
                squares += _to_scores(tile, n_vectors, scoring, frequency, unit)
            if scoring.lags:
                n_loaded, n_vectors = n_vectors, min(n_steps - offset, pack.tile_rows)
                _to_moving_sums(tile, offset, n_loaded, n_vectors, scoring)
            if scoring.form == AS_MEATS:
                add_products(tile, n_vectors, width, offset == 0, work.products)
            else:
                _write_rows(tile, pack, offset, n_vectors, scoring, out)
        if scoring.form == AS_MEATS:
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
    bases: Floats,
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
    basis, meat, square = work.basis, work.products, BASIS_SQUARE * n_columns
    for first in range(0, len(bases), width):
        for lane in range(width):
            rows[lane] = first + lane if first + lane < len(bases) else EMPTY
        gather_rows(bases, rows, width, basis)
        gather_rows(meats, rows, width, meat)
        gather_rows(roundings, rows, width, work.packed)
        share = fetch(work.packed, ROUNDING_SHARE, width)
        floor = fetch(work.packed, ROUNDING_FLOOR, width)
        ones_size = 1.0 / fetch(basis, BASIS_SCALE * n_columns, width)
        for term in range(size - 1, first_term - 1, -1):
            scale = fetch(basis, BASIS_SCALE * n_columns + term, width)
            at = square + term * n_columns
            shift = fetch(basis, term, width) * scale * ones_size
            variance, rounding = splat(0.0), splat(0.0)
            for row in range(term, size):
                entry = fetch(basis, at + row, width)
                product = splat(0.0)
                for column in range(term, size):
                    product = multiply_add(
                        fetch(meat, row * size + column, width),
                        fetch(basis, at + column, width),
                        product,
                    )
                variance = multiply_add(entry, product, variance)
                uncertainty = multiply_add(share, fetch(meat, row * size + row, width), floor)
                rounding = multiply_add(entry * entry, uncertainty, rounding)
                if term:  # the intercept's row, which comes last, undoes the shift
                    put(
                        basis,
                        square + row,
                        width,
                        fetch(basis, square + row, width) - shift * entry,
                    )
            error = where(variance >= rounding, sqrt(variance) * scale, math.nan)
            put(work.packed, term - first_term, width, error)
        scatter_rows(work.packed, width, rows, errors)
