"""The algebra of two-stage least squares, on the factors of many models at once.

The *joint* columns are the ones and the exogenous terms, the instruments, the endogenous terms,
and the target. In their triangular factor, the rows up to the last instrument hold every column's
projection on the instruments, and the other rows hold what that leaves. So each regression that
the method needs is a few rows and columns of that factor, made triangular again.
"""

from typing import Any, NamedTuple

import numpy as np

from fastols.engine.row_maps import pack_row_maps, row_maps, whitener_rows
from fastols.engine.whitening import pack_factors, shifted_factors
from fastols_kernels.layout import N_COUNTS, SHIFT, WEIGHT_SUM, Flags, Floats, Ints
from fastols_kernels.linear.solve import WHITENER_SQUARE

# An endogenous column whose projection is this small a share of it has no instrument.
_UNEXPLAINED = 1e-12


class Stages(NamedTuple):
    """Where the instruments and the endogenous terms begin among the joint columns."""

    first_instrument: int
    first_endogenous: int
    target: int

    @property
    def n_endogenous(self) -> int:
        """The number of endogenous columns."""
        return self.target - self.first_endogenous

    @property
    def instruments(self) -> slice:
        """The instruments' columns."""
        return slice(self.first_instrument, self.first_endogenous)

    @property
    def endogenous(self) -> slice:
        """The endogenous columns."""
        return slice(self.first_endogenous, self.target)

    def after_exogenous(self, *columns: slice | int) -> Ints:
        """List the ones and the exogenous columns, and then some others."""
        return np.r_[: self.first_instrument, *columns]

    @property
    def structural(self) -> Ints:
        """The columns of the model that is estimated, with its target."""
        return self.after_exogenous(self.endogenous, self.target)


def norms(vectors: Floats) -> Floats:
    """Give the lengths along axis 1, without forming a square that could overflow."""
    return np.hypot.reduce(vectors, axis=1, initial=0.0)


def triangular(columns: Floats, is_left_out: Flags | None = None) -> Floats:
    """Give the square factors of some columns. One that is left out has a row of zeros."""
    n_models, n_rows, size = columns.shape
    if is_left_out is not None and is_left_out.any():
        order = np.argsort(is_left_out, axis=1, kind="stable")
        factors = triangular(np.take_along_axis(columns, order[:, None, :], axis=2))
        places, models = np.argsort(order, axis=1), np.arange(n_models)[:, None, None]
        factors = factors[models, places[:, :, None], places[:, None, :]]
        return np.triu(np.where(is_left_out[:, :, None], 0, factors))
    factors = np.zeros((n_models, size, size))
    factors[:, : min(n_rows, size)] = np.linalg.qr(columns, mode="r")
    factors *= np.where(np.diagonal(factors, axis1=1, axis2=2) < 0, -1, 1)[:, :, None]
    return factors


