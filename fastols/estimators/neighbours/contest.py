"""Scores linear formulas against KNN, so that neither gains from having had a choice.

The least of many cross-validated errors is too low, because the luck of those rows chose it. So the
rows are divided into *blocks*, each made of whole folds. A block's rows are scored with the formula
and the k that cross-validation chooses on the other blocks alone. That is nested cross-validation;
see Varma and Simon (2006), BMC Bioinformatics 7:91.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.columns.numbers import as_floats
from fastols.data.columns.rows import Rows
from fastols.data.sources.views import ExtendedView, dealt_folds
from fastols.engine.distributions import t_critical
from fastols.estimators.neighbours.index import Method
from fastols.estimators.neighbours.model import make_indexes
from fastols.estimators.neighbours.training import read_training
from fastols.estimators.neighbours.validation import Picks, validation_errors
from fastols.fitting.analysis import Analysis
from fastols.fitting.estimation import estimate
from fastols.fitting.folds import Folding, least_error, split
from fastols.fitting.job import Job
from fastols.inference import rowwise
from fastols_kernels.layout import Flags, Floats, Ints

WINNERS = ("linear", "knn", "tie")
_KEPT = "\0kept"
_MOST_BLOCKS = 5  # each costs a cross-validation
_LEVEL = 0.95
_ROUNDING = 1e-26  # a squared error below this share of the squared target is no error


class Scores(NamedTuple):
    """A row for each model."""

    n: Floats
    linear_errors: Floats  # of each formula
    knn_errors: Floats  # of each k
    linear: Floats  # the error of choosing a formula, and then using it
    knn: Floats
    std_error: Floats  # of their difference
    winners: Floats  # places in WINNERS


def _for_input_rows(job: Job, compute: Callable[[Rows], Any]) -> Any:
    return np.concatenate([compute(rows) for rows in job.source.read(job.inputs, job.threads)], -1)


def _on_rows(job: Job, is_kept: Flags) -> Job:
    """Make a job drop the input rows that are not marked."""
    if is_kept.all():
        return job
    source = ExtendedView(job.source, _KEPT, np.where(is_kept, np.float32(0), np.nan))
    return replace(job.with_spec(roles={_KEPT: _KEPT}), source=source)


def _held_out_residuals(analysis: Analysis, folding: Folding | None) -> Floats:
    """Give each target's residuals in input order, each from a fit that did not see its row."""
    job = analysis.job

    def columns_of(results: Any) -> Floats:
        return np.array([as_floats(column) for column in pa.concat_tables(results).columns])

    if folding is None:
        return columns_of(rowwise.diagnostics(analysis, ["loo_residual"]))
    folds = split(analysis, folding)
    labels = replace(analysis.labels, keys=folds.keys)
    fitted = Analysis(replace(folds.job, predicting=True), folds.training, labels)
    predictions = columns_of(rowwise.predictions(fitted, None, _LEVEL))
    with np.errstate(invalid="ignore"):
        return _for_input_rows(job, job.design.target_values) - predictions


