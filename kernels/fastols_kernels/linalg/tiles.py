"""Tiles: a few rows of a pack, shifted, weighted and laid out for vector arithmetic.

Column `c` of a tile starts at `c * pitch` and is a run of vectors. In a narrow pack, vector
`i` holds `LANES` consecutive rows; in a wide pack it holds row `i` of each segment. Column 0
holds the weights. Rows that are dropped, or that lie past a segment's end, are all zeros, so
they add nothing to any sum.
"""

from typing import NamedTuple

import numpy as np

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import (
    ADDRESS,
    ADJACENT,
    KIND,
    LOG_WEIGHT_SUM,
    N_COUNTS,
    N_ROWS,
    POSITION,
    STRIDE,
    WEIGHT_SUM,
    Columns,
    Floats,
    Ints,
    Segments,
    aligned,
    round_up,
)
from fastols_kernels.linalg.packs import EMPTY
from fastols_kernels.linalg.reading import is_float64, is_plain, read_column
from fastols_kernels.simd.elementary import log
from fastols_kernels.simd.memory import (
    ONES,
    address_of,
    gather_at,
    load_at,
    load_some_at,
    number_at,
    prefetch,
)
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Mask,
    Vector,
    any_lane,
    first_lanes,
    is_finite,
    is_number,
    lane_numbers,
    lane_of,
    load,
    registers,
    splat,
    sqrt,
    store,
    transpose,
    where,
)

_SPARE_COLUMNS = 8  # zero columns, so that register blocks need no edge case


class Tile(NamedTuple):
    """The scratch of one thread. Per-column and per-pack quantities are one vector each."""

    values: Floats
    shift: Floats
    scale: Floats  # powers of two; used only if the tile is loaded as `scaled`
    sizes: Floats  # sums of magnitudes in the latest tile
    staging: Floats
    lengths: Floats  # rows from each lane's first to its segment's end
    counts: Floats  # running totals, in the order of a state's counts
    starts: Ints  # each lane's first row
    sources: Ints
    upcoming: Ints  # per column, an address that the next tile will read
    n_columns: int
    pitch: int
    capacity: int  # vectors in a column
    # Memory is fastest when asked evenly, so the copy prefetches the columns after these.
    n_prefetched: int  # by the arithmetic


class Pack(NamedTuple):
    """The segments that a tile is being filled from."""

    width: int
    longest: int  # rows
    end: int  # the row after the last one of any segment
    tile_rows: int  # rows of each segment in a full tile


def new_tile(n_columns: int, capacity: int, n_prefetched: int | None = None) -> Tile:
    """Allocate a tile. The capacity is a multiple of `LANES`."""
    pitch = (capacity + 1) * LANES  # odd, to spread the columns over the cache's sets
    n_padded = round_up(n_columns) + _SPARE_COLUMNS
    per_column = n_padded * LANES
    values, shift, scale, sizes, staging, lengths, counts = aligned(
        n_padded * pitch,
        per_column,
        per_column,
        per_column,
        capacity * LANES,
        LANES,
        N_COUNTS * LANES,
    )
    words = np.zeros(2 * LANES + 2 * n_padded, np.int64)
    starts, sources, upcoming = words[:LANES], words[LANES : 2 * LANES], words[2 * LANES :]
    return Tile(
        values, shift, scale, sizes, staging, lengths, counts, starts, sources, upcoming,
        n_columns, pitch, capacity, n_columns if n_prefetched is None else n_prefetched,
    )  # fmt: skip


@inner
def open_pack(segments: Segments, members: Ints, width: int, tile: Tile) -> Pack:
    """Point the tile's lanes at a pack's segments."""
    first = members[0]
    start, end = segments.starts[first], segments.stops[first]
    longest = end - start
    if width == 1:
        store(tile.lengths, 0, longest - lane_numbers())
        for lane in range(LANES):
            tile.starts[lane] = start + lane
        return Pack(1, longest, end, tile.capacity * LANES)
    for lane in range(LANES):
        length = 0
        if members[lane] != EMPTY:
            start = segments.starts[members[lane]]
            length = segments.stops[members[lane]] - start
        tile.starts[lane], tile.lengths[lane] = start, length
        longest, end = max(longest, length), max(end, start + length)
    return Pack(LANES, longest, end, tile.capacity)


@inline
def vectors_from(pack: Pack, offset: int) -> int:
    """Count the vectors in the tile that starts `offset` rows into the pack."""
    n_rows = min(pack.longest - offset, pack.tile_rows)
    return (n_rows + LANES - 1) // LANES if pack.width == 1 else n_rows


@inline
def _prefetch_address(tile: Tile, column: int) -> int:
    """Give the address that the copy of a column should prefetch from, or 0."""
    return tile.upcoming[column] if column > tile.n_prefetched else 0


