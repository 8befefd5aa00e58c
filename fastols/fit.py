"""`Fit`: the result of a least-squares job."""

import numbers
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from fastols import results
from fastols.errors import ArgumentError, UnknownKeyError
from fastols.labels import Labels
from fastols.models import Models
from fastols.report import Report
from fastols.summary import headline, status_counts, summarise
from fastols_kernels.layout import Floats


def check_level(level: Any) -> float:
    """Refuse a confidence level that is not a probability."""
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ArgumentError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
    return float(level)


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

    def __init__(self, models: Models, labels: Labels, terms: list[str], is_batch: bool) -> None:
        self._models, self._labels, self._terms, self._is_batch = models, labels, terms, is_batch

    def _shaped(self, values: Floats) -> Any:
        return values if self._is_batch else values[0]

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

    def summary(self) -> Report:
        """Describe one model in full, or a batch by the spread of its results.

        The result is a string, which a notebook shows as HTML.

        Examples
        --------
        >>> import fastols
        >>> fastols.ols(x=[1, 2, 3, 4], y=[1, 3, 2, 4]).summary().splitlines()[0]
        'y ~ x0'
        """
        return summarise(self._models, self._labels, self._terms)

    def __getitem__(self, key: Any) -> "Fit":
        """Give the model of a key: a value, or a tuple with one for each key column.

        With several targets, add the target's name to the key, or get all of the group's models.
        """
        rows, labels = self._labels.select(key)
        return Fit(self._models.select(rows), labels, self._terms, len(labels) > 1)

    def __contains__(self, key: Any) -> bool:
        try:
            self._labels.select(key)
        except UnknownKeyError:
            return False
        return True

    def __iter__(self) -> Iterator[Any]:
        """Give the key of each model."""
        return iter(self._labels)

    def __len__(self) -> int:
        return len(self._labels)

    def __repr__(self) -> str:
        model = headline(self._models, self._labels, self._terms)
        return f"<Fit {model}: {status_counts(self._models)}>"
