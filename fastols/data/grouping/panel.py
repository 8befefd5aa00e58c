"""Rows as a panel: by group, by unit and by period. A *series* is one unit in one group."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.columns.kinds import kind_of
from fastols.data.columns.periods import find_steps, number_periods, read_times
from fastols.data.columns.rows import Rows, decoded, one_array, type_of
from fastols.data.columns.values import spellings
from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Grouping
from fastols.data.grouping.ordering import arrange
from fastols.engine import workers
from fastols.engine.buffers import sizes_of
from fastols.errors import ColumnError
from fastols_kernels.layout import Ints

_TASK_ROWS = 2**17


class Steps(NamedTuple):
    """The step between each group's periods, where `order_by` holds dates or times."""

    key_names: tuple[str, ...]
    keys: list[pa.Array]  # distinct and in order; no columns if there is one group
    table: Ints  # a row for each group, as `find_steps` gives

    def of(self, keys: Sequence[pa.Array]) -> Ints:
        """Give the steps of some distinct keys in order. One with no model gets -1 for a clock."""
        if not self.keys:
            return self.table
        return np.vstack([self.table, [-1, 1]])[keying.find(self.key_names, keys, self.keys)]

    def for_group(self, key: Sequence[pa.Array]) -> "Steps":
        """Give one group's step, as if its rows were all the data."""
        return Steps((), [], self.of(key))


class Panel(NamedTuple):
    """The rows that have a unit and a time, by series and then by period."""

    order: Ints  # the input row at each place
    series: Ints
    periods: Ints  # only their differences within a series mean anything
    steps: Steps | None
    n_rows: int  # of the input

    def in_input_order(self, values: Ints) -> pa.Array:
        """Give a value for each input row, from one for each place. The others are null."""
        moved, is_null = np.zeros(self.n_rows, np.int64), np.ones(self.n_rows, bool)
        moved[self.order], is_null[self.order] = values, False
        return pa.array(moved, mask=is_null if len(self.order) < self.n_rows else None)

    def line(self, reach: int) -> Ints:
        """Put all places on one line, with long gaps and changes of series cut to `reach` + 1."""
        line, beyond = np.zeros(len(self.order), np.int64), reach + 1
        gaps = np.minimum(np.diff(self.periods).view(np.uint64), beyond).view(np.int64)
        np.cumsum(np.where(np.diff(self.series) == 0, gaps, beyond), out=line[1:])
        return line

    def partners(self, ahead: int, threads: int) -> Ints:
        """Give each input row's partner: the row of its series so many periods ahead, or -1."""
        line, partners = self.line(abs(ahead)), np.full(self.n_rows, -1)

        def find(span: slice) -> None:
            wanted, last = line[span] + ahead, len(line) - 1
            places = np.clip(np.arange(span.start + ahead, span.stop + ahead), 0, last)
            missed = np.flatnonzero(line[places] != wanted)
            places[missed] = np.minimum(np.searchsorted(line, wanted[missed]), last)
            partners[self.order[span]] = np.where(line[places] == wanted, self.order[places], -1)

        workers.run(find, workers.spans(len(line), _TASK_ROWS), threads)
        return partners


def take_rows(array: pa.Array, rows: Ints, threads: int) -> pa.Array:
    """Give an array's values in some rows, and null for a row of -1."""

    def take(span: slice) -> pa.Array:
        return array.take(pa.array(rows[span], mask=rows[span] < 0))

    spans = workers.spans(len(rows), _TASK_ROWS)
    return pa.concat_arrays(workers.run(take, spans, threads)) if spans else array


def _repeated(rows: Rows, pair: Ints, names: Sequence[str], has_unit: bool) -> ColumnError:
    def spelt(name: str) -> str:
        column = rows.columns[name]
        (value,) = keying.take([one_array(column)], pair[:1])
        return f"{name} = {spellings(value, kind_of(type_of(column)))[0]}"

    mend = (
        "Drop or combine such rows, or name a column that tells them apart as unit= or in by=."
        if has_unit
        else "If the rows belong to several firms, people or places, name that column as unit=."
    )
    return ColumnError(
        f"Rows {pair[0]:,} and {pair[1]:,} repeat one period, {', '.join(map(spelt, names))}, but "
        f"a unit can have only one row in each. {mend}"
    )


def arrange_panel(
    rows: Rows,
    grouping: Grouping,
    unit: str | None,
    order_by: str,
    steps: Steps | None = None,
) -> Panel:
    """Sort some rows into series, and number their periods. New rows take a model's `steps`."""
    if not rows.n_rows:
        return Panel(np.arange(0), np.arange(0), np.arange(0), steps, 0)
    column = rows.columns[order_by]
    times, has_place = read_times(order_by, column, type_of(column))
    keys, labels, groups = list[pa.Array](), {}, np.zeros(rows.n_rows, np.int64)
    if grouping.names:
        groups, keys = keying.rank_by_runs(grouping.keys_of(rows))
        labels["group"] = groups
    table = None if steps is None else steps.of(keys)
    if table is not None and table[:, 0].min() < 0:
        has_place, table = has_place & (table[groups, 0] >= 0), np.maximum(table, 0)
    if unit is not None:
        labels["unit"] = units = one_array(rows.columns[unit])
        plain = decoded(units.dictionary) if pa.types.is_dictionary(units.type) else units
        if units.null_count or plain.null_count or pa.types.is_floating(plain.type):
            has_place = has_place & ~np.asarray(decoded(units).is_null(nan_is_null=True))
    ticks = pa.array(times.ticks, mask=None if has_place.all() else ~has_place)
    arranged = arrange(
        Grouping(tuple(labels)), "time", Rows({**labels, "time": ticks}, 0, rows.n_rows)
    )
    sizes = sizes_of(arranged.bounds[:-1])
    series = np.repeat(np.cumsum(sizes > 0) - 1, sizes)
    order, goes_on = arranged.input_rows(np.arange(len(series))), np.diff(series) == 0
    if arranged.order is not None:
        times, groups = times.take(order), groups[order] if grouping.names else groups[: len(order)]
    periods = times.ticks
    if times.tick_nanoseconds:
        if table is None:
            table = find_steps(times, goes_on, groups, len(keys[0]) if keys else 1)
            steps = Steps(grouping.names, keys, table)
        periods = number_periods(times, table, groups)
    if (is_repeat := goes_on & (periods[1:] == periods[:-1])).any():
        names = [*grouping.stored_names, *([] if unit is None else [unit]), order_by]
        raise _repeated(rows, order[is_repeat.argmax() :][:2], names, unit is not None)
    return Panel(order, series, periods, steps, rows.n_rows)
