"""Absorbed effects beside pyfixest, and beside R's fixest where that is installed."""

import functools
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import csv

import fastols
from bench.agreement import assert_allclose
from bench.targets.panels import HARD, ONE, SPLIT, THREE, TWO, UNTUNED
from bench.test_selection import InR, r_has
from bench.turns import Contender
from bench.workloads import sized

EFFECTS = {ONE: "worker", TWO: "worker + year", SPLIT: "worker + year"}
N_YEARS, WORKERS_PER_FIRM, WORKERS_PER_GROUP, SAMPLED_GROUPS = 10, 23, 200, 40


def employment(case):
    """Give a row for each worker and year. In the hard case, firms lie on a ring."""
    n_workers, n_terms = (100_000, 11) if case == UNTUNED else (200_000, 5)
    rng, n_workers = np.random.default_rng(0), sized(n_workers, 2_000)
    n_firms, shape = n_workers // WORKERS_PER_FIRM, (n_workers, N_YEARS)
    worker, year = np.divmod(np.arange(n_workers * N_YEARS), N_YEARS)
    share, reach = {HARD: (0.03, 20), UNTUNED: (0.2, n_firms)}.get(case, (1, n_firms))
    moves = (rng.random(shape) < share) * rng.integers(-reach, reach + 1, shape)
    firm = ((rng.integers(n_firms, size=(n_workers, 1)) + moves.cumsum(axis=1)) % n_firms).ravel()
    x = rng.normal(size=(n_terms, len(firm))) + rng.normal(size=(n_terms, n_firms))[:, firm]
    y = x.sum(axis=0) + rng.normal(size=n_workers)[worker] + rng.normal(size=len(firm))
    predictors = {f"x{at}": values for at, values in enumerate(x)}
    frame = pd.DataFrame({"worker": worker, "year": year, "firm": firm, **predictors, "y": y})
    if case == SPLIT:
        frame["g"], frame["worker"] = np.divmod(worker, WORKERS_PER_GROUP)
    if case == UNTUNED:
        frame = frame.assign(firm="f" + frame.firm.astype(str), w=rng.uniform(0.2, 5, len(y)))
        frame = frame.sample(frac=0.7, random_state=0).reset_index(drop=True)
    return frame, f"y ~ {' + '.join(predictors)} | {EFFECTS.get(case, 'worker + year + firm')}"


@pytest.mark.parametrize("case", [ONE, TWO, THREE, HARD, UNTUNED, SPLIT])
def test_absorbing(contest, tmp_path, case):
    pyfixest = pytest.importorskip("pyfixest")
    frame, formula = employment(case)
    weights, by = "w" if case == UNTUNED else None, "g" if case == SPLIT else None
    # A split takes a time in proportion to its groups or longer, so a sample flatters the peers.
    sample = frame[frame.g < SAMPLED_GROUPS] if by else frame

    def ours():
        fit = fastols.ols(frame, formula, cluster="worker", weights=weights, by=by)
        return np.atleast_2d(np.hstack([fit.params, fit.bse]))[0]

    def theirs(**options):
        with warnings.catch_warnings(action="ignore"):  # of singletons
            vcov = {"CRV1": "worker"}
            fit = pyfixest.feols(formula, sample, vcov, weights=weights, split=by, **options)
        first = fit.to_list()[0] if by else fit
        return np.append(first.coef(), first.se())

    def in_r():
        csv.write_csv(pa.table(sample), path := tmp_path / "data.csv")
        script = Path(__file__).with_name("panels.R")
        command = ["Rscript", script, path, formula, weights or "", by or ""]
        return list(map(float, subprocess.check_output(command).split()))

    by_schwarz = functools.partial(theirs, demeaner=pyfixest.LsmrDemeaner())
    expected = functools.cache(by_schwarz if case == HARD else theirs)

    def agrees(result):
        # The peers stop early, and count no redundant levels in parts that are not connected.
        assert_allclose(result, expected(), rtol=1e-4)

    def rivals():
        options = {"scale": len(frame) / len(sample)}
        if case != HARD:  # on which its default solver takes minutes
            yield Contender("pyfixest", theirs, agrees, **options)
        if case in (HARD, UNTUNED):
            yield Contender("pyfixest, LSMR", by_schwarz, agrees, **options)
        if r_has("fixest"):
            yield InR("fixest", in_r, agrees, **options)

    contest(ours, agrees, rivals())
