"""Packs: the unit of work, either `LANES` small models or one large model.

A pack's `width` is the number of models that it interleaves: `LANES` or 1. Entry `e` of
a per-model array lies at `e * width`, so a wide pack holds one model in each lane, and a
narrow pack shares the lanes among one model's rows. `fetch`, `put` and `across` hide the
difference, which lets each algorithm be written once for both.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from fastols_kernels.jit import inner
from fastols_kernels.layout import SHIFT, Flags, Floats, Ints, Segments
from fastols_kernels.memory import address_of, load_some_at, store_some_at
from fastols_kernels.primitives import (
    FLOATS,
    I32,
    I64,
    INT,
    IR_VECTOR,
    LANES,
    NONE,
    VECTOR,
    Emitter,
    primitive,
)
from fastols_kernels.simd import first_lanes, load, registers, store, total, transpose

EMPTY = -1
WIDE_PACK_COLUMNS = 40  # above this, LANES triangles outgrow the cache
_WIDE_PACK_ROWS = 256  # above this, cross-products repay their fixed cost
_LENGTH_STEP = 8  # segments share a pack if their lengths differ by less


def _choose(emit: Emitter, width: ir.Value, wide: Any, narrow: Any) -> ir.Value:
    result = cgutils.alloca_once(emit.ir, IR_VECTOR)
    with emit.ir.if_else(emit.ir.icmp_signed("==", width, I64(1))) as branches:
        for branch, make in zip(branches, (narrow, wide), strict=True):
            with branch:
                emit.ir.store(make(), result)
    return emit.ir.load(result)


@primitive(VECTOR, FLOATS, INT, INT)
def fetch(emit: Emitter, array: Any, entry: ir.Value, width: ir.Value) -> ir.Value:
    """Read an entry: each lane gets its own model's value."""
    return _choose(
        emit,
        width,
        lambda: load(emit, array, emit.ir.mul(entry, I64(LANES))),
        lambda: emit.splat(emit.ir.load(emit.item(array, entry))),
    )


@primitive(NONE, FLOATS, INT, INT, VECTOR)
def put(emit: Emitter, array: Any, entry: ir.Value, width: ir.Value, value: ir.Value) -> None:
    """Write an entry."""
    with emit.ir.if_else(emit.ir.icmp_signed("==", width, I64(1))) as (narrow, wide):
        with narrow:
            emit.ir.store(emit.ir.extract_element(value, I32(0)), emit.item(array, entry))
        with wide:
            store(emit, array, emit.ir.mul(entry, I64(LANES)), value)


@primitive(VECTOR, VECTOR, INT)
def across(emit: Emitter, value: ir.Value, width: ir.Value) -> ir.Value:
    """Sum over the lanes that belong to one model."""
    return _choose(emit, width, lambda: value, lambda: total(emit, value))


@primitive(INT, INT, INT)
def factor_row(emit: Emitter, row: ir.Value, n_columns: ir.Value) -> ir.Value:
    """Give the entry of a state at which column 0 of this row of the factor would lie."""
    build = emit.ir
    skipped = build.lshr(build.mul(row, build.add(row, I64(1))), I64(1))
    before = build.mul(build.add(row, I64(1)), n_columns)
    return build.add(build.sub(before, skipped), I64(SHIFT))


@inner
def gather_rows(table: Floats, rows: Ints, width: int, packed: Floats) -> None:
    """Interleave one row of `table` for each lane into `packed`. An empty lane gets zeros."""
    n_entries = table.shape[1]
    if width == 1:
        for entry in range(n_entries):
            packed[entry] = table[rows[0], entry]
        return
    flat = table.reshape(-1)
    for entry in range(0, n_entries, LANES):
        block = registers()
        for lane in range(LANES):
            row = rows[lane]
            wanted = first_lanes(0 if row == EMPTY else n_entries - entry)
            block[lane] = load_some_at(address_of(flat, max(row, 0) * n_entries + entry), wanted)
        transpose(block)
        for lane in range(LANES):
            store(packed, (entry + lane) * LANES, block[lane])


@inner
def scatter_rows(packed: Floats, width: int, rows: Ints, table: Floats) -> None:
    """Write each lane of `packed` to its row of `table`, unless the lane is empty."""
    n_entries = table.shape[1]
    if width == 1:
        for entry in range(n_entries):
            table[rows[0], entry] = packed[entry]
        return
    flat = table.reshape(-1)
    for entry in range(0, n_entries, LANES):
        block = registers()
        for lane in range(LANES):
            block[lane] = load(packed, (entry + lane) * LANES)
        transpose(block)
        for lane in range(LANES):
            row = rows[lane]
            wanted = first_lanes(0 if row == EMPTY else n_entries - entry)
            store_some_at(address_of(flat, max(row, 0) * n_entries + entry), wanted, block[lane])


class Plan(NamedTuple):
    """Which segments share a pack."""

    members: Ints  # a row of segment numbers for each pack, ending in EMPTY if it is not full
    filling: Ints  # for each class of length: its latest pack, and the lanes taken there
    short_rows: int  # segments up to this length go in wide packs


def short_rows(n_columns: int) -> int:
    """Give the length of the longest segment that is best served by a wide pack."""
    return _WIDE_PACK_ROWS if n_columns <= WIDE_PACK_COLUMNS else -1


def new_plan(n_segments: int, longest_short: int) -> Plan:
    """Allocate a plan."""
    filling = np.empty((_WIDE_PACK_ROWS // _LENGTH_STEP + 2, 2), np.int64)
    return Plan(np.empty((n_segments, LANES), np.int64), filling, longest_short)


@inner
def plan_packs(segments: Segments, wanted: Flags, plan: Plan) -> int:
    """Pack the wanted segments with near neighbours of like length, and count the packs."""
    members, filling = plan.members, plan.filling
    for length_class in range(len(filling)):
        filling[length_class, 1] = LANES
    n_packs = 0
    for segment in range(len(wanted)):
        if not wanted[segment]:
            continue
        length = segments.stops[segment] - segments.starts[segment]
        is_short = length <= plan.short_rows
        length_class = length // _LENGTH_STEP if is_short else len(filling) - 1
        pack, lane = filling[length_class, 0], filling[length_class, 1]
        if lane == LANES:
            pack, lane = n_packs, 0
            n_packs += 1
            for other in range(LANES):
                members[pack, other] = EMPTY
        members[pack, lane] = segment
        filling[length_class, 0] = pack
        filling[length_class, 1] = lane + 1 if is_short else LANES
    return n_packs
