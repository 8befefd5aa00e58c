"""The fewest correct digits in any coefficient of NIST's certified regressions."""

import warnings
from pathlib import Path

import numpy as np
import polars as pl
import polars_ds as pds
import pytest
import statsmodels.api as sm
from sklearn.linear_model import LinearRegression

import fastols
from bench.targets.accuracy import NIST_SETS, NIST_SOLVERS
from tests.estimators.ols.test_nist import load
from tests.samples import matrix, predictors

FOLDER = Path(__file__).parents[2] / "shared" / "data"


def correct_digits(name):
    table, certified = load(FOLDER, name)
    names, has_ones = predictors(table), certified["intercept"]
    x, y = matrix(table, names), table["y"].to_numpy()
    ones = sm.add_constant(x) if has_ones else x
    with warnings.catch_warnings(action="ignore"):
        learnt = LinearRegression(fit_intercept=has_ones).fit(x, y)
        by_polars = pds.lin_reg(
            *names, target="y", add_bias=has_ones, solver="qr", singular_x_tol=0
        )
        answers = [
            fastols.ols(x=x, y=y, intercept=has_ones).params,
            sm.OLS(y, ones).fit().params,
            np.append([learnt.intercept_] * has_ones, learnt.coef_),
            np.linalg.lstsq(ones, y)[0],
            np.roll(pl.from_arrow(table).select(by_polars).item(0, 0).to_numpy(), has_ones),
        ]
    errors = np.nan_to_num(
        abs(np.divide(answers, np.array(certified["estimates"], float)) - 1), nan=1
    ).max(axis=1)
    digits = abs(np.log10(errors.clip(1e-15, 1)))
    assert digits[0] >= 7
    return dict(zip(NIST_SOLVERS, digits.tolist(), strict=True))


@pytest.mark.skipif(not FOLDER.is_dir(), reason="the reference data is not at ../shared/data")
@pytest.mark.parametrize("case", NIST_SETS)
def test_digits(record, case):
    record(lambda: correct_digits(case))
