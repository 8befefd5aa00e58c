"""Robust covariances, F tests, the analysis of variance, and collinearity."""

import numpy as np
import pyarrow as pa
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

import fastols
from tests.samples import (
    B_X,
    B_Y,
    grouped,
    matrix,
    mixed,
    only_row,
    oracle,
    predictors,
)

FRAME = mixed(900)
COVARIANCES = {
    **{name: {"cov": name} for name in ("classical", "HC0", "HC1", "HC2", "HC3")},
    "cluster": {"cov": "cluster", "cluster": "firm"},
    "HAC": {"cov": "HAC", "lags": 4},
    "ordered HAC": {"cov": "HAC", "lags": 3, "order_by": "time"},
}


def robust_oracle(frame, formula, weights, cov, cluster=None, lags=None, order_by=None):
    frame = frame.sort_values(order_by) if order_by else frame
    extra = {"groups": frame[cluster]} if cluster else {} if lags is None else {"maxlags": lags}
    return oracle(
        frame,
        formula,
        weights,
        cov_type="nonrobust" if cov == "classical" else cov,
        cov_kwds=extra or None,
    )


@pytest.mark.parametrize("layout", ["sorted", "shuffled", "many windows"])
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("formula", ["y ~ x * a + z", "y ~ 0 + x + z"])
@pytest.mark.parametrize("name", COVARIANCES)
def test_everything_follows_the_chosen_covariance(
    name, formula, weights, layout, request, tmp_path
):
    frame = data = FRAME if layout == "shuffled" else FRAME.sort_values("g", kind="stable")
    if layout == "many windows":
        request.getfixturevalue("_tiny_chunks")
        frame = frame.iloc[
            np.r_[:200, np.random.default_rng(0).permutation(np.arange(200, 700)), 700:900]
        ]
        for part in range(9):
            frame[part * 100 : part * 100 + 100].to_parquet(tmp_path / f"{part}.parquet")
        data = tmp_path
    fit = fastols.ols(data, formula, by="g", weights=weights, **COVARIANCES[name])
    for group, rows in frame.groupby("g"):
        chosen, expected = fit[group], robust_oracle(rows, formula, weights, **COVARIANCES[name])
        assert_allclose(chosen.bse, expected.bse, rtol=1e-9)
        assert_allclose(chosen.pvalues, expected.pvalues, rtol=1e-7)
        assert_allclose(chosen.covariance(), expected.cov_params(), rtol=1e-8)
        assert_allclose(
            matrix(chosen.coefficients(0.9), ["conf_low", "conf_high"]),
            expected.conf_int(0.1),
            rtol=1e-8,
        )
        row = only_row(chosen.statistics())
        assert_allclose(
            [row["f"], row["f_p_value"]], [expected.fvalue, expected.f_pvalue], rtol=1e-7
        )
        row, test = (
            only_row(chosen.test("x = 2 * z - 9, z = 5")),
            expected.f_test("x = 2 * z - 9, z = 5"),
        )
        assert_allclose(
            [row[column] for column in ("f", "df_num", "df_den", "p_value")],
            [test.fvalue, 2, test.df_denom, test.pvalue],
            rtol=1e-7,
        )
        errors = np.sqrt(
            np.einsum(
                "ij,jk,ik->i", expected.model.exog, expected.cov_params(), expected.model.exog
            )
        )
        assert_allclose(
            chosen.predict(rows.loc[expected.fittedvalues.index], "confidence")["std_error"],
            errors,
            rtol=1e-8,
        )


@pytest.mark.parametrize("n_predictors", [1, 2, 6, 7, 11, 38, 45])
def test_hc3_on_every_shape(n_predictors):
    sizes = n_predictors + np.array([5, 9, 10, 40, 41, 150, 255, 700])
    table = grouped(sizes, n_predictors)
    fit = fastols.ols(table, y=["w", "y"], x=predictors(table), by="g", cov="HC3")
    for group, stop in enumerate(np.cumsum(sizes)):
        rows = table[stop - sizes[group] : stop]
        expected = sm.OLS(
            rows["y"].to_numpy(), sm.add_constant(matrix(rows, predictors(table)))
        ).fit(cov_type="HC3")
        assert_allclose(fit[group, "y"].bse, expected.bse, rtol=1e-8)


