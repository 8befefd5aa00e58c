"""Predictions and diagnostics: a row for each input row, in input order."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastols
from tests.naive.influence import influence
from tests.samples import B_X, B_Y, grouped, in_batches, matrix, mixed, oracle, predictors, shuffled

FRAME = mixed(240)
DIAGNOSTICS = (
    "fitted residual leverage std_residual student_residual cooks_distance dffits "
    "loo_residual outlier high_leverage"
)


def is_known(table):
    return table.column(0).is_valid().to_pylist()


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("n_predictors", [1, 2, 3, 6, 7, 13, 42])
def test_diagnostics_equal_leaving_each_row_out(n_predictors, intercept, weights):
    table = shuffled(grouped([n_predictors + 6, 60, 270], n_predictors))
    fit = fastols.ols(
        table, y="y", x=predictors(table), by="g", weights=weights, intercept=intercept
    )
    found, dfbetas = fit.diagnostics(), fit.diagnostics("dfbetas")
    assert found.column_names == DIAGNOSTICS.split()
    assert dfbetas.column_names == [f"dfbetas_{term}" for term in fit.terms]
    for group in range(3):
        is_own = pa.array(table["g"].to_numpy() == group)
        rows, own = table.filter(is_own), found.filter(is_own)
        x = np.column_stack([np.ones((len(rows), int(intercept))), matrix(rows, predictors(table))])
        expected = influence(
            x, rows["y"].to_numpy(), rows["w"].to_numpy() if weights else np.ones(len(rows))
        )
        assert_allclose(
            matrix(dfbetas.filter(is_own), dfbetas.column_names),
            expected.pop("dfbetas"),
            rtol=1e-6,
            atol=1e-8,
        )
        for name, values in expected.items():
            assert_allclose(own[name], values, rtol=1e-7, atol=1e-9, err_msg=name)
        assert_array_equal(own["outlier"], abs(expected["student_residual"]) > 3)
        assert_array_equal(own["high_leverage"], expected["leverage"] > 2 * x.shape[1] / len(x))
        assert_allclose(fit[group].diagnostics()["dffits"], own["dffits"], rtol=1e-12)


def test_known_weighted_leverage():
    fit = fastols.ols({"x": B_X, "y": B_Y, "w": B_X}, "y ~ x", weights="w")
    assert_allclose(fit.diagnostics()["leverage"], [0.5, 0.4, 0.3, 0.8], rtol=1e-13)


def test_a_counted_row_has_the_diagnostics_of_one_of_its_copies():
    frame = FRAME.assign(w=FRAME["k"])
    counted = (
        fastols.ols(frame, "y ~ x", weights="w", weight_kind="frequency").diagnostics().to_pandas()
    )
    repeated = (
        fastols.ols(frame.loc[frame.index.repeat(frame["w"])], "y ~ x").diagnostics().to_pandas()
    )
    pd.testing.assert_frame_equal(
        counted.loc[frame.index.repeat(frame["w"])].reset_index(drop=True), repeated, rtol=1e-9
    )


def test_rows_that_no_model_used_are_null():
    data = {
        "g": [1, 0, 0, 0, 2, 0, 0, 0, 2, 2],
        "x": [1, 1, None, 2, 1, 3, 9, 4, 2, np.inf],
        "y": [1, 1, 9, 3, 1, 2, None, 4, 2, 3],
    }
    table = fastols.ols(data, "y ~ x", by="g").diagnostics()
    for column in table.columns:
        assert np.flatnonzero(column.is_valid()).tolist() == [1, 3, 5, 7]
    assert_allclose(table["residual"].drop_null(), [-0.3, 0.9, -0.9, 0.3])


def test_what_rounding_would_decide_is_null_or_infinite():
    lone = (
        fastols.ols(FRAME.assign(alone=FRAME.index == 0), "y ~ x + alone")
        .diagnostics()
        .to_pylist()[0]
    )
    assert (
        lone["leverage"],
        lone["student_residual"],
        lone["loo_residual"],
        lone["high_leverage"],
    ) == (1, None, None, True)
    spoilt = fastols.ols(x=np.arange(9), y=np.r_[:8, 50]).diagnostics().to_pylist()[8]
    assert (spoilt["student_residual"], spoilt["outlier"]) == (np.inf, True)
    perfect = fastols.ols(x=B_X, y=B_X).diagnostics()
    assert (perfect["residual"].to_pylist(), perfect["std_residual"].null_count) == ([0] * 4, 4)


def test_a_far_offset_costs_no_digits():
    fit = fastols.ols(x=1.7e9 + np.arange(4), y=B_Y)
    assert_allclose(fit.diagnostics()["leverage"], [0.7, 0.3, 0.3, 0.7], rtol=1e-13)
    assert_allclose(fit.predict([1.7e9 + 4])["prediction"], 4.5, rtol=1e-13)


def test_chosen_columns_and_several_targets():
    fit = fastols.ols(FRAME.assign(w=FRAME["w"].mask(FRAME.index == 2)), "y + w ~ x", by="g")
    table = fit.diagnostics(["outlier", "time", "residual"])
    assert table.column_names == ["time", "y_outlier", "y_residual", "w_outlier", "w_residual"]
    assert (table["y_residual"].null_count, table["w_residual"].null_count) == (0, 1)
    assert fit.predict(FRAME).column_names == ["y_prediction", "w_prediction"]
    assert_allclose(
        fit[1, "w"].diagnostics()["residual"], table["w_residual"].filter(pa.array(FRAME["g"] == 1))
    )
    with pytest.raises(fastols.ColumnError, match="Did you mean 'leverage'"):
        fit.diagnostics("levrage")


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("interval", ["confidence", "prediction"])
def test_predictions_go_to_their_groups_model(interval, weights):
    new = mixed(50, seed=1).drop(columns="y")
    found = (
        fastols.ols(FRAME, "y ~ x + z", by="g", weights=weights)
        .predict(new, interval, level=0.8)
        .to_pandas()
    )
    assert list(found) == ["prediction", "std_error", "lower", "upper"]
    for group, rows in new.groupby("g"):
        fitted = oracle(FRAME[FRAME["g"] == group], "y ~ x + z", weights)
        expected = fitted.get_prediction(
            np.column_stack([np.ones(len(rows)), rows[["x", "z"]]]),
            weights=rows["w"].to_numpy() if weights else None,
        )
        is_new = interval == "prediction"
        columns = [
            expected.predicted_mean,
            expected.se_obs if is_new else expected.se_mean,
            expected.conf_int(is_new, 0.2),
        ]
        assert_allclose(found.loc[rows.index], np.column_stack(columns), rtol=1e-10)


def test_a_weighted_prediction_interval_needs_weights():
    fit = fastols.ols(FRAME, "y ~ x", weights="w")
    assert is_known(fit.predict({"x": [1]}, "confidence")) == [True]
    with pytest.raises(fastols.ColumnError, match="Add the column 'w'"):
        fit.predict({"x": [1]}, "prediction")
    assert fit.predict({"x": [1], "v": [4]}, "prediction", weights="v").equals(
        fit.predict([1], "prediction", weights=[4])
    )


def test_what_the_model_never_saw_is_null():
    fit = fastols.ols(FRAME, "y ~ x + a + C(k)", by="g")
    new = {
        "g": [0.0, 9, None, 0.5, 0, 0, 0, 0, 0, 2],
        "a": pd.Categorical(
            ["q", "q", "q", "q", "new", None, "q", "q", "q", "p"], ["new", "q", "p"]
        ),
        "k": [1.0, 1, 1, 1, 1, 1, 1.5, 1, 1, 2],
        "x": [1, 1, 1, 1, 1, 1, 1, None, np.inf, 1],
    }
    table = fit.predict(new, "prediction")
    assert all(
        column.is_valid().to_pylist() == [True] + [False] * 8 + [True] for column in table.columns
    )
    assert table[:1].equals(fit[0].predict({"a": ["q"], "k": [1], "x": [1]}, "prediction"))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("intercept", [True, False])
def test_an_undetermined_prediction_is_null(dtype, intercept):
    rng = np.random.default_rng(0)

    def obeying(n_rows, spread):
        a, b = rng.normal(5, spread, (2, n_rows)).astype(dtype)
        return np.column_stack(
            [
                a,
                b,
                a + b,
                np.full(n_rows, 0.3, dtype),
                np.full(n_rows, 0.6, dtype),
                np.zeros(n_rows, dtype),
            ]
        )

    x = obeying(300, 1)
    fit = fastols.ols(x=x, y=rng.normal(size=300), intercept=intercept)
    assert all(is_known(fit.predict(np.vstack([x, obeying(300, 100)]))))
    assert not any(is_known(fit.predict(x[:6] + np.eye(6) * 1e-3)))


def test_forms_of_new_rows():
    x, y, g = FRAME[["x", "z"]].to_numpy(), FRAME["y"].to_numpy(), FRAME["g"].to_numpy()
    named, bare = fastols.ols(FRAME, "y ~ x + z"), fastols.ols(x=x, y=y)
    expected = named.diagnostics()["fitted"]
    for table in (
        named.predict(x),
        bare.predict(x=x),
        bare.predict({"x0": x[:, 0], "x1": x[:, 1]}),
        named.predict(in_batches(pa.table(FRAME), 7)),
    ):
        assert_allclose(table["prediction"], expected)
    assert_allclose(bare.predict(x[0])["prediction"], expected[:1])
    by_key, stacked = (
        fastols.ols(x=x, y=y, by=g),
        fastols.ols(x=x.reshape(4, -1, 2), y=y.reshape(4, -1)),
    )
    assert_allclose(by_key.predict(x, by=g)["prediction"], by_key.diagnostics()["fitted"])
    assert_allclose(
        stacked.predict(x.reshape(4, -1, 2))["prediction"], stacked.diagnostics()["fitted"]
    )
    assert_allclose(stacked[2].diagnostics()["fitted"], stacked.diagnostics()["fitted"][120:180])
    columns = fastols.ols(x=x[:, 0], y=np.column_stack([x[:, 1], y]))
    assert_allclose(
        columns["y1"].diagnostics()["fitted"], columns.predict(x[:, 0])["y1_prediction"]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Pass the rows"),
        ({"data": {"x": [1]}}, "no column 'g'"),
        ({"data": {"x": [1], "g": ["0"]}}, "'g' has type string here"),
        ({"data": {"x": ["tall"], "g": [0]}}, "'x' is text"),
        ({"data": FRAME, "interval": "both"}, "must be one of"),
        ({"x": np.ones((3, 2))}, "2 columns, but the model needs 1"),
        ({"x": np.ones((3, 1))}, "takes by="),
    ],
)
def test_faulty_predictions(arguments, message):
    with pytest.raises(fastols.FastOLSError, match=message):
        fastols.ols(FRAME, "y ~ x", by="g").predict(**arguments)


@pytest.mark.usefixtures("_tiny_chunks")
def test_streaming_from_a_file_to_a_file(tmp_path):
    frame = pd.concat([mixed(3000), mixed(3000, 1).sort_values("g")], ignore_index=True)
    for part in range(12):
        frame[part * 500 : part * 500 + 500].to_parquet(tmp_path / f"{part:02}.parquet")
    files = sorted(tmp_path.iterdir())
    fit, in_memory = (fastols.ols(data, "y ~ x + a", by="g") for data in (files, frame))
    assert fit.diagnostics(output=tmp_path / "rows.parquet") is None
    fit.predict(files, output=tmp_path / "predicted.parquet")
    pd.testing.assert_frame_equal(
        pd.read_parquet(tmp_path / "rows.parquet"), in_memory.diagnostics().to_pandas(), rtol=1e-7
    )
    assert_allclose(
        pq.read_table(tmp_path / "predicted.parquet")["prediction"],
        in_memory.diagnostics()["fitted"],
    )
    assert_allclose(fit[1].diagnostics()["leverage"], in_memory[1].diagnostics()["leverage"])
    with pytest.raises(fastols.DataError, match="one of the inputs"):
        fit.diagnostics(output=files[0])


def test_a_second_pass_is_refused_with_the_reason(tmp_path):
    table, path, y = pa.table(FRAME), tmp_path / "data.parquet", FRAME["y"].to_numpy(copy=True)
    pq.write_table(table, path)
    fits = {
        "only once": fastols.ols(in_batches(table, 50), "y ~ x"),
        r"data\.parquet has changed": fastols.ols(path, "y ~ x"),
        "has changed since the fit": fastols.ols(x=FRAME["x"], y=y),
        "not pickled": pickle.loads(pickle.dumps(fastols.ols(table, "y ~ x"))),
    }
    pq.write_table(table[1:], path)
    y[5] += 10
    for reason, fit in fits.items():
        for method in (fit.diagnostics, fit.checks):
            with pytest.raises(fastols.DataError, match=reason):
                method()
        assert "The residuals were not checked" in fit.summary()
        assert is_known(fit.predict([3])) == [True]
    with pytest.raises(fastols.DataError, match="cov='HC1' takes a second pass"):
        fastols.ols(in_batches(table, 50), "y ~ x", cov="HC1")


@pytest.mark.parametrize("interval", ["confidence", "prediction"])
def test_a_robust_variance_of_zero_gives_no_interval(interval):
    rows = {"level": list("aaabbbccc"), "y": [0.1] * 3 + [0.7] * 3 + [1, 4, 2]}
    fit = fastols.ols(rows, "y ~ C(level, Treatment('c'))", cov="HC1")
    table = fit.predict({"level": list("abc")}, interval)
    assert table["prediction"].null_count == 0
    for name in ("std_error", "lower", "upper"):
        assert table[name].is_valid().to_pylist() == [False, False, True]


@pytest.mark.parametrize("edit", ["flipped residual", "swapped targets", "perfect fit"])
def test_one_edit_in_a_large_input_is_noticed(edit):
    x, noise = np.random.default_rng(0).normal(size=(2, 300_000))
    y = 2 * x + (edit != "perfect fit") * noise
    fit = fastols.ols(x=x, y=y)
    if edit == "swapped targets":
        y[[1, 2]] = y[[2, 1]]
    else:
        y[1] -= 2 * fit.diagnostics()["residual"][1].as_py() or 1
    with pytest.raises(fastols.DataError, match="has changed since the fit"):
        fit.diagnostics()
