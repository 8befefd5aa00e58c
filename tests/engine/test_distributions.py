"""The t and F tails, against SciPy and high-precision arithmetic."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from fastols.engine.distributions import chi_square_p_values, f_p_values, t_critical, t_p_values


def test_a_far_tail_is_not_zero():
    assert t_p_values(np.array([[10.0]]), np.array([1000.0]), 1)[0, 0] == pytest.approx(
        1.66707e-22, rel=1e-6, abs=0
    )


def test_t_against_scipy():
    df = np.array([1, 2, 3, 5, 10, 29, 30, 31, 44, 300, 1e4, 1e6, 1e9, 1e13])
    t = np.tile(
        np.concatenate([np.linspace(-6, 6, 241), np.geomspace(1e-3, 1e30, 300)]), (len(df), 1)
    )
    assert_allclose(
        t_p_values(t, df, 2), 2 * stats.t.sf(abs(t), df[:, None]), rtol=2e-12, atol=1e-305
    )


@pytest.mark.parametrize("df_num", [1, 2, 3, 10, 51, 300])
@pytest.mark.parametrize("df_den", [1, 2, 7, 44, 1000, 20_000])
def test_f_against_high_precision(df_num, df_den):
    f = stats.f.isf([0.999999, 0.9, 0.6, 0.5, 0.3, 0.1, 0.02, 1e-3, 1e-12], df_num, df_den)
    with mpmath.workdps(50):
        shares = (df_num * mpmath.mpf(value) / (df_den + df_num * mpmath.mpf(value)) for value in f)
        exact = [
            float(1 - mpmath.betainc(df_num / 2, df_den / 2, 0, share, regularized=True))
            for share in shares
        ]
    assert_allclose(f_p_values(f, np.full(9, df_num), np.full(9, df_den), 1), exact, rtol=5e-12)


@pytest.mark.parametrize("df", [1, 2, 5, 40])
def test_chi_square_against_scipy(df):
    statistics = np.geomspace(1e-6, 1000, 200)
    assert_allclose(
        chi_square_p_values(statistics, np.full(200, df)), stats.chi2.sf(statistics, df), rtol=2e-12
    )


def test_limits_and_undefined_values():
    t = np.tile([0, np.inf, -np.inf, np.nan, 1e-300], (3, 1))
    expected = [[1, 0, 0, np.nan, 1], [np.nan] * 5, [np.nan] * 5]
    assert_array_equal(t_p_values(t, np.array([5, 0, np.nan]), 1), expected)


@pytest.mark.parametrize("df", [[3, 0, np.nan, 3, 7], [1e9, 2, np.nan]])
def test_critical_values(df):
    assert_allclose(t_critical(0.9, np.array(df)), stats.t.isf(0.05, df), rtol=1e-12)
