"""Decoded text files, kept in memory so that a later pass need not parse them again."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar


class Room:
    """What one source keeps. Only the latest to keep anything does, however many fits live on."""

    _latest: ClassVar[Callable[[], "Room | None"]] = staticmethod(lambda: None)

    def __init__(self, n_bytes: int = 2**28) -> None:
        self._n_bytes, self._kept, self._n_taken = n_bytes, dict[object, tuple[Any, int]](), 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Room, (0,)

    @property
    def n_free(self) -> int:
        """The bytes that are left."""
        return self._n_bytes - self._n_taken

    def get(self, key: object) -> Any:
        """Give what was kept, or None."""
        return self._kept.get(key, (None,))[0]

    def drop(self, key: object) -> None:
        """Forget what was kept."""
        self._n_taken -= self._kept.pop(key, (None, 0))[1]

    def keep(self, key: object, value: Any, n_bytes: int) -> None:
        """Keep something, if it fits."""
        if n_bytes > self.n_free:
            return
        if (other := Room._latest()) and other is not self:
            other._kept, other._n_taken = {}, 0
        Room._latest = weakref.ref(self)
        self._kept[key] = value, n_bytes
        self._n_taken += n_bytes
