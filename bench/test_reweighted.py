"""Logistic, Poisson and Huber fits. Rivals that fit group by group are timed on a sample."""

import functools

import numpy as np
import polars as pl
import polars_ds as pds
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import statsmodels.api as sm
from sklearn.linear_model import LogisticRegression

import fastols
from bench import workloads
from bench.agreement import assert_allclose
from bench.targets.reweighted import GROUPED, NUMPY, ONE_MODEL, POLARS_DS, POLARS_STATISTICS
from bench.turns import Contender

_SHARE = 10  # rivals fit one group in so many
_FITS = {
    "logistic": functools.partial(fastols.glm, family="binomial"),
    "Poisson": functools.partial(fastols.glm, family="poisson"),
    "Huber": fastols.huber,
}


@functools.lru_cache(maxsize=1)
def table_of(kind, shape):
    """Give centred predictors, since the rivals that follow gradients fail on any others."""
    rng = np.random.default_rng(0)
    key = np.repeat(np.arange(shape.groups), shape.rows)
    columns = {name: rng.normal(size=len(key)) for name in shape.names}
    linear = rng.normal(0.3, 0.3, shape.groups)[key]
    for values in columns.values():
        linear += rng.normal(0, shape.predictors**-0.5) * values
    y = {
        "logistic": lambda: rng.logistic(linear) > 0,
        "Poisson": lambda: rng.poisson(np.exp(linear)),
        "Huber": lambda: linear + rng.standard_t(3, len(key)),
    }[kind]()
    return pa.table({"key": key, **columns, "y": y.astype(float)})


def by_fastols(kind, data, shape):
    fit = _FITS[kind](data, y="y", x=shape.names, by=shape.by)
    return np.atleast_2d(fit.params), np.atleast_2d(fit.bse)


def arrays_of(table, shape):
    x = np.column_stack([np.ones(len(table)), *(table[name] for name in shape.names)])
    return x.reshape(-1, shape.rows, x.shape[1]), table["y"].to_numpy().reshape(-1, shape.rows)


def by_statsmodels(kind, table, shape):
    """Give the first group whose fit has a maximum, with its estimates and errors."""
    for group, (x, y) in enumerate(zip(*arrays_of(table[: 20 * shape.rows], shape), strict=True)):
        if kind == "Huber":
            fit = sm.RLM(y, x).fit(conv="coefs", tol=1e-12, maxiter=500)
        else:
            family = sm.families.Poisson() if kind == "Poisson" else sm.families.Binomial()
            fit = sm.GLM(y, x, family).fit(tol=1e-12, tol_criterion="params", maxiter=20)
        if abs(fit.params).max() < 3:
            return group, fit.params, fit.bse
    raise AssertionError("every group is nearly separated")


def by_numpy(x, y, n_steps=6):
    estimates = np.zeros((len(x), x.shape[2], 1))
    transposed = x.transpose(0, 2, 1)
    with np.errstate(over="ignore"):
        for _ in range(n_steps):
            mean = 1 / (1 + np.exp(-x @ estimates))
            information = transposed @ (x * (mean * (1 - mean))) + 1e-12 * np.eye(x.shape[2])
            estimates += np.linalg.solve(information, transposed @ (y[:, :, None] - mean))
    errors = np.sqrt(abs(np.diagonal(np.linalg.inv(information), axis1=1, axis2=2)))
    return estimates[:, :, 0], errors


def in_polars(kind, read, shape, expected, scale):
    """Give a plug-in as a rival. Its Huber fit finds the scale in another way, so is only near."""
    group, estimates, errors = expected
    if kind == "logistic":
        name, model = POLARS_DS, pds.logistic_reg(*shape.names, target="y")
    else:
        statistics = pytest.importorskip("polars_statistics")
        name, model = POLARS_STATISTICS, getattr(statistics, kind.lower())("y", *shape.names)

    def check(result):
        found = result.sort("key")["model"][group]
        if kind == "logistic":
            found = np.roll(np.ravel(found.to_list()), 1)
        else:
            found = [found["intercept"], *found["coefficients"]]
        assert_allclose(found, estimates, atol=errors.max() * (2 if kind == "Huber" else 0.01))

    return Contender(name, lambda: read().group_by("key").agg(model.alias("model")), check, scale)


@pytest.mark.parametrize("case", GROUPED)
def test_groups(contest, tmp_path, case):
    kind, shape = case.kind, case.shape.sized()
    table = table_of(kind, shape)
    group, *expected = by_statsmodels(kind, table, shape)

    def check(found, rtol=1e-6):
        assert_allclose([values[group] for values in found], expected, rtol=rtol)

    def prepared(rows, name):
        if case.source != "Parquet":
            return workloads.in_order(rows, case.source)
        pq.write_table(rows, tmp_path / name)
        return tmp_path / name

    def rivals():
        n_groups = max(shape.groups // _SHARE, min(shape.groups, 20))
        theirs = prepared(table[: n_groups * shape.rows], "sample.parquet")
        frame = None if case.source == "Parquet" else pl.from_arrow(theirs)

        def read():
            return pl.read_parquet(theirs) if frame is None else frame

        yield in_polars(kind, read, shape, (group, *expected), shape.groups / n_groups)
        if kind == "logistic" and not case.source:
            x, y = arrays_of(table, shape)
            yield Contender(NUMPY, lambda: by_numpy(x, y), functools.partial(check, rtol=1e-2))

    ours = prepared(table, "all.parquet")
    contest(lambda: by_fastols(kind, ours, shape), check, rivals())


@pytest.mark.parametrize("case", [ONE_MODEL])
def test_one_model(contest, case):
    shape = case.shape.sized()
    table = table_of(case.kind, shape)
    x, y = arrays_of(table, shape)
    expected = by_numpy(x, y, 7)

    def is_near(fit):
        assert_allclose(np.append(fit.intercept_, fit.coef_), expected[0][0], atol=0.01)

    def rivals():
        glum = pytest.importorskip("glum")
        predictors = np.ascontiguousarray(x[0, :, 1:])
        for name, model in {
            "scikit-learn": LogisticRegression(C=np.inf),
            "scikit-learn, newton-cholesky": LogisticRegression(C=np.inf, solver="newton-cholesky"),
            "glum": glum.GeneralizedLinearRegressor(family="binomial", alpha=0),
        }.items():
            yield Contender(name, functools.partial(model.fit, predictors, y[0]), is_near)

    def check(found):
        assert_allclose(found, expected, rtol=1e-6)

    contest(lambda: by_fastols(case.kind, table, shape), check, rivals())
