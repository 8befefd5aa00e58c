"""Short groups of a few float64 columns, whose products are summed where the rows lie."""

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastols

N_GROUPS = 301


def rows_of(n_predictors, n_targets=1):
    rng = np.random.default_rng(n_predictors)
    groups = np.repeat(np.arange(N_GROUPS), rng.integers(25, 90, N_GROUPS))
    x = rng.normal(size=(n_predictors, len(groups))) + 1000
    return groups, x, x.sum(axis=0) + rng.normal(size=(n_targets, len(groups)))


def fit_of(groups, x, y, column=lambda values: values):
    xs, ys = ([f"{letter}{at}" for at in range(len(v))] for letter, v in (("x", x), ("y", y)))
    data = dict(zip([*xs, *ys], map(column, [*x, *y]), strict=True))
    return fastols.ols(pa.table({"g": groups, **data}), y=ys, x=xs, by="g")


def with_bitmap(values):
    """Give nulls that hide numbers, in an array that starts within a byte."""
    padded = np.append([0.0] * 3, values)
    return pa.array(np.nan_to_num(padded, nan=7e300), mask=np.isnan(padded))[3:]


@pytest.mark.parametrize("column", [pa.array, with_bitmap])
@pytest.mark.parametrize("n_predictors", range(1, 7))
def test_slopes_and_counts_with_nulls(n_predictors, column):
    groups, x, y = rows_of(n_predictors, n_targets=2)
    rng = np.random.default_rng(9)
    x[rng.random(x.shape) < 0.01], y[rng.random(y.shape) < 0.05] = np.nan, np.nan
    y[0, :11] = np.nan
    fit = fit_of(groups, x, y, column)
    dropped = fit.statistics()["n_dropped"].to_numpy()
    for model in range(0, 2 * N_GROUPS, 7):
        rows = np.vstack([x, y[model % 2]])[:, groups == model // 2].T
        kept = rows[~np.isnan(rows).any(axis=1)]
        centred = kept - kept.mean(axis=0)
        slopes = np.linalg.lstsq(centred[:, :-1], centred[:, -1])[0]
        assert_allclose(fit.params[model, 1:], slopes, rtol=1e-9)
        assert dropped[model] == len(rows) - len(kept)


def test_odd_groups_get_their_own_answers_and_touch_no_other():
    groups, x, y = rows_of(4)
    clean = fit_of(groups, x, y)
    x[0, groups == 1], x[0, groups == 2], y[0, groups == 3] = 0, 5, np.nan
    x[1, np.flatnonzero(groups == 4)[0]], y[0, np.flatnonzero(groups == 5)[9]] = np.inf, -np.inf
    scales = {6: 1e-200, 7: 1e-130, 8: 1e130, 9: 1e200}
    for group, scale in scales.items():
        x[2, groups == group] *= scale
    fit = fit_of(groups, x, y)
    statuses = ["rank_deficient"] * 2 + ["too_few_rows"] + ["non_finite"] * 2 + ["ok"] * 4
    assert fit.statistics()["status"].to_pylist()[1:10] == statuses
    for group, scale in scales.items():
        assert_allclose(fit.params[group, 3] * scale, clean.params[group, 3], rtol=1e-9)
    assert_array_equal(fit.bse[[0, *range(10, N_GROUPS)]], clean.bse[[0, *range(10, N_GROUPS)]])


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("n_predictors", range(1, 7))
def test_clustered_errors_against_the_sandwich(n_predictors, intercept):
    groups, x, y = rows_of(n_predictors, n_targets=2)
    rng = np.random.default_rng(5)
    x, firms = (x - 995) * 1e-3, rng.integers(0, 9, len(groups)) * np.where(groups % 2, 1, 1000)
    x[rng.random(x.shape) < 0.01], y[rng.random(y.shape) < 0.05] = np.nan, np.nan
    xs = [f"x{at}" for at in range(n_predictors)]
    data = dict(zip([*xs, "y0", "y1"], map(with_bitmap, [*x, *y]), strict=True))
    options = {"by": "g", "cov": "cluster", "cluster": "firm", "intercept": intercept}
    fit = fastols.ols({**data, "g": groups, "firm": firms}, y=["y0", "y1"], x=xs, **options)
    for model in range(0, 2 * N_GROUPS, 13):
        target = y[model % 2]
        kept = (groups == model // 2) & ~np.isnan(x.sum(axis=0) + target)
        design = np.column_stack([*[np.ones(len(kept))] * intercept, *x])[kept]
        inverse = np.linalg.pinv(design)
        scores = inverse * (target[kept] - design @ (inverse @ target[kept]))
        sums = np.array([scores[:, firms[kept] == firm].sum(axis=1) for firm in set(firms[kept])])
        n, k = design.shape
        correction = len(sums) / (len(sums) - 1) * (n - 1) / (n - k)
        assert_allclose(fit.bse[model], np.sqrt(correction * (sums**2).sum(axis=0)), rtol=1e-7)
