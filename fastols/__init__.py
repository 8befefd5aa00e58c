"""Batch least squares: one regression or millions, from Arrow, Parquet or NumPy."""

import importlib
from typing import TYPE_CHECKING, Any

from fastols.errors import (
    ArgumentError,
    ColumnError,
    DataError,
    FastOLSError,
    FormulaError,
    UnknownKeyError,
)

if TYPE_CHECKING:
    from fastols.fit import Fit
    from fastols.least_squares import ols
    from fastols.loading import load, merge
    from fastols.moving.fit import RollingFit
    from fastols.moving.rolling import rolling
    from fastols.neighbours.comparison import Comparison, compare
    from fastols.neighbours.model import NeighborModel, knn
    from fastols.scanning import Scan, scan
    from fastols.selection.penalised import PenalisedFit, elastic_net, lasso, ridge
    from fastols.selection.searches import all_subsets, best_subset, stepwise
    from fastols.selection.selection import Selection

__version__ = "0.2.1"
__all__ = [
    "ArgumentError",
    "ColumnError",
    "Comparison",
    "DataError",
    "FastOLSError",
    "Fit",
    "FormulaError",
    "NeighborModel",
    "PenalisedFit",
    "RollingFit",
    "Scan",
    "Selection",
    "UnknownKeyError",
    "all_subsets",
    "best_subset",
    "compare",
    "elastic_net",
    "knn",
    "lasso",
    "load",
    "merge",
    "ols",
    "ridge",
    "rolling",
    "scan",
    "stepwise",
]

# Loaded on first use, so that importing the package does not import Numba.
_HOMES = {
    "Fit": "fastols.fit",
    "ols": "fastols.least_squares",
    **dict.fromkeys(("NeighborModel", "knn"), "fastols.neighbours.model"),
    **dict.fromkeys(("Comparison", "compare"), "fastols.neighbours.comparison"),
    "RollingFit": "fastols.moving.fit",
    "rolling": "fastols.moving.rolling",
    **dict.fromkeys(("Scan", "scan"), "fastols.scanning"),
    **dict.fromkeys(("load", "merge"), "fastols.loading"),
    "Selection": "fastols.selection.selection",
    **dict.fromkeys(("all_subsets", "best_subset", "stepwise"), "fastols.selection.searches"),
    **dict.fromkeys(
        ("PenalisedFit", "elastic_net", "lasso", "ridge"), "fastols.selection.penalised"
    ),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fastols' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
