"""Masks as the bits of an integer, and moving the lanes that they mark."""

from llvmlite import ir
from numba.core import cgutils

from fastols_kernels.simd.primitives import (
    I8,
    I32,
    I64,
    INT,
    IR_VECTOR,
    IR_WORDS,
    LANES,
    MASK,
    VECTOR,
    Emitter,
    primitive,
)

_ARRANGEMENTS = bytearray(
    lane
    for bits in range(2**LANES)
    for is_set in (1, 0)
    for lane in range(LANES)
    if bits >> lane & 1 == is_set
)


@primitive(INT, MASK)
def bits_of(emit: Emitter, mask: ir.Value) -> ir.Value:
    """Give a bit for each lane, the first lowest."""
    return emit.ir.zext(emit.ir.bitcast(mask, ir.IntType(LANES)), I64)


@primitive(INT, INT)
def count_bits(emit: Emitter, bits: ir.Value) -> ir.Value:
    """Count the bits that are set."""
    return emit.ir.ctpop(bits)


@primitive(INT, INT)
def lowest_bit(emit: Emitter, bits: ir.Value) -> ir.Value:
    """Give the place of the lowest bit that is set."""
    return emit.ir.cttz(bits, cgutils.false_bit)


@primitive(INT, INT)
def bit_length(emit: Emitter, bits: ir.Value) -> ir.Value:
    """Count the bits up to the highest that is set."""
    return emit.ir.sub(I64(64), emit.ir.ctlz(bits, cgutils.false_bit))


def _arrangement(emit: Emitter, bits: ir.Value) -> ir.Value:
    build = emit.ir
    table = emit.context.insert_unique_const(
        build.module, "lane_arrangements", cgutils.make_bytearray(_ARRANGEMENTS)
    )
    return build.gep(build.bitcast(table, I8.as_pointer()), [build.mul(bits, I64(LANES))])


@primitive(INT, INT)
def marked_lanes(emit: Emitter, bits: ir.Value) -> ir.Value:
    """Give a byte for each lane's number, from the lowest byte up: the marked lanes come first."""
    return emit.ir.zext(emit.load(_arrangement(emit, bits), ir.IntType(8 * LANES)), I64)


@primitive(VECTOR, VECTOR, INT)
def marked_first(emit: Emitter, value: ir.Value, bits: ir.Value) -> ir.Value:
    """Move the lanes that `bits` marks to the front, and the others behind, both in order."""
    build = emit.ir
    sources = build.zext(emit.load(_arrangement(emit, bits), ir.VectorType(I8, LANES)), IR_WORDS)
    if LANES == 8:
        return emit.call("llvm.x86.avx512.permvar.df.512", IR_VECTOR, value, sources)
    moved = IR_VECTOR(None)
    for lane in map(I32, range(LANES)):
        item = build.extract_element(value, build.extract_element(sources, lane))
        moved = build.insert_element(moved, item, lane)
    return moved
