"""Predictions in a target's own units, against Duan's estimate as NumPy gives it."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import fastols


def rows(seed, n=400, n_groups=5):
    """The logarithm's errors are skewed, so that the normal correction overshoots by a quarter."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n, 3)), columns=list("abz"))
    frame["v"] = np.exp(frame.a / 3) * rng.exponential(size=n)
    return frame.assign(g=rng.integers(0, n_groups, n), w=rng.integers(1, 4, n), t=range(n))


def means(model, data):
    return model.predict(data, scale="response").columns[0].to_numpy()


def reloaded(model, folder):
    model.save(folder / "model.parquet")
    return fastols.load(folder / "model.parquet")


@pytest.mark.parametrize(
    ("target", "rate", "constant"),
    [("log(v)", 1, 0), ("log1p(v)", 1, 1), ("log(v + 2)", 1, 2), ("log10(v)", np.log(10), 0)],
)
@pytest.mark.parametrize("weights", [None, "w"])
def test_each_logarithm_with_intervals_and_weights(target, rate, constant, weights, tmp_path):
    old, new = rows(5), rows(6, 90, 6)
    fit, lift = fastols.ols(old, f"{target} + z ~ a", by="g", weights=weights), np.zeros(len(new))
    for key, part in old.groupby("g"):
        w, y = part.w if weights else np.ones(len(part)), np.log(part.v + constant)
        errors = y - np.polyval(np.polyfit(part.a, y, 1, w=np.sqrt(w)), part.a)
        half = (w * errors**2).sum() / (len(part) - 2) / 2
        smearing = np.log(np.exp(errors - half / w).mean())
        lift += (new.g == key) * (smearing + half / (new.w if weights else 1))
    loaded = reloaded(fit, tmp_path)
    for interval in (None, "confidence", "prediction"):
        logs = fit.predict(new, interval, keep="t").to_pandas()
        undone = loaded.predict(new, interval, keep="t", scale="response").to_pandas()
        for name in ("prediction", "lower", "upper")[: 3 if interval else 1]:
            added = 0 if interval == "prediction" and name != "prediction" else lift
            expected = np.exp(rate * logs[f"{target}_{name}"] + added) - constant
            assert_allclose(undone[f"{target}_{name}"], expected, 1e-10)
        assert_allclose(undone[["t", "z_prediction"]], logs[["t", "z_prediction"]])
    errors = (undone[f"{target}_prediction"] - new.v).groupby(new.g).mean()[:5]
    assert_allclose(fit.score(new, scale="response")["bias"].to_numpy()[::2], errors)
    assert fit.predict(new[:0], scale="response").num_rows == 0
    ours = new[new.g == 2]
    assert_allclose(means(loaded[2, target], ours), means(fit, ours))


