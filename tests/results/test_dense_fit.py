"""Dense estimates that hold a least-squares fit must behave as that fit does."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
from scipy import special, stats

import fastols
from fastols.fitting.dense import DenseEstimates, aliasing_of
from fastols.results.dense_fit import DenseFit


class Plain(DenseFit, kind="plain, for tests"):
    _REFUSALS = {"update": "It cannot be updated."}  # noqa: RUF012

    def _noise(self):
        return self._statistics["_rse"]


def _logistic(linear):
    mean = special.expit(linear)
    return mean, mean * (1 - mean)


class Linked(DenseFit, kind="linked, for tests"):
    def _inverse_link(self):
        return _logistic


def rows(seed, n=240):
    rng = np.random.default_rng(seed)
    data = {"g": rng.integers(0, 4, n), "f": rng.choice(list("abc"), n), "w": rng.uniform(1, 3, n)}
    data |= {name: rng.normal(size=n) for name in ("a", "b", "o", "y", "z")}
    data["f"][(data["g"] == 1) & (data["f"] == "c")] = "b"  # a level is missing
    data["f"][(data["g"] == 2) & (data["f"] == "a")] = "b"  # the baseline is
    data["b"][data["g"] == 3] = 2 * data["a"][data["g"] == 3] + 1
    return data


def as_dense(fit, kind=Plain, df=None):
    """Restate a fit about the means of its columns."""
    job, models, labels = fit._analysis
    estimates, n_terms = models.solution.estimates.copy(), len(fit.terms)
    whitener = models.whitener(models.packed_whiteners(slice(None)), slice(None))
    root = (whitener.inverse * (whitener.scale * models.rse[:, None])[:, :, None])[:, -n_terms:]
    shift = None
    if job.design.intercept:
        shift = np.pad(models.unit_factors.means[:, :-1], ((0, 0), (1, 0)))
        estimates[:, 0] += np.nansum(shift * estimates, axis=1)
        root[:, 0] += np.einsum("mt,mtj->mj", shift, root)
    dense = DenseEstimates(
        estimates,
        models.status,
        models.df_resid if df is None else np.full(len(labels), df),
        lambda: root @ root.transpose(0, 2, 1),
        1,
        shift,
        aliasing_of(models),
    )
    return kind(job, labels, dense, {"n": models.n, "r2": models.r2, "_rse": models.rse})


def assert_same(first, second):
    assert first.schema == second.schema
    for name in first.column_names:
        if pa.types.is_floating(first[name].type):
            np.testing.assert_allclose(first[name], second[name], 1e-8, 1e-11, err_msg=name)
        else:
            assert first[name] == second[name], name


@pytest.mark.parametrize(
    "formula", ["y ~ a + b + f", "y + z ~ a + b + f + offset(o)", "y ~ 0 + a + b + f"]
)
def test_dense_estimates_follow_least_squares_through_aliasing(formula, tmp_path):
    fit = fastols.ols(rows(0), formula, by="g", weights="w")
    new = rows(1)
    new["g"], new["a"][:3] = np.roll(new["g"], 1) + (np.arange(240) == 5) * 9, [np.nan, np.inf, 0]
    new["b"][100:] = 2 * new["a"][100:] + 1
    as_dense(fit).save(tmp_path / "model.parquet")
    loaded = fastols.load(tmp_path / "model.parquet", kind=Plain)
    level = fit.terms[-1]
    for dense in (as_dense(fit), loaded, pickle.loads(pickle.dumps(as_dense(fit)))):
        assert_same(dense.coefficients(), fit.coefficients())
        np.testing.assert_allclose(dense.covariance(), fit.covariance(), 1e-8, 1e-12)
        for hypothesis in ("f", "b", ["a", "f"], "a = b", f"{level} = 1", fit.terms[0]):
            assert_same(dense.test(hypothesis), fit.test(hypothesis))
        contrasts = ["a - 1", "a + 2 * b", f"{level} - {fit.terms[-2]}", f"{fit.terms[0]} + a"]
        assert_same(dense.contrast(contrasts), fit.contrast(contrasts))
        for interval in (None, "confidence", "prediction"):
            assert_same(
                dense.predict(new, interval, keep="g"), fit.predict(new, interval, keep="g")
            )
        assert_same(dense[2].predict(new), fit[2].predict(new))
        assert dense.statistics().column_names == ["g", "target", "status", "n", "r2"]
        assert "rank_deficient" in dense.summary()
        assert "r2 " in dense[0, "y"].summary()


def test_infinite_degrees_of_freedom_are_the_normal_distribution():
    dense = as_dense(fastols.ols(rows(2), "y ~ a + o"), df=np.inf)
    np.testing.assert_allclose(dense.pvalues, 2 * stats.norm.sf(abs(dense.tvalues)), 1e-12)
    high = dense.coefficients()["conf_high"].to_numpy()
    np.testing.assert_allclose(high, dense.params + stats.norm.ppf(0.975) * dense.bse, 1e-12)
    (row,) = dense.test(["a", "o"]).to_pylist()
    assert row["df_den"] is None
    assert row["p_value"] == pytest.approx(stats.chi2.sf(2 * row["f"], 2), 1e-12)


def test_a_link_carries_the_limits_over():
    fit, new = fastols.ols(rows(3), "y ~ a + offset(o)"), rows(4)
    linked = as_dense(fit, Linked)
    linear, means = fit.predict(new, "confidence"), linked.predict(new, "confidence")
    for name in ("prediction", "lower", "upper"):
        np.testing.assert_allclose(means[name], special.expit(linear[name]), 1e-10)
    slopes = _logistic(linear["prediction"].to_numpy())[1]
    np.testing.assert_allclose(means["std_error"], slopes * linear["std_error"], 1e-10)
    with pytest.raises(fastols.ArgumentError, match="no interval for a new"):
        linked.predict(new, "prediction")


def test_a_setting_can_be_the_last_key(tmp_path):
    fit, new = fastols.ols(rows(5), "y + z ~ scale(a)", by="g"), rows(6)
    job, dense, labels = as_dense(fit)._analysis
    dense = dense.select(np.repeat(np.arange(8).reshape(4, 2), 2, axis=0).ravel())
    dense.estimates[:, 0] += np.tile([0, 0, 1, 1], 4)
    made = Plain(job, labels.with_variants("q", pa.array([0.25, 0.5])), dense, {})
    made.save(tmp_path / "model.parquet")
    expected = fit.predict(new)["z_prediction"].to_numpy()
    for model in (made, fastols.load(tmp_path / "model.parquet")):
        assert list(model)[:3] == [(0, 0.25, "y"), (0, 0.25, "z"), (0, 0.5, "y")]
        np.testing.assert_allclose(model.predict(new)["z_q0.5_prediction"], expected + 1)
        of_group = fit[1, "z"].predict(new)["prediction"].to_numpy()
        np.testing.assert_allclose(model[1].predict(new)["z_q0.25_prediction"], of_group)
        model[1, 0.5, "z"].save(tmp_path / "one.parquet")
        one = fastols.load(tmp_path / "one.parquet")
        np.testing.assert_allclose(one.predict(new)["prediction"], of_group + 1)


def test_a_lazy_covariance_waits_until_it_is_needed():
    dense, calls = as_dense(fastols.ols(rows(7), "y ~ a", by="g")), []
    compute = dense._models.matrices
    dense._models.matrices = lambda: calls.append(1) or compute()
    dense.params, dense.coefficients(wide=True), dense.predict(rows(8)), dense[1].params
    assert not calls
    dense[1].bse, dense.bse, dense.test("a")
    assert calls == [1]


def test_what_a_result_lacks_is_refused_with_the_reason(tmp_path):
    dense = as_dense(fastols.ols(rows(9), "y ~ a"))
    with pytest.raises(fastols.ArgumentError, match="cannot be updated"):
        dense.update(rows(9))
    assert not hasattr(dense, "nonsense")
    dense.save(tmp_path / "model.parquet")
    with pytest.raises(fastols.ArgumentError, match="holds a Plain, not a Fit"):
        fastols.load(tmp_path / "model.parquet", kind=fastols.Fit)
