"""Updates and merges give the rank of one fit, and are safe to run again."""

import numpy as np
import pandas as pd
import pytest

import fastols
from tests.samples import assert_same_fit, mixed


def sparse_day(seed):
    """Give many groups that each lack some levels, and that often have a constant price."""
    rng = np.random.default_rng(seed)
    g = rng.integers(0, 60, 1500) + 5 * seed
    level = np.where(
        g < 12,
        rng.integers(0, 4, len(g)) + 2 - seed,
        2 + g % 2 + g % 3 * rng.integers(0, 2, len(g)) // 2,
    )
    price = np.where(g % 4, 3 + g / 9, rng.uniform(3, 9, len(g)))
    columns = {"g": g, "f": np.array(list("abcdef"))[level], "price": price, "k": g % 5 * 1000}
    return pd.DataFrame(columns).assign(x=rng.normal(1000, 1, len(g)), y=rng.normal(size=len(g)))


@pytest.mark.parametrize(
    "terms",
    [
        "f * x",
        "f * k",
        "C(f, Sum) * x",
        "0 + C(f, Sum) + f:x",
        "x + scale(price, pooled=True)",
        "x + poly(price, 3, pooled=True)",
        "center(x) * scale(price)",
        "poly(price, 3) + f * center(x)",
        "log(price) + center(log(price)) + I(center(x) ** 2) + x",
    ],
)
def test_the_rank_is_that_of_one_fit(terms, tmp_path):
    def fit(frame):
        return fastols.ols(frame, f"y ~ {terms}", by="g")

    days = [sparse_day(seed) for seed in range(3)]
    expected = fit(pd.concat(days))
    fit(days[0]).save(tmp_path / "model.parquet")
    updated = fastols.load(tmp_path / "model.parquet").update(days[1]).update(days[2])
    for joined in (updated, fastols.merge(map(fit, days))):
        assert joined.statistics()["rank"].equals(expected.statistics()["rank"])
        assert_same_fit(joined, expected, 1e-7)


@pytest.mark.parametrize("formula", ["y ~ x", "y + z ~ size * scale(x) + poly(w, 2)"])
@pytest.mark.parametrize("by", [None, ["g", "b"]])
def test_the_same_batch_is_refused_from_any_source(formula, by, tmp_path):
    first, second = mixed(seed=0), mixed(seed=1)
    second.to_csv(tmp_path / "day.csv", index=False)
    second.to_parquet(tmp_path / "day.parquet")
    fastols.ols(first, formula, by=by).update(second).save(tmp_path / "model.parquet")
    fit = fastols.load(tmp_path / "model.parquet")
    for batch in (first, second[::-1], tmp_path / "day.csv", tmp_path / "day.parquet"):
        with pytest.raises(fastols.ArgumentError, match=r"already holds.*allow_repeats"):
            fit.update(batch)
    with pytest.raises(fastols.ArgumentError, match="already holds"):
        fastols.merge([fit, fastols.ols(second, formula, by=by)])
    twice = fastols.ols(pd.concat([first, second, second]), formula, by=by)
    assert_same_fit(fit.update(second, allow_repeats=True), twice)
    for other in (
        second.assign(x=second.x + 1),
        second.assign(y=second.y[::-1].values),
        second[1:],
    ):
        assert sum(fit.update(other).statistics()["n"].to_pylist()) > sum(
            fit.statistics()["n"].to_pylist()
        )


def test_a_file_of_the_lake_that_was_fitted_is_refused(tmp_path):
    for seed in range(2):
        mixed(seed=seed).to_parquet(tmp_path / f"{seed}.parquet")
    fit = fastols.ols(tmp_path, "y ~ x", filter="k < 3")
    with pytest.raises(fastols.ArgumentError, match="already holds"):
        fit.update(tmp_path / "1.parquet", filter="k < 3")
    assert_same_fit(fit.update(tmp_path, filter="k >= 3"), fastols.ols(tmp_path, "y ~ x"))


def test_an_update_must_say_whether_the_filter_still_holds(tmp_path):
    first, second = mixed(seed=0), mixed(seed=1)
    fit = fastols.ols(first, "y ~ x", filter="k > 1")
    later = fit.update(second, filter=False)
    assert_same_fit(later, fastols.ols(pd.concat([first[first.k > 1], second]), "y ~ x"))
    later.save(tmp_path / "model.parquet")
    merged = fastols.merge([fastols.ols(second, "y ~ x"), fit])
    for model in (fit, fastols.load(tmp_path / "model.parquet"), merged):
        with pytest.raises(fastols.ArgumentError, match=r"k > 1.*filter=False"):
            model.update(mixed(seed=2))
