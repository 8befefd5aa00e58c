"""Sums of the errors of predictions, for each model that owns some of the rows."""

import math

import numpy as np

from fastols_kernels.compiler.jit import kernel
from fastols_kernels.layout import Floats, Ints

# Fields of a model's sums. All but the counts are weighted, and an error is predicted - observed.
N_SCORED, N_UNSCORED, WEIGHT, ERRORS, SIZES, SQUARES = range(6)
MEAN, SPREAD = 6, 7  # of the observed values, and their squares about it
_ORIGIN = 8
N_FIELDS = 9  # the sums of any other values follow


@kernel
def sum_errors(
    owners: Ints,
    observed: Floats,
    predicted: Floats,
    weights: Floats,
    frequency: bool,
    others: Floats,
    sums: Floats,
) -> None:
    """Sum the rows that have a weight and finite values. `sums` starts as zeros.

    Each row of `others` is summed as it is, with no weights. Frequency weights count rows.
    """
    for row in range(len(owners)):
        total, value, weight = sums[np.uint64(owners[row])], observed[row], weights[row]
        count = (weight if weight > 0 else 0.0) if frequency else 1.0
        if not (math.isfinite(value) and math.isfinite(predicted[row]) and weight > 0):
            total[N_UNSCORED] += count
            continue
        if total[WEIGHT] == 0:
            # Measuring from one of a model's own values leaves a constant target exactly zero.
            total[_ORIGIN] = value
        error = predicted[row] - value
        total[N_SCORED] += count
        total[WEIGHT] += weight
        total[ERRORS] += weight * error
        total[SIZES] += weight * abs(error)
        total[SQUARES] += weight * error * error
        total[MEAN] += weight * (value - total[_ORIGIN])
        for other in range(len(others)):
            total[N_FIELDS + other] += others[other, row]
    for total in sums:
        total[MEAN] = total[MEAN] / total[WEIGHT] if total[WEIGHT] else 0.0
    for row in range(len(owners)):
        total, value, weight = sums[np.uint64(owners[row])], observed[row], weights[row]
        if math.isfinite(value) and math.isfinite(predicted[row]) and weight > 0:
            total[SPREAD] += weight * (value - total[_ORIGIN] - total[MEAN]) ** 2
    for total in sums:
        total[MEAN] += total[_ORIGIN]
