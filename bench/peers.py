"""The peers, each at its fastest. Each takes its input already in its own form."""

import numpy as np
import polars as pl
import polars_ds as pds
import statsmodels.api as sm

SOLVERS = ["qr", "choleskey"]  # spelt so, or polars-ds falls back to QR


def packed(table, shape):
    """Stack the rows for batched NumPy, with a column of ones. This is not timed."""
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
    fit = pds.lin_reg(*shape.names, target="y", add_bias=True, solver=solver, singular_x_tol=0)
    return _per_group(frame, shape, fit.alias("fit"))


def polars_report(frame, shape, **options):
    report = pds.lin_reg_report(*shape.names, target="y", add_bias=True, **options)
    return _per_group(frame, shape, report.alias("fit"))


def polars_values(result, field=None):
    """Give a result of polars-ds as a row per group, with the intercept first."""
    column = (result.sort("key") if "key" in result.columns else result)["fit"]
    while column.dtype == pl.List:
        column = column.explode()
    values = (column if field is None else column.struct.field(field)).to_numpy()
    return np.roll(values.reshape(len(result), -1), 1, axis=1)


def statsmodels_loop(x, y):
    """Give each model's estimates, errors, t, p and intervals."""
    fits = (sm.OLS(own_y[:, 0], own_x).fit() for own_x, own_y in zip(x, y, strict=True))
    return np.array(
        [[fit.params, fit.bse, fit.tvalues, fit.pvalues, *fit.conf_int().T] for fit in fits]
    )
