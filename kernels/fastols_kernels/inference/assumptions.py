"""The sums behind the tests of a model's assumptions, gathered in row order.

Each test regresses the residuals, or their squares, on the coordinates and a few *extra*
columns. The coordinates are orthonormal, so it is enough to sum each extra column's products
with the extras and with the coordinates. A model's `products` holds those, extra by extra.

The tests of serial correlation work on periods. A period's row is the sum of its rows over the
root of their count, which has the variance of one row if the errors are independent.
"""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inner, kernel
from fastols_kernels.inference.scores import add_multiple, add_outer, clear
from fastols_kernels.layout import Floats, Ints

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


class Sums(NamedTuple):
    """A row for each model."""

    records: Floats
    products: Floats
    lag_products: Floats  # for each lag, of the lagged residual with the extras and coordinates
    recent: Floats  # the latest periods' residuals, the newest first
    pending: Floats  # the sum of the latest period's rows
    latest_periods: Ints


@inner
def _add_period(vector: Floats, scale: float, count: float, model: int, sums: Sums) -> None:
    """Add `count` periods in a row whose values are `scale` times `vector`."""
    record, recent, products = sums.records[model], sums.recent[model], sums.lag_products[model]
    residual, n_lags, row_size = scale * vector[RESIDUAL], len(recent), sums.pending.shape[1]
    if record[N_PERIODS]:
        record[STEP_SQUARES] += (residual - recent[0]) ** 2
    record[N_PERIODS] += count
    record[PERIOD_SQUARES] += count * residual**2
    n_copies = int(min(count, n_lags))
    # Of the copies, the first `lag + 1` look back at earlier periods, and the rest at each other.
    for lag in range(int(min(n_lags, record[N_PERIODS])) - 1, -1, -1):
        lagged = max(count - lag - 1, 0.0) * residual
        for back in range(min(n_copies, lag + 1)):
            lagged += recent[lag - back]
        add_multiple(scale * lagged, vector, row_size, products, lag * row_size)
        recent[lag] = recent[lag - n_copies] if lag >= n_copies else residual


@inner
def _end_period(model: int, sums: Sums) -> None:
    pending = sums.pending[model]
    if pending[ONE] > 0:
        _add_period(pending, 1 / math.sqrt(pending[ONE]), 1.0, model, sums)
        clear(pending, len(pending))


@kernel
def add_assumption_sums(
    values: Floats, bounds: Ints, models: Ints, periods: Ints, vector: Floats, sums: Sums
) -> None:
    """Add each segment's rows to its model's sums. A negative model is passed over.

    Consecutive rows with one entry in `periods` are one period; if it is empty, each row is one.
    """
    row_size = sums.pending.shape[1]
    for segment in range(len(models)):
        model = models[segment]
        if model < 0:
            continue
        record = sums.records[model]
        for row in range(bounds[segment], bounds[segment + 1]):
            count, residual = values[COUNT_ROW, row], values[NORMALISED_ROW, row]
            if not count > 0:
                continue
            student = abs(values[STUDENT_ROW, row])
            record[N_OUTLIERS] += count * (student > OUTLIER)
            record[N_HIGH_LEVERAGE] += count * (values[RELATIVE_LEVERAGE_ROW, row] > HIGH_LEVERAGE)
            if student > record[MOST_STUDENT]:
                record[MOST_STUDENT] = student
            if values[COOKS_ROW, row] > record[MOST_COOKS]:
                record[MOST_COOKS] = values[COOKS_ROW, row]
            fitted = (values[FITTED_ROW, row] - record[CENTRE]) / record[SPREAD]
            root = values[ROOT_ROW, row] * record[ROOT_SCALE]
            vector[ONE], vector[RESIDUAL], vector[SQUARE] = 1.0, residual, residual * residual
            vector[FITTED_2], vector[FITTED_3] = root * fitted**2, root * fitted**3
            for column in range(len(values) - COORDINATE_ROWS):
                vector[N_EXTRAS + column] = values[COORDINATE_ROWS + column, row]
            add_outer(count, vector, N_EXTRAS, row_size, sums.products[model])
            if not len(periods):
                _add_period(vector, 1.0, count, model, sums)
                continue
            if periods[row] != sums.latest_periods[model]:
                _end_period(model, sums)
                sums.latest_periods[model] = periods[row]
            add_multiple(count, vector, row_size, sums.pending[model], 0)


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
    """End some models' series, and find what the lags explain of their residuals, by Cholesky."""
    n_lags = sums.recent.shape[1]
    for model in range(first, stop):
        _end_period(model, sums)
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
