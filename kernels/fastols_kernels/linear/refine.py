"""Iterative refinement with double-double residuals.

One pass over the rows gives each segment's gradient, Z'W(y - Zb), in which every product
and sum carries its rounding error along in a second float64. The correction is the inverse
cross-products times the gradient. Each pass shrinks the error by about the condition number
times the unit roundoff. All of it is in the scaled units of the solution's whitener.
The constant that is refined is the whitener's own, the fit at the shift: rounding the intercept,
which lies far from the rows, would move every residual.

A row of *sums* has two halves, the high parts and the low parts. Each half holds the gradient
of every column before the target, the weighted sum of squared residuals, and the row count.
"""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import (
    KIND,
    N_ROWS,
    Columns,
    Flags,
    Floats,
    Ints,
    Segments,
    aligned,
    round_up,
)
from fastols_kernels.linalg.packs import (
    EMPTY,
    Plan,
    across,
    fetch,
    gather_rows,
    plan_packs,
    put,
    scatter_rows,
)
from fastols_kernels.linalg.tiles import Tile, load_tile, open_pack
from fastols_kernels.linear.solve import (
    CONDITION,
    ERROR,
    EXPLAINED_NORM,
    R2,
    RANK,
    RESIDUAL_NORM,
    ROUNDOFF,
    WHITENER_SQUARE,
    N,
    Solution,
    whitener_size,
)
from fastols_kernels.simd.memory import FLOAT, prefetch
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Vector,
    exact_sum,
    is_number,
    lane_of,
    load,
    multiply_add,
    product_error,
    splat,
    store,
    where,
)

_RECOVERED = 1e8  # a lost RSS is found again once it is this many times its rounding error


class Workspace(NamedTuple):
    """Scratch for one pack."""

    whitener: Floats
    estimates: Floats
    multiples: Floats  # per column: its part in the residual
    high: Floats
    low: Floats
    output: Floats


def sums_size(n_columns: int) -> int:
    """Count the numbers in a row of sums."""
    return 2 * round_up(n_columns + 1)


def new_workspace(n_columns: int, width: int) -> Workspace:
    """Allocate the scratch."""
    per_column = sums_size(n_columns) * LANES
    return Workspace(*aligned(round_up(whitener_size(n_columns)) * width, *[per_column] * 5))


@inline
def _add_product(high: Vector, low: Vector, a: Vector, b: Vector) -> tuple[Vector, Vector]:
    high, error = exact_sum(high, a * b)
    return high, low + (error + product_error(a, b))


@inner
def _prepare(
    columns: Columns, target: int, width: int, first_term: int, tile: Tile, work: Workspace
) -> Vector:
    """Set the tile's shift and scale and the multiples. Give the constant multiple's low part."""
    last = tile.n_columns - 1
    target_scale = fetch(work.whitener, tile.n_columns + last, width)
    constant, constant_low = splat(0.0), splat(0.0)
    for column in range(tile.n_columns):
        scale = fetch(work.whitener, tile.n_columns + column, width)
        multiple = (
            splat(1.0)
            if column
            else fetch(work.whitener, WHITENER_SQUARE * tile.n_columns + last, width)
        )
        if 0 < column < last:
            estimate = fetch(work.estimates, column - first_term, width)
            multiple = where(is_number(estimate), -estimate * (target_scale / scale), 0.0)
        # Integers shift exactly, and may not fit a float64 otherwise. Floats would round.
        origin = shift = fetch(work.whitener, column, width)
        if columns.layout[column + target if column == last else column, KIND] == FLOAT:
            origin = splat(0.0)
        at = column * LANES
        store(tile.shift, at, origin)
        store(tile.scale, at, scale)
        store(work.multiples, at, multiple)
        store(work.high, at, 0.0)
        store(work.low, at, 0.0)
        constant, constant_low = _add_product(
            constant, constant_low, multiple, (origin - shift) * scale if column else scale
        )
    store(work.multiples, 0, constant)
    store(tile.counts, N_ROWS * LANES, 0.0)
    return constant_low


