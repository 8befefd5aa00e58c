"""NIST's certified linear regressions, with default settings."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import fastols
from tests.samples import in_batches, only_row, predictors, shuffled

SETS = [
    "Norris",
    "Pontius",
    "NoInt1",
    "NoInt2",
    "Filip",
    "Longley",
    *(f"Wampler{i}" for i in range(1, 6)),
]


def load(folder, name):
    certified = json.loads((folder / "nist" / "certified.json").read_text())[name]
    raw = np.genfromtxt(folder / "nist" / f"{name}.csv", delimiter=",", names=True)
    if certified["degree"] is None:
        columns = {column: raw[column] for column in raw.dtype.names[1:]}
    else:
        columns = {f"x{power}": raw["x"] ** power for power in range(1, certified["degree"] + 1)}
    return pa.table({**columns, "y": raw["y"]}), certified


@pytest.mark.parametrize("route", ["table", "shuffled", "stream", "file", "groups"])
@pytest.mark.parametrize("name", SETS)
def test_certified_values(reference_data, tmp_path, name, route):
    table, certified = load(reference_data, name)
    model = {"y": "y", "x": predictors(table), "intercept": certified["intercept"]}
    if route == "groups":
        keys = pa.array(np.repeat(np.arange(200), len(table)))
        copies = pa.concat_tables([table] * 200).append_column("g", keys)
        fit = fastols.ols(shuffled(copies), by="g", **model)[77]
    else:
        pq.write_table(table, tmp_path / "data.parquet", row_group_size=7)
        routes = {"shuffled": shuffled(table), "stream": in_batches(table, 5), "file": tmp_path}
        fit = fastols.ols(routes.get(route, table), **model)
    # Rounding Filip's powers to float64 leaves 7.6 digits.
    rtol = 1e-7 if name == "Filip" else 1e-12
    row = only_row(fit.statistics())
    assert row["status"] == "ok"
    assert_allclose(fit.params, np.array(certified["estimates"], float), rtol=rtol)
    assert_allclose(row["r2"], float(certified["r_squared"]), rtol=rtol)
    if certified["f_statistic"] is None:  # a perfect fit, but for the rounding of y
        assert row["rse"] < 1e-14
        assert fit.bse.max() < 1e-14
        assert row["f"] is None or row["f"] > 1e28
    else:
        assert_allclose(fit.bse, np.array(certified["std_errors"], float), rtol=10 * rtol)
        assert_allclose(row["rse"], float(certified["residual_sd"]), rtol=rtol)
        assert_allclose(row["f"], float(certified["f_statistic"]), rtol=rtol)


def test_refinement_rereads_a_file_of_many_windows(reference_data, tmp_path):
    table, certified = load(reference_data, "Wampler5")
    pq.write_table(table.take(np.arange(21 * 80_000) % 21), tmp_path / "long.parquet")
    fit = fastols.ols(tmp_path, y="y", x=predictors(table))
    assert_allclose(fit.params, np.array(certified["estimates"], float), rtol=1e-10)
