"""Plots of fitted models. Matplotlib is imported only when one is drawn."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from fastols.errors import ArgumentError, check_choice
from fastols.fitting.analysis import Analysis
from fastols.fitting.estimates import Estimates
from fastols.results.plots import estimates, residuals
from fastols.results.plots.batches import across_groups, axis_key
from fastols.results.plots.figures import new_figure, panels
from fastols.results.plots.fitted import draw_fit
from fastols.results.plots.series import MOST_SERIES
from fastols.results.plots.terms import draw_terms, panel_places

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
}
_PANELS = [["residuals", "qq"], ["scale_location", "leverage"]]


def shows_all_terms(analysis: Analysis[Estimates]) -> bool:
    """Tell whether the models are a few of one group, so that their terms share a panel."""
    return len(analysis.labels) == analysis.labels.per_group <= MOST_SERIES


def draw_coefficient(analysis: Analysis[Estimates], terms: Sequence[str], ax: Any) -> "Figure":
    """Draw estimates with their intervals, on a new figure unless axes are given."""
    if shows_all_terms(analysis):
        with panels(analysis.headline, 1, False, ax) as (figure, (axes,)):
            draw_terms(axes, analysis, terms)
        return figure
    places, is_wide = panel_places(analysis, terms, ax), axis_key(analysis.labels) is not None
    with panels(analysis.headline, len(places), is_wide, ax) as (figure, all_axes):
        for axes, place in zip(all_axes, places, strict=True):
            across_groups(axes, analysis, place)
    return figure


def draw(analysis: Analysis, kind: str, terms: Sequence[str], ax: Any) -> "Figure":
    """Draw one kind of plot, on a new figure unless axes are given."""
    check_choice("kind", kind, ("diagnostics", *_OF_RESIDUALS, *_OF_MODELS, "coefficient"))
    if kind != "coefficient" and len(analysis.labels) != 1:
        raise ArgumentError(
            f"The {kind!r} plot shows one model. Choose one with fit[key], or plot 'coefficient'."
        )
    if not (analysis.models.rank >= 0).any():
        raise ArgumentError(
            "There is nothing to plot: no model has estimates. The summary says why."
        )
    if kind == "coefficient":
        return draw_coefficient(analysis, terms, ax)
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
