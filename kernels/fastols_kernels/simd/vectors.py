"""Arithmetic on vectors and masks. Python's operators work on them too."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types

from fastols_kernels.simd.primitives import (
    BOOL,
    FLOAT,
    FLOATS,
    I32,
    I64,
    INT,
    IR_MASK,
    IR_VECTOR,
    IR_WORDS,
    LANES,
    MASK,
    NONE,
    VECTOR,
    VECTORS,
    Emitter,
    define,
    primitive,
)

# These exist only inside compiled code.
Vector: TypeAlias = Any
Mask: TypeAlias = Any
Registers: TypeAlias = Any

_MOST_REGISTERS = 32
_DISTANCES = [1 << step for step in range(LANES.bit_length() - 1)]


def _instruction(name: str, *leading: str) -> Callable[..., ir.Value]:
    return lambda emit, *args: getattr(emit.ir, name)(*leading, *args)


for _name in ("add", "sub", "mul", "truediv"):
    for _operator in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        define(_operator, VECTOR, (VECTOR, VECTOR), _instruction(f"f{_name.removeprefix('true')}"))
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    define(getattr(operator, _name), MASK, (VECTOR, VECTOR), _instruction("fcmp_ordered", _sign))
for _name in ("and_", "or_"):
    for _operator in (getattr(operator, _name), getattr(operator, f"i{_name[:-1]}")):
        define(_operator, MASK, (MASK, MASK), _instruction(_name))
define(operator.invert, MASK, (MASK,), lambda emit, mask: emit.ir.xor(mask, IR_MASK([1] * LANES)))
define(operator.neg, VECTOR, (VECTOR,), _instruction("fneg"))
define(abs, VECTOR, (VECTOR,), lambda emit, value: emit.math("fabs", value))


@primitive(VECTOR, VECTOR)
def splat(emit: Emitter, value: ir.Value) -> ir.Value:
    """Copy a number into every lane."""
    return value


@primitive(VECTOR)
def lane_numbers(emit: Emitter) -> ir.Value:
    """Give 0, 1, 2 and so on."""
    return IR_VECTOR([float(lane) for lane in range(LANES)])


@primitive(VECTOR, FLOATS, INT)
def load(emit: Emitter, array: Any, at: ir.Value) -> ir.Value:
    """Read `array[at : at + LANES]`."""
    return emit.load(emit.item(array, at, LANES), IR_VECTOR)


@primitive(NONE, FLOATS, INT, VECTOR)
def store(emit: Emitter, array: Any, at: ir.Value, value: ir.Value) -> None:
    """Write `array[at : at + LANES]`."""
    emit.store(emit.item(array, at, LANES), value)


@primitive(VECTOR, VECTOR, VECTOR, VECTOR)
def multiply_add(emit: Emitter, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """Give `a * b + c`, fused where the processor can."""
    return emit.math("fmuladd", a, b, c)


@primitive(VECTOR, VECTOR, VECTOR)
def product_error(emit: Emitter, a: ir.Value, b: ir.Value) -> ir.Value:
    """Give exactly what rounding took from `a * b`."""
    return emit.math("fma", a, b, emit.ir.fneg(emit.ir.fmul(a, b)))


@primitive(types.UniTuple(VECTOR, 2), VECTOR, VECTOR)
def exact_sum(emit: Emitter, a: ir.Value, b: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Give `a + b`, and exactly what rounding took from it."""
    add, subtract = emit.ir.fadd, emit.ir.fsub
    rounded = add(a, b)
    b_part = subtract(rounded, a)
    return rounded, add(subtract(a, subtract(rounded, b_part)), subtract(b, b_part))


@primitive(VECTOR, VECTOR)
def sqrt(emit: Emitter, value: ir.Value) -> ir.Value:
    """Take square roots."""
    return emit.math("sqrt", value)


@primitive(VECTOR, MASK, VECTOR, VECTOR)
def where(emit: Emitter, mask: ir.Value, chosen: ir.Value, other: ir.Value) -> ir.Value:
    """Choose lane by lane."""
    return emit.ir.select(mask, chosen, other)


@primitive(VECTOR, VECTOR, VECTOR)
def maximum(emit: Emitter, a: ir.Value, b: ir.Value) -> ir.Value:
    """Give the larger value; `b` if either is NaN."""
    return emit.ir.select(emit.ir.fcmp_ordered(">", a, b), a, b)


@primitive(VECTOR, VECTOR, VECTOR)
def minimum(emit: Emitter, a: ir.Value, b: ir.Value) -> ir.Value:
    """Give the smaller value; `b` if either is NaN."""
    return emit.ir.select(emit.ir.fcmp_ordered("<", a, b), a, b)


@primitive(MASK, VECTOR)
def is_number(emit: Emitter, value: ir.Value) -> ir.Value:
    """Mask the lanes that are not NaN."""
    return emit.ir.fcmp_ordered("==", value, value)


@primitive(MASK, VECTOR)
def is_finite(emit: Emitter, value: ir.Value) -> ir.Value:
    """Mask the lanes that are neither NaN nor infinite."""
    return emit.ir.fcmp_ordered("<", emit.math("fabs", value), IR_VECTOR([float("inf")] * LANES))


@primitive(MASK, INT)
def first_lanes(emit: Emitter, count: ir.Value) -> ir.Value:
    """Mask the lanes below `count`."""
    return emit.first_lanes(count)


