"""The one way that result tables are built."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.engine import workers
from fastols.engine.buffers import empty, fill_tiled
from fastols.errors import ColumnError
from fastols_kernels.layout import Floats, Ints

_SHORT, _WORTH_THREADS = 2**10, 2**16  # rows
_FLOAT, _INTEGER = pa.float64(), pa.int64()


def _with_nulls(kind: pa.DataType, values: Any, is_null: Any, length: int) -> pa.Array:
    n_nulls = 0 if is_null is False else int(np.count_nonzero(is_null))
    validity = pa.py_buffer(np.packbits(~is_null, bitorder="little")) if n_nulls else None
    return pa.Array.from_buffers(kind, length, [validity, pa.py_buffer(values)], n_nulls)


def floats(values: Floats, is_clean: bool = False) -> pa.Array:
    """Make a column of numbers, in which NaN is null. If it `is_clean`, it has none."""
    flat = values.astype(np.float64, copy=False).ravel()
    # On a long column, that is quicker than making the mask.
    is_clean = is_clean or (len(flat) > _SHORT and not np.isnan(flat.max()))
    return _with_nulls(_FLOAT, flat, False if is_clean else np.isnan(flat), len(flat))


def integers(values: Floats | Ints) -> pa.Array:
    """Make a column of whole numbers, in which NaN is null."""
    flat = values.ravel()
    is_null: Any = False
    if flat.dtype.kind == "f" and np.count_nonzero(is_known := abs(flat) < 2.0**63) < len(flat):
        flat, is_null = np.where(is_known, flat, 0), ~is_known
    return _with_nulls(_INTEGER, flat.astype(np.int64), is_null, len(flat))


def booleans(values: Any, is_null: Any = False) -> pa.Array:
    """Make a column that says whether each value is other than zero."""
    return _with_nulls(pa.bool_(), np.packbits(values, bitorder="little"), is_null, values.size)


def flags(values: Floats, limit: float) -> pa.Array:
    """Make a column that says whether each value is beyond a limit in size. NaN is null."""
    return booleans((values > limit) | (values < -limit), np.isnan(values))


def _cycled(labels: Sequence[str], each: int, times: int) -> pa.Array:
    encoded = [label.encode() for label in labels]
    cycle = np.frombuffer(b"".join(label * each for label in encoded), np.uint8)
    if len(cycle) * times >= 2**31:  # too much text for one array
        halves = cycled(labels, each, times // 2), cycled(labels, each, times - times // 2)
        return pa.chunked_array(
            [chunk for half in halves for chunk in getattr(half, "chunks", [half])]
        )
    ends = np.cumsum(np.repeat([len(label) for label in encoded], each), dtype=np.int64)
    offsets = empty(len(ends) * times + 1, dtype=np.int32)
    text = empty(len(cycle) * times, dtype=np.uint8)
    offsets[0] = 0
    fill_tiled(ends, times, len(cycle), offsets[1:])
    fill_tiled(cycle, times, 0, text)
    return pa.Array.from_buffers(
        pa.string(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(text)]
    )


_short_cycled = functools.lru_cache(maxsize=64)(_cycled)


def cycled(labels: Sequence[str], each: int, times: int) -> pa.Array:
    """Make a column of text: each label `each` times in a row, and the whole `times` over."""
    if len(labels) * max(each * times, 1) <= _SHORT:
        return _short_cycled(tuple(labels), each, times)
    return _cycled(labels, each, times)


def repeats(count: int, each: int) -> pa.Array:
    """Give each row number below `count`, `each` times in a row."""
    if count * each <= _SHORT:
        return integers(np.arange(count).repeat(each))
    rows = empty(count * each, dtype=np.int64)
    fill_tiled(np.zeros(each, np.int64), count, 1, rows)
    return _with_nulls(_INTEGER, rows, False, len(rows))


def side_by_side(makers: Sequence[Callable[[], Any]], n_rows: int, threads: int) -> list[Any]:
    """Call the makers of a table's columns, on several threads if the table is long."""
    return workers.run(operator.call, makers, threads if n_rows > _WORTH_THREADS else 1)


def some_rows(table: pa.Table, rows: Ints) -> pa.Table:
    """Give a few rows. Keys may be of a type that Arrow can slice but cannot take from."""
    return pa.concat_tables([table[:0], *(table[row : row + 1] for row in rows)])


def row_table(names: Sequence[str], columns: Sequence[pa.Array]) -> pa.Table:
    """Make a table that has a row for each input row."""
    if len(set(names)) < len(names):
        raise ColumnError(
            f"Two columns of the result would be named {Counter(names).most_common(1)[0][0]!r}. "
            "Rename one in the data."
        )
    return pa.Table.from_arrays(columns, names=names)


def table(leading: Sequence[tuple[str, pa.Array]], results: Mapping[str, pa.Array]) -> pa.Table:
    """Put the columns that identify a model before its results.

    A leading column whose name is taken gets `_key` appended, so no two share a name.
    """
    names: list[str] = []
    for name, _ in reversed(leading):
        given = name
        while (
            name in results
            or name in names
            or (name != given and any(name == other for other, _ in leading))
        ):
            name += "_key"
        names.append(name)
    columns = [column for _, column in leading] + list(results.values())
    return pa.Table.from_arrays(columns, names=[*reversed(names), *results])
