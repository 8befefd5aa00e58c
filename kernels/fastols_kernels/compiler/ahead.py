"""On a first run, other processes compile the kernels that a fit and its summary will need next.

Numba compiles under one lock, and mostly in Python, so threads would not help. Only the first
process to use a cache starts such *assistants*. They write nothing but the cache, and end with
their parent. Whatever one fails to deliver, the parent compiles as usual.
"""

import atexit
import contextlib
import gc
import importlib
import inspect
import os
import subprocess
import sys
import threading
import time
import typing
from pathlib import Path
from typing import Any

import numba
import numpy as np

from fastols_kernels.compiler import store
from fastols_kernels.compiler.target import FINGERPRINT

# The kernels, the most useful first. Annotations give their types but for the number of axes, so
# each has the names of its arguments and fields that are tables.
KERNELS = {
    "linear.solve.solve_states": "states estimates errors summary solution.whitener",
    "inference.rowwise.row_results": "layout whiteners all_constants matrices tallies out",
    "inference.assumptions.add_assumption_sums": (
        "values records products lag_products recent pending"
    ),
    "inference.assumptions.regress_on_lags": "records products lag_products recent pending gram",
}
_FIRST_KERNELS = "fastols_kernels.linear.factor"
_MOST_ASSISTANTS, _MOST_EACH = 3, 3
_PATIENCE_SECONDS = 20  # an assistant may have been suspended
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from fastols_kernels.compiler.ahead import serve; serve(*sys.argv[1:3])"
)

_spare_cores = 0
_assistants: dict[str, "subprocess.Popen[bytes]"] = {}  # by kernel
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_assistants.clear)


def allow_cores(count: int) -> None:
    """Say how many cores the job at hand may use."""
    global _spare_cores
    _spare_cores = count - 1


def _example(kind: Any, name: str, tables: list[str]) -> Any:
    if hasattr(kind, "_fields"):
        fields = typing.get_type_hints(kind).items()
        return kind._make(_example(part, f"{name}.{field}", tables) for field, part in fields)
    if kind in (bool, int, float):
        return kind()
    n_axes = 2 if name in tables or name.rpartition(".")[2] in tables else 1
    return np.empty((0,) * n_axes, *typing.get_args(typing.get_args(kind)[1]))


def kernel_and_signature(path: str) -> tuple[Any, tuple[Any, ...]]:
    """Give one of `KERNELS`, and the types of its arguments."""
    module, _, name = f"fastols_kernels.{path}".rpartition(".")
    kernel, tables = getattr(importlib.import_module(module), name), KERNELS[path].split()
    parameters = inspect.signature(kernel.py_func).parameters.values()
    return kernel, tuple(numba.typeof(_example(p.annotation, p.name, tables)) for p in parameters)


def _compile(path: str) -> None:
    kernel, signature = kernel_and_signature(path)
    kernel.compile(signature)


def serve(fingerprint: str, paths: str) -> None:
    """Be an assistant."""

    def end_with_parent() -> None:
        os.read(0, 1)  # nothing is sent, so this returns when the parent's end of the pipe closes
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    gc.disable()  # its life is short
    for path in paths.split() if fingerprint == FINGERPRINT else ():
        _compile(path)
    os._exit(0)


def _start(paths: list[str]) -> None:
    assistant = subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, FINGERPRINT, " ".join(paths), *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "NUMBA_CACHE_DIR": numba.config.CACHE_DIR, "OPENBLAS_NUM_THREADS": "1"},
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )
    _assistants.update(dict.fromkeys(paths, assistant))
    threading.Thread(target=assistant.wait, name="fastols", daemon=True).start()


@atexit.register
def _end_assistants() -> None:
    for assistant in set(_assistants.values()):
        with assistant:
            assistant.kill()


def start_assistants(function: Any) -> None:
    """Start the assistants, if this kernel, which the cache lacks, begins the first fit."""
    # An application that embeds Python, or is frozen, would start itself again.
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    count = min(_spare_cores, _MOST_ASSISTANTS) * (is_python and not hasattr(sys, "frozen"))
    if count and function.__module__ == _FIRST_KERNELS and store.claim(f"{FINGERPRINT}.begun"):
        with contextlib.suppress(OSError, RuntimeError):  # no more processes or threads
            for first in range(count):
                _start(list(KERNELS)[first::count][:_MOST_EACH])


def await_assistant(function: Any, signature: Any, file_name: str) -> bytes | None:
    """Give a kernel's file, if an assistant is to write it and does. Meanwhile, compile others."""
    path = f"{function.__module__.partition('.')[2]}.{function.__name__}"
    if path not in _assistants or kernel_and_signature(path)[1] != tuple(signature):
        return None
    assistant, deadline = _assistants[path], time.monotonic() + _PATIENCE_SECONDS
    unassigned = (other for other in KERNELS if other not in _assistants)
    while assistant.returncode is None and store.read(file_name) is None:
        if time.monotonic() > deadline:
            assistant.kill()
            break
        if other := next(unassigned, None):
            _compile(other)
        else:
            time.sleep(0.01)
    return store.read(file_name)
