"""Counting and sorting rows by their group codes."""

from typing import Any

import numpy as np

from fastols.engine.buffers import bounds_of, empty, on_lines
from fastols_kernels.layout import (
    ADDRESS,
    ADJACENT,
    DIVISOR,
    KIND,
    N_FIELDS,
    POSITION,
    SIZE,
    STRIDE,
    Columns,
    Floats,
    Ints,
    aligned,
    round_up,
)
from fastols_kernels.linear import regroup
from fastols_kernels.linear.regroup import BLOCK_ROWS, Codes
from fastols_kernels.simd.memory import FLOAT, ONES, TICKS
from fastols_kernels.simd.primitives import LANES


def _tallies(codes: Codes, n_codes: int) -> Codes:
    tallies = np.zeros((n_codes, 2), np.int32)
    regroup.tally(codes, tallies)
    return tallies


def count_codes(codes: Codes, n_codes: int) -> Codes:
    """Count each code's rows."""
    return _tallies(codes, n_codes)[:, 0]


def tally(codes: Codes, n_codes: int) -> tuple[Ints, Codes, Codes]:
    """Give the codes that occur, how often each does, and a row that has it."""
    tallies = _tallies(codes, n_codes)
    present = np.flatnonzero(tallies[:, 0])
    return present, tallies[present, 0], tallies[present, 1]


def runs_of(values: Any) -> tuple[Ints, Any, bool]:
    """Give the bounds and the values of the runs in some integers, and whether those rise."""
    values = values.view()
    values.setflags(write=False)  # so that the kernel has one signature for each type
    for shortest_run in (16, 4, 1):  # room for a run in every row would often be wasted
        size = len(values) // shortest_run + regroup.RUN_BLOCK_ROWS + 2
        bounds, heads = empty(size, dtype=np.int64), empty(size, dtype=values.dtype)
        count, rises = regroup.find_runs(values, bounds, heads)
        if count:
            break
    return bounds[: count + 1].copy(), heads[:count].copy(), rises


def stable_places(codes: Ints, n_codes: int) -> tuple[Ints, Ints]:
    """Give each row's place in a stable sort by code, and where each code's rows begin and end."""
    bounds = bounds_of(np.bincount(codes, minlength=n_codes))
    places = empty(len(codes), dtype=np.int64)
    regroup.place_by_code(codes, bounds.copy(), places)
    return places, bounds


def _copied(columns: Columns) -> Ints:
    return columns.layout[columns.layout[:, KIND] != ONES]


def new_scratch(columns: Columns, n_rows: int) -> Floats:
    """Allocate room for sorted rows of columns like these."""
    return on_lines(n_rows, round_up(len(_copied(columns)), 8))


def scatter(columns: Columns, codes: Codes, cursors: Codes, out: Floats) -> None:
    """Copy each row to where its code's cursor points in `out`. The codes become places."""
    layout = _copied(columns)
    by_column, by_row = aligned(LANES * BLOCK_ROWS, out.shape[1] * BLOCK_ROWS)
    regroup.scatter(
        Columns(layout, columns.n_rows),
        regroup.stays_integer(layout),
        codes,
        cursors,
        by_column,
        by_row,
        out,
    )


def scattered_columns(original: Columns, out: Floats) -> Columns:
    """Describe rows that were scattered from columns like `original`."""
    layout = np.zeros((len(original.layout), N_FIELDS), np.int64)
    layout[0] = original.layout[0]
    copied = slice(int(layout[0, KIND] == ONES), None)
    integers = regroup.stays_integer(original.layout[copied])
    positions = np.arange(len(integers))
    run_ends = np.minimum.accumulate(np.where(integers, positions, len(positions))[::-1])[::-1]
    fields = layout[copied]
    fields[:] = 0
    fields[:, ADDRESS] = out.ctypes.data + 8 * positions
    fields[:, STRIDE], fields[:, SIZE] = out.strides[0], 8
    fields[:, KIND] = np.where(integers, TICKS, FLOAT)
    fields[:, DIVISOR] = np.where(integers, original.layout[copied, DIVISOR], 1)
    fields[:, ADJACENT], fields[:, POSITION] = run_ends - positions, positions
    return Columns(layout, len(out))


def inverse(places: Ints) -> Ints:
    """Given the place that each row went to, give the row that each place holds."""
    order: Ints = empty(len(places), dtype=np.int64)
    order[places] = np.arange(len(places))
    return order
