"""Cholesky for short segments of a few float64 columns, whose products all fit in registers.

Copying such rows to a tile costs more than multiplying them. So each segment is read where it
lies, with consecutive rows in the lanes, and only its sums are interleaved into a wide pack.
"""

import math

import numpy as np

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import (
    ADDRESS,
    BIT_OFFSET,
    KIND,
    LOG_WEIGHT_SUM,
    N_DROPPED,
    N_ROWS,
    SHIFT,
    STRIDE,
    VALIDITY,
    WEIGHT_SUM,
    Columns,
    Flags,
    Floats,
    Ints,
    Segments,
    aligned,
    round_up,
)
from fastols_kernels.linalg.packs import EMPTY
from fastols_kernels.linalg.triangles import Triangles
from fastols_kernels.linear.factor import LARGEST, SMALLEST, Workspace, deliver, factor_square
from fastols_kernels.simd.bits import bits_of, count_bits, lowest_bit
from fastols_kernels.simd.memory import FLOAT, ONES, bits_at, load_some_at, number_at, prefetch
from fastols_kernels.simd.primitives import LANES, REGISTERS
from fastols_kernels.simd.vectors import (
    Mask,
    Registers,
    any_lane,
    first_lanes,
    is_number,
    load,
    multiply_add,
    registers,
    store,
    totals,
    transpose,
    where,
)

