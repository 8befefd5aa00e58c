"""Rolling windows, many targets and scans."""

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
from bench.targets.sharing import (
    DAILY,
    LONG_SERIES,
    MANY_TARGETS,
    PANEL,
    ROLLING_RESULTS,
    ROLLS,
    SCANS,
)
from bench.turns import Contender
from bench.workloads import sized
from tests.samples import matrix

SAMPLE_ROWS = 25_000  # that statsmodels rolls over; its time is scaled to the whole
WITH_ERRORS = {f"{roll}, with errors": roll for roll in (LONG_SERIES, PANEL)}
TARGET_CASES = {f"targets, {wide}": wide for wide in MANY_TARGETS}
SCAN_CASES = {f"scan, {wide}": wide for wide in SCANS}


def last_window(table, roll):
    rows = table[-roll.window :]
    x = matrix(rows, roll.shape.names)
    return sm.OLS(rows["y"].to_numpy(), sm.add_constant(x - x.mean(axis=0))).fit("qr")


def roll_with_fastols(table, roll):
    shape = roll.shape
    return fastols.rolling(table, y="y", x=shape.names, by=shape.by, window=roll.window)


@pytest.mark.parametrize("case", ROLLS)
def test_rolling(contest, case):
    shape = case.shape.sized()
    table = workloads.table_of(shape)
    table = workloads.nearly_collinear(table) if "collinear" in case.layout else table
    oracle = last_window(table, case)
    if "date" in case.layout:
        table = table.take(np.arange(len(table)).reshape(shape.groups, -1).T.ravel())

    def check(slopes, tolerance):
        assert_allclose(slopes / oracle.bse[1:], oracle.tvalues[1:], atol=tolerance, rtol=0)

    def check_polars(result):
        assert len(result) == len(table)
        if "collinear" not in case.layout:
            check(result["coeffs"][-1].to_numpy()[:-1], 0.1)

    def rivals():
        # Its updates drift on data far from zero, so it is given centred columns, and is not
        # checked on collinear ones.
        frame = (
            pl.from_arrow(table)
            .rechunk()
            .with_columns(pl.exclude("key") - pl.exclude("key").mean())
        )
        fit = pds.rolling_lin_reg(*shape.names, target="y", window_size=case.window, add_bias=True)
        query = frame.lazy().select((fit.over("key") if shape.by else fit).struct.field("coeffs"))
        yield Contender("polars-ds", query.collect, check_polars)

    contest(
        lambda: roll_with_fastols(table, case).params,
        lambda params: check(params[-1, 1:], 1e-5),
        rivals(),
    )


@pytest.mark.parametrize("case", ROLLING_RESULTS)
def test_rolling_results(contest, case):
    table = workloads.table_of(DAILY.shape.sized())
    oracle = last_window(table, DAILY)
    method, column, expected = {
        "residuals": ("diagnostics", "residual", oracle.resid[-1]),
        "statistics": ("statistics", "aic", oracle.aic),
    }[ROLLING_RESULTS[case]]
    alone = Contender(
        "the fit alone",
        lambda: roll_with_fastols(table, DAILY).params,
        lambda params: assert_allclose(params[-1, 1:], oracle.params[1:]),
        compiles=True,
    )
    contest(
        lambda: getattr(roll_with_fastols(table, DAILY), method)(),
        lambda result: assert_allclose(result[column][-1].as_py(), expected),
        [alone],
    )


@pytest.mark.parametrize("case", WITH_ERRORS)
def test_rolling_with_errors(contest, case):
    roll = WITH_ERRORS[case]
    shape = roll.shape.sized()
    table = workloads.table_of(shape)
    oracle, sample = last_window(table, roll), table[-min(SAMPLE_ROWS, len(table)) :]
    length = min(shape.rows, SAMPLE_ROWS)
    x = sm.add_constant(matrix(sample, shape.names)).reshape(-1, length, shape.predictors + 1)

    def by_fastols():
        fit = roll_with_fastols(table, roll)
        return fit.params, fit.bse, fit.rsquared

    def by_statsmodels():
        pairs = zip(sample["y"].to_numpy().reshape(-1, length), x, strict=True)
        fits = [RollingOLS(*pair, roll.window).fit() for pair in pairs]
        return [(fit.params, fit.bse, fit.rsquared) for fit in fits][-1]

    def agrees(tolerance):
        return lambda result: assert_allclose(result[1][-1, 1:], oracle.bse[1:], rtol=tolerance)

    rival = Contender("statsmodels", by_statsmodels, agrees(1e-2), len(table) / len(sample))
    contest(by_fastols, agrees(1e-9), [rival])


def wide_sample(case):
    """Give the shared columns, one target, the many columns, and all of them in the interface."""
    case = case._replace(rows=sized(case.rows, 300), columns=sized(case.columns, 200))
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


@pytest.mark.parametrize("case", TARGET_CASES)
def test_many_targets(contest, tmp_path, case):
    x, _, y, (x_names, y_names), data = wide_sample(TARGET_CASES[case])
    if is_file := TARGET_CASES[case].interface == "Parquet":
        pl.from_pandas(data).write_parquet(data := tmp_path / "wide.parquet")
    oracle = sm.OLS(y[:, -1], sm.add_constant(x)).fit()
    arguments = {"x": x, "y": y} if data is None else {"x": x_names, "y": y_names}

    def by_fastols():
        fit = fastols.ols(data, **arguments)
        return fit.params, fit.bse

    def by_numpy():
        rows = pl.read_parquet(data) if is_file else data
        matrices = (x, y) if data is None else (as_matrix(rows, x_names), as_matrix(rows, y_names))
        _, r, effects, rss = project(*matrices)
        inverse = linalg.inv(r)
        variances = np.outer(rss / (len(x) - len(r)), (inverse**2).sum(axis=1))
        return (inverse @ effects).T, np.sqrt(variances)

    def check(result):
        assert_allclose([values[-1] for values in result], [oracle.params, oracle.bse], rtol=1e-7)

    contest(by_fastols, check, [Contender("NumPy", by_numpy, check)])


@pytest.mark.parametrize("case", SCAN_CASES)
def test_scans(contest, case):
    controls, y, x, (control_names, x_names), data = wide_sample(SCAN_CASES[case])
    oracle = sm.OLS(y, sm.add_constant(np.column_stack([controls, x[:, -1]]))).fit()
    arguments = {"y": "y", "x": x_names, "controls": control_names}
    if data is None:
        arguments = {"y": y, "x": x, "controls": controls if control_names else None}

    def by_fastols():
        found = fastols.scan(data, **arguments)
        return found.params, found.bse, found.pvalues, found.rsquared, found.adjusted_pvalues

    def by_numpy():
        shared, candidates = (
            (controls, x)
            if data is None
            else (as_matrix(data, control_names), as_matrix(data, x_names))
        )
        q, r, _, squares = project(shared, candidates)
        left, df = y - q @ (y @ q), len(y) - len(r) - 1
        slopes = left @ candidates / squares
        rss = left @ left - slopes**2 * squares
        errors = np.sqrt(rss / df / squares)
        p = 2 * special.stdtr(df, -abs(slopes / errors))
        return slopes, errors, p, 1 - rss / (len(y) * y.var()), stats.false_discovery_control(p)

    def check(result):
        expected = oracle.params[-1], oracle.bse[-1], oracle.pvalues[-1], oracle.rsquared
        assert_allclose([values[-1] for values in result[:4]], expected, rtol=1e-7)

    contest(by_fastols, check, [Contender("NumPy", by_numpy, check)])
