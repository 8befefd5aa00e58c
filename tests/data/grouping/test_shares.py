"""The counting sort by group, on any number of threads."""

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import fastols
from fastols.data.columns.rows import one_array, rows_of
from fastols.data.grouping.shares import count_groups

KEYS = {
    "whole": lambda numbers: [pa.array(numbers - 7)],
    "sparse": lambda numbers: [pa.array(numbers * 10**9)],
    "text": lambda numbers: [pa.array([f"k{number}" if number else None for number in numbers])],
    "encoded": lambda numbers: [pa.array(numbers.astype(str)).dictionary_encode()],
    "two": lambda numbers: [pa.array(numbers % 5 * 0.5), pa.array(numbers // 5)],
}


@pytest.mark.parametrize("threads", [1, 2, 3, 6, 16, 64])
@pytest.mark.parametrize(("n_rows", "n_keys"), [(64, 9), (40_000, 30), (40_000, 25_000)])
@pytest.mark.parametrize("kind", KEYS)
def test_rows_get_the_places_of_a_stable_sort(kind, n_rows, n_keys, threads):
    columns = KEYS[kind](np.random.default_rng(0).integers(0, n_keys, n_rows))
    rows = rows_of(pa.table(columns, list("ab")[: len(columns)]), 0)
    counted = count_groups(rows, lambda part: list(map(one_array, part.columns.values())), threads)
    order = np.full(n_rows, -1)
    for index, lot in enumerate(counted.lots):
        cursors = counted.cursors(index).tolist()
        for row, code in enumerate(lot.codes.tolist(), lot.rows.first):
            order[cursors[code]] = row
            cursors[code] += 1

    def listed(keys):
        return list(zip(*(key.to_pylist() for key in keys), strict=True))

    keys = listed(columns)
    expected = sorted(range(n_rows), key=lambda row: (None in keys[row], keys[row]))
    assert order.tolist() == expected
    of_places = np.arange(len(counted.keys[0])).repeat(np.diff(counted.edges))
    distinct = listed(counted.keys)
    assert len(distinct) == len(set(keys))
    assert [distinct[group] for group in of_places] == [keys[row] for row in expected]


@pytest.mark.usefixtures("_tiny_chunks")
@pytest.mark.parametrize("n_rows", [7, 3000])
def test_many_threads_give_the_bits_of_one(n_rows):
    rng = np.random.default_rng(1)
    data = {"x": rng.normal(size=(n_rows, 200 if n_rows < 10 else 2)), "y": rng.normal(size=n_rows)}
    by = np.arange(n_rows) % 3 if n_rows < 10 else rng.integers(0, 90, n_rows)
    one, *others = (fastols.ols(**data, by=by, threads=threads) for threads in (1, 5, 16))
    for fit in others:
        assert_array_equal(fit.params, one.params)
        assert fit.diagnostics().equals(one.diagnostics())
