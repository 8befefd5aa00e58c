"""`knn`, and its result."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

import numpy as np
import pyarrow as pa

from fastols.data.output import tables
from fastols.data.output.files import deliver
from fastols.data.output.report import Report, grid
from fastols.data.sources.locations import Location
from fastols.data.sources.reading import ReadOptions
from fastols.engine.buffers import bounds_of, ranges
from fastols.engine.caching import cached
from fastols.engine.planting import Members
from fastols.errors import ArgumentError
from fastols.estimators.neighbours import querying
from fastols.estimators.neighbours.index import Index, Method, Metric, Weighting, check_method
from fastols.estimators.neighbours.storing import neighbour_contents, restore_neighbours
from fastols.estimators.neighbours.training import Training, find_samples, read_training
from fastols.estimators.neighbours.validation import (
    check_k,
    check_ks,
    check_possible,
    validation_errors,
)
from fastols.fitting.folds import Folding, changed_rows, check_folding, least_error
from fastols.fitting.gathering import Origin
from fastols.fitting.job import Job
from fastols.fitting.labels import model_numbers
from fastols.fitting.taking import job_of
from fastols.inference.accuracy import Forecaster
from fastols.inference.response import logarithms_of
from fastols.results.base import Names, NewRows, Path, Saved, Scale
from fastols.results.model_file.container import Contents
from fastols.results.model_tables import status_column
from fastols.results.plots.validation import draw_errors
from fastols.results.summary import rows_line
from fastols.spec.arguments import make_request
from fastols.spec.options import Columns, ModelArguments, RunOptions, WeightKind
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.linear.solve import NON_FINITE, OK, TOO_FEW_ROWS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FIRST_MODELS = 10


def neighbour_job(
    data: Any, formula: str | None, model: ModelArguments, options: Mapping[str, Any]
) -> Job:
    """Describe a job in which each level of a factor is a dimension."""
    request = make_request(data, formula, model, options).local("KNN")
    job = Job.of(request._replace(parsed=request.parsed._replace(keeps_levels=True)))
    if job.design.n_columns == 2:
        raise ArgumentError("Neighbours need a predictor to measure distance by.")
    return job


def make_indexes(job: Job, training: Training, method: Method) -> list[Index]:
    """Build the trees for every target."""
    samples = find_samples(training, job.spec.frequency)
    return [Index(training, sample, sample.members, method, job) for sample in samples]


def optional_folding(job: Job, folds: Any, seed: Any) -> Folding | None:
    """Check `folds`, which is None to leave out one row at a time."""
    return None if folds is None else check_folding(job, folds, seed)


def at_edge(ks: Floats, tried: Ints) -> Floats:
    """Give 1 where k is the largest tried, or the smallest but above 1. NaN stays NaN."""
    is_edge = (ks == tried[-1]) | ((ks == tried[0]) & (ks > 1))
    return (is_edge & (tried[0] < tried[-1])) + 0 * ks


def _of_groups(
    training: Training, groups: Ints, targets: Ints, keys: list[pa.Array]
) -> tuple[Ints, Training]:
    """Give the places of some groups' rows, and those rows with some of their targets."""
    starts = training.members.bounds[groups]
    sizes = training.members.bounds[groups + 1] - starts
    rows = training.members.rows[ranges(starts, sizes)]
    places = np.arange(len(training.origin.shifts))
    n_leading = 1 + len(training.coordinates)  # the weights, then the dimensions
    columns = np.concatenate([places[:n_leading], places[n_leading:][targets]])
    return rows, training._replace(
        coordinates=training.coordinates.take(rows, axis=1),
        targets=training.targets[np.ix_(targets, rows)],
        weights=training.weights[rows] if len(training.weights) else training.weights,
        input_rows=training.input_rows[rows],
        members=Members(np.arange(len(rows)), bounds_of(sizes)),
        keys=keys,
        origin=Origin._make(values[columns] for values in training.origin),
    )


