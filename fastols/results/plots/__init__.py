"""Plots of fitted models. Matplotlib is imported only when one is drawn."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from fastols.errors import ArgumentError, check_choice
from fastols.fitting.analysis import Analysis
from fastols.fitting.estimates import Estimates
from fastols.results.plots import estimates, residuals
from fastols.results.plots.figures import new_figure
from fastols.results.plots.fitted import draw_fit
from fastols.results.plots.terms import draw_terms

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PlotKind: TypeAlias = Literal[
    "diagnostics",
    "residuals",
    "order",
    "scale_location",
    "qq",
    "leverage",
    "fit",
    "correlations",
    "rss_contours",
    "coefficient",
]


def _coefficients(axes: Any, analysis: Analysis[Estimates], terms: Sequence[str]) -> None:
    (draw_terms if len(analysis.labels) == 1 else estimates.across_groups)(axes, analysis, terms)


_OF_RESIDUALS = {
    "residuals": residuals.against_fitted,
    "order": residuals.in_order,
    "scale_location": residuals.scale_location,
    "qq": residuals.normal_quantiles,
    "leverage": residuals.against_leverage,
}
_OF_MODELS = {
    "fit": draw_fit,
    "correlations": estimates.correlations,
    "rss_contours": estimates.rss_contours,
    "coefficient": _coefficients,
}
_PANELS = [["residuals", "qq"], ["scale_location", "leverage"]]


def draw_coefficient(analysis: Analysis[Estimates], terms: Sequence[str], ax: Any) -> "Figure":
    """Draw estimates with their intervals, on a new figure unless axes are given."""
    with new_figure(analysis.headline, [["coefficient"]], (7, 5), ax) as (figure, axes):
        _coefficients(axes["coefficient"], analysis, terms)
    return figure


def draw(analysis: Analysis, kind: str, terms: Sequence[str], ax: Any) -> "Figure":
    """Draw one kind of plot, on a new figure unless axes are given."""
    check_choice("kind", kind, ("diagnostics", *_OF_RESIDUALS, *_OF_MODELS))
    if kind != "coefficient" and len(analysis.labels) != 1:
        raise ArgumentError(
            f"The {kind!r} plot shows one model. Choose one with fit[key], or plot 'coefficient'."
        )
    if not (analysis.models.rank >= 0).any():
        raise ArgumentError(
            "There is nothing to plot: no model has estimates. The summary says why."
        )
    if kind == "diagnostics" and ax is not None:
        raise ArgumentError(
            "The 'diagnostics' plot has four panels. Choose one kind to draw on ax=."
        )
    layout, size = (_PANELS, (10, 7.5)) if kind == "diagnostics" else ([[kind]], (7, 5))
    with new_figure(analysis.headline, layout, size, ax) as (figure, axes):
        if kind in _OF_MODELS:
            _OF_MODELS[kind](axes[kind], analysis, terms)
        else:
            rows = residuals.gather(analysis, kind == "order")
            for name, panel in axes.items():
                _OF_RESIDUALS[name](panel, rows)
    return figure
