"""One window for each period, from a stream that keeps only the rows that later windows need."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.columns.numbers import as_floats
from fastols.data.columns.rows import Rows, join_rows
from fastols.data.grouping.ordering import Series, arrange
from fastols.data.sources.views import taken_rows
from fastols.engine.buffers import bounds_of, ranges
from fastols.engine.merging import merge_pairs
from fastols.engine.progress import Progress
from fastols.estimators.rolling.lengths import periods_of
from fastols.estimators.rolling.robust import window_covariances
from fastols.estimators.rolling.series import Rule, Sliding, checked_blocks, make_windows
from fastols.fitting.job import Job
from fastols.fitting.models import Models
from fastols.inference.covariance import Covariance
from fastols_kernels.layout import Flags, Floats, Ints
from fastols_kernels.linear.merge import Pairs
from fastols_kernels.linear.solve import Settings

ROW = "\0row"  # the column of input row numbers
_COUNT = "\0count"  # how many of its group's rows come before a row that is carried over


class _OutOfOrderError(Exception):
    """A row belongs before rows that have been let go."""


class _Past(NamedTuple):
    """For each group of an expanding window, the state of the rows that have been let go."""

    firsts: Ints  # the group's first row among those that are carried
    states: Floats  # shaped (groups, targets, state)
    fading: Floats  # shaped (groups, targets, 2)
    clock: Ints  # the time of the state's last row


class SolvedRows(NamedTuple):
    """Rows that were solved together, their windows, and the places of those that were wanted."""

    series: Series
    sliding: Sliding
    places: Ints


def _column(values: Ints) -> pa.ChunkedArray:
    return pa.chunked_array([values], pa.int64())


def _numbered(rows: Rows) -> Rows:
    numbers = np.arange(rows.first, rows.first + rows.n_rows)
    more = {ROW: _column(numbers), _COUNT: _column(np.zeros_like(numbers))}
    return rows._replace(columns={**rows.columns, **more})


class _Periods:
    def __init__(self, job: Job, rule: Rule, settings: Settings) -> None:
        self._job, self._rule, self._settings = job, rule, settings
        self._carried: list[Rows] = []
        self._past: _Past | None = None
        self.last_solved: SolvedRows
        self.last_rows: list[Rows] = []
        self.states: list[Floats] = []
        self.fading: list[Floats] = []

    @property
    def n_carried(self) -> int:
        """The rows that are kept for later windows."""
        return sum(rows.n_rows for rows in self._carried)

    def _with_past(self, places: Ints, owners: Ints, sliding: Sliding) -> tuple[Floats, Floats]:
        """Give some windows' states and fading, with their groups' in `_past` where not -1."""
        states, fading = sliding.slider.states_at(places), sliding.fading_at(places)
        known = np.flatnonzero(owners >= 0)
        if self._past is None or not len(known):
            return states, fading
        n_targets, size = states.shape[1:]
        outs = ranges(known * n_targets, np.full(len(known), n_targets))
        table = np.concatenate([self._past.states[owners[known]], states[known]]).reshape(-1, size)
        decays = np.empty(0)
        if sliding.decay:
            ages = sliding.decay.clock[places[known]] - self._past.clock[owners[known]]
            decays = np.repeat(ages * -sliding.decay.rate, n_targets)
            left = np.exp(decays.reshape(-1, n_targets, 1) * [1, 2])
            fading[known] += self._past.fading[owners[known]] * left
        firsts, n_columns = np.arange(len(outs)), self._job.design.n_columns
        pairs = Pairs(firsts, firsts + len(outs), outs, decays)
        merge_pairs(table, pairs, n_columns, self._job.threads, states.reshape(-1, size))
        return states, fading

    def _ends_period(self, series: Series, counts: Ints) -> Flags:
        """Mark each row but the last if the next row is in another period."""
        every, order_by = self._rule.every, self._rule.order_by
        assert every is not None
        if every.rows or order_by is None:
            return np.diff(counts // every.whole(pa.null())) != 0
        return np.diff(periods_of(series.times(order_by), every)[: len(counts)]) != 0

    def _remember(
        self,
        firsts: Ints,
        opens: Ints,
        owners: Ints,
        kept_firsts: Ints,
        states: Floats,
        fading: Floats,
        sliding: Sliding,
    ) -> None:
        """Keep each group's state before its open rows. We are given those that have grown."""
        has_grown = opens > firsts
        blanks = [np.zeros((len(firsts), *table.shape[1:])) for table in (states, fading)]
        past = _Past(kept_firsts, blanks[0], blanks[1], np.zeros_like(firsts))
        if sliding.decay:
            past.clock[:] = sliding.decay.clock[opens - has_grown]
        past.states[has_grown], past.fading[has_grown] = states, fading
        if self._past:
            is_idle = ~has_grown & (owners >= 0)
            for table, earlier in zip(past[1:], self._past[1:], strict=True):
                table[is_idle] = earlier[owners[is_idle]]
        self._past = past

    def add(self, blocks: list[Rows], is_final: bool) -> None:
        """Solve the periods that these rows complete.

        A group's last row, with any that share its window, stays *open*: until a later row comes,
        its period or its window may go on.
        """
        job, rule, n_carried = self._job, self._rule, self.n_carried
        series = arrange(job.spec.grouping, rule.order_by, join_rows([*self._carried, *blocks]))
        lasts = series.last_places()
        sizes = np.diff(lasts, prepend=-1)
        firsts, order = lasts + 1 - sizes, series.input_rows(np.arange(series.bounds[-2]))
        is_new, is_last = order >= n_carried, np.zeros(len(order), bool)
        is_last[lasts] = True
        if (is_new[:-1] & ~is_new[1:] & ~is_last[:-1]).any():
            raise _OutOfOrderError
        n_earlier = as_floats(series.rows.columns[_COUNT])[order[firsts]].astype(np.int64)
        counts, n_placeless = ranges(n_earlier, sizes), series.rows.n_rows - len(order)
        sliding = make_windows(job, rule, series, self._settings, np.pad(counts, (0, n_placeless)))
        closes_now, is_wanted, opens = is_last & is_final, is_last.copy(), lasts
        closes_now[:-1] |= is_new[1:] & ~is_last[:-1]
        if sliding.ends is not None:
            closes_now = closes_now[sliding.ends[: len(order)]]
            opens = np.searchsorted(sliding.ends, lasts)
        is_wanted[:-1] |= self._ends_period(series, counts)
        is_wanted &= closes_now
        keeps_past, before_open = not (rule.window or is_final), opens[opens > firsts] - 1
        is_needed = is_wanted.copy()
        is_needed[before_open] |= keeps_past
        places, owners = np.flatnonzero(is_needed), np.full(len(firsts), -1)
        if self._past:
            owners = np.where(is_new[firsts], -1, np.searchsorted(self._past.firsts, order[firsts]))
        states, fading = self._with_past(places, owners[np.searchsorted(lasts, places)], sliding)
        self.fading.append(fading[is_wanted[places]])
        self.states.append(states[is_wanted[places]])
        self.last_rows.append(taken_rows(series.rows, order[is_wanted]))
        if is_final:
            self.last_solved = SolvedRows(series, sliding, np.flatnonzero(is_wanted))
            return
        starts = opens if keeps_past else sliding.needed_from[lasts]
        n_kept = lasts + 1 - starts
        if keeps_past:
            grown, kept_firsts = np.searchsorted(places, before_open), bounds_of(n_kept)[:-1]
            self._remember(
                firsts, opens, owners, kept_firsts, states[grown], fading[grown], sliding
            )
        kept = ranges(starts, n_kept)
        carried = taken_rows(series.rows, order[kept])
        self._carried = [
            carried._replace(columns={**carried.columns, _COUNT: _column(counts[kept])})
        ]


