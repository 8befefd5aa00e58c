"""Ranks and runs of long key columns, against Python's own sorting."""

from itertools import groupby

import numpy as np
import pyarrow as pa
import pytest

import fastols
from fastols.data.grouping import keys as keying
from fastols.engine import text_keys


def ranked(values):
    distinct = sorted(set(values), key=lambda value: (value is None, value))
    places = {value: place for place, value in enumerate(distinct)}
    return [places[value] for value in values], distinct


def labels_of(kind, rng):
    numbers = rng.permutation(20_000).tolist()
    if kind == "any length":
        return [
            bytes(rng.choice([0, 1, 255], size).tolist()) for size in rng.integers(0, 40, 30_000)
        ]
    spellings = {
        "short": "{}",
        "shared start": "the shop at number {:06}",
        "shared ends": "the shop {:06} of the chain",
        "late difference": "{1} sells tea and coffee at é{0}",
    }
    return [spellings[kind].format(number, number % 3).encode() for number in numbers]


@pytest.mark.parametrize("arrow_type", [pa.binary(), pa.large_binary()])
@pytest.mark.parametrize("has_nulls", [False, True])
@pytest.mark.parametrize(
    "kind", ["short", "shared start", "shared ends", "late difference", "any length"]
)
def test_text_is_ranked_by_its_bytes(kind, has_nulls, arrow_type):
    rng = np.random.default_rng(0)
    labels = [b"", *labels_of(kind, rng)][not has_nulls :] + [None] * (9 * has_nulls)
    values = [labels[at] for at in rng.integers(0, len(labels), 70_003)]
    places, (distinct,) = keying.rank([pa.array(values, arrow_type)[3:]])
    assert (places.tolist(), distinct.to_pylist()) == ranked(values[3:])


def test_the_hash_does_not_show_in_the_codes(monkeypatch):
    values = pa.array(np.random.default_rng(1).integers(0, 9000, 30_000).astype(str))
    for seed in (0, 1, 2**62):
        monkeypatch.setattr(text_keys, "_SEED", seed)
        assert (
            text_keys.text_codes(values)[0].tolist() == values.dictionary_encode().indices.tolist()
        )


@pytest.mark.parametrize("value", ["", None])
def test_text_that_has_no_bytes(value):
    places, (distinct,) = keying.rank([pa.array(["a", *[value] * 20_000], pa.string())[1:]])
    assert (places.max(), distinct.to_pylist()) == (0, [value])
    assert text_keys.text_codes(pa.array([value] * 20_000, pa.string()))[1] == 1


@pytest.mark.parametrize("dtype", ["i1", "u8", "i8", "M8[s]"])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_runs_of_whole_numbers(dtype, is_sorted):
    rng = np.random.default_rng(2)
    values = np.repeat(rng.integers(-100, 100, 9000), rng.integers(1, 5, 9000)).astype(dtype)
    array = pa.array(np.sort(values) if is_sorted else values)[1:]
    bounds, (heads,), is_rising = keying.list_runs([array])
    runs = [(key, len(list(run))) for key, run in groupby(array.to_pylist())]
    assert list(zip(heads.to_pylist(), np.diff(bounds), strict=True)) == runs
    assert (bounds[0], heads.type, is_rising) == (0, array.type, is_sorted)


@pytest.mark.parametrize("overlap", ["none", "ends", "most", "all"])
@pytest.mark.parametrize("has_null", [False, True])
def test_sorted_pieces_are_ranked_together(overlap, has_null):
    rng = np.random.default_rng(3)
    pieces = {
        "none": [range(5), range(0), range(7, 9000), range(9000, 20_000)],
        "ends": [range(5), range(4, 5), range(4, 9000), range(8999, 20_000), range(19_999, 20_000)],
        "most": [sorted(rng.choice(9000, 8000, replace=False).tolist()) for _ in range(3)],
        "all": [range(9000), range(0, 9000, 2), range(9000)],
    }[overlap]
    pieces = [list(piece) for piece in pieces]
    pieces[-1] += [None] * has_null
    places, (keys,) = keying.rank_pieces([[pa.array(piece, pa.int64())] for piece in pieces], 2)
    assert (places.tolist(), keys.to_pylist()) == ranked([key for piece in pieces for key in piece])


def test_shuffled_text_keys_give_the_models_of_their_numbers():
    rng = np.random.default_rng(4)
    numbers = rng.integers(0, 30_000, 200_000)
    data = {"x": rng.random(len(numbers)), "y": rng.random(len(numbers))}
    expected = fastols.ols({**data, "g": numbers}, "y ~ x", by="g", threads=1).params
    texts = pa.array([f"shop {number:05}" for number in numbers])
    for threads in (1, 3):
        fit = fastols.ols({**data, "g": texts}, "y ~ x", by="g", threads=threads)
        np.testing.assert_array_equal(fit.params, expected)


def texts_in_runs(kind, has_nulls):
    rng = np.random.default_rng(5)
    labels = [b"", *labels_of(kind, rng)[:9000]] + [None] * (900 * has_nulls)
    chosen = np.repeat(rng.integers(0, len(labels), 9000), rng.integers(1, 5, 9000))
    return [labels[at] for at in chosen]


@pytest.mark.parametrize("arrow_type", [pa.binary(), pa.large_binary(), pa.binary_view()])
@pytest.mark.parametrize("has_nulls", [False, True])
@pytest.mark.parametrize("kind", ["short", "shared ends", "any length"])
def test_runs_of_text(kind, has_nulls, arrow_type):
    values = texts_in_runs(kind, has_nulls)
    bounds, (heads,), _ = keying.list_runs([pa.array(values, arrow_type)[3:]])
    runs = [(key, len(list(run))) for key, run in groupby(values[3:])]
    assert list(zip(heads.to_pylist(), np.diff(bounds), strict=True)) == runs


@pytest.mark.parametrize("has_nulls", [False, True])
@pytest.mark.parametrize("kind", ["short", "late difference", "any length"])
def test_views_of_text_keep_their_values(kind, has_nulls):
    values = texts_in_runs(kind, has_nulls)
    halves = [pa.array(half, pa.binary_view()) for half in (values[:9000], values[9000:])]
    plain = text_keys.without_views(pa.concat_arrays(halves)[3:], pa.large_binary())
    plain.validate(full=True)
    assert plain.to_pylist() == values[3:]
