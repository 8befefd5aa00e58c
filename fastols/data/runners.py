"""Runs a function on each shard of a source, in this process or on Dask's workers.

In this process the whole source is the one shard, so a pass is written once for both.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from fastols.data.dask import DaskRunner
from fastols.data.sources.base import Source


class Work(Protocol):
    """What a pass works on, such as a job."""

    def on_shard(self, source: Source) -> Any:
        """Give the same work, on some of the rows and on one thread."""


def _on_worker(source: Source, work: Work, function: Callable[..., Any], *shared: Any) -> Any:
    return function(work.on_shard(source), *shared)


class Pieces(NamedTuple):
    """A result for each shard, in row order. With Dask they stay on the workers until asked for."""

    items: list[Any]
    dask: DaskRunner | None

    def gather(self) -> list[Any]:
        """Give the results."""
        return self.dask.results(self.items) if self.dask is not None else self.items

    def part(self, index: int) -> "Pieces":
        """Take one item of each result."""
        if self.dask is not None:
            return self._replace(items=self.dask.part(self.items, index))
        return self._replace(items=[item[index] for item in self.items])

    def merge_by_key(
        self, merge: Callable[..., Any], *shared: Any, last: Callable[..., Any] | None = None
    ) -> list[Any]:
        """Merge pairs of sorted keys and their values, and give a result for each range of keys.

        `merge(pieces, *shared)` joins a few pieces, and `last` takes its place in the last round.
        A result that is None is passed over.
        """
        if self.dask is not None:
            return self.dask.merge_by_key(self.items, merge, *shared, last=last)
        return [last([item], *shared) if last else item for item in self.items if item is not None]


class Runner(NamedTuple):
    """A source, and the Dask client that reads it, if there is one."""

    source: Source
    dask: DaskRunner | None

    @property
    def is_local(self) -> bool:
        """Whether this process reads all the rows."""
        return not self.dask

    def map(self, work: Work, function: Callable[..., Any], *shared: Any) -> Pieces:
        """Start `function(work on a shard, *shared)` for each shard."""
        if self.dask:
            futures = self.dask.map(self.source, _on_worker, work, function, *shared)
            return Pieces(futures, self.dask)
        return Pieces([function(work, *shared)], None)

    def run_whole(self, work: Work, function: Callable[..., Any], *shared: Any) -> Any:
        """Give `function(work, *shared)`, from one process that reads all the rows in order."""
        if self.dask:
            return self.dask.run_whole(self.source, _on_worker, work, function, *shared)
        return function(work, *shared)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Give `function(*arguments)`, from a process that reaches the source's files."""
        if self.dask:
            return self.dask.results([self.dask.submit(function, *arguments)])[0]
        return function(*arguments)
