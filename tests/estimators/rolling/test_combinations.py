"""Weights, factors, nulls and windows together, against `ols` on each window's rows."""

import numpy as np
import pandas as pd
import pytest

import fastols
from tests.samples import assert_same_fit

FORMULAS = ["y ~ C(season)", "y ~ x + C(season)", "y ~ 0 + C(season) + x", "y ~ x * flag"]


def seasons(rng, n_rows):
    """Give rows whose levels come in runs, so that most windows lack most of them."""
    frame = pd.DataFrame(
        {
            "season": np.arange(n_rows) // rng.integers(12, 40) % rng.integers(2, 13),
            "flag": np.arange(n_rows) // rng.integers(3, 50) % 2,
            "x": rng.normal(rng.choice([0, 1e4]), 1, n_rows),
            "y": rng.normal(size=n_rows),
            "w": rng.exponential(size=n_rows) ** rng.integers(1, 3),
        }
    )
    frame.loc[rng.random(n_rows) < rng.choice([0, 0.1]), "w"] = 0
    frame.loc[rng.random(n_rows) < rng.choice([0, 0.1]), "y"] = np.nan
    return frame


@pytest.mark.parametrize("seed", range(24))
def test_weighted_windows_with_factors_equal_refits(seed):
    rng = np.random.default_rng(seed)
    frame, formula = seasons(rng, 240), FORMULAS[seed % 4]
    window, half_life = rng.choice([5, 9, 20, 70, None]), rng.choice([None, None, 30])
    fit = fastols.rolling(
        frame, formula, window=window, half_life=half_life, weights="w", min_rows=0
    )
    ends, rows = np.tril_indices(len(frame))
    is_inside = ends - rows < (window or len(frame))
    ends, rows = ends[is_inside], rows[is_inside]
    copies = frame.iloc[rows].assign(end=ends)
    copies["w"] *= 0.5 ** ((ends - rows) / (half_life or np.inf))
    assert_same_fit(fit, fastols.ols(copies, formula, by="end", weights="w"), 1e-6)


def test_a_later_row_changes_no_bit_of_a_weighted_window():
    x, y = np.random.default_rng(0).normal(size=(2, 200))
    weights = np.arange(1.0, 201)
    before = fastols.rolling(x=x, y=y, weights=weights, window=40).params
    for row in range(80, 90):
        moved = np.where(np.arange(200) == row, x + 1, x)
        after = fastols.rolling(x=moved, y=y, weights=weights, window=40).params
        np.testing.assert_array_equal(after[:row], before[:row])
