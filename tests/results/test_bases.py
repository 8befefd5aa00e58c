"""What every kind of result shares: keys, scores, contrasts and file systems."""

import numpy as np
import pandas as pd
import pyarrow.fs
import pytest
import statsmodels.formula.api as smf

import fastols

PREDICTORS = {
    "ols": fastols.ols,
    "ridge": fastols.ridge,
    "knn": fastols.knn,
    "all_subsets": fastols.all_subsets,
}
KINDS = PREDICTORS | {
    "scan": fastols.scan,
    "stepwise": fastols.stepwise,
    "best_subset": fastols.best_subset,
    "compare": fastols.compare,
}


def rows(seed, n=180):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n, 4)), columns=list("abyz"))
    frame["y"] += frame.a
    return frame.assign(g=rng.choice(list("pqr"), n), w=rng.integers(0, 4, n), t=np.arange(n))


def main_table(result):
    for name in ("coefficients", "models", "statistics", "errors"):
        if hasattr(result, name):
            return getattr(result, name)().to_pandas()


@pytest.mark.parametrize("kind", KINDS)
def test_a_key_gives_its_part_of_a_batch(kind):
    batch = KINDS[kind](rows(0), "y + z ~ a + b", by="g")
    assert list(batch) == [(group, target) for group in "pqr" for target in "yz"]
    assert batch.keys.column_names == ["g", "target"]
    assert ("q" in batch, ("q", "z") in batch, "s" in batch) == (True, True, False)
    whole = main_table(batch)
    for key, wanted in (("q", whole.g == "q"), (("r", "z"), whole.g + whole.target == "rz")):
        part = batch[key]
        pd.testing.assert_frame_equal(main_table(part), whole[wanted].reset_index(drop=True))
        assert repr(part)
    with pytest.raises(fastols.UnknownKeyError):
        batch["s"]
    if kind in PREDICTORS:
        new = rows(1).assign(g="r")
        alone = batch["r", "z"].predict(new[["a", "b"]])["prediction"]
        np.testing.assert_allclose(alone, batch.predict(new)["z_prediction"], 1e-12)
    if hasattr(batch, "cross_validate") and kind != "ridge":
        folds = batch.cross_validate(folds="w").to_pandas()
        part = batch["q"].cross_validate(folds="w")["mse"]
        np.testing.assert_allclose(part, folds.mse[folds.g == "q"], 1e-9)


def naive_scores(observed, predicted, weights):
    is_scored = np.isfinite(observed + predicted) & (weights > 0)
    y, errors, w = observed[is_scored], (predicted - observed)[is_scored], weights[is_scored]
    mse, spread = (np.average(v**2, weights=w) for v in (errors, y - np.average(y, weights=w)))
    means = [np.average(values, weights=w) for values in (abs(errors), errors)]
    return [is_scored.sum(), (~is_scored).sum(), mse**0.5, *means, 1 - mse / spread]


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("kind", [*PREDICTORS, "rolling"])
def test_scores(kind, weights, tmp_path):
    options = {"window": 20, "order_by": "t"} if kind == "rolling" else {}
    fit = getattr(fastols, kind)(rows(2), "I(2 * y) + z ~ a + offset(b)", by="g", **options)
    new = rows(3)
    new.loc[:4, "a"], new.loc[5:9, "z"], new.loc[10:14, "g"] = np.nan, np.nan, "new"
    new[:70].to_parquet(tmp_path / "1.parquet")
    new[70:].to_csv(tmp_path / "rest.csv", index=False)
    new[70:].to_parquet(tmp_path / "2.parquet")
    predicted = fit.predict(new).to_pandas().to_numpy().T
    counted = new.w.to_numpy() if weights else np.ones(len(new))
    expected = [
        naive_scores(*(values[new.g == group] for values in (observed, forecast, counted)))
        for group in "pqr"
        for observed, forecast in zip(
            (2 * new.y.to_numpy(), new.z.to_numpy()), predicted, strict=True
        )
    ]
    for data in (new, str(tmp_path / "*.parquet")):
        table = fit.score(data, weights=weights).to_pandas()
        assert list(table)[2:] == ["n", "n_unscored", "rmse", "mae", "bias", "r2"]
        np.testing.assert_allclose(table.iloc[:, 2:], expected, 1e-10)
    assert fit.score(tmp_path / "rest.csv")["n"][0].as_py() > 0
    assert fit.score(new[:0])["rmse"].null_count == 6
    with pytest.raises(fastols.ColumnError, match="'z'"):
        fit.score(new.drop(columns="z"))


