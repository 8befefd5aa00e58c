"""Runs the kernels of a second pass on one part's rows."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastols.engine.buffers import empty, on_lines
from fastols.engine.scratch import reused
from fastols_kernels.inference import rowwise, sandwich, short_clusters, summing
from fastols_kernels.inference.projection import N_ROUNDING_FIELDS, N_TALLIES, new_whitener
from fastols_kernels.layout import Columns, Flags, Floats, Ints, Segments, aligned, round_up
from fastols_kernels.linalg import crossproducts
from fastols_kernels.linalg.packs import new_plan, split_by_width, widest_pack
from fastols_kernels.linalg.tiles import Tile, new_tile
from fastols_kernels.linalg.triangles import Triangles, new_triangles
from fastols_kernels.linear import in_place
from fastols_kernels.linear.regroup import Codes
from fastols_kernels.simd.primitives import LANES

_TILE_CAPACITY = 32
_BY_ROW = summing.Scoring(
    summing.ROW_MEATS, 0, 0, np.empty(0, np.int32), np.empty(0, np.int64), np.empty(0), np.empty(0)
)


class Fitted(NamedTuple):
    """Some rows, and for each of their segments, its model's whitener and constants."""

    columns: Columns
    segments: Segments
    whiteners: Floats
    constants: Floats
    frequency: bool
    owners: object  # keeps the columns' memory alive

    @property
    def n_columns(self) -> int:
        """The columns of one model."""
        return len(self.columns.layout) - self.segments.n_targets + 1


def new_tallies(fitted: Fitted) -> Floats:
    """Allocate a tally for each segment."""
    return np.zeros((len(fitted.whiteners), N_TALLIES))


@functools.lru_cache(maxsize=16)
def _rows_of_out(*results: int) -> Ints:
    rows = np.full(rowwise.N_RESULTS, rowwise.UNWANTED)
    rows[list(results)] = np.arange(len(results))
    return rows


