"""Every override of Numba's private parts. It is imported only with a tested version of Numba.

Each applies to our kernels alone, through subclasses, and none is registered with Numba.

- Numba optimises every function fully and turns it into machine code, and then does it all again
  inside each caller. Here a callee is only tidied, until a kernel links it.
- Kernels have no closures, array expressions or `with` blocks, so most of its passes are left out.
- Arrays pass between compiled functions as bare pointers, with no reference counts.
- The cache is checked for damage, may be read-only, and loads without Numba's compiler.
"""

import collections
import contextlib
import copy
import functools
import gc
import hashlib
import importlib
import operator
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import llvmlite.binding as llvm
import llvmlite.ir
from numba.core import (
    config,
    ir,
    ir_utils,
    serialize,
    ssa,
    targetconfig,
    transforms,
    typed_passes,
    types,
    typing,
    untyped_passes,
)
from numba.core.caching import NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.cpu import CPUContext
from numba.core.lowering import Lower
from numba.core.registry import CPUDispatcher
from numba.core.typing.templates import AbstractTemplate

from fastols_kernels.compiler import ahead, store
from fastols_kernels.compiler.target import FINGERPRINT
from fastols_kernels.compiler.watching import announce_compiling

# Numba would load all that it can compile, and SciPy with it. A kernel that uses more of Python or
# NumPy than these modules hold fails to compile until its module is listed.
_IMPLEMENTATIONS = (
    "cpython.builtins",
    "cpython.iterators",
    "cpython.numbers",
    "cpython.rangeobj",
    "cpython.slicing",
    "cpython.tupleobj",
    "np.arrayobj",
)
# Unrolling loops of unknown length slows compiling by a tenth. Only these kernels repay it.
_UNROLLED = ("fastols_kernels.neighbours", "fastols_kernels.linear.targets")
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


def _in_place(result_type: Callable[..., Any], emit: Callable[..., Any]) -> Any:
    """Give the type of a function of numbers, which are cast to its result's type."""

    class Template(AbstractTemplate):
        key = staticmethod(emit)

        def generic(self, args: Any, kws: Any) -> Any:
            if all(isinstance(kind, types.Number | types.Boolean) for kind in args):
                kind = result_type(self.context, *map(types.unliteral, args))
                return kind(*[kind] * len(args))
            return None

    return types.Function(Template)


def _extreme(beats: Any) -> Any:
    def emit(context: Any, builder: Any, kind: Any, values: Any) -> Any:
        compare = context.get_function(beats, types.boolean(kind, kind))
        return functools.reduce(
            lambda best, value: builder.select(compare(builder, (value, best)), value, best), values
        )

    return _in_place(lambda context, *kinds: context.unify_types(*kinds), emit)


# For each of these, Numba would compile a function for each mix of arguments.
_BUILT_INS = {
    min: _extreme(operator.lt),
    max: _extreme(operator.gt),
    int: _in_place(
        lambda _, kind: kind if isinstance(kind, types.Integer) else types.int64,
        lambda context, builder, kind, values: values[0],
    ),
}


class _KernelTyping(typing.Context):
    """Remembers how each call was typed, since Numba would try every template again each time."""

    _signatures: ClassVar[dict[tuple[Any, ...], Any]] = {}

    def load_additional_registries(self) -> None:
        self.install_registry(importlib.import_module("numba.core.typing.mathdecl").registry)

    def resolve_value_type(self, value: Any) -> Any:
        if any(value is function for function in _BUILT_INS):
            return _BUILT_INS[value]
        return super().resolve_value_type(value)

    def resolve_function_type(self, function: Any, args: Any, kws: Any) -> Any:
        if kws or not isinstance(function, types.Type):  # others take values, such as slices
            return super().resolve_function_type(function, args, kws)
        call = (function, *args)
        if self._signatures.get(call) is None:
            self._signatures[call] = super().resolve_function_type(function, args, kws)
        return self._signatures[call]


