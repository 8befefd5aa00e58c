"""Penalised least squares along a path, from a root.

With columns and target of unit length, it minimises half the RSS plus, for each coefficient,
`l1` times its size and half of `l2` times its square. Coordinate descent finds which coefficients
are not zero. If it is slow to settle, a Newton step solves for those exactly, stopping where the
first would change sign. Each point of the path starts from the one before.
"""

import math
from typing import NamedTuple

import numpy as np

from fastols_kernels.compiler.jit import inner, kernel
from fastols_kernels.layout import Floats, Ints, aligned, round_up
from fastols_kernels.selection.subsets import add_multiple, dot
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import lane_of, load, multiply_add, splat, total

_SETTLED = 1e-13
_MOST_SWEEPS = 25_000
_DAMPING = 1e-14


class Workspace(NamedTuple):
    """Scratch for one model."""

    products: Floats  # a row per column, then the residual's row: minus the gradient
    factor: Floats
    estimates: Floats
    l1: Floats
    l2: Floats
    active: Ints
    size: int
    stride: int


def new_workspace(size: int) -> Workspace:
    """Allocate the scratch for so many predictors."""
    stride = round_up(size + 1)
    products, factor, estimates, l1, l2 = aligned(
        (size + 1) * stride, (size + 1) * stride, stride, stride, stride
    )
    return Workspace(products, factor, estimates, l1, l2, np.empty(stride, np.int64), size, stride)


@inner
def _move(work: Workspace, column: int, value: float) -> None:
    add_multiple(
        work.products,
        work.estimates[column] - value,
        column * work.stride,
        work.size * work.stride,
        work.stride,
    )
    work.estimates[column] = value


@inner
def _sweep(work: Workspace, positive: bool) -> float:
    """Set each coefficient in turn to its best, and give the largest change in the gradient."""
    largest = 0.0
    for column in range(work.size):
        old, l1 = work.estimates[column], work.l1[column]
        pull = work.products[work.size * work.stride + column] + old
        shrunk = max(pull - l1, 0.0) + (0.0 if positive else min(pull + l1, 0.0))
        new = shrunk * (1 / (1 + work.l2[column]))
        if new != old:
            largest = max(largest, abs(new - old) * (1 + work.l2[column]))
            _move(work, column, new)
    return largest


@inner
def _newton(work: Workspace, positive: bool) -> bool:
    """Step toward the minimum over the non-zero coefficients, and tell whether it got there."""
    factor, stride, active, count = work.factor, work.stride, work.active, 0
    for column in range(work.size):
        if work.estimates[column] != 0.0:
            active[count], count = column, count + 1
    # Row i holds the Cholesky factor's first i + 1 entries. The gradient is the last row.
    for row in range(count + 1):
        at, column = row * stride, active[row] if row < count else work.size
        for other in range(min(row + 1, count)):
            own = active[other]
            entry, whole = work.products[column * stride + own], other & -LANES
            if whole:
                entry -= dot(factor, at, other * stride, whole)
            for before in range(whole, other):
                entry -= factor[at + before] * factor[other * stride + before]
            if row == count:
                entry -= work.l2[own] * work.estimates[own] + math.copysign(
                    work.l1[own], work.estimates[own]
                )
            factor[at + other] = (
                math.sqrt(max(entry + work.l2[own], _DAMPING))
                if other == row
                else entry / factor[other * stride + other]
            )
    step, share, blocker = count * stride, 1.0, -1
    for row in range(count - 1, -1, -1):
        factor[step + row] /= factor[row * stride + row]
        for other in range(row):
            factor[step + other] -= factor[step + row] * factor[row * stride + other]
        limit = -work.estimates[active[row]] / factor[step + row]
        if not math.isfinite(factor[step + row]):
            return True
        if 0.0 < limit < share and (positive or work.l1[active[row]] > 0.0):
            share, blocker = limit, row
    for row in range(count):
        _move(
            work,
            active[row],
            0.0 if row == blocker else work.estimates[active[row]] + share * factor[step + row],
        )
    return blocker < 0


@kernel
def descend_paths(
    roots: Floats,
    norms: Floats,
    strengths: Floats,
    l1_ratio: float,
    positive: bool,
    work: Workspace,
    paths: Floats,
    rss: Floats,
) -> None:
    """Write each model's coefficients at each strength, in the data's units, and the RSS's share.

    The penalty is the strength times `l1_ratio` × |b| + (1 - `l1_ratio`) × b² / 2.
    """
    size, stride = work.size, work.stride
    pitch = roots.shape[1] // (size + 1)
    interval = min(2 + size // 8, 12)  # sweeps that cost about as much as a Newton step
    for model in range(len(roots)):
        root, norm = roots[model], norms[model]
        for row in range(size + 1):
            work.estimates[row] = 0.0
            for column in range(min(row + 1, size)):
                work.products[row * stride + column] = dot(root, row * pitch, column * pitch, pitch)
                if row < size:
                    work.products[column * stride + row] = work.products[row * stride + column]
        for point in range(strengths.shape[1]):
            for column in range(size):
                is_real = norm[column] > 0.0 and norm[size] > 0.0
                per_length = strengths[model, point] / norm[column]
                work.l1[column] = l1_ratio * per_length / norm[size] if is_real else math.inf
                work.l2[column] = (
                    min((1 - l1_ratio) * per_length / norm[column], 1e300) if is_real else 0.0
                )
            for sweep in range(1, _MOST_SWEEPS):
                if _sweep(work, positive) <= _SETTLED:
                    break
                while sweep % interval == 0 and not _newton(work, positive):
                    pass
            squares = splat(0.0)
            for part in range(pitch // LANES):
                residual = load(root, size * pitch + part * LANES)
                for column in range(size):
                    residual = multiply_add(
                        -work.estimates[column], load(root, column * pitch + part * LANES), residual
                    )
                squares = multiply_add(residual, residual, squares)
            rss[model, point] = lane_of(total(squares), 0)
            for column in range(size):
                estimate = work.estimates[column]
                paths[model, point, column] = (
                    estimate * (norm[size] / norm[column]) if estimate else 0.0
                )
