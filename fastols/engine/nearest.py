"""Finds queries' neighbours on all threads, by trees or by brute force, whichever is quicker."""

import threading
from collections.abc import Callable, Iterator

import numpy as np

from fastols.engine import workers
from fastols.engine.buffers import empty
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.neighbours import nearest, ranking, screening
from fastols_kernels.neighbours.flat import pack_scratch_size
from fastols_kernels.neighbours.forest import LEAF, MOST_LEVELS, Forest
from fastols_kernels.neighbours.keys import (
    CHEBYSHEV,
    EUCLIDEAN,
    MANHATTAN,
    QUERY_BITS,
    UNANSWERABLE,
    Found,
    Queries,
)
from fastols_kernels.neighbours.nearest import Block
from fastols_kernels.neighbours.screening import SCREENED, Screen
from fastols_kernels.simd.primitives import LANES

METRICS = {"euclidean": EUCLIDEAN, "manhattan": MANHATTAN, "chebyshev": CHEBYSHEV}
_PLACING_ROWS = 2**15
_TASK_QUERIES, _FEWEST_QUERIES = 2**13, 64
_TRIAL_QUERIES, _TRIAL_STEP = 3, 10
_FOUND_CAPACITY = 2**16
_BLOCK_QUERIES, _SCREENED_DIMS = 64, 8
_BRIEF = 2**24  # differences that are not worth sharing among threads


def make_queries(
    forest: Forest,
    coordinates: Floats,
    rows: Ints,
    groups: Ints,
    is_rounded: Floats,
    depths: Ints,
    metric: str,
    threads: int,
) -> Queries:
    """Make queries of some rows, in an order that keeps each leaf in cache.

    A row is passed over if it is not finite, if its group is -1, or if that group's depth is 0.
    """
    points, order = empty(len(rows) * (forest.n_dims + 1)), empty(len(rows), dtype=np.int64)
    queries = Queries(points, groups, order, depths, METRICS[metric])

    def place(span: slice) -> None:
        levels = np.empty(MOST_LEVELS, np.int64)
        nearest.place_queries(
            forest, coordinates, rows, is_rounded, queries, span.start, span.stop, levels
        )

    workers.run(place, workers.spans(len(rows), _PLACING_ROWS), threads)
    if np.count_nonzero(order[1:] < order[:-1]):
        order.sort()
    return queries._replace(order=order[: order.searchsorted(UNANSWERABLE)])


def numbers_of(queries: Queries) -> Ints:
    """Give the place that each query had among the rows."""
    return queries.order & QUERY_BITS


def _new_found(capacity: int, n_queries: int) -> Found:
    keys, points = empty(2, capacity + 2 * LEAF)
    spare = empty(ranking.spare_size(capacity))
    return Found(keys, points, np.empty(n_queries, np.int64), spare, capacity)


def _is_screened(forest: Forest, metric: int) -> bool:
    return metric == EUCLIDEAN and forest.n_dims >= _SCREENED_DIMS


def _make_screen(forest: Forest, metric: int) -> Screen:
    """Give the float32 copy of a forest, or an empty one where it would not pay."""
    if not _is_screened(forest, metric):
        return Screen(np.empty(0), np.empty(0))
    n_frames = len(forest.first_leaves) * (forest.n_dims + 1)
    screen = Screen(empty(len(forest.leaves) // 2), empty(n_frames))
    screening.copy_forest(forest, screen)
    return screen


def _new_block(room: int, found: Found, n_dims: int, screen: Screen) -> Block:
    size = max(min(_BLOCK_QUERIES, found.capacity // (2 * room)) // SCREENED, 1) * SCREENED
    (counts, limits), (bounds, lengths) = np.empty((2, size), np.int64), np.empty((2, size))
    (points, singles), kept = np.zeros((2, size * (n_dims + 1))), _new_found(size * room, 0)
    return Block(
        points,
        bounds,
        counts,
        limits,
        kept,
        screen,
        singles,
        lengths,
        len(screen.leaves) > 0,
        size,
        room,
    )


def _search_trees(forest: Forest, queries: Queries, found: Found) -> tuple[int, int]:
    levels, waiting = np.empty(MOST_LEVELS, np.int64), np.empty(MOST_LEVELS * LANES)
    scratch = empty(pack_scratch_size(forest))
    return nearest.search_trees(forest, queries, levels, waiting, scratch, found)


def _trees_lose(forest: Forest, queries: Queries, found: Found) -> bool:
    """Tell, from the leaves that a few queries scan, whether brute force would be quicker."""
    step, n_dims = len(queries.order) // _TRIAL_QUERIES, forest.n_dims
    if step < _TRIAL_STEP:
        return False
    trial = queries._replace(order=queries.order[step // 2 :: step][:_TRIAL_QUERIES].copy())
    groups = queries.groups[numbers_of(trial)]
    n_leaves = forest.first_leaves[groups + 1] - forest.first_leaves[groups]
    if SCREENED * (groups[1] - groups[0]) > step:  # a group's queries would not fill the registers
        return False
    n_done, n_scanned = _search_trees(forest, trial, found)
    # The costs are in about a nanosecond each. A tree's leaves come from afar, for one query.
    per_leaf = n_dims * (0.4 if _is_screened(forest, queries.metric) else 1)
    return bool(n_scanned * (4 * n_dims + 8) > (n_leaves[: n_done + 1] * per_leaf + 120).sum())


def _batches(
    forest: Forest, queries: Queries, screen: Callable[[], Screen]
) -> Iterator[tuple[Queries, Found]]:
    """Give a task's queries with their neighbours, as many at a time as stay in cache."""
    first, last = (queries.groups[queries.order[end] & QUERY_BITS] for end in (0, -1))
    room, by_blocks = 4 * (int(queries.depths[first : last + 1].max()) + LEAF), None
    while len(queries.order):
        capacity = max(min(_FOUND_CAPACITY, len(queries.order) * room), 2 * SCREENED * room)
        capacity += forest.most_flat * LEAF
        found = _new_found(capacity, len(queries.order))
        by_blocks = _trees_lose(forest, queries, found) if by_blocks is None else by_blocks
        if by_blocks:
            block = _new_block(room, found, forest.n_dims, screen())
            n_done = nearest.search_blocks(forest, queries, block, found)
        else:
            n_done, _ = _search_trees(forest, queries, found)
        if n_done:
            yield queries._replace(order=queries.order[:n_done]), found
        else:
            room *= 4  # many points tie
        queries = queries._replace(order=queries.order[n_done:])


def search(
    forest: Forest,
    queries: Queries,
    consume: Callable[[Queries, Found], workers.Result],
    threads: int,
) -> list[workers.Result]:
    """Pass each batch of queries and their neighbours to `consume`, on any thread."""
    n_queries = len(queries.order)
    cost = n_queries * len(forest.leaves) // max(len(queries.depths), 1) + 8000 * n_queries
    most = min(
        max(n_queries // 8, _FEWEST_QUERIES, n_queries * _BRIEF // (cost + 1)), _TASK_QUERIES
    )

    lock, screens = threading.Lock(), list[Screen]()

    def screen() -> Screen:
        with lock:
            if not screens:
                screens.append(_make_screen(forest, queries.metric))
            return screens[0]

    def task(span: slice) -> list[workers.Result]:
        share = queries._replace(order=queries.order[span])
        return [consume(*batch) for batch in _batches(forest, share, screen)]

    results = workers.run(task, workers.spans(n_queries, most), threads, cost)
    return [result for batch in results for result in batch]
