"""Lengths of windows, periods and half-lives: in rows, in time, or in calendar months."""

import datetime
import math
import numbers
import re
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.columns.numbers import tick_seconds
from fastols.errors import ArgumentError
from fastols.spec.checks import whole_number
from fastols_kernels.layout import Ints

DAY = 86_400
_SECONDS: dict[str, Fraction | int] = {
    "w": 7 * DAY,
    "d": DAY,
    "h": 3600,
    "min": 60,
    "m": 60,
    "s": 1,
    "ms": Fraction(1, 10**3),
    "us": Fraction(1, 10**6),
    "ns": Fraction(1, 10**9),
}
_MONTHS = {"mo": 1, "q": 3, "y": 12}
_PART = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*([a-zA-Z]+)\s*")
_LONGEST = 2**63 - 1
_MOST_WINDOW_ROWS, _MOST_WINDOW_YEARS = 10**9, 10_000
_MOST_CHARACTERS = 200


class Length(NamedTuple):
    """A count of rows, a time or some months, of which only one is set, and its spelling."""

    rows: float = 0
    seconds: Fraction = Fraction(0)
    months: int = 0
    text: str = ""

    @property
    def is_time(self) -> bool:
        """Whether it is measured on the clock or the calendar, and not by counting."""
        return not self.rows

    def ticks(self, kind: pa.DataType) -> Fraction:
        """Give a time in the unit that a type stores."""
        return self.seconds / tick_seconds(kind)

    def whole(self, kind: pa.DataType) -> int:
        """Give the rows, or else the ticks, rounded up."""
        return min(int(self.rows) or math.ceil(self.ticks(kind)), _LONGEST)


def _from_text(argument: str, text: str) -> Length:
    if len(text) > _MOST_CHARACTERS:
        raise ArgumentError(f"{argument} is too long to be a duration such as '30d' or '1h30m'.")
    parts = _PART.findall(text)
    if len(parts) == 1 and parts[0][1].lower() in _MONTHS and parts[0][0].isdecimal():
        if argument == "half_life":
            raise ArgumentError(
                f"Months and years vary in length, so give {argument} in days, such as '365d'."
            )
        return Length(months=min(int(parts[0][0]) * _MONTHS[parts[0][1].lower()], _LONGEST))
    # To pandas, a capital M is a month.
    if _PART.sub("", text) or not all(
        unit.lower() in _SECONDS and unit not in ("M", "MS") for _, unit in parts
    ):
        months = ", or else mo, q or y alone" * (argument != "half_life")
        raise ArgumentError(
            f"{argument}={text!r} is not a duration such as '30d' or '1h30m'. The units are "
            f"w, d, h, m, s, ms, us and ns{months}. For a count of rows, pass a number."
        )
    return Length(seconds=Fraction(sum(Fraction(n) * _SECONDS[unit.lower()] for n, unit in parts)))


def _is_number(value: Any) -> bool:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return bool(is_real and abs(value) < math.inf)


def check_length(argument: str, value: Any) -> Length | None:
    """Read a count of rows, or a duration as text or as a time delta."""
    if value is None or (argument == "gap" and _is_number(value) and value == 0):
        return None
    if isinstance(value, str):
        length = _from_text(argument, value)
    elif isinstance(value, np.timedelta64):
        unit, step = np.datetime_data(value.dtype)
        length = _from_text(argument, f"{value.astype(np.int64) * step}{unit.replace('M', 'mo')}")
    elif isinstance(value, datetime.timedelta):
        microseconds = value // datetime.timedelta(microseconds=1)
        length = Length(
            seconds=Fraction(1000 * microseconds + getattr(value, "nanoseconds", 0), 10**9)
        )
    elif argument == "half_life" and _is_number(value):
        length = Length(rows=float(max(min(value, _LONGEST), -_LONGEST)))
    else:
        count = whole_number(f"{argument}, unless it is a duration,", value, 1)
        length = Length(rows=min(count, _LONGEST))
    if argument in ("window", "gap") and (
        length.rows > _MOST_WINDOW_ROWS
        or length.seconds > _MOST_WINDOW_YEARS * 366 * DAY
        or length.months > _MOST_WINDOW_YEARS * 12
    ):
        raise ArgumentError(
            f"{argument} is at most {_MOST_WINDOW_ROWS:,} rows or {_MOST_WINDOW_YEARS:,} years. "
            "For all the rows so far, pass window=None."
        )
    if length.rows <= 0 and length.seconds <= 0 and length.months <= 0:
        raise ArgumentError(f"{argument} must be above zero, not {value!r}.")
    return length._replace(text=f"{length.rows:,.15g} rows" if length.rows else str(value))


def step_seconds(kind: pa.DataType) -> Fraction:
    """Give the least time between two values of a type. Some dates are stored as milliseconds."""
    return Fraction(DAY) if pa.types.is_date(kind) else tick_seconds(kind)


def ticks_of(times: pa.Array) -> Ints:
    """Give the whole numbers behind some times, with 0 for null."""
    stored = times.view(pa.int64() if times.type.bit_width == 64 else pa.int32())
    return np.array(stored.fill_null(0) if times.null_count else stored, np.int64)


def local_ticks(times: pa.Array) -> Ints:
    """Give the same, by the clocks of the column's time zone."""
    return ticks_of(pc.local_timestamp(times) if getattr(times.type, "tz", None) else times)


def months_of(days: Ints) -> Ints:
    """Number the month of each day."""
    return days.astype("M8[D]").astype("M8[M]").astype(np.int64)


def first_days(months: Ints) -> Ints:
    """Number the first day of each month."""
    return months.astype("M8[M]").astype("M8[D]").astype(np.int64)


def periods_of(times: pa.Array, every: Length) -> Ints:
    """Number the period of each time, by its local calendar. Weeks begin on Monday."""
    kind, ticks, local = times.type, ticks_of(times), local_ticks(times)
    per_day = int(DAY / tick_seconds(kind))
    if every.months:
        return months_of(local // per_day) // every.months
    if every.seconds % step_seconds(kind):
        raise ArgumentError(f"every={every.text!r} is not a whole number of the steps of {kind}.")
    length = every.whole(kind)
    if every.seconds < DAY:  # an hour that a change of clocks repeats is a period of its own
        return local // length * length - (local - ticks)
    return (local + 3 * per_day * (every.seconds % _SECONDS["w"] == 0)) // length
