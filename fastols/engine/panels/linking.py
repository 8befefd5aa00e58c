"""How the levels of absorbed effects are linked, and the degrees of freedom that follow."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from fastols.engine import workers
from fastols.engine.buffers import check_fits, empty
from fastols_kernels.layout import Flags, Floats, Ints
from fastols_kernels.linear.regroup import Codes
from fastols_kernels.panels import levels as kernels
from fastols_kernels.panels.solving import LINKS_AHEAD, System

ONES = np.empty(0)  # as weights or counts


def recoded(codes: Codes, new_codes: Ints, out: Codes | None = None) -> Codes:
    """Look each code up."""
    out = empty(len(codes), dtype=np.int32) if out is None else out
    kernels.recode(codes, new_codes.astype(np.int32), out)
    return out


def distinct_cells(codes: Sequence[Codes]) -> tuple[Codes, Ints]:
    """Number the distinct combinations of some codes, and give a cell that has each."""
    n_cells = len(codes[0])
    slots = empty(1 << (3 * n_cells // 2).bit_length(), dtype=np.int64)
    slots.fill(-1)
    numbers, examples = empty(n_cells, dtype=np.int32), empty(n_cells, dtype=np.int64)
    n_distinct = kernels.number_distinct(np.column_stack(codes), slots, numbers, examples)
    return numbers, examples[:n_distinct]


def totals_by_code(codes: Codes, values: Floats, n_codes: int, threads: int = 1) -> Floats:
    """Add up the cells' values by code. Each row of `codes` has codes of its own."""
    totals = np.zeros(n_codes)
    threads = threads if codes.size > 2**17 else 1
    workers.run(lambda row: kernels.add_by_code(row, values, totals), list(codes), threads)
    return totals


def without_singletons(codes: Codes, counts: Floats) -> Flags | None:
    """Mark the cells that stay once no level has just one row, unless all do. Lower the counts."""
    if not np.count_nonzero(counts == 1):
        return None
    is_kept = np.ones(codes.shape[1], bool)
    members, waiting = np.zeros(len(counts), np.int64), np.empty(len(counts), np.int32)
    kernels.drop_singletons(codes, counts, members, waiting, is_kept)
    return is_kept


def count_by_group(is_counted: Flags, starts: Ints) -> Ints:
    """Count the marked levels of one effect in each group."""
    return np.diff(np.searchsorted(np.flatnonzero(is_counted[: starts[-1]]), starts))


def is_nested(codes: Codes, clusters: Codes, starts: Ints) -> Flags:
    """Tell for each group whether each level of an effect lies in one cluster."""
    is_split = np.zeros(starts[-1], bool)
    kernels.mark_split(codes, clusters, np.full(starts[-1], -1, np.int32), is_split)
    return count_by_group(is_split, starts) == 0


class Links(NamedTuple):
    """The matrix of the dummies, and for each pair of effects, a label for each level's part."""

    system: System
    parts: dict[tuple[int, int], Codes]

    def lightest(self) -> Floats:
        """Give the least weight of a link between the first two effects, in each group."""
        bounds = self.system.bounds[0, self.system.starts[0]]
        least, has_links = np.full(len(bounds) - 1, np.nan), np.diff(bounds) > 0
        weights = self.system.shared[0, : bounds[-1]]
        least[has_links] = np.minimum.reduceat(weights, bounds[:-1][has_links])
        return least

    def rank(self, is_counted: Sequence[Flags] | None = None) -> Floats:
        """Bound the rank of each group's dummies, or of those of the effects that are marked.

        An effect adds at most its levels, less the connected parts that it forms with any earlier
        one. The best order follows a heaviest spanning tree, by Prim's method. The bound is exact
        for two effects, and with more that are nested in those (Abowd, Creecy and Kramarz 2002).
        """
        starts, has_rows = self.system.starts, self.system.weights > 0
        n_effects, groups = len(starts), np.arange(starts.shape[1] - 1)
        shared = np.zeros((n_effects, n_effects, len(groups)), np.int64)
        for (effect, other), labels in self.parts.items():
            is_root = has_rows & (labels == np.arange(len(labels)))
            shared[effect, other] = shared[other, effect] = count_by_group(is_root, starts[other])
        sizes = np.array([count_by_group(has_rows, row) for row in starts])
        is_left = np.ones(sizes.shape, bool) if is_counted is None else np.array(is_counted)
        redundant, rank = np.zeros_like(sizes), np.zeros(len(groups))
        for _ in range(n_effects):
            chosen = np.where(is_left, redundant, -1).argmax(axis=0)
            rank += is_left[chosen, groups] * (sizes - redundant)[chosen, groups]
            is_left[chosen, groups] = False
            redundant = np.maximum(redundant, shared[chosen, :, groups].T)
        return rank


def link(codes: Codes, cell_weights: Floats, weights: Floats, starts: Ints, threads: int) -> Links:
    """Link the levels of each pair of effects. `weights` has each level's total."""
    pairs, n_cells = list(combinations(range(len(codes)), 2)), codes.shape[1]
    sizes = starts[:, -1] - starts[:, 0]
    what = f"Linking {len(codes):,} effects in {n_cells:,} rows"
    check_fits(12 * len(pairs) * n_cells if len(pairs) > 1 else 0, what, "Absorb fewer effects.")
    # Only the pages of distinct links are ever touched, if the cells are in order.
    partners = empty(len(pairs), n_cells + LINKS_AHEAD, dtype=np.int32)
    shared = empty(len(pairs), n_cells)
    bounds = np.zeros((len(pairs), sizes.max() + 1), np.int64)

    def link_pair(pair: int) -> Codes:
        effect, other = pairs[pair]
        first, latest = int(starts[effect, 0]), np.full(len(weights), -1)
        links = bounds[pair, : sizes[effect] + 1], partners[pair]
        kernels.link_levels(
            codes[effect], codes[other], cell_weights, first, latest, *links, shared[pair]
        )
        labels = np.arange(len(weights), dtype=np.int32)
        kernels.label_parts(first, *links, labels)
        return labels

    labels = workers.run(link_pair, range(len(pairs)), threads if n_cells > 2**15 else 1)
    listed = np.array(pairs, np.int64).reshape(-1, 2)
    system = System(starts, weights, listed, bounds, partners, shared)
    return Links(system, dict(zip(pairs, labels, strict=True)))