def _batched(blocks: Iterable[Rows], periods: _Periods) -> Iterator[tuple[list[Rows], bool]]:
    """Gather at least as many new rows as are carried, so the work stays linear. Mark the last."""
    held: list[Rows] = []
    for rows in blocks:
        if held and sum(earlier.n_rows for earlier in held) >= periods.n_carried:
            yield held, False
            held = []
        held.append(rows)
    yield held, True


def _solve(job: Job, rule: Rule, settings: Settings, streaming: bool) -> _Periods:
    periods, blocks = _Periods(job, rule, settings), map(_numbered, checked_blocks(job, rule))
    with Progress("Rolling", job.source.n_rows, job.execution.progress) as progress:
        for held, is_final in _batched(blocks, periods) if streaming else [([*blocks], True)]:
            periods.add(held, is_final)
            progress.advance(sum(rows.n_rows for rows in held))
    return periods


def period_models(
    job: Job, rule: Rule, settings: Settings, covariance: Covariance | None
) -> tuple[Rows, Models, Floats]:
    """Give each period's last row, in input order, the models of its window, and their fading."""
    # The categories of later chunks may be in another order.
    is_ranked = rule.order_by and pa.types.is_dictionary(job.source.types(rule.order_by)[0])
    try:
        streaming = not (rule.order_by and (job.source.why_read_once or is_ranked))
        # Robust errors need every window's rows, and `_Past` would hold those in a gap.
        streaming &= not (covariance or (rule.gap and not rule.window))
        periods = _solve(job, rule, settings, streaming)
    except _OutOfOrderError:
        periods = _solve(job, rule, settings, False)
    rows = join_rows(periods.last_rows)
    order, states = np.argsort(as_floats(rows.columns[ROW])), np.concatenate(periods.states)
    models = job.models(states[order].reshape(-1, states.shape[2]), settings)
    if covariance:
        series, sliding, places = periods.last_solved
        models.robust = window_covariances(job, models, series, sliding, places[order], covariance)
    return taken_rows(rows, order), models, np.concatenate(periods.fading)[order].reshape(-1, 2)
