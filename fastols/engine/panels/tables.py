"""Values for each level and column, and the passes over rows that add to them or subtract them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastols.engine.buffers import bounds_of, empty, on_lines, zeros
from fastols_kernels.layout import Columns, Flags, Floats, Ints, aligned, round_up
from fastols_kernels.linear.regroup import Codes
from fastols_kernels.panels import rows as kernels
from fastols_kernels.simd.primitives import LANES


def new_table(n_levels: int, n_columns: int) -> Floats:
    """Allocate a table in the kernels' layout, not cleared."""
    return on_lines(round_up(n_columns) // LANES, n_levels * LANES)


def column_of(table: Floats, column: int) -> Floats:
    """View one column of a table, or of each layer of one."""
    return table[..., column // LANES, column % LANES :: LANES]


def by_level(table: Floats) -> Floats:
    """View a table as (panels, levels, lanes)."""
    return table.reshape(*table.shape[:-1], table.shape[-1] // LANES, LANES)


def unpacked(table: Floats, n_columns: int, levels: Any = slice(None)) -> Floats:
    """Give some levels of a table, or of each layer of one, as (levels, columns)."""
    values = np.swapaxes(by_level(table)[..., levels, :], -2, -3)
    return values.reshape(*values.shape[:-2], values.shape[-2] * LANES)[..., :n_columns]


class Projection:
    """What the effects explain of some columns: a shift, then layers of estimates by level.

    A level with no rows has NaN. So has one more level at the end, which stands for unknown ones.
    """

    def __init__(self, shifts: Floats, layers: Floats) -> None:
        self.shifts, self.layers = shifts, layers

    @classmethod
    def of(cls, shifts: Floats, values: Floats) -> "Projection":
        """Take estimates that are shaped (layers, levels, columns)."""
        n_layers, n_levels, n_columns = values.shape
        layers = zeros(n_layers, round_up(n_columns) // LANES, n_levels * LANES)
        for column in range(n_columns):
            column_of(layers, column)[:] = values[:, :, column]
        return cls(np.array(shifts), layers)

    def values(self, levels: Any = slice(None)) -> Floats:
        """Undo `of`, for some levels."""
        return unpacked(self.layers, len(self.shifts), levels)

    def __reduce__(self) -> tuple[Any, ...]:
        # The layout follows the processor, which may differ where this is unpickled.
        return Projection.of, (self.shifts, self.values())

    def select(self, columns: Sequence[int], levels: Any = slice(None)) -> "Projection":
        """Give some columns and levels."""
        if isinstance(levels, slice) and list(columns) == list(range(len(self.shifts))):
            return self
        return Projection.of(self.shifts[list(columns)], self.values(levels)[..., columns])

    def _arguments(self, columns: Columns) -> tuple[Columns, Floats, tuple[Floats, Floats]]:
        assert len(columns.layout) == len(self.shifts) + 1
        n_rows = 1 + self.layers.shape[1] * LANES
        block, by_row = aligned(n_rows * kernels.BLOCK_ROWS, LANES * kernels.BLOCK_ROWS)
        return columns, np.append(0.0, self.shifts), (block, by_row)

    def residuals(self, columns: Columns, codes: Codes) -> Floats:
        """Give what is left of each column but the weights, as (columns, rows)."""
        columns, shifts, scratch = self._arguments(columns)
        out: Floats = empty(len(self.shifts), columns.n_rows)
        kernels.subtract_estimates(columns, shifts, codes, self.layers, *scratch, out)
        return out

    def add_residuals(
        self, columns: Columns, codes: Codes, is_kept: Flags, groups: Codes, sums: "LevelSums"
    ) -> None:
        """Add what is left of the rows to their levels' sums."""
        columns, shifts, scratch = self._arguments(columns)
        bases = bounds_of(sums.stops - sums.starts)[:-1] - sums.starts
        kernels.sum_by_level(
            columns, shifts, codes, self.layers, is_kept, groups, bases, *scratch, sums.table
        )


class LevelSums(NamedTuple):
    """Weighted sums for a range of each effect's levels, then magnitudes for some groups."""

    starts: Ints
    stops: Ints
    table: Floats

    @classmethod
    def cleared(cls, starts: Ints, stops: Ints, n_columns: int) -> "LevelSums":
        """Give zeros for some ranges."""
        table = new_table(int((stops - starts).sum()), n_columns)
        table.fill(0)
        return cls(starts, stops, table)

    def of_range(self, index: int) -> Floats:
        """View one range's part of the table."""
        bounds = bounds_of(self.stops - self.starts) * LANES
        return self.table[:, bounds[index] : bounds[index + 1]]

    @np.errstate(all="ignore")
    def add(self, other: "LevelSums") -> None:
        """Add sums whose ranges lie within these."""
        for index, first in enumerate((other.starts - self.starts) * LANES):
            values = other.of_range(index)
            self.of_range(index)[:, first : first + values.shape[1]] += values


def mark_usable(columns: Columns, n_targets: int, is_usable: Flags, weights: Floats) -> bool:
    """Mark the first target's rows, and tell whether every target has the same ones."""
    n_columns = len(columns.layout)
    (block,) = aligned(n_columns * kernels.BLOCK_ROWS)
    return kernels.mark_usable(columns, np.zeros(n_columns), n_targets, block, is_usable, weights)
