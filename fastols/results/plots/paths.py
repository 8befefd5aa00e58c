"""Rolling coefficients over time."""

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fastols.fitting.analysis import Analysis
from fastols.results.plots.batches import group_name
from fastols.results.plots.figures import panels
from fastols.results.plots.series import MOST_SERIES, Series, series_name, short, with_limits
from fastols.results.plots.terms import panel_places
from fastols.results.plots.timelines import draw_lines, is_time, kind_of_key
from fastols_kernels.layout import Ints

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def draw_over_time(
    analysis: Analysis, groups: Iterable[Ints], n_keys: int, terms: Sequence[str], ax: Any
) -> "Figure":
    """Draw a line for each of the first groups and targets, given each group's windows."""
    labels, places = analysis.labels, panel_places(analysis, terms, ax)
    order, n_targets = labels.fields[n_keys], len(labels.targets)
    axis = n_keys if is_time(order) or kind_of_key(order).name == "number" else -1
    # Rows of other groups lie between a group's row numbers, so those have no gaps.
    has_gaps = axis == n_keys and "order_by" in analysis.job.spec.roles
    pairs = ((windows, target) for windows in groups for target in range(n_targets))
    chosen = list(itertools.islice(pairs, MOST_SERIES + 1))
    notes = [f"the first {MOST_SERIES} series"] * (len(chosen) > MOST_SERIES)
    values = with_limits(analysis.models, places)
    with panels(analysis.headline, len(places), True, ax) as (figure, all_axes):
        for at, axes in enumerate(all_axes):
            lines = []
            for windows, target in chosen[:MOST_SERIES]:
                parts = (
                    group_name(labels, windows[0], range(n_keys), is_long=True),
                    series_name(labels, target),
                )
                models = np.asarray(windows) * n_targets + target
                series = Series(", ".join(filter(None, parts)), values[:, models, at])
                lines.append((labels.keys[axis].take(windows), series))
            draw_lines(axes, labels.fields[axis], lines, notes, has_gaps)
            axes.set_ylabel(short(analysis.terms[places[at]]))
    return figure
