"""Fitting, from the user's input to the user's output. Answers are checked before timing."""

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

import fastols
from bench import peers, workloads
from bench.agreement import assert_allclose
from bench.fitting import FirstGroup, arrays, batched_numpy, fit_table, polars_ds, statsmodels_loop
from bench.peers import SAMPLE
from bench.targets.fitting import INTERFACES, SHAPES, VARIANTS
from bench.turns import Contender
from bench.workloads import MAIN, Shape, table_of


@pytest.mark.parametrize("case", SHAPES)
def test_shapes(contest, case):
    shape = case.sized()
    table = table_of(shape)
    oracle = FirstGroup(table, shape)

    def rivals():
        (x, y), frame = peers.packed(table, shape), peers.polars_frame(table)
        count = min(max(shape.groups // 100, 1), SAMPLE)
        yield batched_numpy(oracle, x, y)
        yield polars_ds(oracle, lambda: frame)
        yield statsmodels_loop(oracle, x[:count], y[:count])

    contest(lambda: arrays(fit_table(table, shape)), oracle.agrees(1e-8), rivals())


@pytest.mark.parametrize("case", ["coefficient table"])
def test_coefficient_table(contest, case):
    shape = MAIN.sized()
    table = table_of(shape)
    x, y = peers.packed(table, shape, SAMPLE)
    expected = peers.statsmodels_loop(x[:50], y[:50])

    def check_table(result):
        for index, name in enumerate(result.column_names[3:]):
            assert_allclose(result[name][:300], expected[:, index].ravel(), rtol=1e-6)

    def check_report(result):
        assert_allclose(peers.polars_values(result, "std_err")[:50], expected[:, 1], rtol=1e-3)

    def rivals():
        frame = peers.polars_frame(table)
        yield Contender("polars-ds report", lambda: peers.polars_report(frame, shape), check_report)
        yield statsmodels_loop(FirstGroup(table, shape), x, y)

    contest(lambda: fit_table(table, shape).coefficients(), check_table, rivals())


@pytest.mark.parametrize("case", ["shuffled rows", "shuffled rows, text keys"])
def test_shuffled(contest, case):
    shape = MAIN.sized()
    table = workloads.shuffled(table_of(shape))
    table = workloads.with_text_keys(table) if "text" in case else table
    oracle = FirstGroup(table, shape)

    def rivals():
        frame = peers.polars_frame(table, is_sorted=False)
        yield polars_ds(oracle, lambda: frame)

    contest(lambda: arrays(fit_table(table, shape)), oracle.agrees(1e-8), rivals())


@pytest.mark.parametrize("case", VARIANTS)
def test_variants(contest, case):
    shape = MAIN.sized()
    plain = table_of(shape)
    table = {
        "text keys": workloads.with_text_keys,
        "1% nulls": workloads.with_nulls,
        "weights": workloads.with_weights,
        "float32": workloads.as_float32,
        "groups of 10 rows": lambda _: workloads.make_table(Shape(5 * shape.groups, 10, 5)),
        "skewed sizes": lambda _: workloads.make_table(shape, workloads.skewed_sizes(shape)),
        "data that forces QR": workloads.nearly_collinear,
    }[case](plain)
    weights = "weight" if case == "weights" else None
    plain_check = FirstGroup(plain, shape).agrees(1e-8)
    contest(
        lambda: arrays(fit_table(table, shape, weights=weights)),
        FirstGroup(table, shape, weights).agrees(1e-5 if "QR" in case else 1e-8),
        [
            Contender(
                "the plain case",
                lambda: arrays(fit_table(plain, shape)),
                plain_check,
                compiles=True,
            )
        ],
    )


@pytest.mark.parametrize("case", [f"from {interface}" for interface in INTERFACES])
def test_interfaces(contest, tmp_path, case):
    shape, interface = MAIN.sized(), case.removeprefix("from ")
    data = table = table_of(shape)
    oracle = FirstGroup(table, shape)
    if interface == "pandas":
        data = table.to_pandas()
    elif interface == "Polars":
        data = peers.polars_frame(table)
    elif interface == "Parquet":
        pq.write_table(table, data := tmp_path / "data.parquet")
    elif interface == "stacked arrays":
        x, y = peers.packed(table, shape)
        data = {"x": np.ascontiguousarray(x[:, :, 1:]), "y": y[:, :, 0]}
    fit = {
        "formula": lambda: fastols.ols(data, f"y ~ {' + '.join(shape.names)}", by="key"),
        "stacked arrays": lambda: fastols.ols(**data),
    }.get(interface, lambda: fit_table(data, shape))

    def rivals():
        if interface == "stacked arrays":
            yield batched_numpy(oracle, x, y)
        elif interface == "pandas":
            yield polars_ds(oracle, lambda: pl.from_pandas(data))
        elif interface == "Parquet":
            yield polars_ds(oracle, lambda: pl.scan_parquet(data))
        else:
            frame = peers.polars_frame(table)
            yield polars_ds(oracle, lambda: frame)

    contest(lambda: arrays(fit()), oracle.agrees(1e-8), rivals())