def test_known_weighted_errors():
    data = {"x": B_X, "y": B_Y, "w": B_X}
    assert_allclose(
        fastols.ols(data, "y ~ x", weights="w", cov="HC1").bse, [1.177285, 0.317490], atol=5e-7
    )
    counted = fastols.ols(data, "y ~ x", weights="w", weight_kind="frequency", cov="HC1")
    assert_allclose(counted.bse, [0.653835, 0.171026], atol=5e-7)


@pytest.mark.parametrize("name", COVARIANCES)
def test_frequency_weights_stand_for_repeated_rows(name):
    frame = FRAME[:90].assign(w=np.random.default_rng(0).integers(0, 9, 90))
    counted = fastols.ols(
        frame, "y ~ x + z", by="g", weights="w", weight_kind="frequency", **COVARIANCES[name]
    )
    repeated = fastols.ols(
        frame.loc[frame.index.repeat(frame["w"])], "y ~ x + z", by="g", **COVARIANCES[name]
    )
    assert_allclose(counted.bse, repeated.bse, rtol=1e-10)
    assert_allclose(
        counted.checks(lags=2).to_pandas().iloc[:, 2:],
        repeated.checks(lags=2).to_pandas().iloc[:, 2:],
        rtol=1e-7,
    )


@pytest.mark.parametrize("name", COVARIANCES)
@pytest.mark.parametrize(("offset", "scale"), [(1.7e9, 1), (0, 1e200), (0, 1e-200)])
def test_offsets_and_scales_cost_robust_errors_nothing(name, offset, scale):
    moved = FRAME.assign(k=FRAME["k"] * scale + offset, y=FRAME["y"] * scale)
    fits = [fastols.ols(frame, "y ~ k + x", **COVARIANCES[name]) for frame in (moved, FRAME)]
    assert_allclose(*(fit.tvalues[1:] for fit in fits), rtol=1e-9)
    assert_allclose(*(fit.test(["k", "x"])["f"] for fit in fits), rtol=1e-9)
    assert_allclose(*(fit.checks()["reset_f"] for fit in fits), rtol=1e-7)


@pytest.mark.parametrize("lags", [0, 19, 20, 500])
def test_more_lags_than_rows(lags):
    expected = oracle(FRAME[:20], "y ~ x", cov_type="HAC", cov_kwds={"maxlags": lags})
    assert_allclose(
        fastols.ols(FRAME[:20], "y ~ x", cov="HAC", lags=lags).bse, expected.bse, rtol=1e-9
    )


@pytest.mark.parametrize("name", COVARIANCES)
def test_bad_groups_do_not_taint_robust_errors(name):
    frame = FRAME.assign(g=np.r_[0, 1, 1, [2] * 7, [3] * 10, [4] * 880])
    frame.loc[3:9, "y"], frame.loc[12, "x"] = 7.0, np.inf
    fit = fastols.ols(frame, "y ~ x", by="g", **COVARIANCES[name])
    assert_array_equal(fit.bse[:4, 1], [np.nan, np.nan, 0, np.nan])
    assert_allclose(
        fit.bse[4], fastols.ols(frame[20:], "y ~ x", **COVARIANCES[name]).bse, rtol=1e-10
    )
    for table, column in (
        (fit.statistics(), "f"),
        (fit.test("x"), "f"),
        (fit.anova(), "f"),
        (fit.anova(2), "f"),
        (fit.checks(), "jarque_bera"),
    ):
        assert table[column].is_valid().to_pylist() == [False] * 4 + [True]


@pytest.mark.parametrize("cov", ["HC2", "HC3"])
def test_a_row_of_leverage_one_leaves_no_errors(cov):
    fit = fastols.ols(FRAME.assign(alone=FRAME.index == 3), "y ~ x + alone", by="g", cov=cov)
    assert np.isnan(fit.bse[:, 1]).tolist() == [group == FRAME["g"][3] for group in range(3)]
    assert not np.isnan(fit.params[:, 1]).any()


