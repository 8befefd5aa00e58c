"""`Selection`: the subsets that a search found."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
import pyarrow as pa

from fastols.data.output import tables
from fastols.data.output.report import Report
from fastols.engine import workers
from fastols.engine.buffers import bounds_of, empty
from fastols.engine.unit_factors import fit_subsets
from fastols.errors import ArgumentError, check_choice
from fastols.estimators.selection import coding, criteria, submodels, summaries
from fastols.estimators.selection.candidates import Candidates
from fastols.estimators.selection.found import Found, places_within
from fastols.estimators.selection.stepping import Steps
from fastols.fitting import folds
from fastols.fitting.analysis import Analysis
from fastols.fitting.job import Job
from fastols.fitting.labels import model_numbers
from fastols.fitting.models import Models
from fastols.inference.prediction import dense_predictions
from fastols.results.base import JobResults, PointPredictor, Predictions
from fastols.results.fit import Fit
from fastols.results.plots.selections import draw_selection
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.selection.subsets import Bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Choice: TypeAlias = Literal["aic", "bic", "cp", "adj_r2", "cv"]

_BLOCK = 2**14  # subsets at a time, so that NumPy reuses the pages of its temporaries


class Searched(NamedTuple):
    """The full model, and its terms."""

    analysis: Analysis
    candidates: Candidates
    usual: Analysis | None  # in the formula's coding, if the search needed all of the levels


def _are_close(first: Floats, second: Floats) -> bool:
    return first.shape == second.shape and np.allclose(first, second, 1e-6, 0, equal_nan=True)


def _of_models(subsets: Any, models: slice | Ints) -> Any:
    """Give the subsets or the steps of some models, and number those models from 0."""
    numbers = model_numbers(models)
    some = subsets.take(np.isin(subsets.owners, numbers))
    return some._replace(owners=np.searchsorted(numbers, some.owners))


class Selection(JobResults):
    """The subsets that a search found, for one model or for each of a batch.

    Examples
    --------
    >>> import fastols
    >>> data = {"a": [1, 2, 3, 4, 5, 6], "b": [1, 0, 0, 1, 1, 0], "y": [2, 4, 7, 8, 11, 12]}
    >>> found = fastols.best_subset(data, y="y", x=["a", "b"])
    >>> found.models()["terms"].to_pylist()
    [[], ['a'], ['a', 'b']]
    >>> found.best("bic").terms
    ['Intercept', 'a']
    """

    def __init__(
        self,
        searched: Searched,
        found: Found,
        criterion: str | None,
        by_size: Callable[[Models], Found],
    ) -> None:
        self._analysis, self._candidates, self._usual = searched
        self._job, _, self._labels = self._analysis
        self._found = found
        self._fold_norms: dict[folds.Folding, Floats] = {}
        self._criterion, self._by_size = criterion, by_size

    def _statuses(self) -> Floats:
        return self._analysis.models.status

    def _select(self, key: Any) -> Self:
        rows, chosen = self._labels.select(key)[0], copy.copy(self)
        chosen._analysis = self._analysis.select(key)
        chosen._usual = self._usual and self._usual.select(key)
        chosen._job, _, chosen._labels = chosen._analysis
        chosen._found, chosen._fold_norms = _of_models(self._found, rows), {}
        return chosen

    @property
    def terms(self) -> list[str]:
        """The names of the candidate terms."""
        return list(self._candidates.names)

    def _term_lists(self, found: Found) -> pa.Array:
        places = empty(*found.members.shape, dtype=np.int16)
        places[:] = np.arange(len(self.terms), dtype=np.int16)
        chosen = pa.array(places.ravel()).filter(tables.booleans(found.members))
        names = tables.cycled(self.terms, 1, 1).take(chosen)
        offsets = tables.integers(bounds_of(found.sizes)).cast(pa.int32())
        return pa.ListArray.from_arrays(offsets, names, mask=tables.booleans(np.isnan(found.rss)))

    def _measures(self, owners: Ints, rss: Floats, ranks: Floats) -> dict[str, pa.Array]:
        columns: dict[str, Floats] = defaultdict(lambda: empty(len(rss)))
        for start in range(0, max(len(rss), 1), _BLOCK):
            rows = slice(start, start + _BLOCK)
            block = criteria.measures(self._analysis.models, owners[rows], rss[rows], ranks[rows])
            for name, values in block.items():
                columns[name][rows] = values
        return {name: tables.floats(values) for name, values in columns.items()}

    def models(self) -> pa.Table:
        """Give a row for each subset: its size, its place, its terms and its criteria.

        A model with nothing to search has one row of nulls.
        """
        found, labels = self._found, self._analysis.labels
        lacking = np.flatnonzero(np.bincount(found.owners, minlength=len(labels)) == 0)
        at = np.searchsorted(found.owners, lacking)
        fields: Any = found
        fills: Any = (lacking, 0, 0, np.nan, np.nan, 0, False)
        if len(lacking):
            found = Found(
                *(
                    np.insert(field, at, fill, axis=0)
                    for field, fill in zip(fields, fills, strict=True)
                )
            )
        blank, spans = 0 * found.rss, workers.spans(len(found.rss), _BLOCK) or [slice(0, 0)]
        makers: list[Callable[[], Any]] = [
            lambda: self._measures(found.owners, found.rss, found.ranks),
            *(partial(self._term_lists, found.take(span)) for span in spans),
        ]
        measures, *terms = tables.side_by_side(makers, len(blank), self._analysis.job.threads)
        columns = {
            "size": tables.integers(found.sizes + blank),
            "place": tables.integers(found.places + blank),
            "terms": pa.chunked_array(terms),
            **measures,
            "exact": tables.flags(found.is_exact + blank, 0),
        }
        return labels.table_of(found.owners, columns)

    def _errors(self, n_folds: Any, seed: Any) -> Floats:
        """Give each model's cross-validated mean squared error at each size."""
        folding = folds.check_folding(self._analysis.job, n_folds, seed)
        split = folds.split(self._analysis, folding)
        # The same rows can fall in other folds, if their order or the column of folds was edited.
        sizes = split.held_out.unit_factors.norms
        if not _are_close(self._fold_norms.setdefault(folding, sizes), sizes):
            raise folds.changed_rows()
        found = self._by_size(split.training)
        found = found.take(found.places == 1)
        unit_factors = split.training.unit_factors
        slopes = np.full(
            (len(split.owners), len(self.terms) + 1, self._candidates.terms.n_columns), np.nan
        )
        slopes[found.owners, found.sizes] = fit_subsets(
            unit_factors, self._candidates.terms, found.owners, found.members, True
        )[2]
        errors = split.squared_errors(slopes)
        is_tried = np.zeros(errors.shape, bool)
        is_tried[found.owners, found.sizes] = True
        return split.mean_errors(np.where(is_tried, errors, np.nan), len(self._analysis.labels))

    def cross_validate(self, folds: int | str = 10, seed: int = 0) -> pa.Table:
        """Give each size's mean squared error on held-out rows, repeating the search in each fold.

        Parameters
        ----------
        folds
            The number of folds, or a column that names each row's fold.
        seed
            The same seed gives the same folds.
        """
        terms, errors = self._candidates.terms, self._errors(folds, seed)
        sizes = np.arange(max(terms.min_size, self._candidates.forced.sum()), terms.max_size + 1)
        columns = {
            "size": tables.integers(np.tile(sizes, len(errors))),
            "mse": tables.floats(errors[:, sizes]),
        }
        return self._analysis.labels.table(columns, len(sizes))

    def _fit(self, owners: Ints, members: Bytes) -> Fit:
        """Fit one subset of each model. A model that has none keeps every term."""
        chosen = np.ones((len(self._analysis.labels), len(self.terms)), np.int8)
        chosen[owners] = members
        if self._usual:
            return Fit(coding.fresh_fits(self._usual, self._analysis, self.terms, chosen > 0))
        return Fit(submodels.of_columns(self._analysis, self._candidates.columns_of(chosen)))

    def best(
        self,
        criterion: Choice | None = None,
        *,
        size: int | None = None,
        folds: int | str = 10,
        seed: int = 0,
    ) -> Fit:
        """Give the best of the subsets that were found, as a fit to the same rows.

        Parameters
        ----------
        criterion
            ``"aic"``, ``"bic"``, ``"cp"``, ``"adj_r2"``, or ``"cv"`` to choose the size by
            cross-validation. By default that of the search, or else BIC. After `stepwise`, the
            default is the model at which the steps stopped.
        size
            In place of a criterion: the number of terms.
        folds, seed
            As for `cross_validate`.
        """
        return self._fit(*self._choose(criterion, size, folds, seed))

    def _choose(
        self, criterion: str | None, size: int | None, folds: int | str, seed: int
    ) -> tuple[Ints, Bytes]:
        """Give the models that have a subset to choose, and their choices."""
        found, models = self._found, self._analysis.models
        chosen_by = criterion or self._criterion or "bic"
        check_choice("criterion", chosen_by, (*criteria.CRITERIA, "cv"))
        if size is not None:
            found = found.take(found.sizes == size)
            if not len(found.owners):
                raise ArgumentError(
                    f"The search found no model of size {size!r}. The table `models()` lists them."
                )
            scores = found.rss
        elif chosen_by == "cv":
            scores = self._errors(folds, seed)[found.owners, found.sizes]
        else:
            check_has_cp(models, chosen_by)
            scores = found.scores(models, chosen_by)
        found = found.take(np.lexsort((found.rss, found.sizes, scores, found.owners)))
        found = found.take(places_within(found.owners) == 1)
        return found.owners, found.members

    def summary(self) -> Report:
        """List one model's best subsets, or say how often a batch chose each term."""
        _, members = self._choose(None, None, 10, 0)
        opening = [self._headline(), self._outcome()]
        if len(self._labels) != 1:
            return summaries.summarise_choices(opening, self.terms, members)
        found, criterion = self._found, self._criterion or "bic"
        scores = found.scores(self._analysis.models, criterion)
        best = copy.copy(self)
        best._found = found.take(np.lexsort((found.sizes, scores))[: summaries.MOST_SUBSETS])
        return summaries.summarise_subsets(opening, self.terms, members, best.models(), criterion)

    def plot(self, key: Any = ()) -> "Figure":
        """Draw the criteria by size, and the terms chosen. In a batch, `key` names the model."""
        model, analysis = self._analysis.one_model(key)
        found = self._found.take(self._found.owners == model)
        measures = criteria.measures(self._analysis.models, found.owners, found.rss, found.ranks)
        return draw_selection(analysis, self.terms, found.members, measures)

    def _outcome(self) -> str:
        found, n_models = self._found, len(self._analysis.labels)
        n_lacking = n_models - len(np.unique(found.owners))
        notes = [
            f"{len(found.owners):,} subset{'s' * (len(found.owners) != 1)}"
            + (f" of {n_models:,} models" if n_models != 1 else "")
        ]
        notes += [f"{n_lacking:,} with nothing to search"] * bool(n_lacking) + ["not exact"] * (
            not found.is_exact.all()
        )
        return ", ".join(notes)

    def __repr__(self) -> str:
        return f"<Selection {self._headline()}: {self._outcome()}>"


