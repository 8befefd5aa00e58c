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

from fastols_kernels.compiler.jit import inner
from fastols_kernels.layout import SHIFT, Flags, Floats, Ints, Segments
from fastols_kernels.simd.memory import address_of_table, load_some_at, prefetch, store_some_at
from fastols_kernels.simd.primitives import (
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
from fastols_kernels.simd.vectors import first_lanes, load, registers, store, total, transpose

EMPTY = -1
_PACKS_AHEAD = 2  # packs mostly follow one another, so their rows are prefetched
WIDE_PACK_COLUMNS = 40  # above this, LANES triangles outgrow the cache
_WIDE_PACK_ROWS = 256  # above this, one model fills the lanes at less cost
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
    """Interleave one row of `table` for each lane into `packed`.

    An empty lane gets a copy of the first.
    """
    n_entries = table.shape[1]
    if width == 1:
        for entry in range(n_entries):
            packed[entry] = table[rows[0], entry]
        return
    base, row_bytes = address_of_table(table), n_entries * 8
    for entry in range(0, n_entries, LANES):
        block, wanted = registers(), first_lanes(n_entries - entry)
        for lane in range(LANES):
            address = (
                base + (rows[0] if rows[lane] == EMPTY else rows[lane]) * row_bytes + entry * 8
            )
            block[lane] = load_some_at(address, wanted)
            prefetch(address + _PACKS_AHEAD * LANES * row_bytes)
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
    base, row_bytes = address_of_table(table), n_entries * 8
    for entry in range(0, n_entries, LANES):
        block, wanted = registers(), first_lanes(n_entries - entry)
        for lane in range(LANES):
            block[lane] = load(packed, (entry + lane) * LANES)
        transpose(block)
        for lane in range(LANES):
            if rows[lane] != EMPTY:
                address = base + rows[lane] * row_bytes + entry * 8
                store_some_at(address, wanted, block[lane])
                prefetch(address + _PACKS_AHEAD * LANES * row_bytes)


class Plan(NamedTuple):
    """Which segments share a pack."""

    members: Ints  # a row of segment numbers for each pack, ending in EMPTY if it is not full
    filling: Ints  # for each class of length: its latest pack, and the lanes taken there
    width: int


def split_by_width(lengths: Ints, wanted: Flags, n_columns: int) -> list[tuple[int, Flags]]:
    """Give each width of pack that some wanted segment suits, with those segments."""
    if n_columns > WIDE_PACK_COLUMNS or len(lengths) == 1:
        return [(1, wanted)]
    is_short = lengths <= _WIDE_PACK_ROWS
    if (n_short := np.count_nonzero(is_short)) in (0, len(lengths)):
        choices = [(LANES if n_short else 1, wanted.copy())]
    else:
        choices = [(LANES, wanted & is_short), (1, wanted & ~is_short)]
    return [(width, suited) for width, suited in choices if np.count_nonzero(suited)]


def widest_pack(n_columns: int) -> int:
    """Give the width at which to work on many states."""
    return LANES if n_columns <= WIDE_PACK_COLUMNS else 1


def new_plan(n_segments: int, width: int) -> Plan:
    """Allocate a plan."""
    filling = np.empty((_WIDE_PACK_ROWS // _LENGTH_STEP + 1, 2), np.int64)
    return Plan(np.empty((n_segments, width), np.int64), filling, width)


@inner
def plan_packs(segments: Segments, wanted: Flags, plan: Plan) -> int:
    """Pack the wanted segments with near neighbours of like length, and count the packs."""
    members, filling, width = plan
    for length_class in range(len(filling)):
        filling[length_class, 1] = width
    n_packs = 0
    for segment in range(len(wanted)):
        if not wanted[segment]:
            continue
        length = segments.stops[segment] - segments.starts[segment]
        length_class = min(length // _LENGTH_STEP, len(filling) - 1)
        pack, lane = filling[length_class, 0], filling[length_class, 1]
        if lane == width:
            pack, lane = n_packs, 0
            n_packs += 1
        members[pack, lane] = segment
        filling[length_class, 0], filling[length_class, 1] = pack, lane + 1
    for length_class in range(len(filling)):
        for lane in range(filling[length_class, 1], width):
            members[filling[length_class, 0], lane] = EMPTY
    return n_packs
