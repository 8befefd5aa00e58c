"""What becomes of a tile of scores, other than adding their outer products to a meat.

Short groups run side by side, one in each lane of a wide pack. Their scores are summed over
clusters or moving windows while they are in the cache. Other groups' scores are written out,
for `clusters` and `moving_sums`.
"""

from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.inference.scores import clear
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.linalg.packs import EMPTY
from fastols_kernels.linalg.tiles import Pack, Tile
from fastols_kernels.linear.regroup import Codes
from fastols_kernels.simd.bits import bits_of
from fastols_kernels.simd.memory import address_of_table, stream_to
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Registers,
    Vector,
    lane_of,
    load,
    registers,
    splat,
    store,
    transpose,
    where,
)

# The forms of the output.
ROW_MEATS = 0  # each segment's meat
MOVING_MEATS = 1  # the same, of moving sums; for wide packs in which every row is a period
CLUSTER_MEATS = 2  # the same, of cells' sums; for wide packs
AS_ROWS = 3  # each row's scores, and then its count
AS_CELLS = 4  # the sums of those in each cell


class Scoring(NamedTuple):
    """What becomes of the scores."""

    form: int
    power: int  # of (1 - leverage), by which a squared residual is divided
    lags: int
    cells: Codes  # of each row
    cell_bounds: Ints  # of each segment's cells
    n_clusters: Floats  # of each segment, written with its meat
    scratch: Floats  # for each lag or cell, and two more, a padded row in each lane


@inline
def _rows_of_lanes(tile: Tile, vector: int, left: int, block: Registers) -> None:
    """Give each lane's row of one vector a register, which holds the columns from `left` on."""
    for index in range(LANES):
        block[index] = load(tile.values, (left + index) * tile.pitch + vector * LANES)
    transpose(block)


@inner
def clear_cells(members: Ints, width: int, bounds: Ints, sums: Floats) -> None:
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
def write_rows(
    tile: Tile, pack: Pack, offset: int, n_vectors: int, scoring: Scoring, out: Floats
) -> None:
    """Write each of the tile's rows to its row of `out`, or add it to its cell's."""
    base, row_size, step = address_of_table(out), out.shape[1], LANES // pack.width
    for vector in range(n_vectors):
        row = offset + vector * step
        for left in range(0, row_size, LANES):
            block = registers()
            _rows_of_lanes(tile, vector, left, block)
            if scoring.form == AS_CELLS:
                _add_to_cells(tile, pack, row, block, left, scoring.cells, out)
                continue
            for lane in range(LANES):
                if row < tile.lengths[lane]:
                    address = base + ((tile.starts[lane] + row) * row_size + left) * 8
                    stream_to(address, block[lane])


@inner
def to_moving_sums(
    tile: Tile, offset: int, n_loaded: int, n_vectors: int, scoring: Scoring
) -> None:
    """Replace a wide pack's scores by their moving sums, which go on past the loaded rows."""
    span, ring = scoring.lags + 1, scoring.scratch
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


@inline
def _row_size(n_columns: int) -> int:
    return (n_columns + LANES - 1) & -LANES


@inner
def open_lane_cells(members: Ints, n_columns: int, scoring: Scoring) -> int:
    """Clear a wide pack's sums of cells, and give the most cells that a segment has."""
    n_cells, bounds = 1, scoring.cell_bounds
    for lane in range(LANES):
        if members[lane] != EMPTY:
            n_cells = max(n_cells, bounds[members[lane] + 1] - bounds[members[lane]])
    clear(scoring.scratch, n_cells * _row_size(n_columns) * LANES)
    return n_cells


@inner
def add_to_lane_cells(
    tile: Tile, members: Ints, offset: int, n_vectors: int, scoring: Scoring
) -> None:
    """Add a wide pack's scores and counts to their cells, which each lane numbers from 0."""
    row_size, sums = _row_size(tile.n_columns), scoring.scratch
    # Past a segment's end this holds weights of 0, so those rows add their zeros to cell 0.
    numbers = tile.staging
    for lane in range(LANES):
        if members[lane] != EMPTY:
            first_row, first_cell = tile.starts[lane] + offset, scoring.cell_bounds[members[lane]]
            for vector in range(min(n_vectors, int(tile.lengths[lane]) - offset)):
                numbers[vector * LANES + lane] = scoring.cells[first_row + vector] - first_cell
    for left in range(0, row_size, LANES):
        for vector in range(n_vectors):
            block = registers()
            _rows_of_lanes(tile, vector, left, block)
            for lane in range(LANES):
                at = (int(numbers[vector * LANES + lane]) * row_size + left + lane) * LANES
                store(sums, at, load(sums, at) + block[lane])


@inner
def load_lane_cells(first: int, n_cells: int, scoring: Scoring, tile: Tile) -> Vector:
    """Fill the tile with some cells' sums, and count those that have a usable row."""
    row_size, n_used = _row_size(tile.n_columns), splat(0.0)
    for cell in range(n_cells):
        for left in range(0, row_size, LANES):
            block = registers()
            for lane in range(LANES):
                block[lane] = load(
                    scoring.scratch, ((first + cell) * row_size + left + lane) * LANES
                )
            transpose(block)
            for index in range(LANES):
                store(tile.values, (left + index) * tile.pitch + cell * LANES, block[index])
        counts = load(tile.values, (tile.n_columns - 1) * tile.pitch + cell * LANES)
        n_used += where(counts > 0.0, 1.0, 0.0)
    return n_used
