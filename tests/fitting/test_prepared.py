import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from fastols import DataError
from fastols.data.grouping import keys as keying
from fastols.fitting.gathering import copy_columns
from fastols.fitting.job import make_job
from fastols.fitting.prepared import take_census, whole_groups
from fastols.fitting.reducing import reduce_chunks, sum_by_key
from fastols.spec.options import ModelArguments
from fastols_kernels.layout import ADDRESS

pytestmark = pytest.mark.usefixtures("_tiny_chunks")


def table_of(order):
    rng = np.random.default_rng(3)
    sizes = np.append(rng.integers(1, 60, 200), 3000)
    labels = np.arange(201) if order == "sorted" else rng.permutation(201)
    groups = np.repeat(labels, sizes)
    groups = {"shuffled": rng.permutation(groups), "twice": np.tile(groups, 2)}.get(order, groups)
    keys = [f"k{group:03}" if group else None for group in groups]
    return pa.table({"g": keys, "x": np.arange(len(keys)) * 1.0, "y": rng.random(len(keys))})


def job_of(data, by="g"):
    return make_job(data, "y ~ x", ModelArguments(by=by), {"threads": 2})


def values_of(numbers):
    out = np.empty((3, numbers.columns.n_rows))
    copy_columns(numbers.columns, np.zeros(3), out)
    return out


def stored(table, tmp_path):
    for first in range(0, len(table) or 1, 700):
        pq.write_table(table[first : first + 700], tmp_path / f"{first:05}.parquet")
    return tmp_path


@pytest.mark.parametrize("is_file", [False, True])
@pytest.mark.parametrize("order", ["sorted", "together", "twice", "shuffled"])
def test_each_group_is_one_segment_in_input_order(order, is_file, tmp_path):
    table = table_of(order)
    job, found = job_of(stored(table, tmp_path) if is_file else table), []
    chunks = list(whole_groups(job, part_rows=100))
    for chunk in chunks:
        for part in chunk.parts:
            keys = keying.take(chunk.keys, chunk.groups[part.segments])[0].to_pylist()
            rows = np.split(values_of(part.numbers())[1], part.bounds[1:-1])
            found += zip(keys, map(list, rows), strict=True)
    expected = {}
    for row, key in enumerate(table["g"].to_pylist()):
        expected.setdefault(key, []).append(row)
    assert len(found) == len(expected)
    assert dict(found) == expected
    is_together = order in ("sorted", "together")
    assert (len(chunks) > 1) == (is_file and is_together)
    assert all(bool(chunk.places) != is_together for chunk in chunks)
    census = take_census(job)
    assert (census.edges is not None) == is_together
    assert census.sizes.tolist() == [len(expected[key]) for key in census.keys[0].to_pylist()]


def test_a_lone_group_is_read_in_place():
    table = table_of("sorted")
    ((part,),) = (chunk.parts for chunk in whole_groups(job_of(table, None), part_rows=100))
    numbers = part.numbers()
    assert numbers.columns.layout[1, ADDRESS] == table["x"].chunk(0).buffers()[1].address
    assert_array_equal(values_of(numbers)[1:], [table[name].to_numpy() for name in "xy"])


@pytest.mark.parametrize("by", ["g", None])
def test_no_rows_make_one_empty_chunk(by, tmp_path):
    for data in (table_of("sorted")[:0], stored(table_of("sorted")[:0], tmp_path)):
        assert [chunk.n_rows for chunk in whole_groups(job_of(data, by))] == [0]


def test_files_that_change_after_the_census_are_refused(tmp_path):
    census = take_census(job_of(stored(table_of("sorted"), tmp_path)))
    with pytest.raises(DataError, match="changed"):
        list(whole_groups(job_of(stored(table_of("together"), tmp_path)), census=census))


def group_sizes(chunk, _):
    sizes = np.concatenate([np.diff(part.bounds) for part in chunk.parts])
    return chunk.keys, np.bincount(chunk.groups, sizes)


@pytest.mark.parametrize("order", ["together", "shuffled"])
def test_a_new_pass_needs_only_a_function_and_a_merge(order, tmp_path):
    table = table_of(order)
    job = job_of(stored(table, tmp_path))
    ((keys,), sizes), _, n_rows = reduce_chunks(job, "Counting", group_sizes, sum_by_key)
    listed = table["g"].to_pylist()
    assert n_rows == len(listed)
    assert sizes.tolist() == [listed.count(key) for key in keys.to_pylist()]
