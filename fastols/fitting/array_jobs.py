"""The job of bare float64 arrays. Its checks follow from their shapes, so are remembered."""

import functools
import operator
from typing import Any

import numpy as np

from fastols.data.columns.numbers import describe
from fastols.data.columns.rows import Rows
from fastols.data.grouping.chunks import Chunk, whole_chunk
from fastols.data.sources.base import MemorySource
from fastols.fitting.job import Job, make_job
from fastols.spec.execution import Execution, thread_count
from fastols.spec.model import ModelSpec
from fastols.spec.options import ModelArguments

_FLOAT64, _INT64 = np.dtype(np.float64), np.dtype(np.int64)
# Any other argument, even one that is added later, must be at its default.
_others = operator.attrgetter(
    *(name for name in ModelArguments._fields if name not in ("x", "y", "intercept", "roles"))
)
_DEFAULTS = _others(ModelArguments())


@functools.lru_cache(maxsize=16)
def _spec(n_predictors: int, intercept: bool | None, *roles: str) -> ModelSpec:
    labels = dict.fromkeys(roles, np.zeros(1, np.int64))
    model = ModelArguments(
        np.zeros(1), np.zeros((1, n_predictors)), intercept=intercept, roles=labels
    )
    return make_job(None, None, model, {}).spec


def _is_array(values: Any, dtype: Any, n_dimensions: int) -> bool:
    return type(values) is np.ndarray and values.dtype is dtype and values.ndim == n_dimensions


def job_of_arrays(model: ModelArguments) -> tuple[Job, Chunk] | None:
    """Give what `make_job` would for a matrix and a vector, and all its rows as one chunk.

    Give None for any other call.
    """
    columns: dict[str, Any] = {"x": model.x, "y": model.y, **model.roles}
    x, y = columns["x"], columns["y"]
    if not (
        _is_array(x, _FLOAT64, 2)
        and _is_array(y, _FLOAT64, 1)
        and len(x) == len(y)
        and (model.intercept is None or type(model.intercept) is bool)
        and all(map(operator.is_, _others(model), _DEFAULTS))
    ):
        return None
    for labels in model.roles.values():  # whole numbers have no nulls, so they drop no row
        if not _is_array(labels, _INT64, 1) or len(labels) != len(y):
            return None
    spec = _spec(x.shape[1], model.intercept, *model.roles)
    job = Job(spec, MemorySource.of(columns, len(y)), Execution(thread_count(None)))
    return job, whole_chunk(Rows(columns, 0, len(y)), describe(None, (x, y), len(y)))
