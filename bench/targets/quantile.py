"""Quantile regression, from a table or a file to the estimates."""

from bench.targets.layout import Target
from bench.workloads import Shape

PLACE = 38

GROUPS, LONG = Shape(10_000, 200, 5), Shape(1, 1_000_000, 10)
SHAPES = {
    f"median, {shape}": shape for shape in (GROUPS, Shape(100_000, 20, 5), Shape(400, 5_000, 5))
}
SOURCES = [f"median, {GROUPS}, {source}" for source in ("shuffled", "Parquet")]
ONE_MODEL = f"median, {LONG}"
POLARS, SIMPLEX, INTERIOR = "polars-statistics", "quantreg, a loop over br", "quantreg, pfn"

SECTIONS = {
    "Quantiles": [
        *(
            Target(case, rival, least if shape == GROUPS else 0)
            for case, shape in SHAPES.items()
            for rival, least in ((POLARS, 14), (SIMPLEX, 5))
        ),
        *(Target(case, POLARS) for case in SOURCES),
        Target(ONE_MODEL, INTERIOR, 2),
    ],
}
CHARTED = {f"median, {GROUPS}": "a median fit per group"}
UNGUARDED = {*SHAPES, *SOURCES, ONE_MODEL}
