"""`compare`: linear models against nearest neighbours, on the same folds and rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pyarrow as pa

from fastols.data.columns.numbers import as_floats
from fastols.data.columns.rows import Rows
from fastols.data.output import tables
from fastols.data.output.report import Report, grid
from fastols.data.sources.views import ExtendedView
from fastols.errors import ArgumentError, listing
from fastols.estimators.neighbours.index import check_method
from fastols.estimators.neighbours.model import make_indexes, neighbour_job, optional_folding
from fastols.estimators.neighbours.training import Training, read_training
from fastols.estimators.neighbours.validation import check_ks, validation_errors
from fastols.fitting.analysis import Analysis
from fastols.fitting.estimation import estimate
from fastols.fitting.folds import Folding, least_error, split
from fastols.fitting.job import Job
from fastols.fitting.labels import Labels, as_formula
from fastols.inference import rowwise
from fastols.spec.arguments import JobOptions, make_job
from fastols_kernels.layout import Flags, Floats, Ints

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHARED = "\0shared"
_FIRST_MODELS = 10


def _best(errors: Floats) -> tuple[Floats, Floats]:
    """Give the place and the value of each row's least error, or NaN."""
    places = least_error(errors)
    least = errors[np.arange(len(errors)), places]
    return np.where(np.isnan(least), np.nan, places), least


class Comparison:
    """The cross-validated errors of some linear formulas and of KNN, for each group and target."""

    def __init__(
        self, job: Job, labels: Labels, formulas: list[str], ks: Ints, n: Floats, errors: Floats
    ) -> None:
        self._job, self._labels, self._formulas = job, labels, formulas  # KNN's is the last
        self._ks, self._n, self._errors = ks, n, errors
        self._linear, self._neighbours = np.hsplit(errors, [len(formulas) - 1])

    def errors(self) -> pa.Table:
        """Give `method, formula, k, n, mse`: a row for each formula, then for each k."""
        n_linear, n_models = len(self._formulas) - 1, len(self._labels)
        ks = np.concatenate([np.full(n_linear, np.nan), self._ks])
        formulas = self._formulas + self._formulas[-1:] * (len(self._ks) - 1)
        columns = {
            "method": tables.cycled(["linear"] * n_linear + ["knn"] * len(self._ks), 1, n_models),
            "formula": tables.cycled(formulas, 1, n_models),
            "k": tables.integers(np.tile(ks, n_models)),
            "n": tables.integers(np.repeat(self._n, len(ks))),
            "mse": tables.floats(self._errors),
        }
        return self._labels.table(columns, len(ks))

    def best(self) -> pa.Table:
        """Give `n, formula, linear_mse, k, knn_mse, winner`: the best of each kind."""
        (formulas, linear), (ks, neighbours) = _best(self._linear), _best(self._neighbours)
        winners, _ = _best(np.column_stack([linear, neighbours]))
        columns = {
            "n": tables.integers(self._n),
            "formula": tables.cycled(self._formulas, 1, 1).take(tables.integers(formulas)),
            "linear_mse": tables.floats(linear),
            "k": tables.integers(self._ks).take(tables.integers(ks)),
            "knn_mse": tables.floats(neighbours),
            "winner": tables.cycled(["linear", "knn"], 1, 1).take(tables.integers(winners)),
        }
        return self._labels.table(columns)

    def plot(self, key: Any = (), *, ax: Any = None) -> "Figure":
        """Draw KNN's error against 1/k, with a line for each formula. A batch needs a key."""
        from fastols.results.plots.validation import draw_errors

        model, labels = self._labels.one_model(key)
        linear = dict(zip(self._formulas[:-1], self._linear[model], strict=True))
        title = labels.headline(self._job.design)
        return draw_errors(title, self._ks, self._neighbours[model], linear, ax)

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self.errors().__arrow_c_stream__(requested_schema)

    def __repr__(self) -> str:
        more = len(self._labels) - _FIRST_MODELS
        rest = [[f"and {more:,} more"]] if more > 0 else []
        return repr(Report.of([grid(self.best()[:_FIRST_MODELS]), *rest]))


def _for_input_rows(job: Job, compute: Callable[[Rows], Any]) -> Any:
    return np.concatenate([compute(rows) for rows in job.source.read(job.inputs, job.threads)], -1)