def test_too_few_clusters_for_a_test():
    fit = fastols.ols(FRAME, "y ~ x + z + k", cov="cluster", cluster="g")
    assert only_row(fit.test(["x", "z"]))["df_den"] == 2
    assert only_row(fit.statistics())["f"] is None
    assert np.isnan(fastols.ols(FRAME, "y ~ x", by="g", cov="cluster", cluster="g").bse).all()


def test_text_clusters_and_a_null_cluster():
    frame = FRAME.assign(firm=("firm " + FRAME["firm"].astype(str)).mask(FRAME.index < 5))
    fit = fastols.ols(frame, "y ~ x", cov="cluster", cluster="firm")
    assert only_row(fit.statistics())["n_dropped"] == 5
    assert_allclose(fit.bse, fastols.ols(FRAME[5:], "y ~ x", cov="cluster", cluster="firm").bse)


@pytest.mark.parametrize("name", ["cluster", "ordered HAC"])
def test_robust_errors_from_arrays(name):
    options = {
        key: FRAME[value].to_numpy() if key in ("cluster", "order_by") else value
        for key, value in COVARIANCES[name].items()
    }
    expected = fastols.ols(
        FRAME.assign(g=FRAME.index // 300), "y ~ x + z", by="g", **COVARIANCES[name]
    ).bse
    x, y = FRAME[["x", "z"]].to_numpy(), FRAME["y"].to_numpy()
    assert_allclose(fastols.ols(x=x, y=y, by=np.arange(900) // 300, **options).bse, expected)
    stacked = {
        key: value.reshape(3, -1) if isinstance(value, np.ndarray) else value
        for key, value in options.items()
    }
    assert_allclose(fastols.ols(x=x.reshape(3, -1, 2), y=y.reshape(3, -1), **stacked).bse, expected)


@pytest.mark.usefixtures("_tiny_chunks")
@pytest.mark.parametrize("name", COVARIANCES)
def test_the_thread_count_changes_no_bit(name):
    table = pa.table(mixed(5000))
    for rows in (table, table.sort_by("g")):
        fits = [
            fastols.ols(rows, "y ~ scale(x) * b", by="g", threads=threads, **COVARIANCES[name])
            for threads in (1, 3)
        ]
        for method in ("coefficients", "checks", "diagnostics"):
            assert getattr(fits[0], method)().equals(getattr(fits[1], method)())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov": "hc3"}, "must be one of"),
        ({"cov": "cluster"}, "go together"),
        ({"lags": 2}, "go together"),
        ({"cov": "HAC", "lags": -1}, "whole number"),
    ],
)
def test_faulty_covariances(options, message):
    with pytest.raises(fastols.ArgumentError, match=message):
        fastols.ols(FRAME, "y ~ x", **options)


@pytest.mark.parametrize(
    ("hypothesis", "smaller"),
    [
        (["x", "I(z^2)"], "y ~ C(a) + b + b:w"),
        ("a", "y ~ x + I(z**2) + b + b:w"),
        (["C(a)", "C(a)[T.q]", "w:b"], "y ~ x + I(z**2) + b"),
        ("x = I(z ** 2)", "y ~ I(x + z**2) + C(a) + b + b:w"),
        ("C(a)[T.q] = C(a)[T.r] = 0, 2e0*C(a)[T.q]", "y ~ x + I(z**2) + b + b:w"),
        (["b", "x/2 = 0.5"], "I(y - x) ~ I(z**2) + C(a) + b:w"),
    ],
)
def test_a_test_compares_nested_models(hypothesis, smaller):
    formula = "y ~ x + I(z**2) + C(a) + b + b:w"
    full, reduced = oracle(FRAME, formula), oracle(FRAME, smaller)
    f, p_value, df = full.compare_f_test(reduced)
    row = only_row(fastols.ols(FRAME, formula).test(hypothesis))
    assert list(row) == ["target", "f", "df_num", "df_den", "p_value"]
    assert_allclose([row["f"], row["p_value"], row["df_num"]], [f, p_value, df], rtol=1e-8)


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("xx", "no term 'xx'. Did you mean 'x'"),
        ("x * z = 1", "not a linear"),
        ("x = ", "not a linear"),
        ("a = x", "2 columns"),
        ("x = 1, x = 2", "cannot all hold"),
        ("x = x", "constrains no term"),
        ([], "is a list"),
    ],
)
def test_faulty_hypotheses(hypothesis, message):
    with pytest.raises(fastols.ArgumentError, match=message):
        fastols.ols(FRAME, "y ~ x + z + a").test(hypothesis)


