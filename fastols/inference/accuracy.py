"""How near each model's predictions come to the targets of some rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from fastols.data.columns.numbers import as_floats
from fastols.data.columns.rows import Rows
from fastols.data.grouping import keys as keying
from fastols.data.output import tables
from fastols.data.sources.arrays import as_array
from fastols.data.sources.base import MemorySource
from fastols.engine import workers
from fastols.engine.buffers import as_slice
from fastols.engine.error_sums import error_sums
from fastols.errors import ArgumentError, ColumnError
from fastols.fitting.estimates import positive, quietly
from fastols.fitting.job import Job
from fastols.fitting.labels import Labels
from fastols.spec.formula.design import Design
from fastols.spec.formula.parse import Atom, column_atom
from fastols_kernels.inference import error_sums as fields
from fastols_kernels.layout import Floats, Ints

_TASK_ROWS = 2**18

# It gives a column of predictions for each of a group's models, for the rows of a job.
Forecaster: TypeAlias = Callable[[Job], Iterator[pa.Table]]
# It gives each row's deviance, from its observed value and its predicted mean.
Deviance: TypeAlias = Callable[[Floats, Floats], Floats]
# It gives each row's loss, from those two and the place of its model among its group's.
Loss: TypeAlias = Callable[[Floats, Floats, int], Floats]


class Observed(NamedTuple):
    """What some rows' predictions are compared with."""

    values: Floats  # a row for each target
    trials: Floats | None = None  # of each row, by which its deviance is multiplied


def target_atoms(design: Design) -> list[Atom]:
    """Give an atom for each target. One of a matrix's columns is read under its own name."""
    return [
        target
        for atom in design.target_atoms
        for target in (
            map(column_atom, atom.labels or [atom.name])
            if atom.labels or atom.node.operation == "pick"
            else [atom]
        )
    ]


def targets_of_array(y: Any, design: Design, n_rows: int) -> Floats:
    """Give a row for each target, from an array shaped as `ols` takes it."""
    for atom in target_atoms(design):
        if atom.node.operation != "column":
            raise ArgumentError(f"{atom.name} is computed, so pass a table that has its columns.")
    values = as_floats(as_array("y", y))
    n_targets = len(design.targets)
    if values.size != n_rows * n_targets or (n_targets > 1 and values.shape[-1] != n_targets):
        raise ColumnError(
            f"y has shape {values.shape}, but there are {n_rows:,} rows and {n_targets:,} targets."
        )
    return values.reshape(n_rows, n_targets).T


class _Totals:
    """Weighted sums over each model's scored rows."""

    def __init__(self, n_models: int, losses: Sequence[str]) -> None:
        self._losses, self._sums = losses, np.zeros((fields.N_FIELDS + len(losses), n_models))

    @quietly
    def add(self, models: Ints, sums: Floats) -> None:
        """Add the sums of more rows to those of some distinct models."""
        rows = as_slice(models) if models.min() >= 0 else models
        earlier = self._sums[:, rows]
        merged = earlier + sums
        # Chan, Golub and LeVeque's (1979) merge of two sums of squares about their means.
        step = sums[fields.MEAN] - earlier[fields.MEAN]
        share = np.nan_to_num(sums[fields.WEIGHT] / merged[fields.WEIGHT])
        merged[fields.SPREAD] += step * earlier[fields.WEIGHT] * share * step
        merged[fields.MEAN] = earlier[fields.MEAN] + step * share
        self._sums[:, rows] = merged

    @quietly
    def columns(self) -> dict[str, pa.Array]:
        """Give the table's columns. With e = prediction - target, and all means weighted:

        rmse = √mean(e²), mae = mean |e|, bias = mean(e), and r2 = 1 - Σ e² / Σ (y - mean(y))².
        """
        sums, weight = self._sums, positive(self._sums[fields.WEIGHT])
        measures = {
            "rmse": np.sqrt(sums[fields.SQUARES] / weight),
            "mae": sums[fields.SIZES] / weight,
            "bias": sums[fields.ERRORS] / weight,
            "r2": 1 - sums[fields.SQUARES] / positive(sums[fields.SPREAD]),
        }
        for name, total in zip(self._losses, sums[fields.N_FIELDS :], strict=True):
            measures[name] = total + 0 * weight if name == "deviance" else total / weight
        places = {"n": fields.N_SCORED, "n_unscored": fields.N_UNSCORED}
        counts = {name: tables.integers(sums[place]) for name, place in places.items()}
        return counts | {name: tables.floats(values) for name, values in measures.items()}


