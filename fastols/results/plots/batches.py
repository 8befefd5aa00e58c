"""One coefficient across a batch: along time if a key is a date, and else in order of size."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fastols.data.columns.values import spellings
from fastols.data.grouping import keys as keying
from fastols.errors import ArgumentError
from fastols.fitting.analysis import Analysis
from fastols.fitting.estimates import Estimates
from fastols.fitting.labels import Labels
from fastols.results.plots import timelines
from fastols.results.plots.series import (
    MOST_SERIES,
    Series,
    draw_bars,
    finish,
    first_of,
    series_name,
    short,
    with_limits,
)
from fastols_kernels.layout import Floats

_MOST_NAMED = 40
_MOST_INTERVALS = 600


def group_name(labels: Labels, group: int, key_places: Iterable[int], is_long: bool = False) -> str:
    """Name a group by the values of some of its keys, and if `is_long` by their columns too."""
    parts = []
    for at in key_places:
        field, key = labels.fields[at], labels.keys[at].slice(int(group), 1)
        value = "null" if key.null_count else spellings(key, timelines.kind_of_key(field))[0]
        parts.append(f"{field.name} = {value}" if is_long else value)
    return ", ".join(parts)


def axis_key(labels: Labels) -> int | None:
    """Find the key to draw along: a time that varies, or else the quantiles of a lone group."""
    for at in reversed(range(len(labels.fields))):
        if timelines.is_time(labels.fields[at]) and len(labels.keys[at].unique()) > 1:
            return at
    is_alone = len(labels) == labels.per_group
    return len(labels.fields) - 1 if is_alone and len(labels.variants) > MOST_SERIES else None


def _along_key(axes: Any, labels: Labels, values: Floats, axis: int) -> None:
    """Draw a line for each target, and each combination of the other keys."""
    others, n_targets = [at for at in range(len(labels.keys)) if at != axis], len(labels.targets)
    line_of = np.zeros(labels.n_groups, int)
    if others:
        line_of = keying.rank([labels.keys[at] for at in others])[0]
    n_lines, lines = (int(line_of.max()) + 1) * n_targets, []
    for line in range(min(n_lines, MOST_SERIES)):
        groups, target = np.flatnonzero(line_of == line // n_targets), line % n_targets
        parts = [group_name(labels, groups[0], others, is_long=True)]
        parts += [labels.targets[target]] if n_targets > 1 else []
        series = Series(", ".join(filter(None, parts)), values[:, groups * n_targets + target])
        lines.append((labels.keys[axis].take(groups), series))
    is_time = timelines.is_time(labels.fields[axis])
    timelines.draw_lines(axes, labels.fields[axis], lines, first_of(n_lines), is_time)


def _ranked(axes: Any, series: list[Series], notes: list[str]) -> None:
    """Draw each series in its own order of size, at evenly spaced ranks."""
    counts = [int(np.sum(~np.isnan(one.values[0]))) for one in series]
    shares = np.linspace(0, 1, min(max(counts), _MOST_INTERVALS))
    shown = []
    for (name, values), count in zip(series, counts, strict=True):
        ranks = (shares * max(count - 1, 0)).round().astype(np.int64)
        chosen = values[:, np.argsort(values[0])[ranks]]
        chosen[:, np.diff(ranks, prepend=-1) == 0] = np.nan  # a short series repeats no model
        shown.append(Series(name, chosen))
    draw_bars(axes, 100 * shares, shown, False, is_dense=True)
    sampled = [f"{len(shares)} of {max(counts):,} models"] * (len(shares) < max(counts))
    finish(axes, shown, False, [*notes, *sampled])
    axes.set_ylabel("Percentile of the estimate")


def _by_size(axes: Any, labels: Labels, values: Floats) -> None:
    """Draw a row for each group, or for each target of a lone group."""
    n_variants, n_targets = max(len(labels.variants), 1), len(labels.targets)
    is_alone = len(labels) == labels.per_group
    if is_alone:
        table = values.reshape(3, n_variants, n_targets).transpose(0, 2, 1)
        names = [f"{labels.fields[-1].name} = {value}" for value in labels.variants] or [""]
    else:
        table = values.reshape(3, -1, labels.per_group)
        names = [series_name(labels, at) for at in range(min(labels.per_group, MOST_SERIES))]
    rows = np.flatnonzero(~np.isnan(table[0]).all(axis=1))
    rows, notes = rows[np.argsort(table[0, rows, 0], kind="stable")], first_of(table.shape[2])
    series = [Series(name, table[:, rows, at]) for at, name in enumerate(names[:MOST_SERIES])]
    if len(rows) > _MOST_NAMED:
        _ranked(axes, series, notes)
        return
    draw_bars(axes, np.arange(len(rows), dtype=float), series, False)
    finish(axes, series, False, notes)
    data_keys = range(len(labels.keys) - bool(labels.variants))
    texts = [
        short(labels.targets[row] if is_alone else group_name(labels, row * n_variants, data_keys))
        for row in rows.tolist()
    ]
    axes.set_yticks(range(len(rows)), texts, fontsize="small" if len(rows) <= 20 else "x-small")


def across_groups(axes: Any, analysis: Analysis[Estimates], place: int) -> None:
    """Draw one coefficient of every model, with its 95% interval."""
    values, labels = with_limits(analysis.models, [place])[:, :, 0], analysis.labels
    if np.isnan(values[0]).all():
        raise ArgumentError(f"No model has an estimate of {analysis.terms[place]}.")
    label = f"Coefficient of {short(analysis.terms[place])}"
    if (axis := axis_key(labels)) is None:
        _by_size(axes, labels, values)
        axes.set_xlabel(label)
    else:
        _along_key(axes, labels, values, axis)
        axes.set_ylabel(label)