class _KernelContext(CPUContext):
    """Knows `_BUILT_INS`, and the conversions that `passed_as` needs."""

    def load_additional_registries(self) -> None:
        for name in _IMPLEMENTATIONS:
            importlib.import_module(f"numba.{name}")
        self.install_registry(importlib.import_module("numba.cpython.mathimpl").registry)

    def post_lowering(self, module: Any, library: Any) -> None:
        """Leave out Numba's runtime, which serves only code that allocates."""

    def get_function(self, function: Any, signature: Any, _firstcall: bool = True) -> Any:
        if any(function is kind for kind in _BUILT_INS.values()):
            emit, kind = function.typing_key, signature.return_type
            return lambda builder, values, *_: emit(self, builder, kind, values)
        return super().get_function(function, signature, _firstcall)

    def cast(self, builder: Any, value: Any, kind: Any, wanted: Any) -> Any:
        if kind is wanted:
            return value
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


class _Lower(Lower):
    def _find_singly_assigned_variable(self) -> None:
        """Keep these out of memory. LLVM is slow to undo each load of a whole named tuple."""
        counts = collections.Counter(
            assignment.target.name
            for block in self.blocks.values()
            for assignment in block.find_insts(ir.Assign)
        )
        self._singly_assigned_vars = {name for name, count in counts.items() if count == 1}
        self._blk_local_varmap: dict[str, Any] = {}

    def lower_binop(self, result_type: Any, expression: Any, op: Any) -> Any:
        """Emit an operator. Numba would first seek a version for constants, and compile powers."""
        context, signature = self.context, self.fndesc.calltypes[expression]
        sides, kinds = [expression.lhs, expression.rhs], signature.args
        if op is operator.pow and expression.static_rhs in (2, 3):
            op, sides = operator.mul, sides[:1] * int(expression.static_rhs)
            kinds = (signature.return_type,) * len(sides)
        operands = [
            context.cast(self.builder, self.loadvar(side.name), self.typeof(side.name), kind)
            for side, kind in zip(sides, kinds, strict=True)
        ]
        function = context.typing_context.resolve_value_type(op)
        exact = context.typing_context.resolve_function_type(function, kinds[:2], {})
        emit = context.get_function(function, exact)
        result = functools.reduce(lambda *pair: emit(self.builder, pair), operands)
        return context.cast(self.builder, result, signature.return_type, result_type)


class _Lowering(typed_passes.NativeLowering):
    lowering_class = _Lower


def _keep_loops_rolled(module: Any) -> None:
    """Let LLVM unroll only loops of known length. Copies of the rest are a third of all code."""
    hint = module.add_metadata(["llvm.loop.unroll.runtime.disable"])
    for function in module.functions:
        seen = set()
        for block in function.blocks:
            seen.add(block)
            if seen.intersection(block.terminator.operands):
                loop = llvmlite.ir.MDValue(module, [], str(len(module.metadata)))
                loop.operands = loop, hint  # a loop's node refers to itself
                block.terminator.metadata["llvm.loop"] = loop


class _KernelLibrary(JITCodeLibrary):
    """The code of a kernel and of all its callees."""

    unrolls = False

    def add_ir_module(self, module: Any) -> None:
        if not self.unrolls:
            _keep_loops_rolled(module)
        super().add_ir_module(module)

    def serialize_using_object_code(self) -> Any:
        """Leave out the bitcode. Nothing links a kernel, so a loader needs only its names."""
        names = (function.name for function in self.get_defined_functions())
        stubs = "\n".join(f'define void @"{name}"() {{ ret void }}' for name in names)
        parts = self._get_compiled_object(), llvm.parse_assembly(stubs).as_bitcode()
        return self.name, "object", parts

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                passes = llvm.create_new_function_pass_manager()
                passes.add_sroa_pass()
                passes.add_simplify_cfg_pass()
                passes.run(function, self._codegen._pass_builder())

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _CalleeLibrary(_KernelLibrary):
    """The code of a callee, which never becomes machine code by itself."""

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


