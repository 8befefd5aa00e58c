"""The commonest small call, `ols(x=matrix, y=vector)`, with its design and scratch reused."""

import functools
from typing import Any

import numpy as np

from fastols.analysis import Analysis
from fastols.arguments import make_job, thread_count
from fastols.data.sources import MemorySource
from fastols.engine.small import SmallSolver
from fastols.job import Job
from fastols.labels import Labels
from fastols.models import Models

_MOST_CELLS, _MOST_PREDICTORS = 2**14, 64
_FLOAT64 = np.dtype(np.float64)


class _Plan:
    def __init__(self, n_predictors: int, intercept: bool | None) -> None:
        self.job = make_job(
            None, None, x=np.zeros((1, n_predictors)), y=np.zeros(1), intercept=intercept
        )
        self.settings, self.factor_columns = (
            self.job.settings(thorough=True),
            self.job.design.factor_columns,
        )
        self.labels = Labels([], [], {}, self.job.design.targets)
        self.idle: list[SmallSolver] = []


_plan = functools.lru_cache(maxsize=16)(_Plan)


def small_fit(x: Any, y: Any, intercept: Any) -> Analysis | None:
    """Fit one small model from float64 arrays, or give None to leave it to the general way."""
    if not (
        type(x) is type(y) is np.ndarray
        and x.dtype is y.dtype is _FLOAT64
        and (x.ndim, y.ndim) == (2, 1)
        and len(x) == len(y)
        and 0 < x.size <= _MOST_CELLS
        and x.shape[1] <= _MOST_PREDICTORS
        and (intercept is None or type(intercept) is bool)
    ):
        return None
    plan = _plan(x.shape[1], intercept)
    try:
        solver = plan.idle.pop()
    except IndexError:
        solver = SmallSolver(plan.settings)
    solved = solver(x, y)
    plan.idle.append(solver)
    if solved is None:
        return None
    threads, source = (
        thread_count(None),
        MemorySource(("x", "y"), {"x": x, "y": y}.__getitem__, len(y)),
    )
    job = Job(
        source,
        plan.job.parsed,
        plan.job.design,
        plan.job.grouping,
        [],
        None,
        False,
        threads,
        None,
        None,
    )
    return Analysis(
        job, Models(solved[0], plan.settings, solved[1], threads, plan.factor_columns), plan.labels
    )
