"""Gives each part of a group a slot, and merges the parts' states into the group's own slot."""

from typing import NamedTuple

import numpy as np

from fastols.engine import workers
from fastols.engine.buffers import ranges
from fastols.engine.scratch import reused
from fastols_kernels.layout import Floats, Ints, round_up
from fastols_kernels.linalg import householder
from fastols_kernels.linalg.packs import widest_pack
from fastols_kernels.linalg.tiles import Tile, new_tile
from fastols_kernels.linear import merge
from fastols_kernels.linear.merge import Pairs

_TASK_COST = 2**22


class Slots(NamedTuple):
    """One part of group `g` has slot `g`. The others have spare slots, after the groups'."""

    of_parts: Ints
    spare_groups: Ints
    n_groups: int


def assign_slots(groups: Ints, n_groups: int) -> Slots:
    """Give a slot to each part, given its group. Every group has a part."""
    if len(groups) == n_groups:
        return Slots(groups, groups[:0], n_groups)
    if (groups[1:] >= groups[:-1]).all():
        others = np.flatnonzero(groups[1:] == groups[:-1])
    else:
        parts, owners = np.arange(len(groups)), np.empty(n_groups, np.int64)
        owners[groups] = parts
        others = np.flatnonzero(owners[groups] != parts)
    slots = groups.copy()
    slots[others] = np.arange(n_groups, len(groups))
    return Slots(slots, groups[others], n_groups)


@reused
def _scratch(n_columns: int) -> tuple[Tile, householder.Reflectors, merge.Workspace]:
    width = widest_pack(n_columns)
    capacity = round_up(n_columns) if width > 1 else householder.tile_capacity(n_columns)
    return (
        new_tile(n_columns, capacity),
        householder.new_reflectors(n_columns),
        merge.new_workspace(n_columns, width),
    )


def merge_pairs(states: Floats, pairs: Pairs, n_columns: int, threads: int, out: Floats) -> None:
    """Merge pairs of rows of `states` into rows of `out`."""

    def merge_span(span: slice) -> None:
        some = Pairs._make(field[span] for field in pairs)
        merge.merge_pairs(states, some, *_scratch(n_columns), out)

    count, cost = len(pairs.outs), n_columns**3 + 500
    workers.run(merge_span, workers.spans(count, _TASK_COST // cost), threads, count * cost)


def merge_slots(states: Floats, slots: Slots, n_columns: int, threads: int) -> Floats:
    """Merge states shaped (slots, targets, state) in place, and give those of the groups."""
    n_spare, (n_slots, n_targets, size) = len(slots.spare_groups), states.shape
    if not n_spare:
        return states
    if 64 * n_spare < slots.n_groups:
        split, counts = np.unique(slots.spare_groups, return_counts=True)
    else:
        split = np.flatnonzero(counts := np.bincount(slots.spare_groups))
        counts = counts[split]
    order = np.argsort(np.concatenate([split, slots.spare_groups]), kind="stable")
    parts = np.concatenate([split, np.arange(slots.n_groups, n_slots)])[order]
    sizes, flat = counts + 1, states.reshape(-1, size)
    places = ranges(0, sizes)
    for _ in range(int(sizes.max() - 1).bit_length()):  # each round halves every group's parts
        seconds = np.flatnonzero(places & 1)
        kept, other = (
            (parts[side, None] * n_targets + np.arange(n_targets)).ravel()
            for side in (seconds - 1, seconds)
        )
        merge_pairs(flat, Pairs(kept, other, kept, np.empty(0)), n_columns, threads, flat)
        parts, places = parts[places & 1 == 0], places[places & 1 == 0] >> 1
    merged = states[: slots.n_groups]
    return merged.copy() if 4 * n_spare > slots.n_groups else merged
