"""`glm`: logistic, probit, Poisson and gamma regression."""

from dataclasses import replace
from typing import Any, Literal, Unpack

import numpy as np

from fastols.data.columns.numbers import check_numeric
from fastols.errors import ArgumentError
from fastols.estimators.reweighted.base import reweighted_job
from fastols.estimators.reweighted.glm_fit import GlmFit
from fastols.estimators.reweighted.links import Family, choose_family
from fastols.fitting.dense import DenseEstimates
from fastols.fitting.estimates import SEPARATED, positive, quietly
from fastols.fitting.reweighting.estimation import Reweighted, reweight
from fastols.fitting.reweighting.job import TRIALS
from fastols.inference.covariance import Covariance, choose_covariance, covariance_behind
from fastols.inference.deviance_tests import deviance_of
from fastols.inference.working_rows import working_models
from fastols.spec.options import Columns, ModelArguments, RunOptions, WeightKind
from fastols_kernels.layout import Flags, Floats
from fastols_kernels.reweighted import records

_PERFECT = 1e-24  # a mean squared working residual that is only rounding
_NO_PART = 1e-6  # of a separating direction, in columns of like size


def _is_perfect(fitted: Reweighted) -> Flags:
    return fitted.result(records.SQUARES) < _PERFECT * fitted.result(records.CURVATURE)


@quietly
def _statistics(fitted: Reweighted, family: Family) -> dict[str, Floats]:
    """Give the statistics. A free dispersion φ is Pearson's χ² over the degrees of freedom.

    The log-likelihood is that of a fit which meets every target, less the deviance over 2φ.
    The criteria count the coefficients, as those of `ols` do.
    """
    models, results = fitted.first.models, fitted.outcomes.results
    deviance, pearson = deviance_of(results), fitted.result(records.SQUARES)
    dispersion = np.where(fitted.has_fit, 1.0, np.nan)
    if family.has_free_dispersion:
        dispersion = np.where(_is_perfect(fitted), 0, pearson) / positive(models.df_resid)
    log_lik = fitted.result(records.SATURATED) - deviance / (2 * positive(dispersion))
    return fitted.counts() | {
        "deviance": deviance,
        "null_deviance": deviance_of(results, records.NULL_LOSS),
        "pearson_chi2": pearson,
        "dispersion": dispersion,
        "log_lik": log_lik,
        "aic": 2 * models.rank - 2 * log_lik,
        "bic": np.log(models.n) * models.rank - 2 * log_lik,
    }


@quietly
def _runs_off(fitted: Reweighted, estimates: DenseEstimates) -> Floats:
    """Mark the terms that take part in each separated model's direction."""
    outcomes, first = fitted.outcomes, 1 - fitted.job.design.intercept
    parts = np.nan_to_num(abs(outcomes.estimates / outcomes.scales))[:, first:]
    is_part = (parts > _NO_PART * parts.max(axis=1, keepdims=True)) & (
        estimates.status == SEPARATED
    )[:, None]
    if fitted.job.design.intercept:  # a shift ties it to the others, so it is named only alone
        is_part[:, 0] &= ~is_part[:, 1:].any(axis=1)
    return is_part.astype(np.float64)


@quietly
def _with_robust_errors(
    fitted: Reweighted,
    family: Family,
    covariance: Covariance,
    classical: DenseEstimates,
    statistics: dict[str, Floats],
) -> tuple[DenseEstimates, str]:
    """Give the estimates under a robust covariance, and its name. Add to the statistics."""
    statistics["_classical"] = classical.shifted_covariance
    matrices, df = np.full(statistics["_classical"].shape, np.nan), classical.df_inference.copy()
    counts, name = np.full(len(df), np.nan), covariance.kind
    n_targets = len(fitted.job.design.targets)
    for target in range(n_targets if fitted.has_fit.any() else 0):
        rows, models = (
            slice(target, None, n_targets),
            working_models(fitted, family.code, target, covariance),
        )
        assert models.robust
        matrices[rows], name = models.covariance(), models.robust.name
        if n_targets == 1:
            name += covariance_behind(models.robust).details(models)
        if family.has_free_dispersion:
            df[rows] = models.df_inference
        if models.robust.counts is not None:
            counts[rows] = models.robust.counts
    if fitted.job.spec.clusters:
        statistics["n_clusters"] = np.where(fitted.has_fit, counts, np.nan)
    # The estimates' scale already holds the root of the dispersion.
    matrices /= statistics["dispersion"][:, None, None]
    matrices[_is_perfect(fitted)] = 0
    matrices[~(statistics["df_resid"] > 0)] = np.nan
    return replace(classical, matrices=matrices, df_inference=df), name


