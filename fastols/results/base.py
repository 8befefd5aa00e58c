"""What every result shares: it is a batch of models that keys name. Most predict, or are saved."""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    NoReturn,
    Self,
    TypeAlias,
    Unpack,
    get_args,
)

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import Rows
from fastols.data.sources.locations import Location
from fastols.data.sources.reading import ReadOptions
from fastols.errors import ArgumentError, UnknownKeyError, check_choice
from fastols.fitting.analysis import Analysis
from fastols.fitting.job import Job
from fastols.fitting.labels import Labels
from fastols.fitting.new_data import prediction_job
from fastols.fitting.taking import find_taken
from fastols.inference import accuracy, response
from fastols.inference.accuracy import Deviance, Forecaster, Loss, Observed
from fastols.inference.response import logarithms_of
from fastols.inference.rowwise import RowTables
from fastols.results.delivery import deliver_rows
from fastols.results.model_file import container
from fastols.results.model_file.container import Contents
from fastols.results.summary import status_counts
from fastols.spec.checks import check_weights, column_names, one_column
from fastols.spec.formula.parse import column_atom
from fastols_kernels.layout import Floats

Path: TypeAlias = str | os.PathLike[str]
Names: TypeAlias = str | Sequence[str] | None
# An analysis whose job has the new rows, and what makes their tables from it or from a shard of it.
Predictions: TypeAlias = tuple[Analysis[Any], Callable[[Analysis[Any]], RowTables]]
Scale: TypeAlias = Literal["model", "response"]

NO_RESPONSE_SCALE = (
    "scale='response' needs the spread of the errors, which this model does not estimate. "
    "Fit the logarithm with ols, or the target itself with glm."
)


def _refuse(reason: str, *_: Any, **__: Any) -> NoReturn:
    raise ArgumentError(reason)


class Results(ABC):
    """A model for each group and target, sorted by key and then by target."""

    _labels: Labels
    # Methods that users may look for in vain, each with the reason and what to do instead.
    # A class adds to those of its bases.
    _REFUSALS: ClassVar[Mapping[str, str]] = {}

    @abstractmethod
    def _select(self, key: Any) -> "Results":
        """Give the models of a key."""

    @abstractmethod
    def _statuses(self) -> Floats:
        """Give each model's place in `STATUSES`."""

    @abstractmethod
    def _headline(self) -> str:
        """Say what was fitted, in brief."""

    def _outcome(self) -> str:
        """Say how the fits went, in brief."""
        return status_counts(self._statuses())

    def _shaped(self, values: Any) -> Any:
        """Give an array that has a row for each model, or the row of a lone model."""
        return values if self._is_batch() else values[0]

    @abstractmethod
    def _is_batch(self) -> bool:
        """Tell whether arrays have a model axis."""

    @property
    def keys(self) -> pa.Table:
        """A row for each model: its key columns and its target."""
        return self._labels.table({})

    def __getitem__(self, key: Any) -> Self:
        """Give the model of a key: a value, or a tuple with one for each key column.

        With several targets, add the target's name to the key, or get all of the group's models.
        """
        return self._select(key)  # type: ignore[return-value]

    def take(self, keys: Any) -> Self:
        """Give some of the models, as a batch that is still sorted by key.

        Parameters
        ----------
        keys
            A list of keys as ``[key]`` takes them, or a table that has the key columns, such as
            some rows of ``statistics()``. Every group must keep one and the same target, or all.

        Examples
        --------
        >>> import fastols
        >>> fit = fastols.ols({"g": list("abc"), "y": [1, 2, 3]}, "y ~ 1", by="g")
        >>> list(fit.take(["c", "a"]))
        ['a', 'c']
        """
        return self[find_taken(keys, self._labels)]

    def __contains__(self, key: Any) -> bool:
        try:
            self._labels.select(key)
        except UnknownKeyError:
            return False
        return True

    def __iter__(self) -> Iterator[Any]:
        """Give the key of each model."""
        return map(self._labels.name_of, range(len(self._labels)))

    def __len__(self) -> int:
        return len(self._labels)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._headline()}: {self._outcome()}>"

    if not TYPE_CHECKING:  # so that a type checker reports a call of what is refused

        def __getattr__(self, name: str) -> Any:
            for kind in type(self).__mro__:
                if reason := vars(kind).get("_REFUSALS", {}).get(name):
                    return functools.partial(_refuse, reason)
            return object.__getattribute__(self, name)


class JobResults(Results):
    """The models of one job."""

    _job: Job

    def _headline(self) -> str:
        return self._labels.headline(self._job.design, self._job.spec.parsed)

    def _errors_name(self) -> str:
        """Name the kind of standard errors, if there are any."""
        return ""

    def _is_batch(self) -> bool:
        return bool(self._job.spec.grouping.names) or self._labels.per_group > 1


class NewRows(NamedTuple):
    """The arguments of `predict` that say which rows to read, and where their results go."""

    data: Any
    x: Any = None
    by: Any = None
    weights: Any = None
    keep: Names = None
    output: Path | None = None
    client: Any = None
    read_options: Mapping[str, Any] = {}

    @property
    def kept(self) -> list[str]:
        """The columns to copy."""
        return list(column_names("keep", self.keep))

    @property
    def filesystem(self) -> Any:
        """The file system of the rows and of the output."""
        return self.read_options.get("filesystem")

    def job(self, fitted: Job, with_noise: bool = False) -> Job:
        """Check the rows against a fit, and give the job of predicting them."""
        data, x, by, weights, _, _, client, read_options = self
        return prediction_job(
            fitted, data, x, by, weights, with_noise, self.kept, client, read_options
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


class Saved(Predictor):
    """Models that can be saved. A subclass names its `kind`, by which `load` finds it."""

    _kind: ClassVar[str]
    _KINDS: ClassVar[dict[str, type["Saved"]]] = {}

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls._kind, Saved._KINDS[kind] = kind, cls

    @abstractmethod
    def _contents(self) -> Contents:
        """Give what the model file holds."""

    @classmethod
    @abstractmethod
    def _restore(cls, table: pa.Table, description: dict[str, Any], home: Location) -> Self:
        """Undo `_contents`. A `ValueError` or a `LookupError` means that the file is damaged."""

    def save(self, path: Path, *, filesystem: Any = None) -> None:
        """Write the models to a Parquet file, which `fastols.load` reads.

        Parameters
        ----------
        path
            The file's path or URI.
        filesystem
            A file system from ``pyarrow.fs`` or fsspec, on which the path lies.
        """
        table, description = self._contents()
        description = {"kind": self._kind, **description}
        container.write(table, description, path, self._job.source.files, filesystem)
