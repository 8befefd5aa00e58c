"""Forward and mixed steps, which extend their factor as each term enters.

A model keeps what is left of each column, and of the target, outside its members' span. A column
enters by one step of modified Gram-Schmidt, which costs O(p²) where a new factor costs O(p³).
If terms may also leave, each member has its dual, as in `elimination.py`, and each other column
has its coordinates in the same place. When a term does leave, the model starts again.
"""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.selection.active_set import add_run, clear
from fastols_kernels.selection.elimination import rise_without
from fastols_kernels.selection.subsets import (
    IN,
    OUT,
    Bytes,
    Copy,
    Terms,
    UnitFactor,
    add_multiple,
    copy_listed,
    dot,
    eliminate,
    neighbours,
)
from fastols_kernels.simd.primitives import LANES


class Remainders(NamedTuple):
    """A row for each model: the subset that it had at its last step."""

    columns: Floats  # laid out as a unit factor
    noises: Floats
    vectors: Floats  # duals and coordinates. They have no length if no term may leave
    members: Bytes
    ranks: Ints  # -1 before the first step


@inline
def _restart(unit_factor: UnitFactor, terms: Terms, left: UnitFactor, held: Bytes) -> None:
    length = (terms.n_columns + 1) * left.pitch
    clear(left.columns, 0, length)
    add_run(1.0, unit_factor.columns, 0, left.columns, 0, length)
    for column in range(terms.n_columns + 1):
        left.noise[column] = unit_factor.noise[column]
    for term in range(terms.n_terms):
        held[term] = OUT


@inline
def _enter(
    terms: Terms,
    column: int,
    held: Bytes,
    left: UnitFactor,
    vectors: Floats,
    stride: int,
    rank: int,
) -> bool:
    """Project a column out of all that have not entered, unless it is aliased."""
    pitch = left.pitch
    squares = dot(left.columns, column * pitch, column * pitch, pitch)
    if not squares > left.noise[column] ** 2 or rank == pitch:
        return False
    length = math.sqrt(squares)
    for term in range(terms.n_terms + 1):
        is_target = term == terms.n_terms
        for other in range(terms.bounds[term], terms.bounds[term + 1 - is_target] + is_target):
            is_joining = not is_target and terms.bounds[term] <= column < terms.bounds[term + 1]
            if other == column:
                continue
            if (other < column) if is_joining else (not is_target and held[term] == IN):
                entry = -dot(vectors, other * stride, column * stride, stride) / length
            else:
                share = dot(left.columns, column * pitch, other * pitch, pitch) * (1 / squares)
                add_multiple(left.columns, -share, column * pitch, other * pitch, pitch)
                noise = left.noise[other] ** 2 + (share * left.noise[column]) ** 2
                left.noise[other], entry = math.sqrt(noise), share * length
            if stride:
                vectors[other * stride + rank] = entry
    if stride:
        clear(vectors, column * stride, stride)
        vectors[column * stride + rank] = 1 / length
    return True


@inner
def _fit_with(terms: Terms, term: int, left: UnitFactor, copy: Copy) -> tuple[float, int]:
    """Give the RSS with a term added, and the rise in rank."""
    first, width = terms.bounds[term], terms.bounds[term + 1] - terms.bounds[term]
    for slot in range(width):
        copy.listed[slot] = first + slot
    copy_listed(left, terms.n_columns, width, copy)
    rank = eliminate(0, width, width, left.pitch, _with_stride(copy, (width + LANES) & -LANES))
    return dot(copy.columns, width * left.pitch, width * left.pitch, left.pitch), rank


@inline
def _with_stride(copy: Copy, stride: int) -> Copy:
    return Copy(copy.columns, copy.noise, copy.factor, copy.inverse, copy.listed, stride)


@kernel
def fit_after_each(
    unit_factors: Floats,
    noises: Floats,
    terms: Terms,
    owners: Ints,
    members: Bytes,
    wanted: Bytes,
    kept: Remainders,
    copy: Copy,
    rss: Floats,
    ranks: Floats,
) -> None:
    """Write the RSS and rank of each subset with each wanted term added or dropped."""
    size = terms.n_columns
    pitch, stride = unit_factors.shape[1] // (size + 1), kept.vectors.shape[1] // (size + 1)
    for index in range(len(owners)):
        model, subset = owners[index], members[index]
        unit_factor = UnitFactor(unit_factors[model], noises[model], pitch)
        left = UnitFactor(kept.columns[model], kept.noises[model], pitch)
        vectors, held, rank, count = kept.vectors[model], kept.members[model], kept.ranks[model], 0
        for term in range(terms.n_terms):
            rank = -1 if held[term] > subset[term] else rank
            count += subset[term] * (terms.bounds[term + 1] - terms.bounds[term])
        if rank < 0:
            _restart(unit_factor, terms, left, held)
            clear(vectors, 0, (size + 1) * stride)
            rank = 0
        for term in range(terms.n_terms):
            if held[term] != subset[term]:
                for column in range(terms.bounds[term], terms.bounds[term + 1]):
                    rank += _enter(terms, column, held, left, vectors, stride, rank)
                held[term] = IN
        kept.ranks[model] = rank
        if stride and rank < count:  # an aliased member may stand in for one that leaves
            neighbours(unit_factor, terms, subset, wanted[index], copy, rss[index], ranks[index])
            continue
        subset_rss = dot(left.columns, size * pitch, size * pitch, pitch)
        for term in range(terms.n_terms):
            rss[index, term], ranks[index, term] = math.nan, -1.0
            if wanted[index, term] and subset[term] == IN:
                rise = rise_without(terms, term, vectors, _with_stride(copy, stride))
                rss[index, term] = subset_rss + rise
                ranks[index, term] = rank - (terms.bounds[term + 1] - terms.bounds[term])
            elif wanted[index, term]:
                rss[index, term], gain = _fit_with(terms, term, left, copy)
                ranks[index, term] = rank + gain
