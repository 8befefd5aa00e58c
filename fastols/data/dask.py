"""Passes on Dask. Workers read their own shards, and only sums come back.

Every task can be computed again from the task graph, so the loss of a worker loses nothing.
"""

import operator
import pickle
import warnings
from collections.abc import Callable, Sequence
from itertools import cycle, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.grouping import keys as keying
from fastols.data.sources.base import Source, number_shards
from fastols.errors import ArgumentError, DataError

Keyed = tuple[list[pa.Array], Any]  # distinct keys in order, and a row of values for each

_SHARDS_PER_THREAD = 2
_FAN_IN = 8
_PARTITION_BYTES = 2**22  # below this, one worker merges every key
_SAMPLES = 64


def _call(function: Callable[..., Any], first: Any, shared: bytes) -> Any:
    # Each task gets its own copy, which kernels may write to.
    return function(first, *pickle.loads(shared))


def _count_rows(source: Source, name: str) -> int:
    return sum(rows.n_rows for rows in source.read([name], 1))


def _describe(piece: Keyed | None) -> tuple[list[pa.Array], int] | None:
    if piece is None:
        return None
    keys, values = piece
    rows = np.arange(0, len(values), len(values) // _SAMPLES + 1)
    return keying.take(keys, rows) if keys else [], values.nbytes


def _between(piece: Keyed, low: list[pa.Scalar] | None, high: list[pa.Scalar] | None) -> Keyed:
    keys, values = piece
    first = keying.first_at_or_after(keys, low)[0] if low else 0
    stop = keying.first_at_or_after(keys, high)[0] if high else len(values)
    return keying.take(keys, np.arange(first, stop)), values[first:stop]


class DaskRunner:
    """A Dask client."""

    def __init__(self, client: Any) -> None:
        self._client = client

    @classmethod
    def of(cls, client: Any, source: Source) -> "DaskRunner | None":
        """Check that a client, if there is one, can work on a source."""
        if client is None:
            return None
        if not hasattr(client, "nthreads"):
            raise ArgumentError(f"client must be a dask.distributed.Client, not {client!r}.")
        if client.status != "running":
            raise ArgumentError("The client is closed.")
        if source.shards(1) is None:
            raise ArgumentError(
                "With client=, the workers read the rows themselves, so the data must be files or "
                "a pyarrow dataset that they can reach. Write it to Parquet, or leave out client=."
            )
        return cls(client)

    def __bool__(self) -> bool:
        """A fit outlives its client, and then works locally."""
        return bool(self._client.status == "running")

    def submit(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Start a task."""
        with warnings.catch_warnings():  # the models travel in the graph, to outlive any worker
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(function, *arguments, pure=False, **options)

    def results(self, futures: Sequence[Any]) -> list[Any]:
        """Wait for tasks, and give their results."""
        from distributed import KilledWorker

        try:
            return self._client.gather(list(futures))
        except KilledWorker as error:
            raise DataError(f"Workers keep dying; they may lack memory. {error}") from error

    def _apply(self, firsts: Sequence[Any], function: Callable[..., Any], shared: Any) -> list[Any]:
        packed = self.submit(bytes, pickle.dumps(shared, pickle.HIGHEST_PROTOCOL))
        # Left to itself, the scheduler would queue every task where the shared input lies.
        threads: Any = [[name] for name, n in self._client.nthreads().items() for _ in range(n)]
        homes = cycle(threads or [None])
        return [
            self.submit(
                _call, function, first, packed, workers=home, allow_other_workers=bool(home)
            )
            if isinstance(first, Source)
            else self.submit(_call, function, first, packed)
            for first, home in zip(firsts, homes, strict=False)
        ]

    def shards(self, source: Source) -> list[Source]:
        """Cut a source into enough parts to keep every thread busy."""
        shards = source.shards(_SHARDS_PER_THREAD * max(sum(self._client.nthreads().values()), 1))
        assert shards is not None
        counts = [shard.n_rows or 0 for shard in shards]
        if source.needs_offset and source.n_rows is None:
            counts = self.results(self._apply(shards, _count_rows, [source.names[0]]))
        number_shards(shards, counts)
        return shards

    def map(self, source: Source, function: Callable[..., Any], *shared: Any) -> list[Any]:
        """Start `function(shard, *shared)` for each shard."""
        return self._apply(self.shards(source), function, shared)

    def run_whole(self, source: Source, function: Callable[..., Any], *shared: Any) -> Any:
        """Give `function(source, *shared)`, from one worker."""
        return self.results(self._apply([source], function, shared))[0]

    def part(self, futures: Sequence[Any], index: int) -> list[Any]:
        """Take one item of each result, where it lies."""
        return [self.submit(operator.getitem, future, index) for future in futures]

    def _edges(self, samples: list[list[pa.Array]], n_bytes: int) -> list[Any]:
        """Choose keys that cut the range of all keys evenly, with None at both ends."""
        count = min(len(self._client.nthreads()), n_bytes // _PARTITION_BYTES)
        if count < 2 or not samples[0]:
            return [None, None]
        _, keys = keying.rank(keying.concatenate(samples))
        rows = sorted({len(keys[0]) * part // count for part in range(1, count)})
        return [None, *([key[row] for key in keys] for row in rows), None]

    def merge_by_key(
        self,
        futures: Sequence[Any],
        merge: Callable[..., Any],
        *shared: Any,
        last: Callable[..., Any] | None = None,
    ) -> list[Any]:
        """Merge keyed pieces on the workers, and give a result for each range of keys, in order.

        `merge(pieces, *shared)` joins a few pieces, and `last` takes its place in the last round.
        """
        described = self.results([self.submit(_describe, future) for future in futures])
        pieces = [future for future, size in zip(futures, described, strict=True) if size]
        if not pieces:
            return []
        samples, sizes = zip(*filter(None, described), strict=True)
        edges, ends = self._edges(list(samples), sum(sizes)), []
        for pair in pairwise(edges):
            left = pieces
            if any(pair):
                left = [self.submit(_between, piece, *pair) for piece in pieces]
            while len(left) > _FAN_IN:
                batches = [left[first : first + _FAN_IN] for first in range(0, len(left), _FAN_IN)]
                left = self._apply(batches, merge, shared)
            ends += self._apply([left], last or merge, shared)
        return self.results(ends)
