"""Tables that have a log."""

import datetime
import json
import string
import struct
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from numpy.testing import assert_allclose

import fastols
from tests.samples import B_PARAMS, B_X, B_Y, assert_same_fit, only_row

B = pa.table({"x": np.float64(B_X), "y": np.float64(B_Y)})


@pytest.fixture
def folder(tmp_path):
    write_deltalake(tmp_path / "my table", pa.table({"x": [1.0, 2], "y": [9.0, 0]}))
    write_deltalake(tmp_path / "my table", B, mode="overwrite")
    return tmp_path / "my table"


def test_only_live_rows_count(folder):
    for data in folder, [folder], folder.as_uri(), DeltaTable(folder):
        assert_allclose(fastols.ols(data, "y ~ x").params, B_PARAMS)
    assert_allclose(fastols.ols(DeltaTable(folder, version=0), "y ~ x").params, [18, -9])
    DeltaTable(folder).delete("x > 2")
    assert_allclose(fastols.ols(folder, "y ~ x").params, [-1, 2])
    DeltaTable(folder).delete()
    assert only_row(fastols.ols(folder, "y ~ x", filter="x > 0").statistics())["n"] == 0


@pytest.mark.parametrize(
    "keys",
    [
        ["01", "1", "a/b %20=é"],
        [7, -2, 10],
        [True, False, True],
        [datetime.date(2024, 1, day) for day in (1, 2, 3)],
        [datetime.datetime(2024, 1, 1, hour, tzinfo=datetime.UTC) for hour in (1, 2, 3)],
    ],
    ids=lambda keys: str(keys[0]),
)
def test_partitions_have_their_declared_type(tmp_path, keys):
    x, y = np.random.default_rng(0).normal(size=(2, 40))
    table = pa.table({"g": [*keys, None] * 10, "x": x, "y": y})
    write_deltalake(tmp_path, table, partition_by="g")
    for condition in None, "g is None", "g is not None and x > -1":
        fits = (fastols.ols(data, "y ~ x", by="g", filter=condition) for data in (tmp_path, table))
        assert_same_fit(*fits)


def test_a_later_column_is_null_in_earlier_rows(folder):
    write_deltalake(folder, B.append_column("z", B["x"]), mode="append", schema_mode="merge")
    fit = fastols.ols(folder, "y ~ z")
    assert_allclose(fit.params, B_PARAMS)
    assert fit.diagnostics()["fitted"].is_null().to_pylist() == [True] * 4 + [False] * 4


def test_a_table_is_never_read_as_a_plain_folder(folder):
    (folder / "g=1").mkdir()
    pq.write_table(B, folder / "g=1" / "a.parquet")
    for data in folder / "*.parquet", folder / "g=1", folder.parent, [folder, folder / "g=1"]:
        with pytest.raises(fastols.DataError, match="a Delta table"):
            fastols.ols(data, "y ~ x")


@pytest.mark.parametrize(
    ("mark", "kind"),
    [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")],
)
def test_other_tables_are_refused(tmp_path, mark, kind):
    for path in tmp_path / mark, tmp_path / "data" / "a.parquet":
        path.parent.mkdir()
        pq.write_table(B, path)
    for data in tmp_path, tmp_path / "data", tmp_path / "**" / "*.parquet":
        with pytest.raises(fastols.DataError, match=f"{kind} table. Open it with"):
            fastols.ols(data, "y ~ x")


def test_column_mapping_is_refused_with_a_way_round(tmp_path):
    write_deltalake(tmp_path, B, configuration={"delta.columnMapping.mode": "name"})
    with pytest.raises(fastols.DataError, match=r"column mapping.*scan\(\)"):
        fastols.ols(tmp_path, "y ~ x")
    assert_allclose(fastols.ols(pa.table(DeltaTable(tmp_path).scan()), "y ~ x").params, B_PARAMS)


def test_deletion_vectors_are_refused_once_there_are_any(tmp_path):
    write_deltalake(tmp_path, B, configuration={"delta.enableDeletionVectors": "true"})
    assert_allclose(fastols.ols(tmp_path, "y ~ x").params, B_PARAMS)
    log = next((tmp_path / "_delta_log").glob("*.json"))
    actions = list(map(json.loads, log.read_text().splitlines()))
    # Row 0 as a Roaring bitmap, in the base 85 of ZeroMQ, as the Delta protocol has it.
    bitmap = struct.pack("<IQIIIHHIH", 1681511377, 1, 0, 12346, 1, 0, 0, 16, 0)
    digits = f"{string.digits}{string.ascii_letters}.-:+=^!/*?&<>()[]{{}}@%$#"
    words = struct.unpack(">9I", bitmap + b"\0\0")
    text = "".join(digits[word // 85**power % 85] for word in words for power in range(4, -1, -1))
    vector = {"storageType": "i", "pathOrInlineDv": text, "sizeInBytes": 34, "cardinality": 1}
    next(action["add"] for action in actions if "add" in action)["deletionVector"] = vector
    log.write_text("\n".join(map(json.dumps, actions)))
    with pytest.raises(fastols.DataError, match="uses deletion vectors"):
        fastols.ols(tmp_path, "y ~ x")
    assert pa.table(DeltaTable(tmp_path).scan())["x"].to_pylist() == [2, 3, 4]


def test_faults_are_named(folder, monkeypatch):
    for file in folder.glob("*.parquet"):
        file.unlink()
    with pytest.raises(fastols.DataError, match=r"part-.*parquet"):
        fastols.ols(folder, "y ~ x")
    for file in folder.glob("_delta_log/*.json"):
        file.write_text("{")
    with pytest.raises(fastols.DataError, match="Cannot read the Delta table"):
        fastols.ols(folder, "y ~ x")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(fastols.FastOLSError, match="pip install deltalake"):
        fastols.ols(folder, "y ~ x")
