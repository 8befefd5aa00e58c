"""Each route gives the factor that NumPy's QR does, and the engine takes the right one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastols.data.columns.numbers import describe
from fastols.engine.factoring import Routes, factor_segments
from fastols.engine.merging import assign_slots, merge_slots
from fastols_kernels.layout import N_COUNTS, Segments, state_size


def factor(data, bounds):
    n_segments, n_columns = len(bounds) - 1, data.shape[1] + 1
    states = np.empty((n_segments, state_size(n_columns)))
    numbers = describe(None, list(np.ascontiguousarray(data.T)), len(data))
    segments = Segments(bounds[:-1], bounds[1:], np.arange(n_segments), 0, 1, 1)
    return states, factor_segments(numbers.columns, segments, states)


def assert_is_factor_of(state, rows):
    n_columns = rows.shape[1] + 1
    shift, packed = np.split(state[N_COUNTS:], [n_columns - 1])
    expected = np.linalg.qr(np.column_stack([np.ones(len(rows)), rows - shift]), mode="r")
    expected *= np.sign(expected.diagonal())[:, None]
    expected = np.pad(expected, ((0, n_columns - len(expected)), (0, 0)))
    assert state[0] == len(rows)
    assert_allclose(
        packed, expected[np.triu_indices(n_columns)], atol=1e-7 * abs(expected).max(), rtol=0
    )


@pytest.mark.parametrize("n_values", [2, 3, 4, 7, 8, 9, 16, 23, 24, 31, 32, 39, 40, 65, 130])
@pytest.mark.parametrize("is_collinear", [False, True])
def test_every_shape_of_block_and_panel(n_values, is_collinear):
    rng = np.random.default_rng(n_values)
    bounds = np.cumsum([0, *rng.integers(1, 300, 20), 1000, 4097])
    data = rng.normal(5, 1, (bounds[-1], n_values))
    if is_collinear:
        data[:, 1] = data[:, 0] + 1e-4 * data[:, 1]
    states, routes = factor(data, bounds)
    assert (routes.cholesky == 0) == is_collinear
    for state, rows in zip(states, np.split(data, bounds[1:-1]), strict=True):
        assert_is_factor_of(state, rows)


@pytest.mark.parametrize("n_rows", [100, 1000])
def test_the_route_is_chosen_for_each_model(n_rows):
    data = np.random.default_rng(0).normal(1e6, 1, (200, n_rows, 3))
    data[3, :, 1] = 4  # a constant is exact, so Cholesky can take it
    data[4, :, 2] = data[4, :, 0] + 1e-9 * data[4, :, 2]  # a near-perfect fit
    data[5, :, 0] *= 1e200
    assert factor(data.reshape(-1, 3), np.arange(201) * n_rows)[1] == Routes(0, 198, 1, 1)


@pytest.mark.parametrize("n_values", [1, 6, 30, 90])
def test_merged_states_equal_the_factor_of_all_rows(n_values):
    rng = np.random.default_rng(0)
    lengths, groups = rng.integers(1, 400, 60), rng.permutation(np.arange(60) % 7)
    data = (
        rng.normal(size=(lengths.sum(), n_values))
        + np.repeat(rng.normal(0, 30, 60), lengths)[:, None]
    )
    parts, _ = factor(data, np.cumsum([0, *lengths]))
    slots = assign_slots(groups, 7)
    states = np.empty_like(parts)
    states[slots.of_parts] = parts
    for group, state in enumerate(merge_slots(states[:, None], slots, n_values + 1, 2)[:, 0]):
        assert_is_factor_of(state, data[np.repeat(groups, lengths) == group])
