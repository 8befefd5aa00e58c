"""Generalised linear models agree with statsmodels, and with Newton's steps in high precision."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import fastols
from tests.naive import reweighted as naive
from tests.reweighted_samples import KINDS, fit_kind, only_row, outcomes, statuses

FRAME = outcomes()
FAMILIES = {
    "logit": sm.families.Binomial(),
    "probit": sm.families.Binomial(sm.families.links.Probit()),
    "trials": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}
each_family = pytest.mark.parametrize("kind", FAMILIES)


def columns_of(frame):
    return np.column_stack([np.ones(len(frame)), frame.x, frame.z, frame.a == "q", frame.a == "r"])


def oracle(kind, frame=FRAME, columns=slice(None), fitting=None, **options):
    target = frame[KINDS[kind][1]].to_numpy()
    if kind == "trials":
        target = np.column_stack([target, frame.tries - target])
    model = sm.GLM(target, columns_of(frame)[:, columns], FAMILIES[kind], **options)
    return model.fit(tol=1e-12, tol_criterion="params", maxiter=60, **(fitting or {}))


def test_spector():
    fit = fastols.glm(
        sm.datasets.spector.load().data, "GRADE ~ GPA + TUCE + PSI", family="binomial"
    )
    assert_allclose([fit.params[1], fit.bse[1]], [2.82611259, 1.26294108], rtol=5e-9)
    assert_allclose(only_row(fit.statistics())["log_lik"], -12.88963422, rtol=1e-9)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("extra", ["plain", "offset", "variance", "frequency"])
@each_family
def test_estimates_and_statistics(kind, extra):
    ours, theirs = {
        "plain": ({}, {}),
        "offset": ({"terms": "x + z + a + offset(shift)"}, {"offset": FRAME["shift"].to_numpy()}),
        "variance": ({"weights": "w"}, {"var_weights": FRAME.w.to_numpy()}),
        "frequency": (
            {"weights": "copies", "weight_kind": "frequency"},
            {"freq_weights": FRAME.copies.to_numpy()},
        ),
    }[extra]
    fit, expected = fit_kind(kind, FRAME, **ours), oracle(kind, **theirs)
    assert_allclose(fit.params, expected.params, rtol=1e-9)
    assert_allclose(fit.covariance(), expected.cov_params(), rtol=1e-6)
    assert_allclose(fit.bse, expected.bse, rtol=2e-8)
    law = stats.t(expected.df_resid) if kind == "gamma" else stats.norm
    assert_allclose(fit.pvalues, 2 * law.sf(abs(fit.tvalues)), rtol=1e-9, atol=np.finfo(float).tiny)
    row = only_row(fit.statistics())
    names = ["deviance", "null_deviance", "pearson_chi2", "dispersion", "log_lik", "aic", "bic"]
    others = ["deviance", "null_deviance", "pearson_chi2", "scale", "llf", "aic", "bic_llf"]
    assert_allclose(
        [row[name] for name in names], [getattr(expected, name) for name in others], rtol=5e-8
    )


@each_family
def test_no_intercept(kind):
    fit, expected = fit_kind(kind, FRAME, "0 + x + z"), oracle(kind, columns=slice(1, 3))
    assert_allclose([fit.params, fit.bse], [expected.params, expected.bse], rtol=2e-8)


@each_family
def test_robust_errors(kind):
    expected = oracle(kind, offset=FRAME["shift"].to_numpy())
    model, estimates = expected.model, expected.params
    scores, bread = model.score_obs(estimates), np.linalg.inv(-model.hessian(estimates))
    x, (n, p) = model.exog, scores.shape
    slack = 1 - model.hessian_factor(estimates) * np.einsum("ri,ij,rj->r", x, bread, x)
    sums = pd.DataFrame(scores).groupby(FRAME.firm).sum().to_numpy()
    for options, rows in [
        ({"cov": "HC0"}, scores),
        ({"cov": "HC1"}, scores * np.sqrt(n / (n - p))),
        ({"cov": "HC2"}, scores / np.sqrt(slack)[:, None]),
        ({"cov": "HC3"}, scores / slack[:, None]),
        ({"cluster": "firm"}, sums * np.sqrt(15 / 14 * (n - 1) / (n - p))),
    ]:
        fit = fit_kind(kind, FRAME, "x + z + a + offset(shift)", **options)
        assert_allclose(fit.covariance(), bread @ rows.T @ rows @ bread, rtol=1e-6)
    assert only_row(fit.statistics())["n_clusters"] == 15
    assert "clustered by firm" in fit.summary()


def test_clusters_in_two_ways_are_repaired_in_the_units_of_the_terms():
    expected = oracle("logit")
    scores, bread = pd.DataFrame(expected.model.score_obs(expected.params)), expected.cov_params()
    meat = 0
    for sign, ways in ((1, ["firm"]), (1, ["copies"]), (-1, ["firm", "copies"])):
        sums = scores.groupby([FRAME[way] for way in ways]).sum().to_numpy()
        meat += sign * sums.T @ sums
    values, vectors = np.linalg.eigh(bread @ meat @ bread * 3 / 2 * 399 / 395)
    assert values.min() < 0
    fit = fit_kind("logit", FRAME, cluster=["firm", "copies"])
    assert_allclose(fit.covariance(), vectors * values.clip(0) @ vectors.T, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"cov": "HC3"}, {"cluster": ["firm", "tries"]}])
@pytest.mark.parametrize("kind", ["logit", "gamma"])
def test_frequency_weights_repeat_rows(kind, options):
    fit = fit_kind(kind, FRAME, weights="copies", weight_kind="frequency", **options)
    expected = fit_kind(kind, FRAME.loc[FRAME.index.repeat(FRAME.copies)], **options)
    assert_allclose([fit.params, fit.bse], [expected.params, expected.bse], rtol=1e-7)


@each_family
def test_diagnostics(kind):
    expected = oracle(kind, var_weights=FRAME.w.to_numpy())
    influence = expected.get_influence(observed=False)
    for options in ({}, {"cov": "HC1"}):
        table = fit_kind(kind, FRAME, weights="w", **options).diagnostics()
        for name, values in {
            "fitted": expected.fittedvalues,
            "deviance_residual": expected.resid_deviance,
            "pearson_residual": expected.resid_pearson,
            "leverage": influence.hat_matrix_diag,
            "cooks_distance": influence.cooks_distance[0],
        }.items():
            assert_allclose(table[name], values, rtol=1e-6, atol=1e-9, err_msg=name)


@each_family
def test_predictions_and_scores(kind):
    fit, new = fit_kind(kind, FRAME, "x + z + a + offset(shift)"), outcomes(30, seed=1)
    expected = oracle(kind, offset=FRAME["shift"].to_numpy(), fitting={"use_t": kind == "gamma"})
    frame = expected.get_prediction(columns_of(new), offset=new["shift"].to_numpy()).summary_frame()
    assert_allclose(fit.predict(new, "confidence").to_pandas(), frame, rtol=1e-7)
    linear = columns_of(new) @ expected.params + new["shift"]
    assert_allclose(fit.predict(new, scale="link")["prediction"], linear, atol=1e-9)
    assert_allclose(only_row(fit.score(FRAME))["deviance"], expected.deviance, rtol=1e-9)
    with pytest.raises(fastols.ArgumentError, match="confidence"):
        fit.predict(new, "prediction")


@each_family
def test_likelihood_ratio_tests(kind):
    def deviance(*columns):
        return oracle(kind, columns=list(columns), offset=FRAME["shift"].to_numpy()).deviance

    fit, full = fit_kind(kind, FRAME, "x + z + a + offset(shift)"), deviance(*range(5))
    in_turn = -np.diff([deviance(0), deviance(0, 1), deviance(0, 1, 2), full])
    assert_allclose(fit.anova()["deviance"], in_turn, rtol=1e-8)
    table, row = fit.anova(2), only_row(fit.statistics())
    rises = np.array([deviance(0, 2, 3, 4), deviance(0, 1, 3, 4), deviance(0, 1, 2)]) - full
    assert table["df"].to_pylist() == [1, 1, 2]
    ratios, df = rises / row["dispersion"], np.array([1, 1, 2])
    tails = stats.f.sf(ratios / df, df, 395) if kind == "gamma" else stats.chi2.sf(ratios, df)
    assert_allclose(table["p_value"], tails, rtol=1e-6)


def _hard_case(name, rng):
    x = rng.normal(size=(60, 2))
    linear, offset = x @ [1, -0.5], None
    if name == "heavy tails":
        x = rng.standard_cauchy((60, 2)) ** 3
        linear = np.clip(x @ [1, -0.5], -5, 5)
    elif name == "rare events":
        x = rng.normal(size=(300, 2))
        linear = x @ [0.5, 0] - 3.7
    elif name == "far column":
        x += [1.7e9, 0]
    elif name == "nearly collinear":
        x[:, 1] = x[:, 0] + 1e-5 * x[:, 1]
    elif name == "far offset":
        offset = rng.normal(size=60) + 5000
    return x, linear, offset


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize(
    "name", ["heavy tails", "rare events", "far column", "nearly collinear", "far offset"]
)
def test_hard_cases_keep_their_digits(name, family):
    rng = np.random.default_rng(3)
    x, linear, offset = _hard_case(name, rng)
    chance = 1 / (1 + np.exp(-linear))
    y = rng.poisson(np.exp(linear)) if family == "poisson" else rng.random(len(x)) < chance
    data = {"a": x[:, 0], "b": x[:, 1], "y": y, "o": np.zeros(len(x)) if offset is None else offset}
    fit = fastols.glm(data, "y ~ a + b" + " + offset(o)" * (offset is not None), family=family)
    assert statuses(fit) == ["ok"]
    estimates, errors = naive.newton(sm.add_constant(x), y, family, fit.params, offset, 3)
    assert_allclose(fit.params, estimates, rtol=1e-9)
    assert_allclose(fit.bse, errors, rtol=2e-8)


@pytest.mark.usefixtures("_either_way")
def test_counts_of_every_size():
    rng = np.random.default_rng(4)
    x = np.column_stack([np.arange(60) % 2, rng.normal(size=60)])
    y = rng.poisson(np.exp(1 + x @ [24, 0.3]))
    fit = fastols.glm(x=x, y=y, family="poisson")
    estimates, errors = naive.newton(sm.add_constant(x), y, "poisson", fit.params)
    assert_allclose([fit.params, fit.bse], [estimates, errors], rtol=2e-8)
    means = np.exp(sm.add_constant(x) @ estimates)
    assert_allclose(
        only_row(fit.statistics())["log_lik"], stats.poisson.logpmf(y, means).sum(), rtol=1e-5
    )


def test_a_saturated_table_still_has_errors():
    data = {"x": [0, 1], "hits": [10, 30], "tries": [50, 60]}
    fit = fastols.glm(data, "hits ~ x", trials="tries")
    assert statuses(fit) == ["saturated"]
    error = np.sqrt(1 / 10 + 1 / 40 + 1 / 30 + 1 / 30)
    assert_allclose([fit.params[1], fit.bse[1]], [np.log(4), error], rtol=1e-8)


def test_rows_without_trials_or_offsets_are_dropped():
    frame = FRAME.astype({"tries": float})
    frame.loc[0, ["hits", "tries"]], frame.loc[1, "tries"], frame.loc[2, "shift"] = 0, None, None
    fit, expected = (fit_kind("trials", rows, "x + offset(shift)") for rows in (frame, FRAME[3:]))
    assert_allclose([fit.params, fit.bse], [expected.params, expected.bse], rtol=1e-9)
    assert only_row(fit.statistics())["n_dropped"] == fit.diagnostics()["fitted"].null_count == 3


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize(
    ("kind", "column", "value"),
    [
        ("logit", "yes", 2),
        ("probit", "yes", -1),
        ("trials", "hits", 99),
        ("trials", "tries", -1),
        ("trials", "tries", 0),
        ("poisson", "count", -1),
        ("gamma", "amount", 0),
    ],
)
def test_impossible_values_are_refused(kind, column, value):
    frame = FRAME.assign(hits=FRAME.hits.clip(1))
    frame.loc[7, column] = value
    for by in (None, "x"):  # also where no model has enough rows
        with pytest.raises(fastols.ColumnError, match=f"'{column}'"):
            fit_kind(kind, frame, "z", by=by)


def test_an_infinite_offset_spoils_only_its_group():
    frame = outcomes(n_groups=2)
    frame.loc[0, "w"] = 0
    assert statuses(fit_kind("poisson", frame, "x + offset(log(w))", by="g")) == [
        "non_finite",
        "ok",
    ]


def test_the_summary_points_out_overdispersion():
    assert "Overdispersion" not in fit_kind("poisson", FRAME, "x + z + a + offset(shift)").summary()
    lumpy = FRAME.assign(count=FRAME["count"] * 4)
    assert "cov='HC1'" in fit_kind("poisson", lumpy).summary()
    assert "Overdispersion" not in fit_kind("poisson", lumpy, cov="HC1").summary()
    assert "Overdispersion" not in fit_kind("logit", FRAME).summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "normal"}, "family"),
        ({"family": "poisson", "link": "probit"}, "'log'"),
        ({"family": "poisson", "trials": "tries"}, "offset"),
        ({"trials": "a"}, "'a'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(fastols.FastOLSError, match=message):
        fastols.glm(FRAME, "yes ~ x", **options)


@pytest.mark.parametrize("options", [{"family": "gamma"}, {"family": "poisson", "cov": "HC1"}])
def test_a_perfect_fit_has_no_tests_of_its_rounding(options):
    fit = fastols.glm(x=[0, 1, 2, 3, 4], y=[3, 6, 12, 24, 48], **options)
    assert_allclose(fit.params, np.log([3, 2]), rtol=1e-12)
    assert fit.bse.tolist() == [0, 0]
    assert np.isnan(fit.pvalues).all()
