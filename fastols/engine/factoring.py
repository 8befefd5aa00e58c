"""Chooses, for each segment, the fastest kernel that factors it accurately."""

from typing import NamedTuple

import numpy as np

from fastols_kernels import crossproducts, householder
from fastols_kernels.factor import factor_by_cholesky, factor_by_qr, new_workspace
from fastols_kernels.layout import Columns, Flags, Floats, Segments, aligned
from fastols_kernels.packs import new_plan, split_by_width
from fastols_kernels.tiles import new_tile
from fastols_kernels.triangles import new_triangles

_FEW_CELLS = 2**14  # so few that QR's better accuracy costs nothing


class Routes(NamedTuple):
    """How many segments, counted once for each target, each method answered."""

    cholesky: int
    qr: int
    careful_qr: int


def _by_cholesky(
    columns: Columns, segments: Segments, n_columns: int, width: int, pending: Flags, states: Floats
) -> None:
    factor_by_cholesky(
        columns,
        segments,
        new_plan(len(segments.starts), width),
        new_tile(
            n_columns, crossproducts.tile_capacity(n_columns), crossproducts.count_blocks(n_columns)
        ),
        new_triangles(n_columns, width),
        aligned(crossproducts.products_size(n_columns) * width)[0],
        new_workspace(n_columns, width),
        pending,
        states,
    )


def _by_qr(
    columns: Columns,
    segments: Segments,
    n_columns: int,
    width: int,
    pending: Flags,
    states: Floats,
    careful: bool,
) -> None:
    factor_by_qr(
        columns,
        segments,
        careful,
        new_plan(len(segments.starts), width),
        new_tile(n_columns, householder.tile_capacity(n_columns)),
        householder.new_reflectors(n_columns),
        new_workspace(n_columns, width),
        pending,
        states,
    )


def factor_segments(columns: Columns, segments: Segments, states: Floats) -> Routes:
    """Write the state of each segment, for each of its targets."""
    n_columns = len(columns.layout) - segments.n_targets + 1
    lengths = segments.stops - segments.starts
    everything = np.ones((segments.stop_target - segments.first_target, len(lengths)), bool)
    may_square = columns.n_rows * n_columns * len(everything) > _FEW_CELLS
    n_for_qr, n_for_care = 0, 0
    for width, pending in split_by_width(lengths, everything, n_columns):
        if may_square and (tried := pending & (lengths > 2 * n_columns)).any():
            pending ^= tried
            _by_cholesky(columns, segments, n_columns, width, tried, states)
            pending |= tried
        if n_left := int(np.count_nonzero(pending)):
            n_for_qr += n_left
            _by_qr(columns, segments, n_columns, width, pending, states, careful=False)
        if n_left := int(np.count_nonzero(pending)):
            n_for_care += n_left
            _by_qr(columns, segments, n_columns, width, pending, states, careful=True)
    return Routes(everything.size - n_for_qr, n_for_qr - n_for_care, n_for_care)
