"""Wald tests and linear combinations of least-squares estimates, from their whiteners.

Working in a model's orthonormal coordinates keeps the digits that forming its covariance loses.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastols.engine.wald import Wald, wald
from fastols.engine.whitening import Whitener, lengths
from fastols.spec.formula.constraints import Hypothesis
from fastols_kernels.layout import Flags, Floats


class Tested(NamedTuple):
    """Some models."""

    whitener: Whitener
    estimates: Floats  # with 0 for an aliased term
    noise: Floats  # the unit of distances
    meats: Floats | None  # as from `Models.meats`
    factor_columns: Flags


def _directions(models: Tested, matrix: Floats, outside: Flags) -> tuple[Floats, Floats, Flags]:
    """Give each combination's direction, the unit of that, and whether aliasing makes it void.

    It is void if it has an aliased term that is no factor's, or breaks the tie of one `outside`.
    """
    whitener, first = models.whitener, models.whitener.first_term
    combinations = np.zeros((len(models.estimates), len(matrix), len(outside)))
    combinations[:, :, first:] = matrix * whitener.scale[:, None, first:]
    largest = abs(combinations).max(axis=2)
    combinations /= largest[:, :, None]
    is_void = np.zeros(largest.shape, bool)
    if whitener.is_aliased.any():
        uses_aliased = (combinations != 0) & (whitener.is_aliased & ~models.factor_columns)[:, None]
        is_void |= (uses_aliased | (whitener.breaks(combinations) & outside)).any(axis=2)
    return combinations @ whitener.inverse, largest, is_void


def of_hypothesis(models: Tested, hypothesis: Hypothesis, given: Sequence[int] = ()) -> Wald:
    """Test a hypothesis, supposing that the `given` terms are zero."""
    whitener, estimates, noise = models.whitener, models.estimates, models.noise[:, None]
    first, zeros = whitener.first_term, np.array([*given, *hypothesis.zeros], np.int64)
    directions = whitener.inverse[:, first + zeros]
    distances = estimates[:, zeros] / whitener.scale[:, first + zeros] / noise
    # A factor's aliased column changes what the others mean, unless it is tested with them.
    outside = models.factor_columns.copy()
    outside[first + zeros] = False
    is_void = np.zeros(len(estimates), bool)
    if outside.any() and whitener.is_aliased.any():
        is_void |= (whitener.involved[:, first + zeros[len(given) :]] & outside).any(axis=(1, 2))
    if len(hypothesis.matrix):
        more, units, is_undetermined = _directions(models, hypothesis.matrix, outside)
        gaps = (estimates @ hypothesis.matrix.T - hypothesis.values) / units / noise
        directions = np.concatenate([directions, more], axis=1)
        distances = np.concatenate([distances, gaps], axis=1)
        is_void |= is_undetermined.any(axis=1)
    result = wald(directions, distances, models.meats, len(given))
    return Wald(*(np.where(is_void, np.nan, field) for field in result))


def combine(models: Tested, matrix: Floats) -> Floats:
    """Give each row's combination of the estimates, then its error per unit of noise."""
    directions, units, is_void = _directions(models, matrix, models.factor_columns)
    errors = lengths(directions)
    if models.meats is not None:
        # At a distance of 1, Wald's statistic is the reciprocal of the variance.
        ones = np.ones((len(directions), 1))
        for row in range(len(matrix)):
            errors[:, row] = wald(directions[:, [row]], ones, models.meats).f ** -0.5
    results = np.stack([models.estimates @ matrix.T, errors * units], axis=1)
    return np.where(is_void[:, None], np.nan, results)