@inner
def _add_tile(tile: Tile, n_vectors: int, constant_low: Vector, work: Workspace) -> None:
    values, pitch, last = tile.values, tile.pitch, tile.n_columns - 1
    residual_low = tile.staging
    squares = load(work.high, last * LANES)
    for vector in range(n_vectors):
        at = vector * LANES
        high, low = load(work.multiples, 0), constant_low
        for column in range(1, last + 1):
            prefetch(tile.upcoming[column] + at * 8)
            high, low = _add_product(
                high, low, load(work.multiples, column * LANES), load(values, column * pitch + at)
            )
        high, low = exact_sum(high, low)
        weight = load(values, at)
        squares = multiply_add(weight * high, high, squares)
        store(values, last * pitch + at, weight * high)
        store(residual_low, at, multiply_add(weight, low, product_error(weight, high)))
        store(values, at, 1.0)
    store(work.high, last * LANES, squares)
    for column in range(last):
        high, low = load(work.high, column * LANES), load(work.low, column * LANES)
        for vector in range(n_vectors):
            at = vector * LANES
            value = load(values, column * pitch + at)
            high, low = _add_product(high, low, value, load(values, last * pitch + at))
            low = multiply_add(value, load(residual_low, at), low)
        high, low = exact_sum(high, low)
        store(work.high, column * LANES, high)
        store(work.low, column * LANES, low)


@inner
def _write_sums(tile: Tile, width: int, half: int, work: Workspace) -> None:
    """Total the lanes, and move the gradient from the tile's origin to the whitener's shift."""
    n_columns = tile.n_columns
    ones_high, ones_low = splat(0.0), splat(0.0)
    for column in range(n_columns):
        at = column * LANES
        high, low = load(work.high, at), across(load(work.low, at), width)
        if width == 1:
            high = splat(0.0)
            for lane in range(LANES):
                high, error = exact_sum(high, work.high[at + lane])
                low += error
        scale = load(tile.scale, at)
        if column == 0:
            ones_high, ones_low = high, low
            high, low = high * scale, low * scale
        elif column < n_columns - 1:
            move = (load(tile.shift, at) - fetch(work.whitener, column, width)) * scale
            high, low = _add_product(high, multiply_add(move, ones_low, low), move, ones_high)
        put(work.output, column, width, high)
        put(work.output, half + column, width, low)
    put(work.output, n_columns, width, across(load(tile.counts, N_ROWS * LANES), width))


