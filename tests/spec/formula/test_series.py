"""Splines, seasons, `winsor` and `rank`, against formulaic's columns and pandas'."""

import formulaic
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastols
from fastols import FastOLSError

FIXED = "bs(x, knots=[4, 6], lower_bound=0, upper_bound=20)"


def make_rows(seed=0, n=400):
    rng = np.random.default_rng(seed)
    g = rng.integers(0, 3, n)
    x = (rng.uniform(1, 9, n) + g).round(1)
    times = pd.Timestamp("1968-01-01", tz="UTC") + pd.to_timedelta(rng.integers(0, 2e9, n), "s")
    return pd.DataFrame(
        {
            "g": g,
            "x": x,
            "z": rng.standard_t(2, n),
            "kind": rng.choice(["p", "q"], n),
            "t": times.tz_convert("Australia/Sydney"),
            "y": np.sin(x) + rng.normal(size=n),
        }
    )


def predicted(fit, rows):
    return fit.predict(rows)["prediction"].to_numpy(zero_copy_only=False)


@pytest.mark.parametrize(
    "terms",
    [
        "bs(x)",
        "bs(x, df=6) + z",
        "bs(x, df=4, degree=1):kind",
        "bs(x, df=3, degree=0)",
        "bs(x, knots=[4.5, 6], degree=2)",
        "bs(x, df=6, include_intercept=True)",
        "0 + bs(x, df=6, include_intercept=True)",
        "bs(x, df=5, lower_bound=3.5, upper_bound=8, extrapolation='clip')",
        "bs(x, df=5, lower_bound=3.5, upper_bound=8, extrapolation='zero')",
        FIXED,
        "0 + cr(x, df=5)",
        "0 + cr(x, df=3)",
        "0 + cr(x, knots=[4, 7], lower_bound=3.5, upper_bound=8)",
        "cr(x, df=4, constraints='center') + np.arcsinh(z)",
    ],
)
def test_each_group_has_formulaics_splines(terms, tmp_path):
    rows = make_rows()
    fit = fastols.ols(rows, f"y ~ {terms}", by="g")
    fit.save(tmp_path / "model")
    for key, part in rows.groupby("g"):
        design = formulaic.model_matrix(terms, part)
        estimates = np.linalg.lstsq(design, part.y)[0]
        assert fit.terms == list(design.columns)
        assert_allclose(fit[key].params, estimates, rtol=1e-8)
        new = part[:9].assign(x=np.linspace(3.3, 8.4, 9))
        expected = design.model_spec.get_model_matrix(new) @ estimates
        for model in (fit, fit[key], fastols.load(tmp_path / "model")):
            assert_allclose(predicted(model, new), expected, rtol=1e-8)


def test_beyond_its_bounds_a_spline_is_null_unless_it_is_extended():
    rows, new = make_rows(1), pd.DataFrame({"x": [-3.0, 5, 30, np.nan]})
    assert np.isnan(predicted(fastols.ols(rows, "y ~ bs(x, 5)"), new)).tolist() == [1, 0, 1, 1]
    for terms in ("bs(x, 5, extrapolation='extend')", "cr(x, 4, constraints='center')"):
        design = formulaic.model_matrix(terms, rows)
        expected = design.model_spec.get_model_matrix(new[:3]) @ np.linalg.lstsq(design, rows.y)[0]
        assert_allclose(predicted(fastols.ols(rows, f"y ~ {terms}"), new), [*expected, np.nan])
    with pytest.raises(FastOLSError, match="beyond the bounds"):
        fastols.ols(rows, "y ~ bs(x, extrapolation='raise')").predict(new)


@pytest.mark.parametrize(
    "term",
    ["bs(x, 5)", "bs(x, knots=[5])", "cr(x, 3, constraints='center')", "winsor(x)", "rank(x)"],
)
def test_odd_groups_touch_no_other(term):
    rows = make_rows(2)
    values = [[0.3, 0.1 + 0.2] * 5, [np.nan] * 10, [np.inf, *range(9)], [1.0, 2.0] * 5]
    odd = [rows[:10].assign(g=10 + at, x=x) for at, x in enumerate(values)]
    fit = fastols.ols(pd.concat([rows, *odd]), f"y ~ {term}", by="g")
    assert_allclose(fit.params[:3], fastols.ols(rows, f"y ~ {term}", by="g").params, rtol=1e-9)
    statistics = fit.statistics().to_pandas()
    assert statistics["rank"][3] == 1 + (term == "rank(x)")
    assert statistics.status[4] == "too_few_rows"
    assert (statistics.status[5] == "non_finite") == (term != "rank(x)")
    assert statistics["rank"][6] == 2


def winsorised(values, share):
    return values.clip(*values.quantile([share, 1 - share]))


