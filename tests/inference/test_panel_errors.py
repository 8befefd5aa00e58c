"""Clusters in several ways, Newey-West within units, and the rule for lags."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

import fastols
from tests.naive import sandwiches
from tests.samples import only_row


def panel(seed=0, n_firms=25, n_years=14, n_groups=3):
    """Give a shuffled, unbalanced panel with gaps and nulls."""
    rng = np.random.default_rng(seed)
    g, firm, year = np.indices((n_groups, n_firms, n_years)).reshape(3, -1)
    shocks = rng.normal(size=(3, n_firms))[:, firm] + rng.normal(size=(3, n_years))[:, year]
    x, y, z = rng.normal(size=(3, len(g))) + shocks
    y[rng.random(len(g)) < 0.1] = np.nan
    frame = pd.DataFrame(
        {"g": g, "firm": firm + 100 * g, "year": year + 1990, "x": x, "y": y, "z": z}
    )
    frame["w"], frame["region"] = rng.integers(1, 4, len(g)), rng.choice(list("abcdefgh"), len(g))
    return frame[frame.year != 1995].sample(frac=0.8, random_state=seed).reset_index(drop=True)


def solved(rows, target, weights=None):
    rows = rows.dropna(subset=target)
    root = np.sqrt(rows[weights].to_numpy()) if weights else np.ones(len(rows))
    x, y = sm.add_constant(rows["x"].to_numpy()) * root[:, None], rows[target].to_numpy() * root
    return rows, x, y - x @ np.linalg.lstsq(x, y)[0]


def models_of(fit, frame, by):
    for key, rows in frame.groupby(by) if by else [(None, frame)]:
        for target in "yz":
            yield fit[(key, target) if by else target], rows, target


@pytest.fixture(params=["frame", "sorted", "files"])
def stored(request, tmp_path):
    def store(frame):
        if request.param == "frame":
            return frame
        request.getfixturevalue("_tiny_chunks")
        if request.param == "sorted":
            return frame.sort_values(["g", "firm", "year"])
        for part, rows in enumerate(np.array_split(np.arange(len(frame)), 4)):
            frame.iloc[rows].to_parquet(tmp_path / f"{part}.parquet", index=False)
        return tmp_path

    return store


@pytest.mark.parametrize(("by", "weights"), [(None, None), (None, "w"), ("g", "w")])
@pytest.mark.parametrize("ways", [["firm", "year"], ["region", "year", "firm"], ["w", "region"]])
def test_rows_that_share_any_cluster_count_together(stored, ways, by, weights):
    frame = panel()
    fit = fastols.ols(stored(frame), "y + z ~ x", by=by, weights=weights, cluster=ways)
    for model, rows, target in models_of(fit, frame, by):
        rows, x, residuals = solved(rows, target, weights)
        expected, count = sandwiches.clustered(x, residuals, [rows[way] for way in ways])
        repaired = sandwiches.without_negative_eigenvalues(expected)
        if not repaired.any():
            assert np.isnan(model.bse).all()
            continue
        assert_allclose(model.covariance(), repaired, rtol=1e-8)
        assert_allclose(model.bse**2, repaired.diagonal(), rtol=1e-8)
        assert only_row(model.statistics())["n_clusters"] == count
        assert only_row(model.test("x"))["df_den"] == count - 1
        assert ("repaired" in model.summary(False)) == (np.linalg.eigvalsh(expected)[0] < 0)


def test_frequency_weights_give_the_errors_of_repeated_rows():
    frame, options = panel(), {"cluster": ["firm", "year"]}
    counted = fastols.ols(frame, "y ~ x", weights="w", weight_kind="frequency", **options)
    repeated = fastols.ols(frame.loc[frame.index.repeat(frame.w)], "y ~ x", **options)
    assert_allclose(counted.bse, repeated.bse, rtol=1e-10)


def test_a_nested_way_adds_nothing():
    frame = panel().assign(industry=lambda rows: rows.firm // 4)
    both = fastols.ols(frame, "y ~ x", cluster=["firm", "industry"])
    assert_allclose(both.bse, fastols.ols(frame, "y ~ x", cluster="industry").bse, rtol=1e-10)


def indefinite(seed):
    rng = np.random.default_rng(seed)
    columns = dict(zip("yabc", rng.normal(size=(4, 60)), strict=True))
    return pd.DataFrame(columns | {"i": rng.integers(0, 4, 60), "j": rng.integers(0, 4, 60)})


@pytest.mark.parametrize("scale", [1e-150, 1e-9, 1, 1e9, 1e150])
def test_a_repair_leaves_errors_of_a_sane_size_at_any_scale(scale, tmp_path):
    frame = indefinite(1)
    plain = fastols.ols(frame, "y ~ a + b + c", cluster=["i", "j"])
    scaled = frame.assign(b=frame.b * scale, twin=frame.a)
    fit = fastols.ols(scaled, "y ~ a + twin + b + c", cluster=["i", "j"])
    errors = np.delete(fit.bse, 2) * [1, 1, scale, 1]
    assert np.all((errors > plain.bse / 20) & (errors < plain.bse * 20))
    fit.save(tmp_path / "model.parquet")
    assert "not positive semi-definite" in fastols.load(tmp_path / "model.parquet").summary(False)


def test_a_variance_that_is_only_negative_is_null_and_never_zero():
    i, j = np.indices((2, 2)).reshape(2, -1).repeat(3, axis=1)
    y = (-1.0) ** (i + j) + np.tile([0.1, 0, -0.1], 4)
    fit = fastols.ols({"y": y, "i": i, "j": j}, "y ~ 1", cluster=["i", "j"])
    assert np.isnan(fit.bse).all()
    assert "repaired" in fit.summary(False)


@pytest.mark.parametrize(("by", "weights"), [(None, None), ("g", "w")])
@pytest.mark.parametrize("lags", [0, 1, 3, 40])
def test_newey_west_stays_within_units_and_skips_gaps(stored, lags, by, weights):
    frame, options = panel(), {"cov": "HAC", "unit": "firm", "order_by": "year", "lags": lags}
    fit = fastols.ols(stored(frame), "y + z ~ x", by=by, weights=weights, **options)
    for model, rows, target in models_of(fit, frame, by):
        rows, x, residuals = solved(rows, target, weights)
        pairs = sandwiches.bartlett(rows.year, lags) * sandwiches.same(rows.firm)
        assert_allclose(model.covariance(), sandwiches.sandwich(x, residuals, pairs), rtol=1e-9)


def test_units_go_with_dates_nulls_filters_arrays_and_threads():
    frame, options = panel(), {"cov": "HAC", "lags": 2, "unit": "firm", "order_by": "year"}
    expected = fastols.ols(frame[frame.x < 2], "y ~ x", threads=1, **options).bse
    assert_array_equal(fastols.ols(frame[frame.x < 2], "y ~ x", threads=3, **options).bse, expected)
    dated = frame.assign(year=pd.to_datetime(frame.year.astype(str) + "-12-31"))
    for data, more in [
        (dated, {"filter": "x < 2"}),
        (frame.assign(firm=frame.firm.astype(str).where(frame.x < 2)), {}),
        (frame.assign(year=frame.year.where(frame.x < 2)), {}),
    ]:
        assert_allclose(fastols.ols(data, "y ~ x", **options, **more).bse, expected, rtol=1e-10)
    x, y, firm, year = (frame[frame.x < 2][name].to_numpy() for name in ("x", "y", "firm", "year"))
    bare = fastols.ols(x=x[:, None], y=y, **options | {"unit": firm, "order_by": year})
    assert_allclose(bare.bse, expected, rtol=1e-10)


def test_grunfeld_matches_statsmodels_panel_errors():
    frame = sm.datasets.grunfeld.load_pandas().data
    options = {"cov": "HAC", "lags": 2, "order_by": "year", "unit": "firm"}
    fit = fastols.ols(frame, "invest ~ value + capital", **options)
    theirs = sm.OLS(frame.invest, sm.add_constant(frame[["value", "capital"]])).fit(
        cov_type="hac-panel",
        cov_kwds={"groups": pd.factorize(frame.firm)[0], "maxlags": 2, "use_correction": False},
    )
    assert_allclose(fit.bse, theirs.bse, rtol=1e-10)
    assert "within each firm, with 2 lags" in fit.summary(False)


def test_units_need_distinct_periods():
    frame = panel()
    with pytest.raises(fastols.FastOLSError, match="order_by"):
        fastols.ols(frame, "y ~ x", cov="HAC", unit="firm")
    with pytest.raises(fastols.FastOLSError, match="repeat one period"):
        fastols.ols(frame, "y ~ x", cov="HAC", unit="region", order_by="year")


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("order_by", [None, "t"])
@pytest.mark.parametrize("is_cut", [False, True])
def test_the_rule_chooses_each_model_its_own_lags(request, is_cut, order_by, shuffled):
    if is_cut:
        request.getfixturevalue("_tiny_chunks")
    lags_of_sizes = {5: 2, 6: 2, 27: 2, 28: 3, 29: 3, 99: 3, 100: 4, 273: 5, 700: 6}
    g = np.repeat(list(lags_of_sizes), list(lags_of_sizes))
    x, y = np.random.default_rng(3).normal(size=(2, len(g)))
    frame = pd.DataFrame({"g": g, "x": x, "y": y, "t": np.arange(len(g))})
    frame = frame.sample(frac=1, random_state=0) if shuffled else frame
    fit = fastols.ols(frame, "y ~ x", by="g", cov="HAC", order_by=order_by)
    for size, lags in lags_of_sizes.items():
        alone = fastols.ols(
            frame[frame.g == size], "y ~ x", cov="HAC", order_by=order_by, lags=lags
        )
        assert_allclose(fit[size].bse, alone.bse, rtol=1e-10)
        assert f"with {lags} lags, by the rule" in fit[size].summary(False)
    assert "2 to 6 lags" in fit.summary(False)


@pytest.mark.parametrize("unit", [None, "firm"])
def test_the_rule_counts_periods_and_not_rows(unit):
    options = {"cov": "HAC", "order_by": "year", "unit": unit}
    expected = fastols.ols(panel(), "y ~ x", lags=2, **options).bse
    assert_array_equal(fastols.ols(panel(), "y ~ x", **options).bse, expected)
