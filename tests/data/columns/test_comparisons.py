"""A comparison has one meaning: in a filter and in a formula, from every source."""

import datetime
import operator
from decimal import Decimal
from zoneinfo import ZoneInfo

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastols

SIGNS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
SIZES = ["small", "medium", "large"]
N_ROWS = 24


def lima(*fields):
    return datetime.datetime(2024, *fields, tzinfo=ZoneInfo("America/Lima"))


def exactly(*texts):
    return {text: Decimal(text) for text in texts}


# For each column: its type, the values that it may hold, and constants with their meanings.
COLUMNS = {
    "double": (pa.float64(), [-0.0, 0.5, 2.0, np.nan], {"0": 0, "0.5": 0.5, "-3": -3}),
    "single": (pa.float32(), [0.1, 0.2, 0.3, np.nan], {"0.2": 0.2, "0.25": 0.25, "1e60": 1e60}),
    "large": (
        pa.int64(),
        [-5, 2**53, 2**53 + 1],
        exactly("9007199254740993", "1e6", "-5.5", "1e30"),
    ),
    "byte": (pa.uint8(), [0, 7, 255], exactly("-1", "7", "7.5", "300")),
    "price": (
        pa.decimal128(6, 2),
        [Decimal("19.99"), Decimal("20")],
        exactly("19.99", "19.995", "20"),
    ),
    "flag": (pa.bool_(), [False, True], {"True": True, "0": False}),
    "text": (pa.string(), ["a", "b", "é"], {"'b'": "b", "'c'": "c"}),
    "size": (None, SIZES, {"'medium'": "medium", "'large'": "large"}),
    "day": (
        pa.date32(),
        [datetime.date(2024, 3, day) for day in (1, 2, 3)],
        {
            "'2024-03-02'": datetime.datetime(2024, 3, 2),
            "'2024-03-02 12:00'": datetime.datetime(2024, 3, 2, 12),
        },
    ),
    "moment": (
        pa.timestamp("us", "America/Lima"),
        [lima(3, 1, 22), lima(3, 2), lima(3, 2, 3)],
        {"'2024-03-02'": lima(3, 2), "'2024-03-02T05:00Z'": lima(3, 2)},
    ),
}
RNG = np.random.default_rng(0)
# Runs of one value make row groups whose statistics rule them out.
VALUES = {
    name: [[*values, None][at] for at in RNG.integers(len(values) + 1, size=N_ROWS // 2).repeat(2)]
    for name, (_, values, _) in COLUMNS.items()
}
TABLE = pa.table(
    {
        name: pa.array(VALUES[name], kind)
        if kind
        else pa.array(pd.Categorical(VALUES[name], SIZES, True))
        for name, (kind, _, _) in COLUMNS.items()
    }
    | {"row": range(N_ROWS)}
)


def meaning(name, value):
    if value is None or value != value:
        return None
    if name == "day" and type(value) is datetime.date:
        return datetime.datetime(*value.timetuple()[:3])
    return SIZES.index(value) if name == "size" else value


@st.composite
def comparisons(draw):
    """Give a comparison as text, and whether each row meets it: True, False or None."""
    name, sign = (
        draw(st.sampled_from(list(COLUMNS))),
        draw(st.sampled_from([*SIGNS, "in", "not in"])),
    )
    text, constant = draw(st.sampled_from(list(COLUMNS[name][2].items())))
    test = SIGNS[{"in": "==", "not in": "!="}.get(sign, sign)]
    values = [meaning(name, value) for value in VALUES[name]]
    results = [None if value is None else test(value, meaning(name, constant)) for value in values]
    return f"{name} {sign} {text if sign in SIGNS else f'[{text}]'}", results


NULL_TESTS = st.sampled_from(
    [
        (f"{name} is None", [meaning(name, value) is None for value in VALUES[name]])
        for name in COLUMNS
    ]
)


def negated(condition):
    return f"not ({condition[0]})", [None if holds is None else not holds for holds in condition[1]]


def joined(first, word, second):
    decisive = word == "or"
    results = [
        decisive if decisive in pair else None if None in pair else not decisive
        for pair in zip(first[1], second[1], strict=True)
    ]
    return f"({first[0]}) {word} ({second[0]})", results


CONDITIONS = st.recursive(
    comparisons() | NULL_TESTS,
    lambda inner: (
        inner.map(negated) | st.builds(joined, inner, st.sampled_from(["and", "or"]), inner)
    ),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    pq.write_table(TABLE, folder / "groups.parquet", row_group_size=2)
    pq.write_to_dataset(TABLE, folder / "lake", ["day", "flag"])
    pl.from_arrow(TABLE).with_columns(pl.col("size").cast(pl.Enum(SIZES))).write_parquet(
        folder / "polars.parquet", row_group_size=4
    )
    with pa.ipc.new_file(folder / "rows.arrow", TABLE.schema) as file:
        file.write_table(TABLE, 5)
    encoded = TABLE.set_column(6, "text", TABLE["text"].cast(pa.string_view()))
    encoded = encoded.set_column(1, "single", pc.run_end_encode(TABLE["single"]))
    frame = TABLE.to_pandas(
        types_mapper={pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}.get
    )
    files = [*folder.iterdir(), ds.dataset(folder / "groups.parquet")]
    return [TABLE, encoded, frame, pl.scan_parquet(folder / "polars.parquet"), *files]


def kept_rows(data, condition):
    return sorted(
        fastols.ols(data, "row ~ 1", filter=condition).diagnostics("row")["row"].to_pylist()
    )


@pytest.mark.slow
@settings(max_examples=120)
@given(condition=CONDITIONS)
def test_every_source_keeps_the_same_rows(sources, condition):
    text, results = condition
    for source in sources:
        assert kept_rows(source, text) == [row for row, holds in enumerate(results) if holds], (
            source
        )


@settings(max_examples=200)
@given(comparison=comparisons())
def test_a_formula_compares_as_a_filter_does(comparison):
    text, results = comparison
    means = fastols.ols(TABLE, f"I({text}) ~ 1", by="row").params[:, 0]
    assert [None if np.isnan(mean) else bool(mean) for mean in means] == results


def test_nan_in_another_writers_statistics(tmp_path):
    duckdb.from_arrow(TABLE.select(["double", "row"])).write_parquet(str(tmp_path / "rows.parquet"))
    for condition in ("double > 1", "double is None", "double != 2", "double == 0"):
        assert kept_rows(tmp_path / "rows.parquet", condition) == kept_rows(TABLE, condition)


def test_tuples_and_expressions_mean_the_same_as_text(sources):
    for source in sources:
        assert kept_rows(source, [("single", "<=", 0.2)]) == kept_rows(TABLE, "single <= 0.2")
        either = [[("day", "=", datetime.date(2024, 3, 1))], [("size", ">", "small")]]
        assert kept_rows(source, either) == kept_rows(
            TABLE, "day < '2024-03-02' or size != 'small'"
        )
        assert kept_rows(source, pc.field("double").is_null()) == kept_rows(TABLE, "double is None")
    for expression in (pc.field("single") <= 0.2, pc.field("size") > "medium"):
        with pytest.raises(fastols.FastOLSError, match="filter as text"):
            kept_rows(TABLE, expression)


def test_columns_compare_with_columns():
    days = np.array(["2024-03-01", "2024-03-02"], "M8[D]")
    rows = {"a": [2**53 + 1, 3], "b": [2.0**53, 3.0], "day": days, "row": [0, 1]}
    rows |= {"at": days + np.array([5, 0], "m8[h]"), "text": ["1 Mar 2024", "20 Feb 2025"]}
    assert (
        kept_rows(rows, "a > b")
        == kept_rows(rows, "at > day")
        == kept_rows(rows, "text == day")
        == [0]
    )
    assert kept_rows(rows, "text > '2024-12-31'") == [1]
    assert fastols.ols(rows, "I(at == day) ~ 1", by="row").params.ravel().tolist() == [0, 1]


@pytest.mark.parametrize(
    "comparison",
    [
        "day > 2000",
        "day > large",
        "double > '2024-01-01'",
        "text > 1",
        "size > 'huge'",
        "day > 'soon'",
    ],
)
def test_kinds_that_cannot_be_compared(comparison):
    for call in (
        {"formula": "row ~ 1", "filter": comparison},
        {"formula": f"row ~ I({comparison})"},
    ):
        with pytest.raises(fastols.FastOLSError, match=repr(comparison.split()[0])):
            fastols.ols(TABLE, **call)
