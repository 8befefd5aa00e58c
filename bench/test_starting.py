"""The time to a first result: of a whole process, and of one small call in a warm one."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import fastols
from bench.agreement import assert_allclose
from bench.targets.starting import FIRST_FIT, SMALL_ARRAYS, SMALL_FORMULA, WARM_START
from bench.turns import Contender

ROWS = "import numpy as np; y, x = np.hsplit(np.random.default_rng(0).normal(size=(100, 4)), [1]); "
SCRIPTS = {
    "fastols": ROWS + "import fastols; print(*fastols.ols(x=x, y=y[:, 0]).bse)",
    "statsmodels": ROWS
    + "import statsmodels.api as s; print(*s.OLS(y, s.add_constant(x)).fit().bse)",
}
FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 4)), columns=list("yabc"))
X, Y = FRAME[list("abc")].to_numpy().copy("C"), FRAME["y"].to_numpy().copy()
ONES = sm.add_constant(X)


def check(errors):
    assert_allclose(np.array(errors, float), sm.OLS(Y, ONES).fit().bse)


@pytest.mark.parametrize("case", [WARM_START, FIRST_FIT])
def test_a_whole_process(contest, tmp_path, case):
    folders = (str(tmp_path / str(number)) for number in itertools.count())

    def run(library):
        cache = {"NUMBA_CACHE_DIR": next(folders)} if case == FIRST_FIT else {}
        command = [sys.executable, "-c", SCRIPTS[library]]
        return subprocess.run(
            command, env=os.environ | cache, capture_output=True, check=True
        ).stdout.split()

    rivals = [Contender("statsmodels", lambda: run("statsmodels"), check)]
    contest(lambda: run("fastols"), check, rivals, compiles=case == WARM_START)


@pytest.mark.parametrize("case", [SMALL_ARRAYS])
def test_one_small_fit(contest, case):
    rivals = [Contender("statsmodels", lambda: sm.OLS(Y, ONES).fit().bse, check)]
    contest(lambda: fastols.ols(x=X, y=Y).bse, check, rivals)


@pytest.mark.parametrize("case", [SMALL_FORMULA])
def test_one_small_formula(contest, case):
    rivals = [Contender("statsmodels", lambda: smf.ols("y ~ a + b + c", FRAME).fit().bse, check)]
    contest(lambda: fastols.ols(FRAME, "y ~ a + b + c").bse, check, rivals)
