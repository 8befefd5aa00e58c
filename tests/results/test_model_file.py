"""Saved models, updates and merges."""

import datetime
import hashlib
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import fastols
from tests.samples import B_PARAMS, B_X, B_Y, assert_same_fit, mixed

FIXTURES = Path(__file__).parents[1] / "fixtures"
FRAME, NEW = mixed(), mixed(seed=1)
RICH = "log(y) + w ~ poly(x, 2) + scale(z) * C(a, Sum) + size + I(b == 'u') + offset(k)"


@pytest.fixture
def reloaded(tmp_path):
    def through_a_file(model):
        model.save(tmp_path / "model.parquet")
        return fastols.load(tmp_path / "model.parquet")

    return through_a_file


@pytest.mark.parametrize(
    "make",
    [
        lambda: fastols.ols(FRAME, RICH, by=["g", "b"], weights="w"),
        lambda: fastols.ols(FRAME, RICH, by="g")[1, "w"],
        lambda: fastols.ols(FRAME, "y ~ 0 + x + C(k, levels=[4, 3, 2, 1])", by="size", cov="HC3"),
        lambda: fastols.ols(
            FRAME, "y ~ x", cov="cluster", cluster="firm", weights="k", weight_kind="frequency"
        ),
        lambda: fastols.ols(FRAME[:0], "y ~ x", by="a"),
        lambda: fastols.ols(x=FRAME[["x", "z"]], y=FRAME["y"]),
        lambda: fastols.best_subset(FRAME, "y ~ x + z + time + a + b", by="g").best(),
        lambda: fastols.rolling(FRAME, "y ~ x", by="g", window=20).latest(),
    ],
)
def test_a_loaded_fit_gives_the_same_tables(reloaded, make):
    fit = make()
    loaded = reloaded(fit)
    for method in ("coefficients", "statistics", "vif", "anova", "correlations"):
        assert getattr(loaded, method)().equals(getattr(fit, method)())
    assert loaded.predict(NEW, "prediction").equals(fit.predict(NEW, "prediction"))
    assert loaded.summary(checks=False) == fit.summary(checks=False)
    assert reloaded(loaded).coefficients().equals(fit.coefficients())
    with pytest.raises(fastols.DataError, match="a model file does not hold them"):
        loaded.diagnostics()


@pytest.mark.parametrize(
    "keys",
    [
        pa.array([1, None], pa.timestamp("s", "Asia/Tokyo")),
        pa.array([0, 86_400_000], pa.date64()),
        pa.array([1.5, np.nan], pa.float32()),
        pa.array(["b", "a"], pa.string_view()),
        pa.array([b"\xff", b""]),
        pa.array([{"a": 1}, {"a": 2}]),
        pa.array([None, None]),
        pa.array(["b", "a"]).dictionary_encode(),
    ],
    ids=lambda keys: str(keys.type),
)
@pytest.mark.parametrize("name", ["state", "row"])
def test_keys_of_any_type_and_name(reloaded, keys, name):
    table = pa.table({name: pa.concat_arrays([keys] * 2), "x": B_X, "y": B_Y})
    for model in (fastols.ols(table, "y ~ x", by=name), fastols.knn(table, "y ~ x", by=name, k=1)):
        loaded = reloaded(model)
        assert str(loaded.keys) == str(model.keys)
        assert loaded.predict(table).equals(model.predict(table))


def test_arrays_and_bundles(reloaded):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(5, 30, 3)), rng.normal(size=(5, 30))
    for fit in (fastols.ols(x=x, y=y), fastols.best_subset(x=x, y=y + 5 * x[:, :, 1]).best()):
        assert reloaded(fit).predict(x=x).equals(fit.predict(x=x))
    wide = pd.DataFrame(rng.normal(size=(40, 140))).rename(columns=str)
    half, whole = (fastols.ols(own, y=list(wide)[1:], x="0") for own in (wide[:20], wide))
    assert_same_fit(reloaded(half).update(wide[20:]), whole)
    assert_same_fit(half.update(wide[20:]), whole)


