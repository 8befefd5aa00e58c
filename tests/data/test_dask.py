"""Fits on local Dask workers equal local fits."""

import io
import os
import signal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from distributed import Client, LocalCluster, WorkerPlugin
from numpy.testing import assert_allclose
from pyarrow import csv

import fastols
from fastols.cli import main
from fastols.data import dask
from fastols.data.sources.file_source import FileSource
from tests.samples import assert_same_fit, mixed

pytestmark = pytest.mark.slow
FRAME = mixed(6000).assign(many=lambda rows: (rows.time % 150).map("store {:03}".format))
FRAME.loc[::17, "y"] = None
FRAME.loc[5000:, "a"] = "late"
FORMULA = "y ~ poly(x, 2) + z + a"


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            **options,
        ) as workers,
        Client(workers, set_as_default=False) as connected,
    ):
        yield connected


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake")
    for number, first in enumerate(range(0, 6000, 2000)):
        pq.write_table(
            pa.table(FRAME)[first : first + 2000], folder / f"{number}.parquet", row_group_size=300
        )
    return folder


@pytest.fixture
def remotely(client, monkeypatch):
    """Run a call with the client, while this process is unable to read rows."""
    monkeypatch.setattr(dask, "_PARTITION_BYTES", 2**12)
    monkeypatch.setattr(dask, "_FAN_IN", 3)

    def run(call):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(FileSource, "read", lambda *_: pytest.fail("the client read rows"))
            return call(client)

    return run


def assert_close(table, expected):
    assert table.schema == expected.schema
    for column, other in zip(table.columns, expected.columns, strict=True):
        if pa.types.is_floating(column.type):
            assert_allclose(column.to_numpy(), other.to_numpy(), rtol=1e-7, atol=1e-9)
        else:
            assert column.equals(other)


@pytest.mark.parametrize("by", [None, "many", ["size", "g"]], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"weights": "w", "filter": "k > 1"},
        {"cov": "HC3"},
        {"cov": "cluster", "cluster": "firm"},
        {"cov": "HAC", "lags": 2, "order_by": "time"},
    ],
    ids=lambda options: options.get("cov", "filtered"),
)
def test_fits(remotely, lake, by, options):
    fit = remotely(lambda client: fastols.ols(lake, FORMULA, by=by, client=client, **options))
    expected = fastols.ols(lake, FORMULA, by=by, **options)
    assert fit.keys.equals(expected.keys)
    assert_same_fit(fit, expected, 1e-8)


@pytest.mark.parametrize("by", [None, "g"])
@pytest.mark.parametrize(
    "options",
    [{"cov": "cluster", "cluster": "many"}, {"cov": "HAC", "lags": 2, "order_by": "many"}],
    ids=lambda options: options["cov"],
)
def test_clusters_and_periods_of_several_targets(remotely, lake, by, options):
    job = {"formula": "y + log(k - 1) + z ~ x", "by": by, "weights": "w", **options}
    fit = remotely(lambda client: fastols.ols(lake, client=client, **job))
    assert_close(fit.coefficients(), fastols.ols(FRAME, **job).coefficients())
    assert "infinity in log(k - 1)" in remotely(lambda _: fit.summary())


def test_rows_and_checks(remotely, lake, tmp_path):
    local = fastols.ols(lake, FORMULA, by="many")
    fit = remotely(lambda client: fastols.ols(lake, FORMULA, by="many", client=client))
    remotely(
        lambda _: fit.predict(lake, "prediction", keep="time", output=tmp_path / "new.parquet")
    )
    remotely(lambda _: fit.diagnostics(output=tmp_path / "rows.parquet"))
    assert sorted(os.listdir(tmp_path)) == ["new.parquet", "rows.parquet"]
    assert_close(
        pq.read_table(tmp_path / "new.parquet"), local.predict(lake, "prediction", keep="time")
    )
    assert_close(pq.read_table(tmp_path / "rows.parquet"), local.diagnostics())
    assert_close(
        remotely(lambda _: fit["store 007"].diagnostics()), local["store 007"].diagnostics()
    )
    assert_close(remotely(lambda _: fit.checks()), local.checks())
    assert_close(remotely(lambda client: local.predict(lake, client=client)), fit.predict(FRAME))


