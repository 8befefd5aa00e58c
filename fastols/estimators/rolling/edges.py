"""Finds how far back a duration reaches from each row, on the clock or on the calendar."""

from collections.abc import Sequence

import numpy as np

from fastols.data.columns.numbers import tick_seconds
from fastols.data.grouping.ordering import Series
from fastols.engine.buffers import sizes_of
from fastols.estimators.rolling.lengths import (
    DAY,
    Length,
    first_days,
    local_ticks,
    months_of,
    ticks_of,
)
from fastols_kernels.layout import Ints

_EARLIEST = np.iinfo(np.int64).min


def _last_tick_before(days: Ints, per_day: int) -> Ints:
    """Give the tick before each day begins, or an early one if no tick can hold that."""
    return np.maximum(days, _EARLIEST // per_day + 1) * per_day - 1


def _months_earlier(ticks: Ints, count: int, per_day: int) -> Ints:
    """Give the same day and time some months before, or that month's end if it has no such day."""
    days, rest = np.divmod(ticks, per_day)
    months = months_of(days)
    earlier: Ints = first_days(months - count) + (days - first_days(months)).astype(np.int64)
    month_ends = _last_tick_before(first_days(months - count + 1), per_day)
    return np.minimum(_last_tick_before(earlier, per_day) + 1 + rest, month_ends)


class _Search:
    """Finds places by time within each row's own group, for all groups at once."""

    def __init__(self, ticks: Ints, bounds: Ints) -> None:
        self.distinct_ticks, self.ranks = np.unique(ticks, return_inverse=True)
        groups = np.repeat(np.arange(len(bounds) - 1), sizes_of(bounds))
        self._origins = groups * (len(self.distinct_ticks) + 1)
        # Local time runs back when clocks change.
        self._positions = np.maximum.accumulate(self._origins + self.ranks)

    def after(self, limits: Ints) -> Ints:
        """Give the first place after each row's limit. There is a limit for each distinct tick."""
        n_passed = np.searchsorted(self.distinct_ticks, limits, "right")[self.ranks]
        return np.searchsorted(self._positions, self._origins + n_passed)


def places_after(
    series: Series, order_by: str | None, lengths: Sequence[Length]
) -> tuple[Ints, Ints]:
    """Give the first place that is younger than some durations together, as seen from each row.

    Before those, give the first place that was looked at to decide. Where no month in reach has two
    times, the rows stand for whole months, whichever day they bear: so 60 months hold 60 of them.
    """
    assert order_by is not None
    n_placed, n_rows = int(series.bounds[-2]), series.rows.n_rows
    times = series.times(order_by)[:n_placed]
    n_months = sum(length.months for length in lengths)
    ticks = local_ticks(times) if n_months else ticks_of(times)
    search = _Search(ticks, series.bounds[:-1])
    limits, per_day = search.distinct_ticks, int(DAY / tick_seconds(times.type))
    if all(length.months for length in lengths):
        lengths = [Length(months=n_months)]
    for length in lengths:
        if length.months:
            limits = _months_earlier(limits, length.months, per_day)
        else:
            limits = np.maximum(limits, _EARLIEST + length.whole(times.type)) - length.whole(
                times.type
            )
    looked_at = places = search.after(limits)
    if lengths[0].months and len(lengths) == 1:
        months = months_of(search.distinct_ticks // per_day)
        looked_at, after_month = (
            search.after(_last_tick_before(first_days(months - n_months + step), per_day))
            for step in (0, 1)
        )
        is_second = (np.diff(months[search.ranks]) == 0) & (np.diff(ticks) != 0)
        n_seconds = np.concatenate([[0], np.cumsum(is_second)])[:n_placed]
        places = np.where(n_seconds == n_seconds[looked_at], after_month, places)
    placeless = np.arange(n_placed, n_rows)
    return np.append(looked_at, placeless), np.append(np.maximum.accumulate(places), placeless)
