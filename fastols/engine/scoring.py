"""Accumulators for the statistics that depend on clusters of rows, or on their order."""

import numpy as np

from fastols.engine.buffers import bounds_of, check_fits, empty, on_lines, zeros
from fastols_kernels.inference import assumptions, scores
from fastols_kernels.inference.scores import Cells, Windows
from fastols_kernels.layout import Flags, Floats, Ints, aligned, round_up
from fastols_kernels.linear.regroup import Codes


def _unpadded(meats: Floats, size: int) -> Floats:
    squares = meats.reshape(len(meats), size, round_up(size + 1))[:, :, :size]
    return squares.copy().reshape(len(meats), size**2)


def sum_clusters(
    rows: Floats,
    size: int,
    bounds: Ints,
    is_wanted: Flags,
    is_whole: Flags,
    codes: Codes,
    n_codes: int,
) -> tuple[Floats, Floats, Cells]:
    """Give whole segments' meats and cluster counts, and the other wanted segments' cells."""
    segments, examples = empty(2, len(rows), dtype=np.int64)
    cells = Cells(empty(*rows.shape), segments, examples)
    meats, counts = empty(len(is_whole), size**2), np.empty(len(is_whole))
    latest, meat = np.zeros(n_codes, np.int64), on_lines(size * rows.shape[1])
    n_cells = scores.sum_clusters(
        rows, size, bounds, is_wanted, is_whole, codes, latest, cells, meat, counts, meats
    )
    return meats, counts, Cells(cells.sums[:n_cells].copy(), segments[:n_cells], examples[:n_cells])


def meats_of_cells(sums: Floats, size: int, owners: Ints, n_owners: int) -> Floats:
    """Give each owner's meat from the sums of its clusters."""
    meats = np.zeros((n_owners, size * sums.shape[1]))
    scores.add_cells(sums, size, owners, meats)
    return _unpadded(meats, size)


class MovingSums:
    """Newey and West's meats, with Bartlett's weights, from rows that come in order."""

    def __init__(self, n_rows: Floats, lags: int, size: int) -> None:
        self._span, self._size = float(lags + 1), size
        bounds = bounds_of(np.where(n_rows < np.inf, np.minimum(n_rows, self._span), 0))
        n_models, n_kept, row_size = len(n_rows), int(bounds[-1]), round_up(size + 1)
        check_fits(8 * n_kept * row_size, f"The scores at {lags:,} lags")
        self._windows = Windows(
            bounds,
            zeros(n_kept, row_size),
            zeros(n_models, row_size),
            np.zeros(n_models, np.int64),
            zeros(n_models, size * row_size),
        )

    def add(self, rows: Floats, bounds: Ints, models: Ints) -> None:
        """Add the scores of the next rows of some models."""
        scores.add_moving_sums(rows, self._size, bounds, models, self._windows)

    def meats(self) -> Floats:
        """Finish, and give the meats."""
        scores.drain_moving_sums(self._size, self._span, self._windows)
        meats = _unpadded(self._windows.meats, self._size)
        meats /= self._span
        return meats


class AssumptionSums:
    """The sums behind the tests of assumptions, from rows that come in order."""

    def __init__(self, n_models: int, lags: int, size: int) -> None:
        self._lags, self._size, self._n_extras = lags, size, assumptions.LAGS + lags
        self._row_size = round_up(self._n_extras + size)
        check_fits(8 * n_models * self._n_extras * self._row_size, f"The checks at {lags:,} lags")
        self.records = np.zeros((n_models, assumptions.LATEST + lags))
        self._products = zeros(n_models, self._n_extras * self._row_size)

    def add(self, values: Floats, bounds: Ints, models: Ints) -> None:
        """Add the next rows of some models."""
        vector = aligned(self._row_size)[0]
        assumptions.add_assumption_sums(
            values, bounds, models, self._lags, vector, self.records, self._products
        )

    def products(self, models: slice) -> tuple[Floats, Floats]:
        """Give the extra columns' cross-products, and what the model's columns leave of them."""
        rows = self._products[models].reshape(-1, self._n_extras, self._row_size)
        raw = rows[:, :, : self._n_extras]
        along = rows[:, :, self._n_extras : self._n_extras + self._size]
        return raw, raw - along @ along.transpose(0, 2, 1)