@pytest.mark.parametrize("options", [{}, {"filter": "k > 1"}], ids=str)
def test_selection_scans_and_updates(remotely, lake, options):
    def results(client):
        job = {"by": "g", "client": client, **options}
        return [
            fastols.best_subset(lake, FORMULA, **job).cross_validate(),
            fastols.lasso(lake, FORMULA, alpha="cv", **job).coefficients(),
            fastols.scan(lake, y="y", x=["x", "z"], controls="a", **job).coefficients(),
            fastols.ols(FRAME[:99], FORMULA, by="g").update(lake, client=client).coefficients(),
        ]

    for table, expected in zip(remotely(results), results(None), strict=True):
        assert_close(table, expected)


def test_ill_conditioned_models_are_refined(remotely, tmp_path):
    x = np.tile(np.arange(21.0), 50)
    pq.write_table(
        pa.table({"x": x, "y": np.polyval([1] * 8, x)}), tmp_path / "a.parquet", row_group_size=99
    )
    fit = remotely(lambda client: fastols.ols(tmp_path, "y ~ poly(x, 7, raw=True)", client=client))
    assert_allclose(fit.params, 1, rtol=1e-12)


def test_datasets_csv_and_no_rows(client, lake, tmp_path):
    expected = fastols.ols(FRAME, "y ~ x", by="g")
    for half in range(2):
        csv.write_csv(
            pa.table(FRAME[["y", "x", "g"]])[3000 * half :][:3000], tmp_path / f"{half}.csv"
        )
    for data in (ds.dataset(lake), tmp_path):
        assert_same_fit(fastols.ols(data, "y ~ x", by="g", client=client), expected)
    assert len(fastols.ols(lake, "y ~ x", by="g", filter="k > 9", cov="HC1", client=client)) == 0


def test_faults_come_back_as_they_are(client, lake):
    with pytest.raises(fastols.ColumnError, match="levels do not list"):
        fastols.ols(lake, "y ~ C(a, levels=['p'])", client=client)
    with pytest.raises(fastols.ArgumentError, match="must be files"):
        fastols.ols(FRAME, "y ~ x", client=client)
    with pytest.raises(fastols.ArgumentError, match="takes no client="):
        fastols.knn(lake, "y ~ x", client=client)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize("n_tasks", [3, 40, 75])
def test_a_worker_is_killed_in_mid_run(client, lake, tmp_path, n_tasks):
    marker = tmp_path / "killed"

    class Crash(WorkerPlugin):
        n_started = 0

        def transition(self, key, start, finish, **_):
            self.n_started += finish == "executing"
            if self.n_started > n_tasks // 2 and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)

    client.wait_for_workers(2, timeout=120)
    client.register_plugin(Crash(), name="crash")
    options = {"by": "many", "cov": "cluster", "cluster": "firm"}
    for _ in range(2):
        fit = fastols.ols(lake, FORMULA, client=client, **options)
        fit.diagnostics(output=tmp_path / "rows.parquet")
        expected = fastols.ols(lake, FORMULA, **options)
        assert_same_fit(fit, expected, 1e-8)
        assert_close(pq.read_table(tmp_path / "rows.parquet"), expected.diagnostics())
    assert marker.exists()


@pytest.mark.parametrize(
    "command",
    [
        ["fit", "LAKE", FORMULA, "--by", "g", "--cov", "HC1", "--to", "csv"],
        ["diagnose", "LAKE", FORMULA, "--by", "g"],
        ["select", "LAKE", FORMULA, "--by", "g"],
        ["scan", "LAKE", "y ~ x + z", "--controls", "a"],
        ["predict", "MODEL", "LAKE", "--interval", "confidence"],
        ["update", "MODEL", "LAKE", "--allow-repeats", "--save", "NEW", "--to", "csv"],
    ],
    ids=lambda command: command[0],
)
def test_commands_on_a_scheduler(client, lake, tmp_path, monkeypatch, command):
    places = {"LAKE": lake, "MODEL": tmp_path / "model.parquet", "NEW": tmp_path / "new.parquet"}
    fastols.ols(lake, FORMULA, by="g").save(places["MODEL"])
    arguments, tasks, submit = [str(places.get(word, word)) for word in command], [], Client.submit
    monkeypatch.setattr(Client, "submit", lambda *a, **k: tasks.append(1) or submit(*a, **k))

    def table(*more):
        result = CliRunner().invoke(main, [*arguments, *more], catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return pd.read_csv(io.StringIO(result.stdout))

    expected = table()
    assert not tasks
    pd.testing.assert_frame_equal(
        table("--scheduler", client.scheduler.address), expected, rtol=1e-7
    )
    assert tasks
