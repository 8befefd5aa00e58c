"""Chooses, for each segment, the fastest kernel that factors it accurately."""

from typing import Any, NamedTuple

import numpy as np

from fastols.engine import workers
from fastols.engine.scratch import reused
from fastols.engine.swamping import look_perfect, mark_swamped
from fastols.engine.whitening import pack_factors, shifted_factors
from fastols_kernels.layout import (
    ADJACENT,
    KIND,
    N_COUNTS,
    N_ROWS,
    SHIFT,
    Columns,
    Flags,
    Floats,
    Ints,
    Segments,
    aligned,
    state_size,
)
from fastols_kernels.linalg import crossproducts, householder
from fastols_kernels.linalg.packs import new_plan, split_by_width
from fastols_kernels.linalg.tiles import Tile, new_tile
from fastols_kernels.linalg.triangles import Triangles, new_triangles
from fastols_kernels.linear import in_place, targets
from fastols_kernels.linear.factor import Workspace, factor_by_cholesky, factor_by_qr, new_workspace
from fastols_kernels.simd.memory import ONES
from fastols_kernels.simd.primitives import LANES

_FEW_CELLS = 2**14  # so few that QR's better accuracy costs nothing
_SHARING_COST = 2**15
_TOGETHER, _FEWEST_COLUMNS_TOGETHER = 32, 16


class Routes(NamedTuple):
    """How many segments, counted once for each target, each method answered."""

    shared: int
    cholesky: int
    qr: int
    careful_qr: int


@reused
def _cholesky_scratch(n_columns: int, width: int) -> tuple[Tile, Triangles, Floats, Workspace]:
    return (
        new_tile(
            n_columns, crossproducts.tile_capacity(n_columns), crossproducts.count_blocks(n_columns)
        ),
        new_triangles(n_columns, width),
        aligned(crossproducts.products_size(n_columns) * width)[0],
        new_workspace(n_columns, width),
    )


@reused
def _in_place_scratch(n_columns: int) -> tuple[Ints, Floats, Floats, Triangles, Workspace]:
    return *in_place.new_scratch(), new_triangles(n_columns, LANES), new_workspace(n_columns, LANES)


def new_qr_scratch(n_columns: int, width: int) -> tuple[Tile, householder.Reflectors, Workspace]:
    """Allocate what `factor_by_qr` needs."""
    return (
        new_tile(n_columns, householder.tile_capacity(n_columns)),
        householder.new_reflectors(n_columns),
        new_workspace(n_columns, width),
    )


_qr_scratch = reused(new_qr_scratch)


def with_targets(columns: Columns, n_columns: int, chosen: Any) -> Columns:
    """Describe the predictors with only some of the targets."""
    layout = columns.layout[[*range(n_columns - 1), *(n_columns - 1 + target for target in chosen)]]
    # The columns that lay beside these may have gone.
    layout[:, ADJACENT] = np.minimum(
        layout[:, ADJACENT], np.maximum(n_columns - 1 - np.arange(len(layout)), 1)
    )
    return Columns(layout, columns.n_rows)


def _one_by_one(
    columns: Columns, segments: Segments, wanted: Flags, states: Floats
) -> tuple[Routes, bool]:
    """Factor the wanted models, and tell whether any may look like a perfect fit."""
    n_columns = len(columns.layout) - segments.n_targets + 1
    lengths = segments.stops - segments.starts
    may_square = columns.n_rows * n_columns * len(wanted) > _FEW_CELLS
    n_wanted, n_for_qr = int(np.count_nonzero(wanted)), [0, 0]
    has_suspects = False
    for width, pending in split_by_width(lengths, wanted, n_columns):
        plan = new_plan(len(lengths), width)
        if may_square and np.count_nonzero(tried := pending & (lengths > 2 * n_columns)):
            pending ^= tried
            if width == LANES and in_place.suits(columns.layout, n_columns):
                sums = _in_place_scratch(n_columns)
                in_place.factor_in_place(columns, segments, *sums, tried, states)
            else:
                scratch = _cholesky_scratch(n_columns, width)
                has_suspects |= factor_by_cholesky(columns, segments, plan, *scratch, tried, states)
            pending |= tried
        for careful in (False, True):
            if not (n_left := int(np.count_nonzero(pending))):
                break
            n_for_qr[careful] += n_left
            qr_scratch = _qr_scratch(n_columns, width)
            has_suspects |= factor_by_qr(
                columns, segments, careful, plan, *qr_scratch, pending, states
            )
    return Routes(0, n_wanted - n_for_qr[0], n_for_qr[0] - n_for_qr[1], n_for_qr[1]), has_suspects


def _as_one_model(
    columns: Columns, segments: Segments, n_columns: int, chosen: Any, is_wanted: Flags
) -> tuple[Floats, Routes]:
    """Factor the wanted segments' predictors, with some targets as more columns."""
    widened, count = with_targets(columns, n_columns, chosen), len(is_wanted)
    states = np.empty((count, state_size(len(widened.layout))))
    whole = Segments(segments.starts, segments.stops, np.arange(count), 0, 1, 1)
    return states, _one_by_one(widened, whole, is_wanted[None].copy(), states)[0]


