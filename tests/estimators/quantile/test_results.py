"""What `quantile` takes and gives: errors, batches, sources, files, commands and refusals."""

import pickle

import formulaic
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import statsmodels.api as sm
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fastols
from fastols.cli import main
from fastols.engine import buffers, quantiles
from fastols.estimators.quantile import planes
from fastols_kernels.quantile.models import LOSS
from tests.naive.quantiles import kernel_covariance, linear_program
from tests.samples import grouped, in_batches, matrix, mixed, only_row, shuffled, with_columns

FORMULA = "y ~ x0 + x1"
TABLE = with_columns(grouped([41, 1, 300, 3, 2500, 17]), z=np.sin(np.arange(2862)))


def assert_same(fit, expected):
    assert fit.keys.equals(expected.keys)
    assert_allclose(fit.params, expected.params, rtol=1e-14)
    assert_allclose(fit.bse, expected.bse, rtol=1e-9)
    for name in ("n", "n_dropped", "rank", "loss"):
        assert_allclose(fit.statistics()[name], expected.statistics()[name], rtol=1e-12)


def test_engel_has_the_estimates_and_errors_of_r():
    fit = fastols.quantile(sm.datasets.engel.load().data, "foodexp ~ income", q=[0.5, 0.9])
    assert_allclose(fit.params[:, 1], [0.56018055, 0.68629948], atol=1e-8)
    assert_allclose(fit.bse[:, 1], [0.03731704, 0.02796023], atol=1e-8)


def test_weighted_errors_are_those_of_r():
    engel = sm.datasets.engel.load().data.assign(w=1 + np.arange(235) % 4)
    fit = fastols.quantile(engel, "foodexp ~ income", q=[0.02, 0.5, 0.9], weights="w")
    assert_allclose(fit.bse[:, 0], [13.49217583752, 22.66743180642, 19.61865446627], rtol=1e-9)
    assert fit.pvalues[1, 0] == pytest.approx(0.001120862737)


@pytest.mark.parametrize("q", [0.5, 0.03, 0.8])
@pytest.mark.parametrize("n_rows", [23, 700])
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ 0 + x", "y ~ 1", "y ~ a * z + b * x + size"])
def test_errors_and_tests_follow_the_kernel_sandwich(q, n_rows, weights, formula):
    frame = mixed(n_rows)
    fit = fastols.quantile(frame, formula, q=q, weights=weights)
    y, x = formulaic.model_matrix(formula, frame)
    x, shares = x[fit.terms].to_numpy(), frame["w"].to_numpy() if weights else np.ones(n_rows)
    residuals = y.to_numpy()[:, 0] - x @ fit.params
    if stats.iqr(residuals) < 1e-9:
        assert np.isnan(fit.bse).all()
        return
    expected = kernel_covariance(x * shares[:, None], residuals * shares, q)
    errors = np.sqrt(np.diag(expected))
    units = np.outer(errors, errors)
    assert_allclose(fit.covariance() / units, expected / units, atol=1e-9)
    p_values = 2 * stats.t.sf(abs(fit.params / errors), n_rows - x.shape[1])
    assert_allclose(fit.pvalues, p_values, rtol=1e-6, atol=1e-290)
    assert only_row(fit.test(fit.terms[-1]))["f"] == pytest.approx(fit.tvalues[-1] ** 2)
    predicted = fit.predict(frame, interval="confidence")
    assert_allclose(predicted["std_error"], np.sqrt(((x @ expected) * x).sum(axis=1)), rtol=1e-8)


@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ a"])
def test_frequency_weights_are_repeated_rows(formula):
    frame = mixed(60).assign(count=lambda rows: rows["k"] - 1)
    fit = fastols.quantile(frame, formula, q=[0.3, 0.5], weights="count", weight_kind="frequency")
    repeated = frame.loc[frame.index.repeat(frame["count"])]
    expected = fastols.quantile(repeated, formula, q=[0.3, 0.5])
    assert_array_equal(fit.params, expected.params)
    assert_allclose(fit.pvalues, expected.pvalues, rtol=1e-8)
    assert fit.diagnostics()["q0.3_loss"].null_count == (frame["count"] == 0).sum()


def test_rows_that_mostly_lie_on_a_line_have_null_errors():
    x = np.arange(20.0)
    fit = fastols.quantile(x=x, y=np.where(x % 7 == 3, 50, 0.3 + 0.1 * x))
    assert_allclose(fit.params, [0.3, 0.1])
    assert np.isnan(fit.bse).all()
    assert "no width" in fit.summary()


