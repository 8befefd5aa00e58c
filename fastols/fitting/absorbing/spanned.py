"""Finds the columns that the effects span, alone or with earlier terms, but for rounding.

What is left of such a column is noise, and looks like any other column. Only its size beside the
column as it came can tell. So the noise is taken out of the state, where the solver then finds an
exact relation.
"""

import numpy as np

from fastols.engine.solving import solve
from fastols.engine.whitening import Whitener, refactored, shifted_factors
from fastols.fitting.estimates import quietly
from fastols_kernels.layout import N_COUNTS, SHIFT, WEIGHT_SUM, Floats
from fastols_kernels.linear import solve as fields
from fastols_kernels.linear.solve import Settings


@quietly
def unshifted_factors(states: Floats, n_columns: int) -> Floats:
    """Give the factor of each state's columns, the ones first, as they were before their shift."""
    squares = shifted_factors(states, n_columns)
    squares[:, 0, 1:] += squares[:, 0, :1] * states[:, SHIFT + 1 : SHIFT + n_columns]
    return squares


@quietly
def column_norms(states: Floats, n_columns: int) -> Floats:
    """Give the norm of each state's predictors and target."""
    return np.hypot.reduce(unshifted_factors(states, n_columns)[:, :, 1:], axis=1)


@quietly
def clear_noise(states: Floats, noise: Floats, frequency: bool, threads: int) -> None:
    """Make exact each relation that holds to within `noise`, a norm for each model and column."""
    n_columns = noise.shape[1] + 1
    # In these units every column's noise is 1 a row, so one solver's settings suit all models.
    units = noise / np.sqrt(states[:, WEIGHT_SUM, None])
    units = np.column_stack([np.ones(len(units)), np.where(units > 0, units, 1)])
    scaled = states.copy()
    scaled[:, SHIFT + 1 : SHIFT + n_columns] /= units[:, 1:]
    scaled[:, SHIFT + n_columns :] /= units[:, np.triu_indices(n_columns)[1]]
    ones = np.append(0.0, np.ones(n_columns - 1))
    settings = Settings(np.zeros(n_columns), ones, False, frequency, False)
    solution = solve(scaled, settings, threads)
    slopes, summary = np.nan_to_num(solution.estimates), solution.summary
    allowance = np.sqrt(states[:, WEIGHT_SUM]) * (1 + abs(slopes).sum(axis=1))
    is_perfect = summary[:, fields.RESIDUAL_NORM] <= allowance
    chosen = np.flatnonzero(is_perfect | (summary[:, fields.RANK] < n_columns - 2))
    if not len(chosen):
        return
    scaled, is_perfect = scaled[chosen], is_perfect[chosen]
    packed = solve(scaled, settings, threads, with_whitener=True).whitener
    whitener = Whitener(packed, scaled, n_columns, False)
    squares = unshifted_factors(scaled, n_columns)
    relations = np.where(whitener.involved, whitener.relations, 0)
    relations = relations * whitener.scale[:, :, None] / whitener.scale[:, None, :]
    relations = np.triu(relations, 1)
    is_aliased = whitener.is_aliased.copy()
    is_aliased[:, 0] = False
    predictors = squares[:, :, :-1]
    predictors[:] = np.where(is_aliased[:, None, :], -(predictors @ relations), predictors)
    is_spanned = is_perfect & (summary[chosen, fields.EXPLAINED_NORM] <= allowance[chosen])
    fitted = np.einsum("mij,mj->mi", predictors[:, :, 1:], slopes[chosen])
    squares[is_perfect, :, -1] = fitted[is_perfect]
    squares[is_spanned, :, -1] = 0
    counts, shifts = states[chosen, :N_COUNTS], np.zeros((len(chosen), n_columns - 1))
    cleared = refactored(counts, shifts, squares * units[chosen, None, :])
    # A later pass allows for rounding by the target's distance from its shift. A target that is
    # now all zero gets a shift far above its noise: a power of two, which cancels exactly.
    shift = np.exp2(np.ceil(np.log2(units[chosen, -1])) + 30)[is_spanned]
    cleared[is_spanned, SHIFT + n_columns - 1] = shift
    cleared[is_spanned, SHIFT + 2 * n_columns - 1] = -shift * cleared[is_spanned, SHIFT + n_columns]
    states[chosen] = cleared
