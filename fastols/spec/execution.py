"""How a job is run."""

import os
from typing import Any, NamedTuple

from fastols.data.dask import DaskRunner
from fastols.engine.machine import usable_cores
from fastols.spec.checks import whole_number
from fastols_kernels.compiler.ahead import allow_cores


class Execution(NamedTuple):
    """The threads, the progress bar and the Dask client. None of them changes a result."""

    threads: int
    progress: bool | None = None
    dask: DaskRunner | None = None


def thread_count(threads: Any) -> int:
    """Give the threads to use: those asked for, else `FASTOLS_THREADS`, else the usable cores."""
    if threads is not None:
        count = whole_number("threads", threads, 1)
    elif text := os.environ.get("FASTOLS_THREADS", "").strip():
        count = whole_number("FASTOLS_THREADS", int(text) if text.isdecimal() else text, 1)
    else:
        count = usable_cores()
    allow_cores(count)  # a first run also compiles on that many
    return count
