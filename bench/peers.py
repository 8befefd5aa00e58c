"""The peers, each at its fastest. Each takes its input already in its own form."""

import numpy as np
import polars as pl
import polars_ds as pds
import statsmodels.api as sm
from scipy import linalg

SAMPLE = 300  # models that a loop over statsmodels fits; its time is scaled to the whole


def packed(table, shape, n_groups=None):
    """Stack the first groups for batched NumPy, with a column of ones. This is not timed."""
    shape = shape._replace(groups=n_groups or shape.groups)
    table = table[: shape.groups * shape.rows]
    x = np.column_stack([np.ones(len(table)), *(table[name].to_numpy() for name in shape.names)])
    return x.reshape(shape.groups, shape.rows, -1), table["y"].to_numpy().reshape(
        shape.groups, -1, 1
    )


def numpy_batched(x, y):
    """Solve the normal equations. It gives coefficients only."""
    transposed = x.transpose(0, 2, 1)
    return np.linalg.solve(transposed @ x, transposed @ y)[:, :, 0]


def polars_frame(table, is_sorted=True):
    frame = pl.from_arrow(table).rechunk()
    return frame.set_sorted("key") if is_sorted else frame


def _per_group(frame, shape, expression):
    query = (
        frame.lazy().group_by("key").agg(expression)
        if shape.by
        else frame.lazy().select(expression)
    )
    return query.collect()


def polars_coefficients(frame, shape, solver):
    # By default it takes predictors far from zero for singular, and gives null.
    # Its quickest solver must be spelt "choleskey", or it falls back to QR.
    fit = pds.lin_reg(*shape.names, target="y", add_bias=True, solver=solver, singular_x_tol=0)
    return _per_group(frame, shape, fit.alias("fit"))


def polars_report(frame, shape):
    report = pds.lin_reg_report(*shape.names, target="y", add_bias=True)
    return _per_group(frame, shape, report.alias("fit"))


def polars_hc3(frame, shape):
    report = pds.lin_reg_report(*shape.names, target="y", add_bias=True, std_err="hc3").alias("fit")
    groups = [group.lazy().select(report) for group in frame.partition_by("key")]
    return [result["fit"].struct.field("hc3_se").to_numpy() for result in pl.collect_all(groups)]


def polars_values(result, field=None):
    """Give a result of polars-ds as a row per group, with the intercept first."""
    column = (result.sort("key") if "key" in result.columns else result)["fit"]
    while column.dtype == pl.List:
        column = column.explode()
    values = (column if field is None else column.struct.field(field)).to_numpy()
    return np.roll(values.reshape(len(result), -1), 1, axis=1)


def statsmodels_loop(x, y):
    """Give each model's estimates, errors, t, p and intervals."""
    fits = (sm.OLS(target[:, 0], design).fit() for design, target in zip(x, y, strict=True))
    return np.array(
        [[fit.params, fit.bse, fit.tvalues, fit.pvalues, *fit.conf_int().T] for fit in fits]
    )


def _influence(leverage, residual, n_terms):
    df = len(residual) - n_terms
    standard = residual / np.sqrt(residual @ residual / df * (1 - leverage))
    student = standard * np.sqrt((df - 1) / (df - standard**2))
    return leverage, student, standard**2 * leverage / ((1 - leverage) * n_terms)


def numpy_influence(x, y):
    """Give leverage, studentized residuals and Cook's distance, by Cholesky and one product."""
    inverse = linalg.inv(linalg.cholesky(x.T @ x))
    q = x @ inverse
    return _influence(np.einsum("ij,ij->i", q, q), y - q @ (y @ q), x.shape[1])


def statsmodels_influence(x, y):
    """Its own externally studentized residuals refit once a row, so the closed form stands in."""
    influence = sm.OLS(y, x).fit().get_influence()
    return _influence(influence.hat_matrix_diag, influence.resid, x.shape[1])
