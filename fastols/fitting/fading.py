"""Lets old rows fade, and says how much the faded rows still tell.

Weights stand for inverse variances, but a row that has faded is no noisier than it was. With f for
what each row's weight was multiplied by, a model knows as much as (Σ f)² / Σ f² rows would tell it.
See Kish, Survey Sampling (1965), section 11.7. A model's *fading* is those two sums.
"""

import numbers
from dataclasses import replace
from typing import Any

import numpy as np

from fastols.errors import ArgumentError
from fastols.fitting.analysis import Analysis
from fastols.fitting.estimates import positive
from fastols_kernels.layout import LOG_WEIGHT_SUM, N_ROWS, SHIFT, WEIGHT_SUM, Floats


def _reweighted(analysis: Analysis, times: Any) -> Floats:
    """Give the states with their weights multiplied, by one number or by one for each model."""
    states = analysis.models.states.copy()
    states[:, WEIGHT_SUM] *= times
    states[:, LOG_WEIGHT_SUM] += states[:, N_ROWS] * np.log(times)
    states[:, SHIFT + analysis.job.design.n_columns :] *= np.sqrt(times).reshape(-1, 1)
    return states


def faded(analysis: Analysis, decay: Any) -> Analysis:
    """Multiply the weights in the states, to be merged and solved again."""
    if isinstance(decay, bool) or not isinstance(decay, numbers.Real) or not 0 < float(decay) <= 1:
        raise ArgumentError(f"decay must be above 0 and at most 1, not {decay!r}.")
    if decay == 1:
        return analysis
    if analysis.job.spec.frequency:
        raise ArgumentError("decay makes fractional weights, so they cannot count rows.")
    states = _reweighted(analysis, float(decay))
    return analysis._replace(models=replace(analysis.models, states=states))


def _mean_shares(fading: Floats) -> Floats:
    """Give Σ f² / Σ f, or 1 if there are no rows."""
    return np.nan_to_num(positive(fading[:, 1]) / positive(fading[:, 0]), nan=1)


def effective_rows(fading: Floats) -> Floats:
    """Count the rows of equal weight that would tell as much."""
    return fading[:, 0] / _mean_shares(fading)


def rescaled(analysis: Analysis, fading: Floats) -> Analysis:
    """Give the same estimates, from weights in which a new row has not faded."""
    states = _reweighted(analysis, 1 / _mean_shares(fading))
    return analysis._replace(models=analysis.job.models(states, analysis.models.settings))


def with_effective_freedom(analysis: Analysis, fading: Floats) -> Analysis:
    """Take the rows that have faded away from the degrees of freedom."""
    lost = analysis.models.n - effective_rows(fading)
    return analysis._replace(models=replace(analysis.models, df_absorbed=lost))


def with_effective_counts(analysis: Analysis, fading: Floats) -> Analysis:
    """Take them from the counts in the states, which are to be merged."""
    states, counts = analysis.models.states.copy(), effective_rows(fading)
    states[:, LOG_WEIGHT_SUM] *= counts / np.maximum(states[:, N_ROWS], 1)
    states[:, N_ROWS] = counts
    return analysis._replace(models=replace(analysis.models, states=states))


def note_on(analysis: Analysis, fading: Floats) -> list[str]:
    """Say how far the errors of weighted least squares fall short, if rows are all as noisy."""
    models = analysis.models
    ratios = np.sqrt(positive(models.df_resid) / positive(effective_rows(fading) - models.rank))
    if np.isnan(ratios).all():
        return []
    return [
        "Old rows have faded, and the errors take them to be noisier. If they are not, the errors "
        f"should be about {np.nanmedian(ratios):.2f} times as large. Prediction intervals and "
        "pool() allow for that."
    ]
