"""Rows that have faded are no noisier for it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastols

N_GROUPS, N_NIGHTS, DECAY = 1500, 40, 0.8


def night(seed, weighted=False):
    rng, n = np.random.default_rng(seed), 2 * N_GROUPS
    frame = pd.DataFrame({"g": np.arange(n) // 2, "x": rng.normal(size=n)})
    frame["w"] = rng.uniform(20, 90, n) if weighted else 1.0
    slopes = np.random.default_rng(0).normal(size=(2, N_GROUPS))[:, frame.g]
    return frame.assign(y=slopes[0] + slopes[1] * frame.x + rng.normal(size=n) / np.sqrt(frame.w))


def coverage(model, frame):
    table = model.predict(frame, "prediction").to_pandas()
    return frame.y.between(table.lower, table.upper).mean()


@pytest.mark.parametrize("weighted", [False, True])
def test_prediction_intervals_cover_new_rows(weighted, tmp_path):
    fit = fastols.ols(night(1, weighted), "y ~ x", by="g", weights="w" if weighted else None)
    for seed in range(2, N_NIGHTS):
        if seed == N_NIGHTS - 2:
            fit.save(tmp_path / "model.parquet")
            fit = fastols.load(tmp_path / "model.parquet")
        fit = fit.update(night(seed, weighted), decay=DECAY)
    new, pooled = night(99, weighted), fit.pool()
    assert coverage(fit, new) == pytest.approx(0.95, abs=0.015)
    assert coverage(pooled, new) == pytest.approx(0.95, abs=0.015)
    assert pooled.statistics()["rse"][0].as_py() == pytest.approx(1, 0.02)
    assert pooled.statistics()["n"].equals(fit.statistics()["n"])
    assert_allclose(fit.predict(new, "prediction")[0], fit.predict(new)[0], atol=1e-12)
    assert fit[0].predict(new[:2], "prediction").equals(fit.predict(new[:2], "prediction"))
    assert "should be about 2.18 times as large" in fit.summary(checks=False)


def test_merged_fits_keep_their_fading():
    first, second, third = (night(seed).assign(g=0)[:20] for seed in range(1, 4))
    faded = fastols.ols(first, "y ~ x").update(second, decay=0.1)
    merged = fastols.merge([fastols.ols(third, "y ~ x"), faded]).predict(first, "prediction")
    frame, shares = pd.concat([first, second, third]), np.repeat([0.1, 1, 1], 20)
    weights = shares * shares.sum() / (shares**2).sum()
    x, new = (np.vander(part.x, 2) for part in (frame, first))
    inverse = np.linalg.inv(x.T * weights @ x)
    residuals = frame.y - x @ inverse @ (x.T * weights) @ frame.y
    variance = weights @ residuals**2 / (weights.sum() - 2)
    assert_allclose(merged["std_error"], np.sqrt(variance * (1 + (new @ inverse * new).sum(1))))


def test_a_faded_window_that_is_short_of_rows_predicts_nothing():
    frame = night(1)[:20]
    latest = fastols.rolling(frame, "y ~ x", half_life=9, min_rows=30).latest()
    assert latest.predict(frame, "prediction")["prediction"].null_count == 20
