"""A float32 screen that spares Euclidean brute force most of its exact distances.

A leaf's copy has a run of float32 for each dimension, centred and scaled, and then each point's
half squared length. That, less its product with a query, bounds its distance from below, once
both lengths are cut by more than float32 can err. So no neighbour is ever screened out.
"""

import math
from typing import Any, NamedTuple

from llvmlite import ir

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import Floats
from fastols_kernels.neighbours.forest import LEAF, LEAF_VECTORS, Forest, is_flat
from fastols_kernels.simd.primitives import (
    BOOL,
    FLOAT,
    FLOATS,
    I32,
    I64,
    INT,
    IR_VECTOR,
    LANES,
    NONE,
    REGISTERS,
    VECTOR,
    Emitter,
    primitive,
)
from fastols_kernels.simd.vectors import (
    greatest,
    is_finite,
    lane_of,
    load,
    maximum,
    multiply_add,
    registers,
    splat,
    total,
    unit_scale,
    where,
)

SCREENED = REGISTERS // 4  # queries that share the registers
_SINGLE = ir.FloatType()
_HALF, _SINGLES = ir.VectorType(_SINGLE, LANES), ir.VectorType(_SINGLE, 2 * LANES)
_PARTS = LEAF_VECTORS // 2
_TINY, _HUGE = 1e-30, 1e30


class Screen(NamedTuple):
    """The copy of a forest. Float32 values lie two to an item."""

    leaves: Floats
    frames: Floats  # for each group: its centre in each dimension, and its unit


def _single_at(emit: Emitter, array: Any, at: ir.Value) -> ir.Value:
    emit.item(array, emit.ir.lshr(at, I64(1)))  # only to check the bounds, if they are checked
    return emit.ir.gep(emit.ir.bitcast(emit.item(array, I64(0)), _SINGLE.as_pointer()), [at])


@primitive(NONE, FLOATS, INT, FLOAT)
def _put_single(emit: Emitter, array: Any, at: ir.Value, value: ir.Value) -> None:
    emit.store(_single_at(emit, array, at), emit.ir.fptrunc(value, _SINGLE))


@primitive(NONE, FLOATS, INT, VECTOR)
def _put_singles(emit: Emitter, array: Any, at: ir.Value, values: ir.Value) -> None:
    emit.store(_single_at(emit, array, at), emit.ir.fptrunc(values, _HALF))


@primitive(VECTOR, FLOATS, INT)
def _spread_single(emit: Emitter, array: Any, at: ir.Value) -> ir.Value:
    one = emit.ir.insert_element(
        _SINGLES(None), emit.load(_single_at(emit, array, at), _SINGLE), I32(0)
    )
    return emit.ir.bitcast(emit.shuffle(one, one, [0] * (2 * LANES)), IR_VECTOR)


@primitive(VECTOR, VECTOR, VECTOR, VECTOR)
def _multiply_add_singles(emit: Emitter, *operands: ir.Value) -> ir.Value:
    singles = [emit.ir.bitcast(operand, _SINGLES) for operand in operands]
    return emit.ir.bitcast(
        emit.call(f"llvm.fmuladd.v{2 * LANES}f32", _SINGLES, *singles), IR_VECTOR
    )


@primitive(BOOL, VECTOR, VECTOR)
def _any_single_within(emit: Emitter, *sides: ir.Value) -> ir.Value:
    mask = emit.ir.fcmp_ordered("<=", *(emit.ir.bitcast(side, _SINGLES) for side in sides))
    bits = ir.IntType(2 * LANES)
    return emit.ir.icmp_unsigned("!=", emit.ir.bitcast(mask, bits), bits(0))


@inline
def _kept_share(n_dims: int) -> float:
    """Give what is left of a half squared length, after twice the worst rounding error."""
    return 0.5 - (n_dims + 8) * 2.0**-23


