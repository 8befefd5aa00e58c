"""A huge or heavy row gives the right errors or none, and a perfect fit stays perfect."""

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastols
from tests.naive.exact import least_squares
from tests.samples import in_batches

FILL = 9.96921e36


def rows_with(huge, places, n_rows=48, seed=0):
    x, z, noise = np.random.default_rng(seed).normal(size=(3, n_rows))
    y = 2 * x + z + noise
    z[places] = y[places] = huge
    return {"x": x, "z": z, "y": y}


def assert_right_or_null(params, bse, rows, weights=None, intercept=True):
    exact = least_squares(np.c_[rows["x"], rows["z"]], rows["y"], weights, intercept)
    assert not (abs(bse - exact.bse) > 0.05 * exact.bse).any()
    assert not (abs(params - exact.params) > 0.1 * exact.bse + 1e-5 * abs(exact.params)).any()


@pytest.mark.parametrize("huge", [1e13, 1e16, 1e20, FILL, -1e100, 1e250])
@pytest.mark.parametrize("places", [[0], [17], [47], [0, 5, 30], list(range(30))], ids=len)
def test_whole_streamed_and_merged(huge, places):
    rows = rows_with(huge, places)
    table, formula = pa.table(rows), "y ~ x + z"
    for fit in (
        fastols.ols(table, formula),
        fastols.ols(in_batches(table, 7), formula),
        fastols.ols(table[:30], formula).update(table[30:]),
        fastols.ols(table[:47], formula).update(table[47:]),
    ):
        assert_right_or_null(fit.params, fit.bse, rows)
        assert fit.statistics()["rss"][0].as_py() != 0


@pytest.mark.parametrize("place", [0, 17])
@pytest.mark.parametrize("huge", [1e16, 1e20, FILL])
def test_refinement_finds_the_digits_again(huge, place):
    rows = rows_with(huge, [place])
    fit, exact = (
        fastols.ols(rows, "y ~ x + z"),
        least_squares(np.c_[rows["x"], rows["z"]], rows["y"]),
    )
    assert_allclose(fit.params, exact.params, rtol=1e-8)
    assert_allclose(fit.bse, exact.bse, rtol=1e-8)


def test_nothing_is_computed_from_lost_digits(tmp_path):
    rows = rows_with(1e200, [3])
    fit = fastols.ols(rows, "y ~ x + z")
    fit.save(tmp_path / "model.parquet")
    for model in (fit, fastols.load(tmp_path / "model.parquet")):
        assert_allclose(model.params, [np.nan, np.nan, 1])
        assert np.isnan(model.bse).all()
        assert model.predict(rows)["prediction"].null_count == 48
    assert fit.diagnostics()["residual"].null_count == 48
    assert np.isnan(fastols.ols(rows, "y ~ x + z", cov="HC1").bse).all()


@pytest.mark.parametrize("formula", ["y ~ x + z + f", "y ~ scale(x) + z"])
def test_an_update_that_changes_the_columns_finds_no_perfect_fit(formula):
    fit = fastols.ols({**rows_with(FILL, [5]), "f": ["a", "b"] * 24}, formula)
    assert np.isnan(fit.update({**rows_with(0, [], 2, 1), "f": ["c", "c"]}).bse).all()


def test_a_row_of_fill_values_and_two_sizes_of_them():
    rows = rows_with(FILL, [9])
    rows["x"][9] = FILL
    assert np.isnan(fastols.ols(rows, "y ~ x + z").params).all()
    rows = rows_with(np.array([1e200, 1e100]), [4, 9])
    assert np.isnan(fastols.ols(rows, "y ~ x + z").bse).all()


def test_other_groups_and_targets_are_untouched():
    rows = {**rows_with(1e200, [50], 480), "g": np.arange(480) // 48}
    rows["twice"] = 2 * rows["x"]
    errors = fastols.ols(rows, "y + twice ~ x + z", by="g").bse
    assert_array_equal(np.flatnonzero(np.isnan(errors).any(axis=1)), [2])
    assert (errors[1::2] < 1e-14).all()


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("weight", [1e20, 1e29, 1e40, 1e150])
@pytest.mark.parametrize("places", [[0], [20], [3, 20], [3, 20, 41]], ids=str)
def test_heavy_rows(places, weight, intercept):
    rows, weights = rows_with(0, []), np.ones(48)
    weights[places] = weight
    fit = fastols.ols({**rows, "w": weights}, y="y", x=["x", "z"], weights="w", intercept=intercept)
    assert fit.statistics()["rss"][0].as_py() != 0
    assert_right_or_null(fit.params, fit.bse, rows, weights, intercept)


@pytest.mark.parametrize(("kind", "weight"), [("f4", 1e18), ("f8", 1e40)])
@pytest.mark.parametrize("formula", ["y ~ 1", "y ~ x"])
def test_a_heavy_row_makes_no_target_constant(formula, kind, weight):
    rows = {name: values.astype(kind) for name, values in rows_with(0, []).items()}
    table = pa.table({**rows, "w": np.r_[weight, np.ones(47)]})
    fit = fastols.ols(table[:40], formula, weights="w")
    for model in (fit, fit.update(table[40:])):
        assert not (model.bse == 0).any()


@pytest.mark.parametrize("options", [{}, {"every": 1}, {"half_life": 1000}], ids=str)
@pytest.mark.parametrize("window", [6, 12, None])
def test_rolling_windows(window, options):
    fit = fastols.rolling(rows_with(FILL, [20]), "y ~ x + z", window=window, min_rows=0, **options)
    holds_it = (np.arange(48) >= 20) & (np.arange(48) < 20 + (window or 48))
    assert_array_equal(np.isnan(fit.bse[:, 1])[5:], holds_it[5:])
    assert (fit.bse[5:][~holds_it[5:]] > 0).all()


@pytest.mark.parametrize(
    "x",
    [np.arange(5000.0), 3.0 ** np.arange(60), np.r_[np.arange(59.0), FILL], np.arange(60.0) % 7],
    ids=["steps", "powers", "fill", "cycle"],
)
def test_perfect_fits_stay_perfect(x):
    rows = {"x": x, "y": 0.1 * x - 0.3}
    weights = 0.5 ** np.arange(len(x)) + 1e-40
    for fit in (
        fastols.ols({**rows, "w": weights}, "y ~ x", weights="w"),
        fastols.ols(rows, "y ~ x").update({"x": x[9:] + 1, "y": 0.1 * (x[9:] + 1) - 0.3}),
        fastols.rolling(rows, "y ~ x", window=30).latest(),
        fastols.rolling(rows, "y ~ x", half_life=0.5).latest(),
    ):
        assert fit.statistics()["rss"][0].as_py() < 1e-25 * x.max() ** 2
        assert not np.isnan(fit.bse).any()
