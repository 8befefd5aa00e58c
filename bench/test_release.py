"""This tree beside the last release, which runs in a process of its own."""

import itertools
import subprocess

import numpy as np
import pytest

import fastols
from bench import revisions, workloads
from bench.agreement import assert_allclose
from bench.fitting import fit_table
from bench.targets.release import FIRST_SUMMARY, LASSO_CV, OVER_RELEASE, RELEASE_COMMIT, RELEASED
from bench.turns import Contender
from bench.workloads import MAIN, Shape, table_of

FIRST_RUN = """
import numpy as np, fastols
data = dict(zip("yab", np.random.default_rng(0).normal(size=(3, 1000))), key=np.arange(1000) // 50)
fit = fastols.ols(data, "y ~ a + b", by="key")
assert "a" in str(fit[0].summary())
print(*fit.params[0])
"""


@pytest.fixture
def release():
    try:
        return revisions.checkout(RELEASE_COMMIT)
    except revisions.MissingRevisionError as error:
        pytest.skip(f"{RELEASED} is needed, but {error}")


@pytest.fixture
def beside_release(contest, release, worker_on):
    """Time one call on both versions, and check that the numbers which `read` picks agree."""

    def run(call, read):
        worker = worker_on(release)
        worker.ask("load", call)
        check = same_on_both(read)
        contest(
            call, check, [revisions.InWorker(RELEASED, call, check, compiles=True, worker=worker)]
        )

    return run


def same_on_both(read):
    """Give a check that keeps the first answer it sees, and compares later ones with that."""
    answers = []

    def check(result):
        answers.append(np.array(read(result), float))
        if len(answers) > 1:
            assert_allclose(answers[-1], answers[0], rtol=1e-6, atol=1e-6)

    return check


@pytest.mark.parametrize("case", OVER_RELEASE)
def test_the_main_job(beside_release, case):
    shape, options = MAIN.sized(), {}
    table = table_of(shape)
    if "shuffled" in case:
        table = workloads.with_text_keys(workloads.shuffled(table))
    elif "clustered" in case:
        table, options = (
            workloads.with_clusters(table, shape),
            {"cov": "cluster", "cluster": "firm"},
        )
    elif "Newey" in case:
        options = {"cov": "HAC", "lags": 3}
    beside_release(
        lambda: fit_table(table, shape, **options).coefficients(),
        lambda result: [result[name].to_numpy() for name in ("estimate", "std_error", "p_value")],
    )


@pytest.mark.parametrize("case", [LASSO_CV])
def test_lasso_with_cross_validation(beside_release, case):
    shape = Shape(20_000, 90, 2).sized()
    table = table_of(shape)
    beside_release(
        lambda: fastols.lasso(table, y="y", x=shape.names, by="key", alpha="cv").params,
        lambda params: params[:20, 1:],
    )


@pytest.mark.parametrize("case", [FIRST_SUMMARY])
def test_a_first_run(contest, release, tmp_path, case):
    caches = (str(tmp_path / str(number)) for number in itertools.count())

    def run(folder):
        command = revisions.python_on(folder, "-c", FIRST_RUN, NUMBA_CACHE_DIR=next(caches))
        return subprocess.run(**command, capture_output=True, check=True).stdout.split()

    # Python's own bytecode is not what is timed, and an installed package already has it.
    for folder in (revisions.ROOT, release):
        packages = (folder / "fastols", folder / "kernels")
        subprocess.run(**revisions.python_on(folder, "-m", "compileall", "-q", *packages))
    check = same_on_both(list)
    rivals = [Contender(RELEASED, lambda: run(release), check)]
    contest(lambda: run(revisions.ROOT), check, rivals, compiles=False)
