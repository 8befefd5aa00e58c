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
from fastols.engine.sliding import Slider, find_starts
from fastols.engine.spanning import Decay
from fastols.errors import ArgumentError
from fastols.estimators.rolling.lengths import DAY, Length, local_ticks, ticks_of
from fastols.fitting.job import Job
from fastols_kernels.layout import Ints
from fastols_kernels.linear.solve import Settings


class Rule(NamedTuple):
    """Which rows make a window, and which windows are wanted."""

    order_by: str | None
    window: Length | None
    half_life: Length | None
    every: Length | None

    @property
    def durations(self) -> dict[str, Length]:
        """The lengths that are times and not counts of rows, by their arguments' names."""
        lengths = zip(self._fields[1:], self[1:], strict=True)
        return {argument: length for argument, length in lengths if length and not length.rows}

    @property
    def shares_ties(self) -> bool:
        """Whether time decides how far back a window reaches, so that one time has one window."""
        reach = self.window or self.half_life
        return bool(reach and reach.seconds)

    def __str__(self) -> str:
        parts = [f"Windows of {self.window.text}" if self.window else "Expanding windows"]
        parts += [f"with a half-life of {self.half_life.text}"] if self.half_life else []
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
        job = job.with_spec(roles={})
    return numbers_at_places(series.rows, job.numbers, series.places, job.threads)


class Sliding(NamedTuple):
    """A series' windows, ready to solve."""

    slider: Slider
    starts: Ints
    ends: Ints | None  # the last row of each row's window; None if it is always the row itself
    decay: Decay | None


def _shared_bounds(rule: Rule, series: Series) -> Ints | None:
    """Give the bounds of the runs of rows that share a window, if some do."""
    if not (rule.shares_ties and rule.order_by):
        return None
    bounds = series.tie_bounds(rule.order_by)
    return bounds if len(bounds) <= series.rows.n_rows else None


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
    return Sliding(slider, starts, ends, decay)
