"""What every result shares: it is a batch of models that keys name. Most predict, or are saved."""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn, Self, TypeAlias, Unpack

import pyarrow as pa

from fastols.data.sources.locations import Location
from fastols.data.sources.reading import ReadOptions
from fastols.errors import ArgumentError, UnknownKeyError
from fastols.fitting.analysis import Analysis
from fastols.fitting.job import Job
from fastols.fitting.labels import Labels
from fastols.fitting.new_data import prediction_job
from fastols.inference.rowwise import RowTables
from fastols.results.delivery import deliver_rows
from fastols.results.model_file import container
from fastols.results.model_file.container import Contents
from fastols.results.summary import status_counts
from fastols.spec.checks import column_names
from fastols_kernels.layout import Floats

Path: TypeAlias = str | os.PathLike[str]
Names: TypeAlias = str | Sequence[str] | None
# An analysis whose job has the new rows, and what makes their tables from it or from a shard of it.
Predictions: TypeAlias = tuple[Analysis[Any], Callable[[Analysis[Any]], RowTables]]
Forecaster: TypeAlias = Callable[[Job], Iterator[pa.Table]]


def _refuse(reason: str, *_: Any, **__: Any) -> NoReturn:
    raise ArgumentError(reason)


class Results(ABC):
    """A model for each group and target, sorted by key and then by target."""

    _labels: Labels
    # Methods that users may look for in vain, each with the reason and what to do instead.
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
            if name in self._REFUSALS:
                return functools.partial(_refuse, self._REFUSALS[name])
            return object.__getattribute__(self, name)


class JobResults(Results):
    """The models of one job."""

    _job: Job

    def _headline(self) -> str:
        return self._labels.headline(self._job.design)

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

    @abstractmethod
    def _forecaster(self, job: Job) -> tuple[Job, Forecaster]:
        """Give a job of new rows as it must be read, and what predicts any part of its rows."""

    def _inputs(self, job: Job) -> list[Any]:
        """List the paths that an output must not replace."""
        return [*job.source.paths, *self._job.source.paths]


class LinearPredictor(Predictor):
    """Models that predict from estimates, here or on Dask's workers."""

    @abstractmethod
    def _point_predictions(self, job: Job, keep: Sequence[str]) -> Predictions:
        """Say how to predict a job's rows, with no intervals."""

    def _forecaster(self, job: Job) -> tuple[Job, Forecaster]:
        analysis, make = self._point_predictions(job, ())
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
        x: Any = None,
        by: Any = None,
        keep: Names = None,
        output: Path | None = None,
        client: Any = None,
        **read_options: Unpack[ReadOptions],
    ) -> pa.Table:
        """Predict each new row with its group's model, as `Fit.predict` does without intervals."""
        options: dict[str, Any] = dict(read_options)
        if options.pop("interval", None):
            raise ArgumentError(self._WHY_NO_INTERVALS)
        for name in ("level", "weights"):  # they bear only on intervals
            options.pop(name, None)
        rows = NewRows(data, x, by, None, keep, output, client, options)
        return self._deliver(self._point_predictions(rows.job(self._job), rows.kept), rows)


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
