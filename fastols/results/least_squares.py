"""`LeastSquares`: the base of results that are solved states."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np
import pyarrow as pa

from fastols.fitting.analysis import Analysis
from fastols.fitting.job import Job
from fastols.fitting.models import Models
from fastols.inference import collinearity, hypotheses, rowwise
from fastols.results.base import Predictions
from fastols.results.model_tables import statistics_columns
from fastols.results.regression import Regression
from fastols_kernels.layout import Floats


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

    def _sure_rss(self) -> Floats:
        return np.where(self._models.has_sure_residuals, self._models.rss, np.nan)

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
