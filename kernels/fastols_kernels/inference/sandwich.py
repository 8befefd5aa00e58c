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
    LEAST_SLACK,
    ROWS_SEEN,
    SQUARES_SEEN,
    open_basis,
    project,
    split_weight,
    squared_length,
)
from fastols_kernels.inference.rowwise import RSE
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
from fastols_kernels.linear.solve import BASIS_SCALE, BASIS_SQUARE
from fastols_kernels.simd.memory import address_of_table, fence, stream_to
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Vector,
    load,
    maximum,
    multiply_add,
    registers,
    splat,
    sqrt,
    store,
    transpose,
    where,
)

AS_ROWS = -1


class Workspace(NamedTuple):
    """Scratch for one pack."""

    basis: Floats
    products: Floats
    packed: Floats


@inner
def _to_scores(tile: Tile, n_vectors: int, power: int, frequency: bool, unit: Vector) -> Vector:
    """Turn projections into scores, with the row's count in place of its residual.

    Give the sum of the squared normalised residuals.
    """
    values, pitch, last = tile.values, tile.pitch, tile.n_columns - 1
    squares = splat(0.0)
    for vector in range(n_vectors):
        at = vector * LANES
        weight = load(tile.staging, at)
        count, precision = split_weight(weight, frequency)
        residual = load(values, last * pitch + at) * unit
        squares = multiply_add(weight * residual, residual, squares)
        multiple = residual * precision
        if frequency and power != AS_ROWS:
            multiple *= sqrt(count)
        if power > 0:
            slack = 1.0 - squared_length(tile, at) * precision
            multiple /= where(slack > LEAST_SLACK, slack if power == 2 else sqrt(slack), math.nan)
        for column in range(last):
            store(values, column * pitch + at, load(values, column * pitch + at) * multiple)
        store(values, last * pitch + at, count)
    return squares


@inner
def _write_rows(tile: Tile, pack: Pack, offset: int, n_vectors: int, scores: Floats) -> None:
    """Write each of the tile's rows to its row of `scores`."""
    base, row_size, step = address_of_table(scores), scores.shape[1], LANES // pack.width
    for vector in range(n_vectors):
        row = offset + vector * step
        for left in range(0, row_size, LANES):
            block = registers()
            for index in range(LANES):
                block[index] = load(tile.values, (left + index) * tile.pitch + vector * LANES)
            transpose(block)
            for lane in range(LANES):
                if row < tile.lengths[lane]:
                    address = base + ((tile.starts[lane] + row) * row_size + left) * 8
                    stream_to(address, block[lane])


@inner
def _write_meats(triangles: Triangles, work: Workspace, members: Ints, meats: Floats) -> None:
    size, width = triangles.n_columns - 1, triangles.width
    unblock(work.products, triangles)
    for row in range(size):
        for column in range(row, size):
            entry = fetch(triangles.factor, row * triangles.stride + column, width)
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
    power: int,
    frequency: bool,
    plan: Plan,
    tile: Tile,
    triangles: Triangles,
    work: Workspace,
    tallies: Floats,
    out: Floats,
) -> None:
    """Write each segment's meat, with squared residuals divided by (1 - leverage) to a power.

    If the power is `AS_ROWS`, write each row's scores and then its count instead.
    """
    width = plan.width
    for index in range(plan_packs(segments, wanted, plan)):
        members = plan.members[index]
        pack = open_pack(segments, members, width, tile)
        open_basis(bases, members, width, False, tile, work.basis)
        gather_rows(constants, members, width, work.packed)
        unit = 1.0 / fetch(work.packed, RSE, width)
        store(tile.counts, N_ROWS * LANES, 0.0)
        squares = splat(0.0)
        for offset in range(0, pack.longest, pack.tile_rows):
            n_vectors = load_tile(columns, segments.first_target, pack, offset, False, False, tile)
            project(tile, n_vectors, width, work.basis)
            squares += _to_scores(tile, n_vectors, power, frequency, unit)
            if power == AS_ROWS:
                _write_rows(tile, pack, offset, n_vectors, out)
            else:
                add_products(tile, n_vectors, width, offset == 0, work.products)
        if power != AS_ROWS:
            _write_meats(triangles, work, members, out)
        put(work.packed, ROWS_SEEN, width, across(load(tile.counts, N_ROWS * LANES), width))
        put(work.packed, SQUARES_SEEN, width, across(squares, width))
        scatter_rows(work.packed, width, members, tallies)
    fence()


@kernel
def robust_unit_errors(
    bases: Floats,
    meats: Floats,
    n_columns: int,
    width: int,
    rows: Ints,
    work: Workspace,
    errors: Floats,
) -> None:
    """Write the roots of the diagonal of A M A', for a residual standard error of 1."""
    size = n_columns - 1
    first_term = size - errors.shape[1]
    basis, meat, square = work.basis, work.products, BASIS_SQUARE * n_columns
    for first in range(0, len(bases), width):
        for lane in range(width):
            rows[lane] = first + lane if first + lane < len(bases) else EMPTY
        gather_rows(bases, rows, width, basis)
        gather_rows(meats, rows, width, meat)
        ones_size = 1.0 / fetch(basis, BASIS_SCALE * n_columns, width)
        for term in range(size - 1, first_term - 1, -1):
            scale = fetch(basis, BASIS_SCALE * n_columns + term, width)
            at = square + term * n_columns
            shift = fetch(basis, term, width) * scale * ones_size
            variance = splat(0.0)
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
                if term:  # the intercept's row, which comes last, undoes the shift
                    put(
                        basis,
                        square + row,
                        width,
                        fetch(basis, square + row, width) - shift * entry,
                    )
            put(work.packed, term - first_term, width, sqrt(maximum(0.0, variance)) * scale)
        scatter_rows(work.packed, width, rows, errors)