def _on_shared_rows(jobs: Sequence[Job]) -> list[Job]:
    """Make each job drop the rows that any of them drops."""
    is_shared = np.all([_for_input_rows(job, job.usable) for job in jobs], axis=0)
    if is_shared.all():
        return list(jobs)
    marks = np.where(is_shared, np.float32(0), np.nan)
    return [
        replace(job, source=ExtendedView(job.source, _SHARED, marks), roles={_SHARED: _SHARED})
        for job in jobs
    ]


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
    predictions = columns_of(rowwise.predictions(fitted, None, 0.95))
    if job.weights is not None:
        predictions[:, ~_for_input_rows(job, job.usable)] = np.nan
    with np.errstate(invalid="ignore"):
        return _for_input_rows(job, job.design.target_values) - predictions


def _score(training: Training, residuals: Floats, frequency: bool) -> tuple[Flags, Floats, Floats]:
    """Score residuals shaped (formulas, targets, rows) on the rows that every formula predicts.

    Give those rows, their count and the errors. A formula that predicts none of a model's rows
    has no error there, and no say.
    """
    members, n_groups = training.members, len(training.members.bounds) - 1
    groups = np.empty(len(members.rows), np.int64)
    groups[training.input_rows[members.rows]] = members.groups()
    weights = np.ones(len(groups))
    if len(training.weights):
        weights[training.input_rows] = training.weights

    def sums(values: Any) -> Any:
        return np.array([np.bincount(groups, own, n_groups) for own in values]).T

    scored = np.empty(residuals.shape[1:], bool)
    is_known = ~np.isnan(training.targets) & ~np.isnan(training.coordinates).any(axis=0)
    scored[:, training.input_rows] = is_known
    scored &= weights > 0
    for own in ~np.isnan(residuals):
        scored &= own | (sums(own) == 0)[groups].T
    with np.errstate(all="ignore"):
        totals = sums(np.where(scored, weights, 0))
        errors = [sums(np.where(scored, weights * own**2, 0)) / totals for own in residuals]
    return scored, totals if frequency else sums(scored), np.stack(errors, axis=2)


def compare(
    data: Any = None,
    formulas: str | Sequence[str] | None = None,
    *,
    ks: Any = None,
    folds: int | str | None = None,
    seed: int = 0,
    knn_formula: str | None = None,
    weighting: str = "uniform",
    metric: str = "euclidean",
    scale: bool = False,
    **options: Unpack[JobOptions],
) -> Comparison:
    """Cross-validate linear formulas and KNN on the same folds and rows, for each group.

    Parameters
    ----------
    data, **options
        As for `ols`.
    formulas
        One formula or several, with the same targets.
    ks, folds, seed
        As for `NeighborModel.cross_validate`.
    knn_formula
        The model whose terms are KNN's dimensions; by default, the first formula.
    weighting, metric, scale
        As for `knn`.

    Examples
    --------
    >>> import fastols
    >>> data = {"x": range(-20, 21), "y": [x * x for x in range(-20, 21)]}
    >>> fastols.compare(data, "y ~ x", ks=[1, 2, 4]).best()["winner"].to_pylist()
    ['knn']
    """
    method, tried = check_method(weighting, metric, scale), check_ks(ks)
    given: list[Any] = list(formulas) if isinstance(formulas, list | tuple) else [formulas]
    if not given:
        raise ArgumentError("Pass at least one formula, such as 'y ~ a + b'.")
    given.append(given[0] if knn_formula is None else knn_formula)
    jobs = [make_job(data, given[0], second_pass="compare()", **options)]
    # The others share its source, since some libraries allow only one open stream.
    shared = None if data is None else jobs[0].source
    rest: dict[str, Any] = {name: value for name, value in options.items() if name != "filter"}
    jobs += [make_job(shared, own, **rest) for own in given[1:-1]]
    jobs.append(neighbour_job(shared, given[-1], **rest))
    targets = list(dict.fromkeys(" + ".join(job.design.targets) for job in jobs))
    if len(targets) > 1:
        raise ArgumentError(
            f"Errors on different targets cannot be compared, and these have {listing(targets)}."
        )
    folding = optional_folding(jobs[-1], folds, seed)
    *linear, job = _on_shared_rows(jobs)
    training = read_training(job)
    residuals = np.array([_held_out_residuals(estimate(own)[0], folding) for own in linear])
    scored, n, linear_errors = _score(training, residuals, job.frequency)
    indexes = make_indexes(job, training, method)
    errors = validation_errors(job, training, indexes, method, tried, folding, scored)
    labels = job.labels(training.keys)
    names = [own or as_formula(job.design, labels.targets) for own in given]
    errors = np.concatenate([linear_errors, errors], axis=2)
    return Comparison(job, labels, names, tried, n.ravel(), errors.reshape(-1, errors.shape[2]))