@pytest.mark.parametrize("kind", [1, 2])
@pytest.mark.parametrize("formula", ["y ~ a + b + x + z", "y ~ a * b * x"])
def test_anova(formula, kind):
    fit = fastols.ols(FRAME, formula, by="g")
    for group, rows in FRAME.groupby("g"):
        table = fit[group].anova(kind).to_pandas().set_index("term")
        # Fits one after another, since patsy puts the terms in an order of its own.
        for place, term in enumerate(table.index):
            others = [
                other for other in table.index if not set(term.split(":")) <= set(other.split(":"))
            ]
            before = list(table.index[:place]) if kind == 1 else others
            small, large = (
                smf.ols(f"y ~ {' + '.join(['1', *terms])}", rows).fit()
                for terms in (before, [*before, term])
            )
            assert_allclose(
                table.loc[term, ["df", "sum_sq"]].astype(float),
                [small.df_resid - large.df_resid, small.ssr - large.ssr],
                rtol=1e-7,
            )
        if kind == 2:
            expected = sm.stats.anova_lm(smf.ols(formula, rows).fit(), typ=2).loc[table.index]
            assert_allclose(table[["f", "p_value"]], expected[["F", "PR(>F)"]], rtol=1e-7)


def test_a_robust_anova_agrees_with_its_tests():
    fit = fastols.ols(FRAME, "y ~ x + a", cov="HC3")
    assert_allclose(fit.anova(2)["f"], [fit.tvalues[1] ** 2, only_row(fit.test("a"))["f"]])
    assert_allclose(fit.anova(1)["f"][1].as_py(), only_row(fit.test("a"))["f"])


@pytest.mark.parametrize("lacking", ["p", "q", "r"])
@pytest.mark.parametrize("formula", ["y ~ x + a", "y ~ z + x * a", "y ~ x + C(a, Sum)"])
def test_a_group_that_lacks_a_level(formula, lacking):
    frame = FRAME[(FRAME["g"] != 0) | (FRAME["a"] != lacking)]
    rows = frame[frame["g"] == 0]
    fit, alone = fastols.ols(frame, formula, by="g"), fastols.ols(rows, formula)
    assert_allclose(
        fit.diagnostics()["fitted"].filter(pa.array(frame["g"] == 0)), alone.diagnostics()["fitted"]
    )
    assert_allclose(
        fit.predict(rows, "prediction")["upper"], alone.predict(rows, "prediction")["upper"]
    )
    assert fit.predict({"g": [0, 1], "a": [lacking] * 2, "x": [10, 10], "z": [2, 2]})[
        "prediction"
    ].is_valid().to_pylist() == [False, True]
    reported = {
        term: value
        for term, value in zip(fit.terms, fit[0].params, strict=True)
        if not np.isnan(value)
    }
    if lacking == "p" or "Sum" in formula:
        assert list(reported) == ["z" if "z" in formula else "x"]
        assert only_row(fit[0].test("Intercept"))["f"] is None
    else:
        assert reported == pytest.approx(dict(zip(alone.terms, alone.params, strict=True)))
    assert np.array_equal(np.isnan(fit[0].bse), np.isnan(fit[0].params))
    last = alone.anova()["term"][-1].as_py()
    assert_allclose(
        matrix(fit[0].test(last), ["f", "df_num"]), matrix(alone.test(last), ["f", "df_num"])
    )
    assert_allclose(fit[0].anova()["sum_sq"], alone.anova()["sum_sq"])
    assert_allclose(fit[0].anova(2)["sum_sq"], alone.anova(2)["sum_sq"])


