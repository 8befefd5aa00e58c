"""`best_subset`, `all_subsets` and `stepwise`."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack

import numpy as np

from fastols.errors import ArgumentError, check_choice
from fastols.estimators.selection import coding
from fastols.estimators.selection.candidates import Candidates, make_candidates
from fastols.estimators.selection.criteria import CRITERIA, Criterion
from fastols.estimators.selection.exhaustive import Exhaustive
from fastols.estimators.selection.found import enumerate_all
from fastols.estimators.selection.selection import (
    Enumeration,
    Searched,
    Selection,
    StepwiseSelection,
    check_has_cp,
)
from fastols.estimators.selection.stepping import Stepwise
from fastols.fitting.estimation import estimate
from fastols.fitting.job import make_job
from fastols.fitting.snapshot import take_snapshot
from fastols.spec.checks import check_level, whole_number
from fastols.spec.options import Columns, ModelArguments, RunOptions, WeightKind

_MOST_SEARCHED = 1_000  # candidates
_MOST_ENUMERATED = 2**40
_MOST_RETURNED = 2**22


def _prepare(
    data: Any, formula: str | None, model: ModelArguments, options: RunOptions, *rules: Any
) -> Searched:
    """Fit the full model. `rules` are the arguments of `make_candidates`, after the design."""
    job = make_job(data, formula, model, options)
    candidates = make_candidates(job.design, *rules)  # a faulty call fails before rows are read
    analysis, at_hand = estimate(job, refine=False)
    if at_hand and job.source.is_in_memory:
        analysis.models.snapshot = take_snapshot(at_hand.rows.columns.values())
    if analysis.job.design is not job.design:  # some levels were only in dropped rows
        candidates = make_candidates(analysis.job.design, *rules)
    split_factors = rules[-1]
    if split_factors or not coding.needs_all_levels(analysis.job.design, candidates):
        return Searched(analysis, candidates, None)
    full = coding.with_all_levels(analysis)
    return Searched(full, make_candidates(full.job.design, *rules), analysis)


def _count_kept(n_best: Any, candidates: Candidates, by_size: bool) -> int:
    """Check `n_best`, and lower it to the number of subsets that there are."""
    n_best, terms, n_free = whole_number("n_best", n_best, 1), candidates.terms, candidates.n_free
    n_forced = terms.n_terms - n_free
    sizes = range(max(terms.min_size - n_forced, 0), terms.max_size - n_forced + 1)
    counts = [math.comb(n_free, size) for size in sizes]
    kept = [min(count, n_best) for count in (counts if by_size else [sum(counts)])]
    if sum(kept) > _MOST_RETURNED:
        raise ArgumentError(
            f"n_best asks for more than {_MOST_RETURNED:,} subsets of a model, which is the limit. "
            "Lower it."
        )
    return max(kept)


def best_subset(
    data: Any = None,
    formula: str | None = None,
    *,
    y: Columns = None,
    x: Columns = None,
    by: Columns = None,
    weights: Columns = None,
    weight_kind: WeightKind = "variance",
    intercept: bool | None = None,
    criterion: Criterion | None = None,
    n_best: int = 1,
    min_size: int = 0,
    max_size: int | None = None,
    include: str | Sequence[str] | None = None,
    hierarchy: bool = True,
    split_factors: bool = False,
    time_limit: float | None = None,
    **options: Unpack[RunOptions],
) -> Selection:
    """Find the best subsets of a model's terms exactly, by branch and bound.

    Parameters
    ----------
    data, formula, y, x, by, weights, weight_kind, intercept, **options
        The data and the full model, as for `ols`.
    criterion
        ``"aic"``, ``"bic"``, ``"cp"`` or ``"adj_r2"`` to find the best overall, which is much
        quicker. By default, the best of each size.
    n_best
        How many subsets to keep, of each size or overall.
    min_size, max_size
        Limits on the number of terms, not counting the intercept.
    include
        Terms that every subset must have.
    hierarchy
        Whether an interaction or a power enters only with its lower terms.
    split_factors
        Whether each of a factor's columns is a term of its own.
    time_limit
        Seconds after which to give the best found so far, with ``exact`` false.

    Examples
    --------
    >>> import fastols
    >>> data = {"a": [1, 2, 3, 4, 5, 6], "b": [1, 0, 0, 1, 1, 0], "y": [2, 4, 7, 8, 11, 12]}
    >>> fastols.best_subset(data, y="y", x=["a", "b"], criterion="bic").best().terms
    ['Intercept', 'a']
    """
    if criterion is not None:
        check_choice("criterion", criterion, CRITERIA)
    if time_limit is not None and not (isinstance(time_limit, numbers.Real) and time_limit > 0):
        raise ArgumentError(f"time_limit must be a positive number of seconds, not {time_limit!r}.")
    model = ModelArguments(y, x, by, weights, weight_kind, intercept)
    searched = _prepare(
        data, formula, model, options, min_size, max_size, include, hierarchy, split_factors
    )
    analysis, candidates, _ = searched
    if len(candidates.names) > _MOST_SEARCHED:
        raise ArgumentError(
            f"An exact search takes at most {_MOST_SEARCHED:,} terms, not "
            f"{len(candidates.names):,}. Use stepwise or lasso."
        )
    check_has_cp(analysis.models, criterion)
    search = Exhaustive(
        candidates,
        criterion,
        _count_kept(n_best, candidates, by_size=criterion is None),
        time_limit,
        analysis.job.execution.progress,
    )
    return Selection(
        searched,
        search(analysis.models),
        criterion,
        replace(search, criterion=None, n_best=1),
    )


def all_subsets(
    data: Any = None,
    formula: str | None = None,
    *,
    y: Columns = None,
    x: Columns = None,
    by: Columns = None,
    weights: Columns = None,
    weight_kind: WeightKind = "variance",
    intercept: bool | None = None,
    criterion: Literal["bic", "aic"] = "bic",
    n_best: int | None = 100,
    min_size: int = 0,
    max_size: int | None = None,
    include: str | Sequence[str] | None = None,
    hierarchy: bool = True,
    split_factors: bool = False,
    **options: Unpack[RunOptions],
) -> Enumeration:
    """Score every subset of a model's terms, to weigh each term and to average the best.

    Parameters
    ----------
    criterion
        ``"bic"`` or ``"aic"``. It ranks the subsets and gives their weights.
    n_best
        How many subsets to keep, or None for all of them.

    The other arguments are those of `best_subset`.

    Examples
    --------
    >>> import fastols
    >>> data = {"a": [1, 2, 3, 4, 5, 6], "b": [1, 0, 0, 1, 1, 0], "y": [2, 4, 7, 8, 11, 12]}
    >>> every = fastols.all_subsets(data, y="y", x=["a", "b"])
    >>> every.n_models, every.inclusion()["probability"].to_numpy().round(1).tolist()
    (4, [1.0, 0.3])
    """
    check_choice("criterion", criterion, ("bic", "aic"))
    model = ModelArguments(y, x, by, weights, weight_kind, intercept)
    searched = _prepare(
        data, formula, model, options, min_size, max_size, include, hierarchy, split_factors
    )
    analysis, candidates, _ = searched
    n_free = candidates.n_free
    size = max(len(analysis.labels), 1) * 2**n_free
    if size > _MOST_ENUMERATED:
        shown = f"2^{n_free} subsets" + (
            f" for each of {len(analysis.labels):,} models" if len(analysis.labels) > 1 else ""
        )
        exactly = f", or {size:,}," if n_free <= 100 else ""
        raise ArgumentError(
            f"{shown}{exactly} are too many to visit; the limit is 2^40 in all. best_subset finds "
            "the best exactly without visiting them all."
        )
    if n_best is None and size > _MOST_RETURNED:
        raise ArgumentError(
            f"{size:,} subsets are too many to return; the limit is {_MOST_RETURNED:,}. Set n_best."
        )
    progress = analysis.job.execution.progress
    n_kept = _count_kept(size if n_best is None else n_best, candidates, by_size=False)
    found, counts, probabilities = enumerate_all(
        analysis.models, candidates, criterion, n_kept, progress
    )
    by_size = Exhaustive(candidates, None, 1, None, progress)
    return Enumeration(
        searched, found, criterion, by_size, counts=counts, probabilities=probabilities
    )


def stepwise(
    data: Any = None,
    formula: str | None = None,
    *,
    y: Columns = None,
    x: Columns = None,
    by: Columns = None,
    weights: Columns = None,
    weight_kind: WeightKind = "variance",
    intercept: bool | None = None,
    direction: Literal["forward", "backward", "mixed"] = "forward",
    criterion: Criterion | Literal["p_value"] = "bic",
    p_enter: float = 0.05,
    p_leave: float = 0.1,
    min_size: int = 0,
    max_size: int | None = None,
    include: str | Sequence[str] | None = None,
    hierarchy: bool = True,
    split_factors: bool = False,
    **options: Unpack[RunOptions],
) -> StepwiseSelection:
    """Add or drop one term at a time.

    Parameters
    ----------
    direction
        ``"forward"`` from no terms, ``"backward"`` from all, or ``"mixed"``: from none, adding or
        dropping at each step.
    criterion
        ``"bic"``, ``"aic"``, ``"cp"``, ``"adj_r2"`` or ``"p_value"``.
    p_enter, p_leave
        Under ``"p_value"``, a term enters below the first and leaves above the second.

    The other arguments are those of `best_subset`.

    Examples
    --------
    >>> import fastols
    >>> data = {"a": [1, 2, 3, 4, 5, 6], "b": [1, 0, 0, 1, 1, 0], "y": [2, 4, 7, 8, 11, 12]}
    >>> fastols.stepwise(data, y="y", x=["a", "b"]).path()["term"].to_pylist()
    [None, 'a']
    """
    check_choice("direction", direction, ("forward", "backward", "mixed"))
    check_choice("criterion", criterion, (*CRITERIA, "p_value"))
    p_enter, p_leave = check_level(p_enter, "p_enter"), check_level(p_leave, "p_leave")
    if direction == "mixed" and p_enter > p_leave:
        raise ArgumentError(
            "p_enter must not be above p_leave, or a term could leave as soon as it entered."
        )
    model = ModelArguments(y, x, by, weights, weight_kind, intercept)
    searched = _prepare(
        data, formula, model, options, min_size, max_size, include, hierarchy, split_factors
    )
    analysis, candidates, _ = searched
    models = analysis.models
    if direction == "backward" and np.any(models.n > 0) and (models.n <= len(analysis.terms)).all():
        raise ArgumentError(
            f"Backward selection starts from the full model, whose {len(analysis.terms):,} terms "
            f"need more than {models.n.max():,.0f} rows. "
            "Use direction='forward', or lasso."
        )
    check_has_cp(models, criterion)
    search = Stepwise(
        candidates, direction, criterion, p_enter, p_leave, analysis.job.execution.progress
    )
    steps, found = search.run(models)
    return StepwiseSelection(
        searched,
        found,
        None if criterion == "p_value" else criterion,
        search,
        steps=steps,
    )
