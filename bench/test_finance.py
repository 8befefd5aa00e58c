"""Fama-MacBeth means and robust rolling errors, from a data frame."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from statsmodels.regression.rolling import RollingOLS

import fastols
from bench.agreement import assert_allclose
from bench.turns import Contender
from bench.workloads import Shape

PANELS = {
    "Fama-MacBeth": Shape(600, 3_000, 5),
    "Fama-MacBeth, an untuned shape": Shape(2_500, 170, 9),
}
LAGS, WINDOW = 6, 60


def returns_of(shape):
    """Give a row for each period and firm, period by period."""
    rng, (n_periods, n_firms, n_predictors) = np.random.default_rng(0), shape[:3]
    frame = pd.DataFrame(rng.normal(size=(n_periods * n_firms, n_predictors)), columns=shape.names)
    frame["y"] = frame.sum(axis=1) + rng.normal(size=len(frame))
    frame["period"], frame["firm"] = np.divmod(np.arange(len(frame)), n_firms)
    return frame


@pytest.mark.parametrize("case", PANELS)
def test_fama_macbeth(contest, case):
    linearmodels = pytest.importorskip("linearmodels")
    shape = PANELS[case].sized()
    frame = returns_of(shape)
    indexed = frame.set_index(["firm", "period"])
    x, lags = sm.add_constant(indexed[shape.names]), min(LAGS, frame.period.max())

    def ours():
        mean = fastols.ols(frame, y="y", x=shape.names, by="period").average(lags)
        return mean.params, mean.bse

    def theirs():
        fit = linearmodels.FamaMacBeth(indexed.y, x).fit(cov_type="kernel", bandwidth=lags)
        return fit.params.to_numpy(), fit.std_errors.to_numpy()

    expected = theirs()

    def agrees(result):
        assert_allclose(result, expected, rtol=1e-8)

    contest(ours, agrees, [Contender("linearmodels", theirs, agrees)])


@pytest.mark.parametrize("case", ["rolling HC0 errors"])
def test_robust_windows(contest, case):
    shape = Shape(1, 20_000, 3).sized()
    frame = returns_of(shape)
    x = sm.add_constant(frame[shape.names])

    def theirs():
        return RollingOLS(frame.y, x, WINDOW).fit(cov_type="HC0").bse.to_numpy()[WINDOW:]

    expected = theirs()

    def agrees(result):
        assert_allclose(result, expected, rtol=1e-7)

    contest(
        lambda: fastols.rolling(frame, y="y", x=shape.names, window=WINDOW, cov="HC0").bse[WINDOW:],
        agrees,
        [Contender("statsmodels", theirs, agrees)],
    )
