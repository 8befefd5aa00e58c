"""Times each contender, and reports each ratio beside its target."""

import time

import pytest

from bench import agreement, page
from bench.measuring import Timing, rounds_for, seconds_of, with_peak_memory
from bench.targets import QUICK

_TIMINGS = {}
_NOTES = []


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="time only the headline cases")


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = [item for item in items if any(part in item.nodeid for part in QUICK)]


@pytest.fixture
def record():
    """Note a contender's seconds for a case."""
    return lambda case, contender, seconds: _TIMINGS.update({(case, contender): Timing(seconds)})


@pytest.fixture
def note():
    """Note a figure that is not a time."""
    return lambda *cells: _NOTES.append(cells)


@pytest.fixture
def timed():
    """Time a call after one run to warm up, whose result goes to `check` first."""

    def run(case, contender, call, check, scale=1):
        agreement.GAPS.clear()
        result, seconds, memory = with_peak_memory(call)
        check(result)
        del result
        if seconds < 0.3 or (contender == "fastols" and seconds < 2):  # it may have loaded code
            _, seconds, memory = with_peak_memory(call)
        time.sleep(0.15)  # lets the last contender's threads stop spinning
        n_rounds, n_calls = rounds_for(seconds)
        rounds = [seconds_of(lambda: [call() for _ in range(n_calls)]) for _ in range(n_rounds)]
        median, gap = sorted(rounds)[n_rounds // 2] / n_calls, max(agreement.GAPS, default=None)
        _TIMINGS[case, contender] = Timing(median * scale, memory if scale == 1 else None, gap)

    return run


def pytest_terminal_summary(terminalreporter, config, exitstatus):
    is_whole = not (config.getoption("quick") or config.option.keyword or config.option.file_or_dir)
    terminalreporter.write_line(page.report(_TIMINGS, _NOTES, is_whole and exitstatus == 0))
