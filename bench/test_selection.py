"""Subset searches beside R's, where those are installed, and the lasso."""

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
from bench.targets import GROUPS, SUBSETS
from bench.workloads import MAIN, Shape, table_of

DATA = Path(__file__).parents[2] / "shared" / "data" / "subset"
WITHIN_LEAPS = ("p 30", "IbkTemperature")  # it takes too long on the others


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


@pytest.fixture
def in_r(tmp_path, record):
    """Time a peer in R, if it is installed, and check that it gives the same answer."""

    def run(case, peer, x, y, max_size, expected, group_rows=None, scale=1):
        package = "leaps" if peer.startswith("leaps") else "lmSubsets"
        if (
            not shutil.which("Rscript")
            or subprocess.run(
                ["Rscript", "-e", f"library({package})"], capture_output=True
            ).returncode
        ):
            return
        np.savetxt(tmp_path / "data.csv", np.column_stack([x, y]), delimiter=",")
        arguments = [
            Path(__file__).with_name("subsets.R"),
            peer,
            tmp_path / "data.csv",
            max_size,
            group_rows or len(y),
        ]
        printed = subprocess.run(
            ["Rscript", *map(str, arguments)], capture_output=True, text=True, check=True
        ).stdout
        seconds, *answer = map(float, printed.split())
        # Against exact arithmetic, leaps is off by up to 3e-8 on IbkTemperature.
        is_inexact = peer == "leaps" and case.endswith("IbkTemperature")
        assert_allclose(answer, expected, rtol=1e-7 if is_inexact else 1e-8)
        record(case, peer, seconds * scale)

    return run


def same_as(expected):
    return lambda table: assert_allclose(table["rss"], expected)


@pytest.mark.parametrize("name", SUBSETS)
def test_all_sizes(timed, in_r, name):
    (x, y), case = PROBLEMS[name](), f"all sizes, {name}"
    max_size = 8 if name.endswith("to 8") else x.shape[1]

    def search():
        return fastols.best_subset(x=x, y=y, max_size=max_size).models()

    rss = search()["rss"].to_numpy()
    for peer in ["lmSubsets", *["leaps"] * (name in WITHIN_LEAPS)]:
        in_r(case, peer, x, y, max_size, rss[1:])
    timed(case, "fastols", search, same_as(rss))


@pytest.mark.parametrize("name", [name for name in SUBSETS if not name.endswith("to 8")])
def test_bic(timed, in_r, name):
    x, y = PROBLEMS[name]()

    def search():
        return fastols.best_subset(x=x, y=y, criterion="bic").models()

    size, rss = search().select(["size", "rss"]).columns
    in_r(f"BIC, {name}", "lmSelect", x, y, x.shape[1], size)
    timed(f"BIC, {name}", "fastols", search, same_as(rss))


def test_every_subset(timed):
    x, y = PROBLEMS["p 30"]()
    best = fastols.best_subset(x=x, y=y, criterion="bic", n_best=100).models()

    def search():
        every = fastols.all_subsets(x=x, y=y)
        return every, every.inclusion()

    def check(result):
        assert result[0].n_models == 2**30
        assert result[0].models()["terms"].equals(best["terms"])

    timed("all 2^30 subsets", "fastols", search, check)


def test_many_groups(timed, in_r):
    shape, case = Shape(10_000, 100, 12), GROUPS
    x, y = simulated(shape.predictors, n_rows=shape.groups * shape.rows)
    table = {
        "key": np.arange(len(y)) // shape.rows,
        "y": y,
        **dict(zip(shape.names, x.T.copy(), strict=True)),
    }

    def search():
        return fastols.best_subset(table, y="y", x=shape.names, by="key").models()

    rss, sample = search()["rss"].to_numpy(), 1000 * shape.rows
    for peer in ("leaps", "leaps, RSS only"):
        in_r(case, peer, x[:sample], y[:sample], 12, rss[1:13], shape.rows, len(y) / sample)
    timed(case, "fastols", search, same_as(rss))


@pytest.mark.parametrize("contender", ["fastols", "polars-ds"])
def test_a_lasso_per_group(timed, contender):
    table, alpha = table_of(MAIN), 0.1
    first = table[: MAIN.rows].to_pandas()
    expected = linear_model.Lasso(alpha, tol=1e-12).fit(first[MAIN.names], first["y"]).coef_
    # Its coordinate descent does not settle on predictors far from zero, so it gets them centred.
    frame = peers.polars_frame(table).with_columns(
        pl.col(*MAIN.names, "y") - pl.col(*MAIN.names, "y").mean().over("key")
    )
    fit = pds.lin_reg(*MAIN.names, target="y", add_bias=True, l1_reg=alpha).alias("fit")
    call, read = {
        "fastols": (
            lambda: fastols.lasso(table, y="y", x=MAIN.names, by="key", alpha=alpha).params,
            np.asarray,
        ),
        "polars-ds": (lambda: frame.lazy().group_by("key").agg(fit).collect(), peers.polars_values),
    }[contender]
    timed(
        "a lasso per group",
        contender,
        call,
        lambda result: assert_allclose(read(result)[0, 1:], expected, atol=1e-4),
    )


@pytest.mark.parametrize("contender", ["fastols", "scikit-learn"])
def test_a_lasso_path(timed, contender):
    x, y = simulated(100, 0.5, 3, 200_000)
    x, y, alphas = np.asfortranarray(x - x.mean(axis=0)), y - y.mean(), np.geomspace(3, 3e-3, 100)
    expected = linear_model.lasso_path(x, y, alphas=alphas, precompute=True, tol=1e-12)[1].T
    call = {
        "fastols": lambda: (
            fastols.lasso(x=x, y=y, alpha=alphas)
            .path()["estimate"]
            .to_numpy()
            .reshape(100, -1)[:, 1:]
        ),
        "scikit-learn": lambda: (
            linear_model.lasso_path(x, y, alphas=alphas, precompute=True, copy_X=False)[1].T
        ),
    }[contender]
    timed(
        "a lasso path",
        contender,
        call,
        lambda result: assert_allclose(
            result, expected, atol=1e-8 if contender == "fastols" else 0.05
        ),
    )
