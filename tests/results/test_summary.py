"""A summary says only what is true and worth acting on."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import fastols
from tests.samples import in_batches, mixed

FRAME = mixed(600)


def line_with(text, fit, **options):
    (line,) = [line for line in fit.summary(**options).splitlines() if text in line]
    return line


def wandering():
    x, y = np.random.default_rng(0).normal(size=(2, 400)).cumsum(axis=1)
    return {"x": x, "y": y, "t": np.arange(400), "firm": np.arange(400) % 20}


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({}, "do not allow"),
        ({"cov": "HC3"}, "do not allow"),
        ({"cov": "cluster", "cluster": "firm"}, "only within a cluster"),
        ({"cov": "HAC", "lags": 9}, "allow for this already"),
    ],
)
def test_advice_on_serial_correlation_needs_an_order_and_fits_the_covariance(options, advice):
    assert advice in fastols.ols(wandering(), "y ~ x", order_by="t", **options).summary()
    assert "Correlated" not in fastols.ols(wandering(), "y ~ x", **options).summary()


@pytest.mark.parametrize(("n_rows", "n_predictors"), [(6, 1), (9, 5), (15, 3), (40, 2), (200, 1)])
def test_chance_is_no_problem_in_a_batch(n_rows, n_predictors):
    rng = np.random.default_rng(n_rows)
    x, y = rng.normal(size=(3000, n_rows, n_predictors)), rng.normal(size=(3000, n_rows))
    summary = fastols.ols(x=x, y=y, order_by=np.arange(n_rows)).summary()
    assert summary.splitlines()[-1].startswith("The checks showed no problem")


def test_failures_are_counted_among_fitted_models():
    rng = np.random.default_rng(0)
    g, x = np.r_[np.arange(1000) // 100, 10:3000], rng.normal(size=3990)
    fit = fastols.ols({"g": g, "x": x, "y": 3 * x**2 + rng.normal(size=3990)}, "y ~ x", by="g")
    assert "(10 of 10 models)" in line_with("Non-linearity", fit)


@pytest.mark.parametrize("by", [None, "g"])
@pytest.mark.parametrize(
    ("formula", "weights", "culprits"),
    [
        ("y ~ x + log(k - 1) + z", None, "log(k - 1)"),
        ("log(k - 1) ~ x", None, "log(k - 1)"),
        ("y + huge ~ I(1 / (k - 2)) + x", "w", "I(1 / (k - 2)), huge"),
        ("y ~ x", "huge", "huge"),
        ("y ~ harmless + huge", None, "huge"),
    ],
)
def test_an_infinity_is_named(formula, weights, culprits, by):
    frame = FRAME.assign(huge=FRAME.w.mask(FRAME.index == 9, np.inf), harmless=FRAME.x)
    frame.loc[4, ["y", "harmless"]] = np.nan, np.inf
    line = line_with("infinity", fastols.ols(frame, formula, by=by, weights=weights))
    assert line.partition("infinity in ")[2].split(", as a")[0].split(". ")[0] == culprits


def test_an_infinity_is_named_without_the_rows():
    fit = fastols.ols(in_batches(pa.table(FRAME), 600), "y ~ x + log(k - 1) + z")
    assert "infinity in log(k - 1)," in line_with("non_finite:", fit)


def test_lost_digits_are_explained_and_not_called_sound():
    frame = FRAME[:60].copy()
    frame.loc[0, ["z", "y"]] = 9.96921e36
    fit = fastols.ols(frame, "y ~ x + z", cov="HC1")
    assert "fill value" in line_with("errors are null", fit)
    assert "no problem" not in fit.summary()


def test_clusters_are_counted():
    options = {"cov": "cluster", "cluster": "firm"}
    assert line_with("clustered", fastols.ols(FRAME, "y ~ x", **options)).endswith(" 15 clusters")
    fit = fastols.ols(FRAME[(FRAME.g > 0) | (FRAME.firm < 1)], "y ~ x", by="g", **options)
    assert "1 to 15 clusters" in line_with("clustered", fit)
    assert "null in 1 of 3 models" in line_with("all in one cluster", fit)
    assert "nan" not in fit[0].summary()


def test_a_missing_baseline_is_named_with_a_mend_that_works():
    frame = FRAME[((FRAME.g != 0) | (FRAME.a != "p")) & ((FRAME.g != 1) | (FRAME.a != "q"))]
    fit = fastols.ols(frame, "y ~ x + b + a", by="g")
    assert "baseline of a, 'p', in 1 of 3 models" in line_with("baseline", fit)
    mend = line_with("baseline", fit).partition("such as ")[2][:-1]
    mended = fastols.ols(frame, f"y ~ x + b + {mend}", by="g")
    assert not np.isnan(mended.params[:, 0]).any()
    assert "baseline" not in mended.summary()
    assert "baseline of a, 'p', so" in fit[0].summary()
    assert "redundant column" in fastols.ols(frame, "y ~ C(a, Sum)", by="g").summary()


@pytest.mark.parametrize(
    ("formula", "options", "reason"),
    [
        ("y ~ x + alone", {"cov": "HC3"}, "leverage 1"),
        ("y ~ x", {"cov": "HAC", "lags": 1, "order_by": "one"}, "one period"),
        ("y ~ x + z + k", {"cov": "cluster", "cluster": "g"}, "F is null"),
        ("I(2 * x) ~ x", {}, "perfect"),
    ],
)
def test_nulls_are_explained(formula, options, reason):
    frame = pd.DataFrame(FRAME).assign(alone=FRAME.index == 3, one=1)
    opening = fastols.ols(frame, formula, **options).summary().partition("\n\n")[0]
    assert reason in opening
    assert opening.count("null") == 1
    assert "null" not in fastols.ols(frame, "y ~ x", cov="HC3").summary()


def test_keys_and_levels_may_be_dates_that_python_lacks():
    days = pa.array([-719_163, 3_000_000] * 4, pa.date32())
    data = {"day": days, "x": np.arange(8.0), "y": np.arange(8.0) ** 2}
    assert "0000-12-31" in fastols.ols(data, "y ~ x", by="day").summary()
    by_half = fastols.ols(data | {"g": [0, 1] * 4}, "y ~ C(day)", by="g")
    assert "0000-12-31" in by_half.summary()
