"""Powell's (1991) kernel sandwich, as in Koenker (2005), Quantile Regression, section 3.4.2.

    V = q (1 - q) H⁻¹ J H⁻¹,   J = Σ x x',   H = Σ φ(u / h) / h x x'

The bandwidth h is a caller's factor times the lesser of the residuals' standard deviation and their
interquartile range over 1.34. Variance weights multiply x and u; frequency weights repeat rows.
"""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.inference.projection import split_weight
from fastols_kernels.layout import Columns, Floats
from fastols_kernels.linalg.reading import BLOCK_ROWS
from fastols_kernels.quantile.basis import clear_basis, enter
from fastols_kernels.quantile.frames import Model, weight_scale
from fastols_kernels.quantile.models import Planes, Problems, open_model, unit_of
from fastols_kernels.quantile.rows import add_pulls, append_rows, residuals_at
from fastols_kernels.quantile.screening import Workspace, total_loss
from fastols_kernels.quantile.selecting import Pairs, append_pairs, select_weighted
from fastols_kernels.simd.elementary import exp
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Vector,
    first_lanes,
    lane_of,
    load,
    maximum,
    multiply_add,
    splat,
    store,
    total,
    where,
)

_NORMAL_IQR = 1.34


class Sandwiches(NamedTuple):
    """What the errors need and give, with a row for each model."""

    bandwidth_factors: Floats
    frequency: bool
    covariances: Floats  # in the planes' units, for the ones and each predictor
    losses: Floats  # as found now, by which the caller can tell that the rows have not changed


class Squares(NamedTuple):
    """Scratch, with rows as long as a basis's."""

    bread: Floats  # H, and then the map from coordinates to estimates times its inverse
    meat: Floats  # J
    carry: int  # the row of either square that takes its rounding, which is of no account here


@inline
def _weighted_residuals(
    work: Workspace, at: int, rank: int, frequency: bool
) -> tuple[Vector, Vector, Vector]:
    """Give a vector of the block's u, with how many rows each stands for, and its multiplier."""
    residual, _ = residuals_at(work.block, at, rank, work.estimates.high)
    count, multiplier = split_weight(load(work.block.weights, at), frequency)
    if frequency:
        count /= weight_scale(work.frame, rank)
    return residual * multiplier, count, multiplier


@inner
def _order_statistic(sample: Pairs, count: int, place: float, work: Workspace) -> float:
    pairs = work.search.pairs
    for at in range(0, count, LANES):
        store(pairs.keys, at, load(sample.keys, at))
        store(pairs.weights, at, load(sample.weights, at))
    return select_weighted(pairs, work.search.spare, count, place + 1.0)


@inner
def _sample_quantile(sample: Pairs, count: int, place: float, work: Workspace) -> float:
    """Interpolate between order statistics: type 7 of Hyndman and Fan (1996)."""
    whole = place // 1.0
    lower = _order_statistic(sample, count, whole, work)
    if place == whole:
        return lower
    return lower + (place - whole) * (_order_statistic(sample, count, whole + 1.0, work) - lower)


@inner
def _spread(columns: Columns, model: Model, work: Workspace, frequency: bool) -> float:
    """Give the lesser of the two estimates of the spread of u."""
    sample = Pairs(work.search.rates, work.search.crossings)
    count, counts, sums = 0, splat(0.0), splat(0.0)
    for first in range(model.start, model.stop, BLOCK_ROWS):
        size = min(BLOCK_ROWS, model.stop - first)
        for at in range(
            0, append_rows(columns, model, work.frame, first, size, work.block, 0), LANES
        ):
            residual, repeats, _ = _weighted_residuals(work, at, model.rank, frequency)
            counts, sums = counts + repeats, multiply_add(residual, repeats, sums)
            count = append_pairs(sample, count, residual, repeats, repeats > 0.0)
    n = lane_of(total(counts), 0)
    mean = lane_of(total(sums), 0) / n
    upper = _sample_quantile(sample, count, 0.75 * (n - 1.0), work)
    robust = (upper - _sample_quantile(sample, count, 0.25 * (n - 1.0), work)) / _NORMAL_IQR
    squares = splat(0.0)
    for at in range(0, count, LANES):
        deviation = (load(sample.keys, at) - mean) / robust
        square = deviation * deviation * load(sample.weights, at)
        squares += where(first_lanes(count - at), square, 0.0)
    return robust * min(1.0, math.sqrt(lane_of(total(squares), 0) / (n - 1.0))) if robust else 0.0


