"""Solving a long model on few of its rows (Portnoy and Koenker 1997, Statist. Sci. 12).

A sample gives a plane near the optimum. Rows that are far from it will stay on their side, so they
act only through the sum of their pulls, and the simplex method needs just a band around the plane.
A row's distance is its residual over the length of its coordinates. If the coordinates of the plane
move by less than the band's width, no row outside has changed sides, and the optimum is exact.
Otherwise the band is drawn again, and wider, until at worst it holds every row.
"""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import Columns, Floats
from fastols_kernels.linalg.reading import BLOCK_ROWS
from fastols_kernels.quantile.basis import Basis, Estimates
from fastols_kernels.quantile.frames import Frame, Model, weight_scale
from fastols_kernels.quantile.rows import (
    Rows,
    add_pulls,
    append_rows,
    copy_row,
    pull_of,
    residuals_at,
    total_pull,
)
from fastols_kernels.quantile.selecting import append_pairs, select_weighted
from fastols_kernels.quantile.simplex import OPTIMAL, Search, minimise
from fastols_kernels.simd.bits import bits_of, lowest_bit
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import lane_of, load, multiply_add, splat, store, total, where

_LARGEST_SHARE = 0.5  # of the rows in a band, beyond which screening saves nothing


class Workspace(NamedTuple):
    """All that one thread needs to fit models."""

    frame: Frame
    rows: Rows
    block: Rows
    basis: Basis
    search: Search
    estimates: Estimates
    centre: Floats  # the estimates around which the band was drawn


@inline
def _clear_outside(work: Workspace) -> None:
    for at in range(0, 2 * work.basis.stride + 1, LANES):
        store(work.search.outside, at, 0.0)


@inner
def _take_sample(columns: Columns, model: Model, work: Workspace, size: int) -> int:
    """Take a short run of rows from each of many even stretches, and count them."""
    n_rows, n_runs, chance = 0, size // LANES + 1, 0x2545F4914F6CDD1D
    stretch = (model.stop - model.start) / n_runs
    for run in range(n_runs):
        chance = chance * 6364136223846793005 + 1442695040888963407
        first = model.start + int(
            run * stretch + (chance >> 48 & 0xFFFF) / 2**16 * (stretch - LANES)
        )
        n_rows = append_rows(columns, model, work.frame, first, LANES, work.rows, n_rows)
    return n_rows


@inner
def _band_width(n_rows: int, rank: int, work: Workspace, share: float) -> float:
    """Give the distance within which this share of a sample lies, besides rows on the plane."""
    rows, count = work.rows, 0
    for at in range(0, n_rows, LANES):
        residual, _ = residuals_at(rows, at, rank, work.estimates.high)
        distance = abs(residual) / load(rows.lengths, at)
        is_off = (distance > 0.0) & (distance < math.inf)
        count = append_pairs(work.search.pairs, count, distance, splat(1.0), is_off)
    if not count:
        return math.inf
    return select_weighted(work.search.pairs, work.search.spare, count, share * count)


@inner
def _take_band(columns: Columns, model: Model, work: Workspace, width: float) -> int:
    """Take the rows near the plane, and count them. Add up the pull of the others."""
    block, rank, n_rows = work.block, model.rank, 0
    outside, stride = work.search.outside, work.basis.stride
    _clear_outside(work)
    for first in range(model.start, model.stop, BLOCK_ROWS):
        count = min(BLOCK_ROWS, model.stop - first)
        count = append_rows(columns, model, work.frame, first, count, block, 0)
        for at in range(0, count, LANES):
            residual, rounding = residuals_at(block, at, rank, work.estimates.high)
            is_near = abs(residual) <= multiply_add(load(block.lengths, at), width, rounding)
            weight = load(block.weights, at)
            store(block.pulls, at, pull_of(residual, where(is_near, 0.0, weight), model.q))
            near = bits_of(is_near & (weight > 0.0))
            while near:
                copy_row(block, at + lowest_bit(near), rank, work.rows, n_rows)
                near, n_rows = near & (near - 1), n_rows + 1
        add_pulls(block, count, rank, outside, 0, stride)
        outside[2 * stride] += total_pull(block, count)
    return n_rows + LANES - 1 & -LANES


