"""Terms with no penalty, the one-standard-error rule, and summaries."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastols
from tests.estimators.test_penalised_optimum import hard_problem, violation
from tests.samples import mixed

ESTIMATORS = [fastols.ridge, fastols.lasso, fastols.elastic_net]


@pytest.mark.parametrize("seed", range(40))
def test_unpenalised_terms_are_optimal(seed):
    x, y = hard_problem(seed)
    is_free = np.isin(np.arange(x.shape[1]), [0, 1, 5] if seed % 2 == 0 else [x.shape[1] - 1])
    names = [f"x{at}" for at in np.flatnonzero(is_free)]
    for l1_ratio in (1, 0.7, 0):
        for alphas in ([0.01], [1e20, *np.geomspace(3, 1e-5, 12)]):
            fit = fastols.elastic_net(x=x, y=y, alpha=alphas, l1_ratio=l1_ratio, unpenalised=names)
            path = fit.path()["estimate"].to_numpy().reshape(len(alphas), -1)
            for alpha, estimates in zip(alphas, path, strict=True):
                strengths = alpha * l1_ratio * ~is_free, alpha * (1 - l1_ratio) * ~is_free
                assert violation(x, y, estimates[1:], *strengths, False) < 1e-10


@pytest.mark.parametrize("options", [{}, {"scale": True, "weights": "w"}, {"positive": True}])
@pytest.mark.parametrize("intercept", ["0", "1"])
def test_the_grid_starts_at_the_fit_of_the_unpenalised_terms(options, intercept):
    frame = mixed(120).assign(y=lambda rows: rows.y - 9 * rows.x + 2 * rows.z)
    fit = fastols.lasso(
        frame, f"y ~ {intercept} + C(g) + x + z", alpha="cv", unpenalised=["x", "C(g)"], **options
    )
    alone = fastols.ols(frame, f"y ~ {intercept} + C(g) + x", weights=options.get("weights"))
    path = fit.path()["estimate"].to_numpy().reshape(100, -1)
    assert_allclose(path[0], [*alone.params, 0], atol=1e-10)
    assert path[1, -1] > 0


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("unit", [1, 1e100])
def test_the_standard_error_and_its_rule_equal_refits(estimator, unit, tmp_path):
    frame, formula = mixed(150).assign(y=lambda rows: rows.y * unit), "y ~ x + z + time"
    alphas = np.geomspace(200, 0.01, 9) * (unit if estimator is fastols.lasso else 1)
    options = {"weights": "w", "scale": True, "unpenalised": "z"}
    estimator(frame, formula, by="g", alpha=alphas, folds="k", rule="1se", **options).save(
        tmp_path / "model.parquet"
    )
    fit, rows = fastols.load(tmp_path / "model.parquet")[1], frame[frame.g == 1]
    errors, weights = [], rows.groupby("k")["w"].sum()
    for _, held in rows.groupby("k"):
        fits = (estimator(rows.drop(held.index), formula, alpha=a, **options) for a in alphas)
        gaps = np.array([held["y"] - each.predict(held)["prediction"].to_numpy() for each in fits])
        errors.append(np.average((gaps / unit) ** 2, axis=1, weights=held["w"]))
    mse = np.average(errors, axis=0, weights=weights)
    spread = np.sqrt(np.average((errors - mse) ** 2, axis=0, weights=weights) / (len(errors) - 1))
    assert_allclose(fit.cross_validate()["std_error"], spread * unit**2, rtol=1e-8)
    assert fit.alpha == alphas[mse <= mse.min() + spread[mse.argmin()]].max()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": "1se"}, "alpha='cv'"),
        ({"rule": "2se", "alpha": "cv"}, "rule"),
        ({"unpenalised": "zz"}, "unpenalised= names 'zz'"),
    ],
)
def test_faulty_calls(options, message):
    with pytest.raises(fastols.ArgumentError, match=message):
        fastols.lasso(mixed(50), "y ~ x + z", **options)


@pytest.mark.parametrize(
    "estimator", [*ESTIMATORS, fastols.stepwise, fastols.best_subset, fastols.all_subsets]
)
@pytest.mark.parametrize("by", [None, "key"])
def test_a_summary_names_what_matters_and_stays_short(estimator, by):
    rng, size = np.random.default_rng(0), 8 if "subset" in estimator.__name__ else 120
    data = {f"noise{at}": rng.normal(size=900) for at in range(size)}
    data = {"signal": rng.normal(size=900), **data}
    formula = f"y ~ {' + '.join(data)}"
    data |= {"y": 5 * data["signal"] + rng.normal(size=900), "key": np.arange(900) % 3}
    _, _, text = estimator(data, formula, by=by).summary().partition("\n")
    assert "signal" in text
    assert len(text.splitlines()) < 55
    nothing = data | {"y": np.full(900, np.inf)}
    assert "signal" not in estimator(nothing, formula, by=by).summary().partition("\n")[2]
