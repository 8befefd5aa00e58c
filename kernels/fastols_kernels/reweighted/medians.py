"""The median absolute residual: selected among rows at hand, or binned for rows that pass by."""

import math

from fastols_kernels.compiler.jit import inner
from fastols_kernels.inference.projection import split_weight
from fastols_kernels.layout import Floats
from fastols_kernels.linalg.packs import across
from fastols_kernels.reweighted.records import MEDIAN, N, Rows, Work, get
from fastols_kernels.simd.elementary import log
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Mask,
    Vector,
    any_lane,
    greatest,
    lane_of,
    least,
    load,
    maximum,
    minimum,
    splat,
    sqrt,
    store,
    where,
)

# Bins narrow toward the last median, by four to each halving of the distance.
_BINS_A_SIDE, _NEAREST, _PER_LOG = 256, 2.0**-54, 4 / math.log(2)
N_BINS = 2 * _BINS_A_SIDE
BIN_COUNT, BIN_NEGATED_LEAST, BIN_GREATEST = range(3)  # each takes N_BINS numbers


@inner
def select_median(rows: Rows, n_vectors: int, frequency: bool, wanted: Mask, work: Work) -> Vector:
    """Give the exact median of the sizes, by narrowing a bracket that starts at the last median.

    Each round counts the sizes up to a pivot, and finds its neighbours on both sides. Unlike
    Hoare's selection it moves no value, so each lane can hold another model.
    """
    half, pivot, median = 0.5 * get(work.record, N), get(work.record, MEDIAN), splat(0.0)
    low, high, n_under, n_up_to = splat(0.0), splat(1e308), splat(0.0), 2.0 * half
    n_rounds = 0
    while any_lane(wanted):
        count, below, above = splat(0.0), splat(0.0), splat(math.inf)
        for at in range(0, n_vectors * LANES, LANES):
            size = load(rows.sizes, at)  # which is 0 in a row that is not used
            n_rows, _ = split_weight(load(rows.tile.staging, at), frequency)
            is_within = size <= pivot
            count += where(is_within, n_rows, 0.0)
            below = maximum(where(is_within, size, 0.0), below)
            above = minimum(where(is_within, math.inf, size), above)
        count = across(count, work.width)
        if work.width == 1:
            below, above = greatest(below), least(above)
        is_over = count > half
        low, n_under = where(is_over, low, above), where(is_over, n_under, count)
        high, n_up_to = where(is_over, below, high), where(is_over, count, n_up_to)
        is_found = wanted & ((abs(count - half) < 1.0) | ~(low < high))
        nearest = where(count == half, 0.5 * below + 0.5 * above, where(is_over, below, above))
        median, wanted = where(is_found, nearest, median), wanted & ~is_found
        n_rounds += 1
        if n_rounds > 5 and n_rounds % 2:  # bisect the logarithm, which no spread of sizes slows
            pivot = sqrt(maximum(low, high * 1e-20)) * sqrt(high)
        else:
            pivot = low + (high - low) * ((half - n_under) / (n_up_to - n_under))
            pivot = where(high < 1e308, pivot, low * ((half + 1.0) / (n_under + 1.0)))
        pivot = where((pivot < high) & (pivot > low), pivot, low)
    return median


@inner
def add_to_bins(rows: Rows, n_vectors: int, frequency: bool, work: Work, bins: Floats) -> None:
    """Add a narrow pack's sizes to its bins."""
    centre = maximum(get(work.record, MEDIAN), 1e-300)
    for at in range(0, n_vectors * LANES, LANES):
        sizes = load(rows.sizes, at)
        counts, _ = split_weight(load(rows.tile.staging, at), frequency)
        distance = minimum(maximum(abs(sizes - centre) / centre, _NEAREST), 1e30)
        level = minimum(log(distance * (2.0 / _NEAREST)) * _PER_LOG, _BINS_A_SIDE - 0.5)
        store(work.spare, 0, where(sizes > centre, level, -level) + _BINS_A_SIDE)
        for lane in range(LANES):
            count = lane_of(counts, lane)
            if count > 0.0:
                index, size = int(work.spare[lane]), rows.sizes[at + lane]
                bins[BIN_COUNT * N_BINS + index] += count
                least_at, most_at = (
                    BIN_NEGATED_LEAST * N_BINS + index,
                    BIN_GREATEST * N_BINS + index,
                )
                bins[least_at], bins[most_at] = max(bins[least_at], -size), max(bins[most_at], size)
