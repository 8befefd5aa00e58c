"""The sums behind the tests of a model's assumptions, gathered in row order.

Each test regresses the residuals, or their squares, on the coordinates and a few *extra*
columns. The coordinates are orthonormal, so it is enough to sum each extra column's products
with the extras and with the coordinates. A model's `products` holds those, extra by extra.

The tests of serial correlation work on periods. A period's row is the sum of its rows over the
root of their count, which has the variance of one row if the errors are independent.
"""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.simd.memory import address_of_table, load_some_at
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    first_lanes,
    greatest,
    lane_of,
    load,
    maximum,
    multiply_add,
    registers,
    splat,
    store,
    total,
    totals,
    where,
)

# Rows of `values`, which `row_results` wrote.
COUNT_ROW, NORMALISED_ROW, ROOT_ROW, FITTED_ROW = range(4)
STUDENT_ROW, RELATIVE_LEVERAGE_ROW, COOKS_ROW, COORDINATE_ROWS = range(4, 8)

# The extra columns. The coordinates follow.
ONE, RESIDUAL, SQUARE, FITTED_2, FITTED_3, N_EXTRAS = range(6)

# Fields of a model's record.
CENTRE, SPREAD, ROOT_SCALE = range(3)  # given: they bring fitted values and weights near 1
N_OUTLIERS, N_HIGH_LEVERAGE, MOST_STUDENT, MOST_COOKS = range(3, 7)
N_PERIODS, PERIOD_SQUARES, STEP_SQUARES = range(7, 10)
LAG_SQUARES, LAG_RANK = 10, 11  # what the lags explain beyond the model, and their rank
N_FIELDS = 12

OUTLIER = 3.0
# Twice the mean. The hair above it keeps rounding from flagging rows of a balanced design.
HIGH_LEVERAGE = 2.0 + 1e-9
NOTHING_LEFT = 1e-9  # of a column's sum of squares
_BLOCK = 200  # rows whose columns are gathered in the cache; a multiple of every vector's width


class Sums(NamedTuple):
    """A row for each model."""

    records: Floats
    products: Floats
    lag_products: Floats  # for each lag, of the lagged residual with the extras and coordinates
    recent: Floats  # the latest periods' residuals, the newest first
    pending: Floats  # the sum of the latest period's rows
    latest_periods: Ints


def scratch_size(row_size: int, n_lags: int) -> int:
    """Count the scratch of a block: its columns, its counts, and then its multipliers."""
    return _BLOCK * (row_size + 1 + max(n_lags, N_EXTRAS))


@inner
def _add_products(
    work: Floats, n_multipliers: int, n_rows: int, row_size: int, out: Floats
) -> None:
    """Add a row to `out` for each multiplier: its products with the block's columns."""
    for index in range(n_multipliers):
        multiplier = (row_size + 1 + index) * _BLOCK
        for part in range(0, row_size, LANES):
            sums = registers()
            for row in range(0, n_rows, LANES):
                is_row, multiple = first_lanes(n_rows - row), load(work, multiplier + row)
                for column in range(LANES):
                    other = load(work, (part + column) * _BLOCK + row)
                    sums[column] = where(
                        is_row, multiply_add(multiple, other, sums[column]), sums[column]
                    )
            at = index * row_size + part
            store(out, at, load(out, at) + totals(sums, 0))


@inline
def _gather_rows(
    values: Floats, first: int, n_rows: int, record: Floats, row_size: int, work: Floats
) -> None:
    """Fill a block, in which a dropped row is all zeros, and note its unusual rows."""
    start, step = address_of_table(values) + 8 * first, 8 * values.shape[1]
    n_outliers = n_high_leverage = splat(0.0)
    most_student, most_cooks = splat(record[MOST_STUDENT]), splat(record[MOST_COOKS])
    for row in range(0, n_rows, LANES):
        at = start + 8 * row
        count = maximum(load_some_at(at + COUNT_ROW * step, first_lanes(n_rows - row)), 0.0)
        used = count > 0.0
        student = abs(load_some_at(at + STUDENT_ROW * step, used))
        leverage = load_some_at(at + RELATIVE_LEVERAGE_ROW * step, used)
        cooks = load_some_at(at + COOKS_ROW * step, used)
        n_outliers += where(student > OUTLIER, count, 0.0)
        n_high_leverage += where(leverage > HIGH_LEVERAGE, count, 0.0)
        most_student = where(used & (student > most_student), student, most_student)
        most_cooks = where(used & (cooks > most_cooks), cooks, most_cooks)
        residual = load_some_at(at + NORMALISED_ROW * step, used)
        fitted = (load_some_at(at + FITTED_ROW * step, used) - record[CENTRE]) / record[SPREAD]
        square = load_some_at(at + ROOT_ROW * step, used) * record[ROOT_SCALE] * fitted * fitted
        extras = registers()
        extras[ONE], extras[RESIDUAL], extras[SQUARE] = splat(1.0), residual, residual * residual
        extras[FITTED_2], extras[FITTED_3] = square, square * fitted
        store(work, row_size * _BLOCK + row, count)
        for extra in range(N_EXTRAS):
            value = where(used, extras[extra], 0.0)
            store(work, extra * _BLOCK + row, value)
            store(work, (row_size + 1 + extra) * _BLOCK + row, count * value)
        for column in range(len(values) - COORDINATE_ROWS):
            coordinate = load_some_at(at + (COORDINATE_ROWS + column) * step, used)
            store(work, (N_EXTRAS + column) * _BLOCK + row, coordinate)
    record[N_OUTLIERS] += lane_of(total(n_outliers), 0)
    record[N_HIGH_LEVERAGE] += lane_of(total(n_high_leverage), 0)
    record[MOST_STUDENT] = lane_of(greatest(most_student), 0)
    record[MOST_COOKS] = lane_of(greatest(most_cooks), 0)


