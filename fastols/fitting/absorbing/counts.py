"""What absorbing tells of each model, beside its state."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastols.fitting.estimates import (
    NOT_CONVERGED,
    RANK_DEFICIENT,
    SATURATED,
    TOO_FEW_ROWS,
    positive,
    quietly,
)
from fastols.fitting.models import Models
from fastols_kernels.layout import Floats
from fastols_kernels.linear import solve as fields
from fastols_kernels.linear.solve import Solution

_OF_A_SOLUTION = [fields.RANK, fields.RESIDUAL_NORM, fields.EXPLAINED_NORM, fields.R2]


class Absorbed(NamedTuple):
    """Arrays with a value for each model."""

    df: Floats
    df_unnested: Floats  # without the effects that are nested in the clusters
    n_singletons: Floats
    n_varying: Floats  # the terms that the effects do not span
    is_converged: Floats
    total_norm: Floats  # of the target about its mean
    slack: Floats  # for each term, how far rounding may move what the effects leave of a row

    def select(self, rows: Any) -> "Absorbed":
        """Give some of the models."""
        return Absorbed(*(values[rows] for values in self))

    @quietly
    def tss(self, models: Models) -> Floats:
        """Give the target's weighted sum of squares about its mean."""
        return self.total_norm**2 + 0 * models.rank

    @quietly
    def r2(self, models: Models) -> Floats:
        """Give the share of `tss` that the terms and the effects explain, 1 - rss / tss."""
        residual_norm = models.solution.summary[:, fields.RESIDUAL_NORM]
        return 1 - (residual_norm / positive(self.total_norm)) ** 2

    @quietly
    def adj_r2(self, models: Models) -> Floats:
        """Give adjusted R², 1 - (1 - R²) (n - 1) / df_resid."""
        return 1 - (1 - self.r2(models)) * (models.n - 1) / positive(models.df_resid)

    def applied(self, models: Models) -> Models:
        """Give the models with the absorbed degrees of freedom, and the statuses that follow."""
        estimates, errors, summary, whitener = models.solution
        estimates, errors, summary = estimates.copy(), errors.copy(), summary.copy()
        status, rank = summary[:, fields.STATUS], summary[:, fields.RANK]
        is_saturated = (status <= SATURATED) & (summary[:, fields.N] <= rank + self.df)
        is_short = is_saturated & (status == RANK_DEFICIENT) & (rank < self.n_varying)
        has_failed = (status <= SATURATED) & (self.is_converged == 0)
        status[is_saturated], status[is_short] = SATURATED, TOO_FEW_ROWS
        status[has_failed] = NOT_CONVERGED
        blank = np.flatnonzero(is_short | has_failed)
        estimates[blank] = errors[blank] = summary[blank[:, None], _OF_A_SOLUTION] = np.nan
        return replace(
            models,
            solution=Solution(estimates, errors, summary, whitener),
            df_absorbed=self.df,
            df_nested=self.df - self.df_unnested,
        )
