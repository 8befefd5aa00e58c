"""Saved runs, in pytest-benchmark's JSON.

A benchmark is one case. Its `stats` are fastols' times, and its `extra_info` has:
- `case`, its name, and `version`, that of fastols;
- `memory`, the bytes that our call added, and `gap`, our distance from the oracle;
- `rivals`, the `seconds`, `memory` and `gap` of each;
- `figures`, for the tables that are not of times.
"""

import json
from pathlib import Path

from bench.targets import CASES

SAVED = Path(__file__).with_name("results.json")


class ResultsError(Exception):
    pass


def check_placed(cases, source):
    if unplaced := sorted(set(cases) - CASES):
        raise ResultsError(
            f"The page has no place for these cases of {source}: {unplaced}. "
            "Add them to bench/targets/, or remove them."
        )


def by_case(run):
    return {entry["extra_info"]["case"]: entry for entry in run["benchmarks"]}


def read(path):
    run = json.loads(Path(path).read_text("utf-8"))
    if run.get("is_smoke"):
        raise ResultsError(f"{path} is a smoke run, whose times mean nothing.")
    check_placed(by_case(run), path)
    return run


def write(run, path):
    """Replace the file whole, with a line for each case so that its history is readable."""
    rest = json.dumps({key: run[key] for key in run if key != "benchmarks"}, indent=1)
    entries = ",\n".join(json.dumps(entry, ensure_ascii=False) for entry in run["benchmarks"])
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".tmp")
    unfinished.write_text(f'{rest[:-2]},\n "benchmarks": [\n{entries}\n]}}\n', "utf-8")
    unfinished.replace(path)


def join(runs):
    """Give one run, in which a later run's cases replace an earlier one's."""
    entries = {case: entry for run in runs for case, entry in by_case(run).items()}
    return runs[-1] | {"benchmarks": list(entries.values())}
