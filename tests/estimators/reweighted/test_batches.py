"""What reweighted fits share with `ols`: groups, targets, nulls, rank, files, and saving."""

import io
import pickle

import matplotlib
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from pyarrow import csv

import fastols
from fastols.cli import main
from fastols.data import dask
from fastols.fitting.reweighting import cached, estimation
from tests.reweighted_samples import KINDS, fit_kind, outcomes, statuses

matplotlib.use("agg")
FRAME = outcomes(2400, 12)
FRAME.loc[::31, "z"] = None
TERMS = "x + z + a + offset(shift)"
each_kind = pytest.mark.parametrize("kind", KINDS)


def assert_same(fit, expected):
    assert statuses(fit) == statuses(expected)
    assert_allclose([fit.params, fit.bse], [expected.params, expected.bse], rtol=1e-7, atol=1e-9)


def as_file(frame, folder):
    pq.write_table(pa.table(frame), folder / "rows.parquet", row_group_size=300)
    return folder / "rows.parquet"


@each_kind
def test_each_group_is_fitted_as_if_alone(kind):
    fit = fit_kind(kind, FRAME, TERMS, by="g", weights="w")
    for key in (0, 7):
        alone = fit_kind(kind, FRAME[FRAME.g == key], TERMS, weights="w")
        assert_same(fit[key], alone)
        assert_allclose(
            fit[key].diagnostics().to_pandas(), alone.diagnostics().to_pandas(), 1e-6, 1e-8
        )


@pytest.mark.parametrize("way", ["copies", "batches", "passes"])
@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("kind", ["trials", "gamma", "huber"])
def test_groups_that_cross_chunks(kind, is_shuffled, way, tmp_path, monkeypatch, request):
    options = {"by": "g", "weights": "w"} | ({} if kind == "huber" else {"cluster": "firm"})
    expected = fit_kind(kind, FRAME, TERMS, **options)
    request.getfixturevalue("_tiny_chunks")
    if way == "batches":
        monkeypatch.setattr(cached, "COPIED_CELLS", 5000)
    if way == "passes":
        monkeypatch.setattr(estimation, "CACHED_CELLS", 1200)  # half of the groups
    path = as_file(FRAME.sample(frac=1, random_state=0) if is_shuffled else FRAME, tmp_path)
    fit, threaded = (fit_kind(kind, path, TERMS, threads=n, **options) for n in (1, 3))
    assert_same(fit, expected)
    assert np.array_equal([fit.params, fit.bse], [threaded.params, threaded.bse])


@pytest.mark.usefixtures("_either_way")
def test_targets_have_their_own_nulls():
    frame = FRAME.assign(hits=FRAME.hits.where(FRAME.index % 5 > 0))
    options = {"family": "poisson", "by": "g", "cov": "HC1"}
    fit = fastols.glm(frame, "count + hits ~ x + offset(shift)", **options)
    for target in ("count", "hits"):
        alone = fastols.glm(frame, f"{target} ~ x + offset(shift)", **options)
        assert_same(fit[3, target], alone[3])
        assert_allclose(
            fit.diagnostics()[f"{target}_leverage"], alone.diagnostics()["leverage"], 1e-7
        )


@each_kind
def test_the_rules_of_rank_are_those_of_ols(kind):
    frame = FRAME.assign(twice=2 * FRAME.x)
    frame = frame[
        ~((frame.g == 1) & (frame.a == "p")) & ~((frame.g == 2) & (frame.index % 70 > 0))
    ].copy()
    frame.loc[frame.index[frame.g == 3][1], "x"] = np.inf
    frame.loc[frame.g == 4, "x"] = None
    fit = fit_kind(kind, frame, "x + twice + z + a", by="g")
    expected = fastols.ols(frame, "wild ~ x + twice + z + a", by="g")
    assert statuses(fit) == statuses(expected)
    assert np.array_equal(
        np.isnan([fit.params, fit.bse]), np.isnan([expected.params, expected.bse])
    )
    new = FRAME.assign(twice=2 * FRAME.x + (FRAME.index % 9 == 0))
    assert fit.predict(new)[0].is_null() == expected.predict(new)[0].is_null()
    alone = fit_kind(kind, frame[frame.g == 1], "x + z + a")
    assert_allclose(fit[1].diagnostics()["fitted"], alone.diagnostics()["fitted"], rtol=1e-7)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("times", [1e200, 1e-200])
@each_kind
def test_a_column_may_have_any_units(kind, times):
    options = {} if kind == "huber" else {"cov": "HC0"}
    fit = fit_kind(kind, FRAME.assign(x=FRAME.x * times), **options)
    assert_allclose(fit.tvalues, fit_kind(kind, FRAME, **options).tvalues, rtol=1e-7)


