"""Kernels' working arrays. Each thread keeps them, since allocating can outlast a small fit."""

import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numpy as np

Maker = TypeVar("Maker", bound=Callable[..., tuple[Any, ...]])

_MOST_BYTES, _MOST_SHAPES = 2**19, 4


def _blocks(scratch: Any) -> Iterator[Any]:
    if isinstance(scratch, np.ndarray) and scratch.dtype == np.float64:
        yield scratch if scratch.base is None else scratch.base
    elif isinstance(scratch, tuple):
        for field in scratch:
            yield from _blocks(field)


def reused(make: Maker) -> Maker:
    """Make a function that allocates arrays give the same ones again, with their floats zeroed.

    They are valid until the same thread next calls it with the same sizes.
    """
    local = threading.local()

    def give(*sizes: int) -> tuple[Any, ...]:
        kept: dict[Any, Any] = vars(local)
        if sizes in kept:
            scratch, blocks = kept[sizes]
            for block in blocks:
                block.fill(0)
            return scratch
        scratch = make(*sizes)
        blocks = {id(block): block.view(np.uint8) for block in _blocks(scratch)}.values()
        if sum(block.nbytes for block in blocks) <= _MOST_BYTES:
            if len(kept) >= _MOST_SHAPES:
                del kept[next(iter(kept))]
            kept[sizes] = scratch, list(blocks)
        return scratch

    return cast(Maker, give)