@reused
def _row_scratch(n_columns: int) -> tuple[Tile, Floats, Floats, Ints]:
    return (
        new_tile(n_columns, _TILE_CAPACITY),
        new_whitener(n_columns, 1),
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
    n_segments, n_columns = len(fitted.whiteners), fitted.n_columns
    rows_of_out = _rows_of_out(*results)
    tallies = new_tallies(fitted)
    rowwise.row_results(
        fitted.columns,
        fitted.segments,
        fitted.whiteners,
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
    return sandwich.Workspace(new_whitener(n_columns, width), products, packed)


@reused
def _scoring_scratch(n_columns: int, width: int) -> tuple[Tile, Triangles, sandwich.Workspace]:
    tile = new_tile(n_columns, _TILE_CAPACITY)
    return tile, new_triangles(n_columns, width), _workspace(n_columns, width)


@reused
def _error_scratch(n_columns: int, width: int) -> tuple[Ints, sandwich.Workspace]:
    return np.empty(LANES, np.int64), _workspace(n_columns, width)


def _score(
    fitted: Fitted,
    packs: list[tuple[int, Flags]],
    scoring: summing.Scoring,
    tallies: Floats,
    out: Floats,
) -> None:
    for width, wanted in packs:
        sandwich.score_rows(
            fitted.columns,
            fitted.segments,
            wanted,
            fitted.whiteners,
            fitted.constants,
            scoring,
            fitted.frequency,
            new_plan(len(wanted), width),
            *_scoring_scratch(fitted.n_columns, width),
            tallies,
            out,
        )


def _packs(fitted: Fitted, is_wanted: Flags) -> list[tuple[int, Flags]]:
    lengths = fitted.segments.stops - fitted.segments.starts
    return split_by_width(lengths, is_wanted, fitted.n_columns)


def row_meats(fitted: Fitted, power: int) -> tuple[Floats, Floats]:
    """Give the heteroscedasticity-consistent meat of each segment with a model, and the tallies."""
    meats, tallies = empty(len(fitted.whiteners), (fitted.n_columns - 1) ** 2), new_tallies(fitted)
    scoring = _BY_ROW._replace(power=power)
    _score(fitted, _packs(fitted, fitted.segments.slots >= 0), scoring, tallies, meats)
    return meats, tallies


def _side_by_side(
    fitted: Fitted,
    is_wanted: Flags,
    scoring: summing.Scoring,
    tallies: Floats,
    meats: Floats,
) -> Flags:
    """Write the meats of the wanted segments that suit wide packs, and mark the others."""
    if (is_short := dict(_packs(fitted, is_wanted)).get(LANES)) is None:
        return is_wanted
    longest = int((fitted.segments.stops - fitted.segments.starts)[is_short].max())
    is_clustered = scoring.form == summing.CLUSTER_MEATS and short_clusters.IS_POSSIBLE
    if is_clustered and in_place.suits(fitted.columns.layout, fitted.n_columns):
        short_clusters.cluster_meats(
            fitted.columns,
            fitted.segments,
            is_short,
            fitted.whiteners,
            fitted.constants,
            scoring._replace(scratch=aligned(short_clusters.scratch_size(longest))[0]),
            np.empty(in_place.N_SOURCES, np.int64),
            tallies,
            meats,
        )
        return is_wanted ^ is_short
    scratch = aligned(round_up(fitted.n_columns) * (max(longest, scoring.lags) + 2) * LANES)[0]
    _score(fitted, [(LANES, is_short)], scoring._replace(scratch=scratch), tallies, meats)
    return is_wanted ^ is_short


def short_series_meats(
    fitted: Fitted, is_wanted: Flags, lags: int, tallies: Floats, meats: Floats
) -> Flags:
    """Write the Newey-West meats of the wanted segments that are short, and mark the others.

    Each of their rows must be one period.
    """
    if lags > _TILE_CAPACITY:  # every lag adds a step to each pack
        return is_wanted
    scoring = _BY_ROW._replace(form=summing.MOVING_MEATS, lags=lags)
    return _side_by_side(fitted, is_wanted, scoring, tallies, meats)


def short_cluster_meats(
    fitted: Fitted,
    is_wanted: Flags,
    cells: Codes,
    bounds: Ints,
    tallies: Floats,
    meats: Floats,
    counts: Floats,
) -> Flags:
    """Write the meats and counts of clusters of the short wanted segments, and mark the others."""
    scoring = _BY_ROW._replace(
        form=summing.CLUSTER_MEATS, cells=cells, cell_bounds=bounds, n_clusters=counts
    )
    return _side_by_side(fitted, is_wanted, scoring, tallies, meats)


def row_scores(fitted: Fitted, is_wanted: Flags, tallies: Floats) -> Floats:
    """Give the scores and the count of each row in the wanted segments, and write their tallies."""
    scores = on_lines(fitted.columns.n_rows, round_up(fitted.n_columns))
    scoring = _BY_ROW._replace(form=summing.AS_ROWS)
    _score(fitted, _packs(fitted, is_wanted), scoring, tallies, scores)
    return scores


def cell_scores(
    fitted: Fitted, is_wanted: Flags, cells: Codes, bounds: Ints, tallies: Floats
) -> Floats:
    """Give the sums of the scores and counts in the wanted segments' cells, and write the tallies.

    `cells` has each row's cell, and `bounds` are those of each segment's cells.
    """
    sums = on_lines(bounds[-1], round_up(fitted.n_columns))
    has_model = is_wanted & (fitted.segments.slots >= 0)
    if np.count_nonzero(has_model) < np.count_nonzero(is_wanted):
        sums.fill(0)  # the kernel clears only the cells that it adds to
    scoring = _BY_ROW._replace(form=summing.AS_CELLS, cells=cells, cell_bounds=bounds)
    _score(fitted, _packs(fitted, has_model), scoring, tallies, sums)
    return sums


def meat_roundings(states: Floats, summary: Floats, size: int) -> Floats:
    """Give the rounding of each model's meat, which has `size` rows."""
    roundings: Floats = empty(len(summary), N_ROUNDING_FIELDS)
    sandwich.meat_roundings(states, summary, size, roundings)
    return roundings


def robust_unit_errors(
    whiteners: Floats, meats: Floats, roundings: Floats, n_columns: int, n_terms: int
) -> Floats:
    """Give the standard errors that these meats imply, for a residual standard error of 1."""
    errors, width = empty(len(whiteners), n_terms), widest_pack(n_columns)
    scratch = _error_scratch(n_columns, width)
    sandwich.robust_unit_errors(whiteners, meats, roundings, n_columns, width, *scratch, errors)
    return errors
