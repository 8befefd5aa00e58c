"""The classes from which every result derives."""

from fastols.results.base.batches import JobResults, Names, Path, Results
from fastols.results.base.new_rows import NewRows
from fastols.results.base.predictors import (
    LinearPredictor,
    PointPredictor,
    Predictions,
    Predictor,
    Scale,
)
from fastols.results.base.saved import Saved

__all__ = [
    "JobResults",
    "LinearPredictor",
    "Names",
    "NewRows",
    "Path",
    "PointPredictor",
    "Predictions",
    "Predictor",
    "Results",
    "Saved",
    "Scale",
]
