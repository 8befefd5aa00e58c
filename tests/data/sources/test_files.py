"""Parquet and Arrow files, globs, folders and Hive partitions."""

import contextlib
import datetime
import itertools
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from pyarrow import dataset

import fastols
from fastols.data.sources.opening import open_source
from tests.naive.exact import least_squares
from tests.samples import B_X, B_Y, assert_same_fit, grouped, only_row, with_columns

TABLE = grouped([40, 300, 7, 1000])
FORMULA = "y ~ x0 + x1"


def write(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=100)
        return path
    new = pa.ipc.new_stream if path.suffix == ".arrows" else pa.ipc.new_file
    with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table, 100)
    return path


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".arrows", ".FEATHER"])
def test_paths_globs_folders_and_lists(tmp_path, suffix, threads):
    second = TABLE[200:].select(TABLE.column_names[::-1])
    files = [
        write(TABLE[:200], tmp_path / f"a[1]{suffix}"),
        write(second, tmp_path / "deep" / f"b{suffix}"),
    ]
    (tmp_path / "_SUCCESS").touch()
    expected = fastols.ols(TABLE, FORMULA, by="g")
    for data in (tmp_path, str(tmp_path / "**" / f"*{suffix}"), files, [tmp_path, files[0]]):
        assert_same_fit(fastols.ols(data, FORMULA, by="g", threads=threads), expected)


def test_files_whose_number_types_differ(tmp_path):
    write(
        pa.table({"g": pa.array([1, 1], pa.int8()), "x": B_X[:2], "y": B_Y[:2]}),
        tmp_path / "a.parquet",
    )
    write(
        pa.table({"g": [1, 1], "x": np.float32(B_X[2:]), "y": np.float64(B_Y[2:])}),
        tmp_path / "b.parquet",
    )
    assert_allclose(fastols.ols(tmp_path, "y ~ x", by="g").params, [[0.5, 0.8]])


@pytest.mark.parametrize(
    ("folders", "keys"),
    [
        (["g=01", "g=1"], ["01", "1"]),
        (["g=10", "g=9", "g=__HIVE_DEFAULT_PARTITION__"], [9, 10, None]),
        (["g=1.1", "g=1.10"], ["1.1", "1.10"]),
        (["g=a%2Fb", "g=New York"], ["New York", "a/b"]),
    ],
)
def test_hive_folders(tmp_path, folders, keys):
    for folder in folders:
        write(pa.table({"x": B_X, "y": B_Y}), tmp_path / folder / "part.parquet")
    fit = fastols.ols(tmp_path, "y ~ x", by="g")
    assert fit.keys["g"].to_pylist() == keys
    assert len(fastols.ols(tmp_path, "y ~ C(g)").terms) == 2
    assert fit.statistics()["n"].to_pylist() == [4] * len(keys)


def test_an_empty_file(tmp_path):
    assert len(fastols.ols(write(TABLE[:0], tmp_path / "empty.parquet"), FORMULA, by="g")) == 0


def test_only_the_columns_in_use_are_read(tmp_path):
    path = write(TABLE, tmp_path / "data.parquet")
    unused = pq.read_metadata(path).row_group(0).column(TABLE.column_names.index("x2"))
    with path.open("rb+") as file:
        file.seek(unused.dictionary_page_offset)
        file.write(b"\xff" * 64)
    assert_same_fit(fastols.ols(path, FORMULA), fastols.ols(TABLE, FORMULA))
    with pytest.raises(fastols.DataError, match=r"data\.parquet"):
        fastols.ols(path, "y ~ x2")


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".arrows"])
@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_truncated_file_is_named(tmp_path, suffix, share):
    write(TABLE, tmp_path / f"good{suffix}")
    path = write(TABLE, tmp_path / f"cut{suffix}")
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(fastols.DataError, match=f"cut{suffix}.*truncated"):
        fastols.ols(tmp_path, FORMULA)


def test_missing_files_and_columns_are_named(tmp_path):
    cases = {
        tmp_path / "no.parquet": "no file or folder",
        tmp_path / "*.pq": "No file matches",
        tmp_path: "no data files",
    }
    for data, message in cases.items():
        with pytest.raises(fastols.DataError, match=message):
            fastols.ols(data, FORMULA)
    write(TABLE, tmp_path / "a.parquet")
    write(
        with_columns(TABLE, g=TABLE["g"].cast("string")).drop_columns("x1"), tmp_path / "b.parquet"
    )
    with pytest.raises(fastols.ColumnError, match=r"b\.parquet has no column 'x1'"):
        fastols.ols(tmp_path, FORMULA)
    with pytest.raises(fastols.ColumnError, match=r"'g' is int64 in .*a\.parquet and string in"):
        fastols.ols(tmp_path, "y ~ x0", by="g")


