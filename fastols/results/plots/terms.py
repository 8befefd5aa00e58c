"""The estimates of one group: some terms in their order, or an event study along its periods."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastols.data.columns.numbers import as_floats, is_numeric
from fastols.data.output.report import printable
from fastols.errors import ArgumentError
from fastols.fitting.analysis import Analysis
from fastols.fitting.estimates import Estimates
from fastols.results.plots import marks
from fastols.results.plots.estimates import term_places
from fastols.results.plots.series import Series, draw_bars, finish, series_name, short, with_limits
from fastols.spec.formula.constraints import TermNames
from fastols.spec.formula.design import Design, Effect
from fastols.spec.formula.levels import Levels
from fastols.spec.formula.syntax import Node
from fastols_kernels.layout import Floats

_MOST_NAMED = 40
_MOST_PANELS = 12
_MOST_LEVEL_NAMES = 25


def _periods_of(design: Design, effect: Effect) -> Levels | None:
    """Give the levels of a term that has a column for each level of one factor, or all but one.

    That is a factor alone, or a factor times a treatment that has one column.
    """
    factors = [node for node in effect.atoms if node in design.learnt.levels]

    def claim(node: Node) -> tuple[bool, int]:
        # A treatment that is a factor has two levels, and the periods have more.
        return len(design.learnt.levels[node].names) > 2, node.coding.baseline is not None

    if not factors or sum(claim(node)[0] for node in factors) > 1:
        return None
    levels = design.learnt.levels[max(factors, key=claim)]
    return levels if len(levels.names) - len(effect.places) in (0, 1) else None


def _event_study(design: Design, names: Sequence[str]) -> Effect | None:
    """Find the factor that is named, or else the first that a treatment multiplies."""
    effects = [effect for effect in design.effects if effect.places and _periods_of(design, effect)]
    if not names:
        return next((effect for effect in effects if len(effect.atoms) > 1), None)
    if len(names) > 1 or names[0] in design.terms:
        return None
    places = TermNames(design).find(names[0])
    return next((effect for effect in effects if effect.places == places), None)


def _series(analysis: Analysis[Estimates], values: Floats) -> list[Series]:
    labels = analysis.labels
    return [Series(series_name(labels, model), values[:, model]) for model in range(len(labels))]


def _along_levels(axes: Any, analysis: Analysis[Estimates], effect: Effect) -> None:
    models, levels = analysis.models, _periods_of(analysis.job.design, effect)
    assert levels is not None
    order = np.argsort(levels.places)
    values = with_limits(models, effect.places)
    lacks_one = len(effect.places) < len(order)
    if lacks_one:  # under sum coding, the level that has no column is not a base
        values = np.insert(values, levels.omitted, np.nan, axis=2)
        values[0, :, levels.omitted] = np.nan if levels.is_sum else 0
    is_number = is_numeric(levels.values.type) and all(map(_is_plain_number, levels.names))
    x = as_floats(levels.values)[order] if is_number else np.arange(len(order), dtype=float)
    rising = np.argsort(x, kind="stable")
    series = _series(analysis, values[:, :, rising])
    draw_bars(axes, x[rising], series, True)
    axes.update_datalim([(x[0], 0)])
    finish(axes, series, True, keeps_estimates=True)
    if lacks_one and not levels.is_sum:
        marks.guide(axes, x[levels.omitted], is_vertical=True)
    if not is_number or len(order) <= _MOST_LEVEL_NAMES:
        shown = rising[:: -(-len(order) // _MOST_LEVEL_NAMES)]
        texts = [printable(levels.names[value]) for value in order[shown]]
        slant = {"rotation": 45, "ha": "right"} if sum(map(len, texts)) > 60 else {}
        axes.set_xticks(x[shown], texts, fontsize="small", **slant)
    axes.set(xlabel=printable(effect.name), ylabel="Coefficient")


def _is_plain_number(name: str) -> bool:
    return name.removeprefix("-").replace(".", "", 1).isdecimal()


def panel_places(analysis: Analysis[Estimates], names: Sequence[str], ax: Any) -> list[int]:
    """Find the terms that get a panel each: those that are named, or else the first slope."""
    places = TermNames(analysis.job.design).places_of(names) or term_places(analysis, (), 1)
    if len(places) > (_MOST_PANELS if ax is None else 1):
        raise ArgumentError(
            f"Each of these {len(places):,} terms takes a panel. Name up to {_MOST_PANELS}, or one "
            "to draw on ax=."
        )
    return places


def _in_their_order(axes: Any, analysis: Analysis[Estimates], names: Sequence[str]) -> None:
    models, design = analysis.models, analysis.job.design
    places = (
        TermNames(design).places_of(names)
        or list(range(design.intercept, len(design.terms)))
        or [0]
    )
    if np.isnan(models.params[:, places]).all():
        raise ArgumentError("There is nothing to plot: no such term has an estimate.")
    rows, series = np.arange(len(places)), _series(analysis, with_limits(models, places))
    draw_bars(axes, rows.astype(float), series, False)
    axes.update_datalim([(0, 0)])
    finish(axes, series, False, keeps_estimates=True)
    shown = rows[:: -(-len(rows) // _MOST_NAMED)]
    axes.set_yticks(shown, [short(design.terms[places[row]]) for row in shown], fontsize="small")
    of_what = f" of {short(design.terms[places[0]])}" if len(places) == 1 else ""
    axes.set(xlabel=f"Coefficient{of_what}", ylim=(len(rows) - 0.5, -0.5))


def draw_terms(axes: Any, analysis: Analysis[Estimates], names: Sequence[str]) -> None:
    """Draw one group's estimates with their 95% intervals. A base level is drawn at zero."""
    if effect := _event_study(analysis.job.design, names):
        _along_levels(axes, analysis, effect)
    else:
        _in_their_order(axes, analysis, names)
