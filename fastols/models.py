"""The classical statistics of a batch of models, each a short function of its solution.

Every array here has a row per model, is computed on first use, and is NaN where undefined.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from typing import Any

import numpy as np

from fastols.engine import distributions
from fastols.engine.buffers import empty
from fastols.engine.solving import solution_rows, solve
from fastols_kernels import layout
from fastols_kernels import solve as fields
from fastols_kernels.layout import Floats
from fastols_kernels.solve import Settings, Solution

STATUSES = ("ok", "rank_deficient", "saturated", "too_few_rows", "non_finite")


def statistic(compute: Callable[[Any], Floats]) -> "cached_property[Floats]":
    """Cache a statistic. It is read-only, because result tables share its memory."""

    @wraps(compute)
    def quietly(models: Any) -> Floats:
        with np.errstate(all="ignore"):
            values = compute(models).view()
        values.flags.writeable = False
        return values

    return cached_property(quietly)


def positive(values: Floats) -> Floats:
    """Keep the positive values, and make the others NaN."""
    return np.where(values > 0, values, np.nan)


@dataclass
class Models:
    """States and their solutions."""

    states: Floats
    settings: Settings
    solution: Solution
    threads: int

    def select(self, rows: slice) -> "Models":
        """View some of the models."""
        return replace(self, states=self.states[rows], solution=solution_rows(self.solution, rows))

    @statistic
    def status(self) -> Floats:
        """A place in `STATUSES`."""
        return self.solution.summary[:, fields.STATUS]

    @statistic
    def n(self) -> Floats:
        """The rows used, or the sum of their frequency weights."""
        return self.solution.summary[:, fields.N]

    @statistic
    def n_dropped(self) -> Floats:
        """The rows with a null, a NaN or a zero weight."""
        return self.states[:, layout.N_DROPPED]

    @statistic
    def rank(self) -> Floats:
        """The terms that have an estimate."""
        return self.solution.summary[:, fields.RANK]

    @statistic
    def df_model(self) -> Floats:
        """The rank, without the intercept."""
        return self.rank - self.settings.intercept

    @statistic
    def df_resid(self) -> Floats:
        """The rows, less the rank."""
        return self.n - self.rank

    @statistic
    def rss(self) -> Floats:
        """The weighted sum of squared residuals."""
        return self.solution.summary[:, fields.RESIDUAL_NORM] ** 2

    @statistic
    def tss(self) -> Floats:
        """The target's weighted sum of squares, centred if there is an intercept."""
        return self.solution.summary[:, fields.EXPLAINED_NORM] ** 2 + self.rss

    @statistic
    def rse(self) -> Floats:
        """The residual standard error."""
        return self.solution.summary[:, fields.RESIDUAL_NORM] / np.sqrt(self.df_resid)

    @statistic
    def r2(self) -> Floats:
        """The share of `tss` that the model explains."""
        return self.solution.summary[:, fields.R2].copy()

    @statistic
    def adj_r2(self) -> Floats:
        """R², adjusted for the degrees of freedom."""
        return self.r2 - (1 - self.r2) * self.df_model / positive(self.df_resid)

    @statistic
    def f(self) -> Floats:
        """The F statistic for every term but the intercept."""
        return (
            self.solution.summary[:, fields.EXPLAINED_NORM] / positive(self.rse)
        ) ** 2 / positive(self.df_model)

    @statistic
    def f_p_value(self) -> Floats:
        """The p-value of `f`."""
        return distributions.f_p_values(self.f, self.df_model, self.df_resid, self.threads)

    @statistic
    def log_lik(self) -> Floats:
        """The Gaussian log-likelihood, at its maximum."""
        log_norm = np.log(positive(self.solution.summary[:, fields.RESIDUAL_NORM]))
        from_weights = 0 if self.settings.frequency else self.states[:, layout.LOG_WEIGHT_SUM] / 2
        return from_weights - self.n * (log_norm + (math.log(2 * math.pi) + 1 - np.log(self.n)) / 2)

    @statistic
    def aic(self) -> Floats:
        """Akaike's criterion."""
        return 2 * self.rank - 2 * self.log_lik

    @statistic
    def bic(self) -> Floats:
        """Schwarz's criterion."""
        return np.log(self.n) * self.rank - 2 * self.log_lik

    @statistic
    def params(self) -> Floats:
        """The estimates."""
        return self.solution.estimates

    @statistic
    def bse(self) -> Floats:
        """The standard errors."""
        return self.solution.errors

    @statistic
    def tvalues(self) -> Floats:
        """The estimates over their standard errors."""
        ratios: Floats = np.divide(self.params, self.bse, out=empty(*self.params.shape))
        ratios[self.rse == 0] = np.nan
        return ratios

    @statistic
    def pvalues(self) -> Floats:
        """The two-sided p-values."""
        return distributions.t_p_values(self.tvalues, self.df_resid, self.threads)

    def intervals(self, level: float) -> tuple[Floats, Floats]:
        """Give the lower and upper confidence limits of the estimates."""
        low, high = empty(*self.params.shape), empty(*self.params.shape)
        critical = distributions.t_critical(level, self.df_resid)
        with np.errstate(all="ignore"):
            margin = np.einsum("mt,m->mt", self.bse, critical, out=high)
            return np.subtract(self.params, margin, out=low), np.add(self.params, margin, out=high)

    def covariance(self) -> Floats:
        """Give the covariance matrix of each model's estimates."""
        n_columns = len(self.settings.precision)
        basis = solve(self.states, self.settings, self.threads, with_basis=True).basis
        basis = basis.reshape(len(basis), n_columns + 2, n_columns)[:, : n_columns + 1, :-1]
        with np.errstate(all="ignore"):
            root = basis[:, 2:] * (basis[:, 1] * self.rse[:, None])[:, :, None]
            root[:, 0] -= np.einsum("mi,mij->mj", basis[:, 0], root)
            root = root[:, 1 - self.settings.intercept :]
            matrices: Floats = root @ root.transpose(0, 2, 1)
        is_missing = np.isnan(self.params)
        matrices[is_missing[:, :, None] | is_missing[:, None, :]] = np.nan
        return matrices
