"""Model files that version 0.3.0 wrote, one of each kind. They are never written again."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastols

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROW = np.arange(96)
X, Z, NOISE = np.sin(ROW), np.cos(ROW * 1.7), np.sin(ROW**2)
ROWS = {
    "g": ROW % 4,
    "firm": ROW // 12,
    "kind": np.array(["a", "b", "c"])[ROW % 3],
    "day": np.datetime64("2024-01-01") + ROW // 4,
    "x": X,
    "z": Z,
    "price": Z + NOISE / 2 + np.cos(ROW * 0.3),
    "y": 9 + ROW % 4 * (1 + X) + Z + NOISE,
}
MODELS = {
    "linear": lambda: fastols.ols(
        ROWS, "y ~ center(x) + bs(z, df=4) + lag(x) + kind", by="g", order_by="day", cov="HAC"
    ),
    "penalised": lambda: fastols.lasso(ROWS, "y ~ x + z + kind", alpha=0.05, by="g"),
    "knn": lambda: fastols.knn(ROWS, "y ~ x + z", k=3, by="g"),
    "instrumented": lambda: fastols.ols(ROWS, "y ~ x + [price ~ z]", cov="HC1"),
    "absorbed": lambda: fastols.ols(ROWS, "y ~ x | firm + kind", cluster="firm"),
    "absorbed_instrumented": lambda: fastols.ols(ROWS, "y ~ [price ~ z] | firm"),
    "glm": lambda: fastols.glm(ROWS, "y ~ x + kind", family="gamma", by="g"),
    "huber": lambda: fastols.huber(ROWS, "y ~ x + day"),
    "quantile": lambda: fastols.quantile(ROWS, "y ~ x", q=[0.3, 0.7], by="g"),
    "pooled": lambda: fastols.ols(ROWS, "y ~ x + z", by="g").pool(["Intercept", "x"]),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_file_equals_a_fresh_fit(kind):
    loaded, fresh = fastols.load(FIXTURES / f"{kind}-v2.parquet"), MODELS[kind]()
    assert type(loaded) is type(fresh)
    assert loaded.keys == fresh.keys
    assert_allclose(loaded.predict(ROWS).columns, fresh.predict(ROWS).columns, rtol=1e-7)
    if hasattr(fresh, "bse"):
        assert_allclose(loaded.bse, fresh.bse, rtol=1e-6)
