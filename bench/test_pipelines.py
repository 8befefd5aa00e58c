"""Files, memory and Dask."""

import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster
from pyarrow import csv

import fastols
from bench import workloads
from bench.agreement import assert_allclose
from bench.fitting import FirstGroup, arrays, fit_table, polars_ds
from bench.targets.pipelines import (
    DEMO_FILE,
    LAKES,
    MANY_GROUPS,
    ON_DASK,
    PARQUET_WRITERS,
    PROCESSES,
)
from bench.turns import Contender
from bench.workloads import MAIN, Shape, sized, table_of
from fastols import demo

PEAK = """
import sys, time, fastols
folder, task = sys.argv[1:]
start = time.perf_counter()
fit = fastols.ols(folder, y="y", x=[f"x{at}" for at in range(5)], by="key")
assert fit.statistics()["status"].unique().to_pylist() == ["ok"]
if task != "fit":
    getattr(fit, task)(*[folder] * (task == "predict"), output=f"{folder}/_rows.parquet")
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(int(peak) / 1024, time.perf_counter() - start)
"""
WRITERS = {
    "PyArrow": pq.write_table,
    "DuckDB": lambda table, path: duckdb.from_arrow(table).write_parquet(str(path)),
    "Polars": lambda table, path: pl.from_arrow(table).write_parquet(path),
}
SHAPE_OF = {f"Parquet, {shape}": shape for shape in LAKES}


def read_table(path):
    return Contender("read_table", lambda: pq.read_table(path), lambda read: read.validate())


@pytest.mark.parametrize("case", SHAPE_OF)
def test_parquet(contest, tmp_path, case):
    shape = SHAPE_OF[case].sized()
    table = table_of(shape)
    oracle, step = FirstGroup(table, shape), -(-len(table) // LAKES[SHAPE_OF[case]])
    for first in range(0, len(table), step):
        pq.write_table(table[first : first + step], tmp_path / f"{first:09d}.parquet")
    rivals = [read_table(tmp_path), polars_ds(oracle, lambda: pl.scan_parquet(tmp_path))]
    contest(lambda: arrays(fit_table(tmp_path, shape)), oracle.agrees(1e-8), rivals)


@pytest.mark.parametrize("case", PARQUET_WRITERS)
def test_parquet_against_reading_first(contest, tmp_path, case):
    shape, path = MAIN.sized(), tmp_path / "data.parquet"
    WRITERS[PARQUET_WRITERS[case]](table_of(shape), path)
    check = FirstGroup(table_of(shape), shape).agrees(1e-8)

    def after(name, read):
        def call():
            return arrays(fit_table(read(path), shape))

        return Contender(f"{name}, then fastols", call, check, compiles=True)

    rivals = [after("read_table", pq.read_table), after("Polars' read", pl.read_parquet)]
    contest(lambda: arrays(fit_table(path, shape)), check, rivals)


@pytest.mark.parametrize("case", [DEMO_FILE])
def test_parquet_of_rounded_numbers(contest, tmp_path, case):
    sales, path = demo.store_sales(sized(100_000, 400), 0), tmp_path / "sales.parquet"
    pq.write_table(sales, path)
    formula = demo.FORMULA

    def check(params):
        assert_allclose(params, fastols.ols(sales, formula, by="store").params, atol=1e-7)

    contest(lambda: fastols.ols(path, formula, by="store").params, check, [read_table(path)])


@pytest.mark.parametrize("case", ["CSV"])
def test_csv(contest, tmp_path, case):
    shape, path = Shape(40_000, 50, 5).sized(), tmp_path / "data.csv"
    csv.write_csv(table_of(shape), path)
    oracle = FirstGroup(table_of(shape), shape)
    rivals = [polars_ds(oracle, lambda: pl.scan_csv(path))]
    contest(lambda: arrays(fit_table(path, shape)), oracle.agrees(1e-8), rivals)


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """Link one file under many names, which spares the disk and changes nothing for a reader."""

    @functools.cache
    def file_in(order):
        path = tmp_path_factory.mktemp(order) / "data.parquet"
        pq.write_table(workloads.in_order(table_of(MAIN.sized()), order), path)
        return path

    def link(order, n_files):
        folder = tmp_path_factory.mktemp("lake")
        for number in range(n_files):
            (folder / f"{number}.parquet").hardlink_to(file_in(order))
        return folder

    return link


def in_a_process(folder, task):
    command = [sys.executable, "-c", PEAK, folder, task]
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    (folder / "_rows.parquet").unlink(missing_ok=True)
    return dict(zip(("Memory", "Time"), map(float, printed.split()), strict=True))


@pytest.mark.parametrize("case", PROCESSES)
def test_peak_memory(record, lake, case):
    task, n_files, order = PROCESSES[case]
    if n_files < 10:  # this compiles, for the larger lake too
        in_a_process(lake(order, 2), task)
    folder = lake(order, n_files)
    record(lambda: in_a_process(folder, task))


@pytest.mark.parametrize("case", [MANY_GROUPS])
def test_ten_million_groups(record, tmp_path, case):
    rng, per_file = np.random.default_rng(0), sized(1_000_000, 100)
    columns = {name: rng.normal(size=8 * per_file) for name in [*MAIN.names, "y"]}

    def write(number):
        keys = np.arange(number * per_file, (number + 1) * per_file).repeat(8)
        pq.write_table(pa.table({"key": keys, **columns}), tmp_path / f"{number}.parquet")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, range(10)))
    record(lambda: in_a_process(tmp_path, "fit"))


@pytest.fixture(scope="module")
def clients():
    """Give clients of one worker and of two. Both clusters stay up, so that they can take turns."""
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, **options) as small,
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as large,
        Client(small, set_as_default=False) as one_worker,
        Client(large, set_as_default=False) as two_workers,
    ):
        yield one_worker, two_workers


@pytest.mark.parametrize("case", ON_DASK)
def test_dask(contest, clients, lake, case):
    shape, order, (one_worker, two_workers) = MAIN.sized(), ON_DASK[case], clients
    n_files = sized(40 if order == "sorted" else 20, 4)  # each keeps a worker for over 5 seconds
    folder, agrees = lake(order, n_files), FirstGroup(table_of(shape), shape).agrees(1e-8)
    for client in clients:  # the workers load their kernels
        fit_table(lake(order, 2), shape, client=client)

    def bytes_sent():
        sent = two_workers.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
        return sum(sent.values())

    before, figures = bytes_sent(), {"Read": n_files * table_of(shape).nbytes / 1e9}

    def check(result):
        agrees(result)
        figures["Sent"] = (bytes_sent() - before) / 1e6

    def fit(client):
        return arrays(fit_table(folder, shape, client=client))

    rivals = [Contender("one worker", lambda: fit(one_worker), agrees)]
    contest(lambda: fit(two_workers), check, rivals, compiles=False)["figures"] = figures
