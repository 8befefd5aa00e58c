"""Rolling windows, many targets and scans."""

import functools

import numpy as np
import pandas as pd
import polars as pl
import polars_ds as pds
import pyarrow as pa
import pytest
import statsmodels.api as sm
from scipy import linalg, special, stats
from statsmodels.regression.rolling import RollingOLS

import fastols
from bench import workloads
from bench.agreement import assert_allclose
from bench.targets import LONG_SERIES, MANY_TARGETS, PANEL, ROLLS, SCANS
from tests.samples import matrix

SAMPLE_ROWS = 100_000  # that statsmodels rolls over; its time is scaled to the whole


def last_window(table, roll):
    rows = table[-roll.window :]
    x = matrix(rows, roll.shape.names)
    return sm.OLS(rows["y"].to_numpy(), sm.add_constant(x - x.mean(axis=0))).fit("qr")


def roll_with_fastols(table, roll):
    shape = roll.shape
    return fastols.rolling(table, y="y", x=shape.names, by=shape.by, window=roll.window)


@pytest.mark.parametrize("contender", ["fastols", "polars-ds"])
@pytest.mark.parametrize("roll", ROLLS, ids=str)
def test_rolling(timed, roll, contender):
    shape, table = roll.shape, workloads.table_of(roll.shape)
    table = workloads.nearly_collinear(table) if "collinear" in roll.layout else table
    oracle = last_window(table, roll)
    if "date" in roll.layout:
        table = table.take(np.arange(len(table)).reshape(shape.groups, -1).T.ravel())

    def check(slopes, tolerance):
        assert_allclose(slopes / oracle.bse[1:], oracle.tvalues[1:], atol=tolerance, rtol=0)

    if contender == "fastols":
        timed(
            str(roll),
            contender,
            lambda: roll_with_fastols(table, roll).params,
            lambda params: check(params[-1, 1:], 1e-5),
        )
        return
    # Its updates drift on data far from zero, so it is given centred columns, and is not checked
    # on collinear ones.
    frame = (
        pl.from_arrow(table).rechunk().with_columns(pl.exclude("key") - pl.exclude("key").mean())
    )
    fit = pds.rolling_lin_reg(*shape.names, target="y", window_size=roll.window, add_bias=True)
    query = frame.lazy().select((fit.over("key") if shape.by else fit).struct.field("coeffs"))
    tolerance = np.inf if "collinear" in roll.layout else 0.1
    timed(
        str(roll),
        contender,
        query.collect,
        lambda result: check(result["coeffs"][-1].to_numpy()[:-1], tolerance),
    )


@pytest.mark.parametrize("contender", ["fastols", "statsmodels"])
@pytest.mark.parametrize("roll", [LONG_SERIES, PANEL], ids=str)
def test_rolling_with_errors(timed, roll, contender):
    table, shape = workloads.table_of(roll.shape), roll.shape
    oracle, sample = last_window(table, roll), table[-SAMPLE_ROWS:]
    length = min(shape.rows, SAMPLE_ROWS)
    x = sm.add_constant(matrix(sample, shape.names)).reshape(-1, length, shape.predictors + 1)

    def by_fastols():
        fit = roll_with_fastols(table, roll)
        return fit.params, fit.bse, fit.rsquared

    def by_statsmodels():
        pairs = zip(sample["y"].to_numpy().reshape(-1, length), x, strict=True)
        fits = [RollingOLS(*pair, roll.window).fit() for pair in pairs]
        return [(fit.params, fit.bse, fit.rsquared) for fit in fits][-1]

    def check(result):
        assert_allclose(
            result[1][-1, 1:], oracle.bse[1:], rtol=1e-9 if contender == "fastols" else 1e-2
        )

    call, scale = (
        (by_fastols, 1) if contender == "fastols" else (by_statsmodels, len(table) / SAMPLE_ROWS)
    )
    timed(f"{roll}, with errors", contender, call, check, scale)