def test_scores_of_the_fitted_rows_are_the_fits_own(monkeypatch):
    frame, rng = rows(4), np.random.default_rng(0)
    frame["y"] += 1e8
    x, y = rng.normal(size=(5, 30, 2)), rng.normal(size=(30, 300))
    wide = pd.DataFrame(y).add_prefix("c").assign(a=x[0, :, 0])
    cases = [
        (
            fastols.ols(frame, "y ~ a", by="g", weights="w", weight_kind="frequency"),
            {"data": frame},
        ),
        (fastols.ols(frame, "diff(z) ~ lag(a)", order_by="t"), {"data": frame}),
        (fastols.ols(frame, "diff(z) ~ a", order_by="t"), {"data": frame}),
        (fastols.ols(x=x, y=y.T[:5]), {"x": x, "y": y.T[:5]}),
        (fastols.ols(x=x[0], y=y), {"x": x[0], "y": y}),
        (fastols.ols(wide, y=list(wide)[:-1], x="a"), {"data": wide}),
        (fastols.ols(wide, y=list(wide)[:-1], x="a")["c7"], {"data": wide}),
    ]
    for fit, arguments in cases:
        scores, statistics = fit.score(**arguments), fit.statistics()
        assert scores["n"] == statistics["n"]
        np.testing.assert_allclose(scores["r2"], statistics["r2"], 1e-6, 1e-12)


@pytest.mark.parametrize("cov", ["classical", "HC3"])
def test_contrasts_are_those_of_statsmodels(cov):
    frame = rows(5)
    fit = fastols.ols(frame, "y ~ a + b + g", cov=cov)
    table = fit.contrast(["b - a", "2 * a + 1", "g[T.r] - g[T.q]", "b"], 0.9).to_pandas()
    theirs = smf.ols("y ~ a + b + g", frame).fit(
        cov_type=cov.replace("classical", "nonrobust"), use_t=True
    )
    expected = theirs.t_test("b - a, 2 * a, g[T.r] - g[T.q], b")
    np.testing.assert_allclose(table.estimate, np.add(expected.effect, [0, 1, 0, 0]), 1e-10)
    np.testing.assert_allclose(table.std_error, expected.sd, 1e-10)
    np.testing.assert_allclose(table.p_value[[0, 2, 3]], expected.pvalue[[0, 2, 3]], 1e-8)
    np.testing.assert_allclose(table.conf_low[0], expected.conf_int(0.1)[0, 0], 1e-10)
    for bad in ("g", "a = b = 0", [], "a - a", "nope - a", 3):
        with pytest.raises(fastols.ArgumentError):
            fit.contrast(bad)


@pytest.mark.parametrize("kind", ["ols", "ridge", "knn"])
def test_files_go_through_a_given_file_system(kind, tmp_path):
    system = {
        "filesystem": pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    }
    rows(6).to_parquet(tmp_path / "rows.parquet")
    fit = KINDS[kind](rows(6), "y ~ a")
    fit.save("model.parquet", **system)
    fastols.load("model.parquet", **system).predict("rows.parquet", output="out.parquet", **system)
    expected = fit.predict(rows(6))["prediction"]
    np.testing.assert_allclose(pd.read_parquet(tmp_path / "out.parquet").prediction, expected)
    if kind == "ols":
        assert fastols.merge(["model.parquet"], **system).terms == fit.terms
        fit.diagnostics(output="influence.csv", **system)
        fit.report("page.html", **system)
        assert {"influence.csv", "page.html"} <= {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize(
    "term", ["C(e, Treatment(-1)) * treated", "C(treated) * C(e, Treatment(-1))"]
)
def test_an_event_study_plots_in_order_with_its_base_at_zero(term):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    frame = rows(7, 600)
    frame = frame.assign(e=np.resize([10, -2, 0, -1, 2, -10], 600), treated=1 * (frame.w > 1))
    fit = fastols.ols(frame, f"y ~ a + {term}")
    axes = fit.plot("coefficient").axes[0]
    x, y = axes.lines[0].get_data()
    assert x.tolist() == [-10, -2, -1, 0, 2, 10]
    np.testing.assert_array_equal(y, np.insert(fit.params[-5:], 2, 0))
    bars = [bar for bar in axes.collections[0].get_segments() if len(bar)]
    np.testing.assert_allclose([bar[0, 1] for bar in bars], fit.coefficients()["conf_low"][-5:])
    axes = fit.plot("coefficient", ["a", "Intercept"]).axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["a", "Intercept"]
    pyplot.close("all")
