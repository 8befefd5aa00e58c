"""Newey and West's meat, from moving sums of scores.

Slide a window of `span` = lags + 1 periods over the series, from its first overlap to its last.
Two periods that are j apart share span - j of its positions. So the outer products of the
window's sums add up to the meat with Bartlett's weights, times `span`, at a cost that does not
depend on the lags.
"""

from typing import NamedTuple

from fastols_kernels.compiler.jit import inner, kernel
from fastols_kernels.inference.scores import (
    CACHED_ROWS,
    add_multiple,
    add_outer,
    add_outers,
    clear,
    move_meat,
)
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.simd.memory import address_of_table, prefetch
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import load, splat, store

# Fields of a slot's cursor.
_NEXT, _N_FILLED, _LATEST_PERIOD = range(3)
N_CURSOR_FIELDS = 3
_ROWS_AHEAD = 32


class Slots(NamedTuple):
    """A slot holds one model's window. Its periods' sums are the `rings` between its `bounds`."""

    bounds: Ints
    rings: Floats
    sums: Floats
    cursors: Ints
    n_periods: Floats
    meats: Floats
    span: int
    has_gaps: bool  # periods that are skipped count, as zeros. Each ring is then a whole span


@inner
def _slide(
    scores: Floats, start: int, stop: int, size: int, periods: Ints, by_period: bool,
    slot: int, slots: Slots,
) -> None:  # fmt: skip
    """Add rows to a window. Each row becomes the window's sum that it completes, or zeros."""
    row_size, first = scores.shape[1], slots.bounds[slot]
    length = slots.bounds[slot + 1] - first
    moving, cursor, n_periods = slots.sums[slot], slots.cursors[slot], slots.n_periods[slot]
    position, n_filled, latest = cursor[_NEXT], cursor[_N_FILLED], cursor[_LATEST_PERIOD]
    for row in range(start, stop):
        prefetch(address_of_table(scores) + (row + _ROWS_AHEAD) * row_size * 8)
        score, count = scores[row], scores[row, size]
        if not count > 0:
            continue
        times = 1.0
        if by_period:
            if n_filled and periods[row] == latest:
                newest = slots.rings[first + (position if position else length) - 1]
                add_multiple(count, score, row_size, newest, 0)
                add_multiple(count, score, row_size, moving, 0)
                clear(score, row_size)
                continue
            n_skipped = periods[row] - latest - 1 if slots.has_gaps and n_filled else 0
            for _ in range(min(n_skipped, length - 1)):
                add_outer(1.0, moving, size, row_size, slots.meats[slot])
                oldest = slots.rings[first + position]
                if n_filled == length:
                    add_multiple(-1.0, oldest, row_size, moving, 0)
                clear(oldest, row_size)
                position = position + 1 if position + 1 < length else 0
                n_filled = min(n_filled + 1, length)
            latest, times, count = periods[row], count, 1.0
        # Without periods, a row that counts several times is that many periods. Once its copies
        # fill the window, the sum stays as it is.
        n_steps = 1 if count == 1.0 else int(min(count, length))
        for steps_left in range(n_steps - 1, -1, -1):
            if steps_left:
                add_outer(1.0, moving, size, row_size, slots.meats[slot])
            oldest = slots.rings[first + position]
            for at in range(0, row_size, LANES):
                entering, before = times * load(score, at), load(moving, at)
                leaving = load(oldest, at) if n_filled == length else splat(0.0)
                store(moving, at, before + (entering - leaving))
                store(oldest, at, entering)
                if not steps_left:
                    store(score, at, before)
            position = position + 1 if position + 1 < length else 0
            n_filled = min(n_filled + 1, length)
        if count > n_steps:
            add_outer(count - n_steps, moving, size, row_size, slots.meats[slot])
        n_periods += count
    cursor[_NEXT], cursor[_N_FILLED], cursor[_LATEST_PERIOD] = position, n_filled, latest
    slots.n_periods[slot] = n_periods


@inner
def _drain(size: int, slot: int, slots: Slots, meat: Floats) -> None:
    """Slide a window off the end of its series, write its meat, and clear its slot."""
    row_size, first = slots.sums.shape[1], slots.bounds[slot]
    moving, padded, cursor = slots.sums[slot], slots.meats[slot], slots.cursors[slot]
    position, n_filled = cursor[_NEXT], cursor[_N_FILLED]
    add_outer(float(slots.span - n_filled + 1), moving, size, row_size, padded)
    for _ in range(n_filled - 1):
        position = position if position < n_filled else 0
        add_multiple(-1.0, slots.rings[first + position], row_size, moving, 0)
        add_outer(1.0, moving, size, row_size, padded)
        position += 1
    move_meat(1.0 / slots.span, padded, size, row_size, meat)
    clear(moving, row_size)
    cursor[_NEXT] = cursor[_N_FILLED] = 0
    slots.n_periods[slot] = 0.0


@kernel
def add_moving_sums(
    scores: Floats,
    size: int,
    bounds: Ints,
    periods: Ints,
    slot_of_segment: Ints,
    slots: Slots,
    meats: Floats,
    counts: Floats,
) -> None:
    """Add each segment's scores to the window in its slot, unless that is -1, overwriting them.

    Consecutive rows with one entry in `periods` are one period; if it is empty, each row is one.
    If `meats` has rows, each segment ends its series, and gets its meat and its count of periods.
    """
    for segment in range(len(slot_of_segment)):
        slot = slot_of_segment[segment]
        if slot < 0:
            continue
        for start in range(bounds[segment], bounds[segment + 1], CACHED_ROWS):
            stop = min(start + CACHED_ROWS, bounds[segment + 1])
            _slide(scores, start, stop, size, periods, len(periods) > 0, slot, slots)
            add_outers(scores, start, stop, size, slots.meats[slot])
        if len(meats):
            counts[segment] = slots.n_periods[slot]
            _drain(size, slot, slots, meats[segment])
