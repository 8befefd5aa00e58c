"""Pooling beside R's lme4, where that is installed."""

import functools
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv

import fastols
from bench.agreement import assert_allclose
from bench.targets.pooling import FEW_GROUPS, HELD_OUT, MANY_GROUPS, MILLION, SHAPES, WAYS
from bench.test_selection import InR, r_has
from bench.turns import Contender
from bench.workloads import sized


def random_coefficients(case):
    """Give a table whose noise is 1, its predictors' names, and its rows' true means."""
    n_groups, most_rows, n_terms = SHAPES[case]
    rng, n_groups = np.random.default_rng(0), sized(n_groups, 300)
    keys = np.repeat(np.arange(n_groups), rng.integers(2, most_rows + 1, n_groups))
    x = np.vstack([np.ones(len(keys)), rng.normal(size=(n_terms - 1, len(keys)))])
    truth = 1 + rng.normal(size=(n_terms, n_groups)) / np.arange(1, n_terms + 1)[:, None]
    means = (truth[:, keys] * x).sum(axis=0)
    predictors = {f"x{at}": values for at, values in enumerate(x[1:])}
    table = pa.table({"key": keys, **predictors, "y": means + rng.normal(size=len(keys))})
    return table, list(predictors), means


@pytest.mark.parametrize("case", [MANY_GROUPS, FEW_GROUPS, MILLION])
def test_pooling(contest, tmp_path, case):
    table, names, _ = random_coefficients(case)

    def pool():
        pooled = fastols.ols(table, y="y", x=names, by="key").pool()
        return pooled, pooled.params

    def is_near_the_truth(result):
        population = result[0].population()
        gaps = abs(population["estimate"].to_numpy() - 1)
        assert (gaps < 4 * population["std_error"].to_numpy()).all()

    def has_every_group(fit):
        assert len(fit) == table["key"][-1].as_py() + 1

    def agrees(answer):
        pooled = pool()[0]
        assert pooled.statistics()["log_lik"][0].as_py() > answer[0] - 1e-6
        assert_allclose(answer[1:], pooled.population()["estimate"], rtol=1e-4)

    def rivals():
        if case == MILLION:
            fit = functools.partial(fastols.ols, table, y="y", x=names, by="key")
            yield Contender("the fit alone", fit, has_every_group)
            return
        if not r_has("lme4"):
            pytest.skip("R with lme4 is not installed")
        csv.write_csv(table, tmp_path / "data.csv")
        command = ["Rscript", Path(__file__).with_name("pooling.R"), tmp_path / "data.csv"]
        yield InR(
            "lme4", lambda: list(map(float, subprocess.check_output(command).split())), agrees
        )

    contest(pool, is_near_the_truth, rivals())


@pytest.mark.parametrize("case", [HELD_OUT])
def test_held_out_error(record, case):
    table, names, means = random_coefficients(case)
    is_held_out = np.arange(len(means)) % 4 == 0
    train, test = table.filter(~is_held_out), table.filter(is_held_out)

    def measure():
        separate = fastols.ols(train, y="y", x=names, by="key")
        fits = separate, fastols.ols(train, y="y", x=names), separate.pool()
        predictions = [fit.predict(test)["prediction"].to_numpy() for fit in fits]
        errors = np.array([*predictions, means[is_held_out]]) - test["y"].to_numpy()
        # Only the rows that the separate fits can predict are counted, which flatters them.
        sizes = np.sqrt((errors[:, ~np.isnan(errors[0])] ** 2).mean(axis=1))
        return dict(zip(WAYS, sizes.tolist(), strict=True))

    record(measure)
