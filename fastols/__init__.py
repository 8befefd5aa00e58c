"""Batch least squares: one regression or millions, from Arrow, Parquet or NumPy."""

import gc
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
    from fastols.estimators.absorbed.result import AbsorbedFit
    from fastols.estimators.loading import load, merge
    from fastols.estimators.neighbours.comparison import Comparison, compare
    from fastols.estimators.neighbours.model import NeighborModel, knn
    from fastols.estimators.ols import ols
    from fastols.estimators.penalised import PenalisedFit, elastic_net, lasso, ridge
    from fastols.estimators.quantile.fit import QuantileFit
    from fastols.estimators.quantile.quantile import quantile
    from fastols.estimators.reweighted.glm import glm
    from fastols.estimators.reweighted.glm_fit import GlmFit
    from fastols.estimators.reweighted.huber import HuberFit, huber
    from fastols.estimators.rolling.fit import RollingFit
    from fastols.estimators.rolling.rolling import rolling
    from fastols.estimators.scan import Scan, scan
    from fastols.estimators.selection.searches import all_subsets, best_subset, stepwise
    from fastols.estimators.selection.selection import Selection
    from fastols.results.average import Average
    from fastols.results.fit import Fit
    from fastols.results.instrumented import InstrumentedFit
    from fastols.results.pooled_fit import PooledFit
    from fastols.results.side_by_side import ModelTable, table

__version__ = "0.3.0"
__all__ = [
    "AbsorbedFit",
    "ArgumentError",
    "Average",
    "ColumnError",
    "Comparison",
    "DataError",
    "FastOLSError",
    "Fit",
    "FormulaError",
    "GlmFit",
    "HuberFit",
    "InstrumentedFit",
    "ModelTable",
    "NeighborModel",
    "PenalisedFit",
    "PooledFit",
    "QuantileFit",
    "RollingFit",
    "Scan",
    "Selection",
    "UnknownKeyError",
    "all_subsets",
    "best_subset",
    "compare",
    "elastic_net",
    "glm",
    "huber",
    "knn",
    "lasso",
    "load",
    "merge",
    "ols",
    "quantile",
    "ridge",
    "rolling",
    "scan",
    "stepwise",
    "table",
]

# Loaded on first use, so that importing the package does not import Numba.
_NAMES = {
    "estimators.absorbed.result": ["AbsorbedFit"],
    "estimators.loading": ["load", "merge"],
    "estimators.neighbours.comparison": ["Comparison", "compare"],
    "estimators.neighbours.model": ["NeighborModel", "knn"],
    "estimators.ols": ["ols"],
    "estimators.penalised": ["PenalisedFit", "elastic_net", "lasso", "ridge"],
    "estimators.quantile.fit": ["QuantileFit"],
    "estimators.quantile.quantile": ["quantile"],
    "estimators.reweighted.glm": ["glm"],
    "estimators.reweighted.glm_fit": ["GlmFit"],
    "estimators.reweighted.huber": ["HuberFit", "huber"],
    "estimators.rolling.fit": ["RollingFit"],
    "estimators.rolling.rolling": ["rolling"],
    "estimators.scan": ["Scan", "scan"],
    "estimators.selection.searches": ["all_subsets", "best_subset", "stepwise"],
    "estimators.selection.selection": ["Selection"],
    "results.average": ["Average"],
    "results.fit": ["Fit"],
    "results.instrumented": ["InstrumentedFit"],
    "results.side_by_side": ["ModelTable", "table"],
    "results.pooled_fit": ["PooledFit"],
}
_HOMES = {name: f"fastols.{module}" for module, names in _NAMES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fastols' has no attribute {name!r}")
    # Imports make many lasting objects, which the collector would search again and again.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    finally:
        if was_collecting:
            gc.enable()
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
