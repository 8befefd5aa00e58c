"""The grouped fit that many cases time, its oracle, and its usual rivals."""

import functools

import numpy as np
import pyarrow.compute as pc
from scipy import linalg

import fastols
from bench import peers
from bench.agreement import assert_allclose
from bench.turns import Contender

_BLOCK_ROWS = 4096  # QR is quickest on rows that fit the cache


def arrays(fit):
    return fit.params, fit.bse, fit.rsquared


def fit_table(data, shape, **options):
    return fastols.ols(data, y="y", x=shape.names, by=shape.by, **options)


class FirstGroup:
    """The first group's slopes by LAPACK's QR, which are worked out when first needed."""

    def __init__(self, table, shape, weights=None):
        self.table, self.shape, self.weights = table, shape, weights

    @functools.cached_property
    def slopes_and_errors(self):
        keys, p = self.table["key"], self.shape.predictors
        rows = self.table.filter(pc.equal(keys, pc.min(keys))) if self.shape.by else self.table
        rows = rows.drop_null()
        columns = [np.asarray(rows[name], float) for name in (*self.shape.names, "y")]
        design = np.array([np.ones(len(rows)), *(values - values.mean() for values in columns)]).T
        if self.weights:
            design *= np.sqrt(rows[self.weights].to_numpy())[:, None]
        blocks = np.split(design, range(_BLOCK_ROWS, len(design), _BLOCK_ROWS))
        r = np.linalg.qr(np.vstack([np.linalg.qr(block, "r") for block in blocks]), "r")
        factor, sigma = r[1:-1, 1:-1], abs(r[-1, -1]) / np.sqrt(len(rows) - p - 1)
        errors = sigma * np.linalg.norm(linalg.solve_triangular(factor, np.eye(p)), axis=1)
        return linalg.solve_triangular(factor, r[1:-1, -1]), errors

    def agrees(self, tolerance, read=lambda result: result[0]):
        """Make a check of a result's slopes, with a tolerance in units of their errors."""

        def check(result):
            slopes, errors = self.slopes_and_errors
            found = np.atleast_2d(read(result))[0, 1:]
            assert_allclose(found / errors, slopes / errors, atol=tolerance, rtol=0)

        return check


def polars_ds(oracle, read):
    """Give polars-ds as a rival, on the frame that `read` gives."""
    shape = oracle.shape

    def check(result):
        assert peers.polars_values(result).shape == (shape.groups, shape.predictors + 1)
        oracle.agrees(0.1, peers.polars_values)(result)

    return Contender(
        "polars-ds (choleskey)",
        lambda: peers.polars_coefficients(read(), shape, "choleskey"),
        check,
    )


def batched_numpy(oracle, x, y):
    check = oracle.agrees(0.1, np.asarray)
    return Contender("batched NumPy", lambda: peers.numpy_batched(x, y), check)


def statsmodels_loop(oracle, x, y):
    """Give a loop over statsmodels as a rival, on a sample of the groups."""
    return Contender(
        "statsmodels loop",
        lambda: peers.statsmodels_loop(x, y),
        oracle.agrees(1e-4, lambda result: result[0, 0]),
        oracle.shape.groups / len(x),
    )
