"""Runs the cases, saves their figures as it goes, and reports them.

Each test is one case, named by its `case` parameter. It calls `contest` or `record`.
"""

import contextlib
import functools
import os
from datetime import datetime

import pytest

import fastols
from bench import measuring, page, regression, results, revisions, targets, turns, workloads
from bench.targets.release import RELEASE

_BENCHMARKS = []  # of the cases that have finished
_COMPARISONS = {}
_RUN = revisions.ROOT / ".benchmarks" / "runs" / f"{datetime.now():%Y-%m-%d-%H%M%S}.json"
# Until the version number moves on, it would not tell this tree from the release.
_VERSION = fastols.__version__ + "+dev" * (fastols.__version__ == RELEASE)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="time only the headline cases")
    parser.addoption("--smoke", action="store_true", help="only check the cases, on small data")
    parser.addoption("--against", metavar="REV", help="compare our times with a git revision's")


def pytest_configure(config):
    if config.getoption("smoke"):
        os.environ[workloads.SMOKE] = "1"
    if not config.getoption("benchmark_compare"):  # our tables take the place of the plugin's
        config.option.benchmark_quiet = True
    if config.getoption("against"):
        try:
            revisions.checkout(config.getoption("against"))
        except revisions.MissingRevisionError as error:
            raise pytest.UsageError(str(error)) from error


def pytest_make_parametrize_id(val, argname):
    return str(val).replace("×", "x") if argname == "case" else None


def _case_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return str(parameters.get("case", item.nodeid))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Refuse now what the page would refuse after the run."""
    cases = [_case_of(item) for item in items]
    try:
        results.check_placed(cases, "the tests")
        results.read(results.SAVED)
    except results.ResultsError as error:
        raise pytest.UsageError(str(error)) from error
    if repeated := {case for case in cases if cases.count(case) > 1}:
        raise pytest.UsageError(f"More than one test measures each of {sorted(repeated)}.")
    if config.getoption("quick"):
        items[:] = [item for item in items if _case_of(item) in targets.QUICK]
    if config.getoption("against"):
        items[:] = [item for item in items if _case_of(item) in targets.GUARDED]


def pytest_benchmark_generate_machine_info():
    return measuring.machine_info()


@functools.cache
def _description(config):
    """Describe the run, once."""
    return {
        "machine_info": config.hook.pytest_benchmark_generate_machine_info(config=config),
        "commit_info": config.hook.pytest_benchmark_generate_commit_info(config=config),
    }, {
        "fastols": _VERSION,
        "is_smoke": workloads.is_smoke(),
        "limits": (1e9, 1e9) if workloads.is_smoke() else measuring.machine_limits(),
    }


def pytest_benchmark_update_json(config, output_json):
    output_json.update(_description(config)[1])
    for entry in output_json["benchmarks"]:
        entry["params"] = {"case": entry["extra_info"]["case"]}
        entry["options"] = {}  # `turns` chooses the rounds


def _this_run(config):
    run = config.hook.pytest_benchmark_generate_json(
        config=config, benchmarks=_BENCHMARKS, include_data=False, **_description(config)[0]
    )
    pytest_benchmark_update_json(config, run)
    return run


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Save the run after each case that passes, so that even a crash loses no earlier case."""
    result = yield
    benchmark = item.funcargs.get("benchmark")
    if benchmark is not None and benchmark.stats:
        _BENCHMARKS.append(benchmark.stats)
        results.write(_this_run(item.config), _RUN)
    return result


@pytest.fixture
def case_benchmark(benchmark, case):
    benchmark.group = str(case)
    benchmark.extra_info.update(case=str(case), version=_VERSION)
    return benchmark


@pytest.fixture
def record(case_benchmark):
    """Run a measurement once. It gives the figures of the case's row, by column."""

    def run(measure):
        case_benchmark.extra_info["figures"] = case_benchmark.pedantic(measure)

    return run


@pytest.fixture(scope="session")
def worker_on():
    """Give the worker for a folder that holds fastols, which starts on first use."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda folder: stack.enter_context(contextlib.closing(revisions.Worker(folder)))
        )


@pytest.fixture
def contest(request, case, worker_on):
    """Check our call and time it beside its rivals, and give the case's `extra_info`.

    `rivals` is a generator, so that a comparison with a revision spends no time on their data.
    """
    if revision := request.config.getoption("against"):
        workers = [worker_on(revisions.ROOT), worker_on(revisions.checkout(revision))]

        def compare(call, check, rivals):
            _COMPARISONS[str(case)] = regression.compare(call, *workers)

        return compare
    benchmark = request.getfixturevalue("case_benchmark")
    request.node.funcargs["benchmark"] = benchmark

    def run(call, check, rivals, compiles=True):
        rivals, wanted = list(rivals), targets.of_case(str(case))
        targets.check_rivals(wanted, [rival.name for rival in rivals])
        ours = turns.Contender("fastols", call, check, compiles=compiles)
        turns.take_turns(benchmark, ours, rivals, wanted)
        return benchmark.extra_info

    return run


def pytest_sessionfinish(session, exitstatus):
    if regression.slower(_COMPARISONS) and not (exitstatus or workloads.is_smoke()):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config, exitstatus):
    say, option = terminalreporter.write_line, config.option
    if _COMPARISONS:
        say(regression.report(_COMPARISONS, option.against))
    if not _BENCHMARKS:
        return
    run, path = _this_run(config), os.path.relpath(_RUN)
    say(f"{page.full_tables(run)}\n{page.losses(run)}")
    is_part = option.quick or option.keyword or option.file_or_dir or option.maxfail
    if workloads.is_smoke():
        say("This was a smoke run. Its times mean nothing.")
    elif is_part or exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        say(f"To put these figures in the pages, run: scripts/bench --page {path}")
    else:
        say(f"Saved the run as {path}.")
        say(page.publish([_RUN]))