@inner
def _interleave(
    columns: Columns, source: int, pack: Pack, offset: int, n_vectors: int, tile: Tile, column: int
) -> None:
    """Copy one column of a wide pack, by transposing blocks of its segments' rows."""
    field = columns.layout[source]
    sources, values = tile.sources, tile.values
    shift = load(tile.shift, column * LANES)
    if is_plain(field) and pack.end + n_vectors + offset + LANES <= columns.n_rows:
        for lane in range(LANES):
            sources[lane] = field[ADDRESS] + (tile.starts[lane] + offset) * 8
    else:
        for lane in range(LANES):
            count = min(int(tile.lengths[lane]) - offset, n_vectors)
            at = lane * tile.capacity
            lane_shift = tile.shift[column * LANES + lane]
            read_column(
                field, tile.starts[lane] + offset, max(count, 0), lane_shift, tile.staging, at, 0
            )
            sources[lane] = address_of(tile.staging, at)
        shift = splat(0.0)
    remaining = load(tile.lengths, 0) - offset
    size = splat(0.0)
    at, ahead = column * tile.pitch, _prefetch_address(tile, column)
    for step in range((n_vectors + LANES - 1) // LANES):
        block = registers()
        for lane in range(LANES):
            block[lane] = load_at(sources[lane] + step * LANES * 8)
            if ahead:
                prefetch(ahead + (step * LANES + lane) * LANES * 8)
        transpose(block)
        for row in range(LANES):
            value = where(remaining > row, block[row] - shift, 0.0)
            store(values, at + (step * LANES + row) * LANES, value)
            size += abs(value)
        remaining -= LANES
    store(tile.sizes, column * LANES, size)


@inner
def _split_rows(
    field: Ints, count: int, pack: Pack, offset: int, n_vectors: int, tile: Tile, column: int
) -> None:
    """Copy up to `LANES` float64 columns that lie side by side, by transposing their rows."""
    stride, starts, values = field[STRIDE], tile.starts, tile.values
    address, step = field[ADDRESS], LANES // pack.width
    wanted = first_lanes(count)
    ahead, in_row = tile.upcoming[column], stride // 8 - field[POSITION]
    remaining = load(tile.lengths, 0) - offset
    sizes = registers()
    for vector in range(n_vectors):
        block = registers()
        for lane in range(LANES):
            row = min(starts[lane] + offset + vector * step, pack.end - 1)
            block[lane] = load_some_at(address + row * stride, wanted)
        transpose(block)
        for index in range(LANES):
            if index < in_row and column + index > tile.n_prefetched:
                prefetch(ahead + (index * n_vectors + vector) * LANES * 8)
            if index < count:
                value = block[index] - load(tile.shift, (column + index) * LANES)
                value = where(remaining > 0.0, value, 0.0)
                store(values, (column + index) * tile.pitch + vector * LANES, value)
                sizes[index] += abs(value)
        remaining -= step
    for index in range(LANES):
        store(tile.sizes, (column + index) * LANES, sizes[index])


@inner
def _copy_rows(
    columns: Columns, target: int, pack: Pack, offset: int, n_vectors: int, tile: Tile
) -> bool:
    """Copy the shifted rows, nulls and all, and tell whether they are free of nulls."""
    n_columns, step = tile.n_columns, LANES // pack.width
    start = tile.starts[0] + offset
    count = min(pack.longest - offset, n_vectors * step)
    upcoming = start + count if pack.width == 1 else pack.end + offset * LANES
    column = 0
    while column < n_columns:
        source = column + target if column == n_columns - 1 else column
        field = columns.layout[source]
        n_copied = max(1, min(field[ADJACENT], LANES, n_columns - column - (target > 0)))
        for index in range(n_copied):
            ahead = (field[POSITION] + index) * n_vectors * LANES * 8
            tile.upcoming[column + index] = field[ADDRESS] + upcoming * field[STRIDE] + ahead
        if field[KIND] == ONES:
            remaining = load(tile.lengths, 0) - offset
            size = splat(0.0)
            for vector in range(n_vectors):
                one = where(remaining > 0.0, 1.0, 0.0)
                store(tile.values, vector * LANES, one)
                size += one
                remaining -= step
            store(tile.sizes, 0, size)
        elif n_copied > 1:
            _split_rows(field, n_copied, pack, offset, n_vectors, tile, column)
        elif pack.width == 1:
            shift = tile.shift[column * LANES]
            size = read_column(
                field,
                start,
                count,
                shift,
                tile.values,
                column * tile.pitch,
                _prefetch_address(tile, column),
            )
            store(tile.sizes, column * LANES, size)
        else:
            _interleave(columns, source, pack, offset, n_vectors, tile, column)
        column += n_copied
    check = splat(0.0)
    for column in range(n_columns):
        check += load(tile.sizes, column * LANES)
    return not any_lane(~is_number(check))


@inline
def _usable(tile: Tile, at: int) -> Mask:
    """Mask the rows of one vector that have a positive weight and no null."""
    usable = load(tile.values, at) > 0.0
    for column in range(1, tile.n_columns):
        usable &= is_number(load(tile.values, column * tile.pitch + at))
    return usable


@inner
def _shift_to_first_row(columns: Columns, target: int, pack: Pack, tile: Tile) -> bool:
    """Take the shift from the first rows, if they are plainly usable, and tell if they were."""
    if columns.layout[0, KIND] != ONES or pack.longest == 0:
        return False
    check = splat(0.0)
    for column in range(1, tile.n_columns):
        field = columns.layout[column + target if column == tile.n_columns - 1 else column]
        if not is_float64(field):
            return False
        if pack.width == 1:
            first = splat(number_at(field[ADDRESS] + tile.starts[0] * field[STRIDE]))
        else:
            first = gather_at(field[ADDRESS], field[STRIDE], tile.starts)
        store(tile.shift, column * LANES, first)
        check += first
    return not any_lane(~is_finite(check))


@inner
def choose_shift(columns: Columns, target: int, pack: Pack, heaviest: bool, tile: Tile) -> bool:
    """Set each model's shift to an early usable row, or to its heaviest. Tell if any was found.

    A row of the data, unlike a mean, turns a constant column into exact zeros.
    """
    if not heaviest and _shift_to_first_row(columns, target, pack, tile):
        return True
    values, shift, found = tile.values, tile.shift, tile.scale
    for column in range(tile.n_columns):
        store(shift, column * LANES, 0.0)
        store(found, column * LANES, 0.0)
    best = splat(0.0)
    step = LANES // pack.width
    offset, n_vectors = 0, 0
    while offset < pack.longest:
        n_vectors = min(2 * n_vectors + 1, vectors_from(pack, offset))
        _copy_rows(columns, target, pack, offset, n_vectors, tile)
        for at in range(0, n_vectors * LANES, LANES):
            weight = load(values, at)
            better = _usable(tile, at) & (weight > best if heaviest else best == 0.0)
            best = where(better, weight, best)
            for column in range(1, tile.n_columns):
                value = load(values, column * tile.pitch + at)
                store(found, column * LANES, where(better, value, load(found, column * LANES)))
        offset += n_vectors * step
        searching = (best == 0.0) & (load(tile.lengths, 0) > offset)
        if not heaviest and not (
            any_lane(searching) and (pack.width > 1 or not any_lane(best > 0.0))
        ):
            break
    winner = 0
    if pack.width == 1:
        for lane in range(LANES):
            if lane_of(best, lane) > lane_of(best, winner):
                winner = lane
    for column in range(1, tile.n_columns):
        value = (
            splat(found[column * LANES + winner])
            if pack.width == 1
            else load(found, column * LANES)
        )
        # An infinite shift would make NaNs, which read as nulls.
        store(shift, column * LANES, where(is_finite(value), value, 0.0))
    return any_lane(best > 0.0)


@inline
def _add_count(tile: Tile, count: int, amount: Vector) -> None:
    store(tile.counts, count * LANES, load(tile.counts, count * LANES) + amount)


@inner
def _weigh(tile: Tile, n_vectors: int, weighted: bool, rooted: bool, scaled: bool) -> None:
    """Zero the rows that are dropped, and count, weight and scale the others."""
    values, factors = tile.values, tile.staging
    n_rows, weight_sum, log_sum = splat(0.0), splat(0.0), splat(0.0)
    for at in range(0, n_vectors * LANES, LANES):
        usable = _usable(tile, at)
        weight = where(usable, load(values, at), 0.0)
        kept = where(usable, 1.0, 0.0)
        n_rows += kept
        weight_sum += weight
        store(factors, at, kept)
        store(values, at, kept if rooted else weight)
        if weighted and rooted:
            log_sum += log(where(usable, weight, 1.0))
            store(factors, at, sqrt(weight))
    for column in range(0 if rooted else 1, tile.n_columns):
        scale = load(tile.scale, column * LANES) if scaled else splat(1.0)
        size = splat(0.0)
        for vector in range(n_vectors):
            at = column * tile.pitch + vector * LANES
            factor = load(factors, vector * LANES)
            value = where(factor > 0.0, load(values, at) * factor, 0.0)
            store(values, at, value * scale)
            size += abs(value)
        store(tile.sizes, column * LANES, size)
    _add_count(tile, N_ROWS, n_rows)
    _add_count(tile, WEIGHT_SUM, weight_sum)
    _add_count(tile, LOG_WEIGHT_SUM, log_sum)


@inner
def load_tile(
    columns: Columns, target: int, pack: Pack, offset: int, rooted: bool, scaled: bool, tile: Tile
) -> int:
    """Fill the tile from `offset` rows into the pack, and give its length in vectors.

    If `rooted`, each row is multiplied by the root of its weight, ready to be factored.
    """
    n_vectors = vectors_from(pack, offset)
    is_clean = _copy_rows(columns, target, pack, offset, n_vectors, tile)
    weighted = columns.layout[0, KIND] != ONES
    if is_clean and not weighted and not scaled:
        _add_count(tile, N_ROWS, load(tile.sizes, 0))
        _add_count(tile, WEIGHT_SUM, load(tile.sizes, 0))
    else:
        _weigh(tile, n_vectors, weighted, rooted, scaled)
    return n_vectors
