"""`ridge`, `lasso` and `elastic_net`."""

import numbers
from collections.abc import Sequence
from typing import Any, Literal, Unpack, get_args

import numpy as np

from fastols.errors import ArgumentError, check_choice
from fastols.estimators.penalised.fit import PenalisedFit, Validation
from fastols.estimators.penalised.penalty import Penalty, check_paths_fit
from fastols.estimators.selection import criteria
from fastols.estimators.selection.candidates import named_places
from fastols.fitting import folds as validation
from fastols.fitting.array_jobs import job_of_arrays
from fastols.fitting.estimation import estimate
from fastols.fitting.job import make_job
from fastols.spec.options import ArrayLike, Columns, ModelArguments, RunOptions, WeightKind
from fastols_kernels.layout import Floats

Alpha = float | Sequence[float] | ArrayLike | Literal["cv"]
Rule = Literal["min", "1se"]
_MOST_ALPHAS = 100_000
_USUAL_FOLDS = 10


def _listed(alpha: Any) -> Floats:
    if isinstance(alpha, range) and alpha[_MOST_ALPHAS:]:
        raise ArgumentError(f"alpha must be a list of at most {_MOST_ALPHAS:,} values.")
    try:
        alphas = np.atleast_1d(np.asarray(alpha, np.float64))
    except (TypeError, ValueError):
        alphas = np.array([np.nan])
    if (
        isinstance(alpha, str)
        or alphas.ndim != 1
        or not len(alphas)
        or not ((alphas >= 0) & (alphas < np.inf)).all()
    ):
        raise ArgumentError(
            f"alpha must be a number from 0 up, a list of them, or 'cv', not {alpha!r}."
        )
    return alphas if len(alphas) == 1 else np.unique(alphas)[::-1].copy()


def _penalised(
    data: Any,
    formula: str | None,
    model: ModelArguments,
    options: RunOptions,
    penalty: Penalty,
    alpha: Alpha,
    unpenalised: Any,
    n_folds: int | str | None,
    rule: Rule,
    seed: int,
) -> PenalisedFit:
    listed = None if isinstance(alpha, str) and alpha == "cv" else _listed(alpha)
    n_folds = _USUAL_FOLDS if n_folds is None and listed is None else n_folds
    check_choice("rule", rule, get_args(Rule))
    if rule != "min" and n_folds is None:
        raise ArgumentError("rule= chooses by cross-validation. Pass alpha='cv', or folds=.")
    job, whole = (data is formula is None and not options and job_of_arrays(model)) or (None, None)
    job = job or make_job(
        data, formula, model, options, None if n_folds is None else "Cross-validation"
    )
    folding = None if n_folds is None else validation.check_folding(job, n_folds, seed)
    analysis, _ = estimate(job, refine=False, whole=whole)
    if unpenalised is not None:
        design = analysis.job.design
        places = sorted(
            at - design.intercept for at in named_places("unpenalised", unpenalised, design)
        )
        penalty = penalty._replace(unpenalised=tuple(at for at in places if at >= 0))
    models, validated, wanted = analysis.models, None, criteria.usable(analysis.models)
    check_paths_fit(models, None if listed is None else len(listed))
    alphas = penalty.grid(models) if listed is None else np.tile(listed, (len(models.states), 1))
    if folding:
        folds = validation.split(analysis, folding)
        validated = Validation(*penalty.errors(models, alphas, folds), rule)
        if alphas.shape[1] > 1:  # a model that lacks some errors cannot choose
            wanted = np.flatnonzero(~np.isnan(validated.errors).any(axis=1))
    return PenalisedFit(analysis, alphas, *penalty.fit(models, alphas, wanted), validated)


