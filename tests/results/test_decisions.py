"""Adjusted p-values, taken models, type III tests, decay and least rows."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from click.testing import CliRunner
from statsmodels.stats.multitest import multipletests

import fastols
from fastols.cli import main


def rows(seed, n=400, n_groups=5):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n, 4)), columns=list("abyz"))
    frame["y"] += frame.a / 3
    frame["v"] = np.exp(frame.y)
    factors = {name: rng.choice(list(levels), n) for name, levels in (("f", "pqr"), ("h", "stuv"))}
    return frame.assign(
        g=rng.integers(0, n_groups, n), w=rng.integers(1, 4, n), t=range(n), **factors
    )


@pytest.mark.parametrize(
    ("method", "theirs"), [("bh", "fdr_bh"), pytest.param("holm", "holm", marks=pytest.mark.slow)]
)
def test_p_values_are_adjusted_across_the_models(method, theirs):
    frame = rows(0, 900, 30)
    frame.loc[frame.g == 4, "a"] = 1
    fit = fastols.ols(frame, "y + z ~ a + b", by="g")
    families = [
        fit.coefficients(adjust=method).to_pandas().groupby("term"),
        fit.test("a", adjust=method).to_pandas().assign(one=1).groupby("one"),
        fit.contrast(["a - b", "b"], adjust=method).to_pandas().groupby("contrast"),
        fastols.scan(frame, "y ~ a + b + z", by="g")
        .coefficients(adjust=method)
        .to_pandas()
        .groupby("g"),
    ]
    for _, table in (family for groups in families for family in groups):
        assert table.p_adjusted.isna().equals(table.p_value.isna())
        tested = table.dropna(subset="p_value")
        np.testing.assert_allclose(
            tested.p_adjusted, multipletests(tested.p_value, method=theirs)[1]
        )
    with pytest.raises(fastols.ArgumentError, match="adjust"):
        fit.coefficients(adjust="bonferroni")


def pooled(*arguments, **options):
    return fastols.ols(*arguments, **options).pool()


def quartiles(*arguments, **options):
    return fastols.quantile(*arguments, q=[0.25, 0.75], **options)


def absorbed(data, formula, **options):
    return fastols.ols(data, f"{formula} | f + h", **options)


def instrumented(data, formula, **options):
    return fastols.ols(data, f"{formula} + [v ~ w + t]", **options)


KINDS = [fastols.ols, fastols.ridge, fastols.knn, fastols.all_subsets, fastols.stepwise]
KINDS += [fastols.scan, fastols.compare, pooled, quartiles, absorbed, instrumented]


def main_table(result):
    names = ("coefficients", "models", "statistics", "errors")
    return next(getattr(result, name) for name in names if hasattr(result, name))().to_pandas()


@pytest.mark.parametrize("kind", KINDS)
def test_take(kind, tmp_path):
    batch, new = kind(rows(1), "y + z ~ scale(a) + b", by="g"), rows(2)
    whole = main_table(batch)
    expected = whole[whole.g.isin([1, 3])].reset_index(drop=True)
    for keys in ([3, 1, 3], np.array([1, 3]), pa.table({"g": [3.0, 1.0]}), expected):
        pd.testing.assert_frame_equal(main_table(batch.take(keys)), expected)
    one = batch.take(expected[expected.target == "z"])
    pd.testing.assert_frame_equal(
        main_table(one), expected[expected.target == "z"].reset_index(drop=True)
    )
    assert kind is pooled or len(main_table(batch.take([]))) == 0
    if hasattr(batch, "save"):
        one.save(tmp_path / "model.parquet")
        wanted = new[new.g.isin([1, 3])]
        ours, theirs = (
            m.predict(wanted) for m in (fastols.load(tmp_path / "model.parquet"), batch)
        )
        np.testing.assert_allclose(ours.columns[-1], theirs.columns[-1], 1e-12)
        assert one.predict(new).columns[0].null_count == len(new) - len(wanted)
    for bad in ([1, 9], ["x"], [(1, 2, 3, 4)], {"g": [1], "target": ["nope"]}):
        with pytest.raises(fastols.UnknownKeyError):
            batch.take(bad)
    with pytest.raises(fastols.ArgumentError, match="same models"):
        batch.take({"g": [1, 2], "target": ["y", "z"]})


def test_taken_models_have_their_own_rows():
    frame = rows(3)
    some, alone = (
        fastols.ols(frame, "y ~ a", by=["g", "f"]),
        frame[(frame.g == 2) & (frame.f != "q")],
    )
    some, alone = some.take([(2, "r"), (2, "p")]), fastols.ols(alone, "y ~ a", by=["g", "f"])
    np.testing.assert_allclose(some.diagnostics()["leverage"], alone.diagnostics()["leverage"])
    np.testing.assert_allclose(some.update(rows(4)).params, alone.update(rows(4)).params)
    x, y = frame[["a", "b"]].to_numpy().reshape(8, 50, 2), frame.y.to_numpy().reshape(8, 50)
    stacks = fastols.ols(x=x, y=y)
    residuals = stacks.diagnostics()["residual"].to_numpy().reshape(8, 50)
    np.testing.assert_allclose(
        stacks.take([2, 5]).diagnostics()["residual"], residuals[[2, 5]].ravel()
    )
    windows = fastols.rolling(frame, "y ~ a", by="g", order_by="t", window=9)
    taken = windows.take([300, 100, 200])
    np.testing.assert_array_equal(taken.params, windows.params[taken.keys["row"].to_numpy()])


@pytest.mark.parametrize(
    "right", ["F * H", "F * a + H", "H * a * F", "0 + F + H", "F + F:H", "a * b"]
)
@pytest.mark.parametrize("cov", ["classical", "HC1"])
def test_type_three_is_the_test_under_sum_coding_at_any_baseline(right, cov):
    frame = rows(9)
    formula = "y ~ " + right.replace("F", "C(f, Sum)").replace("H", "C(h, Sum)")
    theirs = smf.ols(formula, frame).fit(cov_type="nonrobust" if cov == "classical" else cov)
    robust = None if cov == "classical" else cov.lower()
    expected = sm.stats.anova_lm(theirs, typ=3, robust=robust).drop(
        ["Intercept", "Residual"], errors="ignore"
    )
    for f, h in (("f", "h"), ("C(f, Treatment('r'))", "C(h, Sum)")):
        ours = fastols.ols(frame, "y ~ " + right.replace("F", f).replace("H", h), cov=cov).anova(3)
        np.testing.assert_allclose(np.sort(ours["f"]), np.sort(expected.F), 1e-8)


def test_decay_is_weighted_least_squares(tmp_path):
    batches = [rows(seed, 120, 3 + seed) for seed in range(3)]
    batches[0] = batches[0][batches[0].f != "r"]
    fit = fastols.ols(batches[0], "y ~ a + f", by="g").update(batches[1], decay=0.5)
    fit.save(tmp_path / "model.parquet")
    fit = fastols.load(tmp_path / "model.parquet").update(batches[2], decay=0.8)
    frame = pd.concat([batch.assign(w=w) for batch, w in zip(batches, (0.4, 0.8, 1), strict=True)])
    whole = fastols.ols(frame, "y ~ a + f", by="g", weights="w")
    for table in ("coefficients", "statistics"):
        pd.testing.assert_frame_equal(
            *(getattr(one, table)().to_pandas() for one in (fit, whole)), rtol=1e-9
        )
    with pytest.raises(fastols.ArgumentError, match="already holds"):
        fit.update(batches[0], decay=0.5)
    for decay in (0, 1.1, np.nan, "half"):
        with pytest.raises(fastols.ArgumentError, match="decay"):
            fit.update(rows(9), decay=decay)


@pytest.mark.parametrize(
    "options", [{}, {"weights": "w", "weight_kind": "frequency"}, {"cov": "HC1"}]
)
def test_min_rows(options, tmp_path):
    frame = rows(10, 200, 12)
    free = fastols.ols(frame, "y ~ a", by="g", **options)
    counts = free.statistics()["n"].to_numpy()
    least = int(np.median(counts))
    fit, is_short = fastols.ols(frame, "y ~ a", by="g", min_rows=least, **options), counts < least
    assert fit.statistics()["n"].to_pylist() == counts.tolist()
    assert f"fewer than min_rows={least} usable rows" in fit.summary(checks=False)
    assert ((fit.statistics().to_pandas().status == "too_few_rows") == is_short).all()
    np.testing.assert_allclose(fit.bse, np.where(is_short[:, None], np.nan, free.bse))
    assert fit.predict(frame)["prediction"].null_count == is_short[frame.g].sum()
    assert np.isnan(fastols.ols(x=np.eye(5, 1), y=np.arange(5.0), min_rows=6).params).all()
    if "cov" not in options:
        fit.save(tmp_path / "model.parquet")
        more = rows(11, 30, 12)
        grown = fastols.load(tmp_path / "model.parquet").update(more)
        whole = fastols.ols(pd.concat([frame, more]), "y ~ a", by="g", min_rows=least, **options)
        assert np.isnan(whole.params).any()
        np.testing.assert_allclose(grown.params, whole.params)


@pytest.mark.parametrize("every", [None, 7])
def test_rolling_diagnostics_copy_any_column(every):
    frame = rows(12).sample(frac=1, random_state=0)
    fit = fastols.rolling(frame, "y ~ a", by="g", order_by="t", window=9, every=every)
    table = fit.diagnostics(["h", "a", "residual"]).to_pandas()
    expected = frame.iloc[fit.keys["row"].to_numpy()]
    assert (table.h.tolist(), table.a.tolist()) == (expected.h.tolist(), expected.a.tolist())


def test_long_integers_keep_their_digits_in_dense_predictions():
    steps = np.arange(1000)
    data = {"t": 17 * 10**17 + steps, "y": steps + np.sin(steps)}
    predicted = fastols.quantile(data, "y ~ t").predict(data)["prediction"]
    np.testing.assert_allclose(predicted, steps, atol=0.1)


def test_the_commands(tmp_path):
    first, second, model, out = (str(tmp_path / f"{name}.parquet") for name in "abmo")
    rows(13).to_parquet(first)
    rows(14).to_parquet(second)
    fit = fastols.ols(rows(13), "y ~ a", by="g", min_rows=75)
    fitting = [
        "--by",
        "g",
        "--min-rows",
        "75",
        "--table",
        "average",
        "--average-lags",
        "2",
        "--save",
    ]
    calls = [
        (["fit", first, "y ~ a", *fitting, model], fit.average(2)),
        (
            ["update", model, second, "--decay", "0.5", "--save", model],
            fit.update(rows(14), decay=0.5),
        ),
    ]
    for arguments, expected in calls:
        result = CliRunner().invoke(main, [*arguments, "-o", out])
        assert result.exit_code == 0, result.output
        np.testing.assert_allclose(pd.read_parquet(out).std_error, expected.bse.ravel())


@pytest.mark.parametrize("right", ["a | f", "a + [b ~ z]", "a + [b ~ z] | f"])
def test_panel_fits_decide_as_plain_ones_do(right):
    frame = rows(15)
    free, counts = (
        fastols.ols(frame, f"log(v) ~ {right}", by="g"),
        frame.g.value_counts().sort_index(),
    )
    fit = fastols.ols(frame, f"log(v) ~ {right}", by="g", min_rows=int(counts.median()))
    is_short = (counts < counts.median()).to_numpy()
    np.testing.assert_allclose(fit.params, np.where(is_short[:, None], np.nan, free.params))
    assert ((fit.statistics().to_pandas().status == "too_few_rows") == is_short).all()
    np.testing.assert_allclose(free.score(frame)["r2"], free.statistics()["r2"], 1e-8)
    plain = np.exp(free.predict(frame)["prediction"].to_numpy())
    expected = plain * (frame.v / plain).groupby(frame.g).transform("mean")
    np.testing.assert_allclose(free.predict(frame, scale="response")["prediction"], expected)
    residuals = free.diagnostics()["residual"].to_numpy()[frame.g.isin([0, 3])]
    np.testing.assert_allclose(free.take([0, 3]).diagnostics()["residual"], residuals, 1e-8)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_score_of_many_tasks_has_each_groups_errors(is_sorted):
    rng = np.random.default_rng(0)
    key = rng.integers(0, 5, 700_000)
    key = np.sort(key) if is_sorted else key
    x, noise, weights = rng.random((3, len(key)))
    y = np.where(rng.random(len(key)) < 0.01, np.nan, np.exp(20 + key * x + noise))
    data = {"key": key, "x": x, "y": y, "w": weights}
    fit = fastols.ols(data, "log(y) ~ x", by="key", filter="key != 2")
    scores = fit.score(data, weights="w").to_pylist()
    in_units = fit.predict(data, scale="response")["prediction"].to_numpy()
    for score in scores:
        rows = (key == score["key"]) & ~np.isnan(y)
        logs, w = np.log(y[rows]), weights[rows]
        fitted = np.polyval(np.polyfit(x[rows], logs, 1), x[rows])
        errors, spread = fitted - logs, np.cov(logs, aweights=w, ddof=0)
        mse, mae = (np.average(values, weights=w) for values in (errors**2, abs(errors)))
        assert (score["n"], score["n_unscored"]) == (
            rows.sum(),
            np.isnan(y[key == score["key"]]).sum(),
        )
        np.testing.assert_allclose(
            [score["rmse"], score["mae"], score["r2"]], [mse**0.5, mae, 1 - mse / spread], atol=1e-9
        )
        np.testing.assert_allclose(in_units[rows], np.exp(fitted) * np.exp(-errors).mean(), 1e-8)
    assert len(scores) == 4
