"""Reading and writing vectors at raw addresses, which is how users' columns arrive."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from fastols_kernels.compiler.jit import passed_as
from fastols_kernels.simd.primitives import (
    F64,
    FLOATS,
    I8,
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
    Emitter,
    primitive,
)

# How a column's items are read. TICKS is int64 whose lowest value means null.
FLOAT, SIGNED, UNSIGNED, TICKS, ONES = range(5)
NULL_TICKS = -(2**63)


def _pointer(emit: Emitter, address: ir.Value, item: ir.Type = I8) -> ir.Value:
    return emit.ir.inttoptr(address, item.as_pointer())


def _words(value: int) -> ir.Constant:
    return IR_WORDS([value] * LANES)


@primitive(INT, FLOATS, INT)
def address_of(emit: Emitter, array: Any, at: ir.Value) -> ir.Value:
    """Give the address of `array[at]`."""
    return emit.ir.ptrtoint(emit.item(array, at), I64)


@primitive(INT, types.int64[::1])
def word_address(emit: Emitter, words: Any) -> ir.Value:
    """Give the address of an array of int64, in the kernel that Python passed it to."""
    fields = emit.context.make_array(types.int64[::1])(emit.context, emit.ir, words)
    return emit.ir.ptrtoint(fields.data, I64)


@primitive(INT, types.float64[:, ::1])
def address_of_table(emit: Emitter, table: Any) -> ir.Value:
    """Give the address of a table's first row."""
    fields = emit.context.make_array(types.float64[:, ::1])(emit.context, emit.ir, table)
    return emit.ir.ptrtoint(fields.data, I64)


@primitive(VECTOR, INT)
def load_at(emit: Emitter, address: ir.Value) -> ir.Value:
    """Read a vector."""
    return emit.load(_pointer(emit, address), IR_VECTOR)


@primitive(types.float64, INT)
def number_at(emit: Emitter, address: ir.Value) -> ir.Value:
    """Read one float64."""
    return emit.load(_pointer(emit, address), F64)


@primitive(VECTOR, INT, INT, passed_as(types.int64[::1]))
def gather_at(emit: Emitter, address: ir.Value, stride: ir.Value, rows: Any) -> ir.Value:
    """Read one row of a float64 column into each lane."""
    gathered = IR_VECTOR(None)
    for lane in range(LANES):
        offset = emit.ir.mul(emit.ir.load(emit.item(rows, I64(lane))), stride)
        number = number_at(emit, emit.ir.add(address, offset))
        gathered = emit.ir.insert_element(gathered, number, I32(lane))
    return gathered


@primitive(INT, INT)
def word_at(emit: Emitter, address: ir.Value) -> ir.Value:
    """Read one int64."""
    return emit.load(_pointer(emit, address), I64)


@primitive(INT, INT)
def byte_at(emit: Emitter, address: ir.Value) -> ir.Value:
    """Read one unsigned byte."""
    return emit.ir.zext(emit.load(_pointer(emit, address), I8), I64)


@primitive(NONE, INT, INT)
def store_word_at(emit: Emitter, address: ir.Value, value: ir.Value) -> None:
    """Write one int64."""
    emit.store(_pointer(emit, address), value)


def _masked_load(emit: Emitter, address: ir.Value, mask: ir.Value, bits: int) -> ir.Value:
    items = ir.VectorType(ir.IntType(bits), LANES)
    pointer = _pointer(emit, address, items)
    return emit.call(
        f"llvm.masked.load.v{LANES}i{bits}.p0", items, pointer, I32(1), mask, items(None)
    )


@primitive(VECTOR, INT, MASK)
def load_some_at(emit: Emitter, address: ir.Value, mask: ir.Value) -> ir.Value:
    """Read the masked lanes. The others are zero, and their memory is not touched."""
    return emit.ir.bitcast(_masked_load(emit, address, mask, 64), IR_VECTOR)


@primitive(NONE, INT, MASK, VECTOR)
def store_some_at(emit: Emitter, address: ir.Value, mask: ir.Value, value: ir.Value) -> None:
    """Write the masked lanes."""
    pointer = _pointer(emit, address, IR_VECTOR)
    emit.call(f"llvm.masked.store.v{LANES}f64.p0", ir.VoidType(), value, pointer, I32(1), mask)


@primitive(NONE, INT, VECTOR)
def stream_to(emit: Emitter, address: ir.Value, value: ir.Value) -> None:
    """Write an aligned vector past the cache, without first reading its line. Fence afterwards."""
    instruction = emit.ir.store(value, _pointer(emit, address, IR_VECTOR), align=LANES * 8)
    instruction.set_metadata("nontemporal", emit.ir.module.add_metadata([I32(1)]))


