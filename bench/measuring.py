"""How time, memory and the machine's limits are measured."""

import contextlib
import ctypes
import os
import platform
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import numpy as np
import pyarrow as pa
import threadpoolctl

PACKAGES = (
    "numba numpy pyarrow duckdb statsmodels polars polars-ds scikit-learn scipy "
    "pykdtree pynanoflann distributed"
)


def seconds_of(call, n_calls=1):
    """Give the mean time of a call."""
    start = time.perf_counter()
    for _ in range(n_calls):
        call()
    return (time.perf_counter() - start) / n_calls


def settle():
    """Wait until this process is idle. Some libraries' threads spin for a while after a call."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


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


def machine_info():
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = info.partition("model name")[2].partition("\n")[0].strip("\t: ") or platform.processor()
    blas = {pool.get("architecture") for pool in threadpoolctl.threadpool_info()} - {None}
    return {
        "cores": os.cpu_count(),
        "processor": name + " with AVX-512" * ("avx512f" in info),
        "blas": ", ".join(sorted(blas)),
        "versions": {
            "Python": platform.python_version(),
            **{package: metadata.version(package) for package in PACKAGES.split()},
        },
    }
