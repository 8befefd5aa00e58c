"""Least squares with a penalty on the slopes."""

from fastols.estimators.penalised.api import elastic_net, lasso, ridge
from fastols.estimators.penalised.fit import PenalisedFit

__all__ = ["PenalisedFit", "elastic_net", "lasso", "ridge"]