def test_errors_are_computed_once_and_only_when_asked_for(monkeypatch):
    calls, find = [], quantiles.find_covariances
    monkeypatch.setattr(quantiles, "find_covariances", lambda *given: calls.append(find(*given)))
    fit = fastols.quantile(TABLE, FORMULA, by="g")
    fit.statistics(), fit.coefficients(wide=True), fit.predict(TABLE), fit[2].params, repr(fit)
    assert not calls
    fit.coefficients(), fit.covariance(), fit[2].bse
    assert len(calls) == 1


def test_each_model_of_a_batch_is_the_fit_of_its_group_quantile_and_target():
    fit = fastols.quantile(TABLE, "y + z ~ x0 + x1", by="g", q=[0.9, 0.25], weights="w")
    assert fit.keys.column_names == ["g", "q", "target"]
    assert list(fit)[:3] == [(0, 0.25, "y"), (0, 0.25, "z"), (0, 0.9, "y")]
    assert fit.statistics().column_names[3:] == [
        "status",
        "n",
        "n_dropped",
        "rank",
        "iterations",
        "loss",
    ]
    for group, q, target in fit:
        rows = TABLE.filter(TABLE["g"].to_numpy() == group)
        alone = fastols.quantile(rows, f"{target} ~ x0 + x1", q=q, weights="w")
        assert_array_equal(fit[group, q, target].params, alone.params)
        assert_allclose(fit[group, q, target].bse, alone.bse, rtol=1e-10)
        assert fit[group, q, target].diagnostics().equals(alone.diagnostics())
    assert len(fit[2]) == 4


def test_a_list_of_one_quantile_adds_the_key_too():
    assert fastols.quantile(TABLE, FORMULA, q=[0.5]).keys.column_names == ["q", "target"]
    assert fastols.quantile(TABLE, FORMULA, q=np.float64(0.5)).keys.column_names == ["target"]


def test_nulls_infinities_and_aliased_terms_are_treated_as_by_ols():
    frame = mixed(400).assign(g=np.arange(400) % 5, twice=lambda rows: 2 * rows["x"])
    frame.loc[[0, 7], "twice"] = frame.loc[10, "w"] = frame.loc[15, "y"] = np.nan
    frame.loc[20, "w"], frame.loc[1, "x"] = 0, np.inf
    frame.loc[frame["g"] == 2, "y"] = np.nan
    frame.loc[(frame["g"] == 3) & (frame["a"] == "p"), "a"] = "r"
    frame.loc[15, "a"] = "only in a dropped row"
    model = {"formula": "y ~ x + twice + a + z", "by": "g", "weights": "w"}
    fit, ols = fastols.quantile(frame, **model), fastols.ols(frame, **model)
    shared = ["g", "status", "n", "n_dropped", "rank"]
    assert fit.statistics().select(shared).equals(ols.statistics().select(shared))
    assert fit.terms == ols.terms
    assert_array_equal(np.isnan(fit.params), np.isnan(ols.params))
    assert_array_equal(np.isnan(fit.bse), np.isnan(ols.bse))
    assert fit.diagnostics()["fitted"].is_null().equals(ols.diagnostics()["fitted"].is_null())
    for group in (0, 3):
        clean = frame[(frame["g"] == group) & (frame["w"] > 0)].dropna()
        alone = fastols.quantile(clean, "y ~ x + a + z", weights="w")
        assert_allclose(fit.predict(clean)["prediction"], alone.predict(clean)["prediction"])
        assert fit[group].bse[-1] == pytest.approx(alone.bse[-1])


def test_a_long_model_whose_rows_are_mostly_null():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 20_000))
    for used in (slice(-50, None), slice(None, None, 3)):
        sparse = np.full(len(y), np.nan)
        sparse[used] = y[used]
        expected = fastols.quantile(x=x[used], y=y[used])
        assert_array_equal(fastols.quantile(x=x, y=sparse).params, expected.params)


def test_data_with_no_rows_or_no_terms_that_vary():
    assert len(fastols.quantile(TABLE[:0], FORMULA, by="g", q=[0.1, 0.5]).coefficients()) == 0
    assert only_row(fastols.quantile(TABLE[:0], FORMULA).statistics())["status"] == "too_few_rows"
    fit = fastols.quantile({"x": [0, 0], "y": [1, -3]}, "y ~ 0 + x")
    assert only_row(fit.statistics())["loss"] == 2
    assert np.isnan(fit.bse).all()


def test_offsets_and_lags():
    frame = mixed(90).sort_values("time")
    fit = fastols.quantile(frame, "y ~ lag(x) + offset(z)", order_by="time", q=0.4)
    x = np.column_stack([np.ones(89), frame["x"][:-1]])
    y = (frame["y"] - frame["z"]).to_numpy()[1:]
    assert_allclose(fit.params, linear_program(x, y, 0.4))
    assert_allclose(fit.diagnostics()["residual"][1:], y - x @ fit.params, atol=1e-12)