def test_winsor_and_rank_within_groups_or_pooled(tmp_path):
    rows = make_rows(3)
    rows.loc[::13, "z"] = np.nan
    by_hand = rows.assign(
        a=rows.groupby("g").y.transform(winsorised, 0.1),
        b=rows.groupby("g").x.rank(),
        c=winsorised(rows.z, 0.05),
        d=rows.groupby("g").z.transform(lambda z: winsorised(z, 0.2).rank(pct=True)),
    )
    expected = fastols.ols(by_hand, "a + y ~ b + c + center(d)", by="g")
    terms = "rank(x) + winsor(z, 0.05, pooled=True) + center(rank(winsor(z, 0.2), pct=True))"
    for start in (0, 200):
        pq.write_table(pa.table(rows[start:][:200]), tmp_path / f"{start}.parquet")
    for data in (rows, str(tmp_path / "*.parquet")):
        fit = fastols.ols(data, f"winsor(y, 0.1) + y ~ {terms}", by="g")
        assert_allclose(fit.params, expected.params, rtol=1e-9)
    fit.save(tmp_path / "model")
    assert_allclose(
        fastols.load(tmp_path / "model").predict(rows[:7]).to_pandas().iloc[:, -1],
        expected.predict(by_hand[:7]).to_pandas().iloc[:, -1],
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda *job, **by: fastols.ols(*job, **by).take([2, 1]),
        lambda *job, **by: fastols.ols(*job, **by)[1],
        lambda *job, **by: fastols.ridge(*job, **by, alpha=0.1),
        lambda *job, **by: fastols.quantile(*job, **by, q=[0.3, 0.6]),
        lambda *job, **by: fastols.knn(*job, **by, k=5),
        lambda *job, **by: fastols.stepwise(*job, **by).best(),
    ],
    ids=["take", "one", "ridge", "quantile", "knn", "stepwise"],
)
def test_every_kind_of_model_keeps_its_groups_knots(make, tmp_path):
    rows, formula = make_rows(11), "y ~ bs(x, 4) + rank(z) + winsor(x, 0.2, pooled=True):z"
    part, model = rows[rows.g == 1], make(rows, formula, by="g")
    model.save(tmp_path / "model")
    before, after = (
        one.predict(part).to_pandas().filter(like="prediction")
        for one in (model, fastols.load(tmp_path / "model"))
    )
    assert before.notna().all(axis=None)
    assert_allclose(after, before)


def test_a_new_value_ranks_between_its_neighbours():
    data = {"g": [0] * 4 + [1] * 3, "x": [10, 20, 20, 30, 1, 2, 3], "y": [1, 2.5, 2.5, 4, 1, 2, 3]}
    new = {"g": [0, 0, 0, 0, 1, 7], "x": [5, 15, 20, 99, 99, 1]}
    fit = fastols.ols(data, "y ~ rank(x)", by="g")
    assert_allclose(predicted(fit, new), [0.5, 1.5, 2.5, 4.5, 3.5, np.nan])


def test_a_lagged_rank_is_the_rank_that_the_earlier_row_had():
    rows = make_rows(4).assign(step=range(400))
    fit = fastols.ols(rows, "y ~ lag(rank(x))", order_by="step")
    assert_allclose(fit.params, fastols.ols(rows.assign(r=rows.x.rank().shift()), "y ~ r").params)


@pytest.mark.parametrize("name", ["month", "quarter", "weekday", "hour"])
def test_calendar_factors_follow_the_columns_zone(name, tmp_path):
    rows = make_rows(5)
    rows.loc[3, "t"] = pd.Timestamp("2020-12-31 23:59:59", tz="Australia/Sydney")
    by_hand = rows.assign(part=getattr(rows.t.dt, name.replace("weekday", "day_of_week")))
    expected = fastols.ols(by_hand, "y ~ C(part) + x:I(part > 2)")
    fit = fastols.ols(rows, f"y ~ {name}(t) + x:I({name}(t) > 2)")
    assert fit.terms[1] == expected.terms[1].replace("C(part)", f"{name}(t)")
    assert_allclose(fit.params, expected.params)
    fit.save(tmp_path / "model")
    elsewhere = rows.assign(t=rows.t.dt.tz_convert("UTC"))
    loaded = fastols.load(tmp_path / "model")
    assert_allclose(predicted(loaded, elsewhere), predicted(expected, by_hand))
    first = fastols.ols(rows[:9], f"y ~ {name}(t) + x:I({name}(t) > 2)")
    assert_allclose(first.update(elsewhere[9:]).params, fit.params)
    with pytest.raises(FastOLSError, match="Sydney in one fit"):
        fastols.merge([fit, fastols.ols(elsewhere, f"y ~ {name}(t) + x:I({name}(t) > 2)")])


