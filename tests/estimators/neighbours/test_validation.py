"""Cross-validation and `compare`, against refits."""

import duckdb
import matplotlib
import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import fastols
from tests.naive import neighbours as naive
from tests.samples import mixed, oracle

matplotlib.use("agg")
KS = [1, 2, 7, 40]


@pytest.mark.parametrize("weighting", ["uniform", "distance"])
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("folds", [None, "firm"])
@pytest.mark.parametrize("names", [["x", "z"], ["k"], ["k", "firm"]], ids=str)
def test_errors_equal_refits(names, folds, weights, weighting):
    frame = mixed()
    model = fastols.knn(frame, y="y", x=names, by="g", weights=weights, weighting=weighting)
    table = model.cross_validate(KS[::-1], folds)
    expected = [
        naive.held_out_error(
            own[names].to_numpy(float),
            own["y"].to_numpy(),
            own[folds].to_numpy() if folds else np.arange(len(own)),
            k,
            own[weights].to_numpy() if weights else None,
            weighting=weighting,
        )
        for _, own in frame.groupby("g")
        for k in KS
    ]
    assert table.column_names == ["g", "target", "k", "mse"]
    assert table["k"].to_pylist() == KS * 3
    assert_allclose(table["mse"], expected)


def test_a_fold_is_scaled_without_its_own_rows():
    frame = mixed()
    errors = []
    for fold in range(1, 5):
        model = fastols.knn(frame[frame.k != fold], "y ~ x + z", scale=True)
        held = frame[frame.k == fold]
        errors += list(held.y - model.predict(held)["prediction"].to_numpy())
    table = fastols.knn(frame, "y ~ x + z", scale=True).cross_validate(5, folds="k")
    assert_allclose(table["mse"], np.mean(np.square(errors)))


def test_a_k_beyond_a_group_is_null():
    data = {"g": [1, 1, 1, 2], "x": [1, 2, 4, 1], "y": [1, 2, 5, 1]}
    model = fastols.knn(data, "y ~ x", by="g", k="cv")
    assert model.cross_validate([2, 3])["mse"].to_pylist() == [6.5, None, None, None]
    assert model.statistics().select(["status", "k"]).to_pydict() == {
        "status": ["ok", "too_few_rows"],
        "k": [1, None],
    }
    with pytest.raises(fastols.ArgumentError, match="k is 9"):
        fastols.knn(data, "y ~ x", k=1).cross_validate([1, 9])


@pytest.mark.parametrize("folds", [None, 5])
def test_each_group_gets_its_own_k(folds):
    rng = np.random.default_rng(0)
    g, x = np.repeat([0, 1], 400), rng.uniform(0, 6, 800)
    data = {"g": g, "x": x, "y": np.sin(3 * x) + rng.normal(size=800) * np.where(g, 2, 0.01)}
    model = fastols.knn(data, "y ~ x", by="g", k="cv", folds=folds)
    errors = model.cross_validate(folds=folds)["mse"].to_numpy().reshape(2, 50)
    assert model.k.tolist() == (errors.argmin(axis=1) + 1).tolist()
    assert 3 * model.k[0] < model.k[1]
    for group, k in enumerate(model.k):
        alone, rows = fastols.knn(data, "y ~ x", by="g", k=k), slice(400 * group, 400 * group + 400)
        assert_allclose(model.predict(data)[0][rows], alone.predict(data)[0][rows])


def linear_error(frame, formula, folds, weights):
    errors = []
    for fold in np.unique(folds):
        fit, whole = oracle(frame[folds != fold], formula, weights), oracle(frame, formula).model
        errors += zip(
            (whole.endog - whole.exog @ fit.params)[folds == fold],
            frame["w"][folds == fold],
            strict=True,
        )
    errors = np.array(errors)
    return np.average(errors[:, 0] ** 2, weights=errors[:, 1] if weights else None)


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("folds", [None, "k"])
def test_compare_uses_the_same_folds_and_rows(folds, weights):
    frame, formulas = mixed(120), ["y ~ x", "y ~ x + I(z**2)"]
    frame.loc[::9, "z"] = np.nan
    result = fastols.compare(frame, formulas, ks=[1, 4], folds=folds, by="g", weights=weights)
    expected = []
    for _, own in frame.dropna().groupby("g"):
        own_folds = own["k"].to_numpy() if folds else np.arange(len(own))
        x, w = own[["x"]].to_numpy(), own["w"].to_numpy() if weights else None
        expected += [linear_error(own, formula, own_folds, weights) for formula in formulas]
        expected += [naive.held_out_error(x, own["y"].to_numpy(), own_folds, k, w) for k in (1, 4)]
    table, expected = result.errors(), np.reshape(expected, (3, 4))
    assert pa.table(result).equals(table)
    assert table["method"].to_pylist() == ["linear", "linear", "knn", "knn"] * 3
    assert table["k"].to_pylist() == [None, None, 1, 4] * 3
    assert_allclose(table["mse"], expected.ravel())
    best = result.best()
    assert best["n"].to_pylist() == frame.dropna().groupby("g").size().tolist()
    assert best["formula"].to_pylist() == [formulas[at] for at in expected[:, :2].argmin(axis=1)]
    assert best["k"].to_pylist() == [(1, 4)[at] for at in expected[:, 2:].argmin(axis=1)]


