"""A result for each row: predictions, influence, and the inputs of ordered statistics.

Each segment is a narrow pack, so results go straight to their columns of `out`. A *coordinate*
is an entry of a row's projection times the root of its weight; over a model's rows, the
coordinates are orthonormal columns.
"""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.inference.projection import (
    IMBALANCE,
    LEAST_SLACK,
    ROWS_SEEN,
    SQUARES_SEEN,
    clear_relations,
    imbalance,
    open_whitener,
    project,
    robust_variance,
    split_weight,
    squared_length,
)
from fastols_kernels.layout import N_ROWS, Columns, Floats, Ints, Segments
from fastols_kernels.linalg.packs import fetch
from fastols_kernels.linalg.tiles import Tile, load_tile, open_pack
from fastols_kernels.simd.memory import address_of_table, store_some_at
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Mask,
    Vector,
    first_lanes,
    is_finite,
    lane_of,
    load,
    multiply_add,
    splat,
    sqrt,
    store,
    total,
    where,
)

(
    FITTED,
    RESIDUAL,
    COUNT,  # the rows that this one stands for
    ROOT,  # of its inverse variance
    NORMALISED,  # the weighted residual over the residual standard error
    LEVERAGE,
    RELATIVE_LEVERAGE,  # over the model's mean
    STD_RESIDUAL,
    STUDENT_RESIDUAL,
    COOKS_DISTANCE,
    DFFITS,
    LOO_RESIDUAL,
    STD_ERROR,
    LOWER,
    UPPER,
    COORDINATES,  # takes a row of `out` for each column before the target
    DFBETAS,  # takes a row of `out` for each row of the segment's matrix
) = range(17)
N_RESULTS = 17
UNWANTED = -1

# Fields of a segment's constants. A segment whose rank is NaN has no model.
RSE, DF_RESID, RANK, CRITICAL = range(4)
N_CONSTANTS = 4


class Request(NamedTuple):
    """What to compute."""

    rows_of_out: Ints  # for each result, its first row in `out`, or UNWANTED
    first_row: int  # where the columns' first row goes in a row of `out`
    frequency: bool
    predicting: bool  # rows may lie outside what the model determines
    with_noise: bool  # intervals are for a new observation, not for its mean


class _Place(NamedTuple):
    address: int
    row_bytes: int
    present: Mask
    known: Mask


@inline
def _write(request: Request, result: int, offset: int, place: _Place, value: Vector) -> None:
    if request.rows_of_out[result] != UNWANTED:
        address = place.address + (request.rows_of_out[result] + offset) * place.row_bytes
        store_some_at(address, place.present, where(place.known, value, math.nan))


@inline
def _times_row(tile: Tile, at: int, matrix: Floats, row: int) -> Vector:
    result = splat(0.0)
    for column in range(tile.n_columns - 1):
        entry = matrix[row * (tile.n_columns - 1) + column]
        result = multiply_add(entry, load(tile.values, column * tile.pitch + at), result)
    return result


@inner
def _write_intervals(
    tile: Tile,
    at: int,
    length: Vector,
    fitted: Vector,
    constants: Floats,
    meat: Floats,
    n_entries: int,
    request: Request,
    place: _Place,
) -> None:
    variance = robust_variance(tile, at, meat) if n_entries else length
    if request.with_noise:
        variance += 1.0 / load(tile.staging, at)
    error = constants[RSE] * sqrt(variance)
    _write(request, STD_ERROR, 0, place, error)
    _write(request, LOWER, 0, place, fitted - constants[CRITICAL] * error)
    _write(request, UPPER, 0, place, fitted + constants[CRITICAL] * error)


