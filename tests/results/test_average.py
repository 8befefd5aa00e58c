"""Fama-MacBeth means, against their formula written out."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import fastols


def returns(seed, n_periods=30):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n_periods * 12, 4)), columns=list("abyz"))
    frame["t"] = np.repeat(np.arange(n_periods), 12)
    frame["y"] += frame.a * np.sin(frame.t / 4)
    return frame.sample(frac=1, random_state=seed)


def long_run_variance(series, lags):
    known = {t: value - np.nanmean(series) for t, value in enumerate(series) if value == value}
    total = sum(
        max(1 - abs(t - u) / (lags + 1), 0) * known[t] * known[u] for t in known for u in known
    )
    return total / len(known) / (len(known) - 1)


def test_grunfeld():
    fit = fastols.ols(
        sm.datasets.grunfeld.load_pandas().data, "invest ~ value + capital", by="year"
    )
    slopes = fit.params[:, 1]
    assert fit.average().params[1] == pytest.approx(slopes.mean(), 1e-13)
    assert fit.average().bse[1] == pytest.approx(stats.sem(slopes), 1e-13)
    np.testing.assert_allclose(fit.average().covariance(), np.cov(fit.params.T) / 20, 1e-12)


@pytest.mark.parametrize("lags", [0, 1, 6, 29])
def test_a_term_is_averaged_over_the_periods_that_have_it(lags):
    frame = returns(0)
    frame.loc[frame.t.isin([2, 3, 17]), "b"] = 0
    frame.loc[frame.t == 9, "z"] = np.nan
    fit = fastols.ols(frame, "y + z ~ a + b", by="t")
    mean, series = fit.average(lags), fit.params.reshape(30, 6).T
    table = mean.coefficients(0.9).to_pandas()
    assert table.n.tolist() == [30, 30, 27, 29, 29, 26]
    np.testing.assert_allclose(table.estimate, np.nanmean(series, axis=1), 1e-12)
    errors = np.sqrt([long_run_variance(values, lags) for values in series])
    np.testing.assert_allclose(table.std_error, errors, 1e-11)
    np.testing.assert_allclose(table.p_value, 2 * stats.t.sf(abs(table.t), table.n - 1), 1e-10)
    high = table.estimate + errors * stats.t.ppf(0.95, table.n - 1)
    np.testing.assert_allclose(table.conf_high, high, 1e-9)
    for tests in (mean.test("b"), mean.contrast("b")):
        np.testing.assert_allclose(tests["p_value"], mean.pvalues[:, 2], 1e-9)
    assert mean["z"].coefficients()["n"].to_pylist() == [29, 29, 26]
    assert "30 models by t" in mean["z"].summary()


def test_lags_follow_an_ordered_category():
    frame = returns(1, 6)
    names = pd.Categorical.from_codes(frame.t, ["Jan", "Feb", "Mar", "Apr", "May", "Jun"], True)
    by_name = fastols.ols(frame.assign(t=names), "y ~ a", by="t").average(2)
    np.testing.assert_allclose(by_name.bse, fastols.ols(frame, "y ~ a", by="t").average(2).bse)


def test_few_models_and_far_scales():
    frame = returns(2)
    one = fastols.ols(frame[frame.t == 0], "y ~ a", by="t").average()
    assert np.isfinite(one.params).all()
    assert np.isnan(one.bse).all()
    assert np.isnan(fastols.ols(frame[:0], "y ~ a", by="t").average().params).all()
    plain = fastols.ols(frame, "y ~ a", by="t").average(3)
    tiny = fastols.ols(frame.assign(a=frame.a * 1e200), "y ~ a", by="t").average(3)
    np.testing.assert_allclose(tiny.tvalues, plain.tvalues, 1e-9)


def test_bad_calls():
    frame = returns(3)
    with pytest.raises(fastols.ArgumentError, match="by="):
        fastols.ols(frame, "y ~ a").average()
    for lags in (-1, 1.5, 30, 10**12):
        with pytest.raises(fastols.ArgumentError, match="lags"):
            fastols.ols(frame, "y ~ a", by="t").average(lags)