def test_neighbours_and_penalised_fits(reloaded):
    frame = FRAME.assign(
        t=pd.date_range("2024-01-01", periods=240, freq="7ms"), z=FRAME.z.where(FRAME.k > 1)
    )
    model = fastols.knn(
        frame, "y + z ~ x + a + t", by="g", weights="w", k="cv", scale=True, weighting="distance"
    )
    loaded, new = reloaded(model), frame.assign(x=NEW.x)
    assert loaded.statistics().equals(model.statistics())
    assert loaded.predict(new, spread=True).equals(model.predict(new, spread=True))
    assert loaded.neighbors(new).equals(model.neighbors(new))
    assert_allclose(loaded.cross_validate(folds=4)["mse"], model.cross_validate(folds=4)["mse"])
    lasso = fastols.lasso(FRAME, "y ~ x + z + a", by="g", alpha="cv")
    loaded = reloaded(lasso)
    for method in ("coefficients", "statistics", "path", "cross_validate"):
        assert getattr(loaded, method)().equals(getattr(lasso, method)())
    assert loaded.predict(NEW).equals(lasso.predict(NEW))


def test_files_of_version_1_still_open():
    """They hold B for the key 'a', with the level q adding 10, and B's rows for KNN."""
    fit = fastols.load(FIXTURES / "linear-v1.parquet")
    assert fit.terms == ["Intercept", "center(x)", "level[T.q]"]
    assert_allclose(fit["a"].params, [2.5, 0.8, 10])
    new = {"g": ["a"], "x": [5], "level": ["q"], "y": [14.5]}
    assert_allclose(fit.predict(new)["prediction"], [14.5])
    assert_allclose(fit.update(new).predict(new)["prediction"], [14.5])
    assert_allclose(
        fastols.load(FIXTURES / "robust-v1.parquet").bse, [1.177285, 0.317490], rtol=1e-5
    )
    assert_allclose(fastols.load(FIXTURES / "ridge-v1.parquet").params, [1.5, 0.4])
    assert fastols.load(FIXTURES / "knn-v1.parquet").predict({"x": [1.2, 3.9]})[0].to_pylist() == [
        2,
        3,
    ]


def rewritten(path, change):
    table = pq.read_table(path)
    description = json.loads(table.schema.metadata[b"fastols"])
    change(description)
    text = json.dumps(description).encode()
    metadata = {"fastols": text, "fastols.sha256": hashlib.sha256(text).hexdigest()}
    pq.write_table(table.replace_schema_metadata(metadata), path)
    return path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own: own.update(version=3, written_by="9.0"), "version 3.*Upgrade to fastols 9.0"),
        (lambda own: own.update(precision=[]), "damaged"),
        (lambda own: own["model"]["terms"].pop(), "damaged"),
        (lambda own: own["model"]["terms"][0][0][0].__setitem__(0, "load"), "not an operation"),
    ],
)
def test_a_newer_or_altered_file_is_refused(tmp_path, change, message):
    fastols.ols(FRAME, "y ~ log(x) + z").save(tmp_path / "model.parquet")
    with pytest.raises(fastols.DataError, match=message):
        fastols.load(rewritten(tmp_path / "model.parquet", change))


def test_damage_anywhere_is_refused_or_harmless(tmp_path):
    fit, path = fastols.ols(FRAME, "y ~ x + a", by="g"), tmp_path / "model.parquet"
    fit.save(path)
    whole, n_refused = path.read_bytes(), 0
    for place in range(0, len(whole), 7):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x14]) + whole[place + 1 :])
        try:
            loaded = fastols.load(path)
        except fastols.DataError:
            n_refused += 1
        else:
            assert loaded.coefficients().equals(fit.coefficients())
            assert loaded.statistics().equals(fit.statistics())
    assert n_refused > 100


def test_other_files_are_refused(tmp_path):
    pq.write_table(pa.table(FRAME), tmp_path / "data.parquet")
    (tmp_path / "cut.parquet").write_bytes((FIXTURES / "linear-v1.parquet").read_bytes()[:-9])
    for name, message in {
        "data": "not a model",
        "cut": "damaged",
        "absent": "no model file",
    }.items():
        with pytest.raises(fastols.DataError, match=message):
            fastols.load(tmp_path / f"{name}.parquet")
    with pytest.raises(fastols.DataError, match="one of the inputs"):
        fastols.ols(tmp_path / "data.parquet", "y ~ x").save(tmp_path / "data.parquet")


