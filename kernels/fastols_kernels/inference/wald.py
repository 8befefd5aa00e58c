"""Wald tests of linear hypotheses, for many models.

A hypothesis is some directions in a model's coordinates, and how far the estimates lie along
each. The directions are made orthonormal in order, so the later ones are tested given the
earlier, and nothing is squared that need not be.
"""

import math

from fastols_kernels.compiler.jit import inner, kernel
from fastols_kernels.inference.projection import ROUNDING_FLOOR, ROUNDING_SHARE
from fastols_kernels.layout import Floats

# Fields of a model's result.
SUM_OF_SQUARES, DF, STATISTIC = range(3)

_DEPENDENT = 1e-14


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
    directions: Floats,
    distances: Floats,
    first: int,
    stop: int,
    meat: Floats,
    rounding: Floats,
    images: Floats,
) -> float:
    """Give Wald's statistic for the directions from `first` on, given those before.

    The directions are made uncorrelated under the meat M, in order, as in Fox and Weisberg's type
    II tests. The statistic is then the sum of distance² / variance. It is NaN if some variance
    is no more than the meat's rounding. `images` is scratch for each direction times M.
    """
    size, statistic = directions.shape[1], 0.0
    for row in range(stop):
        direction, image = directions[row], images[row]
        for earlier in range(row):
            overlap = 0.0
            for column in range(size):
                overlap += direction[column] * images[earlier, column]
            for column in range(size):
                direction[column] -= overlap * directions[earlier, column]
            distances[row] -= overlap * distances[earlier]
        for column in range(size):
            image[column] = 0.0
        variance, least = 0.0, 0.0
        for column in range(size):
            for other in range(size if direction[column] else 0):
                image[other] += direction[column] * meat[column * size + other]
        for column in range(size):
            variance += direction[column] * image[column]
            least += direction[column] ** 2 * (
                rounding[ROUNDING_SHARE] * meat[column * size + column] + rounding[ROUNDING_FLOOR]
            )
        if not variance > least:
            return math.nan
        scale = 1 / math.sqrt(variance)
        for column in range(size):
            direction[column] *= scale
            image[column] *= scale
        distances[row] *= scale
        if row >= first:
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
    """Test the directions after the first `n_given`, overwriting them.

    Each meat is followed by its rounding. Under the classical covariance there are no meats.
    """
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
            meat = meats[model]
            rounding = meat[directions.shape[1] ** 2 :]
            squares = _robust_statistic(directions, distances, first, stop, meat, rounding, work)
        results[model, STATISTIC] = squares
