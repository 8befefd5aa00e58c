import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

import fastols
from tests.naive import mixed

FORMULA = "y ~ a + b"


def made_up(seed, n_groups=14, most_rows=9, spreads=(1.0, 0.7, 0.4), noise=1.0):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(n_groups), rng.integers(1, most_rows + 1, n_groups))
    a, b = rng.normal(1, 1, (2, len(groups)))
    weights = rng.uniform(0.5, 3, len(groups))
    truth = [3, -1, 2] + rng.normal(size=(n_groups, 3)) * spreads
    y = (truth[groups] * np.column_stack([a**0, a, b])).sum(axis=1)
    y += noise * rng.normal(size=len(y))
    return pd.DataFrame({"g": groups, "a": a, "b": b, "w": weights, "y": y})


def column(table, name):
    return table[name].to_numpy()


def pooled(frame, formula=FORMULA, terms=None, **options):
    return fastols.ols(frame, formula, by="g", **options).pool(terms)


def assert_same(first, second, rtol=1e-7):
    assert_allclose(first.params, second.params, rtol=rtol)
    assert_allclose(first.bse, second.bse, rtol=rtol)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("formula", "terms", "weights"),
    [
        (FORMULA, None, None),
        (FORMULA, ["Intercept"], "w"),
        (FORMULA, ["b"], None),
        (FORMULA, ["b", "Intercept"], "w"),
        ("y ~ 0 + a + b", None, "w"),
    ],
)
def test_it_is_the_textbooks_model(seed, formula, terms, weights):
    frame = made_up(seed)
    fit = pooled(frame, formula, terms, weights=weights)
    x = frame.assign(Intercept=1.0)[fit.terms].to_numpy()
    varying = sorted(map(fit.terms.index, terms or fit.terms))
    rows = frame.y.to_numpy(), frame.g.to_numpy(), np.array(frame.w if weights else frame.w**0)
    between, statistics = fit.population_covariance(), fit.statistics().to_pylist()[0]
    noise, of_varying = statistics["rse"], between[np.ix_(varying, varying)]
    reached = mixed.log_lik(x, x[:, varying], *rows, of_varying, noise)
    assert statistics["log_lik"] == pytest.approx(reached, abs=1e-9)
    assert reached > mixed.best_log_lik(x, x[:, varying], *rows) - 1e-9
    mean, of_mean, estimates, covariances = mixed.henderson(x, varying, *rows, between, noise)
    assert_allclose(fit.params, estimates, rtol=1e-8)
    assert_allclose(fit.covariance(), covariances, rtol=1e-7, atol=1e-12)
    population = fit.population()
    assert_allclose(column(population, "estimate"), mean, rtol=1e-9)
    assert_allclose(column(population, "std_error") ** 2, np.diag(of_mean), rtol=1e-8)
    assert_allclose(column(population, "spread") ** 2, np.diag(between), rtol=1e-12)
    assert not np.delete(between, varying, axis=0).any()


def test_it_agrees_with_statsmodels():
    frame = made_up(3, 60, 20)
    theirs = smf.mixedlm(FORMULA, frame, groups="g", re_formula="~ a + b").fit(gtol=1e-9)
    ours = pooled(frame)
    assert_allclose(column(ours.population(), "estimate"), theirs.fe_params, rtol=1e-6)
    assert_allclose(ours.population_covariance(), theirs.cov_re, atol=1e-5)
    assert_allclose(ours[5].params, theirs.fe_params.values + theirs.random_effects[5], rtol=1e-5)


