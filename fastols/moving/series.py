"""Puts rows in order within their groups, and gives each its window."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data import keys as keying
from fastols.data.numbers import Numbers, as_floats
from fastols.data.rows import Rows, decoded, one_array
from fastols.data.views import order_key
from fastols.engine import sorting, workers
from fastols.engine.buffers import sizes_of
from fastols.engine.sliding import Slider, find_starts
from fastols.engine.spanning import Fading
from fastols.job import Job
from fastols.moving.lengths import Length, ticks_of
from fastols_kernels.layout import Ints
from fastols_kernels.solve import Settings

_SORT_CELLS = 2**19


class Rule(NamedTuple):
    """Which rows make a window, and which windows are wanted."""

    order_by: str | None
    window: Length | None
    half_life: Length | None
    every: Length | None

    def __str__(self) -> str:
        parts = [f"Windows of {self.window.text}" if self.window else "Expanding windows"]
        parts += [f"with a half-life of {self.half_life.text}"] if self.half_life else []
        parts += [f"in the order of {self.order_by}"] if self.order_by else []
        return ", ".join(parts + ([f"every {self.every.text}"] if self.every else []))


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


def arrange(job: Job, order_by: str | None, rows: Rows) -> Series:
    """Sort rows by group, then by a column, and then as they came."""
    keys = job.grouping.keys_of(rows) if rows.n_rows else []
    times = [order_key(rows.columns[order_by])] if order_by and rows.n_rows else []
    is_placeless = np.asarray(times[0].is_null(nan_is_null=True)) if times else np.False_
    bounds = keying.run_bounds(keys, rows.n_rows)
    if bounds is not None and not is_placeless.any() and keying.rises_within(times, bounds):
        return Series(rows, None, None, np.append(bounds, rows.n_rows))
    codes, n_groups = keying.exact_codes(keys) if keys else (np.zeros(rows.n_rows, np.int32), 1)
    groups = np.where(is_placeless, n_groups, codes).astype(np.int64)
    places, bounds = sorting.stable_places(groups, n_groups + 1)
    order = sorting.inverse(places)
    if times and not (
        keying.is_sorted(times)
        or keying.rises_within(keying.take(times, order[: bounds[-2]]), bounds[:-1])
    ):
        ranks, (distinct,) = keying.rank(times)
        by_time = sorting.stable_places(ranks, len(distinct))[0]
        places = sorting.stable_places(groups[sorting.inverse(by_time)], n_groups + 1)[0][by_time]
        order = sorting.inverse(places)
    return Series(rows, places, order, bounds)


def _numbers_in_order(job: Job, series: Series) -> Numbers:
    rows, places = series.rows, series.places
    if series.bounds[-2] == rows.n_rows:  # no row is dropped for lack of a place
        job = replace(job, roles={})
    if places is None:
        return job.numbers(rows)
    example = job.numbers(rows.take(slice(0, 1))).columns
    scratch = sorting.new_scratch(example, rows.n_rows)

    def scatter(span: slice) -> None:
        numbers, codes = (
            job.numbers(rows.take(span)),
            np.arange(span.stop - span.start, dtype=np.int32),
        )
        sorting.scatter(numbers.columns, codes, places[span].astype(np.int32), scratch)

    workers.run(scatter, rows.cut(max(_SORT_CELLS // scratch.shape[1], 1)), job.threads)
    return Numbers(sorting.scattered_columns(example, scratch), scratch)


class Sliding(NamedTuple):
    """A series' windows, ready to solve."""

    slider: Slider
    starts: Ints
    fading: Fading | None


def make_windows(
    job: Job, rule: Rule, series: Series, settings: Settings, counts: Ints | None = None
) -> Sliding:
    """Give each row its window. `counts` numbers the rows, if earlier ones have been let go."""
    n_rows, window, half_life = series.rows.n_rows, rule.window, rule.half_life
    ticks, kind = None, pa.null()
    if rule.order_by and any(length and length.seconds for length in (window, half_life)):
        times = series.times(rule.order_by)
        ticks, kind = ticks_of(times), times.type
    length = window.whole(kind) if window else n_rows + 1
    starts = find_starts(ticks if window and window.seconds else None, series.bounds, length)
    starts[series.bounds[-2] :] = np.arange(series.bounds[-2], n_rows)
    fading = None
    if half_life:
        weights = None
        if job.weights is not None:
            weights = as_floats(series.rows.columns[job.weights])[
                series.input_rows(np.arange(n_rows))
            ]
        clock = ticks if half_life.seconds else counts
        rate = math.log(2) / max(half_life.rows or float(half_life.ticks(kind)), 1e-100)
        fading = Fading(np.arange(n_rows) if clock is None else clock, rate, weights)
    numbers = _numbers_in_order(job, series)
    slider = Slider(*numbers, starts, series.order, fading, settings, job.threads)
    return Sliding(slider, starts, fading)
