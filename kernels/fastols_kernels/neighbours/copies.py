"""Finds rows that lie at the same place, so that one point can stand for them all."""

from fastols_kernels.compiler.jit import kernel
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.neighbours.votes import Voters
from fastols_kernels.simd.bits import bit_length
from fastols_kernels.simd.memory import address_of, word_at

_MIXER = 0x2545F4914F6CDD1D


@kernel
def find_originals(
    coordinates: Floats, members: Ints, bounds: Ints, table: Ints, originals: Ints
) -> None:
    """Give each member the first member of its group with the same coordinates, by hashing.

    `table` has at least four places for each member of the largest group.
    """
    for group in range(len(bounds) - 1):
        count = bounds[group + 1] - bounds[group]
        n_bits = bit_length(count) + 1
        for slot in range(1 << n_bits if count else 0):
            table[slot] = -1
        for place in range(bounds[group], bounds[group + 1]):
            row, mixed = members[place], 0
            for dim in range(len(coordinates)):
                word = word_at(address_of(coordinates[dim], row))
                mixed = (mixed ^ (mixed >> 29) ^ word ^ (word >> 32)) * _MIXER
            slot = mixed >> (64 - n_bits) & ((1 << n_bits) - 1)
            while table[slot] >= 0:
                is_same = True
                for dim in range(len(coordinates)):
                    is_same &= coordinates[dim, row] == coordinates[dim, table[slot]]
                if is_same:
                    break
                slot = (slot + 1) & ((1 << n_bits) - 1)
            if table[slot] < 0:
                table[slot] = row
            originals[place] = table[slot]


@kernel
def pool_votes(members: Ints, originals: Ints, single: Voters, pooled: Voters) -> None:
    """Sum up the rows of each original, which comes before its copies."""
    for place in range(len(members)):
        row, point = members[place], originals[place]
        weight = single.weights[row] if len(single.weights) else 1.0
        if row == point:
            pooled.counts[point] = pooled.weights[point] = 0.0
            for target in range(len(single.means)):
                pooled.means[target, point] = single.means[target, row]
                pooled.squares[target, point] = 0.0
        before = pooled.weights[point]
        pooled.counts[point] += single.counts[row] if len(single.counts) else 1.0
        pooled.weights[point] += weight
        part = weight / (before + weight)
        for target in range(len(single.means)):
            gap = single.means[target, row] - pooled.means[target, point]
            pooled.means[target, point] += part * gap
            pooled.squares[target, point] += part * before * gap * gap
