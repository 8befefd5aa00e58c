"""`Fit`: the result of a least-squares job."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

import pyarrow as pa

from fastols.data.output.report import Report
from fastols.data.sources.locations import Location
from fastols.data.sources.schema import with_order
from fastols.fitting.analysis import Analysis
from fastols.fitting.job import Job
from fastols.fitting.merging import merge_analyses, update
from fastols.fitting.models import Models
from fastols.inference import checks, collinearity, hypotheses, rowwise
from fastols.results.average import Averageable
from fastols.results.base import Names, Path, Predictions, Saved
from fastols.results.delivery import deliver_rows
from fastols.results.model_file.container import Contents
from fastols.results.model_file.linear import linear_contents, restore_linear
from fastols.results.model_tables import statistics_columns
from fastols.results.page import write_page
from fastols.results.plots import PlotKind, draw
from fastols.results.pooled_fit import PooledFit
from fastols.results.regression import Regression
from fastols.results.summary import summarise
from fastols.spec.checks import column_names, one_column, whole_number
from fastols.spec.options import Columns, RunOptions
from fastols_kernels.layout import Floats

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class UpdateOptions(RunOptions, total=False):
    """New rows as arrays, and how to read and run."""

    x: Columns
    y: Columns
    by: Columns
    weights: Columns


class LeastSquares(Regression):
    """All that follows from least-squares states, without the rows."""

    _analysis: Analysis
    _models: Models

    def _errors_name(self) -> str:
        return self._models.robust.name if self._models.robust else "classical"

    def _more_statistics(self) -> dict[str, pa.Array]:
        """Give columns that are added to those of `statistics()`, or that replace some."""
        return {}

    def _noise(self) -> Floats:
        return self._models.rse

    def _predictions(
        self, job: Job, interval: str | None, level: float, keep: Sequence[str]
    ) -> Predictions:
        make = partial(rowwise.predictions, interval=interval, level=level, keep=keep)
        return self._analysis._replace(job=job), make

    @property
    def rsquared(self) -> Floats | float:
        """R², which is uncentred if the model has no intercept."""
        return self._shaped(self._models.r2)

    def statistics(self) -> pa.Table:
        """Give a row for each model: its status, its counts, and how well it fits.

        Examples
        --------
        >>> import fastols
        >>> row = fastols.ols(x=[1, 2, 3, 4], y=[1, 3, 2, 4]).statistics().to_pylist()[0]
        >>> row["status"], row["n"], round(row["r2"], 2)
        ('ok', 4, 0.64)
        """
        return self._labels.table(statistics_columns(self._models) | self._more_statistics())

    def anova(self, kind: Literal[1, 2, 3, "I", "II", "III"] = 1) -> pa.Table:
        """Give the analysis of variance: a row for each model and each term of its formula.

        Parameters
        ----------
        kind
            1 tests each term after those before it. 2 tests it after all that do not contain it.
            3 tests it after all the others, with the other factors averaged over their levels.

        Examples
        --------
        >>> import fastols
        >>> round(fastols.ols(x=[1, 2, 3, 4], y=[1, 3, 2, 4]).anova()["sum_sq"][0].as_py(), 4)
        3.2
        """
        return hypotheses.anova_table(self._analysis, kind)

    def vif(self) -> pa.Table:
        """Give each term's variance inflation factor, generalised if it has several columns.

        Examples
        --------
        >>> import fastols
        >>> fit = fastols.ols(x=[[1, 1], [2, 3], [3, 2], [4, 4]], y=[1, 3, 2, 5])
        >>> fit.vif()["vif"].to_numpy().round(4).tolist()
        [2.7778, 2.7778]
        """
        return collinearity.vif_table(self._analysis)

    def correlations(self) -> pa.Table:
        """Give the weighted correlation of each pair among a model's predictors and its target.

        Examples
        --------
        >>> import fastols
        >>> (pair,) = fastols.ols(x=[1, 2, 3, 4], y=[1, 3, 2, 4]).correlations().to_pylist()
        >>> pair["term"], pair["other"], round(pair["correlation"], 4)
        ('x0', 'y', 0.8)
        """
        return collinearity.correlation_table(self._analysis)


class Fit(LeastSquares, Averageable, Saved, kind="linear"):
    """One fitted model, or a batch of them, sorted by key and then by target.

    Arrays have a leading model axis if the fit is a batch. They are read-only. An undefined
    value is NaN in an array and null in a table.

    Examples
    --------
    >>> import fastols
    >>> data = {"g": ["a"] * 4 + ["b"] * 4, "x": [1, 2, 3, 4] * 2, "y": [1, 3, 2, 4, 8, 6, 5, 1]}
    >>> fit = fastols.ols(data, y="y", x="x", by="g")
    >>> fit.params.round(2).tolist()
    [[0.5, 0.8], [10.5, -2.2]]
    >>> fit["b"].params.round(2).tolist()
    [10.5, -2.2]
    """

    def _select(self, key: Any) -> "Fit":
        return type(self)(self._analysis.select(key))

    def _merged(self, fits: Sequence["Fit"], allow_repeats: bool) -> "Fit":
        """Give the fit to all the rows of some fits of this class."""
        return Fit(merge_analyses([fit._analysis for fit in fits], allow_repeats))

    def _contents(self) -> Contents:
        return linear_contents(self._analysis)

    @classmethod
    def _restore(cls, table: pa.Table, description: dict[str, Any], home: Location) -> Self:
        return cls(restore_linear(table, description, home))

    def diagnostics(
        self,
        columns: Names = None,
        *,
        output: Path | None = None,
        filesystem: Any = None,
    ) -> pa.Table:
        """Give each input row's fit and influence, in input order. This reads the rows again.

        Parameters
        ----------
        columns
            The diagnostics to compute; by default all but ``"dfbetas"``. Columns of the data
            can be named too, and come first.
        output
            A file to stream the table to. Nothing is then returned.
        filesystem
            The file system on which `output` lies.

        Examples
        --------
        >>> import fastols
        >>> table = fastols.ols(x=[1, 2, 3, 4], y=[1, 3, 2, 4]).diagnostics()
        >>> table["leverage"].to_numpy().round(4).tolist()
        [0.7, 0.3, 0.3, 0.7]
        """
        names = None if columns is None else column_names("columns", columns)
        make = partial(rowwise.diagnostics, names=names)
        return deliver_rows(self._analysis, make, output, self._job.source.files, filesystem)

    def checks(self, order_by: str | None = None, lags: int = 1) -> pa.Table:
        """Test each model's assumptions. This reads the rows again.

        Parameters
        ----------
        order_by
            The column that orders the rows, for the tests of correlated errors. By default the
            fit's, or else input order.
        lags
            The lags in the Breusch-Godfrey test.

        Examples
        --------
        >>> import fastols
        >>> table = fastols.ols(x=[1, 2, 3, 4], y=[1, 3, 2, 4]).checks()
        >>> round(table["durbin_watson"][0].as_py(), 4)
        3.4
        """
        analysis, job = self._analysis, self._job
        job.source.check_rereadable("checks()")
        name = None if order_by is None else one_column("order_by", order_by, job.source)
        if name is not None:
            source = with_order(job.source, name, job.design.learnt.text)
            analysis = analysis._replace(job=replace(job, source=source))
        return checks.checks_table(analysis, name, whole_number("lags", lags, 1))

    def summary(self, checks: bool = True) -> Report:
        """Describe one model in full, or a batch by the spread of its results.

        The result is a string, which a notebook shows as HTML.

        Parameters
        ----------
        checks
            Whether to read the rows again, and say which assumptions fail.

        Examples
        --------
        >>> import fastols
        >>> fastols.ols(x=[1, 2, 3, 4], y=[1, 3, 2, 4]).summary().splitlines()[0]
        'y ~ x0'
        """
        return summarise(self._analysis, checks)

    def plot(
        self, kind: PlotKind = "diagnostics", terms: Names = None, *, ax: Any = None
    ) -> "Figure":
        """Draw one model, or a coefficient across a batch. This needs the `plot` extra.

        Parameters
        ----------
        kind
            ``"fit"``, ``"residuals"``, ``"order"``, ``"scale_location"``, ``"qq"``,
            ``"leverage"``, ``"correlations"``, ``"rss_contours"`` or ``"coefficient"``.
            ``"diagnostics"`` draws four plots of the residuals.
        terms
            The predictor for ``"fit"``, the two terms for ``"rss_contours"``, or the term for
            ``"coefficient"`` across a batch; by default, the first. For ``"coefficient"`` in one
            model, any terms, or a factor to draw along its levels. By default that is an event
            study's factor times a treatment, or else all the slopes.
        ax
            Matplotlib axes to draw on, in place of a new figure.

        Examples
        --------
        >>> import fastols
        >>> figure = fastols.ols(x=[1, 2, 3, 4], y=[1, 3, 2, 4]).plot("fit")
        >>> figure.axes[0].get_xlabel()
        'x0'
        """
        return draw(self._analysis, kind, column_names("terms", terms), ax)

    def report(self, path: Path, *, filesystem: Any = None) -> None:
        """Write one self-contained HTML page of the summary, the checks and the plots."""
        write_page(self._analysis, path, filesystem)

    def pool(self, terms: Names = None) -> PooledFit:
        """Draw each group's estimates toward the others', by a random-coefficients model.

        The groups' coefficients are taken for draws from one normal distribution. Its mean, its
        covariance and the noise are estimated by REML, from the states alone.

        Parameters
        ----------
        terms
            The terms that vary between groups; the others are shared. By default, every term
            that some group can estimate alone.

        Examples
        --------
        >>> import fastols
        >>> data = {"g": [0, 0, 1, 1, 2, 2], "y": [1, 3, 4, 6, 7, 9]}
        >>> fastols.ols(data, "y ~ 1", by="g").pool().params.round(2).ravel().tolist()
        [2.33, 5.0, 7.67]
        """
        return PooledFit.of(self._analysis, None if terms is None else column_names("terms", terms))

    def update(
        self,
        data: Any = None,
        *,
        decay: float = 1.0,
        allow_repeats: bool = False,
        **options: Unpack[UpdateOptions],
    ) -> "Fit":
        """Give a new fit to this one's rows and some more, without reading the old ones again.

        Parameters
        ----------
        data
            The new rows, in any form that `ols` takes. They may have new groups and levels.
        decay
            What to multiply the old rows' weights by, so that the fit follows change. The result
            is weighted least squares, in which `n` still counts every row.
        allow_repeats
            Whether to count a batch of rows again that the fit already holds.
        **options
            `x`, `y`, `by` and `weights` for arrays; or those of `ols` that say how to read and run.
            If the fit had a `filter`, pass one again, or ``filter=False`` for all the new rows.

        Examples
        --------
        >>> import fastols
        >>> fit = fastols.ols({"x": [1, 2], "y": [1, 3]}, "y ~ x")
        >>> fit.update({"x": [3, 4], "y": [2, 4]}).params.round(6).tolist()
        [0.5, 0.8]
        """
        return Fit(update(self._analysis, data, dict(options), allow_repeats, decay))
