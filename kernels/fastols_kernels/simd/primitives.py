"""Teaches Numba a vector type, and gives the means to define operations on it.

A vector is `LANES` float64 values in one register; a mask is one bit for each lane.
The width is the host's, so the same kernels fill AVX-512, AVX2 or NEON registers.
A primitive is a few LLVM instructions emitted in place, and costs no compile of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, config, types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, lower_cast, models, register_model

from fastols_kernels.compiler.jit import passed_as
from fastols_kernels.compiler.target import CPU_FEATURES

_FEATURES = CPU_FEATURES.split(",")
LANES = 8 if "+avx512f" in _FEATURES else 4 if "+avx" in _FEATURES else 2
REGISTERS = 32 if "+avx512f" in _FEATURES or "+neon" in _FEATURES else 16

I8, I32, I64, F64 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.DoubleType()
IR_VECTOR = ir.VectorType(F64, LANES)
IR_MASK = ir.VectorType(ir.IntType(1), LANES)
IR_WORDS = ir.VectorType(I64, LANES)


class _LaneType(types.Type):
    def __init__(self, name: str, ir_type: ir.Type) -> None:
        super().__init__(f"{name}{LANES}")
        self.ir_type = ir_type


@register_model(_LaneType)
class _LaneModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lane_type: _LaneType) -> None:
        super().__init__(manager, lane_type, lane_type.ir_type)


VECTOR = _LaneType("vector", IR_VECTOR)
MASK = _LaneType("mask", IR_MASK)
VECTORS = types.CPointer(VECTOR)
INT, FLOAT, BOOL, NONE = types.int64, types.float64, types.boolean, types.none
FLOATS = passed_as(types.float64[::1])


class Emitter:
    """An LLVM builder, with the idioms that primitives share."""

    def __init__(self, context: Any, builder: ir.IRBuilder) -> None:
        self.context = context
        self.ir = builder

    def call(self, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        """Call an LLVM intrinsic."""
        prototype = ir.FunctionType(result, [arg.type for arg in args])
        return self.ir.call(cgutils.get_or_insert_function(self.ir.module, prototype, name), args)

    def math(self, name: str, *args: ir.Value) -> ir.Value:
        """Call an LLVM intrinsic from vectors to a vector."""
        return self.call(f"llvm.{name}.v{LANES}f64", IR_VECTOR, *args)

    def shuffle(self, first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
        """Pick lanes from two vectors, numbered on from the first into the second."""
        return self.ir.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))

    def splat(self, value: ir.Value) -> ir.Value:
        """Copy a scalar into every lane."""
        empty = ir.VectorType(value.type, LANES)(ir.Undefined)
        return self.shuffle(self.ir.insert_element(empty, value, I32(0)), empty, [0] * LANES)

    def first_lanes(self, count: ir.Value) -> ir.Value:
        """Mask the lanes below `count`."""
        return self.ir.icmp_signed("<", IR_WORDS(list(range(LANES))), self.splat(count))

    def exchange(self, low: ir.Value, high: ir.Value, distance: int) -> tuple[ir.Value, ir.Value]:
        """Swap blocks of `distance` lanes between two vectors: one step of a transposition."""
        even = [LANES + i - distance if i & distance else i for i in range(LANES)]
        odd = [LANES + i if i & distance else i + distance for i in range(LANES)]
        return self.shuffle(low, high, even), self.shuffle(low, high, odd)

    def item(self, array: Any, index: ir.Value, count: int = 1) -> ir.Value:
        """Point at `count` items of a flat array, checked if Numba checks bounds."""
        if not isinstance(FLOATS, types.CPointer):
            kind = FLOATS if array.type.elements[4] == F64.as_pointer() else types.int64[::1]
            fields = self.context.make_array(kind)(self.context, self.ir, array)
            for end in (index, self.ir.add(index, I64(count - 1))) if config.BOUNDSCHECK else ():
                cgutils.do_boundscheck(self.context, self.ir, end, fields.nitems)
            array = fields.data
        return self.ir.gep(array, [index])

    def load(self, pointer: ir.Value, item: ir.Type) -> ir.Value:
        """Load from a pointer of any alignment."""
        return self.ir.load(self.ir.bitcast(pointer, item.as_pointer()), align=1)

    def store(self, pointer: ir.Value, value: ir.Value) -> None:
        """Store at a pointer of any alignment."""
        self.ir.store(value, self.ir.bitcast(pointer, value.type.as_pointer()), align=1)


@lower_cast(types.Number, VECTOR)
def _number_to_vector(context: Any, builder: Any, source: Any, _: Any, value: Any) -> ir.Value:
    return Emitter(context, builder).splat(context.cast(builder, value, source, FLOAT))


def define(name: Any, result: Any, parameters: Sequence[Any], emit: Callable[..., Any]) -> None:
    """Make calls of `name` in kernels emit code. A number may stand for a vector."""
    is_operator = name is not emit

    class Template(AbstractTemplate):
        key = staticmethod(name)

        def generic(self, args: Any, kws: Any) -> Any:
            if len(args) != len(parameters) or (is_operator and parameters[0] not in args):
                return None
            return result(*parameters)

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        value = emit(Emitter(context, builder), *args)
        if isinstance(value, tuple):
            return context.make_tuple(builder, result, value)
        return context.get_dummy_value() if value is None else value

    infer_global(name, types.Function(Template))
    lower_builtin(name, *parameters)(lower)


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn a function that emits LLVM code into one that kernels call, without its emitter."""

    def register(emit: Callable[..., Any]) -> Callable[..., Any]:
        define(emit, result, parameters, emit)
        return emit

    return register
