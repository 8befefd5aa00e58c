"""The commonest small call, `ols(x=matrix, y=vector)`, whose checks follow from its shape."""

import functools
from typing import Any

import numpy as np

from fastols.data.columns.numbers import Numbers, describe
from fastols.data.columns.rows import Rows
from fastols.data.grouping.chunks import Window, whole_window
from fastols.data.sources.base import MemorySource
from fastols.engine.small import is_small, solve_small
from fastols.fitting.analysis import Analysis
from fastols.fitting.job import Job
from fastols.fitting.models import Models
from fastols.fitting.snapshot import Snapshot
from fastols.spec.arguments import make_job, thread_count
from fastols_kernels.layout import ADDRESS, STRIDE, Columns

_FLOAT64, _INT64 = np.dtype(np.float64), np.dtype(np.int64)


class _Plan:
    """What all such calls with one number of predictors share."""

    def __init__(self, n_predictors: int, intercept: bool | None) -> None:
        x, y = np.zeros((1, n_predictors)), np.zeros(1)
        job = make_job(None, None, x=x, y=y, intercept=intercept)
        self.model, self.settings = (job.parsed, job.design, job.grouping), job.settings(True)
        self.factor_columns = job.design.factor_columns
        self.labels = job.labels([])
        self.layout = describe(None, [y] * (n_predictors + 1), 1).columns.layout
        self.positions = np.arange(n_predictors)


_plan = functools.lru_cache(maxsize=16)(_Plan)


def _is_whole(values: Any, n_rows: int) -> bool:
    return type(values) is np.ndarray and values.dtype is _INT64 and values.shape == (n_rows,)


def small_fit(
    x: Any, y: Any, intercept: Any, roles: dict[str, Any], with_window: bool
) -> tuple[Analysis, Window | None] | None:
    """Give what `estimate` would for one small model from float64 arrays, or else None."""
    if not (
        type(x) is type(y) is np.ndarray
        and x.dtype is y.dtype is _FLOAT64
        and (x.ndim, y.ndim) == (2, 1)
        and len(x) == len(y)
        and x.size
        and is_small(len(y), x.shape[1] + 2)
        and (intercept is None or type(intercept) is bool)
        and (not roles or all(_is_whole(values, len(y)) for values in roles.values()))
    ):
        return None
    plan = _plan(x.shape[1], intercept)
    layout = plan.layout.copy()
    layout[1:-1, ADDRESS] = plan.positions * x.strides[1] + x.ctypes.data
    layout[1:-1, STRIDE], layout[-1, STRIDE] = x.strides[0], y.strides[0]
    layout[-1, ADDRESS] = y.ctypes.data
    columns = Columns(layout, len(y))
    if (solved := solve_small(columns, plan.settings)) is None:
        return None
    threads = thread_count(None)
    arrays, names = {"x": x, "y": y}, {}
    for role, values in roles.items():
        arrays[role], names[role] = values, role
    source = MemorySource.of(arrays, len(y))
    job = Job(
        source,
        *plan.model,
        [],
        None,
        False,
        threads,
        None,
        None,
        names,
    )
    models = Models(solved[0], plan.settings, solved[1], threads, plan.factor_columns)
    analysis = Analysis(job, models, plan.labels)
    models.snapshot = Snapshot((x, y))
    if not with_window:
        return analysis, None
    return analysis, whole_window(Rows(arrays, 0, len(y)), Numbers(columns, arrays))
