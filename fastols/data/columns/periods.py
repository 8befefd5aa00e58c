"""A period's number: what makes two values of `order_by` so many periods apart.

Whole numbers, pandas' periods and ordered categories carry their own count, and so does text such
as 2024Q1. Dates and times do not, so each group's step is found from the gaps within its units.
"""

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.columns.kinds import FACTOR, NUMBER, kind_of
from fastols.data.columns.numbers import tick_seconds
from fastols.data.columns.rows import Column, decoded, is_dated, one_array, plain_type
from fastols.data.columns.values import in_zone, without_nans
from fastols.errors import ColumnError
from fastols_kernels.layout import Flags, Ints

NANOSECONDS, DAYS, BUSINESS_DAYS, WEEKS, MONTHS = range(5)  # what a step can count
_MONTH_DAYS = 365.25 / 12
# Each calendar step, with the days that it lasts and the days by which a gap may miss that.
_MONTHLY = [(MONTHS, length, length * _MONTH_DAYS, 5) for length in (12, 6, 3, 1)]
_WEEKLY = (WEEKS, 1, 7, 0)
_REGULAR_SHARE = 0.9  # of the gaps. The others come from holidays, or from a change of fiscal year
_YEARS = range(1500, 3000)  # in which a number such as 202412 is taken for a month
_SPELT_PERIOD = r"^(?P<year>\d{4})[- ]?(?:[Qq](?P<quarter>[1-4])|[Mm](?P<month>0[1-9]|1[0-2]))$"
THURSDAY = 3  # 1970-01-01, counting from Monday


class Times(NamedTuple):
    """The values of `order_by`, as whole numbers that rise with them."""

    ticks: Ints
    days: Ints | None = None  # on the local calendar, if the values are dates or timestamps
    tick_nanoseconds: int = 0  # 0 if the ticks count periods already

    def take(self, rows: Any) -> "Times":
        """Give some of the rows."""
        days = None if self.days is None else self.days[rows]
        return Times(self.ticks[rows], days, self.tick_nanoseconds)


def _integers(array: pa.Array) -> Ints:
    if pa.types.is_temporal(array.type):
        array = array.view(pa.int64() if array.type.bit_width == 64 else pa.int32())
    array = array.cast(pa.int64())
    return np.asarray(array.fill_null(0) if array.null_count else array)


def _not_periods(name: str, held: str) -> ColumnError:
    return ColumnError(
        f"Column {name!r} holds {held}, so there is no telling how many periods apart two rows "
        "are. Convert it to whole numbers, dates, pandas periods or an ordered category."
    )


def _of_whole_numbers(numbers: Ints, has_time: Flags) -> Times:
    """Numbers count themselves, unless all spell months or dates: 202501 follows 202412."""
    known = numbers if has_time.all() else numbers[has_time]
    lowest, highest = int(known.min(initial=2**62)), int(known.max(initial=0))
    for per_year in (100, 10_000):
        if lowest // per_year not in _YEARS or highest // per_year not in _YEARS:
            continue
        spelt = np.where(has_time, numbers, lowest)
        year_months, days = np.divmod(spelt, 100) if per_year > 100 else (spelt, None)
        years, months = np.divmod(year_months, 100)
        if not 1 <= months.min() <= months.max() <= 12:
            break
        counted = (years - 1970) * 12 + months - 1
        if days is None:
            return Times(counted)
        dates = counted.astype("M8[M]").astype("M8[D]").view(np.int64) + days - 1
        if (_count_months(dates) == counted).all():
            return Times(dates, dates, 86_400 * 10**9)
    return Times(numbers)


def _of_text(name: str, texts: pa.Array) -> Times:
    """Number quarters or months that are spelt as 2024Q1 or 2024M01."""
    encoded = texts.dictionary_encode()
    found = pc.extract_regex(encoded.dictionary, _SPELT_PERIOD).to_pylist()
    for part, per_year in (("quarter", 4), ("month", 12)):
        if all(spelt and spelt[part] for spelt in found):
            counts = [int(spelt["year"]) * per_year + int(spelt[part]) for spelt in found]
            return Times(_integers(pa.array(counts, pa.int64()).take(encoded.indices)))
    raise _not_periods(name, "text")


