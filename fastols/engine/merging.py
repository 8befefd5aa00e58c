"""Gives each part of a group a slot, and merges the parts' states into the group's own slot."""

from typing import NamedTuple

import numpy as np

from fastols.engine import workers
from fastols_kernels import householder
from fastols_kernels.layout import Floats, Ints, aligned
from fastols_kernels.merge import merge_states
from fastols_kernels.tiles import new_tile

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
    parts = np.arange(len(groups))
    owners = np.empty(n_groups, np.int64)
    owners[groups] = parts
    others = np.flatnonzero(owners[groups] != parts)
    slots = groups.copy()
    slots[others] = n_groups + parts[: len(others)]
    return Slots(slots, groups[others], n_groups)


def merge_slots(states: Floats, slots: Slots, n_columns: int, threads: int) -> Floats:
    """Merge states shaped (slots, targets, state) in place, and give those of the groups."""
    n_spare, (n_slots, n_targets, size) = len(slots.spare_groups), states.shape
    if not n_spare:
        return states
    split = np.unique(slots.spare_groups)
    order = np.argsort(np.concatenate([split, slots.spare_groups]), kind="stable")
    parts = np.concatenate([split, np.arange(slots.n_groups, n_slots)])[order]
    starts = np.flatnonzero(order < len(split))
    targets = np.arange(n_targets)[:, None]
    rows = (parts * n_targets + targets).ravel()
    bounds = np.append(starts + len(parts) * targets, len(rows))

    def merge(span: slice) -> None:
        merge_states(
            states.reshape(-1, size),
            rows,
            bounds[span.start : span.stop + 1],
            new_tile(n_columns, householder.tile_capacity(n_columns)),
            householder.new_reflectors(n_columns),
            aligned(size)[0],
        )

    cost = n_spare * n_targets * (n_columns**3 + 2000)
    n_models = len(bounds) - 1
    workers.run(merge, workers.spans(n_models, n_models * _TASK_COST // cost), threads, cost)
    merged = states[: slots.n_groups]
    return merged.copy() if 4 * n_spare > slots.n_groups else merged
