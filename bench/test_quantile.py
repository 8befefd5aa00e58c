"""Median regression, to the estimates. Rivals that fit group by group are timed on a sample."""

import subprocess
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

import fastols
from bench import workloads
from bench.agreement import assert_allclose
from bench.targets.quantile import (
    GROUPS,
    INTERIOR,
    LONG,
    ONE_MODEL,
    POLARS,
    SHAPES,
    SIMPLEX,
    SOURCES,
)
from bench.test_selection import InR, r_has
from bench.turns import Contender
from bench.workloads import table_of
from tests.naive.quantiles import check_loss, linear_program

_SHARE = 5  # rivals fit one group in so many


def medians(data, shape):
    return np.atleast_2d(fastols.quantile(data, y="y", x=shape.names, by=shape.by).params)


def by_column(table, shape):
    return np.array([table[name].to_numpy() for name in (*shape.names, "y")])


def first_group(table, shape):
    *x, y = by_column(table[: shape.rows], shape)
    return np.column_stack([np.ones(len(y)), *x]), y


def sample_of(table, shape):
    """Give the first groups, and the whole job over their share of it."""
    n_groups = max(shape.groups // _SHARE, 1)
    return table[: n_groups * shape.rows], shape.groups / n_groups


def in_r(name, method, table, shape, folder, check):
    if not r_has("quantreg"):
        pytest.skip("R with quantreg is not installed")
    sample, scale = sample_of(table, shape)
    by_column(sample, shape).tofile(folder / "data.bin")
    arguments = [method, folder / "data.bin", shape.predictors + 1, shape.rows]
    command = ["Rscript", *map(str, [Path(__file__).with_name("quantiles.R"), *arguments])]
    return InR(
        name,
        lambda: list(map(float, subprocess.check_output(command, text=True).split())),
        check,
        scale,
    )


def in_polars(read, table, shape, scale):
    """It reweights, which only comes near the least loss."""
    statistics = pytest.importorskip("polars_statistics")
    model = statistics.quantile("y", *shape.names, tau=0.5).alias("model")
    x, y = first_group(table, shape)
    least = check_loss(y - x @ linear_program(x, y, 0.5), 0.5)

    def check(result):
        found = result.sort("key")["model"][0]
        estimates = [found["intercept"], *found["coefficients"]]
        assert_allclose(check_loss(y - x @ estimates, 0.5), least, rtol=0.01)

    return Contender(POLARS, lambda: read().group_by("key").agg(model), check, scale)


def agrees_with_highs(table, shape):
    expected = linear_program(*first_group(table, shape), 0.5)
    return lambda estimates: assert_allclose(np.atleast_2d(estimates)[0], expected, rtol=1e-7)


@pytest.mark.parametrize("case", SHAPES)
def test_groups(contest, tmp_path, case):
    shape = SHAPES[case].sized()
    table = table_of(shape)
    check = agrees_with_highs(table, shape)

    def rivals():
        sample, scale = sample_of(table, shape)
        frame = pl.from_arrow(sample)
        yield in_polars(lambda: frame, table, shape, scale)
        yield in_r(SIMPLEX, "rq.fit.br", table, shape, tmp_path, check)

    contest(lambda: medians(table, shape), check, rivals())


@pytest.mark.parametrize("case", SOURCES)
def test_sources(contest, tmp_path, case):
    shape, is_file = GROUPS.sized(), case.endswith("Parquet")
    table = table_of(shape)

    def prepared(rows, name):
        if not is_file:
            return workloads.shuffled(rows)
        pq.write_table(rows, tmp_path / name)
        return tmp_path / name

    def rivals():
        sample, scale = sample_of(table, shape)
        theirs = prepared(sample, "sample.parquet")
        frame = None if is_file else pl.from_arrow(theirs)
        yield in_polars(lambda: pl.read_parquet(theirs) if is_file else frame, table, shape, scale)

    ours = prepared(table, "all.parquet")
    contest(lambda: medians(ours, shape), agrees_with_highs(table, shape), rivals())


@pytest.mark.parametrize("case", [ONE_MODEL])
def test_one_model(contest, tmp_path, case):
    shape = LONG.sized()
    table = table_of(shape)
    x, y = first_group(table, shape)

    def is_optimal(estimates):
        """The rows on the plane can balance the others' signs (Koenker 2005, theorem 2.1)."""
        residuals = y - x @ estimates[0]
        order = np.argsort(abs(residuals))
        on, off = order[: x.shape[1]], order[x.shape[1] :]
        assert_allclose(y[on] - residuals[on], y[on], rtol=1e-12)
        assert abs(np.linalg.solve(x[on].T, np.sign(residuals[off]) @ x[off])).max() <= 1

    def has_least_loss(estimates):
        losses = [check_loss(y - x @ found, 0.5) for found in (estimates, medians(table, shape)[0])]
        assert_allclose(*losses, rtol=1e-7)

    def rivals():
        yield in_r(INTERIOR, "rq.fit.pfn", table, shape, tmp_path, has_least_loss)

    contest(lambda: medians(table, shape), is_optimal, rivals())
