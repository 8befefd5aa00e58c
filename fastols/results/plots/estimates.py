"""Plots that need no rows: correlations, the RSS surface, and histograms."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastols.data.output.report import printable
from fastols.errors import ArgumentError, suggestion
from fastols.fitting.analysis import Analysis
from fastols.fitting.estimates import Estimates
from fastols.inference.collinearity import correlation_matrices
from fastols.results.plots import marks

_MOST_NAMED = 40
_MOST_NUMBERED = 12


def term_places(analysis: Analysis[Estimates], terms: Sequence[str], count: int) -> list[int]:
    """Find the terms that were named, or else the first ones, the intercept last."""
    known = analysis.terms
    for term in set(terms) - set(known):
        raise ArgumentError(f"The model has no term {term!r}. {suggestion(term, known)}")
    slopes = list(range(analysis.job.design.intercept, len(known)))
    places = [known.index(term) for term in terms] or (
        slopes if len(slopes) >= count else list(range(len(known)))
    )[:count]
    if len(places) != count:
        raise ArgumentError(f"This plot takes {count} of the model's terms, not {len(places)}.")
    return places


def correlations(axes: Any, analysis: Analysis, terms: Sequence[str]) -> None:
    """Draw the correlations among the predictors and the target."""
    design = analysis.job.design
    names = [printable(name) for name in (*design.terms[design.intercept :], *design.targets)]
    matrix = correlation_matrices(analysis)[0]
    image = axes.imshow(matrix, cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest")
    axes.figure.colorbar(image, ax=axes, label="Correlation")
    if len(names) <= _MOST_NAMED:
        size = "small" if len(names) <= 20 else "xx-small"
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", fontsize=size)
        axes.set_yticks(range(len(names)), names, fontsize=size)
    for (row, column), value in np.ndenumerate(matrix if len(names) <= _MOST_NUMBERED else []):
        colour = "white" if abs(value) > 0.6 else "black"
        axes.text(
            column,
            row,
            "" if np.isnan(value) else f"{value:.2f}",
            ha="center",
            va="center",
            color=colour,
            fontsize="x-small",
        )
    axes.set_title("Correlations")


def rss_contours(axes: Any, analysis: Analysis, terms: Sequence[str]) -> None:
    """Draw the RSS as two coefficients vary, with the others at their best for each pair."""
    models, places = replace(analysis.models, robust=None), term_places(analysis, terms, 2)
    estimates, errors = models.params[0, places], models.bse[0, places]
    if not (errors > 0).all():
        raise ArgumentError("The contours need two terms that have estimates and errors.")
    correlation = np.clip(models.covariance()[0, places[0], places[1]] / errors.prod(), -1, 1)
    angles = np.linspace(0, 2 * np.pi, 361)
    for radius in (1, 2, 3, 4):
        x, y = estimates[:, None] + radius * errors[:, None] * np.cos(
            [angles, angles - np.arccos(correlation)]
        )
        rss = models.rss[0] + (radius * models.rse[0]) ** 2
        axes.plot(
            x, y, color=marks.POINTS, alpha=1.1 - radius / 5, linewidth=1.4, label=f"{rss:.7g}"
        )
    axes.plot(*estimates, "o", color=marks.LINE, label=f"{models.rss[0]:.7g}, the least")
    axes.legend(
        title="RSS",
        frameon=False,
        fontsize="small",
        loc="upper left" if correlation > 0 else "upper right",
    )
    names = [f"Coefficient of {printable(analysis.terms[place])}" for place in places]
    axes.set(title="Residual sum of squares", xlabel=names[0], ylabel=names[1])


def histogram(axes: Any, values: Any, name: str) -> None:
    """Draw how a result is spread over the models. The outer half percents lie in the end bars."""
    values = values[np.isfinite(values)]
    axes.set(xlabel=printable(name)[:50], ylabel="Models")
    axes.locator_params(axis="x", nbins=4)
    if len(values):
        low, middle, high = np.quantile(values, [0.005, 0.5, 0.995])
        margin = 0 if high - low > 1e-9 * abs(middle) else (abs(middle) or 1) / 100
        n_bins = min(int(len(values) ** 0.5) + 1, 50)
        axes.hist(
            values.clip(low, high), n_bins, range=(low - margin, high + margin), color=marks.POINTS
        )
        marks.guide(axes, middle, is_vertical=True)
