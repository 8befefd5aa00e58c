"""What each case is measured against."""

from collections.abc import Callable
from typing import NamedTuple

from bench.workloads import MAIN, Shape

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
LARGER_GROUPS = Shape(23_000, 83, 7)
METHODS = ["HC3", "clustered errors", "Newey-West errors", "predict", "test", "vif", "checks"]
SUBSETS = [
    "p 30",
    "p 40",
    "IbkTemperature",
    "p 50",
    "p 50, correlated",
    "diabetes64 to 8",
    "p 44, untuned",
]
GROUPS = "best subsets of 10,000 × 100 × 12"


class Cloud(NamedTuple):
    points: int
    dims: int
    queries: int
    kind: str = "uniform"
    k: int = 10

    def __str__(self):
        return (
            f"KNN, {self.points:,} × {self.dims}, {self.queries:,} queries, {self.kind}, k {self.k}"
        )


CLOUDS = {
    Cloud(1_000_000, 3, 200_000): 2,
    Cloud(200_000, 8, 20_000): 2,
    Cloud(50_000, 20, 10_000): 2,
    Cloud(200_000, 8, 20_000, "normal"): 2,
    Cloud(1_000_000, 3, 200_000, "clustered"): 1,
    Cloud(200_000, 4, 20_000, "discrete"): 1,
    Cloud(1_000_000, 1, 200_000): 1,
    Cloud(1_000_000, 3, 200_000, k=1): 1,
    Cloud(1_000_000, 3, 50_000, k=200): 1,
    # Not tuned to.
    Cloud(70_000, 13, 7_000, "normal", 25): 1,
    Cloud(9_000, 150, 3_000, "normal", 5): 1,
    Cloud(3_000, 5, 400_000, "clustered", 3): 1,
}
SMALL_TREES = {f"KNN, 10,000 groups of 200 × 3, {count} queries each": count for count in (20, 200)}


class Roll(NamedTuple):
    shape: Shape
    window: int | str | None
    layout: str = ""

    def __str__(self):
        return f"rolling {self.shape}, window {self.window}{self.layout}"


LONG_SERIES = Roll(Shape(1, 1_000_000, 5), 252)
PANEL = Roll(Shape(2_000, 2_500, 5), 252)
ROLLS = {
    LONG_SERIES: 8,
    PANEL: 0,
    # Not tuned to.
    PANEL._replace(layout=", by date"): 0,
    Roll(Shape(1, 700_000, 1), 20): 0,
    Roll(Shape(30, 9_000, 14), 3_000): 0,
    LONG_SERIES._replace(layout=", nearly collinear"): 0,
}


class Wide(NamedTuple):
    rows: int
    shared: int  # predictors, or controls
    columns: int  # targets, or candidates
    interface: str = "arrays"

    def __str__(self):
        return f"{self.rows:,} × {self.shared} with {self.columns:,}, from {self.interface}"


MANY_TARGETS = {
    Wide(1_000, 10, 20_000): 1.5,
    Wide(1_000, 10, 20_000, "Arrow"): 0,
    Wide(1_000, 10, 20_000, "pandas"): 0,
    Wide(1_000, 10, 20_000, "Parquet"): 0,
    Wide(70_000, 3, 300): 0,
    Wide(2_500, 45, 6_000): 0,
}
SCANS = {
    Wide(2_000, 5, 20_000): 2,
    Wide(2_000, 5, 20_000, "Arrow"): 0,
    Wide(300, 0, 150_000): 0,
    Wide(40_000, 22, 900): 0,
}

DEMO_FILE = "Parquet, the demo's sales"
LAKES = {  # the files that each is cut into
    MAIN: 1,
    Shape(10_000, 500, 10): 1,
    Shape(1, 5_000_000, 20): 1,
    Shape(37_000, 140, 3): 300,
}


class Target(NamedTuple):
    case: str
    against: Callable[[str, str, str], bool]  # given this case, then a timing's case and contender
    least_speedup: float
    most_slowdown: float | None = None


def peers(prefix=""):
    return lambda case, other, name: other == case and name != "fastols" and name.startswith(prefix)


def plain_case(case, other, name):
    return (other, name) == (str(MAIN), "fastols")


WARM_START, FIRST_FIT = "a process, with a warm cache", "a process, with nothing compiled"
SMALL_ARRAYS, SMALL_FORMULA = "100 × 3 with errors, from arrays", "100 × 3 with errors, by formula"
_ANY_SIZE = [
    *(f"one fit from {own}" for own in ("arrays", "Arrow", "pandas", "Polars", "Parquet", "CSV")),
    *["one fit from Arrow IPC", "groups", "coefficients", "statistics", "predict", "diagnostics"],
    *["HC3", "clustered errors", "Newey-West errors", "test", "ridge", "lasso", "elastic_net"],
    *["best_subset", "all_subsets", "stepwise", "rolling", "scan", "knn"],
]
_SLOW = [
    "the command line",
    "one fit from JSON Lines",
    "factors",
    "anova",
    "vif",
    "checks",
    "summary",
]
_LAKES = ["one fit from 365 Parquet files", "one fit from 365 CSV files"]
SWEEP = [
    *((job, "200 rows") for job in _ANY_SIZE + _SLOW),
    *((job, "336,776 rows") for job in _ANY_SIZE + _SLOW + _LAKES),
    *((job, "3.4 million rows") for job in _ANY_SIZE + _LAKES),
]

