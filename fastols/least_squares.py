"""`ols`: ordinary and weighted least squares."""

from typing import Any

import pyarrow as pa

from fastols.estimation import estimate
from fastols.fit import Fit
from fastols.job import make_job
from fastols.labels import Labels
from fastols.models import Models


def ols(
    data: Any = None,
    formula: str | None = None,
    *,
    y: Any = None,
    x: Any = None,
    by: Any = None,
    weights: Any = None,
    weight_kind: str = "variance",
    intercept: bool | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> Fit:
    """Fit one least-squares model, or one for each group and target.

    Parameters
    ----------
    data
        An Arrow table, batch, reader or dataset; a pandas or Polars data frame, or anything
        else with ``__arrow_c_stream__``; a dict of arrays; or a Parquet or Arrow IPC path,
        glob, folder or list of paths.
    formula
        The model, such as ``"y ~ a + b"``.
    y, x
        In place of a formula, the names of the targets and of the predictors. Without `data`
        they are arrays: `x` (n, p) with `y` (n,) or (n, targets), or `x` (models, n, p) with
        `y` (models, n).
    by
        One key column or several. Each distinct key gets its own model.
    weights
        A column of weights.
    weight_kind
        ``"variance"`` if the weights are inverse variances; ``"frequency"`` if they count rows.
    intercept
        Whether to add an intercept; true unless given. A formula says it itself.
    threads
        By default ``FASTOLS_THREADS``, or else every core that this process may use.
    progress
        Whether to show a bar. By default, only for long work at a terminal or in a notebook.

    Returns
    -------
    Fit

    Raises
    ------
    FastOLSError
        If the call is at fault. A fault in one group's numbers shows in its ``status`` instead.

    Examples
    --------
    >>> import fastols
    >>> fit = fastols.ols({"x": [1, 2, 3, 4], "y": [1, 3, 2, 4]}, "y ~ x")
    >>> fit.terms, fit.params.round(6).tolist()
    (['Intercept', 'x'], [0.5, 0.8])
    """
    job = make_job(
        data,
        formula,
        y=y,
        x=x,
        by=by,
        weights=weights,
        weight_kind=weight_kind,
        intercept=intercept,
        threads=threads,
        progress=progress,
    )
    keys, states, settings, solution = estimate(job)
    fields = [pa.field(name, job.source.types(name)[0]) for name in job.grouping.names]
    labels = Labels(fields, keys, job.declared, job.design.targets)
    is_batch = bool(fields) or len(job.design.targets) > 1
    return Fit(Models(states, settings, solution, job.threads), labels, job.design.terms, is_batch)
