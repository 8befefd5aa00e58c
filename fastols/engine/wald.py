"""Runs Wald tests."""

from typing import NamedTuple

import numpy as np

from fastols_kernels.inference.wald import DF, STATISTIC, SUM_OF_SQUARES, wald_tests
from fastols_kernels.layout import Flags, Floats


class Wald(NamedTuple):
    """A test of each model. The squares are in units of the residual variance."""

    squares: Floats
    df: Floats
    f: Floats


def wald(directions: Floats, distances: Floats, meats: Floats | None, n_given: int = 0) -> Wald:
    """Test that the distances along some directions in the coordinates are zero.

    The first `n_given` directions are assumed, not tested. A zero direction is passed over.
    Under a robust covariance, `meats` is from `Models.meats`.
    """
    n_models, n_rows, size = directions.shape
    results = np.empty((n_models, 3))
    wald_tests(
        np.array(directions, order="C"),
        np.array(distances, order="C"),
        n_given,
        np.empty((0, 0)) if meats is None else meats,
        np.empty((n_rows, size)),
        results,
    )
    df = results[:, DF]
    return Wald(
        results[:, SUM_OF_SQUARES], df, results[:, STATISTIC] / np.where(df > 0, df, np.nan)
    )


def wald_on_effects(
    distances: Floats, is_tested: Flags, places: slice, meats: Floats | None
) -> Wald:
    """Test coordinates themselves, those in `places` that are marked."""
    directions = np.eye(distances.shape[1])[places] * is_tested[:, places, None]
    return wald(directions, distances[:, places], meats)