@pytest.mark.usefixtures("_tiny_chunks")
def test_times_keep_their_digits():
    ticks = (FRAME.x * 1000).astype(np.int64)
    table = pa.table(
        {"t": pa.array(ticks + 1_700_000_000 * 10**9, pa.timestamp("ns")), "yes": FRAME.yes}
    )
    fit = fastols.glm(table, "yes ~ t", cov="HC0")
    expected = fastols.glm(x=ticks / 1e9, y=FRAME.yes, cov="HC0")
    assert_allclose([fit.params[1], fit.bse[1]], [expected.params[1], expected.bse[1]], rtol=1e-8)


@each_kind
def test_no_rows(kind):
    assert statuses(fit_kind(kind, FRAME[:0], "x")) == ["too_few_rows"]
    fit = fit_kind(kind, FRAME[:0], "x", by="g")
    assert len(fit) == fit.coefficients().num_rows == fit.diagnostics().num_rows == 0
    assert "0 rows used" in fit.summary()


@each_kind
def test_saving(kind, tmp_path):
    fit = fit_kind(kind, FRAME, TERMS, by="g", **({"cluster": "firm"} if kind == "gamma" else {}))
    fit.save(tmp_path / "model.parquet")
    for loaded in (fastols.load(tmp_path / "model.parquet"), pickle.loads(pickle.dumps(fit))):
        assert type(loaded) is type(fit)
        assert loaded.summary() == fit.summary()
        for ask in (
            lambda model: model.coefficients(),
            lambda model: model.statistics(),
            lambda model: model[2].test("a"),
            lambda model: model.contrast("x - z"),
            lambda model: model.predict(FRAME, "confidence"),
            lambda model: model.score(FRAME),
        ):
            assert ask(loaded).equals(ask(fit))
        with pytest.raises(fastols.DataError, match="diagnostics"):
            loaded.diagnostics()


@pytest.mark.parametrize("kind", ["poisson", "huber"])
def test_refusals(kind):
    with pytest.raises(fastols.ArgumentError, match="cannot be updated"):
        fit_kind(kind, FRAME).update(FRAME)
    for options in ({"terms": "x | firm"}, {"absorb": "firm"}):
        with pytest.raises(fastols.FastOLSError, match="absorb"):
            fit_kind(kind, FRAME, **options)
    with pytest.raises(fastols.DataError, match="second pass"):
        fit_kind(kind, pa.table(FRAME).to_reader(), "x")


@pytest.mark.parametrize("function", [fastols.glm, fastols.huber])
def test_changed_rows_are_noticed(function):
    x = FRAME.x.to_numpy().copy()
    fit = function(x=x, y=FRAME.yes.to_numpy())
    x[5] += 1
    with pytest.raises(fastols.DataError, match="changed"):
        fit.diagnostics()


@pytest.mark.parametrize("kind", ["poisson", "huber"])
def test_plots(kind):
    fit = fit_kind(kind, FRAME, by="g")
    assert len(fit.plot().axes) == 1
    assert [axes.get_xlabel() for axes in fit[0].plot().axes][:2] == [
        "Fitted value",
        "Normal quantile",
    ]
    with pytest.raises(fastols.ArgumentError, match="one model"):
        fit.plot("qq")
    matplotlib.pyplot.close("all")


@pytest.mark.parametrize(
    ("kind", "command"),
    [
        ("trials", ["glm", "--trials", "tries"]),
        ("poisson", ["glm", "--family", "poisson"]),
        ("huber", ["huber"]),
    ],
)
def test_commands(kind, command, tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return csv.read_csv(io.BytesIO(result.stdout_bytes))

    path, model = as_file(FRAME, tmp_path), tmp_path / "model.parquet"
    fit = fit_kind(kind, FRAME, by="g")
    fitting = *command, path, f"{KINDS[kind][1]} ~ x + z + a", "--by", "g", "-o", "-"
    assert_allclose(run(*fitting, "--save", model)["std_error"], fit.bse.ravel(), rtol=1e-9)
    assert_allclose(
        run(*fitting, "--table", "diagnostics")["fitted"], fit.diagnostics()["fitted"], 1e-9
    )
    predicted = run("predict", model, path, "--interval", "confidence", "--keep", "g")
    assert_allclose(predicted["upper"], fit.predict(FRAME, "confidence")["upper"], rtol=1e-9)


@pytest.mark.slow
def test_dask(tmp_path, monkeypatch):
    monkeypatch.setattr(dask, "_PARTITION_BYTES", 2**13)
    monkeypatch.setattr(estimation, "CACHED_CELLS", 1200)
    path = as_file(FRAME, tmp_path)
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(
            n_workers=1, threads_per_worker=1, scheduler_kwargs=scheduler, **options
        ) as workers,
        Client(workers, set_as_default=False) as client,
    ):
        for kind, more in (("trials", {"cluster": "firm"}), ("huber", {})):
            fit = fit_kind(kind, path, TERMS, by="g", client=client, **more)
            expected = fit_kind(kind, FRAME, TERMS, by="g", **more)
            assert_same(fit, expected)
            assert_allclose(
                fit.diagnostics()["fitted"], expected.diagnostics()["fitted"], 1e-6, 1e-8
            )