def check_has_cp(models: Models, criterion: str | None) -> None:
    """Refuse Cp if no model can give the variance that it needs."""
    if criterion == "cp" and len(models.n) and not (models.rse > 0).any():
        raise ArgumentError(
            "Cp needs the full model's residual variance, and there is none. Use 'aic' or 'bic'."
        )


class Enumeration(Selection, PointPredictor):
    """A `Selection` that visited every subset.

    It predicts with the weighted mean of the subsets in `models()`.
    """

    _WHY_NO_INTERVALS = "A mean of subsets has no intervals. Predict with best() for those."

    def __init__(self, *selection: Any, counts: Floats, probabilities: Floats) -> None:
        super().__init__(*selection)
        self._counts, self._probabilities = counts, probabilities

    def _select(self, key: Any) -> Self:
        rows, chosen = self._labels.select(key)[0], super()._select(key)
        chosen._counts, chosen._probabilities = self._counts[rows], self._probabilities[rows]
        return chosen

    @property
    def n_models(self) -> int:
        """The number of subsets that each model has."""
        return int(self._counts.max(initial=0))

    def inclusion(self) -> pa.Table:
        """Give each term's share of all subsets' weights, which are exp(-criterion / 2)."""
        columns = {
            "term": tables.cycled(self.terms, 1, len(self._counts)),
            "probability": tables.floats(self._probabilities),
        }
        return self._analysis.labels.table(columns, len(self.terms))

    def _point_predictions(self, job: Job, keep: Sequence[str]) -> Predictions:
        found, models = self._found, self._analysis.models
        scores = found.scores(models, str(self._criterion))
        weights = (scores[np.arange(len(scores)) - found.places + 1] / scores) ** (
            models.n[found.owners] / 2
        )
        unit_factors = models.unit_factors
        each = fit_subsets(unit_factors, self._candidates.terms, found.owners, found.members, True)[
            2
        ]
        slopes = np.zeros((len(models.n), each.shape[1]))
        np.add.at(slopes, found.owners, each * weights[:, None])
        with np.errstate(invalid="ignore"):
            slopes /= np.bincount(found.owners, weights, len(slopes))[:, None]
        mean = submodels.of_slopes(self._analysis, slopes)
        return mean._replace(job=job), partial(dense_predictions, keep=keep)


