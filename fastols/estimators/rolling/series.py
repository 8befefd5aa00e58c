"""Gives each row of a series its window."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.columns.numbers import Numbers, as_floats, tick_seconds
from fastols.data.columns.rows import Rows, decoded, is_dated, one_array, plain_type
from fastols.data.grouping.chunks import numbers_at_places
from fastols.data.grouping.ordering import Series
from fastols.engine.buffers import sizes_of
from fastols.engine.sliding import GapSlider, Slider, Spans, find_starts
from fastols.engine.spanning import Decay
from fastols.errors import ArgumentError
from fastols.estimators.rolling.edges import places_after
from fastols.estimators.rolling.lengths import DAY, Length, local_ticks, ticks_of
from fastols.fitting.job import Job
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.linear.solve import Settings


class Rule(NamedTuple):
    """Which rows make a window, and which windows are wanted."""

    order_by: str | None
    window: Length | None
    half_life: Length | None
    every: Length | None
    gap: Length | None = None

    @property
    def durations(self) -> dict[str, Length]:
        """The lengths that are times and not counts of rows, by their arguments' names."""
        lengths = zip(self._fields[1:], self[1:], strict=True)
        return {argument: length for argument, length in lengths if length and not length.rows}

    @property
    def shares_ties(self) -> bool:
        """Whether time decides how far back a window reaches, so that one time has one window."""
        reach = self.window or self.half_life
        return bool(reach and reach.is_time)

    def __str__(self) -> str:
        parts = [f"Windows of {self.window.text}" if self.window else "Expanding windows"]
        parts += [f"with a half-life of {self.half_life.text}"] if self.half_life else []
        if self.gap:
            gap = f"{self.gap.rows:,} steps" if self.gap.rows else self.gap.text
            parts.append(f"ending {gap} before their rows")
        parts += [f"in the order of {self.order_by}"] if self.order_by else []
        return ", ".join(parts + ([f"every {self.every.text}"] if self.every else []))


def too_fine(argument: str, length: Length, order_by: str, holds: str) -> ArgumentError:
    """Give the error for a duration that is shorter than one step of the order column."""
    return ArgumentError(
        f"{argument}={length.text!r} is finer than column {order_by!r}, which holds {holds}. Give "
        "a longer duration, such as '30d'. The unit 'm' is minutes, not months."
    )


def checked_blocks(job: Job, rule: Rule) -> Iterator[Rows]:
    """Read the rows. At their end, refuse a duration under a day if all the times were midnights.

    pandas keeps dates as timestamps, so the column's type does not tell.
    """
    short = [pair for pair in rule.durations.items() if 0 < pair[1].seconds < DAY]
    order_by, some_days = rule.order_by or "", set()
    may_be_dates = bool(short) and is_dated(plain_type(job.source.types(order_by)[0]))
    for rows in job.blocks():
        if may_be_dates and len(times := decoded(one_array(rows.columns[order_by])).drop_null()):
            days, rest = np.divmod(local_ticks(times), int(DAY / tick_seconds(times.type)))
            may_be_dates = not rest.any()
            some_days |= {days.min(), days.max()}
        yield rows
    if may_be_dates and len(some_days) > 1:
        raise too_fine(*short[0], order_by, "whole days")


def _numbers_in_order(job: Job, series: Series) -> Numbers:
    if series.bounds[-2] == series.rows.n_rows:  # no row is dropped for lack of a place
        roles = {role: name for role, name in job.spec.roles.items() if role != "order_by"}
        job = job.with_spec(roles=roles)
    return numbers_at_places(series.rows, job.numbers, series.places, job.threads)


