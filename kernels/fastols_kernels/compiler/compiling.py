"""Numba's compiler, less the work that kernels do not need.

Left alone, Numba optimises every function fully and turns it into machine code, and then does it
all again inside each caller. Here a callee is only simplified, until a kernel links it.
"""

import gc
import os
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.typed_passes import NopythonRewrites
from numba.core.untyped_passes import InlineClosureLikes

_IDLE_PASSES = (InlineClosureLikes, NopythonRewrites)  # kernels have no closures or array sums
_pausers: list[object] = []


class _KernelLibrary(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _CalleeLibrary(_KernelLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _no_executable(library: Any, *_: Any) -> Any:
    """Give the built-in method by which Numba will know a callee. Nothing calls it."""
    return library.__sizeof__


def _resume_collection() -> None:
    if _pausers:
        _pausers.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_collection)


class KernelCompiler(Compiler):
    """Compiles a kernel, or a callee if Python is to have no way to call it."""

    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [entry for entry in pipeline.passes if entry[0] not in _IDLE_PASSES]
        return [pipeline]

    def compile_extra(self, function: Any) -> Any:
        context, is_callee = self.state.targetctx, self.state.flags.no_cpython_wrapper
        kind = _CalleeLibrary if is_callee else _KernelLibrary
        self.state.library = kind(context.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        if is_callee:
            context.get_executable = _no_executable
        if not gc.isenabled():
            return super().compile_extra(function)
        _pausers.append(self)  # looking for cycles would take a sixth of the time
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            _resume_collection()
