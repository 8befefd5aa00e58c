"""The states of overlapping windows of rows, by merges alone, so with the accuracy of QR.

The rows are factored in segments, cut at every window's ends. A run of windows that all hold the
end of its first window needs only running merges backward and forward from there, and then one
more merge for each window.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from fastols.engine import workers
from fastols.engine.buffers import empty, numpy_fields, ranges
from fastols.engine.factoring import factor_segments
from fastols.engine.merging import merge_pairs
from fastols.engine.swamping import mark_swamped
from fastols_kernels.layout import ADDRESS, Columns, Floats, Ints, Segments, state_size
from fastols_kernels.linear import sliding
from fastols_kernels.linear.merge import Pairs

MOST_DECAY = 16.0  # of a weight's logarithm, among rows that share a shift
_SEGMENT_CELLS = 2**19
_TASK_CELLS = 2**19


class Decay(NamedTuple):
    """How weights fall with age, under a half-life."""

    clock: Ints  # each row's time; it never falls within a window
    rate: float  # at which the logarithm of a weight falls, per tick
    weights: Floats | None  # before they decay

    def logs(self, rows: Ints, later: Ints) -> Floats:
        """Give the logarithm of what is left of some rows' weights at later rows."""
        ages = (self.clock[later] - self.clock[rows]).view(np.uint64)
        return ages.astype(np.float64) * -self.rate


def _segments(starts: Ints, stops: Ints, n_columns: int, decay: Decay | None) -> tuple[Ints, Ints]:
    """Cut the rows that some window holds, at every window's ends and wherever they grow long."""
    first, stop = starts[0], stops[-1]
    cuts = [starts, stops, np.arange(first, stop, max(_SEGMENT_CELLS // n_columns, 8 * n_columns))]
    if decay:
        eras = np.floor(decay.clock[first:stop] * (decay.rate / MOST_DECAY))
        cuts.append(np.flatnonzero(np.diff(eras)) + (first + 1))
    edges = np.sort(np.concatenate(cuts))
    edges = edges[np.diff(edges, prepend=-1) > 0]
    is_held = starts[np.searchsorted(stops, edges[1:])] <= edges[:-1]
    return edges[:-1][is_held], edges[1:][is_held]


def _factor(
    columns: Columns, starts: Ints, stops: Ints, decay: Decay | None, threads: int
) -> Floats:
    """Give each segment's state, decayed to its last row, and then an empty one."""
    n_columns, lengths = len(columns.layout), stops - starts
    states = empty(len(starts) + 1, state_size(n_columns))
    states[-1] = 0

    def factor(span: slice) -> None:
        part = columns._replace(n_rows=int(stops[span.stop - 1]))
        if decay:
            first, rows = starts[span.start], ranges(starts[span], lengths[span])
            weights = np.zeros(part.n_rows - first)
            weights[rows - first] = np.exp(
                decay.logs(rows, np.repeat(stops[span] - 1, lengths[span]))
            )
            if decay.weights is not None:
                with np.errstate(invalid="ignore"):
                    weights *= decay.weights[first : part.n_rows]
            part = part._replace(layout=part.layout.copy())
            part.layout[0] = numpy_fields(weights)
            part.layout[0, ADDRESS] -= 8 * first
        slots = np.arange(span.start, span.stop)
        factor_segments(part, Segments(starts[span], stops[span], slots, 0, 1, 1), states)

    spans = workers.balanced_spans(lengths + n_columns, _SEGMENT_CELLS // n_columns)
    workers.run(factor, spans, threads)
    return states


def _span_windows(
    columns: Columns, starts: Ints, stops: Ints, decay: Decay | None, threads: int, out: Floats
) -> None:
    n_columns = len(columns.layout)
    segment_starts, segment_stops = _segments(starts, stops, n_columns, decay)
    firsts, ends = (
        np.searchsorted(segment_starts, starts),
        np.searchsorted(segment_stops, stops) + 1,
    )
    leaders = np.empty(len(starts), np.int64)
    leaders = leaders[: sliding.find_pivots(starts, stops, leaders)]
    sizes = np.diff(leaders, append=len(starts))
    pivots = ends[leaders]
    n_behind, n_ahead = pivots - firsts[leaders], ends[leaders + sizes - 1] - pivots
    # The table holds each run's segments backward from its pivot, then each run's forward.
    segments = np.concatenate([-ranges(1 - pivots, n_behind), ranges(pivots, n_ahead), [-1]])
    states = _factor(columns, segment_starts, segment_stops, decay, threads).take(segments, axis=0)
    last_rows, lengths = segment_stops[segments] - 1, np.concatenate([n_behind, n_ahead])
    places, origins = ranges(0, lengths), np.cumsum(lengths) - lengths

    def merge(earlier: Ints, later: Ints, outs: Ints, table: Floats, ages: Ints) -> None:
        decays = decay.logs(last_rows[earlier], ages) if decay else np.empty(0)
        merge_pairs(states, Pairs(earlier, later, outs, decays), n_columns, threads, table)

    def extend(rows: Ints, distance: int) -> None:
        is_forward, before = rows >= n_behind.sum(), rows - distance
        earlier, later = np.where(is_forward, before, rows), np.where(is_forward, rows, before)
        merge(earlier, later, rows, states, last_rows[later])
        last_rows[rows] = last_rows[later]

    # Brent and Kung's scan gives every running merge in a few rounds of independent merges.
    rows, rounds = np.arange(len(places)), []
    for distance in (2**power for power in range(int(lengths.max()).bit_length())):
        is_odd = (places[rows] + 1) & distance > 0
        rounds.append((rows[is_odd & (places[rows] >= distance)], distance))
        rows = rows[~is_odd]
        extend(rows, distance)
    for later_round in reversed(rounds):
        extend(*later_round)
    runs = np.repeat(np.arange(len(leaders)), sizes)
    suffixes = origins[runs] + pivots[runs] - 1 - firsts
    prefixes = origins[len(leaders) + runs] + ends - 1 - pivots[runs]
    prefixes[ends == pivots[runs]] = len(states) - 1
    merge(suffixes, prefixes, np.arange(len(starts)), out, stops - 1)


def _unchecked_states(
    columns: Columns, starts: Ints, stops: Ints, decay: Decay | None, threads: int
) -> Floats:
    size = state_size(len(columns.layout))
    out = empty(len(starts), size)
    # A task factors the rows of its first window again, so long windows make long tasks.
    most = max(_TASK_CELLS // size, int((stops - starts).max(initial=0)) // 8, 16)
    spans = workers.spans(len(starts), most)
    inner = 1 if len(spans) > 1 else threads
    workers.run(
        lambda span: _span_windows(columns, starts[span], stops[span], decay, inner, out[span]),
        spans,
        threads,
    )
    return out


def window_states(
    columns: Columns, starts: Ints, stops: Ints, decay: Decay | None, threads: int
) -> Floats:
    """Give the state of each window of a single target's rows. Their ends must not fall."""
    states = _unchecked_states(columns, starts, stops, decay, threads)
    refit = partial(_unchecked_states, decay=None, threads=threads)
    mark_swamped(columns, starts, stops, states, np.arange(len(states)), refit)
    return states
