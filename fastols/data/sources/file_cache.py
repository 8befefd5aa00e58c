"""What the files of one source share: their headers, and memory for what has been read."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from fastols.data.sources.locations import Location

_CACHE_BYTES = 2**28
_caching = threading.Lock()


class Header:
    """The columns that a file stores."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema, self.names = schema, schema.names
        self.types = dict(zip(self.names, schema.types, strict=True))
        self.places = dict(zip(self.names, range(len(self.names)), strict=True))


class _Kept(NamedTuple):
    names: frozenset[str]
    batches: list[pa.RecordBatch]
    n_bytes: int


class FileCache:
    """Keeps what was read from each file, since a fit takes several passes.

    Only the latest cache keeps anything, so memory does not grow with the fits that live on.
    """

    _latest: ClassVar[Callable[[], "FileCache | None"]] = staticmethod(lambda: None)

    def __init__(self, most_bytes: int | None = None) -> None:
        self.headers: dict[bytes, Header] = {}  # by their serialized columns
        self._kept: dict[Location, _Kept] = {}
        self.n_bytes, self._most_bytes = 0, _CACHE_BYTES if most_bytes is None else most_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return FileCache, (0,)

    @property
    def n_free(self) -> int:
        """The bytes that may yet be kept."""
        return self._most_bytes - self.n_bytes

    def get(self, location: Location, names: Sequence[str]) -> list[pa.RecordBatch] | None:
        """Give a file's batches, if they were kept with all of these columns."""
        kept = self._kept.get(location)
        return kept.batches if kept and kept.names.issuperset(names) else None

    def drop(self, location: Location) -> None:
        """Forget a file's columns."""
        if kept := self._kept.pop(location, None):
            with _caching:
                self.n_bytes -= kept.n_bytes

    def keep(self, location: Location, names: Sequence[str], batches: list[pa.RecordBatch]) -> None:
        """Keep a file's columns, if they fit."""
        n_bytes = sum(batch.get_total_buffer_size() for batch in batches)
        with _caching:
            if n_bytes > self.n_free:
                return
            if (other := FileCache._latest()) is not self:
                FileCache._latest = weakref.ref(self)
                if other:
                    other._kept, other.n_bytes = {}, 0
            self._kept[location] = _Kept(frozenset(names), batches, n_bytes)
            self.n_bytes += n_bytes
