"""A subset is a model in its own right."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastols
from tests.naive import subsets as naive
from tests.samples import mixed, only_row

SEARCHES = [fastols.best_subset, fastols.all_subsets, fastols.stepwise]


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("is_saved", [False, True])
def test_a_term_that_a_group_did_not_choose_cannot_spoil_it(is_saved, is_sorted, tmp_path):
    rng = np.random.default_rng(0)
    g, (a, b, noise) = np.arange(600) % 3, rng.normal(size=(3, 600))
    f = rng.choice(list("pqr"), 600)
    effects = np.array([a, np.exp(b), f == "q"])
    frame = pd.DataFrame({"g": g, "a": a, "b": b, "f": f, "y": np.choose(g, effects) + noise / 50})
    frame["v"] = np.choose((g + 1) % 3, effects) + noise / 50
    fit = fastols.best_subset(frame, "y + v ~ a + exp(b) + f", by="g").best(size=1)
    if is_saved:
        fit.save(tmp_path / "model.parquet")
        fit = fastols.load(tmp_path / "model.parquet")
    new = frame.assign(
        a=frame["a"].mask(rng.random(600) < 0.3),
        b=frame["b"].mask(rng.random(600) < 0.3, np.inf),
        f=frame["f"].mask(rng.random(600) < 0.2, "new").mask(rng.random(600) < 0.2),
    )
    new = new.sort_values("g") if is_sorted else new
    table = fit.predict(new, "prediction").to_pandas()
    for group in range(3):
        for shift, target in enumerate("yv"):
            term = ["a", "exp(b)", "f"][(group + shift) % 3]
            alone = fastols.ols(frame[g == group], f"{target} ~ {term}")
            expected = alone.predict(new[new.g == group], "prediction").to_pandas()
            assert_allclose(table[f"{target}_upper"][new.g.to_numpy() == group], expected["upper"])


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(
    ("intercept", "terms", "hierarchy"),
    [
        ("0", "a + b + x", True),
        ("0", "a * b", True),
        ("1", "a * x + b", False),
        ("1", "x:a + x:b", True),
    ],
)
def test_each_subset_equals_a_fit_of_its_terms(search, intercept, terms, hierarchy):
    frame = mixed(200)
    found = search(frame, f"y ~ {intercept} + {terms}", hierarchy=hierarchy, min_size=1)
    for row in found.models().to_pylist():
        fresh = fastols.ols(frame, f"y ~ {intercept} + {' + '.join(row['terms'])}")
        for name in ("rss", "bic"):
            assert row[name] == pytest.approx(only_row(fresh.statistics())[name], rel=1e-9)


def test_the_best_is_coded_as_a_fresh_fit(tmp_path):
    frame = mixed(200)
    frame["f"] = "k" + frame["k"].astype(str)
    frame["y"] = 5.0 * frame["k"] + 2 * (frame["g"] == 1) + frame["w"] / 10
    found = fastols.best_subset(frame, "y ~ 0 + a + f + C(g)")
    for size, terms in ((1, "f"), (2, "f + C(g)"), (3, "a + f + C(g)")):
        found.best(size=size).save(tmp_path / "model.parquet")
        best, fresh = (
            fastols.load(tmp_path / "model.parquet"),
            fastols.ols(frame, f"y ~ 0 + {terms}"),
        )
        assert best.terms == fresh.terms
        assert_allclose(best.params, fresh.params)


@pytest.mark.parametrize(
    "terms", ["0 + a + C(k) + C(g) + offset(z)", "a * C(g) + x:a", "0 + a + C(k) + C(g) + scale(x)"]
)
def test_a_subset_with_its_own_coding_equals_a_fresh_fit(terms, tmp_path):
    frame = mixed(400).assign(half=np.arange(400) % 2)
    frame["y"] += 40.0 * frame["k"] + 90 * (frame["g"] == 1) * (frame["a"] == frame["a"][0])
    options = {"by": "half", "weights": "w"}
    found = fastols.best_subset(frame, f"y ~ {terms}", hierarchy=False, min_size=1, **options)[1]
    for row in found.models().to_pylist():
        found.best(size=row["size"]).save(tmp_path / "model.parquet")
        fixed = [part for part in ("0", "offset(z)") if part in terms]
        fresh = fastols.ols(frame, f"y ~ {' + '.join(fixed + row['terms'])}", **options)[1]
        best, rows = fastols.load(tmp_path / "model.parquet"), frame[frame.half == 1]
        assert best.terms == fresh.terms
        assert_allclose([best.params, best.bse], [fresh.params, fresh.bse], rtol=1e-8)
        assert_allclose(best.predict(rows)["prediction"], fresh.predict(rows)["prediction"])


@pytest.mark.parametrize("flaw", ["none", "close", "duplicate", "sum"])
def test_each_backward_step_drops_the_weakest_term(flaw):
    rng = np.random.default_rng(0)
    x, codes = rng.normal(size=(20, 150)) + rng.normal(size=150), rng.integers(0, 4, 150)
    x[5] = {"close": x[2] + 1e-7 * x[5], "duplicate": x[2], "sum": x[1] + x[9]}.get(flaw, x[5])
    blocks = {f"x{index}": column for index, column in enumerate(x)}
    y = rng.normal(size=20) @ x / 3 + codes / 2 + rng.normal(size=150)
    table = fastols.stepwise(
        {**blocks, "f": codes.astype(str).astype(object) + "a", "y": y},
        "y ~ .",
        direction="backward",
    ).models()
    blocks["f"] = np.eye(4)[codes][:, 1:]

    def bic(names):
        return naive.criterion("bic", *naive.fit([blocks[name] for name in names], y), 150)

    subsets = table["terms"].to_pylist()
    for smaller, larger, rss in zip(subsets, subsets[1:], table["rss"].to_pylist(), strict=False):
        assert rss == pytest.approx(naive.fit([blocks[name] for name in smaller], y)[0], rel=1e-8)
        best = min(bic(set(larger) - {name}) for name in larger)
        assert bic(smaller) == pytest.approx(best, abs=1e-5)


@pytest.mark.parametrize("edit", ["y", "x", "g", "order", "fold"])
def test_edited_arrays_are_refused(edit):
    frame = mixed(200)
    data = {name: frame[name].to_numpy(copy=True) for name in ("g", "x", "z", "y", "k")}
    found, model = (fit(data, "y ~ x + z", by="g") for fit in (fastols.stepwise, fastols.knn))
    calls = [lambda: found.cross_validate("k"), lambda: model.cross_validate(3, "k")]
    assert all(call().equals(call()) for call in calls)
    if edit == "order":
        data["y"][:] = data["y"][::-1].copy()
    else:
        data["k" if edit == "fold" else edit][7] += 7
    for call in [*calls, lambda: found.best("cv", folds="k" if edit == "fold" else 4)]:
        with pytest.raises(fastols.DataError, match="has changed"):
            call()


@pytest.mark.parametrize("search", SEARCHES[:2])
def test_absurd_counts_are_refused(search):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(60, 28)), rng.normal(size=60)
    with pytest.raises(fastols.ArgumentError, match="n_best"):
        search(x=x, y=y, n_best=10**30)
    found = search(x=x[:, :3], y=y, n_best=10**30)
    assert len(found.models()) == 8
    with pytest.raises(fastols.ArgumentError, match="limit is 100"):
        found.cross_validate(10**30)
