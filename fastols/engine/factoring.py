"""Chooses, for each segment, the fastest kernel that factors it accurately."""

from typing import NamedTuple

import numpy as np

from fastols_kernels import crossproducts, householder
from fastols_kernels.factor import factor_by_cholesky, factor_by_qr
from fastols_kernels.layout import Columns, Flags, Floats, Segments, aligned, round_up
from fastols_kernels.packs import new_plan, short_rows
from fastols_kernels.primitives import LANES
from fastols_kernels.tiles import new_tile
from fastols_kernels.triangles import new_triangles


class Routes(NamedTuple):
    """How many segments, counted once for each target, each method answered."""

    cholesky: int
    qr: int
    careful_qr: int


def _by_cholesky(
    columns: Columns, segments: Segments, n_columns: int, pending: Flags, states: Floats
) -> None:
    tile = new_tile(n_columns, crossproducts.tile_capacity(n_columns))
    products, sizes, squares = aligned(
        crossproducts.products_size(n_columns), n_columns * LANES, n_columns
    )
    factor_by_cholesky(
        columns,
        segments,
        max(short_rows(n_columns), 2 * n_columns),
        tile,
        new_triangles(n_columns, 1),
        (products, sizes, squares),
        np.empty(1, np.int64),
        pending,
        states,
    )


def _by_qr(
    columns: Columns,
    segments: Segments,
    n_columns: int,
    pending: Flags,
    states: Floats,
    careful: bool,
) -> None:
    longest_short = -1 if careful else short_rows(n_columns)
    width = LANES if longest_short > 0 else 1
    state, sizes = aligned(round_up(states.shape[1]) * width, n_columns * LANES)
    factor_by_qr(
        columns,
        segments,
        careful,
        new_plan(len(segments.starts), longest_short),
        new_tile(n_columns, householder.tile_capacity(n_columns)),
        householder.new_reflectors(n_columns),
        (state, sizes),
        np.empty(LANES, np.int64),
        pending,
        states,
    )


def factor_segments(columns: Columns, segments: Segments, states: Floats) -> Routes:
    """Write the state of each segment, for each of its targets."""
    n_columns = len(columns.layout) - segments.n_targets + 1
    pending = np.ones((segments.stop_target - segments.first_target, len(segments.starts)), bool)
    if (segments.stops - segments.starts).max() > max(short_rows(n_columns), 2 * n_columns):
        _by_cholesky(columns, segments, n_columns, pending, states)
    left = [pending.size]
    for careful in (False, True):
        left.append(int(np.count_nonzero(pending)))
        if left[-1]:
            _by_qr(columns, segments, n_columns, pending, states, careful)
    return Routes(left[0] - left[1], left[1] - left[2], left[2])
