"""The linear ties among a model's columns, which decide what its estimates can tell.

Arrays have a row per model, and a place for the ones and for each predictor.
"""

from typing import Any, NamedTuple

import numpy as np

from fastols.engine.whitening import Whitener
from fastols.fitting.models import Models
from fastols_kernels.layout import N_ROWS, Flags, Floats, Ints


class Aliasing(NamedTuple):
    """For each aliased column j, every fitted row x has |x · ties[j]| <= slack[j]."""

    ties: Floats  # zeros for a column that is not aliased
    slack: Floats
    involved: Flags  # whether each entry of `ties` is more than rounding
    is_factor: Flags  # whether each column comes from a factor

    @classmethod
    def none(cls, n_models: int, factor_columns: Flags) -> "Aliasing":
        """Give an aliasing with no ties, to be filled in."""
        shape = n_models, len(factor_columns), len(factor_columns)
        is_factor = np.broadcast_to(factor_columns, shape[:2])
        return cls(np.zeros(shape), np.zeros(shape[:2]), np.zeros(shape, bool), is_factor)

    def select(self, rows: slice | Ints) -> "Aliasing":
        """Give that of some models."""
        return Aliasing._make(field[rows] for field in self)


def aliasing_of(models: Models) -> Aliasing | None:
    """Give the ties that least squares found, or None if every model has full rank."""
    deficient = np.flatnonzero(models.rank < models.solution.estimates.shape[1])
    if not len(deficient):
        return None
    size = len(models.factor_columns)

    def describe(whitener: Whitener, rows: Any) -> Floats:
        ties = (whitener.relations * whitener.scale[:, :, None]).transpose(0, 2, 1)
        mean_weight = models.weight_sum[rows] / models.counts[rows, N_ROWS]
        slack = whitener.tolerance / np.sqrt(mean_weight)[:, None]
        return np.concatenate([ties, whitener.involved.transpose(0, 2, 1), slack[:, None]], axis=1)

    found = models.for_whiteners(describe, deficient)
    aliasing = Aliasing.none(len(models.rank), models.factor_columns)
    aliasing.ties[deficient], aliasing.slack[deficient] = found[:, :size], found[:, -1]
    aliasing.involved[deficient] = found[:, size:-1] > 0
    return aliasing
