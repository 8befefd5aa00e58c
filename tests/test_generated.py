"""Generated formulas, keys, shapes and values give a result or our own error, and nothing else."""

import contextlib
import datetime

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

import fastols

FLOATS = st.one_of(st.sampled_from([0.0, 1.0, 2.0, 1e-310, 1e308, -1e308, None]), st.floats())
KINDS = {
    pa.float64(): FLOATS,
    pa.float32(): st.floats(width=32),
    pa.int64(): st.one_of(st.none(), st.integers(0, 3), st.integers(-(2**63), 2**63 - 1)),
    pa.uint8(): st.integers(0, 255),
    pa.bool_(): st.one_of(st.none(), st.booleans()),
    pa.string(): st.sampled_from(["a", "b", "", "1", "\0", "=é", None]),
    pa.timestamp("us"): st.one_of(st.none(), st.datetimes()),
    pa.date32(): st.dates(datetime.date(2020, 1, 1), datetime.date(2020, 3, 1)),
    pa.null(): st.none(),
}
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
        if name != "g" and draw(st.integers(0, 2)):
            columns[name] = pa.array(rng.uniform(1, 2, n_rows))
            continue
        kind = draw(st.sampled_from(list(KINDS)))
        values = pa.array(draw(st.lists(KINDS[kind], min_size=1, max_size=6)), kind)
        columns[name] = values.take(rng.integers(len(values), size=n_rows))
    return pa.table(columns)


def of_a_fit(fit, table):
    yield from (fit.coefficients, fit.statistics, fit.anova, fit.vif, fit.checks, fit.summary)
    yield from (
        fit.diagnostics,
        lambda: fit.predict(table, "confidence"),
        lambda: fit.update(table),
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


@settings(max_examples=1200)
@given(
    table=tables(),
    formula=FORMULAS,
    name=st.sampled_from(list(CALLS)),
    by=st.sampled_from([None, "g", ["g", "c"]]),
    weights=st.sampled_from([None, None, "w"]),
)
def test_any_job(table, formula, name, by, weights):
    call, methods = CALLS[name]
    try:
        result = call(table, formula, by=by, weights=weights)
    except fastols.FastOLSError as error:
        message = str(error)
        assert len(message) > 20
        return
    assert repr(result)
    for method in methods(result, table):
        with contextlib.suppress(fastols.FastOLSError):
            answer = method()
            if isinstance(answer, pa.Table):
                answer.validate(full=True)
