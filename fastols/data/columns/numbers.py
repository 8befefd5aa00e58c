"""Describes columns of numbers to the kernels, which read them in place.

Dates count days, and times, timestamps and durations count seconds, whatever their unit.
"""

import functools
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.columns.bundles import locate_columns
from fastols.data.columns.rows import Column, decoded, one_array, plain_type
from fastols.engine.buffers import numpy_fields, some_rows
from fastols.errors import ColumnError
from fastols_kernels.layout import (
    ADDRESS,
    ADJACENT,
    KIND,
    N_FIELDS,
    POSITION,
    SIZE,
    Columns,
    Floats,
    Ints,
)
from fastols_kernels.simd.memory import FLOAT, ONES, SIGNED, UNSIGNED

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_ONES_FIELDS: tuple[int, ...] = (0, 0, 8, ONES, 0, 0, 1, 0, 0)


class Numbers(NamedTuple):
    """Columns for a kernel, with the objects that keep their memory alive."""

    columns: Columns
    owners: object

    def take(self, span: slice) -> "Numbers":
        """View some of the rows."""
        return Numbers(some_rows(self.columns, span.start, span.stop), self.owners)


@functools.cache
def is_numeric(kind: pa.DataType) -> bool:
    """Tell whether values of this type can stand as numbers."""
    kind, types = plain_type(kind), pa.types
    tests = (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean, types.is_null)
    return any(test(kind) for test in tests) or (
        types.is_temporal(kind) and not types.is_interval(kind)
    )


def check_numeric(name: str, kind: pa.DataType, role: str) -> None:
    """Refuse a column whose type cannot stand as numbers."""
    if not is_numeric(kind):
        raise ColumnError(
            f"Column {name!r} has type {kind}, but {role} must be a number, a boolean, a date or a "
            "time. Convert the column, or leave it out."
        )


@functools.cache
def precision(kind: pa.DataType) -> float:
    """Give the relative error that storing a computed value in this type may have caused."""
    kind = plain_type(kind)
    if pa.types.is_floating(kind) and kind.bit_width < 64:
        return float(np.finfo(f"f{kind.bit_width // 8}").eps)
    return 2.0**-51 if pa.types.is_floating(kind) or pa.types.is_decimal(kind) else 0.0


@functools.cache
def _reading(kind: pa.DataType) -> tuple[int, int, int] | None:
    """Give the item size, the kind and the divisor of a type that kernels can read."""
    if kind in (pa.float64(), pa.float32()):
        return kind.byte_width, FLOAT, 1
    if pa.types.is_integer(kind):
        return kind.byte_width, SIGNED if pa.types.is_signed_integer(kind) else UNSIGNED, 1
    if pa.types.is_date(kind):
        return kind.byte_width, SIGNED, 1 if kind == pa.date32() else 86_400_000
    if pa.types.is_temporal(kind):
        return kind.byte_width, SIGNED, _TICKS_PER_SECOND[kind.unit]
    return None


def tick_seconds(kind: pa.DataType) -> Fraction:
    """Give the step in which a type stores times."""
    if pa.types.is_date(kind):
        return Fraction(86_400) if kind == pa.date32() else Fraction(1, 1000)
    return Fraction(1, _TICKS_PER_SECOND[kind.unit])


def readable(column: Column) -> Column:
    """Give a column in a form that kernels can read, converting it only if they cannot."""
    if isinstance(column, np.ndarray):
        return column.astype(np.float32) if column.dtype.char == "e" else column
    if isinstance(column, pa.Table):
        batches = column.to_batches() or [pa.RecordBatch.from_pylist([], column.schema)]
        return batches[0] if len(batches) == 1 else pa.concat_batches(batches)
    array = one_array(column)
    if _reading(array.type) or _reading((array := decoded(array)).type):
        return array
    return array.cast(pa.uint8() if pa.types.is_boolean(array.type) else pa.float64())


def is_readable(column: Column) -> bool:
    """Tell whether `readable` would plainly copy nothing."""
    if isinstance(column, np.ndarray):
        return column.dtype.char != "e"
    is_whole = isinstance(column, pa.ChunkedArray) and column.num_chunks == 1
    return is_whole and _reading(column.type) is not None


def as_floats(column: Column) -> Floats:
    """Give a column's numbers as float64, with NaN for null."""
    array = readable(column)
    if isinstance(array, np.ndarray):
        return array.astype(np.float64, copy=False)
    if isinstance(array, pa.RecordBatch):
        return np.array([as_floats(member) for member in array.columns]).T
    size, _, divisor = _reading(array.type) or (8, FLOAT, 1)
    if pa.types.is_temporal(array.type):
        array = array.view(pa.int64() if size == 8 else pa.int32())
    values: Floats = np.asarray(array.cast(pa.float64(), safe=False))
    return values if divisor == 1 else values / divisor


def _arrow_fields(array: pa.Array) -> tuple[int, ...]:
    reading = _reading(array.type)
    assert reading is not None
    size, kind, divisor = reading
    validity, values = array.buffers()
    bitmap = validity.address if array.null_count else 0
    address = values.address + array.offset * size if values is not None else 0
    return address, size, size, kind, bitmap, array.offset, divisor, 0, 0


def _matrix_layout(n_columns: int, fields: tuple[int, ...], step: int) -> Ints:
    positions = np.arange(n_columns)
    layout = np.empty((n_columns, N_FIELDS), np.int64)
    layout[:] = (0, *fields)
    layout[:, ADDRESS] = positions * step
    if (fields[KIND - 1], fields[SIZE - 1], step) == (FLOAT, 8, 8):
        layout[:, ADJACENT], layout[:, POSITION] = n_columns - positions, positions
    return layout


_narrow_layout = functools.lru_cache(maxsize=32)(_matrix_layout)


def describe(weights: Column | None, columns: Sequence[Column], n_rows: int) -> Numbers:
    """Describe the weights, if any, then the predictors and the targets."""
    owners = list(map(readable, columns if weights is None else [weights, *columns]))
    widths = [column.shape[1] if len(getattr(column, "shape", ())) == 2 else 1 for column in owners]
    at = int(weights is None)
    layout = np.empty((at + sum(widths), N_FIELDS), np.int64)
    layout[0] = _ONES_FIELDS
    for column, width in zip(owners, widths, strict=True):
        if isinstance(column, pa.Array):
            layout[at] = _arrow_fields(column)
        elif isinstance(column, pa.RecordBatch):
            layout[at : at + width] = _arrow_fields(column.column(0))
            if column.num_rows:
                locate_columns(column, layout[at : at + width])
        elif column.ndim == 1:
            layout[at] = numpy_fields(column)
        else:
            fields = numpy_fields(column)
            lay_out = _narrow_layout if width < 100 else _matrix_layout
            layout[at : at + width] = lay_out(width, fields[1:], column.strides[1])
            layout[at : at + width, ADDRESS] += fields[ADDRESS]
        at += width
    return Numbers(Columns(layout, n_rows), owners)