SECTIONS = {
    "Fitting": [
        *(Target(str(shape), peers(), least) for shape, least in SHAPES.items()),
        Target("coefficient table", peers("polars-ds"), 75),
        Target("coefficient table", peers("statsmodels"), 200),
        Target("shuffled rows", peers(), 12),
        Target("shuffled rows, text keys", peers(), 0),
        *(Target(f"from {interface}", peers(), 0) for interface in INTERFACES),
        *(Target(variant, plain_case, 0, most) for variant, most in VARIANTS.items()),
    ],
    "Analysis": [
        Target("diagnostics", peers("statsmodels"), 25),
        Target("diagnostics", peers("NumPy"), 2),
        Target("diagnostics, an untuned shape", peers(), 0),
        *(
            Target(method, peers("statsmodels"), 0 if "Newey" in method else 100)
            for method in METHODS
        ),
        *(Target(f"{method}, {LARGER_GROUPS}", peers(), 0) for method in METHODS),
        Target("HC3", peers("polars-ds HC3"), 50),
        Target("HC3", peers("polars-ds classical"), 0),
        Target("a formula of plain columns", peers(), 0, 1.1),
        Target("a factor and an interaction", peers(), 10),
    ],
    "Selection": [
        *(Target(f"all sizes, {case}", peers("lmSubsets"), 2) for case in SUBSETS),
        *(Target(f"all sizes, {case}", peers("leaps"), 0) for case in SUBSETS),
        *(
            Target(
                f"BIC, {case}", peers(), 2 if case in ("IbkTemperature", "p 50, correlated") else 0
            )
            for case in SUBSETS
        ),
        Target(
            "all 2^30 subsets",
            lambda _, other, name: (other, name) == ("all sizes, p 30", "leaps"),
            0,
            5,
        ),
        Target(GROUPS, lambda case, other, name: (other, name) == (case, "leaps"), 100),
        Target(GROUPS, peers("leaps, RSS only"), 0),
        Target("a lasso per group", peers(), 10),
        Target("a lasso path", peers(), 2),
    ],
    "Rolling windows, many targets and scans": [
        *(Target(str(roll), peers(), least) for roll, least in ROLLS.items()),
        *(Target(f"{roll}, with errors", peers(), 100) for roll in (LONG_SERIES, PANEL)),
        *(Target(f"targets, {case}", peers(), least) for case, least in MANY_TARGETS.items()),
        *(Target(f"scan, {case}", peers(), least) for case, least in SCANS.items()),
    ],
    "Nearest neighbours": [
        *(Target(str(cloud), peers(), least) for cloud, least in CLOUDS.items()),
        *(Target(case, peers(kind), 20) for case in SMALL_TREES for kind in ("groupby", "loop")),
    ],
    "Files and clusters": [
        *(Target(f"Parquet, {shape}", peers("read_table"), 0, 1.25) for shape in LAKES),
        *(
            Target(f"Parquet, {shape}", peers("polars-ds"), 2 * (shape.groups > 1))
            for shape in LAKES
        ),
        Target(DEMO_FILE, peers(), 0, 1.25),
        Target("CSV", peers(), 0),
        *(Target(f"two Dask workers, {order}", peers(), 1.6) for order in ("sorted", "shuffled")),
    ],
    "Starting": [
        Target(WARM_START, peers(), 1.3),
        Target(FIRST_FIT, peers(), 0, 10),
        Target(SMALL_ARRAYS, peers(), 2),
        Target(SMALL_FORMULA, peers(), 5),
    ],
    "Real data": [Target(f"{job}, {size}", peers(), 0) for job, size in SWEEP],
}

# The bytes that a case must move, and the multiply-adds that it must do.
WORK = {
    **{
        str(own): (
            8 * own.groups * own.rows * (own.predictors + 1),
            own.groups * own.rows * (own.predictors + 2) ** 2 / 2,
        )
        for own in SHAPES
    },
    **{
        f"{kind}, {own}": (8 * own.rows * own.columns, own.rows * own.columns * (own.shared + 2))
        for kind, cases in (("targets", MANY_TARGETS), ("scan", SCANS))
        for own in cases
    },
    **{
        str(own): (
            24 * own.shape.groups * own.shape.rows * (own.shape.predictors + 1),
            own.shape.groups * own.shape.rows * (own.shape.predictors + 2) ** 3 / 2,
        )
        for own in ROLLS
    },
    **{
        str(own): (8 * own.points * own.dims, own.points * own.queries * own.dims)
        for own in CLOUDS
        if own.dims > 12
    },
}
CHARTED = {
    str(MAIN): "100,000 regressions",
    "coefficient table": "their coefficient table",
    "shuffled rows": "the same from shuffled rows",
    f"Parquet, {MAIN}": "the same from Parquet",
    "1 × 5,000,000 × 20": "one regression, 5 million rows",
    "diagnostics": "row diagnostics",
    "all sizes, p 50": "best subsets of 50",
    "a lasso per group": "a lasso per group",
    str(LONG_SERIES): "a million rolling windows",
    f"targets, {Wide(1_000, 10, 20_000)}": "20,000 targets",
    f"scan, {Wide(2_000, 5, 20_000)}": "a scan of 20,000",
    str(Cloud(1_000_000, 3, 200_000)): "KNN, a million points",
    SMALL_ARRAYS: "one small fit",
}
QUICK = [  # parts of the tests' names
    "test_shapes[100,000",
    "test_coefficient_table[fastols",
    "test_coefficient_table[statsmodels",
    "test_rolling[rolling 1 \\xd7 1,000,000 \\xd7 5, window 252-",
    "20,000, from arrays",
    "200,000 queries, uniform, k 10-fastols",
    "200,000 queries, uniform, k 10-pykdtree",
    "test_one_small_fit",
    "warm cache",
]
