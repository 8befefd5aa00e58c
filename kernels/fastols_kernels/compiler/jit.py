"""The decorators that compile kernels, and the one home of their flags.

No fast-math flag is ever set: kernels spell out their fused multiply-adds and their
order of summation, so NaNs, infinities and compensated sums all behave as written.
"""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

_TESTED_VERSIONS = [["0", str(minor)] for minor in range(63, 69)]
_FLAGS = {"fastmath": False, "error_model": "numpy"}

_is_tested = numba.__version__.split(".")[:2] in _TESTED_VERSIONS
if _is_tested and os.environ.get("FASTOLS_STOCK_NUMBA", "") in ("", "0"):
    from fastols_kernels.compiler import overrides as _compiler
else:
    from fastols_kernels.compiler import stock as _compiler  # type: ignore[no-redef]

passed_as, unchecked = _compiler.passed_as, _compiler.unchecked


def kernel(function: Function) -> Function:
    """Compile a function that only Python calls, on first use, and cache it."""
    return _compiler.entry_point(function, nogil=True, **_FLAGS)


def inner(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return _compiler.callee(function, **_FLAGS)


def inline(function: Function) -> Function:
    """Compile a function into each caller, so that its vectors stay in registers."""
    return _compiler.callee(function, forceinline=True, **_FLAGS)
