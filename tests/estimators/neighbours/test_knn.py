"""Predictions and neighbours, against brute force and scikit-learn."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.neighbors import KNeighborsRegressor
from sklearn.preprocessing import StandardScaler

import fastols
from fastols.engine import nearest, planting
from fastols.estimators.neighbours import querying
from tests.naive import neighbours as naive
from tests.samples import B_Y, grouped, in_batches, matrix, mixed, shuffled, with_columns

NAMES = ["x0", "x1", "x2"]


@pytest.fixture(params=["trees", "brute force", "flat where small"])
def _either_search(request, monkeypatch):
    monkeypatch.setattr(nearest, "_trees_lose", lambda *_: request.param == "brute force")
    if request.param != "flat where small":
        monkeypatch.setattr(planting, "_FLAT_POINTS", 0)


def predicted(model, *arguments, **options):
    return model.predict(*arguments, **options)["prediction"].to_numpy()


@pytest.mark.parametrize("by_brute_force", [False, True])
@settings(max_examples=120)
@given(
    seed=st.integers(0, 2**32),
    n_rows=st.sampled_from([1, 2, 31, 32, 33, 64, 100, 257, 512, 700, 2500]),
    n_dims=st.integers(1, 9),
    n_values=st.sampled_from([1, 2, 3, 10, None]),
    k=st.sampled_from([1, 2, 5, 10, 16, 17, 33, 90, 700]),
    weighting=st.sampled_from(["uniform", "distance"]),
    metric=st.sampled_from(list(naive.ORDERS)),
    is_weighted=st.booleans(),
)
def test_against_brute_force(
    by_brute_force, seed, n_rows, n_dims, n_values, k, weighting, metric, is_weighted
):
    rng, k, shape = np.random.default_rng(seed), min(k, n_rows), (n_rows + 45, n_dims)
    points = rng.normal(size=shape) if n_values is None else rng.integers(0, n_values, shape) * 1.0
    x, queries, y = points[:n_rows], points[n_rows - 1 :], rng.normal(size=n_rows)
    weights = rng.uniform(0.1, 4, n_rows) if is_weighted else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nearest, "_trees_lose", lambda *_: by_brute_force)
        if seed % 3 == 0:
            patch.setattr(planting, "_FLAT_POINTS", 0)
        model = fastols.knn(x=x, y=y, k=k, weighting=weighting, metric=metric, weights=weights)
        result, lists = model.predict(x=queries, spread=True), model.neighbors(x=queries)
    expected = [naive.predict(x, y, query, k, weighting, metric, weights) for query in queries]
    assert_allclose(matrix(result, ["prediction", "spread"]), expected, atol=1e-10)
    for query, row in zip(queries, lists.to_pylist(), strict=True):
        away = naive.distances(x, query, metric)
        assert row["rows"] == np.argsort(away, kind="stable")[:k].tolist()
        assert_allclose(row["distances"], np.sort(away)[:k], rtol=1e-14)


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("weighting", ["uniform", "distance"])
@pytest.mark.parametrize(("n_rows", "n_dims"), [(150_000, 2), (9000, 6), (3000, 25)])
def test_against_scikit_learn(n_rows, n_dims, weighting, scale):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(n_rows + 700, n_dims)) * rng.uniform(1, 3, n_dims) + 5
    x, queries, y = points[:n_rows], points[n_rows:], rng.normal(size=(n_rows, 2))
    model = fastols.knn(x=x, y=y, k=7, weighting=weighting, scale=scale)
    scaler = StandardScaler(with_std=scale).fit(x)
    oracle = KNeighborsRegressor(7, weights=weighting).fit(scaler.transform(x), y)
    result = model.predict(x=queries)
    assert result.column_names == ["y0_prediction", "y1_prediction"]
    assert_allclose(
        matrix(result, result.column_names), oracle.predict(scaler.transform(queries)), atol=1e-9
    )
    distances, rows = oracle.kneighbors(scaler.transform(queries))
    lists = model.neighbors(x=queries)
    assert lists["y1_rows"].to_pylist() == rows.tolist()
    assert_allclose(lists["y0_distances"].to_pylist(), distances, rtol=1e-9)


@pytest.mark.parametrize("step", [1, -1])
def test_a_tie_is_shared(step):
    assert predicted(fastols.knn(x=[-1, 1][::step], y=[0, 10][::step], k=1), x=[0]) == [5]


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("kind", [pa.int64(), pa.timestamp("ms"), pa.date32()])
def test_rounding_breaks_no_tie(kind, scale):
    times = 700_000 + 7 * np.arange(3000)
    x = pa.array(times, pa.int32() if kind == pa.date32() else pa.int64()).cast(kind)
    table = pa.table({"x": x, "y": times * 1.0})
    model = fastols.knn(shuffled(table), "y ~ x", k=2, scale=scale)
    assert_allclose(predicted(model, table)[1:-1], times[1:-1], rtol=1e-15)


@pytest.mark.parametrize("n_dims", [1, 20])
def test_heavy_duplicates_become_single_points(n_dims):
    x = np.tile([[0.0], [1.0]], (100_000, n_dims))
    y = np.random.default_rng(0).normal(size=len(x))
    model = fastols.knn(x=x, y=y, k=10)
    assert model._trained.indexes[0].planted.forest.counts == [len(np.unique(x, axis=0))]
    queries = np.array([[0.1], [0.9], [0.5]]).repeat(n_dims, axis=1)
    result = model.predict(x=queries, spread=True)
    assert_allclose(result["prediction"], [y[::2].mean(), y[1::2].mean(), y.mean()], atol=1e-13)
    assert_allclose(result["spread"], [y[::2].std(), y[1::2].std(), y.std()])
    assert model.neighbors(x=queries)["rows"].to_pylist()[1:] == [
        list(range(1, 20, 2)),
        list(range(10)),
    ]


@pytest.mark.usefixtures("_either_search")
def test_more_ties_than_the_buffers_hold():
    rng = np.random.default_rng(0)
    x = np.column_stack([np.full(80_000, 5.0), rng.random(80_000)])
    y = rng.normal(size=len(x))
    model = fastols.knn(x=x, y=y, k=3, metric="chebyshev")
    assert_allclose(predicted(model, x=np.zeros((40, 2))), y.mean(), atol=1e-13)


@pytest.mark.usefixtures("_either_search")
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize(
    "x",
    [
        1e9 + np.arange(4.0),
        2**62 + np.arange(4),
        1e200 * np.arange(4.0),
        1e-200 * np.arange(4.0),
        np.datetime64("2024-05-01", "ns") + np.arange(4),
    ],
    ids=["far", "far integers", "huge", "tiny", "nanoseconds"],
)
def test_each_point_predicts_itself(x, scale):
    model = fastols.knn({"x": x, "y": B_Y}, "y ~ x", k=1, scale=scale)
    assert predicted(model, {"x": np.tile(x, 20)}).tolist() == B_Y * 20


@pytest.mark.parametrize("spread", [1e-150, 1e-6, 1, 1e90])
@pytest.mark.parametrize("apart", [0, 1e4, 1e25])
def test_the_float32_screen_loses_no_neighbour(monkeypatch, spread, apart):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(2200, 33))
    points[1::2, 0] += apart
    points[-5:, 1] += [1e3, 1e8, 1e16, 1e30, 1e50]
    model, lists = fastols.knn(x=spread * points[:2000], y=points[:2000, 0], k=4), []
    for by_brute_force in (False, True):
        monkeypatch.setattr(nearest, "_trees_lose", lambda *_, choice=by_brute_force: choice)
        lists.append(model.neighbors(x=spread * points[2000:]))
    assert lists[0].equals(lists[1])


def test_distances_keep_their_units():
    model = fastols.knn(x=[0, 3e200], y=[0, 1], k=2)
    assert_allclose(model.neighbors(x=[1e200])["distances"][0].as_py(), [1e200, 2e200])


@pytest.mark.usefixtures("_tiny_chunks", "_either_search")
@pytest.mark.parametrize("order", [lambda table: table, shuffled])
def test_groups_from_streams_and_files(order, tmp_path, monkeypatch):
    monkeypatch.setattr(querying, "_WAVE_CELLS", 2**10)
    monkeypatch.setattr(planting, "_TASK_CELLS", 2**9)
    table = order(grouped([3, 40, 1500, 4, 300, 65] * 2))
    queries = order(grouped([50] * 14, seed=0))
    pq.write_table(queries, tmp_path / "new.parquet", row_group_size=100)
    model = fastols.knn(in_batches(table, 300), y="y", x=NAMES, by="g", k=4, weights="w")
    assert model.predict(tmp_path / "new.parquet", output=tmp_path / "out.parquet") is None
    model.neighbors(tmp_path / "new.parquet", output=tmp_path / "lists.parquet")
    x, g, y, w = matrix(table, NAMES), *matrix(table, ["g", "y", "w"]).T
    expected, rows = [], []
    for key, query in zip(queries["g"].to_numpy(), matrix(queries, NAMES), strict=True):
        own = np.flatnonzero(g == key)
        expected.append(naive.predict(x[own], y[own], query, 4, weights=w[own])[0])
        nearest_rows = own[np.argsort(naive.distances(x[own], query))[:4]].tolist()
        rows.append(nearest_rows if len(own) >= 4 else None)
    assert_allclose(pq.read_table(tmp_path / "out.parquet")["prediction"].to_numpy(), expected)
    assert pq.read_table(tmp_path / "lists.parquet")["rows"].to_pylist() == rows
    assert model.statistics()["status"].to_pylist() == (["too_few_rows"] + ["ok"] * 5) * 2


def test_threads_change_no_bit():
    table = grouped([200_000, 50, 9000])
    results = [
        fastols.knn(table, y="y", x=NAMES, by="g", threads=threads).predict(table[::7])
        for threads in (1, 3)
    ]
    assert results[0].equals(results[1])


def test_nulls_infinities_and_unseen_keys():
    table = pa.table(
        {
            "g": ["a"] * 5 + ["b"] * 2 + ["c"] * 2 + [None] * 2,
            "x": [1, 2, None, 4, 5, 1, np.inf, 1, 2, 1, 2],
            "y": [1, 3, 9, None, 9, 1, 2, 1, None, 5, 7],
            "w": [1, 1, 1, 1, 0, 1, 1, 1, 1, 1, 1],
        }
    )
    model = fastols.knn(table, "y ~ x", by="g", weights="w", k=2)
    assert model.statistics().select(["status", "n", "n_dropped"]).to_pydict() == {
        "status": ["ok", "non_finite", "too_few_rows", "ok"],
        "n": [2, 2, 1, 2],
        "n_dropped": [3, 0, 1, 0],
    }
    assert "4 models, 2 ok, 1 too_few_rows, 1 non_finite" in repr(model)
    new = {"g": ["a", "a", "a", "b", "c", "z", None], "x": [5, None, np.inf, 1, 1, 1, 1]}
    assert model.predict(new)["prediction"].to_pylist() == [2, None, None, None, None, None, 6]
    assert model.neighbors(new)["rows"].to_pylist() == [[1, 0], *[None] * 5, [9, 10]]


def test_each_target_drops_its_own_rows():
    table = grouped([200, 300])
    table = with_columns(table, z=pa.array(table["w"].to_numpy(), mask=np.arange(500) % 3 == 0))
    both = fastols.knn(table, "y + z + w ~ x0 + x1", by="g", k="cv", ks=range(1, 30))
    for target in "yzw":
        alone = fastols.knn(table, f"{target} ~ x0 + x1", by="g", k="cv", ks=range(1, 30))
        assert_allclose(both.predict(table)[f"{target}_prediction"], predicted(alone, table))
        assert both.neighbors(table)[f"{target}_rows"].equals(alone.neighbors(table)["rows"])


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("weighting", ["uniform", "distance"])
def test_frequency_weights_are_repeated_rows(weighting, scale):
    frame, method = mixed(), {"k": 6, "weighting": weighting, "scale": scale}
    counted = fastols.knn(frame, "y ~ x + z", weights="k", weight_kind="frequency", **method)
    repeated = fastols.knn(frame.loc[frame.index.repeat(frame["k"])], "y ~ x + z", **method)
    new = mixed(seed=1)
    assert_allclose(predicted(counted, new), predicted(repeated, new))
    assert_allclose(counted.cross_validate()["mse"], repeated.cross_validate()["mse"])
    assert counted.statistics().equals(repeated.statistics())


def test_a_factor_has_a_dimension_for_each_level():
    frame, new = mixed(), mixed(seed=1)
    model = fastols.knn(frame, "y ~ log(x) + a + offset(z)", k=3)
    assert model.terms == ["log(x)", "a[p]", "a[q]", "a[r]"]
    x, queries = (np.column_stack([np.log(own.x), pd.get_dummies(own.a)]) for own in (frame, new))
    oracle = KNeighborsRegressor(3).fit(x, frame.y - frame.z)
    assert_allclose(predicted(model, new), oracle.predict(queries) + new.z)


def test_a_level_that_a_group_never_saw_is_null():
    data = {"g": [1, 1, 2, 2], "a": ["p", "q", "p", "p"], "y": [1, 2, 3, 5]}
    model = fastols.knn(data, "y ~ a", by="g", k=1)
    new = {"g": [1, 1, 1, 2, 2], "a": ["q", "new", None, "p", "q"]}
    assert model.predict(new)["prediction"].to_pylist() == [2, None, None, 4, None]


def test_stacks_and_empty_data():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 20, 2)), rng.normal(size=(30, 20))
    assert_array_equal(predicted(fastols.knn(x=x, y=y, k=1), x=x), y.ravel())
    table = grouped([10, 10])
    empty = fastols.knn(table[:0], "y ~ x0", by="g", k="cv")
    assert (len(empty), empty.predict(table)["prediction"].null_count) == (0, 20)
    assert empty.neighbors(table)["rows"].null_count == 20
    model = fastols.knn(table, "y ~ x0", by="g")
    assert len(model.predict(table[:0])) == len(model.neighbors(table[:0])) == 0


def test_queries_in_another_type():
    days = [datetime.date(2024, 1, day) for day in (1, 5, 9)]
    model = fastols.knn({"t": pa.array(days).cast("timestamp[ns]"), "y": [1, 2, 3]}, "y ~ t", k=1)
    assert predicted(model, {"t": pa.array(days).cast("timestamp[s]")}).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "whole number from 1"),
        ({"k": 2.5}, "whole number"),
        ({"k": "best"}, "unless it is 'cv'"),
        ({"k": 5}, "k is 5, but the data has 4 rows"),
        ({"k": 10**30, "by": [1, 1, 2, 2]}, "more than any data"),
        ({"k": 1, "ks": [1, 2]}, "go with k='cv'"),
        ({"k": "cv", "ks": []}, "ks must list"),
        ({"k": "cv", "ks": range(10**12)}, "ks must list"),
        ({"k": "cv", "folds": 1}, "folds must be"),
        ({"k": 1, "metric": "cosine"}, "'manhattan'"),
        ({"k": 1, "weighting": "rank"}, "'distance'"),
        ({"k": 1, "scale": "yes"}, "True or False"),
    ],
)
def test_faulty_calls(options, message):
    with pytest.raises(fastols.ArgumentError, match=message):
        fastols.knn(x=[1, 2, 3, 4], y=B_Y, **options)


def test_no_predictor_and_too_much_data_are_refused():
    with pytest.raises(fastols.ArgumentError, match="need a predictor"):
        fastols.knn({"y": B_Y}, "y ~ 1", k=1)
    endless = np.broadcast_to(1.0, 10**13)
    with pytest.raises(fastols.ArgumentError, match=r"Trees for 10,000,000,000,000 rows .* GiB"):
        fastols.knn(x=endless, y=endless)


@pytest.mark.parametrize("metric", naive.ORDERS)
@pytest.mark.parametrize("jitter", [0, 1e-12, 1])
def test_queries_side_by_side_get_what_they_would_alone(metric, jitter):
    # A small jitter parts distances by less than the tags of a shortlist blur them.
    rng, sizes = np.random.default_rng(0), [7, 16, 40, 200, 512]
    keys, asking = np.repeat(range(len(sizes)), sizes), np.repeat(range(len(sizes)), 13)
    x = rng.integers(0, 9, (len(keys), 3)) + jitter * rng.integers(-9, 9, (len(keys), 3)) / 2
    y, queries = rng.normal(size=len(x)), rng.integers(0, 9, (len(asking), 3)) * 1.0
    for k in (1, 6, 15):
        model = fastols.knn(x=x, y=y, by=keys, k=k, metric=metric)
        together = predicted(model, x=queries, by=asking)
        for first in range(0, 13, 4):
            apart = predicted(model, x=queries[first::13], by=asking[first::13])
            assert_array_equal(together[first::13], apart)
        if jitter != 1e-12:  # there the oracle draws the line between a tie and none elsewhere
            expected = [
                naive.predict(x[keys == key], y[keys == key], query, k, metric=metric)[0]
                for key, query in zip(asking, queries, strict=True)
            ]
            assert_allclose(together, expected, atol=1e-12)


def test_the_response_scale_averages_the_targets_themselves():
    data = {"x": [0, 1, 9], "y": [2, 16, 99], "size": [1, 2, 1]}
    new = {"x": [0.4], "y": [10], "size": [3]}
    model = fastols.knn(data, "log(y) + size ~ x", k=2)
    assert model.predict(new, scale="response", spread=True).to_pylist()[0] == pytest.approx(
        {"log(y)_prediction": 9, "log(y)_spread": 7, "size_prediction": 1.5, "size_spread": 0.5}
    )
    assert_allclose(model.score(new, scale="response")["bias"], [-1, -1.5])
    # For each unit of size, y + 1 is 3 and 8.5.
    model = fastols.knn(data, "log1p(y) ~ x + offset(log(size))", k=2)
    result = model.predict(new, scale="response", spread=True).to_pylist()[0]
    assert result == pytest.approx({"prediction": 3 * 5.75 - 1, "spread": 3 * 2.75})


def test_a_summary_gives_the_method_and_the_rows():
    data = {"g": list("aaab"), "x": [1, 2, None, 4], "y": [1, 2, 3, 4]}
    text = fastols.knn(data, "y ~ x", by="g", k=2, metric="manhattan", scale=True).summary()
    assert "Manhattan distance on scaled" in text
    assert "3 rows used, 1 dropped" in text
    assert text.splitlines()[-2].split() == ["a", "y", "ok", "2", "1", "2"]
    chosen = fastols.knn(x=range(9), y=range(9), k="cv", ks=[2, 3]).summary()
    assert "chose k, from 2 to 3" in chosen


def test_a_group_in_place_sees_nothing_of_the_next():
    # The groups between are empty of usable rows, infinite, or too large to square.
    x = np.tile(np.arange(40.0), 6) + np.repeat([0, np.nan, 0.25, np.inf, 0.5, 0], 40)
    x[160:200] *= 1e200
    keys, y = np.repeat(range(6), 40), np.arange(240.0)
    model = fastols.knn(x=x, y=y, by=keys, k=2)
    for times in (1, 8):
        asking = np.repeat([0, 2, 4, 5], times)
        queries = np.repeat([0.3, 99, 1.4e200, 20.5], times)
        expected = np.repeat([0.5, 118.5, 160.5, 220.5], times)
        assert_allclose(predicted(model, x=queries, by=asking), expected)
