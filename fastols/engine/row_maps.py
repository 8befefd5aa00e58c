"""Whiteners as plain matrices, so that a second pass can run on other columns than the fit's.

A model's *row map* is upper triangular. It takes a shifted row, with its one and its target, to
the row's coordinates and its residual.
"""

import numpy as np

from fastols_kernels.layout import Floats
from fastols_kernels.linear.solve import WHITENER_SCALE, WHITENER_SHIFT, WHITENER_SQUARE


def whitener_rows(packed: Floats, n_columns: int) -> Floats:
    """View each packed whitener as its rows."""
    return packed.reshape(len(packed), WHITENER_SQUARE + n_columns, n_columns)


def row_maps(packed: Floats, n_columns: int) -> Floats:
    """Give the row maps of some packed whiteners."""
    rows = whitener_rows(packed, n_columns)
    scale, maps = rows[:, WHITENER_SCALE], np.triu(rows[:, WHITENER_SQUARE:])
    maps[:, :, -1] /= scale[:, -1:]
    return maps * scale[:, :, None]


def pack_row_maps(maps: Floats, shifts: Floats) -> Floats:
    """Give packed whiteners that have these row maps, and no aliased column."""
    n_models, n_columns = shifts.shape
    rows = np.zeros((n_models, WHITENER_SQUARE + n_columns, n_columns))
    rows[:, WHITENER_SHIFT], rows[:, WHITENER_SCALE], rows[:, WHITENER_SQUARE:] = shifts, 1, maps
    return rows.reshape(n_models, (WHITENER_SQUARE + n_columns) * n_columns)
