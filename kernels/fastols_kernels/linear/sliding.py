"""A model for every row's window, with nothing ever subtracted.

Window `i` is rows `starts[i]` to `i`. A *block* is some consecutive windows that all hold its
first window's last row, the *pivot*, which lends the shift. Cross-products are summed from the
pivot backward (suffixes) and forward (prefixes), and a window is one of each. So the cost of a row
does not depend on the window, and a row that has left it is in neither sum. A long *core*, the
rows before the pivot that all of a block's windows share, arrives already factored.

`window_sums` gives the products of `LANES` windows as a wide pack, which is solved directly or else
by Cholesky. A window that neither answers stays `pending`.
"""

from typing import NamedTuple

import numpy as np

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import (
    KIND,
    LOG_WEIGHT_SUM,
    N_DROPPED,
    N_ROWS,
    SHIFT,
    WEIGHT_SUM,
    Columns,
    Flags,
    Floats,
    Ints,
    Segments,
    aligned,
)
from fastols_kernels.linalg.packs import EMPTY, factor_row, scatter_rows
from fastols_kernels.linalg.tiles import Tile, choose_shift, load_tile, open_pack
from fastols_kernels.linalg.triangles import Triangles
from fastols_kernels.linear import direct, factor, solve
from fastols_kernels.linear.solve import Settings, Solution
from fastols_kernels.linear.window_sums import (
    KEPT,
    LOG_WEIGHTS,
    UNITS,
    Sums,
    block_rows,
    entry_of,
    new_sums,
    sum_windows,
)
from fastols_kernels.simd.bits import bits_of
from fastols_kernels.simd.elementary import exp, log
from fastols_kernels.simd.memory import ONES
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Mask,
    Vector,
    any_lane,
    first_lanes,
    lane_of,
    load,
    splat,
    store,
    where,
)

NO_CORE = -1


class Windows(NamedTuple):
    """A window for each row."""

    starts: Ints
    places: Ints  # each one's place in the results; empty if they are in order
    clock: Ints  # each row's time, if weights decay; else empty
    rate: float  # at which the logarithm of a weight falls, per tick


class Blocks(NamedTuple):
    """Some blocks, for one target."""

    edges: Ints
    cores: Ints  # for each, a row of `core_states`, or NO_CORE
    core_states: Floats  # decayed to the row before the pivot
    target: int
    n_targets: int


class Workspace(NamedTuple):
    """Scratch for one block."""

    sums: Sums
    lengths: Floats  # of the windows
    lanes: Floats
    segment: Segments
    factoring: factor.Workspace
    solving: solve.Workspace
    direct: direct.Workspace


def new_workspace(n_columns: int) -> Workspace:
    """Allocate the scratch."""
    start, stop, slot = np.zeros((3, 1), np.int64)
    lengths, lanes = aligned(block_rows(n_columns), LANES)
    factoring = factor.new_workspace(n_columns, LANES)
    return Workspace(
        new_sums(n_columns),
        lengths,
        lanes,
        Segments(start, stop, slot, 0, 1, 1),
        factoring,
        solve.new_workspace(n_columns, LANES)._replace(state=factoring.state),
        direct.new_workspace(n_columns),
    )


@kernel
def find_starts(ticks: Ints, bounds: Ints, length: int, starts: Ints) -> None:
    """Start each row's window less than `length` ticks before it, or rows if there are no ticks."""
    for group in range(len(bounds) - 1):
        start = bounds[group]
        for row in range(start, bounds[group + 1]):
            if len(ticks):
                while start < row and np.uint64(ticks[row] - ticks[start]) >= np.uint64(length):
                    start += 1
            else:
                start = max(start, row - length + 1)
            starts[row] = start


@kernel
def find_pivots(starts: Ints, stops: Ints, firsts: Ints) -> int:
    """Cut windows into runs that all overlap the run's first, and count the runs."""
    count = 0
    for window in range(len(starts)):
        if not count or starts[window] >= stops[firsts[count - 1]]:
            firsts[count] = window
            count += 1
    return count


@kernel
def plan_blocks(windows: Windows, most: int, most_decay: float, edges: Ints) -> int:
    """Write the edges of the blocks, and count the blocks."""
    starts, clock, count, pivot = windows.starts, windows.clock, 0, 0
    while pivot < len(starts):
        stop, latest_start = pivot + 1, min(pivot, starts[pivot] + most)
        while stop < min(pivot + most, len(starts)) and starts[stop] <= latest_start:
            if len(clock) and np.uint64(clock[stop] - clock[pivot]) * windows.rate > most_decay:
                break
            stop += 1
        edges[count], count = pivot, count + 1
        pivot += (stop - pivot) & -LANES if stop - pivot > LANES else stop - pivot
    edges[count] = pivot
    return count


