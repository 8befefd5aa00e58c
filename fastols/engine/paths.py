"""Runs the penalised fits of many unit factors."""

import numpy as np

from fastols.engine.buffers import empty
from fastols.engine.unit_factors import UnitFactors
from fastols_kernels.layout import Floats, Ints, aligned
from fastols_kernels.selection import packed_paths
from fastols_kernels.selection.active_set import new_active_set
from fastols_kernels.selection.paths import HeldOut, Problems, follow_paths
from fastols_kernels.simd.primitives import LANES

_STEPS_PER_COLUMN = 100  # at one alpha; a fit seldom takes as many as 3
_NONE_HELD = HeldOut(np.empty((0, 0)), np.empty((0, 0)), np.empty((0, 0)), np.empty(0))
_NO_SLOPES = np.empty((0, 0, 0))


def _suits_packs(problems: Problems) -> bool:
    """Tell whether to try a model in each lane. A lasso path is quicker from change to change."""
    is_lasso_path = problems.l1_ratio == 1 and problems.alphas.shape[1] > 1
    return problems.lengths.shape[1] <= packed_paths.MOST_COLUMNS and not is_lasso_path


def _follow(
    problems: Problems,
    positive: bool,
    models: Ints,
    held: HeldOut,
    first_owner: int,
    slopes: Floats,
    squares: Floats,
) -> None:
    size = problems.lengths.shape[1]
    if _suits_packs(problems):
        padded, is_solved = (
            np.append(models, models[-1:].repeat(LANES)),
            np.zeros(len(models), bool),
        )
        pack = packed_paths.new_pack(size, problems.alphas.shape[1])
        owners = problems.owners[padded]
        packed_paths.follow_packed_paths(
            problems, padded, owners, held, pack, positive, first_owner, slopes, squares, is_solved
        )
        models = models[~is_solved]
    if not len(models):
        return
    pitch, most_steps = problems.unit_factors.shape[1] // (size + 1), _STEPS_PER_COLUMN * (size + 1)
    work = new_active_set(size, pitch, problems.l1_ratio < 1, positive, most_steps)
    (scratch,) = aligned(2 * held.unit_factors.shape[1] // (size + 1))
    follow_paths(problems, models, held, work, scratch, first_owner, slopes, squares)


def _repeats(problems: Problems) -> int:
    """Estimate a path's cost in factorisations. The lasso keeps its factor from point to point."""
    n_points = problems.alphas.shape[1]
    if problems.l1_ratio == 1:
        return min(n_points, 3)
    return -(-n_points // LANES) if _suits_packs(problems) else n_points


def fit_paths(
    unit_factors: UnitFactors, problems: Problems, positive: bool, models: Ints
) -> tuple[Floats, Floats]:
    """Give slopes shaped (owners, alphas, predictors), and each RSS as a share of the total.

    Both are NaN for a model that is not among `models`, and at an alpha that did not converge.
    """
    slopes = empty(*problems.alphas.shape, problems.lengths.shape[1])
    rss = empty(*problems.alphas.shape)
    if len(models) < len(rss):
        slopes.fill(np.nan)
        rss.fill(np.nan)
    unit_factors.run(
        lambda span: _follow(problems, positive, models[span], _NONE_HELD, 0, slopes, rss),
        len(models),
        _repeats(problems),
    )
    return slopes, rss


def held_out_squares(
    unit_factors: UnitFactors, problems: Problems, positive: bool, models: Ints, held: HeldOut
) -> Floats:
    """Sum the squared errors of each owner's folds at each alpha, and then their scaled squares.

    `models` is in owners' order.
    """
    n_owners, n_points = problems.alphas.shape

    def sum_span(span: slice) -> tuple[int, Floats]:
        first, last = problems.owners[models[span][[0, -1]]].tolist()
        sums = np.zeros((last + 1 - first, 2 * n_points))
        _follow(problems, positive, models[span], held, first, _NO_SLOPES, sums)
        return first, sums

    totals = np.zeros((n_owners, 2 * n_points))
    for first, sums in unit_factors.run(sum_span, len(models), _repeats(problems)):
        totals[first : first + len(sums)] += sums
    return totals
