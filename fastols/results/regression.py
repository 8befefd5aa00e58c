"""The bases of results that have coefficients."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, Unpack, get_args

import pyarrow as pa

from fastols.data.sources.reading import ReadOptions
from fastols.errors import ArgumentError, check_choice
from fastols.fitting.analysis import Analysis
from fastols.fitting.estimates import Estimates, Marginals
from fastols.fitting.job import Job
from fastols.inference import hypotheses
from fastols.inference.multiplicity import Adjustment, adjusted_column
from fastols.results import model_tables as results
from fastols.results.base import (
    JobResults,
    LinearPredictor,
    Names,
    NewRows,
    Path,
    Predictions,
    Results,
    Scale,
)
from fastols.results.plots import draw_coefficient
from fastols.spec.checks import check_level, column_names
from fastols_kernels.layout import Floats

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Interval: TypeAlias = Literal["confidence", "prediction"]


class Estimated(Results):
    """Estimates with their errors.

    Arrays have a leading model axis if the result is a batch. They are read-only. An undefined
    value is NaN in an array and null in a table.
    """

    _models: Marginals

    def _statuses(self) -> Floats:
        return self._models.status

    @property
    def params(self) -> Floats:
        """The estimates, one for each term."""
        return self._shaped(self._models.params)

    @property
    def bse(self) -> Floats:
        """The standard errors of the estimates."""
        return self._shaped(self._models.bse)

    @property
    def tvalues(self) -> Floats:
        """The estimates over their standard errors."""
        return self._shaped(self._models.tvalues)

    @property
    def pvalues(self) -> Floats:
        """The two-sided p-values of the estimates."""
        return self._shaped(self._models.pvalues)


class Coefficients(Estimated, JobResults):
    """Each model's estimates, with their covariance and their tests."""

    _models: Estimates

    def __init__(self, analysis: Analysis[Estimates]) -> None:
        self._analysis = analysis
        self._job, self._models, self._labels = analysis

    @property
    def terms(self) -> list[str]:
        """The names of the coefficients."""
        return list(self._analysis.terms)

    def coefficients(
        self, level: float = 0.95, wide: bool = False, *, adjust: Adjustment | None = None
    ) -> pa.Table:
        """Give a row for each model and term.

        Parameters
        ----------
        level
            The coverage of the confidence intervals.
        wide
            Give a row for each model instead, with a column of estimates for each term.
        adjust
            Add `p_adjusted`, which allows for the number of models: ``"bh"`` controls the share of
            false discoveries, and ``"holm"`` the chance of any. Each term is adjusted apart.

        Examples
        --------
        >>> import fastols
        >>> fit = fastols.ols(x=[1, 2, 3, 4], y=[1, 3, 2, 4])
        >>> fit.coefficients().column_names[:4]
        ['target', 'term', 'estimate', 'std_error']
        >>> fit.coefficients(wide=True).column_names
        ['target', 'Intercept', 'x0']
        """
        level = check_level(level)
        if wide and adjust is not None:
            raise ArgumentError(
                "The wide table has no p-values to adjust. Leave out wide= or adjust=."
            )
        if wide:
            return results.wide_table(self._models, self._labels, self._analysis.terms)
        more = {} if adjust is None else adjusted_column(self._models.pvalues, adjust)
        more |= self._more_coefficients()
        return results.coefficient_table(self._models, self._labels, self.terms, level, **more)

    def _more_coefficients(self) -> dict[str, pa.Array]:
        """Give the columns that end the table of coefficients."""
        return {}

    def covariance(self) -> Floats:
        """Give the covariance matrix of the estimates, for each model.

        Examples
        --------
        >>> import fastols
        >>> fastols.ols(x=[1, 2, 3, 4], y=[1, 3, 2, 4]).covariance().round(2).tolist()
        [[1.35, -0.45], [-0.45, 0.18]]
        """
        return self._shaped(self._models.covariance())

    def test(
        self, hypothesis: str | Sequence[str], *, adjust: Adjustment | None = None
    ) -> pa.Table:
        """Test a hypothesis in each model, by an F test under the fit's covariance.

        Parameters
        ----------
        hypothesis
            Terms that are all zero, or linear constraints such as ``"TV = radio"``, or a list
            of both. A factor's name stands for all of its columns.
        adjust
            As for `coefficients`.

        Examples
        --------
        >>> import fastols
        >>> fit = fastols.ols(x=[1, 2, 3, 4], y=[1, 3, 2, 4])
        >>> round(fit.test("x0 = 1")["f"][0].as_py(), 4)
        0.2222
        """
        return hypotheses.wald_table(self._analysis, hypothesis, adjust)

    def contrast(
        self,
        contrasts: str | Sequence[str],
        level: float = 0.95,
        *,
        adjust: Adjustment | None = None,
    ) -> pa.Table:
        """Estimate a linear combination of the terms in each model, with its error and its test.

        Parameters
        ----------
        contrasts
            A combination such as ``"b - a"``, or a list of them.
        level, adjust
            As for `coefficients`.

        Examples
        --------
        >>> import fastols
        >>> row = fastols.ols(x=[1, 2, 3, 4], y=[1, 3, 2, 4]).contrast("Intercept + 5 * x0")
        >>> round(row["estimate"][0].as_py(), 2), round(row["std_error"][0].as_py(), 2)
        (4.5, 1.16)
        """
        return hypotheses.contrast_table(self._analysis, contrasts, check_level(level), adjust)

    def plot(
        self, kind: Literal["coefficient"] = "coefficient", terms: Names = None, *, ax: Any = None
    ) -> "Figure":
        """Draw estimates with their intervals, as `Fit.plot` does. This needs the `plot` extra."""
        check_choice("kind", kind, ["coefficient"])
        return draw_coefficient(self._analysis, column_names("terms", terms), ax)


