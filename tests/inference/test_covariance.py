"""Periods, variances that are zero by construction, and the seam that covariances share."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

import fastols
from fastols.engine import projecting
from fastols.inference.covariance import Covariance
from fastols.inference.covariance.meats import Terms
from tests.samples import matrix, mixed, only_row

SERIAL = ["durbin_watson", "breusch_godfrey", "breusch_godfrey_p_value"]


def panel(n_rows=700, n_groups=3, seed=0):
    """Give shuffled rows whose periods hold unequal numbers of them, with some nulls."""
    rng = np.random.default_rng(seed)
    t = rng.integers(0, 30, n_rows)
    shock = rng.normal(size=30).cumsum()[t]
    x, y, z = rng.normal(size=(3, n_rows)) + shock
    y[rng.random(n_rows) < 0.1] = np.nan
    z[t == 7] = np.nan
    g, w = rng.integers(0, n_groups, n_rows), rng.integers(1, 4, n_rows)
    return pd.DataFrame({"g": g, "t": t, "x": x, "y": y, "z": z, "w": w, "c": t * 7 % 11})


def naive_errors(rows, target, units, kernel, weights=None):
    """Give sandwich errors from the sums of each unit's scores, and the number of units."""
    rows = rows.dropna(subset=target)
    root = np.sqrt(rows[weights].to_numpy()) if weights else np.ones(len(rows))
    x, y = sm.add_constant(rows["x"].to_numpy()) * root[:, None], rows[target].to_numpy() * root
    bread = np.linalg.inv(x.T @ x)
    scores = x * (y - x @ bread @ x.T @ y)[:, None]
    sums = pd.DataFrame(scores).groupby(rows[units].to_numpy()).sum().to_numpy()
    gaps = abs(np.arange(len(sums))[:, None] - np.arange(len(sums)))
    return np.sqrt(np.diag(bread @ sums.T @ kernel(gaps) @ sums @ bread)), len(sums)


def laid_out(frame, layout, request, folder):
    if layout == "shuffled":
        return frame
    frame = frame.sort_values(["t"] if "time" in layout else ["g", "t"])
    if "files" not in layout:
        return frame
    request.getfixturevalue("_tiny_chunks")
    for part, rows in enumerate(np.array_split(np.arange(len(frame)), 7)):
        frame.iloc[rows].to_parquet(folder / f"{part}.parquet", index=False)
    return folder


