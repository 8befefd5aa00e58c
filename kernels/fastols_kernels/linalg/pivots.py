"""The pivots of Hoare's selection. They look random, but are the same in every run."""

from fastols_kernels.compiler.jit import inline
from fastols_kernels.layout import Floats

FIRST_CHANCE = 0x2545F4914F6CDD1D


@inline
def draw_pivot(values: Floats, at: int, count: int, chance: int) -> tuple[float, int]:
    """Give the median of three among `count` values from `at` on, and the next `chance`."""
    chance = chance * 6364136223846793005 + 1442695040888963407
    a = values[at + ((chance >> 48 & 0xFFFF) * count >> 16)]
    b = values[at + ((chance >> 32 & 0xFFFF) * count >> 16)]
    c = values[at + ((chance >> 16 & 0xFFFF) * count >> 16)]
    return max(min(a, b), min(max(a, b), c)), chance
