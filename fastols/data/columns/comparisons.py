"""What a comparison means, in a filter and in a formula.

NaN is null, and a comparison with null is null. A constant takes its column's type, so 0.2 equals
float32's 0.2 and '2024-03-01' is a date. Columns of different kinds cannot be compared.
"""

import datetime
import decimal
import functools
import math
import numbers
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.columns import values as conversions
from fastols.data.columns.kinds import FACTOR, NUMBER, Kind, kind_of
from fastols.data.columns.numbers import tick_seconds
from fastols.data.columns.rows import decoded, plain_type
from fastols.errors import ColumnError, listing

# Each comparison by its name in Arrow and NumPy, with the one that holds when the sides swap.
MIRRORED = {
    "equal": "equal",
    "not_equal": "not_equal",
    "less": "greater",
    "less_equal": "greater_equal",
    "greater": "less",
    "greater_equal": "less_equal",
}
EQUALITIES = ("equal", "not_equal")
_EXAMPLES = {
    "date": "'2024-03-01'",
    "time": "'2024-03-01 12:30'",
    "time of day": "'12:30'",
    "duration": "a number of seconds",
    "period": "a period as pandas prints it, such as '2024Q1'",
    "number": "a number",
    "factor": "text in quotes",
}


class Bound(NamedTuple):
    """A comparison with a value of the column's own type."""

    operation: str
    value: pa.Scalar


def _mismatch(name: str, kind: Kind, constant: Any) -> ColumnError:
    return ColumnError(
        f"Column {name!r} holds {kind}, so it cannot be compared with {constant!r}. Compare it "
        f"with {_EXAMPLES.get(str(kind.name), 'one of its own values')}."
    )


def _exactly(number: Any) -> Fraction | float:
    """Give a number as it was written, or an infinity."""
    if isinstance(number, numbers.Integral | np.bool_):
        return Fraction(int(number))
    return Fraction(str(number)) if math.isfinite(number) else float(number)


def _seconds(name: str, kind: Kind, constant: Any) -> Fraction | float:
    """Give a constant in seconds, on the clock of a column of times."""
    if kind.name == "duration" and isinstance(constant, numbers.Real | decimal.Decimal):
        is_delta = isinstance(constant, np.timedelta64)
        if not is_delta:
            return _exactly(constant)
    value = constant
    if kind.name == "time of day" and isinstance(value, str):
        value = datetime.time.fromisoformat(value)
    is_numpy = isinstance(value, np.datetime64 | np.timedelta64)
    array = conversions.array_of_times(np.array([value])) if is_numpy else None
    array = array or conversions.array_of([value])
    if kind.is_dated and kind_of(array.type) == FACTOR:
        array = conversions.dates_from_text(name, array) or array
    found = kind_of(array.type)
    if kind.is_dated and found.is_dated:
        if found.zone and not conversions.are_same_clock(found, kind):
            raise ColumnError(
                f"Column {name!r} holds {kind}, so it cannot be compared with {constant!r}, which "
                "has one. Leave out the zone."
            )
        array = conversions.in_zone(array, kind.zone)
    elif found != kind:
        raise ValueError
    return array[0].value * tick_seconds(array.type)


def _range(arrow_type: pa.DataType) -> tuple[int, int]:
    """Give the least and the greatest count of steps that a type holds."""
    if pa.types.is_decimal(arrow_type):
        return 1 - 10**arrow_type.precision, 10**arrow_type.precision - 1
    bits = arrow_type.bit_width
    is_unsigned = pa.types.is_unsigned_integer(arrow_type) or pa.types.is_boolean(arrow_type)
    return (0, 2**bits - 1) if is_unsigned else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _of_steps(count: int, arrow_type: pa.DataType) -> pa.Scalar:
    if pa.types.is_decimal(arrow_type):
        return pa.scalar(decimal.Decimal(f"{count}e{-arrow_type.scale}"), arrow_type)
    if pa.types.is_temporal(arrow_type):
        whole = pa.int64() if arrow_type.bit_width == 64 else pa.int32()
        return pa.array([count], whole).view(arrow_type)[0]
    return pa.scalar(bool(count) if pa.types.is_boolean(arrow_type) else count, arrow_type)


