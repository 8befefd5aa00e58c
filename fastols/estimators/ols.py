"""`ols`: ordinary and weighted least squares."""

from typing import Any, Literal, Unpack

from fastols.estimators.absorbed.fit import fit_absorbed
from fastols.estimators.absorbed.instrumented import fit_absorbed_instrumented
from fastols.estimators.instruments import fit_instrumented
from fastols.fitting.array_jobs import job_of_arrays
from fastols.fitting.estimation import estimate
from fastols.fitting.job import Job
from fastols.inference.covariance import choose_covariance, robust_covariance
from fastols.inference.covariance.by_cell import robust_by_cell
from fastols.inference.instruments import check_covariance
from fastols.results.fit import Fit
from fastols.spec.arguments import make_request
from fastols.spec.checks import whole_number
from fastols.spec.options import Absorb, Columns, ModelArguments, RunOptions, WeightKind


def ols(
    data: Any = None,
    formula: str | None = None,
    *,
    y: Columns = None,
    x: Columns = None,
    by: Columns = None,
    weights: Columns = None,
    weight_kind: WeightKind = "variance",
    intercept: bool | None = None,
    absorb: Absorb = None,
    cov: Literal["classical", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC"] | None = None,
    cluster: Columns = None,
    lags: int | None = None,
    order_by: Columns = None,
    unit: Columns = None,
    min_rows: int | None = None,
    **options: Unpack[RunOptions],
) -> Fit:
    """Fit one least-squares model, or one for each group and target.

    Parameters
    ----------
    data
        An Arrow table, batch, reader or dataset; a pandas or Polars data frame, or anything
        else with ``__arrow_c_stream__``; a dict of arrays; or the path, URI, glob or folder of
        Parquet, Arrow IPC, CSV or JSON Lines files or of a Delta table, or a list of them.
    formula
        The model, such as ``"log(units) ~ price * promo + region"``. With `y`, only a right side.
        Effects to absorb follow a bar, and instruments go in brackets:
        ``"y ~ x + [price ~ cost + tax] | store + week"``.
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
    absorb
        Effects to absorb, as after a formula's bar: a column or a list of them. ``"a:b"`` or
        ``("a", "b")`` in the list has an effect for each pair of values.
    cov
        The covariance behind every error, test and interval: ``"classical"``, ``"HC0"`` to
        ``"HC3"``, ``"cluster"`` or ``"HAC"``. All but the first read the rows twice. By default
        it is classical, or clustered if `cluster` is given.
    cluster
        The column that names each row's cluster, or up to three for clusters in several ways.
    lags
        With ``cov="HAC"``, how many periods apart errors may be correlated. By default
        ``floor(4 * (T / 100) ** (2 / 9))``, for a model with T periods.
    order_by
        The column that orders each group's rows, for ``"HAC"`` and the checks. Rows that share
        a value are one period. By default each row is a period, in input order.
    unit
        The column that names each row's unit in a panel. ``lag``, ``lead``, ``diff`` and
        ``"HAC"`` then work within each unit, by the periods of `order_by`.
    min_rows
        The fewest usable rows that give a model. One with fewer is ``too_few_rows``.
    missing, decimal
        The marks of a missing value, such as ``["?", -999]``, and the decimal mark. With either,
        text columns of numbers are read as numbers.
    date_format
        How text spells dates, such as ``"%d/%m/%Y"``.
    separator, skip_rows, encoding
        For CSV files that are not read rightly without them.
    filesystem
        A file system from ``pyarrow.fs`` or fsspec, on which the paths lie.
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
        With absorbed effects it is an `AbsorbedFit`, and with instruments alone an
        `InstrumentedFit`. Any fit with instruments has `first_stage`.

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
    roles = dict(covariance.roles) if covariance else {}
    for role, column in (("order_by", order_by), ("unit", unit), ("absorb", absorb)):
        if column is not None:
            roles[role] = column
    model = ModelArguments(y, x, by, weights, weight_kind, intercept, roles)
    is_bare = data is formula is absorb is None and not options
    job, whole = (is_bare and job_of_arrays(model)) or (None, None)
    if job is None:
        request = make_request(data, formula, model, options, takes_panel_parts=True)
        if covariance:
            request.source.check_rereadable(covariance.purpose)
        job = Job.of(request)
    if min_rows is not None:
        job = job.with_spec(min_rows=whole_number("min_rows", min_rows, 0))
    parsed = job.spec.parsed
    if parsed.n_endogenous:
        check_covariance(covariance)
    if parsed.absorbed:
        fit_panel = fit_absorbed_instrumented if parsed.n_endogenous else fit_absorbed
        return fit_panel(job, covariance)
    if parsed.n_endogenous:
        return fit_instrumented(job, covariance)
    analysis, at_hand = estimate(job, whole=whole)
    if covariance:
        # Nothing that depends on it has been computed yet.
        robust = None if at_hand else robust_by_cell(analysis, covariance)
        analysis.models.robust = robust or robust_covariance(analysis, covariance, at_hand)
    return Fit(analysis)