@inner
def _write_influence(
    tile: Tile,
    at: int,
    leverage: Vector,
    residual: Vector,
    normalised: Vector,
    root: Vector,
    constants: Floats,
    matrix: Floats,
    n_entries: int,
    request: Request,
    place: _Place,
) -> None:
    df, rank = constants[DF_RESID], constants[RANK]
    is_free = 1.0 - leverage > LEAST_SLACK
    leverage = where(is_free, leverage, 1.0)
    inflation = where(is_free, 1.0 / (1.0 - leverage), math.nan)
    standard = normalised * sqrt(inflation)
    # If the other rows fit perfectly, this one is infinitely far out.
    left = df - standard * standard
    student = standard * sqrt(
        (df - 1.0 if df > 1.0 else math.nan) / where(left < LEAST_SLACK * df, 0.0, left)
    )
    _write(request, LEVERAGE, 0, place, leverage)
    _write(request, RELATIVE_LEVERAGE, 0, place, leverage * ((df + rank) / rank))
    _write(request, STD_RESIDUAL, 0, place, standard)
    _write(request, STUDENT_RESIDUAL, 0, place, student)
    _write(
        request, COOKS_DISTANCE, 0, place, standard * standard * leverage * inflation * (1 / rank)
    )
    _write(request, DFFITS, 0, place, student * sqrt(leverage * inflation))
    _write(request, LOO_RESIDUAL, 0, place, residual * inflation)
    if request.rows_of_out[DFBETAS] != UNWANTED:
        pull = student * sqrt(inflation) * root
        for row in range(n_entries // (tile.n_columns - 1)):
            _write(request, DFBETAS, row, place, pull * _times_row(tile, at, matrix, row))


@kernel
def row_results(
    columns: Columns,
    segments: Segments,
    whiteners: Floats,
    all_constants: Floats,
    matrices: Floats,
    request: Request,
    tile: Tile,
    whitener: Floats,
    targets: Floats,
    member: Ints,
    tallies: Floats,
    out: Floats,
) -> None:
    """Write the wanted results of each row, or NaN for a row that has none.

    Segment `i` has row `i` of the whiteners, constants, matrices and tallies.
    Its matrix, if there is
    one, is a robust meat and its rounding when predicting, and otherwise the map to DFBETAS.
    """
    last, n_entries = tile.n_columns - 1, matrices.shape[1]
    wants_influence = False
    for result in (
        LEVERAGE,
        RELATIVE_LEVERAGE,
        STD_RESIDUAL,
        STUDENT_RESIDUAL,
        COOKS_DISTANCE,
        DFFITS,
        LOO_RESIDUAL,
        DFBETAS,
    ):
        wants_influence |= request.rows_of_out[result] != UNWANTED
    for segment in range(len(segments.starts)):
        member[0] = segment
        pack = open_pack(segments, member, 1, tile)
        open_whitener(whiteners, member, 1, request.predicting, tile, whitener)
        constants, matrix = all_constants[segment], matrices[segment]
        has_model = first_lanes(0 if math.isnan(constants[RANK]) else LANES)
        has_noise = first_lanes(LANES if constants[RSE] > 0.0 or request.predicting else 0)
        store(tile.counts, N_ROWS * LANES, 0.0)
        squares, balance = splat(0.0), splat(0.0)
        for offset in range(0, pack.longest, pack.tile_rows):
            n_vectors = load_tile(columns, segments.first_target, pack, offset, False, False, tile)
            for vector in range(n_vectors):
                store(
                    targets, vector * LANES, load(tile.values, last * tile.pitch + vector * LANES)
                )
            project(tile, n_vectors, 1, whitener)
            for vector in range(n_vectors):
                at = vector * LANES
                departure = (
                    clear_relations(tile, at, whitener) if request.predicting else splat(0.0)
                )
                length = squared_length(tile, at)
                count, precision = split_weight(load(tile.staging, at), request.frequency)
                residual = load(tile.values, last * tile.pitch + at)
                known = has_model & (count > 0.0) & is_finite(residual)
                known &= departure * departure <= length
                row = request.first_row + segments.starts[segment] + offset + at
                present = first_lanes(pack.longest - offset - at)
                place = _Place(address_of_table(out) + row * 8, out.shape[1] * 8, present, known)
                fitted = (load(targets, at) - residual) + fetch(whitener, last, 1)
                _write(request, FITTED, 0, place, fitted)
                if request.predicting:
                    if request.rows_of_out[STD_ERROR] != UNWANTED:
                        _write_intervals(
                            tile, at, length, fitted, constants, matrix, n_entries, request, place
                        )
                    continue
                balance += imbalance(tile, at)
                root = sqrt(precision)
                residual = where(has_noise, residual, 0.0)
                normalised = residual * root * (1.0 / constants[RSE])
                squares = multiply_add(count * normalised, normalised, squares)
                _write(request, RESIDUAL, 0, place, residual)
                _write(request, COUNT, 0, place, count)
                _write(request, ROOT, 0, place, root)
                _write(request, NORMALISED, 0, place, normalised)
                if request.rows_of_out[COORDINATES] != UNWANTED:
                    for column in range(last):
                        _write(
                            request,
                            COORDINATES,
                            column,
                            place,
                            root * load(tile.values, column * tile.pitch + at),
                        )
                if wants_influence:
                    _write_influence(
                        tile,
                        at,
                        length * precision,
                        residual,
                        normalised,
                        root,
                        constants,
                        matrix,
                        n_entries,
                        request,
                        place,
                    )
        tallies[segment, ROWS_SEEN] = lane_of(total(load(tile.counts, N_ROWS * LANES)), 0)
        tallies[segment, SQUARES_SEEN] = lane_of(total(squares), 0)
        tallies[segment, IMBALANCE] = lane_of(total(balance), 0)
