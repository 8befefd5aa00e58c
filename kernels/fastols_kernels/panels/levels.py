"""How the levels of absorbed effects meet: singletons, links, connected parts and nesting.

A *cell* is some rows that share a level of every effect. An empty array of weights or of counts
stands for ones.
"""

import numpy as np

from fastols_kernels.compiler.jit import inline, kernel
from fastols_kernels.layout import Flags, Floats, Ints
from fastols_kernels.linear.regroup import Codes

_MIXER = 0x5851F42D4C957F2D


@kernel
def recode(codes: Codes, new_codes: Codes, out: Codes) -> None:
    """Look each code up."""
    for cell in range(len(codes)):
        out[cell] = new_codes[np.uint32(codes[cell])]


@kernel
def add_by_code(codes: Codes, values: Floats, totals: Floats) -> None:
    """Add each cell's value to its code's total."""
    for cell in range(len(codes)):
        totals[np.uint32(codes[cell])] += values[cell] if len(values) else 1.0


@kernel
def number_distinct(codes: Codes, slots: Ints, numbers: Codes, examples: Ints) -> int:
    """Number the distinct rows of `codes` as they first occur, note one of each, and count them.

    `slots` is a hash table of -1, whose size is a power of two above the number of rows.
    """
    n_distinct, last_slot = 0, len(slots) - 1
    for row in range(len(codes)):
        mixed = np.uint64(0)
        for column in range(codes.shape[1]):
            mixed = (mixed + np.uint64(codes[row, column])) * np.uint64(_MIXER)
            mixed ^= mixed >> np.uint64(32)
        slot = np.int64(mixed) & last_slot
        while slots[slot] >= 0:
            is_same = True
            for column in range(codes.shape[1]):
                is_same &= codes[slots[slot], column] == codes[row, column]
            if is_same:
                numbers[row] = numbers[slots[slot]]
                break
            slot = (slot + 1) & last_slot
        else:
            slots[slot] = examples[n_distinct] = row
            numbers[row] = n_distinct
            n_distinct += 1
    return n_distinct


@kernel
def drop_singletons(
    codes: Codes, counts: Floats, members: Ints, waiting: Codes, is_kept: Flags
) -> None:
    """Unmark each cell that is the only row of a level, until there is none, and lower `counts`.

    `members` starts clear. It holds the exclusive or of a level's cells, which names the last one.
    """
    for effect in range(len(codes)):
        for cell in range(codes.shape[1]):
            members[np.uint32(codes[effect, cell])] ^= cell
    n_waiting = 0
    for level in range(len(counts)):
        if counts[level] == 1:
            waiting[n_waiting] = level
            n_waiting += 1
    while n_waiting:
        n_waiting -= 1
        if counts[waiting[n_waiting]] != 1:
            continue
        cell = members[waiting[n_waiting]]
        is_kept[cell] = False
        for effect in range(len(codes)):
            level = codes[effect, cell]
            counts[level] -= 1
            members[level] ^= cell
            if counts[level] == 1:
                waiting[n_waiting] = level
                n_waiting += 1


@kernel
def link_levels(
    owners: Codes,
    partners: Codes,
    cell_weights: Floats,
    first: int,
    latest: Ints,
    bounds: Ints,
    levels: Codes,
    weights: Floats,
) -> None:
    """List each owner's distinct partners, with the weight of the rows that the two share.

    Those of level `first + i` lie from `bounds[i]` to `bounds[i + 1]`. The bounds start clear, and
    `latest` has -1 for each level.
    """
    is_sorted, previous = True, first
    for cell in range(len(owners)):
        bounds[np.uint32(owners[cell] - first + 1)] += 1
        is_sorted &= owners[cell] >= previous
        previous = owners[cell]
    end = 0
    for owner in range(1, len(bounds)):
        start, end = end, end + bounds[owner]
        bounds[owner] = end if is_sorted else start
    if not is_sorted:
        for cell in range(len(owners)):
            cursor = np.uint32(owners[cell] - first + 1)
            place = np.uint64(bounds[cursor])
            bounds[cursor] += 1
            levels[place] = partners[cell]
            if len(cell_weights):
                weights[place] = cell_weights[cell]
        partners, cell_weights = levels, weights[: len(cell_weights)]
    n_links = start = 0
    for owner in range(1, len(bounds)):
        first_link = n_links
        for entry in range(np.uint64(start), np.uint64(bounds[owner])):
            partner = np.uint32(partners[entry])
            weight = cell_weights[entry] if len(cell_weights) else 1.0
            if latest[partner] >= first_link:
                weights[np.uint64(latest[partner])] += weight
            else:
                latest[partner] = n_links
                levels[np.uint64(n_links)], weights[np.uint64(n_links)] = partner, weight
                n_links += 1
        start, bounds[owner] = bounds[owner], n_links


@inline
def _root(parents: Codes, level: int) -> int:
    while parents[level] != level:
        parents[level] = parents[parents[level]]
        level = parents[level]
    return level


@kernel
def label_parts(first: int, bounds: Ints, levels: Codes, parents: Codes) -> None:
    """Label each linked level with the lowest partner in its connected part.

    Every level starts as its own parent.
    """
    for owner in range(len(bounds) - 1):
        if bounds[owner] == bounds[owner + 1]:
            continue
        root = parents[first + owner] = _root(parents, levels[bounds[owner]])
        for link in range(np.uint64(bounds[owner] + 1), np.uint64(bounds[owner + 1])):
            if parents[np.uint32(levels[link])] != root:
                other = _root(parents, levels[link])
                parents[max(root, other)] = min(root, other)
                root = min(root, other)
    for level in range(len(parents)):
        parents[level] = _root(parents, level)


@kernel
def mark_split(codes: Codes, clusters: Codes, first_clusters: Codes, is_split: Flags) -> None:
    """Mark the levels that occur in several clusters. `first_clusters` has -1 for each level."""
    for cell in range(len(codes)):
        level = np.uint32(codes[cell])
        if first_clusters[level] < 0:
            first_clusters[level] = clusters[cell]
        elif first_clusters[level] != clusters[cell]:
            is_split[level] = True
