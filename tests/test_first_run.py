"""The processes that compile beside the first fit."""

import os
import subprocess
import sys

import numpy as np
import pytest

import fastols
from fastols_kernels.compiler import ahead
from tests.test_processes import ROOT, on_posix, output_of, start

pytestmark = pytest.mark.skipif(
    "fastols_kernels.compiler.overrides" not in sys.modules, reason="stock Numba has no assistants"
)
# This stops a first fit as it begins to compile, when any assistants have just started.
BEGUN = """
import os, sys, fastols
from numba.core import event
from fastols_kernels.compiler import ahead
class Stop(event.Listener):
    def on_start(self, _):
        print(*{{assistant.pid for assistant in ahead._assistants.values()}}, flush=True)
        {ending}
    def on_end(self, _):
        pass
event.register("numba:compile", Stop())
fastols.ols({{"x": [1, 2, 3], "y": [1, 3, 2], "g": [0, 0, 0]}}, "y ~ x", by="g")
"""


def test_the_signatures_are_those_of_a_summary():
    data = dict(zip("yx", np.random.default_rng(0).normal(size=(2, 99)), strict=True))
    str(fastols.ols(data, "y ~ x").summary())
    for path in ahead.KERNELS:
        kernel, signature = ahead.kernel_and_signature(path)
        assert signature in kernel.signatures, f"Mend the tables of {path} in ahead.py."


@pytest.mark.slow
@pytest.mark.parametrize(("before", "n_loaded"), [("", 1), ("ahead._PROGRAM = 'exit(1)'", 0)])
def test_a_first_fit_uses_what_an_assistant_delivers(tmp_path, before, n_loaded):
    code = f"""
        import fastols
        from fastols_kernels.compiler import ahead
        from fastols_kernels.linear.solve import solve_states
        {before}
        fit = fastols.ols(x=[1, 2, 3, 4], y=[1, 3, 2, 4], by=[0] * 4, threads=2)
        print(fit.params[0].round(9), len(solve_states.stats.cache_hits))
    """
    assert output_of(start(code, NUMBA_CACHE_DIR=str(tmp_path))) == f"[0.5 0.8] {n_loaded}"


@pytest.mark.slow
def test_only_the_first_process_with_threads_to_spare_has_assistants(tmp_path):
    code, counts = BEGUN.format(ending="sys.exit()"), []
    for threads in ("1", "3", "3"):
        process = start(code, NUMBA_CACHE_DIR=str(tmp_path), FASTOLS_THREADS=threads)
        counts.append(len(output_of(process).split()))
    assert counts == [0, 2, 0]


@pytest.mark.slow
@on_posix
@pytest.mark.parametrize("ending", ["sys.exit()", "os.kill(os.getpid(), 9)"])
def test_an_assistant_ends_with_its_parent(tmp_path, ending):
    # The assistant shares the parent's output here, so that reading it waits for them both.
    sharing = "import subprocess; subprocess.DEVNULL = None"
    run = subprocess.run(
        [sys.executable, "-c", sharing + BEGUN.format(ending=ending)],
        cwd=ROOT,
        env={**os.environ, "NUMBA_CACHE_DIR": str(tmp_path), "FASTOLS_THREADS": "2"},
        capture_output=True,
        timeout=300,
    )
    assert len(run.stdout.split()) == 1
    assert not run.stderr
    assert not list(tmp_path.rglob("*.nbc"))