def read_times(name: str, column: Column, arrow_type: pa.DataType) -> tuple[Times, Flags]:
    """Give a column's times, and mark the rows that have one."""
    kind = kind_of(arrow_type)
    if getattr(arrow_type, "ordered", False):
        array = column.unify_dictionaries().combine_chunks().indices
        return Times(_integers(array)), np.asarray(array.is_valid())
    array = without_nans(decoded(one_array(column)))
    has_time = np.asarray(array.is_valid())
    if kind.name == "period":
        multiple = int(re.sub(r"\D.*", "", str(kind.unit)) or 1)  # ordinals of 2M count months
        return Times(_integers(array) // multiple), has_time
    if kind == NUMBER:
        try:
            return _of_whole_numbers(_integers(array), has_time), has_time
        except pa.ArrowInvalid:
            raise _not_periods(name, "numbers that are fractional or too large") from None
    if kind == FACTOR:
        return _of_text(name, array), has_time
    if kind.unit is None:
        raise _not_periods(name, str(kind))
    days = None
    if is_dated(plain_type(arrow_type)):
        local = in_zone(array, None) if kind.zone else array
        days = _integers(local) // int(86_400 / tick_seconds(local.type))
    return Times(_integers(array), days, int(tick_seconds(array.type) * 10**9)), has_time


def _count_months(days: Ints) -> Ints:
    def months(numbers: Ints) -> Ints:
        return numbers.astype("M8[D]").astype("M8[M]").view(np.int64)

    first, last = int(days.min()), int(days.max())
    if last - first < len(days):  # the calendar is slow, so each day is looked up once
        return months(np.arange(first, last + 1))[days - first]
    return months(days)


def _count(clock: int, days: Ints) -> Ints:
    """Count days, business days, weeks or months. A weekend counts as the Friday before it."""
    if clock == MONTHS:
        return _count_months(days)
    if clock == DAYS:
        return days
    weeks, weekdays = np.divmod(days + THURSDAY, 7)
    return weeks if clock == WEEKS else 5 * weeks + np.minimum(weekdays, 4)


class _Gaps:
    """The pairs of rows that follow one another in a unit, by group."""

    def __init__(self, goes_on: Flags, groups: Ints, n_groups: int) -> None:
        self._goes_on, self._groups, self._n_groups = goes_on, groups[1:][goes_on], n_groups
        self.counts = np.bincount(self._groups, minlength=n_groups)

    def of(self, values: Ints) -> Ints:
        """Give how far some values move in each pair."""
        return np.diff(values)[self._goes_on]

    def count(self, is_counted: Flags) -> Ints:
        """Count some of each group's pairs."""
        return np.bincount(self._groups[is_counted], minlength=self._n_groups)

    def divisors(self, gaps: Ints) -> Ints:
        """Give each group's greatest common divisor, or 1 if it has no gaps."""
        is_new = np.ones(len(gaps), bool)  # most gaps repeat the one before, and add nothing
        is_new[1:] = (gaps[1:] != gaps[:-1]) | (self._groups[1:] != self._groups[:-1])
        divisors = np.zeros(self._n_groups, np.int64)
        np.gcd.at(divisors, self._groups[is_new], gaps[is_new])
        return np.maximum(divisors, 1)


def find_steps(times: Times, goes_on: Flags, groups: Ints, n_groups: int) -> Ints:
    """Give a row for each group: what its step counts, and how many of those it lasts.

    The rows are in order within their units, and `goes_on` marks those whose next row is in the
    same unit. The step is the longest that fits the gaps and leaves no two dates in one period.
    """
    gaps, steps = _Gaps(goes_on, groups, n_groups), np.zeros((n_groups, 2), np.int64)
    tick_gaps, is_open = gaps.of(times.ticks), np.ones(n_groups, bool)

    def settle(is_fit: Flags, clock: int, lengths: Any) -> None:
        chosen = is_open & is_fit
        steps[chosen, 0], steps[chosen, 1] = clock, np.broadcast_to(lengths, n_groups)[chosen]
        is_open[chosen] = False

    def try_calendar(days: Ints, clock: int, length: int, n_days: float, slack: int) -> None:
        needed = _REGULAR_SHARE * gaps.counts
        if not (is_open & (gaps.count(day_gaps >= n_days - slack) >= needed)).any():
            return
        moves = gaps.of(_count(clock, days) // length)
        is_regular = abs(day_gaps - moves * n_days) <= slack
        is_repeat = (moves == 0) & (day_gaps > 0)
        settle((gaps.count(is_regular) >= needed) & (gaps.count(is_repeat) == 0), clock, length)

    day_gaps = tick_gaps * 0 if times.days is None else gaps.of(times.days)
    is_within_days = gaps.count((day_gaps <= 0) & (tick_gaps > 0)) > 0
    if times.days is None or is_within_days.any():
        ticks = np.minimum(gaps.divisors(tick_gaps), 2**62 // times.tick_nanoseconds)
        settle(is_within_days | (times.days is None), NANOSECONDS, ticks * times.tick_nanoseconds)
    if times.days is not None:
        settle(gaps.counts == 0, DAYS, 1)
        for step in _MONTHLY:
            try_calendar(times.days, *step)
        divisors = gaps.divisors(day_gaps)
        settle(divisors == 7, WEEKS, 1)
        settle(divisors > 1, DAYS, divisors)
        try_calendar(times.days, *_WEEKLY)
        is_weekend = (times.days + THURSDAY) % 7 >= 5
        settle(np.bincount(groups[is_weekend], minlength=n_groups) == 0, BUSINESS_DAYS, 1)
        settle(is_open, DAYS, 1)
    return steps


def number_periods(times: Times, steps: Ints, groups: Ints) -> Ints:
    """Give each row's period, by its group's step."""
    periods, clocks = np.empty(len(groups), np.int64), np.unique(steps[:, 0]).tolist()
    for clock in clocks:
        rows = np.flatnonzero(steps[groups, 0] == clock) if len(clocks) > 1 else slice(None)
        part, lengths = times.take(rows), steps[:, 1][groups[rows] if len(steps) > 1 else 0]
        if clock == NANOSECONDS or part.days is None:
            # New rows may be stored in coarser ticks than the step.
            shared = np.gcd(lengths, times.tick_nanoseconds)
            periods[rows] = part.ticks * (times.tick_nanoseconds // shared) // (lengths // shared)
        elif len(part.days):
            periods[rows] = _count(clock, part.days) // lengths
    return periods
