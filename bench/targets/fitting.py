"""Fits in memory."""

from bench.targets.layout import Target
from bench.workloads import MAIN, Shape

PLACE = 10

SHAPES = {
    MAIN: 2,
    Shape(10_000, 500, 10): 2,
    Shape(200, 10_000, 50): 2,
    Shape(1, 5_000_000, 20): 2,
    Shape(1, 200_000, 300): 1.2,
    # Shapes that the kernels were not tuned to.
    Shape(30_000, 137, 3): 0,
    Shape(1_500, 1_900, 17): 0,
    Shape(40, 3_000, 110): 0,
}
VARIANTS = {
    "text keys": 3,
    "1% nulls": 3,
    "weights": 3,
    "float32": 3,
    "groups of 10 rows": 3,
    "skewed sizes": 3,
    "data that forces QR": 5,
}
INTERFACES = ["formula", "pandas", "Polars", "stacked arrays", "Parquet"]

SECTIONS = {
    "Fitting": [
        *(Target(str(shape), "", least) for shape, least in SHAPES.items()),
        Target("coefficient table", "polars-ds", 75),
        Target("coefficient table", "statsmodels", 200),
        Target("shuffled rows", "", 12),
        Target("shuffled rows, text keys"),
        *(Target(f"from {interface}") for interface in INTERFACES),
        *(Target(variant, "the plain case", 0, most) for variant, most in VARIANTS.items()),
    ],
}
WORK = {
    str(Shape(groups, rows, p)): (8 * groups * rows * (p + 1), groups * rows * (p + 2) ** 2 / 2)
    for groups, rows, p in SHAPES
}
CHARTED = {
    str(MAIN): "100,000 regressions",
    "coefficient table": "their coefficient table",
    "shuffled rows": "the same from shuffled rows",
    "1 × 5,000,000 × 20": "one regression, 5 million rows",
}
QUICK = {str(MAIN), "coefficient table"}
