"""A checksum of raw memory, at the speed of reading it."""

from fastols_kernels.compiler.jit import inline, kernel
from fastols_kernels.simd.memory import byte_at, word_at

_MULTIPLIER = 0x2545F4914F6CDD1D  # odd, so that multiplying by it loses nothing


@inline
def _mixed(state: int, word: int) -> int:
    """Fold in a word. The step can be undone, so a change to one word always shows."""
    product = (state ^ word) * _MULTIPLIER
    return product ^ (product >> 32 & 0xFFFFFFFF)


@kernel
def checksum(address: int, n_bytes: int, seed: int) -> int:
    """Fold some bytes into `seed`. Four chains run side by side, to hide the multiplier's delay."""
    first, second, third, fourth, whole = seed, 1, 2, 3, n_bytes & -32
    for at in range(address, address + whole, 32):
        first, second = _mixed(first, word_at(at)), _mixed(second, word_at(at + 8))
        third, fourth = _mixed(third, word_at(at + 16)), _mixed(fourth, word_at(at + 24))
    for at in range(address + whole, address + n_bytes):
        first = _mixed(first, byte_at(at))
    return _mixed(_mixed(_mixed(_mixed(0, first), second), third), fourth)
