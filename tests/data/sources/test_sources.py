"""Every kind of input gives the same fit."""

import datetime

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pytest
from numpy.testing import assert_allclose

import fastols
from tests.samples import (
    B_PARAMS,
    B_X,
    B_Y,
    assert_same_fit,
    grouped,
    in_batches,
    matrix,
    shuffled,
    with_columns,
)

TABLE = grouped([40, 300, 7, 1000])
MODEL = {"y": "y", "x": ["x0", "x1", "x2"], "by": "g", "weights": "w"}


class Exporter:
    def __init__(self, data=TABLE):
        self.data = data

    def __arrow_c_stream__(self, requested_schema=None):
        return self.data.__arrow_c_stream__(requested_schema)


def misaligned(column):
    data = pa.py_buffer(b"_" + column.to_numpy().tobytes())[1:]
    return pa.Array.from_buffers(column.type, len(column), [None, data])


FORMS = {
    "batch": lambda: TABLE.to_batches()[0],
    "reader": lambda: in_batches(TABLE, 100),
    "dataset": lambda: ds.dataset(TABLE),
    "scanner": lambda: ds.dataset(TABLE).scanner(),
    "exporter": Exporter,
    "pandas": lambda: TABLE.to_pandas().assign(unused=[object()] * len(TABLE)),
    "pandas index": lambda: TABLE.to_pandas().set_index("g"),
    "pandas nullable": lambda: TABLE.to_pandas().convert_dtypes(),
    "pandas arrow": lambda: TABLE.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda: pl.from_arrow(TABLE),
    "duckdb": lambda: duckdb.from_arrow(TABLE),
    "lists": TABLE.to_pydict,
    "series": lambda: pl.from_arrow(TABLE).to_dict(),
    "records": lambda: TABLE.to_pandas().to_records(),
    "big-endian": lambda: {
        name: TABLE[name].to_numpy().astype(">f8") for name in TABLE.column_names
    },
    "reversed views": lambda: {name: TABLE[name].to_numpy()[::-1] for name in TABLE.column_names},
    "misaligned": lambda: pa.table(
        [misaligned(column) for column in TABLE.columns], TABLE.schema.names
    ),
    "uneven chunks": lambda: with_columns(
        TABLE, x0=pa.chunked_array(TABLE["x0"][:5].chunks + TABLE["x0"][5:].chunks)
    ),
    "run-end": lambda: with_columns(TABLE, x0=pc.run_end_encode(TABLE["x0"])),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_data(form):
    assert_same_fit(fastols.ols(FORMS[form](), **MODEL), fastols.ols(TABLE, **MODEL), 1e-11)


@pytest.mark.parametrize("start", range(9))
@pytest.mark.parametrize("kind", ["float64", "float32", "int16", "int64", "bool"])
def test_sliced_columns_with_nulls(kind, start):
    rng = np.random.default_rng(0)
    values, holes = rng.integers(-2, 3, len(TABLE)).astype(kind), rng.random(len(TABLE)) < 0.2
    for arrange in (lambda table: table[start:], lambda table: shuffled(table)[start:]):
        fit = fastols.ols(arrange(with_columns(TABLE, x0=pa.array(values, mask=holes))), **MODEL)
        assert_same_fit(
            fit,
            fastols.ols(arrange(with_columns(TABLE, x0=np.where(holes, np.nan, values))), **MODEL),
        )


def test_a_column_of_nothing_but_nulls():
    assert "4 too_few_rows" in repr(
        fastols.ols(with_columns(TABLE, x0=pa.nulls(len(TABLE))), **MODEL)
    )


DAYS = [datetime.date(2024, 1, day) for day in B_X]
MOMENTS = [datetime.datetime(2024, 1, 1, 0, 0, second) for second in B_X]


@pytest.mark.parametrize(
    ("x", "origin"),
    [
        *((pa.array(DAYS, kind), 19722) for kind in (pa.date32(), pa.date64())),
        (np.array(DAYS, "M8[D]"), 19722),
        *((pa.array(MOMENTS, pa.timestamp(unit)), 1704067200) for unit in ("s", "ms", "us", "ns")),
        (pa.array(MOMENTS, pa.timestamp("ns", "Asia/Tokyo")), 1704067200),
        (pd.Series(MOMENTS), 1704067200),
        *(
            (pa.array([moment.time() for moment in MOMENTS], kind), 0)
            for kind in (pa.time32("ms"), pa.time64("ns"))
        ),
        (np.array(B_X, "m8[s]").astype("m8[us]"), 0),
    ],
)
def test_dates_count_days_and_times_count_seconds(x, origin):
    assert_allclose(
        fastols.ols({"x": x, "y": B_Y}, "y ~ x").params, [0.5 - 0.8 * origin, 0.8], rtol=1e-13
    )


@pytest.mark.parametrize("arrange", [lambda table: table, shuffled], ids=["sorted", "shuffled"])
def test_nanoseconds_keep_their_digits(arrange):
    ticks = 1_700_000_000_123_456_789 + np.tile(B_X, 50)
    table = pa.table(
        {"g": np.arange(200) // 4, "x": pa.array(ticks, pa.timestamp("ns")), "y": B_Y * 50}
    )
    assert_allclose(fastols.ols(arrange(table), "y ~ x", by="g").params[:, 1], 0.8e9, rtol=1e-12)


@pytest.mark.parametrize("n_predictors", [1, 3, 8, 9, 20, 45])
@pytest.mark.parametrize("layout", ["C", "F", "strided", "float32"])
def test_matrices_in_any_layout(layout, n_predictors):
    table = grouped([60, 700, 61], n_predictors)
    names = [f"x{index}" for index in range(n_predictors)]
    x = matrix(table, names).astype(np.float32).astype(np.float64)
    x[5, -1] = np.nan
    expected = fastols.ols(
        with_columns(table, **dict(zip(names, x.T, strict=True))), y=["y", "w"], x=names, by="g"
    )
    forms = {
        "C": x,
        "F": np.asfortranarray(x),
        "strided": np.repeat(x, 2, axis=1)[:, ::2],
        "float32": x.astype(np.float32),
    }
    fit = fastols.ols(x=forms[layout], y=matrix(table, ["y", "w"]), by=table["g"].to_numpy())
    assert fit.terms == ["Intercept", *names]
    assert fit.keys.to_pylist()[1] == {"group": 0, "target": "y1"}
    assert_same_fit(fit, expected)


@pytest.mark.parametrize(
    ("n_models", "n_rows"), [(1, 10), (13, 9), (3, 400), (9000, 33), (0, 5), (4, 0)]
)
def test_stacks(n_models, n_rows):
    table = grouped([n_rows] * n_models) if n_models else grouped([1])[:0]
    x = matrix(table, MODEL["x"]).reshape(n_models, n_rows, 3)
    y, weights = (table[name].to_numpy().reshape(n_models, n_rows) for name in ("y", "w"))
    fit = fastols.ols(x=x, y=y, weights=weights)
    assert fit.keys["model"].to_pylist() == list(range(n_models))
    assert fit.params.shape == (n_models, 4)
    if n_rows:
        assert_same_fit(fit, fastols.ols(table, **MODEL))


def test_masked_values_are_missing():
    x = np.ma.masked_equal([*B_X, 99], 99)
    for form in (x, x[:, None]):
        assert_allclose(fastols.ols(x=form, y=[*B_Y, 0]).params, B_PARAMS)


def test_a_frame_passed_as_x_keeps_its_names():
    frame = TABLE.to_pandas()
    fit = fastols.ols(x=frame[["x2", "w"]], y=frame["y"])
    assert fit.terms == ["Intercept", "x2", "w"]
    assert_same_fit(fit, fastols.ols(TABLE, "y ~ x2 + w"))


@pytest.mark.usefixtures("_tiny_chunks")
def test_an_exporter_that_proves_to_be_one_shot():
    table = with_columns(TABLE, x1=TABLE["x0"].to_numpy() + 1e-4 * TABLE["x1"].to_numpy())
    fit = fastols.ols(Exporter(in_batches(table, 100)), **MODEL)
    assert_same_fit(fit, fastols.ols(table, **MODEL), 1e-8)
    with pytest.raises(fastols.DataError, match="only once"):
        fastols.ols(Exporter(in_batches(table, 100)), "y ~ center(x0)")


def test_a_stream_that_fails_is_not_taken_for_complete():
    def batches():
        yield TABLE.to_batches()[0]
        raise OSError("the disk went away")

    with pytest.raises(fastols.DataError, match="the disk went away"):
        fastols.ols(pa.RecordBatchReader.from_batches(TABLE.schema, batches()), **MODEL)
