"""Copies a model's columns out of the data, for methods that need the rows themselves."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastols.data.columns.rows import Rows
from fastols.data.grouping.chunks import Part
from fastols.engine import workers
from fastols.engine.buffers import empty
from fastols.fitting.job import Job
from fastols_kernels.layout import DIVISOR, KIND, SIZE, Columns, Floats
from fastols_kernels.linalg import reading
from fastols_kernels.simd.memory import ONES, SIGNED, UNSIGNED

_SAMPLE_ROWS = 255


class Origin(NamedTuple):
    """What is subtracted from the weights, predictors and targets as they are copied."""

    shifts: Floats
    is_rounded: Floats  # 1 for a column of times, which are divided into seconds; else 0


def copy_columns(columns: Columns, shifts: Floats, out: Floats, first: int = 0) -> Floats:
    """Copy each shifted column to its row of `out`, and give the sum of its magnitudes."""
    sizes = np.zeros(len(shifts))
    at = int(len(shifts) > 0 and columns.layout[0, KIND] == ONES)
    if at:  # the weights of an unweighted fit lie nowhere in memory
        out[0, first : first + columns.n_rows] = 1 - shifts[0]
        sizes[0] = abs(1 - shifts[0]) * columns.n_rows
    stored, block = Columns(columns.layout[at:], columns.n_rows), np.empty(reading.BLOCK_ROWS)
    reading.copy_columns(stored, shifts[at:], block, out[at:], first, sizes[at:])
    return sizes


def choose_origin(job: Job, rows: Rows) -> Origin:
    """Shift each predictor of 64-bit integers or times by a typical value, to keep its digits."""
    numbers = job.numbers(rows.take(slice(0, min(rows.n_rows, _SAMPLE_ROWS))))
    layout, n_rows = numbers.columns
    shifts, kinds = np.zeros(len(layout)), layout[:, KIND]
    is_long = ((kinds == SIGNED) | (kinds == UNSIGNED)) & (layout[:, SIZE] == 8)
    is_long[0] = is_long[job.design.n_columns - 1 :] = False
    if n_rows and (n_long := np.count_nonzero(is_long)):
        sample = np.empty((n_long, n_rows))
        copy_columns(Columns(layout[is_long], n_rows), shifts[is_long], sample)
        middles = np.maximum(np.count_nonzero(~np.isnan(sample), axis=1) - 1, 0) // 2
        shifts[is_long] = np.floor(np.nan_to_num(np.sort(sample)[range(len(sample)), middles]))
    return Origin(shifts, (layout[:, DIVISOR] != 1).astype(np.float64))


def gather(
    parts: Sequence[Part], shifts: Floats, wanted: slice, threads: int
) -> tuple[Floats, bool]:
    """Give a row for each wanted column of consecutive parts, and tell whether all are finite."""
    first, shifts = parts[0].first_row if parts else 0, shifts[wanted].copy()
    out = empty(len(shifts), parts[-1].span.stop - first if parts else 0)

    def copy(part: Part) -> Floats:
        numbers = part.numbers()
        columns = Columns(numbers.columns.layout[wanted], numbers.columns.n_rows)
        return copy_columns(columns, shifts, out, part.first_row - first)

    return out, bool(np.isfinite(workers.run(copy, parts, threads)).all())
