"""Predicts each new row from the last window of its group that ended before it."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.columns.numbers import tick_seconds
from fastols.data.columns.rows import Column, Rows, common_type, decoded, is_dated, one_array
from fastols.data.columns.values import conformed
from fastols.data.grouping import keys as keying
from fastols.data.grouping.ordering import Series, order_key
from fastols.data.output import tables
from fastols.engine.buffers import sizes_of
from fastols.engine.progress import Progress
from fastols.errors import ColumnError
from fastols.estimators.rolling.lengths import ticks_of
from fastols.estimators.rolling.row_models import NO_WINDOW, Question, window_results
from fastols.fitting.analysis import Analysis
from fastols.inference import rowwise
from fastols.inference.response import per_weight
from fastols_kernels.inference import rowwise as kinds
from fastols_kernels.layout import Floats, Ints

Side: TypeAlias = Literal["left", "right"]  # on the right, an equal time counts as earlier

_INTERVALS = {"std_error": kinds.STD_ERROR, "lower": kinds.LOWER, "upper": kinds.UPPER}
_TASK_CELLS = 2**23


def _scale_of(kind: pa.DataType) -> object:
    """Name what a type measures. Only values on one scale can be compared."""
    types = pa.types
    if types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind):
        return "number"
    if is_dated(kind):
        return "instant" if getattr(kind, "tz", None) else "local time"
    if types.is_time(kind) or types.is_duration(kind):
        return "time of day" if types.is_time(kind) else "duration"
    return str(kind).removeprefix("large_")


def _earlier_times(known: pa.Array, new: pa.Array, side: Side) -> Ints:
    """Count the sorted `known` times before each new one, whatever the units of the two."""
    step, new_step = tick_seconds(known.type), tick_seconds(new.type)
    ticks, new_ticks = ticks_of(known), ticks_of(new)
    if pa.types.is_date(known.type):  # a date's rows may be from any time of that day
        days, new_days = ticks // int(86_400 / step), new_ticks // int(86_400 / new_step)
        return np.searchsorted(days, new_days, side)
    sign = 1 if side == "left" else -1  # which way to round
    if new_step >= step:  # dividing cannot overflow, where multiplying could
        return np.searchsorted(sign * (sign * ticks // int(new_step / step)), new_ticks, side)
    return np.searchsorted(ticks, -sign * (-sign * new_ticks // int(step / new_step)), side)


def _earlier_values(known: pa.Array, new: pa.Array, side: Side) -> Ints:
    """Count the sorted `known` values before each new one."""
    kind = common_type([known.type, new.type]) or pa.float64()
    joined = pa.concat_arrays([values.cast(kind, safe=False) for values in (known, new)])
    ranks, _ = keying.rank([joined])
    return np.searchsorted(ranks[: len(known)], ranks[len(known) :], side)


class Timeline:
    """A fit's windows, by group and then by the time at which they end."""

    def __init__(
        self, series: Series, key_names: Sequence[str], order_by: str, has_gap: bool
    ) -> None:
        # After a gap, a row's own window ended before the row's time.
        self._side: Side = "right" if has_gap else "left"
        self._key_names, self._order_by = key_names, order_by
        self._windows = series.input_rows(np.arange(series.bounds[-2]))
        column, sizes = series.rows.columns[order_by], sizes_of(series.bounds[:-1])
        # An ordered category is ordered by its values' places.
        self._categories = None
        if getattr(getattr(column, "type", None), "ordered", False) and column.num_chunks:
            self._categories = decoded(column.unify_dictionaries().chunk(0).dictionary)
        ranks, (self._times,) = keying.rank([order_key(column).take(self._windows)])
        self._firsts = series.bounds[:-2][sizes > 0]
        self._keys: list[pa.Array] = []
        self._groups = np.arange(len(self._firsts))  # of each of the sorted keys
        if key_names:
            keys = [one_array(series.rows.columns[name]) for name in key_names]
            places, self._keys = keying.rank(keying.take(keys, self._windows[self._firsts]))
            self._groups = np.argsort(places)
        groups = np.repeat(np.arange(len(self._firsts)), sizes[sizes > 0])
        self._positions = groups * (len(self._times) + 1) + ranks  # they never fall

    def _groups_of(self, rows: Rows) -> Ints:
        """Give each row's group, or -1."""
        if not self._key_names:
            return np.zeros(rows.n_rows, np.int64)
        keys = [one_array(rows.columns[name]) for name in self._key_names]
        places, distinct = keying.rank_by_runs(keys)
        found = keying.find(self._key_names, distinct, self._keys)[places]
        return np.where(found < 0, -1, self._groups[found])

    def _count_earlier(self, column: Column) -> Ints:
        """Count the fit's distinct times before each new one. None is before a null."""
        known, new = self._times, decoded(one_array(column))
        if new.null_count == len(new):
            return np.zeros(len(new), np.int64)
        if pa.types.is_date(known.type) and getattr(new.type, "tz", None):
            new = pc.local_timestamp(new)
        kind = known.type if self._categories is None else self._categories.type
        if _scale_of(new.type) != _scale_of(kind):
            raise ColumnError(
                f"Column {self._order_by!r} has type {new.type} here, but had type {kind} in the "
                "fit. Convert it, or leave it out to predict from the latest windows."
            )
        if self._categories is not None:
            new, is_foreign = conformed(f"Column {self._order_by!r}", new, self._categories)
            places = keying.positions(new, self._categories)
            new = pa.array(places, mask=is_foreign | (places < 0))
        is_time = pa.types.is_temporal(new.type) and not pa.types.is_interval(new.type)
        counts = (_earlier_times if is_time else _earlier_values)(known, new, self._side)
        return np.where(np.asarray(new.is_null(nan_is_null=True)), 0, counts)

    def windows_before(self, rows: Rows) -> Ints:
        """Give the last window of each row's group that ended before the row's time."""
        if not (rows.n_rows and len(self._windows)):
            return np.full(rows.n_rows, NO_WINDOW)
        groups, n_earlier = self._groups_of(rows), self._count_earlier(rows.columns[self._order_by])
        places = np.searchsorted(self._positions, groups * (len(self._times) + 1) + n_earlier) - 1
        is_found = (groups >= 0) & (places >= self._firsts[groups])
        return np.where(is_found, self._windows[places], NO_WINDOW)

    def spreads(self, analysis: Analysis, rows: Rows, noise: Floats) -> Floats:
        """Give the `noise` of the windows that predict some rows."""
        noise = noise.reshape(-1, len(analysis.labels.targets))
        if not len(noise):
            return np.full((noise.shape[1], rows.n_rows), np.nan)
        return per_weight(analysis.job, rows, noise[self.windows_before(rows)].T)

    def predictions(
        self,
        analysis: Analysis,
        interval: str | None,
        level: float,
        keep: Sequence[str],
        fading: Floats | None,
    ) -> rowwise.RowTables:
        """Give the predictions for the rows of an analysis's job, some rows at a time."""
        job = analysis.job
        columns = {"prediction": kinds.FITTED} | (_INTERVALS if interval else {})
        names = [prefix + name for prefix in rowwise.prefixes(job) for name in columns]
        n_targets, results = len(job.design.targets), list(columns.values())
        most = max(_TASK_CELLS // (job.design.n_columns**2 * n_targets), 1)
        with Progress("Predicting", job.source.n_rows, job.execution.progress and None) as progress:
            for block in job.blocks([*keep, self._order_by]):
                for rows in [block.take(span) for span in block.cut(most)] or [block]:
                    question = Question(
                        job,
                        self.windows_before(rows),
                        results,
                        level if interval else None,
                        interval == "prediction",
                        fading,
                    )
                    (values,) = window_results(analysis, rows, [question])
                    arrays = [
                        tables.floats(values[result][target])
                        for target in range(n_targets)
                        for result in results
                    ]
                    yield tables.row_table(
                        [*keep, *names], rowwise.kept_columns(rows, keep) + arrays
                    )
                    progress.advance(rows.n_rows)
        return None
