"""`DenseFit`: the base of results that are estimates, a covariance and some statistics."""

from collections.abc import Mapping, Sequence
from functools import partial
from types import EllipsisType
from typing import Any, ClassVar, Self

import pyarrow as pa

from fastols.data.output import tables
from fastols.data.output.report import Grid, Report, figures
from fastols.data.sources.locations import Location
from fastols.errors import ArgumentError
from fastols.fitting.analysis import Analysis
from fastols.fitting.dense import DenseEstimates
from fastols.fitting.job import Job
from fastols.fitting.labels import Labels
from fastols.inference.prediction import InverseLink, dense_predictions
from fastols.results import summary
from fastols.results.average import Averageable
from fastols.results.base import Predictions, Saved
from fastols.results.explanations import MEANINGS
from fastols.results.model_file.container import Contents
from fastols.results.model_file.dense import dense_contents, restore_dense
from fastols.results.model_tables import status_column
from fastols.results.regression import Regression
from fastols_kernels.layout import Floats

_IN_A_LINE = 4  # statistics, in a summary


class DenseFit(Regression, Averageable, Saved):
    """Dense estimates, with statistics that have a row for each model, and settings.

    A statistic whose name starts with `_` is not shown, and may have any shape. The settings are
    JSON. Both are saved, and a subclass must keep this constructor's signature.
    """

    _analysis: Analysis[DenseEstimates]
    _models: DenseEstimates
    # The statistics that are whole numbers.
    _COUNTS: ClassVar[Sequence[str]] = ("n", "n_dropped", "rank", "iterations")
    _ERRORS: ClassVar[str] = "classical"  # unless the settings name other "errors"
    _REFUSALS: ClassVar[Mapping[str, str]] = {
        "pool": "pool() needs least-squares fits. Use average() for the mean over the groups."
    }

    def __init__(
        self,
        job: Job,
        labels: Labels,
        estimates: DenseEstimates,
        statistics: Mapping[str, Floats],
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(Analysis(job, estimates, labels))
        self._statistics, self._settings = dict(statistics), dict(settings or {})

    def _inverse_link(self) -> InverseLink | None:
        """Give the map from the linear predictor to the mean, unless they are the same."""
        return None

    def _errors_name(self) -> str:
        return str(self._settings.get("errors") or self._ERRORS)

    def _details(self) -> list[list[str] | Grid]:
        """Give the blocks that follow the summary's opening."""
        return []

    def _notes(self) -> list[str]:
        """Give the lines that end the summary."""
        return []

    def _select(self, key: Any) -> Self:
        rows, (job, estimates, labels) = self._labels.select(key)[0], self._analysis.select(key)
        statistics = {name: values[rows] for name, values in self._statistics.items()}
        return type(self)(job, labels, estimates, statistics, self._settings)

    def _contents(self) -> Contents:
        return dense_contents(self._analysis, self._statistics, settings=self._settings)

    @classmethod
    def _restore(cls, table: pa.Table, description: dict[str, Any], home: Location) -> Self:
        (job, estimates, labels), statistics = restore_dense(table, description, home)
        return cls(job, labels, estimates, statistics, description["settings"])

    def _predictions(
        self,
        job: Job,
        interval: str | None,
        level: float,
        keep: Sequence[str],
        inverse_link: InverseLink | EllipsisType | None = ...,
    ) -> Predictions:
        noise = self._noise() if interval == "prediction" else None
        if interval == "prediction" and noise is None:
            raise ArgumentError(
                "This model does not take its errors to be normal, so it has no interval for a new "
                "observation. Pass interval='confidence'."
            )
        make = partial(
            dense_predictions,
            interval=interval,
            level=level,
            keep=keep,
            inverse_link=self._inverse_link() if inverse_link is ... else inverse_link,
            noise=noise,
        )
        return self._analysis._replace(job=job), make

    def _statistics_columns(self) -> dict[str, pa.Array]:
        return {"status": status_column(self._models.status)} | {
            name: (tables.integers if name in self._COUNTS else tables.floats)(values.copy())
            for name, values in self._statistics.items()
            if not name.startswith("_")
        }

    def statistics(self) -> pa.Table:
        """Give a row for each model: its status, its counts, and how well it fits."""
        return self._labels.table(self._statistics_columns())

    def summary(self) -> Report:
        """Describe one model in full, or a batch by the spread of its results.

        The result is a string, which a notebook shows as HTML.
        """
        models, labels, terms = self._models, self._labels, self.terms
        opening = [self._headline(), self._outcome()]
        if {"n", "n_dropped"} <= self._statistics.keys():
            counts = self._statistics["n"], self._statistics["n_dropped"]
            opening.append(summary.rows_line(labels, *counts))
        statuses = summary.count_statuses(models.status)
        opening += [f"{status}: {MEANINGS[status]}" for status in statuses if status != "ok"]
        columns = self._statistics_columns()
        body: list[list[str] | Grid] = []
        if len(labels) == 1:
            shown = [name for name in columns if name not in ("status", "n", "n_dropped")]
            row = figures({name: columns[name][0].as_py() for name in shown})
            values = [f"{name} {text}" for name, text in row.items()]
            lines = [
                ", ".join(values[at : at + _IN_A_LINE]) for at in range(0, len(values), _IN_A_LINE)
            ]
            body = [summary.coefficient_grid(models, labels, terms), lines]
        elif len(labels):
            brief = {name: column for name, column in columns.items() if name in ("status", "n")}
            body = summary.batch_blocks(models, labels, terms, brief)
        notes = self._notes()
        return Report.of([opening, *self._details(), *body, *([notes] if notes else [])])
