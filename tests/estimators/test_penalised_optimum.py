"""Penalised fits reach their optimum on hard problems, and their grids reach what matters."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastols
from fastols.engine import paths
from tests.samples import mixed, only_row


def hard_problem(seed):
    rng = np.random.default_rng(seed)
    n_rows, size = rng.choice([8, 30, 120]), rng.choice([1, 3, 12, 70])
    x = rng.normal(size=(n_rows, size)) + rng.choice([0, 3, 300]) * rng.normal(size=(n_rows, 1))
    if seed % 3 == 0:
        x = x.round()
    if seed % 4 == 0 and size > 2:
        x[:, 1], x[:, 2] = x[:, 0], x[:, 0] - x[:, -1]
    y = x[:, 0] / x[:, 0].std() + rng.normal(size=n_rows)
    return x * 10 ** (rng.choice([0, 3]) * rng.uniform(-1, 1, size)), y


def violation(x, y, slopes, l1, l2, positive):
    """Measure how far slopes are from the optimality conditions, against their terms' size."""
    x, y = (np.longdouble(values) - np.longdouble(values).mean(axis=0) for values in (x, y))
    gradient = x.T @ (y - x @ slopes) / len(y) - l2 * slopes
    beyond = (gradient if positive else abs(gradient)) - l1
    gaps = np.where(slopes != 0, abs(gradient - l1 * np.sign(slopes)), np.maximum(beyond, 0))
    return (gaps / (abs(x).T @ (abs(y) + abs(x) @ abs(slopes)) / len(y) + 1e-300)).max()


@pytest.mark.parametrize("seed", range(60))
def test_every_point_of_a_path_is_optimal(seed):
    x, y = hard_problem(seed)
    positive = seed % 5 == 0
    for l1_ratio in (1, 0.9, 0):
        for alphas in ([1e-4], [1e20, *np.geomspace(3, 1e-7, 25), 0]):
            fit = fastols.elastic_net(x=x, y=y, alpha=alphas, l1_ratio=l1_ratio, positive=positive)
            assert only_row(fit.statistics())["status"] == "ok"
            path = fit.path()["estimate"].to_numpy().reshape(len(alphas), -1)
            for alpha, estimates in zip(alphas, path, strict=True):
                strengths = alpha * l1_ratio, alpha * (1 - l1_ratio)
                assert violation(x, y, estimates[1:], *strengths, positive) < 1e-10
            rss = ((y - path[-1, 0] - x @ path[-1, 1:]) ** 2).sum()
            assert only_row(fit.statistics())["rss"] == pytest.approx(rss, rel=1e-6, abs=1e-9)


@pytest.mark.parametrize("size", [1, 4, 9, 30, 31])
@pytest.mark.parametrize(("l1_ratio", "positive"), [(0, False), (0, True), (0.6, False), (1, True)])
def test_a_group_is_optimal_whatever_its_neighbours(size, l1_ratio, positive):
    rng, shape = np.random.default_rng(size), (21, 100, size)
    x = rng.normal(size=shape) + rng.choice([0, 0, 1, 1e4], (21, 1, 1)) * rng.normal(size=(100, 1))
    x[3, :, 0], x[4, :, -1] = 5, x[4, :, 0]
    y = x[:, :, 0] - 2 * x[:, :, -1] + rng.choice([0, 1, 1], (21, 1)) * rng.normal(size=shape[:2])
    rows = {"x": x.reshape(-1, size), "y": y.ravel(), "by": np.arange(21).repeat(100)}
    for alphas in ([0.07], [2, 0.3, 0.01, 1e-6]):
        options = {"alpha": alphas, "l1_ratio": l1_ratio, "positive": positive}
        fit = fastols.elastic_net(**rows, **options)
        paths_of_groups = fit.path()["estimate"].to_numpy().reshape(21, len(alphas), -1)
        for group, path in enumerate(paths_of_groups):
            for alpha, estimates in zip(alphas, path, strict=True):
                strengths = alpha * l1_ratio, alpha * (1 - l1_ratio)
                assert violation(x[group], y[group], estimates[1:], *strengths, positive) < 1e-10
        residuals = y - fit.params[:, :1] - np.einsum("grc,gc->gr", x, fit.params[:, 1:])
        assert_allclose(fit.statistics()["rss"], (residuals**2).sum(axis=1), 1e-6, 1e-9)


@pytest.mark.parametrize("alpha", [1e-3, 1, 1e30])
def test_ridge_on_close_columns_equals_exact_arithmetic(alpha):
    rng = np.random.default_rng(0)
    first = rng.integers(0, 10**10, 50)
    x, y = np.column_stack([first, first + rng.integers(0, 30, 50)]), rng.integers(0, 9, 50)
    a, b, t = (
        np.array([Fraction(int(v)) - Fraction(int(values.sum()), 50) for v in values])
        for values in (*x.T, y)
    )
    aa, bb, ab = a @ a + Fraction(alpha), b @ b + Fraction(alpha), a @ b
    exact = np.array([bb * (a @ t) - ab * (b @ t), aa * (b @ t) - ab * (a @ t)]) / (aa * bb - ab**2)
    assert_allclose(fastols.ridge(x=x, y=y, alpha=alpha).params[1:], exact.astype(float), rtol=1e-5)


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_rounding_is_not_fitted(kind, scale):
    rng = np.random.default_rng(0)
    parts, y = rng.uniform(0, 1e13, (80, 2)), rng.normal(size=80)
    constant = np.nextafter(kind(7e12), np.where(y > 0, 0, 1e13).astype(kind))
    constant[y > 0] = 7e12
    x = np.column_stack([parts, parts.sum(axis=1), constant]).astype(kind)
    expected = fastols.ols(x=parts, y=y).predict(parts)["prediction"]
    for estimator in (fastols.ridge, fastols.lasso, fastols.elastic_net):
        fit = estimator(x=x, y=y, alpha=1e-18, scale=scale)
        assert fit.params[-1] == 0
        assert_allclose(fit.predict(x)["prediction"], expected, atol=1e-5)


