"""The cross-validated error of KNN against its flexibility, beside that of linear models."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fastols.data.output.report import printable
from fastols.errors import ArgumentError
from fastols.results.plots import marks
from fastols.results.plots.figures import new_figure
from fastols_kernels.layout import Floats, Ints

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def draw_errors(
    title: str, ks: Ints, errors: Floats, linear: Mapping[str, float], ax: Any
) -> "Figure":
    """Draw the errors against 1/k, with a level line for each linear formula."""
    if np.isnan(errors).all():
        raise ArgumentError("There is nothing to plot: this model has too few usable rows.")
    with new_figure(title, [["errors"]], (7, 5), ax) as (figure, named):
        axes, best = named["errors"], np.nanargmin(errors)
        label = f"KNN, best at k = {ks[best]}"
        axes.plot(1 / ks, errors, "o-", color=marks.POINTS, markersize=3, label=label)
        axes.plot(1 / ks[best], errors[best], "o", color=marks.POINTS, markersize=8)
        for place, (formula, error) in enumerate(linear.items(), 1):
            label = f"Linear: {printable(formula)[:60]}"
            axes.axhline(error, color=f"C{place}", linestyle="--", linewidth=1.3, label=label)
        axes.set(xscale="log", xlabel="1/k", ylabel="Cross-validated mean squared error")
        axes.legend(frameon=False, fontsize="small")
    return figure
