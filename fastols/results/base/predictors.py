"""The bases of results that predict new rows, and are scored on them."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import (
    Any,
    ClassVar,
    Literal,
    TypeAlias,
    Unpack,
    get_args,
)

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import Rows
from fastols.data.sources.reading import ReadOptions
from fastols.errors import ArgumentError, check_choice
from fastols.fitting.analysis import Analysis
from fastols.fitting.job import Job
from fastols.fitting.labels import Labels
from fastols.inference import accuracy, response
from fastols.inference.accuracy import Deviance, Forecaster, Loss, Observed
from fastols.inference.response import logarithms_of
from fastols.inference.rowwise import RowTables
from fastols.results.base.batches import JobResults, Names, Path
from fastols.results.base.new_rows import NewRows
from fastols.results.delivery import deliver_rows
from fastols.spec.checks import check_weights, one_column
from fastols.spec.formula.parse import column_atom

# An analysis whose job has the new rows, and what makes their tables from it or from a shard of it.
Predictions: TypeAlias = tuple[Analysis[Any], Callable[[Analysis[Any]], RowTables]]
Scale: TypeAlias = Literal["model", "response"]

NO_RESPONSE_SCALE = (
    "scale='response' needs the spread of the errors, which this model does not estimate. "
    "Fit the logarithm with ols, or the target itself with glm."
)


class Predictor(JobResults):
    """Models that predict new rows."""

    predict: Callable[..., pa.Table]  # each kind spells out its own arguments
    _WEIGHS_RESPONSE: ClassVar[bool] = True  # undoing a logarithm needs each new row's weight

    @abstractmethod
    def _forecaster(self, job: Job) -> tuple[Job, Forecaster]:
        """Give a job of new rows as it must be read, and what predicts any part of its rows."""

    def _inputs(self, job: Job) -> list[Any]:
        """List the paths that an output must not replace."""
        return [*job.source.paths, *self._job.source.paths]

    def _scored_labels(self) -> Labels:
        """Name the models that `score` has a row for."""
        return self._labels

    def _scored_columns(self) -> list[str]:
        """List the columns that `_observed` reads, beside those of the targets."""
        return []

    def _observed(self, job: Job, rows: Rows) -> Observed:
        """Give what the predictions of some rows are compared with."""
        return Observed(job.design.target_values(rows))

    def _deviance(self) -> Deviance | None:
        """Give the deviance of a row, if the model has one."""
        return None

    def _loss(self) -> Loss | None:
        """Give a row's loss, whose mean is one more score, if the model has one."""
        return None

    def _response_forecaster(self, job: Job) -> tuple[Job, Forecaster]:
        """Do as `_forecaster` does, in the targets' own units."""
        raise ArgumentError(NO_RESPONSE_SCALE)

    def _other_columns(self, job: Job) -> list[str]:
        """List the columns, beside a job's own, that predicting its rows may read."""
        spec = self._job.spec
        names = [spec.roles.get("order_by"), *spec.parsed.absorbed_columns()]
        return [name for name in names if name and name in job.source.names]

    def _undoes_logarithms(self, scale: str) -> bool:
        check_choice("scale", scale, get_args(Scale))
        return scale == "response" and any(logarithms_of(self._job.design))

    def score(
        self,
        data: Any = None,
        *,
        x: Any = None,
        y: Any = None,
        by: Any = None,
        weights: str | None = None,
        scale: Scale = "model",
        **read_options: Unpack[ReadOptions],
    ) -> pa.Table:
        """Compare predictions with targets: `n, n_unscored, rmse, mae, bias, r2` for each model.

        `bias` is the mean of the prediction less the target. A row is unscored if it lacks either.
        A row whose key has no model is not counted.

        Parameters
        ----------
        data
            Rows with their targets, in any form that `ols` takes. Files stream.
        x, y, by
            In place of `data`: arrays of predictors, of targets and of keys.
        weights
            A column of weights. By default the rows count alike, unless the fit's weights are
            frequencies and `data` has their column.
        scale
            ``"response"`` compares in the units of a target before its logarithm, as in `predict`.
        **read_options
            As for `ols`.

        Examples
        --------
        >>> import fastols
        >>> fit = fastols.ols({"x": [1, 2, 3, 4], "y": [1, 3, 2, 4]}, "y ~ x")
        >>> row = fit.score({"x": [5, 0], "y": [4, 1]}).to_pylist()[0]
        >>> row["n"], round(row["rmse"], 4)
        (2, 0.5)
        """
        fitted, design, spec = self._job, self._job.design, self._job.spec
        if y is None and (data is None or (isinstance(data, np.ndarray) and not data.dtype.names)):
            raise ArgumentError("Pass the rows to score: a table, or arrays as x= and y=.")
        targets, extra = accuracy.target_atoms(design), self._scored_columns()
        if weights is not None and not isinstance(weights, str):
            raise ArgumentError("weights= takes the name of a column of the table.")
        if y is not None and (extra or weights):
            raise ArgumentError(
                f"This needs the column {(weights or extra[0])!r}, so pass a table."
            )
        needed = (
            [] if y is not None else [*targets, *map(column_atom, filter(None, [*extra, weights]))]
        )
        is_undone = self._undoes_logarithms(scale)
        # Listed as offsets, the columns are checked and converted as the predictors' are.
        widened = fitted.with_spec(design=replace(design, offsets=[*design.offsets, *needed]))
        job = NewRows(data, x, by, read_options=read_options).job(
            widened, is_undone and self._WEIGHS_RESPONSE
        )
        more = job.design.predictor_inputs
        job = job.with_spec(design=replace(design, target_atoms=targets, learnt=job.design.learnt))
        if weights is None and spec.frequency and spec.weights in job.source.names:
            weights = one_column("weights", spec.weights, job.source)
            check_weights(weights, job.source)
        job, forecast = (self._response_forecaster if is_undone else self._forecaster)(job)
        more = [*more, *filter(None, [weights]), *self._other_columns(job)]

        def observe(rows: Rows) -> Observed:
            if is_undone and y is None:
                pairs = zip(logarithms_of(design), self._observed(job, rows).values, strict=True)
                return Observed(np.array([log.undone(row) if log else row for log, row in pairs]))
            if y is None:
                return self._observed(job, rows)
            return Observed(accuracy.targets_of_array(y, design, rows.n_rows))

        scoring = accuracy.Scoring(
            forecast,
            observe,
            None if is_undone else self._deviance(),
            self._loss(),
            weights,
            spec.frequency and weights is not None,
        )
        return accuracy.score_table(job, self._scored_labels(), scoring, more)


