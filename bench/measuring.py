"""How time, memory and the machine's limits are measured."""

import contextlib
import ctypes
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

_BUDGET = 0.7  # seconds of rounds for each timing


class Timing(NamedTuple):
    seconds: float
    memory: float | None = None  # bytes that the call added to the process at its peak
    gap: float | None = None  # from the oracle, as a share of its largest value


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def rounds_for(seconds):
    """Give the rounds and the calls in each, for a call that takes about this long."""
    calls = max(int(0.02 / seconds), 1)
    return int(np.clip(_BUDGET / (seconds * calls), 1 if seconds > 2 else 3, 15)), calls


def _status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def with_peak_memory(call):
    """Give a call's result, its seconds and, on Linux, the most memory that it added."""
    before = None
    with contextlib.suppress(OSError, AttributeError):
        pa.default_memory_pool().release_unused()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = _status("VmRSS")
    start = time.perf_counter()
    result = call()
    return result, time.perf_counter() - start, before and max(_status("VmHWM") - before, 0)


def machine_limits():
    """Give the bytes that all cores can read in a second, and their multiply-adds."""
    blocks, square = np.ones((4 * os.cpu_count(), 2**23)), np.ones((2000, 2000))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        reading = statistics.median(
            seconds_of(lambda: list(pool.map(np.max, blocks))) for _ in range(9)
        )
    multiplying = min(seconds_of(lambda: square @ square.T.copy()) for _ in range(5))
    return blocks.nbytes / reading, len(square) ** 3 / multiplying
