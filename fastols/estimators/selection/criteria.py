"""The criteria that compare subsets of one model."""

from typing import Any, Literal, get_args

import numpy as np

from fastols.fitting.models import STATUSES, Models, log_likelihood, positive
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.selection.subsets import PERFECT

Criterion = Literal["aic", "bic", "cp", "adj_r2"]
CRITERIA = get_args(Criterion)


def usable(models: Models) -> Ints:
    """List the models that have something to search. They may have more terms than rows."""
    return np.flatnonzero((models.status != STATUSES.index("non_finite")) & (models.n > 0))


def _noise_share(models: Models, rows: Any) -> Floats:
    """Give the full model's residual variance, as a share of the total sum of squares."""
    return positive((models.rse[rows] / models.unit_factors.norms[rows, -1]) ** 2)


def log_growth(criterion: str, n: Floats) -> Floats:
    """Give the logarithm of the factor by which a column must cut the RSS to pay for itself."""
    return (2 if criterion == "aic" else np.log(n)) / n


def score_weights(
    models: Models, rows: Any, criterion: str, ranks: Floats
) -> tuple[Floats, Floats]:
    """Give the multiple and the addend that turn an RSS share into a score, at ranks along axis 1.

    Scores are in the criterion's order. A model with no residual has none, and gets infinity.
    """
    n = models.n[rows][:, None]
    with np.errstate(all="ignore"):
        df = positive(n - ranks - models.settings.intercept)
        added = 2 * ranks * _noise_share(models, rows)[:, None] if criterion == "cp" else 0 * df
        if criterion in ("aic", "bic"):
            times = np.exp(ranks * log_growth(criterion, n)) + 0 * df
        else:
            times = 1 + 0 * df if criterion == "cp" else 1 / df
    is_void = np.isnan(times + added)
    return np.where(is_void, np.inf, times), np.where(is_void, 0, added)


def scores(models: Models, rows: Any, criterion: str, rss: Floats, ranks: Floats) -> Floats:
    """Score subsets, given a row of RSS shares and ranks for each of `rows`."""
    times, added = score_weights(models, rows, criterion, ranks)
    return np.maximum(rss, PERFECT) * times + added


def measures(models: Models, owners: Ints, rss: Floats, ranks: Floats) -> dict[str, Floats]:
    """Give each subset's statistics, as a fit of that subset to the same rows would.

    With k coefficients, and s² the full model's residual variance: Mallows' Cp = RSS / s² - n + 2k,
    AIC = 2k - 2 log L, BIC = k log n - 2 log L, and adjusted R² = 1 - (1 - R²)(n - 1) / (n - k).
    """
    n, norm, intercept = (
        models.n[owners],
        models.unit_factors.norms[owners, -1],
        models.settings.intercept,
    )
    with np.errstate(all="ignore"):
        r2, count = 1 - rss + 0 * positive(norm), ranks + intercept
        log_lik = log_likelihood(n, norm * np.sqrt(rss), models.log_weights[owners])
        return {
            "rss": rss * norm**2,
            "r2": r2,
            "adj_r2": r2 - rss * ranks / positive(n - count),
            "cp": rss / _noise_share(models, owners) - n + 2 * count,
            "aic": 2 * count - 2 * log_lik,
            "bic": np.log(n) * count - 2 * log_lik,
        }