class NeighborModel(Saved, kind="knn"):
    """A nearest-neighbour model for each group and target, sorted by key and then by target."""

    def __init__(
        self,
        job: Job,
        training: Training,
        indexes: list[Index],
        method: Method,
        ks: Ints,
        tried: Ints | None = None,
    ) -> None:
        self._job, self._method, self._ks = job, method, ks
        self._tried = tried  # the ks that cross-validation chose among
        self._named_folds: dict[str, Ints] = {}
        self._whole: tuple[NeighborModel, Ints] | None = None  # whose rows these are, if any
        self._labels = job.labels(training.keys)
        self._n, self._n_dropped, is_finite = np.empty((3, *ks.shape))
        for sample in (index.sample for index in indexes):
            for table, values in zip(
                (self._n, self._n_dropped, is_finite),
                (sample.n, sample.n_dropped, sample.is_finite),
                strict=True,
            ):
                table.T[sample.targets] = values
        status = np.where((ks > 0) & (ks <= self._n), OK, TOO_FEW_ROWS)
        self._status = np.where(is_finite, status, NON_FINITE)
        self._trained = querying.Trained(training, indexes, np.where(self._status == OK, ks, 0))

    @property
    def terms(self) -> list[str]:
        """The names of the dimensions."""
        return self._job.design.terms[self._job.design.intercept :]

    @property
    def k(self) -> Ints | int:
        """The number of neighbours, for each model of a batch; 0 if none could be chosen."""
        return self._ks.flatten() if self._is_batch() else int(self._ks[0, 0])

    def _statuses(self) -> Floats:
        return self._status.ravel()

    def _select(self, key: Any) -> "NeighborModel":
        models, labels = self._labels.select(key)
        groups, targets = map(
            np.unique, np.divmod(model_numbers(models), len(self._labels.targets))
        )
        targets = targets if len(groups) else np.arange(len(labels.targets))
        job = job_of(self._job, key, labels)
        keys = labels.keys if job.spec.grouping.names else []
        rows, training = _of_groups(self._trained.training, groups, targets, keys)
        indexes, ks = make_indexes(job, training, self._method), self._ks[np.ix_(groups, targets)]
        chosen = NeighborModel(job, training, indexes, self._method, ks, self._tried)
        chosen._labels, chosen._whole = labels, (self, rows)
        return chosen

    def statistics(self) -> pa.Table:
        """Give `status, n, n_dropped, k` for each model.

        If cross-validation chose k, `at_edge` says whether a better one may lie beyond those tried.
        """
        counts = {
            "n": self._n,
            "n_dropped": self._n_dropped,
            "k": np.where(self._ks, self._ks, np.nan),
        }
        columns = {name: tables.integers(values) for name, values in counts.items()}
        if self._tried is not None:
            columns["at_edge"] = tables.flags(at_edge(counts["k"].ravel(), self._tried), 0)
        return self._labels.table({"status": status_column(self._status), **columns})

    def summary(self) -> Report:
        """Describe the method and the rows, and list the first models."""
        weighting, metric, is_scaled = self._method
        votes = "alike" if weighting == "uniform" else "by inverse distance"
        opening = [
            self._headline(),
            f"{metric.capitalize()} distance on {'scaled' if is_scaled else 'unscaled'} "
            f"predictors; neighbours weigh {votes}",
            self._outcome(),
            rows_line(self._labels, self._n.ravel(), self._n_dropped.ravel()),
        ]
        if self._tried is not None:
            first, last = self._tried[[0, -1]]
            opening.append(f"Cross-validation chose k, from {first:,} to {last:,}")
        heading = [["The first models:"]] if len(self) > _FIRST_MODELS else []
        return Report.of([opening, *heading, grid(self.statistics()[:_FIRST_MODELS])])

    @cached
    def _on_response_scale(self) -> querying.Trained:
        """The models of the targets before their logarithms, whose mean needs no correction."""
        training, logarithms = self._trained.training, logarithms_of(self._job.design)
        pairs = zip(logarithms, training.targets, strict=True)
        targets = np.array([log.undone(values) if log else values for log, values in pairs])
        training = training._replace(targets=targets)
        indexes = make_indexes(self._job, training, self._method)
        return querying.Trained(training, indexes, self._trained.ks, logarithms)

    def _forecaster(self, job: Job) -> tuple[Job, Forecaster]:
        return job, partial(querying.predictions, trained=self._trained)

    def _response_forecaster(self, job: Job) -> tuple[Job, Forecaster]:
        return job, partial(querying.predictions, trained=self._on_response_scale)

    def _answer(self, rows: NewRows, answer: Callable[[Job], Iterator[pa.Table]]) -> pa.Table:
        job = rows.job(self._job)
        return deliver(answer(job), rows.output, self._inputs(job), rows.filesystem)

    def predict(
        self,
        data: Any = None,
        *,
        scale: Scale = "model",
        x: Any = None,
        by: Any = None,
        spread: bool = False,
        keep: Names = None,
        output: Path | None = None,
        **read_options: Unpack[ReadOptions],
    ) -> pa.Table:
        """Give each new row the mean target of its nearest rows in its group, in input order.

        A row is null if it has a null, or a level or a key that its model never saw.

        Parameters
        ----------
        data
            The new rows, in any form that `knn` takes.
        scale
            ``"response"`` averages a target such as ``log(y)`` in the units of `y`.
        x, by
            In place of `data`: an array of predictors, and one of keys.
        spread
            Add the standard deviation of the neighbours' targets, under the same weights.
        keep, output, **read_options
            As for `Fit.predict`.

        Examples
        --------
        >>> import fastols
        >>> model = fastols.knn(x=[-1, 1], y=[0, 10], k=1)
        >>> model.predict(x=[0, 2], spread=True).to_pydict()
        {'prediction': [5.0, 10.0], 'spread': [5.0, 0.0]}
        """
        rows = NewRows(data, x, by, None, keep, output, None, read_options)
        trained = self._on_response_scale if self._undoes_logarithms(scale) else self._trained
        return self._answer(
            rows, lambda job: querying.predictions(job, trained, bool(spread), rows.kept)
        )

    def neighbors(
        self,
        data: Any = None,
        *,
        x: Any = None,
        by: Any = None,
        output: Path | None = None,
        **read_options: Unpack[ReadOptions],
    ) -> pa.Table:
        """List each new row's k nearest training `rows`, counted from 0, and their `distances`.

        The nearest comes first, and among ties the earliest. The arguments are those of `predict`.

        Examples
        --------
        >>> import fastols
        >>> fastols.knn(x=[1, 5, 6], y=[0, 1, 2], k=2).neighbors(x=[7]).to_pylist()
        [{'rows': [2, 1], 'distances': [1.0, 2.0]}]
        """
        rows = NewRows(data, x, by, output=output, read_options=read_options)
        return self._answer(rows, partial(querying.neighbour_lists, trained=self._trained))

    def _errors(self, ks: Any, folds: Any, seed: Any) -> tuple[Ints, Floats]:
        job, (training, indexes, *_), tried = self._job, self._trained, check_ks(ks)
        if ks is not None:
            check_possible(job, training, tried[-1])
        folding = optional_folding(job, folds, seed)
        row_folds = None if folding is None else self._folds_of_rows(folding)
        return tried, validation_errors(job, training, indexes, tried, row_folds)

    def _folds_of_rows(self, folding: Folding) -> Ints:
        """Give each training row's fold. A column is read now, so the rows must be unchanged."""
        if self._whole:
            batch, rows = self._whole
            return batch._folds_of_rows(folding)[rows]
        job, training = self._job, self._trained.training
        if not isinstance(folding.folds, str):
            return folding.of_rows(job, training.input_rows)
        job.source.check_rereadable("Cross-validation by a column")
        if not training.has_rows_of(read_training(job)):
            raise changed_rows()
        folds = folding.of_rows(job, training.input_rows)
        if not np.array_equal(self._named_folds.setdefault(folding.folds, folds), folds):
            raise changed_rows()
        return folds

    def cross_validate(
        self, ks: int | Iterable[int] | None = None, folds: int | str | None = None, seed: int = 0
    ) -> pa.Table:
        """Give `k, mse` for each model and k: the mean squared error on held-out rows.

        Parameters
        ----------
        ks
            The numbers of neighbours to try; by default 1 to 50.
        folds
            A number of random folds, or a column that names each row's. By default one row is
            left out at a time.
        seed
            The same seed gives the same folds.

        Examples
        --------
        >>> import fastols
        >>> fastols.knn(x=[1, 2, 4], y=[1, 2, 5], k=1).cross_validate([2])["mse"].to_pylist()
        [6.5]
        """
        tried, errors = self._errors(ks, folds, seed)
        columns = {"k": tables.integers(np.tile(tried, len(self))), "mse": tables.floats(errors)}
        return self._labels.table(columns, len(tried))

    def plot(
        self,
        key: Any = (),
        *,
        ks: int | Iterable[int] | None = None,
        folds: int | str | None = None,
        seed: int = 0,
        ax: Any = None,
    ) -> "Figure":
        """Draw one model's cross-validated error against 1/k. A batch needs the model's key."""
        model, labels = self._labels.one_model(key)
        tried, errors = self._errors(ks, folds, seed)
        title = labels.headline(self._job.design)
        return draw_errors(title, tried, errors.reshape(len(self), -1)[model], {}, ax)

    def _contents(self) -> Contents:
        training = self._trained.training
        return neighbour_contents(self._job, training, self._method, self._ks, self._tried)

    @classmethod
    def _restore(cls, table: pa.Table, description: dict[str, Any], home: Location) -> Self:
        job, training, method, ks = restore_neighbours(table, description, home)
        indexes, ends = make_indexes(job, training, method), description.get("range_of_ks")
        return cls(job, training, indexes, method, ks, ends and check_ks(ends))

    def _outcome(self) -> str:
        counts = super()._outcome()
        if self._tried is not None and (
            n_edges := at_edge(self._ks.astype(np.float64), self._tried).sum()
        ):
            counts += f"; {n_edges:,.0f} with k at the edge of those tried"
        return counts


