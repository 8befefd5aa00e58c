"""Two-stage least squares. Like its rivals, fastols also computes the first stage's errors."""

import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fastols
from bench.agreement import assert_allclose
from bench.targets.instruments import NO_EFFECT, ONE_EFFECT, SHUFFLED
from bench.test_selection import InR, r_has
from bench.turns import Contender
from bench.workloads import sized

EXOGENOUS = "x1 + x2 + x3 + x4"
# The rows, the effect, and the clusters.
CASES = {
    ONE_EFFECT: (2_000_000, "| worker", ["worker"]),
    SHUFFLED: (500_000, "| worker", ["worker", "year"]),
    NO_EFFECT: (2_000_000, "", []),
}


def workers(n_rows):
    """Give ten years for each worker, with schooling that depends on ability."""
    rng = np.random.default_rng(0)
    names = ["x1", "x2", "x3", "x4", "z1", "z2"]
    frame = pd.DataFrame(dict(zip(names, rng.normal(size=(6, n_rows)), strict=True)))
    worker, year = np.divmod(np.arange(n_rows), 10)
    ability = rng.normal(size=n_rows // 10)[worker] + rng.normal(size=n_rows)
    frame["school"] = frame.z1 + frame.z2 / 2 + frame.x1 + ability
    frame["y"] = frame.school + frame[names[:4]].sum(axis=1) + ability + rng.normal(size=n_rows)
    return frame.assign(worker=worker, year=year)


def estimates_and_errors(frame, effect, clusters):
    formula = f"y ~ {EXOGENOUS} + [school ~ z1 + z2] {effect}"
    fit = fastols.ols(frame, formula, cluster=clusters or None)
    return np.concatenate([fit.params, fit.bse])


def in_pyfixest(frame, formula, clusters):
    import pyfixest

    errors = {"CRV1": "+".join(clusters)} if clusters else "iid"
    fit = pyfixest.feols(formula, frame, errors, copy_data=False)
    names = sorted(fit.coef().index, key=lambda name: name == "school")
    return np.concatenate([fit.coef()[names], fit.se()[names]])


@pytest.mark.parametrize("case", CASES)
def test_two_stages(contest, case, tmp_path):
    pytest.importorskip("pyfixest")
    if not r_has("fixest"):
        pytest.skip("R with fixest is not installed")
    n_rows, effect, clusters = CASES[case]
    frame = workers(sized(n_rows, 20_000))
    if case == SHUFFLED:
        frame = frame.sample(frac=1, random_state=0, ignore_index=True)
    expected = estimates_and_errors(frame, effect, clusters)

    def check(answer):
        assert_allclose(answer, expected, rtol=1e-6)

    def rivals():
        formula = f"y ~ {EXOGENOUS} {effect} | school ~ z1 + z2"
        frame.to_numpy(float).T.tofile(path := tmp_path / "data.bin")
        script = Path(__file__).with_name("instruments.R")
        command = ["Rscript", script, path, ",".join(frame), formula, "+".join(clusters)]
        yield InR(
            "fixest", lambda: list(map(float, subprocess.check_output(command).split())), check
        )
        yield Contender("pyfixest", lambda: in_pyfixest(frame, formula, clusters), check)

    contest(lambda: estimates_and_errors(frame, effect, clusters), check, rivals())
