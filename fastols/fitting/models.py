"""A batch of least-squares models: their states, their solutions, and their estimates.

Every array here has a row per model, is computed on first use, and is NaN where undefined.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastols.engine import projecting, workers
from fastols.engine.caching import cached
from fastols.engine.solving import solution_rows, solve
from fastols.engine.unit_factors import UnitFactors, make_unit_factors
from fastols.engine.wald import wald_on_effects
from fastols.engine.whitening import Whitener
from fastols.fitting import wald_tests
from fastols.fitting.estimates import STATUSES, Estimates, positive, quietly, read_only, statistic
from fastols.fitting.goodness import Goodness, log_likelihood
from fastols.fitting.snapshot import Snapshot
from fastols.spec.formula.constraints import Hypothesis
from fastols_kernels import layout
from fastols_kernels.layout import Flags, Floats, Ints
from fastols_kernels.linear import solve as fields
from fastols_kernels.linear.solve import Settings, Solution

__all__ = ["STATUSES", "Models", "Robust", "log_likelihood", "positive", "statistic"]

_TASK_CELLS = 2**18


class Robust(NamedTuple):
    """A robust covariance, with a row for each model."""

    meats: Floats
    errors: Floats
    df: Floats  # for tests and intervals
    name: str  # which also tells the kind of covariance
    counts: Floats | None = None  # of periods, or of clusters in the way that has fewest
    notes: Floats | None = None  # a number whose meaning is the covariance's to give

    def select(self, rows: slice | Ints) -> "Robust":
        """Give that of some models."""
        return Robust._make(part[rows] if isinstance(part, np.ndarray) else part for part in self)


@dataclass
class Models(Goodness, Estimates):
    """Least-squares states and their solutions."""

    states: Floats
    settings: Settings
    solution: Solution
    threads: int
    factor_columns: Flags  # for each column before the target, whether it comes from a factor
    robust: Robust | None = None
    is_selected: bool = False  # a search chose the terms
    snapshot: Snapshot | None = None  # of the arrays that were fitted
    df_absorbed: Floats | None = None  # by effects that were taken out of the rows beforehand
    df_nested: Floats | float = 0.0  # the part of `df_absorbed` that is nested in the clusters

    def __getstate__(self) -> dict[str, Any]:
        """Leave the cached statistics and the views of the input behind."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__} | {
            "snapshot": None
        }

    def select(self, rows: slice | Ints) -> "Models":
        """Give some of the models."""
        return Models(
            self.states_of(rows),
            self.settings,
            solution_rows(self.solution, rows),
            self.threads,
            self.factor_columns,
            self.robust and self.robust.select(rows),
            self.is_selected,
            self.snapshot,
            None if self.df_absorbed is None else self.df_absorbed[rows],
            self.df_nested[rows] if isinstance(self.df_nested, np.ndarray) else self.df_nested,
        )

    @property
    def counts(self) -> Floats:
        """The counts that begin each state."""
        return self.states[:, : layout.N_COUNTS]

    @property
    def summary(self) -> Floats:
        """Each solution's status, rank and sums of squares."""
        return self.solution.summary

    def states_of(self, rows: slice | Ints) -> Floats:
        """Give some models' states."""
        return self.states[rows]

    def packed_whiteners(self, rows: Any) -> Floats:
        """Give some models' whiteners. Only a small model stores its whitener."""
        if len(self.solution.whitener):
            return self.solution.whitener[rows]
        return solve(self.states_of(rows), self.settings, 1, with_whitener=True).whitener

    def whitener(self, packed: Floats, rows: Any) -> Whitener:
        """Wrap the packed whiteners of some models."""
        return Whitener(
            packed, self.states_of(rows), len(self.settings.precision), self.settings.intercept
        )

    def for_some(self, compute: Callable[[Any], Any], chosen: Ints | None = None) -> Any:
        """Compute a row for each model, or each chosen one, a few at a time."""
        n_columns = len(self.settings.precision)
        count = len(self.counts if chosen is None else chosen)
        spans = workers.spans(count, _TASK_CELLS // n_columns**2) or [slice(0, 0)]
        tasks = spans if chosen is None else [chosen[span] for span in spans]
        return np.concatenate(
            workers.run(quietly(compute), tasks, self.threads, count * n_columns**3)
        )

    def for_whiteners(
        self, compute: Callable[[Whitener, Any], Any], chosen: Ints | None = None
    ) -> Any:
        """Do the same, from the models' whiteners."""
        return self.for_some(
            lambda rows: compute(self.whitener(self.packed_whiteners(rows), rows), rows), chosen
        )

    def meats(self, rows: Any) -> Floats | None:
        """Give some models' meats, each followed by its rounding, if the covariance is robust."""
        if self.robust is None:
            return None
        return np.concatenate([self.robust.meats[rows], self.meat_rounding[rows]], axis=1)

    @cached
    def meat_rounding(self) -> Floats:
        """How large a robust variance rounding alone could give, where the true one is zero."""
        size = len(self.settings.precision) - 1
        return projecting.meat_roundings(self.states, self.solution.summary, size)

    @property
    def has_lost_digits(self) -> Flags:
        """Whether a huge row may hide the others' residuals. The state marks this by a sign."""
        return self.states[:, -1] < 0

    @statistic
    def df_inference(self) -> Floats:
        """The degrees of freedom of tests and intervals."""
        return self.df_resid if self.robust is None else self.robust.df

    @cached
    def unit_factors(self) -> UnitFactors:
        """The centred columns in brief, with their weighted means and their lengths."""
        return make_unit_factors(self.states, self.settings, self.threads)

    @statistic
    def fitted_spread(self) -> Floats:
        """The root mean square of the fitted values, about the mean if there is an intercept."""
        return self.solution.summary[:, fields.EXPLAINED_NORM] / np.sqrt(self.weight_sum)

    @property
    def has_sure_residuals(self) -> Flags:
        """Whether the residuals stand well clear of their rounding errors."""
        return (self.rse > 0) & (
            self.solution.summary[:, fields.CONDITION] < 1e8 * np.sqrt(1 - self.r2)
        )

    @statistic
    def f(self) -> Floats:
        """The F statistic. Under a robust covariance it is Wald's statistic over `df_model`."""

        def robust_f(whitener: Whitener, rows: Any) -> Floats:
            distances = (
                whitener.effects / (whitener.target_scale * positive(self.rse[rows]))[:, None]
            )
            return wald_on_effects(
                distances, ~whitener.is_aliased, slice(1, None), self.meats(rows)
            ).f

        return self.for_whiteners(robust_f) if self.robust else self.classical_f()

    @cached
    def params(self) -> Floats:
        """The estimates, less those that a factor's aliased column has given another meaning."""
        has_factors = np.count_nonzero(self.factor_columns)
        return self._unconfounded if has_factors else read_only(self.solution.estimates)

    @statistic
    def _unconfounded(self) -> Floats:
        estimates = self.solution.estimates
        deficient = np.flatnonzero(self.rank < estimates.shape[1])
        if not len(deficient):
            return estimates

        def is_confounded(whitener: Whitener, _: Any) -> Flags:
            return np.any(whitener.involved[:, whitener.first_term :] & self.factor_columns, axis=2)

        estimates = estimates.copy()
        estimates[deficient] = np.where(
            self.for_whiteners(is_confounded, deficient), np.nan, estimates[deficient]
        )
        return estimates

    @cached
    def bse(self) -> Floats:
        """The standard errors."""
        errors = self.solution.errors if self.robust is None else self.robust.errors
        if self.robust is None and self.df_absorbed is not None:
            errors = errors * np.sqrt((self.n - self.rank) / positive(self.df_resid))[:, None]
        if np.count_nonzero(self.factor_columns):
            errors = np.where(np.isnan(self.params), np.nan, errors)
        return read_only(errors)

    def wald(self, hypothesis: Hypothesis) -> tuple[Floats, Floats]:
        """Give Wald's F for a hypothesis, and the number of constraints that it tests."""
        results = self.for_whiteners(
            lambda whitener, rows: np.column_stack(
                wald_tests.of_hypothesis(self.tested(whitener, rows), hypothesis)
            )
        )
        _, df, f = results.T
        return np.where(self.rse > 0, f, np.nan), np.where(np.isnan(self.rank), np.nan, df)

    def combinations(self, matrix: Floats) -> tuple[Floats, Floats]:
        """Give L b and its standard error √(L V L'), for each row L of a matrix."""
        results = self.for_whiteners(
            lambda whitener, rows: wald_tests.combine(self.tested(whitener, rows), matrix)
        )
        values = np.where(np.isnan(self.rank)[:, None], np.nan, results[:, 0])
        return values, results[:, 1] * self.rse[:, None]

    def tested(self, whitener: Whitener, rows: Any) -> wald_tests.Tested:
        """Give what a test needs to know of some models."""
        estimates = np.nan_to_num(self.solution.estimates[rows])
        return wald_tests.Tested(
            whitener, estimates, self.test_unit[rows], self.meats(rows), self.factor_columns
        )

    @statistic
    def test_unit(self) -> Floats:
        """The unit of a test's distances. A perfect fit still has sums of squares."""
        return np.where(self.rse > 0, self.rse, 1.0)

    def covariance(self) -> Floats:
        """Give the covariance matrix of each model's estimates: rse² A M A'.

        A A' is the inverse of X'WX, and the meat M is the identity unless it is robust.
        """

        def compute(whitener: Whitener, rows: Any) -> Floats:
            root = (whitener.inverse * (whitener.scale * self.rse[rows, None])[:, :, None])[
                :, whitener.first_term :
            ]
            left, size = root, root.shape[2]
            if self.robust:
                left = root @ self.robust.meats[rows].reshape(-1, size, size)
            matrices, is_missing = left @ root.transpose(0, 2, 1), np.isnan(self.bse[rows])
            return np.where(is_missing[:, :, None] | is_missing[:, None, :], np.nan, matrices)

        return self.for_whiteners(compute)