@primitive(NONE)
def fence(emit: Emitter) -> None:
    """Make streamed writes visible to other threads."""
    emit.ir.fence("seq_cst")


@primitive(NONE, INT)
def prefetch(emit: Emitter, address: ir.Value) -> None:
    """Ask for a cache line ahead of its use. Any address is safe."""
    emit.call("llvm.prefetch.p0", ir.VoidType(), _pointer(emit, address), I32(0), I32(3), I32(1))


@primitive(MASK, INT, INT, INT)
def bits_at(emit: Emitter, address: ir.Value, first: ir.Value, count: ir.Value) -> ir.Value:
    """Read `count` bits of a bitmap, from 1 to `LANES` of them, as a mask."""
    build = emit.ir
    last = build.sub(build.add(first, count), I64(1))
    low, high = (
        byte_at(emit, build.add(address, build.lshr(bit, I64(3)))) for bit in (first, last)
    )
    bits = build.lshr(build.or_(low, build.shl(high, I64(8))), build.and_(first, I64(7)))
    return build.bitcast(build.trunc(bits, ir.IntType(LANES)), IR_MASK)


def _load_words(
    emit: Emitter, address: ir.Value, stride: ir.Value, size: ir.Value, mask: ir.Value
) -> ir.Value:
    """Read items of `size` bytes, `stride` bytes apart, each widened to 64 bits with zeros."""
    build = emit.ir
    result = cgutils.alloca_once(build, IR_WORDS)
    done = build.append_basic_block()
    dense = build.icmp_signed("==", stride, size)
    cases = build.switch(build.select(dense, size, build.neg(size)), done)
    for case in (8, 4, 2, 1, -8, -4, -2, -1):
        cases.add_case(I64(case), block := build.append_basic_block())
        build.position_at_end(block)
        bits = 8 * abs(case)
        if case > 0:
            items = _masked_load(emit, address, mask, bits)
        else:
            steps = build.mul(emit.splat(stride), IR_WORDS(list(range(LANES))))
            pointers = ir.VectorType(ir.IntType(bits).as_pointer(), LANES)
            addresses = build.inttoptr(build.add(emit.splat(address), steps), pointers)
            empty = ir.VectorType(ir.IntType(bits), LANES)(None)
            name = f"llvm.masked.gather.v{LANES}i{bits}.v{LANES}p0"
            items = emit.call(name, empty.type, addresses, I32(1), mask, empty)
        build.store(build.zext(items, IR_WORDS), result)
        build.branch(done)
    build.position_at_end(done)
    return build.load(result)


@primitive(types.UniTuple(VECTOR, 2), INT, INT, INT, INT, MASK)
def numbers_at(
    emit: Emitter,
    address: ir.Value,
    stride: ir.Value,
    size: ir.Value,
    kind: ir.Value,
    mask: ir.Value,
) -> tuple[ir.Value, ir.Value]:
    """Read numbers of any kind as two parts whose sum is exact, even for 64-bit integers."""
    build = emit.ir
    words = _load_words(emit, address, stride, size, mask)
    high = cgutils.alloca_once(build, IR_VECTOR)
    low = cgutils.alloca_once(build, IR_VECTOR)
    with build.if_else(build.icmp_signed("==", kind, I64(FLOAT))) as (floats, integers):
        with floats:
            narrow = build.trunc(words, ir.VectorType(I32, LANES))
            singles = build.bitcast(narrow, ir.VectorType(ir.FloatType(), LANES))
            is_double = build.icmp_signed("==", size, I64(8))
            doubles = build.bitcast(words, IR_VECTOR)
            build.store(build.select(is_double, doubles, build.fpext(singles, IR_VECTOR)), high)
            build.store(IR_VECTOR(None), low)
        with integers:
            spare = emit.splat(build.sub(I64(64), build.mul(size, I64(8))))
            extended = build.ashr(build.shl(words, spare), spare)
            is_unsigned = build.icmp_signed("==", kind, I64(UNSIGNED))
            top = build.select(
                is_unsigned, build.lshr(words, _words(11)), build.ashr(extended, _words(11))
            )
            upper = build.fmul(build.sitofp(top, IR_VECTOR), IR_VECTOR([2048.0] * LANES))
            rest = build.and_(build.select(is_unsigned, words, extended), _words(2047))
            is_null = build.and_(
                build.icmp_signed("==", words, _words(NULL_TICKS)),
                emit.splat(build.icmp_signed("==", kind, I64(TICKS))),
            )
            build.store(build.select(is_null, IR_VECTOR([float("nan")] * LANES), upper), high)
            build.store(build.sitofp(rest, IR_VECTOR), low)
    return build.load(high), build.load(low)
