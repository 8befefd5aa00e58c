"""The estimates of `quantile`, against a linear program, exact arithmetic and statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

import fastols
from tests.naive.quantiles import check_loss, exact_minimisers, linear_program

DESIGNS = {
    "normal": lambda rng, n, p: rng.normal(size=(n, p)),
    "heavy": lambda rng, n, p: rng.standard_cauchy((n, p)),
    "grid": lambda rng, n, p: rng.integers(-2, 3, (n, p)) * 1.0,
    "factor": lambda rng, n, p: np.eye(p + 1)[rng.permutation(n) % (p + 1), 1:],
    "rare": lambda rng, n, p: np.eye(p + 1)[np.maximum(p - rng.permutation(n) // 2, 0), 1:],
    "seasons": lambda rng, n, p: np.arange(n)[:, None] % (n // 2 + 1 + np.arange(p)) * 1.0,
}
TARGETS = {
    "heavy": lambda rng, x: x.sum(axis=1) + rng.standard_cauchy(len(x)),
    "binary": lambda rng, x: rng.integers(0, 2, len(x)) * 1.0,
    "counts": lambda rng, x: x[:, 0] + rng.integers(0, 5, len(x)),
    "zeros": lambda rng, x: rng.exponential(size=len(x)) * (rng.random(len(x)) < 0.3),
    "line": lambda rng, x: 0.3 + 0.1 * x.sum(axis=1),
    "mostly a line": lambda rng, x: (
        x[:, 0] / 3 + rng.normal(size=len(x)) * (rng.random(len(x)) < 0.4)
    ),
    "constant": lambda _, x: np.full(len(x), 7.0),
}
WEIGHTS = [
    lambda *_: None,
    lambda rng, n: rng.integers(1, 4, n) * 1.0,
    lambda rng, n: np.exp(3 * rng.normal(size=n)),
]


def with_ones(x):
    return np.column_stack([np.ones(len(x)), x])


def assert_least_in_any_order(rng, x, y, q, weights):
    fit, order = fastols.quantile(x=x, y=y, q=q, weights=weights), rng.permutation(len(y))
    moved = fastols.quantile(
        x=x[order], y=y[order], q=q, weights=None if weights is None else weights[order]
    )
    assert_allclose(moved.params, fit.params, rtol=1e-12, atol=1e-13)
    is_kept, shares = ~np.isnan(fit.params), 1 if weights is None else weights
    assert_array_equal(is_kept, ~np.isnan(fastols.ols(x=x, y=y, weights=weights).params))
    columns = with_ones(x)[:, is_kept]
    least = check_loss(y - columns @ linear_program(columns, y, q, weights), q, shares)
    loss = check_loss(y - columns @ fit.params[is_kept], q, shares)
    rounding = 1e-13 * np.sum(shares * (1 + abs(y)))
    assert loss <= least + rounding
    assert fit.statistics()["loss"][0].as_py() == pytest.approx(loss, abs=rounding, rel=1e-12)


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("target", TARGETS)
def test_the_loss_is_least_and_row_order_is_of_no_account(design, target):
    rng = np.random.default_rng(list(f"{design}{target}".encode()))
    for n, p in [(5, 1), (8, 3), (30, 2), (100, 9), (300, 11), (2500, 2)]:
        x, q = DESIGNS[design](rng, n, p), rng.choice([0.5, 0.5, 0.25, 0.1, 0.9, 0.999])
        weights = WEIGHTS[rng.integers(len(WEIGHTS))](rng, n)
        assert_least_in_any_order(rng, x, TARGETS[target](rng, x), q, weights)


@pytest.mark.parametrize("design", ["heavy", "grid", "rare"])
@pytest.mark.parametrize("target", ["heavy", "counts"])
def test_a_long_model_that_is_sorted_by_its_target_is_screened_exactly(design, target):
    rng = np.random.default_rng(5)
    x = DESIGNS[design](rng, 6000, 3)
    y = TARGETS[target](rng, x)
    order = np.argsort(y)
    for q, weigh in zip([0.5, 0.02, 0.7], WEIGHTS, strict=True):
        assert_least_in_any_order(rng, x[order], y[order], q, weigh(rng, len(y)))


def test_a_wide_model():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(400, 70))
    assert_least_in_any_order(rng, x, x[:, 0] + rng.standard_t(2, 400), 0.3, None)


@pytest.mark.parametrize("seed", range(3))
def test_many_levels_that_each_have_tied_medians(seed):
    rng = np.random.default_rng(seed)
    levels, y = np.arange(1200) % 200, rng.normal(size=1200).round()
    fit = fastols.quantile({"level": levels, "y": y}, "y ~ C(level)")
    lower_medians = np.sort(y.reshape(6, 200), axis=0)[2]
    assert_array_equal(fit.params, [lower_medians[0], *lower_medians[1:] - lower_medians[0]])


@pytest.mark.parametrize("seed", range(20))
def test_of_tied_optima_the_lowest_plane_is_taken_and_rounded_once(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.integers(0, 4, (10, 2)), rng.integers(0, 4, 10)
    q = [0.5, 0.2, 0.9][seed % 3]
    optima = exact_minimisers(with_ones(x), y.tolist(), q)
    params = fastols.quantile(x=x, y=y, q=q).params
    assert params.tolist() in optima
    heights = with_ones(x).mean(axis=0) @ np.transpose([params, *optima])
    assert heights[0] <= heights.min() + 1e-12


@pytest.mark.parametrize("q", [0.1, 0.25, 0.5, 0.75, 1e-9, 1 - 1e-9])
def test_a_factor_alone_gives_each_level_its_sample_quantile(q):
    rng = np.random.default_rng(0)
    levels = rng.permutation(np.repeat(np.arange(4), [20, 4, 40, 7]))
    rows = {"level": levels, "y": rng.normal(size=len(levels))}
    fit = fastols.quantile(rows, "y ~ C(level)", q=q)
    expected = [np.quantile(rows["y"][levels == at], q, method="inverted_cdf") for at in range(4)]
    assert_allclose(fit.predict({"level": range(4)})["prediction"], expected, rtol=1e-14)


def test_many_tiny_groups_of_tied_rows():
    rng = np.random.default_rng(2)
    groups = np.repeat(np.arange(150), rng.integers(1, 7, 150))
    x, y = rng.integers(0, 3, (2, len(groups)))
    fit = fastols.quantile(x=x, y=y, by=groups)
    statuses = fit.statistics()["status"]
    assert statuses.equals(fastols.ols(x=x, y=y, by=groups).statistics()["status"])
    assert len(statuses.unique()) == 4
    for group in np.flatnonzero(~np.isnan(fit.params).any(axis=1)):
        rows = groups == group
        assert fit.params[group].tolist() in exact_minimisers(
            with_ones(x[rows]), y[rows].tolist(), 0.5
        )


@pytest.mark.parametrize("q", [0.2, 0.5, 0.9])
def test_statsmodels_comes_near_and_no_lower(q):
    rng = np.random.default_rng(3)
    x = rng.normal(size=(501, 3))
    y = x.sum(axis=1) + rng.standard_t(2, 501)
    theirs = sm.QuantReg(y, with_ones(x)).fit(q, p_tol=1e-10, max_iter=10_000)
    fit = fastols.quantile(x=x, y=y, q=q)
    assert_allclose(fit.params, theirs.params, atol=1e-5)
    assert fit.statistics()["loss"][0].as_py() <= check_loss(theirs.resid, q)


def test_no_intercept():
    rng = np.random.default_rng(4)
    x = rng.normal(size=(80, 2)) + np.array([1e4, 0])
    y = x.sum(axis=1) + rng.standard_cauchy(80)
    fit = fastols.quantile(x=x, y=y, q=0.3, intercept=False)
    assert_allclose(fit.params, linear_program(x, y, 0.3), rtol=1e-9)


def small_sample(seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(0, 1000, (11, 2))
    return x, x @ [1, 2] + rng.integers(0, 500, 11)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("offset", "kind"), [(1.7e9, float), (-(2.0**43), float), (1_700_000_000_000_000_000, int)]
)
def test_a_far_offset_costs_no_digits(seed, offset, kind):
    x, y = small_sample(seed)
    far_x, far_y = x.astype(kind) + np.array([kind(offset), 0]), y.astype(kind) + kind(offset)
    (expected,) = exact_minimisers([[1, *row] for row in far_x.tolist()], far_y.tolist(), 0.5)
    fit = fastols.quantile(x=far_x, y=far_y)
    assert_allclose(fit.params, expected, rtol=1e-15)
    assert_allclose(fit.bse[1:], fastols.quantile(x=x, y=y).bse[1:], rtol=1e-10)


@pytest.mark.parametrize(
    ("of_x", "of_y", "of_weights"),
    [
        (1e200, 1, 1),
        (1e-200, 1, 1),
        (1, 1e290, 1),
        (1, 1e-290, 1),
        (1e150, 1e-150, 1),
        (1, 1, 1e250),
        (1, 1, 1e-250),
    ],
)
def test_a_bad_scale_costs_no_digits(of_x, of_y, of_weights):
    (x, y), weights = small_sample(0), np.linspace(1, 2, 11)
    plain = fastols.quantile(x=x, y=y, weights=weights)
    fit = fastols.quantile(x=x * [of_x, 1.0], y=y * float(of_y), weights=weights * of_weights)
    assert_allclose(fit.params, plain.params * of_y / [1, of_x, 1], rtol=1e-13)
    assert_allclose(fit.tvalues, plain.tvalues, rtol=1e-10)


@pytest.mark.parametrize("huge", [1e12, 9.97e36, -1e300])
@pytest.mark.parametrize("n", [60, 5000])
def test_how_far_outliers_lie_changes_nothing(huge, n):
    rng = np.random.default_rng(6)
    x = rng.normal(size=(n, 3))
    y, is_outlier = x.sum(axis=1) + rng.normal(size=n), np.arange(n) < n // 10
    expected = fastols.quantile(x=x, y=np.where(is_outlier, np.sign(huge) * 1e3, y))
    fit = fastols.quantile(x=x, y=np.where(is_outlier, huge, y))
    assert_array_equal(fit.params, expected.params)
    assert_allclose(fit.bse, expected.bse, rtol=1e-9)


@pytest.mark.parametrize("row", [0, 5])
@pytest.mark.parametrize("huge", [1e9, 1e15, 1e30])
@pytest.mark.parametrize("parts", ["x", "xy", "w", "light"])
def test_one_huge_row_leaves_the_others_their_digits(row, huge, parts):
    (x, y), weights = map(np.float64, small_sample(1)), np.ones(11)
    x[row, 0] += huge * ("x" in parts)
    y[row] += huge * ("y" in parts)
    weights[row] = {"w": huge**0.5, "light": 1 / huge}.get(parts, 1)
    optima = exact_minimisers(with_ones(x), y, 0.5, weights)
    params = fastols.quantile(x=x, y=y, weights=weights).params
    assert any(np.allclose(params, optimum, rtol=1e-12, atol=0) for optimum in optima)


@pytest.mark.parametrize("n", [999, 30_001])
def test_a_target_that_spans_hundreds_of_orders_of_magnitude(n):
    y, quantiles = 10 ** np.random.default_rng(8).uniform(-150, 150, n), [0.002, 0.01, 0.5, 0.97]
    fit = fastols.quantile({"y": y}, "y ~ 1", q=quantiles)
    assert_array_equal(fit.params[:, 0], np.quantile(y, quantiles, method="inverted_cdf"))


def test_nearly_collinear_powers():
    x = np.arange(1990.0, 2002)
    powers, y = x[:, None] ** [1, 2, 3], np.random.default_rng(7).normal(size=12)
    (expected,) = exact_minimisers(with_ones(powers), y, 0.37)
    assert_allclose(fastols.quantile(x=powers, y=y, q=0.37).params, expected, rtol=1e-13)
