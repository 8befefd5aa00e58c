"""Bundles: thousands of columns of one numeric type, handled as one so that none costs a call."""

import ctypes
from typing import Any

import numpy as np
import pyarrow as pa

from fastols_kernels.layout import Ints
from fastols_kernels.linalg import reading

BUNDLE = "\0bundle"
FEWEST_BUNDLED = 128

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_plain(kind: pa.DataType) -> bool:
    """Tell whether columns of this type can be a bundle."""
    return pa.types.is_integer(kind) or kind in (pa.float32(), pa.float64())


def from_arrow(table: pa.Table, places: list[int]) -> pa.Table | None:
    """Give some of a table's columns, if they can be a bundle."""
    chosen = table.select(places)
    kind = chosen.schema.field(0).type
    return chosen if is_plain(kind) and all(map(kind.equals, chosen.schema.types)) else None


def from_pandas(frame: Any, places: list[int]) -> Any:
    """Give some of a frame's columns as a matrix, if they can be a bundle."""
    if max(places) >= frame.shape[1]:  # a level of the index
        return None
    chosen = frame.iloc[:, np.array(places)]
    (kind, *others) = chosen.dtypes.unique()
    is_numpy = not others and isinstance(kind, np.dtype) and kind.kind in "fiu" and kind.isnative
    return chosen.to_numpy() if is_numpy and kind.itemsize <= 8 else None


def from_polars(frame: Any, places: list[int]) -> Any:
    """Give some of a frame's columns as a matrix, if they can be a bundle."""
    chosen = frame[list(map(frame.columns.__getitem__, places))]
    (kind, *others) = set(chosen.dtypes)
    return chosen.to_numpy() if not others and kind.is_float() else None


def locate_columns(batch: pa.RecordBatch, layout: Ints) -> None:
    """Write where each of a batch's columns lies, from Arrow's C interface."""
    _, capsule = batch.__arrow_c_array__()
    reading.locate_children(_capsule_pointer(capsule, b"arrow_array"), layout)
