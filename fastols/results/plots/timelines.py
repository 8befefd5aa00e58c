"""Estimates along time, as lines that break where there are none."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.columns.kinds import Kind, canonical_type, kind_of
from fastols.data.columns.numbers import as_floats
from fastols.data.columns.rows import decoded
from fastols.data.output.report import printable
from fastols.results.plots.series import Series, finish, legend_entry
from fastols_kernels.layout import Flags, Floats

_MOST_BANDS = 3
_MOST_POINTS, _MOST_MARKED = 5_000, 60
_REGULAR_GAP, _IRREGULAR_GAP = 1.5, 10  # in usual steps
_LONG_WEEKEND = 4.5  # days


def _matplotlib_dates() -> Any:
    from matplotlib import dates

    return dates


def kind_of_key(field: pa.Field) -> Kind:
    """Give the kind of a key column."""
    return kind_of(canonical_type(field.type))


def is_time(field: pa.Field) -> bool:
    """Tell whether a key holds dates, timestamps or periods."""
    return kind_of_key(field).name in ("date", "time", "period")


def positions_of(key: pa.Array, field: pa.Field) -> Floats:
    """Place a key's values on an axis, on which time is in days. A null is NaN."""
    dates = _matplotlib_dates()
    if not is_time(field):
        return as_floats(decoded(key))
    if (kind := kind_of_key(field)).name != "period":
        return dates.date2num(np.asarray(decoded(key)))
    import pandas

    ordinals = getattr(key, "storage", key).fill_null(pandas.NaT.value)
    periods = pandas.PeriodIndex.from_ordinals(np.asarray(ordinals), freq=kind.unit)
    return dates.date2num(periods.to_timestamp().to_numpy())


def gaps_in(times: Floats, is_dated: bool) -> Flags:
    """Mark each step between some sorted times that skips a period."""
    steps = np.diff(times)
    if not len(forward := steps[steps > 0]):
        return np.zeros(len(steps), bool)
    usual = np.quantile(forward, 0.5, method="lower")
    share = np.mean(abs(forward / usual - 1) < 0.15)  # months differ by a tenth
    # A long series that often skips a period would fall to pieces.
    is_regular = share >= (0.5 if len(times) <= _MOST_MARKED else 0.9)
    is_daily = is_dated and abs(usual - 1) < 0.15 and np.ptp(times) > 14
    if is_daily and len(np.unique(np.round(times - times[0]) % 7)) <= 5:  # working days
        return steps > _LONG_WEEKEND
    return steps > usual * (_REGULAR_GAP if is_regular else _IRREGULAR_GAP)


def _broken(times: Floats, values: Floats, is_gap: Flags) -> tuple[Floats, Floats]:
    """Thin a long series, and put a NaN wherever its line must break."""
    stretch = np.cumsum(np.append(False, is_gap) | np.isnan(values[0]))
    shown = slice(None, None, len(times) // _MOST_POINTS + 1)
    times, values, stretch = times[shown], values[:, shown], stretch[shown]
    is_known = ~np.isnan(values[0])
    breaks = 1 + np.flatnonzero((np.diff(stretch) > 0) & is_known[1:] & is_known[:-1])
    return np.insert(times, breaks, times[breaks]), np.insert(values, breaks, np.nan, axis=1)


def _label_dates(axes: Any, field: pa.Field) -> None:
    dates = _matplotlib_dates()
    zone: Any = kind_of_key(field).zone
    zone = zone and pa.scalar(0, pa.timestamp("s", zone)).as_py().tzinfo
    axes.xaxis_date(zone)
    locator = dates.AutoDateLocator(zone, minticks=3, maxticks=9)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, zone))


def draw_lines(
    axes: Any,
    field: pa.Field,
    lines: Sequence[tuple[pa.Array, Series]],
    notes: Sequence[str],
    has_gaps: bool = True,
) -> None:
    """Draw each series along its values of a key. A few series have bands for their intervals."""
    drawn = []
    for place, (key, (name, values)) in enumerate(lines):
        times = positions_of(key, field)
        order = np.argsort(times, kind="stable")[: np.isfinite(times).sum()]
        if not len(order):
            continue
        is_gap = gaps_in(times[order], is_time(field)) & has_gaps
        times, values = _broken(times[order], values[:, order], is_gap)
        # A line does not show a point that has no neighbour, so such points are marked.
        is_null = np.pad(np.isnan(values[0]), 1, constant_values=True)
        is_lone, colour = is_null[:-2] & is_null[2:], f"C{place}"
        marked = is_lone | (len(times) <= _MOST_MARKED)
        style = {"linewidth": 1.2, "markersize": 3, "markevery": marked.tolist()}
        axes.plot(times, values[0], "o-", color=colour, label=legend_entry(name), **style)
        if len(lines) <= _MOST_BANDS:
            axes.fill_between(times, *values[1:], color=colour, alpha=0.2, linewidth=0)
            axes.vlines(times[is_lone], *values[1:, is_lone], color=colour, alpha=0.3)
        drawn.append((name, values))
    if is_time(field):
        _label_dates(axes, field)
    axes.set_xlabel(printable(field.name))
    if drawn:
        series = [Series(*pair) for pair in drawn]
        finish(axes, series, True, notes, shows_limits=len(lines) <= _MOST_BANDS)
