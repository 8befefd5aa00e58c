"""Every override of Numba's private parts. It is imported only with a tested version of Numba.

Each applies to our kernels alone, through subclasses, and none is registered with Numba.

- Numba optimises every function fully and turns it into machine code, and then does it all again
  inside each caller. Here a callee is only simplified, until a kernel links it.
- Arrays pass between compiled functions as bare pointers, with no reference counts.
- The cache is checked for damage, may be read-only, and loads without Numba's compiler.
"""

import contextlib
import gc
import hashlib
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite.binding import ffi
from numba.core import config, serialize, types
from numba.core.caching import NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.cpu import CPUContext
from numba.core.registry import CPUDispatcher
from numba.core.typed_passes import NopythonRewrites
from numba.core.untyped_passes import (
    InlineClosureLikes,
    InlineInlinables,
    LiteralUnroll,
    WithLifting,
)

from fastols_kernels.compiler import ahead, store
from fastols_kernels.compiler.target import FINGERPRINT
from fastols_kernels.compiler.watching import announce_compiling

# Kernels have no closures, array sums or `with` blocks, and LLVM does their inlining and unrolling.
_IDLE_PASSES = (InlineClosureLikes, NopythonRewrites, WithLifting, InlineInlinables, LiteralUnroll)
_compiling = threading.RLock()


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


class _KernelContext(CPUContext):
    """Knows the conversions that `passed_as` needs."""

    def cast(self, builder: Any, value: Any, kind: Any, wanted: Any) -> Any:
        if isinstance(kind, types.Array) and isinstance(wanted, types.CPointer):
            if not kind.is_contig:
                raise TypeError("A kernel passed on an array that may have gaps.")
            return self.make_array(kind)(self, builder, value).data
        if kind != wanted and all(isinstance(k, types.BaseNamedTuple) for k in (kind, wanted)):
            fields = [
                self.cast(builder, builder.extract_value(value, index), kind[index], wanted[index])
                for index in range(len(kind))
            ]
            return self.make_tuple(builder, wanted, fields)
        return super().cast(builder, value, kind, wanted)

    def get_executable(self, library: Any, *description: Any) -> Any:
        if isinstance(library, _CalleeLibrary):
            return library.__sizeof__  # Numba knows a callee by a built-in, which nothing calls
        return super().get_executable(library, *description)


class _KernelLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            # Numba would build a whole pipeline even for a mere declaration.
            if not function.is_declaration:
                passes, builder = self._codegen._function_pass_manager()
                passes.run(function, builder)

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _CalleeLibrary(_KernelLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@contextlib.contextmanager
def _collection_paused() -> Iterator[None]:
    """Stop looking for reference cycles, which would take a sixth of a compile's time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Compiler(Compiler):
    """Compiles a kernel, or a callee if Python is to have no way to call it."""

    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [entry for entry in pipeline.passes if entry[0] not in _IDLE_PASSES]
        return [pipeline]

    def compile_extra(self, function: Any) -> Any:
        context = self.state.targetctx  # Numba makes this copy for each compile
        context.__class__ = _KernelContext
        kind = _CalleeLibrary if self.state.flags.no_cpython_wrapper else _KernelLibrary
        self.state.library = kind(context.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class _Cache(NullCache):
    """One file for each kernel and signature, so racing processes have no index to spoil."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _file_name(self, signature: Any) -> str:
        module, name = self._function.__module__, self._function.__qualname__
        key = hashlib.sha256(repr((FINGERPRINT, module, *map(str, signature))).encode())
        return f"{module.rpartition('.')[2]}.{name}-{key.hexdigest()[:24]}.nbc"

    def load_overload(self, signature: Any, context: Any) -> Any:
        name = self._file_name(signature)
        if (content := store.read(name)) is None:
            announce_compiling()
            ahead.start_assistants(self._function)
            content = ahead.await_assistant(self._function, signature, name)
        return None if content is None else CompileResult._rebuild(context, *pickle.loads(content))

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:  # those are addresses in this process
            reduced = result._replace(type_annotation=None)._reduce()
            store.write(self._file_name(signature), serialize.dumps(reduced))


class _Dispatcher(CPUDispatcher):
    def __init__(self, function: Callable[..., Any], **flags: Any) -> None:
        # Kernels allocate nothing, so they need no reference counts, which cost time in every call.
        flags |= {"nopython": True, "no_cfunc_wrapper": True, "_nrt": False}
        super().__init__(function, targetoptions=flags, pipeline_class=_Compiler)

    def get_call_template(self, args: Any, kws: Any) -> Any:
        return super().get_call_template(tuple(map(passed_as, args)), kws)

    def add_overload(self, result: Any) -> None:
        # The annotation holds the whole of Numba's IR, which every later collection would walk.
        super().add_overload(result._replace(type_annotation=None))

    def compile(self, signature: Any) -> Any:
        with _compiling, _collection_paused():
            return super().compile(signature)


def callee(function: Callable[..., Any], **flags: Any) -> Any:
    """Compile a function that only kernels call."""
    return _Dispatcher(function, no_cpython_wrapper=True, **flags)


def entry_point(function: Callable[..., Any], **flags: Any) -> Any:
    """Compile a function that Python calls, and cache it."""
    dispatcher = _Dispatcher(function, **flags)
    dispatcher._cache = _Cache(function)
    return dispatcher


def unchecked(kernel: Any) -> Any:
    """Give the quickest way to call a kernel whose arguments always have the same types."""
    entries: list[Callable[..., Any]] = []

    def call(*arguments: Any) -> Any:
        if entries:
            return entries[0](*arguments)
        result = kernel(*arguments)
        entries.append(kernel.get_overload(tuple(map(kernel.typeof_pyval, arguments))))
        return result

    return call


def _free_child() -> None:
    """Renew any lock of the compiler's whose holder stayed behind in the parent."""
    _compiling.release()
    for holder in (global_compiler_lock, ffi.lib._lock):
        if holder._lock.acquire(blocking=False):
            holder._lock.release()
        else:
            holder._lock = threading.RLock()


# A fork waits for a kernel that is being compiled, or the child would inherit it half done.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_free_child
    )
