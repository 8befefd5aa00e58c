"""Arrays that were edited after a fit never change its results silently."""

import numpy as np
import pandas as pd
import pytest

import fastols


def columns(n_rows):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, n_rows))
    g, t = np.arange(n_rows) // (n_rows // 2), np.arange(n_rows)
    day = (t * 86_400).astype("datetime64[s]")
    return {"x": x, "y": y, "g": g, "t": t, "day": day, "w": rng.uniform(1, 2, n_rows)}


def assert_refused(fit):
    for method in (fit.diagnostics, fit.checks):
        with pytest.raises(fastols.DataError, match="has changed since the fit"):
            method()


@pytest.mark.parametrize("wrap", [dict, lambda data: pd.DataFrame(data, copy=False)])
@pytest.mark.parametrize(
    ("order_by", "swapped"),
    [("t", "xyw"), ("t", "t"), ("day", ["day"]), ("t", "w"), ("t", "y"), ("t", "xywg")],
)
def test_any_swap_in_a_small_input_is_noticed(order_by, swapped, wrap):
    data = columns(500)
    fit = fastols.ols(wrap(data), "y ~ x", by="g", weights="w", order_by=order_by)
    before = fit.checks()
    for _ in range(2):
        for name in swapped:
            data[name][[3, 8]] = data[name][[8, 3]]
        if _ == 0:
            assert_refused(fit)
            assert_refused(fit[0])
    assert fit.checks().equals(before)


@pytest.mark.parametrize("cov", ["classical", "HC1"])
@pytest.mark.parametrize("n_rows", [20, 200_000])
def test_shuffling_bare_arrays_is_noticed(n_rows, cov):
    rows = np.random.default_rng(0).normal(size=(n_rows, 3))
    fit = fastols.ols(x=rows[:, :2], y=rows[:, 2], cov=cov)
    rows[:] = rows[::-1]
    assert_refused(fit)