@inner
def _distance_moved(rank: int, work: Workspace, width: float) -> float:
    """Give how far the plane's coordinates are from the band's centre, in widths."""
    whitener, stride, moves = work.frame.whitener, work.frame.stride, work.basis.correction
    squares = 0.0
    for place in range(rank - 1, -1, -1):
        move = (work.estimates.high[place] - work.centre[place]) / width
        for later in range(place + 1, rank):
            move -= whitener[place * stride + later] * moves[later]
        moves[place] = move / whitener[place * stride + place]
        squares += moves[place] ** 2
    return math.sqrt(squares)


@inner
def total_loss(columns: Columns, model: Model, work: Workspace, n_held: int) -> float:
    """Give the loss. If `n_held` is not 0, the workspace holds that many rows: all."""
    rows, loss = work.rows if n_held else work.block, splat(0.0)
    for first in range(model.start, model.stop, n_held if n_held else BLOCK_ROWS):
        count = min(BLOCK_ROWS, model.stop - first)
        count = n_held if n_held else append_rows(columns, model, work.frame, first, count, rows, 0)
        part = splat(0.0)
        for at in range(0, count, LANES):
            residual, _ = residuals_at(rows, at, model.rank, work.estimates.high)
            part = multiply_add(residual, pull_of(residual, load(rows.weights, at), model.q), part)
        loss += part
    scaled = lane_of(total(loss), 0)
    return float(scaled / work.frame.scales[model.rank] / weight_scale(work.frame, model.rank))


@inner
def solve_model(
    columns: Columns, model: Model, work: Workspace, condition: float
) -> tuple[int, int, int]:
    """Move the estimates to the optimum. Give the outcome, the steps, and `total_loss`'s count."""
    rank, length, estimates = model.rank, model.stop - model.start, work.estimates
    frame, rows, basis, search = work.frame, work.rows, work.basis, work.search
    # The share of rows within some standard errors of a sample's plane is `reach / sqrt(size)`.
    # This size makes the sample and the band about equally costly.
    reach = min(math.sqrt(rank) + 1.5, 4.5) * math.sqrt(rank)
    size = int((0.5 * reach * length) ** (2 / 3)) + 8 * LANES
    share, n_steps, n_bands = reach / math.sqrt(size), 0, 0
    while rank and share + size / length < _LARGEST_SHARE:
        n_rows = _take_sample(columns, model, work, size)
        if not n_bands:
            _clear_outside(work)
            n_steps += minimise(rows, n_rows, model, frame, basis, search, condition, estimates)[1]
        width = _band_width(n_rows, rank, work, share)
        if width == math.inf:
            break
        for place in range(rank):
            work.centre[place] = estimates.high[place]
        n_rows = _take_band(columns, model, work, width)
        outcome, n_taken = minimise(rows, n_rows, model, frame, basis, search, condition, estimates)
        n_steps, n_bands = n_steps + n_taken, n_bands + 1
        distance = _distance_moved(rank, work, width)
        if outcome == OPTIMAL and distance < 0.99:
            return OPTIMAL, n_steps, 0
        is_astray = not (outcome == OPTIMAL and distance < 4.0)
        for place in range(rank if is_astray else 0):
            estimates.high[place], estimates.low[place] = work.centre[place], 0.0
        share *= 2.0 if is_astray or n_bands > 1 else 0.5
    n_rows = 0
    for first in range(model.start, model.stop, BLOCK_ROWS):
        count = min(BLOCK_ROWS, model.stop - first)
        n_rows = append_rows(columns, model, frame, first, count, rows, n_rows)
    _clear_outside(work)
    outcome, n_taken = minimise(rows, n_rows, model, frame, basis, search, condition, estimates)
    return outcome, n_steps + n_taken, n_rows
