"""Memory for large results and scratch."""

import math
from typing import Any

import numpy as np
import pyarrow as pa


def empty(*shape: int, dtype: Any = np.float64) -> Any:
    """Allocate an array that starts on a cache line.

    Arrow's pool reuses its pages, where NumPy would have the system clear new ones each time.
    """
    return np.ndarray(shape, dtype, pa.allocate_buffer(np.dtype(dtype).itemsize * math.prod(shape)))
