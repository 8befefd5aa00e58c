"""The one home of compile flags and of the compile cache.

No fast-math flag is ever set: kernels spell out their fused multiply-adds and their
order of summation, so NaNs, infinities and compensated sums all behave as written.
"""

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite.binding as llvm
from numba.core import config, types
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.codegen import get_host_cpu_features
from numba.core.registry import CPUDispatcher
from numba.extending import lower_cast

from fastols_kernels.compiler.compiling import KernelCompiler
from fastols_kernels.compiler.watching import is_watched

Function = TypeVar("Function", bound=Callable[..., Any])

CPU_FEATURES: str = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES

# Kernels allocate nothing, so they need no reference counts, which cost time in every call.
_FLAGS = {
    "nopython": True,
    "fastmath": False,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "_nrt": False,
}


def _fingerprint() -> str:
    """Name everything that compiled code depends on; Numba looks at the caller's file alone."""
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    target = (config.CPU_NAME or llvm.get_host_cpu_name(), CPU_FEATURES, config.BOUNDSCHECK)
    digest.update(repr(target).encode())
    return digest.hexdigest()[:16]


_FINGERPRINT = _fingerprint()


class _Cache(FunctionCache):
    """One file per kernel and fingerprint, so racing processes write the same bytes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        name = f"{self._impl.filename_base}.{_FINGERPRINT}"
        self._cache_file = IndexDataCacheFile(self._cache_path, name, _FINGERPRINT)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Load a kernel without first importing all that Numba needs only to compile."""
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk costs the next start its time, no more
            super().save_overload(sig, data)


def passed_as(kind: Any) -> Any:
    """Give the type in which a value passes from one compiled function to another.

    A flat array of numbers passes as a bare pointer, one word in place of seven, so a callee
    cannot take its length or slice it. It stays an array when bounds are checked. A constant
    passes as a plain number, or Numba would compile the callee again for each one.
    """
    is_flat = isinstance(kind, types.Array) and kind.ndim == 1 and kind.dtype != types.boolean
    if is_flat and not config.BOUNDSCHECK:
        return types.CPointer(kind.dtype)
    if isinstance(kind, types.BaseNamedTuple):
        return types.BaseTuple.from_types(list(map(passed_as, kind)), kind.instance_class)
    return types.unliteral(kind)


@lower_cast(types.Array, types.CPointer)
def _array_to_pointer(context: Any, builder: Any, kind: Any, _: Any, array: Any) -> Any:
    if not kind.is_contig:
        raise TypeError("A kernel passed on an array that may have gaps.")
    return context.make_array(kind)(context, builder, array).data


@lower_cast(types.BaseNamedTuple, types.BaseNamedTuple)
def _cast_fields(context: Any, builder: Any, kind: Any, passed: Any, value: Any) -> Any:
    fields = [
        context.cast(builder, builder.extract_value(value, index), kind[index], passed[index])
        for index in range(len(kind))
    ]
    return context.make_tuple(builder, passed, fields)


class _Dispatcher(CPUDispatcher):
    def __init__(self, function: Callable[..., Any], **flags: bool) -> None:
        super().__init__(function, targetoptions=_FLAGS | flags, pipeline_class=KernelCompiler)

    def get_call_template(self, args: Any, kws: Any) -> Any:
        _announce()  # only a compile asks for a callee
        return super().get_call_template(tuple(map(passed_as, args)), kws)


def _renew_compiler_lock() -> None:
    """Free a forked child from a compile that another thread of its parent had begun."""
    from numba.core.compiler_lock import global_compiler_lock

    type(global_compiler_lock).__init__(global_compiler_lock)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_compiler_lock)


def unchecked(function: Any) -> Callable[..., Any]:
    """Give a way to call a kernel that skips the look at its arguments' types after the first call.

    The caller must always pass the same types.
    """
    entries: list[Callable[..., Any]] = []

    def call(*arguments: Any) -> Any:
        if entries:
            return entries[0](*arguments)
        result = function(*arguments)
        entries.append(function.get_overload(tuple(map(function.typeof_pyval, arguments))))
        return result

    return call


@functools.cache
def _announce() -> None:
    if is_watched():
        print("fastols is compiling for this processor. Later runs skip this.", file=sys.stderr)


def kernel(function: Function) -> Function:
    """Compile an entry point on first use, and cache it where a folder is writable."""
    dispatcher = _Dispatcher(function, nogil=True)
    with contextlib.suppress(RuntimeError):  # Numba found no writable folder
        dispatcher._cache = _Cache(function)
    return cast(Function, dispatcher)


def inner(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return cast(Function, _Dispatcher(function, no_cpython_wrapper=True))


def inline(function: Function) -> Function:
    """Compile a function into each caller, so that its vectors stay in registers."""
    return cast(Function, _Dispatcher(function, no_cpython_wrapper=True, forceinline=True))
