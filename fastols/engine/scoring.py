"""Runs the kernels for statistics that depend on clusters of rows, or on their order."""

from typing import NamedTuple

import numpy as np

from fastols.engine.buffers import bounds_of, check_fits, empty, on_lines, zeros
from fastols.engine.caching import cached
from fastols.engine.scratch import reused
from fastols_kernels.inference import assumptions, clusters, moving_sums
from fastols_kernels.layout import Flags, Floats, Ints, aligned, round_up
from fastols_kernels.linear.regroup import Codes

_NO_MEATS, _NO_COUNTS = np.empty((0, 0)), np.empty(0)


def number_cells(
    bounds: Ints, codes: Codes, n_codes: int, needs_examples: Flags
) -> tuple[Codes, Ints, Codes]:
    """Number the cells, which are the clusters of each segment.

    Give each row's cell, the bounds of each segment's cells, and in the marked segments a row of
    each cell.
    """
    cells, examples = empty(2, len(codes), dtype=np.int32)
    cell_bounds, latest = np.empty(len(bounds), np.int64), np.empty(n_codes, np.int64)
    latest.fill(-1)
    clusters.number_cells(bounds, codes, needs_examples, latest, cells, cell_bounds, examples)
    return cells, cell_bounds, examples


@reused
def _scratch(n_entries: int) -> tuple[Floats, ...]:
    return tuple(aligned(n_entries))


def _for_kernel(values: Floats) -> Floats:
    """Sums that came through Dask may be read-only, or in another order."""
    return values if values.flags.carray else values.copy()


def add_cells(sums: Floats, places: Ints, totals: Floats) -> None:
    """Add each cell's sums to its place in `totals`."""
    clusters.add_cells(_for_kernel(sums), places, totals)


def meats_of_cells(
    sums: Floats, size: int, bounds: Ints, is_wanted: Flags, meats: Floats, counts: Floats
) -> None:
    """Write the meat and the count of clusters of each wanted run of cells."""
    (work,) = _scratch(size * sums.shape[1])
    clusters.meats_of_cells(_for_kernel(sums), size, bounds, is_wanted, work, meats, counts)


def _new_slots(ring_bounds: Ints, lags: int, size: int, has_gaps: bool) -> moving_sums.Slots:
    n_slots, n_kept, row_size = len(ring_bounds) - 1, int(ring_bounds[-1]), round_up(size + 1)
    check_fits(8 * n_kept * row_size, f"The scores at {lags:,} lags", "Use fewer lags.")
    # The system clears these pages only when they are used, and most slots may never be.
    block = aligned((n_kept + n_slots * (size + 1)) * row_size)[0]
    rows = block[: len(block) // row_size * row_size].reshape(-1, row_size)
    return moving_sums.Slots(
        ring_bounds,
        rows[:n_kept],
        rows[n_kept : n_kept + n_slots],
        np.zeros((n_slots, moving_sums.N_CURSOR_FIELDS), np.int64),
        np.zeros(n_slots),
        rows[n_kept + n_slots : n_kept + n_slots * (size + 1)].reshape(n_slots, -1),
        lags + 1,
        has_gaps,
    )


class Series(NamedTuple):
    """Rows of scores in order, in segments."""

    scores: Floats
    size: int  # of a row's scores
    bounds: Ints
    periods: Ints  # empty if each row is one
    has_gaps: bool  # the periods are numbers, and those that are skipped count


def series_meats(
    series: Series,
    is_wanted: Flags,
    lags: int,
    longest: float,
    meats: Floats,
    counts: Floats,
) -> None:
    """Write the Newey-West meat and the count of periods of each wanted segment.

    Each is a whole series, of at most `longest` periods.
    """
    scores, size, bounds, periods, has_gaps = series
    slots = _new_slots(np.array([0, int(min(longest, lags + 1))]), lags, size, has_gaps)
    # They take turns in slot 0.
    moving_sums.add_moving_sums(scores, size, bounds, periods, is_wanted - 1, slots, meats, counts)


class MovingSums:
    """The Newey-West meats of models whose rows come in order, over several segments.

    It passes over the models that are not marked as wanted.
    """

    def __init__(
        self, most_periods: Floats, is_wanted: Flags, lags: int, size: int, has_gaps: bool
    ) -> None:
        self._most_periods, self._is_wanted = most_periods, is_wanted
        self._lags, self._size, self._has_gaps = lags, size, has_gaps

    @cached
    def _slots(self) -> moving_sums.Slots:
        lengths = np.nan_to_num(np.minimum(self._most_periods, self._lags + 1)) * self._is_wanted
        return _new_slots(bounds_of(lengths), self._lags, self._size, self._has_gaps)

    def add(self, scores: Floats, bounds: Ints, models: Ints, periods: Ints) -> None:
        """Add the scores of the next rows of some models."""
        models = np.where(self._is_wanted[models], models, -1)
        moving_sums.add_moving_sums(
            scores, self._size, bounds, periods, models, self._slots, _NO_MEATS, _NO_COUNTS
        )

    def finish(self) -> tuple[Ints, Floats, Floats]:
        """Give the models that had rows, their meats, and their counts of periods."""
        models = np.flatnonzero(self._slots.n_periods)
        meats, counts = empty(len(models), self._size**2), np.empty(len(models))
        no_rows = np.zeros(len(models) + 1, np.int64)
        moving_sums.add_moving_sums(
            _NO_MEATS, self._size, no_rows, no_rows[:0], models, self._slots, meats, counts
        )
        return models, meats, counts


class AssumptionSums:
    """The sums behind the tests of assumptions, from rows that come in order."""

    def __init__(self, n_models: int, lags: int, size: int) -> None:
        self._lags, self._size = lags, size
        self._row_size = row_size = round_up(assumptions.N_EXTRAS + size)
        check_fits(
            8 * n_models * lags * row_size, f"The checks at {lags:,} lags", "Use fewer lags."
        )
        self.records = np.zeros((n_models, assumptions.N_FIELDS))
        self._sums = assumptions.Sums(
            self.records,
            zeros(n_models, assumptions.N_EXTRAS * row_size),
            zeros(n_models, lags * row_size),
            np.zeros((n_models, lags)),
            zeros(n_models, row_size),
            np.zeros(n_models, np.int64),
        )

    def add(self, values: Floats, bounds: Ints, models: Ints, periods: Ints) -> None:
        """Add the next rows of some models."""
        (work,) = _scratch(assumptions.scratch_size(self._row_size, self._lags))
        assumptions.add_assumption_sums(values, bounds, models, periods, work, self._sums)

    def finish(self, models: slice) -> tuple[Floats, Floats]:
        """Complete some models' records.

        Give their extra columns' cross-products, and what the model's columns leave of those.
        """
        no_rows = np.zeros(models.stop - models.start + 1, np.int64)
        self.add(_NO_MEATS, no_rows, np.arange(models.start, models.stop), no_rows[:0])
        gram, n_extras = on_lines(self._lags, self._lags + 1), assumptions.N_EXTRAS
        assumptions.regress_on_lags(self._size, models.start, models.stop, self._sums, gram)
        rows = self._sums.products[models].reshape(-1, n_extras, self._row_size)
        raw, along = rows[:, :, :n_extras], rows[:, :, n_extras : n_extras + self._size]
        return raw, raw - along @ along.transpose(0, 2, 1)
