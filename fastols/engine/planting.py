"""Builds a KD-tree for each group, on all threads."""

import math
from typing import NamedTuple

import numpy as np

from fastols.engine import workers
from fastols.engine.buffers import bounds_of, empty, sizes_of
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.neighbours import copies, forest, ranking
from fastols_kernels.neighbours.forest import LEAF, MOST_LEVELS, NOT_IN_PLACE, Forest
from fastols_kernels.neighbours.votes import Voters
from fastols_kernels.simd.primitives import LANES

_TASK_CELLS = 2**18
_FLAT_POINTS, _FLAT_CELLS = 512, 4096  # the most in a group that needs no tree
_SAMPLE_RUN = 4
_FEWEST_POOLED = 256


class Members(NamedTuple):
    """Some rows, group by group. Group `g` has `rows[bounds[g] : bounds[g + 1]]`, rising."""

    rows: Ints
    bounds: Ints

    def kept(self, is_kept: np.ndarray) -> "Members":
        """Keep the marked members."""
        places = np.flatnonzero(is_kept)
        return Members(self.rows[places], np.searchsorted(places, self.bounds))

    def groups(self) -> Ints:
        """Give each member's group."""
        return np.repeat(np.arange(len(self.bounds) - 1), sizes_of(self.bounds))


class Planted(NamedTuple):
    """Trees whose points are numbered by their first rows."""

    forest: Forest
    voters: Voters
    originals: Ints  # for each member, its point
    is_pooled: bool