def glm(
    data: Any = None,
    formula: str | None = None,
    *,
    family: Literal["binomial", "poisson", "gamma"] = "binomial",
    link: Literal["logit", "probit", "log"] | None = None,
    trials: Columns = None,
    y: Columns = None,
    x: Columns = None,
    by: Columns = None,
    weights: Columns = None,
    weight_kind: WeightKind = "variance",
    intercept: bool | None = None,
    cov: Literal["classical", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC"] | None = None,
    cluster: Columns = None,
    lags: int | None = None,
    order_by: Columns = None,
    unit: Columns = None,
    **options: Unpack[RunOptions],
) -> GlmFit:
    """Fit a generalised linear model by maximum likelihood, or one for each group and target.

    Parameters
    ----------
    family
        ``"binomial"`` for a yes or no, or a share; ``"poisson"`` for a count, or any amount that
        may be 0; ``"gamma"`` for a positive amount.
    link
        ``"logit"`` (the default) or ``"probit"`` for the binomial family, and else ``"log"``.
    trials
        For the binomial family, a column of trials. The target then counts their successes.
    data, formula, y, x, by, weights, weight_kind, intercept, **options
        As for `ols`. An ``offset()`` in the formula is added to the linear predictor.
    cov, cluster, lags, order_by, unit
        As for `ols`.

    Raises
    ------
    FastOLSError
        If the call is at fault, or a target has a value that the family cannot give. A model whose
        likelihood has no maximum has the status ``separated`` instead, and no estimates.

    Examples
    --------
    >>> import fastols
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [0, 0, 1, 0, 1, 1]}
    >>> fastols.glm(data, "y ~ x", family="binomial").params.round(3).tolist()
    [-4.249, 1.214]
    """
    chosen = choose_family(family, link)
    if trials is not None and family != "binomial":
        raise ArgumentError(
            "trials= goes with family='binomial'. For an exposure, add offset(log(exposure)) to "
            "the formula."
        )
    covariance = choose_covariance(cov, cluster=cluster, lags=lags)
    given = {"order_by": order_by, "unit": unit, TRIALS: trials}
    roles = dict(covariance.roles) if covariance else {}
    roles |= {role: value for role, value in given.items() if value is not None}
    model = ModelArguments(y, x, by, weights, weight_kind, intercept, roles)
    job = reweighted_job("glm", data, formula, model, options)
    if name := job.spec.roles.get(TRIALS):
        check_numeric(name, job.source.types(name)[0], "trials")
    fitted = reweight(job, chosen.code)
    statistics = _statistics(fitted, chosen)
    df = positive(statistics["df_resid"]) if chosen.has_free_dispersion else np.inf
    estimates, errors = fitted.estimates(np.sqrt(statistics["dispersion"]), df), None
    if SEPARATED in estimates.status:
        statistics["_runs_off"] = _runs_off(fitted, estimates)
    if covariance:
        estimates, errors = _with_robust_errors(fitted, chosen, covariance, estimates, statistics)
    # A lone yes or no has the variance that its mean gives it, whatever else is true.
    has_shares = bool((fitted.result(records.LEAST_LOSS) > 0).any())
    settings = {
        "family": family,
        "link": chosen.link,
        "errors": errors,
        "may_be_overdispersed": family == "poisson" or has_shares,
    }
    return GlmFit(fitted.job, fitted.first.labels, estimates, statistics, settings)
