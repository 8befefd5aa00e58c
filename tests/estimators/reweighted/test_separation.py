"""A model is `separated` exactly when a linear program says that it is."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastols
from tests.naive import reweighted as naive
from tests.reweighted_samples import fit_kind, outcomes, statuses

KINDS = {"logit": {}, "probit": {"link": "probit"}, "poisson": {"family": "poisson"}}


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("link", ["logit", "probit"])
@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([1, 2, 3, 4], [0, 0, 1, 1]),
        ([1, 2, 3, 3, 4, 5], [0, 0, 0, 1, 1, 1]),
        ([0.1, 0.2, 0.3, 0.3, 0.3, 0.300001, 900], [0, 0, 0, 1, 1, 1, 1]),
        (1.7e9 + np.array([1, 2, 3, 3, 4, 5]), [0, 0, 0, 1, 1, 1]),
        ([1, 2, 3, 4], [0, 0, 0, 0]),
        ([1, 2, 3, 4], [1, 1, 1, 1]),
        ([1, 2, 3], [0, 0.5, 1]),
    ],
)
def test_separated_rows_give_no_numbers(x, y, link):
    fit = fastols.glm(x=x, y=y, link=link)
    assert statuses(fit) == ["separated"]
    assert np.isnan([fit.params, fit.bse, fit.pvalues]).all()
    assert fit.predict(x=x)["prediction"].null_count == len(x)
    assert fit.statistics()["deviance"].null_count == 1


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([1, 2, 3.001, 3, 4, 5], [0, 0, 0, 1, 1, 1]),
        ([1, 2, 3 + 1e-8, 3, 4, 5], [0, 0, 0, 1, 1, 1]),
        ([*range(100)], [0] * 49 + [1, 0] + [1] * 49),
        ([1, 2, 3, 4, 5, 6, 999_999_999], [0, 0, 1, 0, 1, 1, 1]),
        ([999_999_999, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6], [1, 0, 0, 1, 0, 1, 1]),
    ],
)
def test_the_least_overlap_is_enough(x, y):
    fit = fastols.glm(x=x, y=y)
    assert statuses(fit) == ["ok"]
    expected = naive.newton(np.column_stack([np.ones(len(x)), x]), y, "binomial", fit.params)
    assert_allclose([fit.params, fit.bse], expected, rtol=1e-6)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("level", ["p", "r"])
@pytest.mark.parametrize(
    ("kind", "column"), [("poisson", "count"), ("logit", "yes"), ("trials", "hits")]
)
def test_a_level_of_zeros_spoils_only_its_group(kind, column, level):
    frame = outcomes(900, 3)
    expected = fit_kind(kind, frame, by="g")
    frame.loc[(frame.g == 1) & (frame.a == level), column] = 0
    fit = fit_kind(kind, frame, by="g", cov="HC1")
    assert statuses(fit) == ["ok", "separated", "ok"]
    assert np.array_equal(fit.params[::2], expected.params[::2])
    assert np.isnan(fit.bse).any(axis=1).tolist() == [False, True, False]
    named = "'a[T.r]'" if level == "r" else "'a[T.q]', 'a[T.r]'"
    assert f"along {named}." in fit.summary().replace(" and ", ", ")


def tiny_groups(kind, columns, n_groups, n_rows, seed):
    rng = np.random.default_rng(seed)
    shape = n_groups, n_rows, 3
    x = {
        "normal": rng.normal(size=shape),
        "heavy tails": rng.standard_cauchy(shape),
        "few values": rng.integers(0, 3, shape) * 0.1,
        "dummies": np.concatenate(
            [rng.random(shape)[..., 1:] < 0.2, rng.normal(size=shape)[..., :1]], axis=2
        ),
    }[columns]
    linear = np.clip(x @ [1, -1, 0.5], -4, 3) - 1
    if kind == "poisson":
        return x, rng.poisson(np.exp(linear - 0.5))
    return x, rng.random(linear.shape) < 1 / (1 + np.exp(-linear))


@pytest.mark.parametrize("columns", ["normal", "heavy tails", "few values", "dummies"])
@pytest.mark.parametrize("kind", KINDS)
def test_tiny_groups_agree_with_a_linear_program(kind, columns):
    x, y = tiny_groups(kind, columns, 60, 14, 0)
    found = np.array(statuses(fastols.glm(x=x, y=y, **KINDS[kind])))
    top = np.inf if kind == "poisson" else 1
    expected = [
        naive.is_separated(np.c_[np.ones(14), rows], ends, top)
        for rows, ends in zip(x, y, strict=True)
    ]
    assert (found == "separated").tolist() == expected
    assert 0 < sum(expected) < 60
    assert "not_converged" not in found


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("kind", KINDS)
def test_a_level_is_separated_however_far_out_its_rows_begin(kind):
    frame = outcomes(60).assign(alone=np.arange(60) == 5)
    frame.loc[5, ["x", "yes"]] = -1e4, 0
    fit = fastols.glm(frame, "yes ~ x + alone", **KINDS[kind])
    assert statuses(fit) == ["separated"]


def test_groups_that_run_out_of_steps_agree_with_a_linear_program():
    rng, shape = np.random.default_rng(30), (15_000, 30, 4)
    x = np.where(np.arange(4) > 0, rng.random(shape) < 0.2, 5 * rng.normal(size=shape))
    y = rng.random(shape[:2]) < 1 / (1 + np.exp(x[..., 1] - x[..., 0]))
    fit = fastols.glm(x=x, y=y, link="probit")
    groups = np.flatnonzero(fit.statistics()["iterations"].to_numpy() > 100)
    expected = [naive.is_separated(np.c_[np.ones(30), x[at]], y[at], 1) for at in groups]
    assert (np.array(statuses(fit))[groups] == "separated").tolist() == expected
    assert 0 < sum(expected) < len(groups)


def test_the_only_direction_is_found_beside_one_that_nearly_separates():
    a = [0, 2, 0.1, 0, 0, 0.001, 2000, 0]
    b, c = [20, 0, 0, 0, 2, 100, 0.002, 0.01], [0, 0, 0, 0, 100, 100, 0, 0.2]
    fit = fastols.glm({"a": a, "b": b, "c": c, "y": [0, 1, 0, 1, 0, 0, 1, 0]}, "y ~ a + b + c")
    assert statuses(fit) == ["separated"]
    assert "along 'c'." in fit.summary()


@pytest.mark.parametrize("trials", [None, "n"])
def test_a_level_runs_off_beside_rows_that_are_only_far_out(trials):
    rows = {"a": [1e-3, 0, 1e-3, 0, 0, None], "b": [0, 0, 1e3, 1e-3, 0, 5], "n": [1] * 6}
    fit = fastols.glm(rows | {"y": [1, 0, 0, 0, 1, 1]}, "y ~ a + b", trials=trials)
    assert statuses(fit) == ["separated"]
    assert "The estimates run off to infinity, along" in fit.summary()