def test_a_contrast_that_does_not_need_the_baseline_can_be_tested():
    frame = FRAME[(FRAME["g"] != 0) | (FRAME["a"] != "p")]
    fit, alone = (
        fastols.ols(frame, "y ~ x + a", by="g")[0],
        fastols.ols(frame[frame["g"] == 0], "y ~ x + a"),
    )
    assert only_row(fit.test("a[T.q] = a[T.r]"))["f"] == pytest.approx(alone.tvalues[2] ** 2)
    assert only_row(fit.test("a[T.q]"))["f"] is None


def test_known_vif():
    data = {"x1": np.add(B_X, 100), "x2": np.add(B_Y, 100), "y": [1, 5, 2, 3], "c": [1] * 4}
    assert_allclose(
        fastols.ols(data, "y ~ x1 + c + x2").vif()["vif"], [25 / 9, np.nan, 25 / 9], rtol=1e-12
    )


@pytest.mark.parametrize("weights", [None, "w"])
def test_generalised_vif_and_correlations(weights):
    formula = "y ~ x * a + poly(z, 2)"
    fit, model = fastols.ols(FRAME, formula, weights=weights), oracle(FRAME, formula).model
    covariance = np.cov(
        np.column_stack([model.exog[:, 1:], model.endog]).T,
        aweights=FRAME[weights] if weights else None,
    )
    correlation = covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
    assert_allclose(
        fit.correlations()["correlation"], correlation[np.triu_indices(8, 1)], atol=1e-12
    )
    assert fit.correlations().to_pylist()[6]["other"] == "y"

    def volume(places):
        return np.linalg.det(correlation[np.ix_(places, places)])

    blocks = [[0], [1, 2], [3, 4], [5, 6]]
    expected = [
        volume(chosen) * volume(sorted(set(range(7)) - set(chosen))) / volume(range(7))
        for chosen in blocks
    ]
    assert fit.vif()["term"].to_pylist() == ["x", "a", "poly(z, 2)", "x:a"]
    assert_allclose(fit.vif()["vif"], expected, rtol=1e-9)


@pytest.mark.parametrize("formula", ["y ~ 1", "y ~ x + a"])
@pytest.mark.parametrize("n_rows", [0, 1, 50])
@pytest.mark.parametrize("name", COVARIANCES)
def test_columns_never_depend_on_the_rows(name, n_rows, formula):
    fit, usual = (
        fastols.ols(frame, formula, by="g", **COVARIANCES[name])
        for frame in (FRAME[:n_rows], FRAME)
    )
    for method in ("statistics", "anova", "vif", "correlations", "checks", "diagnostics"):
        assert getattr(fit, method)().schema == getattr(usual, method)().schema
    assert fit.test("Intercept").schema == usual.test("Intercept").schema
    assert len(fit.predict(FRAME[:9], "prediction")) == 9
    assert len(usual.predict(FRAME[:0])) == 0
    assert "model" in fit.summary()


def test_stacks_with_a_gap_in_their_order_keep_their_rows():
    rng = np.random.default_rng(0)
    x, y, times = rng.normal(size=(3, 30, 2)), rng.normal(size=(3, 30)), rng.random((3, 30))
    times[0, 4] = np.nan
    fit = fastols.ols(x=x, y=y, cov="HAC", lags=2, order_by=times)
    for stack, chosen in enumerate(times):
        rows = np.argsort(chosen)[: np.count_nonzero(~np.isnan(chosen))]
        expected = sm.OLS(y[stack, rows], sm.add_constant(x[stack, rows]))
        assert_allclose(fit.bse[stack], expected.fit(cov_type="HAC", cov_kwds={"maxlags": 2}).bse)