def elastic_net(
    data: Any = None,
    formula: str | None = None,
    *,
    y: Columns = None,
    x: Columns = None,
    by: Columns = None,
    weights: Columns = None,
    weight_kind: WeightKind = "variance",
    intercept: bool | None = None,
    alpha: Alpha = 1.0,
    l1_ratio: float = 0.5,
    positive: bool = False,
    scale: bool = False,
    unpenalised: str | Sequence[str] | None = None,
    folds: int | str | None = None,
    rule: Rule = "min",
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> PenalisedFit:
    """Minimise RSS / 2n + alpha × (l1_ratio × sum |b| + (1 - l1_ratio) × sum b² / 2).

    Parameters
    ----------
    data, formula, y, x, by, weights, weight_kind, intercept, **options
        The data and the model, as for `ols`. The intercept is not penalised.
    alpha
        A number, a list for a path, or ``"cv"`` to choose from a path by cross-validation.
    l1_ratio
        From 0 to 1.
    positive
        Whether to keep the penalised slopes from being negative.
    scale
        Whether to penalise each predictor in units of its standard deviation.
    unpenalised
        Terms that are fitted with no penalty, such as a treatment or controls.
    rule
        ``"min"`` chooses the alpha of least cross-validated error, and ``"1se"`` the largest whose
        error is within one standard error of that.
    folds, seed
        The number of folds, or a column that names them; and the seed that assigns rows to folds.

    Examples
    --------
    >>> import fastols
    >>> fastols.elastic_net(x=[1, 2, 3, 4], y=[1, 3, 2, 4], alpha=0.5).params.round(2).tolist()
    [1.25, 0.5]
    """
    if not isinstance(l1_ratio, numbers.Real) or not 0 <= l1_ratio <= 1:
        raise ArgumentError(f"l1_ratio must be from 0 to 1, not {l1_ratio!r}.")
    model = ModelArguments(y, x, by, weights, weight_kind, intercept)
    penalty = Penalty(float(l1_ratio), True, bool(positive), bool(scale))
    return _penalised(data, formula, model, options, penalty, alpha, unpenalised, folds, rule, seed)


def lasso(
    data: Any = None,
    formula: str | None = None,
    *,
    y: Columns = None,
    x: Columns = None,
    by: Columns = None,
    weights: Columns = None,
    weight_kind: WeightKind = "variance",
    intercept: bool | None = None,
    alpha: Alpha = 1.0,
    positive: bool = False,
    scale: bool = False,
    unpenalised: str | Sequence[str] | None = None,
    folds: int | str | None = None,
    rule: Rule = "min",
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> PenalisedFit:
    """Minimise RSS / 2n + alpha × sum |b|. The arguments are those of `elastic_net`.

    Examples
    --------
    >>> import fastols
    >>> fastols.lasso(x=[1, 2, 3, 4], y=[1, 3, 2, 4], alpha=0.5).params.round(2).tolist()
    [1.5, 0.4]
    """
    model = ModelArguments(y, x, by, weights, weight_kind, intercept)
    penalty = Penalty(1.0, True, bool(positive), bool(scale))
    return _penalised(data, formula, model, options, penalty, alpha, unpenalised, folds, rule, seed)


def ridge(
    data: Any = None,
    formula: str | None = None,
    *,
    y: Columns = None,
    x: Columns = None,
    by: Columns = None,
    weights: Columns = None,
    weight_kind: WeightKind = "variance",
    intercept: bool | None = None,
    alpha: Alpha = 1.0,
    positive: bool = False,
    scale: bool = False,
    unpenalised: str | Sequence[str] | None = None,
    folds: int | str | None = None,
    rule: Rule = "min",
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> PenalisedFit:
    """Minimise RSS + alpha × sum b². The arguments are those of `elastic_net`.

    Examples
    --------
    >>> import fastols
    >>> fastols.ridge(x=[1, 2, 3, 4], y=[1, 3, 2, 4], alpha=3).params.round(2).tolist()
    [1.25, 0.5]
    """
    model = ModelArguments(y, x, by, weights, weight_kind, intercept)
    penalty = Penalty(0.0, False, bool(positive), bool(scale))
    return _penalised(data, formula, model, options, penalty, alpha, unpenalised, folds, rule, seed)
