"""Huber's fit agrees with statsmodels, and with plain reweighting."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import fastols
from tests.naive import reweighted as naive
from tests.reweighted_samples import fit_kind, only_row, outcomes, statuses

pytestmark = pytest.mark.usefixtures("_either_way")
FRAME = outcomes()


def test_stackloss():
    data = sm.datasets.stackloss.load().data
    fit = fastols.huber(data, "STACKLOSS ~ AIRFLOW + WATERTEMP + ACIDCONC")
    found = fit.params[1], fit.bse[1], only_row(fit.statistics())["scale"]
    assert_allclose(found, [0.82938433, 0.11100521, 2.44053609], atol=1e-8, rtol=0)


@pytest.mark.parametrize("n_rows", [31, 400])
@pytest.mark.parametrize("tuning", [0.7, 1.345, 3])
@pytest.mark.parametrize("weights", [None, "w"])
def test_against_statsmodels(n_rows, tuning, weights):
    frame = FRAME[:n_rows]
    fit = fit_kind("huber", frame, "x + z + offset(shift)", tuning=tuning, weights=weights)
    roots = np.sqrt(frame.w.to_numpy()) if weights else np.ones(n_rows)
    x, y = sm.add_constant(frame[["x", "z"]].to_numpy()), (frame.wild - frame["shift"]).to_numpy()
    model = sm.RLM(y * roots, x * roots[:, None], sm.robust.norms.HuberT(tuning))
    expected = model.fit(conv="coefs", tol=1e-13, maxiter=300)
    assert_allclose([fit.params, fit.bse], [expected.params, expected.bse], rtol=1e-7)
    assert_allclose(fit.pvalues, expected.pvalues, rtol=1e-5)
    assert_allclose(only_row(fit.statistics())["scale"], expected.scale, rtol=1e-8)
    table = fit.diagnostics()
    assert_allclose(table["weight"], expected.weights, rtol=1e-7)
    assert_allclose(table["residual"], expected.resid / roots, atol=1e-7)


def test_frequency_weights_repeat_rows():
    fit = fit_kind("huber", FRAME, weights="copies", weight_kind="frequency")
    expected = fit_kind("huber", FRAME.loc[FRAME.index.repeat(FRAME.copies)])
    assert_allclose([fit.params, fit.bse], [expected.params, expected.bse], rtol=1e-8)


@pytest.mark.parametrize("n_rows", [7, 12, 25])
def test_tiny_groups_solve_the_equations(n_rows):
    rng = np.random.default_rng(n_rows)
    x = rng.standard_t(3, (100, n_rows, 2))
    y = x.sum(axis=2) + rng.standard_cauchy((100, n_rows))
    fit = fastols.huber(x=x, y=y)
    assert set(statuses(fit)) == {"ok"}
    scale = fit.statistics()["scale"].to_numpy()[:, None]
    columns = np.concatenate([np.ones((100, n_rows, 1)), x], axis=2)
    residuals = y - np.einsum("mrc,mc->mr", columns, fit.params)
    assert_allclose(
        np.median(abs(residuals), axis=1), scale[:, 0] * naive.NORMAL_MEDIAN, 1e-7, 1e-11
    )
    pulls = np.einsum("mrc,mr->mc", columns, residuals.clip(-1.345 * scale, 1.345 * scale))
    assert_allclose(pulls, 0, atol=1e-6)


@pytest.mark.parametrize("share", [0, 0.1, 0.3, 0.45])
@pytest.mark.parametrize("is_one_sided", [False, True])
def test_over_half_on_a_line(share, is_one_sided):
    rng = np.random.default_rng(1)
    x, noise = np.arange(40) / 7, rng.normal(0, 9, 40)
    is_off = rng.permutation(40) < 40 * share
    fit = fastols.huber(x=x, y=0.3 + 2 * x + is_off * (abs(noise) if is_one_sided else noise))
    assert_allclose(fit.params, [0.3, 2], rtol=1e-11)
    assert only_row(fit.statistics())["scale"] == 0
    assert np.isnan([fit.tvalues, fit.pvalues]).all()
    assert fit.test("x0")["p_value"].null_count == 1
    assert fit.diagnostics()["weight"].to_pylist() == (1 - is_off).tolist()


@pytest.mark.parametrize("row", [0, 9])
@pytest.mark.parametrize("size", [1e9, 9.97e36])
def test_the_size_of_an_outlier_does_not_matter(row, size):
    x, y = FRAME[["x", "z"]].to_numpy(), FRAME.wild.to_numpy().copy()
    y[row] = 1e3
    estimates, scale = naive.huber(sm.add_constant(x), y)
    y[row] = size
    fit = fastols.huber(x=x, y=y)
    assert_allclose(
        [*fit.params, only_row(fit.statistics())["scale"]], [*estimates, scale], rtol=1e-8
    )


@pytest.mark.parametrize(("times", "plus"), [(1e200, 0), (1e-200, 0), (1, 2.0**40)])
def test_the_target_may_have_any_units(times, plus):
    frame = FRAME.assign(wild=(FRAME.wild * 64).round())
    expected, fit = (
        fit_kind("huber", rows) for rows in (frame, frame.assign(wild=frame.wild * times + plus))
    )
    assert_allclose(
        [fit.params[1:] / times, fit.bse[1:] / times],
        [expected.params[1:], expected.bse[1:]],
        rtol=1e-8,
    )


@pytest.mark.parametrize("tuning", [0, -1, np.inf, np.nan, "1", True])
def test_bad_tuning(tuning):
    with pytest.raises(fastols.ArgumentError, match="tuning"):
        fit_kind("huber", FRAME, tuning=tuning)


@pytest.mark.parametrize("share", [0.55, 0.7, 0.95])
def test_over_half_are_zero(share):
    rng = np.random.default_rng(2)
    y = rng.gamma(2, size=200) * (rng.permutation(200) >= 200 * share)
    fit = fastols.huber(x=rng.normal(size=(200, 2)), y=y)
    assert statuses(fit) == ["ok"]
    assert_allclose([*fit.params, only_row(fit.statistics())["scale"]], 0, atol=1e-12)
    assert fit.diagnostics()["weight"].to_pylist() == (y == 0).tolist()


def test_a_scale_that_creeps_to_zero_gets_there():
    x, y = [[0, 0], [1, 1], [1, 0], [1, 0], [0, 1], [0, 0], [0, 0]], [-3, 2, -2, -2, -1, -3, -1]
    fit = fastols.huber(x=x, y=y)
    assert_allclose([*fit.params, only_row(fit.statistics())["scale"]], [-3, 1, 3, 0], atol=1e-8)
