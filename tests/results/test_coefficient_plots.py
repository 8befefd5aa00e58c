"""Plots of coefficients: series, time, gaps and the range in view."""

import io

import numpy as np
import pandas as pd
import pytest
from matplotlib import dates, pyplot
from numpy.testing import assert_allclose

import fastols


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def rows(keys, size=30):
    rng, frame = np.random.default_rng(0), pd.DataFrame({"key": pd.Series(keys).repeat(size)})
    x, z, noise = rng.normal(size=(3, len(frame)))
    return frame.assign(x=x, z=z, y=2 * x + z + noise, w=noise - x).reset_index(drop=True)


def drawn(fit, terms=None):
    figure = fit.plot("coefficient", terms)
    figure.savefig(io.BytesIO(), format="png", dpi=20)
    return figure.axes


def series(axes):
    return {line.get_label(): line for line in axes.lines if not line.get_label().startswith("_")}


MONTHS = pd.period_range("2020-01", periods=12, freq="M").delete([4, 8, 9])
STARTS = MONTHS.to_timestamp()


@pytest.mark.parametrize(
    "keys", [MONTHS, STARTS, STARTS.date, STARTS.tz_localize("UTC")], ids=lambda keys: str(keys[0])
)
def test_a_dated_key_is_followed_and_its_gaps_break_the_line(keys):
    fit = fastols.ols(rows(keys), "y ~ x + z", by="key")
    for place, axes in enumerate(drawn(fit, ["x", "z"]), 1):
        times, estimates = axes.lines[0].get_data()
        assert np.flatnonzero(np.isnan(estimates)).tolist() == [4, 8]
        assert_allclose(np.delete(estimates, [4, 8]), fit.params[:, place])
        assert_allclose(np.delete(times, [4, 8]), dates.date2num(STARTS))


def test_a_null_date_has_no_place_in_time():
    fit = fastols.ols(rows([*STARTS[:3], pd.NaT]), "y ~ x", by="key")
    assert len(drawn(fit)[0].lines[0].get_ydata()) == 3


@pytest.mark.parametrize("n_days", [300, 12_000])
def test_a_rolling_line_breaks_at_a_gap_but_not_at_weekends(n_days):
    days = pd.bdate_range("1980", periods=n_days).delete(slice(100, 110))
    fit = fastols.rolling(rows(days, 1), "y ~ x", window=20, order_by="key")
    estimates = drawn(fit)[0].lines[0].get_ydata()
    assert np.isnan(estimates[np.argmax(~np.isnan(estimates)) :]).sum() == 1


def test_a_long_series_that_often_skips_a_day_breaks_only_at_long_gaps():
    days = pd.date_range("2020", periods=400).delete([*range(0, 200, 4), *range(200, 230)])
    estimates = drawn(fastols.ols(rows(days), "y ~ x", by="key"))[0].lines[0].get_ydata()
    assert np.isnan(estimates).sum() == 1


@pytest.mark.parametrize("keys", [["a"], ["a", "b", "c"], range(50), STARTS[:4]], ids=len)
def test_targets_and_quantiles_are_never_mixed(keys):
    fit = fastols.quantile(rows(keys), "y + w ~ x", by="key", q=[0.25, 0.75])
    lines, table = series(drawn(fit)[0]), fit.coefficients(wide=True).to_pandas()
    assert len(lines) == 4
    for (q, target), models in table.groupby(["q", "target"], observed=True):
        (line,) = (lines[name] for name in lines if {f"q = {q}", target} == set(name.split(", ")))
        estimates = line.get_ydata() if isinstance(keys, pd.Index) else line.get_xdata()
        assert_allclose(np.sort(estimates), np.sort(models["x"]))


def test_many_quantiles_of_one_group_are_a_line():
    q = np.arange(1, 20) / 20
    fit = fastols.quantile(rows([0], 200), "y ~ x", q=q.tolist())
    assert_allclose(drawn(fit)[0].lines[0].get_data(), [q, fit.params[:, 1]])


@pytest.mark.parametrize("n_groups", [10, 700])
def test_a_wide_interval_is_cut_but_a_sure_outlier_is_shown(n_groups):
    frame = rows(range(n_groups))
    frame.loc[frame["key"] == 1, "y"] += 5 * frame["x"]
    wild = pd.DataFrame({"key": -1, "x": [0, 0.001, 0.002], "y": [0, 2, -1]})
    (axes,) = drawn(fastols.ols(pd.concat([frame, wild]), "y ~ x", by="key"))
    low, high = axes.get_xlim()
    assert -1 < low < 2 < 7 < high < 10
    assert "1 cut off" in axes.get_title()
    assert "<" in [line.get_marker() for line in axes.lines]


def test_given_axes_hold_one_term_of_a_batch():
    fit = fastols.ols(rows(range(3)), "y ~ x + z", by="key")
    with pytest.raises(fastols.ArgumentError, match="panel"):
        fit.plot("coefficient", ["x", "z"], ax=pyplot.subplots()[1])