@pytest.mark.usefixtures("_tiny_chunks")
@pytest.mark.parametrize("by", ["g", None])
def test_every_source_order_and_thread_count_gives_the_same_fit(tmp_path, monkeypatch, by):
    monkeypatch.setattr(planes, "_MOST_KEPT_CELLS", 0)
    monkeypatch.setattr(planes, "_TASK_COST", 2**12)
    model = {"formula": "y + z ~ x0 + x1", "by": by, "q": [0.2, 0.5], "weights": "w"}
    expected = fastols.quantile(TABLE, **model, threads=1)
    assert (
        fastols.quantile(TABLE, **model, threads=3).coefficients().equals(expected.coefficients())
    )
    for name, table in {"reversed": TABLE[::-1], "shuffled": shuffled(TABLE)}.items():
        pq.write_table(table, tmp_path / f"{name}.parquet", row_group_size=200)
        for data in (table, tmp_path / f"{name}.parquet", in_batches(table, 100)):
            assert_same(fastols.quantile(data, **model), expected)


def test_data_that_changed_after_the_fit_gives_no_errors():
    x, y = np.random.default_rng(0).normal(size=(2, 50_000))
    fit = fastols.quantile(x=x, y=y)
    y[1] = np.nan
    with pytest.raises(fastols.DataError, match="changed"):
        fit.coefficients()
    with pytest.raises(fastols.DataError, match="changed"):
        fit.diagnostics()


def test_diagnostics_add_up_to_the_loss():
    table = shuffled(TABLE)
    fit = fastols.quantile(table, FORMULA, q=[0.1, 0.7], weights="w")
    rows = fit.diagnostics(["g", "residual", "loss"])
    assert rows["g"].equals(table["g"])
    for q, params, loss in zip([0.1, 0.7], fit.params, fit.statistics()["loss"], strict=True):
        residuals = table["y"] - params[0] - matrix(table, ["x0", "x1"]) @ params[1:]
        assert_allclose(rows[f"q{q}_residual"], residuals, atol=1e-12)
        assert np.sum(rows[f"q{q}_loss"].to_numpy()) == pytest.approx(loss.as_py())
    with pytest.raises(fastols.ColumnError, match="residual"):
        fit.diagnostics("residuals")


@pytest.mark.parametrize("q", [0.3, [0.3, 0.6]])
def test_saved_and_pickled_fits_keep_their_results(tmp_path, q):
    table = with_columns(TABLE, x0=TABLE["x0"].to_numpy() + 1e9)
    fit = fastols.quantile(table, FORMULA, by="g", q=q)
    fit.save(tmp_path / "model.parquet")
    for copy in (fastols.load(tmp_path / "model.parquet"), pickle.loads(pickle.dumps(fit))):
        assert isinstance(copy, fastols.QuantileFit)
        assert copy.coefficients().equals(fit.coefficients())
        assert copy.statistics().equals(fit.statistics())
        assert copy.contrast("x0 - x1").equals(fit.contrast("x0 - x1"))
        assert copy.predict(table, "confidence").equals(fit.predict(table, "confidence"))
        assert copy.score(table).equals(fit.score(table))
        assert copy.summary() == fit.summary()
        assert copy[2].summary() == fit[2].summary()


def test_a_search_that_does_not_end_shows_no_numbers(monkeypatch):
    def give_up(results, _, problems):
        assert np.isnan(results.outcomes[problems.slots, LOSS]).all()

    monkeypatch.setattr(quantiles, "fit_planes", give_up)
    fit = fastols.quantile(TABLE, FORMULA)
    assert only_row(fit.statistics())["status"] == "not_converged"
    assert np.isnan([fit.params, fit.bse]).all()


@pytest.mark.parametrize(
    "q", [0, 1, 50, np.nan, "0.5", None, True, [], [0.5, 2], [0.5, 0.5], 1e-30, [[0.1], [0.2, 0.3]]]
)
def test_a_bad_quantile_is_refused(q):
    with pytest.raises(fastols.ArgumentError, match=r"^q"):
        fastols.quantile(TABLE, FORMULA, q=q)


