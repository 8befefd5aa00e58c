"""Puts rows in order: by group, then by a column, and then as they came."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import Column, Rows, decoded, one_array, type_of
from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Grouping
from fastols.engine import sorting
from fastols.engine.buffers import sizes_of
from fastols_kernels.layout import Ints


def order_key(column: Column) -> pa.Array:
    """Give what sorts rows by a column. An ordered category has its own order."""
    if getattr(type_of(column), "ordered", False):
        return column.unify_dictionaries().combine_chunks().indices
    return decoded(one_array(column))


class Series(NamedTuple):
    """Some rows, by group and then in order. Those with no place in the order come last."""

    rows: Rows  # as they came
    places: Ints | None  # where each row goes; None if all stay
    order: Ints | None  # which row comes at each place
    bounds: Ints  # of the groups, and of the rows with no place

    def input_rows(self, places: Ints) -> Ints:
        """Give the rows that come at some places."""
        return places if self.order is None else self.order[places]

    def last_places(self) -> Ints:
        """Give the place of the last row of each group that has one."""
        return self.bounds[1:-1][sizes_of(self.bounds[:-1]) > 0] - 1

    def times(self, name: str) -> pa.Array:
        """Give a column in order."""
        column = decoded(one_array(self.rows.columns[name]))
        return column if self.order is None else column.take(self.order)

    def tie_bounds(self, order_by: str) -> Ints:
        """Give the bounds of the runs of rows that share a group and a time.

        A row with no place in the order is a run by itself.
        """
        is_first = np.zeros(self.rows.n_rows + 1, bool)
        is_first[self.bounds] = is_first[self.bounds[-2] :] = True
        if self.rows.n_rows:
            times = order_key(self.rows.columns[order_by])
            in_order = times if self.order is None else times.take(self.order)
            is_first[keying.find_runs([in_order])[0]] = True
        return np.flatnonzero(is_first)


def arrange(
    grouping: Grouping, order_by: str | None, rows: Rows, sets_apart: bool = True
) -> Series:
    """Sort some rows. One with no place in the order comes last of all, or else of its group."""
    keys = grouping.keys_of(rows) if rows.n_rows else []
    times = [order_key(rows.columns[order_by])] if order_by and rows.n_rows else []
    is_null = np.asarray(times[0].is_null(nan_is_null=True)) if times else np.False_
    bounds, has_null = keying.run_bounds(keys, rows.n_rows), is_null.any()
    if bounds is not None and not has_null and keying.rises_within(times, bounds):
        return Series(rows, None, None, np.append(bounds, rows.n_rows))
    codes, n_groups = keying.exact_codes(keys) if keys else (np.zeros(rows.n_rows, np.int32), 1)
    groups = np.where(is_null & sets_apart, n_groups, codes).astype(np.int64)
    places, bounds = sorting.stable_places(groups, n_groups + 1)
    order = sorting.inverse(places)
    is_done = not times or keying.is_sorted(times)
    if not is_done and (sets_apart or not has_null):
        is_done = keying.rises_within(keying.take(times, order[: bounds[-2]]), bounds[:-1])
    if not is_done:
        ranks, (distinct,) = keying.rank(times)
        by_time = sorting.stable_places(ranks, len(distinct))[0]
        places = sorting.stable_places(groups[sorting.inverse(by_time)], n_groups + 1)[0][by_time]
        order = sorting.inverse(places)
    return Series(rows, places, order, bounds)