@inline
def _decays(windows: Windows, first: int, last: int, pivot: int, lanes: Floats) -> Vector:
    """Give the logarithms of some rows' weights, beside the pivot's."""
    for lane in range(LANES):
        row = min(first + lane, last)
        gap = windows.clock[max(row, pivot)] - windows.clock[min(row, pivot)]
        lanes[lane] = np.uint64(gap) * (windows.rate if row > pivot else -windows.rate)
    return load(lanes, 0)


@inner
def _shift_to_pivot(
    columns: Columns, target: int, pivot: int, stop: int, tile: Tile, segment: Segments
) -> None:
    """Take the shift from the pivot, which every window holds, or else from the next usable row."""
    for row in range(pivot, stop):
        segment.starts[0], segment.stops[0] = row, row + 1
        if choose_shift(columns, target, open_pack(segment, segment.slots, 1, tile), False, tile):
            break


@inline
def _is_weighted(columns: Columns, windows: Windows) -> bool:
    return columns.layout[0, KIND] != ONES or windows.rate != 0.0


@inline
def _store_tallies(tile: Tile, at: int, kept: Vector, logs: Vector) -> None:
    top = tile.n_columns * tile.pitch + at
    store(tile.values, top + KEPT * tile.pitch, kept)
    store(tile.values, top + LOG_WEIGHTS * tile.pitch, logs)
    store(tile.values, top + UNITS * tile.pitch, 1.0)


@inner
def _load_rows(
    columns: Columns,
    target: int,
    windows: Windows,
    start: int,
    stop: int,
    pivot: int,
    tile: Tile,
    work: Workspace,
) -> int:
    """Fill a tile with some weighted rows, and count them with their padding."""
    if start == stop:
        return 0
    segment = work.segment
    segment.starts[0], segment.stops[0] = start, stop
    pack = open_pack(segment, segment.slots, 1, tile)
    count = load_tile(columns, target, pack, 0, True, False, tile) * LANES
    for at in range(0, count if _is_weighted(columns, windows) else 0, LANES):
        roots, logs = load(tile.values, at), splat(0.0)
        if columns.layout[0, KIND] != ONES:
            logs = 2.0 * log(where(roots > 0.0, roots, 1.0))
        if windows.rate:
            decays = _decays(windows, start + at, stop - 1, pivot, work.lanes)
            multiple, logs = exp(decays * 0.5), logs + decays
            for column in range(tile.n_columns):
                place = column * tile.pitch + at
                store(tile.values, place, load(tile.values, place) * multiple)
        _store_tallies(tile, at, where(roots > 0.0, 1.0, 0.0), where(roots > 0.0, logs, 0.0))
    return count


@inner
def _load_core(core: Floats, decay: float, tile: Tile, first_row: int) -> int:
    """Add a core's factor to a tile as if it were rows, at the tile's shift. Give the new count."""
    n_columns, root = tile.n_columns, lane_of(exp(splat(decay * 0.5)), 0)
    count = first_row + ((n_columns + LANES - 1) & -LANES)
    for at in range(first_row, count, LANES):
        for column in range(n_columns):
            store(tile.values, column * tile.pitch + at, 0.0)
        is_first = first_lanes(at == first_row)
        logs = core[LOG_WEIGHT_SUM] + core[N_ROWS] * decay
        _store_tallies(tile, at, where(is_first, core[N_ROWS], 0.0), where(is_first, logs, 0.0))
    for row in range(n_columns):
        first = factor_row(row, n_columns)
        for column in range(row, n_columns):
            entry = core[first + column]
            if column and not row:
                entry += core[first] * (core[SHIFT + column] - tile.shift[column * LANES])
            tile.values[column * tile.pitch + first_row + row] = entry * root
    return count


