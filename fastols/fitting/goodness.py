"""How well least-squares models fit. Each statistic is a short function of counts and summaries.

Every array here has a row per model, is computed on first use, and is NaN where undefined.
"""

import math
from abc import ABC, abstractmethod

import numpy as np

from fastols.engine import distributions
from fastols.fitting.estimates import Marginals, positive, statistic
from fastols_kernels import layout
from fastols_kernels.layout import Floats
from fastols_kernels.linear import solve as fields
from fastols_kernels.linear.solve import Settings


def log_likelihood(n: Floats, residual_norm: Floats, log_weights: Floats) -> Floats:
    """Give the Gaussian log-likelihood at its maximum: (Σ log w - n log(2π e rss / n)) / 2.

    A perfect fit has none.
    """
    return log_weights / 2 - n * (
        np.log(positive(residual_norm)) + (math.log(2 * math.pi) + 1 - np.log(n)) / 2
    )


class Goodness(Marginals, ABC):
    """The statistics that need no factor."""

    settings: Settings
    df_absorbed: Floats | None

    @property
    @abstractmethod
    def counts(self) -> Floats:
        """The counts that begin each state."""

    @property
    @abstractmethod
    def summary(self) -> Floats:
        """Each solution's status, rank and sums of squares."""

    @statistic
    def status(self) -> Floats:
        """A place in `STATUSES`."""
        return self.summary[:, fields.STATUS]

    @statistic
    def n(self) -> Floats:
        """The rows used, or the sum of their frequency weights."""
        return self.summary[:, fields.N].copy()  # it is read often, and a column has gaps

    @statistic
    def n_dropped(self) -> Floats:
        """The rows with a null, a NaN or a zero weight."""
        return self.counts[:, layout.N_DROPPED]

    @statistic
    def rank(self) -> Floats:
        """The terms that have an estimate."""
        return self.summary[:, fields.RANK].copy()

    @statistic
    def df_model(self) -> Floats:
        """The rank, without the intercept."""
        return self.rank - self.settings.intercept

    @property
    def n_parameters(self) -> Floats:
        """The rank, and any absorbed effects."""
        return self.rank if self.df_absorbed is None else self.rank + self.df_absorbed

    @statistic
    def df_resid(self) -> Floats:
        """The rows, less the rank and any absorbed effects."""
        free = self.n - self.rank
        return free if self.df_absorbed is None else np.maximum(free - self.df_absorbed, 0)

    @statistic
    def weight_sum(self) -> Floats:
        """The sum of the weights."""
        return self.counts[:, layout.WEIGHT_SUM]

    @statistic
    def log_weights(self) -> Floats:
        """The sum of the logarithms of the inverse variances."""
        return self.counts[:, layout.LOG_WEIGHT_SUM] * (not self.settings.frequency)

    @statistic
    def rss(self) -> Floats:
        """The weighted sum of squared residuals."""
        return self.summary[:, fields.RESIDUAL_NORM] ** 2

    @statistic
    def tss(self) -> Floats:
        """The target's weighted sum of squares, centred if there is an intercept."""
        return self.summary[:, fields.EXPLAINED_NORM] ** 2 + self.rss

    @statistic
    def rse(self) -> Floats:
        """The residual standard error, √(rss / df_resid)."""
        return self.summary[:, fields.RESIDUAL_NORM] / np.sqrt(positive(self.df_resid))

    @statistic
    def r2(self) -> Floats:
        """The share of `tss` that the model explains, 1 - rss / tss."""
        return self.summary[:, fields.R2].copy()

    @statistic
    def adj_r2(self) -> Floats:
        """Adjusted R², 1 - (1 - R²) (df_model + df_resid) / df_resid."""
        return self.r2 - (1 - self.r2) * self.df_model / positive(self.df_resid)

    def classical_f(self) -> Floats:
        """Give F for every term but the intercept: (tss - rss) / df_model / rse²."""
        explained = self.summary[:, fields.EXPLAINED_NORM]
        return (explained / positive(self.rse)) ** 2 / positive(self.df_model)

    @statistic
    def f(self) -> Floats:
        """The F statistic."""
        return self.classical_f()

    @statistic
    def f_p_value(self) -> Floats:
        """The p-value of `f`."""
        return distributions.f_p_values(self.f, self.df_model, self.df_inference, self.threads)

    @statistic
    def log_lik(self) -> Floats:
        """The Gaussian log-likelihood, at its maximum."""
        return log_likelihood(self.n, self.summary[:, fields.RESIDUAL_NORM], self.log_weights)

    @statistic
    def aic(self) -> Floats:
        """Akaike's criterion, 2 n_parameters - 2 log_lik."""
        return 2 * self.n_parameters - 2 * self.log_lik

    @statistic
    def bic(self) -> Floats:
        """Schwarz's criterion, log(n) n_parameters - 2 log_lik."""
        return np.log(self.n) * self.n_parameters - 2 * self.log_lik