KINDS = {
    "ridge": fastols.ridge,
    "lasso": lambda *given, **more: fastols.lasso(*given, alpha="cv", **more),
    "huber": fastols.huber,
    "subsets": fastols.all_subsets,
    "chosen": lambda *given, **more: fastols.best_subset(*given, **more).best(),
    "robust": lambda *given, **more: fastols.ols(*given, cluster="w", **more),
    "counted": lambda *given, **more: fastols.ols(
        *given, weights="w", weight_kind="frequency", **more
    ),
    "lagged": lambda data, formula, **more: fastols.ols(
        data.assign(t=data.groupby("g").cumcount()), formula, order_by="t", **more
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_smears(kind, tmp_path):
    frame = rows(1)
    frame.loc[::9, "v"] = np.nan
    right = "a + lag(b)" if kind == "lagged" else "a + center(b)"
    frame["t"] = frame.groupby("g").cumcount()
    model = KINDS[kind](frame, f"log(v) ~ {right}", by="g")
    plain = np.exp(model.predict(frame)["prediction"].to_numpy())
    ratios = frame.v / plain
    counts = (frame.w if kind == "counted" else 1) * ratios.notna()
    sums = [values.groupby(frame.g).transform("sum") for values in (ratios * counts, counts)]
    expected, is_third = plain * sums[0] / sums[1], frame.g == 3
    assert_allclose(means(model[3], frame[is_third]), expected[is_third])
    assert_allclose(means(model, frame), expected)
    assert_allclose(means(model.take([3]), frame[is_third]), expected[is_third])
    errors = (expected - frame.v).groupby(frame.g).mean()
    scores = model.score(frame.drop(columns="w"), scale="response")
    assert_allclose(scores["bias"], errors, atol=1e-12)
    if hasattr(model, "save"):
        fresh = [KINDS[kind](frame, f"log(v) ~ {right}", by="g") for _ in range(2)]
        for copy in (reloaded(fresh[0], tmp_path), pickle.loads(pickle.dumps(fresh[1]))):
            assert_allclose(means(copy, frame), expected)


@pytest.mark.parametrize("right", ["a", "0 + a + C(w)", "[a ~ b]"])
@pytest.mark.parametrize("decay", [1, 0.9])
def test_updates_keep_up_with_a_fit_to_all_the_rows(right, decay, tmp_path):
    frame = rows(2, 6000, 3)
    frame["b"] += 3 * frame.a
    frame["v"] *= np.exp(frame.t / 6000)  # the old rows' residuals move
    frame = frame[(frame.g > 0) | (frame.t > 3000)]
    nights = [part for _, part in frame.groupby(frame.t // 500)]
    fit = fastols.ols(nights[0], f"log(v) ~ {right}", by="g")
    for night in nights[1:]:
        fit = reloaded(fit, tmp_path).update(night, decay=decay)
    plain = np.exp(fit.predict(frame)["prediction"].to_numpy())
    weights = decay ** (11 - frame.t // 500)
    sums = [x.groupby(frame.g).transform("sum") for x in (weights * frame.v / plain, weights)]
    assert_allclose(means(fit, frame), plain * sums[0] / sums[1], 0.015)


def test_totals_are_recovered():
    frame, new = rows(7, 8000, 20), rows(8, 40000, 40)
    known, formula = new[new.g < 20], "log(v) ~ a"
    fit = fastols.ols(frame, formula, by="g")
    halves = [fastols.ols(half, formula, by="g") for half in (frame[:4000], frame[4000:])]
    for model, data in [(fit, known), (fit.pool(), new), (fastols.merge(halves), known)]:
        assert means(model, data).sum() == pytest.approx(data.v.sum(), 0.03)


def test_totals_are_recovered_under_weights():
    frame = rows(10, 20000, 2)
    frame["v"] = np.exp(frame.a / 3 + (np.log(frame.v) - frame.a / 3 + 0.5772) / np.sqrt(frame.w))
    fit = fastols.ols(frame[:9000], "log(v) ~ a", by="g", weights="w").update(frame[9000:])
    assert means(fit, frame).sum() == pytest.approx(frame.v.sum(), 0.02)


def test_rolling_windows_take_the_errors_for_normal():
    frame = rows(9, 200, 1)
    windows = fastols.rolling(frame, "log(v) ~ a", window=50, order_by="t")
    last = frame[-50:]
    line, (rss,), *_ = np.polyfit(last.a, np.log(last.v), 1, full=True)
    expected = np.exp(np.polyval(line, frame.a) + rss / 48 / 2)
    for data in (frame.assign(t=9999), frame.drop(columns="t")):
        assert_allclose(means(windows, data), expected)


@pytest.mark.parametrize("fate", ["stream", "deleted", "edited"])
def test_rows_that_are_gone_leave_the_normal_correction(fate, tmp_path):
    frame, path = rows(3), tmp_path / "rows.parquet"
    frame.to_parquet(path)
    arrays = {name: frame[name].to_numpy().copy() for name in "av"}
    data = {"stream": pa.table(arrays).to_reader(), "deleted": path, "edited": arrays}[fate]
    fit = fastols.ols(data, "log(v) ~ a")
    path.unlink()
    arrays["v"][:99] *= 2
    expected = np.exp(
        fit.predict(frame)[0].to_numpy() + fit.statistics()["rse"][0].as_py() ** 2 / 2
    )
    for model in (fit, reloaded(fit, tmp_path)):
        with pytest.warns(UserWarning, match="takes them to be normal"):
            assert_allclose(means(model, frame), expected)


def test_other_transforms_are_refused():
    frame = rows(4)
    for model in (fastols.ols(frame, "sqrt(v) ~ a"), fastols.quantile(frame[:99], "I(2 * v) ~ a")):
        with pytest.raises(fastols.ArgumentError, match="only a target's logarithm"):
            model.predict(frame, scale="response")