class StepwiseSelection(Selection):
    """A `Selection` that was reached step by step."""

    def __init__(self, *selection: Any, steps: Steps) -> None:
        super().__init__(*selection)
        self._steps = steps.take(steps.is_taken)

    def _select(self, key: Any) -> Self:
        chosen = super()._select(key)
        chosen._steps = _of_models(self._steps, self._labels.select(key)[0])
        return chosen

    def path(self) -> pa.Table:
        """Give a row for the start and for each step that was taken."""
        steps, numbers = self._steps, places_within(self._steps.owners) - 1
        has_entered = np.pad(steps.members, ((0, 0), (0, 1)))[np.arange(len(numbers)), steps.terms]
        columns = {
            "step": tables.integers(numbers),
            "action": tables.cycled(("start", "drop", "add"), 1, 1).take(
                (numbers > 0) + has_entered
            ),
            "term": tables.cycled(self.terms, 1, 1).take(
                pa.array(steps.terms, mask=steps.terms < 0)
            ),
            "size": tables.integers(steps.members.sum(axis=1)),
            "p_value": tables.floats(steps.p_values),
            **self._measures(steps.owners, steps.rss, steps.ranks),
        }
        return self._analysis.labels.table_of(steps.owners, columns)

    def _choose(
        self, criterion: str | None, size: int | None, folds: int | str, seed: int
    ) -> tuple[Ints, Bytes]:
        if criterion is not None or size is not None:
            return super()._choose(criterion, size, folds, seed)
        is_last = np.diff(self._steps.owners, append=-1) != 0
        return self._steps.owners[is_last], self._steps.members[is_last]
