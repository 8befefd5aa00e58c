"""Neighbour models in a file: a row for each training row. The trees are built again on loading."""

from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.grouping import keys as keying
from fastols.data.output import tables
from fastols.data.sources.locations import Location
from fastols.engine.buffers import bounds_of
from fastols.engine.planting import Members
from fastols.estimators.neighbours.index import Method, check_method
from fastols.estimators.neighbours.training import Training
from fastols.fitting.gathering import Origin
from fastols.fitting.job import Job
from fastols.results.model_file import container
from fastols.results.model_file.container import Contents
from fastols.results.model_file.jobs import (
    describe_job,
    restore_job,
    restore_keys,
    transform_columns,
)
from fastols_kernels.layout import Ints


def neighbour_contents(
    job: Job, training: Training, method: Method, ks: Ints, tried: Ints | None
) -> Contents:
    """Give the rows, group by group."""
    labels = job.labels(training.keys)
    rows, groups = training.members.rows, training.members.groups()
    weights = training.weights[rows] if len(training.weights) else np.ones(len(rows))
    columns = {
        "row": pa.array(training.input_rows[rows]),
        "weight": pa.array(weights),
        "point": container.lists(training.coordinates.T[rows]),
        "targets": container.lists(training.targets.T[rows]),
        "k": container.lists(ks[groups]),
        **transform_columns(job, groups),
    }
    keys = zip(job.spec.grouping.names, keying.take(labels.keys, groups), strict=True)
    description = {
        **describe_job(job, labels),
        "method": method._asdict(),
        "range_of_ks": None if tried is None else tried[[0, -1]].tolist(),
        "origin": {name: values.tolist() for name, values in training.origin._asdict().items()},
    }
    return Contents(tables.table(list(keys), columns), description)


def restore_neighbours(
    table: pa.Table, description: dict[str, Any], path: Location
) -> tuple[Job, Training, Method, Ints]:
    """Undo `neighbour_contents`."""
    job, fields = restore_job(description, table, path)
    n_dims, n_targets = job.design.n_columns - 2, len(job.design.targets)
    groups, keys = restore_keys(table, fields)
    bounds = bounds_of(np.bincount(groups, minlength=len(keys[0]) if keys else 1))
    ks = container.numbers(table["k"], n_targets)[bounds[:-1]].astype(np.int64)
    origin = Origin._make(np.array(description["origin"][name], float) for name in Origin._fields)
    shapes = {values.shape for values in origin}
    if (
        (np.diff(groups) < 0).any()
        or (ks < 0).any()
        or shapes != {(1 + n_dims + n_targets,)}
        or not n_dims
    ):
        raise ValueError("its rows do not match its description")
    training = Training(
        container.numbers(table["point"], n_dims).T.copy(),
        container.numbers(table["targets"], n_targets).T.copy(),
        np.empty(0) if job.spec.weights is None else np.array(table["weight"], np.float64),
        np.array(table["row"], np.int64),
        Members(np.arange(len(groups)), bounds),
        keys,
        origin,
        False,
    )
    return job, training, check_method(**description["method"]), ks