def _assign_once(state: Any) -> None:
    """Give each assignment a variable of its own, so that each can have its own type."""
    state.func_ir.blocks = transforms.canonicalize_cfg(state.func_ir.blocks)
    state.func_ir = ssa.reconstruct_ssa(state.func_ir)
    state.func_ir._definitions = ir_utils.build_definitions(state.func_ir.blocks)


def _prepare_lowering(state: Any) -> None:
    """Join the branches' variables, and put each assignment before all that read it."""
    function = typed_passes.PreLowerStripPhis()._strip_phi_nodes(state.func_ir)
    function.blocks = ir_utils.rename_labels(function.blocks)
    function._definitions = ir_utils.build_definitions(function.blocks)
    state.func_ir = function


# With no reference counts, nothing needs to know how long a variable lives. Numba's own pipeline
# would work that out again after most passes.
_PASSES = (
    untyped_passes.TranslateByteCode().run_pass,
    untyped_passes.FixupArgs().run_pass,
    untyped_passes.GenericRewrites().run_pass,
    _assign_once,
    typed_passes.NopythonTypeInference().run_pass,
    _prepare_lowering,
    _Lowering().run_pass,
    typed_passes.NoPythonBackend().run_pass,
)


class _Compiler(CompilerBase):
    """Compiles a kernel, or a callee if Python is to have no way to call it."""

    def __init__(self, typing_context: Any, context: Any, *more: Any) -> None:
        # The copies share Numba's tables, and its own contexts keep their classes.
        typing_context, context = copy.copy(typing_context), copy.copy(context)
        typing_context.__class__, context.__class__ = _KernelTyping, _KernelContext
        context.typing_context = typing_context
        super().__init__(typing_context, context, *more)

    def _compile_bytecode(self) -> Any:
        state = self.state
        kind = _CalleeLibrary if state.flags.no_cpython_wrapper else _KernelLibrary
        state.library = kind(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.unrolls = state.func_id.modname.startswith(_UNROLLED)
        state.library.enable_object_caching()
        with targetconfig.ConfigStack().enter(state.flags.copy()):
            for run in _PASSES:
                run(state)
        # These hold all of Numba's IR, which every later collection would walk.
        state.cr.fndesc.typemap = state.cr.fndesc.calltypes = None
        return state.cr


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
            store.write(self._file_name(signature), serialize.dumps(result._reduce()))


class _Dispatcher(CPUDispatcher):
    def __init__(self, function: Callable[..., Any], **flags: Any) -> None:
        # Kernels allocate nothing, so they need no reference counts, which cost time in every call.
        flags |= {"nopython": True, "no_cfunc_wrapper": True, "_nrt": False}
        super().__init__(function, targetoptions=flags, pipeline_class=_Compiler)

    def get_call_template(self, args: Any, kws: Any) -> Any:
        return super().get_call_template(tuple(map(passed_as, args)), kws)

    def _compilation_chain_init_hook(self) -> None:
        """Do not search every installed package for extensions of Numba. Kernels use none."""

    def compile(self, signature: Any) -> Any:
        with _compiling, _collection_paused():
            return super().compile(signature)


class _Callee:
    """Makes its dispatcher when a kernel first needs it. A run that compiles nothing needs none."""

    def __init__(self, function: Callable[..., Any], flags: dict[str, Any]) -> None:
        self._function, self._flags = function, flags

    @functools.cached_property
    def _dispatcher(self) -> _Dispatcher:
        return _Dispatcher(self._function, no_cpython_wrapper=True, **self._flags)

    @property
    def _numba_type_(self) -> Any:
        return self._dispatcher._numba_type_


def callee(function: Callable[..., Any], **flags: Any) -> Any:
    """Compile a function that only kernels call."""
    return _Callee(function, flags)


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
    for holder in (global_compiler_lock, llvm.ffi.lib._lock):
        if holder._lock.acquire(blocking=False):
            holder._lock.release()
        else:
            holder._lock = threading.RLock()


# A fork waits for a kernel that is being compiled, or the child would inherit it half done.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_free_child
    )
