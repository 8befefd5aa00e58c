"""`Estimates`: all that coefficient tables, intervals and tests need to know of a batch of models.

Every array has a row per model, and is NaN where it is undefined.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from fastols.engine import distributions
from fastols.spec.formula.constraints import Hypothesis
from fastols_kernels.layout import Flags, Floats, Ints

STATUSES = (
    "ok",
    "rank_deficient",
    "saturated",
    "too_few_rows",
    "non_finite",
    "not_converged",
    "separated",
)
OK, RANK_DEFICIENT, SATURATED, TOO_FEW_ROWS, NON_FINITE, NOT_CONVERGED, SEPARATED = range(7)

quietly = np.errstate(all="ignore")


def read_only(values: Floats) -> Floats:
    """Give a view that cannot be written to."""
    view = values.view()
    view.setflags(write=False)
    return view


class statistic:
    """A property that is computed once. It is read-only, because result tables share its memory."""

    def __init__(self, compute: Callable[[Any], Floats]) -> None:
        self._name, self._compute = compute.__name__, quietly(compute)

    def __get__(self, models: Any, _: object = None) -> Floats:
        if models is None:
            return self  # type: ignore[return-value]
        values = vars(models)[self._name] = read_only(self._compute(models))
        return values


def positive(values: Floats) -> Floats:
    """Keep the positive values, and make the others NaN."""
    return np.where(values > 0, values, np.nan)


def finite(df: Floats) -> Floats:
    """Put for infinite degrees of freedom a number at which t is normal to the last digit."""
    return np.minimum(df, 1e18)


class Marginals:
    """The estimates of some models, and how uncertain each one is by itself."""

    threads: int
    status: Floats  # a place in `STATUSES`
    params: Floats  # a column for each term
    bse: Floats  # their standard errors
    df_inference: Floats  # of every test and interval; infinite for the normal distribution

    @statistic
    def tvalues(self) -> Floats:
        """The estimates over their standard errors. A perfect fit has none."""
        return distributions.t_tests(self.params, self.bse, self.threads).t

    @statistic
    def pvalues(self) -> Floats:
        """The two-sided p-values."""
        return self.t_tests().p_value

    def critical_values(self, level: float) -> Floats:
        """Give the half-width of each model's intervals, in standard errors."""
        return distributions.t_critical(level, finite(self.df_inference))

    def t_tests(self, critical: Floats | None = None) -> distributions.TTests:
        """Test each estimate against zero. With `critical_values`, give its limits too."""
        df = finite(self.df_inference)
        return distributions.t_tests(self.params, self.bse, self.threads, df, critical)

    def intervals(self, level: float) -> tuple[Floats, Floats]:
        """Give the lower and upper confidence limits of the estimates."""
        tests = self.t_tests(self.critical_values(level))
        return tests.low, tests.high


class Estimates(Marginals, ABC):
    """Estimates, and how they vary together."""

    @abstractmethod
    def select(self, rows: slice | Ints) -> "Estimates":
        """Give some of the models."""

    @abstractmethod
    def covariance(self) -> Floats:
        """Give the covariance matrix of each model's estimates."""

    @abstractmethod
    def wald(self, hypothesis: Hypothesis) -> tuple[Floats, Floats]:
        """Give Wald's F for a hypothesis, and the number of constraints that it tests.

        For q constraints L b = c, F = d' (L V L')⁻¹ d / q, with d = L b - c and V the covariance.
        """

    @abstractmethod
    def combinations(self, matrix: Floats) -> tuple[Floats, Floats]:
        """Give L b and its standard error √(L V L'), for each row L of a matrix."""

    def df_of(self, is_used: Flags) -> Floats:
        """Give the degrees of freedom for a test of some terms."""
        return self.df_inference
