"""One value is one value in any type: a date and its midnight, or 0.2 in float32 and in float64."""

import contextlib
import datetime
import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.columns.dates import find_spelling
from fastols.data.columns.kinds import FACTOR, NUMBER, Kind, kind_of
from fastols.data.columns.rows import decoded, one_array
from fastols.errors import ColumnError
from fastols_kernels.layout import Flags

_UTC = ("UTC", "Etc/UTC", "+00:00", "Z")


def as_written(array: pa.Array) -> pa.Array:
    """Give numbers as the float64 nearest to how they print, so float32's 0.2 becomes 0.2."""
    if array.type == pa.float16():
        texts = pa.array(np.asarray(array).astype(str), mask=np.asarray(array.is_null()))
        return texts.cast(pa.float64())
    is_inexact = array.type == pa.float32() or pa.types.is_decimal(array.type)
    return (array.cast(pa.string()) if is_inexact else array).cast(pa.float64(), safe=False)


def without_nans(array: pa.Array) -> pa.Array:
    """Make each NaN null."""
    if not pa.types.is_floating(array.type):
        return array
    is_nan = pc.is_nan(array)
    return pc.if_else(is_nan, pa.scalar(None, array.type), array) if is_nan.true_count else array


def in_zone(array: pa.Array, zone: str | None) -> pa.Array:
    """Give dates or timestamps as timestamps. With no zone, they are what the local clock showed.

    Values with no zone are taken as the clock in `zone`.
    """
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("s"), safe=False)
    if bool(array.type.tz) == bool(zone):
        return array.cast(pa.timestamp(array.type.unit, zone))
    if zone is None:
        return pc.local_timestamp(array)
    return pc.assume_timezone(array, zone, ambiguous="earliest", nonexistent="latest")


def are_same_clock(first: Kind, second: Kind) -> bool:
    """Tell whether two dated kinds convert with no guess at a time zone."""
    zones = [kind.zone for kind in (first, second) if kind.name == "time"]
    return len(zones) < 2 or all(zones) or all(zone in (None, *_UTC) for zone in zones)


def period_ordinals(values: list[Any], frequency: str) -> pa.Array:
    """Number periods, given as such or as text. One of another length is null."""
    import pandas

    def ordinal(value: Any) -> int | None:
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            period = pandas.Period(value, frequency) if isinstance(value, str) else value
            is_whole = not isinstance(value, str) or str(period) == value.strip()
            if is_whole and period.freq == pandas.PeriodDtype(frequency).freq:
                return int(period.ordinal)
        return None

    return pa.array(list(map(ordinal, values)), pa.int64())


def python_value(scalar: pa.Scalar, kind: Kind) -> Any:
    """Give a decoded value as the object that a user would name it by."""
    if kind.name == "period" and scalar.is_valid:
        import pandas

        return pandas.Period(ordinal=scalar.as_py(), freq=kind.unit)
    try:
        return scalar.as_py()
    except (OverflowError, ValueError):  # beyond the years that Python's dates reach
        return np.asarray(pa.array([scalar]))[0]


def python_values(array: pa.Array | pa.ChunkedArray) -> list[Any]:
    """Give a few values of any type as Python's objects, even dates beyond the year 9999."""
    values = decoded(one_array(array))
    kind = kind_of(values.type)
    return [python_value(value, kind) for value in values]


def spellings(values: pa.Array, kind: Kind) -> list[str]:
    """Spell decoded values as a user would name them."""
    if pa.types.is_floating(values.type):
        values = as_written(values)

    def spelt(value: Any) -> str:
        is_interval = isinstance(value, dict) and list(value) == ["left", "right"]  # pandas.cut
        return f"{value['left']} to {value['right']}" if is_interval else str(value)

    return [spelt(python_value(value, kind)) for value in values]


def dates_from_text(name: str, texts: pa.Array) -> pa.Array | None:
    """Read a few texts as dates or timestamps, or give None if they are not."""
    spelling = find_spelling(name, [texts], None)
    return spelling and spelling.parse(name, texts)


def _cast(array: pa.Array, arrow_type: pa.DataType) -> tuple[pa.Array, Flags]:
    cast = array.cast(arrow_type, safe=False)
    is_changed = pc.not_equal(cast.cast(array.type, safe=False), array)
    return cast, np.asarray(is_changed.fill_null(False))


def _as_numbers(array: pa.Array, known: pa.Array) -> tuple[pa.Array, Flags]:
    kind, is_same = known.type, np.zeros(len(array), bool)
    if not pa.types.is_floating(kind):  # pandas keeps whole numbers with gaps as floats
        array = without_nans(array)
        if pa.types.is_decimal(kind) and pa.types.is_floating(array.type):
            array = as_written(array)
            is_finite = pc.is_finite(array).fill_null(True)
            cast = pc.if_else(is_finite, array, 0).cast(kind, safe=False)
            return cast, np.asarray(pc.not_equal(as_written(cast), array).fill_null(False))
        return _cast(array, kind)
    if pa.types.is_integer(array.type) or pa.types.is_boolean(array.type):
        return _cast(array, kind)
    exact, written = (numbers.cast(kind, safe=False) for numbers in (array, as_written(array)))
    if not pa.types.is_floating(array.type) or array.type.bit_width > kind.bit_width:
        return written, is_same
    # The known values may be these very numbers, widened bit by bit.
    return pc.if_else(pc.is_in(exact, known), exact, written), is_same


