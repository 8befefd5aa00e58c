"""Quantile regression on the segments of one part: scratch, and calls of the kernels."""

import numpy as np

from fastols.engine.buffers import empty
from fastols_kernels.layout import Columns, Floats, aligned, round_up
from fastols_kernels.quantile import basis, frames, rows
from fastols_kernels.quantile.models import N_OUTCOMES, Planes, Problems, fit_models
from fastols_kernels.quantile.sandwich import Sandwiches, Squares, estimate_covariances
from fastols_kernels.quantile.screening import Workspace
from fastols_kernels.quantile.selecting import FEW, Pairs
from fastols_kernels.quantile.simplex import Search
from fastols_kernels.simd.primitives import LANES

_ROW_ARRAYS = 7  # of a `Search`


def workspace_bytes(n_rows: int, n_columns: int) -> int:
    """Count the most scratch that fitting one model can touch."""
    return 8 * (sum(rows.row_sizes(n_columns, n_rows)) + _ROW_ARRAYS * n_rows + 5 * n_columns**2)


def _new_workspace(problems: Problems, n_columns: int, holds_rows: bool) -> Workspace:
    capacity, stride = int((problems.stops - problems.starts).max()) + FEW, round_up(n_columns)
    jitter, rates, crossings, *pairs = aligned(*[capacity] * _ROW_ARRAYS)
    search = Search(
        jitter,
        rates,
        crossings,
        Pairs(*pairs[:2]),
        Pairs(*pairs[2:]),
        *aligned(2 * stride + LANES, 2 * stride, *[stride] * 5),
    )
    return Workspace(
        frames.new_frame(n_columns),
        rows.new_rows(n_columns, capacity if holds_rows else LANES),
        rows.new_rows(n_columns),
        basis.new_basis(n_columns),
        search,
        basis.Estimates(*aligned(stride, stride)),
        aligned(stride)[0],
    )


def new_planes(n_models: int, n_columns: int) -> Planes:
    """Give the results of some models that have none yet."""
    planes = Planes(*(empty(n_models, size) for size in (*[n_columns - 1] * 3, N_OUTCOMES)))
    for array, blank in zip(planes, (np.nan, 0, 1, np.nan), strict=True):
        array.fill(blank)
    return planes


def fit_planes(planes: Planes, columns: Columns, problems: Problems) -> None:
    """Fit some models, into their rows of `planes`."""
    work = _new_workspace(problems, planes.estimates.shape[1] + 1, True)
    fit_models(columns, problems, work, planes)


def find_covariances(
    planes: Planes, sandwiches: Sandwiches, columns: Columns, problems: Problems
) -> None:
    """Estimate the covariances of some models, into their rows of `sandwiches`."""
    n_columns = planes.estimates.shape[1] + 1
    work = _new_workspace(problems, n_columns, False)
    size = n_columns * work.basis.stride
    bread, meat = aligned(size, size)
    squares = Squares(bread, meat, size - work.basis.stride)
    estimate_covariances(columns, problems, work, planes, squares, sandwiches)


def bandwidth_factors(q: Floats, n: Floats) -> Floats:
    """Give Φ⁻¹(q + h) - Φ⁻¹(q - h), for the bandwidth h of Hall and Sheather (1988, JRSS B 50).

    h = n^(-1/3) Φ⁻¹(0.975)^(2/3) (1.5 φ(z)² / (2 z² + 1))^(1/3), where z = Φ⁻¹(q). It is halved
    until both q - h and q + h are probabilities.
    """
    from scipy.special import ndtri

    tail = np.minimum(q, 1 - q)
    squared = ndtri(tail) ** 2
    shape = np.cbrt(1.5 / (2 * np.pi) / (2 * squared + 1)) * np.exp(-squared / 3)
    h = np.cbrt(ndtri(0.975) ** 2 / np.maximum(n, 1)) * shape
    h /= 2 ** np.maximum(np.floor(np.log2(h / tail)) + 1, 0)
    return ndtri(tail + h) - ndtri(tail - h)
