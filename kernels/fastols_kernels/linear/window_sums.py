"""The cross-products of a block's windows: each is a suffix of the earlier rows plus a prefix.

Consecutive rows lie in the lanes, so running sums within a vector give consecutive windows, and
those are already a wide pack. A pack's entries are the products' upper triangle, column by column,
then the count of rows and the sum of the weights' logarithms.
"""

from typing import NamedTuple

import numpy as np
from llvmlite import ir

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import Floats, Ints, aligned, round_up
from fastols_kernels.linalg.tiles import Tile, new_tile
from fastols_kernels.simd.primitives import INT, IR_VECTOR, LANES, VECTOR, Emitter, primitive
from fastols_kernels.simd.vectors import (
    Vector,
    lane_of,
    load,
    multiply_add,
    splat,
    store,
    total,
)

# After the model's columns, a tile has these. Each is summed by its product with `UNITS`.
KEPT, LOG_WEIGHTS, UNITS = range(3)
_N_TALLIES = 2
_DISTANCES = [1 << step for step in range(LANES.bit_length() - 1)]


class Sums(NamedTuple):
    """Scratch for one block."""

    earlier: Tile  # the rows before the pivot
    later: Tile
    firsts: Ints  # for each window, its first row in `earlier`
    suffixes: Floats  # of one product, from each earlier row
    chosen: Floats  # those of the windows
    packs: Floats
    pack_size: int


def block_rows(n_columns: int) -> int:
    """Give the most windows in a block, at which their products stay in cache."""
    return round_up(min(max(2**16 // n_columns**2, 16), 256))


def new_sums(n_columns: int) -> Sums:
    """Allocate the scratch."""
    most = block_rows(n_columns)
    n_entries = n_columns * (n_columns + 1) // 2 + _N_TALLIES
    pack_size = (n_entries | 1) * LANES  # odd, to spread the packs over the cache's sets
    later = new_tile(n_columns, round_up(most // LANES), n_prefetched=0)
    earlier = new_tile(n_columns, round_up((2 * most + n_columns) // LANES + 2))
    suffixes, chosen, packs = aligned(most + 2 * LANES, most, most // LANES * pack_size)
    firsts = np.empty(most, np.int64)
    earlier = earlier._replace(shift=later.shift)
    return Sums(earlier, later, firsts, suffixes, chosen, packs, pack_size)


def _running_sums(emit: Emitter, value: ir.Value, direction: int) -> ir.Value:
    """Sum finite lanes. To shift in zeros would be plainer, but stalls some processors."""
    for distance in _DISTANCES:
        sources = [lane - direction * distance for lane in range(LANES)]
        rotated = emit.shuffle(value, value, [source % LANES for source in sources])
        wanted = IR_VECTOR([float(0 <= source < LANES) for source in sources])
        value = multiply_add(emit, rotated, wanted, value)
    return value


@primitive(VECTOR, VECTOR)
def _prefixes(emit: Emitter, value: ir.Value) -> ir.Value:
    """Add to each lane those before it."""
    return _running_sums(emit, value, 1)


@primitive(VECTOR, VECTOR)
def _suffixes(emit: Emitter, value: ir.Value) -> ir.Value:
    """Add to each lane those after it."""
    return _running_sums(emit, value, -1)


@primitive(INT, INT, INT)
def entry_of(emit: Emitter, row: ir.Value, column: ir.Value) -> ir.Value:
    """Give where a product lies in its pack. The tallies are the top of a column after the last."""
    build, number = emit.ir, row.type
    before = build.lshr(build.mul(column, build.add(column, number(1))), number(1))
    return build.mul(build.add(before, row), number(LANES))


@inline
def _factors(tile: Tile, left: int, right: int, at: int) -> tuple[Vector, Vector]:
    return load(tile.values, left * tile.pitch + at), load(tile.values, right * tile.pitch + at)


@inline
def _sum_suffixes(left: int, right: int, n_apart: int, n_earlier: int, sums: Sums) -> None:
    """Sum a product from each of the first rows to the pivot. The rest are in every window."""
    carry, top = splat(0.0), (n_apart + LANES - 1) & -LANES
    for at in range(top, n_earlier, LANES):
        first, second = _factors(sums.earlier, left, right, at)
        carry = multiply_add(first, second, carry)
    carry = total(carry)
    store(sums.suffixes, top, carry)
    for vector in range(top // LANES - 1, -1, -1):
        first, second = _factors(sums.earlier, left, right, vector * LANES)
        within = _suffixes(first * second)
        store(sums.suffixes, vector * LANES, within + carry)
        carry += lane_of(within, 0)


@inline
def _add_prefixes(
    left: int, right: int, n_vectors: int, suffixes: Floats, step: int, entry: int, sums: Sums
) -> None:
    """Write a product of each window. Each pack's suffixes lie `step` after the last one's."""
    carry = splat(0.0)
    for vector in range(n_vectors):
        first, second = _factors(sums.later, left, right, vector * LANES)
        within = _prefixes(first * second)
        whole = within + carry + load(suffixes, vector * step)
        store(sums.packs, vector * sums.pack_size + entry, whole)
        carry += lane_of(within, LANES - 1)


@inner
def sum_windows(n_vectors: int, n_earlier: int, is_weighted: bool, sums: Sums) -> None:
    """Fill some packs from the tiles. Without weights the tallies are left out."""
    n_columns, n_windows = sums.later.n_columns, n_vectors * LANES
    n_apart, is_even = sums.firsts[n_windows - 1], True
    for window in range(n_windows):
        is_even &= sums.firsts[window] == window
    for column in range(n_columns + is_weighted):
        is_tally = column == n_columns
        for row in range(_N_TALLIES if is_tally else column + 1):
            left, right = (n_columns + row, n_columns + UNITS) if is_tally else (row, column)
            _sum_suffixes(left, right, n_apart, n_earlier, sums)
            suffixes, step = sums.suffixes, LANES if n_apart else 0
            if n_apart and not is_even:
                for window in range(n_windows):
                    sums.chosen[window] = sums.suffixes[np.uint64(sums.firsts[window])]
                suffixes = sums.chosen
            _add_prefixes(left, right, n_vectors, suffixes, step, entry_of(row, column), sums)
