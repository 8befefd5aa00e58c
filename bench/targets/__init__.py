"""The cases, what each is measured against, and its place on the page.

Each subject has a module here, which is found by itself. It may define:
- `PLACE`, a number that orders the subjects on the page. Those without one come last;
- `SECTIONS`, the `Target`s under each heading, and `FIGURES`, its other tables;
- `WORK`, the bytes that a case must move, and the multiply-adds that it must do;
- `CHARTED`, the label of each case in the chart, and `QUICK`, the cases of `--quick`;
- `UNGUARDED`, the cases that `--against` leaves out. That compares work in one process, on data
  in memory or in Parquet, which the last release can do too.
"""

import importlib
import math
import pkgutil

from bench.targets.layout import Figures, Target

__all__ = ["Figures", "Target", "check_rivals", "of_case"]

_SUBJECTS = sorted(
    (
        importlib.import_module(f"{__name__}.{found.name}")
        for found in pkgutil.iter_modules(__path__)
    ),
    key=lambda subject: getattr(subject, "PLACE", math.inf),
)


def _of_all_subjects(name):
    return [getattr(subject, name) for subject in _SUBJECTS if hasattr(subject, name)]


def _joined(name):
    joined = {}
    for mapping in _of_all_subjects(name):
        if repeated := joined.keys() & mapping.keys():
            raise ValueError(f"Two subjects have {sorted(repeated)} in their {name}.")
        joined |= mapping
    return joined


SECTIONS, FIGURES, WORK, CHARTED = map(_joined, ("SECTIONS", "FIGURES", "WORK", "CHARTED"))
_TARGETS = [target for targets in SECTIONS.values() for target in targets]
_TIMED = {target.case for target in _TARGETS}
CASES = _TIMED | {case for layout in FIGURES.values() for case in layout.cases}
QUICK = set().union(*_of_all_subjects("QUICK"))
GUARDED = _TIMED.difference(*_of_all_subjects("UNGUARDED"))


def of_case(case):
    return [target for target in _TARGETS if target.case == case]


def check_rivals(targets, rivals):
    """Refuse a target that has no rival, and a rival that no row of the page could show."""
    for target in targets:
        if not any(map(target.is_against, rivals)):
            raise ValueError(f"None of {rivals} is the rival of {target}.")
    for rival in rivals:
        if not rival.startswith("statsmodels") and not any(t.is_against(rival) for t in targets):
            raise ValueError(f"No target in bench/targets/ is against {rival!r}.")
