"""Files, memory and clusters."""

import subprocess
import sys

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
from bench.targets import DEMO_FILE, LAKES
from bench.test_fitting import agrees, arrays, fit_table, time_polars
from bench.workloads import MAIN, Shape, table_of
from fastols import demo

MEMORY = ("Whole processes on a lake", "Work, with 5 predictors", "Memory", "Time")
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


@pytest.mark.parametrize("contender", ["fastols", "read_table", "polars-ds"])
@pytest.mark.parametrize("shape", LAKES, ids=str)
def test_parquet(timed, tmp_path, shape, contender):
    table, case = table_of(shape), f"Parquet, {shape}"
    step = -(-len(table) // LAKES[shape])
    for first in range(0, len(table), step):
        pq.write_table(table[first : first + step], tmp_path / f"{first:09d}.parquet")
    if contender == "fastols":
        timed(
            case, contender, lambda: arrays(fit_table(tmp_path, shape)), agrees(table, shape, 1e-8)
        )
    elif contender == "read_table":
        timed(case, contender, lambda: pq.read_table(tmp_path), lambda read: read.validate())
    else:
        time_polars(timed, case, table, shape, "choleskey", True, lambda: pl.scan_parquet(tmp_path))


def test_parquet_of_rounded_numbers(timed, tmp_path):
    sales, path = demo.store_sales(100_000, 0), tmp_path / "sales.parquet"
    pq.write_table(sales, path)
    expected = fastols.ols(sales, demo.FORMULA, by="store").params
    timed(
        DEMO_FILE,
        "fastols",
        lambda: fastols.ols(path, demo.FORMULA, by="store").params,
        lambda params: assert_allclose(params, expected, atol=1e-7),
    )
    timed(DEMO_FILE, "read_table", lambda: pq.read_table(path), lambda read: read.validate())


@pytest.mark.parametrize("contender", ["fastols", "polars-ds"])
def test_csv(timed, tmp_path, contender):
    shape, path = Shape(40_000, 50, 5), tmp_path / "data.csv"
    csv.write_csv(table_of(shape), path)
    if contender == "fastols":
        timed(
            "CSV",
            contender,
            lambda: arrays(fit_table(path, shape)),
            agrees(table_of(shape), shape, 1e-8),
        )
    else:
        time_polars(
            timed, "CSV", table_of(shape), shape, "choleskey", True, lambda: pl.scan_csv(path)
        )


def make_lake(folder, table, n_files):
    """Link one file under many names, which spares the disk and changes nothing for a reader."""
    folder.mkdir()
    pq.write_table(table, folder / "0.parquet")
    for number in range(1, n_files):
        (folder / f"{number}.parquet").hardlink_to(folder / "0.parquet")
    return folder


def measure(folder, task="fit"):
    command = [sys.executable, "-c", PEAK, folder, task]
    return map(float, subprocess.run(command, capture_output=True, check=True).stdout.split())


def in_order(table, order):
    return workloads.shuffled(table) if order == "shuffled" else table


@pytest.mark.parametrize("order", ["sorted", "shuffled"])
def test_peak_memory(note, tmp_path, order):
    table = in_order(table_of(MAIN), order)
    tenth, whole = (make_lake(tmp_path / str(count), table, count) for count in (3, 30))
    measure(tenth, "diagnostics")  # compiles
    for task in ("fit", "predict", "diagnostics"):
        for folder, size in ((tenth, "0.84"), (whole, "8.4"))[: 2 if task == "fit" else 1]:
            peak, seconds = measure(folder, task)
            note(
                MEMORY,
                f"{task}, {size} GB, 100,000 groups, {order}",
                f"{peak:,.0f} MiB",
                f"{seconds:.1f} s",
            )


def test_ten_million_groups(note, tmp_path):
    rng = np.random.default_rng(0)
    columns = {name: rng.normal(size=8_000_000) for name in [*MAIN.names, "y"]}
    for first in range(0, 10_000_000, 1_000_000):
        keys = np.arange(first, first + 1_000_000).repeat(8)
        pq.write_table(pa.table({"key": keys, **columns}), tmp_path / f"{first}.parquet")
    peak, seconds = measure(tmp_path)
    note(MEMORY, "fit, 4.5 GB, 10,000,000 groups", f"{peak:,.0f} MiB", f"{seconds:.1f} s")


@pytest.mark.parametrize("n_workers", [1, 2])
@pytest.mark.parametrize("order", ["sorted", "shuffled"])
def test_dask(timed, note, tmp_path, order, n_workers):
    table = table_of(MAIN)
    lake = make_lake(tmp_path / "lake", in_order(table, order), 40)
    case = f"two Dask workers, {order}"
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=n_workers, threads_per_worker=1, **options) as own,
        Client(own) as client,
    ):

        def moved():
            return sum(
                client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values()
            )

        def check(result):
            agrees(table, MAIN, 1e-8)(result)
            if n_workers == 2:
                note(MEMORY, f"{case}: bytes sent, of 11 GB read", f"{moved() / 1e6:,.0f} MB", "")

        name = "fastols" if n_workers == 2 else "one worker"
        timed(case, name, lambda: arrays(fit_table(lake, MAIN, client=client)), check)
