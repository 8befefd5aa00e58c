"""Backward elimination, which updates the inverse of its factor at each step.

A column's *dual* is its row of that inverse. With c the target's effects, the column's estimate is
dual · c, and dropping it raises the RSS by (dual · c)² / |dual|². Dropping it also projects its
dual out of the other duals and out of c, so a step costs O(p²) where a new factor costs O(p³).
"""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.selection.active_set import add_run, clear
from fastols_kernels.selection.subsets import (
    IN,
    Bytes,
    Copy,
    Terms,
    UnitFactor,
    add_multiple,
    dot,
    evaluate,
    invert,
    neighbours,
)

# A dual that keeps less of its squared length has lost digits, and the factor is made anew.
_CANCELLED = 1e-6


class Duals(NamedTuple):
    """A row for each model: the subset that it had at its last step."""

    vectors: Floats  # a dual for each column, and then the effects
    members: Bytes
    rss: Floats  # NaN if there are no duals: before the first step, and while a member is aliased


@inline
def _make_duals(
    unit_factor: UnitFactor, terms: Terms, members: Bytes, copy: Copy, vectors: Floats
) -> float:
    """Factor a subset and write its duals. Give its RSS, or NaN if it is short of full rank."""
    rss, rank, count = evaluate(unit_factor, terms, members, copy)
    if rank < count:
        return math.nan
    invert(0, count, copy)
    stride = copy.stride
    clear(vectors, 0, (terms.n_columns + 1) * stride)
    for slot in range(count):
        copy.inverse[slot * stride + count] = 0.0
        add_run(1.0, copy.inverse, slot * stride, vectors, copy.listed[slot] * stride, stride)
        vectors[terms.n_columns * stride + slot] = copy.factor[slot * stride + count]
    return rss


@inner
def _project_out(vectors: Floats, column: int, other: int, squares: float, stride: int) -> float:
    """Project one vector out of another, and give the squared length that it loses."""
    along = dot(vectors, column * stride, other * stride, stride)
    add_multiple(vectors, -along / squares, column * stride, other * stride, stride)
    return along * along / squares


@inline
def _drop(terms: Terms, term: int, held: Bytes, vectors: Floats, stride: int) -> float:
    """Drop a term from the duals. Give the rise in the RSS, or NaN if digits were lost."""
    rise = 0.0
    for column in range(terms.bounds[term], terms.bounds[term + 1]):
        squares = dot(vectors, column * stride, column * stride, stride)
        rise += _project_out(vectors, column, terms.n_columns, squares, stride)
        for member in range(terms.n_terms):
            first = column + 1 if member == term else terms.bounds[member]
            for other in range(first, terms.bounds[member + 1] if held[member] == IN else 0):
                lost = _project_out(vectors, column, other, squares, stride)
                if dot(vectors, other * stride, other * stride, stride) < _CANCELLED * lost:
                    return math.nan
    return rise


@inline
def rise_without(terms: Terms, term: int, vectors: Floats, copy: Copy) -> float:
    """Give the rise in the RSS that dropping a term would cause."""
    stride, first, effects = copy.stride, terms.bounds[term], terms.n_columns * copy.stride
    width, spare = terms.bounds[term + 1] - first, copy.inverse
    if width == 1:
        squares = dot(vectors, first * stride, first * stride, stride)
        return dot(vectors, first * stride, effects, stride) ** 2 / squares
    clear(spare, 0, (width + 1) * stride)
    add_run(1.0, vectors, first * stride, spare, 0, width * stride)
    add_run(1.0, vectors, effects, spare, width * stride, stride)
    rise = 0.0
    for column in range(width):
        squares = dot(spare, column * stride, column * stride, stride)
        rise += _project_out(spare, column, width, squares, stride)
        for other in range(column + 1, width):
            _project_out(spare, column, other, squares, stride)
    return rise


@kernel
def fit_without_each(
    unit_factors: Floats,
    noises: Floats,
    terms: Terms,
    owners: Ints,
    members: Bytes,
    wanted: Bytes,
    duals: Duals,
    copy: Copy,
    rss: Floats,
    ranks: Floats,
) -> None:
    """Write the RSS and rank of each subset without each wanted term.

    A model's subset must be part of the one that it had in the last call.
    """
    for index in range(len(owners)):
        model, subset = owners[index], members[index]
        unit_factor = UnitFactor(
            unit_factors[model], noises[model], unit_factors.shape[1] // (terms.n_columns + 1)
        )
        vectors, held, rank = duals.vectors[model], duals.members[model], 0
        for term in range(terms.n_terms):
            if held[term] != subset[term] and not math.isnan(duals.rss[model]):
                duals.rss[model] += _drop(terms, term, held, vectors, copy.stride)
            held[term] = subset[term]
            rank += subset[term] * (terms.bounds[term + 1] - terms.bounds[term])
        if math.isnan(duals.rss[model]):
            duals.rss[model] = _make_duals(unit_factor, terms, subset, copy, vectors)
        if math.isnan(duals.rss[model]):
            neighbours(unit_factor, terms, subset, wanted[index], copy, rss[index], ranks[index])
            continue
        for term in range(terms.n_terms):
            rss[index, term], ranks[index, term] = math.nan, -1.0
            if wanted[index, term]:
                rss[index, term] = duals.rss[model] + rise_without(terms, term, vectors, copy)
                ranks[index, term] = rank - (terms.bounds[term + 1] - terms.bounds[term])