@functools.lru_cache(maxsize=1)
def wide_sample(case):
    """Give the shared columns, one target, the many columns, and all of them in the interface."""
    rng = np.random.default_rng(0)
    shared = rng.normal(5, 1, (case.rows, case.shared))
    many = rng.normal(5, 1, (case.rows, case.columns))
    y = shared.sum(axis=1) + rng.normal(size=case.rows)
    names = [f"s{at}" for at in range(case.shared)], [f"m{at}" for at in range(case.columns)]
    data = None
    if case.interface != "arrays":
        data = pd.DataFrame(np.column_stack([shared, many, y]), columns=[*names[0], *names[1], "y"])
        data = pa.Table.from_pandas(data) if case.interface == "Arrow" else data
    return shared, y, many, names, data


def as_matrix(data, names):
    if isinstance(data, pd.DataFrame | pl.DataFrame):
        return data[names].to_numpy()
    return np.array([column.to_numpy() for column in data.select(names).columns]).T


def project(shared, many):
    q, r = np.linalg.qr(np.column_stack([np.ones(len(shared)), shared]))
    effects = q.T @ many
    return (
        q,
        r,
        effects,
        np.einsum("ij,ij->j", many, many) - np.einsum("ij,ij->j", effects, effects),
    )


@pytest.mark.parametrize("contender", ["fastols", "NumPy"])
@pytest.mark.parametrize("case", MANY_TARGETS, ids=str)
def test_many_targets(timed, tmp_path, case, contender):
    x, _, y, (x_names, y_names), data = wide_sample(case)
    if case.interface == "Parquet":
        pl.from_pandas(data).write_parquet(data := tmp_path / "wide.parquet")
    oracle = sm.OLS(y[:, -1], sm.add_constant(x)).fit()

    def by_fastols():
        fit = fastols.ols(x=x, y=y) if data is None else fastols.ols(data, y=y_names, x=x_names)
        return fit.params, fit.bse

    def by_numpy():
        rows = pl.read_parquet(data) if case.interface == "Parquet" else data
        own = (x, y) if data is None else (as_matrix(rows, x_names), as_matrix(rows, y_names))
        _, r, effects, rss = project(*own)
        inverse = linalg.inv(r)
        variances = np.outer(rss / (case.rows - len(r)), (inverse**2).sum(axis=1))
        return (inverse @ effects).T, np.sqrt(variances)

    def check(result):
        assert_allclose([own[-1] for own in result], [oracle.params, oracle.bse], rtol=1e-7)

    timed(f"targets, {case}", contender, by_fastols if contender == "fastols" else by_numpy, check)


@pytest.mark.parametrize("contender", ["fastols", "NumPy"])
@pytest.mark.parametrize("case", SCANS, ids=str)
def test_scans(timed, case, contender):
    controls, y, x, (control_names, x_names), data = wide_sample(case)
    oracle = sm.OLS(y, sm.add_constant(np.column_stack([controls, x[:, -1]]))).fit()

    def by_fastols():
        if data is None:
            found = fastols.scan(y=y, x=x, controls=controls if case.shared else None)
        else:
            found = fastols.scan(data, y="y", x=x_names, controls=control_names)
        return found.params, found.bse, found.pvalues, found.rsquared, found.adjusted_pvalues

    def by_numpy():
        own = (
            (controls, x)
            if data is None
            else (as_matrix(data, control_names), as_matrix(data, x_names))
        )
        q, r, _, squares = project(*own)
        left, df = y - q @ (y @ q), case.rows - len(r) - 1
        slopes = left @ own[1] / squares
        rss = left @ left - slopes**2 * squares
        errors = np.sqrt(rss / df / squares)
        p = 2 * special.stdtr(df, -abs(slopes / errors))
        return slopes, errors, p, 1 - rss / (case.rows * y.var()), stats.false_discovery_control(p)

    def check(result):
        expected = oracle.params[-1], oracle.bse[-1], oracle.pvalues[-1], oracle.rsquared
        assert_allclose([own[-1] for own in result[:4]], expected, rtol=1e-7)

    timed(f"scan, {case}", contender, by_fastols if contender == "fastols" else by_numpy, check)