def knn(
    data: Any = None,
    formula: str | None = None,
    *,
    y: Columns = None,
    x: Columns = None,
    by: Columns = None,
    weights: Columns = None,
    weight_kind: WeightKind = "variance",
    intercept: bool | None = None,
    k: int | Literal["cv"] = 5,
    weighting: Weighting = "uniform",
    metric: Metric = "euclidean",
    scale: bool = False,
    ks: int | Iterable[int] | None = None,
    folds: int | str | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> NeighborModel:
    """Keep each group's rows in a KD-tree, to predict from the k nearest.

    Points that tie at the k-th distance share the places that are left, so row order never matters.

    Parameters
    ----------
    data, formula, y, x, by, weights, weight_kind, intercept, **options
        The data and the model, as for `ols`. Each term, or level of a factor, is a dimension.
    k
        The number of neighbours, or ``"cv"`` to choose each model's by cross-validation.
    weighting
        ``"uniform"``, or ``"distance"`` to weigh each neighbour by its inverse distance.
    metric
        ``"euclidean"``, ``"manhattan"`` or ``"chebyshev"``.
    scale
        Whether to divide each dimension by its standard deviation in the group.
    ks, folds, seed
        With ``k="cv"``, the arguments of `NeighborModel.cross_validate`.

    Examples
    --------
    >>> import fastols
    >>> model = fastols.knn({"x": [1, 2, 3, 4], "y": [1, 3, 2, 4]}, "y ~ x", k=2)
    >>> model.predict({"x": [1.2, 3.9]})["prediction"].to_pylist()
    [2.0, 3.0]
    """
    method, is_chosen = check_method(weighting, metric, scale), isinstance(k, str) and k == "cv"
    if not is_chosen and (ks is not None or folds is not None):
        raise ArgumentError("ks= and folds= say how to choose k, so they go with k='cv'.")
    tried = check_ks(ks) if is_chosen else np.array([check_k("k, unless it is 'cv',", k)])
    job = neighbour_job(
        data, formula, ModelArguments(y, x, by, weights, weight_kind, intercept), options
    )
    folding, training = optional_folding(job, folds, seed), read_training(job)
    check_possible(job, training, tried[0])
    indexes = make_indexes(job, training, method)
    chosen = np.full((len(training.members.bounds) - 1, len(training.targets)), tried[0])
    if is_chosen:
        row_folds = None if folding is None else folding.of_rows(job, training.input_rows)
        errors = validation_errors(job, training, indexes, tried, row_folds)
        chosen = np.where(np.isnan(errors).all(axis=2), 0, tried[least_error(errors)])
    return NeighborModel(job, training, indexes, method, chosen, tried if is_chosen else None)