@inner
def _sum_periods(
    periods: Ints, n_rows: int, is_last: bool, model: int, sums: Sums, work: Floats
) -> int:
    """Replace a block's rows by the periods that they end, and count those."""
    pending, row_size, n_ended = sums.pending[model], sums.pending.shape[1], 0
    for row in range(n_rows + is_last):
        count = work[row_size * _BLOCK + row] if row < n_rows else 0.0
        if count == 0 and row < n_rows:
            continue
        ends = pending[ONE] > 0 and (row == n_rows or periods[row] != sums.latest_periods[model])
        scale = 1 / math.sqrt(pending[ONE])
        for column in range(row_size):
            added = count * work[column * _BLOCK + row] if count else 0.0
            if ends:
                work[column * _BLOCK + n_ended], pending[column] = scale * pending[column], 0.0
            pending[column] += added
        if ends:
            work[row_size * _BLOCK + n_ended], n_ended = 1.0, n_ended + 1
        if count:
            sums.latest_periods[model] = periods[row]
    return n_ended


@inline
def _add_periods(n_rows: int, model: int, sums: Sums, work: Floats) -> None:
    """Add a block of periods, each of which stands for as many in a row as its count says."""
    record, recent, row_size = sums.records[model], sums.recent[model], sums.pending.shape[1]
    residuals, counts = RESIDUAL * _BLOCK, row_size * _BLOCK
    n_periods, latest, steps, squares = record[N_PERIODS], recent[0], 0.0, 0.0
    for row in range(n_rows):
        count, residual = work[counts + row], work[residuals + row]
        if count > 0:
            steps += (n_periods > 0) * (residual - latest) ** 2
            latest, n_periods = residual, n_periods + count
            squares += count * latest**2
    record[N_PERIODS] = n_periods
    record[STEP_SQUARES] += steps
    record[PERIOD_SQUARES] += squares
    n_lags = int(min(len(recent), n_periods))
    for row in range(n_rows):
        count, residual = work[counts + row], work[residuals + row]
        # Of the copies, the first `lag + 1` look back at earlier periods; the rest, at each other.
        n_copies = int(min(count, n_lags))
        for lag in range(n_lags - 1, -1, -1):
            earlier = max(count - lag - 1, 0.0) * residual + (count > 0) * recent[lag]
            for back in range(1, min(n_copies, lag + 1)):
                earlier += recent[lag - back]
            work[counts + (1 + lag) * _BLOCK + row] = earlier
            recent[lag] = recent[lag - n_copies] if lag >= n_copies else residual
    _add_products(work, n_lags, n_rows, row_size, sums.lag_products[model])


@kernel
def add_assumption_sums(
    values: Floats, bounds: Ints, models: Ints, periods: Ints, work: Floats, sums: Sums
) -> None:
    """Add each segment's rows to its model's sums. A negative model is passed over.

    Consecutive rows with one entry in `periods` are one period; if it is empty, each row is one.
    A segment with no rows ends its model's last period.
    """
    row_size = sums.pending.shape[1]
    for segment in range(len(models)):
        model, start, stop = models[segment], bounds[segment], bounds[segment + 1]
        for first in range(start, max(stop, start + 1) if model >= 0 else start, _BLOCK):
            n_rows = min(stop - first, _BLOCK)
            if n_rows:
                _gather_rows(values, first, n_rows, sums.records[model], row_size, work)
                _add_products(work, N_EXTRAS, n_rows, row_size, sums.products[model])
            if len(periods) or not n_rows:
                n_rows = _sum_periods(periods[first:], n_rows, not n_rows, model, sums, work)
            if n_rows:
                _add_periods(n_rows, model, sums, work)


@inner
def _lag_gram(size: int, model: int, sums: Sums, gram: Floats) -> None:
    """Write the lags' cross-products, less what the model explains, in an upper triangle.

    A last column has their products with the residual.
    """
    recent, products, row_size = sums.recent[model], sums.lag_products[model], sums.pending.shape[1]
    n_lags = len(recent)
    for gap in range(n_lags):
        # Two lags' product is the autocovariance at their gap, less the terms past the end.
        product = sums.records[model, PERIOD_SQUARES]
        if gap:
            product = products[(gap - 1) * row_size + RESIDUAL]
        for lag in range(n_lags - gap):
            product -= recent[lag] * recent[lag + gap]
            explained = 0.0
            for at in range(lag * row_size + N_EXTRAS, lag * row_size + N_EXTRAS + size):
                explained += products[at] * products[at + gap * row_size]
            gram[lag, lag + gap] = product - explained
        gram[gap, n_lags] = products[gap * row_size + RESIDUAL]


@kernel
def regress_on_lags(size: int, first: int, stop: int, sums: Sums, gram: Floats) -> None:
    """Find what the lags explain of the residuals of some models' ended series, by Cholesky."""
    n_lags = sums.recent.shape[1]
    for model in range(first, stop):
        record = sums.records[model]
        if record[N_PERIODS] <= n_lags:
            continue
        _lag_gram(size, model, sums, gram)
        for lag in range(n_lags):
            pivot = gram[lag, lag]
            if not pivot > NOTHING_LEFT * record[PERIOD_SQUARES]:
                continue
            record[LAG_SQUARES] += gram[lag, n_lags] ** 2 / pivot
            record[LAG_RANK] += 1
            for later in range(lag + 1, n_lags):
                multiple = gram[lag, later] / pivot
                for column in range(later, n_lags + 1):
                    gram[later, column] -= multiple * gram[lag, column]