@pytest.mark.parametrize("estimator", [fastols.ridge, fastols.lasso, fastols.elastic_net])
@pytest.mark.parametrize("units", [(1e6, 1, 1), (1, 1e-6, 1), (1, 1, 1e7), (1e-5, 1e-5, 1)])
def test_the_grid_covers_any_units(estimator, units):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2))
    y = x @ [1, 2] + rng.normal(0, 0.1, 300)
    fit = estimator(x=x * units[:2], y=y * units[2], alpha="cv")
    assert_allclose(fit.params[1:] * units[:2] / units[2], [1, 2], atol=0.03)


@pytest.mark.parametrize("estimator", [fastols.ridge, fastols.lasso, fastols.elastic_net])
@pytest.mark.parametrize(
    ("formula", "options"),
    [("y ~ x + z + time", {"scale": True}), ("y ~ 0 + x + z", {"weights": "w"})],
)
def test_held_out_errors_equal_refits(estimator, formula, options):
    frame, alphas = mixed(90), np.geomspace(20, 0.01, 12)
    fit = estimator(frame, formula, alpha=alphas, folds="k", **options)
    weights, sums = frame["w"] if "weights" in options else 0 * frame["w"] + 1, np.zeros(12)
    for _, held in frame.groupby("k"):
        for place, alpha in enumerate(alphas):
            inner = estimator(frame.drop(held.index), formula, alpha=alpha, **options)
            errors = held["y"] - inner.predict(held)["prediction"].to_numpy()
            sums[place] += weights[held.index] @ errors**2
    assert_allclose(fit.cross_validate()["mse"], sums / weights.sum(), rtol=1e-9)


def test_the_lasso_cross_validates_columns_of_far_different_sizes():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2))
    fit = fastols.lasso(x=x * [1e200, 1], y=x @ [1, 2] + rng.normal(0, 0.1, 300), alpha="cv")
    assert_allclose(fit.params[1:] * [1e200, 1], [1, 2], atol=0.03)


def test_a_choice_at_the_edge_is_reported(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 30))
    y = x[:, 0] + rng.normal(size=200)
    for alphas, is_edge in (([5, 0.5], True), ([5, 0.1, 1e-5], False)):
        fastols.lasso(x=x, y=y, alpha=alphas, folds=5).save(tmp_path / "model.parquet")
        fit = fastols.load(tmp_path / "model.parquet")
        assert only_row(fit.statistics())["at_edge"] == ("edge" in repr(fit)) == is_edge


def test_a_fit_that_does_not_converge_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(paths, "_STEPS_PER_COLUMN", 0)
    monkeypatch.setattr(paths, "_suits_packs", lambda _: False)
    x, y = hard_problem(1)
    fastols.lasso(x=x, y=y, alpha=1e-3).save(tmp_path / "model.parquet")
    fit = fastols.load(tmp_path / "model.parquet")
    assert only_row(fit.statistics())["status"] == "not_converged"
    assert np.isnan(fit.params).all()
    assert fit.predict(x)["prediction"].null_count == len(x)


def test_a_group_that_cannot_be_cross_validated_has_no_alpha():
    frame = mixed(90)
    fit = fastols.lasso(
        frame.assign(k=frame.k * (frame.g > 0)), "y ~ x", by="g", alpha="cv", folds="k"
    )
    assert fit.statistics()["status"].to_pylist() == ["too_few_rows", "ok", "ok"]


@pytest.mark.parametrize("terms", ["x + a", "0 + x + a", "x + C(a, Sum)", "0 + b + a"])
@pytest.mark.parametrize("level", ["p", "q", "r"])
def test_a_level_that_a_group_never_saw_predicts_null(level, terms):
    frame = mixed(300)
    fit = fastols.ridge(frame[(frame.g != 1) | (frame.a != level)], f"y ~ {terms}", by="g")
    is_null = fit.predict(frame)["prediction"].is_null().to_numpy()
    assert np.array_equal(is_null, (frame.g == 1) & (frame.a == level))


def test_a_constant_under_a_log_stays_a_constant():
    rng = np.random.default_rng(0)
    units = rng.integers(1, 90, 120)
    data = {"price": (units * 1.01).round(2) / units, "x": rng.normal(size=120), "y": 1.0 * units}
    assert fastols.ridge(data, "y ~ x + log(price)", scale=True).params[-1] == 0
    assert np.isnan(fastols.scan(data, "y ~ x + log(price)").params).tolist() == [False, True]
    with_price, without = (
        fastols.knn(data, formula, scale=True).predict(data)["prediction"]
        for formula in ("y ~ x + log(price)", "y ~ x")
    )
    assert_allclose(with_price, without)
