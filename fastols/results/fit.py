"""`Fit`: the result of a least-squares job."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

import pyarrow as pa

from fastols.data.output.report import Report
from fastols.data.sources.reading import ReadOptions
from fastols.data.sources.schema import with_order
from fastols.errors import UnknownKeyError, check_choice
from fastols.fitting.analysis import Analysis
from fastols.fitting.merging import update
from fastols.fitting.new_data import prediction_job
from fastols.inference import checks, collinearity, hypotheses, rowwise
from fastols.results import model_tables as results
from fastols.results.delivery import deliver_rows
from fastols.results.summary import status_counts, summarise
from fastols.spec.checks import check_level, column_names, one_column, whole_number
from fastols_kernels.layout import Floats

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Fit:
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

    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._terms = analysis, analysis.terms
        self._job, self._models, self._labels = analysis

    def _shaped(self, values: Floats) -> Any:
        return self._analysis.shaped(values)

    @property
    def terms(self) -> list[str]:
        """The names of the coefficients."""
        return list(self._terms)

    @property
    def keys(self) -> pa.Table:
        """A row for each model: its key columns and its target."""
        return self._labels.table({})

    @property
    def params(self) -> Any:
        """The estimates, one for each term."""
        return self._shaped(self._models.params)

    @property
    def bse(self) -> Any:
        """The standard errors of the estimates."""
        return self._shaped(self._models.bse)

    @property
    def tvalues(self) -> Any:
        """The estimates over their standard errors."""
        return self._shaped(self._models.tvalues)

    @property
    def pvalues(self) -> Any:
        """The two-sided p-values of the estimates."""
        return self._shaped(self._models.pvalues)

    @property
    def rsquared(self) -> Any:
        """R², which is uncentred if the model has no intercept."""
        return self._shaped(self._models.r2)

    def coefficients(self, level: float = 0.95, wide: bool = False) -> pa.Table:
        """Give a row for each model and term.

        Parameters
        ----------
        level
            The coverage of the confidence intervals.
        wide
            Give a row for each model instead, with a column of estimates for each term.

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
        if wide:
            return results.wide_table(self._models, self._labels, self._terms)
        return results.coefficient_table(self._models, self._labels, self._terms, level)

    def statistics(self) -> pa.Table:
        """Give a row for each model: its status, its counts, and how well it fits.

        Examples
        --------
        >>> import fastols
        >>> row = fastols.ols(x=[1, 2, 3, 4], y=[1, 3, 2, 4]).statistics().to_pylist()[0]
        >>> row["status"], row["n"], round(row["r2"], 2)
        ('ok', 4, 0.64)
        """
        return results.statistics_table(self._models, self._labels)

    def covariance(self) -> Any:
        """Give the covariance matrix of the estimates, for each model.

        Examples
        --------
        >>> import fastols
        >>> fastols.ols(x=[1, 2, 3, 4], y=[1, 3, 2, 4]).covariance().round(2).tolist()
        [[1.35, -0.45], [-0.45, 0.18]]
        """
        return self._shaped(self._models.covariance())

    def test(self, hypothesis: str | Sequence[str]) -> pa.Table:
        """Test a hypothesis in each model, by an F test under the fit's covariance.

        Parameters
        ----------
        hypothesis
            Terms that are all zero, or linear constraints such as ``"TV = radio"``, or a list
            of both. A factor's name stands for all of its columns.

        Examples
        --------
        >>> import fastols
        >>> fit = fastols.ols(x=[1, 2, 3, 4], y=[1, 3, 2, 4])
        >>> round(fit.test("x0 = 1")["f"][0].as_py(), 4)
        0.2222
        """
        return hypotheses.test_table(self._analysis, hypothesis)

    def anova(self, kind: int | str = 1) -> pa.Table:
        """Give the analysis of variance: a row for each model and each term of its formula.

        Parameters
        ----------
        kind
            1 tests each term after those before it. 2 tests it after all that do not contain it.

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

    def predict(
        self,
        data: Any = None,
        interval: str | None = None,
        level: float = 0.95,
        *,
        x: Any = None,
        by: Any = None,
        weights: Any = None,
        keep: str | Sequence[str] | None = None,
        output: str | os.PathLike[str] | None = None,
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
        x, by
            In place of `data`: an array of predictors, and one of keys.
        weights
            The new rows' inverse variances, for a prediction interval. By default, the column
            that weighted the fit.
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
        if interval is not None:
            check_choice("interval", interval, ("confidence", "prediction"))
        kept, with_noise = column_names("keep", keep), interval == "prediction"
        job = prediction_job(
            self._job, data, x, by, weights, with_noise, kept, client, read_options
        )
        make = partial(rowwise.predictions, interval=interval, level=check_level(level), keep=kept)
        inputs = [*job.source.paths, *self._job.source.paths]
        return deliver_rows(
            self._analysis._replace(job=job), make, output, inputs, read_options.get("filesystem")
        )

    def diagnostics(
        self,
        columns: str | Sequence[str] | None = None,
        *,
        output: str | os.PathLike[str] | None = None,
    ) -> pa.Table:
        """Give each input row's fit and influence, in input order. This reads the rows again.

        Parameters
        ----------
        columns
            The diagnostics to compute; by default all but ``"dfbetas"``. Columns of the data
            can be named too, and come first.
        output
            A file to stream the table to. Nothing is then returned.

        Examples
        --------
        >>> import fastols
        >>> table = fastols.ols(x=[1, 2, 3, 4], y=[1, 3, 2, 4]).diagnostics()
        >>> table["leverage"].to_numpy().round(4).tolist()
        [0.7, 0.3, 0.3, 0.7]
        """
        names = None if columns is None else column_names("columns", columns)
        make = partial(rowwise.diagnostics, names=names)
        return deliver_rows(self._analysis, make, output, self._job.source.files)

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
        self, kind: str = "diagnostics", terms: str | Sequence[str] | None = None, *, ax: Any = None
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
            ``"coefficient"``. By default, the first.
        ax
            Matplotlib axes to draw on, in place of a new figure.

        Examples
        --------
        >>> import fastols
        >>> figure = fastols.ols(x=[1, 2, 3, 4], y=[1, 3, 2, 4]).plot("fit")
        >>> figure.axes[0].get_xlabel()
        'x0'
        """
        from fastols.results.plots import draw

        return draw(self._analysis, kind, column_names("terms", terms), ax)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page of the summary, the checks and the plots."""
        from fastols.results.page import write_page

        write_page(self._analysis, path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the models to a Parquet file, which `fastols.load` reads."""
        from fastols.results.model_file.linear import save_linear

        save_linear(self._analysis, path)

    def update(self, data: Any = None, *, allow_repeats: bool = False, **options: Any) -> "Fit":
        """Give a new fit to this one's rows and some more, without reading the old ones again.

        Parameters
        ----------
        data
            The new rows, in any form that `ols` takes. They may have new groups and levels.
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
        return Fit(update(self._analysis, data, options, allow_repeats))

    def __getitem__(self, key: Any) -> "Fit":
        """Give the model of a key: a value, or a tuple with one for each key column.

        With several targets, add the target's name to the key, or get all of the group's models.
        """
        return Fit(self._analysis.select(key))

    def __contains__(self, key: Any) -> bool:
        try:
            self._labels.select(key)
        except UnknownKeyError:
            return False
        return True

    def __iter__(self) -> Iterator[Any]:
        """Give the key of each model."""
        return map(self._labels.name_of, range(len(self)))

    def __len__(self) -> int:
        return len(self._labels)

    def __repr__(self) -> str:
        model = self._analysis.headline
        return f"<Fit {model}: {status_counts(self._models.status)}>"
