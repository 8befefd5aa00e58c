"""Absorbed effects against the regression on dummies, and against pyfixest."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.sparse.linalg import splu

import fastols
from fastols.engine.panels import solving
from tests.naive.dummies import panel, regress, ring, without_singletons

EFFECTS = [
    ["worker"],
    ["firm:year"],
    ["year", "worker"],
    ["worker", "firm"],
    ["industry", "firm"],
    ["worker", "firm", "industry"],
    ["worker", "year", "firm"],
]


def fit_of(data, effects, terms="a + b", **options):
    return fastols.ols(data, f"y ~ {terms} | {' + '.join(effects)}", **options)


def row_of(fit):
    (row,) = fit.statistics().to_pylist()
    return row


def assert_agrees(fit, expected, rtol=1e-10):
    assert_allclose(fit.params, expected.params, rtol=rtol)
    assert_allclose(fit.bse, expected.bse, rtol=rtol)
    row = row_of(fit)
    for name in ("df_absorbed", "df_resid", "n_dropped", "n_singletons", "r2", "r2_within"):
        assert row[name] == pytest.approx(getattr(expected, name), rel=rtol), name
    assert (row["status"], row["n"]) == ("ok", len(expected.rows))


@pytest.mark.parametrize("effects", EFFECTS, ids="+".join)
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("n_parts", [1, 3])
def test_a_fit_is_the_regression_on_dummies(effects, weights, n_parts):
    data = panel(n_parts, n_parts=n_parts, n_workers=150).astype({"firm": float})
    data.loc[::37, "a"] = data.loc[::41, "y"] = data.loc[::53, "firm"] = np.nan
    data.loc[::29, "w"] = 0
    fit = fit_of(data, effects, weights=weights)
    assert fit.terms == ["a", "b"]
    assert_agrees(fit, regress(data, ["a", "b"], effects, weights=weights))


@pytest.mark.parametrize("effects", [["worker", "firm"], ["worker", "year", "firm"]], ids="+".join)
@pytest.mark.parametrize("weights", [None, "w"])
def test_badly_connected_levels_keep_nine_digits(effects, weights):
    data = ring(0)
    fit, expected = (
        fit_of(data, effects, weights=weights),
        regress(data, "ab", effects, "y", weights),
    )
    assert_agrees(fit, expected)
    residuals = fit.diagnostics()["residual"].to_numpy()[expected.rows.index]
    assert_allclose(residuals, expected.residuals, atol=1e-8)


def test_the_lesser_effects_may_be_the_badly_connected_ones():
    data = ring(1, n_firms=70, n_workers=100, n_years=8)
    data["batch"] = np.random.default_rng(0).integers(130, size=len(data))
    effects = ["batch", "worker", "firm"]
    assert_allclose(fit_of(data, effects).params, regress(data, "ab", effects).params, rtol=1e-10)


@pytest.mark.slow
def test_a_long_ring_agrees_with_a_sparse_factorisation():
    data = ring(2, n_firms=20_000, reach=3, n_workers=100_000)
    data = without_singletons(data, ["worker", "firm"])
    codes = [pd.factorize(data[name])[0] for name in ("worker", "firm", "year")]
    blocks = [sparse.eye_array(column.max() + 1, format="csr")[column] for column in codes]
    root = np.sqrt(data[["w"]].to_numpy())
    matrix = sparse.hstack([blocks[0], blocks[1][:, 1:], blocks[2][:, 1:]]).multiply(root).tocsr()
    factor = splu((matrix.T @ matrix).tocsc(), permc_spec="NATURAL", diag_pivot_thresh=0)
    left = data[["a", "b", "y"]].to_numpy() * root
    for _ in range(3):
        left -= matrix @ factor.solve(matrix.T @ left)
    fit = fit_of(data, ["worker", "firm", "year"], weights="w")
    assert_allclose(fit.params, np.linalg.lstsq(left[:, :2], left[:, 2])[0], rtol=1e-11)


def test_a_solve_that_stops_short_has_a_status_and_no_estimates(monkeypatch):
    monkeypatch.setattr(solving, "MOST_STEPS", 1)
    balanced = ring(0).assign(firm=lambda frame: frame.year, w=1.0)
    data = pd.concat([ring(0).assign(g=0), balanced.assign(g=1)])
    fit = fit_of(data, ["worker", "firm"], by="g", cluster="worker")
    assert fit.statistics()["status"].to_pylist() == ["not_converged", "ok"]
    assert np.isnan([fit.params[0], fit.bse[0]]).all()
    assert fit[0].fixed_effects()["estimate"].null_count == len(fit[0].fixed_effects())
    assert fit.predict(data)["prediction"].null_count == len(balanced)
    assert "not_converged" in fit.summary()


def test_singletons_go_until_none_is_left():
    chain = pd.DataFrame({"worker": [1000, 1000, 1001, 1001], "firm": [0, 100, 100, 101]})
    data = panel(0, n_workers=40)
    longer = pd.concat([data, chain.assign(a=1e30, b=np.inf, y=3.0)], ignore_index=True)
    fit, plain = fit_of(longer, ["worker", "firm"]), fit_of(data, ["worker", "firm"])
    assert row_of(fit)["n_singletons"] == row_of(plain)["n_singletons"] + 4
    assert_allclose([fit.params, fit.bse], [plain.params, plain.bse], rtol=1e-12)


@pytest.mark.parametrize("options", [{}, {"cov": "HC1"}, {"cluster": "firm"}], ids=str)
def test_frequency_weights_repeat_rows(options):
    data = panel(2, n_workers=200).assign(w=lambda frame: frame.w.astype(int))
    effects = ["worker", "firm"]
    fit = fit_of(data, effects, weights="w", weight_kind="frequency", **options)
    repeated = fit_of(data.loc[data.index.repeat(data.w)], effects, **options)
    assert_allclose([fit.params, fit.bse], [repeated.params, repeated.bse], rtol=1e-10)
    assert row_of(fit)["n_singletons"] == row_of(repeated)["n_singletons"] > 0


@pytest.mark.parametrize("seed", range(20))
def test_the_degrees_of_freedom_of_many_effects_are_never_too_many(seed):
    data = panel(seed, n_rows=60, n_workers=12, n_firms=4, n_parts=1 + seed % 3)
    data["cohort"] = data.year - data.worker % 4
    effects = ["worker", "firm", "year", "cohort"]
    fit, expected = fit_of(data, effects), regress(data, "ab", effects)
    assert_allclose(fit.params, expected.params, rtol=1e-9)
    assert 0 <= expected.df_resid - row_of(fit)["df_resid"] <= 3


@pytest.mark.parametrize("scale", [1e-200, 1e-9, 1, 1e12, 1e200])
@pytest.mark.parametrize("data", [panel(3), ring(3)], ids=["mixed", "ring"])
def test_a_term_that_the_effects_span_is_null(data, scale):
    effects = ["worker", "firm"]
    spanned = np.sqrt(data.worker + 2.0) + np.log1p(data.firm) + 1e3
    data = data.assign(s=spanned * scale, t=(data.a / 3 + spanned) * scale, c=0.1 * scale)
    fit = fit_of(data, effects, "s + a + c + t + b", weights="w", cluster="worker")
    plain = fit_of(data, effects, weights="w", cluster="worker")
    assert (row_of(fit)["status"], row_of(fit)["rank"]) == ("rank_deficient", 2)
    assert np.isnan(fit.params[[0, 2, 3]]).all()
    assert_allclose([fit.params[[1, 4]], fit.bse[[1, 4]]], [plain.params, plain.bse], rtol=1e-9)


def test_a_term_that_is_spanned_but_for_its_type_is_null():
    data = panel(4)
    data["s"] = (np.sqrt(data.worker + 2.0) + np.log1p(data.firm)).astype(np.float32)
    assert np.isnan(fit_of(data, ["worker", "firm"], "a + s").params).tolist() == [False, True]


def test_rows_enough_for_many_tasks_match_the_dummies():
    year = np.arange(900_000) % 3
    a, y = np.random.default_rng(0).normal(size=(2, len(year))) + year
    expected = np.linalg.lstsq(np.column_stack([a, np.eye(3)[year]]), y)[0][:1]
    assert_allclose(
        fit_of({"year": year, "a": a, "y": y}, ["year"], "a").params, expected, rtol=1e-8
    )


def test_a_term_that_is_constant_in_long_levels_is_null():
    year = np.arange(600_000) % 3
    a, y = np.random.default_rng(0).normal(size=(2, len(year)))
    fit = fit_of({"year": year, "a": a, "s": 0.1 * year + 0.7, "y": y}, ["year"], "a + s")
    assert np.isnan(fit.params).tolist() == [False, True]


@pytest.mark.parametrize("effects", [["worker"], ["worker", "firm", "year"]], ids="+".join)
def test_offsets_and_scales_cost_no_digits(effects):
    data = panel(5).assign(a=lambda frame: np.round(10 * frame.a))
    plain = fit_of(data, effects, cluster="firm")
    far = [data.a + 1.7e9, data.a + 1e9 * data.worker, data.a.astype(np.int64) + 2**60]
    for a, scale in [*((column, 1) for column in far), (data.a * 1e200, 1e200)]:
        fit = fit_of(data.assign(a=a), effects, cluster="firm")
        found = np.array([fit.params, fit.bse]) * [scale, 1]
        assert_allclose(found, [plain.params, plain.bse], rtol=1e-10)


@pytest.mark.parametrize("slope", [0, 2])
def test_a_perfect_fit_has_no_tests(slope, tmp_path):
    data = panel(6).assign(y=lambda rows: slope * rows.a + np.sqrt(rows.worker) - rows.firm / 7)
    data.to_parquet(path := tmp_path / "rows.parquet")
    fit = fit_of(path, ["worker", "firm"], cluster="firm")
    assert_allclose(fit.params, [slope, 0], atol=1e-10)
    assert fit.bse.tolist() == [0, 0]
    assert np.isnan(fit.pvalues).all()
    assert fit.rsquared == 1
    assert np.nanmax(abs(fit.diagnostics()["residual"].to_numpy())) < 1e-10


def test_few_rows_have_their_statuses():
    data = {
        "g": [0] * 2 + [1] * 4 + [2] * 2 + [3],
        "firm": [0, 1, 0, 0, 1, 1, 0, 0, None],
        "a": [1, 2, 1, 2, 4, 3, 1, 2, 1],
        "b": [1, 2, 1, 5, 4, 9, 1, 3, 1],
        "y": [1, 2, 3, 5, 8, 1, 2, 7, 1],
    }
    fit = fit_of(data, ["firm"], by="g")
    statuses = fit.statistics()["status"].to_pylist()
    assert statuses == ["too_few_rows", "saturated", "too_few_rows", "too_few_rows"]
    assert np.isnan(fit.params).any(axis=1).tolist() == [True, False, True, True]
    assert np.isnan(fit.bse).all()


@pytest.mark.parametrize("by", [None, "year"])
def test_no_rows_give_no_estimates(by, tmp_path):
    fit = fit_of(panel(0)[:0], ["worker", "firm"], by=by, cluster="industry")
    assert fit.statistics()["status"].to_pylist() == ([] if by else ["too_few_rows"])
    fit.save(tmp_path / "fit.parquet")
    for model in (fit, fastols.load(tmp_path / "fit.parquet")):
        assert len(model.fixed_effects()) == 0
        assert model.predict(panel(0))["prediction"].null_count == 400


@pytest.mark.parametrize("effects", [["worker"], ["worker", "firm", "year"]], ids="+".join)
def test_each_group_and_target_is_fitted_as_if_alone(effects):
    frames = [panel(seed, n_parts=seed + 1).assign(g=name) for seed, name in enumerate("pqr")]
    data = pd.concat(frames).sample(frac=1, random_state=0).reset_index(drop=True)
    for z in (data.y**2, (data.y**2).mask(data.index % 7 == 0)):
        data["z"] = z
        fit = fastols.ols(data, y=["y", "z"], x=["a", "b"], absorb=effects, by="g", weights="w")
        for name, target in fit:
            rows = data[data.g == name]
            assert_agrees(fit[name, target], regress(rows, "ab", effects, target, "w"))


@pytest.mark.parametrize(
    ("column", "value", "status"),
    [
        ("a", np.inf, "non_finite"),
        ("y", -np.inf, "non_finite"),
        ("w", np.inf, "non_finite"),
        ("a", np.nan, "too_few_rows"),
        ("a", 1e300, "rank_deficient"),
    ],
)
def test_a_bad_group_touches_no_other(column, value, status):
    data = pd.concat([panel(seed).assign(g=seed) for seed in range(3)], ignore_index=True)
    options = {"by": "g", "weights": "w", "cluster": "firm"}
    good = fit_of(data, ["worker", "firm"], **options)
    data.loc[(data.g == 0) & ((data.year == 0) | (status != "non_finite")), column] = value
    fit = fit_of(data, ["worker", "firm"], **options)
    assert fit.statistics()["status"].to_pylist() == [status, "ok", "ok"]
    assert_array_equal(fit.params[1:], good.params[1:])
    assert_allclose(fit.bse[1:], good.bse[1:], rtol=1e-13)


@pytest.mark.parametrize(
    "convert",
    [
        lambda codes: pa.array([f"w{code}" for code in codes]),
        lambda codes: pa.array([f"w{code}" for code in codes]).dictionary_encode(),
        lambda codes: pa.array([f"w{code}" for code in codes], pa.string_view()),
        lambda codes: pa.array(codes * 10**15 - 7),
        lambda codes: pa.array(codes / 8),
        lambda codes: pa.array(codes.astype("datetime64[D]")),
        lambda codes: pa.array(codes.astype("datetime64[s]")),
        lambda codes: pa.array([{"a": code % 7, "b": code // 7} for code in codes.tolist()]),
    ],
)
def test_keys_of_any_type_name_levels(convert, tmp_path):
    data = panel(7)
    table = pa.table(data).set_column(0, "worker", convert(data.worker.to_numpy()))
    fit, plain = fit_of(table, ["worker", "firm"]), fit_of(data, ["worker", "firm"])
    assert_allclose([fit.params, fit.bse], [plain.params, plain.bse], rtol=1e-11)
    fit.save(tmp_path / "fit.parquet")
    loaded = fastols.load(tmp_path / "fit.parquet")
    assert loaded.fixed_effects().equals(fit.fixed_effects())
    assert_allclose(loaded.predict(table)["prediction"], plain.predict(data)["prediction"])


def test_many_columns_and_a_factor_beside_the_effects():
    data = panel(8, n_years=20)
    data.loc[len(data)] = data.loc[0].to_dict() | {"worker": 1000, "year": -1}  # a singleton
    fit = fit_of(data, ["worker", "firm"], "a + C(year)")
    years = {f"y{year}": (data.year == year) * 1.0 for year in range(1, 20)}
    assert_agrees(fit, regress(data.assign(**years), ["a", *years], ["worker", "firm"]), 1e-9)


def test_any_number_of_threads_gives_the_same_bits():
    data = panel(9, n_rows=300_000, n_workers=20_000, n_firms=500)
    fits = [fit_of(data, ["worker", "firm", "year"], cluster="firm", threads=n) for n in (1, 3)]
    assert fits[0].coefficients().equals(fits[1].coefficients())


@pytest.mark.slow
@pytest.mark.parametrize("cluster", ["worker", "industry", "year", ["worker", "year"], None])
def test_robust_errors_follow_pyfixest(cluster):
    pyfixest = pytest.importorskip("pyfixest")
    data = panel(10, n_rows=1500, n_workers=400, n_firms=40, n_years=12)
    data["industry"] = data.firm % 10
    options = {"cluster": cluster} if cluster else {"cov": "HC1"}
    vcov = {"CRV1": "+".join(np.atleast_1d(cluster))} if cluster else "hetero"
    for effects in (["worker"], ["worker", "year"], ["worker", "firm", "year"]):
        fit = fit_of(data, effects, weights="w", **options)
        formula = f"y ~ a + b | {' + '.join(effects)}"
        with pytest.warns(UserWarning, match="singleton"):
            expected = pyfixest.feols(formula, data, vcov=vcov, weights="w")
        assert_allclose([fit.params, fit.bse], [expected.coef(), expected.se()], rtol=1e-5)
        assert_allclose(fit.coefficients()["conf_low"], expected.confint().iloc[:, 0], rtol=1e-5)


def test_wages_have_the_published_errors():
    wages = pytest.importorskip("linearmodels.datasets.wage_panel").load()
    formula = "lwage ~ expersq + married + union | nr + year"
    fit = fastols.ols(wages, formula)
    found = [fit.params[2], fit.bse[2], row_of(fit)["r2_within"]]
    assert_allclose(found, [0.08000185, 0.01931031, 0.02156842], atol=1e-8)
    for cluster, error in [("nr", 0.02274310), (["nr", "year"], 0.02334097)]:
        assert fastols.ols(wages, formula, cluster=cluster).bse[2] == pytest.approx(error, abs=1e-8)
