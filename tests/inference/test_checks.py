"""The tests of assumptions, and what the summary says of them."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from statsmodels.stats import diagnostic, stattools

import fastols
from tests.samples import matrix, mixed, only_row, oracle

FRAME = mixed(900)


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize(("order_by", "lags"), [(None, 1), ("time", 5)])
def test_checks_agree_with_statsmodels(order_by, lags, is_chunked, request):
    if is_chunked:
        request.getfixturevalue("_tiny_chunks")
    fit = fastols.ols(FRAME, "y ~ x + z + a", by="g")
    for row, (group, rows) in zip(
        fit.checks(order_by, lags).to_pylist(), FRAME.groupby("g"), strict=True
    ):
        alone = oracle(rows.sort_values(order_by) if order_by else rows, "y ~ x + z + a")
        reset = diagnostic.linear_reset(
            sm.OLS(alone.model.endog, alone.model.exog).fit(), 3, use_f=True
        )
        influence = alone.get_influence()
        values = [
            *(reset.fvalue, reset.pvalue, stattools.durbin_watson(alone.resid)),
            *tuple(diagnostic.acorr_breusch_godfrey(alone, lags, result_object=False))[:2],
            *tuple(diagnostic.het_breuschpagan(alone.resid, alone.model.exog))[:2],
            *stattools.jarque_bera(alone.resid)[:2],
            (abs(influence.resid_studentized_external) > 3).sum(),
            (influence.hat_matrix_diag > 2 * 5 / len(rows)).sum(),
            *(abs(influence.resid_studentized_external).max(), influence.cooks_distance[0].max()),
            *(max(fit[group].vif()["vif"].to_pylist()), alone.condition_number),
        ]
        assert_allclose(list(row.values())[2:], values, rtol=1e-6)


@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ 0 + x + z"])
def test_weighted_checks_are_those_of_the_whitened_model(formula):
    row, alone = (
        only_row(fastols.ols(FRAME, formula, weights="w").checks()),
        oracle(FRAME, formula, "w"),
    )
    powers = np.column_stack([alone.model.exog, alone.fittedvalues**2, alone.fittedvalues**3])
    reset = sm.WLS(alone.model.endog, powers, FRAME["w"]).fit().compare_f_test(alone)[0]
    pagan = tuple(diagnostic.het_breuschpagan(alone.wresid, sm.add_constant(alone.model.wexog)))[1]
    expected = [
        reset,
        pagan,
        stattools.durbin_watson(alone.wresid),
        stattools.jarque_bera(alone.wresid)[0],
        alone.condition_number,
    ]
    names = ["reset_f", "breusch_pagan_p_value", "durbin_watson", "jarque_bera", "condition_number"]
    assert_allclose([row[name] for name in names], expected, rtol=1e-6)


@pytest.mark.parametrize("formula", ["y ~ 1", "y ~ b", "y ~ a"])
def test_reset_is_null_where_powers_of_the_fit_add_nothing(formula):
    assert only_row(fastols.ols(FRAME, formula).checks())["reset_f"] is None


def test_the_fits_order_is_the_default():
    fit = fastols.ols(FRAME, "y ~ x", by="g", order_by="time")
    assert fit.checks().equals(fastols.ols(FRAME, "y ~ x", by="g").checks("time"))
    assert_allclose(
        matrix(fit[1].checks(), ["durbin_watson"]), matrix(fit.checks()[1:2], ["durbin_watson"])
    )


def flawed(flaw):
    rng = np.random.default_rng(3)
    x, z, noise = rng.uniform(1, 5, 400), rng.normal(size=400), rng.normal(size=400)
    first = np.arange(400) == 0
    x, z = (
        (x + 100 * first * (flaw == "high-leverage")),
        (x + z / 10 if flaw == "Collinearity" else z),
    )
    noise = {
        "Non-linearity": noise + x**2 / 2,
        "Correlated errors": np.convolve(noise, np.ones(5), "same"),
        "Non-constant variance": noise * x,
        "Non-normal": rng.exponential(size=400),
        "Outliers": noise + 8 * first,
        "high-leverage": noise + 20 * first,
    }.get(flaw, noise)
    rows = {"x": x, "z": z, "y": 2 * x + noise, "t": np.arange(400)}
    return fastols.ols(rows, "y ~ x + z", order_by="t")


@pytest.mark.parametrize(
    ("flaw", "remedy"),
    [
        ("Non-linearity", "poly"),
        ("Correlated errors", "HAC"),
        ("Non-constant variance", "HC3"),
        ("Non-normal", "prediction intervals"),
        ("Outliers", "diagnostics()"),
        ("high-leverage", "without it"),
        ("Collinearity", "vif()"),
    ],
)
def test_the_summary_names_each_problem_and_its_remedy(flaw, remedy):
    assert remedy in flawed(flaw).summary().partition(flaw)[2].splitlines()[1]


def test_the_summary_of_a_sound_model_and_of_a_batch():
    assert flawed(None).summary().endswith("The checks showed no problem.")
    assert (
        "- Non-constant variance (3 of 3 models)."
        in fastols.ols(FRAME, "y ~ x + z", by="g").summary()
    )
