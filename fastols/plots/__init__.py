"""Plots of fitted models. Matplotlib is imported only when one is drawn."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fastols.analysis import Analysis
from fastols.errors import ArgumentError, FastOLSError, check_choice
from fastols.plots import estimates, residuals
from fastols.plots.fitted import draw_fit
from fastols.summary import headline

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
    "coefficient": estimates.across_groups,
}
_PANELS = ("residuals", "qq", "scale_location", "leverage")
# Users' names are never read as mathematics.
_STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def draw(analysis: Analysis, kind: str, terms: Sequence[str], ax: Any) -> "Figure":
    """Draw one kind of plot, on a new figure unless axes are given."""
    check_choice("kind", kind, ("diagnostics", *_OF_RESIDUALS, *_OF_MODELS))
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise FastOLSError(
            "Plots need Matplotlib. Install it with: pip install matplotlib"
        ) from error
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
    kinds = _PANELS if kind == "diagnostics" else (kind,)
    rows = None if kind in _OF_MODELS else residuals.gather(analysis, kind == "order")
    with pyplot.rc_context(_STYLE):  # type: ignore[arg-type]
        axes, figure = [ax], None if ax is None else ax.figure
        if figure is None:
            side, size = (2, (10, 7.5)) if len(kinds) > 1 else (1, (7, 5))
            figure, grid = pyplot.subplots(
                side, side, figsize=size, layout="constrained", squeeze=False
            )
            axes = list(grid.flat)
            figure.suptitle(textwrap.fill(headline(analysis), 80), fontsize="medium")
        try:
            for own_kind, own_axes in zip(kinds, axes, strict=True):
                if rows is None:
                    _OF_MODELS[own_kind](own_axes, analysis, terms)
                else:
                    _OF_RESIDUALS[own_kind](own_axes, rows)
        except FastOLSError:
            if ax is None:
                pyplot.close(figure)
            raise
    return figure
