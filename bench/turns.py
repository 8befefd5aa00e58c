"""Times the contenders of one case in turns, since the machine's speed drifts."""

import itertools
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from bench.agreement import largest_gap
from bench.measuring import seconds_of, settle, with_peak_memory
from bench.workloads import is_smoke

_TURNS = 3
_ROUND_SECONDS = 0.01  # a quicker call is repeated within a round
_BUDGET_SECONDS = 0.3  # of rounds, for each contender
_MOST_ROUNDS = 15
_LONG_SECONDS = 3  # warming up is a negligible part of a rival's call that takes this long
_OUT_OF_REACH = 2  # a rival that warms up this many times slower than another is not the fastest


@dataclass
class Contender:
    name: str
    call: Callable
    check: Callable  # given the call's result
    scale: float = 1  # the whole job over the sample that `call` does
    compiles: bool = False  # on its first call, whose time then says nothing
    rounds: list[float] = field(default_factory=list)  # the seconds of a call, in each
    warm_seconds: float = 0
    memory: float | None = None
    gap: float | None = None

    def watched_call(self):
        """Give the result of one call, its seconds and its memory."""
        return with_peak_memory(self.call)

    def time_rounds(self, n_rounds, n_calls):
        return [seconds_of(self.call, n_calls) for _ in range(n_rounds)]

    def warm_up(self):
        """Check the answer, and learn the memory and the rough time of a call."""
        result, self.warm_seconds, self.memory = self.watched_call()
        self.gap = largest_gap(self.check, result)
        del result
        if self.compiles or self.warm_seconds < 0.15:  # it may have loaded code
            _, self.warm_seconds, self.memory = self.watched_call()

    def needs_rounds(self):
        return self.warm_seconds < _LONG_SECONDS

    def plan(self):
        """Give the number of rounds, and the calls in each."""
        if is_smoke():
            return 2 if self.warm_seconds < 0.1 else 1, 1
        n_calls = max(int(_ROUND_SECONDS / self.warm_seconds), 1)
        fewest = _TURNS if self.warm_seconds < (2 if self.compiles else 0.7) else 1
        affordable = int(_BUDGET_SECONDS / (self.warm_seconds * n_calls))
        return min(max(affordable, fewest), _MOST_ROUNDS), n_calls

    def figures(self):
        return {
            "seconds": statistics.median(self.rounds or [self.warm_seconds]) * self.scale,
            "rounds": len(self.rounds) or 1,
            "memory": self.memory if self.scale == 1 else None,
            "gap": self.gap,
        }


def _rounds_by_turn(n_rounds):
    """Spread rounds evenly over the turns. A single round goes in the middle one."""
    ends = [round(n_rounds * turn / _TURNS) for turn in range(_TURNS + 1)]
    return [end - start for start, end in itertools.pairwise(ends)]


def _within_reach(rivals, targets):
    """Give the rivals that may be the fastest of those that a target names, or are always shown."""
    names = {rival.name for rival in rivals if rival.name.startswith("statsmodels")}
    for target in targets:
        times = {
            rival.name: rival.warm_seconds * rival.scale
            for rival in rivals
            if target.is_against(rival.name)
        }
        names |= {name for name in times if times[name] < _OUT_OF_REACH * min(times.values())}
    return [rival for rival in rivals if rival.name in names]


def _turns(n_rounds, rivals):
    """Run the rivals' rounds, and yield wherever one of our `n_rounds` belongs."""
    plans = [(rival, *rival.plan()) for rival in rivals]
    for turn, n_ours in enumerate(_rounds_by_turn(n_rounds)):
        if n_ours:
            settle()
        yield from range(n_ours)
        for rival, n_theirs, n_calls in plans:
            if count := _rounds_by_turn(n_theirs)[turn]:
                settle()
                rival.rounds += rival.time_rounds(count, n_calls)


def take_turns(benchmark, ours, rivals, targets):
    """Have pytest-benchmark time our call, and time the rivals between its rounds."""
    for contender in (*rivals, ours):  # a rival's answer may be the oracle for ours
        settle()
        contender.warm_up()
    n_rounds, n_calls = ours.plan()
    turns = _turns(
        n_rounds, [rival for rival in _within_reach(rivals, targets) if rival.needs_rounds()]
    )

    def call():
        ours.call()  # freeing the result is timed, as it is for the rivals

    next(turns)
    benchmark.pedantic(
        call, teardown=lambda: next(turns, None), rounds=n_rounds, iterations=n_calls
    )
    benchmark.extra_info.update(
        memory=ours.memory, gap=ours.gap, rivals={rival.name: rival.figures() for rival in rivals}
    )
