"""Chapter 3 of James, Witten, Hastie and Tibshirani, against values computed with R 4.2."""

from decimal import Decimal

import pandas as pd
import pytest

import fastols
from tests.samples import only_row


@pytest.fixture(scope="module")
def fit(reference_data):
    def fit_to(name, formula, **options):
        return fastols.ols(pd.read_csv(reference_data / "isl" / f"{name}.csv"), formula, **options)

    return fit_to


def assert_prints_as(values, printed):
    for value, text in zip(values, printed.split(), strict=True):
        assert abs(value - float(text)) <= 0.5 * 10.0 ** Decimal(text).as_tuple().exponent


def pick(table, *names, row=0):
    return [table[name][row].as_py() for name in names]


def test_one_predictor(fit):
    model = fit("Advertising", "sales ~ TV")
    assert_prints_as([*model.params, *model.bse], "7.032594 0.04753664 0.457843 0.002690607")
    assert_prints_as(pick(model.statistics(), "rse", "r2"), "3.258656 0.611875")
    assert_prints_as(
        pick(model.coefficients(), "conf_low", "conf_high", row=1), "0.04223072 0.05284256"
    )


def test_three_predictors(fit):
    formula = "sales ~ TV + radio + newspaper"
    model = fit("Advertising", formula)
    assert_prints_as(
        [*model.params, model.pvalues[3]], "2.938889 0.04576465 0.1885300 -0.001037493 0.859915"
    )
    assert_prints_as(pick(model.statistics(), "f", "r2", "log_lik"), "570.2707 0.8972106 -386.1811")
    assert_prints_as(pick(model.test(["radio", "newspaper"]), "f"), "272.0407")
    assert_prints_as(pick(model.checks(), "durbin_watson", "breusch_pagan"), "2.083648 5.132872")
    assert_prints_as([fit("Advertising", formula, cov="HC3").bse[1]], "0.001957476")


def test_prediction(fit):
    model, new = fit("Advertising", "sales ~ TV + radio"), {"TV": [100], "radio": [20]}
    assert_prints_as(
        pick(model.predict(new, "confidence"), "prediction", "lower", "upper"),
        "11.256466 10.985254 11.527677",
    )
    assert_prints_as(pick(model.predict(new, "prediction"), "lower", "upper"), "7.929616 14.583316")


def test_an_interaction(fit):
    model = fit("Advertising", "sales ~ TV * radio")
    assert_prints_as([model.params[3], model.rsquared], "0.001086495 0.9677905")


def test_polynomials(fit):
    formula = "mpg ~ horsepower + I(horsepower^2)"
    with pytest.raises(fastols.ColumnError, match=r"'horsepower'.*missing=\['\?'\]"):
        fit("Auto", formula)
    model = fit("Auto", formula, missing="?")
    assert only_row(model.statistics())["n"] == 392
    assert_prints_as(model.params, "56.900100 -0.4661896 0.001230536")
    rows = model.diagnostics(["leverage", "student_residual", "cooks_distance"]).to_pandas()
    assert_prints_as(rows.abs().max(), "0.09359709 3.705471 0.06207069")
    assert_prints_as([fit("Auto", "mpg ~ poly(horsepower, 5)", missing="?").rsquared], "0.6967390")


def test_collinearity(fit):
    errors = [fit("Credit", f"Balance ~ {other} + Limit").bse[2] for other in ("Age", "Rating")]
    assert_prints_as(errors, "0.005025662 0.06383456")
    assert_prints_as(
        fit("Credit", "Balance ~ Age + Rating + Limit").vif()["vif"].to_pylist(),
        "1.011385 160.6683 160.5929",
    )


def test_a_factor(fit):
    model = fit("Credit", "Balance ~ Ethnicity")
    assert_prints_as(
        [*model.params, *pick(model.test("Ethnicity"), "p_value")],
        "531.0000 -18.68627 -12.50251 0.95749",
    )