def _between_steps(operation: str, steps: Fraction | float, arrow_type: pa.DataType) -> Bound:
    """Restate a comparison for a type that holds whole steps. The constant may lie between two."""
    least, most = _range(arrow_type)
    if least <= steps <= most and steps == math.floor(steps):
        return Bound(operation, _of_steps(int(steps), arrow_type))
    is_below = operation in ("less", "less_equal")
    if operation in EQUALITIES or steps < least:
        always = operation == "not_equal" or not (is_below or operation == "equal")
        return Bound("greater_equal" if always else "less", _of_steps(least, arrow_type))
    floor = _of_steps(math.floor(min(steps, most)), arrow_type)
    return Bound("less_equal" if is_below else "greater", floor)


def bound(name: str, arrow_type: pa.DataType, operation: str, constant: Any) -> Bound:
    """Give a comparison with a constant in the terms of a column's decoded type, or refuse it."""
    kind, plain = kind_of(arrow_type), plain_type(arrow_type)
    constant = constant.as_py() if isinstance(constant, pa.Scalar) else constant
    if pa.types.is_null(plain) or (isinstance(constant, float) and math.isnan(constant)):
        return Bound(operation, pa.scalar(None, plain))
    try:
        if kind == NUMBER and isinstance(constant, numbers.Real | decimal.Decimal | np.bool_):
            if pa.types.is_floating(plain):
                with np.errstate(over="ignore"):
                    rounded = np.dtype(f"f{plain.byte_width}").type(float(_exactly(constant)))
                return Bound(
                    operation, pa.scalar(float(rounded if np.isfinite(rounded) else constant))
                )
            scale = Fraction(10) ** getattr(plain, "scale", 0)
            return _between_steps(operation, _exactly(constant) * scale, plain)
        if kind.name == "period":
            (ordinal,) = conversions.period_ordinals([constant], str(kind.unit))
            if ordinal.is_valid:
                return Bound(operation, ordinal)
        elif kind.unit:
            steps = _seconds(name, kind, constant) / tick_seconds(plain)
            return _between_steps(operation, steps, plain)
        elif kind == FACTOR and isinstance(constant, str):
            return Bound(operation, pa.scalar(constant, plain))
        elif kind.name == "key" and not pa.types.is_nested(plain):
            return Bound(operation, pa.scalar(getattr(constant, "bytes", constant), plain))
    except ColumnError:
        raise
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise _mismatch(name, kind, constant) from error
    raise _mismatch(name, kind, constant)


def _comparable(array: pa.Array) -> pa.Array:
    """Give decoded values in a type that Arrow compares."""
    array = decoded(array)
    if pa.types.is_floating(array.type):
        return conversions.without_nans(array.cast(pa.float64()))
    if pa.types.is_decimal(array.type) and array.type.bit_width < 128:
        return array.cast(pa.decimal128(array.type.precision, array.type.scale))
    return array


def has_own_order(arrow_type: pa.DataType) -> bool:
    """Tell whether a type's values rank as its dictionary lists them, not as they would sort."""
    return pa.types.is_dictionary(arrow_type) and arrow_type.ordered


def _by_place(name: str, array: pa.Array, operation: str, constant: Any) -> pa.Array | None:
    """Compare each category of an ordered dictionary by its place, if the constant is one."""
    levels, kind = decoded(array.dictionary), kind_of(array.type)
    if kind.name == "key":  # such as the intervals of pandas.cut
        names = conversions.spellings(levels, kind)
        wanted = f"{constant.left} to {constant.right}" if hasattr(constant, "left") else constant
        places = np.flatnonzero([spelt == wanted for spelt in names])
    else:
        is_equal = compare_with_constant(name, array.dictionary, "equal", constant)
        places = np.flatnonzero(is_equal.fill_null(False))
    if len(places):
        return pa.array(getattr(np, operation)(np.arange(len(levels)), places[0]))
    if not len(levels):
        return pa.nulls(0, pa.bool_())
    if kind.name == "key" or (kind == FACTOR and operation not in EQUALITIES):
        raise ColumnError(
            f"Column {name!r} is an ordered category, and {constant!r} is not among its values: "
            f"{listing(conversions.spellings(levels, kind))}."
        )
    return None