LAYOUTS = ["shuffled", "by group", "by time", "files by group", "files by time"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("lags", [0, 3, 40])
def test_rows_that_share_an_order_are_one_period(lags, weights, layout, request, tmp_path):
    frame = panel(2500)
    data = laid_out(frame, layout, request, tmp_path)
    options = {"cov": "HAC", "lags": lags, "order_by": "t", "weights": weights}
    fit = fastols.ols(data, y=["y", "z"], x="x", by="g", **options)
    for group, target in fit:
        errors, n_periods = naive_errors(
            frame[frame.g == group],
            target,
            "t",
            lambda gaps: np.maximum(1 - gaps / (lags + 1), 0),
            weights,
        )
        assert_allclose(fit[group, target].bse, errors, rtol=1e-9)
        assert only_row(fit[group, target].test("x"))["df_den"] == n_periods - 1
    assert "Driscoll-Kraay" in fit.summary(checks=False)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("n_groups", [2, 60])
def test_clusters_of_several_targets(n_groups, layout, request, tmp_path):
    frame = panel(2500, n_groups)
    frame.loc[frame.g == 1, "z"] = np.nan
    data = laid_out(frame, layout, request, tmp_path)
    fit = fastols.ols(data, y=["y", "z"], x="x", by="g", cov="cluster", cluster="t")
    assert np.isnan(fit[1, "z"].bse).all()
    for group, target in set(fit) - {(1, "z")}:
        rows = frame[frame.g == group]
        (errors, count), n = naive_errors(rows, target, "t", np.logical_not), rows[target].count()
        expected = errors * np.sqrt(count / (count - 1) * (n - 1) / (n - 2))
        assert_allclose(fit[group, target].bse, expected, rtol=1e-9)


@pytest.mark.parametrize("lags", [0, 1, 5, 32, 33])
def test_many_short_series_with_and_without_ties_and_nulls(lags):
    rng = np.random.default_rng(lags)
    sizes = np.r_[rng.integers(4, 100, 60), 256, 257]
    g = np.repeat(np.arange(len(sizes)), sizes)
    x, y = rng.normal(size=(2, len(g)))
    y[(g % 5 == 0) & (np.arange(len(g)) % 9 == 0)] = np.nan
    frame = pd.DataFrame({"g": g, "x": x, "y": y, "t": np.arange(len(g)) // (1 + (g % 7 == 0))})
    fit = fastols.ols(frame, "y ~ x", by="g", cov="HAC", lags=lags, order_by="t")
    expected = [
        naive_errors(rows, "y", "t", lambda gaps: np.maximum(1 - gaps / (lags + 1), 0))[0]
        for _, rows in frame.groupby("g")
    ]
    assert_allclose(fit.bse, expected, rtol=1e-8)


@pytest.mark.usefixtures("_tiny_chunks")
@pytest.mark.parametrize("by", [None, "g"])
@pytest.mark.parametrize(
    "spell",
    [
        lambda t: pa.array(t / 4 - 2, pa.float32()),
        lambda t: pa.array(np.datetime64("2024-01-01") + t),
        lambda t: pa.array(t * 10**9, pa.timestamp("ns", "UTC")),
        lambda t: pa.array(t, pa.int8()).cast(pa.decimal128(9, 2)),
        lambda t: pa.array([f"week {value:02}" for value in t]),
        lambda t: pa.array(pd.Categorical.from_codes(t, range(30, 0, -1), ordered=True)),
    ],
)
def test_periods_of_any_type_span_windows(spell, by):
    frame = panel(4000).sort_values("t")
    table = pa.table(frame).set_column(1, "t", spell(frame.t.to_numpy()))
    batches = pa.dataset.dataset(table.to_batches(300))
    options = {"by": by, "cov": "HAC", "lags": 2, "order_by": "t"}
    fit, expected = (fastols.ols(data, "y ~ x", **options) for data in (batches, frame))
    assert_allclose(fit.bse, expected.bse, rtol=1e-9)
    assert_allclose(*(matrix(each.checks(), SERIAL) for each in (fit, expected)), rtol=1e-7)


def test_grunfeld():
    frame = sm.datasets.grunfeld.load_pandas().data
    fit = fastols.ols(frame, "invest ~ value + capital", cov="HAC", lags=2, order_by="year")
    assert fit.bse[1] == pytest.approx(0.0114324, abs=5e-8)


@pytest.mark.parametrize("lags", [1, 4])
def test_serial_checks_are_of_periods(lags):
    rows = panel().dropna(subset="y")
    fitted = smf.ols("y ~ x", rows).fit()
    sizes = fitted.resid.groupby(rows.t).size()
    periods = fitted.resid.groupby(rows.t).sum() / np.sqrt(sizes)
    lagged = [(periods.shift(lag + 1).fillna(0) / np.sqrt(sizes))[rows.t] for lag in range(lags)]
    explained = fitted.ssr - sm.OLS(fitted.resid, np.c_[fitted.model.exog, *lagged]).fit().ssr
    expected = np.array([(periods.diff() ** 2).sum(), len(periods) * explained]) / sum(periods**2)
    for frame in (rows, rows[::-1], rows.sort_values("y")):
        checks = fastols.ols(frame, "y ~ x").checks("t", lags)
        assert_allclose(matrix(checks, SERIAL[:2])[0], expected, rtol=1e-9)


def test_serial_checks_with_null_orders_or_an_effect_for_each_period():
    frame = panel().assign(time=lambda rows: rows.t.mask(rows.t > 25))
    checks = [fastols.ols(rows, "y ~ x").checks("time") for rows in (frame, frame[::-1])]
    assert_allclose(*(matrix(table, SERIAL) for table in checks), rtol=1e-8)
    row = only_row(fastols.ols(frame, "y ~ x + C(t)").checks("t"))
    assert [row[name] for name in SERIAL] == [None] * 3


def test_lags_past_the_limit_or_the_rows():
    frame = mixed(200)
    with pytest.raises(fastols.ArgumentError, match="limit is 1,000"):
        fastols.ols(frame, "y ~ x").checks(lags=1001)
    for lags in (1001, 10**30):
        with pytest.raises(fastols.ArgumentError, match="more than 200 rows"):
            fastols.ols(frame, "y ~ x", cov="HAC", lags=lags)
    few, many = (only_row(fastols.ols(frame, "y ~ x").checks(lags=lags)) for lags in (1, 1000))
    assert many == few | {"breusch_godfrey": None, "breusch_godfrey_p_value": None}
    assert "span the whole series" in fastols.ols(frame, "y ~ x", cov="HAC", lags=200).summary()
    assert "span" not in fastols.ols(frame, "y ~ x", cov="HAC", lags=20).summary()


@pytest.mark.parametrize("n_rows", [12, 3000, 300_000])
@pytest.mark.parametrize("noise", [1, 1e-7])
@pytest.mark.parametrize(
    "options", [{"cov": "cluster", "cluster": "k"}, {"cov": "HAC", "lags": 1, "order_by": "k"}]
)
def test_an_effect_for_each_cluster_or_period_leaves_no_variance(options, noise, n_rows):
    rng = np.random.default_rng(n_rows)
    k = np.arange(n_rows) % 3
    data = {"k": k, "y": 5 + k + noise * rng.normal(size=n_rows), "w": rng.uniform(1, 9, n_rows)}
    fit = fastols.ols(data, "y ~ C(k)", weights="w", **options)
    assert np.isnan([fit.bse, fit.tvalues, fit.pvalues, *fit.covariance()]).all()
    assert not np.isnan(fit.params).any()
    for table in (fit.test("C(k)"), fit.anova(1), fit.anova(2), fit.statistics()):
        assert table["f"].null_count == len(table)
    assert fit.coefficients()["conf_low"].null_count == 3
    assert "zero by construction" in fit.summary(checks=False)


def with_constant_levels(n_rows, spread=0.0):
    """Give rows whose target varies at level c, and by only `spread` at levels a and b."""
    rng = np.random.default_rng(n_rows)
    level = np.resize(["a", "b", "c"], n_rows)
    y = np.where(level == "c", 1, spread) * rng.normal(size=n_rows) + 0.3 * (level == "b") + 0.1
    return pd.DataFrame({"level": level, "y": y, "firm": np.arange(n_rows) // 7})


ROBUST = [{"cov": "HC0"}, {"cov": "HC3"}, {"cov": "cluster", "cluster": "firm"}]
ROBUST += [{"cov": "HAC", "lags": 2}]


@pytest.mark.parametrize("n_rows", [30, 200_000])
@pytest.mark.parametrize("options", ROBUST)
def test_a_zero_variance_among_healthy_ones(options, n_rows, tmp_path):
    frame = with_constant_levels(n_rows)
    fit = fastols.ols(frame, "y ~ level", **options)
    assert np.isnan(fit.pvalues).tolist() == [True, True, False]
    assert "errors of Intercept, level[T.b] are null" in fit.summary(checks=False)
    fastols.ols(frame, "y ~ C(level, Treatment('c'))", **options).save(tmp_path / "fit.parquet")
    fit = fastols.load(tmp_path / "fit.parquet")
    _, a, b = fit.terms
    assert not np.isnan(fit.pvalues).any()
    assert only_row(fit.test(a))["f"] == pytest.approx(fit.tvalues[1] ** 2)
    assert only_row(fit.test(f"{a} = {b}"))["f"] is None
    assert "F is null" in fit.summary()


@pytest.mark.parametrize("options", ROBUST)
def test_a_tiny_variance_is_kept(options):
    fits = [
        fastols.ols(with_constant_levels(300, spread), "y ~ 0 + level", **options)
        for spread in (1e-5, 1)
    ]
    assert_allclose(fits[0].bse, fits[1].bse * [1e-5, 1e-5, 1], rtol=1e-4)


@pytest.mark.parametrize("cov", ["HC1", "HC3"])
@pytest.mark.parametrize("formula", ["y ~ a * b * x", "y ~ a * x + b * z"])
def test_robust_type_two_anova_agrees_with_statsmodels(formula, cov):
    frame = mixed(300)
    table = fastols.ols(frame, formula, cov=cov).anova(2).to_pandas().set_index("term")
    expected = sm.stats.anova_lm(smf.ols(formula, frame).fit(), typ=2, robust=cov.lower())
    assert_allclose(table[["f", "p_value"]], expected.loc[table.index, ["F", "PR(>F)"]], rtol=1e-7)


def test_a_new_covariance_is_one_class(monkeypatch):
    monkeypatch.setattr(Covariance, "by_kind", dict(Covariance.by_kind))

    class Quadrupled(Covariance):
        kinds = ("quadrupled",)

        def accumulate(self, second, meats):
            for _, visits in second.chunks():
                for visit in visits:
                    sums, tallies = projecting.row_meats(second.fitted(visit), 0)
                    second.note(visit, tallies)
                    meats.add(Terms(visit.models, 4 * sums))

    new, old = (fastols.ols(mixed(), "y ~ x", by="g", cov=cov) for cov in ("quadrupled", "HC0"))
    assert_array_equal(new.bse, 2 * old.bse)
    assert "Standard errors: quadrupled" in new.summary()
