"""Fitting subsets of a model's columns, from its state alone.

A *unit factor* is a short matrix with the same cross-products as the model's centred columns. Each
column is `pitch` long and has unit length, and the target's comes last. So an RSS here is a
share of the total. Subsets are fitted by modified Gram-Schmidt on a copy, which is as accurate
as QR. A *term* is a run of columns, and a subset is a byte for each term.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import SHIFT, Floats, Ints, aligned, round_up
from fastols_kernels.linalg.packs import factor_row
from fastols_kernels.linear.solve import FACTOR_NOISE, Settings, input_rounding
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    first_lanes,
    lane_of,
    load,
    multiply_add,
    splat,
    store,
    total,
    unit_scale,
    where,
)

Bytes = NDArray[np.int8]

OUT, IN, FREE = range(3)
PERFECT = 1e-27  # a smaller RSS is rounding, and counts as this


class Terms(NamedTuple):
    """What may be chosen."""

    bounds: Ints  # term t is columns bounds[t] to bounds[t + 1]
    needs: Ints  # pairs: a term, then one that it cannot be without
    n_needs: int
    n_terms: int
    n_columns: int
    min_size: int
    max_size: int


class UnitFactor(NamedTuple):
    """One model's columns, and how much of each may be rounding."""

    columns: Floats
    noise: Floats
    pitch: int


class Copy(NamedTuple):
    """Scratch: some of a unit factor's columns in slots, with the target after them."""

    columns: Floats
    noise: Floats  # squared
    factor: Floats  # row by row, `stride` apart; an aliased slot's row is zero
    inverse: Floats
    listed: Ints  # each slot's column
    stride: int


def new_copy(n_columns: int, pitch: int) -> Copy:
    """Allocate the scratch."""
    stride = round_up(n_columns + 1)
    columns, noise, factor, inverse = aligned(stride * pitch, stride, stride**2, stride**2)
    return Copy(columns, noise, factor, inverse, np.empty(stride, np.int64), stride)


