"""`DenseEstimates`: estimates with a covariance matrix for each model, from any estimator."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastols.engine.caching import cached
from fastols.engine.wald import wald
from fastols.fitting.aliasing import Aliasing, aliasing_of
from fastols.fitting.estimates import Estimates, quietly, statistic
from fastols.spec.formula.constraints import Hypothesis
from fastols_kernels.layout import Flags, Floats, Ints

__all__ = ["Aliasing", "DenseEstimates", "aliasing_of", "scaled_to_one", "sure_root"]

# A variance is taken for zero below this share of the variances that it is made from.
_VARIANCE_ROUNDING = 1e-13


def scaled_to_one(vectors: Floats) -> tuple[Floats, Floats]:
    """Divide each vector by its largest entry, so that no square overflows. Give those too."""
    largest = abs(vectors).max(axis=-1)
    return vectors / np.where(largest > 0, largest, 1)[..., None], largest


def sure_root(variances: Floats, sizes: Floats) -> Floats:
    """Give the root of each variance, or NaN if it is only the rounding of terms of that size."""
    return np.sqrt(np.where(variances >= _VARIANCE_ROUNDING * sizes, variances, np.nan))


def _some_matrices(whole: "DenseEstimates", rows: slice | Ints) -> Floats:
    return whole.shifted_covariance[rows]


def _joined_matrices(*parts: "DenseEstimates") -> Floats:
    return np.concatenate([part.shifted_covariance for part in parts])


@dataclass
class DenseEstimates(Estimates):
    """Estimates and their covariances. An aliased term's estimate is NaN.

    With a `shift`, they are those of the columns less the shift, so that a column far from zero
    costs predictions and tests no digits. The first term is then the intercept, whose shift is 0.
    With a `scale`, the covariance is matrices[i, j] × scale[i] × scale[j], which may overflow or
    underflow where the standard errors do not.
    """

    estimates: Floats
    status: Floats
    df_inference: Floats
    matrices: Floats | Callable[[], Floats] | None  # a function is called when first needed
    threads: int = 1
    shift: Floats | None = None
    aliasing: Aliasing | None = None
    scale: Floats | None = None
    intercepts: Floats | None = None  # with a shift, if known to more digits than it would leave

    def __getstate__(self) -> dict[str, Any]:
        """Leave behind the cached statistics, and the rows that a lazy covariance holds."""
        state = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return state | {"matrices": None if self.matrices is None else self.shifted_covariance}

    def select(self, rows: slice | Ints) -> "DenseEstimates":
        """Give some of the models."""
        matrices = self.matrices
        if matrices is not None:
            is_lazy = callable(matrices)
            some = functools.partial(_some_matrices, self, rows)
            matrices = some if is_lazy else some()
        return replace(
            self,
            estimates=self.estimates[rows],
            status=self.status[rows],
            df_inference=self.df_inference[rows],
            matrices=matrices,
            shift=None if self.shift is None else self.shift[rows],
            aliasing=self.aliasing and self.aliasing.select(rows),
            scale=None if self.scale is None else self.scale[rows],
            intercepts=None if self.intercepts is None else self.intercepts[rows],
        )

    def followed_by(self, more: "DenseEstimates") -> "DenseEstimates":
        """Give these models and then some more, which have the same optional parts."""

        def joined(name: str) -> Any:
            first, second = getattr(self, name), getattr(more, name)
            if isinstance(first, Aliasing):
                return Aliasing._make(map(np.concatenate, zip(first, second, strict=True)))
            return None if first is None else np.concatenate([first, second])

        names = set(self.__dataclass_fields__) - {"matrices", "threads"}
        fields = {name: joined(name) for name in names}
        matrices = functools.partial(_joined_matrices, self, more)
        return replace(self, matrices=matrices, **fields)

    @cached
    def is_aliased(self) -> Flags:
        """Whether each term has no estimate."""
        return np.isnan(self.estimates)

    @cached
    def has_model(self) -> Flags:
        """Whether any term has an estimate."""
        return np.logical_not(self.is_aliased.all(axis=1))

    @cached
    def known_estimates(self) -> Floats:
        """`estimates`, with 0 for an aliased term."""
        return np.where(self.is_aliased, 0.0, self.estimates)

    @cached
    def units(self) -> Floats:
        """The `scale`, with 0 for an aliased term."""
        return np.where(self.is_aliased, 0.0, 1.0 if self.scale is None else self.scale)

    @cached
    def unit_errors(self) -> Floats:
        """The standard errors of `known_estimates`, in `units`."""
        return quietly(np.sqrt)(np.diagonal(self.shifted_covariance, axis1=1, axis2=2))

    @cached
    def shifted_covariance(self) -> Floats:
        """The covariance of `known_estimates`, in `units`."""
        matrices: Any = self.matrices() if callable(self.matrices) else self.matrices
        if matrices is not None and not self.is_aliased.any():
            return matrices
        is_missing = self.is_aliased[:, :, None] | self.is_aliased[:, None, :]
        return np.where(is_missing, 0.0, np.nan if matrices is None else matrices)

    @cached
    def _term_aliasing(self) -> Aliasing | None:
        """The aliasing without the place of the ones, if they are not a term."""
        if self.aliasing is None:
            return None
        terms = slice(-self.estimates.shape[1], None)
        ties, slack, involved, is_factor = self.aliasing
        return Aliasing(
            ties[:, terms, terms], slack[:, terms], involved[:, terms, terms], is_factor[:, terms]
        )

    @cached
    def _is_null(self) -> Flags:
        """Whether a term is aliased, or a factor's aliased column has given it another meaning."""
        if (aliasing := self._term_aliasing) is None:
            return self.is_aliased
        is_confounding = aliasing.is_factor & self.is_aliased
        return self.is_aliased | (aliasing.involved & is_confounding[:, :, None]).any(axis=1)

    def _of_shifted(self, matrix: Floats) -> Floats:
        """Restate combinations of `params` as combinations of `estimates`, for each model."""
        if self.shift is None:
            return np.broadcast_to(matrix, (len(self.estimates), *matrix.shape))
        return matrix - matrix[:, :1] * np.where(self.is_aliased, 0, self.shift)[:, None, :]

    def _errors(self, combinations: Floats) -> Floats:
        """Give √(L V L') for each combination of `estimates`, or NaN if it is only rounding."""
        vectors, largest = scaled_to_one(combinations * self.units[:, None, :])
        matrices, parts = self.shifted_covariance, vectors * self.unit_errors[:, None, :]
        if np.isnan(self.unit_errors).any():  # a term with no error spoils only what uses it
            matrices, parts = np.nan_to_num(matrices), np.where(vectors != 0, parts, 0)
        variances = np.einsum("mct,mct->mc", vectors @ matrices, vectors)
        sizes = np.einsum("mct,mct->mc", parts, parts)
        return sure_root(variances, sizes) * largest

    @statistic
    def params(self) -> Floats:
        """The estimates of the columns as they were given."""
        params = self.known_estimates.copy()
        if self.intercepts is not None:
            params[:, 0] = self.intercepts
        elif self.shift is not None:
            params[:, :1] = (self._intercept[:, 0] * params).sum(axis=1, keepdims=True)
        params[self._is_null] = np.nan
        return params

    @property
    def _intercept(self) -> Floats:
        """The intercept, as a combination of `estimates`."""
        return self._of_shifted(np.eye(1, self.estimates.shape[1]))

    @statistic
    def bse(self) -> Floats:
        """The standard errors."""
        errors = self.unit_errors * self.units
        if self.shift is not None:
            errors[:, :1] = self._errors(self._intercept)
        return np.where(self._is_null, np.nan, errors)

    @quietly
    def covariance(self) -> Floats:
        """Give the covariance matrix of each model's `params`."""
        matrices = self.shifted_covariance * self.units[:, :, None] * self.units[:, None, :]
        is_missing = np.isnan(self.bse)
        if self.shift is not None:
            matrices[:, 0] = matrices[:, :, 0] = (self._intercept @ matrices)[:, 0]
            matrices[:, 0, 0] = self.bse[:, 0] ** 2
        matrices[is_missing[:, :, None] | is_missing[:, None, :]] = np.nan
        return matrices

    def _is_undetermined(self, matrix: Floats, is_tested: Flags) -> Flags:
        """Mark each combination that aliasing leaves with no meaning, by the rules of `ols`.

        That is one with an aliased term, unless the term is a factor's: then the combination must
        respect its tie, or the term must be marked in `is_tested`.
        """
        is_used, aliasing = matrix != 0, self._term_aliasing
        if aliasing is None:
            return (self.is_aliased @ is_used.T) | ~self.has_model[:, None]
        ties = np.where(aliasing.involved, aliasing.ties, 0)
        breaks = abs(ties @ matrix.T) > 1e-9 * (abs(ties) @ abs(matrix.T))
        is_confounded = (breaks & (aliasing.is_factor & ~is_tested)[:, :, None]).any(axis=1)
        uses_aliased = (self.is_aliased & ~aliasing.is_factor) @ is_used.T
        return is_confounded | uses_aliased | ~self.has_model[:, None]

    @quietly
    def combinations(self, matrix: Floats) -> tuple[Floats, Floats]:
        """Give L b and its standard error √(L V L'), for each row L of a matrix."""
        shifted = self._of_shifted(matrix)
        is_void = self._is_undetermined(matrix, np.zeros(matrix.shape[1], bool))
        values = np.einsum("mct,mt->mc", shifted, self.known_estimates)
        errors = self._errors(shifted)
        return np.where(is_void, np.nan, values), np.where(is_void, np.nan, errors)

    @quietly
    def wald(self, hypothesis: Hypothesis) -> tuple[Floats, Floats]:
        """Give Wald's F for a hypothesis, and the number of constraints that it tests."""
        n_models, n_terms = self.estimates.shape
        zeros = np.eye(n_terms)[hypothesis.zeros]
        is_tested = np.isin(np.arange(n_terms), hypothesis.zeros)
        is_void = self._is_undetermined(hypothesis.matrix, is_tested).any(axis=1) | ~self.has_model
        if (aliasing := self._term_aliasing) is not None:
            is_outside = aliasing.is_factor & ~is_tested
            is_void |= (aliasing.involved[:, :, is_tested] & is_outside[:, :, None]).any((1, 2))
        shifted = self._of_shifted(np.vstack([zeros, hypothesis.matrix]))
        gaps = np.einsum("mct,mt->mc", shifted, self.known_estimates)
        gaps[:, len(zeros) :] -= hypothesis.values
        # In units of the standard errors, the covariance is a matrix of correlations.
        errors = self.unit_errors
        units = np.where(errors > 0, errors, 1)
        correlations = self.shifted_covariance / units[:, :, None] / units[:, None, :]
        rounding = np.broadcast_to([_VARIANCE_ROUNDING, 0], (n_models, 2))
        meats = np.hstack([np.nan_to_num(correlations).reshape(n_models, n_terms**2), rounding])
        directions = shifted * (units * self.units)[:, None, :]
        _, df, f = wald(directions, gaps, meats)
        is_void_f = is_void | ((directions != 0) & np.isnan(errors)[:, None, :]).any(axis=(1, 2))
        return np.where(is_void_f, np.nan, f), np.where(is_void, np.nan, df)