class Contest:
    """The rows that all contenders share. Arrays of rows follow KNN's training rows."""

    def __init__(
        self, linear: Sequence[Job], knn: Job, method: Method, ks: Ints, folding: Folding | None
    ) -> None:
        self._linear, self._ks, self._folding = linear, ks, folding
        is_shared = np.all([_for_input_rows(job, job.usable) for job in [*linear, knn]], axis=0)
        self._job = job = _on_rows(knn, is_shared)
        self.training = training = read_training(job)
        self._indexes = make_indexes(job, training, method)
        self._is_usable = np.zeros(training.targets.shape, bool)
        for index in self._indexes:
            self._is_usable[index.sample.targets[:, None], index.members.rows] = True
        members, n_rows = training.members, len(training.input_rows)
        self._n_groups, self._groups = len(members.bounds) - 1, np.empty(n_rows, np.int64)
        self._groups[members.rows] = members.groups()
        self._weights = (
            np.nan_to_num(training.weights) if len(training.weights) else np.ones(n_rows)
        )
        self._folds = None if folding is None else folding.of_rows(job, training.input_rows)

    def _sums(self, values: Any) -> Floats:
        """Sum values shaped (targets, rows) into (groups, targets)."""
        return np.array([np.bincount(self._groups, row, self._n_groups) for row in values], float).T

    def _means(self, values: Floats, scored: Flags) -> Floats:
        weights = scored * self._weights
        return self._sums(np.where(scored, weights * values, 0)) / self._sums(weights)

    def _linear_squares(self, is_kept: Flags, folding: Folding | None) -> tuple[Floats, Flags]:
        """Give squared errors shaped (formulas, targets, rows), and the rows that all predict.

        A formula that predicts none of a model's rows has no error there, and no say.
        """
        scored, input_rows = self._is_usable & is_kept, self.training.input_rows
        is_read = np.zeros(len(input_rows), bool)
        is_read[input_rows] = scored.any(axis=0)
        fits = (estimate(_on_rows(job, is_read))[0] for job in self._linear)
        residuals = np.array([_held_out_residuals(fit, folding)[:, input_rows] for fit in fits])
        for is_predicted in ~np.isnan(residuals) & scored:
            scored &= is_predicted | (self._sums(is_predicted) == 0)[self._groups].T
        return residuals**2, scored

    def _blocks(self, seed: int) -> Ints:
        if self._folds is not None:
            return self._folds % _MOST_BLOCKS
        members, places = self.training.members, np.empty(len(self._groups), np.int64)
        places[members.rows] = np.arange(len(places)) - members.bounds[members.groups()]
        return dealt_folds(places, _MOST_BLOCKS, seed)

    def _choices(self, scored: Flags, seed: int) -> tuple[Ints, Ints]:
        """Give each target and row the places of the formula and the k that other blocks choose."""
        formulas, ks = np.zeros((2, *scored.shape), np.int64)
        blocks, folds, folding = self._blocks(seed), self._folds, self._folding
        if (
            folds is not None and folds.max(initial=0) < 2
        ):  # one other fold cannot be split in folds
            folds = folding = None
        for block in np.unique(blocks):
            is_held = blocks == block
            groups = self._groups[is_held]
            if len(self._linear) > 1:
                squares, shared = self._linear_squares(~is_held, folding)
                errors = np.stack([self._means(each, shared) for each in squares], axis=2)
                formulas[:, is_held] = least_error(errors)[groups].T
            if len(self._ks) > 1:
                others = [index.kept(~is_held[index.members.rows]) for index in self._indexes]
                errors = validation_errors(
                    self._job, self.training, others, self._ks, folds, scored
                )
                ks[:, is_held] = least_error(errors)[groups].T
        return formulas, ks

    def _std_error(self, differences: Floats, scored: Flags, n: Floats) -> tuple[Floats, Floats]:
        """Give the standard error of each model's mean difference, and its degrees of freedom.

        It is sqrt(n / (n - 1) × sum of (w × (d - mean))²) / sum of w. Folds named by a column may
        be clusters, so the same formula is applied to their sums, and the wider interval counts.
        """
        gaps = np.where(scored, differences - self._means(differences, scored)[self._groups].T, 0)
        shares, total = self._weights * gaps, self._sums(scored * self._weights)
        squares = self._sums(shares * (gaps if self._job.spec.frequency else shares))
        error, df = np.sqrt(squares * n / (n - 1)) / total, n - 1
        if self._folds is None or not (self._folding and isinstance(self._folding.folds, str)):
            return error, df
        in_folds = [self._folds == fold for fold in np.unique(self._folds)]
        squares = np.sum([self._sums(shares * is_in) ** 2 for is_in in in_folds], axis=0)
        count = np.sum([self._sums(scored & is_in) > 0 for is_in in in_folds], axis=0)
        clustered = np.sqrt(squares * count / (count - 1)) / total
        return np.fmax(error, clustered), np.where(clustered > error, count - 1, df)

    @np.errstate(all="ignore")
    def scores(self, seed: int) -> Scores:
        """Score every formula and every k, and the choice among each."""
        squares, scored = self._linear_squares(np.ones(len(self._groups), bool), self._folding)
        formulas, ks = self._choices(scored, seed)
        picks = Picks(ks, np.full(ks.shape, np.nan))
        knn_errors = validation_errors(
            self._job, self.training, self._indexes, self._ks, self._folds, scored, picks
        )
        linear_errors = np.stack([self._means(each, scored) for each in squares], axis=2)
        # Other blocks may be too few rows to choose by, and leave a formula that predicts none.
        linear_squares = np.take_along_axis(squares, formulas[None], 0)[0]
        overall = np.take_along_axis(squares, least_error(linear_errors)[self._groups].T[None], 0)
        linear_squares = np.where(np.isnan(linear_squares), overall[0], linear_squares)
        linear, knn = (self._means(each, scored) for each in (linear_squares, picks.errors))
        n = self._sums(scored * self._weights if self._job.spec.frequency else scored)
        error, df = self._std_error(picks.errors - linear_squares, scored, n)
        margin = error * t_critical(_LEVEL, df.ravel()).reshape(df.shape)
        margin += _ROUNDING * self._means(self.training.targets**2, scored)
        winners = np.select(
            [np.isnan(linear) & np.isnan(knn), np.isnan(knn), np.isnan(linear)], [np.nan, 0, 1], 2
        )
        winners[knn - linear > margin], winners[linear - knn > margin] = 0, 1
        return Scores(
            n.ravel(),
            linear_errors.reshape(n.size, len(self._linear)),
            knn_errors.reshape(n.size, len(self._ks)),
            *(values.ravel() for values in (linear, knn, error, winners)),
        )
