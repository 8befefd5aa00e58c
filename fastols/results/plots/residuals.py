"""Plots of one model's residuals."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.grouping import keys
from fastols.data.grouping.ordering import order_key
from fastols.fitting.analysis import Analysis
from fastols.inference import rowwise
from fastols.results.plots import marks
from fastols_kernels.inference.assumptions import HIGH_LEVERAGE, OUTLIER
from fastols_kernels.layout import Floats, Ints

_COLUMNS = ("fitted", "residual", "std_residual", "student_residual", "leverage", "cooks_distance")
_QUANTILES, _TAIL = 1500, 250  # points that a long Q-Q plot keeps: spread evenly, and at each end


class Residuals(NamedTuple):
    """The diagnostics of the rows that a model used."""

    fitted: Floats
    residual: Floats
    standard: Floats
    student: Floats
    leverage: Floats
    cooks: Floats
    rows: Ints  # in the input
    mean_leverage: float
    order_by: str | None


def gather(analysis: Analysis, is_ordered: bool) -> Residuals:
    """Compute the diagnostics, in the fit's row order if that matters."""
    order_by = analysis.job.spec.roles.get("order_by") if is_ordered else None
    table = pa.concat_tables(
        rowwise.diagnostics(analysis, [*_COLUMNS, order_by] if order_by else _COLUMNS)
    )
    rows = np.flatnonzero(table["fitted"].is_valid())
    if order_by:
        rows = rows[np.argsort(keys.rank([order_key(table.column(0))])[0][rows], kind="stable")]
    fitted, residual, standard, student, leverage, cooks = (
        table[name].to_numpy()[rows] for name in _COLUMNS
    )
    mean_leverage = float(analysis.models.rank[0] / analysis.models.n[0])
    return Residuals(
        fitted, residual, standard, student, leverage, cooks, rows, mean_leverage, order_by
    )


def _trend(axes: Any, x: Floats, y: Floats, rows: Ints) -> None:
    marks.cloud(axes, x, y)
    marks.smoother(axes, x, y)
    marks.label_extremes(axes, x, y, abs(y), rows)


def against_fitted(axes: Any, rows: Residuals) -> None:
    """A curve means that the relationship is not linear."""
    _trend(axes, rows.fitted, rows.residual, rows.rows)
    marks.guide(axes, 0)
    axes.set(title="Residuals against fitted values", xlabel="Fitted value", ylabel="Residual")


def in_order(axes: Any, rows: Residuals) -> None:
    """Runs of like residuals mean that the errors are correlated."""
    places = (np.arange(len(rows.rows)) if rows.order_by else rows.rows).astype(float)
    if len(places) <= 500:
        axes.plot(places, rows.residual, color=marks.POINTS, linewidth=0.6, alpha=0.6)
    _trend(axes, places, rows.residual, rows.rows)
    marks.guide(axes, 0)
    axes.set(
        title="Residuals in order",
        xlabel=f"Place in the order of {rows.order_by}" if rows.order_by else "Row",
        ylabel="Residual",
    )


def scale_location(axes: Any, rows: Residuals) -> None:
    """A trend means that the variance is not constant."""
    _trend(axes, rows.fitted, np.sqrt(abs(rows.standard)), rows.rows)
    axes.set(title="Scale and location", xlabel="Fitted value", ylabel="√|standardised residual|")


def normal_quantiles(axes: Any, rows: Residuals) -> None:
    """Points off the line mean that the errors are not normal."""
    from scipy.special import ndtr, ndtri

    is_known = ~np.isnan(rows.standard)
    values, numbers = rows.standard[is_known], rows.rows[is_known]
    n = len(values)
    axes.set(title="Normal Q-Q", xlabel="Normal quantile", ylabel="Standardised residual")
    if not n:
        return
    ordered, places = np.sort(values), np.arange(n)
    if n > _QUANTILES + 2 * _TAIL:
        even = (n * ndtr(np.linspace(1, -1, _QUANTILES) * ndtri(_TAIL / n))).astype(np.int64)
        places = np.unique(np.concatenate([places[:_TAIL], even, places[-_TAIL:]]))
    marks.cloud(axes, ndtri((places + 0.5) / n), ordered[places])
    axes.axline((0, 0), slope=1, color=marks.GUIDE, linewidth=0.8, linestyle="--")
    far = np.argpartition(abs(values), -min(n, 3))[-3:]
    quantiles = ndtri((np.searchsorted(ordered, values[far]) + 0.5) / n)
    marks.label_extremes(axes, quantiles, values[far], abs(values[far]), numbers[far])


def against_leverage(axes: Any, rows: Residuals) -> None:
    """Points far out on both axes steer the fit. Those of greatest Cook's distance are named."""
    marks.cloud(axes, rows.leverage, rows.student)
    for level in (-OUTLIER, OUTLIER):
        marks.guide(axes, level)
    marks.guide(axes, HIGH_LEVERAGE * rows.mean_leverage, is_vertical=True)
    marks.label_extremes(axes, rows.leverage, rows.student, rows.cooks, rows.rows)
    axes.set(title="Outliers and leverage", xlabel="Leverage", ylabel="Studentized residual")
