"""How time grows with the job, and how far it can shrink with more cores."""

import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import statsmodels.api as sm

import fastols
from bench import revisions
from bench.agreement import assert_allclose
from bench.targets.growth import CLUSTERED_TARGETS, FORMULA_TARGETS, SERIAL, STEPWISE
from bench.turns import Contender
from bench.workloads import sized


@pytest.mark.parametrize("case", [FORMULA_TARGETS])
def test_targets_in_a_formula(contest, case):
    rng, n_targets = np.random.default_rng(0), sized(20_000, 300)
    dose, y = rng.normal(size=100), rng.normal(size=(n_targets, 100))
    names = [f"gene{index}" for index in range(n_targets)]
    table = pa.table({"dose": dose, **dict(zip(names, y, strict=True))})
    tenth = table.select(range(1 + n_targets // 10))
    spaces = itertools.count(1)

    def by_formula(data):
        # Each call has a new text, so that a remembered formula cannot hide the parser's time.
        formula = f"{' + '.join(data.column_names[1:])} ~{' ' * next(spaces)}dose"
        return fastols.ols(data, formula).params

    def check(params):
        assert_allclose(params, np.polyfit(dose, y[: len(params)].T, 1)[::-1].T, atol=1e-10)

    rivals = [
        Contender("2,000 targets", lambda: by_formula(tenth), check, compiles=True),
        Contender(
            "y=", lambda: fastols.ols(table, y=names, x=["dose"]).params, check, compiles=True
        ),
    ]
    contest(lambda: by_formula(table), check, rivals)


@pytest.mark.parametrize("case", STEPWISE)
def test_stepwise(contest, case):
    rng, n_terms, direction = np.random.default_rng(0), sized(600, 60), STEPWISE[case]

    def contender(n_terms):
        # The path is long either way: most terms leave, or half of them enter.
        x, n_real = (
            rng.normal(size=(2_000, n_terms)),
            10 if direction == "backward" else n_terms // 2,
        )
        y = x[:, :n_real].sum(axis=1) + rng.normal(size=len(x))

        def check(fit):
            chosen = [int(term.removeprefix("x")) for term in fit.terms[1:]]
            assert set(range(n_real)) <= set(chosen)
            assert_allclose(fit.params, sm.OLS(y, sm.add_constant(x[:, chosen])).fit().params)

        return lambda: fastols.stepwise(x=x, y=y, direction=direction).best(), check

    contest(*contender(n_terms), [Contender("200 terms", *contender(n_terms // 3), compiles=True)])


@pytest.mark.parametrize("case", [CLUSTERED_TARGETS])
def test_clustered_errors_of_many_targets(contest, case):
    rng, n_rows = np.random.default_rng(0), sized(400_000, 4_000)
    x, y = rng.normal(size=(n_rows, 5)), rng.normal(size=(n_rows, 21))
    firms = rng.integers(0, n_rows // 100, n_rows)
    last = sm.OLS(y[:, -1], sm.add_constant(x))

    def agrees(**options):
        return lambda errors: assert_allclose(errors[-1], last.fit(**options).bse)

    def by_hc2():
        return fastols.ols(x=x, y=y, cov="HC2").bse

    contest(
        lambda: fastols.ols(x=x, y=y, cov="cluster", cluster=firms).bse,
        agrees(cov_type="cluster", cov_kwds={"groups": firms}),
        [Contender("HC2", by_hc2, agrees(cov_type="HC2"), compiles=True)],
    )


@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="needs Linux on 2 cores")
@pytest.mark.parametrize("case", SERIAL)
def test_serial_share(record, case):
    command = revisions.python_on(revisions.ROOT, "-m", "bench.serial", *SERIAL[case])
    record(lambda: json.loads(subprocess.run(**command, stdout=subprocess.PIPE, check=True).stdout))
