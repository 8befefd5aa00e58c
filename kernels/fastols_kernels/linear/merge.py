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
from fastols_kernels.simd.elementary import exp
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import Vector, load, multiply_add, splat, store, unit_scale, where


class Pairs(NamedTuple):
    """Rows of a table of states: two to merge, and where the result goes."""

    firsts: Ints
    seconds: Ints
    outs: Ints
    fades: Floats  # the logarithm of what the first's weights are multiplied by; may be empty


class Workspace(NamedTuple):
    """Scratch for one pack."""

    heavy: Floats
    light: Floats
    fades: Floats
    rows: Ints
    width: int


def new_workspace(n_columns: int, width: int) -> Workspace:
    """Allocate the scratch."""
    size = round_up(state_size(n_columns)) * width
    heavy, light, fades = aligned(size, size, LANES)
    return Workspace(heavy, light, fades, np.empty(LANES, np.int64), width)


@inner
def _fade(state: Floats, n_columns: int, width: int, fade: Vector) -> None:
    root = exp(fade * 0.5)
    for entry in range(factor_row(0, n_columns), factor_row(n_columns - 1, n_columns) + n_columns):
        put(state, entry, width, fetch(state, entry, width) * root)
    put(state, WEIGHT_SUM, width, fetch(state, WEIGHT_SUM, width) * root * root)
    logs = multiply_add(fetch(state, N_ROWS, width), fade, fetch(state, LOG_WEIGHT_SUM, width))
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
        if len(pairs.fades):
            for lane in range(LANES):
                work.fades[lane] = pairs.fades[first + min(lane, count - 1)]
            _fade(work.heavy, tile.n_columns, work.width, load(work.fades, 0))
        _merge(states.shape[1], tile, reflectors, work)
        _take(pairs.outs, first, count, work)
        scatter_rows(work.heavy, work.width, work.rows, out)