def test_any_form_of_date_gives_the_same_seasons():
    rows, formula = make_rows(6), "y ~ month(t) + fourier(t, 7, 2)"
    days = rows.t.dt.tz_localize(None).dt.normalize().mask(rows.index == 5)
    expected = fastols.ols(rows.assign(t=days), formula)
    for form in (days.dt.date, days.dt.strftime("%Y-%m-%d"), days.dt.tz_localize("Asia/Tokyo")):
        assert_allclose(fastols.ols(rows.assign(t=form), formula).params, expected.params)
    assert_allclose(
        fastols.ols(rows.assign(t=days.dt.to_period("M")), "y ~ month(t)").params,
        fastols.ols(rows.assign(t=days), "y ~ month(t)").params,
    )


def test_fourier_terms_are_sines_and_cosines_of_the_wall_clock():
    rows = make_rows(7)
    days = (rows.t.dt.tz_localize(None) - pd.Timestamp(0)) / pd.Timedelta(days=1)
    waves = [f"{wave}({k} * pi * d / 1.5)" for k in (2, 4) for wave in ("sin", "cos")]
    expected = fastols.ols(rows.assign(d=days), f"y ~ {' + '.join(waves)}")
    for formula in ("y ~ fourier(t, 1.5, 2)", "y ~ fourier(d, period=3 / 2, order=2)"):
        fit = fastols.ols(rows.assign(d=days), formula)
        assert_allclose(fit.params, expected.params, rtol=1e-7)
    assert fit.terms[1].endswith("[sin1]")
    # At whole steps, the fastest sine is zero but for rounding.
    fit = fastols.ols(rows.assign(step=range(10**9, 10**9 + 400)), "y ~ fourier(step, 4, 2)")
    assert_array_equal(np.isnan(fit.params), [0, 0, 0, 1, 0])


def test_a_column_named_pi_is_still_a_column():
    rows = make_rows(8)
    expected = fastols.ols(rows, "y ~ I(x * z)").params
    assert_allclose(fastols.ols(rows.assign(pi=rows.z), "y ~ I(x * pi)").params, expected)
    both = fastols.ols(rows.assign(pi=rows.z), "y ~ I(x * pi * np.pi)")
    assert_allclose(both.params * [1, np.pi], expected)


def test_what_learns_nothing_streams_updates_and_rolls():
    rows, formula = make_rows(9), f"y ~ {FIXED} + fourier(t, 365.25, 1)"
    whole = fastols.ols(rows, formula)
    assert_allclose(fastols.ols(pa.table(rows).to_reader(), formula).params, whole.params)
    assert_allclose(fastols.rolling(rows, formula, window=400).params[-1], whole.params)
    formula += " + center(z) + kind"
    updated = fastols.ols(rows[:100], formula).update(rows[100:])
    assert_allclose(updated.params, fastols.ols(rows, formula).params)


@pytest.mark.parametrize(
    "formula", ["y ~ bs(x)", "y ~ cr(x, 3)", "winsor(y) ~ x", "y ~ I(2 * rank(x))"]
)
def test_what_depends_on_all_the_rows_is_refused_elsewhere(formula):
    rows = make_rows(10)
    with pytest.raises(FastOLSError, match="depends on all the rows"):
        fastols.ols(rows[:99], formula).update(rows[99:])
    with pytest.raises(FastOLSError, match="only once"):
        fastols.ols(pa.table(rows).to_reader(), formula)
    with pytest.raises(FastOLSError, match="windows would see"):
        fastols.rolling(rows, formula, window=50)
    for by in (None, "g"):
        assert not fastols.ols(rows[:0], formula, by=by).statistics()["n"].to_numpy().any()


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ bs(x, df=2)", "df must be a whole number from 3"),
        ("y ~ bs(x, df=5, knots=[3])", "either df or knots"),
        ("y ~ cr(x)", "either df or knots"),
        ("y ~ bs(x, knots=[3], lower_bound=4)", "between"),
        ("y ~ bs(x, knots=z)", "list of numbers"),
        ("y ~ bs(x, extrapolation='no')", "one of"),
        ("y ~ log(bs(x))", "cannot stand inside"),
        ("fourier(x, 3) ~ z", "cannot be a target"),
        ("y ~ fourier(t, 86400, 1)", "in days"),
        ("y ~ fourier(x, z)", "must be a number"),
        ("y ~ fourier(x)", "needs a period"),
        ("y ~ winsor(x, 5)", "below 0.5"),
        ("y ~ month(x)", "needs dates"),
        ("y ~ month(t + 1)", "takes a column"),
        ("y ~ I(x + rank(2))", "uses no column"),
    ],
)
def test_faults_name_their_cause(formula, message):
    with pytest.raises(FastOLSError, match=message):
        fastols.ols(make_rows(), formula)