class JointFactors:
    """Some models' joint factors, with no row for an aliased exogenous term or instrument."""

    def __init__(self, states: Floats, whiteners: Floats, stages: Stages, intercept: bool) -> None:
        size, self.stages = stages.target + 1, stages
        self._whiteners, self._counts = whiteners, states[:, :N_COUNTS]
        self._signs = np.where(states[:, -1] < 0, -1, 1)  # which mark lost digits
        self._shifts = np.column_stack([np.zeros(len(states)), states[:, SHIFT + 1 : SHIFT + size]])
        square = whitener_rows(whiteners, size)[:, WHITENER_SQUARE:]
        self.is_aliased: Flags = np.diagonal(square, axis1=1, axis2=2) == 0
        self.factors = factors = shifted_factors(states, size)
        factors[~np.isfinite(states).all(axis=1)] = 0
        if not intercept:
            factors[:, 0] += factors[:, 0, :1] * np.nan_to_num(self._shifts)
            self._shifts[:] = 0
        is_left_out = self.is_aliased & (np.arange(size) < stages.first_endogenous)
        if len(short := np.flatnonzero(is_left_out.any(axis=1))):
            factors[short] = triangular(factors[short], is_left_out[short])
        factors[:, 0, 0] = np.sqrt(self._counts[:, WEIGHT_SUM])

    def _states(self, columns: Ints, corners: Floats) -> Floats:
        """Make states of the exogenous columns and of some more, whose own factors are given."""
        first, size = self.stages.first_instrument, len(columns)
        squares = np.zeros((len(corners), size, size))
        squares[:, :first], squares[:, first:, first:] = self.factors[:, :first, columns], corners
        squares[:, -1, -1] *= self._signs
        return pack_factors(self._counts, self._shifts[:, columns[1:]], squares)

    def ordinary_states(self) -> Floats:
        """Give the states of ordinary least squares on the structural columns."""
        first_instrument, first_endogenous, _ = self.stages
        corners = triangular(self.factors[:, first_instrument:, first_endogenous:])
        return self._states(self.stages.structural, corners)

    def augmented_states(self) -> Floats:
        """Give those with the endogenous columns' projections as further predictors."""
        stages = self.stages
        columns = stages.after_exogenous(stages.endogenous, stages.endogenous, stages.target)
        rest = self.factors[:, stages.first_instrument :, columns[stages.first_instrument :]]
        rest[:, stages.first_endogenous - stages.first_instrument :, stages.n_endogenous : -1] = 0
        return self._states(columns, triangular(rest))

    def residuals(self, slopes: Floats) -> Floats:
        """Give the coordinates of y - X b, from the first instrument's on.

        `slopes` are the endogenous part of b. The exogenous part leaves the earlier ones zero.
        """
        rest = self.factors[:, self.stages.first_instrument :]
        return rest[:, :, -1] - np.einsum("mij,mj->mi", rest[:, :, self.stages.endogenous], slopes)

    def second_stage_states(self, is_redundant: Flags) -> Floats:
        """Give the states of the regression of X̂ b + u on X̂, where u = y - X b.

        X̂ is the projection of X on the instruments, and b = (X̂'X̂)⁻¹ X̂'y. Since X̂'u = 0, this
        regression has the estimates b, the residuals u, and the covariance s² (X̂'X̂)⁻¹. An
        endogenous column that `is_redundant`, or has no instrument, is made exactly aliased.
        """
        stages, diagonal = self.stages, np.arange(self.stages.n_endogenous)
        projected = self.factors[:, stages.instruments, stages.first_endogenous :]
        corners = triangular(projected, np.pad(is_redundant, ((0, 0), (0, 1))))
        least = _UNEXPLAINED * norms(self.factors[:, 1:, stages.endogenous])
        is_aliased = ~(corners[:, diagonal, diagonal] > least)
        corners[:, :-1][is_aliased] = 0
        system = corners[:, :-1, :-1] + np.eye(len(diagonal)) * is_aliased[:, :, None]
        slopes: Any = np.linalg.solve(system, corners[:, :-1, -1:])[:, :, 0]
        corners[:, -1, -1] = norms(self.residuals(slopes))
        return self._states(stages.structural, corners)

    def first_stage_states(self, mixes: Floats) -> Floats:
        """Give the states of the regression of a mix of endogenous columns on all instruments."""
        size, endogenous = self.stages.first_endogenous, self.stages.endogenous
        mixed = np.einsum("mij,mj->mi", self.factors[:, :, endogenous], mixes)
        squares = self.factors[:, : size + 1, : size + 1].copy()
        squares[:, :size, size], squares[:, size, size] = mixed[:, :size], norms(mixed[:, size:])
        shift = np.einsum("mj,mj->m", self._shifts[:, endogenous], mixes)
        return pack_factors(
            self._counts, np.column_stack([self._shifts[:, 1:size], shift]), squares
        )

    def second_stage_on_rows(self, whiteners: Floats) -> Floats:
        """Give whiteners that take a joint row to its coordinates in X̂, and to y - X b.

        The coordinates lie at the structural columns' places, and those between are zero.
        """
        size, columns = self.stages.first_endogenous, self.stages.structural
        joint = row_maps(self._whiteners, self.stages.target + 1)
        second, inverses = row_maps(whiteners, len(columns)), np.zeros_like(joint)
        basis = self.factors[:, :size, columns[:-1]] @ second[:, :-1, :-1]
        inverses[:, :size, columns[:-1]] = joint[:, :size, :size] @ basis
        inverses[:, columns, -1] = second[:, :, -1]
        return pack_row_maps(inverses, self._shifts)

    def first_stage_on_rows(self, whiteners: Floats, mixes: Floats) -> Floats:
        """Give whiteners that take a joint row to its coordinates and residual in a first stage."""
        size, inverses = self.stages.first_endogenous, np.zeros_like(self.factors)
        first = row_maps(whiteners, size + 1)
        inverses[:, :size, :size], inverses[:, :size, -1] = first[:, :-1, :-1], first[:, :-1, -1]
        inverses[:, self.stages.endogenous, -1] = mixes
        return pack_row_maps(inverses, self._shifts)
