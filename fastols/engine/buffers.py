"""Memory for large results and scratch."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.engine.machine import usable_memory
from fastols.errors import ArgumentError
from fastols_kernels.layout import ADDRESS, BIT_OFFSET, STRIDE, Columns, Floats
from fastols_kernels.simd.memory import FLOAT, SIGNED, UNSIGNED

_FEW_ITEMS, _TILED_BLOCK = 2**12, 2**13
_NUMPY_KINDS = {"f": FLOAT, "i": SIGNED, "u": UNSIGNED, "b": UNSIGNED}

# glibc reuses only blocks up to the size of the largest that it has freed, and gives others back to
# the system. After this one, NumPy's arrays with a number for each group need no fresh pages.
np.empty(2**23, np.uint8)


def on_lines(*shape: int, dtype: Any = np.float64) -> Any:
    """Allocate an array that starts on a cache line, for streamed writes and running sums."""
    return np.ndarray(shape, dtype, pa.allocate_buffer(np.dtype(dtype).itemsize * math.prod(shape)))


def empty(*shape: int, dtype: Any = np.float64) -> Any:
    """Allocate an array. Arrow's pool reuses its pages, where NumPy would have new ones cleared."""
    if math.prod(shape) < _FEW_ITEMS:
        return np.empty(shape, dtype)
    return on_lines(*shape, dtype=dtype)


def zeros(*shape: int) -> Any:
    """Allocate a cleared array of float64 that starts on a cache line."""
    array = on_lines(*shape)
    array.fill(0)
    return array


def fill_tiled(cycle: Any, times: int, step: int, out: Any) -> None:
    """Fill `out` with `times` copies of `cycle`, each `step` above the last."""
    if not len(out):
        return
    # NumPy is slow over short rows, so a block of many copies is what repeats.
    per_block = min(-(-_TILED_BLOCK // len(cycle)), times)
    block = (step * np.arange(per_block)[:, None] + cycle).astype(out.dtype).ravel()
    starts = (step * np.arange(0, times + 1, per_block)).astype(out.dtype)
    whole = len(out) // len(block) * len(block)
    np.add(starts[:-1, None], block, out=out[:whole].reshape(-1, len(block)))
    np.add(starts[-1], block[: len(out) - whole], out=out[whole:])


def row_numbers(count: int) -> Any:
    """Do as `np.arange` does, in Arrow's pool."""
    numbers = empty(count, dtype=np.int64)
    fill_tiled(np.zeros(1, np.int64), count, 1, numbers)
    return numbers


def as_input(values: Floats) -> Floats:
    """Give a read-only view, so that a kernel has one signature whatever it is given."""
    view = np.ascontiguousarray(values, np.float64)
    if view.flags.writeable:
        view = view.view()
        view.setflags(write=False)
    return view


def check_fits(n_bytes: int, what: str, mend: str = "Ask for less at a time.") -> None:
    """Refuse, before trying, what would take more than half of the memory that we may use."""
    if 2 * n_bytes > (total := usable_memory()):
        raise ArgumentError(
            f"{what} would take {n_bytes / 2**30:,.1f} GiB, and this machine or container has "
            f"{total / 2**30:,.1f}. {mend}"
        )


def numpy_fields(array: Any) -> tuple[int, ...]:
    """Describe an array's first axis to the kernels, as a row of `Columns.layout`."""
    kind = _NUMPY_KINDS[array.dtype.kind]
    return array.ctypes.data, array.strides[0], array.itemsize, kind, 0, 0, 1, 0, 0


def some_rows(columns: Columns, first: int, stop: int) -> Columns:
    """Describe a run of the rows, where they lie."""
    layout = columns.layout.copy()
    layout[:, ADDRESS] += first * layout[:, STRIDE]
    layout[:, BIT_OFFSET] += first
    return Columns(layout, stop - first)


def bounds_of(sizes: Any) -> Any:
    """Give where each of some consecutive runs begins, and then where the last ends."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, dtype=np.int64, out=bounds[1:])
    return bounds


def sizes_of(bounds: Any) -> Any:
    """Undo `bounds_of`."""
    return bounds[1:] - bounds[:-1]


def ranges(starts: Any, lengths: Any) -> Any:
    """Join the ranges of whole numbers that have these starts and lengths."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


def as_slice(rows: Any) -> Any:
    """Give row numbers as a slice if they are consecutive, so that indexing copies nothing."""
    is_range = len(rows) and rows[-1] - rows[0] == len(rows) - 1
    if is_range and (len(rows) < 3 or (rows[1:] > rows[:-1]).all()):
        return slice(int(rows[0]), int(rows[-1]) + 1)
    return rows
