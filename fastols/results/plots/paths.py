"""A rolling coefficient over time."""

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from fastols.data.columns.numbers import is_numeric
from fastols.data.columns.rows import decoded, is_dated
from fastols.data.output.report import cell, printable
from fastols.fitting.analysis import Analysis
from fastols.results.plots.estimates import term_places
from fastols.results.plots.figures import new_figure
from fastols_kernels.layout import Ints

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LINES, _MOST_BANDS = 10, 3
_MOST_POINTS = 5_000


def draw_over_time(
    analysis: Analysis, groups: Iterable[Ints], n_keys: int, terms: Sequence[str], ax: Any
) -> "Figure":
    """Draw a line for each of the first groups and targets, given each group's windows."""
    models, labels, (term,) = analysis.models, analysis.labels, term_places(analysis, terms, 1)
    kind, targets = labels.fields[n_keys].type, labels.targets
    axis = n_keys if is_dated(kind) or (is_numeric(kind) and not pa.types.is_temporal(kind)) else -1
    pairs = ((windows, target) for windows in groups for target in range(len(targets)))
    lines = list(itertools.islice(pairs, _MOST_LINES))
    limits = models.intervals(0.95) if len(lines) <= _MOST_BANDS else ()
    with new_figure(analysis.headline, [["path"]], (8, 4.5), ax) as (figure, named):
        axes = named["path"]
        for windows, target in lines:
            shown = windows[:: len(windows) // _MOST_POINTS + 1]
            times = np.asarray(decoded(labels.keys[axis].take(shown)))
            chosen = shown * len(targets) + target
            names = [cell(key[int(shown[0])].as_py()) for key in labels.keys[:n_keys]]
            label = printable(", ".join(names + [targets[target]] * (len(targets) > 1)))
            (line,) = axes.plot(
                times, models.params[chosen, term], linewidth=1.2, label=f"\u200b{label}"
            )
            if limits:
                low, high = (limit[chosen, term] for limit in limits)
                axes.fill_between(times, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
        if len(lines) > 1:
            axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
        axes.set(
            title="Estimates" + " and 95% intervals" * bool(limits),
            xlabel=printable(labels.fields[axis].name),
            ylabel=printable(analysis.terms[term]),
        )
    return figure