@kernel
def copy_forest(forest: Forest, screen: Screen) -> None:
    """Make the screen of every tree."""
    n_dims, stride, frames = forest.n_dims, forest.n_dims + 1, screen.frames
    for group in range(len(forest.first_leaves) - 1):
        if is_flat(forest, group):
            continue
        first, stop, size = forest.first_leaves[group], forest.first_leaves[group + 1], splat(0.0)
        for dim in range(n_dims):
            sums, count, root = splat(0.0), splat(0.0), forest.first_nodes[group + 1] - 1
            for leaf in range(first, stop, (stop - first) // 16 + 1):
                values = load(forest.leaves, (leaf * stride + dim) * LEAF)
                sums += where(is_finite(values), values, 0.0)
                count += where(is_finite(values), 1.0, 0.0)
            frames[group * stride + dim] = lane_of(total(sums) / total(count), 0)
            for side in range(2):
                edges = load(forest.boxes, ((root * n_dims + dim) * 2 + side) * LANES)
                size = maximum(
                    where(is_finite(edges), abs(edges - frames[group * stride + dim]), 0.0), size
                )
        unit = frames[group * stride + n_dims] = lane_of(unit_scale(greatest(size)), 0)
        for leaf in range(first, stop):
            for lane in range(0, LEAF, LANES):
                squares = splat(0.0)
                for dim in range(n_dims):
                    at = (leaf * stride + dim) * LEAF + lane
                    values = (load(forest.leaves, at) - frames[group * stride + dim]) * unit
                    squares = multiply_add(values, values, squares)
                    _put_singles(screen.leaves, at, where(is_finite(values), values, 0.0))
                at = (leaf * stride + n_dims) * LEAF + lane
                _put_singles(screen.leaves, at, squares * _kept_share(n_dims))


@inner
def copy_query(
    screen: Screen, group: int, n_dims: int, points: Floats, query: int, singles: Floats
) -> float:
    """Write a query's negated float32 copy, and give what its limit must leave out."""
    frame, at, squares = group * (n_dims + 1), query * (n_dims + 1), 0.0
    for dim in range(n_dims):
        value = (screen.frames[frame + dim] - points[at + dim]) * screen.frames[frame + n_dims]
        _put_single(singles, at + dim, min(max(value, -_HUGE), _HUGE))
        squares += value * value
    return squares * _kept_share(n_dims) - _TINY if squares < _HUGE else -math.inf


@inline
def set_limit(
    screen: Screen,
    group: int,
    n_dims: int,
    bound: float,
    length: float,
    query: int,
    singles: Floats,
) -> None:
    """Let through the points that may lie within a bound, given what `copy_query` gave."""
    unit = screen.frames[group * (n_dims + 1) + n_dims]
    limit = (
        -length
        if math.isinf(length)
        else 0.5 * (bound * unit) * unit - length
        if bound < 1e300
        else math.inf
    )
    _put_single(singles, query * (n_dims + 1) + n_dims, limit)


@inline
def passing(screen: Screen, leaf: int, n_dims: int, singles: Floats, first: int) -> int:
    """Give a bit for each of `SCREENED` queries that may have a neighbour in a leaf."""
    sums, stride, bits = registers(), n_dims + 1, 0
    for place in range(SCREENED * _PARTS):
        at = (leaf * stride + n_dims) * (LEAF // 2) + place % _PARTS * LANES
        sums[place] = load(screen.leaves, at)
    for dim in range(n_dims):
        for query in range(SCREENED):
            value = _spread_single(singles, (first + query) * stride + dim)
            for part in range(_PARTS):
                row = load(screen.leaves, (leaf * stride + dim) * (LEAF // 2) + part * LANES)
                place = query * _PARTS + part
                sums[place] = _multiply_add_singles(value, row, sums[place])
    for place in range(SCREENED * _PARTS):
        limit = _spread_single(singles, (first + place // _PARTS) * stride + n_dims)
        bits |= _any_single_within(sums[place], limit) << place // _PARTS
    return bits
