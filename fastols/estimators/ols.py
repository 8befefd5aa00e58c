"""`ols`: ordinary and weighted least squares."""

from typing import Any, Unpack

from fastols.data.sources.reading import ReadOptions
from fastols.estimators.small_ols import small_fit
from fastols.fitting.estimation import estimate
from fastols.fitting.snapshot import take_snapshot
from fastols.inference.covariance import choose_covariance, robust_covariance
from fastols.results.fit import Fit
from fastols.spec.arguments import make_job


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
    cov: str = "classical",
    cluster: Any = None,
    lags: int | None = None,
    order_by: Any = None,
    client: Any = None,
    threads: int | None = None,
    progress: bool | None = None,
    **read_options: Unpack[ReadOptions],
) -> Fit:
    """Fit one least-squares model, or one for each group and target.

    Parameters
    ----------
    data
        An Arrow table, batch, reader or dataset; a pandas or Polars data frame, or anything
        else with ``__arrow_c_stream__``; a dict of arrays; or a Parquet, Arrow IPC or CSV path,
        glob, folder or list of paths.
    formula
        The model, such as ``"log(units) ~ price * promo + region"``.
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
    cov
        The covariance behind every error, test and interval: ``"classical"``, ``"HC0"`` to
        ``"HC3"``, ``"cluster"`` or ``"HAC"``. All but the first read the rows twice.
    cluster
        With ``cov="cluster"``, the column that names each row's cluster.
    lags
        With ``cov="HAC"``, how many periods apart errors may be correlated.
    order_by
        The column that orders each group's rows, for ``"HAC"`` and the checks. Rows that share
        a value are one period. By default each row is a period, in input order.
    missing, decimal
        To read text columns as numbers: the marks of a missing value, and the decimal mark.
    separator, skip_rows, encoding, date_format
        For CSV files that are not read rightly without them.
    filter
        The rows to use: a condition such as ``"year >= 2020"``, or a pyarrow expression.
    client
        A ``dask.distributed.Client``, whose workers read the files.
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
    covariance = choose_covariance(cov, cluster=cluster, lags=lags)
    roles = covariance.roles if covariance else {}
    is_bare = data is formula is by is weights is order_by is client is None
    is_usual = is_bare and threads is progress is None and weight_kind == "variance"
    fitted = None
    if is_usual and not read_options:
        fitted = small_fit(x, y, intercept, roles, with_window=covariance is not None)
    if fitted is None:
        job = make_job(
            data,
            formula,
            y=y,
            x=x,
            by=by,
            weights=weights,
            weight_kind=weight_kind,
            intercept=intercept,
            client=client,
            threads=threads,
            progress=progress,
            roles={**roles, "order_by": order_by},
            second_pass=covariance.purpose if covariance else None,
            **read_options,
        )
        analysis, at_hand = fitted = estimate(job)
        if at_hand and job.source.is_in_memory:
            analysis.models.snapshot = take_snapshot(at_hand.rows.columns.values())
    analysis, at_hand = fitted
    if covariance:
        # Nothing that depends on it has been computed yet.
        analysis.models.robust = robust_covariance(analysis, covariance, at_hand)
    return Fit(analysis)
