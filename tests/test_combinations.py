"""Where two features meet."""

import numpy as np
import pandas as pd
import pyarrow.fs
import pyarrow.parquet as pq
import pytest

import fastols
from fastols.errors import ArgumentError, ColumnError


def panel():
    """Three groups, each with 40 months, in no order."""
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 120))
    months = np.tile(pd.date_range("2020-01-01", periods=40, freq="MS"), 3)
    g = np.arange(3).repeat(40)
    columns = {"g": g, "t": months, "x": x, "y": g + x + noise, "w": rng.integers(0, 5, 120)}
    return pd.DataFrame(columns).sample(frac=1, random_state=0, ignore_index=True)


@pytest.mark.parametrize("by", [None, "g"])
@pytest.mark.parametrize(
    "term",
    [
        "center(x)",
        "scale(x, pooled=True)",
        "poly(x, 3)",
        "winsor(x, 0.13)",
        "rank(x)",
        "bs(x, df=5)",
        "cr(x, df=4, constraints='center')",
    ],
)
def test_transforms_learn_from_frequency_weights_as_from_repeated_rows(term, by, tmp_path):
    rows, formula = panel(), f"y ~ {term}"
    repeated = fastols.ols(rows.loc[rows.index.repeat(rows.w)], formula, by=by)
    counted = fastols.ols(rows, formula, by=by, weights="w", weight_kind="frequency")
    counted.save(tmp_path / "model.parquet")
    np.testing.assert_allclose(counted.params, repeated.params, rtol=1e-9)
    np.testing.assert_allclose(counted.bse, repeated.bse, rtol=1e-9)
    np.testing.assert_allclose(
        fastols.load(tmp_path / "model.parquet").predict(rows)[0], repeated.predict(rows)[0]
    )


def test_an_update_counts_frequency_weights_in_its_transforms():
    rows, options = panel(), {"by": "g", "weights": "w", "weight_kind": "frequency"}
    updated = fastols.ols(rows[:60], "y ~ poly(x, 2)", **options).update(rows[60:])
    whole = fastols.ols(rows.loc[rows.index.repeat(rows.w)], "y ~ poly(x, 2)", by="g")
    np.testing.assert_allclose(updated.params, whole.params, rtol=1e-9)


def test_large_counts_are_not_repeated_except_for_ranks():
    rows, options = panel().assign(w=10**10), {"weights": "w", "weight_kind": "frequency"}
    assert np.isfinite(fastols.ols(rows, "y ~ bs(x, df=5)", **options).params).all()
    with pytest.raises(ColumnError, match="Add the ranks"):
        fastols.ols(rows, "y ~ rank(x)", **options)
    with pytest.raises(ColumnError, match="too many to put in order"):
        fastols.ols(rows.assign(w=1e18), "y ~ winsor(x, 0.1)", **options)


@pytest.mark.parametrize("target", ["y", "diff(y)"])
def test_a_window_taken_from_a_rolling_fit_finds_the_lags_of_new_rows(target, tmp_path):
    rows = panel()
    fit = fastols.rolling(rows, f"{target} ~ lag(x)", by="g", order_by="t", window=12)
    fit.latest().save(tmp_path / "model.parquet")
    new = rows[rows.g == 1].sort_values("t")
    intercept, slope = fit.latest()[1].params
    expected = intercept + slope * new.x.shift()
    errors = expected - (new.y if target == "y" else new.y.diff())
    loaded = fastols.load(tmp_path / "model.parquet")
    for model in fit.latest(), fit.latest()[1], loaded, fit[int(new.index[-1])]:
        np.testing.assert_allclose(model.predict(new)[0].to_numpy(), expected)
        assert model.score(new)["bias"].drop_null().to_pylist() == pytest.approx([errors.mean()])
    with pytest.raises(ArgumentError, match="cannot find their lags"):
        fit.take([0, 1]).predict(new.assign(row=0))


def test_estimates_that_are_not_separate_draws_are_not_averaged():
    rows = panel()
    with pytest.raises(ArgumentError, match="population"):
        fastols.ols(rows, "y ~ x", by="g").pool("Intercept").average()
    with pytest.raises(ArgumentError, match="share rows"):
        fastols.rolling(rows, "y ~ x", by="g", order_by="t", window=12).average()


def test_a_pooled_model_keeps_a_group():
    with pytest.raises(ArgumentError, match="at least one group"):
        fastols.ols(panel(), "y ~ x", by="g").pool("Intercept").take([])


@pytest.mark.parametrize("estimator", ["huber", "quantile"])
def test_other_losses_refuse_to_pool_and_write_to_a_file_system(estimator, tmp_path):
    fit = getattr(fastols, estimator)(panel(), "y ~ x", by="g")
    with pytest.raises(ArgumentError, match="least-squares"):
        fit.pool()
    folder = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    fit.diagnostics(output="rows.parquet", filesystem=folder)
    assert pq.read_table(tmp_path / "rows.parquet").equals(fit.diagnostics())
