"""Gives each row of a series its window."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.columns.numbers import Numbers, as_floats
from fastols.data.grouping.ordering import Series
from fastols.engine import sorting, workers
from fastols.engine.sliding import Slider, find_starts
from fastols.engine.spanning import Fading
from fastols.estimators.rolling.lengths import Length, ticks_of
from fastols.fitting.job import Job
from fastols_kernels.layout import Ints
from fastols_kernels.linear.solve import Settings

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


def _numbers_in_order(job: Job, series: Series) -> Numbers:
    rows, places = series.rows, series.places
    if series.bounds[-2] == rows.n_rows:  # no row is dropped for lack of a place
        job = replace(job, roles={})
    if places is None:
        return job.numbers(rows)
    example = job.numbers(rows.take(slice(0, 1))).columns
    scratch = sorting.new_scratch(example, rows.n_rows)

    def scatter(span: slice) -> None:
        numbers = job.numbers(rows.take(span))
        codes = np.arange(span.stop - span.start, dtype=np.int32)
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