def as_numbers(column):
    if pa.types.is_timestamp(column.type):
        return [None if tick is None else tick / 1e9 for tick in column.cast("int64").to_pylist()]
    return [
        value if value is None or isinstance(value, int) else float(value)
        for value in column.to_pylist()
    ]


def test_files_from_other_writers(reference_data):
    paths = sorted((reference_data / "parquet").glob("*.parquet"))
    assert len(paths) == 13
    for path in paths:
        table = pq.read_table(path)
        is_text = (
            pa.types.is_string,
            pa.types.is_binary,
            pa.types.is_fixed_size_binary,
            pa.types.is_list,
        )
        numeric = [
            field.name for field in table.schema if not any(test(field.type) for test in is_text)
        ]
        columns = {name: as_numbers(table[name]) for name in numeric}
        for name, values in columns.items():
            usable = [value for value in values if value is not None and value == value]
            row = only_row(fastols.ols(path, y=name, x=[]).statistics())
            assert (row["n"], row["n_dropped"]) == (len(usable), len(values) - len(usable))
            mean = fastols.ols(path, y=name, x=[]).params[0]
            assert abs(mean - sum(usable) / len(usable)) <= 1e-13 * max(map(abs, usable)), (
                path,
                name,
            )
        for x, y in itertools.islice(itertools.pairwise(numeric), 0, None, 3):
            pairs = [pair for pair in zip(columns[x], columns[y], strict=True) if None not in pair]
            if len(pairs) > 2 and all(len(set(values)) > 1 for values in zip(*pairs, strict=True)):
                exact = least_squares(
                    *(np.array(values, object) for values in zip(*pairs, strict=True))
                )
                assert_allclose(fastols.ols(path, y=y, x=x).rsquared, exact.r2, atol=1e-12)
        for name in table.column_names:
            counts = fastols.ols(path, y=numeric[0], x=[], by=name).statistics()
            assert len(counts) == len(
                {
                    repr(value + 0.0 if isinstance(value, float) else value)
                    for value in table[name].to_pylist()
                }
            )


def test_a_dataset_of_many_short_files(tmp_path):
    table = grouped([300, 40_000, 300])
    edges = [*range(0, 300, 2), 300, 40_300, 40_500, len(table)]
    for number, (first, stop) in enumerate(itertools.pairwise(edges)):
        pq.write_table(table[first:stop], tmp_path / f"{number:03}.parquet")
    fit, expected = (
        fastols.ols(own, "y ~ x0 + x1 + x2", by="g", filter="g < 2")
        for own in (dataset.dataset(tmp_path), table)
    )
    assert_allclose(fit.diagnostics()["residual"], expected.diagnostics()["residual"], atol=1e-9)
    with (tmp_path / "007.parquet").open("r+b") as file:
        file.write(b"PAR1" + b"\xff" * 60)
    with pytest.raises(fastols.DataError, match=r"007\.parquet"):
        fastols.ols(dataset.dataset(tmp_path), "y ~ x0", by="g")


@pytest.mark.parametrize(
    "values",
    [
        [3, -10, 200],
        [0.5, 2.0, -1.25],
        [True, False, True],
        ["north", "New York", "a/b"],
        [datetime.date(2024, 1, day) for day in (1, 13, 30)],
        [datetime.datetime(2024, 1, 1, hour) for hour in (0, 7, 23)],
        [datetime.datetime(2024, 1, 1, hour, tzinfo=datetime.UTC) for hour in (0, 7, 23)],
    ],
    ids=lambda values: str(values[1]),
)
def test_one_rule_types_text_in_every_format(tmp_path, values):
    table = pa.table({"x": [*values, None] * 3, "y": np.arange(12.0) ** 2})
    pd.DataFrame(table.to_pydict(), dtype=object).to_csv(tmp_path / "a.csv", index=False)
    lines = (json.dumps(row, default=str) for row in table.to_pylist()[::-1])
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    pq.write_to_dataset(table, tmp_path / "lake", partition_cols=["x"])
    expected = fastols.ols(table, "y ~ x")
    for name in "a.csv", "a.jsonl", "lake":
        fit = fastols.ols(tmp_path / name, "y ~ x")
        assert fit.terms == expected.terms
        assert_allclose(fit.params, expected.params, rtol=1e-9)
        if not isinstance(values[0], float):
            keys = fastols.ols(tmp_path / name, "y ~ 1", by="x").keys["x"].to_pylist()
            assert keys == [*sorted(set(values)), None]


