"""`Fit`: the result of a least-squares job."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from fastols.data.output.report import Report
from fastols.data.sources.locations import Location
from fastols.data.sources.schema import with_order
from fastols.fitting import fading
from fastols.inference import checks, rowwise, smearing
from fastols.results.average import Averageable
from fastols.results.base import Names, Path, Saved
from fastols.results.delivery import deliver_rows
from fastols.results.extensible import Extensible
from fastols.results.least_squares import LeastSquares
from fastols.results.model_file.container import Contents
from fastols.results.model_file.linear import linear_contents, restore_linear
from fastols.results.page import Section, checked_sections
from fastols.results.plots import PlotKind, draw
from fastols.results.pooled_fit import PooledFit
from fastols.results.summary import summarise
from fastols.spec.checks import column_names, one_column, whole_number

if TYPE_CHECKING:
    from matplotlib.figure import Figure


__all__ = ["Fit", "LeastSquares"]


class Fit(Extensible, Averageable, Saved, kind="linear"):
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
        return summarise(self._analysis, checks, more=self._fading_notes())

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

    def _sections(self) -> Iterator[Section]:
        return checked_sections(self._analysis, self.summary(checks=False))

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
        analysis = self._analysis
        if (sums := self._extras.get("fading")) is not None:
            analysis = fading.with_effective_counts(fading.rescaled(analysis, sums), sums)
        pooled = PooledFit.of(analysis, None if terms is None else column_names("terms", terms))
        if (excess := self._excess()) is not None:  # the groups share one law of errors
            shape = self._labels.n_groups, -1
            weights = np.where(np.isnan(excess), 0, self._fading()[:, 0])
            shared = smearing.mean_excess(excess.reshape(shape), weights.reshape(shape))
            pooled._extras = {"smearing": np.tile(shared, shape[0])}
        return pooled
