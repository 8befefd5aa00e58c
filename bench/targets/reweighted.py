"""Logistic, Poisson and Huber fits, from a table or a file to the estimates and their errors."""

from typing import NamedTuple

from bench.targets.layout import Target
from bench.workloads import Shape

PLACE = 37


class Case(NamedTuple):
    kind: str
    shape: Shape
    source: str = ""

    def __str__(self):
        return ", ".join(filter(None, map(str, self)))


GROUPS, LONG = Shape(10_000, 200, 5), Shape(1, 2_000_000, 20)
POLARS_DS, POLARS_STATISTICS, NUMPY = "polars-ds", "polars-statistics", "NumPy, batched"
_LEAST = {
    "logistic": {POLARS_DS: 12, NUMPY: 3},
    "Poisson": {POLARS_STATISTICS: 50},
    "Huber": {POLARS_STATISTICS: 6},
}
SHAPES = GROUPS, Shape(100_000, 20, 5), Shape(400, 5_000, 5)
GROUPED = [
    *(Case(kind, shape) for kind in _LEAST for shape in SHAPES),
    *(Case(kind, GROUPS, source) for kind in _LEAST for source in ("shuffled", "Parquet")),
]
ONE_MODEL = Case("logistic", LONG)

SECTIONS = {
    "Logistic, Poisson and Huber fits": [
        *(
            Target(str(case), rival, least if case == Case(case.kind, GROUPS) else 0)
            for case in GROUPED
            for rival, least in _LEAST[case.kind].items()
            if rival != NUMPY or not case.source
        ),
        Target(str(ONE_MODEL), "", 3),
    ],
}
CHARTED = {str(Case("logistic", GROUPS)): "a logistic fit per group"}
UNGUARDED = set(map(str, [*GROUPED, ONE_MODEL]))
