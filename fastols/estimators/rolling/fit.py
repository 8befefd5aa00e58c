"""`RollingFit`: a model for each window."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import Rows, decoded, one_array
from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Grouping
from fastols.data.grouping.ordering import Series
from fastols.data.output.files import deliver
from fastols.data.output.report import Report, grid
from fastols.data.sources.base import AbsentSource
from fastols.engine.buffers import ranges, sizes_of
from fastols.engine.caching import cached
from fastols.errors import DataError, check_choice
from fastols.estimators.rolling import last_rows
from fastols.estimators.rolling.kept_rows import KeptRows
from fastols.estimators.rolling.predicting import Timeline
from fastols.estimators.rolling.series import Rule, make_windows
from fastols.estimators.rolling.statistics import window_statistics
from fastols.fitting.analysis import Analysis
from fastols.fitting.estimates import positive
from fastols.fitting.fading import effective_rows
from fastols.fitting.job import Job
from fastols.fitting.labels import Labels, model_numbers
from fastols.fitting.models import Models
from fastols.fitting.new_data import prediction_job
from fastols.fitting.taking import find_taken
from fastols.inference import response
from fastols.results import summary
from fastols.results.base import Names, Path, Predictions
from fastols.results.fit import Fit, LeastSquares
from fastols.results.plots.paths import draw_over_time
from fastols.spec.checks import column_names
from fastols.spec.formula.design import Design
from fastols.spec.formula.parse import Parsed
from fastols.spec.formula.shifts import first_shifted
from fastols_kernels.layout import Floats, Ints

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROW_FIELD = pa.field("row", pa.int64())


@dataclass(frozen=True)
class _WindowLabels(Labels):
    """The keys are the group's, the time and, last, the input row, which alone is in order."""

    n_group_keys: int = 0

    def _by_row(self) -> Labels:
        return Labels(self.fields[-1:], self.keys[-1:], {}, self.targets)

    def headline(self, design: Design, parsed: Parsed | None = None) -> str:
        """Give the model as a formula, with the groups' keys."""
        shown = slice(None if self.n_groups == 1 else self.n_group_keys)
        return Labels(self.fields[shown], self.keys[shown], {}, self.targets).headline(
            design, parsed
        )

    def name_of(self, model: int) -> Any:
        """Give a model's input row, then its target if there are several."""
        return self._by_row().name_of(model)

    def select(self, key: Any) -> tuple[slice | Ints, Labels]:
        """Find the models of an input row, which a target may follow."""
        models, labels = self._by_row().select(key)
        first = int(model_numbers(models)[0]) // len(self.targets)
        row = slice(first, first + 1)
        return models, Labels(
            self.fields, [decoded(key[row]) for key in self.keys], self.declared, labels.targets
        )


def _labels(job: Job, rule: Rule, rows: Rows, keys: list[pa.Array], numbers: pa.Array) -> Labels:
    fields, keys = list(job.spec.key_fields), list(keys)
    if rule.order_by and rule.order_by not in job.spec.grouping.names:
        fields.append(pa.field(rule.order_by, job.source.types(rule.order_by)[0]))
        keys.append(one_array(rows.columns[rule.order_by]))
    keys = [key if pa.types.is_dictionary(key.type) else decoded(key) for key in keys]
    n_keys = len(job.spec.grouping.names)
    return _WindowLabels(
        [*fields, _ROW_FIELD], [*keys, numbers], job.spec.key_orders, job.design.targets, n_keys
    )