class Regression(Coefficients, LinearPredictor):
    """Coefficients that predict, with intervals."""

    @abstractmethod
    def _predictions(
        self, job: Job, interval: str | None, level: float, keep: Sequence[str]
    ) -> Predictions:
        """Say how to predict a job's rows."""

    def _point_predictions(self, job: Job, keep: Sequence[str]) -> Predictions:
        return self._predictions(job, None, 0.95, keep)

    def _predict(
        self,
        rows: NewRows,
        interval: Interval | None,
        level: float,
        scale: Scale = "model",
        **choices: Any,
    ) -> pa.Table:
        """Check the arguments, and predict. `choices` go to a subclass's `_predictions`."""
        if interval is not None:
            check_choice("interval", interval, get_args(Interval))
        is_undone = self._undoes_logarithms(scale)
        job = rows.job(self._job, self._needs_weights(is_undone) or interval == "prediction")
        predictions = self._predictions(job, interval, check_level(level), rows.kept, **choices)
        if is_undone:
            predictions = self._undone(predictions, interval, rows.kept)
        return self._deliver(predictions, rows)

    def predict(
        self,
        data: Any = None,
        interval: Interval | None = None,
        level: float = 0.95,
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
        """Predict each new row with its group's model, in input order.

        A row is null if it has a null, a level or a key that its model never saw, or values
        that the model's rows leave undetermined.

        Parameters
        ----------
        data
            The new rows, in any form that `ols` takes.
        interval
            ``"confidence"`` for the mean at each row, or ``"prediction"`` for a new observation.
        level
            The coverage of the intervals.
        scale
            ``"response"`` undoes a target's logarithm. The prediction is then the target's mean,
            where a plain ``exp`` would fall short of every total. It is Duan's smearing estimate,
            for which the fit's rows are read once more.
        x, by
            In place of `data`: an array of predictors, and one of keys.
        weights
            The new rows' inverse variances, for a prediction interval or the response scale. By
            default, the column that weighted the fit.
        keep
            Columns of `data` to copy to the front of the table.
        output
            A file to stream the table to. Nothing is then returned.
        client, **read_options
            As for `ols`. The fit's own client and marks of missing values are the default.

        Examples
        --------
        >>> import fastols
        >>> fit = fastols.ols({"x": [1, 2, 3, 4], "y": [1, 3, 2, 4]}, "y ~ x")
        >>> row = fit.predict({"x": [5]}, interval="confidence").to_pylist()[0]
        >>> {name: round(value, 2) for name, value in row.items()}
        {'prediction': 4.5, 'std_error': 1.16, 'lower': -0.5, 'upper': 9.5}
        """
        rows = NewRows(data, x, by, weights, keep, output, client, read_options)
        return self._predict(rows, interval, level, scale)
