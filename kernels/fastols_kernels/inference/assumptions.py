"""The sums behind the tests of a model's assumptions, gathered in row order.

Each test regresses the residuals, or their squares, on the coordinates and a few *extra*
columns. The coordinates are orthonormal, so it is enough to sum each extra column's products
with the extras and with the coordinates. A row of `products` holds those, extra by extra.
"""

from fastols_kernels.compiler.jit import kernel
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import load, multiply_add, store

# Rows of `values`, which `row_results` wrote.
COUNT_ROW, NORMALISED_ROW, ROOT_ROW, FITTED_ROW = range(4)
STUDENT_ROW, RELATIVE_LEVERAGE_ROW, COOKS_ROW, COORDINATE_ROWS = range(4, 8)

# The extra columns. The residual's lags follow.
ONE, RESIDUAL, SQUARE, FITTED_2, FITTED_3, LAGS = range(6)

# Fields of a model's record. The latest residuals follow, the newest first.
CENTRE, SPREAD, ROOT_SCALE = range(3)  # given: they bring fitted values and weights near 1
N_SEEN, STEPS, N_OUTLIERS, N_HIGH_LEVERAGE, MOST_STUDENT, MOST_COOKS, LATEST = range(3, 10)

OUTLIER = 3.0
# Twice the mean. The hair above it keeps rounding from flagging rows of a balanced design.
HIGH_LEVERAGE = 2.0 + 1e-9


@kernel
def add_assumption_sums(
    values: Floats,
    bounds: Ints,
    models: Ints,
    n_lags: int,
    vector: Floats,
    records: Floats,
    products: Floats,
) -> None:
    """Add each segment's rows to its model's sums. A negative model is passed over."""
    n_extras, n_coordinates = LAGS + n_lags, len(values) - COORDINATE_ROWS
    row_size = products.shape[1] // n_extras
    for segment in range(len(models)):
        if models[segment] < 0:
            continue
        record, sums = records[models[segment]], products[models[segment]]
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
            if record[N_SEEN]:
                record[STEPS] += (residual - record[LATEST]) ** 2
            record[N_SEEN] += count
            fitted = (values[FITTED_ROW, row] - record[CENTRE]) / record[SPREAD]
            root = values[ROOT_ROW, row] * record[ROOT_SCALE]
            vector[ONE], vector[RESIDUAL], vector[SQUARE] = 1.0, residual, residual * residual
            vector[FITTED_2], vector[FITTED_3] = root * fitted**2, root * fitted**3
            for column in range(n_coordinates):
                vector[n_extras + column] = values[COORDINATE_ROWS + column, row]
            # Once copies of one row fill the lags, the rest of its copies are alike.
            n_steps = int(min(count, n_lags + 1))
            for step in range(n_steps):
                for lag in range(n_lags - 1, -1, -1):
                    vector[LAGS + lag] = record[LATEST + lag]
                    record[LATEST + lag] = record[LATEST + lag - 1] if lag else residual
                times = 1.0 if step + 1 < n_steps else count - step
                for extra in range(n_extras):
                    multiple = times * vector[extra]
                    for part in range(row_size // LANES):
                        at = extra * row_size + part * LANES
                        store(
                            sums,
                            at,
                            multiply_add(multiple, load(vector, part * LANES), load(sums, at)),
                        )
