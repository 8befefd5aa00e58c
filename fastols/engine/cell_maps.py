"""The row maps of cells, from those of their models with many dummies.

In a cell, a row of the model's columns is b P, where b has the few base columns and P is sparse.
With W the model's row map, its coordinates and residual are then b P W. The coordinates' part of
P W is U Q', where U is small and upper triangular, and the *basis* Q has orthonormal columns. So
b U has the row's leverage, and Q takes scores in those few coordinates back to the model's.
"""

from typing import NamedTuple

import numpy as np

from fastols.engine.buffers import ranges, sizes_of
from fastols.engine.row_maps import row_maps, whitener_rows
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.linear.cells import Patterns
from fastols_kernels.linear.solve import WHITENER_SHIFT


class CellMaps(NamedTuple):
    """Each cell's shifts of the base columns, and its P W."""

    shifts: Floats
    images: Floats

    def factored(self) -> tuple[Floats, Floats]:
        """Give each cell's own row map, and its basis."""
        n_cells, n_bases, _ = self.images.shape
        # A QR of the base columns in reverse makes the triangle an upper one.
        bases, triangles = np.linalg.qr(self.images[:, -2::-1, :-1].transpose(0, 2, 1))
        maps = np.zeros((n_cells, n_bases, n_bases))
        maps[:, :-1, :-1] = triangles.transpose(0, 2, 1)[:, ::-1, ::-1]
        maps[:, :, -1] = self.images[:, :, -1]
        return maps, bases[:, :, ::-1]


def cell_maps(whiteners: Floats, owners: Ints, patterns: Patterns, places: Ints) -> CellMaps:
    """Give the maps of some cells. Each has a row of `whiteners`, and a place in `patterns`."""
    from scipy import sparse

    n_columns, n_bases = len(patterns.bases), int(patterns.bases[-1]) + 1
    model_shifts = whitener_rows(whiteners, n_columns)[:, WHITENER_SHIFT].copy()
    model_shifts[:, 0] = 0
    # A base takes the shift of its first column, which then cancels exactly.
    shifts = model_shifts[:, np.unique(patterns.bases, return_index=True)[1]][owners]

    sizes = sizes_of(patterns.bounds)[places]
    entries, all_cells = ranges(patterns.bounds[places], sizes), np.arange(len(places))
    cells, columns = all_cells.repeat(sizes), patterns.columns[entries]
    multiples, bases = patterns.multiples[entries], patterns.bases[columns]
    moved = sparse.coo_array(sparse.csr_array(model_shifts)[owners])
    parts = [  # of P: the cells, the bases, the model's columns, and the values
        (all_cells, 0, 0, 1.0),
        (cells, bases, columns, multiples),
        (cells, 0, columns, multiples * shifts[cells, bases]),
        (moved.row.astype(np.int64), 0, moved.col, -moved.data),
    ]
    cells, bases, columns, values = map(
        np.concatenate, zip(*(np.broadcast_arrays(*part) for part in parts), strict=True)
    )
    expansion = sparse.csr_array(
        (values, (cells * n_bases + bases, owners[cells] * n_columns + columns)),
        (len(places) * n_bases, len(whiteners) * n_columns),
    )
    images = expansion @ row_maps(whiteners, n_columns).reshape(-1, n_columns)
    return CellMaps(shifts, images.reshape(len(places), n_bases, n_columns))
