"""Wald tests of linear hypotheses, for many models.

A hypothesis is some directions in a model's coordinates, and how far the estimates lie along
each. The directions are made orthonormal in order, so the later ones are tested given the
earlier, and nothing is squared that need not be.
"""

import math

from fastols_kernels.compiler.jit import inner, kernel
from fastols_kernels.layout import Floats

# Fields of a model's result.
SUM_OF_SQUARES, DF, STATISTIC = range(3)

_DEPENDENT = 1e-14
_SINGULAR = 1e-11


@inner
def _orthonormalise(directions: Floats, distances: Floats, row: int, slot: int) -> bool:
    """Move a direction to `slot`, at right angles to those before it, and tell if any is left."""
    size, largest = directions.shape[1], 0.0
    for column in range(size):
        largest = max(largest, abs(directions[row, column]))
    if largest == 0.0:
        return False
    for column in range(size):
        directions[slot, column] = directions[row, column] / largest
    distances[slot] = distances[row] / largest
    for _ in range(2):  # the second sweep removes the first's rounding
        for earlier in range(slot):
            overlap = 0.0
            for column in range(size):
                overlap += directions[slot, column] * directions[earlier, column]
            for column in range(size if overlap else 0):
                directions[slot, column] -= overlap * directions[earlier, column]
            distances[slot] -= overlap * distances[earlier]
    squares = 0.0
    for column in range(size):
        squares += directions[slot, column] ** 2
    length = math.sqrt(squares)
    for column in range(size):
        directions[slot, column] /= length
    distances[slot] /= length
    return not length <= _DEPENDENT


@inner
def _robust_statistic(
    directions: Floats, distances: Floats, first: int, stop: int, meat: Floats, work: Floats
) -> float:
    """Give u' (Q M Q')⁻¹ u by Cholesky, or NaN if the meat cannot support so many directions."""
    size, statistic = directions.shape[1], 0.0
    for row in range(first, stop):
        trace = 0.0
        for column in range(size):
            trace += meat[column * size + column]
            work[stop, column] = 0.0
        for column in range(size):
            if directions[row, column]:
                for other in range(size):
                    work[stop, other] += directions[row, column] * meat[column * size + other]
        for earlier in range(first, row + 1):
            entry = 0.0
            for column in range(size):
                entry += work[stop, column] * directions[earlier, column]
            for between in range(first, earlier):
                entry -= work[row, between] * work[earlier, between]
            if earlier < row:
                work[row, earlier] = entry / work[earlier, earlier]
                distances[row] -= work[row, earlier] * distances[earlier]
            elif entry > _SINGULAR * trace:
                work[row, row] = math.sqrt(entry)
            else:
                return math.nan
        distances[row] /= work[row, row]
        statistic += distances[row] ** 2
    return statistic


@kernel
def wald_tests(
    all_directions: Floats,
    all_distances: Floats,
    n_given: int,
    meats: Floats,
    work: Floats,
    results: Floats,
) -> None:
    """Test the directions after the first `n_given`, overwriting them. `meats` may be empty."""
    for model in range(len(results)):
        directions, distances = all_directions[model], all_distances[model]
        first, stop = 0, 0
        for row in range(len(directions)):
            stop += _orthonormalise(directions, distances, row, stop)
            if row < n_given:
                first = stop
        squares = 0.0
        for row in range(first, stop):
            squares += distances[row] ** 2
        results[model, SUM_OF_SQUARES], results[model, DF] = squares, stop - first
        if len(meats):
            squares = _robust_statistic(directions, distances, first, stop, meats[model], work)
        results[model, STATISTIC] = squares
