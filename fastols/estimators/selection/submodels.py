"""Analyses made from a full model's states: of chosen columns, and of given slopes."""

from dataclasses import replace

import numpy as np

from fastols.engine.whitening import pack_factors, refactored, shifted_factors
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
    # Residuals that a huge row hid from the full model are hidden from a subset too.
    is_lost = models.has_lost_digits
    states[is_lost, -1] = -np.maximum(states[is_lost, -1], -models.states[is_lost, -1])
    settings = models.settings._replace(
        precision=models.settings.precision[columns], noise=models.settings.noise[columns]
    )
    job = job.with_spec(design=design)
    selected = replace(job.models(states, settings), is_selected=True, snapshot=models.snapshot)
    return Analysis(job, selected, labels)


def of_slopes(analysis: Analysis, slopes: Floats) -> Analysis:
    """Give models that predict with these slopes, through their means, and do nothing else."""
    job, models, labels = analysis
    design, n_models, size = job.design, len(slopes), job.design.n_columns
    factors, means = (
        np.tile(np.eye(size), (n_models, 1, 1)),
        np.nan_to_num(models.unit_factors.means),
    )
    if design.factors:
        _keep_unseen_levels(analysis, factors)
    factors[:, 1:-1, -1] = np.einsum("mij,mj->mi", factors[:, 1:-1, 1:-1], slopes)
    if not design.intercept:
        means[:, -1] = np.einsum("mj,mj->m", means[:, :-1], np.nan_to_num(slopes))
    counts = np.zeros((n_models, N_COUNTS))
    counts[:, [N_ROWS, WEIGHT_SUM]] = size
    states = pack_factors(counts, means, factors)
    settings = models.settings._replace(
        precision=np.zeros(size), noise=np.zeros(size), intercept=True
    )
    return Analysis(job, job.models(states, settings), labels)


def _keep_unseen_levels(analysis: Analysis, factors: Floats) -> None:
    """Give made-up factors the ties among a factor's columns that a level with no rows leaves.

    A new row with such a level breaks the tie, and so predicts null.
    """
    job, models, _ = analysis
    design = job.design
    real = np.nan_to_num(shifted_factors(models.states, design.n_columns), posinf=0, neginf=0)
    is_zero = models.factor_columns[1:] & (models.unit_factors.means[:, :-1] == 0)
    factors[:, 1:-1] *= ~(is_zero & ~real[:, :, 1:-1].any(axis=1))[:, :, None]
    for effect in design.effects:
        if effect.places and effect.atoms <= design.learnt.levels.keys():
            first = 1 - design.intercept
            block = slice(first + effect.places.start, first + effect.places.stop)
            triangle = np.asarray(np.linalg.qr(real[:, 1:, block], mode="r"))
            signs = np.where(np.diagonal(triangle, axis1=1, axis2=2) < 0, -1, 1)[:, :, None]
            root_weight = np.where(real[:, :1, :1] > 0, real[:, :1, :1], 1)
            factors[:, block, block] = triangle * signs / root_weight
