"""Inference, diagnostics and formulas. Every timing includes the fit."""

import functools

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.stats import diagnostic, outliers_influence, stattools

import fastols
from bench import peers
from bench.agreement import assert_allclose
from bench.peers import SAMPLE
from bench.targets.analysis import LARGER_GROUPS, METHODS
from bench.turns import Contender
from bench.workloads import MAIN, Shape, sized, table_of, with_clusters

CHECKED = 20  # models whose answers are compared
INFLUENCE = ["leverage", "student_residual", "cooks_distance"]
DIAGNOSED = {
    "diagnostics": Shape(1, 1_000_000, 20),
    "diagnostics, an untuned shape": Shape(1, 130_000, 70),
}
METHOD_CASES = {
    **{method: (method, MAIN) for method in METHODS},
    **{f"{method}, {LARGER_GROUPS}": (method, LARGER_GROUPS) for method in METHODS},
}


@pytest.mark.parametrize("case", DIAGNOSED)
def test_diagnostics(contest, case):
    shape = DIAGNOSED[case].sized()
    table = table_of(shape)
    x, y = (values[0] for values in peers.packed(table, shape))
    expected = peers.numpy_influence(x - np.r_[0, x[:, 1:].mean(axis=0)], y[:, 0] - y.mean())

    def agrees(tolerance):
        return lambda result: assert_allclose(result, expected, rtol=tolerance, atol=tolerance)

    contest(
        lambda: fastols.ols(table, y="y", x=shape.names).diagnostics(INFLUENCE).columns,
        agrees(1e-9),
        [
            Contender("NumPy", lambda: peers.numpy_influence(x, y[:, 0]), agrees(1e-3)),
            Contender("statsmodels", lambda: peers.statsmodels_influence(x, y[:, 0]), agrees(1e-3)),
        ],
    )


def clusters(n_rows):
    return np.arange(n_rows) % 10


def statsmodels_checks(model):
    fit = model.fit()
    influence = fit.get_influence()
    # Its RESET loses its digits on fitted values far from zero, so it is timed but not compared.
    diagnostic.linear_reset(fit, 3, use_f=True)
    return [
        stattools.durbin_watson(fit.resid),
        diagnostic.acorr_breusch_godfrey(fit, 1, result_object=False)[0],
        diagnostic.het_breuschpagan(fit.resid, model.exog)[0],
        stattools.jarque_bera(fit.resid)[0],
        influence.cooks_distance[0].max(),
        max(statsmodels_vif(model)),
        fit.condition_number,
    ]


def statsmodels_vif(model):
    return [
        outliers_influence.variance_inflation_factor(model.exog, place)
        for place in range(1, model.exog.shape[1])
    ]


STATSMODELS = {
    "HC3": lambda model: model.fit(cov_type="HC3").bse,
    "clustered errors": lambda model: (
        model.fit(cov_type="cluster", cov_kwds={"groups": clusters(len(model.endog))}).bse
    ),
    "Newey-West errors": lambda model: model.fit(cov_type="HAC", cov_kwds={"maxlags": 3}).bse,
    "predict": lambda model: model.fit().get_prediction(model.exog).conf_int(obs=True),
    "test": lambda model: model.fit().f_test(np.eye(2, model.exog.shape[1], 1)).fvalue,
    "vif": statsmodels_vif,
    "checks": statsmodels_checks,
}
CHECKS = [
    "durbin_watson",
    "breusch_godfrey",
    "breusch_pagan",
    "jarque_bera",
    "max_cooks_distance",
    "max_vif",
    "condition_number",
]


@pytest.mark.parametrize("case", METHOD_CASES)
def test_methods(contest, case):
    method, shape = METHOD_CASES[case][0], METHOD_CASES[case][1].sized()
    table = with_clusters(table_of(shape), shape)
    x, y = peers.packed(table, shape, SAMPLE)

    def loop(n_models):
        return [STATSMODELS[method](sm.OLS(y[model, :, 0], x[model])) for model in range(n_models)]

    def fit(**options):
        return fastols.ols(table, y="y", x=shape.names, by="key", **options)

    call, columns = {
        "HC3": (lambda: fit(cov="HC3").coefficients(), ["std_error"]),
        "clustered errors": (
            lambda: fit(cov="cluster", cluster="firm").coefficients(),
            ["std_error"],
        ),
        "Newey-West errors": (lambda: fit(cov="HAC", lags=3).coefficients(), ["std_error"]),
        "predict": (lambda: fit().predict(table, "prediction"), ["lower", "upper"]),
        "test": (lambda: fit().test(["x0", "x1"]), ["f"]),
        "vif": (lambda: fit().vif(), ["vif"]),
        "checks": (lambda: fit().checks(), CHECKS),
    }[method]
    expected = functools.cache(lambda: np.ravel(loop(CHECKED)))

    def check(values):
        assert_allclose(np.ravel(values)[: len(expected())], expected(), rtol=1e-5)

    def rivals():
        yield Contender("statsmodels loop", lambda: loop(SAMPLE), check, shape.groups / SAMPLE)
        if case == "HC3":
            yield from polars_reports(table_of(shape), shape)

    contest(call, lambda result: check(np.column_stack(result.select(columns).columns)), rivals())


def polars_reports(table, shape):
    """Its HC3 report fails inside a group_by, so it runs on one group at a time.

    Its classical report, which does less, shows what it could at best reach.
    """
    frame, n_groups = peers.polars_frame(table), sized(SAMPLE, 20)
    sample = frame[: n_groups * shape.rows]

    def check(errors, cov):
        expected = fastols.ols(sample, y="y", x=shape.names, by="key", cov=cov).bse
        assert_allclose(errors[:n_groups], expected, rtol=1e-3)

    yield Contender(
        "polars-ds HC3 report",
        lambda: peers.polars_hc3(sample, shape),
        lambda result: check(np.roll(result, 1, axis=1), "HC3"),
        shape.groups / n_groups,
    )
    yield Contender(
        "polars-ds classical report",
        lambda: peers.polars_report(frame, shape),
        lambda result: check(peers.polars_values(result, "std_err"), "classical"),
    )


@pytest.mark.parametrize("case", ["a formula of plain columns"])
def test_a_formula_of_plain_columns(contest, case):
    table, formula = table_of(MAIN.sized()), f"y ~ {' + '.join(MAIN.names)}"

    def by_names():
        return fastols.ols(table, y="y", x=MAIN.names, by="key")

    def check(fit):
        assert fit.coefficients().equals(by_names().coefficients())

    contest(
        lambda: fastols.ols(table, formula, by="key"),
        check,
        [Contender("x=", by_names, check, compiles=True)],
    )


@pytest.mark.parametrize("case", ["a factor and an interaction"])
def test_a_factor_and_an_interaction(contest, case):
    frame = table_of(Shape(1, 1_000_000, 2).sized()).to_pandas()
    levels = np.random.default_rng(0).integers(0, 20, len(frame))
    frame["region"] = pd.Series([f"region {level:02}" for level in range(20)]).take(levels).array
    formula = "y ~ x0 * region"
    slope = np.polyfit(frame["x0"][levels == 0], frame["y"][levels == 0], 1)[0]

    def ours():
        fit = fastols.ols(frame, formula)
        return dict(zip(fit.terms, fit.params, strict=True)), fit.bse

    def theirs():
        fit = smf.ols(formula, frame).fit()
        return fit.params, fit.bse

    def check(result):
        assert_allclose(result[0]["x0"], slope, rtol=1e-7)

    contest(ours, check, [Contender("statsmodels", theirs, check)])
