"""Data and comparisons that many tests share."""

import formulaic
import numpy as np
import pandas as pd
import pyarrow as pa
import statsmodels.api as sm
from numpy.testing import assert_allclose

B_X, B_Y = [1, 2, 3, 4], [1, 3, 2, 4]
B_PARAMS, B_BSE = [0.5, 0.8], [1.35**0.5, 0.18**0.5]


def grouped(sizes, n_predictors=3, seed=0):
    """Give a table sorted by `g`, with predictors x0, x1, ..., a target y and weights w."""
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(len(sizes)), sizes)
    x = rng.normal(size=(n_predictors, len(g))) + rng.uniform(-20, 20, (n_predictors, 1))
    y = rng.normal(size=n_predictors) @ x + g % 7 + rng.normal(size=len(g))
    predictors = {f"x{index}": column for index, column in enumerate(x)}
    return pa.table({"g": g, **predictors, "y": y, "w": rng.uniform(0.2, 5, len(g))})


def predictors(table):
    return [name for name in table.column_names if name.startswith("x")]


def matrix(table, names):
    return np.column_stack([table[name].to_numpy() for name in names])


def shuffled(table, seed=1):
    return table.take(np.random.default_rng(seed).permutation(len(table)))


def with_columns(table, **columns):
    return pa.table({**{name: table[name] for name in table.column_names}, **columns})


def in_batches(table, n_rows):
    return pa.RecordBatchReader.from_batches(table.schema, table.to_batches(n_rows))


def only_row(table):
    (row,) = table.to_pylist()
    return row


def assert_same_fit(fit, expected, rtol=1e-9):
    """Compare estimates in units of their errors, and everything else relatively."""
    assert fit.statistics()["status"].equals(expected.statistics()["status"])
    assert np.array_equal(np.isnan(fit.params), np.isnan(expected.params))
    size = np.fmax(abs(expected.params), expected.bse)
    assert not (abs(fit.params - expected.params) > rtol * size).any()
    assert_allclose(fit.bse, expected.bse, rtol=rtol)
    for name in ("n", "n_dropped", "rss", "tss", "log_lik"):
        assert_allclose(fit.statistics()[name], expected.statistics()[name], rtol=rtol)


def mixed(n_rows=240, seed=0):
    """Give a data frame with numbers, factors, groups, clusters, an order and weights."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "x": rng.normal(10, 2, n_rows),
            "z": rng.uniform(1, 4, n_rows),
            "k": rng.integers(1, 5, n_rows),
            "a": rng.choice(["p", "q", "r"], n_rows),
            "b": rng.choice(["v", "u"], n_rows),
            "size": pd.Categorical(rng.choice(["lo", "mid", "hi"], n_rows), ["lo", "mid", "hi"]),
            "odd name": rng.uniform(1, 2, n_rows),
            "g": rng.integers(0, 3, n_rows),
            "firm": rng.integers(0, 15, n_rows),
            "time": rng.permutation(n_rows),
            "w": rng.uniform(0.3, 3, n_rows),
        }
    )
    noise = rng.normal(size=n_rows) * frame["z"]
    return frame.assign(y=40 + frame["x"] + frame["z"] ** 2 + 2 * (frame["a"] == "q") + noise)


def oracle(frame, formula, weights=None, **options):
    """Fit statsmodels to formulaic's columns."""
    y, x = formulaic.model_matrix(formula, frame)
    model = sm.WLS(y, x, frame[weights]) if weights else sm.OLS(y, x)
    return model.fit(use_t=True, **options)
