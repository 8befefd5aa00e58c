"""Ridge, lasso and elastic net against scikit-learn."""

import io

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from sklearn import linear_model, model_selection

import fastols
from tests.samples import grouped, matrix, mixed, only_row, predictors

matplotlib.use("agg")
TIGHT = {"tol": 1e-14, "max_iter": 1_000_000}


def sample(n_rows, n_predictors, seed=0):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(n_rows, n_predictors)) + rng.normal(size=(n_rows, 1))) * rng.uniform(
        0.3, 3, n_predictors
    ) + 1
    return x, x[:, :3] @ [2, -1, 0.5] + rng.normal(size=n_rows), rng.uniform(0.5, 2, n_rows)


@pytest.mark.parametrize("shape", [(200, 8), (25, 70)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("intercept", "positive"), [(True, False), (False, False), (True, True)])
@pytest.mark.parametrize("l1_ratio", [1, 0.3])
def test_a_path_agrees_with_scikit_learn(l1_ratio, intercept, positive, weighted, shape):
    x, y, weights = sample(*shape)
    weights, alphas = weights if weighted else None, [3, 0.3, 0.02]
    fit = fastols.elastic_net(
        x=x,
        y=y,
        weights=weights,
        alpha=alphas,
        l1_ratio=l1_ratio,
        intercept=intercept,
        positive=positive,
    )
    for alpha, estimates in zip(
        alphas, fit.path()["estimate"].to_numpy().reshape(3, -1), strict=True
    ):
        oracle = linear_model.ElasticNet(
            alpha, l1_ratio=l1_ratio, fit_intercept=intercept, positive=positive, **TIGHT
        ).fit(x, y, weights)
        assert_allclose(estimates, [*[oracle.intercept_] * intercept, *oracle.coef_], atol=1e-8)
        assert np.array_equal(estimates[intercept:] == 0, oracle.coef_ == 0)
    assert_allclose(fit.predict(x)["prediction"], oracle.predict(x), atol=1e-7)
    if intercept:
        assert only_row(fit.statistics())["r2"] == pytest.approx(oracle.score(x, y, weights))


@pytest.mark.parametrize("shape", [(200, 8), (25, 70)])
@pytest.mark.parametrize("alpha", [1e-3, 1, 1e4])
def test_ridge_agrees_with_scikit_learn(alpha, shape):
    x, y, weights = sample(*shape)
    oracle = linear_model.Ridge(alpha, solver="svd").fit(x, y, weights)
    assert_allclose(
        fastols.ridge(x=x, y=y, weights=weights, alpha=alpha).params,
        [oracle.intercept_, *oracle.coef_],
        atol=1e-8,
    )


def test_no_penalty_is_least_squares_and_scaling_removes_the_units():
    x, y, _ = sample(100, 5)
    assert_allclose(
        fastols.lasso(x=x + 1e6, y=y, alpha=0).params[1:],
        fastols.ols(x=x, y=y).params[1:],
        rtol=1e-8,
    )
    scaled, standard = (
        fastols.lasso(x=x, y=y, alpha=0.2, scale=True),
        fastols.lasso(x=x / x.std(axis=0), y=y, alpha=0.2),
    )
    assert_allclose(scaled.params[1:] * x.std(axis=0), standard.params[1:])


def test_duplicated_and_constant_columns():
    x, y, _ = sample(60, 4)
    fit = fastols.lasso(x=np.column_stack([x, x[:, 0], np.full(60, 0.1)]), y=y, alpha=0.01)
    assert_allclose(
        fit.params[:5] + np.eye(5)[1] * fit.params[5],
        fastols.lasso(x=x, y=y, alpha=0.01).params,
        atol=1e-9,
    )
    assert fit.params[6] == 0


def test_cross_validation_for_each_group():
    table = grouped([60, 90], 6)
    table = table.append_column("fold", [np.arange(150) % 5])
    fit = fastols.lasso(table, y="y", x=predictors(table), by="g", alpha="cv", folds="fold")
    for group, rows in enumerate((table[:60], table[60:])):
        split = model_selection.PredefinedSplit(rows["fold"].to_numpy())
        oracle = linear_model.LassoCV(cv=split, **TIGHT).fit(
            matrix(rows, predictors(table)), rows["y"].to_numpy()
        )
        errors = fit.cross_validate()[100 * group : 100 * group + 100]
        assert_allclose(
            matrix(errors, ["alpha", "mse"]).T,
            [oracle.alphas_, oracle.mse_path_.mean(axis=1)],
            rtol=1e-7,
        )
        assert_allclose(
            [fit.alpha[group], *fit.params[group, 1:]], [oracle.alpha_, *oracle.coef_], atol=1e-8
        )


def test_bad_groups_unseen_levels_and_tables():
    frame = mixed(200).query("g != 1 or a != 'r'")
    fit = fastols.ridge(
        frame.assign(y=frame["y"].mask(frame["g"] == 2)), "y ~ x + a", by="g", alpha="cv"
    )
    assert fit.statistics()["status"].to_pylist() == ["ok", "ok", "too_few_rows"]
    assert fit.coefficients().column_names == ["g", "target", "term", "estimate"]
    new = {"g": [0, 1, 1, 2, 7], "a": list("rrqqq"), "x": [9] * 5}
    assert fit.predict(new)["prediction"].is_valid().to_pylist() == [
        True,
        False,
        True,
        False,
        False,
    ]
    assert fit[1].predict(new)["prediction"][2] == fit.predict(new)["prediction"][2]
    assert len(fastols.lasso(frame[:0], "y ~ x", by="g", alpha="cv").path()) == 0
    with pytest.raises(fastols.ArgumentError, match="no intervals"):
        fit.predict(new, interval="confidence")


@pytest.mark.parametrize(
    "options", [{"alpha": -1}, {"alpha": "auto"}, {"alpha": []}, {"l1_ratio": 2}, {"folds": 1}]
)
def test_faulty_calls(options):
    with pytest.raises(fastols.ArgumentError, match=f"{next(iter(options))} must be"):
        fastols.elastic_net(x=[1, 2, 3], y=[1, 3, 2], **options)


def test_plots():
    frame = mixed(200)
    found, path = (
        fastols.best_subset(frame, "y ~ x + z + a + b", by="g", n_best=2),
        fastols.lasso(frame, "y ~ x + z + a", alpha="cv"),
    )
    for figure, title in (
        (found.plot(1), f"Best at size {len(found.best()[1].vif().drop_null())}"),
        (path.plot(), "The path"),
    ):
        figure.savefig(io.BytesIO(), format="png", dpi=30)
        assert title in [axes.get_title() for axes in figure.axes]
        pyplot.close(figure)
