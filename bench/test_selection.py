"""Subset searches beside R's, where those are installed, and the lasso."""

import functools
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import polars_ds as pds
import pytest
from sklearn import linear_model

import fastols
from bench import peers
from bench.agreement import assert_allclose
from bench.targets.selection import BY_BIC, GROUPS, SUBSETS, WITHIN_LEAPS
from bench.turns import Contender
from bench.workloads import MAIN, Shape, sized, table_of

DATA = Path(__file__).parents[2] / "shared" / "data" / "subset"


def simulated(n_predictors, correlation=0, noise=1, n_rows=1000):
    rng = np.random.default_rng(n_predictors)
    x = rng.normal(size=(n_rows, n_predictors))
    for column in range(1, n_predictors):
        x[:, column] = correlation * x[:, column - 1] + (1 - correlation**2) ** 0.5 * x[:, column]
    slopes = rng.permutation(np.arange(n_predictors) < n_predictors // 2)
    return x, x @ slopes + noise * rng.normal(size=n_rows)


def published(name, target):
    if not DATA.is_dir():
        pytest.skip("the reference data is not at ../shared/data")
    frame = pd.read_csv(DATA / f"{name}.csv").dropna()
    return frame.drop(columns=target).to_numpy(), frame[target].to_numpy()


PROBLEMS = {
    "p 30": lambda: simulated(30),
    "p 40": lambda: simulated(40),
    "IbkTemperature": lambda: published("IbkTemperature", "temp"),
    "p 50": lambda: simulated(50),
    "p 50, correlated": lambda: simulated(50, 0.8, 5),
    "diabetes64 to 8": lambda: published("diabetes64", "y"),
    "p 44, untuned": lambda: simulated(44, -0.5, 12, 200),
}


@functools.cache
def r_has(package):
    command = ["Rscript", "-e", f"library({package})"]
    return shutil.which("Rscript") and not subprocess.run(command, capture_output=True).returncode


class InR(Contender):
    """A peer that times its own rounds, since starting R would outlast them."""

    def warm_up(self):
        self.warm_seconds, *answer = self.call()
        self.check(answer)

    def needs_rounds(self):
        return False


@pytest.fixture
def in_r(tmp_path, case):
    """Make a rival of a peer in R, which must give the expected answer, or skip the case."""

    def rival(peer, x, y, max_size, expected, group_rows=None, scale=1, name=None):
        package = "leaps" if peer.startswith("leaps") else "lmSubsets"
        if not r_has(package):
            pytest.skip(f"R with {package} is not installed")
        path = tmp_path / "data.csv"
        np.savetxt(path, np.column_stack([x, y]), delimiter=",")
        script = Path(__file__).with_name("subsets.R")
        command = ["Rscript", *map(str, [script, peer, path, max_size, group_rows or len(y)])]
        # Against exact arithmetic, leaps is off by up to 3e-8 on IbkTemperature.
        is_inexact = peer == "leaps" and case.endswith("IbkTemperature")
        return InR(
            name or peer,
            lambda: list(map(float, subprocess.check_output(command, text=True).split())),
            lambda answer: assert_allclose(answer, expected(), rtol=1e-7 if is_inexact else 1e-8),
            scale,
        )

    return rival


def rss_of(search):
    return search()["rss"].to_numpy()


def repeatable(search):
    return lambda table: assert_allclose(table["rss"], rss_of(search))


@pytest.mark.parametrize("case", [f"all sizes, {name}" for name in SUBSETS])
def test_all_sizes(contest, in_r, case):
    name = case.removeprefix("all sizes, ")
    x, y = PROBLEMS[name]()
    x = x[:, : sized(x.shape[1], 14)]
    max_size = 8 if name.endswith("to 8") else x.shape[1]

    def search():
        return fastols.best_subset(x=x, y=y, max_size=max_size).models()

    rivals = (
        in_r(peer, x, y, max_size, lambda: rss_of(search)[1:])
        for peer in ["lmSubsets", *["leaps"] * (name in WITHIN_LEAPS)]
    )
    contest(search, repeatable(search), rivals)


@pytest.mark.parametrize("case", [f"BIC, {name}" for name in BY_BIC])
def test_bic(contest, in_r, case):
    x, y = PROBLEMS[case.removeprefix("BIC, ")]()
    x = x[:, : sized(x.shape[1], 14)]

    def search():
        return fastols.best_subset(x=x, y=y, criterion="bic").models()

    def rivals():
        yield in_r("lmSelect", x, y, x.shape[1], lambda: search()["size"])

    contest(search, repeatable(search), rivals())


@pytest.mark.parametrize("case", ["all 2^30 subsets"])
def test_every_subset(contest, in_r, case):
    n_terms = sized(30, 14)
    x, y = simulated(n_terms)

    def search():
        every = fastols.all_subsets(x=x, y=y)
        return every, every.inclusion()

    def check(result):
        best = fastols.best_subset(x=x, y=y, criterion="bic", n_best=100).models()
        assert result[0].n_models == 2**n_terms
        assert result[0].models()["terms"].equals(best["terms"])

    def rivals():
        yield in_r("leaps", x, y, n_terms, lambda: rss_of(fastols.best_subset(x=x, y=y).models)[1:])

    contest(search, check, rivals())


@pytest.mark.parametrize("case", [GROUPS])
def test_many_groups(contest, in_r, case):
    shape = Shape(10_000, 100, 12).sized()
    x, y = simulated(shape.predictors, n_rows=shape.groups * shape.rows)
    table = {
        "key": np.arange(len(y)) // shape.rows,
        "y": y,
        **dict(zip(shape.names, x.T.copy(), strict=True)),
    }

    def search():
        return fastols.best_subset(table, y="y", x=shape.names, by="key").models()

    def rivals():
        n_rows = min(1000 * shape.rows, len(y))
        sample = x[:n_rows], y[:n_rows], 12, lambda: rss_of(search)[1:13], shape.rows
        yield in_r("leaps", *sample, len(y) / n_rows, "leaps, with summary")
        yield in_r("leaps, RSS only", *sample, len(y) / n_rows)

    contest(search, repeatable(search), rivals())


@pytest.mark.parametrize("case", ["a lasso per group"])
def test_a_lasso_per_group(contest, case):
    table, alpha = table_of(MAIN.sized()), 0.1
    first = table[: MAIN.rows].to_pandas()
    expected = linear_model.Lasso(alpha, tol=1e-12).fit(first[MAIN.names], first["y"]).coef_

    def check(params):
        assert_allclose(params[0, 1:], expected, atol=1e-4)

    def rivals():
        # Its coordinate descent does not settle on predictors far from zero, so they are centred.
        frame = peers.polars_frame(table).with_columns(
            pl.col(*MAIN.names, "y") - pl.col(*MAIN.names, "y").mean().over("key")
        )
        fit = pds.lin_reg(*MAIN.names, target="y", add_bias=True, l1_reg=alpha).alias("fit")
        query = frame.lazy().group_by("key").agg(fit)
        yield Contender(
            "polars-ds", query.collect, lambda result: check(peers.polars_values(result))
        )

    contest(
        lambda: fastols.lasso(table, y="y", x=MAIN.names, by="key", alpha=alpha).params,
        check,
        rivals(),
    )


@pytest.mark.parametrize("case", ["a lasso path"])
def test_a_lasso_path(contest, case):
    x, y = simulated(100, 0.5, 3, sized(200_000, 4_000))
    x, y, alphas = np.asfortranarray(x - x.mean(axis=0)), y - y.mean(), np.geomspace(3, 3e-3, 100)
    expected = linear_model.lasso_path(x, y, alphas=alphas, precompute=True, tol=1e-12)[1].T

    def ours():
        path = fastols.lasso(x=x, y=y, alpha=alphas).path()
        return path["estimate"].to_numpy().reshape(100, -1)[:, 1:]

    def theirs():
        return linear_model.lasso_path(x, y, alphas=alphas, precompute=True, copy_X=False)[1].T

    def agrees(tolerance):
        return lambda result: assert_allclose(result, expected, atol=tolerance)

    contest(ours, agrees(1e-8), [Contender("scikit-learn", theirs, agrees(0.05))])
