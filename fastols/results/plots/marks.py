"""Marks that stay quick and legible however many rows there are."""

from typing import Any

import numpy as np

from fastols_kernels.layout import Floats

POINTS, LINE, GUIDE = "#3b6ea5", "#c0392b", "#777777"

_MOST_POINTS = 5_000
_CELLS = (180, 130)
_SPARSE = 2  # rows in a cell that are drawn as points
_MOST_BINS = 200
_N_LABELLED = 3


def _cells(values: Floats, n_cells: int) -> tuple[Any, Floats]:
    lowest, highest = values.min(), values.max()
    lowest, highest = (lowest, highest) if highest > lowest else (lowest - 0.5, highest + 0.5)
    places = np.minimum(
        ((values - lowest) * (n_cells / (highest - lowest))).astype(np.int32), n_cells - 1
    )
    return places, np.linspace(lowest, highest, n_cells + 1)


def finite(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Keep the pairs that can be drawn."""
    is_finite = np.isfinite(x) & np.isfinite(y)
    return (x, y) if is_finite.all() else (x[is_finite], y[is_finite])


def cloud(axes: Any, x: Floats, y: Floats) -> None:
    """Draw points. Where there are many, shade by density, and keep the lone ones as points."""
    from matplotlib import colors

    x, y = finite(x, y)
    if len(x) > _MOST_POINTS:
        (across, x_edges), (up, y_edges) = _cells(x, _CELLS[0]), _cells(y, _CELLS[1])
        cell = up * _CELLS[0] + across
        counts = np.bincount(cell, minlength=_CELLS[0] * _CELLS[1])
        shades = colors.LinearSegmentedColormap.from_list("density", ["#b9d0ea", POINTS, "#0b2545"])
        dense = np.ma.masked_less_equal(counts, _SPARSE).reshape(_CELLS[::-1])
        norm = colors.LogNorm(_SPARSE, max(counts.max(), 4 * _SPARSE))
        axes.use_sticky_edges = False
        axes.pcolormesh(x_edges, y_edges, dense, cmap=shades, norm=norm, rasterized=True)
        is_lone = counts[cell] <= _SPARSE
        axes.plot(x[is_lone], y[is_lone], ".", color="#7fa6d1", markersize=2.5, rasterized=True)
    else:
        size, alpha = (4.5, 0.65) if len(x) <= 500 else (3, 0.4)
        axes.plot(x, y, "o", color=POINTS, markersize=size, alpha=alpha, markeredgewidth=0)


def smoother(axes: Any, x: Floats, y: Floats) -> None:
    """Draw a local linear fit with tricube weights, to the means of bins of quantiles."""
    x, y = finite(x, y)
    if len(x) < 8 or x.min() == x.max():
        return
    sample = x[:: len(x) // 50_000 + 1]
    shares = np.linspace(0, 1, _MOST_BINS + 1)[1:-1]
    if len(x) > _MOST_POINTS:  # the tails have rows enough for bins of their own
        shares = (1 - np.cos(np.pi * shares)) / 2
    bins = np.searchsorted(np.unique(np.quantile(sample, shares)), x)
    counts = np.bincount(bins)
    centres, means = (
        np.bincount(bins, values)[counts > 0] / counts[counts > 0] for values in (x, y)
    )
    counts = counts[counts > 0]
    if len(counts) > 4:
        gaps = centres[None, :] - centres[:, None]
        span = 2 / 3 if len(x) <= _MOST_POINTS else 1 / 5
        gaps /= 1.001 * np.sort(abs(gaps), axis=1)[:, max(int(span * len(counts)), 3), None]
        weights = counts * np.clip(1 - abs(gaps) ** 3, 0, 1) ** 3
        total, first, second = ((weights * gaps**power).sum(axis=1) for power in range(3))
        means = (second * (weights @ means) - first * ((weights * gaps) @ means)) / (
            total * second - first**2
        )
    axes.plot(centres, means, color=LINE, linewidth=1.8)


def label_extremes(axes: Any, x: Floats, y: Floats, sizes: Floats, rows: Any) -> None:
    """Write the input row numbers of the points that are largest in `sizes`."""
    sizes = np.where(np.isfinite(x) & np.isfinite(y) & (sizes > 0), sizes, -1)
    largest = np.argpartition(sizes, -min(_N_LABELLED, len(sizes)))[-_N_LABELLED:]
    points = largest[sizes[largest] > 0]
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    above, drop = None, 0
    for point in points[np.argsort(-y[points])]:
        is_near = (
            above is not None
            and abs(x[above] - x[point]) < (right - left) / 6
            and y[above] - y[point] < (top - bottom) / 30
        )
        above, drop = point, drop + 8 if is_near else 0  # points down, to clear the label above
        is_right = x[point] > (left + right) / 2
        axes.plot(x[point], y[point], "o", markersize=6, markerfacecolor="none", color="black")
        axes.annotate(
            f"row {rows[point]}",
            (x[point], y[point]),
            (-6 if is_right else 6, -drop),
            textcoords="offset points",
            ha="right" if is_right else "left",
            va="center",
            fontsize="x-small",
        )


def guide(axes: Any, level: float, is_vertical: bool = False) -> None:
    """Draw a dashed reference line."""
    (axes.axvline if is_vertical else axes.axhline)(
        level, color=GUIDE, linewidth=0.8, linestyle="--"
    )
