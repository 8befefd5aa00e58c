"""Plots of a search's criteria and terms, and of a penalty's path."""

from typing import TYPE_CHECKING

import numpy as np

from fastols.data.output.report import printable
from fastols.errors import ArgumentError
from fastols.fitting.analysis import Analysis
from fastols.results.plots import marks
from fastols.results.plots.figures import new_figure
from fastols.results.plots.series import legend_entry
from fastols_kernels.layout import Floats
from fastols_kernels.selection.subsets import Bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CRITERIA = {"bic": "BIC", "cp": "Mallows' Cp", "adj_r2": "Adjusted R²"}
_MOST_NAMED, _MOST_IN_LEGEND = 70, 10


def draw_selection(
    analysis: Analysis, names: list[str], members: Bytes, measures: dict[str, Floats]
) -> "Figure":
    """Draw each criterion by size, and the terms of the best subset of each size."""
    if not len(members):
        raise ArgumentError("There is nothing to plot: this model had nothing to search.")
    sizes = members.sum(axis=1)
    order = np.lexsort((measures["rss"], sizes))
    best = order[np.diff(sizes[order], prepend=-1) > 0]
    with new_figure(analysis.headline, [[name, "terms"] for name in _CRITERIA], (10, 7)) as (
        figure,
        axes,
    ):
        for name, label in _CRITERIA.items():
            values = measures[name]
            axes[name].plot(sizes, values, ".", color=marks.GUIDE, markersize=3, rasterized=True)
            axes[name].plot(sizes[best], values[best], "o-", color=marks.POINTS, markersize=4)
            if not np.isnan(values).all():
                winner = np.nanargmax(values) if name == "adj_r2" else np.nanargmin(values)
                axes[name].plot(sizes[winner], values[winner], "o", color=marks.LINE, markersize=7)
                axes[name].set_title(f"Best at size {sizes[winner]}", fontsize="medium")
            axes[name].set(xlabel="Size", ylabel=label)
        grid = np.zeros((len(names), np.ptp(sizes) + 1))
        grid[:, sizes[best] - sizes.min()] = members[best].T
        extent = (sizes.min() - 0.5, sizes.max() + 0.5, max(len(names), 1) - 0.5, -0.5)
        axes["terms"].imshow(
            grid,
            cmap="Blues",
            vmin=0,
            vmax=1.4,
            aspect="auto",
            extent=extent,
            interpolation="nearest",
        )
        if len(names) <= _MOST_NAMED:
            axes["terms"].set_yticks(
                range(len(names)),
                map(printable, names),
                fontsize="small" if len(names) <= 30 else "xx-small",
            )
        axes["terms"].set(title="The terms of the best model of each size", xlabel="Size")
        for panel in axes.values():
            panel.xaxis.get_major_locator().set_params(integer=True)
    return figure


def draw_path(
    analysis: Analysis, alphas: Floats, slopes: Floats, errors: Floats | None, chosen: float
) -> "Figure":
    """Draw the slopes against alpha, and the cross-validated error if there is one."""
    names = analysis.terms[analysis.job.design.intercept :]
    is_shown = alphas > 0
    if is_shown.sum() < 2 or np.isnan(slopes).all():
        raise ArgumentError("There is no path to plot. Pass a list of alphas, or alpha='cv'.")
    # Slopes are drawn per standard deviation, so that they can be compared.
    effects = (
        slopes * analysis.models.unit_factors.norms[0, :-1] / np.sqrt(analysis.models.weight_sum[0])
    )
    layout = [["path"]] if errors is None else [["path"], ["errors"]]
    with new_figure(analysis.headline, layout, (8, 5 if errors is None else 7)) as (figure, axes):
        for place, column in enumerate(np.argsort(-np.nanmax(abs(effects), axis=0))):
            style = (
                {"label": legend_entry(names[column])}
                if place < _MOST_IN_LEGEND
                else {"color": "#bbbbbb", "zorder": 1}
            )
            axes["path"].plot(alphas[is_shown], effects[is_shown, column], linewidth=1.3, **style)
        axes["path"].legend(
            loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small"
        )
        axes["path"].set(title="The path", ylabel="Slope per standard deviation")
        if errors is not None:
            axes["errors"].plot(alphas[is_shown], errors[is_shown], color=marks.POINTS)
            axes["errors"].set(
                title=f"Cross-validation chose alpha {chosen:.4g}", ylabel="Mean squared error"
            )
        for panel in axes.values():
            panel.set(xscale="log", xlabel="alpha")
            if errors is not None:
                marks.guide(panel, chosen, is_vertical=True)
    return figure