def conformed(name: str, array: pa.Array, known: pa.Array) -> tuple[pa.Array, Flags]:
    """Give values in the type of some known ones, and mark those that the type cannot hold."""
    array, wanted = decoded(array), kind_of(known.type)
    found, is_foreign = kind_of(array.type), np.zeros(len(array), bool)
    if array.type == known.type:
        return array, is_foreign
    if array.null_count == len(array):
        return pa.nulls(len(array), known.type), is_foreign
    if pa.types.is_null(known.type):
        return pa.nulls(len(array)), np.asarray(array.is_valid())
    with contextlib.suppress(pa.ArrowException):
        if found == FACTOR and wanted.is_dated and (dates := dates_from_text(name, array)):
            array = in_zone(dates, wanted.zone) if not kind_of(dates.type).zone else dates
            found = kind_of(array.type)
        if found.is_dated and wanted.is_dated:
            return _cast(in_zone(array, wanted.zone), known.type)
        if found.is_dated and wanted == FACTOR and (dates := dates_from_text(name, known)):
            values, is_foreign = conformed(name, array, dates)
            texts = known.take(pc.index_in(values, dates))
            return texts, is_foreign | np.asarray(pc.and_(texts.is_null(), array.is_valid()))
        if found == wanted == NUMBER:
            return _as_numbers(array, known)
        if found == wanted and (found.name != "key" or _is_like(array.type, known.type)):
            return _cast(array, known.type) if found.unit else (array.cast(known.type), is_foreign)
    raise ColumnError(
        f"{name} has type {array.type} here, but had type {known.type} in the fit. Convert it."
    )


def _is_like(first: pa.DataType, second: pa.DataType) -> bool:
    return pa.types.is_nested(first) == pa.types.is_nested(second)


def from_python(values: list[Any], known: pa.Array, kind: Kind) -> tuple[pa.Array, Flags]:
    """Give values that a user typed in the type of some known ones, as `conformed` does."""
    values = [value.as_py() if isinstance(value, pa.Scalar) else value for value in values]
    values = [_from_pandas(value, known.type) for value in values]
    if kind.name == "period" and not any(isinstance(value, int) for value in values):
        ordinals = period_ordinals(values, str(kind.unit))
        return ordinals, np.asarray(ordinals.is_null()) & [value is not None for value in values]
    if kind.name == "key":
        return pa.array(values, known.type), np.zeros(len(values), bool)
    if all(isinstance(value, int) and value >= 2**63 for value in values):
        return conformed("The value", pa.array(values, pa.uint64()), known)
    return conformed("The value", array_of(values), known)


def _from_pandas(value: Any, arrow_type: pa.DataType) -> Any:
    """Give pandas' intervals and missing values as Arrow knows them."""
    if hasattr(value, "closed_left"):
        return {"left": value.left, "right": value.right}
    is_nan = isinstance(value, float) and math.isnan(value) and not pa.types.is_floating(arrow_type)
    return None if is_nan or type(value).__name__ in ("NAType", "NaTType") else value


def array_of(values: Any, nan_is_null: bool = False) -> pa.Array:
    """Make an array of Python values. Arrow alone would cut times to dates, or to microseconds."""
    if isinstance(values, list | tuple) and values and isinstance(values[0], np.datetime64):
        return array_of_times(np.array(values))
    array = pa.array(values, from_pandas=nan_is_null)
    if isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object):
        if pa.types.is_date(array.type) and datetime.datetime in _classes(values):
            midnight = datetime.time()
            times = [
                datetime.datetime.combine(day, midnight) if type(day) is datetime.date else day
                for day in values
            ]
            return array_of(times, nan_is_null)
        if pa.types.is_timestamp(array.type) and any(getattr(at, "nanosecond", 0) for at in values):
            return pa.array(values, pa.timestamp("ns", array.type.tz), from_pandas=True)
    return array


def _classes(values: Any) -> set[type]:
    kinds = {kind for kind in set(map(type, values)) if kind.__name__ != "NaTType"}
    return {base for kind in kinds for base in kind.__mro__}


def array_of_times(values: Any) -> pa.Array:
    """Make an array of NumPy's dates or durations, in a unit that Arrow has."""
    unit, letter = np.datetime_data(values.dtype)[0], values.dtype.kind
    if unit not in ("s", "ms", "us", "ns"):
        values = values.astype(f"{letter}8[{'D' if letter == 'M' and unit in 'YMWD' else 's'}]")
    return pa.array(values, from_pandas=True)
