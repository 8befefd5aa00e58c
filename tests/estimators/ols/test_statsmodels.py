"""Every statistic against statsmodels, on well-conditioned data."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import fastols
from tests.samples import assert_same_fit, grouped, matrix, only_row, predictors, with_columns

STATISTICS = {
    "n": "nobs",
    "df_model": "df_model",
    "df_resid": "df_resid",
    "rss": "ssr",
    "r2": "rsquared",
    "adj_r2": "rsquared_adj",
    "f": "fvalue",
    "f_p_value": "f_pvalue",
    "log_lik": "llf",
    "aic": "aic",
    "bic": "bic",
}


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("n_predictors", [1, 2, 6, 7, 15, 23, 38, 39, 70])
def test_every_statistic(n_predictors, weights, intercept):
    sizes = n_predictors + np.array([3, 9, 10, 40, 41, 150, 255, 700, 3001])
    table = grouped(sizes, n_predictors)
    names = predictors(table)
    fit = fastols.ols(table, y="y", x=names, by="g", weights=weights, intercept=intercept)
    for group, stop in enumerate(np.cumsum(sizes)):
        rows = table[stop - sizes[group] : stop]
        x = sm.add_constant(matrix(rows, names)) if intercept else matrix(rows, names)
        oracle = sm.WLS(rows["y"].to_numpy(), x, rows["w"].to_numpy() if weights else 1).fit(
            method="qr"
        )
        model = fit[group]
        assert_allclose(model.tvalues, oracle.tvalues, rtol=1e-9, atol=1e-10)
        assert_allclose(model.bse, oracle.bse, rtol=1e-9)
        assert_allclose(
            np.log(model.pvalues + 1e-300), np.log(oracle.pvalues + 1e-300), rtol=1e-9, atol=1e-9
        )
        scale = np.outer(oracle.bse, oracle.bse)
        assert_allclose(model.covariance() / scale, oracle.cov_params() / scale, atol=1e-9)
        limits = matrix(model.coefficients(level=0.9), ["conf_low", "conf_high"])
        assert_allclose(
            limits / model.bse[:, None],
            oracle.conf_int(0.1) / model.bse[:, None],
            rtol=1e-9,
            atol=1e-9,
        )
        row = only_row(model.statistics())
        for ours, theirs in STATISTICS.items():
            assert_allclose(
                row[ours], getattr(oracle, theirs), rtol=1e-9, atol=1e-300, err_msg=ours
            )
        assert_allclose(
            row["tss"], oracle.centered_tss if intercept else oracle.uncentered_tss, rtol=1e-9
        )
        assert_allclose(row["rse"] ** 2, oracle.scale, rtol=1e-9)


def test_frequency_weights_stand_for_repeated_rows():
    table = grouped([3, 30, 400])
    counts = np.random.default_rng(0).integers(1, 5, len(table))
    model = {"y": "y", "x": ["x0"], "by": "g"}
    fit = fastols.ols(with_columns(table, w=counts), weights="w", weight_kind="frequency", **model)
    assert_same_fit(
        fit, fastols.ols(table.take(np.repeat(np.arange(len(table)), counts)), **model), 1e-12
    )


def test_an_intercept_alone():
    y = grouped([20])["y"].to_numpy()
    fit, oracle = fastols.ols({"y": y}, "y ~ 1"), sm.OLS(y, np.ones(20)).fit()
    assert_allclose([fit.params, fit.bse], [oracle.params, oracle.bse], rtol=1e-13)
    row = only_row(fit.statistics())
    assert (row["r2"], row["f"], row["df_model"]) == (0, None, 0)