def _originals(coordinates: Floats, members: Members, threads: int) -> Ints:
    originals, sizes = empty(len(members.rows), dtype=np.int64), sizes_of(members.bounds)

    def find(span: slice) -> None:
        table = empty(4 * int(sizes[span].max()) + 2, dtype=np.int64)
        bounds = members.bounds[span.start : span.stop + 1]
        copies.find_originals(coordinates, members.rows, bounds, table, originals)

    workers.run(find, workers.balanced_spans(sizes, _TASK_CELLS // len(coordinates)), threads)
    return originals


def _has_many_copies(coordinates: Floats, members: Members) -> bool:
    """Tell whether a typical row has several copies, from a sample in which they would meet."""
    n_rows, n_groups = len(members.rows), len(members.bounds) - 1
    if n_rows <= max(2 * LEAF * n_groups, _FEWEST_POOLED):
        return False
    step = max(int(math.sqrt(n_rows)), 2 * _SAMPLE_RUN)
    starts = np.arange(0, n_rows - step, step)
    starts += starts * starts // step * 7919 % (step - _SAMPLE_RUN)  # out of step with any cycle
    places = (starts[:, None] + np.arange(_SAMPLE_RUN)).ravel()
    sample = Members(members.rows[places], np.searchsorted(places, members.bounds))
    n_repeats = np.count_nonzero(_originals(coordinates, sample, 1) != sample.rows)
    return bool(n_repeats > len(places) ** 2 / n_rows)


def _count_nodes(n_leaves: Ints) -> Ints:
    n_nodes = level = -(-n_leaves // LANES)
    while np.count_nonzero(level > 1):
        level = np.where(level > 1, -(-level // LANES), 0)
        n_nodes = n_nodes + level
    return n_nodes


def forest_bytes(n_rows: int, n_groups: int, n_dims: int) -> int:
    """Bound the memory that building trees takes."""
    return 8 * (n_dims + 1) * (2 * n_rows + n_rows // 8 + n_groups * (LEAF + 2 * LANES + 2))


def _split(trees: Forest, firsts: Ints, counts: Ints, most: int) -> None:
    n_rows = int(counts.max()) * LEAF
    work = forest.Scratch(
        empty(n_rows * (trees.n_dims + 1) + LEAF),
        empty(ranking.spare_size(n_rows)),
        empty(n_rows // LANES, dtype=np.int64),
        np.empty(3 * MOST_LEVELS, np.int64),
    )
    forest.split(trees, firsts, counts, most, work)


def _split_large(trees: Forest, most: int, threads: int) -> Ints:
    """Split trees, two levels a round, into ranges of at most `most` leaves. Give their edges."""
    edges = trees.first_leaves
    while len(large := (sizes_of(edges) > most).nonzero()[0]):
        ranges = [
            (first, stop, 1 << max((stop - first - 1).bit_length() - 2, 0))
            for first, stop in zip(edges[large].tolist(), edges[large + 1].tolist(), strict=True)
        ]
        workers.run(
            lambda cut: _split(trees, np.array(cut[:1]), np.array([cut[1] - cut[0]]), cut[2]),
            ranges,
            threads,
        )
        edges = np.union1d(edges, np.concatenate([np.arange(*cut) for cut in ranges]))
    return edges


def _in_place(coordinates: Floats, members: Members, most: int, threads: int) -> Ints:
    """Give the first row of each group that needs no copy."""
    first_rows = np.empty(len(members.bounds) - 1, np.int64)

    def find(span: slice) -> None:
        bounds = members.bounds[span.start : span.stop + 1]
        forest.find_in_place(coordinates, members.rows, bounds, most, first_rows[span])

    sizes = np.minimum(sizes_of(members.bounds), most)
    workers.run(find, workers.balanced_spans(sizes, _TASK_CELLS), threads)
    return first_rows


def _grow(
    coordinates: Floats,
    roundings: Floats,
    counts: Floats,
    members: Members,
    is_scaled: bool,
    threads: int,
) -> Forest:
    n_dims, most_flat = len(coordinates), min(_FLAT_POINTS, _FLAT_CELLS // len(coordinates)) // LEAF
    first_rows = _in_place(coordinates, members, 0 if is_scaled else most_flat * LEAF, threads)
    n_leaves = np.where(first_rows == NOT_IN_PLACE, -(-sizes_of(members.bounds) // LEAF), 0)
    # Queries are sorted by node, so even a group with no leaves has one.
    first_leaves, first_nodes = (
        bounds_of(n_leaves),
        bounds_of(_count_nodes(np.maximum(n_leaves, 1))),
    )
    trees = Forest(
        empty(int(first_leaves[-1] * (n_dims + 1) + 1) * LEAF),
        empty(int(first_nodes[-1]) * n_dims * 2 * LANES),
        first_leaves,
        first_nodes,
        empty(len(n_leaves) * n_dims),
        empty(len(n_leaves) * n_dims),
        empty(len(n_leaves) * n_dims),
        coordinates,
        first_rows,
        sizes_of(members.bounds),
        n_dims,
        is_scaled,
        most_flat,
    )
    task_leaves = max(_TASK_CELLS // (LEAF * (n_dims + 1)), 1)
    spans = workers.balanced_spans(n_leaves, task_leaves)
    workers.run(
        lambda span: forest.fill(trees, roundings, counts, *members, span.start, span.stop),
        spans,
        threads,
    )
    if n_leaves.max(initial=0) <= trees.most_flat:
        return trees
    most = max(task_leaves, trees.most_flat, int(first_leaves[-1]) // (2 * threads))
    edges = _split_large(trees, most, threads)
    owners = np.searchsorted(first_leaves, edges[:-1], "right") - 1
    is_tree = np.append(n_leaves, 0)[owners] > trees.most_flat
    firsts, sizes = edges[:-1][is_tree], sizes_of(edges)[is_tree]
    workers.run(
        lambda span: _split(trees, firsts[span], sizes[span], 1),
        workers.balanced_spans(sizes, task_leaves),
        threads,
    )
    workers.run(
        lambda span: forest.fit_boxes(
            trees, span.start, span.stop, np.empty(MOST_LEVELS, np.int64)
        ),
        spans,
        threads,
    )
    return trees


def plant(
    coordinates: Floats,
    roundings: Floats,
    voters: Voters,
    members: Members,
    is_scaled: bool,
    threads: int,
) -> Planted:
    """Build each group's tree. Rows at the same place become one point, if there are many."""
    originals, is_pooled = members.rows, _has_many_copies(coordinates, members)
    if is_pooled:
        originals, shape = _originals(coordinates, members, threads), voters.means.shape
        single, voters = voters, Voters(empty(*shape), empty(*shape), *empty(2, shape[1]))
        workers.run(
            lambda span: copies.pool_votes(members.rows[span], originals[span], single, voters),
            [
                slice(members.bounds[span.start], members.bounds[span.stop])
                for span in workers.balanced_spans(sizes_of(members.bounds), _TASK_CELLS)
            ],
            threads,
        )
        members = members.kept(originals == members.rows)
    trees = _grow(coordinates, roundings, voters.counts, members, is_scaled, threads)
    return Planted(trees, voters, originals, is_pooled)
