"""Two-stage least squares, against exact arithmetic, its definition and linearmodels."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import fastols
from fastols.cli import main
from tests.naive import exact, sandwiches
from tests.samples import in_batches, only_row

FORMULA = "y ~ x + [a + b ~ z1 + z2 + z3]"
TESTS = ["sargan", "sargan_p_value", "wu_hausman", "wu_hausman_p_value"]


def market(n_rows=360, seed=0):
    rng = np.random.default_rng(seed)
    x, z1, z2, z3, shock, e1, e2, e3 = rng.normal(size=(8, n_rows))
    a, b = 3 + z1 + z3 + x + shock + e1, z2 - z3 / 2 + z1 / 3 + shock + e2
    y = 1 + x + 2 * a - b + shock * (1 + abs(z1)) + e3
    frame = pd.DataFrame({"y": y, "x": x, "a": a, "b": b, "z1": z1 + 5, "z2": z2, "z3": z3})
    firm, year = np.divmod(rng.permutation(n_rows), 12)
    frame = frame.assign(firm=firm, year=year, g=firm % 3, w=rng.integers(1, 5, n_rows))
    return frame.assign(
        v=(frame.y * x).where(rng.random(n_rows) > 0.1), k=rng.choice(list("pqr"), n_rows)
    )


def matrices(rows, target="y", weights=None, intercept=True):
    root = np.sqrt(rows[weights].to_numpy(float)) if weights else np.ones(len(rows))
    rows, first = rows.assign(one=1.0), ["one", "x"][1 - intercept :]
    x, z = (
        rows[first + more].to_numpy() * root[:, None] for more in (["a", "b"], ["z1", "z2", "z3"])
    )
    return x, z, rows[target].to_numpy() * root


def project(z, values):
    return z @ np.linalg.lstsq(z, values)[0]


def everything(fit):
    tables = fit.first_stage(), fit.statistics(), fit.checks().select(TESTS)
    numbers = [
        table.to_pandas().select_dtypes("number").drop(columns="g", errors="ignore")
        for table in tables
    ]
    return np.concatenate(
        [np.ravel(part).astype(float) for part in (fit.params, fit.bse, *numbers)]
    )


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("offset", [0, 1.7e9])
def test_estimates_and_errors_are_those_of_exact_arithmetic(offset, intercept):
    frame = market(40)
    frame[["x", "a", "z2"]] += offset * intercept
    x, z, y = map(exact.rational, matrices(frame, intercept=intercept))
    w = exact.rational(frame.w)
    fitted = z @ exact.inverse((z.T * w) @ z) @ ((z.T * w) @ x)
    bread = exact.inverse((fitted.T * w) @ fitted)
    params = bread @ ((fitted.T * w) @ y)
    rss = (w * (y - x @ params) ** 2).sum()
    tss = (w * (y - intercept * (w * y).sum() / w.sum()) ** 2).sum()
    fit = fastols.ols(frame, FORMULA + " - 1" * (not intercept), weights="w")
    assert fit.terms == ["Intercept", "x", "a", "b"][1 - intercept :]
    assert_allclose(fit.params, params.astype(float), rtol=1e-11)
    assert_allclose(fit.covariance(), (bread * rss / (40 - len(params))).astype(float), rtol=1e-10)
    row = only_row(fit.statistics())
    assert_allclose([row["rss"], row["tss"], row["r2"]], np.array([rss, tss, 1 - rss / tss], float))
    assert row["log_lik"] is row["aic"] is None
    assert_allclose(row["f"], only_row(fit.test(["x", "a", "b"]))["f"])


def wald_f(z, values, pairs, factor, count):
    """Test the last three columns of z."""
    coefficients = np.linalg.lstsq(z, values)[0][-3:]
    residuals = values - project(z, values)
    matrix = np.linalg.inv(z.T @ z) * (residuals @ residuals) / (len(z) - z.shape[1])
    if pairs is not None:
        matrix = factor * sandwiches.sandwich(z, residuals, pairs)
        matrix = sandwiches.without_negative_eigenvalues(matrix)
    return coefficients @ np.linalg.solve(matrix[-3:, -3:], coefficients) / count


def clusters(count, n, k):
    return count / (count - 1) * (n - 1) / (n - k)


COVARIANCES = {
    "classical": ({}, lambda rows: None, lambda rows, k: 1),
    "HC0": ({"cov": "HC0"}, lambda rows: np.eye(len(rows)), lambda rows, k: 1),
    "HC1": (
        {"cov": "HC1"},
        lambda rows: np.eye(len(rows)),
        lambda rows, k: 1 / (1 - k / len(rows)),
    ),
    "firm": (
        {"cluster": "firm"},
        lambda rows: sandwiches.same(rows.firm),
        lambda rows, k: clusters(rows.firm.nunique(), len(rows), k),
    ),
    "two ways": (
        {"cluster": ["firm", "year"]},
        lambda rows: sandwiches.same(rows.firm) | sandwiches.same(rows.year),
        lambda rows, k: clusters(min(rows.firm.nunique(), 12), len(rows), k),
    ),
    "periods": (
        {"cov": "HAC", "order_by": "year"},
        lambda rows: sandwiches.bartlett(rows.year, 2),
        lambda rows, k: 1,
    ),
    "units": (
        {"cov": "HAC", "order_by": "year", "unit": "firm", "lags": 3},
        lambda rows: sandwiches.bartlett(rows.year, 3) * sandwiches.same(rows.firm),
        lambda rows, k: 1,
    ),
}


@pytest.mark.parametrize("layout", ["one", "groups", "files"])
@pytest.mark.parametrize("kind", COVARIANCES)
def test_each_covariance_serves_both_stages(kind, layout, request, tmp_path):
    (options, pairs_of, factor), frame = COVARIANCES[kind], market(1080)
    data, by, intercept = frame, None if layout == "one" else "g", layout != "groups"
    if layout == "files":
        request.getfixturevalue("_tiny_chunks")
        frame.to_parquet(data := tmp_path / "rows.parquet", row_group_size=100)
    formula = FORMULA.replace("y", "y + v") + " - 1" * (not intercept)
    fit = fastols.ols(data, formula, by=by, weights="w", **options)
    for key in fit:
        group, target = key if by else (None, key)
        rows = (frame[frame.g == group] if by else frame).dropna(subset=target)
        (x, z, y), pairs = matrices(rows, target, "w", intercept), pairs_of(rows)
        fitted = project(z, x)
        params = np.linalg.lstsq(fitted, y)[0]
        residuals = y - x @ params
        expected = (
            np.linalg.inv(fitted.T @ fitted) * (residuals @ residuals) / (len(x) - len(params))
        )
        if pairs is not None:
            expected = factor(rows, len(params)) * sandwiches.sandwich(fitted, residuals, pairs)
            expected = sandwiches.without_negative_eigenvalues(expected)
        assert_allclose(fit[key].params, params, rtol=1e-9)
        assert_allclose(fit[key].covariance(), expected, rtol=1e-7)
        assert_allclose(fit[key].bse ** 2, expected.diagonal(), rtol=1e-8)
        for place, row in zip((-2, -1), fit[key].first_stage().to_pylist(), strict=True):
            scale, values = factor(rows, z.shape[1]), x[:, place]
            others = np.linalg.lstsq(np.delete(fitted, place, 1), values)[0]
            left = values - np.delete(x, place, 1) @ others
            assert_allclose(row["f"], wald_f(z, values, pairs, scale, 3), rtol=1e-7)
            assert_allclose(row["conditional_f"], wald_f(z, left, pairs, scale, 2), rtol=1e-7)
            full, short = (np.sum((values - project(part, values)) ** 2) for part in (z, z[:, :-3]))
            assert_allclose(row["partial_r2"], 1 - full / short)


def test_sargan_and_wu_hausman_are_their_auxiliary_regressions():
    frame = market()
    x, z, y = matrices(frame, weights="w")
    residuals = y - x @ np.linalg.lstsq(project(z, x), y)[0]
    sargan = len(y) * np.sum(project(z, residuals) ** 2) / np.sum(residuals**2)
    wide = np.column_stack([x, project(z, x[:, 2:])])
    short, full = (np.sum((y - project(part, y)) ** 2) for part in (x, wide))
    row = only_row(fastols.ols(frame, FORMULA, weights="w").checks())
    assert_allclose([row["sargan"], row["wu_hausman"]], [sargan, (short / full - 1) * 354 / 2])
    assert_allclose(row["durbin_watson"], np.sum(np.diff(residuals) ** 2) / np.sum(residuals**2))
    assert row["max_cooks_distance"] is row["reset_f"] is None
    assert only_row(fastols.ols(frame, "y ~ [a ~ z1]").checks())["sargan"] is None


def test_mroz_agrees_with_linearmodels():
    iv, data = (pytest.importorskip(f"linearmodels.{name}") for name in ("iv", "datasets.mroz"))
    frame, formula = data.load(), "lwage ~ 1 + exper + expersq + [educ ~ motheduc + fatheduc]"
    model = iv.IV2SLS.from_formula(formula, frame.dropna(subset="lwage"))
    for ours, theirs in [
        ({"cov": "HC1"}, {"cov_type": "robust"}),
        ({"cluster": "age"}, {"cov_type": "clustered", "clusters": frame.age[frame.lwage.notna()]}),
        ({}, {"cov_type": "unadjusted"}),
    ]:
        fit, expected = fastols.ols(frame, formula, **ours), model.fit(debiased=True, **theirs)
        assert_allclose(fit.params, expected.params, rtol=1e-9)
        assert_allclose(fit.bse, expected.std_errors, rtol=1e-9)
    row = only_row(fit.checks())
    assert_allclose(
        [row["sargan"], row["sargan_p_value"]], [expected.sargan.stat, expected.sargan.pval]
    )
    assert_allclose(fit.rsquared, expected.rsquared)
    assert_allclose([only_row(fit.first_stage())["f"], row["wu_hausman"]], [55.4003, 2.79259], 1e-5)


@pytest.mark.parametrize("options", [{}, {"cluster": "firm"}])
@pytest.mark.parametrize(
    "instruments", ["z1 + twin + z2 + z3", "zero + mix + z1 + z2 + x + z3 + z3"]
)
def test_a_repeated_instrument_changes_nothing(instruments, options):
    frame = market().eval("twin = -2 * z1").eval("zero = 0 * x").eval("mix = 3 - x")
    repeated = fastols.ols(frame, f"y ~ x + [a + b ~ {instruments}]", **options)
    assert_allclose(everything(repeated), everything(fastols.ols(frame, FORMULA, **options)), 1e-9)


@pytest.mark.parametrize("options", [{}, {"cov": "HC0"}])
def test_a_redundant_term_is_null_and_the_rest_are_as_without_it(options):
    frame = market().eval("x2 = 1 - x").eval("a2 = a + x")
    fit = fastols.ols(frame, "y ~ x + x2 + [a + a2 + b ~ z1 + z2 + z3]", **options)
    expected = fastols.ols(frame, FORMULA, **options)
    assert only_row(fit.statistics())["status"] == "rank_deficient"
    assert_allclose(fit.params, np.insert(expected.params, [2, 3], np.nan))
    assert_allclose(fit.bse, np.insert(expected.bse, [2, 3], np.nan))
    assert_allclose(
        fit.checks().select(TESTS).to_pandas(), expected.checks().select(TESTS).to_pandas()
    )


@pytest.mark.parametrize("scale", [1e-200, 1e200])
@pytest.mark.parametrize("column", ["y", "x", "a", "z2"])
def test_scales_change_no_test(column, scale):
    frame = market()
    plain = fastols.ols(frame, FORMULA, cluster="firm")
    fit = fastols.ols(frame.assign(**{column: frame[column] * scale}), FORMULA, cluster="firm")
    assert_allclose(fit.tvalues, plain.tvalues)
    assert_allclose(fit.rsquared, plain.rsquared)
    assert_allclose(fit.first_stage()["conditional_f"], plain.first_stage()["conditional_f"])
    assert_allclose(
        fit.checks().select(TESTS).to_pandas(), plain.checks().select(TESTS).to_pandas()
    )


def test_too_few_instruments_are_an_error_unless_some_group_has_enough():
    frame = market().eval("twin = 2 * z1")
    for instruments in ("z1", "z1 + twin"):
        with pytest.raises(fastols.FormulaError, match="too few instruments"):
            fastols.ols(frame, f"y ~ [a + b ~ {instruments}]")
    frame.loc[frame.g == 1, ["z2", "z3"]] = 4.0
    frame.loc[frame.index[frame.g == 2][0], "z1"] = np.inf
    frame.loc[0, "g"] = 3
    for options in ({}, {"cluster": ["firm", "year"]}, {"cov": "HAC"}):
        fit = fastols.ols(frame, FORMULA, by="g", **options)
        statuses = fit.statistics()["status"].to_pylist()
        assert statuses == ["ok", "rank_deficient", "non_finite", "too_few_rows"]
        assert np.isnan(fit.params[1:]).all()
        assert "too few instruments in 1 of 4" in fit.summary()
        assert fit.predict(frame[frame.g > 0])["prediction"].null_count == (frame.g > 0).sum()
        alone = fastols.ols(frame[frame.g == 0], FORMULA, **options)
        assert_allclose(everything(fit[0]), everything(alone), rtol=1e-9)
        assert fit.checks()["sargan"].null_count == 3


def test_an_instrument_that_explains_nothing_gives_no_estimate():
    data = {"z": [0.1, 0.1, 0.7, 0.7] * 3, "a": [0.3, 1.9] * 6, "y": np.arange(12) % 5}
    fit = fastols.ols(data, "y ~ [a ~ z]")
    assert np.isnan(fit.params).all()
    assert "too few instruments" in fit.summary()


def test_an_instrument_that_is_the_term_gives_ordinary_least_squares():
    frame = market().eval("twin = 3 * a")
    fit = fastols.ols(frame, "y ~ x + [a ~ twin]", cov="HC1")
    assert_allclose(fit.bse, fastols.ols(frame, "y ~ x + a", cov="HC1").bse)
    assert only_row(fit.first_stage())["partial_r2"] == 1
    assert only_row(fit.checks())["wu_hausman"] is None
    assert "weak" not in fit.summary()


def test_the_summary_says_when_instruments_are_weak():
    frame = market().assign(noise=np.random.default_rng(5).normal(size=360))
    assert "weak" not in fastols.ols(frame, FORMULA).summary()
    assert "weak for 'a'" in fastols.ols(frame, "y ~ [a ~ noise]").summary()
    assert "weak" in fastols.ols(frame, "y ~ [a ~ noise + C(k)]", cluster="g").summary()
    # Each term has a strong instrument, but it is the same one.
    fit = fastols.ols(frame.eval("c = a + b / 99 + w"), "y ~ [a + c ~ z1 + noise]")
    assert min(fit.first_stage()["f"].to_pylist()) > 10
    assert "weak" in fit.summary()


def test_frequency_weights_count_rows():
    frame = market()
    counted = fastols.ols(frame, FORMULA, weights="w", weight_kind="frequency", cov="HC1")
    repeated = fastols.ols(frame.loc[frame.index.repeat(frame.w)], FORMULA, cov="HC1")
    assert_allclose(everything(counted), everything(repeated), rtol=1e-9)


def test_factors_transforms_and_offsets_are_their_columns():
    frame = market()
    dummies = pd.get_dummies(frame.k, dtype=float)
    built = frame.join(dummies).eval("aq = a * q").eval("ar = a * r").eval("zq = z1 * q")
    fit = fastols.ols(frame, "y ~ k + offset(x) + [a + a:k ~ z1 + z1:k + poly(z3, 2)]")
    expected = fastols.ols(
        built, "I(y - x) ~ q + r + [a + aq + ar ~ z1 + zq + z1:r + z3 + I(z3^2)]"
    )
    assert_allclose(everything(fit), everything(expected), rtol=1e-8)
    assert_allclose(fit.predict(frame[["k", "x", "a"]])[0], expected.predict(built)[0] + frame.x)


def test_rows_use_the_terms_own_values_and_need_no_instruments_to_predict():
    frame = market()
    frame.loc[3, "z2"] = None
    fit, x = fastols.ols(frame, FORMULA, cluster="firm"), matrices(frame)[0]
    table = fit.predict(frame[["x", "a", "b"]], interval="confidence")
    assert_allclose(table["prediction"], x @ fit.params)
    assert_allclose(table["std_error"], np.sqrt(np.diag(x @ fit.covariance() @ x.T)))
    rows = fit.diagnostics().to_pandas()
    assert list(rows) == ["fitted", "residual"]
    assert_allclose(rows.residual, (frame.y - x @ fit.params).where(frame.index != 3))
    assert_allclose(
        fit.correlations()["correlation"][-1].as_py(),
        frame.dropna(subset="z2").corr(numeric_only=True).b.y,
    )
    for refused in (lambda: fit.diagnostics("leverage"), fit.anova, lambda: fit.update(frame)):
        with pytest.raises(fastols.ArgumentError):
            refused()
    with pytest.raises(fastols.ArgumentError, match="HC1"):
        fastols.ols(frame, FORMULA, cov="HC3")


def test_one_pass_merges_updates_and_survives_a_file(tmp_path):
    frame, formula = market(), "y + v ~ x + k + [a + b ~ z1 + z2 + C(w)]"
    first = frame[(frame.g < 2) & (frame.w < 4)][:150]
    second = frame.drop(first.index)
    whole = fastols.ols(frame, formula, by="g")
    parts = [fastols.ols(rows, formula, by="g") for rows in (first, second)]
    parts[0].save(path := tmp_path / "model.parquet")
    for fit in (fastols.merge(parts), parts[0].update(second), fastols.load(path).update(second)):
        assert_allclose(everything(fit), everything(whole), rtol=1e-8)
    with pytest.raises(fastols.FastOLSError, match="allow_repeats"):
        fastols.load(path).update(first)
    for other in (
        "y + v ~ x + k + a + [b ~ z1 + z2 + C(w)]",
        "y + v ~ x + k + z1 + z2 + C(w) + a + b",
    ):
        with pytest.raises(fastols.FastOLSError):
            fastols.merge([parts[0], fastols.ols(second, other, by="g")])
    streamed = fastols.ols(in_batches(pa.table(frame), 50), FORMULA)
    assert_allclose(everything(streamed), everything(fastols.ols(frame, FORMULA)), rtol=1e-9)


@pytest.mark.parametrize("options", [{}, {"cluster": ["firm", "year"]}])
def test_a_saved_or_pickled_fit_keeps_everything(options, tmp_path):
    frame = market()
    batch = fastols.ols(frame, "y + v ~ k + [a + b ~ z1 + scale(z2) + z3]", by="g", **options)
    for fit in (batch, batch[1], batch[2, "v"]):
        fit.save(tmp_path / "model.parquet")
        for copy in (fastols.load(tmp_path / "model.parquet"), pickle.loads(pickle.dumps(fit))):
            assert_array_equal(everything(copy), everything(fit))
            assert copy.summary() == fit.summary()
            assert copy.predict(frame, "prediction").equals(fit.predict(frame, "prediction"))


@pytest.mark.usefixtures("_tiny_chunks")
def test_threads_change_no_bit():
    fits = [fastols.ols(market(3000), FORMULA, by="g", cluster="firm", threads=n) for n in (1, 3)]
    assert_array_equal(*map(everything, fits))


def test_the_command_line_fits_and_writes_the_first_stage(tmp_path):
    market().to_csv(path := tmp_path / "rows.csv", index=False)
    arguments = ["fit", str(path), FORMULA, "--cluster", "firm", "--cluster", "year"]
    result = CliRunner().invoke(main, [*arguments, "--table", "first_stage", "--to", "csv"])
    assert result.exit_code == 0, result.output
    assert "conditional_f" in result.stdout
    assert "clustered by firm and by year" in result.stderr
    result = CliRunner().invoke(
        main, ["fit", str(path), "y ~ x", "--table", "first_stage", "--to", "csv"]
    )
    assert "needs instruments" in result.stderr


def test_decay_take_and_min_rows_reach_both_stages():
    frame = market().assign(w=np.repeat([0.5, 1], 180))
    decayed = fastols.ols(frame[:180], FORMULA).update(frame[180:], decay=0.5)
    assert_allclose(decayed.params, fastols.ols(frame, FORMULA, weights="w").params)
    for formula in (FORMULA, f"{FORMULA} | year"):
        batch = fastols.ols(frame[1:], formula, by="g", cluster="firm", min_rows=120)
        assert batch.statistics()["status"].to_pylist().count("too_few_rows") == 1
        assert "too few instruments" not in batch.summary()
        assert batch.take([2]).first_stage().equals(batch[2].first_stage())
