"""Register-blocked cross-products of a narrow pack's tile.

Each `BLOCK` by `BLOCK` square of products is summed in registers down the tile, then across
the lanes. Squares on and above the diagonal are stored one after another, row by row. The
loops also prefetch the next tile, so that reading memory overlaps the arithmetic.
"""

from fastols_kernels.jit import inline, inner
from fastols_kernels.layout import Floats, round_up
from fastols_kernels.memory import prefetch
from fastols_kernels.primitives import LANES, REGISTERS
from fastols_kernels.simd import load, multiply_add, registers, store, totals
from fastols_kernels.tiles import Tile

BLOCK = 4 if REGISTERS == 32 else 3
_BLOCK_SIZE = round_up(BLOCK * BLOCK)


def products_size(n_columns: int) -> int:
    """Count the numbers that hold the products of so many columns."""
    n_blocks = round_up(n_columns, BLOCK) // BLOCK
    return n_blocks * (n_blocks + 1) // 2 * _BLOCK_SIZE


def tile_capacity(n_columns: int) -> int:
    """Give the tile length, in vectors, that runs fastest."""
    return 64 if n_columns <= 8 else 32


@inline
def _add_block(
    tile: Tile, n_vectors: int, top: int, left: int, diagonal: bool, block: int, products: Floats
) -> None:
    values, pitch = tile.values, tile.pitch
    spare = len(tile.upcoming) - 1
    ahead = tile.upcoming[min(2 * block + 1, spare)], tile.upcoming[min(2 * block + 2, spare)]
    sums = registers()
    for vector in range(n_vectors):
        at = vector * LANES
        if 2 * block + 1 < tile.n_columns:
            prefetch(ahead[0] + at * 8)
            prefetch(ahead[1] + at * 8)
        for row in range(BLOCK):
            value = load(values, (top + row) * pitch + at)
            for column in range(BLOCK):
                if column >= row or not diagonal:
                    other = load(values, (left + column) * pitch + at)
                    sums[row * BLOCK + column] = multiply_add(
                        value, other, sums[row * BLOCK + column]
                    )
    for part in range(_BLOCK_SIZE // LANES):
        at = block * _BLOCK_SIZE + part * LANES
        store(products, at, load(products, at) + totals(sums, part * LANES))


@inner
def add_products(tile: Tile, n_vectors: int, products: Floats) -> None:
    """Add the products of every pair of the tile's columns."""
    block = 0
    for top in range(0, tile.n_columns, BLOCK):
        _add_block(tile, n_vectors, top, top, True, block, products)
        block += 1
        for left in range(top + BLOCK, tile.n_columns, BLOCK):
            _add_block(tile, n_vectors, top, left, False, block, products)
            block += 1


@inner
def unblock(products: Floats, n_columns: int, square: Floats, stride: int) -> None:
    """Move the products to the upper triangle of `square`, and clear them for the next model."""
    at = 0
    for top in range(0, n_columns, BLOCK):
        for left in range(top, n_columns, BLOCK):
            for row in range(BLOCK):
                for column in range(BLOCK):
                    square[(top + row) * stride + left + column] = products[
                        at + row * BLOCK + column
                    ]
            for part in range(_BLOCK_SIZE // LANES):
                store(products, at + part * LANES, 0.0)
            at += _BLOCK_SIZE
