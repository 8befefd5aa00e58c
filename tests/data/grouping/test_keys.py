"""Keys of every type group by value, sort with null last, and come back in their own type."""

import datetime
import math
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastols
from tests.samples import in_batches

TEXTS = ["", "007", "7", "a rather long name, 1", "a rather long name, 2", "é"]
DAYS = [datetime.date(1960, 1, 1), datetime.date(2024, 2, 29)]
# Each list is in order.
KEYS = [
    (pa.int8(), [-128, 0, 127]),
    (pa.int64(), [-(2**63), 2**53, 2**53 + 1, 2**63 - 1]),
    (pa.uint8(), [0, 200, 255]),
    (pa.uint64(), [2**64 - 3, 2**64 - 1]),
    (pa.bool_(), [False, True]),
    *((kind, [-math.inf, -1.5, 0.0, 2.0]) for kind in (pa.float16(), pa.float32(), pa.float64())),
    *((kind, TEXTS) for kind in (pa.string(), pa.large_string(), pa.string_view())),
    (pa.dictionary(pa.int8(), pa.string()), TEXTS),
    *((kind, [b"a\0", b"ab", b"\xff\0"]) for kind in (pa.binary(), pa.binary(2), pa.binary_view())),
    *((kind, DAYS) for kind in (pa.date32(), pa.date64())),
    (pa.timestamp("ns", "UTC"), [pd.Timestamp(tick, tz="UTC") for tick in (1, 2, 10**18)]),
    (pa.time64("us"), [datetime.time(1), datetime.time(2)]),
    (pa.duration("s"), [datetime.timedelta(days=-1), datetime.timedelta(days=1)]),
    *(
        (make(5, 2), [Decimal("-1.10"), Decimal("1.01")])
        for make in (pa.decimal32, pa.decimal128, pa.decimal256)
    ),
    (pa.list_(pa.int32()), [[], [1], [1, 2], [1, None], [2]]),
    (
        pa.struct({"a": pa.int8(), "b": pa.string()}),
        [{"a": 1, "b": "z"}, {"a": 2, "b": "a"}, {"a": None, "b": None}],
    ),
    (pa.month_day_nano_interval(), [pa.MonthDayNano([0, 1, 0]), pa.MonthDayNano([1, 0, 0])]),
    (pa.uuid(), [uuid.UUID(int=1), uuid.UUID(int=2**100)]),
    (pa.run_end_encoded(pa.int32(), pa.string()), TEXTS),
    (pa.null(), []),
]


def key_array(values, kind):
    if pa.types.is_run_end_encoded(kind):
        return pc.run_end_encode(pa.array(values))
    if kind == pa.uuid():
        return pa.array([value and value.bytes for value in values], kind)
    return pa.array(values).cast(kind) if kind == pa.float16() else pa.array(values, kind)


@pytest.mark.parametrize("with_null", [False, True])
@pytest.mark.parametrize("order", ["sorted", "descending", "shuffled", "batches"])
@pytest.mark.parametrize(("kind", "values"), KEYS, ids=[str(kind) for kind, _ in KEYS])
def test_keys_of_any_type(kind, values, order, with_null):
    values = [*values, None] if with_null or not values else values
    places = np.repeat(np.arange(len(values)), 20)
    if order != "sorted":
        places = (
            places[::-1] if order == "descending" else np.random.default_rng(0).permutation(places)
        )
    table = pa.table(
        {"key": key_array([values[place] for place in places], kind), "y": places * 1.0}
    )
    fit = fastols.ols(in_batches(table, 7) if order == "batches" else table, y="y", x=[], by="key")
    assert fit.keys["key"].type == fit.coefficients()["key"].type == kind
    assert fit.keys["key"].to_pylist() == values
    assert fit.params[:, 0].tolist() == list(range(len(values)))
    assert [fit[(value,)].params[0] for value in values] == list(range(len(values)))


def test_zeros_of_either_sign_are_one_key_and_so_are_nans():
    keys = pa.array([None, math.nan, -0.0, 1.0, -math.nan, 0.0])
    fit = fastols.ols({"key": keys, "y": [5, 1, 2, 7, 3, 4]}, y="y", x=[], by="key")
    assert_allclose(fit.params[:, 0], [3, 7, 2, 5])
    assert fit[math.nan].params[0] == fit.params[2, 0]


@pytest.mark.parametrize("repeats", [1, 30])
def test_chunks_whose_dictionaries_differ_group_by_value(repeats):
    def chunk(indices, values):
        return pa.DictionaryArray.from_arrays(
            pa.array(np.repeat(indices, repeats).tolist(), pa.int8()), values
        )

    chunks = [chunk([0, 1, None, 2, 3], ["b", "a", "b", None]), chunk([0, 1], ["a", "c", "unused"])]
    y = np.repeat([2.0, 1, 4, 2, 4, 1, 3], repeats)
    for n_chunks, keys in ((1, ["a", "b", None]), (2, ["a", "b", "c", None])):
        key = pa.chunked_array(chunks[:n_chunks])
        fit = fastols.ols(pa.table({"key": key, "y": y[: len(key)]}), y="y", x=[], by="key")
        assert fit.keys["key"].to_pylist() == keys
        assert fit.statistics()["rss"].to_pylist() == [0] * len(keys)
        assert sum(fit.statistics()["n"].to_pylist()) == len(key)


def test_an_ordered_category_keeps_its_order_in_the_key_column():
    size = pd.Categorical(["low", "high", "mid"] * 2, ["low", "mid", "high"], ordered=True)
    keys = fastols.ols(pd.DataFrame({"size": size, "y": range(6)}), "y ~ 1", by="size").keys
    assert keys.to_pandas().sort_values("size")["size"].tolist() == ["low", "mid", "high"]


@pytest.mark.parametrize("kind", [pl.String, pl.Categorical, pl.Enum(["b", "a"])], ids=str)
def test_polars_text_keys(kind):
    frame = pl.DataFrame({"key": pl.Series(["b", "a", None] * 2, dtype=kind), "y": [2, 1, 3] * 2})
    fit = fastols.ols(frame, "y ~ 1", by="key")
    assert pl.from_arrow(fit.coefficients()).select("key", "estimate").rows() == [
        ("a", 1),
        ("b", 2),
        (None, 3),
    ]


rows = st.tuples(
    st.sampled_from([None, -5, 0, 10**12]), st.sampled_from([None, "a", "b"]), st.booleans()
)


@given(st.lists(rows, min_size=1, max_size=40), st.sampled_from([1, 9]))
def test_several_keys_match_a_dictionary(keys, repeats):
    keys = [key for key in keys for _ in range(repeats)]
    groups = {}
    for row, key in enumerate(keys):
        groups.setdefault(key, []).append(row)
    ordered = sorted(groups, key=lambda key: [(value is None, value) for value in key])
    columns = dict(zip("abc", map(list, zip(*keys, strict=True)), strict=True))
    fit = fastols.ols({**columns, "y": np.arange(len(keys))}, y="y", x=[], by=["a", "b", "c"])
    assert list(fit) == ordered
    assert_allclose(fit.params[:, 0], [np.mean(groups[key]) for key in ordered], atol=1e-12)
    assert_allclose(fit[ordered[-1]].params, fit.params[-1])
