"""Runs the kernels of a second pass on one part's rows."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastols.engine.buffers import empty, on_lines
from fastols.engine.scratch import reused
from fastols_kernels.inference import rowwise, sandwich
from fastols_kernels.inference.projection import N_TALLIES, new_basis
from fastols_kernels.layout import Columns, Floats, Ints, Segments, aligned, round_up
from fastols_kernels.linalg import crossproducts
from fastols_kernels.linalg.packs import new_plan, split_by_width, widest_pack
from fastols_kernels.linalg.tiles import Tile, new_tile
from fastols_kernels.linalg.triangles import Triangles, new_triangles
from fastols_kernels.simd.primitives import LANES

_TILE_CAPACITY = 32


class Fitted(NamedTuple):
    """Some rows, and for each of their segments, its model's basis and constants."""

    columns: Columns
    segments: Segments
    bases: Floats
    constants: Floats
    frequency: bool
    owners: object  # keeps the columns' memory alive

    @property
    def n_columns(self) -> int:
        """The columns of one model."""
        return len(self.columns.layout) - self.segments.n_targets + 1


@functools.lru_cache(maxsize=16)
def _rows_of_out(*results: int) -> Ints:
    rows = np.full(rowwise.N_RESULTS, rowwise.UNWANTED)
    rows[list(results)] = np.arange(len(results))
    return rows


@reused
def _row_scratch(n_columns: int) -> tuple[Tile, Floats, Floats, Ints]:
    return (
        new_tile(n_columns, _TILE_CAPACITY),
        new_basis(n_columns, 1),
        aligned(_TILE_CAPACITY * LANES)[0],
        np.empty(1, np.int64),
    )


def row_results(
    fitted: Fitted,
    results: Sequence[int],
    out: Floats,
    first_row: int = 0,
    *,
    matrices: Floats | None = None,
    predicting: bool = False,
    with_noise: bool = False,
) -> Floats:
    """Write a row of `out` for each result; only the last may take several. Give the tallies."""
    n_segments, n_columns = len(fitted.bases), fitted.n_columns
    rows_of_out = _rows_of_out(*results)
    tallies = np.empty((n_segments, N_TALLIES))
    rowwise.row_results(
        fitted.columns,
        fitted.segments,
        fitted.bases,
        fitted.constants,
        np.empty((n_segments, 0)) if matrices is None else matrices.reshape(n_segments, -1).copy(),
        rowwise.Request(rows_of_out, first_row, fitted.frequency, predicting, with_noise),
        *_row_scratch(n_columns),
        tallies,
        out,
    )
    return tallies


def _workspace(n_columns: int, width: int) -> sandwich.Workspace:
    size = round_up(max(crossproducts.products_size(n_columns), n_columns**2)) * width
    products, packed = aligned(size, size)
    return sandwich.Workspace(new_basis(n_columns, width), products, packed)


@reused
def _scoring_scratch(n_columns: int, width: int) -> tuple[Tile, Triangles, sandwich.Workspace]:
    tile = new_tile(n_columns, _TILE_CAPACITY)
    return tile, new_triangles(n_columns, width), _workspace(n_columns, width)


@reused
def _error_scratch(n_columns: int, width: int) -> tuple[Ints, sandwich.Workspace]:
    return np.empty(LANES, np.int64), _workspace(n_columns, width)


def _score(fitted: Fitted, power: int, out: Floats) -> Floats:
    n_segments, n_columns = len(fitted.bases), fitted.n_columns
    tallies = np.zeros((n_segments, N_TALLIES))
    lengths = fitted.segments.stops - fitted.segments.starts
    for width, wanted in split_by_width(lengths, fitted.segments.slots >= 0, n_columns):
        sandwich.score_rows(
            fitted.columns,
            fitted.segments,
            wanted,
            fitted.bases,
            fitted.constants,
            power,
            fitted.frequency,
            new_plan(n_segments, width),
            *_scoring_scratch(n_columns, width),
            tallies,
            out,
        )
    return tallies


def row_meats(fitted: Fitted, power: int) -> tuple[Floats, Floats]:
    """Give the heteroscedasticity-consistent meat of each segment with a model, and the tallies."""
    meats = empty(len(fitted.bases), (fitted.n_columns - 1) ** 2)
    return meats, _score(fitted, power, meats)


def row_scores(fitted: Fitted) -> tuple[Floats, Floats]:
    """Give the scores and the count of each row that has a model, and the tallies."""
    scores = on_lines(fitted.columns.n_rows, round_up(fitted.n_columns))
    return scores, _score(fitted, sandwich.AS_ROWS, scores)


def robust_unit_errors(bases: Floats, meats: Floats, n_columns: int, n_terms: int) -> Floats:
    """Give the standard errors that these meats imply, for a residual standard error of 1."""
    errors = empty(len(bases), n_terms)
    width = widest_pack(n_columns)
    sandwich.robust_unit_errors(
        bases, meats, n_columns, width, *_error_scratch(n_columns, width), errors
    )
    return errors