def test_random_folds_are_those_of_the_other_methods():
    frame = mixed()
    errors = fastols.compare(frame, "y ~ x + z", ks=3, folds=5, seed=4).errors()["mse"]
    linear = fastols.ridge(frame, "y ~ x + z", alpha=[0], folds=5, seed=4).cross_validate()
    neighbours = fastols.knn(frame, "y ~ x + z").cross_validate(3, 5, 4)
    assert_allclose(errors, [linear["mse"][0].as_py(), neighbours["mse"][0].as_py()])


def test_a_row_that_a_formula_cannot_predict_counts_for_no_model():
    frame = mixed(60)
    frame.loc[0, ["a", "y"]] = "lone", 1e3
    table = fastols.compare(frame, ["y ~ x", "y ~ x + a"], ks=1).errors()
    residuals = fastols.ols(frame, "y ~ x").diagnostics()["loo_residual"].to_numpy()
    assert table["n"].to_pylist() == [59] * 3
    assert_allclose(table["mse"][0].as_py(), np.mean(residuals[1:] ** 2))


def test_a_formula_too_large_for_a_group_has_no_say():
    data = {"g": [1] * 3, "x": [1, 2, 4], "z": [3, 1, 2], "v": [0, 1, 5], "y": [1, 2, 5]}
    errors = fastols.compare(data, ["y ~ x", "y ~ x + z + v"], ks=2, by="g").errors()
    assert [error is None for error in errors["mse"].to_pylist()] == [False, True, False]


def test_compare_takes_arrays_and_refuses_different_targets():
    frame = mixed()
    result = fastols.compare(x=frame[["x", "z"]], y=frame[["y", "w"]], folds=4)
    assert result.best()["formula"].to_pylist() == ["y + w ~ x + z"] * 2
    assert "winner" in repr(result)
    with pytest.raises(fastols.ArgumentError, match="different targets"):
        fastols.compare(frame, ["y ~ x", "log(y) ~ x"])


def test_the_plots_show_the_errors():
    frame = mixed()
    result = fastols.compare(frame, ["y ~ x", "y ~ z"], ks=KS, by="g")
    errors = result.errors()["mse"].to_numpy().reshape(3, -1)[1]
    lines = result.plot(1).axes[0].lines
    assert_allclose(lines[0].get_xydata(), np.column_stack([1 / np.array(KS), errors[2:]]))
    assert_allclose([line.get_ydata()[0] for line in lines[2:]], errors[:2])
    own = fastols.knn(frame, "y ~ x", by="g").plot(1, ks=KS).axes[0].lines[0]
    assert_allclose(own.get_ydata(), errors[2:])


@pytest.mark.usefixtures("_tiny_chunks")
@pytest.mark.parametrize("folds", [None, 4, "k"])
def test_compare_from_a_file_of_many_row_groups(tmp_path, folds):
    frame = mixed(3000).sort_values("g", ignore_index=True)
    frame.loc[2000::3, "z"] = np.nan
    frame.to_parquet(tmp_path / "rows.parquet", row_group_size=200)
    results = [
        fastols.compare(data, ["y ~ x", "y ~ z"], by="g", ks=3, folds=folds).errors()["mse"]
        for data in (frame, tmp_path / "rows.parquet")
    ]
    assert_allclose(*results)


def test_compare_from_a_relation_with_a_filter():
    frame, formulas = mixed(), ["y ~ x", "y ~ x + a"]
    result = fastols.compare(duckdb.from_arrow(pa.table(frame)), formulas, folds=3, filter="k > 1")
    expected = fastols.compare(frame[frame.k > 1], formulas, folds=3)
    assert_allclose(result.errors()["mse"], expected.errors()["mse"])
