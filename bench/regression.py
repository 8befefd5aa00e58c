"""Compares the working tree with a git revision.

Each side runs in a worker of its own, with its own copy of the data, so that neither gains from
the state of its process.
"""

import contextlib
import statistics
from typing import NamedTuple

import pytest

from bench.markdown import figure, table
from bench.revisions import WorkerError
from bench.workloads import is_smoke

MOST_SLOWDOWN = 1.05
_SHORTEST_SECONDS = 0.001
_ROUND_SECONDS = 0.01
_BUDGET_SECONDS = 0.15  # for each side, in each attempt
_ATTEMPTS = 4


class Comparison(NamedTuple):
    seconds: float
    earlier_seconds: float
    slowdown: float  # the median ratio within pairs of rounds, which cancels the machine's drift


def summarise(pairs):
    now, earlier = zip(*pairs, strict=True)
    ratios = [ours / theirs for ours, theirs in pairs]
    return Comparison(*map(statistics.median, (now, earlier, ratios)))


def _time(worker, n_calls=1):
    return worker.ask("time", (1, n_calls))[0]


def _warm_up(call, tree, revision):
    """Have both sides load the call and run it once, so that they compile at the same time."""
    for request in (("load", call), ("time", (1, 1))):
        tree.tell(*request)
        revision.tell(*request)
        try:
            tree.reply()
        except WorkerError:
            with contextlib.suppress(WorkerError):
                revision.reply()
            raise
        try:
            revision.reply()
        except WorkerError as error:
            pytest.skip(f"the revision cannot run it: {str(error).splitlines()[-1]}")


def compare(call, tree, revision):
    """Time a call in both workers. A case that looks slower gets more rounds before it is named."""
    _warm_up(call, tree, revision)
    first_pair = _time(tree), _time(revision)
    seconds = max(first_pair)
    if seconds < _SHORTEST_SECONDS:
        pytest.skip("it takes under a millisecond")
    n_calls = max(int(_ROUND_SECONDS / seconds), 1)
    n_pairs = min(max(int(_BUDGET_SECONDS / (seconds * n_calls)), 2), 8)
    pairs = [first_pair] * (n_calls == 1)
    for _ in range(_ATTEMPTS):
        for _ in range(1 if is_smoke() else n_pairs):
            order = (revision, tree) if len(pairs) % 2 else (tree, revision)
            times = {worker: _time(worker, n_calls) for worker in order}
            pairs.append((times[tree], times[revision]))
        if summarise(pairs).slowdown < (1 + MOST_SLOWDOWN) / 2:
            break
    return summarise(pairs)


def slower(comparisons):
    """Give the names of the cases that are too slow, the worst first."""
    names = [case for case, found in comparisons.items() if found.slowdown > MOST_SLOWDOWN]
    return sorted(names, key=lambda case: -comparisons[case].slowdown)


def report(comparisons, revision):
    rows = [
        [case, figure(1e3 * now), figure(1e3 * earlier), f"{slowdown - 1:.0%}"]
        for case in slower(comparisons)
        for now, earlier, slowdown in [comparisons[case]]
    ]
    typical = statistics.geometric_mean(found.slowdown for found in comparisons.values())
    return (
        f"{len(rows)} of {len(comparisons)} cases are over {MOST_SLOWDOWN - 1:.0%} slower than at "
        f"{revision}. The typical case takes {typical:.2f} times as long.\n\n"
    ) + table(["Work", "Now, ms", f"{revision}, ms", "Slower by"], rows) * bool(rows)
