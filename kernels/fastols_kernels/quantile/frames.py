"""A model's frame: how its columns are read, and turned into orthonormal coordinates.

The least-squares whitener of the same rows says which terms are kept, and gives the coordinates.
A column is centred only where that rounds nothing, and is scaled by a power of two, so the numbers
that the simplex method interpolates are exactly the user's.
"""

import math
from typing import NamedTuple

import numpy as np

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import KIND, Columns, Floats, Ints, aligned, round_up
from fastols_kernels.linalg.reading import BLOCK_ROWS, read_column
from fastols_kernels.linear.solve import WHITENER_SCALE, WHITENER_SHIFT, WHITENER_SQUARE
from fastols_kernels.simd.memory import ONES
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    any_lane,
    first_lanes,
    greatest,
    is_number,
    lane_of,
    least,
    load,
    maximum,
    minimum,
    splat,
    store,
    where,
)

# The target is scaled far above 1, so that rows beside a huge outlier stay clear of underflow.
HEADROOM, _LARGEST_SCALE = 2.0**800, 2.0**1000


class Model(NamedTuple):
    """One group, target and quantile."""

    start: int
    stop: int
    target: int  # its row in the layout
    rank: int
    q: float


class Frame(NamedTuple):
    """Arrays have a *place* for each kept term, and then one for the target."""

    n_columns: int
    stride: int  # of the whitener
    places: Ints  # of the ones and of each predictor; -1 for one that is not kept
    centres: Floats
    highest: Floats  # scratch for choosing the centres
    scales: Floats
    whitener: Floats  # upper triangular, from scaled columns to coordinates
    block: Floats  # some rows: each place, then the weights, then a spare column


def new_frame(n_columns: int) -> Frame:
    """Allocate a frame."""
    stride = round_up(n_columns - 1)
    sizes = n_columns, n_columns, n_columns + 1, n_columns * stride, (n_columns + 2) * BLOCK_ROWS
    return Frame(n_columns, stride, np.empty(n_columns, np.int64), *aligned(*sizes))


@inline
def weight_scale(frame: Frame, rank: int) -> float:
    """Give the power of two that brings the sum of the weights near 1."""
    return float(frame.scales[rank + 1])


@inner
def read_block(columns: Columns, model: Model, frame: Frame, first: int, count: int) -> None:
    """Fill the block with centred rows. A row with a null gets no weight, and may hold anything."""
    block, weights = frame.block, (model.rank + 1) * BLOCK_ROWS
    is_weighted = columns.layout[0, KIND] != ONES
    if is_weighted:
        read_column(columns.layout[0], first, count, 0.0, block, weights, 0)
    for at in range(0, count, LANES):
        weight = load(block, weights + at) if is_weighted else splat(1.0)
        store(block, weights + at, where(first_lanes(count - at) & (weight > 0.0), weight, 0.0))
        if frame.places[0] == 0:
            store(block, at, 1.0)
    for column in range(1, frame.n_columns):
        is_target = column == frame.n_columns - 1
        field = columns.layout[model.target if is_target else column]
        place = model.rank if is_target else frame.places[column]
        centre = frame.centres[place] if place >= 0 else 0.0
        start = place * BLOCK_ROWS if place >= 0 else weights + BLOCK_ROWS
        if any_lane(~is_number(read_column(field, first, count, centre, block, start, 0))):
            for at in range(0, count, LANES):
                is_known = is_number(load(block, start + at))
                store(block, weights + at, where(is_known, load(block, weights + at), 0.0))


@inline
def _is_far(lowest: float, highest: float) -> bool:
    """Tell whether all values are within a factor of two, so that their differences are exact."""
    return highest <= 2.0 * lowest if lowest > 0.0 else lowest >= 2.0 * highest


@inner
def _choose_centres(columns: Columns, model: Model, frame: Frame, lowest: Floats) -> None:
    """Centre each column that is far from zero on its least value, whatever the rows' order."""
    block, weights, highest = frame.block, (model.rank + 1) * BLOCK_ROWS, frame.highest
    for place in range(model.rank + 1):
        lowest[place], highest[place] = math.inf, -math.inf
    first, count, is_any_far = model.start, 2 * LANES, True
    while first < model.stop and is_any_far:
        count, is_any_far = min(count, BLOCK_ROWS, model.stop - first), False
        read_block(columns, model, frame, first, count)
        for place in range(1, model.rank + 1):
            low, high = splat(lowest[place]), splat(highest[place])
            for at in range(0, count, LANES):
                is_used, value = (
                    load(block, weights + at) > 0.0,
                    load(block, place * BLOCK_ROWS + at),
                )
                low = minimum(where(is_used, value, math.inf), low)
                high = maximum(where(is_used, value, -math.inf), high)
            lowest[place], highest[place] = lane_of(least(low), 0), lane_of(greatest(high), 0)
            is_any_far |= _is_far(lowest[place], highest[place])
        first, count = first + count, 4 * count
    for place in range(1, model.rank + 1):
        frame.centres[place] = lowest[place] if _is_far(lowest[place], highest[place]) else 0.0


@inner
def place_terms(whitener: Floats, frame: Frame) -> int:
    """Give each kept term its place, and count them."""
    n_columns, rank = frame.n_columns, 0
    for column in range(n_columns - 1):
        is_kept = whitener[(WHITENER_SQUARE + column) * n_columns + column] != 0.0
        frame.places[column] = rank if is_kept else -1
        rank += is_kept
    frame.places[n_columns - 1] = rank
    return rank


@inner
def open_frame(
    columns: Columns, model: Model, whitener: Floats, frame: Frame, least_squares: Floats
) -> None:
    """Make the frame of a model whose terms are placed, and write its least-squares estimates."""
    n_columns, rank, stride, scales = frame.n_columns, model.rank, frame.stride, frame.scales
    for place in range(rank + 1):
        frame.centres[place] = 0.0
    if frame.places[0] == 0:
        _choose_centres(columns, model, frame, scales)
    ones_scale = whitener[WHITENER_SCALE * n_columns]
    for place in range(0, stride, LANES):
        store(least_squares, place, 0.0)
    for row in range(n_columns):
        place = frame.places[row]
        if place < 0:
            continue
        scales[place] = whitener[WHITENER_SCALE * n_columns + row] / ones_scale
        # The whitener was made for another centre, and the ones make up the difference.
        moved = (frame.centres[place] - whitener[WHITENER_SHIFT * n_columns + row]) * scales[place]
        for column in range(row, n_columns):
            entry = whitener[(WHITENER_SQUARE + row) * n_columns + column]
            other = frame.places[column]
            if column == n_columns - 1:
                if place < rank:
                    least_squares[place] = -entry
                least_squares[0] -= moved * entry
            elif other >= 0:
                frame.whitener[place * stride + other] = entry
                frame.whitener[other] += moved * entry
    raised = min(scales[rank] * HEADROOM, _LARGEST_SCALE)
    for place in range(rank):
        estimate = least_squares[place] * (raised / scales[rank])
        least_squares[place] = estimate if math.isfinite(estimate) else 0.0
    scales[rank], scales[rank + 1] = raised, ones_scale * ones_scale
