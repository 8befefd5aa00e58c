"""What a fit with absorbed effects offers: effects, predictions, residuals, files and refusals."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import fastols
from fastols.data.sources import base
from tests.naive.dummies import dummies, panel, regress, ring

FORMULA = "y ~ a + b | year + worker + firm"


def column(table, name):
    return table[name].to_numpy()


def two_targets():
    frames = [panel(seed, n_parts=seed + 1).assign(g=name) for seed, name in enumerate("pq")]
    data = pd.concat(frames).sample(frac=1, random_state=0).reset_index(drop=True)
    return data.assign(z=(data.y**2).mask(data.index % 7 == 0), b=data.b + 1e6)


@pytest.mark.parametrize("effects", ["firm", "firm:year", "firm + worker", "year + worker + firm"])
def test_effects_residuals_and_predictions_add_up(effects):
    data = panel(0, n_parts=2, n_workers=150)
    data.loc[::31, "w"] = 0
    fit = fastols.ols(data, f"y ~ a + offset(b) | {effects}", weights="w")
    expected = regress(data.assign(y=data.y - data.b), ["a"], effects.split(" + "), weights="w")
    rows, table = expected.rows, fit.diagnostics(["worker", "fitted", "residual"])
    assert table["residual"].null_count == len(data) - len(rows)
    assert_allclose(column(table, "residual")[rows.index], expected.residuals, atol=1e-10)
    fitted = data.y[rows.index] - expected.residuals
    assert_allclose(column(table, "fitted")[rows.index], fitted, atol=1e-10)
    assert_allclose(fit.predict(rows.drop(columns="y"))["prediction"], fitted, atol=1e-10)
    estimates = fit.fixed_effects().to_pandas().set_index(["effect", "level"]).estimate
    total = fit.params[0] * rows.a + rows.b
    for effect in effects.split(" + "):
        levels = rows[effect.split(":")].astype(str).agg(":".join, axis=1)
        assert set(estimates[effect].index) == set(levels)
        total += estimates[effect][levels].to_numpy()
    assert_allclose(total, fitted, atol=1e-10)


def test_later_effects_are_measured_from_the_first_level_of_each_part():
    table = fastols.ols(panel(1, n_parts=2), "y ~ a | worker + firm").fixed_effects().to_pandas()
    assert table.columns.tolist() == ["target", "effect", "level", "estimate"]
    assert table[table.estimate == 0][["effect", "level"]].to_numpy().tolist() == [
        ["firm", "0"],
        ["firm", "1"],
    ]


@pytest.mark.parametrize(
    "effects", [["worker", "firm"], ["year", "worker", "firm"], ["worker", "year", "age"]]
)
def test_a_row_is_predicted_only_if_the_dummies_determine_it(effects):
    data, rng = panel(2, n_parts=3, n_workers=60), np.random.default_rng(0)
    data["age"] = data.year + data.worker % 4
    rows = regress(data, "ab", effects).rows
    new = rows.assign(**{name: rng.permutation(rows[name]) for name in effects})
    seen, asked = np.split(dummies(pd.concat([rows, new]), effects), 2)
    is_determined = abs(asked - asked @ np.linalg.pinv(seen) @ seen).max(axis=1) < 1e-8
    fit = fastols.ols(data, f"y ~ a + b | {' + '.join(effects)}")
    found = column(fit.predict(new), "prediction")
    assert 0 < is_determined.sum() < len(new)
    assert (~np.isnan(found) == is_determined).all()
    estimates = np.linalg.lstsq(np.hstack([seen, rows[["a", "b"]]]), rows.y)[0]
    expected = np.hstack([asked, new[["a", "b"]]]) @ estimates
    assert_allclose(found[is_determined], expected[is_determined], atol=1e-9)


def test_unseen_and_null_levels_and_groups_predict_null():
    data = panel(3, n_workers=30).assign(g="p")
    fit = fastols.ols(data, FORMULA, by="g")
    new = data[:5].assign(worker=[0, 999, None, 0.5, 0], g=[*"ppppq"])
    assert np.isnan(column(fit.predict(new), "prediction")).tolist() == [False] + [True] * 4
    assert len(fit.predict(data[:0])) == 0
    with pytest.raises(fastols.ColumnError, match="'firm'"):
        fit.predict(data.drop(columns="firm"))


def test_a_row_that_changes_a_spanned_term_predicts_null():
    data = panel(4, n_workers=30)
    data = data.assign(school=np.sqrt(data.worker), age=data.a + data.worker / 3)
    fit = fastols.ols(data, "y ~ school + a + age | worker + firm")
    plain = fastols.ols(data, "y ~ a | worker + firm")
    later = data.assign(a=data.a + 1, age=data.age + 1)
    assert_allclose(fit.predict(later)["prediction"], plain.predict(later)["prediction"])
    for name in ("school", "age"):
        changed = data.assign(**{name: data[name] + 1e-3})
        assert fit.predict(changed)["prediction"].null_count == len(data)


def test_light_rows_are_predicted_among_heavy_ones():
    data = ring(0, n_firms=3000, n_workers=6000).assign(w=lambda frame: frame.w**2)
    fit = fastols.ols(data, FORMULA, weights="w")
    assert fit.predict(data)["prediction"].null_count == fit.diagnostics()["fitted"].null_count


def test_scores_and_averages_use_the_effects():
    data = panel(0, n_firms=5)
    fit = fastols.ols(data, "y ~ a + b | firm", by="year")
    assert_allclose(fit.score(data)["r2"], fit.rsquared)
    assert_allclose(fit.average().params, fit.params.mean(axis=0))


@pytest.mark.parametrize(
    "options", [{"cov": "HC0"}, {"cov": "HAC"}, {"cov": "HAC", "unit": "worker"}]
)
def test_robust_errors_are_those_of_the_dummies(options):
    data = ring(0, n_firms=10, n_workers=30, n_years=8).sample(frac=0.9, random_state=0)
    options = options | ({"lags": 2, "order_by": "year"} if options["cov"] == "HAC" else {})
    full = fastols.ols(data, "y ~ a + b + C(worker) + C(firm)", **options)
    assert_allclose(fastols.ols(data, "y ~ a + b | worker + firm", **options).bse, full.bse[1:3])


def test_tests_are_those_of_the_dummies():
    data = panel(5, n_workers=30)
    fit = fastols.ols(data, "y ~ a + b | worker + firm", weights="w")
    full = fastols.ols(data, "y ~ C(worker) + C(firm) + a + b", weights="w")
    for ask in (
        lambda model: model.test("a = 1, b = -2"),
        lambda model: model.contrast("a + b"),
        lambda model: model.anova(2)[-2:],
        lambda model: model.statistics().select(["rss", "tss", "adj_r2", "log_lik", "aic", "bic"]),
    ):
        pd.testing.assert_frame_equal(ask(fit).to_pandas(), ask(full).to_pandas(), rtol=1e-9)
    assert_allclose(fit.covariance(), full.covariance()[-2:, -2:])


@pytest.mark.parametrize("way", ["file", "pickle"])
def test_a_stored_fit_and_its_groups_work_as_before(way, tmp_path):
    data = two_targets()
    fit = fastols.ols(data, "y + " + FORMULA.replace("y ~", "z ~"), by="g", cluster="firm")

    def stored(model):
        model.save(tmp_path / "fit.parquet")
        loaded = fastols.load(tmp_path / "fit.parquet")
        return loaded if way == "file" else pickle.loads(pickle.dumps(model))

    loaded = stored(fit)
    for method in ("coefficients", "statistics", "fixed_effects"):
        assert getattr(loaded, method)().equals(getattr(fit, method)())
    assert loaded.summary() == fit.summary()
    assert loaded.predict(data).equals(fit.predict(data))
    rows = data[data.g == "q"].drop(columns="g")
    alone = fastols.ols(rows, FORMULA.replace("y ~", "z ~"))
    for one in (loaded["q", "z"], stored(fit["q", "z"]), fit["q"]["q", "z"]):
        assert_allclose(one.predict(rows)["prediction"], alone.predict(rows)["prediction"])
        assert_allclose(one.fixed_effects()["estimate"], alone.fixed_effects()["estimate"])
    found = fit["q", "z"].diagnostics()["residual"]
    assert_allclose(found, alone.diagnostics()["residual"], atol=1e-7)
    with pytest.raises(fastols.DataError, match="second pass"):
        loaded.diagnostics()


def assert_same_fit(fit, expected, data):
    assert_allclose([fit.params, fit.bse], [expected.params, expected.bse], rtol=1e-9)
    pd.testing.assert_frame_equal(fit.statistics().to_pandas(), expected.statistics().to_pandas())
    for ask in (lambda model: model.predict(data), lambda model: model.diagnostics()):
        pd.testing.assert_frame_equal(ask(fit).to_pandas(), ask(expected).to_pandas(), atol=1e-7)


@pytest.mark.parametrize("by", [None, "g"])
@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_files_in_many_blocks_give_the_fit_in_memory(by, suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(base, "_BLOCK_BYTES", 2**12)
    data = two_targets().assign(worker=lambda frame: "w" + frame.worker.astype(str))
    for first in range(0, len(data), 100):
        write = getattr(data[first : first + 100], f"to_{suffix}")
        write(tmp_path / f"{first:04}.{suffix}", index=False)
    options = {"by": by, "weights": "w", "cluster": "industry"}
    formula = "y + z ~ a + b | worker + firm:g"
    fit, expected = (fastols.ols(rows, formula, **options) for rows in (tmp_path, data))
    assert_same_fit(fit, expected, tmp_path)


@pytest.mark.slow
def test_a_file_needs_memory_for_its_levels_and_not_its_rows(tmp_path):
    table, peaks = pa.table(panel(6, n_rows=500_000, n_workers=300)), []
    for n_copies in (4, 12):
        pq.write_table(pa.concat_tables([table] * n_copies), path := tmp_path / "rows.parquet")
        pool = pa.proxy_memory_pool(default := pa.default_memory_pool())
        POOLS.append(pool)
        pa.set_memory_pool(pool)
        tracemalloc.start()
        try:
            fastols.ols(path, FORMULA, cluster="worker", threads=1)
            peaks.append(pool.max_memory() + tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
            pa.set_memory_pool(default)
    assert peaks[1] < 1.3 * peaks[0]


POOLS = []  # a pool must outlive its buffers


@pytest.mark.slow
def test_dask_gives_the_local_fit(tmp_path):
    distributed = pytest.importorskip("distributed")
    pq.write_table(pa.table(two_targets()), path := tmp_path / "rows.parquet", row_group_size=100)
    with distributed.Client(processes=False, n_workers=2, dashboard_address=None) as client:
        for formula, by in [("y ~ a + b | worker", None), ("y + z ~ a + b | worker + firm", "g")]:
            fit = fastols.ols(path, formula, by=by, cluster="firm", client=client)
            assert_same_fit(fit, fastols.ols(path, formula, by=by, cluster="firm"), path)


def test_rows_that_have_changed_are_refused():
    data = {name: values.to_numpy().copy() for name, values in panel(7).items()}
    fit = fastols.ols(data, FORMULA)
    data["y"][:50] += 1
    with pytest.raises(fastols.DataError, match="changed"):
        fit.diagnostics()


def test_the_summary_names_the_effects_and_the_singletons():
    data = panel(8, n_workers=200)
    fit, expected = fastols.ols(data, FORMULA), regress(data, "ab", ["year", "worker", "firm"])
    summary = fit.summary()
    assert summary.splitlines()[0] == FORMULA
    assert FORMULA in repr(fit)
    assert f"{expected.n_singletons} dropped as singletons" in summary
    assert f"worker ({expected.rows.worker.nunique()} levels)" in summary
    assert f"within {expected.r2_within:.3}"[:-1] in summary


@pytest.mark.parametrize(
    ("ask", "reason"),
    [
        (lambda fit, data: fit.update(data), "change the absorbed effects"),
        (lambda fit, data: fit.pool(), "intercept"),
        (lambda fit, data: fit.predict(x=data[["a", "b"]].to_numpy()), "absorbed levels"),
        (lambda fit, data: fit.checks(), "leverage"),
        (lambda fit, data: fit.diagnostics("leverage"), "leverage"),
        (lambda fit, data: fit.diagnostics("residuals"), "'residual'"),
        (lambda fit, data: fit.predict(data, interval="confidence"), "errors of the effects"),
        (lambda fit, data: fastols.merge([fit, fit]), "merged"),
        (lambda fit, data: fastols.ols(data, FORMULA, cov="HC3"), "leverage"),
        (lambda fit, data: fastols.ols(pa.table(data).to_reader(), FORMULA), "only once"),
    ],
)
def test_what_is_not_defined_is_refused_with_the_reason(ask, reason):
    data = panel(9)
    with pytest.raises(fastols.FastOLSError, match=reason):
        ask(fastols.ols(data, FORMULA), data)