@kernel
def sum_gradients(
    columns: Columns,
    segments: Segments,
    models: Ints,
    wanted: Flags,
    solution: Solution,
    plan: Plan,
    tile: Tile,
    work: Workspace,
    rows: Ints,
    sums: Floats,
) -> None:
    """Write a row of sums for each wanted segment, for the segments' first target.

    `models` gives each segment's row in `solution`.
    """
    target = segments.first_target
    first_term = tile.n_columns - 1 - solution.estimates.shape[1]
    for index in range(plan_packs(segments, wanted, plan)):
        members = plan.members[index]
        pack = open_pack(segments, members, plan.width, tile)
        for lane in range(pack.width):
            rows[lane] = EMPTY if members[lane] == EMPTY else models[members[lane]]
        gather_rows(solution.whitener, rows, pack.width, work.whitener)
        gather_rows(solution.estimates, rows, pack.width, work.estimates)
        constant_low = _prepare(columns, target, pack.width, first_term, tile, work)
        for offset in range(0, pack.longest, pack.tile_rows):
            _add_tile(
                tile,
                load_tile(columns, target, pack, offset, False, True, tile),
                constant_low,
                work,
            )
        _write_sums(tile, pack.width, sums.shape[1] // 2, work)
        scatter_rows(work.output, pack.width, members, sums)


@kernel
def add_sums(sums: Floats, models: Ints, totals: Floats) -> None:
    """Add each segment's sums to its model's totals. A negative model is passed over."""
    half = sums.shape[1] // 2
    for segment in range(len(models)):
        if models[segment] >= 0:
            part, whole = sums[segment], totals[models[segment]]
            for at in range(0, half, LANES):
                high, error = exact_sum(load(whole, at), load(part, at))
                store(whole, at, high)
                store(whole, half + at, load(whole, half + at) + load(part, half + at) + error)


@inner
def _correct(
    whitener: Floats, n_columns: int, first_term: int, step: Floats, estimates: Floats
) -> None:
    """Add the inverse times `step` to the slopes and the constant, and derive the intercept."""
    last = n_columns - 1
    target_scale = whitener[n_columns + last]
    high, low = splat(whitener[last]), splat(0.0)
    for row in range(last - 1, first_term - 1, -1):
        correction = 0.0
        for column in range(row, last):
            correction += whitener[(WHITENER_SQUARE + row) * n_columns + column] * step[column]
        units = whitener[n_columns + row] / target_scale
        if row == 0:
            high, low = _add_product(
                high, low, splat(-units), splat(whitener[WHITENER_SQUARE * n_columns + last])
            )
            estimates[0] = lane_of(high + (low + correction * units), 0)
            whitener[WHITENER_SQUARE * n_columns + last] -= correction
        elif not math.isnan(estimates[row - first_term]):
            low -= correction * units * whitener[row]
            high, low = _add_product(
                high, low, splat(-whitener[row]), splat(estimates[row - first_term])
            )
            estimates[row - first_term] += correction * units


@inner
def _renew_errors(
    whitener: Floats,
    n_columns: int,
    first_term: int,
    rse: float,
    first_row: Floats,
    estimates: Floats,
    errors: Floats,
) -> None:
    """Compute the standard errors afresh, since the residuals may have been taken for zero."""
    last = n_columns - 1
    for column in range(last):
        first_row[column] = 0.0
    for row in range(last - 1, first_term - 1, -1):
        scale, length = whitener[n_columns + row], 0.0
        for column in range(row, last):
            entry = whitener[(WHITENER_SQUARE + row) * n_columns + column]
            first_row[column] -= entry * (whitener[row] * scale / whitener[n_columns])
            length += (entry if row else entry + first_row[column]) ** 2
        if not math.isnan(estimates[row - first_term]):
            errors[row - first_term] = (
                rse * math.sqrt(length) * (scale / whitener[n_columns + last])
            )


@kernel
def apply_corrections(
    totals: Floats, n_rows: Floats, n_columns: int, step: Floats, solution: Solution
) -> None:
    """Correct each model's estimates, and renew what depends on its residuals."""
    last, half = n_columns - 1, totals.shape[1] // 2
    first_term = last - solution.estimates.shape[1]
    for model in range(len(totals)):
        sums, whitener, summary = totals[model], solution.whitener[model], solution.summary[model]
        estimates = solution.estimates[model]
        target_scale = whitener[n_columns + last]
        gain, size = 0.0, 1.0
        for column in range(last):
            whitened = 0.0
            for row in range(column + 1):
                whitened += whitener[(WHITENER_SQUARE + row) * n_columns + column] * (
                    sums[row] + sums[half + row]
                )
            step[column] = whitened
            gain += whitened * whitened
            if column and not math.isnan(estimates[column - first_term]):
                size += abs(estimates[column - first_term]) * (
                    target_scale / whitener[n_columns + column]
                )
        squares = sums[last] + sums[half + last]
        contraction = 4 * ROUNDOFF * summary[CONDITION]
        rss = squares - gain
        was_lost = math.isnan(summary[RESIDUAL_NORM])
        before = 0.0 if was_lost else summary[RESIDUAL_NORM] * target_scale
        # Residuals that a huge row dwarfs can lie far below what would otherwise count as zero.
        floor = 1e-280 if was_lost else min(1e-50, 1e-6 * before**2) if before else 1e-50
        least = (_RECOVERED if was_lost else 16.0) * contraction * squares + floor
        residual = math.sqrt(rss) if rss > least and summary[N] > summary[RANK] else 0.0
        # More than rounding can explain means that the source gave other rows this time.
        change = math.sqrt(gain) + abs(residual - before)
        if not (sums[n_columns] == n_rows[model] and change <= (1e-9 + 16 * contraction) * size):
            summary[ERROR] = 0.0
            continue
        _correct(whitener, n_columns, first_term, step, estimates)
        if was_lost and not residual:
            continue
        _renew_errors(
            whitener,
            n_columns,
            first_term,
            residual / math.sqrt(summary[N] - summary[RANK]),
            step,
            estimates,
            solution.errors[model],
        )
        explained = summary[EXPLAINED_NORM] * target_scale
        summary[RESIDUAL_NORM] = residual / target_scale
        summary[R2] = explained**2 / (explained**2 + residual**2)
        summary[ERROR] *= contraction * (squares / rss if was_lost else 1.0)
