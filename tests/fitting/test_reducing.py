"""Passes over files that threads read side by side."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pyarrow import csv

import fastols
from fastols.fitting import states

pytestmark = pytest.mark.usefixtures("_tiny_chunks")

RNG = np.random.default_rng(0)
TABLE = pa.table({"g": np.arange(9000) // 70, "x": RNG.random(9000), "y": RNG.random(9000)})


def params_of(data, threads=3):
    return fastols.ols(data, "y ~ x", by="g", threads=threads).params


def test_shards_with_nested_columns_give_the_same_bits_on_any_threads(tmp_path):
    nested = pa.StructArray.from_arrays([TABLE["y"].chunk(0)] * 2, names=["x", "g"])
    pq.write_table(TABLE.add_column(0, "pair", nested), tmp_path / "a.parquet", row_group_size=400)
    assert_allclose(params_of(tmp_path), params_of(TABLE), rtol=1e-9)
    assert_array_equal(params_of(tmp_path), params_of(tmp_path, threads=1))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_file_that_shrinks_during_a_pass_is_an_error(tmp_path, monkeypatch, threads):
    path, factor = tmp_path / "a.parquet", states.factor_chunk
    pq.write_table(TABLE, path, row_group_size=400)
    monkeypatch.setattr(
        states, "factor_chunk", lambda *given: os.truncate(path, 100) or factor(*given)
    )
    with pytest.raises(fastols.DataError, match=r"a\.parquet"):
        params_of(path, threads)


def test_a_damaged_file_among_many_is_named(tmp_path):
    for number in range(90):
        pq.write_table(TABLE[100 * number :][:100], tmp_path / f"{number:02}.parquet")
    os.truncate(tmp_path / "70.parquet", 50)
    with pytest.raises(fastols.DataError, match=r"70\.parquet"):
        params_of(tmp_path)


def test_many_small_text_files_are_typed_together(tmp_path):
    table = TABLE.set_column(1, "x", pa.array(np.append(np.arange(8999.0), 0.5)))
    for number in range(90):
        part = table[100 * number :][:100]
        csv.write_csv(part.select([2, 0, 1]) if number % 2 else part, tmp_path / f"{number:02}.csv")
    assert_allclose(params_of(tmp_path), params_of(table), rtol=1e-7)
