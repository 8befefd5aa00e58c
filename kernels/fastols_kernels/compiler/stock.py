"""Compiles kernels with Numba as it comes. The results are the same, but they take longer."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from fastols_kernels.compiler import store
from fastols_kernels.compiler.target import FINGERPRINT
from fastols_kernels.compiler.watching import announce_compiling


def passed_as(kind: Any) -> Any:
    """Give the type in which a value passes from one compiled function to another."""
    return kind


def callee(function: Callable[..., Any], **flags: Any) -> Any:
    """Compile a function that only kernels call."""
    return numba.njit(no_cpython_wrapper=True, **flags)(function)


class _CheckedKernel:
    """A kernel in Numba's cache, whose files are dropped unless they are as we last saw them."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher, self._n_recorded = dispatcher, 0
        self._name = dispatcher.py_func.__qualname__
        self._folder = Path(dispatcher.stats.cache_path)
        self._record = f"{self._name}.{hashlib.sha256(bytes(self._folder)).hexdigest()[:16]}.sum"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dispatcher, name)

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob(f"*.{self._name}-*.nb[ic]"))

    def _digest(self) -> bytes:
        return hashlib.sha256(b"".join(path.read_bytes() for path in self._files())).digest()

    def __call__(self, *arguments: Any) -> Any:
        if not self._dispatcher.signatures:
            with contextlib.suppress(OSError):
                if store.read(self._record) != self._digest():
                    announce_compiling()
                    for path in self._files():
                        path.unlink(missing_ok=True)
        result = self._dispatcher(*arguments)
        if (n_compiled := len(self._dispatcher.signatures)) > self._n_recorded:
            self._n_recorded = n_compiled
            with contextlib.suppress(OSError):
                store.write(self._record, self._digest())
        return result


def entry_point(function: Callable[..., Any], **flags: Any) -> Any:
    """Compile a function that Python calls, and cache it where a folder is writable."""
    function.__qualname__ += f"_{FINGERPRINT}"  # Numba names its files by this
    jit = functools.partial(numba.njit, function, **flags)
    try:
        return _CheckedKernel(jit(cache=True))
    except RuntimeError:  # Numba found no writable folder
        return jit()


def unchecked(kernel: Any) -> Any:
    """Give the quickest way to call a kernel whose arguments always have the same types."""
    return kernel