def compare_with_constant(name: str, array: pa.Array, operation: str, constant: Any) -> pa.Array:
    """Compare each value of a column with a constant."""
    if pa.types.is_dictionary(array.type):
        results = _by_place(name, array, operation, constant) if array.type.ordered else None
        if results is None:
            results = compare_with_constant(name, array.dictionary, operation, constant)
        return results.take(array.indices)
    operation, value = bound(name, array.type, operation, constant)
    if not value.is_valid:
        return pa.nulls(len(array), pa.bool_())
    values = _comparable(array)
    return pc.call_function(operation, [values, value.cast(values.type)])


@functools.lru_cache(maxsize=8)
def _listed(
    name: str, stored: pa.DataType, compared: pa.DataType, constants: tuple[Any, ...]
) -> pa.Array:
    bounds = [bound(name, stored, "equal", constant) for constant in constants]
    wanted = [value.cast(compared) for operation, value in bounds if operation == "equal"]
    return pa.array(wanted, compared)


def is_among(name: str, array: pa.Array, constants: list[Any]) -> pa.Array:
    """Tell whether each value equals one of some constants."""
    if pa.types.is_dictionary(array.type):
        return is_among(name, array.dictionary, constants).take(array.indices)
    values = _comparable(array)
    if pa.types.is_null(values.type):
        return pa.nulls(len(array), pa.bool_())
    known = _listed(name, array.type, values.type, tuple(constants))
    if pa.types.is_floating(values.type):  # or -0.0 would not be among 0.0
        values, known = pc.add(values, 0.0), pc.add(known, 0.0)
    return pc.if_else(values.is_valid(), pc.is_in(values, known), pa.scalar(None, pa.bool_()))


def is_null(array: pa.Array) -> pa.Array:
    """Tell whether each value is null or NaN."""
    return _comparable(array).is_null()


def _as_longest_floats(array: pa.Array) -> Any:
    """Give numbers in a type that holds any float64 and, on most processors, any int64."""
    array = conversions.as_written(array) if pa.types.is_decimal(array.type) else array
    return np.asarray(array.fill_null(False if array.type == pa.bool_() else 0), np.longdouble)


def compare_columns(
    names: tuple[str, str], first: pa.Array, operation: str, second: pa.Array
) -> pa.Array:
    """Compare two columns, row by row."""
    kinds = kind_of(first.type), kind_of(second.type)
    is_ranked = [has_own_order(array.type) for array in (first, second)]
    if any(is_ranked) and operation not in EQUALITIES and kinds[0] == kinds[1] == FACTOR:
        order = (first if is_ranked[0] else second).dictionary
        texts = [decoded(array).cast(order.type) for array in (first, second)]
        first, second = (pc.index_in(array, order) for array in texts)
        if first.null_count + second.null_count > sum(array.null_count for array in texts):
            raise ColumnError(f"Columns {listing(names)} do not have the same ordered categories.")
    first, second = _comparable(first), _comparable(second)
    if pa.types.is_null(first.type) or pa.types.is_null(second.type):
        return pa.nulls(len(first), pa.bool_())
    if kinds[0].is_dated and kinds[1].is_dated and conversions.are_same_clock(*kinds):
        zone = kinds[0].zone or kinds[1].zone
        first, second = conversions.in_zone(first, zone), conversions.in_zone(second, zone)
    elif kinds[0] != kinds[1] or pa.types.is_nested(first.type):
        raise ColumnError(
            f"Column {names[0]!r} holds {kinds[0]}, and {names[1]!r} holds {kinds[1]}, so they "
            "cannot be compared. Convert one."
        )
    elif kinds[0] == NUMBER and first.type != second.type:
        results = getattr(np, operation)(_as_longest_floats(first), _as_longest_floats(second))
        return pa.array(results, mask=np.asarray(pc.or_(first.is_null(), second.is_null())))
    try:
        return pc.call_function(operation, [first, second])
    except pa.ArrowException as error:
        raise ColumnError(f"Columns {listing(names)} cannot be compared: {error}") from error
