"""Tables in files."""

import csv
import datetime
import decimal
import json
import os
import signal
import subprocess
import sys

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastols
from fastols.data.output.files import write_tables
from tests.samples import grouped

NAMES = ["=1+1", "+1", "-2", "@x", " =a", "\tb", 'say "a,b"\nnow', "007", "é", None]


@pytest.mark.parametrize(("suffix", "delimiter"), [("csv", ","), ("tsv", "\t")])
@pytest.mark.parametrize("encode", [lambda keys: keys, lambda keys: keys.dictionary_encode()])
def test_text_is_inert_in_a_spreadsheet(tmp_path, suffix, delimiter, encode):
    path = tmp_path / f"out.{suffix}"
    write_tables([pa.table({"=key": encode(pa.array(NAMES)), "value": [-1.5] * 10})], path)
    with path.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file, delimiter=delimiter)
    assert header == ["'=key", "value"]
    assert rows == [[name, "-1.5"] for name in [*(f"'{own}" for own in NAMES[:6]), *NAMES[6:9], ""]]


def test_json_lines_are_strict_json(tmp_path):
    row = {
        'a "key"': NAMES[6],
        "number": 0.1,
        "huge": float("inf"),
        "truth": True,
        "day": datetime.date(2024, 1, 2),
        "price": decimal.Decimal("1.50"),
        "terms": ["a", "b"],
        "bytes": b"\xff",
    }
    table = pa.Table.from_pylist([row, {}])
    write_tables([table, table[:0], table[:1]], tmp_path / "out.jsonl")
    lines = (tmp_path / "out.jsonl").read_text("utf-8").splitlines()
    spelt = row | {"huge": "inf", "day": "2024-01-02", "price": 1.5, "bytes": "ff"}
    assert [json.loads(line, parse_constant=pytest.fail) for line in lines] == [
        spelt,
        dict.fromkeys(row),
        spelt,
    ]


@pytest.mark.usefixtures("_tiny_chunks")
def test_kept_categories_may_differ_between_chunks(tmp_path):
    for name in "ab":
        table = grouped([3000])
        pq.write_table(
            table.append_column("tag", pa.repeat(name, 3000).dictionary_encode()),
            tmp_path / f"{name}.parquet",
        )
    fit = fastols.ols(tmp_path, "y ~ x0")
    fit.diagnostics(["tag", "residual"], output=tmp_path / "_out.arrow")
    assert (
        pa.ipc.open_file(tmp_path / "_out.arrow").read_all()["tag"].to_pylist()
        == ["a"] * 3000 + ["b"] * 3000
    )


@pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")
@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_the_old_file_outlasts_a_fault(tmp_path, fault):
    code = f"""if True:
        import os, resource, signal, sys
        import pyarrow as pa
        from pathlib import Path
        from fastols.data.output.files import write_tables
        def tables():
            yield pa.table({{"x": range(1000)}})
            if {fault == "kill"}:
                os.kill(os.getpid(), signal.SIGKILL)
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
            yield pa.table({{"x": range(100_000)}})
        write_tables(tables(), Path(sys.argv[1]))
    """
    (tmp_path / "out.csv").write_text("old")
    result = subprocess.run([sys.executable, "-c", code, tmp_path / "out.csv"], capture_output=True)
    assert result.returncode == (-signal.SIGKILL if fault == "kill" else 1)
    assert fault == "kill" or b"DataError: Cannot write" in result.stderr
    assert (tmp_path / "out.csv").read_text() == "old"


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl"])
@pytest.mark.parametrize("names", [["x"], ["text"], ["x", "text", "day"]])
def test_other_libraries_read_back_the_same_rows(tmp_path, suffix, names):
    columns = {
        "x": [1.0] * 200 + [None, 0.5, float("nan"), 1e-300],
        "text": ["a"] * 200 + [None, NAMES[6], "tab\there", "é"],
        "day": [datetime.date(2024, 1, 2)] * 200 + [None] * 4,
    }
    path = tmp_path / f"out.{suffix}"
    write_tables([pa.table(columns).select(names)], path)
    if suffix == "jsonl":
        frames = [pd.read_json(path, lines=True, precise_float=True), pl.read_ndjson(path)]
    else:
        mark = "," if suffix == "csv" else "\t"
        frames = [pd.read_csv(path, sep=mark), pl.read_csv(path, separator=mark)]
    expected = [value if value == value else None for value in columns[names[0]]]
    for frame in [*frames, duckdb.sql(f"FROM '{path}'")]:
        assert [value or None for value in pa.table(frame)[names[0]].to_pylist()] == expected