class Sliding(NamedTuple):
    """A series' windows, ready to solve."""

    slider: Slider | GapSlider
    starts: Ints
    needed_from: Ints  # the first row on which each row's window, or a later row's, may depend
    ends: Ints | None  # the last row of each row's window; None if it is always the row itself
    decay: Decay | None
    spans: Spans | None  # if the windows do not end at their rows

    def rows_of(self, places: Ints) -> tuple[Ints, Ints]:
        """Give the start and the stop of some rows' windows."""
        if self.spans:
            return self.spans.starts[places], self.spans.stops[places]
        return self.starts[places], (places if self.ends is None else self.ends[places]) + 1

    def fading_at(self, places: Ints) -> Floats:
        """Give the fading of some rows' windows: (rows, targets, 2). It is zero with no decay."""
        if self.decay is None:
            return np.zeros((len(places), self.slider.n_targets, 2))
        return self.slider.fading_between(*self.rows_of(places))


def _shared_bounds(rule: Rule, series: Series) -> Ints | None:
    """Give the bounds of the runs of rows that share a window, if some do."""
    if not (rule.shares_ties and rule.order_by):
        return None
    bounds = series.tie_bounds(rule.order_by)
    return bounds if len(bounds) <= series.rows.n_rows else None


def _before_gap(
    rule: Rule, gap: Length, series: Series, starts: Ints, needed_from: Ints
) -> tuple[Ints, Spans]:
    """Give the rows of each window that ends a gap before its row, and the first that it needs.

    `starts` and `needed_from` are those of the windows that end at their rows.
    """
    firsts = np.repeat(series.bounds[:-1], sizes_of(series.bounds))
    if gap.is_time:
        needed_by_gap, stops = places_after(series, rule.order_by, [gap])
    else:
        # A count is of the group's distinct times, so no window holds a row of its own row's time.
        bounds = series.tie_bounds(rule.order_by) if rule.order_by else np.arange(len(starts) + 1)
        runs = np.repeat(np.arange(len(bounds) - 1), sizes_of(bounds))
        needed_by_gap = stops = np.maximum(bounds[np.maximum(runs + 1 - int(gap.rows), 0)], firsts)
    if gap.is_time and rule.window and rule.window.is_time:
        needed_from, starts = places_after(series, rule.order_by, [gap, rule.window])
    else:
        lasts = np.maximum(stops - 1, firsts)
        needed_from, starts = needed_from[lasts], starts[lasts]
    placeless = np.arange(series.bounds[-2], len(stops))
    stops[placeless] = placeless
    starts[placeless] = placeless
    return np.minimum(needed_from, needed_by_gap), Spans(np.minimum(starts, stops), stops)


def make_windows(
    job: Job, rule: Rule, series: Series, settings: Settings, counts: Ints | None = None
) -> Sliding:
    """Give each row its window. `counts` numbers the rows, if earlier ones have been let go."""
    n_rows, window, half_life = series.rows.n_rows, rule.window, rule.half_life
    ticks, kind = None, pa.null()
    if rule.order_by and any(length and length.seconds for length in (window, half_life)):
        times = series.times(rule.order_by)
        ticks, kind = ticks_of(times), times.type
    if window and window.months:
        needed_from, starts = places_after(series, rule.order_by, [window])
    else:
        length = window.whole(kind) if window else n_rows + 1
        starts = find_starts(ticks if window and window.seconds else None, series.bounds, length)
        needed_from = starts
    starts[series.bounds[-2] :] = np.arange(series.bounds[-2], n_rows)
    decay = None
    if half_life:
        weights = None
        if job.spec.weights is not None:
            weights = as_floats(series.rows.columns[job.spec.weights])[
                series.input_rows(np.arange(n_rows))
            ]
        clock = ticks if half_life.seconds else counts
        rate = math.log(2) / max(half_life.rows or float(half_life.ticks(kind)), 1e-100)
        decay = Decay(np.arange(n_rows) if clock is None else clock, rate, weights)
    numbers = _numbers_in_order(job, series)
    bounds = _shared_bounds(rule, series)
    ends = None if bounds is None else np.repeat(bounds[1:] - 1, sizes_of(bounds))
    slider = Slider(*numbers, starts, ends, series.order, decay, settings, job.threads)
    if not rule.gap:
        return Sliding(slider, starts, needed_from, ends, decay, None)
    needed_from, spans = _before_gap(rule, rule.gap, series, starts, needed_from)
    return Sliding(GapSlider(slider, spans), starts, needed_from, ends, decay, spans)
