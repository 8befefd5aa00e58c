"""How a job is run."""

import os
from typing import Any, NamedTuple

from fastols.data.dask import DaskRunner
from fastols.engine.machine import usable_cores
from fastols.spec.checks import whole_number


class Execution(NamedTuple):
    """The threads, the progress bar and the Dask client. None of them changes a result."""

    threads: int
    progress: bool | None = None
    dask: DaskRunner | None = None


def thread_count(threads: Any) -> int:
    """Give the threads to use: those asked for, else `FASTOLS_THREADS`, else the usable cores."""
    if threads is not None:
        return whole_number("threads", threads, 1)
    if text := os.environ.get("FASTOLS_THREADS", "").strip():
        return whole_number("FASTOLS_THREADS", int(text) if text.isdecimal() else text, 1)
    return usable_cores()