def test_what_a_quantile_fit_cannot_do_is_refused_with_the_reason():
    fit = fastols.quantile(TABLE, FORMULA)
    with pytest.raises(fastols.ArgumentError, match="old rows"):
        fit.update(TABLE)
    with pytest.raises(fastols.FormulaError, match="dummies"):
        fastols.quantile(TABLE, "y ~ x0 | g")
    with pytest.raises(fastols.ColumnError, match="'q'"):
        fastols.quantile(with_columns(TABLE, q=TABLE["g"]), FORMULA, by="q", q=[0.1, 0.5])
    with pytest.raises(fastols.ColumnError, match="negative"):
        fastols.quantile(TABLE, FORMULA, weights="z")


@pytest.mark.parametrize("by", ["g", None])
def test_a_model_too_large_for_memory_is_refused_with_the_limit(monkeypatch, by):
    for module in (buffers, planes):
        monkeypatch.setattr(module, "usable_memory", lambda: 500_000)
    with pytest.raises(fastols.ArgumentError, match=r"limit .* about 1,7\d\d rows"):
        fastols.quantile(TABLE, FORMULA, by=by)


def test_the_command_fits_saves_and_predicts(tmp_path):
    def run(*arguments):
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    data, model, out = (tmp_path / f"{name}.parquet" for name in ("data", "model", "out"))
    pq.write_table(TABLE, data)
    run(
        "quantile",
        data,
        FORMULA,
        "--by",
        "g",
        "-q",
        "0.1,0.5",
        "--q",
        0.9,
        "--save",
        model,
        "-o",
        out,
    )
    fit = fastols.quantile(TABLE, FORMULA, by="g", q=[0.1, 0.5, 0.9])
    assert pq.read_table(out).equals(fit.coefficients())
    run("predict", model, data, "-o", out)
    assert pq.read_table(out).equals(fit.predict(TABLE))
    run("predict", model, data, "--interval", "confidence", "-o", out)
    assert pq.read_table(out).equals(fit.predict(TABLE, "confidence"))
    run("quantile", data, FORMULA, "--table", "diagnostics", "-o", out)
    assert pq.read_table(out).equals(fastols.quantile(TABLE, FORMULA).diagnostics())
    assert "at q = 0.5" in run("quantile", data, FORMULA).stdout
    assert run("quantile", data, FORMULA, "-q", "half").exit_code == 2
    assert "between 0 and 1" in run("quantile", data, FORMULA, "-q", 50).stderr
    assert run("update", model, data, "--save", model).exit_code == 1


def test_stacks_many_targets_and_other_types_of_column():
    rng = np.random.default_rng(0)
    x, y = rng.integers(-99, 99, (3, 40, 2)), rng.integers(0, 99, (3, 40))
    expected = fastols.quantile(x=x[1] * 1.0, y=y[1] * 1.0, q=0.3)
    columns = {"a": x[1, :, 0].astype(np.int8), "b": x[1, :, 1].astype(np.float32)}
    targets = {f"y{at}": y[at % 3].astype(np.uint16) for at in range(200)}
    for fit in (
        fastols.quantile(x=x, y=y, q=0.3)[1],
        fastols.quantile(pa.table(columns | targets), y=list(targets), x=["a", "b"], q=0.3)["y199"],
    ):
        assert_array_equal(fit.params, expected.params)
        assert_allclose(fit.bse, expected.bse)
        assert_allclose(fit.diagnostics()["loss"], expected.diagnostics()["loss"], atol=1e-12)


def test_the_score_has_the_mean_loss_and_models_can_be_taken():
    fit = fastols.quantile(TABLE, "y + z ~ x0 + x1", by="g", q=[0.1, 0.7]).take([0, 4])
    statistics = fit.statistics()
    assert statistics["g"].to_pylist() == [0] * 4 + [4] * 4
    assert_allclose(fit.score(TABLE)["loss"], np.divide(statistics["loss"], statistics["n"]))
    assert fit.diagnostics()["z_q0.7_loss"].drop_null().length() == 41 + 2500
    assert_array_equal(fit.bse[4:], fit[4].bse)


@pytest.mark.parametrize("weights", [None, "w"])
def test_a_logarithm_is_undone_with_no_correction(weights):
    frame = mixed()
    fit = fastols.quantile(frame, "log(y) ~ x", q=0.8, weights=weights)
    expected = np.exp(fit.predict(frame)["prediction"])
    assert_allclose(fit.predict(frame, scale="response")["prediction"], expected)


def test_nanoseconds_keep_their_digits_in_residuals():
    rng = np.random.default_rng(0)
    ticks = rng.integers(0, 1000, 50)
    rows = {"t": 1_700_000_000_000_000_000 + ticks, "y": ticks + rng.normal(size=50)}
    expected = fastols.quantile(rows | {"t": ticks}, "y ~ t").diagnostics()["residual"]
    assert_allclose(fastols.quantile(rows, "y ~ t").diagnostics()["residual"], expected, atol=1e-11)
