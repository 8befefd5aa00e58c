"""`quantile`: regression on a quantile of the target."""

import numbers
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
import pyarrow as pa

from fastols.errors import ArgumentError, ColumnError
from fastols.estimators.quantile.fit import QuantileFit
from fastols.estimators.quantile.planes import FittedPlanes, fit_planes
from fastols.fitting.dense import DenseEstimates, aliasing_of
from fastols.fitting.estimates import NOT_CONVERGED, positive
from fastols.fitting.job import Job
from fastols.spec.arguments import make_request
from fastols.spec.options import ArrayLike, Columns, ModelArguments, RunOptions, WeightKind
from fastols_kernels.layout import Floats
from fastols_kernels.quantile.models import INTERCEPT, LOSS, N_STEPS, TARGET_CENTRE

_LEAST_TAIL = 1e-10  # nearer to 0 or 1, one side's slope is lost in the rounding of the other's


def _checked_quantiles(q: Any) -> Floats:
    """Give one quantile or several, in order."""
    values = np.ravel(np.asarray(q, object)).tolist()
    for value in values or [q]:
        if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
            raise ArgumentError(
                f"q must lie between 0 and 1, such as 0.5 or [0.1, 0.9], not {value!r}."
            )
    quantiles, counts = np.unique(np.array(values, np.float64), return_counts=True)
    if counts.max() > 1:
        raise ArgumentError(f"q= names {quantiles[counts.argmax()]} twice.")
    if min(quantiles[0], 1 - quantiles[-1]) < _LEAST_TAIL:
        raise ArgumentError(f"q must be at least {_LEAST_TAIL} from 0 and from 1.")
    return quantiles


def _estimates_of(fitted: FittedPlanes) -> DenseEstimates:
    job, models, planes, states = fitted.job, fitted.least_squares, fitted.planes, fitted.states
    terms, outcomes = slice(0 if job.design.intercept else 1, None), planes.outcomes
    is_unfinished = np.isnan(outcomes[:, LOSS]) & ~np.isnan(models.rank[states])
    aliasing, estimates = aliasing_of(models), planes.estimates[:, terms].copy()
    is_centred = planes.centres.any() or np.nan_to_num(outcomes[:, TARGET_CENTRE]).any()
    if is_centred:
        estimates[:, 0] += outcomes[:, TARGET_CENTRE]
    return DenseEstimates(
        estimates,
        np.where(is_unfinished, NOT_CONVERGED, models.status[states]),
        positive(models.df_resid)[states],
        fitted.covariances,
        job.threads,
        shift=planes.centres if is_centred else None,
        aliasing=aliasing and aliasing.select(states),
        scale=planes.units[:, terms],
        intercepts=outcomes[:, INTERCEPT] if is_centred else None,
    )


def quantile(
    data: Any = None,
    formula: str | None = None,
    *,
    q: float | Sequence[float] | ArrayLike = 0.5,
    y: Columns = None,
    x: Columns = None,
    by: Columns = None,
    weights: Columns = None,
    weight_kind: WeightKind = "variance",
    intercept: bool | None = None,
    order_by: Columns = None,
    unit: Columns = None,
    **options: Unpack[RunOptions],
) -> QuantileFit:
    """Fit a quantile of the target, such as its median, for each group and target.

    The estimates minimise Σ w r (q - [r < 0]) over the residuals r exactly (Koenker and Bassett
    1978). Where several do, the result is the same in any row order.

    Parameters
    ----------
    data, formula, y, x, by, intercept, **options
        As for `ols`, but for `client`.
    q
        The quantile, between 0 and 1. A list gives a model for each, and adds a key column ``q``.
    weights
        A column that multiplies each row's loss.
    weight_kind
        It changes only the errors: ``"variance"`` if the weights tell how precise the rows are,
        and ``"frequency"`` if they count rows.
    order_by, unit
        Each row's period and unit, for a formula with ``lag``, ``lead`` or ``diff``.

    Returns
    -------
    QuantileFit

    Raises
    ------
    FastOLSError
        If the call is at fault, or one model's rows do not fit in memory. A fault in one group's
        numbers shows in its ``status`` instead.

    Examples
    --------
    >>> import fastols
    >>> rows = {"x": [1, 2, 3, 4, 5], "y": [3, 5, 7, 900, 11]}
    >>> fastols.quantile(rows, "y ~ x").params.tolist()
    [1.0, 2.0]
    >>> fastols.quantile(rows, "y ~ 1", q=[0.25, 0.75]).coefficients(wide=True).to_pydict()
    {'q': [0.25, 0.75], 'target': ['y', 'y'], 'Intercept': [5.0, 11.0]}
    """
    quantiles, is_list = _checked_quantiles(q), np.asarray(q, object).ndim > 0
    given = {"order_by": order_by, "unit": unit}
    roles = {role: column for role, column in given.items() if column is not None}
    model = ModelArguments(y, x, by, weights, weight_kind, intercept, roles)
    request = make_request(data, formula, model, options).local("quantile")
    if is_list and "q" in request.grouping.names:
        raise ColumnError(
            "Several quantiles add a key column named 'q', and by= has one already. Rename it."
        )
    fitted = fit_planes(Job.of(request), quantiles)
    labels, models, states = fitted.job.labels(fitted.keys), fitted.least_squares, fitted.states
    statistics = {
        "n": models.n[states],
        "n_dropped": models.n_dropped[states],
        "rank": models.rank[states],
        "iterations": fitted.planes.outcomes[:, N_STEPS],
        "loss": fitted.planes.outcomes[:, LOSS],
    }
    return QuantileFit(
        fitted.job,
        labels.with_variants("q", pa.array(quantiles)) if is_list else labels,
        _estimates_of(fitted),
        statistics,
        {"q": quantiles.tolist()},
    )
