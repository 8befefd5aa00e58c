"""A model for every row's window, with nothing ever subtracted.

Window `i` is rows `starts[i]` to `i`. A *block* is some consecutive windows that all hold its
first window's last row, the *pivot*, which lends the shift. Cross-products are summed from the
pivot backward (suffixes) and forward (prefixes), and a window is one of each. So the cost of a row
does not depend on the window, and a row that has left it is in neither sum. A long *core*, the
rows before the pivot that all of a block's windows share, arrives already factored.

A row's products are a few vectors, listed in `parts`. Those of `LANES` windows are transposed into
a wide pack, and solved directly or else by Cholesky. A window that neither answers stays `pending`.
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
    round_up,
)
from fastols_kernels.linalg.packs import EMPTY, factor_row, scatter_rows
from fastols_kernels.linalg.tiles import Tile, choose_shift, load_tile, open_pack
from fastols_kernels.linalg.triangles import Triangles
from fastols_kernels.linear import direct, factor, solve
from fastols_kernels.linear.solve import Settings, Solution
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
    multiply_add,
    registers,
    splat,
    store,
    transpose,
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

    rows: Floats  # each is the shifted, weighted columns, then a vector: 1 and its log weight
    suffixes: Floats
    sums: Floats
    lanes: Floats
    parts: Ints  # for each vector of products: its row of the square, and its first column
    offsets: Ints
    segment: Segments
    factoring: factor.Workspace
    solving: solve.Workspace
    direct: direct.Workspace
    n_parts: int
    pitch: int


def _parts(n_columns: int) -> list[tuple[int, int]]:
    upper = range(n_columns)
    return [(row, first) for row in upper for first in upper[row // LANES * LANES :: LANES]]


def block_rows(n_columns: int) -> int:
    """Give the most windows in a block, at which its suffixes stay in cache."""
    n_parts = n_columns * (n_columns // (2 * LANES) + 1)
    return round_up(min(max(2**15 // (n_parts * LANES), 16), 256))


def new_workspace(n_columns: int) -> Workspace:
    """Allocate the scratch."""
    most, parts = block_rows(n_columns), [*_parts(n_columns), (n_columns, round_up(n_columns))]
    pitch, size = round_up(n_columns) + LANES, len(parts) * LANES
    rows, suffixes, sums, lanes = aligned(
        (3 * most + n_columns + 4 * LANES) * pitch, (most + 1) * size, size, LANES
    )
    start, stop, slot = np.zeros((3, 1), np.int64)
    factoring = factor.new_workspace(n_columns, LANES)
    return Workspace(
        rows, suffixes, sums, lanes, np.array(parts).ravel(), np.empty(LANES, np.int64),
        Segments(start, stop, slot, 0, 1, 1), factoring,
        solve.new_workspace(n_columns, LANES)._replace(state=factoring.state),
        direct.new_workspace(n_columns), len(parts), pitch,
    )  # fmt: skip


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


@inline
def _is_unsafe(value: Vector) -> Mask:
    return ~(abs(value) < factor.LARGEST) | ((abs(value) < factor.SMALLEST) & (abs(value) > 0.0))


@inner
def _shift_to_pivot(
    columns: Columns, target: int, pivot: int, stop: int, tile: Tile, segment: Segments
) -> None:
    """Take the shift from the pivot, which every window holds, or else from the next usable row."""
    for row in range(pivot, stop):
        segment.starts[0], segment.stops[0] = row, row + 1
        if choose_shift(columns, target, open_pack(segment, segment.slots, 1, tile), False, tile):
            break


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
    at: int,
) -> bool:
    """Copy rows to `work.rows` from row `at`, and tell whether they can be squared safely."""
    segment, unsafe = work.segment, first_lanes(0)
    segment.starts[0], segment.stops[0] = start, stop
    pack = open_pack(segment, segment.slots, 1, tile)
    is_weighted = columns.layout[0, KIND] != ONES
    for offset in range(0, pack.longest, pack.tile_rows):
        for vector in range(load_tile(columns, target, pack, offset, True, False, tile)):
            row, roots = offset + vector * LANES, load(tile.values, vector * LANES)
            logs = 2.0 * log(where(roots > 0.0, roots, 1.0)) if is_weighted else splat(0.0)
            multiple = splat(1.0)
            if windows.rate:
                decays = _decays(windows, start + row, stop - 1, pivot, work.lanes)
                multiple, logs = exp(decays * 0.5), logs + decays
            for left in range(0, work.pitch, LANES):
                block = registers()
                if left < tile.n_columns:
                    for lane in range(LANES):
                        value = load(tile.values, (left + lane) * tile.pitch + vector * LANES)
                        block[lane] = value * multiple
                        unsafe |= _is_unsafe(block[lane])
                else:
                    block[0], block[1] = where(roots > 0.0, 1.0, 0.0), logs
                transpose(block)
                for lane in range(LANES):
                    store(work.rows, (at + row + lane) * work.pitch + left, block[lane])
    return not any_lane(unsafe)


@inner
def _load_core(core: Floats, decay: float, tile: Tile, work: Workspace, at: int) -> bool:
    """Copy a core's factor as if it were rows, at the block's shift, and start the counts."""
    n_columns, root, unsafe = tile.n_columns, lane_of(exp(splat(decay * 0.5)), 0), first_lanes(0)
    for row in range(n_columns):
        first, place = factor_row(row, n_columns), (at + row) * work.pitch
        for left in range(0, work.pitch, LANES):
            store(work.rows, place + left, 0.0)
        for column in range(row, n_columns):
            entry = core[first + column]
            if column and not row:
                entry += core[first] * (core[SHIFT + column] - tile.shift[column * LANES])
            work.rows[place + column] = entry * root
        for left in range(0, n_columns, LANES):
            unsafe |= _is_unsafe(load(work.rows, place + left))
    counts = (work.n_parts - 1) * LANES
    work.suffixes[counts] = core[N_ROWS]
    work.suffixes[counts + 1] = core[LOG_WEIGHT_SUM] + core[N_ROWS] * decay
    return not any_lane(unsafe)


@inner
def _sum_suffixes(first: int, n_apart: int, n_shared: int, n_columns: int, work: Workspace) -> None:
    """Make suffix `j` the sum of the shared rows, and of the last `j` rows before them."""
    size, rows, last = work.n_parts * LANES, work.rows, first + n_apart + n_shared - 1
    for step in range(n_apart + n_shared):
        at, before = (last - step) * work.pitch, max(step - n_shared, 0) * size
        after = before + size * (step >= n_shared)
        for part in range(work.n_parts):
            row, left = work.parts[2 * part], work.parts[2 * part + 1]
            scalar = rows[at + (row if row < n_columns else left)]
            sums = load(work.suffixes, before + part * LANES)
            store(
                work.suffixes,
                after + part * LANES,
                multiply_add(scalar, load(rows, at + left), sums),
            )


@inline
def _sum_windows(first: int, multiple: Vector, triangles: Triangles, work: Workspace) -> None:
    """Put the products of the next windows in a wide pack, and their counts in the row below."""
    rows, n_columns, pitch = work.rows, triangles.n_columns, work.pitch
    for part in range(work.n_parts):
        row, left = work.parts[2 * part], work.parts[2 * part + 1]
        sums, block = load(work.sums, part * LANES), registers()
        scalar = row if row < n_columns else left
        for lane in range(LANES):
            at = (first + lane) * pitch
            sums = multiply_add(rows[at + scalar], load(rows, at + left), sums)
            block[lane] = sums + load(work.suffixes, work.offsets[lane] + part * LANES)
        store(work.sums, part * LANES, sums)
        transpose(block)
        if row == n_columns:
            left, multiple = 0, splat(1.0)
        for lane in range(LANES):
            if left + lane < n_columns:
                place = (row * triangles.stride + left + lane) * LANES
                store(triangles.factor, place, block[lane] * multiple)


@inline
def _write_counts(
    lengths: Vector, decays: Vector, frequency: bool, triangles: Triangles, work: Workspace
) -> None:
    state, counts = work.factoring.state, triangles.n_columns * triangles.stride * LANES
    n_rows = load(triangles.factor, counts)
    store(state, N_ROWS * LANES, n_rows)
    store(state, N_DROPPED * LANES, lengths - n_rows)
    weights = load(triangles.factor, 0)  # from squared roots, so a count must be rounded
    store(state, WEIGHT_SUM * LANES, (weights + 2.0**52) - 2.0**52 if frequency else weights)
    store(state, LOG_WEIGHT_SUM * LANES, load(triangles.factor, counts + LANES) - n_rows * decays)


@kernel
def roll(
    columns: Columns,
    windows: Windows,
    blocks: Blocks,
    settings: Settings,
    tile: Tile,
    triangles: Triangles,
    work: Workspace,
    pending: Flags,
    states: Floats,
    solution: Solution,
) -> None:
    """Solve the windows of some blocks. `states` may be cut short after the counts."""
    starts, n_columns, rows = windows.starts, tile.n_columns, work.factoring.rows
    size, state = work.n_parts * LANES, work.factoring.state
    is_direct = (
        len(solution.summary) > 0 and settings.intercept and n_columns <= direct.MOST_COLUMNS
    )
    for block in range(len(blocks.cores)):
        pivot, stop, core = blocks.edges[block], blocks.edges[block + 1], blocks.cores[block]
        start, shared = starts[pivot], starts[stop - 1]
        for at in range(0, size, LANES):
            store(work.sums, at, 0.0)
            store(work.suffixes, at, 0.0)
        first = stop - pivot + LANES
        _shift_to_pivot(columns, blocks.target, pivot, stop, tile, work.segment)
        is_safe = _load_rows(columns, blocks.target, windows, pivot, stop, pivot, tile, work, 0)
        end = pivot if core == NO_CORE else shared
        if start < end:
            is_safe &= _load_rows(
                columns, blocks.target, windows, start, end, pivot, tile, work, first
            )
        if core != NO_CORE:
            decay = splat(0.0)
            if windows.rate:
                decay = _decays(windows, pivot - 1, pivot - 1, pivot, work.lanes)
            at = first + shared - start
            is_safe &= _load_core(blocks.core_states[core], lane_of(decay, 0), tile, work, at)
        if not is_safe:
            for window in range(pivot, stop):
                pending[window] = True
            continue
        n_shared = pivot - shared if core == NO_CORE else n_columns
        _sum_suffixes(first, shared - start, n_shared, n_columns, work)
        for column in range(1, n_columns):
            store(state, (SHIFT + column) * LANES, load(tile.shift, column * LANES))
        for top in range(pivot, stop, LANES):
            decays, multiple = splat(0.0), splat(1.0)
            if windows.rate:
                decays = _decays(windows, top, stop - 1, pivot, work.lanes)
                multiple = exp(-decays)
            for lane in range(LANES):
                window = min(top + lane, stop - 1)
                work.offsets[lane] = (shared - starts[window]) * size
                work.lanes[lane] = window + 1 - starts[window]
            _sum_windows(top - pivot, multiple, triangles, work)
            _write_counts(load(work.lanes, 0), decays, settings.frequency, triangles, work)
            for lane in range(LANES):
                rows[lane], window = EMPTY, top + lane
                if window < stop:
                    place = windows.places[window] if len(windows.places) else window
                    rows[lane], pending[window] = place * blocks.n_targets + blocks.target, False
            if is_direct and direct.solve_products(
                n_columns, settings, state, triangles, work.direct
            ):
                scatter_rows(state, LANES, rows, states)
                scatter_rows(work.direct.estimates, LANES, rows, solution.estimates)
                scatter_rows(work.direct.errors, LANES, rows, solution.errors)
                scatter_rows(work.direct.summary, LANES, rows, solution.summary)
                continue
            is_done = factor.factor_square(triangles, work.factoring)
            scatter_rows(state, LANES, rows, states)
            if len(solution.summary):  # the counts alone answer a window that is too short
                is_done |= load(state, N_ROWS * LANES) < settings.min_rows
                solve.solve_pack(0, settings, triangles, work.solving, rows, solution)
            done = bits_of(is_done)
            for lane in range(min(LANES, stop - top)):
                pending[top + lane] = not done >> lane & 1
