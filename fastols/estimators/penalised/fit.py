"""`PenalisedFit`: shrunken estimates along a path of alphas."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa

from fastols.data.output import tables
from fastols.data.output.report import Report
from fastols.data.sources.locations import Location
from fastols.errors import ArgumentError
from fastols.estimators.selection import submodels
from fastols.estimators.selection.summaries import summarise_penalised
from fastols.fitting import folds as validation
from fastols.fitting.analysis import Analysis
from fastols.fitting.job import Job
from fastols.fitting.models import STATUSES, positive
from fastols.inference.prediction import dense_predictions
from fastols.results.base import PointPredictor, Predictions, Saved
from fastols.results.model_file import container
from fastols.results.model_file.container import Contents
from fastols.results.model_file.linear import linear_contents, restore_linear
from fastols.results.model_tables import status_column
from fastols.results.plots.selections import draw_path
from fastols_kernels.layout import Floats, Ints

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEAST_SURE_SHARE = 1e-8  # of the total sum of squares


class Validation(NamedTuple):
    """The cross-validated error of each model at each alpha, and the rule that chooses by it."""

    errors: Floats
    std_errors: Floats
    rule: str

    def chosen(self) -> Ints:
        """Give the place of the best alpha, or of the largest within one standard error of it."""
        best = validation.least_error(self.errors)
        if self.rule == "min":
            return best
        at_best = np.arange(len(best)), best
        limits = self.errors[at_best] + self.std_errors[at_best]
        return np.where(np.isnan(limits), best, (self.errors <= limits[:, None]).argmax(axis=1))

    def take(self, rows: Any) -> "Validation":
        """Give some of the models."""
        return Validation(self.errors[rows], self.std_errors[rows], self.rule)


class PenalisedFit(PointPredictor, Saved, kind="penalised"):
    """Shrunken estimates for one model or a batch. They have no errors or p-values.

    With several alphas, cross-validation chooses one, or else the smallest is chosen.
    """

    _WHY_NO_INTERVALS = "A penalised fit has no intervals, because its estimates are biased."
    _REFUSALS: ClassVar[Mapping[str, str]] = {
        "update": "A penalised fit cannot be updated. Fit again, on all the rows.",
        **dict.fromkeys(
            ("test", "contrast", "average", "pool"),
            "A penalised fit's estimates are shrunk, and have no errors. Fit its terms with ols.",
        ),
    }

    def __init__(
        self,
        analysis: Analysis,
        alphas: Floats,
        slopes: Floats,
        rss: Floats,
        validated: Validation | None,
    ) -> None:
        self._analysis, self._job, self._labels = analysis, analysis.job, analysis.labels
        self._alphas = alphas
        self._slopes = slopes
        self._rss = rss
        self._validated = validated
        self._errors = None if validated is None else validated.errors
        self._chosen: Any = slice(None), -1
        if validated is not None:
            self._chosen = np.arange(len(alphas)), validated.chosen()

    def _with_intercept(self, slopes: Floats) -> Floats:
        if not self._analysis.job.design.intercept:
            return slopes
        means = self._analysis.models.unit_factors.means
        intercepts = means[:, -1:] - np.einsum("map,mp->ma", slopes, means[:, :-1])
        return np.concatenate([intercepts[:, :, None], slopes], axis=2)

    def _estimates(self) -> Floats:
        return self._with_intercept(self._slopes[self._chosen][:, None])[:, 0]

    @property
    def terms(self) -> list[str]:
        """The names of the coefficients."""
        return list(self._analysis.terms)

    @property
    def alpha(self) -> Floats | float:
        """The chosen strength of the penalty."""
        return self._shaped(self._alphas[self._chosen])

    @property
    def params(self) -> Floats:
        """The estimates at the chosen alpha."""
        return self._shaped(self._estimates())

    def coefficients(self, wide: bool = False) -> pa.Table:
        """Give `term, estimate` at the chosen alpha; or, if wide, a column for each term."""
        labels, estimates = self._analysis.labels, self._estimates()
        if wide:
            return labels.table(dict(zip(self.terms, map(tables.floats, estimates.T), strict=True)))
        return labels.table(
            {
                "term": tables.cycled(self.terms, 1, len(labels)),
                "estimate": tables.floats(estimates),
            },
            len(self.terms),
        )

    def path(self) -> pa.Table:
        """Give `alpha, term, estimate` at every alpha, from the largest down."""
        columns = {
            "alpha": tables.floats(np.repeat(self._alphas, len(self.terms))),
            "term": tables.cycled(self.terms, 1, self._alphas.size),
            "estimate": tables.floats(self._with_intercept(self._slopes)),
        }
        return self._analysis.labels.table(columns, self._alphas.shape[1] * len(self.terms))

    def _statuses(self) -> Floats:
        models, names = self._analysis.models, ("ok", "non_finite", "too_few_rows", "not_converged")
        ok, non_finite, too_few_rows, not_converged = map(STATUSES.index, names)
        has_rows = models.n > 0
        if self._errors is not None:
            has_rows &= ~np.isnan(self._errors).all(axis=1)
        tests = [~np.isnan(self._rss[self._chosen]), models.status == non_finite, ~has_rows]
        return np.select(tests, [ok, non_finite, too_few_rows], not_converged).astype(float)

    def _at_edge(self) -> Floats:
        """Give 1 where cross-validation chose the first or the last of its alphas, and else 0."""
        alphas, chosen = self._alphas, self._alphas[self._chosen]
        is_edge = (chosen == alphas[:, 0]) | (chosen == alphas[:, -1])
        return (is_edge & (chosen > 0) & (alphas.shape[1] > 1)) + 0 * self._rss[self._chosen]

    def statistics(self) -> pa.Table:
        """Give `status, n, n_dropped, alpha, n_nonzero, rss, r2` at the chosen alpha.

        After cross-validation, `at_edge` says whether it is the largest or the smallest tried.
        """
        models, rss = self._analysis.models, self._rss[self._chosen]
        columns = {
            "status": status_column(self._statuses()),
            "n": tables.integers(models.n),
            "n_dropped": tables.integers(models.n_dropped),
            "alpha": tables.floats(self._alphas[self._chosen] + 0 * rss),
            "n_nonzero": tables.integers(
                np.count_nonzero(self._slopes[self._chosen], axis=1) + 0 * rss
            ),
            "rss": tables.floats(rss * models.unit_factors.norms[:, -1] ** 2),
            "r2": tables.floats(1 - rss + 0 * positive(models.unit_factors.norms[:, -1])),
        }
        if self._errors is not None:
            columns["at_edge"] = tables.flags(self._at_edge(), 0)
        return self._analysis.labels.table(columns)

    def cross_validate(self) -> pa.Table:
        """Give `alpha, mse, std_error`: the mean squared error on held-out rows, and its error."""
        if self._validated is None:
            raise ArgumentError(
                "This fit was not cross-validated. Pass alpha='cv', or a list of alphas with "
                "folds=."
            )
        columns = {
            "alpha": tables.floats(self._alphas),
            "mse": tables.floats(self._validated.errors),
            "std_error": tables.floats(self._validated.std_errors),
        }
        return self._analysis.labels.table(columns, self._alphas.shape[1])

    def summary(self) -> Report:
        """Describe one model's estimates, or how a batch's are spread."""
        opening = [self._headline(), self._outcome()]
        if self._validated is not None:
            best = "has the least cross-validated error"
            near = "is the largest within one standard error of the least cross-validated error"
            opening.append(f"The chosen alpha {best if self._validated.rule == 'min' else near}.")
        statistics = self.statistics()
        return summarise_penalised(opening, self.terms, self._estimates(), statistics)

    def _noise(self) -> Floats:
        models = self._analysis.models
        return (
            np.sqrt(self._rss[self._chosen] / positive(models.n)) * models.unit_factors.norms[:, -1]
        )

    def _sure_rss(self) -> Floats:
        is_clear = self._rss[self._chosen] > _LEAST_SURE_SHARE
        return np.where(is_clear, self._noise() ** 2 * self._analysis.models.n, np.nan)

    def _point_predictions(self, job: Job, keep: Sequence[str]) -> Predictions:
        chosen = submodels.of_slopes(self._analysis, self._slopes[self._chosen])
        return chosen._replace(job=job), partial(dense_predictions, keep=keep)

    def plot(self, key: Any = ()) -> "Figure":
        """Draw the estimates along the path. In a batch, `key` names the model."""
        model, analysis = self._analysis.one_model(key)
        errors = None if self._errors is None else self._errors[model]
        return draw_path(
            analysis,
            self._alphas[model],
            self._slopes[model],
            errors,
            self._alphas[self._chosen][model],
        )

    def _contents(self) -> Contents:
        arrays = {"alphas": self._alphas, "slopes": self._slopes, "rss_shares": self._rss}
        errors, std_errors, rule = self._validated or (None, None, "min")
        if errors is not None and std_errors is not None:
            arrays |= {"validation_errors": errors, "validation_std_errors": std_errors}
        return linear_contents(self._analysis, arrays, n_alphas=self._alphas.shape[1], rule=rule)

    @classmethod
    def _restore(cls, table: pa.Table, description: dict[str, Any], home: Location) -> Self:
        analysis, n_alphas = restore_linear(table, description, home), description["n_alphas"]
        alphas, rss = (
            container.numbers(table[name], n_alphas) for name in ("alphas", "rss_shares")
        )
        slopes = container.numbers(table["slopes"], n_alphas, analysis.job.design.n_columns - 2)
        names = table.column_names[len(analysis.labels.fields) :]
        if "validation_errors" not in names:
            return cls(analysis, alphas, slopes, rss, None)
        errors, std_errors = (
            container.numbers(table[name], n_alphas) if name in names else np.nan * alphas
            for name in ("validation_errors", "validation_std_errors")
        )
        rule = description.get("rule", "min")
        return cls(analysis, alphas, slopes, rss, Validation(errors, std_errors, rule))

    def _select(self, key: Any) -> "PenalisedFit":
        rows, _ = self._analysis.labels.select(key)
        return PenalisedFit(
            self._analysis.select(key),
            self._alphas[rows],
            self._slopes[rows],
            self._rss[rows],
            self._validated and self._validated.take(rows),
        )

    def _outcome(self) -> str:
        status, n_models = self._statuses(), len(self._rss)
        notes = {
            "with no estimates": np.count_nonzero(status),
            "not converged": np.count_nonzero(status == STATUSES.index("not_converged")),
            "with alpha at the edge of those tried": (
                0 if self._errors is None else np.count_nonzero(self._at_edge() > 0)
            ),
        }
        return f"{n_models:,} model{'s' * (n_models != 1)}" + "".join(
            f", {count:,} {note}" for note, count in notes.items() if count
        )
