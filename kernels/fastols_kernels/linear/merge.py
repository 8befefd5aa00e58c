"""Merging the states of two parts of a model into the state of all their rows.

The heavier part lends its shift. The other's factor is moved to that shift, which changes only
its first row, and is folded in by QR. Columns are scaled first, so no square overflows.
"""

from typing import NamedTuple

import numpy as np

from fastols_kernels.compiler.jit import inner, kernel
from fastols_kernels.layout import (
    LOG_WEIGHT_SUM,
    N_COUNTS,
    N_ROWS,
    SHIFT,
    WEIGHT_SUM,
    Floats,
    Ints,
    aligned,
    round_up,
    state_size,
)
from fastols_kernels.linalg.householder import Reflectors, fold_tile
from fastols_kernels.linalg.packs import EMPTY, factor_row, fetch, gather_rows, put, scatter_rows
from fastols_kernels.linalg.tiles import Tile
from fastols_kernels.linear.factor import rescale
from fastols_kernels.linear.swamping import CLEAR_RESIDUAL, LEAST_MARK, TINY_RESIDUAL, target_size
from fastols_kernels.simd.elementary import exp
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Mask,
    Vector,
    load,
    maximum,
    multiply_add,
    splat,
    store,
    unit_scale,
    where,
)


class Pairs(NamedTuple):
    """Rows of a table of states: two to merge, and where the result goes."""

    firsts: Ints
    seconds: Ints
    outs: Ints
    decays: Floats  # the logarithm of what the first's weights are multiplied by; may be empty


class Workspace(NamedTuple):
    """Scratch for one pack."""

    heavy: Floats
    light: Floats
    decays: Floats
    rows: Ints
    width: int


def new_workspace(n_columns: int, width: int) -> Workspace:
    """Allocate the scratch."""
    size = round_up(state_size(n_columns)) * width
    heavy, light, decays = aligned(size, size, LANES)
    return Workspace(heavy, light, decays, np.empty(LANES, np.int64), width)


@inner
def _decay(state: Floats, n_columns: int, width: int, decay: Vector) -> None:
    root = exp(decay * 0.5)
    for entry in range(factor_row(0, n_columns), factor_row(n_columns - 1, n_columns) + n_columns):
        put(state, entry, width, fetch(state, entry, width) * root)
    put(state, WEIGHT_SUM, width, fetch(state, WEIGHT_SUM, width) * root * root)
    logs = multiply_add(fetch(state, N_ROWS, width), decay, fetch(state, LOG_WEIGHT_SUM, width))
    put(state, LOG_WEIGHT_SUM, width, logs)


@inner
def _merge(n_entries: int, tile: Tile, reflectors: Reflectors, work: Workspace) -> None:
    heavy, light, width, n_columns = work.heavy, work.light, work.width, tile.n_columns
    is_swapped = fetch(light, WEIGHT_SUM, width) > fetch(heavy, WEIGHT_SUM, width)
    for at in range(0, n_entries * width, LANES):
        first, second = load(heavy, at), load(light, at)
        store(heavy, at, where(is_swapped, second, first))
        store(light, at, where(is_swapped, first, second))
    for count in range(N_COUNTS):
        put(heavy, count, width, fetch(heavy, count, width) + fetch(light, count, width))
    top = factor_row(0, n_columns)
    for column in range(n_columns):
        if column:
            gap = fetch(light, SHIFT + column, width) - fetch(heavy, SHIFT + column, width)
            moved = multiply_add(fetch(light, top, width), gap, fetch(light, top + column, width))
            put(light, top + column, width, moved)
        size = splat(0.0)
        for row in range(column + 1):
            at = factor_row(row, n_columns) + column
            size += abs(fetch(heavy, at, width)) + abs(fetch(light, at, width))
        store(tile.scale, column * LANES, unit_scale(size))
    rescale(n_columns, width, tile.scale, False, heavy)
    step, pitch = LANES // width, tile.pitch // width
    for begin in range(0, n_columns, tile.capacity * step):
        n_vectors = min((n_columns - begin + step - 1) // step, tile.capacity)
        for column in range(begin, n_columns):
            scale = load(tile.scale, column * LANES)
            for vector in range(n_vectors):
                store(tile.values, column * tile.pitch + vector * LANES, 0.0)
            for row in range(begin, min(begin + n_vectors * step, column + 1)):
                entry = fetch(light, factor_row(row, n_columns) + column, width)
                put(tile.values, column * pitch + row - begin, width, entry * scale)
        fold_tile(tile, n_vectors, begin, width, reflectors, heavy)
    rescale(n_columns, width, tile.scale, True, heavy)


@inner
def _take_mark(state: Floats, n_columns: int, width: int) -> tuple[Mask, Mask]:
    """Clear the states' marks. Mask those that had one, and those with a clear residual."""
    corner = factor_row(n_columns - 1, n_columns) + n_columns - 1
    residual = fetch(state, corner, width)
    put(state, corner, width, abs(residual))
    return residual < 0.0, residual > CLEAR_RESIDUAL * target_size(state, n_columns, width)


@inner
def _mark(state: Floats, n_columns: int, width: int, was_marked: Mask, was_clear: Mask) -> None:
    """Mark the merged states that had a marked part, or whose parts' residuals no longer show."""
    corner = factor_row(n_columns - 1, n_columns) + n_columns - 1
    residual, size = fetch(state, corner, width), target_size(state, n_columns, width)
    is_swamped = was_marked | (was_clear & (residual < TINY_RESIDUAL * size))
    put(state, corner, width, where(is_swamped, -maximum(residual, LEAST_MARK * size), residual))


@inner
def _take(rows: Ints, first: int, count: int, work: Workspace) -> None:
    for lane in range(work.width):
        work.rows[lane] = rows[first + lane] if lane < count else EMPTY


@kernel
def merge_pairs(
    states: Floats, pairs: Pairs, tile: Tile, reflectors: Reflectors, work: Workspace, out: Floats
) -> None:
    """Merge each pair. `out` may be `states`, if no pair reads a row that another writes."""
    for first in range(0, len(pairs.outs), work.width):
        count = min(len(pairs.outs) - first, work.width)
        _take(pairs.firsts, first, count, work)
        gather_rows(states, work.rows, work.width, work.heavy)
        _take(pairs.seconds, first, count, work)
        gather_rows(states, work.rows, work.width, work.light)
        if len(pairs.decays):
            for lane in range(LANES):
                work.decays[lane] = pairs.decays[first + min(lane, count - 1)]
            _decay(work.heavy, tile.n_columns, work.width, load(work.decays, 0))
        marked, clear = _take_mark(work.heavy, tile.n_columns, work.width)
        other_marked, other_clear = _take_mark(work.light, tile.n_columns, work.width)
        _merge(states.shape[1], tile, reflectors, work)
        _mark(work.heavy, tile.n_columns, work.width, marked | other_marked, clear | other_clear)
        _take(pairs.outs, first, count, work)
        scatter_rows(work.heavy, work.width, work.rows, out)
