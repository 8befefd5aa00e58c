"""Blocked Householder QR: folding a tile of rows into a state's triangular factor.

Reflector `j` joins row `j` of the factor with column `j` of the tile. Within a panel of
columns, one sweep applies a reflector and gathers the next one's dot products, so each
value is read and written once a step. The columns beyond the panel then take all of its
reflectors at once, while those stay in the first-level cache.
"""

from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import Floats, aligned
from fastols_kernels.linalg.packs import across, factor_row, fetch, put
from fastols_kernels.linalg.tiles import Tile
from fastols_kernels.simd.memory import prefetch
from fastols_kernels.simd.primitives import LANES, REGISTERS
from fastols_kernels.simd.vectors import (
    Registers,
    load,
    multiply_add,
    registers,
    sqrt,
    store,
    where,
)

_PANEL = 8
_ONE_PANEL_COLUMNS = 24  # so few columns fit in the first-level cache together
_GROUP = 7 if REGISTERS == 32 else 5  # columns that follow the leading one through a sweep
_NEGLIGIBLE = 1e-280  # a sum of squares that is about to underflow


class Reflectors(NamedTuple):
    """Scratch, one vector an entry."""

    multiples: Floats  # per column: the multiple of the pivot column to add
    dots: Floats  # per column: its product with the leading column
    heads: Floats  # per reflector: its entry in the factor's row
    inverses: Floats  # per reflector: 2 over its squared length, or 0 if it does nothing
    overlaps: Floats  # the products of a panel's reflectors with one another


def new_reflectors(n_columns: int) -> Reflectors:
    """Allocate the scratch."""
    per_column = (n_columns + _GROUP + 1) * LANES
    return Reflectors(*aligned(per_column, per_column, per_column, per_column, _PANEL**2 * LANES))


def tile_capacity(n_columns: int) -> int:
    """Give the tile length, in vectors, at which a panel stays in the first-level cache."""
    return 64 if n_columns <= 9 else 32 if n_columns <= 18 or n_columns > _ONE_PANEL_COLUMNS else 24


@inline
def _sweep(
    tile: Tile, n_vectors: int, pivot: int, lead: int, first: int, count: int, work: Reflectors
) -> None:
    """Reflect the leading column and `count` others, and take their products with it."""
    values, pitch, ahead = tile.values, tile.pitch, tile.upcoming[lead]
    lead_multiple = load(work.multiples, lead * LANES)
    multiples, dots = registers(), registers()
    for index in range(_GROUP):
        multiples[index] = load(work.multiples, (first + index) * LANES)
    for vector in range(n_vectors):
        at = vector * LANES
        prefetch(ahead + at * 8)
        direction = load(values, pivot * pitch + at)
        leading = multiply_add(lead_multiple, direction, load(values, lead * pitch + at))
        store(values, lead * pitch + at, leading)
        dots[_GROUP] = multiply_add(leading, leading, dots[_GROUP])
        for index in range(_GROUP):
            if index < count:
                place = (first + index) * pitch + at
                value = multiply_add(multiples[index], direction, load(values, place))
                store(values, place, value)
                dots[index] = multiply_add(leading, value, dots[index])
    store(work.multiples, lead * LANES, 0.0)
    store(work.dots, lead * LANES, dots[_GROUP])
    for index in range(_GROUP):
        store(work.dots, (first + index) * LANES, dots[index])


@inner
def _factor_panel(
    tile: Tile, n_vectors: int, begin: int, end: int, width: int, work: Reflectors, state: Floats
) -> None:
    for column in range(begin, end):
        store(work.multiples, column * LANES, 0.0)
    for lead in range(begin, end):
        first = lead + 1
        while first == lead + 1 or first < end:
            _sweep(tile, n_vectors, max(lead - 1, begin), lead, first, end - first, work)
            first += _GROUP
        row = factor_row(lead, tile.n_columns)
        diagonal = fetch(state, row + lead, width)
        squares = across(load(work.dots, lead * LANES), width)
        idle = squares < _NEGLIGIBLE
        norm = sqrt(multiply_add(diagonal, diagonal, squares))
        head = diagonal + norm
        inverse = where(idle, 0.0, 1.0 / (norm * head))
        store(work.heads, lead * LANES, head)
        store(work.inverses, lead * LANES, inverse)
        put(state, row + lead, width, where(idle, diagonal, norm))
        for column in range(lead + 1, end):
            entry = fetch(state, row + column, width)
            dot = across(load(work.dots, column * LANES), width)
            multiple = multiply_add(head, entry, dot) * inverse
            store(work.multiples, column * LANES, -multiple)
            put(
                state, row + column, width, where(idle, entry, multiply_add(head, multiple, -entry))
            )


@inline
def _panel_products(tile: Tile, n_vectors: int, begin: int, column: int, dots: Registers) -> None:
    values, pitch, ahead = tile.values, tile.pitch, tile.upcoming[column]
    for vector in range(n_vectors):
        at = vector * LANES
        prefetch(ahead + at * 8)
        value = load(values, column * pitch + at)
        for index in range(_PANEL):
            dots[index] = multiply_add(
                load(values, (begin + index) * pitch + at), value, dots[index]
            )


@inner
def _apply_panel(
    tile: Tile, n_vectors: int, begin: int, width: int, work: Reflectors, state: Floats
) -> None:
    """Apply a full panel's reflectors to every column after it."""
    values, pitch = tile.values, tile.pitch
    for column in range(begin + 1, tile.n_columns):
        dots = registers()
        _panel_products(tile, n_vectors, begin, column, dots)
        for index in range(_PANEL):
            dots[index] = across(dots[index], width)
        if column < begin + _PANEL:
            for index in range(_PANEL):
                store(work.overlaps, ((column - begin) * _PANEL + index) * LANES, dots[index])
            continue
        multiples = registers()
        for index in range(_PANEL):
            head = load(work.heads, (begin + index) * LANES)
            inverse = load(work.inverses, (begin + index) * LANES)
            place = factor_row(begin + index, tile.n_columns) + column
            entry = fetch(state, place, width)
            multiple = multiply_add(head, entry, dots[index]) * inverse
            put(
                state,
                place,
                width,
                where(inverse == 0.0, entry, multiply_add(head, multiple, -entry)),
            )
            multiples[index] = -multiple
            for later in range(_PANEL):
                if later > index:
                    overlap = load(work.overlaps, (later * _PANEL + index) * LANES)
                    dots[later] = multiply_add(overlap, -multiple, dots[later])
        for vector in range(n_vectors):
            at = vector * LANES
            value = load(values, column * pitch + at)
            for index in range(_PANEL):
                value = multiply_add(
                    multiples[index], load(values, (begin + index) * pitch + at), value
                )
            store(values, column * pitch + at, value)


@inner
def fold_tile(
    tile: Tile, n_vectors: int, first_column: int, width: int, work: Reflectors, state: Floats
) -> None:
    """Add the tile's rows, which are zero before `first_column`, to the factor in `state`."""
    n_columns = tile.n_columns
    begin = first_column
    while begin < n_columns:
        is_last = n_columns <= _ONE_PANEL_COLUMNS or n_columns - begin <= 2 * _PANEL
        end = n_columns if is_last else begin + _PANEL
        _factor_panel(tile, n_vectors, begin, end, width, work, state)
        if not is_last:
            _apply_panel(tile, n_vectors, begin, width, work, state)
        begin = end
