"""Small inputs with known right answers, each standing for a kind of fault."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastols
from tests.naive.exact import least_squares
from tests.samples import B_BSE, B_PARAMS, B_X, B_Y, only_row, shuffled

NAN = np.nan
NUMBER_TYPES = [
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64"),
    *(make(6, 2) for make in (pa.decimal32, pa.decimal64, pa.decimal128, pa.decimal256)),
]


def assert_is_b(fit, n_dropped=0):
    assert_allclose(fit.params, B_PARAMS, rtol=1e-13)
    assert_allclose(fit.bse, B_BSE, rtol=1e-13)
    assert_allclose([fit.rsquared, fit.pvalues[1]], [0.64, 0.2], rtol=1e-13)
    row = only_row(fit.statistics())
    assert (row["status"], row["n"], row["n_dropped"], row["df_resid"]) == ("ok", 4, n_dropped, 2)


@pytest.fixture(params=["alone", "sorted", "shuffled"])
def fit_one(request):
    """Fit a case alone, or as one group among thousands, so that every route answers it."""

    def fit(columns, formula, **options):
        table = pa.table(columns)
        if request.param == "alone":
            return fastols.ols(table, formula, **options)
        rng = np.random.default_rng(0)
        others = {
            field.name: pa.array(rng.integers(1, 100, 60_000, np.int8)).cast(field.type)
            for field in table.schema
        }
        others = pa.table({**others, "g": np.arange(60_000) // 20 * 2})
        keyed = table.append_column("g", pa.array([1001] * len(table), pa.int64()))
        batch = pa.concat_tables([others[:10_020], keyed, others[10_020:]]).combine_chunks()
        batch = shuffled(batch) if request.param == "shuffled" else batch
        fitted = fastols.ols(batch, formula, by="g", **options)
        clean = fastols.ols(others, formula, by="g", **options)
        assert_allclose(np.delete(fitted.bse, 501, axis=0), clean.bse, rtol=1e-10)
        return fitted[1001]

    return fit


@pytest.mark.parametrize("kind", NUMBER_TYPES, ids=str)
def test_any_number_type(kind, fit_one):
    columns = {"x": pa.array(B_X, pa.int8()).cast(kind), "y": pa.array(B_Y, pa.int8()).cast(kind)}
    assert_is_b(fit_one(columns, "y ~ x"))


@pytest.mark.parametrize("missing", [None, NAN])
@pytest.mark.parametrize("column", ["x", "y", "w"])
@pytest.mark.parametrize("place", [0, 2, 4])
def test_a_row_with_a_null_is_dropped(missing, column, place, fit_one):
    columns = {"x": B_X[:], "y": B_Y[:], "w": [1] * 4}
    for name, values in columns.items():
        values.insert(place, missing if name == column else 1e12)
    weights = "w" if column == "w" else None
    assert_is_b(fit_one(columns, "y ~ x", weights=weights), n_dropped=1)


@pytest.mark.parametrize("column", ["x", "y", "w"])
@pytest.mark.parametrize("place", [0, 4])
def test_an_infinity_marks_only_its_model(column, place, fit_one):
    columns = {"x": B_X[:], "y": B_Y[:], "w": [1.0] * 4}
    for name, values in columns.items():
        values.insert(place, 5.0 if name != column else np.inf if name == "w" else -np.inf)
    fit = fit_one(columns, "y ~ x", weights="w" if column == "w" else None)
    row = only_row(fit.statistics())
    assert (row["status"], row["n"], row["r2"], row["rank"]) == ("non_finite", 5, None, None)
    assert fit.coefficients()["estimate"].to_pylist() == [None, None]


def test_an_infinity_in_a_dropped_row_does_no_harm(fit_one):
    columns = {"x": [np.inf, np.inf, *B_X], "y": [None, 1, *B_Y], "w": [1, 0, 1, 1, 1, 1]}
    assert_is_b(fit_one(columns, "y ~ x", weights="w"), n_dropped=2)


@pytest.mark.parametrize("offset", [1.7e9, 1_700_000_000, 1_700_000_000_000_000_000, -(2**62)])
def test_a_far_offset_costs_no_digits(offset, fit_one):
    fit = fit_one({"x": [offset + step for step in range(4)], "y": B_Y}, "y ~ x")
    assert_allclose(fit.params, [1.3 - 0.8 * offset, 0.8], rtol=1e-14)
    assert_allclose([fit.bse[1], fit.rsquared], [B_BSE[1], 0.64], rtol=1e-13)


@pytest.mark.parametrize(
    ("x_scale", "y_scale"), [(1e200, 1), (1e-200, 1), (1, 1e200), (1e-200, 1e-200)]
)
def test_extreme_scales(x_scale, y_scale, fit_one):
    fit = fit_one({"x": np.multiply(B_X, x_scale), "y": np.multiply(B_Y, y_scale)}, "y ~ x")
    assert_allclose(fit.params, [0.5 * y_scale, 0.8 * y_scale / x_scale], rtol=1e-13)
    assert_allclose(fit.tvalues, np.divide(B_PARAMS, B_BSE), rtol=1e-13)
    assert_allclose([fit.rsquared, only_row(fit.statistics())["f"]], [0.64, 32 / 9], rtol=1e-13)


@pytest.mark.parametrize("weight", [1e-300, 1e300])
def test_extreme_weights(weight, fit_one):
    assert_is_b(fit_one({"x": B_X, "y": B_Y, "w": [weight] * 4}, "y ~ x", weights="w"))


@pytest.mark.parametrize("constant", [5, 0.1, 0.0])
def test_a_constant_predictor_has_no_estimate(constant, fit_one):
    fit = fit_one({"x": [constant] * 3, "y": [1, 2, 4]}, "y ~ x")
    assert only_row(fit.statistics())["status"] == "rank_deficient"
    assert_allclose(fit.params, [7 / 3, NAN], rtol=1e-14)


def test_the_later_of_two_complementary_dummies_goes(fit_one):
    columns = {"x": B_X, "y": [1, 3, 2, 5], "d": [1, 0, 0, 1], "e": [0, 1, 1, 0]}
    fit, without = fit_one(columns, "y ~ x + d + e"), fastols.ols(columns, "y ~ x + d")
    row = only_row(fit.statistics())
    assert (row["status"], row["rank"]) == ("rank_deficient", 3)
    assert_allclose(fit.params, [*without.params, NAN], rtol=1e-12, atol=1e-14)
    assert_allclose(fit.bse, [*without.bse, NAN], rtol=1e-12)
    assert_allclose(row["aic"], only_row(without.statistics())["aic"], rtol=1e-12)


@pytest.mark.parametrize("n_rows", [12, 5000])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_shares_that_sum_to_one(n_rows, dtype, fit_one):
    rng = np.random.default_rng(0)
    amounts = rng.uniform(0.1, 1, (3, n_rows)).astype(dtype)
    a, b, c = amounts / amounts.sum(axis=0)
    fit = fit_one({"a": a, "b": b, "c": c, "y": rng.normal(size=n_rows)}, "y ~ a + b + c")
    assert only_row(fit.statistics())["status"] == "rank_deficient"
    assert np.isnan(fit.params).tolist() == [False, False, False, True]


def test_a_small_difference_of_large_columns_is_aliased(fit_one):
    rng = np.random.default_rng(0)
    start, length = 1.7e9 + rng.uniform(0, 1e6, 30), rng.uniform(0, 1, 30)
    columns = {"start": start, "stop": start + length, "length": length, "y": rng.normal(size=30)}
    fit = fit_one(columns, "y ~ start + stop + length")
    assert np.isnan(fit.params).tolist() == [False, False, False, True]


def test_saturated(fit_one):
    fit = fit_one({"x": [2, 5], "y": [1, 7]}, "y ~ x")
    row = only_row(fit.statistics())
    assert (row["status"], row["r2"], row["adj_r2"], row["rse"]) == ("saturated", 1, None, None)
    assert_allclose(fit.params, [-3, 2], rtol=1e-14)
    assert np.isnan([*fit.bse, *fit.pvalues]).all()


@pytest.mark.parametrize(("y", "n"), [([1.0, None], 1), ([NAN, None], 0)])
def test_too_few_rows(y, n, fit_one):
    fit = fit_one({"x": [2, 5], "y": y}, "y ~ x")
    row = only_row(fit.statistics())
    assert (row["status"], row["n"], row["n_dropped"]) == ("too_few_rows", n, 2 - n)
    assert np.isnan(fit.params).all()


def test_a_column_of_zeros_needs_no_row(fit_one):
    fit = fit_one({"z": [0, 0], "x": [2, 5], "y": [1, 7]}, "y ~ z + x")
    assert_allclose(fit.params, [-3, NAN, 2], rtol=1e-14)


@pytest.mark.parametrize("constant", [7, 0.1])
def test_a_constant_target(constant, fit_one):
    fit = fit_one({"x": B_X, "y": [constant] * 4}, "y ~ x")
    assert_array_equal(fit.params, [constant, 0])
    row = only_row(fit.statistics())
    assert (row["status"], row["r2"], row["f"], row["tss"]) == ("ok", None, None, 0)
    assert fit.coefficients()["t"].to_pylist() == [None, None]


def test_weighted_r2_is_centred_on_the_weighted_mean(fit_one):
    fit = fit_one({"x": B_X, "y": np.add(B_Y, 100), "w": [1, 1, 1, 9]}, "y ~ x", weights="w")
    assert fit.rsquared == pytest.approx(0.826446, abs=5e-7)


def test_a_zero_weight_adds_no_degree_of_freedom(fit_one):
    columns = {"x": [*B_X, 5], "y": [*B_Y, 100], "w": [1, 1, 1, 1, 0]}
    assert_is_b(fit_one(columns, "y ~ x", weights="w"), n_dropped=1)


def test_a_light_first_row_far_from_the_rest(fit_one):
    columns = {
        "x": [1e13, 1.1, 2.2, 3.3, 4.4],
        "y": [3e13, 1.1, 3.3, 2.2, 4.4],
        "w": [1e-28, 1, 1, 1, 1],
    }
    exact = least_squares(*columns.values())
    fit = fit_one(columns, "y ~ x", weights="w")
    assert_allclose([fit.params, fit.bse], [exact.params, exact.bse], rtol=1e-12)


@pytest.mark.parametrize("weight", [-1, -np.inf, Decimal("-0.5")])
def test_a_negative_weight_names_its_column(weight):
    weights = [type(weight)(1)] * 3 + [weight]
    with pytest.raises(fastols.ColumnError, match=r"'days'.*row 3.*negative"):
        fastols.ols({"x": B_X, "y": B_Y, "days": weights}, "y ~ x", weights="days")


@pytest.mark.parametrize("name", ["term", "target", "n", "t", "status", "x"])
def test_a_key_named_like_an_output_column_is_renamed(name):
    fit = fastols.ols({name: [0] * 4, "x": B_X, "y": B_Y}, "y ~ x", by=name)
    for table in (fit.keys, fit.coefficients(), fit.coefficients(wide=True), fit.statistics()):
        names = table.column_names
        assert len(set(names)) == len(names)
        assert names[0] == (f"{name}_key" if name in names[1:] else name)
    assert name in fit.summary()
