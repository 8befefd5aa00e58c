"""How near each model's predictions come to the targets of some rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from fastols.data.columns.numbers import as_floats
from fastols.data.columns.rows import Rows
from fastols.data.grouping import keys as keying
from fastols.data.output import tables
from fastols.data.sources.arrays import as_array
from fastols.data.sources.base import MemorySource
from fastols.errors import ArgumentError, ColumnError
from fastols.fitting.estimates import positive, quietly
from fastols.fitting.job import Job
from fastols.fitting.labels import Labels
from fastols.spec.formula.design import Design
from fastols.spec.formula.parse import Atom, column_atom
from fastols_kernels.layout import Floats, Ints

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

    def __init__(self, n_models: int, deviance: Deviance | None, loss: Loss | None) -> None:
        self._deviance, self._loss = deviance, loss
        self.n, self.n_unscored, self.weight, self.deviance = np.zeros((4, n_models))
        self.errors, self.sizes, self.squares, self.loss = np.zeros((4, n_models))
        self.mean, self.spread = np.zeros((2, n_models))  # of the target, and its squares about it

    @quietly
    def add(
        self,
        models: slice | Ints,
        owners: Ints,
        observed: Floats,
        predicted: Floats,
        weights: Floats,
        counts: Floats,
        trials: Floats | None,
        output: int,
    ) -> None:
        """Add some rows. `owners` has each one's place among `models`."""
        n_models = len(self.n[models])
        is_scored = np.isfinite(observed) & np.isfinite(predicted) & (weights > 0)

        def total(values: Floats) -> Floats:
            return np.bincount(owners, np.where(is_scored, values, 0), n_models).astype(float)

        self.n[models] += total(counts)
        self.n_unscored[models] += np.bincount(owners, np.nan_to_num(counts) * ~is_scored, n_models)
        errors, weight = predicted - observed, total(weights)
        self.errors[models] += total(weights * errors)
        self.sizes[models] += total(weights * abs(errors))
        self.squares[models] += total(weights * errors**2)
        if self._loss:
            self.loss[models] += total(weights * self._loss(observed, predicted, output))
        if self._deviance:
            deviances = self._deviance(observed, predicted) * (1 if trials is None else trials)
            self.deviance[models] += total(weights * deviances)
        # Measuring from one of a model's own values leaves a constant target exactly zero.
        origin = np.zeros(n_models)
        origin[owners[is_scored]] = observed[is_scored]
        shifted = observed - origin[owners]
        mean = np.nan_to_num(total(weights * shifted) / weight)
        # Chan, Golub and LeVeque's (1979) merge of two sums of squares about their means.
        step, earlier = origin + mean - self.mean[models], self.weight[models]
        share = np.nan_to_num(weight / (earlier + weight))
        self.spread[models] += total(weights * (shifted - mean[owners]) ** 2)
        self.spread[models] += step * earlier * share * step
        self.mean[models] += step * share
        self.weight[models] += weight

    @quietly
    def columns(self) -> dict[str, pa.Array]:
        """Give the table's columns. With e = prediction - target, and all means weighted:

        rmse = √mean(e²), mae = mean |e|, bias = mean(e), and r2 = 1 - Σ e² / Σ (y - mean(y))².
        """
        weight = positive(self.weight)
        measures = {
            "rmse": np.sqrt(self.squares / weight),
            "mae": self.sizes / weight,
            "bias": self.errors / weight,
            "r2": 1 - self.squares / positive(self.spread),
            **({"deviance": self.deviance + 0 * weight} if self._deviance else {}),
            **({"loss": self.loss / weight} if self._loss else {}),
        }
        counts = {"n": tables.integers(self.n), "n_unscored": tables.integers(self.n_unscored)}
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


def _weights(rows: Rows, name: str | None) -> Floats:
    weights = np.ones(rows.n_rows) if name is None else as_floats(rows.columns[name])
    if ((weights < 0) | (weights == np.inf)).any():
        raise ColumnError(f"Weight column {name!r} has a negative or infinite value. Filter it.")
    return weights


class Scoring(NamedTuple):
    """How to compare predictions with rows."""

    forecast: Forecaster
    observe: Callable[[Rows], Observed]
    deviance: Deviance | None
    loss: Loss | None
    weights: str | None
    frequency: bool  # the weights count rows


def score_table(job: Job, labels: Labels, scoring: Scoring, more: Sequence[str]) -> pa.Table:
    """Give a row for each model. `more` are the columns to read beside the predictors."""
    totals, per_group = (
        _Totals(len(labels) + labels.per_group, scoring.deviance, scoring.loss),
        labels.per_group,
    )
    for rows in job.blocks(more):
        if not rows.n_rows or not len(labels):
            continue
        block = job_of_rows(job, rows)
        predictions = pa.concat_tables(scoring.forecast(block))
        (groups, owners), (values, trials) = (
            groups_of_rows(job, rows, labels),
            scoring.observe(rows),
        )
        weights = _weights(rows, scoring.weights)
        counts = weights if scoring.frequency else np.ones(rows.n_rows)
        for output, column in enumerate(predictions.columns):
            # Rows with a new key go to spare models at the end.
            models, observed = groups * per_group + output, values[output % len(values)]
            totals.add(models, owners, observed, as_floats(column), weights, counts, trials, output)
    return labels.table({name: column[: len(labels)] for name, column in totals.columns().items()})
