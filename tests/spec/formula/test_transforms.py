"""Transforms are learnt for each group, and no function turns rounding into information."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastols
from tests.samples import mixed, oracle

FRAME = mixed(600).assign(x=lambda frame: frame.x * (1 + frame.g) + 30 * frame.g)
FRAME.loc[::17, "x"] = None


@pytest.mark.usefixtures("_tiny_chunks")
@pytest.mark.parametrize(
    "arrange", [lambda frame: frame, lambda frame: frame.sort_values(["g", "b"])]
)
@pytest.mark.parametrize(
    "formula",
    [
        "y ~ a * center(x)",
        "scale(y) ~ scale(x) + poly(z, 3)",
        "y ~ poly(scale(log(z)), 2) + I(center(x) > 0)",
    ],
)
def test_a_groups_model_is_the_fit_of_that_group_alone(formula, arrange, tmp_path):
    frame, new = arrange(FRAME), mixed(50, seed=1)
    frame.to_parquet(tmp_path / "rows.parquet", row_group_size=100)
    fit = fastols.ols(tmp_path / "rows.parquet", formula, by=["g", "b"], weights="w", cov="HC1")
    fit.save(tmp_path / "model.parquet")
    loaded = fastols.load(tmp_path / "model.parquet")
    for key, rows in frame.groupby(["g", "b"]):
        alone = fastols.ols(rows, formula, weights="w", cov="HC1")
        is_new = (new.g == key[0]) & (new.b == key[1])
        assert_allclose([fit[key].params, fit[key].bse], [alone.params, alone.bse], 1e-9, 1e-12)
        assert_allclose(fit[key].diagnostics("residual")[0], alone.diagnostics("residual")[0], 1e-8)
        for model in (fit, loaded, loaded[key]):
            assert_allclose(model.predict(new)[0].to_numpy()[is_new], alone.predict(new[is_new])[0])


def test_each_group_agrees_with_formulaic():
    formula, frame = "y ~ poly(x, 3) + scale(z)", FRAME.dropna()
    expected = [oracle(rows, formula).params for _, rows in frame.groupby("g")]
    assert_allclose(fastols.ols(frame, formula, by="g").params, expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda *job, **more: fastols.knn(*job, k=3, **more),
        lambda *job, **more: fastols.ridge(*job, **more),
        lambda *job, **more: fastols.best_subset(*job, **more).best(),
    ],
)
def test_other_models_learn_by_group_too(make, tmp_path):
    formula, rows = "y ~ scale(x) + scale(z)", FRAME[FRAME.g == 2]
    make(FRAME, formula, by="g").save(tmp_path / "model.parquet")
    loaded = fastols.load(tmp_path / "model.parquet")
    assert_allclose(loaded.predict(rows)[0], make(rows, formula).predict(rows)[0])


def test_pooled_learns_from_all_the_groups():
    by_hand = FRAME.assign(x=(FRAME.x - FRAME.x.mean()) / FRAME.x.std())
    assert_allclose(
        fastols.ols(FRAME, "y ~ scale(x, pooled=True) + center(z)", by="g").params,
        fastols.ols(by_hand, "y ~ x + center(z)", by="g").params,
    )


def test_a_group_with_too_few_distinct_values_loses_only_its_own_terms():
    x = [0.3, 0.1 + 0.2] * 4 + [1, 2] * 4 + list(range(8))
    rows = {"g": np.arange(24) // 8, "x": x, "y": np.arange(24) ** 2 % 7}
    fit = fastols.ols(rows, "y ~ poly(x, 3)", by="g")
    assert fit.statistics()["rank"].to_pylist() == [1, 2, 4]
    assert (
        fit.predict({"g": [0, 0, 1, 1], "x": [0.3, 1, 2, 3]})[0].is_null().to_pylist()
        == [False, True] * 2
    )
    assert fastols.ols(rows, "y ~ scale(x)", by="g").statistics()["rank"].to_pylist() == [1, 2, 2]


def unit_prices(price, kind):
    """Give rows whose price is one number, but was computed anew for each."""
    rng = np.random.default_rng(0)
    units, start = rng.integers(1, 60, 200).astype(kind), rng.uniform(1e3, 2e3, 200).astype(kind)
    price = np.array(price, kind)
    frame = pd.DataFrame(
        {"p": price * units / 7 / units * 7, "start": start, "stop": start + price}
    )
    return frame.assign(z=rng.normal(50, 9, 200), y=rng.normal(size=200), t=np.arange(200.0))


@pytest.mark.parametrize("kind", [np.float64, np.float32])
@pytest.mark.parametrize("price", [0.99, 1.0, 1.001, 37.7])
@pytest.mark.parametrize(
    "terms",
    [
        *(
            f"{function}(p)"
            for function in ("log", "log2", "log10", "log1p", "sqrt", "exp", "sin", "cos")
        ),
        *(
            "I(p - 1)",
            "I(p ** 9)",
            "I(1 / p - 1)",
            "I(100 * log(p))",
            "I(stop - start)",
            "log(stop - start)",
        ),
        *("center(log(p))", "scale(log(p))", "z + log(p):z", "sin(t * 3.141592653589793)"),
    ],
)
def test_a_constant_stays_a_constant(terms, price, kind):
    frame = unit_prices(price, kind)
    assert np.isnan(fastols.ols(frame, f"y ~ {terms}").params[-1])
    real = frame.assign(
        p=frame.p * (1 + frame.t % 2 / 100).astype(kind), stop=frame.stop + frame.z, t=frame.z
    )
    assert not np.isnan(fastols.ols(real, f"y ~ {terms}").params).any()


def test_every_estimator_judges_rounding_alike():
    frame = unit_prices(1.0, np.float64)
    assert np.isnan(fastols.rolling(frame, "y ~ log(p)", window=50).params[:, 1]).all()
    assert np.isnan(fastols.scan(frame, "y ~ log(p) + z").params[0])
    assert np.isnan(fastols.ols(frame[:99], "y ~ log(p)").update(frame[99:]).params[1])
    for penalised in (fastols.ridge, fastols.lasso):
        assert penalised(frame, "y ~ log(p) + z", alpha=1e-6, scale=True).params[1] == 0
    both, one = (fastols.knn(frame, formula, scale=True) for formula in ("y ~ log(p) + z", "y ~ z"))
    assert_allclose(both.predict(frame)[0], one.predict(frame)[0])


def test_a_target_that_varies_by_rounding_alone_has_no_tests():
    frame = unit_prices(0.99, np.float64)
    for fit in (fastols.ols(frame, "log(p) ~ z"), fastols.rolling(frame, "p ~ z", window=50)):
        assert np.isnan(fit.pvalues).all()
