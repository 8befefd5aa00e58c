"""`RollingFit`: a model for each window."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import Rows, decoded, one_array
from fastols.data.grouping import keys as keying
from fastols.data.grouping.ordering import Series, arrange
from fastols.data.grouping.windows import Grouping
from fastols.data.output.files import deliver
from fastols.data.output.report import Report, grid
from fastols.data.sources.base import AbsentSource
from fastols.engine.buffers import ranges, sizes_of
from fastols.engine.caching import cached
from fastols.errors import ArgumentError, DataError, check_choice
from fastols.estimators.rolling import last_rows
from fastols.estimators.rolling.series import Rule
from fastols.fitting.analysis import Analysis
from fastols.fitting.job import Job
from fastols.fitting.labels import Labels
from fastols.fitting.models import Models
from fastols.results import summary
from fastols.results.fit import Fit
from fastols.spec.arguments import column_names
from fastols.spec.formula.design import Design
from fastols_kernels.layout import Ints

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROW_FIELD = pa.field("row", pa.int64())


@dataclass(frozen=True)
class _WindowLabels(Labels):
    """The keys are the group's, the time and, last, the input row, which alone is in order."""

    n_group_keys: int = 0

    def _by_row(self) -> Labels:
        return Labels(self.fields[-1:], self.keys[-1:], {}, self.targets)

    def headline(self, design: Design) -> str:
        """Give the model as a formula, with the groups' keys."""
        own = slice(None if self.n_groups == 1 else self.n_group_keys)
        return Labels(self.fields[own], self.keys[own], {}, self.targets).headline(design)

    def name_of(self, model: int) -> Any:
        """Give a model's input row, then its target if there are several."""
        return self._by_row().name_of(model)

    def select(self, key: Any) -> tuple[slice, Labels]:
        """Find the models of an input row, which a target may follow."""
        models, labels = self._by_row().select(key)
        own = slice(models.start // len(self.targets), models.start // len(self.targets) + 1)
        return models, Labels(
            self.fields, [decoded(key[own]) for key in self.keys], self.declared, labels.targets
        )


def _labels(job: Job, rule: Rule, rows: Rows, keys: list[pa.Array], numbers: pa.Array) -> Labels:
    fields, keys = list(job.key_fields), list(keys)
    if rule.order_by and rule.order_by not in job.grouping.names:
        fields.append(pa.field(rule.order_by, job.source.types(rule.order_by)[0]))
        keys.append(one_array(rows.columns[rule.order_by]))
    keys = [key if pa.types.is_dictionary(key.type) else decoded(key) for key in keys]
    n_keys = len(job.grouping.names)
    return _WindowLabels(
        [*fields, _ROW_FIELD], [*keys, numbers], job.declared, job.design.targets, n_keys
    )


class RollingFit(Fit):
    """A model for each row's window, or each period's, in input order and then by target.

    `keys` gives each one's group, its `order_by` value, and the input `row` that ends it, by which
    `fit[row]` finds it.
    """

    def __init__(self, job: Job, rule: Rule, models: Models, rows: Rows, numbers: pa.Array) -> None:
        labels = _labels(job, rule, rows, job.grouping.keys_of(rows), numbers)
        super().__init__(Analysis(job, models, labels))
        self._rule, self._rows = rule, rows

    def _shaped(self, values: Any) -> Any:
        return values

    @cached
    def _series(self) -> Series:
        return arrange(self._job.grouping, self._rule.order_by, self._rows)

    def _alone(self, models: Models, labels: Labels, grouping: Grouping) -> Fit:
        source = AbsentSource("a window's rows are not kept apart", self._job.source)
        design = self._job.design.for_targets(labels.targets)
        job = replace(
            self._job,
            source=source,
            grouping=grouping,
            key_fields=labels.fields[: len(grouping.names)],
            design=design,
            roles={},
        )
        return Fit(Analysis(job, models, labels))

    def __getitem__(self, key: Any) -> Fit:
        """Give the model of the window that ends at an input row. A target may follow the row."""
        models, labels = self._labels.select(key)
        return self._alone(self._models.select(models), labels, Grouping())

    def _group_keys(self, rows: Ints) -> list[pa.Array]:
        return keying.take(self._labels.keys[: len(self._job.grouping.names)], rows)

    def latest(self) -> Fit:
        """Give each group's last window, as an ordinary fit.

        Examples
        --------
        >>> import fastols
        >>> fit = fastols.rolling(x=[1, 2, 3, 4], y=[9, 3, 2, 4], window=3)
        >>> fit.latest().params.round(6).tolist()
        [1.5, 0.5]
        """
        rows, names = self._series.input_rows(self._series.last_places()), self._job.grouping.names
        if not len(rows):
            raise DataError("There is no latest window, because there are no rows.")
        keys: list[pa.Array] = []
        if names:
            places, keys = keying.rank(self._group_keys(rows))
            rows = rows[np.argsort(places)]
        targets = self._labels.targets
        models = self._models.select(ranges(rows * len(targets), np.full(len(rows), len(targets))))
        labels = Labels(self._labels.fields[: len(names)], keys, self._labels.declared, targets)
        return self._alone(models, labels, Grouping(names))

    def predict(self, data: Any = None, *arguments: Any, **options: Any) -> pa.Table:
        """Predict new rows from each group's latest window. The arguments are `Fit.predict`'s."""
        return self.latest().predict(data, *arguments, **options)

    def diagnostics(
        self,
        columns: str | Sequence[str] | None = None,
        *,
        output: str | os.PathLike[str] | None = None,
    ) -> pa.Table:
        """Describe each window's last row.

        By default that is its `fitted` value and `residual`, its `prediction` from the group's
        previous window, and the `prediction_error`. `columns` can also name those of
        `Fit.diagnostics`, but for DFBETAS, and the model's own input columns.

        Examples
        --------
        >>> import fastols
        >>> fit = fastols.rolling(x=[1, 2, 3, 4], y=[1, 3, 2, 4], window=3)
        >>> round(fit.diagnostics()["prediction"][3].as_py(), 6)
        3.0
        """
        names = None if columns is None else column_names("columns", columns)
        results = last_rows.diagnostics(self._analysis, self._series, names)
        return deliver(results, output, self._job.source.files)

    def checks(self, *_: Any, **__: Any) -> NoReturn:
        """Refuse: every window would need a pass over its rows."""
        raise ArgumentError("A rolling fit has no checks(). Fit ols to the rows of one window.")

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ArgumentError(
            "A rolling fit cannot be saved, updated or reported on as a whole. Use latest(), or "
            "write its tables."
        )

    save = update = report = _refuse

    def summary(self, checks: bool = False) -> Report:
        """Describe the spread of the estimates over the windows, and the latest models."""
        opening = [
            self._analysis.headline,
            str(self._rule),
            summary.status_counts(self._models.status),
        ]
        if not len(self._series.last_places()):
            return Report.of([opening])
        latest = self.latest()
        return Report.of(
            [
                opening,
                *summary.spreads(self._models, self._labels, self._terms),
                ["The latest models:"],
                grid(summary.first_models(latest._models, latest._labels, self._terms)),
            ]
        )

    def plot(
        self, kind: str = "coefficient", terms: str | Sequence[str] | None = None, *, ax: Any = None
    ) -> "Figure":
        """Draw a coefficient over time, for the first groups. This needs the `plot` extra."""
        from fastols.results.plots.paths import draw_over_time

        check_choice("kind", kind, ["coefficient"])
        series, bounds = self._series, self._series.bounds
        lines = (
            series.input_rows(np.arange(bounds[group], bounds[group + 1]))
            for group in np.flatnonzero(sizes_of(bounds[:-1]))
        )
        n_keys = len(self._job.grouping.names)
        return draw_over_time(self._analysis, lines, n_keys, column_names("terms", terms), ax)

    def __repr__(self) -> str:
        return f"<Rolling{super().__repr__()[1:]}"
