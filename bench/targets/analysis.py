"""What follows a fit, and formulas."""

from bench.targets.layout import Target
from bench.workloads import Shape

PLACE = 20

LARGER_GROUPS = Shape(23_000, 83, 7)
METHODS = ["HC3", "clustered errors", "Newey-West errors", "predict", "test", "vif", "checks"]

SECTIONS = {
    "Analysis": [
        Target("diagnostics", "statsmodels", 25),
        Target("diagnostics", "NumPy", 2),
        Target("diagnostics, an untuned shape"),
        *(Target(method, "statsmodels", 0 if "Newey" in method else 100) for method in METHODS),
        *(Target(f"{method}, {LARGER_GROUPS}") for method in METHODS),
        Target("HC3", "polars-ds HC3", 50),
        Target("HC3", "polars-ds classical"),
        Target("a formula of plain columns", "", 0, 1.1),
        Target("a factor and an interaction", "", 10),
    ],
}
CHARTED = {"diagnostics": "row diagnostics"}
