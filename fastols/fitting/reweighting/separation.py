"""Decides by a linear program whether a model that did not converge is separated (Konis 2007).

The loop proves separation from its own steps, which is quick. It can fail where some rows run
off, and others are only very far out.
"""

import functools
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from fastols.data.grouping.chunks import Chunk
from fastols.engine import workers
from fastols.engine.buffers import bounds_of
from fastols.fitting.job import Job
from fastols.fitting.reducing import reduce_chunks
from fastols.fitting.reweighting.cached import COPIED_CELLS, Copied, copy_rows
from fastols.fitting.reweighting.job import ReweightedJob
from fastols.fitting.reweighting.outcomes import Outcomes, Start, numbered
from fastols_kernels.layout import Flags, Floats, Ints
from fastols_kernels.reweighted import families, records

_PROGRAM_CELLS = 2**13  # small models share a program, since each call costs a millisecond
_TIE = 2.0**-40  # a row that goes the wrong way by this share of the furthest has not moved
_LEAST_MOVE = 1e-9  # of a row whose largest entry is 1


def _copy_chunk(start: Start, slots: Ints, chunk: Chunk, job: ReweightedJob) -> list[Copied]:
    extras = job.extras(chunk)
    return [
        copy_rows(start, visit.part.numbers().columns, extras, visit, visit.models >= 0)
        for visit in start.visits(chunk, job, slots)
    ]


def _join(pieces: Sequence[list[Copied]], _: Job) -> list[Copied]:
    return [copy for piece in pieces for copy in piece]


def _separates(rows: Floats, may_move: Flags, direction: Floats) -> bool:
    moved = rows @ direction
    wrong_way = np.where(may_move, -moved, abs(moved)).max()
    return bool(moved.max() > _LEAST_MOVE and wrong_way <= _TIE * moved.max())


def _proved(rows: Floats, may_move: Flags, guess: Floats) -> Floats:
    """Give a direction near a guess that separates one model's rows exactly, or NaN.

    The solver lets rows go the wrong way by its tolerance. Such rows are held still, in turn.
    """
    direction, is_held = guess, ~may_move
    for _ in range(len(guess) + 1):
        if _separates(rows, may_move, direction):
            return direction
        moved = rows @ direction
        if moved.max() <= _LEAST_MOVE:
            break
        is_held = is_held | (moved < -_TIE * moved.max())
        direction = guess - np.linalg.lstsq(rows[is_held], rows[is_held] @ guess, _TIE / 16)[0]
    return np.full(len(guess), np.nan)


def _directions(rows: Floats, may_move: Flags, sizes: Ints) -> Floats:
    """Give each model a direction that separates its rows, or NaN. A model has `sizes` rows.

    The direction must raise some rows that may move, lower none, and leave the others still.
    """
    from scipy import optimize, sparse

    (n_rows, width), bounds = rows.shape, bounds_of(sizes)
    columns = np.arange(len(sizes) * width).reshape(-1, width).repeat(sizes, axis=0)
    moves = sparse.csr_array((rows.ravel(), columns.ravel(), np.arange(n_rows + 1) * width))
    ends, inside = moves[may_move], moves[~may_move]
    found = optimize.linprog(
        -ends.sum(axis=0),
        -ends,
        np.zeros(ends.shape[0]),
        inside,
        np.zeros(inside.shape[0]),
        (-1, 1),
        options={"primal_feasibility_tolerance": 1e-10},
    )
    directions = np.full((len(sizes), width), np.nan)
    for model, (first, stop) in enumerate(pairwise(bounds)):
        own = rows[first:stop], may_move[first:stop]
        if found.success:
            directions[model] = _proved(*own, found.x.reshape(-1, width)[model])
        elif len(sizes) > 1:  # one model's numbers must not fail the others
            directions[model] = _directions(*own, sizes[[model]])[0]
    return directions


def _decide(start: Start, copies: list[Copied], out: Outcomes) -> None:
    n_columns, intercept = start.n_columns, start.models.settings.intercept
    owners = np.concatenate([copy.models.repeat(copy.lengths) for copy in copies])
    values = np.hstack([copy.values for copy in copies])
    used = np.flatnonzero((values[0] > 0) & np.isfinite(values).all(axis=0))
    used = used[np.argsort(owners[used], kind="stable")]
    models, sizes = np.unique(owners[used], return_counts=True)
    bounds, targets = bounds_of(sizes), values[n_columns - 1, used]
    tops = values[-1, used] if start.settings.has_extras else 1.0  # the trials
    is_top = (targets == tops) & (start.settings.family != families.POISSON)
    may_move = is_top | (targets == 0)

    rows = values[: n_columns - 1, used].T
    if intercept:  # take off the value nearest to zero, which rounds no other and keeps ties
        least, most = (join.reduceat(rows, bounds[:-1]) for join in (np.minimum, np.maximum))
        rows = rows - np.clip(0, least, most).repeat(sizes, axis=0)
    rows[:, 0] = intercept
    is_kept = ~np.isnan(start.models.solution.estimates[models])
    rows[:, 1 - intercept :] *= is_kept.repeat(sizes, axis=0)
    largest = np.maximum.reduceat(abs(rows), bounds[:-1])
    largest[largest == 0] = np.inf
    rows /= largest.repeat(sizes, axis=0)
    # Each row's largest entry becomes 1, and its end of the range lies upward.
    rows /= (np.where(is_top, 1, -1) * np.maximum(abs(rows).max(axis=1), 1e-300))[:, None]
    for span in workers.balanced_spans(sizes * n_columns, _PROGRAM_CELLS):
        some = slice(bounds[span.start], bounds[span.stop])
        directions = _directions(rows[some], may_move[some], sizes[span]) / largest[span]
        is_separated = ~np.isnan(directions[:, 0])
        out.results[models[span][is_separated], records.OUTCOME] = records.SEPARATED
        out.estimates[models[span][is_separated]] = directions[is_separated]


def find_separated(
    start: Start, job: ReweightedJob, is_doubted: Flags, at_hand: Chunk | None, out: Outcomes
) -> None:
    """Give each doubted model that is separated that outcome, and its direction."""
    doubted = np.flatnonzero(is_doubted)
    cells = start.group_sizes(doubted).astype(np.int64) * start.n_columns
    for span in workers.balanced_spans(cells, COPIED_CELLS // 4):
        is_wanted = np.zeros_like(is_doubted)
        is_wanted[doubted[span]] = True
        of_chunk = functools.partial(_copy_chunk, start, numbered(is_wanted))
        copies, _, _ = reduce_chunks(job, "Reweighting", of_chunk, _join, at_hand=at_hand)
        _decide(start, copies, out)
