"""Analyses made from a full model's states: of chosen columns, and of given slopes."""

from dataclasses import replace

import numpy as np

from fastols.engine.basis import pack_factors, refactored, shifted_factors
from fastols.fitting.analysis import Analysis
from fastols_kernels.layout import N_COUNTS, N_ROWS, SHIFT, WEIGHT_SUM, Flags, Floats


def of_columns(analysis: Analysis, chosen: Flags) -> Analysis:
    """Give each model with only its chosen predictors, on the same rows."""
    job, models, labels = analysis
    design, kept = job.design.keeping(np.any(chosen, axis=0))
    columns = np.flatnonzero([True, *kept, True])
    is_left_out = np.pad(~chosen[:, kept], ((0, 0), (1, 1)))
    factors = (
        shifted_factors(models.states, job.design.n_columns)[:, :, columns]
        * ~is_left_out[:, None, :]
    )
    shifts = np.where(is_left_out, np.nan, models.states[:, SHIFT + columns])[:, 1:]
    states = refactored(models.states[:, :N_COUNTS], shifts, factors)
    settings = models.settings._replace(
        precision=models.settings.precision[columns], noise=models.settings.noise[columns]
    )
    job = replace(job, design=design)
    return Analysis(job, replace(job.models(states, settings), is_selected=True), labels)


def of_slopes(analysis: Analysis, slopes: Floats) -> Analysis:
    """Give models that predict with these slopes, through their means, and do nothing else."""
    job, models, labels = analysis
    n_models, size = len(slopes), job.design.n_columns
    factors = np.tile(np.eye(size), (n_models, 1, 1))
    factors[:, 1:-1, -1] = slopes
    # A level that a model never saw has a column of zeros, and must still predict null.
    is_unseen = models.factor_columns[1:] & (models.roots.means[:, :-1] == 0) & (slopes == 0)
    is_unseen &= ~shifted_factors(models.states, size)[:, :, 1:-1].any(axis=1)
    factors[:, 1:-1] *= ~is_unseen[:, :, None]
    counts = np.zeros((n_models, N_COUNTS))
    counts[:, [N_ROWS, WEIGHT_SUM]] = size
    shifts = np.nan_to_num(models.roots.means) * job.design.intercept
    states = pack_factors(counts, shifts, factors)
    settings = models.settings._replace(
        precision=np.zeros(size), noise=np.zeros(size), intercept=True
    )
    return Analysis(job, job.models(states, settings), labels)