@inline
def dot(values: Floats, first: int, second: int, length: int) -> float:
    """Multiply two runs of whole vectors."""
    result = splat(0.0)
    for part in range(length // LANES):
        result = multiply_add(
            load(values, first + part * LANES), load(values, second + part * LANES), result
        )
    return lane_of(total(result), 0)


@kernel
def make_unit_factors(
    states: Floats,
    settings: Settings,
    means: Floats,
    norms: Floats,
    noises: Floats,
    unit_factors: Floats,
) -> None:
    """Write each state's unit factor, means and lengths. Mere rounding becomes zeros."""
    precision, intercept, size = settings.precision, settings.intercept, len(settings.precision)
    pitch, corner = unit_factors.shape[1] // (size - 1), factor_row(0, size)
    for model in range(len(states)):
        state, unit_factor = states[model], unit_factors[model]
        for part in range(unit_factors.shape[1] // LANES):
            store(unit_factor, part * LANES, 0.0)
        for column in range(1, size):
            at = (column - 1) * pitch
            top = state[corner + column] + state[corner] * state[SHIFT + column]
            means[model, column - 1] = (
                state[SHIFT + column] + state[corner + column] / state[corner]
            )
            unit_factor[at] = 0.0 if intercept else top
            magnitude = abs(unit_factor[at])
            for row in range(1, column + 1):
                unit_factor[at + row] = state[factor_row(row, size) + column]
                magnitude += abs(unit_factor[at + row])
            norms[model, column - 1] = magnitude
            rounding = input_rounding(settings, column, splat(abs(top)), splat(state[corner]))
            noises[model, column - 1] = lane_of(rounding, 0) + FACTOR_NOISE * abs(
                state[corner + column]
            )
        for column in range(size - 1):
            at, scale, squares = column * pitch, unit_scale(norms[model, column]), splat(0.0)
            for part in range(pitch // LANES):
                entry = load(unit_factor, at + part * LANES) * scale
                squares = multiply_add(entry, entry, squares)
            norm = math.sqrt(lane_of(total(squares), 0)) / lane_of(scale, 0)
            noise = noises[model, column] / norm + precision[column + 1] + FACTOR_NOISE
            is_real = first_lanes(LANES if noise < 1.0 else 0)
            for part in range(pitch // LANES):
                store(
                    unit_factor,
                    at + part * LANES,
                    where(is_real, load(unit_factor, at + part * LANES) * (1 / norm), 0.0),
                )
            norms[model, column], noises[model, column] = (
                (norm, noise) if noise < 1.0 else (0.0, 0.0)
            )


@inline
def add_multiple(values: Floats, times: float, source: int, target: int, length: int) -> None:
    """Add a multiple of one run of whole vectors to another."""
    for part in range(length // LANES):
        at = target + part * LANES
        store(
            values, at, multiply_add(times, load(values, source + part * LANES), load(values, at))
        )


@inner
def list_columns(terms: Terms, roles: Bytes, role: int, count: int, listed: Ints) -> int:
    """List the columns of the terms in a role after `count` others, and give the new count."""
    for term in range(terms.n_terms):
        for column in range(
            terms.bounds[term], terms.bounds[term + 1] if roles[term] == role else 0
        ):
            listed[count] = column
            count += 1
    return count


@inner
def copy_listed(unit_factor: UnitFactor, target: int, count: int, copy: Copy) -> None:
    """Copy the listed columns into their slots, and then the target."""
    copy.listed[count] = target
    for slot in range(count + 1):
        column = copy.listed[slot]
        copy.noise[slot] = unit_factor.noise[column] ** 2
        for part in range(unit_factor.pitch // LANES):
            store(
                copy.columns,
                slot * unit_factor.pitch + part * LANES,
                load(unit_factor.columns, column * unit_factor.pitch + part * LANES),
            )


@inner
def eliminate(first: int, stop: int, count: int, pitch: int, copy: Copy) -> int:
    """Project the slots `first:stop` out of all later ones, and count those not aliased."""
    rank = 0
    for slot in range(first, stop):
        row, squares = slot * copy.stride, dot(copy.columns, slot * pitch, slot * pitch, pitch)
        for part in range(copy.stride // LANES):
            store(copy.factor, row + part * LANES, 0.0)
        if not squares > copy.noise[slot]:
            continue
        rank += 1
        length, reciprocal = math.sqrt(squares), 1 / squares
        copy.factor[row + slot] = length
        for later in range(slot + 1, count + 1):
            share = dot(copy.columns, slot * pitch, later * pitch, pitch) * reciprocal
            add_multiple(copy.columns, -share, slot * pitch, later * pitch, pitch)
            copy.factor[row + later] = share * length
            copy.noise[later] += share * share * copy.noise[slot]
    return rank


@inner
def invert(first: int, stop: int, copy: Copy) -> None:
    """Invert the factor's slots `first:stop`, and put minus their coefficients in column `stop`."""
    stride = copy.stride
    for slot in range(stop, first - 1, -1):
        row, low = slot * stride, slot & -LANES
        for part in range(stride // LANES):
            store(copy.inverse, row + part * LANES, 0.0)
        pivot = copy.factor[row + slot] if slot < stop else 1.0
        if pivot > 0.0:
            copy.inverse[row + slot] = 1 / pivot
            for later in range(stop, slot, -1):
                times = -copy.factor[row + later] * (1 / pivot)
                add_multiple(copy.inverse, times, later * stride + low, row + low, stride - low)


@inner
def evaluate(
    unit_factor: UnitFactor, terms: Terms, members: Bytes, copy: Copy
) -> tuple[float, int, int]:
    """Fit a subset, and give its RSS, its rank and its count of columns."""
    count = list_columns(terms, members, IN, 0, copy.listed)
    copy_listed(unit_factor, terms.n_columns, count, copy)
    rank = eliminate(0, count, count, unit_factor.pitch, copy)
    return (
        dot(copy.columns, count * unit_factor.pitch, count * unit_factor.pitch, unit_factor.pitch),
        rank,
        count,
    )


@kernel
def drop_rounding(unit_factors: Floats, noises: Floats, models: Ints, copy: Copy) -> None:
    """In some unit factors, make each aliased column exactly a combination of earlier ones."""
    size = noises.shape[1] - 1
    pitch = unit_factors.shape[1] // (size + 1)
    for index in range(len(models)):
        model = models[index]
        unit_factor = unit_factors[model]
        for column in range(size):
            copy.listed[column] = column
        copy_listed(UnitFactor(unit_factor, noises[model], pitch), size, size, copy)
        eliminate(0, size, size, pitch, copy)
        for at in range(0, unit_factors.shape[1], LANES):
            store(unit_factor, at, 0.0)
        row = 0
        for slot in range(size):
            if copy.factor[slot * copy.stride + slot] > 0.0 and row < pitch:
                for column in range(slot, size + 1):
                    unit_factor[column * pitch + row] = copy.factor[slot * copy.stride + column]
                row += 1
        if row < pitch:
            unit_factor[size * pitch + row] = math.sqrt(
                dot(copy.columns, size * pitch, size * pitch, pitch)
            )


@kernel
def fit_subsets(
    unit_factors: Floats,
    noises: Floats,
    terms: Terms,
    owners: Ints,
    members: Bytes,
    copy: Copy,
    results: Floats,
) -> None:
    """Write each subset's RSS and rank, and then its coefficients if there is room for them."""
    for index in range(len(owners)):
        unit_factor = UnitFactor(
            unit_factors[owners[index]],
            noises[owners[index]],
            unit_factors.shape[1] // (terms.n_columns + 1),
        )
        results[index, 0], results[index, 1], count = evaluate(
            unit_factor, terms, members[index], copy
        )
        if results.shape[1] > 2:
            invert(0, count, copy)
            for slot in range(count):
                results[index, 2 + copy.listed[slot]] = -copy.inverse[slot * copy.stride + count]


@inline
def _has_stand_in(slot: int, count: int, squares: float, copy: Copy) -> bool:
    """Tell whether an aliased slot would replace this one, whose row of the inverse is given."""
    stride = copy.stride
    for aliased in range(slot + 1, count):
        if not copy.factor[aliased * stride + aliased] > 0.0:
            coefficient = 0.0
            for row in range(slot, aliased):
                coefficient += (
                    copy.inverse[slot * stride + row] * copy.factor[row * stride + aliased]
                )
            if coefficient**2 > copy.noise[aliased] * squares:
                return True
    return False


@inner
def neighbours(
    unit_factor: UnitFactor,
    terms: Terms,
    members: Bytes,
    wanted: Bytes,
    copy: Copy,
    rss: Floats,
    ranks: Floats,
) -> None:
    """Write the RSS and rank that a subset would have with each wanted term added or dropped."""
    pitch, stride = unit_factor.pitch, copy.stride
    n_in = list_columns(terms, members, IN, 0, copy.listed)
    count = list_columns(terms, members, OUT, n_in, copy.listed)
    copy_listed(unit_factor, terms.n_columns, count, copy)
    rank = eliminate(0, n_in, count, pitch, copy)
    subset_rss = dot(copy.columns, count * pitch, count * pitch, pitch)
    for slot in range(n_in):  # the inverse wants the target right after the members
        copy.factor[slot * stride + n_in] = copy.factor[slot * stride + count]
    is_inverted, slot_in, slot_out = False, 0, n_in
    for term in range(terms.n_terms):
        width = terms.bounds[term + 1] - terms.bounds[term]
        slot = slot_in if members[term] == IN else slot_out
        slot_in, slot_out = (
            (slot_in + width, slot_out) if members[term] == IN else (slot_in, slot_out + width)
        )
        rss[term], ranks[term] = math.nan, -1.0
        if not wanted[term] or width != 1:
            continue
        if members[term] == OUT:
            squares = dot(copy.columns, slot * pitch, slot * pitch, pitch)
            rss[term], ranks[term] = subset_rss, rank
            if squares > copy.noise[slot]:
                share = dot(copy.columns, slot * pitch, count * pitch, pitch) / squares
                left = splat(0.0)
                for at in range(0, pitch, LANES):
                    residual = load(copy.columns, count * pitch + at) - share * load(
                        copy.columns, slot * pitch + at
                    )
                    left = multiply_add(residual, residual, left)
                rss[term], ranks[term] = lane_of(total(left), 0), rank + 1
        elif not copy.factor[slot * stride + slot] > 0.0:
            rss[term], ranks[term] = subset_rss, rank
        else:
            if not is_inverted:
                invert(0, n_in, copy)
                is_inverted = True
            estimate = copy.inverse[slot * stride + n_in]
            copy.inverse[slot * stride + n_in] = 0.0
            squares = dot(copy.inverse, slot * stride, slot * stride, stride)
            rss[term], ranks[term] = subset_rss + estimate**2 / squares, rank - 1
            if rank < n_in and _has_stand_in(slot, n_in, squares, copy):
                rss[term], ranks[term] = subset_rss, rank
    for term in range(terms.n_terms):  # terms of several columns are fitted anew
        if wanted[term] and ranks[term] < 0:
            members[term] = IN + OUT - members[term]
            rss[term], ranks[term], _ = evaluate(unit_factor, terms, members, copy)
            members[term] = IN + OUT - members[term]
