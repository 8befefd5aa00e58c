"""Row filters, and what they spare a lake from reading."""

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import fastols
from tests.samples import assert_same_fit, in_batches, mixed

FRAME = mixed().assign(day=pd.date_range("2024-01-01", periods=240, tz="Asia/Tokyo"))
FRAME.loc[::9, "w"] = None


@pytest.fixture
def lake(tmp_path):
    pq.write_to_dataset(
        pa.table(FRAME), tmp_path / "lake", ["k"], row_group_size=20, use_threads=False
    )
    return tmp_path / "lake"


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("k >= 2 and a != 'q'", (FRAME.k >= 2) & (FRAME.a != "q")),
        (
            "not 8 < x <= 11 or `odd name` > z",
            ~FRAME.x.between(8, 11) | (FRAME["odd name"] > FRAME.z),
        ),
        ("size in ['lo', 'hi'] and k not in (1,)", (FRAME["size"] != "mid") & (FRAME.k != 1)),
        ("day >= '2024-03-01' and w is not None", (FRAME.index >= 60) & FRAME.w.notna()),
        (pc.field("time") * 2 < 300, FRAME.time < 150),
        ([("k", "=", 3)], FRAME.k == 3),
        ("k > 99", FRAME.k > 99),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_filter_is_as_if_the_rows_were_absent(lake, condition, kept):
    expected = fastols.ols(FRAME[kept], "y ~ x + z", by="g")
    dataset = ds.dataset(lake, partitioning="hive")
    for data in (FRAME, lake, dataset, in_batches(pa.table(FRAME), 50)):
        assert_same_fit(fastols.ols(data, "y ~ x + z", by="g", filter=condition), expected)
    fit = fastols.ols(FRAME, "y ~ x + z", by="g", filter=condition)
    assert_allclose(fit.diagnostics()["residual"], expected.diagnostics()["residual"])
    assert fit.predict(FRAME, filter=condition).equals(fit.predict(FRAME[kept]))


def damage(path, row_group):
    column = pq.read_metadata(path).row_group(row_group).column(0)
    with path.open("rb+") as file:
        file.seek(column.dictionary_page_offset)
        file.write(b"\xff" * 30)


@pytest.mark.parametrize("as_dataset", [False, True])
def test_what_cannot_match_is_not_read(lake, as_dataset):
    first, second = sorted(lake.rglob("*.parquet"))[:2]
    damage(first, 0)
    damage(second, 2)
    data = ds.dataset(lake, partitioning="hive") if as_dataset else lake
    fit = fastols.ols(data, "y ~ x", filter="k > 1 and day < '2024-02-01'")
    assert_same_fit(fit, fastols.ols(FRAME[:31].query("k > 1"), "y ~ x"))
    with pytest.raises(fastols.DataError, match=f"k=2.{second.name}"):
        fastols.ols(data, "y ~ x", filter="k > 1")


def test_a_dataset_keeps_its_own_filter_and_names_a_file_that_lacks_a_column(lake):
    dataset = ds.dataset(lake, partitioning="hive").filter(pc.field("x") > 9)
    assert_same_fit(
        fastols.ols(dataset, "y ~ x", filter="k < 3"),
        fastols.ols(FRAME.query("x > 9 and k < 3"), "y ~ x"),
    )
    pq.write_table(pa.table({"y": [1.0]}), lake / "k=4" / "short.parquet")
    with pytest.raises(fastols.ColumnError, match=r"short\.parquet has no column 'x'"):
        fastols.ols(ds.dataset(lake, partitioning="hive"), "y ~ x")


@pytest.mark.parametrize(
    "condition", ["k = 2", "kk > 2", "a > 2", "x", "open('f')", 5, pc.field("no") > 1], ids=str
)
def test_a_faulty_filter(condition):
    with pytest.raises(fastols.ArgumentError, match="Cannot apply the filter"):
        fastols.ols(FRAME, "y ~ x", filter=condition)
