"""Many targets on one factorisation, and scans."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from statsmodels.stats.multitest import fdrcorrection

import fastols
from fastols.engine import factoring
from tests.samples import assert_same_fit, in_batches, mixed, only_row, oracle


@pytest.fixture
def routes(monkeypatch):
    """Share wherever it is possible, and note how many targets did."""
    monkeypatch.setattr(factoring, "_SHARING_COST", -np.inf)
    counts, share = [], factoring._sharing

    def counting(columns, segments, pending, states):
        share(columns, segments, pending, states)
        counts.append(np.count_nonzero(~pending) / pending.size)

    monkeypatch.setattr(factoring, "_sharing", counting)
    return counts


def awkward_targets(x, rng, n_targets=29):
    y = x @ rng.normal(size=(x.shape[1], n_targets)) + rng.normal(size=(len(x), n_targets))
    y[:, 1] = 7
    y[:, 2] = x[:, 0] - 3
    y[:, 3] *= 1e200
    y[:, 4] *= 1e-200
    y[:, 5] += 1e9
    y[::11, 6] = y[0, 7] = y[:, 8] = np.nan
    y[-1, 9] = np.inf
    return y


@pytest.mark.parametrize("layout", ["by row", "by column", "float32", "shuffled"])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("n_predictors", [1, 6, 7, 12, 30])
def test_each_target_equals_its_fit_alone(routes, n_predictors, is_weighted, layout):
    rng = np.random.default_rng(n_predictors)
    by = np.repeat(range(5), [1, 40, 257, 700, 300])
    x = rng.normal(50, 1, (len(by), n_predictors))
    y = awkward_targets(x, rng)
    x[by == 4, -1] = 2
    x[298:600, 0] = x[::50, -1] = np.nan
    with np.errstate(over="ignore"):
        y = {"by column": np.asfortranarray(y), "float32": y.astype(np.float32)}.get(layout, y)
    weights = rng.integers(0, 4, len(by)) if is_weighted else None
    options = {
        "x": x,
        "by": rng.permutation(by) if layout == "shuffled" else by,
        "weights": weights,
    }
    fit = fastols.ols(y=y, **options)
    assert max(routes) > 0.25
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(factoring, "_SHARING_COST", np.inf)
        for target in range(y.shape[1]):
            alone, own = fastols.ols(y=y[:, target], **options), slice(target, None, y.shape[1])
            for name in ("status", "n", "n_dropped"):
                assert (
                    fit.statistics()[name].to_pylist()[own] == alone.statistics()[name].to_pylist()
                )
            assert np.array_equal(np.isnan(fit.params[own]), np.isnan(alone.params))
            sizes = np.fmax(abs(alone.params), alone.bse) + 1e-3 * (target == 2)
            assert not (abs(fit.params[own] - alone.params) > 1e-8 * sizes).any()
            assert_allclose(fit.bse[own], alone.bse, rtol=1e-8)


@pytest.mark.parametrize("gap", [0, 1e-7])
def test_collinear_predictors_are_shared_too(routes, gap):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(300, 20)), rng.normal(size=(300, 100))
    x[:, 5] = x[:, 4] + gap * x[:, 5]
    y[3, 50] = np.nan
    fit = fastols.ols(x=x, y=y)
    assert routes == [0.99]
    for target in (0, 49, 50, 99):
        assert_same_fit(fit[f"y{target}"], fastols.ols(x=x, y=y[:, target]), 1e-6)


@pytest.mark.parametrize("n_predictors", [4, 50])
def test_hundreds_of_targets_share_an_inverse(n_predictors):
    rng = np.random.default_rng(0)
    x, y = rng.normal(9, 1, (200, n_predictors)), rng.normal(size=(200, 300))
    y[0, 150], y[5, 200], y[:, 250] = np.nan, np.inf, 3
    fit = fastols.ols(x=x, y=y)
    for target in (0, 99, 150, 151, 170, 200, 201, 230, 250, 299):
        alone = fastols.ols(x=x, y=y[:, target])
        assert_same_fit(fit[f"y{target}"], alone)
        assert_allclose(fit.covariance()[target], alone.covariance(), rtol=1e-7)


def test_thousands_of_targets_against_numpy():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(400, 4)), rng.integers(0, 99, (400, 3001))
    expected, rss, _, _ = np.linalg.lstsq(sm.add_constant(x), y)
    frame = pd.DataFrame(np.column_stack([x, y])).rename(columns=str)
    names = {"x": list(frame)[:4], "y": list(frame)[4:]}
    for fit in (
        fastols.ols(x=x, y=y),
        fastols.ols(x=x, y=y * 1.0),
        fastols.ols(frame, **names),
        fastols.ols(pa.table(frame), **names),
        fastols.ols(pl.from_pandas(frame), **names),
        fastols.ols(pa.concat_tables([pa.table(frame)[:99], pa.table(frame)[99:]]), **names),
        fastols.ols(in_batches(pa.table(frame), 150), **names),
    ):
        assert_allclose(fit.params, expected.T, atol=1e-11)
        assert_allclose(fit.statistics()["rss"], rss, rtol=1e-11)


def test_a_long_left_side_against_numpy():
    rng, names = np.random.default_rng(0), [*(f"gene.{at}" for at in range(130)), "in", "a b"]
    x, y = rng.normal(size=(30, 2)), rng.normal(size=(30, len(names)))
    frame = pd.DataFrame(np.column_stack([x, y]), columns=["u", "v", *names])
    left, expected = " +".join([*names[:-1], "`a b`"]), np.linalg.lstsq(sm.add_constant(x), y)[0].T
    for data in (frame, frame.astype({"in": "Float64"})):
        for right in ("u + v", "."):
            fit = fastols.ols(data, f"{left} ~ {right}")
            assert fit.statistics()["target"].to_pylist() == names
            assert_allclose(fit.params, expected, atol=1e-12)
    halves = [fastols.ols(half, f"{left} ~ u + v") for half in (frame[:15], frame[15:])]
    assert_allclose(fastols.merge(halves).params, expected, atol=1e-12)
    assert_allclose(halves[0].update(frame[15:]).params, expected, atol=1e-12)
    for extra, message in {"gene.7": "'gene.7' twice", "gone": "no column 'gone'"}.items():
        with pytest.raises(fastols.FastOLSError, match=message):
            fastols.ols(frame, f"{left} + {extra} ~ u")


@pytest.mark.parametrize("kind", ["float64", "float32", "int16"])
def test_a_bundle_of_columns_equals_a_few(kind):
    rng, frame = np.random.default_rng(0), mixed()
    many = {
        f"m{at}": pa.array(rng.integers(0, 99, 240), mask=rng.random(240) < 0.02 * (at % 2)).cast(
            kind
        )
        for at in range(130)
    }
    table = pa.table({"x": frame.x, "g": frame.g, "a": frame.a, **many})[3:]
    for x in ("x", ["x", "a"]):
        fit, few = (fastols.ols(table, y=y, x=x, by="g") for y in (list(many), ["m1", "m2"]))
        assert_same_fit(fit[2, "m1"], few[2, "m1"])
        assert_allclose(
            fit[2, "m1"].diagnostics()["residual"], few[2, "m1"].diagnostics()["residual"]
        )
        assert_allclose(fit.diagnostics()["m1_residual"], few.diagnostics()["m1_residual"])
    found, some = (fastols.scan(table, y="x", x=x, by="g") for x in (list(many), ["m1", "m2"]))
    assert_allclose(found.params[:, 1:3], some.params)
    assert len(fastols.ols(table[:0], y=list(many), x="x")) == 130


@pytest.mark.usefixtures("routes")
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("controls", [None, ["z", "a"], "~ log(z) * b", "~ 0 + z"], ids=str)
def test_a_scan_against_statsmodels(controls, weights):
    frame, names = mixed(), ["x", "k", "time", "firm"]
    frame.loc[::7, "x"] = frame.loc[::9, "y"] = frame.loc[::13, "z"] = np.nan
    table = fastols.scan(
        frame, y="y", x=names, controls=controls, by="g", weights=weights
    ).coefficients(0.9)
    assert table["term"].to_pylist() == names * 3
    fixed = " + ".join(controls) if isinstance(controls, list) else (controls or "~ 1")[1:]
    for group, rows in table.to_pandas().groupby("g"):
        for row in rows.itertuples():
            own = frame[frame.g == group].dropna(subset=[row.term, "y", *["z"] * bool(controls)])
            fit, without = (
                oracle(own, f"y ~ {fixed}{more}", weights) for more in (f" + {row.term}", "")
            )
            expected = [
                *(own[row.term] for own in (fit.params, fit.bse, fit.tvalues, fit.pvalues)),
                *fit.conf_int(0.1).loc[row.term],
                fit.rsquared,
                1 - fit.ssr / without.ssr,
                fit.nobs,
            ]
            assert_allclose([*row[4:10], *row[11:]], expected, rtol=1e-8)
        assert_allclose(rows["p_adjusted"], fdrcorrection(rows["p_value"])[1])


def test_a_scan_of_arrays_with_faulty_candidates():
    rng = np.random.default_rng(0)
    x, controls, y = (
        rng.normal(size=(200, 900)),
        rng.normal(size=(200, 2)),
        rng.normal(size=(200, 2)),
    )
    x[:, 0], x[:, 1], x[:, 2], x[5, 3], x[:, 4] = 1, controls.sum(axis=1), np.nan, np.inf, y[:, 0]
    found = fastols.scan(y=y, x=x, controls=controls)
    assert found.params.shape == (2, 900)
    assert found.statistics()["status"].to_pylist()[:5] == [
        "rank_deficient", "rank_deficient", "too_few_rows", "non_finite", "ok"
    ]  # fmt: skip
    assert np.isnan(found.params[:, :4]).all()
    assert_allclose([found.params[0, 4], found.rsquared[0, 4]], 1)
    is_test = ~np.isnan(found.pvalues)
    assert_allclose(found.adjusted_pvalues[is_test], fdrcorrection(found.pvalues[is_test])[1])
    assert np.isnan(found.adjusted_pvalues[1, :4]).all()
    expected = sm.OLS(y[:, 1], sm.add_constant(np.column_stack([controls, x[:, -1]]))).fit()
    assert_allclose(found.tvalues[1, -1], expected.tvalues[-1])
    assert "900 candidates: 1,800 models" in repr(found)
    assert "The strongest" in found.summary()


def test_a_scan_by_formula():
    frame = mixed()[["y", "x", "z", "k", "g"]]
    assert fastols.scan(frame, "y ~ .", controls="z", by="g").terms == ["x", "k"]
    found = fastols.scan(frame, "log(y) ~ sqrt(x) + x:k", controls="z")
    assert_allclose(found.params[1], oracle(frame, "log(y) ~ z + x:k").params["x:k"])
    assert len(fastols.scan(frame[:0], "y ~ x + z", by="g").coefficients()) == 0


def test_each_candidate_is_judged_by_its_own_type():
    rng = np.random.default_rng(0)
    z, y = rng.normal(size=(2, 100))
    data = {
        "z": z,
        "y": y,
        "rounded": z.astype(np.float32),
        "near": z + 1e-9 * rng.normal(size=100),
    }
    found = fastols.scan(data, y="y", x=["rounded", "near"], controls="z")
    assert found.statistics()["status"].to_pylist() == ["rank_deficient", "ok"]


def test_a_constant_target():
    row = only_row(fastols.scan(y=[7, 7, 7, 7], x=[1, 2, 3, 4]).coefficients())
    assert (row["estimate"], row["p_value"], row["r2"], row["partial_r2"]) == (0, None, None, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": "y", "x": ["x", "a"]}, "a cannot be a candidate"),
        ({"formula": "y ~ poly(x, 2)"}, "cannot be a candidate"),
        ({"formula": "y ~ 1"}, "no candidates"),
        ({"y": "a", "x": "x"}, "target a is a factor"),
        ({"y": "y", "x": "x", "controls": "zz"}, "no column 'zz'"),
        ({"y": "y", "x": "x", "controls": "~ offset(z)"}, "no offset"),
    ],
)
def test_faulty_scans(options, message):
    with pytest.raises(fastols.FastOLSError, match=message):
        fastols.scan(mixed(), **options)
    with pytest.raises(fastols.ArgumentError, match="takes no controls="):
        fastols.lasso(mixed(), "y ~ x", controls="z")


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_bundle_from_files_equals_one_in_memory(suffix, tmp_path):
    frame, names = mixed()[["x", "g", "y"]].copy(), [f"m{at}" for at in range(130)]
    many = np.random.default_rng(0).normal(size=(240, 130))
    many[::17, 5] = np.nan
    frame = pd.concat([frame, pd.DataFrame(many, frame.index, names)], axis=1)
    for number, part in enumerate([frame[:100], frame[100:].iloc[:, ::-1]]):
        getattr(part, f"to_{suffix}")(tmp_path / f"{number}.{suffix}", index=False)
    calls = [
        lambda data: fastols.ols(data, y=names, x="x", by="g", cov="HC1").bse,
        lambda data: fastols.ols(data, y=names, x=["x", "m7"]).params[:, 1],
        lambda data: fastols.ols(data, y=names, x="x", by="g")[2, "m5"].diagnostics()["residual"],
        lambda data: fastols.ols(data, y=names, x="x", cov="HAC", lags=1, order_by="y").bse,
        lambda data: fastols.rolling(data, y=names, x="x", window=20, every=50).params,
        lambda data: fastols.scan(data, y="y", x=names, controls="x").params,
        lambda data: fastols.lasso(data, y=names, x="x", alpha=[1, 0.01], folds=3).params,
        lambda data: fastols.knn(data, y=names, x="x").predict(data)["m5_prediction"],
    ]
    for call in calls:
        assert_allclose(call(tmp_path), call(frame), atol=1e-12)


def test_a_scan_adjusts_over_all_of_a_groups_tests():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(60, 4)), rng.normal(size=(60, 5))
    found = fastols.scan(x=x, y=y + x[:, :1], by=np.arange(60) % 2)
    expected = [fdrcorrection(p)[1] for p in found.pvalues.reshape(2, -1)]
    assert_allclose(found.adjusted_pvalues.reshape(2, -1), expected)
