"""Generated formulas, keys, shapes and values give a result or our own error, and nothing else."""

import contextlib
import datetime
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import csv, feather

import fastols

FLOATS = st.one_of(st.sampled_from([0.0, 1.0, 2.0, 1e-310, 1e308, -1e308, None]), st.floats())
DAYS = st.dates(datetime.date(2020, 1, 1), datetime.date(2020, 3, 1))
TEXTS = st.sampled_from(["a", "b", "", "1", "\0", "=é", None])


def typed(kind, values):
    return st.lists(values, min_size=1, max_size=6).map(lambda drawn: pa.array(drawn, kind))


def from_pandas(make):
    return st.lists(st.integers(0, 4), min_size=1, max_size=6).map(
        lambda drawn: pa.array(pd.Series(make(drawn)))
    )


VALUES = st.one_of(
    typed(pa.float64(), FLOATS),
    typed(pa.float32(), st.floats(width=32)),
    typed(pa.float16(), st.floats(width=16)),
    typed(pa.int64(), st.none() | st.integers(0, 3) | st.integers(-(2**63), 2**63 - 1)),
    typed(pa.uint8(), st.integers(0, 255)),
    typed(pa.uint64(), st.integers(0, 2**64 - 1)),
    typed(pa.decimal32(5, 2), st.decimals(-9, 9, places=2)),
    typed(pa.decimal128(30, 2), st.none() | st.decimals(-9, 9, places=2)),
    typed(pa.bool_(), st.none() | st.booleans()),
    typed(pa.string(), TEXTS),
    typed(pa.string(), DAYS.map(str) | st.none()),
    typed(pa.binary(), st.binary(max_size=2)),
    typed(pa.timestamp("us"), st.none() | st.datetimes()),
    typed(pa.timestamp("s", "Europe/Oslo"), st.integers(0, 2**31)),
    typed(pa.date32(), DAYS),
    typed(pa.date32(), st.integers(-(2**31), 2**31 - 1)),
    typed(pa.time64("us"), st.times()),
    typed(pa.duration("ms"), st.integers(-(10**9), 10**9)),
    typed(pa.list_(pa.int8()), st.lists(st.integers(0, 2), max_size=2)),
    typed(pa.null(), st.none()),
    from_pandas(lambda drawn: pd.PeriodIndex.from_ordinals(drawn, freq="M")),
    from_pandas(lambda drawn: pd.cut(drawn, [-1, 1, 3])),
    from_pandas(lambda drawn: pd.Categorical.from_codes(drawn, list("edcba"), ordered=True)),
)
ENCODINGS = st.sampled_from(
    [
        *[lambda array: array] * 3,
        lambda array: array.dictionary_encode(),
        pc.run_end_encode,
        lambda array: array.cast(pa.string_view()) if array.type == pa.string() else array,
    ]
)
FILTERS = st.sampled_from(
    [
        *[None] * 9,
        "y > 0",
        "a != b",
        "g is not None",
        "c in [1, 2]",
        "g >= '2020-02-01'",
        "not g == 'a'",
    ]
)
ATOMS = st.sampled_from(
    [
        "a",
        "b",
        "c",
        "1",
        "0",
        ".",
        "C(c)",
        "C(b,Sum)",
        "log(a)",
        "poly(b,2)",
        "scale(a)",
        "I(a^b)",
        "I(a/b>c)",
        "I(a>c)",
        "I(b=='a')",
        "I(c<'2020-02-01')",
        "center(c,pooled=True)",
        "offset(b)",
        "(a",
        ")",
        "``",
        "nothing",
    ]
)
FORMULAS = st.one_of(
    st.sampled_from(["y ~ a", "y ~ a + b", "y + c ~ a", "y ~ a * c"]),
    st.recursive(
        ATOMS,
        lambda inner: st.builds("{} {} {}".format, inner, st.sampled_from("++++:*-/^~|"), inner),
        max_leaves=4,
    ).map("y ~ {}".format),
)


@st.composite
def tables(draw):
    n_rows, rng = draw(st.sampled_from([0, 1, 2, 5, 9, 40, 300])), np.random.default_rng(0)
    columns = {}
    for name in "yabcgw":
        if name != "g" and draw(st.integers(0, 4)):
            columns[name] = pa.array(rng.uniform(1, 2, n_rows))
            continue
        values = draw(VALUES)
        columns[name] = values.take(rng.integers(len(values), size=n_rows))
        with contextlib.suppress(pa.ArrowNotImplementedError):
            columns[name] = draw(ENCODINGS)(columns[name])
    return pa.table(columns)


def saved(write, name):
    def save(table, folder):
        write(table, folder / name)
        return folder / name

    return save