class LinearPredictor(Predictor):
    """Models that predict from estimates, here or on Dask's workers."""

    @abstractmethod
    def _point_predictions(self, job: Job, keep: Sequence[str]) -> Predictions:
        """Say how to predict a job's rows, with no intervals."""

    def _forecaster(self, job: Job) -> tuple[Job, Forecaster]:
        analysis, make = self._point_predictions(job, ())
        return analysis.job, lambda part: make(analysis._replace(job=part))

    def _spreads(self, job: Job) -> response.Spreads:
        """Say how far each of a job's rows may lie from its prediction."""
        raise ArgumentError(NO_RESPONSE_SCALE)

    def _undone(
        self, predictions: Predictions, interval: str | None, keep: Sequence[str]
    ) -> Predictions:
        """Turn some predictions into those of the targets before their logarithms."""
        analysis, make = predictions
        return analysis, functools.partial(
            response.response_predictions,
            make=make,
            spreads=self._spreads(analysis.job),
            interval=interval,
            n_kept=len(keep),
            more=[*keep, *self._other_columns(analysis.job)],
        )

    def _response_forecaster(self, job: Job) -> tuple[Job, Forecaster]:
        analysis, make = self._undone(self._point_predictions(job, ()), None, ())
        return analysis.job, lambda part: make(analysis._replace(job=part))

    def _deliver(self, predictions: Predictions, rows: NewRows) -> pa.Table:
        analysis, make = predictions
        inputs = self._inputs(analysis.job)
        return deliver_rows(analysis, make, rows.output, inputs, rows.filesystem)


class PointPredictor(LinearPredictor):
    """Models whose predictions have no intervals."""

    _WHY_NO_INTERVALS: ClassVar[str]

    def predict(
        self,
        data: Any = None,
        *,
        scale: Scale = "model",
        x: Any = None,
        by: Any = None,
        weights: Any = None,
        keep: Names = None,
        output: Path | None = None,
        client: Any = None,
        **read_options: Unpack[ReadOptions],
    ) -> pa.Table:
        """Predict each new row with its group's model, as `Fit.predict` does without intervals."""
        options: dict[str, Any] = dict(read_options)
        if options.pop("interval", None):
            raise ArgumentError(self._WHY_NO_INTERVALS)
        options.pop("level", None)  # it bears only on intervals
        rows = NewRows(data, x, by, weights, keep, output, client, options)
        is_undone = self._undoes_logarithms(scale)
        predictions = self._point_predictions(rows.job(self._job, is_undone), rows.kept)
        if is_undone:
            predictions = self._undone(predictions, None, rows.kept)
        return self._deliver(predictions, rows)
