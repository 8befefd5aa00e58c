"""Models' whiteners as NumPy arrays, for the statistics that are a few lines of linear algebra.

Arrays have a row per model and a place for each column before the target, the ones included.
Unless a name says otherwise they are in scaled units, where no square overflows.
"""

import itertools
from typing import Any

import numpy as np

from fastols.engine.caching import cached
from fastols_kernels.layout import SHIFT, Flags, Floats
from fastols_kernels.linear.solve import (
    WHITENER_SCALE,
    WHITENER_SHIFT,
    WHITENER_SQUARE,
    WHITENER_TOLERANCE,
)


def lengths(vectors: Floats) -> Floats:
    """Give the length of each vector along the last axis."""
    return np.sqrt(np.einsum("...i,...i->...", vectors, vectors))


def shifted_factors(states: Floats, size: int) -> Floats:
    """Give each state's factor as a square."""
    squares = np.zeros((len(states), size, size))
    squares[:, *np.triu_indices(size)] = states[:, SHIFT + size :]
    return squares


def pack_factors(counts: Floats, shifts: Floats, squares: Floats) -> Floats:
    """Make states from their parts."""
    return np.ascontiguousarray(
        np.hstack([counts, shifts, squares[:, *np.triu_indices(squares.shape[1])]])
    )


def refactored(counts: Floats, shifts: Floats, columns: Floats) -> Floats:
    """Make states from stacks of columns that are not triangular, such as part of a factor."""
    is_finite: Any = np.isfinite(columns).all(axis=(1, 2))
    n_missing = max(columns.shape[2] - columns.shape[1], 0)
    padded = np.pad(
        np.where(is_finite[:, None, None], columns, 0), ((0, 0), (0, n_missing), (0, 0))
    )
    factors = np.asarray(np.linalg.qr(padded, mode="r"))
    factors *= np.where(np.diagonal(factors, axis1=1, axis2=2) < 0, -1, 1)[:, :, None]
    factors[~is_finite] = np.nan
    return pack_factors(counts, shifts, factors)


def swap_last_columns(states: Floats, n_columns: int) -> None:
    """Exchange each state's last predictor and its target, in place.

    The two change places in the shift and in each row of the factor. One Givens rotation then makes
    its last two rows triangular again.
    """
    ends = [*itertools.accumulate(range(n_columns, 2, -1), initial=SHIFT + n_columns)]
    lefts, rights = [end - 2 for end in ends], [end - 1 for end in ends]
    states[:, lefts + rights] = states[:, rights + lefts]
    first, along, across = states[:, -3:].T.copy()
    with np.errstate(all="ignore"):
        length = np.hypot(along, across)
        states[:, -3] = length
        states[:, -2] = np.where(length == 0, 0, first * (along / length))
        states[:, -1] = np.where(length == 0, first, first * (across / length))


class Whitener:
    """The whiteners of some models, with their states."""

    def __init__(self, packed: Floats, states: Floats, n_columns: int, intercept: bool) -> None:
        rows = packed.reshape(len(packed), WHITENER_SQUARE + n_columns, n_columns)
        self._states, self._n_columns, self.first_term = states, n_columns, 1 - intercept
        self._square = rows[:, WHITENER_SQUARE:-1, :-1]
        self._shift = rows[:, WHITENER_SHIFT, :-1]
        self.scale, self.target_scale = rows[:, WHITENER_SCALE, :-1], rows[:, WHITENER_SCALE, -1]
        self.tolerance = rows[:, WHITENER_TOLERANCE, :-1]
        self.is_aliased: Flags = np.diagonal(self._square, axis1=1, axis2=2) == 0  # or left out
        # The target's coordinates. Their squares are the sequential sums of squares.
        self.effects = rows[:, -1, :-1]

    def _unshifted(self, vectors: Floats) -> Floats:
        """Give the intercept's entry its usual meaning, in vectors that run down axis 1."""
        shift = self._shift * self.scale / self.scale[:, :1]
        vectors[:, 0] -= np.einsum("mi,mij->mj", shift, vectors)
        return vectors

    @cached
    def inverse(self) -> Floats:
        """The map from coordinates to estimates, with a row for each column."""
        return self._unshifted(np.triu(self._square))

    @cached
    def relations(self) -> Floats:
        """A combination of columns that is zero, down each aliased column's place."""
        vectors = np.tril(self._square, -1).transpose(0, 2, 1)
        return self._unshifted(
            vectors + np.eye(self._n_columns - 1) * (self.tolerance > 0)[:, None, :]
        )

    @cached
    def involved(self) -> Flags:
        """Whether each column, down axis 1, takes part in each aliased column's relation."""
        return abs(self.relations) > lengths(self.inverse)[:, :, None] * self.tolerance[:, None, :]

    def breaks(self, combinations: Floats) -> Flags:
        """Tell which aliased columns confound each combination of estimates."""
        uncertainty = lengths(combinations @ self.inverse)[:, :, None] * self.tolerance[:, None, :]
        rounding = 1e-9 * (abs(combinations) @ abs(self.relations))
        return abs(combinations @ self.relations) > uncertainty + rounding

    def factor(self, centred: bool) -> Floats:
        """Give the factor of every column, the target last, in the data's units."""
        size = self._n_columns
        square = shifted_factors(self._states, size)
        square[:, 0, 1:] += square[:, 0, :1] * np.nan_to_num(
            self._states[:, SHIFT + 1 : SHIFT + size]
        )
        return square[:, centred:]
