"""Choices of k and of a formula are scored on rows that had no say in them."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastols
from tests.samples import mixed, only_row


@pytest.mark.parametrize("weights", [None, "w"])
def test_compare_equals_nested_cross_validation(weights):
    frame, ks, formulas = mixed(80), [1, 2, 3, 5, 9], ["y ~ x", "y ~ x + time", "y ~ x + w"]
    errors = np.empty((2, 80))
    for _, held in frame.groupby("k"):
        rest = frame.drop(held.index)
        inner = fastols.compare(rest, formulas, ks=ks, folds="k", weights=weights).errors()
        mse = inner["mse"].to_numpy()
        linear = fastols.ols(rest, formulas[mse[:3].argmin()], weights=weights)
        neighbours = fastols.knn(rest, formulas[0], k=ks[mse[3:].argmin()], weights=weights)
        for row, model in zip(errors, (linear, neighbours), strict=True):
            row[held.index] = (held["y"] - model.predict(held)["prediction"].to_numpy()) ** 2
    best = only_row(fastols.compare(frame, formulas, ks=ks, folds="k", weights=weights).best())
    w = frame["w"].to_numpy() if weights else np.ones(80)
    means = np.average(errors, axis=1, weights=w)
    assert_allclose([best["linear_mse"], best["knn_mse"]], means)
    shares = w * (errors[1] - errors[0] - best["difference"]) / w.sum()
    by_fold = np.bincount(frame["k"], shares)[1:]
    expected = max(np.std(parts, ddof=1) * len(parts) ** 0.5 for parts in (shares, by_fold))
    assert best["std_error"] == pytest.approx(expected)


@pytest.mark.parametrize("folds", [None, 2, 5])
def test_knn_wins_on_curves_and_not_by_chance(folds):
    rng = np.random.default_rng(0)
    g, x, noise = np.arange(12_000) // 60, rng.uniform(-3, 3, 12_000), rng.normal(size=12_000)
    data = {"g": g, "x": x, "line": 0.2 * x + noise, "curve": x**2 + noise / 3, "flat": 0 * x + 0.1}
    best = fastols.compare(data, "line + curve + flat ~ x", by="g", folds=folds).best()
    line, curve, flat = np.reshape(best["winner"].to_pylist(), (-1, 3)).T
    assert (line == "knn").mean() < 0.05
    assert best["difference"].to_numpy()[::3].mean() > 0
    assert (curve == "knn").mean() > 0.95
    assert (flat == "tie").all()


def test_a_group_is_compared_as_if_alone():
    frame = mixed(150)
    together = fastols.compare(frame, ["y ~ x", "y ~ z"], by="g").best().to_pylist()[1]
    alone = only_row(fastols.compare(frame[frame.g == 1], ["y ~ x", "y ~ z"]).best())
    assert together == pytest.approx({"g": 1, **alone})


def test_a_k_at_the_edge_is_reported(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 6, 500)
    data = {"x": x, "y": np.sin(x) + rng.normal(0, 0.3, 500)}
    for ks, is_edge in (([1, 2, 3], True), ([1, 20, 400], False), ([300, 400], True)):
        fastols.knn(data, "y ~ x", k="cv", ks=ks).save(tmp_path / "model.parquet")
        model = fastols.load(tmp_path / "model.parquet")
        assert only_row(model.statistics())["at_edge"] == ("edge" in repr(model)) == is_edge
        assert only_row(fastols.compare(data, "y ~ x", ks=ks).best())["at_edge"] == is_edge


@pytest.mark.parametrize("ks", [itertools.count(1), range(1, 10**30), [], 10**30])
def test_absurd_ks_are_refused(ks):
    with pytest.raises(fastols.ArgumentError, match="k"):
        fastols.knn(x=[1, 2, 3], y=[1, 3, 2], k="cv", ks=ks)


@pytest.mark.parametrize("kind", [np.float32, np.float64])
@pytest.mark.parametrize("size", [1e-20, 0.3, 1e20])
def test_scaling_takes_rounding_for_a_constant(size, kind):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 90)).astype(kind)
    constant = np.where(rng.random(90) < 0.5, kind(size), np.nextafter(kind(size), kind(0)))
    model, plain = (
        fastols.knn(x=columns, y=y, scale=True, weighting="distance")
        for columns in (np.column_stack([x, constant]), x)
    )
    queries = np.column_stack([x + kind(0.1), constant[::-1]])
    assert_allclose(model.predict(queries)[0], plain.predict(queries[:, :1])[0])
    assert_allclose(model.cross_validate(4)["mse"], plain.cross_validate(4)["mse"])


def test_scaling_survives_the_largest_numbers():
    x = np.random.default_rng(0).uniform(-1, 1, 500)
    model = fastols.knn(x=x * 1.2e308, y=x, k=1, scale=True)
    assert_allclose(model.predict(x=x * 1.2e308)[0], x)
