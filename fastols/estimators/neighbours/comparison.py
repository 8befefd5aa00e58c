"""`compare`: linear models against nearest neighbours, on the same folds and rows."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pyarrow as pa

from fastols.data.output import tables
from fastols.data.output.report import Report, grid
from fastols.errors import ArgumentError, listing
from fastols.estimators.neighbours.contest import WINNERS, Contest, Scores
from fastols.estimators.neighbours.index import Metric, Weighting, check_method
from fastols.estimators.neighbours.model import at_edge, neighbour_job, optional_folding
from fastols.estimators.neighbours.validation import check_ks
from fastols.fitting.estimates import OK, TOO_FEW_ROWS
from fastols.fitting.folds import least_error
from fastols.fitting.job import Job, make_job
from fastols.fitting.labels import Labels, as_formula
from fastols.fitting.taking import job_of
from fastols.results.base import JobResults
from fastols.results.plots.validation import draw_errors
from fastols.spec.checks import whole_number
from fastols.spec.options import Columns, ModelArguments, RunOptions, WeightKind
from fastols_kernels.layout import Floats, Ints

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FIRST_MODELS = 10


def _best(errors: Floats) -> Floats:
    """Give the place of each row's least error, or NaN."""
    return np.where(np.isnan(errors).all(axis=1), np.nan, least_error(errors))


class Comparison(JobResults):
    """The cross-validated errors of some linear formulas and of KNN, for each group and target."""

    def __init__(
        self, job: Job, labels: Labels, formulas: list[str], ks: Ints, scores: Scores
    ) -> None:
        self._job, self._labels, self._formulas = job, labels, formulas  # KNN's is the last
        self._ks, self._scores = ks, scores

    def _statuses(self) -> Floats:
        return np.where(np.isnan(self._scores.winners), TOO_FEW_ROWS, OK).astype(float)

    def _select(self, key: Any) -> "Comparison":
        rows, labels = self._labels.select(key)
        scores = Scores._make(values[rows] for values in self._scores)
        job = job_of(self._job, key, labels)
        return Comparison(job, labels, self._formulas, self._ks, scores)

    def errors(self) -> pa.Table:
        """Give `method, formula, k, n, mse`: a row for each formula, then for each k."""
        n_linear, n_models = len(self._formulas) - 1, len(self._labels)
        ks = np.concatenate([np.full(n_linear, np.nan), self._ks])
        formulas = self._formulas + self._formulas[-1:] * (len(self._ks) - 1)
        columns = {
            "method": tables.cycled(["linear"] * n_linear + ["knn"] * len(self._ks), 1, n_models),
            "formula": tables.cycled(formulas, 1, n_models),
            "k": tables.integers(np.tile(ks, n_models)),
            "n": tables.integers(np.repeat(self._scores.n, len(ks))),
            "mse": tables.floats(np.hstack([self._scores.linear_errors, self._scores.knn_errors])),
        }
        return self._labels.table(columns, len(ks))

    def best(self) -> pa.Table:
        """Give `n, formula, linear_mse, k, at_edge, knn_mse, difference, std_error, winner`.

        The formula and k have the least errors. The two `mse` are those of the choice itself: each
        row is scored with a formula and a k that were chosen without it. The winner is "tie"
        unless KNN's less the linear differs from zero at the 5% level.
        """
        scores = self._scores
        formulas, places = _best(scores.linear_errors), _best(scores.knn_errors)
        ks = np.where(np.isnan(places), np.nan, self._ks[np.nan_to_num(places).astype(int)])
        columns = {
            "n": tables.integers(scores.n),
            "formula": tables.cycled(self._formulas, 1, 1).take(tables.integers(formulas)),
            "linear_mse": tables.floats(scores.linear),
            "k": tables.integers(ks),
            "at_edge": tables.flags(at_edge(ks, self._ks), 0),
            "knn_mse": tables.floats(scores.knn),
            "difference": tables.floats(scores.knn - scores.linear),
            "std_error": tables.floats(scores.std_error),
            "winner": tables.cycled(WINNERS, 1, 1).take(tables.integers(scores.winners)),
        }
        return self._labels.table(columns)

    def plot(self, key: Any = (), *, ax: Any = None) -> "Figure":
        """Draw KNN's error against 1/k, with a line for each formula. A batch needs a key."""
        model, labels = self._labels.one_model(key)
        linear = dict(zip(self._formulas[:-1], self._scores.linear_errors[model], strict=True))
        title = labels.headline(self._job.design)
        return draw_errors(title, self._ks, self._scores.knn_errors[model], linear, ax)

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self.errors().__arrow_c_stream__(requested_schema)

    def __repr__(self) -> str:
        more = len(self._labels) - _FIRST_MODELS
        rest = [[f"and {more:,} more"]] if more > 0 else []
        return repr(Report.of([grid(self.best()[:_FIRST_MODELS]), *rest]))


def compare(
    data: Any = None,
    formulas: str | Sequence[str] | None = None,
    *,
    y: Columns = None,
    x: Columns = None,
    by: Columns = None,
    weights: Columns = None,
    weight_kind: WeightKind = "variance",
    intercept: bool | None = None,
    ks: int | Iterable[int] | None = None,
    folds: int | str | None = None,
    seed: int = 0,
    knn_formula: str | None = None,
    weighting: Weighting = "uniform",
    metric: Metric = "euclidean",
    scale: bool = False,
    **options: Unpack[RunOptions],
) -> Comparison:
    """Cross-validate linear formulas and KNN on the same folds and rows, for each group.

    Parameters
    ----------
    data, y, x, by, weights, weight_kind, intercept, **options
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
    model = ModelArguments(y, x, by, weights, weight_kind, intercept)
    jobs = [make_job(data, given[0], model, options, "compare()")]
    # The others share its source, since some libraries allow only one open stream.
    shared = None if data is None else jobs[0].source
    rest: dict[str, Any] = {name: value for name, value in options.items() if name != "filter"}
    jobs += [make_job(shared, formula, model, rest) for formula in given[1:-1]]
    jobs.append(neighbour_job(shared, given[-1], model, rest))
    targets = list(dict.fromkeys(" + ".join(job.design.targets) for job in jobs))
    if len(targets) > 1:
        raise ArgumentError(
            f"Errors on different targets cannot be compared, and these have {listing(targets)}."
        )
    folding = optional_folding(jobs[-1], folds, seed)
    seed = whole_number("seed", seed, 0)
    *linear, job = jobs
    contest = Contest(linear, job, method, tried, folding)
    labels = job.labels(contest.training.keys)
    names = [formula or as_formula(job.design, labels.targets) for formula in given]
    return Comparison(job, labels, names, tried, contest.scores(seed))
