"""The one way that work is spread over threads.

The calling thread only waits, so Ctrl-C reaches it at once. The threads are daemons, so a
task that is still running does not hold up the exit. Results never depend on which thread
ran which task.
"""

import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Item = TypeVar("Item")
Result = TypeVar("Result")

_BRIEF = 2**25  # multiply-adds that are not worth waking a thread for
_ITEMS_AHEAD = 2  # for each thread; their results wait in memory
_THREAD_NAME = "fastols"
_POLL_SECONDS = 0.1  # on Windows, Ctrl-C does not interrupt a wait

_idle: list["queue.SimpleQueue[Callable[[], None]]"] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def _serve(inbox: "queue.SimpleQueue[Callable[[], None]]") -> None:
    while True:
        inbox.get()()


def _lend_thread(work: Callable[[], None], finished: "queue.SimpleQueue[None]") -> None:
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name=_THREAD_NAME, daemon=True).start()

    def work_then_rest() -> None:
        work()
        _idle.append(inbox)
        finished.put(None)

    inbox.put(work_then_rest)


def _next_in(results: "queue.SimpleQueue[Result]") -> Result:
    while True:
        try:
            return results.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            pass


def run(
    task: Callable[[Item], Result], items: Sequence[Item], threads: int, cost: float = 0
) -> list[Result]:
    """Apply `task` to each item. `cost` is the multiply-adds in all, if one item may be long."""
    # Long work leaves the user's thread free for Ctrl-C. One of ours may as well do it itself.
    may_block = cost <= _BRIEF * len(items) or threading.current_thread().name == _THREAD_NAME
    if not items or ((len(items) == 1 or threads == 1) and may_block):
        return [task(item) for item in items]
    return _on_threads(task, items, threads)


def _on_threads(
    task: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> list[Result]:
    results: list[Any] = [None] * len(items)
    failures: list[tuple[int, BaseException]] = []
    unclaimed, claiming = iter(range(len(items))), threading.Lock()

    def claim() -> int | None:
        with claiming:  # without the GIL, two threads could draw one index from the iterator
            return next(unclaimed, None)

    def work() -> None:
        while not failures and (index := claim()) is not None:
            try:
                results[index] = task(items[index])
            except BaseException as error:
                failures.append((index, error))

    finished: queue.SimpleQueue[None] = queue.SimpleQueue()
    n_busy = min(threads, len(items))
    try:
        for _ in range(n_busy):
            _lend_thread(work, finished)
        for _ in range(n_busy):
            _next_in(finished)
    except BaseException as error:
        failures.append((-1, error))
    if failures:
        raise min(failures, key=lambda failure: failure[0])[1]
    return results


def stream(task: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """Give each item's result in order, while the threads work on a few of the next."""
    unread = iter(items)
    first = list(islice(unread, 2 if threads > 1 else 0))
    if len(first) < 2:
        yield from map(task, chain(first, unread))
        return
    waiting: queue.SimpleQueue[tuple[int, Item] | None] = queue.SimpleQueue()
    done: queue.SimpleQueue[tuple[int, Any, BaseException | None]] = queue.SimpleQueue()
    finished: queue.SimpleQueue[None] = queue.SimpleQueue()
    numbered, n_given, is_wanted = enumerate(chain(iter(first), unread)), 0, True
    del first

    def work() -> None:
        while (pair := waiting.get()) is not None and is_wanted:
            try:
                done.put((pair[0], task(pair[1]), None))
            except BaseException as error:
                done.put((pair[0], None, error))
            del pair

    def give(count: int) -> None:
        nonlocal n_given
        for pair in islice(numbered, count):
            waiting.put(pair)
            if n_given < threads:
                _lend_thread(work, finished)
            n_given += 1

    outcomes: dict[int, list[Any]] = {}
    try:
        give(_ITEMS_AHEAD * threads)
        index = 0
        while index < n_given:
            while index not in outcomes:
                place, *outcome = _next_in(done)
                outcomes[place] = outcome
                del outcome
            if outcomes[index][1]:
                raise outcomes[index][1]
            give(1)
            yield outcomes.pop(index)[0]
            index += 1
    finally:
        is_wanted = False
        for _ in range(min(threads, n_given + 1)):
            waiting.put(None)
    for _ in range(min(threads, n_given)):  # so that the next work finds them idle
        _next_in(finished)


def read_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Make the next item on another thread while this one is in use. No item may be None."""
    ready: queue.SimpleQueue[Item | BaseException | None] = queue.SimpleQueue()
    wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def read() -> None:
        try:
            while wanted.get():
                ready.put(next(items, None))
        except BaseException as error:
            ready.put(error)

    _lend_thread(read, queue.SimpleQueue())
    try:
        wanted.put(True)
        while (item := _next_in(ready)) is not None:
            if isinstance(item, BaseException):
                raise item
            wanted.put(True)
            yield item
    finally:
        wanted.put(False)


def even_spans(count: int, n_spans: int) -> list[slice]:
    """Cut `range(count)` into so many slices, whose lengths differ by one at most."""
    return [slice(count * i // n_spans, count * (i + 1) // n_spans) for i in range(n_spans)]


def spans(count: int, most: int) -> list[slice]:
    """Cut `range(count)` into even slices of at most `most`; an even number, to pair on cores."""
    if 0 < count <= most:
        return [slice(0, count)]
    n_spans = -(-count // max(most, 1))
    if 1 < n_spans < count:
        n_spans += n_spans % 2
    return even_spans(count, n_spans)


def balanced_spans(sizes: NDArray[np.int64], most: int) -> list[slice]:
    """Cut items into consecutive slices whose sizes add up to about `most`."""
    if len(sizes) == 1:
        return [slice(0, 1)]
    cuts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // max(most, 1))) + 1
    return [
        slice(*pair) for pair in pairwise([0, *cuts.tolist(), len(sizes)] if len(sizes) else [])
    ]
