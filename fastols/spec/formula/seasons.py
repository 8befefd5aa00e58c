"""Parts of a date and Fourier terms, by the clock on the wall in the column's time zone."""

import numpy as np
import pyarrow as pa

from fastols.data.columns.kinds import DATE, SECONDS_PER_DAY, Kind
from fastols.data.columns.numbers import as_floats, tick_seconds
from fastols.data.columns.periods import THURSDAY
from fastols.data.columns.rows import Column, decoded, is_dated, one_array
from fastols.data.columns.values import in_zone
from fastols_kernels.layout import Floats, Ints


def _period_starts(ordinals: Ints, frequency: str) -> Ints:
    import pandas

    distinct, places = np.unique(ordinals, return_inverse=True)
    starts = pandas.PeriodIndex.from_ordinals(distinct, freq=frequency).asfreq("s", how="start")
    return starts.asi8[places]


def wall_clock(column: Column, kind: Kind) -> tuple[Ints, Floats]:
    """Give each value's day since 1970, and the share of that day that has passed; NaN if null."""
    array = decoded(one_array(column))
    if not is_dated(array.type) and kind.name != "period":  # numbers in the kind's unit
        seconds = as_floats(array) * (SECONDS_PER_DAY if kind == DATE else 1)
        array = pa.array(np.floor(seconds), from_pandas=True).cast(pa.int64(), safe=False)
        array = array.cast(pa.timestamp("s", kind.zone))
    is_null, per_day = np.asarray(array.is_null()), SECONDS_PER_DAY
    if is_dated(array.type):
        array = in_zone(array, None)
        per_day = int(SECONDS_PER_DAY / tick_seconds(array.type))
    ticks = np.asarray(array.cast(pa.int64()).fill_null(0))
    if kind.name == "period":
        ticks = _period_starts(ticks, str(kind.unit))
    days, rest = np.divmod(ticks, per_day)
    return days, np.where(is_null, np.nan, np.minimum(rest / per_day, 1 - 2.0**-50))


def calendar_part(name: str, days: Ints, shares: Floats) -> Floats:
    """Give the `month` or the `quarter` from 1, the `weekday` from Monday's 0, or the `hour`."""
    if name == "hour":
        return np.floor(shares * 24 + 2.0**-47)  # so that 1/24 of a day is a whole hour
    if name == "weekday":
        parts = (days + THURSDAY) % 7
    else:
        months = days.astype("M8[D]").astype("M8[M]").view(np.int64) % 12
        parts = (months if name == "month" else months // 3) + 1
    return np.where(np.isnan(shares), np.nan, parts)


def fourier_terms(
    wholes: Floats | Ints, parts: Floats | float, period: float, order: int
) -> Floats:
    """Give sin(2πkx / period) and then its cosine, for each k up to `order`. x is a sum of two.

    Whole turns are taken off first, so a date that is far from 1970 loses no digits.
    """
    with np.errstate(invalid="ignore"):
        turns = (np.remainder(wholes, period) + parts) / period
        angles = 2 * np.pi * (np.arange(1, order + 1)[:, None] * turns % 1)
        terms = np.stack([np.sin(angles), np.cos(angles)], axis=1).reshape(2 * order, len(turns))
    terms[:, np.isinf(wholes)] = np.inf
    return terms
