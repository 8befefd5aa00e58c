"""Accumulators for the statistics that depend on clusters of rows, or on their order."""

import numpy as np

from fastols.engine.buffers import check_fits, empty
from fastols_kernels import assumptions, scores
from fastols_kernels.layout import Floats, Ints, aligned, round_up
from fastols_kernels.scores import COORDINATE_ROWS, add_cells

__all__ = ["AssumptionSums", "MovingSums", "add_cells", "sum_clusters", "symmetric"]


def symmetric(meats: Floats, size: int) -> Floats:
    """Fill the upper triangles from the lower, in place."""
    squares = meats.reshape(-1, size, size)
    for row in range(size):
        squares[:, row, row + 1 :] = squares[:, row + 1 :, row]
    return meats


def sum_clusters(
    values: Floats, bounds: Ints, codes: Ints, n_codes: int
) -> tuple[Ints, Ints, Floats]:
    """Give a cell for each cluster in each segment: its segment, its code, and its scores' sum."""
    segments, examples = empty(2, len(codes), dtype=np.int64)
    sums = empty(len(codes), len(values) - COORDINATE_ROWS)
    n_cells = scores.sum_clusters(
        values, bounds, codes, np.zeros(n_codes, np.int64), segments, examples, sums
    )
    return segments[:n_cells], examples[:n_cells], sums[:n_cells]


class MovingSums:
    """Newey and West's meats, with Bartlett's weights, from rows that come in order."""

    def __init__(self, n_rows: Floats, lags: int, size: int) -> None:
        self._span, self._size = float(lags + 1), size
        lengths = np.minimum(np.nan_to_num(n_rows, posinf=0), self._span).astype(np.int64)
        check_fits(8 * size * int(lengths.sum()), f"The scores at {lags:,} lags")
        self._arrays = (
            np.concatenate([[0], np.cumsum(lengths)]),
            np.zeros((lengths.sum(), size)),
            np.zeros((len(lengths), size)),
            np.zeros(len(lengths), np.int64),
            np.zeros((len(lengths), size**2)),
        )

    def add(self, values: Floats, bounds: Ints, models: Ints) -> None:
        """Add the next rows of some models."""
        scores.add_moving_sums(values, bounds, models, *self._arrays)

    def meats(self) -> Floats:
        """Finish, and give the meats."""
        scores.drain_moving_sums(self._span, *self._arrays)
        return symmetric(self._arrays[-1], self._size) / self._span


class AssumptionSums:
    """The sums behind the tests of assumptions, from rows that come in order."""

    def __init__(self, n_models: int, lags: int, size: int) -> None:
        self._lags, self._size, self._n_extras = lags, size, assumptions.LAGS + lags
        self._row_size = round_up(self._n_extras + size)
        check_fits(8 * n_models * self._n_extras * self._row_size, f"The checks at {lags:,} lags")
        self.records = np.zeros((n_models, assumptions.LATEST + lags))
        self._products = np.zeros((n_models, self._n_extras * self._row_size))

    def add(self, values: Floats, bounds: Ints, models: Ints) -> None:
        """Add the next rows of some models."""
        vector = aligned(self._row_size)[0]
        assumptions.add_assumption_sums(
            values, bounds, models, self._lags, vector, self.records, self._products
        )

    def products(self) -> tuple[Floats, Floats]:
        """Give the extra columns' cross-products, and what the model's columns leave of them."""
        rows = self._products.reshape(len(self.records), self._n_extras, self._row_size)
        raw, along = (
            rows[:, :, : self._n_extras],
            rows[:, :, self._n_extras : self._n_extras + self._size],
        )
        return raw, raw - along @ along.transpose(0, 2, 1)
