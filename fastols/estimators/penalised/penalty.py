"""A penalty: the strengths worth trying, and the fits and held-out errors at each."""

from typing import NamedTuple

import numpy as np

from fastols.engine.buffers import check_fits
from fastols.engine.paths import fit_paths, held_out_squares
from fastols.engine.unit_factors import UnitFactors, fit_subsets
from fastols.estimators.selection import criteria
from fastols.fitting.folds import Folds
from fastols.fitting.models import Models, positive
from fastols_kernels.layout import Flags, Floats, Ints
from fastols_kernels.selection.paths import HeldOut, Problems
from fastols_kernels.selection.subsets import Terms

_GRID_POINTS = 100
# At the end of a grid, no slope is shrunk by more than about this many standard errors.
_LEAST_SHRINKAGE = 0.25


def _has_aliased(models: Models) -> Flags:
    """Mark the models in which least squares takes some column's remainder for rounding."""
    return models.df_model < len(models.settings.precision) - 2


class Penalty(NamedTuple):
    """The form of a penalty, without its strength."""

    l1_ratio: float
    is_per_row: bool  # the RSS is divided by the weights' sum, as in all but scikit-learn's Ridge
    positive: bool
    scale: bool
    unpenalised: tuple[int, ...] = ()  # places among the predictors

    def _lengths(self, models: Models) -> Floats:
        """Give each predictor's length in the units in which it is penalised, or 0 if it is not."""
        lengths = models.unit_factors.norms[:, :-1].copy()
        if self.scale:
            lengths = np.sign(lengths) * np.sqrt(models.weight_sum)[:, None]
        lengths[:, self.unpenalised] = 0
        return lengths

    def _residual(self, unit_factors: UnitFactors, columns: Floats) -> Floats:
        """Give what the unpenalised predictors leave of the target's column."""
        if not self.unpenalised:
            return columns[:, -1]
        norms, size = unit_factors.norms, columns.shape[1] - 1
        terms = Terms(np.arange(size + 1), np.arange(0), 0, size, size, 0, size)
        members = np.zeros((len(norms), size), np.int8)
        members[:, self.unpenalised] = 1
        slopes = fit_subsets(unit_factors, terms, np.arange(len(norms)), members, True)[2]
        fitted = np.einsum("mi,mij->mj", slopes * norms[:, :-1] / norms[:, -1:], columns[:, :-1])
        return columns[:, -1] - fitted

    def _multiples(self, models: Models) -> Floats:
        return np.array(models.weight_sum) if self.is_per_row else np.ones(len(models.states))

    def _weakest(self, models: Models, lengths: Floats, strongest: Floats) -> Floats:
        """Give a strength that leaves even the predictor of the smallest scale almost unshrunk.

        A strength s moves a slope b by about s × (l1_ratio + (1 - l1_ratio) × |b|) × (se / rse)².
        Where least squares gives no standard errors, the predictors' lengths must serve.
        """
        l1, l2, first = self.l1_ratio, 1 - self.l1_ratio, int(models.settings.intercept)
        shortest = np.fmin.reduce(positive(lengths), axis=1, initial=np.inf)
        limits = [strongest * (1e-3 if l1 else 1e-10)]
        if l1:
            limits.append(1e-2 * strongest * (shortest / lengths.max(axis=1, initial=0)))
        if l2:
            limits.append(1e-2 * shortest**2 / l2)
        units = models.unit_factors.norms[:, :-1] / positive(lengths)
        estimates, errors = (values[:, first:] * units for values in models.solution[:2])
        rates = np.fmax.reduce(errors * (l1 + l2 * abs(estimates)), axis=1, initial=0)
        limits.append(positive(_LEAST_SHRINKAGE * models.rse**2 / rates))
        weakest: Floats = np.fmin.reduce(limits)
        return weakest

    def grid(self, models: Models) -> Floats:
        """Give each model's alphas, from where the slopes vanish to where they hardly shrink."""
        unit_factors, lengths = models.unit_factors, self._lengths(models)
        with np.errstate(all="ignore"):
            if self.l1_ratio:
                columns = unit_factors.columns.reshape(
                    *unit_factors.norms.shape, unit_factors.pitch
                )
                residual = self._residual(unit_factors, columns)
                correlations = np.einsum("mij,mj->mi", columns[:, :-1], residual)
                gradients = correlations * lengths * unit_factors.norms[:, -1:] / self.l1_ratio
                strongest = (gradients if self.positive else abs(gradients)).max(axis=1, initial=0)
            else:
                strongest = 1e3 * lengths.max(axis=1, initial=0) ** 2
            spans = np.nan_to_num(self._weakest(models, lengths, strongest) / strongest)
            steps = np.log(np.maximum(spans, 1e-300))[:, None] * np.linspace(0, 1, _GRID_POINTS)
            alphas: Floats = np.exp(steps, out=steps)
            alphas *= np.nan_to_num(strongest / self._multiples(models))[:, None]
        return alphas

    def _problems(
        self, models: Models, unit_factors: UnitFactors, owners: Ints, alphas: Floats
    ) -> Problems:
        lengths, multiples = self._lengths(models), self._multiples(models)
        lengths[:, self.unpenalised] = np.inf
        return Problems(
            unit_factors.columns,
            unit_factors.norms,
            lengths,
            multiples,
            owners,
            alphas,
            self.l1_ratio,
        )

    def fit(self, models: Models, alphas: Floats, wanted: Ints) -> tuple[Floats, Floats]:
        """Give slopes shaped (models, alphas, predictors), and each RSS as a share of the total."""
        unit_factors = models.unit_factors.without_rounding(_has_aliased(models))
        problems = self._problems(models, unit_factors, np.arange(len(alphas)), alphas)
        return fit_paths(unit_factors, problems, self.positive, wanted)

    def errors(self, models: Models, alphas: Floats, folds: Folds) -> tuple[Floats, Floats]:
        """Give each model's mean squared error on held-out rows at each alpha, and its error.

        With K folds of weights w and mean squared errors e, the standard error is
        sqrt(sum of w × (e - mse)² / sum of w / (K - 1)).
        See Hastie, Tibshirani and Friedman (2009), "The Elements of Statistical Learning", 7.10.
        """
        training, held_out, owners = folds.training, folds.held_out, folds.owners
        is_scored = np.zeros(len(alphas), bool)
        is_scored[criteria.usable(models)] = True
        is_scored[owners[training.n == 0]] = False  # all of its rows are in one fold
        wanted = np.flatnonzero(is_scored[owners] & (held_out.n > 0))
        wanted = wanted[np.argsort(owners[wanted], kind="stable")]
        unit_factors = training.unit_factors.without_rounding(_has_aliased(training))
        problems = self._problems(training, unit_factors, owners, alphas)
        weights = np.where(is_scored, models.weight_sum, np.nan)
        n_folds = np.bincount(owners[wanted], minlength=len(alphas))
        with np.errstate(all="ignore"):
            # Errors are squared as shares of the target's variance, so that they cannot overflow.
            units = np.fmax(models.unit_factors.norms[:, -1] ** 2 / weights, 1e-300)
            scales = 1 / units[owners] / np.sqrt(held_out.weight_sum) / np.sqrt(weights[owners])
            held_factors = held_out.unit_factors
            held = HeldOut(held_factors.columns, held_factors.norms, folds.gaps(), scales)
            sums = held_out_squares(unit_factors, problems, self.positive, wanted, held)
            errors = sums[:, : alphas.shape[1]] / weights[:, None]
            spreads = np.square(errors / units[:, None])
            np.subtract(sums[:, alphas.shape[1] :], spreads, out=spreads)
            np.sqrt(np.maximum(spreads, 0, out=spreads), out=spreads)
            spreads *= (units / np.sqrt(n_folds - 1))[:, None]
        return errors, spreads


def check_paths_fit(models: Models, n_alphas: int | None) -> None:
    """Refuse paths that memory cannot hold. With no count of alphas, they are the grid's."""
    count = n_alphas or _GRID_POINTS
    n_values = len(models.states) * count * (len(models.settings.precision) + 1)
    check_fits(8 * n_values, f"Paths of {count:,} alphas")
