"""The bases of results that predict new rows, and are scored on them."""

import functools
import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import (
    Any,
    ClassVar,
    Literal,
    Self,
    TypeAlias,
    Unpack,
    get_args,
)

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import Rows
from fastols.data.sources.reading import ReadOptions
from fastols.errors import ArgumentError, DataError, check_choice
from fastols.fitting.analysis import Analysis
from fastols.fitting.job import Job
from fastols.fitting.labels import Labels
from fastols.inference import accuracy, response, smearing
from fastols.inference.accuracy import Deviance, Forecaster, Loss, Observed
from fastols.inference.response import logarithms_of
from fastols.inference.rowwise import RowTables
from fastols.results.base.batches import JobResults, Names, Path
from fastols.results.base.new_rows import NewRows
from fastols.results.delivery import deliver_rows
from fastols.spec.checks import check_weights, one_column
from fastols.spec.formula.parse import column_atom
from fastols_kernels.layout import Floats

# An analysis whose job has the new rows, and what makes their tables from it or from a shard of it.
Predictions: TypeAlias = tuple[Analysis[Any], Callable[[Analysis[Any]], RowTables]]
Scale: TypeAlias = Literal["model", "response"]

NO_RESPONSE_SCALE = (
    "scale='response' needs the spread of the errors, which this model does not have. "
    "Fit the logarithm with ols, or the target itself with glm."
)
_NO_SMEARING = (
    "This model's residuals are not at hand, so scale='response' takes them to be normal. If they "
    "are skewed, its totals will be off. Fit from a table or a file that can be read again."
)


class Predictor(JobResults):
    """Models that predict new rows."""

    predict: Callable[..., pa.Table]  # each kind spells out its own arguments
    # Undoing a logarithm gives a mean, which depends on the row's weight and on the residuals.
    _WEIGHS_RESPONSE: ClassVar[bool] = True
    _HAS_OWN_ROWS: ClassVar[bool] = False  # each row of the job belongs to one model of a target
    # Arrays with a row for each model, which any kind may have. `[key]` and `save` keep them.
    _extras: Mapping[str, Floats] = {}

    def __getitem__(self, key: Any) -> Self:
        chosen = super().__getitem__(key)
        if self._extras:
            rows = self._labels.select(key)[0]
            chosen._extras = {name: values[rows] for name, values in self._extras.items()}
        return chosen

    def _smearing(self) -> Floats | None:
        """Give each model's smearing, if some target is a logarithm and its residuals are known."""
        return None

    def _noise(self) -> Floats | None:
        """Give each model's residual standard deviation, if a new row's error may be normal."""
        return None

    def _needs_weights(self, is_undone: bool) -> bool:
        return is_undone and self._WEIGHS_RESPONSE and self._noise() is not None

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
            widened, self._needs_weights(is_undone)
        )
        more = job.design.predictor_inputs
        job = job.with_spec(design=replace(design, target_atoms=targets, learnt=job.design.learnt))
        if weights is None and spec.frequency and spec.weights in job.source.names:
            weights = one_column("weights", spec.weights, job.source)
            check_weights(weights, job.source)
        job, forecast = (self._response_forecaster if is_undone else self._forecaster)(job)
        more = [*more, *filter(None, [weights]), *self._other_columns(job)]

        @functools.cache
        def given(n_rows: int) -> Floats:
            return accuracy.targets_of_array(y, design, n_rows)

        def observe(rows: Rows, span: slice) -> Observed:
            if y is not None:
                return Observed(given(rows.n_rows)[:, span])
            observed = self._observed(job, rows.take(span))
            if not is_undone:
                return observed
            pairs = zip(logarithms_of(design), observed.values, strict=True)
            return Observed(np.array([log.undone(row) if log else row for log, row in pairs]))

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
        """Say how far each of a job's rows may lie from its prediction, if the model tells."""
        if (noise := self._noise()) is None:
            return response.no_spreads
        return functools.partial(response.spreads_of_groups, noise=noise)

    def _sure_rss(self) -> Floats | None:
        """Give each model's RSS where it is sure, by which a second pass knows its rows."""
        return None

    def _is_smeared(self) -> bool:
        is_mean = self._WEIGHS_RESPONSE and self._deviance() is None
        return self._HAS_OWN_ROWS and is_mean and bool(response.rates_of(self._job.design).any())

    def _residuals(self, fitted: Job) -> smearing.Residuals | None:
        """Sum the residuals of a job's rows, unless those are gone."""
        try:
            analysis, make = self._point_predictions(smearing.predicting_itself(fitted), ())
            return smearing.measure(analysis, make, self._spreads(analysis.job), fitted)
        except DataError:
            return None

    def _smearing(self) -> Floats | None:
        if "smearing" not in self._extras and self._is_smeared():
            if (residuals := self._residuals(self._job)) is None:
                return None
            rates = np.tile(response.rates_of(self._job.design), self._labels.n_groups)
            if (rss := self._sure_rss()) is not None:
                expected = rates**2 * rss
                if (abs(residuals.squares - expected) > 1e-4 * expected).any():
                    return None  # the rows were edited after the fit
            self._extras = {**self._extras, "smearing": residuals.smearing}
        return self._extras.get("smearing")

    def _undone(
        self, predictions: Predictions, interval: str | None, keep: Sequence[str]
    ) -> Predictions:
        """Turn some predictions into those of the targets before their logarithms."""
        analysis, make = predictions
        smears = self._smearing()
        if smears is None and self._WEIGHS_RESPONSE and self._noise() is None:
            raise ArgumentError(NO_RESPONSE_SCALE)
        if smears is None and self._is_smeared():
            warnings.warn(_NO_SMEARING, stacklevel=4)
        return analysis, functools.partial(
            response.response_predictions,
            make=make,
            spreads=self._spreads(analysis.job),
            smearing=None if smears is None else np.nan_to_num(smears, posinf=np.inf),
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
    _HAS_OWN_ROWS = True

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
        predictions = self._point_predictions(
            rows.job(self._job, self._needs_weights(is_undone)), rows.kept
        )
        if is_undone:
            predictions = self._undone(predictions, None, rows.kept)
        return self._deliver(predictions, rows)
