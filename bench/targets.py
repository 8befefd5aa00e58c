"""The cases, what each is measured against, and its place on the page."""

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
WITHIN_LEAPS = ["p 30", "IbkTemperature"]  # it takes too long on the others
BY_BIC = [name for name in SUBSETS if not name.endswith("to 8")]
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
DAILY = Roll(Shape(500, 2_600, 3), 250)
ROLLING_RESULTS = {f"{DAILY}, with {name}": name for name in ("residuals", "statistics")}
ROLLS = {
    DAILY: 20,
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


PARQUET_WRITERS = {
    f"Parquet by {writer}, {MAIN}": writer for writer in ("PyArrow", "DuckDB", "Polars")
}
CLUSTERS = {f"two Dask workers, {order}": order for order in ("sorted", "shuffled")}

RELEASE, RELEASE_COMMIT = "0.2.1", "6d6e34f"
RELEASED = f"version {RELEASE}"
LASSO_CV = "lasso with cross-validation, 20,000 × 90 × 2"
FIRST_SUMMARY = "a first run, with a formula, groups and a summary"
OVER_RELEASE = {
    "the whole coefficient table": 1.3,
    "the table from shuffled rows with text keys": 2,
    "the table with clustered errors": 1.5,
    "the table with Newey-West errors": 1.5,
}
FORMULA_TARGETS = "20,000 targets in a formula"
BACKWARD = "backward stepwise, 600 terms"
CLUSTERED_TARGETS = "clustered errors, 21 targets on 400,000 rows"


class Target(NamedTuple):
    case: str
    against: str = ""  # how a rival's name begins. The fastest such rival counts
    least_speedup: float = 0
    most_slowdown: float | None = None

    def is_against(self, rival):
        return rival.startswith(self.against)


class Figures(NamedTuple):
    """A table of figures other than times."""

    heading: str
    cases: list[str]
    columns: dict[str, str]  # the format of each
    most: dict[str, float]  # the targets, by column


WARM_START, FIRST_FIT = "a process, with a warm cache", "a process, with nothing compiled"
SMALL_ARRAYS, SMALL_FORMULA = "100 × 3 with errors, from arrays", "100 × 3 with errors, by formula"
_ANY_SIZE = [
    *(f"one fit from {form}" for form in ("arrays", "Arrow", "pandas", "Polars", "Parquet", "CSV")),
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
_SWEPT = [
    *((job, "200 rows") for job in _ANY_SIZE + _SLOW),
    *((job, "336,776 rows") for job in _ANY_SIZE + _SLOW + _LAKES),
    *((job, "3.4 million rows") for job in _ANY_SIZE + _LAKES),
]
SWEEP = {f"{job}, {size}": (job, size) for job, size in _SWEPT}
_AT_LEAST_LEVEL = [
    "one fit from 365 Parquet files, 336,776 rows",
    "one fit from 365 Parquet files, 3.4 million rows",
    "one fit from Arrow IPC, 3.4 million rows",
]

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
    "Selection": [
        *(Target(f"all sizes, {case}", "lmSubsets", 2) for case in SUBSETS),
        *(Target(f"all sizes, {case}", "leaps") for case in WITHIN_LEAPS),
        *(
            Target(f"BIC, {case}", "", 2 if case in ("IbkTemperature", "p 50, correlated") else 0)
            for case in BY_BIC
        ),
        Target("all 2^30 subsets", "leaps", 0, 5),
        Target(GROUPS, "leaps, with summary", 100),
        Target(GROUPS, "leaps, RSS only"),
        Target("a lasso per group", "", 10),
        Target("a lasso path", "", 2),
    ],
    "Rolling windows, many targets and scans": [
        *(Target(str(roll), "", least) for roll, least in ROLLS.items()),
        *(Target(f"{roll}, with errors", "", 100) for roll in (LONG_SERIES, PANEL)),
        *(Target(case, "the fit alone", 0, 2) for case in ROLLING_RESULTS),
        *(Target(f"targets, {case}", "", least) for case, least in MANY_TARGETS.items()),
        *(Target(f"scan, {case}", "", least) for case, least in SCANS.items()),
    ],
    "Nearest neighbours": [
        *(Target(str(cloud), "", least) for cloud, least in CLOUDS.items()),
        *(Target(case, "groupby", 15 if n == 20 else 20) for case, n in SMALL_TREES.items()),
        *(Target(case, "loop", 20) for case in SMALL_TREES),
    ],
    "Files and clusters": [
        *(Target(f"Parquet, {shape}", "read_table", 0, 1.25) for shape in LAKES),
        *(Target(f"Parquet, {shape}", "polars-ds", 2 * (shape.groups > 1)) for shape in LAKES),
        *(Target(case, "read_table, then fastols", 1.15) for case in PARQUET_WRITERS),
        *(Target(case, "Polars' read, then fastols") for case in PARQUET_WRITERS),
        Target(DEMO_FILE, "", 0, 1.25),
        Target("CSV"),
        *(Target(case, "", 1.6) for case in CLUSTERS),
    ],
    "Starting": [
        Target(WARM_START, "", 1.3),
        Target(FIRST_FIT, "", 0, 10),
        Target(SMALL_ARRAYS, "", 2),
        Target(SMALL_FORMULA, "", 5),
    ],
    f"Beside {RELEASED}": [
        *(Target(case, RELEASED, least) for case, least in OVER_RELEASE.items()),
        Target(LASSO_CV, RELEASED, 5),
        Target(FIRST_SUMMARY, RELEASED, 2),
    ],
    # The work grows tenfold with the targets, and with the cube of the terms.
    "Growth": [
        Target(FORMULA_TARGETS, "2,000 targets", 0, 12),
        Target(FORMULA_TARGETS, "y="),
        Target(BACKWARD, "200 terms", 0, 27),
        Target(CLUSTERED_TARGETS, "HC2", 0, 3),
    ],
    "Real data": [Target(case, "", int(case in _AT_LEAST_LEVEL)) for case in SWEEP],
}

NIST_SETS = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
NIST_SETS += [f"Wampler{number}" for number in range(1, 6)]
NIST_SOLVERS = ["fastols", "statsmodels", "scikit-learn", "NumPy lstsq", "polars-ds, QR"]
PROCESSES = {  # the task, the files, and the order of their rows
    f"{task}, {0.28 * n_files:.2g} GB, 100,000 groups, {order}": (task, n_files, order)
    for order in ("sorted", "shuffled")
    for task, n_files in (("fit", 3), ("fit", 30), ("predict", 3), ("diagnostics", 3))
}
MANY_GROUPS = "fit, 4.5 GB, 10,000,000 groups"
SERIAL = {
    f"{order} rows with {keys} keys": (order, keys)
    for order in ("sorted", "shuffled")
    for keys in ("whole", "text")
}
FIGURES = {
    "More cores": Figures(
        "The coefficient table, from",
        list(SERIAL),
        {
            **dict.fromkeys(("Holds the GIL", "Alone without it", "Serial share"), "{:.1%}"),
            **dict.fromkeys(("Most on 16 cores", "Most on 64 cores"), "{:.1f}x"),
            "Samples": "{:,}",
        },
        {"Serial share": 0.05},
    ),
    "NIST's certified digits": Figures("Set", NIST_SETS, dict.fromkeys(NIST_SOLVERS, "{:.1f}"), {}),
    "Whole processes on a lake": Figures(
        "Work, with 5 predictors",
        [*PROCESSES, MANY_GROUPS],
        {"Memory": "{:,.0f} MiB", "Time": "{:.1f} s"},
        {},
    ),
    "Traffic between Dask workers": Figures(
        "Work", list(CLUSTERS), {"Read": "{:.2g} GB", "Sent": "{:,.0f} MB"}, {}
    ),
}
_TARGETS = [target for targets in SECTIONS.values() for target in targets]
_TIMED = {target.case for target in _TARGETS}
CASES = _TIMED | {case for layout in FIGURES.values() for case in layout.cases}

# What `--against` compares: the work in one process, on data in memory or in Parquet.
GUARDED = _TIMED - {
    *(WARM_START, FIRST_FIT, FIRST_SUMMARY, SMALL_ARRAYS, SMALL_FORMULA, *CLUSTERS),
    *(case for case in _TIMED if any(word in case for word in ("CSV", "JSON", "IPC", "command"))),
    *(case for case, (_, size) in SWEEP.items() if size == "200 rows"),
    *OVER_RELEASE,  # which repeat other cases
    *(FORMULA_TARGETS, BACKWARD, LASSO_CV),  # which the release is too slow for
}

# The bytes that a case must move, and the multiply-adds that it must do.
WORK = {
    **{
        str(Shape(groups, rows, p)): (8 * groups * rows * (p + 1), groups * rows * (p + 2) ** 2 / 2)
        for groups, rows, p in SHAPES
    },
    **{
        f"{kind}, {wide}": (
            8 * wide.rows * wide.columns,
            wide.rows * wide.columns * (wide.shared + 2),
        )
        for kind, cases in (("targets", MANY_TARGETS), ("scan", SCANS))
        for wide in cases
    },
    **{
        str(roll): (24 * groups * rows * (p + 1), groups * rows * (p + 2) ** 3 / 2)
        for roll in ROLLS
        for groups, rows, p in [roll.shape]
    },
    **{
        str(cloud): (8 * cloud.points * cloud.dims, cloud.points * cloud.queries * cloud.dims)
        for cloud in CLOUDS
        if cloud.dims > 12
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
QUICK = {
    str(MAIN),
    "coefficient table",
    str(LONG_SERIES),
    f"targets, {Wide(1_000, 10, 20_000)}",
    f"scan, {Wide(2_000, 5, 20_000)}",
    str(Cloud(1_000_000, 3, 200_000)),
    SMALL_ARRAYS,
    SMALL_FORMULA,
    WARM_START,
}


def of_case(case):
    return [target for target in _TARGETS if target.case == case]


def check_rivals(targets, rivals):
    """Refuse a target that has no rival, and a rival that no row of the page could show."""
    for target in targets:
        if not any(map(target.is_against, rivals)):
            raise ValueError(f"None of {rivals} is the rival of {target}.")
    for rival in rivals:
        if not rival.startswith("statsmodels") and not any(t.is_against(rival) for t in targets):
            raise ValueError(f"No target in bench/targets.py is against {rival!r}.")
