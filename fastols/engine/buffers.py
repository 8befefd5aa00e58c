"""Memory for large results and scratch."""

import math
import os
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.errors import ArgumentError
from fastols_kernels.memory import FLOAT, SIGNED, UNSIGNED

_NUMPY_KINDS = {"f": FLOAT, "i": SIGNED, "u": UNSIGNED, "b": UNSIGNED}


def empty(*shape: int, dtype: Any = np.float64) -> Any:
    """Allocate an array that starts on a cache line.

    Arrow's pool reuses its pages, where NumPy would have the system clear new ones each time.
    """
    return np.ndarray(shape, dtype, pa.allocate_buffer(np.dtype(dtype).itemsize * math.prod(shape)))


def zeros(*shape: int) -> Any:
    """Allocate a cleared array of float64 that starts on a cache line."""
    array = empty(*shape)
    array.fill(0)
    return array


def check_fits(n_bytes: int, what: str, mend: str = "Ask for less at a time.") -> None:
    """Refuse, before trying, what would take more than half of the machine's memory."""
    if n_bytes > 2**30 and hasattr(os, "sysconf"):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if 2 * n_bytes > total:
            raise ArgumentError(
                f"{what} would take {n_bytes / 2**30:,.0f} GiB, and this machine has "
                f"{total / 2**30:,.0f}. {mend}"
            )


def numpy_fields(array: Any) -> tuple[int, ...]:
    """Describe an array's first axis to the kernels, as a row of `Columns.layout`."""
    kind = _NUMPY_KINDS[array.dtype.kind]
    return array.ctypes.data, array.strides[0], array.itemsize, kind, 0, 0, 1, 0, 0


def ranges(starts: Any, lengths: Any) -> Any:
    """Join the ranges of whole numbers that have these starts and lengths."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


def as_slice(rows: Any) -> Any:
    """Give row numbers as a slice if they are consecutive, so that indexing copies nothing."""
    if len(rows) and rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all():
        return slice(int(rows[0]), int(rows[-1]) + 1)
    return rows