MOST_VALUES = 6 if REGISTERS == 32 else 3  # the predictors and the target
_FEW_VALUES = 3
_SUMS_SIZE = round_up(MOST_VALUES * (MOST_VALUES + 3) // 2)
N_SOURCES = 3 * MOST_VALUES + 1
_BYTES_AHEAD = 3072


def suits(layout: Ints, n_columns: int) -> bool:
    """Tell whether the columns are few, unweighted, and contiguous float64."""
    if not 2 <= n_columns <= MOST_VALUES + 1 or layout[0, KIND] != ONES:
        return False
    return layout[1:, STRIDE : KIND + 1].tolist() == [[8, 8, FLOAT]] * (len(layout) - 1)


def new_scratch() -> tuple[Ints, Floats, Floats]:
    """Allocate room for a pack's members and sources, each lane's sums, and those interleaved."""
    by_lane, packed = aligned(*[_SUMS_SIZE * LANES] * 2)
    return np.empty(LANES + N_SOURCES, np.int64), by_lane, packed


@inner
def locate_values(columns: Columns, target: int, n_values: int, sources: Ints) -> None:
    """Write each column's address, bitmap and first bit, and last whether any has a bitmap."""
    sources[3 * MOST_VALUES] = 0
    for value in range(MOST_VALUES):
        # The target also stands in for any spare columns.
        field = columns.layout[value + 1 if value < n_values - 1 else n_values + target]
        sources[value], sources[MOST_VALUES + value] = field[ADDRESS], field[VALIDITY]
        sources[2 * MOST_VALUES + value] = field[BIT_OFFSET]
        sources[3 * MOST_VALUES] |= field[VALIDITY]


@inline
def read_values(sources: Ints, row: int, stop: int, count: int, values: Registers) -> Mask:
    """Read a vector of rows from `count` columns, and mask the rows that have no null."""
    present = usable = first_lanes(stop - row)
    for value in range(count):
        address = sources[value] + 8 * row
        prefetch(address + _BYTES_AHEAD)
        values[value] = load_some_at(address, present)
        usable &= is_number(values[value])
    if sources[3 * MOST_VALUES]:
        for value in range(count):
            if sources[MOST_VALUES + value]:
                bit = sources[2 * MOST_VALUES + value] + row
                usable &= bits_at(sources[MOST_VALUES + value], bit, min(stop - row, LANES))
    return usable


@inline
def _sum_segment(
    sources: Ints, start: int, stop: int, count: int, lane: int, state: Floats, by_lane: Floats
) -> None:
    """Sum a segment's shifted values and their products. The shift is its first usable row."""
    values, sums, n_rows = registers(), registers(), 0
    first = start
    for row in range(start, stop, LANES):
        bits = bits_of(read_values(sources, row, stop, count, values))
        if bits:
            first = row + lowest_bit(bits)
            break
    shifts = registers()
    for value in range(count):
        shift = number_at(sources[value] + 8 * first)
        # Those of spare columns lie where the factor will be written.
        state[(SHIFT + 1 + value) * LANES + lane] = shift
        shifts[value] = shift
    for row in range(first, stop, LANES):
        usable = read_values(sources, row, stop, count, values)
        n_rows += count_bits(bits_of(usable))
        for value in range(count):
            values[value] = where(usable, values[value] - shifts[value], 0.0)
            at = value * (value + 3) // 2
            sums[at] += values[value]
            for other in range(count):
                if other <= value:
                    place = at + 1 + other
                    sums[place] = multiply_add(values[value], values[other], sums[place])
    for part in range((count * (count + 3) // 2 + LANES - 1) // LANES):
        store(by_lane, lane * _SUMS_SIZE + part * LANES, totals(sums, part * LANES))
    state[N_ROWS * LANES + lane] = state[WEIGHT_SUM * LANES + lane] = n_rows
    state[N_DROPPED * LANES + lane] = stop - start - n_rows


@inner
def _has_tiny_steps(sources: Ints, value: int, start: int, stop: int, shift: float) -> bool:
    """Tell whether a column whose squares add up to zero is not constant, but has underflowed."""
    for row in range(start, stop, LANES):
        present = first_lanes(stop - row)
        if sources[MOST_VALUES + value]:
            bit = sources[2 * MOST_VALUES + value] + row
            present &= bits_at(sources[MOST_VALUES + value], bit, min(stop - row, LANES))
        step = abs(load_some_at(sources[value] + 8 * row, present) - shift)
        if any_lane(present & (step > 0.0) & (step < SMALLEST)):
            return True
    return False


@inner
def _to_square(by_lane: Floats, packed: Floats, state: Floats, triangles: Triangles) -> None:
    """Interleave the lanes' sums into the upper triangle that is to be factored."""
    for first in range(0, _SUMS_SIZE, LANES):
        block = registers()
        for lane in range(LANES):
            block[lane] = load(by_lane, lane * _SUMS_SIZE + first)
        transpose(block)
        for lane in range(LANES):
            store(packed, (first + lane) * LANES, block[lane])
    store(triangles.factor, 0, load(state, N_ROWS * LANES))
    at = 0
    for column in range(1, triangles.n_columns):
        for row in range(column + 1):
            store(triangles.factor, (row * triangles.stride + column) * LANES, load(packed, at))
            at += LANES


@inner
def _out_of_range(
    sources: Ints, segments: Segments, members: Ints, n_columns: int, work: Workspace
) -> Mask:
    """Mask the models with no rows, an infinity, or a column that cannot safely be squared."""
    is_safe = load(work.squares, 0) > 0.0
    for column in range(1, n_columns):
        at = column * LANES
        if any_lane(load(work.squares, at) == 0.0):
            for lane in range(LANES):
                segment, shift = members[lane], work.state[(SHIFT + column) * LANES + lane]
                if segment != EMPTY and work.squares[at + lane] == 0.0:
                    start, stop = segments.starts[segment], segments.stops[segment]
                    if _has_tiny_steps(sources, column - 1, start, stop, shift):
                        work.squares[at + lane] = math.nan
        square = load(work.squares, at)
        is_safe &= (square == 0.0) | ((square >= SMALLEST**2) & (square <= LARGEST**2))
    return ~is_safe


@kernel
def factor_in_place(
    columns: Columns,
    segments: Segments,
    words: Ints,
    by_lane: Floats,
    packed: Floats,
    triangles: Triangles,
    work: Workspace,
    pending: Flags,
    states: Floats,
) -> None:
    """Do as `factor_by_cholesky` does, for segments that have rows."""
    n_values, members, sources = triangles.n_columns - 1, words[:LANES], words[LANES:]
    for target in range(segments.first_target, segments.stop_target):
        wanted = pending[target - segments.first_target]
        locate_values(columns, target, n_values, sources)
        lane = 0
        for segment in range(len(wanted)):
            if wanted[segment]:
                start, stop = segments.starts[segment], segments.stops[segment]
                # A constant count of columns lets the sums stay in registers.
                if MOST_VALUES > _FEW_VALUES and n_values > _FEW_VALUES:
                    _sum_segment(sources, start, stop, MOST_VALUES, lane, work.state, by_lane)
                else:
                    _sum_segment(sources, start, stop, _FEW_VALUES, lane, work.state, by_lane)
                members[lane] = segment
                lane += 1
            if lane == LANES or (lane and segment == len(wanted) - 1):
                for spare in range(lane, LANES):
                    members[spare] = EMPTY
                store(work.state, LOG_WEIGHT_SUM * LANES, 0.0)
                _to_square(by_lane, packed, work.state, triangles)
                failed = ~factor_square(triangles, work)
                failed |= _out_of_range(sources, segments, members, n_values + 1, work)
                deliver(segments, members, target, LANES, failed, work, wanted, states)
                lane = 0
