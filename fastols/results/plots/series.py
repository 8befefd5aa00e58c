"""Series of estimates that share some axes: their names, their colours, and the range in view."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastols.data.output.report import printable
from fastols.fitting.estimates import Estimates
from fastols.fitting.labels import Labels
from fastols.results.plots import marks
from fastols_kernels.layout import Floats

MOST_SERIES = 10
_WIDE = 3  # times the upper quartile of the widths
_WORTH_CUTTING = 2  # times the range of the other intervals
_LONGEST_NAME = 40


class Series(NamedTuple):
    """Estimates that can be compared with one another."""

    name: str
    values: Floats  # three rows: the estimates, and their lower and upper limits


def with_limits(models: Estimates, places: Sequence[int]) -> Floats:
    """Give some terms' estimates and 95% limits, with the shape (3, models, terms)."""
    return np.array([values[:, places] for values in (models.params, *models.intervals(0.95))])


def series_name(labels: Labels, place: int) -> str:
    """Name one of a group's models, by what sets it apart from the others."""
    variant, target = divmod(place, len(labels.targets))
    parts = [labels.targets[target]] if len(labels.targets) > 1 else []
    if len(labels.variants) > 1:
        parts.append(f"{labels.fields[-1].name} = {labels.variants[variant]}")
    return ", ".join(parts)


def short(name: str) -> str:
    """Give a name that leaves room for the plot."""
    name, half = printable(name), _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[1 - half :]}"


def legend_entry(name: str) -> str:
    """Give a name that Matplotlib shows, even if it starts with an underscore."""
    return "\u200b" * name.startswith("_") + short(name)


def colour_of(place: int, n_series: int) -> str:
    """Give the colour of a series' estimates."""
    return marks.LINE if n_series == 1 else f"C{place}"


def draw_bars(
    axes: Any, positions: Floats, series: Sequence[Series], is_upright: bool, is_dense: bool = False
) -> None:
    """Draw estimates on their intervals, with the series side by side at each position."""
    room = 0.6 * np.diff(positions).min() if len(positions) > 1 else 0.3
    style = {"linewidth": 0.6, "alpha": 0.4} if is_dense else {"linewidth": 1.5}
    for place, (name, (estimates, low, high)) in enumerate(series):
        at = positions + room * ((place + 0.5) / len(series) - 0.5)
        colour = colour_of(place, len(series))
        (axes.vlines if is_upright else axes.hlines)(
            at, low, high, color=colour if len(series) > 1 else marks.POINTS, **style
        )
        points = (at, estimates) if is_upright else (estimates, at)
        size = 1.5 if is_dense else 4
        axes.plot(*points, "o", color=colour, markersize=size, zorder=3, label=legend_entry(name))


def _range_to_show(values: Floats, keeps_estimates: bool) -> Floats:
    """Give the points that must be in view: the usual intervals, and a part of each wide one."""
    estimates, low, high = values[:, np.isfinite(values[0])]
    widths = high - low
    if not (widths > 0).any():
        return estimates
    is_usual = widths <= _WIDE * np.quantile(widths[widths > 0], 0.75, method="lower")
    ends = [low[is_usual].min(), high[is_usual].max()]
    nearest = np.fmin(np.fmax(ends[0], low), high)
    return np.concatenate([ends, estimates if keeps_estimates else nearest])


def _limit_view(
    axes: Any, series: Sequence[Series], is_upright: bool, keeps_estimates: bool, n_rows: int
) -> int:
    """Let the few widest intervals run off the plot, and count them."""
    needed = np.concatenate([_range_to_show(one.values, keeps_estimates) for one in series])
    values = np.concatenate([one.values[:n_rows] for one in series], axis=1)
    span = np.ptp(needed) if len(needed) else 0
    if not span or np.ptp(values[np.isfinite(values)]) <= _WORTH_CUTTING * span:
        return 0
    low, high = needed.min() - span / 10, needed.max() + span / 10
    for line in list(axes.lines):
        along, estimates = line.get_xydata().T[:: 1 if is_upright else -1]
        sides = ((low, estimates < low), (high, estimates > high))
        for (edge, is_beyond), arrow in zip(sides, "v^" if is_upright else "<>", strict=True):
            if is_beyond.any():
                points = along[is_beyond], np.full(is_beyond.sum(), edge)
                style = {"color": line.get_color(), "markersize": 5, "clip_on": False}
                axes.plot(*(points if is_upright else points[::-1]), arrow, **style)
    (axes.set_ylim if is_upright else axes.set_xlim)(low, high)
    return int(((values < low) | (values > high)).any(axis=0).sum())


def finish(
    axes: Any,
    series: Sequence[Series],
    is_upright: bool,
    notes: Sequence[str] = (),
    keeps_estimates: bool = False,
    shows_limits: bool = True,
) -> None:
    """Set the range in view, and add the legend and a title that says what is left out."""
    if n_cut := _limit_view(axes, series, is_upright, keeps_estimates, 3 if shows_limits else 1):
        notes = [*notes, f"{n_cut:,} cut off at the edge"]
    if len(series) > 1:
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
    low, high = axes.get_ylim() if is_upright else axes.get_xlim()
    if low < 0 < high:
        marks.guide(axes, 0, is_vertical=not is_upright)
    has_limits = shows_limits and any(np.isfinite(one.values[1]).any() for one in series)
    title = "Estimates" + " and 95% intervals" * has_limits
    axes.set_title(f"{title}\n({'; '.join(notes)})" if notes else title, fontsize="medium")


def first_of(n_series: int) -> list[str]:
    """Give a note that only the first series are drawn, if that is so."""
    return [f"the first {MOST_SERIES} of {n_series:,} series"] * (n_series > MOST_SERIES)