def _together(
    columns: Columns,
    segments: Segments,
    n_columns: int,
    predictor_states: Floats,
    pending: Flags,
    states: Floats,
) -> None:
    """Factor pending targets several at a time, beside predictors that Cholesky could not take."""
    last, waiting = n_columns - 1, np.flatnonzero(pending.any(axis=1))
    for span in workers.spans(len(waiting), max(n_columns, _TOGETHER)):
        batch = waiting[span]
        is_wanted: Any = pending[batch].any(axis=0)
        wide, _ = _as_one_model(
            columns, segments, n_columns, batch + segments.first_target, is_wanted
        )
        # A null or an infinity in one target must not touch the others.
        corner = SHIFT + last + len(batch)
        done = np.flatnonzero(
            is_wanted
            & (wide[:, N_ROWS] == predictor_states[:, N_ROWS])
            & ~np.isnan(wide[:, corner])
        )
        factors = shifted_factors(wide[done], last + len(batch))
        squares = np.zeros((len(done), len(batch), n_columns, n_columns))
        squares[:, :, :last, :last] = factors[:, None, :last, :last]
        squares[:, :, :last, last] = factors[:, :last, last:].transpose(0, 2, 1)
        squares[:, :, last, last] = np.hypot.reduce(factors[:, last:, last:], axis=1)
        heads = np.repeat(wide[done, : SHIFT + n_columns], len(batch), axis=0)
        heads[:, -1] = wide[done, SHIFT + last : corner].ravel()
        rows = segments.slots[done, None] * segments.n_targets + segments.first_target + batch
        states[rows.ravel()] = pack_factors(
            heads[:, :N_COUNTS], heads[:, N_COUNTS:], squares.reshape(-1, n_columns, n_columns)
        )
        pending[batch[:, None], done] = False


def _sharing(columns: Columns, segments: Segments, pending: Flags, states: Floats) -> bool:
    """Answer the targets that can share one factorisation of the predictors.

    Tell whether any may look like a perfect fit. As with Cholesky, that needs weights, or QR.
    """
    n_columns = len(columns.layout) - segments.n_targets + 1
    predictor_states, _ = _as_one_model(columns, segments, n_columns, [], pending[0])
    is_inexact = np.zeros_like(pending)
    targets.extend_factors(
        columns,
        segments,
        predictor_states,
        new_tile(n_columns - 1, targets.TILE_CAPACITY),
        new_triangles(n_columns - 1, 1),
        targets.new_workspace(n_columns),
        pending,
        is_inexact,
        states,
    )
    if n_columns >= _FEWEST_COLUMNS_TOGETHER and is_inexact.any():
        pending ^= is_inexact
        _together(columns, segments, n_columns, predictor_states, is_inexact, states)
        pending |= is_inexact
        return True
    return bool(columns.layout[0, KIND] != ONES)


def _unchecked_states(columns: Columns, starts: Ints, stops: Ints) -> Floats:
    states = np.empty((len(starts), state_size(len(columns.layout))))
    segments = Segments(starts, stops, np.arange(len(starts)), 0, 1, 1)
    _one_by_one(columns, segments, np.ones((1, len(starts)), bool), states)
    return states


def _check_perfect_fits(columns: Columns, segments: Segments, states: Floats) -> None:
    n_columns = len(columns.layout) - segments.n_targets + 1
    chosen = np.arange(segments.first_target, segments.stop_target)
    rows = chosen[:, None] + segments.slots * segments.n_targets
    places, _ = look_perfect(states, rows.ravel(), n_columns)
    for place in np.unique(places // len(segments.slots)) if len(places) else ():
        alone = with_targets(columns, n_columns, [chosen[place]])
        mark_swamped(alone, segments.starts, segments.stops, states, rows[place], _unchecked_states)


def factor_segments(columns: Columns, segments: Segments, states: Floats) -> Routes:
    """Write the state of each segment, for each of its targets."""
    n_columns = len(columns.layout) - segments.n_targets + 1
    pending = np.ones((segments.stop_target - segments.first_target, len(segments.starts)), bool)
    n_rows = int((segments.stops - segments.starts).sum()) if len(pending) > 1 else 0
    # Sharing pays if it saves more on the rows than it spends on each segment.
    saving = n_rows * n_columns * (len(pending) * (n_columns + 16) - n_columns - 64)
    shares = n_columns > 2 and saving > _SHARING_COST * (len(segments.starts) + 8)
    has_shared_suspects = shares and _sharing(columns, segments, pending, states)
    n_shared = pending.size - int(np.count_nonzero(pending)) if shares else 0
    routes, has_suspects = _one_by_one(columns, segments, pending, states)
    if has_suspects or has_shared_suspects:
        _check_perfect_fits(columns, segments, states)
    return Routes(n_shared, *routes[1:])