def groups_of_rows(job: Job, rows: Rows, labels: Labels) -> tuple[Ints, Ints]:
    """Give the distinct groups of some rows, or -1 for a new key, and each row's place in those."""
    grouping = job.spec.grouping
    if not grouping.names:
        return np.zeros(1, np.int64), np.zeros(rows.n_rows, np.int64)
    places, distinct = keying.rank_by_runs(grouping.keys_of(rows))
    found = keying.find(grouping.names, distinct, labels.data_keys)
    groups, merged = np.unique(found, return_inverse=True)
    return groups, merged[places]


def job_of_rows(job: Job, rows: Rows) -> Job:
    """Give the job of one block of a job's rows."""
    execution = job.execution._replace(progress=False, dask=None)
    return replace(job, source=MemorySource.of(rows.columns, rows.n_rows), execution=execution)


def over_spans(
    task: Callable[[slice], workers.Result], job: Job, rows: Rows
) -> Iterator[workers.Result]:
    """Run a task on each span of a block of rows. Stacks have their keys only when whole."""
    most = rows.n_rows if job.spec.grouping.n_stacks else _TASK_ROWS
    return workers.stream(task, workers.spans(rows.n_rows, most), job.threads)


def _weights(rows: Rows, name: str | None) -> Floats:
    weights = np.ones(rows.n_rows) if name is None else as_floats(rows.columns[name])
    if ((weights < 0) | (weights == np.inf)).any():
        raise ColumnError(f"Weight column {name!r} has a negative or infinite value. Filter it.")
    return weights


class Scoring(NamedTuple):
    """How to compare predictions with rows."""

    forecast: Forecaster
    observe: Callable[[Rows, slice], Observed]  # for a span of a block's rows
    deviance: Deviance | None
    loss: Loss | None
    weights: str | None
    frequency: bool  # the weights count rows


@quietly
def _sums_of_span(
    job: Job, labels: Labels, scoring: Scoring, rows: Rows, predictions: pa.Table, span: slice
) -> list[tuple[Ints, Floats]]:
    """Give some models and their sums, for each column of predictions."""
    some, (values, trials), found = rows.take(span), scoring.observe(rows, span), []
    (groups, owners), weights = groups_of_rows(job, some, labels), _weights(some, scoring.weights)
    for output, column in enumerate(predictions[span].columns):
        observed, predicted, losses = values[output % len(values)], as_floats(column), []
        if scoring.deviance:
            deviances = scoring.deviance(observed, predicted) * (1 if trials is None else trials)
            losses.append(weights * deviances)
        if scoring.loss:
            losses.append(weights * scoring.loss(observed, predicted, output))
        sums = error_sums(
            owners, len(groups), observed, predicted, weights, scoring.frequency, losses
        )
        found.append((groups * labels.per_group + output, sums))
    return found


def score_table(job: Job, labels: Labels, scoring: Scoring, more: Sequence[str]) -> pa.Table:
    """Give a row for each model. `more` are the columns to read beside the predictors."""
    losses = ["deviance"] * bool(scoring.deviance) + ["loss"] * bool(scoring.loss)
    totals = _Totals(len(labels) + labels.per_group, losses)  # last, the rows with a new key
    for rows in job.blocks(more):
        if not rows.n_rows or not len(labels):
            continue
        predictions = pa.concat_tables(scoring.forecast(job_of_rows(job, rows)))
        task = partial(_sums_of_span, job, labels, scoring, rows, predictions)
        for models, sums in chain.from_iterable(over_spans(task, job, rows)):
            totals.add(models, sums)
    return labels.table({name: column[: len(labels)] for name, column in totals.columns().items()})
