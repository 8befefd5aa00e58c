"""Compiles every kernel, by running each kind of job once on made-up rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

import fastols


def steps() -> dict[str, Callable[[], object]]:
    """Give named calls that together use every kernel."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(6000, 12)), rng.normal(size=(6000, 130))
    rows: Any = {"x": x[:, :4], "y": y[:, 0], "by": rng.integers(0, 20, len(x))}
    one: Any = {"x": x, "y": y[:, 0]}
    copies: Any = {"x": x[:, :2].round(), "y": y[:, 0]}

    def analyse() -> object:
        fit = fastols.ols(**rows)
        return (
            fit.diagnostics(),
            fit.checks(),
            fit.coefficients(),
            fit.statistics(),
            fit.anova(),
            fit.score(**rows),
        )

    def roll() -> object:
        fit = fastols.rolling(**rows, window=None, half_life=50)
        return fit.diagnostics(), fit.statistics(), fit.latest()

    def scan() -> object:
        import pyarrow as pa

        names = [f"y{at}" for at in range(y.shape[1])]
        return fastols.scan(pa.table([*y.T, x[:, 0]], [*names, "x"]), y="x", x=names)

    def many_groups() -> object:
        import pyarrow as pa

        numbers, columns = (
            np.arange(2**18),
            dict(zip("xy", rng.normal(size=(2, 2**18)), strict=True)),
        )
        texts = pa.array(numbers * 7919 % 2**15).cast(pa.string())
        keys = [numbers // 16, (numbers // 16).astype(np.int32), texts, texts.cast("string_view")]
        keys += [in_runs := texts.take(numbers // 16), in_runs.cast("large_string")]
        fits = [fastols.ols({**columns, "key": key}, "y ~ x", by="key") for key in keys]
        data = {**columns, "key": keys[0], "firm": numbers % 4}
        clustered = fastols.ols(data, "y ~ x", by="key", cluster="firm")
        return fits, clustered, fastols.ols(x=x, y=np.tile(y, 20)).pvalues

    def absorb() -> object:
        import pyarrow as pa
        from pyarrow import dataset

        # Threads share the solve only for many links. A level with one row is a singleton.
        levels = dict(zip("abc", rng.integers(0, [[10**5], [99], [9]], (3, 400_000)), strict=True))
        panel = dict(zip("xy", rng.normal(size=(2, 400_000)), strict=True)) | levels
        stored = dataset.dataset(pa.table(panel))  # whose cells are merged, as those of files are
        return fastols.ols(stored, "y ~ x | a + b", cluster="c")

    return {
        "least squares": lambda: (
            fastols.ols(x=x[:99], y=x[:99, 0] + 1e-9 * y[:99, 0]),
            fastols.ols(x=x[:, :2], y=x[:, 0] + x[:, 1]),  # a perfect fit is checked
            fastols.ols(**rows),
        ),
        "many groups": many_groups,
        "analysis": analyse,
        "robust errors": lambda: [
            fastols.ols(**one, cov="HC3").test("x0"),
            fastols.ols(
                x=np.tile(x, (9, 1)),
                y=np.tile(y[:, 0], 9),
                cov="cluster",
                cluster=np.arange(54_000) % 9,
            ),
            fastols.ols(**one, cov="HAC", lags=2),
        ],
        "selection": lambda: [
            fastols.best_subset(**one).best("cv"),
            fastols.all_subsets(**one).inclusion(),
            fastols.best_subset(x=y[:, 1:33], y=y[:, 0]),
            fastols.stepwise(**one, direction="mixed").best(),
            fastols.stepwise(**one, direction="backward"),
            fastols.lasso(**one, alpha="cv"),
            fastols.ridge(x=x[:, [0, 1, 1]], y=y[:, 0], alpha=1.0).predict(x=x[:, :3]),
        ],
        "reweighting": lambda: [
            fastols.glm(x=x, y=y[:, 0] > 0).diagnostics(),
            fastols.huber(x=np.tile(x, (9, 1)), y=np.tile(y[:, 0], 9)),
        ],
        "absorbed effects": absorb,
        "quantiles": lambda: fastols.quantile(**rows).bse,
        "many dummies": lambda: fastols.ols(
            {"k": np.arange(30_000) % 200, "x": 1e4 + np.tile(x[:, 0], 5), "y": y[:, :5].ravel()},
            "y ~ C(k) + x + I(x^2)",
        ),
        "rolling windows": roll,
        "scans": scan,
        "pooling": lambda: fastols.ols(**rows).pool(),
        "neighbours": lambda: [
            fastols.knn(**one, k="cv").neighbors(x=x[:999]),
            fastols.knn(**copies).neighbors(x=copies["x"]),
        ],
    }
