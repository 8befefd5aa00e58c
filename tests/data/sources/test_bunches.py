"""Many small Parquet files, which are decoded together."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastols
from fastols.data.sources import bunches, file_cache
from fastols.data.sources.parquet import ParquetFile
from tests.samples import assert_same_fit

N_FILES, N_ROWS = 50, 30


def day(number):
    rng = np.random.default_rng(number)
    x, count = rng.normal(size=N_ROWS), rng.integers(0, 9, N_ROWS)
    return pa.table(
        {
            "y": pa.array(x + count + rng.normal(size=N_ROWS), mask=rng.random(N_ROWS) < 0.1),
            "x": x,
            "count": count,
            "shop": rng.choice(["a", "b", "\u00e9"], N_ROWS),
            "unused": [[1, 2]] * N_ROWS,
        }
    )


def write_lake(folder, change=lambda number, table: table, **options):
    """Write a file for each day, and give all the rows."""
    for number in range(N_FILES):
        (folder / f"day={number + 10}").mkdir()
        path = folder / f"day={number + 10}" / "rows.parquet"
        pq.write_table(change(number, day(number)), path, **options)
    days = pa.array(np.arange(N_FILES).repeat(N_ROWS) + 10)
    return pa.concat_tables(map(day, range(N_FILES))).append_column("day", days)


def recast(table, name, kind):
    return table.set_column(table.column_names.index(name), name, table[name].cast(kind))


CHANGES = {
    "alike": lambda number, table: table,
    "reordered": lambda number, table: table.select([4, 3, 2, 1, 0]) if number % 7 < 3 else table,
    "retyped": lambda number, table: recast(table, "count", "int8") if number < 20 else table,
    "encoded": lambda number, table: table.set_column(3, "shop", table[3].dictionary_encode()),
    "noted": lambda number, table: table.replace_schema_metadata({"number": str(number)}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_rows_keep_their_order_and_their_folders(tmp_path, change):
    table, formula = write_lake(tmp_path, CHANGES[change]), "y ~ x + count + day"
    fit, expected = (fastols.ols(data, formula, by="shop", cov="HC3") for data in (tmp_path, table))
    assert_allclose(fit.params, expected.params, rtol=1e-10)
    assert_allclose(fit.bse, expected.bse, rtol=1e-10)
    scores = fit.predict(tmp_path, keep=["day", "x"])
    assert scores["day"].equals(table["day"])
    assert scores["x"].equals(table["x"])
    assert_allclose(scores["prediction"], expected.predict(table)["prediction"], atol=1e-10)


@pytest.mark.parametrize(
    "condition",
    [
        pc.field("day") != 13,
        pc.field("day").isin([12, 14, 40]),
        pc.field("count") > 2,
        (pc.field("count") > 2) & (pc.field("day") != 13),
    ],
)
def test_a_filter_leaves_gaps(tmp_path, condition):
    table = write_lake(tmp_path).filter(condition)
    fit = fastols.ols(tmp_path, "y ~ x", by="day", filter=condition)
    assert_same_fit(fit, fastols.ols(table, "y ~ x", by="day"))


def test_bits_depend_on_neither_threads_nor_the_cache(tmp_path, monkeypatch):
    write_lake(tmp_path)
    expected = fastols.ols(tmp_path, "y ~ x + count + shop", threads=1).params
    for room in (0, 30_000, 2**28):
        monkeypatch.setattr(file_cache, "_CACHE_BYTES", room)
        assert_array_equal(
            fastols.ols(tmp_path, "y ~ x + count + shop", threads=3).params, expected
        )


@pytest.fixture
def decoded_columns(monkeypatch):
    """List the columns of each decoding of a file."""
    calls, read_whole = [], ParquetFile.read_whole

    def counted(file, names):
        calls.append(set(names))
        return read_whole(file, names)

    monkeypatch.setattr(ParquetFile, "read_whole", counted)
    return calls


def test_all_passes_share_one_decoding(tmp_path, decoded_columns):
    write_lake(tmp_path)
    fastols.ols(tmp_path, "y ~ center(`x`) + shop", cov="HC1").diagnostics()
    assert decoded_columns == [{"y", "x", "shop"}] * N_FILES


def test_files_that_a_filter_rules_out_are_not_decoded(tmp_path, decoded_columns):
    write_lake(tmp_path)
    fastols.ols(tmp_path, "y ~ x", filter="day < 15")
    assert len(decoded_columns) == 5


def test_a_filter_on_stored_columns_shares_the_decoding(tmp_path, decoded_columns):
    write_lake(tmp_path)
    fastols.ols(tmp_path, "y ~ x", filter="count < 5")
    assert decoded_columns == [{"y", "x", "count"}] * N_FILES


def test_what_is_kept_is_bounded(tmp_path, monkeypatch, decoded_columns):
    monkeypatch.setattr(bunches, "_KEPT_BYTES", 8 * 2 * 20 * N_ROWS)
    write_lake(tmp_path)
    fastols.ols(tmp_path, "y ~ x", cov="HC1", threads=1).diagnostics()
    assert N_FILES < len(decoded_columns) < 3 * N_FILES


def damage_column(path, place):
    column = pq.read_metadata(path).row_group(0).column(place)
    data = bytearray(path.read_bytes())
    data[column.data_page_offset + column.total_compressed_size - 5] ^= 0xFF
    path.write_bytes(data)


def test_a_damaged_file_is_named_only_if_the_damage_is_read(tmp_path):
    table = write_lake(tmp_path, write_page_checksum=True, use_dictionary=False)
    damage_column(tmp_path / "day=33" / "rows.parquet", 2)
    with pytest.raises(fastols.DataError, match="day=33"):
        fastols.ols(tmp_path, "y ~ x + count")
    formula = "y ~ x + count - count"
    assert_same_fit(fastols.ols(tmp_path, formula), fastols.ols(table, formula))


def test_text_that_is_not_utf8_is_refused(tmp_path):
    def spoil(number, table):
        shops = pa.array([b"\xff"] * N_ROWS).view(pa.string())
        return table.set_column(3, "shop", shops) if number == 23 else table

    write_lake(tmp_path, spoil)
    with pytest.raises(fastols.DataError, match="day=33"):
        fastols.ols(tmp_path, "y ~ x", by="shop")


def test_a_changed_file_is_noticed_though_its_rows_are_kept(tmp_path):
    write_lake(tmp_path)
    fit, path = (
        fastols.ols(tmp_path, "y ~ x + shop", by="day"),
        tmp_path / "day=33" / "rows.parquet",
    )
    pq.write_table(day(99), path)
    os.utime(path, (0, 0))
    with pytest.raises(fastols.DataError, match=r"day=33.* has changed"):
        fit.diagnostics()


def test_the_first_file_says_which_column_is_an_index(tmp_path):
    def with_index(number, table):
        notes = {"pandas": '{"index_columns": ["count"]}'} if number == 0 else None
        return table.select(["y", "x", "count"]).replace_schema_metadata(notes)

    write_lake(tmp_path, with_index)
    assert fastols.ols(tmp_path, "y ~ .", threads=4).terms == ["Intercept", "x", "day"]


def test_a_file_that_lacks_a_column_is_named(tmp_path):
    write_lake(tmp_path, lambda number, table: table.drop(["x"]) if number >= 23 else table)
    with pytest.raises(fastols.ColumnError, match=r"day=33.* has no column 'x'"):
        fastols.ols(tmp_path, "y ~ x")