@inner
def _add_products(
    n_rows: int, rank: int, work: Workspace, multipliers: Floats, square: Floats, carry: int
) -> None:
    """Add the block's z z', each times its multiplier."""
    block = work.block
    for row in range(rank):
        for at in range(0, n_rows, LANES):
            coordinate = load(block.coordinates, at * rank + row * LANES)
            store(block.pulls, at, coordinate * load(multipliers, at))
        add_pulls(block, n_rows, rank, square, row * work.basis.stride, carry)


@inner
def _sum_squares(
    columns: Columns,
    model: Model,
    work: Workspace,
    frequency: bool,
    bandwidth: float,
    squares: Squares,
) -> None:
    """Sum J, and H times the bandwidth."""
    block, rank = work.block, model.rank
    for at in range(0, squares.carry + work.basis.stride, LANES):
        store(squares.bread, at, 0.0)
        store(squares.meat, at, 0.0)
    for first in range(model.start, model.stop, BLOCK_ROWS):
        size = min(BLOCK_ROWS, model.stop - first)
        size = append_rows(columns, model, work.frame, first, size, block, 0)
        for at in range(0, size, LANES):
            residual, repeats, multiplier = _weighted_residuals(work, at, rank, frequency)
            distance, weight = residual / bandwidth, repeats * multiplier * multiplier
            density = exp(maximum(-0.5 * distance * distance, -700.0)) / math.sqrt(2.0 * math.pi)
            store(block.weights, at, weight)
            store(block.residuals, at, where(density > 1e-100, weight * density, 0.0))
        _add_products(size, rank, work, block.weights, squares.meat, squares.carry)
        _add_products(size, rank, work, block.residuals, squares.bread, squares.carry)


@inner
def _divide_whitener(rank: int, work: Workspace, bread: Floats, factor: float) -> None:
    """Replace H by the whitener times its inverse, times a factor."""
    basis, frame, stride = work.basis, work.frame, work.basis.stride
    clear_basis(basis, rank)
    for row in range(rank):
        enter(basis, rank, bread, row * stride, 1, row)
    for place in range(rank):
        for position in range(rank):
            entry = 0.0
            for row in range(place, rank):
                edge = basis.inverse[row * stride + position]
                entry += frame.whitener[place * frame.stride + row] * edge
            bread[place * stride + basis.rows[position]] = entry * factor


@inner
def _write_covariance(
    rank: int, work: Workspace, squares: Squares, products: Floats, covariance: Floats
) -> None:
    frame, stride, size = work.frame, work.basis.stride, work.frame.n_columns - 1
    for column in range(size):
        place = frame.places[column]
        if place < 0:
            continue
        for left in range(0, rank, LANES):
            product = splat(0.0)
            for row in range(rank):
                meat = load(squares.meat, row * stride + left)
                product = multiply_add(squares.bread[place * stride + row], meat, product)
            store(products, left, product)
        for other in range(column + 1):
            other_place = frame.places[other]
            if other_place >= 0:
                entry = 0.0
                for row in range(rank):
                    entry += products[row] * squares.bread[other_place * stride + row]
                covariance[column * size + other] = covariance[other * size + column] = entry


@kernel
def estimate_covariances(
    columns: Columns,
    problems: Problems,
    work: Workspace,
    planes: Planes,
    squares: Squares,
    sandwiches: Sandwiches,
) -> None:
    """Write each model's covariance. One that has no bandwidth is left as it is."""
    frame, frequency = work.frame, sandwiches.frequency
    for index, slot in enumerate(problems.slots):
        model = open_model(columns, problems, index, work)
        rank = model.rank
        for column in range(frame.n_columns - 1):
            place = frame.places[column]
            if place >= 0:
                estimate = planes.estimates[slot, column] / frame.scales[place]
                work.estimates.high[place] = estimate * frame.scales[rank]
        sandwiches.losses[slot] = total_loss(columns, model, work, 0)
        bandwidth = sandwiches.bandwidth_factors[slot] * _spread(columns, model, work, frequency)
        if bandwidth > 0.0:
            _sum_squares(columns, model, work, frequency, bandwidth, squares)
            factor = math.sqrt(model.q * (1.0 - model.q)) * bandwidth
            _divide_whitener(rank, work, squares.bread, factor / unit_of(rank, work))
            _write_covariance(
                rank, work, squares, work.search.direction, sandwiches.covariances[slot]
            )
