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
from bench.targets import FIRST_FIT, SMALL_ARRAYS, SMALL_FORMULA, WARM_START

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


@pytest.mark.parametrize("contender", SCRIPTS)
@pytest.mark.parametrize("case", [WARM_START, FIRST_FIT])
def test_a_whole_process(timed, tmp_path, case, contender):
    folders = (str(tmp_path / str(number)) for number in itertools.count())

    def run():
        cache = {"NUMBA_CACHE_DIR": next(folders)} if case == FIRST_FIT else {}
        command = [sys.executable, "-c", SCRIPTS[contender]]
        return subprocess.run(
            command, env=os.environ | cache, capture_output=True, check=True
        ).stdout.split()

    if case == WARM_START:
        run()
    timed(case, contender, run, check)


def test_one_small_fit(timed):
    timed(SMALL_ARRAYS, "fastols", lambda: fastols.ols(x=X, y=Y).bse, check)
    timed(SMALL_ARRAYS, "statsmodels", lambda: sm.OLS(Y, ONES).fit().bse, check)
    timed(SMALL_FORMULA, "fastols", lambda: fastols.ols(FRAME, "y ~ a + b + c").bse, check)
    timed(SMALL_FORMULA, "statsmodels", lambda: smf.ols("y ~ a + b + c", FRAME).fit().bse, check)