@pytest.mark.parametrize("spread", [0.1, 1e3, 1e9])
def test_balanced_groups_give_the_analysis_of_variance(spread):
    rng = np.random.default_rng(0)
    y = spread * rng.normal(size=(30, 1)) + 0.1 * rng.normal(size=(30, 6))
    fit = pooled({"g": np.arange(180) // 6, "y": y.ravel()}, "y ~ 1")
    within = (y - y[:, :1]).var(axis=1, ddof=1).mean()
    between = y.mean(axis=1).var(ddof=1) - within / 6
    # Rounding y to float64 already moves the noise by eps × spread / noise.
    tolerance = 1e-9 + 2 * np.finfo(float).eps * spread / 0.1
    assert fit.population_covariance() == pytest.approx(between, rel=tolerance)
    assert fit.statistics()["rse"][0].as_py() == pytest.approx(within**0.5, rel=tolerance)


def test_groups_that_differ_less_than_chance_have_no_spread():
    frame = made_up(0, 1, 40)
    copies = pd.concat([frame.assign(g=g) for g in range(8)])
    fit, common = pooled(copies), fastols.ols(copies, FORMULA)
    assert column(fit.population(), "spread").tolist() == [0, 0, 0]
    assert_allclose(fit.params, np.tile(common.params, (8, 1)), rtol=1e-10)
    assert_allclose(fit.bse, np.tile(common.bse, (8, 1)), rtol=1e-10)


@pytest.mark.parametrize(("factor", "offset"), [(1e200, 0), (1e-200, 0), (1, 1.7e9)])
def test_units_and_origins_change_nothing(factor, offset):
    frame = made_up(1).round(1).eval("a = a * 10").round({"a": 0})
    moved = frame.assign(a=frame.a * factor + offset)
    plain, fit = pooled(frame), pooled(moved)
    units = np.array([factor, 1])
    assert_allclose(fit.params[:, 1:] * units, plain.params[:, 1:], rtol=1e-8)
    assert_allclose(fit.bse[:, 1:] * units, plain.bse[:, 1:], rtol=1e-8)
    spreads = [column(one.population(), "spread")[1:] for one in (fit, plain)]
    assert_allclose(spreads[0] * units, spreads[1], rtol=1e-8)
    for name in ("prediction", "std_error"):
        ours, theirs = fit.predict(moved, "confidence"), plain.predict(frame, "confidence")
        assert_allclose(column(ours, name), column(theirs, name), rtol=1e-6)


def test_a_new_key_and_an_empty_group_come_from_the_population():
    frame = made_up(2)
    frame.loc[frame.g == 3, "y"] = np.nan
    frame.loc[frame.g == 4, "y"] = np.inf
    fit = pooled(frame)
    population = fit.population()
    assert_same(fit[0], pooled(frame[~frame.g.isin([3, 4])])[0])
    assert fit.statistics()["status"].to_pylist()[3:5] == ["ok", "non_finite"]
    assert np.isnan(fit[4].params).all()
    new = fit.predict({"g": [99, 3, 4, 0], "a": [0.0] * 4, "b": [0.0] * 4}, "prediction")
    unseen, empty, infinite, seen = new.to_pylist()
    mean = population.to_pylist()[0]
    assert unseen == pytest.approx(empty)
    assert unseen["prediction"] == pytest.approx(mean["estimate"])
    noise = fit.statistics()["rse"][0].as_py()
    assert unseen["std_error"] ** 2 == pytest.approx(
        mean["std_error"] ** 2 + mean["spread"] ** 2 + noise**2
    )
    assert seen["std_error"] < unseen["std_error"]
    assert infinite["prediction"] is None


def test_it_predicts_better_than_separate_fits_or_one_fit():
    frame = made_up(4, 400, 16)
    is_held_out = np.arange(len(frame)) % 4 == 0
    train, test = frame[~is_held_out], frame[is_held_out]
    separate = fastols.ols(train, FORMULA, by="g")
    fits = separate.pool(), separate, fastols.ols(train, FORMULA)
    errors = np.array([column(fit.predict(test), "prediction") - test.y for fit in fits])
    ours, *others = (errors[:, ~np.isnan(errors[1])] ** 2).mean(axis=1)
    assert not np.isnan(errors[0]).any()
    assert ours < 0.8 * min(others)
    bands = fits[0].predict(test, "prediction")
    is_covered = (column(bands, "lower") < test.y) & (test.y < column(bands, "upper"))
    assert is_covered.mean() == pytest.approx(0.95, abs=0.02)


def test_terms_that_no_group_can_estimate_are_shared():
    frame = made_up(5, 30).eval("size = g % 4").eval("twice = 2 * a")
    fit = pooled(frame, "y ~ a + size + twice")
    assert_same(fit, pooled(frame, "y ~ a + size + twice", ["Intercept", "a"]), 0)
    assert_allclose(fit.params[:, :3], pooled(frame, "y ~ a + size").params, rtol=1e-8)
    assert column(fit.population(), "spread")[2] == 0
    assert fit.population().to_pylist()[3]["estimate"] is None
    assert set(fit.statistics()["status"].to_pylist()) == {"rank_deficient"}
    new = {"g": [99, 99], "a": [1, 1], "size": [0, 0], "twice": [2, 3]}
    assert fit.predict(new)["prediction"].is_null().to_pylist() == [False, True]


def test_a_group_predicts_a_level_that_only_others_have():
    frame = made_up(6, 40, 12)
    frame["kind"] = np.where(frame.g == 0, "p", np.array(list("pqr"))[frame.index % 3])
    fit = pooled(frame, "y ~ a + kind", "kind")
    dummies = frame.assign(q=frame.kind == "q", r=frame.kind == "r")
    assert_same(fit, pooled(dummies, "y ~ a + q + r", ["q", "r"]))
    new = fit.predict({"g": [0, 0], "a": [0, 0], "kind": ["r", "new"]})["prediction"].to_pylist()
    assert new == [pytest.approx(fit[0].params[[0, 3]].sum()), None]


def test_frequency_weights_are_repeated_rows():
    frame = made_up(7).eval("w = w // 1 + 1")
    fit = pooled(frame, weights="w", weight_kind="frequency")
    repeated = pooled(frame.loc[frame.index.repeat(frame.w)])
    assert_same(fit, repeated)
    assert_allclose(*(column(one.statistics(), "log_lik") for one in (fit, repeated)))


def test_each_target_is_pooled_alone():
    frame = made_up(8).assign(z=lambda rows: (rows.y * rows.a).where(rows.index % 7 > 0))
    both, alone = pooled(frame, "y + z ~ a + b"), pooled(frame, "z ~ a + b")
    assert_same(both[2, "z"], alone[2])
    assert_allclose(*(column(one.population(), "spread") for one in (both[2, "z"], alone)))
    assert_allclose(both.population_covariance()[1], alone.population_covariance(), rtol=1e-7)
    new = {"g": [99, 1], "a": [1, 2], "b": [3, 4]}
    assert_allclose(
        column(both.predict(new, "prediction"), "z_upper"),
        column(alone.predict(new, "prediction"), "upper"),
    )


def test_it_needs_no_rows_and_can_be_saved(tmp_path):
    frame = made_up(9)
    fastols.ols(frame[::2], FORMULA, by="g").update(frame[1::2]).save(tmp_path / "fit.parquet")
    fit = fastols.load(tmp_path / "fit.parquet").pool()
    assert_same(fit, pooled(frame))
    fit.save(tmp_path / "pooled.parquet")
    new = frame.eval("g = g + 5")
    for copy in (fastols.load(tmp_path / "pooled.parquet"), pickle.loads(pickle.dumps(fit))):
        assert copy.population() == fit.population()
        assert copy.predict(new, "prediction") == fit.predict(new, "prediction")
        assert copy.summary() == fit.summary()


def test_threads_change_no_bit():
    frame = made_up(10, 20_000, 4)
    one, two = (pooled(frame, threads=threads) for threads in (1, 2))
    assert_array_equal(one.params, two.params)
    assert_allclose(column(one.population(), "spread"), [1, 0.7, 0.4], rtol=0.05)


def test_a_new_key_needs_transforms_that_all_groups_share():
    frame, new = made_up(11, 30), {"g": [99], "a": [1.0]}
    assert pooled(frame, "y ~ center(a)").predict(new)["prediction"].null_count == 1
    assert pooled(frame, "y ~ center(a, pooled=True)").predict(new)["prediction"].null_count == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda rows: fastols.ols(rows, FORMULA).pool(), "by="),
        (lambda rows: pooled(rows[rows.g < 3]), "more groups than terms"),
        (lambda rows: pooled(rows, cov="HC1"), "robust"),
        (lambda rows: pooled(rows, terms="aa"), "Did you mean 'a'"),
        (lambda rows: pooled(rows, terms=[]), "names no term"),
        (lambda rows: pooled(rows.assign(y=np.nan)), "No group has usable rows"),
        (lambda rows: pooled(rows.eval("y = g * a + b")), "exactly"),
        (lambda rows: pooled(rows.groupby("g").head(1), "y ~ 1"), "cannot tell"),
        (lambda rows: pooled(rows.eval("a = g % 2"), terms=["Intercept", "a"]), "cannot tell"),
        (
            lambda _: pooled(made_up(1, 40, 2).eval("y = g * (1 + a)"), "y ~ a"),
            "too few rows to tell",
        ),
        (lambda rows: fastols.best_subset(rows, FORMULA, by="g").best().pool(), "search"),
        (lambda rows: pooled(rows).update(rows), "pool it again"),
    ],
)
def test_what_cannot_be_pooled_is_refused(make, message):
    with pytest.raises(fastols.ArgumentError, match=message):
        make(made_up(12))


def test_an_infinity_in_a_group_below_min_rows_spoils_no_other():
    frame = made_up(0)
    bad = pd.DataFrame({"g": 99, "a": [1, np.inf], "b": 1.0, "y": 1.0})
    fit = fastols.ols(pd.concat([frame, bad]), FORMULA, by="g", min_rows=3).pool()
    assert fit.statistics()["status"][-1].as_py() == "non_finite"
    assert_allclose(fit.params[:-1], fastols.ols(frame, FORMULA, by="g").pool().params)
