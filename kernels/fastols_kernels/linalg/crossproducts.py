"""Register-blocked cross-products of a tile.

Each `BLOCK` by `BLOCK` square of products is summed in registers down the tile and, in a
narrow pack, across the lanes. Squares on and above the diagonal are stored in the order of the
work. The loops also prefetch the next tile, so that memory is read during the arithmetic.
"""

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.layout import Floats, round_up
from fastols_kernels.linalg.packs import fetch, put
from fastols_kernels.linalg.tiles import Tile
from fastols_kernels.linalg.triangles import Triangles
from fastols_kernels.simd.memory import prefetch
from fastols_kernels.simd.primitives import LANES, REGISTERS
from fastols_kernels.simd.vectors import (
    first_lanes,
    load,
    multiply_add,
    registers,
    store,
    totals,
    where,
)

BLOCK = 4 if REGISTERS == 32 else 3
_BAND = 2 * BLOCK  # columns that stay in the first-level cache while the others pass by
_BLOCK_SIZE = round_up(BLOCK * BLOCK)


def count_blocks(n_columns: int) -> int:
    """Count the squares. Each prefetches one column."""
    side = round_up(n_columns, BLOCK) // BLOCK
    return side * (side + 1) // 2


def products_size(n_columns: int) -> int:
    """Count the entries that hold the products of so many columns."""
    return count_blocks(n_columns) * _BLOCK_SIZE


def tile_capacity(n_columns: int) -> int:
    """Give the tile length, in vectors, that runs fastest."""
    return 32 if n_columns <= 8 else 40 if 32 < n_columns <= 128 else 24


@inline
def _add_block(
    tile: Tile,
    n_vectors: int,
    top: int,
    left: int,
    diagonal: bool,
    block: int,
    width: int,
    is_first: bool,
    products: Floats,
) -> None:
    values, pitch = tile.values, tile.pitch
    ahead = tile.upcoming[min(block + 1, tile.n_columns)]
    sums = registers()
    for vector in range(n_vectors):
        at = vector * LANES
        if ahead:
            prefetch(ahead + at * 8)
        for row in range(BLOCK):
            value = load(values, (top + row) * pitch + at)
            for column in range(BLOCK):
                if column >= row or not diagonal:
                    other = load(values, (left + column) * pitch + at)
                    sums[row * BLOCK + column] = multiply_add(
                        value, other, sums[row * BLOCK + column]
                    )
    at = block * _BLOCK_SIZE * width
    if width == 1:
        for part in range(_BLOCK_SIZE // LANES):
            sums[part] = totals(sums, part * LANES)
    for part in range(_BLOCK_SIZE):
        if part < _BLOCK_SIZE // LANES or width > 1:
            before = where(
                first_lanes(0 if is_first else LANES), load(products, at + part * LANES), 0.0
            )
            store(products, at + part * LANES, before + sums[part])


@inner
def add_products(tile: Tile, n_vectors: int, width: int, is_first: bool, products: Floats) -> None:
    """Add the products of every pair of the tile's columns to those of the earlier tiles."""
    n_columns, block = tile.n_columns, 0
    for band in range(0, n_columns, _BAND):
        for left in range(band, n_columns, BLOCK):
            for top in range(band, min(band + _BAND, left), BLOCK):
                _add_block(tile, n_vectors, top, left, False, block, width, is_first, products)
                block += 1
            if left < band + _BAND:
                _add_block(tile, n_vectors, left, left, True, block, width, is_first, products)
                block += 1


@inner
def unblock(products: Floats, work: Triangles) -> None:
    """Copy the products to the upper triangle that is to be factored."""
    at, stride, width = 0, work.stride, work.width
    for band in range(0, work.n_columns, _BAND):
        for left in range(band, work.n_columns, BLOCK):
            for top in range(band, min(band + _BAND, left + BLOCK), BLOCK):
                for row in range(BLOCK):
                    for column in range(BLOCK):
                        product = fetch(products, at + row * BLOCK + column, width)
                        put(work.factor, (top + row) * stride + left + column, width, product)
                at += _BLOCK_SIZE
