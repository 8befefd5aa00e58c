"""Every kind of job on real data, at three sizes."""

from bench.targets.layout import Target

PLACE = 100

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
    "Real data": [Target(case, "", int(case in _AT_LEAST_LEVEL)) for case in SWEEP],
}
UNGUARDED = {
    case
    for case, (job, size) in SWEEP.items()
    if size == "200 rows" or any(word in job for word in ("CSV", "JSON", "IPC", "command"))
}
