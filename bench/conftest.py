"""Prints each ratio beside its target, from timings that were taken in this run."""

import time

import pytest
import threadpoolctl

from bench.targets import TARGETS

_SECONDS = {}
_NOTES = []


@pytest.fixture
def record():
    """Note a contender's seconds for a case."""
    return lambda case, contender, seconds: _SECONDS.update({(case, contender): seconds})


@pytest.fixture
def note():
    """Note a figure that is not a time."""
    return lambda *cells: _NOTES.append(cells)


@pytest.fixture
def timed(benchmark, record):
    """Time a call after one run to warm up, whose result goes to `check` first."""

    def run(case, contender, call, check, scale=1):
        start = time.perf_counter()
        check(call())
        rounds = 15 if time.perf_counter() - start < (1 if contender == "fastols" else 0.5) else 3
        time.sleep(0.3)  # lets the last contender's threads stop spinning
        benchmark.group = case
        benchmark.pedantic(call, rounds=rounds)
        record(case, contender, benchmark.stats.stats.median * scale)

    return run


def pytest_terminal_summary(terminalreporter):
    write = terminalreporter.write_line
    blas = {pool.get("architecture") for pool in threadpoolctl.threadpool_info()} - {None}
    write(f"\nMedian milliseconds. OpenBLAS kernel: {', '.join(blas)}.\n")
    write(
        "| Work | fastols | Against | Its time | Ratio | Target | |\n|---|--:|---|--:|--:|--:|---|"
    )
    for case, against, least, most in TARGETS:
        found = {name: seconds for name, seconds in _SECONDS.items() if against(case, *name)}
        if (case, "fastols") not in _SECONDS or not found:
            continue
        rival = min(found, key=found.get)
        ours, theirs = _SECONDS[case, "fastols"], found[rival]
        if most is None:
            ratio, target, is_met = (
                theirs / ours,
                f"{least}x faster" if least else "",
                theirs / ours >= least,
            )
        else:
            ratio, target, is_met = ours / theirs, f"within {most}x", ours / theirs <= most
        name = "the plain case" if rival[1] == "fastols" else rival[1]
        verdict = "" if is_met else "MISSED"
        write(
            f"| {case} | {ours * 1e3:,.1f} | {name} | {theirs * 1e3:,.1f} | "
            f"{ratio:,.{2 if ratio < 2 else 1 if ratio < 100 else 0}f} | "
            f"{target} | {verdict} |"
        )
    for cells in _NOTES:
        write("| " + " | ".join(cells) + " |")