def test_json_text_stays_text_and_its_faults_are_named(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('\ufeff{"g": "7", "y": 1}\r\n\n{"y": 2, "g": "true"}', "utf-8")
    assert fastols.ols(path, "y ~ 1", by="g").keys["g"].to_pylist() == ["7", "true"]
    for text in "", '[{"y": 1}]', '{"y": 1}\n{"y": ', '{"y": 1}\n{"y": "a"}', "7":
        path.write_text(text)
        with pytest.raises(fastols.DataError, match=r"a\.jsonl"):
            fastols.ols(path, "y ~ 1")


@pytest.mark.parametrize(
    ("data", "columns", "free"),
    [
        ("run=7/lake", ["year", "day"], ["year", "day"]),
        ("run=7/lake/year=1", ["year", "day"], ["day"]),
        ("run=7/lake/year=1/day=2/a.parquet", ["year", "day"], []),
        ("run=7/lake/*/*/*.parquet", ["year", "day"], ["year", "day"]),
        ("*/lake/year=1/day=2", ["run", "year", "day"], ["run", "year", "day"]),
        ([f"run=7/lake/year=1/day={day}/a.parquet" for day in "23"], ["year", "day"], ["day"]),
    ],
)
def test_which_folders_are_columns(tmp_path, monkeypatch, data, columns, free):
    monkeypatch.chdir(tmp_path)
    for day in "23":
        write(pa.table({"y": B_Y}), tmp_path / f"run=7/lake/year=1/day={day}/a.parquet")
    source = open_source(data)
    assert (source.names, source.free_names) == (["y", *columns], ["y", *free])


def test_globs_pass_over_what_folders_do(tmp_path):
    for name in "a", "b/c", "_temporary/0/d", "b/_e", ".staging/f":
        write(pa.table({"y": B_Y}), tmp_path / f"{name}.parquet")
    (tmp_path / "README.md").touch()
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    patterns = {"": 8, "*": 8, "**": 8, "**/*.parquet": 8, "*/*": 4, "_temp*": 4, "b/_*": 4}
    for pattern, n_rows in patterns.items():
        assert only_row(fastols.ols(tmp_path / pattern, "y ~ 1").statistics())["n"] == n_rows


def test_far_dates_in_int96(tmp_path):
    days = [datetime.datetime(year, 1, 1) for year in (1, 2024, 9999)]
    table = pa.table({"t": days, "y": [1, 2, 3]})
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    for data in tmp_path, dataset.dataset(tmp_path):
        assert fastols.ols(data, "y ~ 1", by="t").keys["t"].to_pylist() == days


def test_a_frame_means_the_same_in_parquet(tmp_path):
    frame = pd.DataFrame(
        {"k": pd.Categorical([30, 30, 20, 30, 10, 20, None]), "y": np.arange(7.0) ** 2},
        pd.Index([9, 1, 8, 2, 7, 3, 6], name="id"),
    )
    frame[:3].to_parquet(tmp_path / "a.parquet", row_group_size=2)
    frame[3:].to_parquet(tmp_path / "b.parquet")
    for fit in fastols.ols(tmp_path, "y ~ ."), fastols.ols(tmp_path, "y ~ k", filter="k > 0"):
        assert fit.terms == ["Intercept", "k[T.20]", "k[T.30]"]
        assert_allclose(fit.params, [16, 14.5 - 16, 10 / 3 - 16])


def test_a_filtered_dataset_keeps_its_filter(tmp_path):
    data = dataset.dataset(write(TABLE, tmp_path / "a.parquet")).filter(dataset.field("g") < 2)
    assert_same_fit(
        fastols.ols(data, FORMULA, by="g", filter="g > 0"),
        fastols.ols(TABLE, FORMULA, by="g", filter="g == 1"),
    )


def test_a_stream_that_stops_between_batches(tmp_path):
    path = write(TABLE, tmp_path / "a.arrows")
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(fastols.DataError, match="truncated"):
        fastols.ols(path, FORMULA)


@pytest.mark.parametrize("suffix", [".arrow", ".parquet"])
def test_flipped_bits_give_only_valid_columns_or_our_errors(tmp_path, suffix):
    words = pa.array(["ab", None, "c", "de"] * 3)
    table = pa.table({"g": words, "k": words.dictionary_encode(), "y": np.arange(12.0)})
    path, rng = tmp_path / f"a{suffix}", np.random.default_rng(0)
    if suffix == ".parquet":
        pq.write_table(table, path, compression="none")
    else:
        with pa.ipc.new_file(str(path), table.schema) as writer:
            writer.write_table(table)
    whole, n_read = path.read_bytes(), 0
    for place in range(len(whole)):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        with contextlib.suppress(fastols.FastOLSError):
            for rows in open_source(path).read(["g", "k", "y"], 1):
                pa.table(rows.columns).validate(full=True)
            n_read += 1
    assert 0 < n_read < len(whole)


@pytest.mark.slow
def test_periods_are_known_in_a_process_without_pandas_loaded(tmp_path):
    pd.DataFrame({"q": pd.period_range("2024Q1", periods=2, freq="Q")}).to_parquet(tmp_path / "a")
    code = """if True:
        import sys
        from fastols.data.sources.opening import open_source
        assert open_source(sys.argv[1]).types("q")[0].extension_name == "pandas.period"
    """
    subprocess.run([sys.executable, "-c", code, tmp_path / "a"], check=True)