class RollingFit(LeastSquares):
    """A model for each row's window, or each period's, in input order and then by target.

    `keys` gives each one's group, its `order_by` value, and the input `row` that ends it, by which
    `fit[row]` finds it. `predict` uses the last window of a new row's group that ended before it,
    or the latest window if the rows come without the `order_by` column.

    Examples
    --------
    >>> import fastols
    >>> rows = {"t": [1, 2, 3], "y": [1, 3, 8]}
    >>> fit = fastols.rolling(rows, "y ~ 1", window=2, order_by="t")
    >>> fit.predict({"t": [2, 3, 4]})["prediction"].to_numpy().round(6).tolist()
    [nan, 2.0, 5.5]
    """

    _REFUSALS: ClassVar[Mapping[str, str]] = {
        "checks": "A rolling fit has no checks(). Fit ols to the rows of one window.",
        **dict.fromkeys(
            ("average", "pool"),
            "Windows share rows, so their estimates are not separate draws. Fit ols with by= the "
            "period, or use latest().",
        ),
        **dict.fromkeys(
            ("save", "update", "report"),
            "A rolling fit cannot be saved, updated or reported on as a whole. Use latest(), or "
            "write its tables.",
        ),
    }

    def __init__(
        self,
        job: Job,
        rule: Rule,
        models: Models,
        kept: KeptRows,
        series: Series,
        numbers: pa.Array,
        period_fading: Floats | None = None,
    ) -> None:
        labels = _labels(job, rule, kept.rows, job.spec.grouping.keys_of(kept.rows), numbers)
        super().__init__(Analysis(job, models, labels))
        self._rule, self._kept, self._series = rule, kept, series
        self._period_fading = period_fading  # their rows are gone, so it cannot wait

    @cached
    def _fading(self) -> Floats | None:
        """Each model's fading, if there is a half-life."""
        if not self._rule.half_life:
            return None
        if self._period_fading is not None:
            return self._period_fading
        self._kept.check()
        series = self._series
        sliding = make_windows(self._job, self._rule, series, self._models.settings)
        places = np.arange(series.rows.n_rows) if series.places is None else series.places
        return sliding.fading_at(places).reshape(-1, 2)

    def _noise(self) -> Floats:
        """Give the spread of a row that has not faded: √(RSS × Σ f / Σ f² / (n_eff - rank))."""
        if self._fading is None:
            return self._models.rse
        n_effective = effective_rows(self._fading)
        freedom = positive(n_effective - self._models.rank) * positive(self._fading[:, 0])
        return self._models.rse * np.sqrt(self._models.df_resid * n_effective / freedom)

    def _is_batch(self) -> bool:
        return True

    def _alone(self, models: slice | Ints, labels: Labels, grouping: Grouping) -> Fit:
        source = AbsentSource("a window's rows are not kept apart", self._job.source)
        design = self._job.design.for_targets(labels.targets)
        fields = labels.fields[: len(grouping.names)]
        n_keys, roles = len(self._job.spec.grouping.names), dict[str, str]()
        if first_shifted(self._job.spec.parsed.atoms()) and len(grouping.names) <= n_keys:
            # New rows find their lags by the order, the unit and their group's step.
            roles = dict(self._job.spec.roles)
            if len(grouping.names) < n_keys:
                design = replace(design, learnt=design.learnt.for_group(labels.keys[:n_keys]))
        job = self._job.with_spec(grouping=grouping, key_fields=fields, design=design, roles=roles)
        job = replace(job, source=source)
        fit = Fit(Analysis(job, self._models.select(models), labels))
        if self._fading is not None:
            fit._extras = {"fading": self._fading[models]}
        return fit

    def __getitem__(self, key: Any) -> Fit:  # type: ignore[override]
        """Give the model of the window that ends at an input row. A target may follow the row."""
        return self._select(key)

    def _select(self, key: Any) -> Fit:
        models, labels = self._labels.select(key)
        return self._alone(models, labels, Grouping())

    def take(self, keys: Any) -> Fit:  # type: ignore[override]
        """Give the windows of some input rows, or of a table with a `row` column, as a fit.

        Its keys are the group's, the time and the row.
        """
        labels = self._labels
        taken = find_taken(keys, Labels(labels.fields[-1:], labels.keys[-1:], {}, labels.targets))
        models = taken.models.reshape(-1, len(taken.labels.targets))
        windows = models[:, 0] // len(labels.targets)
        places, sorted_keys = keying.rank(list(map(decoded, keying.take(labels.keys, windows))))
        chosen = Labels(labels.fields, sorted_keys, labels.declared, taken.labels.targets)
        grouping = Grouping(tuple(field.name for field in labels.fields))
        return self._alone(models[np.argsort(places)].ravel(), chosen, grouping)

    def _group_keys(self, rows: Ints) -> list[pa.Array]:
        return keying.take(self._labels.keys[: len(self._job.spec.grouping.names)], rows)

    def latest(self) -> Fit:
        """Give each group's last window, as an ordinary fit.

        Examples
        --------
        >>> import fastols
        >>> fit = fastols.rolling(x=[1, 2, 3, 4], y=[9, 3, 2, 4], window=3)
        >>> fit.latest().params.round(6).tolist()
        [1.5, 0.5]
        """
        rows, names = (
            self._series.input_rows(self._series.last_places()),
            self._job.spec.grouping.names,
        )
        if not len(rows):
            raise DataError("There is no latest window, because there are no rows.")
        keys: list[pa.Array] = []
        if names:
            places, keys = keying.rank(self._group_keys(rows))
            rows = rows[np.argsort(places)]
        targets = self._labels.targets
        models = ranges(rows * len(targets), np.full(len(rows), len(targets)))
        labels = Labels(self._labels.fields[: len(names)], keys, self._labels.declared, targets)
        return self._alone(models, labels, Grouping(names))

    def statistics(self) -> pa.Table:
        """Give a row for each model: its status, its counts, and how well it fits."""
        if self._models.robust:
            return super().statistics()
        return self._labels.table(window_statistics(self._models))

    def _predictions(
        self, job: Job, interval: str | None, level: float, keep: Sequence[str]
    ) -> Predictions:
        order_by = self._rule.order_by
        if order_by is None or order_by not in job.source.names:
            return self.latest()._predictions(job, interval, level, keep)
        # Naming the order column brings it to the kind that it had in the fit.
        as_read = self._job.with_spec(design=job.design)
        timed = prediction_job(as_read, job.source, None, None, None, False, [order_by], None, {})
        fading = self._fading if interval == "prediction" else None
        make = partial(
            self._timeline.predictions, interval=interval, level=level, keep=keep, fading=fading
        )
        return self._analysis._replace(job=replace(job, source=timed.source)), make

    def _spreads(self, job: Job) -> response.Spreads:
        if self._rule.order_by is None or self._rule.order_by not in job.source.names:
            return self.latest()._spreads(job)
        return partial(self._timeline.spreads, noise=self._noise())

    def _scored_labels(self) -> Labels:
        return self.latest()._labels

    @cached
    def _timeline(self) -> Timeline:
        assert self._rule.order_by is not None
        names, has_gap = self._job.spec.grouping.names, bool(self._rule.gap)
        return Timeline(self._series, names, self._rule.order_by, has_gap)

    def diagnostics(
        self,
        columns: Names = None,
        *,
        output: Path | None = None,
        filesystem: Any = None,
    ) -> pa.Table:
        """Describe each window's last row.

        By default that is its `fitted` value and `residual`, its `prediction` from the group's
        last window that ended at an earlier time, and the `prediction_error`. `columns` can also
        name those of `Fit.diagnostics`, but for DFBETAS, and any of the data's columns.

        Examples
        --------
        >>> import fastols
        >>> fit = fastols.rolling(x=[1, 2, 3, 4], y=[1, 3, 2, 4], window=3)
        >>> round(fit.diagnostics()["prediction"][3].as_py(), 6)
        3.0
        """
        names = None if columns is None else column_names("columns", columns)
        self._kept.check()
        results = last_rows.diagnostics(self._analysis, self._series, self._rule, names)
        return deliver(results, output, self._job.source.files, filesystem)

    def summary(self, checks: bool = False) -> Report:
        """Describe the spread of the estimates over the windows, and the latest models."""
        opening = [
            self._analysis.headline,
            str(self._rule),
            summary.status_counts(self._models.status),
        ]
        if self._models.robust:
            opening.append(f"Standard errors: {self._models.robust.name}")
        if not len(self._series.last_places()):
            return Report.of([opening])
        latest = self.latest()
        return Report.of(
            [
                opening,
                *summary.spreads(self._models, self._labels, self.terms),
                ["The latest models:"],
                grid(summary.first_models(latest._models, latest._labels, self.terms)),
            ]
        )

    def plot(
        self, kind: Literal["coefficient"] = "coefficient", terms: Names = None, *, ax: Any = None
    ) -> "Figure":
        """Draw a coefficient over time, for the first groups. This needs the `plot` extra."""
        check_choice("kind", kind, ["coefficient"])
        series, bounds = self._series, self._series.bounds
        lines = (
            series.input_rows(np.arange(bounds[group], bounds[group + 1]))
            for group in np.flatnonzero(sizes_of(bounds[:-1]))
        )
        n_keys = len(self._job.spec.grouping.names)
        return draw_over_time(self._analysis, lines, n_keys, column_names("terms", terms), ax)
