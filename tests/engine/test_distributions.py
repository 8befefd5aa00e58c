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


@pytest.mark.parametrize("df", [1, 15, 16, 17, 23, 31, 44, 44.5, 300, 1e4, 1e7, 1e22])
def test_many_t_values_against_exact_tails(df):
    edge = np.sqrt(df * np.expm1(min((df / 2 - 0.25) / 7, 2.2)))  # where the method changes
    values = np.array([0, 1e-200, 1e-9, 0.01, 0.5, 1, 2, 3, 5, 9, 20, 35])
    values = np.append(values, [edge * 0.999, edge * 1.001] if df < 400 else [])
    t = np.tile(np.append(values, [np.inf, np.nan]), (3001, 1)) * (-1) ** np.arange(3001)[:, None]
    dfs = np.where(np.arange(3001) % 11 == 5, np.nan, df)
    found = t_p_values(t, dfs, 2)
    assert np.isnan(found[np.isnan(dfs)]).all()
    with mpmath.workdps(60):
        half = mpmath.mpf(df) / 2
        exact = [
            mpmath.erfc(value / mpmath.sqrt(2))
            if df > 1e17
            else mpmath.betainc(half, 0.5, 0, df / (df + mpmath.mpf(value) ** 2), regularized=True)
            for value in values
        ]
    expected = np.array([*map(float, exact), 0, np.nan])
    for row in (0, 7, 3000):
        assert_allclose(found[row], expected, rtol=3e-13)
    if df >= 16:  # the series keeps more digits than the fraction
        assert_allclose(found[0, :8], expected[:8], rtol=1e-14)