def days():
    """Give three days of rows. Later ones bring groups, a new baseline and other levels."""
    first, second, third = (mixed(200, seed) for seed in range(3))
    first = first[(first.a != "p") & (first["size"] != "lo") & (first.g < 2)]
    second = second.assign(x=second.x + 3, a=second.a.replace("r", "s"), k=second.k + 1)
    third.loc[::5, "y"] = None
    return first, second[(second.g > 0) | (second.a != "p")], third[third.g > 0]


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x + z",
        "y + z ~ x + a + size",
        "y ~ 0 + a + x:b",
        "y ~ C(a, Sum) * x + C(k)",
        "log(y) ~ a * b + offset(z)",
        "y ~ C(a, Treatment('q')) + poly(z, 2, raw=True)",
        "y ~ poly(x, 3) + scale(z) * a",
        "y ~ center(x) + I(center(x)**2) + center(x):z + z",
    ],
)
def test_updates_and_merges_equal_one_fit(reloaded, formula):
    def fit(frame):
        return fastols.ols(frame, formula, by="g", weights="w")

    first, second, third = days()
    expected = fit(pd.concat(days()))
    for joined in (
        reloaded(fit(first)).update(second).update(third),
        fastols.merge(map(fit, days())),
    ):
        assert joined.terms == expected.terms
        assert joined.keys.equals(expected.keys)
        assert_same_fit(joined, expected, 1e-8)
        assert_allclose(joined.predict(NEW)[0].to_numpy(), expected.predict(NEW)[0].to_numpy())


def test_an_update_may_be_tiny_or_empty():
    formula = "y ~ poly(x, 3) + C(a, Treatment('q'))"
    rows = FRAME[FRAME.a == "p"][:1]
    rows = pd.concat([rows, rows.assign(a="only where y is null", y=np.nan)])
    fit = fastols.ols(FRAME, formula)
    assert_same_fit(fit.update(rows), fastols.ols(pd.concat([FRAME, rows]), formula))
    assert_same_fit(fit.update(FRAME[:0]), fit)
    assert_same_fit(
        fastols.ols(FRAME[:0], "y ~ scale(x) + a", by="g").update(FRAME),
        fastols.ols(FRAME, "y ~ scale(x) + a", by="g"),
    )


def test_arrays_types_and_files(tmp_path):
    half = fastols.ols(x=B_X[:2], y=B_Y[:2])
    assert_allclose(half.update(x=B_X[2:], y=B_Y[2:]).params, B_PARAMS)
    for name, kind, rows in (("a", pa.int8(), slice(2)), ("b", pa.int64(), slice(2, 4))):
        data = {"g": pa.array([1, 1], kind), "x": B_X[rows], "y": B_Y[rows]}
        fastols.ols(data, "y ~ x", by="g").save(tmp_path / name)
    assert_allclose(fastols.merge([tmp_path / "a", tmp_path / "b"])[1].params, B_PARAMS)
    fastols.load(tmp_path / "a").update(data).save(tmp_path / "a")
    assert_allclose(fastols.load(tmp_path / "a")[1].params, B_PARAMS)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: fastols.ols(NEW, "y ~ z", by="g"), "different formulas.*y ~ x by 'g'.*y ~ z"),
        (lambda: fastols.ols(NEW, "y ~ x"), "different keys"),
        (lambda: fastols.ols(NEW, "y ~ x", by="g", weights="w"), "different weights"),
        (lambda: fastols.ols(NEW, "y ~ x", by="g", cov="HC1"), "every row's residual"),
        (lambda: fastols.ols(NEW.assign(x=NEW.a), "y ~ x", by="g"), "a factor in some rows"),
        (lambda: fastols.ols(NEW.assign(g=datetime.date.min), "y ~ x", by="g"), "Key column 'g'"),
        (lambda: fastols.best_subset(NEW, "y ~ x", by="g").best(), "A search chose"),
        (lambda: fastols.knn(NEW, "y ~ x", by="g"), "not a NeighborModel"),
    ],
)
def test_what_cannot_be_merged_says_why(other, message):
    with pytest.raises(fastols.FastOLSError, match=message):
        fastols.merge([fastols.ols(FRAME, "y ~ x", by="g"), other()])


@pytest.mark.parametrize(
    "formula",
    [
        "scale(y) ~ x",
        "y ~ exp(scale(x))",
        "y ~ center(x):z",
        "y ~ abs(center(x))",
        "y ~ I(scale(x) > 4)",
    ],
)
def test_transforms_that_cannot_be_restated_are_refused(formula):
    with pytest.raises(fastols.ArgumentError, match="cannot be restated"):
        fastols.ols(FRAME, formula).update(NEW)
