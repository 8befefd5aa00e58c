"""The few kinds of column that there are, and the Arrow types that stand for them.

Every source is brought to these types as it is read, so later code meets no string view, no
run-end encoding, and no extension type but pandas' period.
"""

import functools
import json
from typing import Literal, NamedTuple

import pyarrow as pa

from fastols.data.columns.rows import decoded, plain_type

KindName = Literal["number", "date", "time", "time of day", "duration", "period", "factor", "key"]
SECONDS_PER_DAY = 86_400
_PERIOD = "pandas.period"


class Kind(NamedTuple):
    """What a column holds, and what a step of 1 in it means to a model.

    Model files of version 1 record no kinds. There `name` is None, and `typical` is the size of a
    value that the model was fitted to, if the file shows one.
    """

    name: KindName | None
    unit: str | None = None  # "day", "second", or a period's frequency
    zone: str | None = None
    typical: float | None = None

    @property
    def is_dated(self) -> bool:
        """Whether the values are points on the calendar."""
        return self.name in ("date", "time")

    def __str__(self) -> str:
        if self.name == "period":
            return f"periods of frequency {self.unit}"
        if self.name == "time":
            return f"timestamps in the zone {self.zone}" if self.zone else "timestamps with no zone"
        plurals = {"factor": "text", "key": "labels", "time of day": "times of day"}
        return plurals.get(str(self.name), f"{self.name}s")


NUMBER, FACTOR = Kind("number"), Kind("factor")
DATE, TIME = Kind("date", "day"), Kind("time", "second")


def _is_period(arrow_type: pa.DataType) -> bool:
    return getattr(arrow_type, "extension_name", None) == _PERIOD


def canonical_type(arrow_type: pa.DataType) -> pa.DataType:
    """Give the type in which a stored type is read."""
    if pa.types.is_dictionary(arrow_type):
        values = canonical_type(arrow_type.value_type)
        return pa.dictionary(arrow_type.index_type, values, arrow_type.ordered)
    return arrow_type if _is_period(arrow_type) else plain_type(arrow_type)


def canonical(array: pa.Array) -> pa.Array:
    """Give an array in its `canonical_type`."""
    if pa.types.is_dictionary(array.type):
        return pa.DictionaryArray.from_arrays(
            array.indices, canonical(array.dictionary), ordered=array.type.ordered, safe=False
        )
    return array if _is_period(array.type) else decoded(array)


@functools.lru_cache(maxsize=256)
def kind_of(arrow_type: pa.DataType) -> Kind:
    """Give the kind of a type's values. How they are encoded makes no difference."""
    types = pa.types
    if types.is_dictionary(arrow_type):
        return kind_of(arrow_type.value_type)
    if _is_period(arrow_type):
        return Kind("period", json.loads(arrow_type.__arrow_ext_serialize__())["freq"])
    plain = plain_type(arrow_type)
    if types.is_date(plain):
        return DATE
    if types.is_timestamp(plain):
        return TIME._replace(zone=plain.tz)
    if types.is_time(plain) or types.is_duration(plain):
        return Kind("time of day" if types.is_time(plain) else "duration", "second")
    if plain in (pa.string(), pa.large_string()):
        return FACTOR
    tests = (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean, types.is_null)
    return NUMBER if any(test(plain) for test in tests) else Kind("key")


def declares_order(arrow_type: pa.DataType) -> bool:
    """Tell whether a type's dictionary lists levels in an order that somebody chose.

    Polars lists a Categorical's values as it met them, and is alone in indexing them by uint32.
    """
    is_dictionary = pa.types.is_dictionary(arrow_type)
    return is_dictionary and (arrow_type.ordered or arrow_type.index_type != pa.uint32())


def period_type(frequency: str) -> pa.DataType:
    """Give the type of pandas' periods."""
    import pandas

    return pa.array(pandas.PeriodIndex([], freq=frequency)).type


def register_pandas_types() -> None:
    """Teach Arrow pandas' periods and intervals, which it otherwise reads as their storage."""
    period_type("D")
