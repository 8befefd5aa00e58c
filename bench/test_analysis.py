"""Inference, diagnostics and formulas. Every timing includes the fit."""

import timeit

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
from bench.targets import LARGER_GROUPS, METHODS
from bench.workloads import MAIN, Shape, replaced, table_of

CHECKED = 20  # models whose answers are compared
INFLUENCE = ["leverage", "student_residual", "cooks_distance"]


@pytest.mark.parametrize("contender", ["fastols", "NumPy", "statsmodels"])
@pytest.mark.parametrize(
    ("case", "shape"),
    [
        ("diagnostics", Shape(1, 1_000_000, 20)),
        ("diagnostics, an untuned shape", Shape(1, 130_000, 70)),
    ],
)
def test_diagnostics(timed, case, shape, contender):
    table = table_of(shape)
    x, y = (values[0] for values in peers.packed(table, shape))
    expected = peers.numpy_influence(x - np.r_[0, x[:, 1:].mean(axis=0)], y[:, 0] - y.mean())
    call = {
        "fastols": lambda: fastols.ols(table, y="y", x=shape.names).diagnostics(INFLUENCE).columns,
        "NumPy": lambda: peers.numpy_influence(x, y[:, 0]),
        "statsmodels": lambda: peers.statsmodels_influence(x, y[:, 0]),
    }[contender]
    tolerance = 1e-9 if contender == "fastols" else 1e-3
    timed(
        case,
        contender,
        call,
        lambda result: assert_allclose(result, expected, rtol=tolerance, atol=tolerance),
    )


def clusters(n_rows):
    return np.arange(n_rows) % 10


def statsmodels_checks(model):
    fit = model.fit()
    influence = fit.get_influence()
    return [
        stattools.durbin_watson(fit.resid),
        diagnostic.acorr_breusch_godfrey(fit, 1, result_object=False)[0],
        diagnostic.het_breuschpagan(fit.resid, model.exog)[0],
        stattools.jarque_bera(fit.resid)[0],
        influence.cooks_distance[0].max(),
        max(statsmodels_vif(model)),
        fit.condition_number,
        diagnostic.linear_reset(fit, 3, use_f=True).fvalue,
    ][
        :-1
    ]  # its RESET loses its digits on fitted values far from zero, so is timed but not compared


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


@pytest.mark.parametrize("contender", ["fastols", "statsmodels"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", [MAIN, LARGER_GROUPS], ids=str)
def test_methods(timed, shape, method, contender):
    case = method if shape == MAIN else f"{method}, {shape}"
    table = replaced(table_of(shape), firm=np.tile(clusters(shape.rows), shape.groups))
    x, y = peers.packed(table, shape)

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
    expected = np.ravel(loop(CHECKED))

    def check(result):
        values = (
            np.ravel(result)
            if contender != "fastols"
            else np.column_stack(result.select(columns).columns).ravel()
        )
        assert_allclose(values[: len(expected)], expected, rtol=1e-5)

    if contender == "fastols":
        timed(case, contender, call, check)
    else:
        timed(case, "statsmodels loop", lambda: loop(SAMPLE), check, shape.groups / SAMPLE)


@pytest.mark.parametrize("errors", ["hc3", "se"])
def test_hc3_in_polars(timed, errors):
    """Its HC3 report fails inside a group_by, so it runs on one group at a time.

    Its classical report, which does less, shows what it could at best reach.
    """
    frame = peers.polars_frame(table_of(MAIN))
    sample = frame[: SAMPLE * MAIN.rows]
    expected = fastols.ols(
        sample, y="y", x=MAIN.names, by="key", cov="HC3" if errors == "hc3" else "classical"
    ).bse

    def check(result):
        assert_allclose(result[:SAMPLE], expected, rtol=1e-3)

    if errors == "hc3":
        timed(
            "HC3",
            "polars-ds HC3 report",
            lambda: peers.polars_hc3(sample, MAIN),
            lambda result: check(np.roll(result, 1, axis=1)),
            MAIN.groups / SAMPLE,
        )
    else:
        timed(
            "HC3",
            "polars-ds classical report",
            lambda: peers.polars_report(frame, MAIN),
            lambda result: check(peers.polars_values(result, "std_err")),
        )


def test_a_formula_of_plain_columns(record):
    """The two calls take turns, since the difference is smaller than the machine's drift."""
    table, formula = table_of(MAIN), f"y ~ {' + '.join(MAIN.names)}"
    calls = {
        "fastols": lambda: fastols.ols(table, formula, by="key"),
        "x=": lambda: fastols.ols(table, y="y", x=MAIN.names, by="key"),
    }
    assert calls["fastols"]().coefficients().equals(calls["x="]().coefficients())
    seconds = {name: [] for name in calls}

    for _ in range(40):
        for name, call in calls.items():
            seconds[name].append(timeit.timeit(call, number=1))

    for name, own in seconds.items():
        record("a formula of plain columns", name, np.median(own))


@pytest.mark.parametrize("contender", ["fastols", "statsmodels"])
def test_a_factor_and_an_interaction(timed, contender):
    frame = table_of(Shape(1, 1_000_000, 2)).to_pandas()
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

    timed(
        "a factor and an interaction",
        contender,
        ours if contender == "fastols" else theirs,
        lambda result: assert_allclose(result[0]["x0"], slope, rtol=1e-7),
    )
