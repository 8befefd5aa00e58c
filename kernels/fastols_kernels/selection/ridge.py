"""Ridge regression of one unit factor, by Householder QR of the ridges stacked on its rows.

The ridges already form a triangle, so each reflection takes one of them as its pivot, and Q is not
kept. That is a third of the active-set method's work, or much less with more columns than rows.
"""

import math

from fastols_kernels.compiler.jit import inner
from fastols_kernels.layout import Floats
from fastols_kernels.selection.active_set import (
    CANCELLED_UNSIGNED,
    ActiveSet,
    add_run,
    clear,
    height_of,
    product,
)


@inner
def solve_ridge(unit_factor: Floats, work: ActiveSet) -> tuple[int, float]:
    """Give every column that varies a slot and an estimate. Give their count, and the RSS.

    The RSS is NaN if a column is so nearly spanned that it needs the active-set method.
    """
    q, r, pitch, count = work.q, work.r, work.pitch, 0
    for column in range(work.size + 1):
        if column == work.size or work.weights[column] < math.inf:
            clear(q, count * pitch, pitch)
            add_run(1.0, unit_factor, column * pitch, q, count * pitch, pitch)
            work.columns[count] = column
            count += column < work.size
    for slot in range(count):
        at, row = slot * pitch, slot * work.stride
        ridge, height = work.ridges[work.columns[slot]], height_of(work, work.columns[slot])
        squares = product(q, at, q, at, height) + ridge * ridge
        if not squares > CANCELLED_UNSIGNED:
            return 0, math.nan
        # Each row of R is divided by its pivot.
        reciprocal, share = 1 / squares, 1 / (1 + ridge / math.sqrt(squares))
        for later in range(slot + 1, count + 1):
            entry = r[row + later] = product(q, at, q, later * pitch, height) * reciprocal
            add_run(-entry * share, q, at, q, later * pitch, height)
    clear(work.residual, 0, pitch)
    add_run(1.0, unit_factor, work.size * pitch, work.residual, 0, pitch)
    for slot in range(count - 1, -1, -1):
        row, column = slot * work.stride, work.columns[slot]
        estimate = r[row + count]
        for later in range(slot + 1, count):
            estimate -= r[row + later] * work.estimates[later]
        work.estimates[slot] = estimate
        add_run(-estimate, unit_factor, column * pitch, work.residual, 0, height_of(work, column))
    return count, product(work.residual, 0, work.residual, 0, pitch)
