"""Spreading tasks over threads, and the working arrays that each thread keeps."""

import threading

import numpy as np
import pytest

import fastols
from fastols.engine import workers
from fastols.engine.scratch import reused


def test_each_task_runs_once():
    done = []
    assert workers.run(lambda n: done.append(n) or -n, range(5000), 8) == [*range(0, -5000, -1)]
    assert sorted(done) == [*range(5000)]


def test_scratch_is_zeroed_and_never_shared_between_threads():
    scratch, together = reused(lambda size: (np.zeros(size),)), threading.Barrier(3)

    def use(_):
        together.wait(30)
        scratch(4)[0][:] = 1
        return scratch(4)[0]

    arrays = workers.run(use, range(3), 3)
    assert len(set(map(id, arrays))) == 3
    assert not np.any(arrays)


def test_small_fits_of_many_shapes_on_many_threads():
    rng = np.random.default_rng(0)
    jobs = [rng.normal(size=(rng.integers(70, 99), width)) for width in [2, 3, 4, 5, 9, 60] * 8]
    fits = workers.run(lambda rows: fastols.ols(x=rows[:, 1:], y=rows[:, 0]).params, jobs, 4)
    for rows, params in zip(jobs, fits, strict=True):
        expected = np.linalg.lstsq(np.c_[np.ones(len(rows)), rows[:, 1:]], rows[:, 0])[0]
        np.testing.assert_allclose(params, expected, atol=1e-10)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_stream_keeps_its_order_and_stays_near_its_reader(threads):
    started = []
    for place, result in enumerate(
        workers.stream(lambda n: started.append(n) or n, range(99), threads)
    ):
        assert result == place
        assert len(started) <= place + 1 + 2 * threads
    assert place == 98


def test_a_stream_raises_its_first_failure_in_order():
    results = workers.stream(lambda n: [0, 1][n] if n < 3 else 1 / 0, range(50), 3)
    assert [next(results), next(results)] == [0, 1]
    with pytest.raises(IndexError):
        next(results)
