"""Files and Dask."""

from bench.targets.layout import Figures, Target
from bench.workloads import MAIN, Shape

PLACE = 60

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
ON_DASK = {f"two Dask workers, {order}": order for order in ("sorted", "shuffled")}

PROCESSES = {  # the task, the files, and the order of their rows
    f"{task}, {0.28 * n_files:.2g} GB, 100,000 groups, {order}": (task, n_files, order)
    for order in ("sorted", "shuffled")
    for task, n_files in (("fit", 3), ("fit", 30), ("predict", 3), ("diagnostics", 3))
}
MANY_GROUPS = "fit, 4.5 GB, 10,000,000 groups"

SECTIONS = {
    "Files and clusters": [
        *(Target(f"Parquet, {shape}", "read_table", 0, 1.25) for shape in LAKES),
        *(Target(f"Parquet, {shape}", "polars-ds", 2 * (shape.groups > 1)) for shape in LAKES),
        *(Target(case, "read_table, then fastols", 1.15) for case in PARQUET_WRITERS),
        *(Target(case, "Polars' read, then fastols") for case in PARQUET_WRITERS),
        Target(DEMO_FILE, "", 0, 1.25),
        Target("CSV"),
        *(Target(case, "", 1.6) for case in ON_DASK),
    ],
}
FIGURES = {
    "Whole processes on a lake": Figures(
        "Work, with 5 predictors",
        [*PROCESSES, MANY_GROUPS],
        {"Memory": "{:,.0f} MiB", "Time": "{:.1f} s"},
        {},
    ),
    "Traffic between Dask workers": Figures(
        "Work", list(ON_DASK), {"Read": "{:.2g} GB", "Sent": "{:,.0f} MB"}, {}
    ),
}
CHARTED = {f"Parquet, {MAIN}": "100,000 regressions from Parquet"}
UNGUARDED = {"CSV", *ON_DASK}