SOURCES = {
    "table": lambda table, _: table,
    "chunks": lambda table, _: pa.Table.from_batches(table.to_batches(7), table.schema),
    "pandas": lambda table, _: table.to_pandas(),
    "polars": lambda table, _: pl.from_arrow(table.replace_schema_metadata()).lazy(),
    "dataset": lambda table, _: ds.dataset(table),
    "parquet": saved(lambda *pair: pq.write_table(*pair, row_group_size=16), "rows.parquet"),
    "arrow": saved(feather.write_feather, "rows.arrow"),
    "csv": saved(csv.write_csv, "rows.csv"),
    "jsonl": saved(
        lambda table, path: table.to_pandas().to_json(path, orient="records", lines=True),
        "rows.jsonl",
    ),
}


def as_source(table, name, folder):
    """Give the table in another form, if the library that makes that form takes its types."""
    odd_types = (pa.types.is_run_end_encoded, pa.types.is_dictionary, pa.types.is_decimal32)
    is_odd = any(test(kind) for kind in table.schema.types for test in odd_types)
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        if not is_odd or name not in ("pandas", "polars", "jsonl"):  # some of those abort
            return SOURCES[name](table, folder)
    return table


def of_a_fit(fit, table):
    yield from (fit.coefficients, fit.statistics, fit.anova, fit.vif, fit.checks, fit.summary)
    yield from (
        fit.diagnostics,
        lambda: fit.predict(table, "confidence"),
        lambda: fit.update(table, filter=False, allow_repeats=True),
    )


def of_neighbours(model, table):
    yield from (lambda: model.predict(table, spread=True), lambda: model.neighbors(table))
    yield from (model.statistics, lambda: model.cross_validate([1, 2], folds=2))


CALLS = {
    "ols": (fastols.ols, of_a_fit),
    "robust": (
        lambda *job, **more: fastols.ols(*job, cov="cluster", cluster="c", **more),
        of_a_fit,
    ),
    "rolling": (
        lambda *job, **more: fastols.rolling(*job, window=4, order_by="c", **more),
        of_a_fit,
    ),
    "periods": (
        lambda *job, **more: fastols.rolling(*job, window=None, half_life=2, every=3, **more),
        of_a_fit,
    ),
    "durations": (
        lambda *job, **more: fastols.rolling(
            *job, window="9d", half_life="1d", order_by="g", **more
        ),
        of_a_fit,
    ),
    "scan": (fastols.scan, lambda found, _: (found.coefficients, found.summary)),
    "knn": (lambda *job, **more: fastols.knn(*job, k=2, **more), of_neighbours),
    "scaled": (
        lambda *job, **more: fastols.knn(*job, k="cv", scale=True, weighting="distance", **more),
        of_neighbours,
    ),
    "compare": (fastols.compare, lambda result, _: (result.errors, result.best)),
    "best_subset": (fastols.best_subset, lambda found, _: (found.models, found.best)),
    "stepwise": (fastols.stepwise, lambda found, _: (found.models, found.best)),
    "lasso": (
        lambda *job, **more: fastols.lasso(*job, alpha=0.1, **more),
        lambda fit, _: (fit.path,),
    ),
}


def outcome(method):
    """Give a call's result, or None for an error of ours, which must say something."""
    try:
        return method()
    except fastols.FastOLSError as error:
        message = str(error)
    assert len(message) > 20
    return None


@pytest.mark.slow
def test_any_job(tmp_path):
    # Hypothesis draws constants from every loaded module, so only a new process repeats its cases.
    code = (
        "import pathlib, sys, tests.conftest, tests.test_generated as generated; "
        "generated.try_jobs(pathlib.Path(sys.argv[1]))"
    )
    command = [sys.executable, "-W", "error::RuntimeWarning:fastols", "-c", code, tmp_path]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def try_jobs(tmp_path):
    tried, succeeded = Counter(), Counter()

    @settings(max_examples=1500, suppress_health_check=list(HealthCheck), report_multiple_bugs=True)
    @given(
        table=tables(),
        source=st.sampled_from(list(SOURCES)),
        formula=FORMULAS,
        name=st.sampled_from(list(CALLS)),
        options=st.fixed_dictionaries(
            {
                "by": st.sampled_from([None, "g", ["g", "c"]]),
                "weights": st.sampled_from([None, None, "w"]),
                "filter": FILTERS,
            }
        ),
    )
    def run(table, source, formula, name, options):
        (call, methods), data = CALLS[name], as_source(table, source, tmp_path)
        result = outcome(lambda: call(data, formula, **options))
        tried.update([name, source])
        if result is None:
            return
        succeeded.update([name, source])
        assert repr(result)
        for answer in map(outcome, methods(result, data)):
            if isinstance(answer, pa.Table):
                answer.validate(full=True)
        if hasattr(result, "save") and not isinstance(result, fastols.RollingFit):
            result.save(tmp_path / "model.parquet")
            assert fastols.load(tmp_path / "model.parquet").keys.schema == result.keys.schema

    run()
    # If nearly every call were refused, the test would show nothing.
    assert succeeded.total() > tried.total() / 4, (succeeded, tried)
    assert succeeded.keys() == {*CALLS, *SOURCES}