@primitive(BOOL, MASK)
def any_lane(emit: Emitter, mask: ir.Value) -> ir.Value:
    """Tell whether any lane is set."""
    bits = ir.IntType(LANES)
    return emit.ir.icmp_unsigned("!=", emit.ir.bitcast(mask, bits), bits(0))


@primitive(FLOAT, VECTOR, INT)
def lane_of(emit: Emitter, value: ir.Value, lane: ir.Value) -> ir.Value:
    """Read one lane."""
    return emit.ir.extract_element(value, lane)


def _reduced(emit: Emitter, value: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    for distance in _DISTANCES:
        partner = emit.shuffle(value, value, [lane ^ distance for lane in range(LANES)])
        value = combine(emit, value, partner)
    return value


@primitive(VECTOR, VECTOR)
def total(emit: Emitter, value: ir.Value) -> ir.Value:
    """Sum the lanes, into every lane."""
    return _reduced(emit, value, _instruction("fadd"))


@primitive(VECTOR, VECTOR)
def least(emit: Emitter, value: ir.Value) -> ir.Value:
    """Put the least of the lanes in every lane."""
    return _reduced(emit, value, minimum)


@primitive(VECTOR, VECTOR)
def greatest(emit: Emitter, value: ir.Value) -> ir.Value:
    """Put the greatest of the lanes in every lane."""
    return _reduced(emit, value, maximum)


@primitive(VECTORS)
def registers(emit: Emitter) -> ir.Value:
    """Make an array of zero vectors. It lives in registers if every index is a constant."""
    vectors = cgutils.alloca_once(emit.ir, IR_VECTOR, size=_MOST_REGISTERS)
    for index in range(_MOST_REGISTERS):
        emit.ir.store(IR_VECTOR(None), emit.ir.gep(vectors, [I32(index)]))
    return vectors


def _register_block(emit: Emitter, vectors: ir.Value, first: ir.Value) -> list[ir.Value]:
    return [emit.ir.gep(vectors, [emit.ir.add(first, I64(lane))]) for lane in range(LANES)]


@primitive(VECTOR, VECTORS, INT)
def totals(emit: Emitter, vectors: ir.Value, first: ir.Value) -> ir.Value:
    """Sum the lanes of `LANES` registers, each into one lane of the result."""
    rows = [emit.ir.load(pointer) for pointer in _register_block(emit, vectors, first)]
    for distance in _DISTANCES:
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [emit.ir.fadd(*emit.exchange(low, high, distance)) for low, high in pairs]
    return rows[0]


@primitive(NONE, VECTORS)
def transpose(emit: Emitter, vectors: ir.Value) -> None:
    """Transpose the first `LANES` registers in place."""
    pointers = _register_block(emit, vectors, I64(0))
    rows = [emit.ir.load(pointer) for pointer in pointers]
    for distance in _DISTANCES:
        for low in (lane for lane in range(LANES) if not lane & distance):
            high = low + distance
            rows[low], rows[high] = emit.exchange(rows[low], rows[high], distance)
    for pointer, row in zip(pointers, rows, strict=True):
        emit.ir.store(row, pointer)


@primitive(VECTOR, VECTOR)
def exponent_of(emit: Emitter, value: ir.Value) -> ir.Value:
    """Give the floor of the base-2 logarithm of a positive, normal number."""
    biased = emit.ir.lshr(emit.ir.bitcast(value, IR_WORDS), IR_WORDS([52] * LANES))
    narrow = emit.ir.trunc(biased, ir.VectorType(I32, LANES))
    return emit.ir.fsub(emit.ir.sitofp(narrow, IR_VECTOR), IR_VECTOR([1023.0] * LANES))


@primitive(VECTOR, VECTOR)
def power_of_two(emit: Emitter, exponent: ir.Value) -> ir.Value:
    """Raise 2 to a whole exponent from -1022 to 1023."""
    biased = emit.ir.fadd(exponent, IR_VECTOR([2.0**52 + 1023] * LANES))
    bits = emit.ir.shl(emit.ir.bitcast(biased, IR_WORDS), IR_WORDS([52] * LANES))
    return emit.ir.bitcast(bits, IR_VECTOR)


@primitive(VECTOR, VECTOR)
def unit_scale(emit: Emitter, size: ir.Value) -> ir.Value:
    """Give the power of two that brings a size near 1. Scaling by it rounds nothing."""
    bounded = maximum(emit, size, IR_VECTOR([1e-305] * LANES))
    bounded = minimum(emit, bounded, IR_VECTOR([1e305] * LANES))
    exponent = emit.ir.and_(emit.ir.bitcast(bounded, IR_WORDS), IR_WORDS([0x7FF << 52] * LANES))
    return emit.ir.bitcast(emit.ir.sub(IR_WORDS([0x7FE << 52] * LANES), exponent), IR_VECTOR)


@primitive(VECTOR, VECTOR, VECTOR)
def tagged(emit: Emitter, value: ir.Value, tag: ir.Value) -> ir.Value:
    """Put a whole number below 65,536 in a value's last bits, so that values never tie."""
    low = emit.ir.bitcast(emit.ir.fadd(tag, IR_VECTOR([2.0**52] * LANES)), IR_WORDS)
    high = emit.ir.and_(emit.ir.bitcast(value, IR_WORDS), IR_WORDS([-65536] * LANES))
    return emit.ir.bitcast(
        emit.ir.or_(high, emit.ir.and_(low, IR_WORDS([65535] * LANES))), IR_VECTOR
    )