@inner
def _can_square(tile: Tile, count: int) -> bool:
    """Tell whether a tile's first rows are free of values that would overflow or lose digits."""
    unsafe = first_lanes(0)
    for column in range(tile.n_columns):
        for vector in range(count // LANES):
            size = abs(load(tile.values, column * tile.pitch + vector * LANES))
            unsafe |= ~(size < factor.LARGEST) | ((size < factor.SMALLEST) & (size > 0.0))
    return not any_lane(unsafe)


@inner
def _sum_block(
    columns: Columns, windows: Windows, blocks: Blocks, block: int, work: Workspace
) -> bool:
    """Put the products of a block's windows in its packs, and tell whether that was safe."""
    pivot, stop, core = blocks.edges[block], blocks.edges[block + 1], blocks.cores[block]
    starts, sums, target = windows.starts, work.sums, blocks.target
    start, end = starts[pivot], pivot if core == NO_CORE else starts[stop - 1]
    _shift_to_pivot(columns, target, pivot, stop, sums.later, work.segment)
    n_later = _load_rows(columns, target, windows, pivot, stop, pivot, sums.later, work)
    n_earlier = _load_rows(columns, target, windows, start, end, pivot, sums.earlier, work)
    if core != NO_CORE:
        decay = splat(0.0)
        if windows.rate:
            decay = _decays(windows, pivot - 1, pivot - 1, pivot, work.lanes)
        n_earlier = _load_core(blocks.core_states[core], lane_of(decay, 0), sums.earlier, n_earlier)
    if not (_can_square(sums.later, n_later) and _can_square(sums.earlier, n_earlier)):
        return False
    for index in range(n_later):  # the last window also fills the spare lanes
        window = min(pivot + index, stop - 1)
        first = starts[np.uint64(window)]
        sums.firsts[index], work.lengths[index] = first - start, window + 1 - first
    sum_windows(n_later // LANES, n_earlier, _is_weighted(columns, windows), sums)
    return True


@inline
def _rounded(count: Vector) -> Vector:
    """Round a count that came from squared roots."""
    return (count + 2.0**52) - 2.0**52


@inline
def _write_counts(
    pack: int, decays: Vector, is_weighted: bool, frequency: bool, work: Workspace
) -> None:
    state, sums = work.factoring.state, work.sums
    at, n_columns = pack * sums.pack_size, sums.later.n_columns
    weights = load(sums.packs, at)
    n_rows, logs = _rounded(weights), splat(0.0)
    if is_weighted:
        n_rows = load(sums.packs, at + entry_of(KEPT, n_columns))
        logs = load(sums.packs, at + entry_of(LOG_WEIGHTS, n_columns)) - n_rows * decays
    store(state, N_ROWS * LANES, n_rows)
    store(state, N_DROPPED * LANES, load(work.lengths, pack * LANES) - n_rows)
    store(state, WEIGHT_SUM * LANES, _rounded(weights) if frequency else weights)
    store(state, LOG_WEIGHT_SUM * LANES, logs)


@inline
def _age(pack: int, decays: Vector, sums: Sums) -> None:
    """Turn weights beside the pivot's into weights beside those of the windows' last rows."""
    first, multiple = pack * sums.pack_size, exp(-decays)
    for at in range(first, first + entry_of(0, sums.later.n_columns), LANES):
        store(sums.packs, at, load(sums.packs, at) * multiple)


@inner
def _solve_by_cholesky(
    pack: int, settings: Settings, triangles: Triangles, work: Workspace, solution: Solution
) -> Mask:
    """Factor a pack into the state, solve it if there is a solution, and mask what is answered."""
    for column in range(triangles.n_columns):
        for row in range(column + 1):
            product = load(work.sums.packs, pack * work.sums.pack_size + entry_of(row, column))
            store(triangles.factor, (row * triangles.stride + column) * LANES, product)
    is_done = factor.factor_square(triangles, work.factoring)
    if len(solution.summary):  # the counts alone answer a window that is too short
        is_done |= load(work.factoring.state, N_ROWS * LANES) < settings.min_rows
        solve.solve_pack(0, settings, triangles, work.solving, work.factoring.rows, solution)
    return is_done


@kernel
def roll(
    columns: Columns,
    windows: Windows,
    blocks: Blocks,
    settings: Settings,
    triangles: Triangles,
    work: Workspace,
    pending: Flags,
    states: Floats,
    solution: Solution,
) -> None:
    """Solve the windows of some blocks. `states` may be cut short after the counts."""
    sums, n_columns, is_weighted = work.sums, triangles.n_columns, _is_weighted(columns, windows)
    rows, state = work.factoring.rows, work.factoring.state
    is_direct = (
        len(solution.summary) > 0 and settings.intercept and n_columns <= direct.MOST_COLUMNS
    )
    for block in range(len(blocks.cores)):
        pivot, stop = blocks.edges[block], blocks.edges[block + 1]
        is_safe = _sum_block(columns, windows, blocks, block, work)
        for window in range(pivot, stop):
            pending[np.uint64(window)] = not is_safe
        for column in range(1, n_columns):
            store(state, (SHIFT + column) * LANES, load(sums.later.shift, column * LANES))
        for top in range(pivot, stop if is_safe else pivot, LANES):
            pack, decays = (top - pivot) // LANES, splat(0.0)
            if windows.rate:
                decays = _decays(windows, top, stop - 1, pivot, work.lanes)
                _age(pack, decays, sums)
            _write_counts(pack, decays, is_weighted, settings.frequency, work)
            for lane in range(LANES):
                window = min(top + lane, stop - 1)
                place = windows.places[np.uint64(window)] if len(windows.places) else window
                model = place * blocks.n_targets + blocks.target
                rows[lane] = model if top + lane < stop else EMPTY
            products = direct.Products(sums.packs, pack * sums.pack_size, n_columns)
            if is_direct and direct.solve_products(products, settings, state, work.direct):
                scatter_rows(work.direct.estimates, LANES, rows, solution.estimates)
                scatter_rows(work.direct.errors, LANES, rows, solution.errors)
                scatter_rows(work.direct.summary, LANES, rows, solution.summary)
            else:
                done = bits_of(_solve_by_cholesky(pack, settings, triangles, work, solution))
                for lane in range(min(LANES, stop - top)):
                    pending[top + lane] = not done >> lane & 1
            scatter_rows(state, LANES, rows, states)
