"""Instruments with absorbed effects, against the same model on dummies and against pyfixest."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastols
from tests.estimators.ols.test_instruments import TESTS, market

TERMS = "x + [a + b ~ z1 + z2 + z3]"


def panel():
    frame = market(900).sample(frac=0.9, random_state=0).reset_index(drop=True)
    shift = np.sin(frame.firm) * 3 + np.cos(frame.year)
    return frame.assign(y=frame.y + shift, a=frame.a + shift, z1=frame.z1 - shift)


def numbers(table):
    return table.to_pandas().select_dtypes("number").to_numpy(float)


@pytest.mark.parametrize("effects", ["firm", "firm + year", "firm + year:g"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cov": "HC1", "weights": "w"},
        {"cov": "HAC", "unit": "firm", "order_by": "year", "lags": 2},
        {"cluster": "w"},
    ],
)
def test_everything_is_as_on_dummies(effects, options):
    frame = panel().eval("pair = 3 * year + g")
    dummies = " + ".join(f"C({name})" for name in effects.replace("year:g", "pair").split(" + "))
    if "cluster" in options:
        frame["w"] = np.arange(len(frame)) % 37
    fit = fastols.ols(frame, f"y + v ~ {TERMS} | {effects}", **options)
    expected = fastols.ols(frame, f"y + v ~ {dummies} + {TERMS}", **options)
    assert fit.terms == ["x", "a", "b"]
    assert_allclose(fit.params, expected.params[:, -3:], rtol=1e-9)
    assert_allclose(fit.covariance(), expected.covariance()[:, -3:, -3:], rtol=1e-8)
    assert_allclose(numbers(fit.first_stage()), numbers(expected.first_stage()), rtol=1e-7)
    ours, theirs, counts = fit.checks(), expected.checks(), fit.statistics().to_pandas()
    assert_allclose(*(numbers(each.select(TESTS[2:])) for each in (ours, theirs)), rtol=1e-7)
    kept = 1 - counts.df_absorbed / counts.n  # of the rows, in Sargan's n R²
    assert_allclose(ours["sargan"], kept * theirs["sargan"].to_numpy(), rtol=1e-7)
    shared = ["n", "df_resid", "rss", "tss", "r2", "adj_r2"]
    assert_allclose(*(numbers(each.statistics().select(shared)) for each in (fit, expected)))
    assert_allclose(numbers(fit.diagnostics()), numbers(expected.diagnostics()), atol=1e-8)
    new = frame.drop(columns=["z1", "z2", "z3"])
    assert_allclose(numbers(fit.predict(new)), numbers(expected.predict(new)), atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("cluster", [["firm"], ["firm", "year"]])
def test_clustered_errors_are_pyfixests(cluster):
    pyfixest, frame = pytest.importorskip("pyfixest"), panel()
    fit = fastols.ols(frame, "y ~ x + [a ~ z1 + z3] | firm + year", cluster=cluster, weights="w")
    theirs = pyfixest.feols(
        "y ~ x | firm + year | a ~ z1 + z3", frame, {"CRV1": "+".join(cluster)}, weights="w"
    )
    assert_allclose(fit.params, theirs.coef()[fit.terms], rtol=1e-6)
    assert_allclose(fit.bse, theirs.se()[fit.terms], rtol=1e-6)
    assert_allclose(fit.pvalues, theirs.pvalue()[fit.terms], rtol=1e-4, atol=1e-14)


@pytest.mark.parametrize("options", [{}, {"cluster": ["firm", "year"]}])
def test_groups_are_fitted_alone_and_survive_a_file(options, tmp_path):
    frame, formula = panel(), f"y + v ~ k + {TERMS} | firm + year"
    frame.loc[frame.g == 2, ["z2", "z3"]] = frame.firm / 7
    frame.to_parquet(rows := tmp_path / "rows.parquet")
    batch = fastols.ols(rows, formula, by="g", **options)
    assert batch.statistics()["status"].to_pylist() == ["ok"] * 4 + ["rank_deficient"] * 2
    assert "too few instruments in 2 of 6" in batch.summary()
    alone = fastols.ols(frame[frame.g == 1], formula, **options)
    assert_allclose(batch[1].bse, alone.bse, rtol=1e-9)
    assert_allclose(numbers(batch[1].first_stage())[:, 1:], numbers(alone.first_stage()), 1e-8)
    for fit in (batch, batch[1, "v"]):
        fit.save(path := tmp_path / "model.parquet")
        for copy in (fastols.load(path), pickle.loads(pickle.dumps(fit))):
            assert copy.summary() == fit.summary()
            for table in ("first_stage", "checks", "fixed_effects", "statistics"):
                assert getattr(copy, table)().equals(getattr(fit, table)())
            assert copy.predict(frame).equals(fit.predict(frame))


def test_what_the_effects_span_is_no_instrument_and_no_term():
    frame = panel().eval("size = firm / 7").eval("moved = z1 + 1000 * size")
    with pytest.raises(fastols.FormulaError, match="too few instruments"):
        fastols.ols(frame, "y ~ [a ~ size] | firm")
    plain = fastols.ols(frame, "y ~ [a ~ z1 + z2] | firm")
    fit = fastols.ols(frame, "y ~ [size + a ~ z1 + moved + z2] | firm")
    assert_allclose(fit.bse, [np.nan, *plain.bse])
    assert_allclose(fit.checks()["sargan"], plain.checks()["sargan"])


def test_sargan_holds_its_level_in_short_panels():
    rng, rows = np.random.default_rng(0), np.arange(100_000)
    z1, z2, noise, other = rng.normal(size=(4, len(rows)))
    a = z1 + z2 + noise + other
    data = {"g": rows // 200, "firm": rows // 2, "z1": z1, "z2": z2, "a": a, "y": a + noise}
    checks = fastols.ols(data, "y ~ [a ~ z1 + z2] | firm", by="g").checks()
    assert np.mean(checks["sargan_p_value"].to_numpy() < 0.05) == pytest.approx(0.05, abs=0.025)
