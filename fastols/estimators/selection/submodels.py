"""Analyses made from a full model's states: of chosen columns, and of given slopes."""

from dataclasses import replace

import numpy as np

from fastols.engine.solving import solve
from fastols.engine.whitening import refactored, shifted_factors
from fastols.fitting.analysis import Analysis
from fastols.fitting.dense import Aliasing, DenseEstimates, aliasing_of
from fastols.fitting.estimates import OK, TOO_FEW_ROWS
from fastols.fitting.models import Models
from fastols_kernels.layout import N_COUNTS, N_ROWS, SHIFT, Flags, Floats, Ints
from fastols_kernels.linear.solve import Settings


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


def of_slopes(analysis: Analysis, slopes: Floats) -> Analysis[DenseEstimates]:
    """Give models that have these slopes and no errors, and pass through their means."""
    job, models, labels = analysis
    estimates, shift = slopes, None
    if job.design.intercept:
        means = models.unit_factors.means
        estimates = np.column_stack([means[:, -1], slopes])
        shift = np.pad(means[:, :-1], ((0, 0), (1, 0)))
    has_model = ~np.isnan(estimates).any(axis=1) & (models.n > 0)
    dense = DenseEstimates(
        np.where(has_model[:, None], estimates, np.nan),
        np.where(has_model, OK, TOO_FEW_ROWS).astype(float),
        np.full(len(slopes), np.nan),
        None,
        job.threads,
        shift,
        _unseen_levels(analysis) if job.design.factors else None,
    )
    return Analysis(job, dense, labels)


def _unseen_levels(analysis: Analysis) -> Aliasing:
    """Give the ties among a factor's columns that a level with no rows leaves.

    A new row with such a level breaks the tie, and so predicts null.
    """
    job, models, _ = analysis
    design = job.design
    factors = shifted_factors(models.states, design.n_columns)
    aliasing = Aliasing.none(len(factors), models.factor_columns)
    for effect in design.effects:
        if effect.places and effect.atoms <= design.learnt.levels.keys():
            block = np.array([0, *(np.array(effect.places) + 1 - design.intercept)])
            if found := aliasing_of(_of_block(analysis, factors, block)):
                square = slice(None), block[:, None], block
                aliasing.ties[square], aliasing.involved[square] = found.ties, found.involved
                aliasing.slack[:, block] = found.slack
    # A level's own slope is a column of zeros.
    is_zero = models.factor_columns[1:] & (models.unit_factors.means[:, :-1] == 0)
    owners, columns = np.nonzero(is_zero & ~np.nan_to_num(factors[:, :, 1:-1]).any(axis=1))
    aliasing.ties[owners, columns + 1] = aliasing.slack[owners, columns + 1] = 0
    aliasing.ties[owners, columns + 1, columns + 1] = 1
    aliasing.involved[owners, columns + 1, columns + 1] = True
    return aliasing


def _of_block(analysis: Analysis, factors: Floats, block: Ints) -> Models:
    """Regress each target on some columns, of which the first is the ones."""
    job, models, _ = analysis
    columns = np.append(block, job.design.n_columns - 1)
    counts = models.counts.copy()
    counts[:, N_ROWS] = np.maximum(counts[:, N_ROWS], len(columns))  # few rows have ties too
    states = refactored(counts, models.states[:, SHIFT + columns[1:]], factors[:, :, columns])
    exact = np.zeros(len(columns))
    settings = Settings(exact, exact, True, False, False)
    solution = solve(states, settings, job.threads)
    return Models(states, settings, solution, job.threads, models.factor_columns[block])
