"""Says why estimates, errors or tests are null, and what would mend that."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastols.data.columns.values import python_values
from fastols.errors import in_models
from fastols.fitting.analysis import Analysis
from fastols.fitting.models import Models
from fastols.inference.covariance import covariance_behind
from fastols.inference.infinities import infinite_columns
from fastols_kernels.layout import Flags

_MOST_NAMES = 5
_NO_SHARE = 1e-12  # of a model's rows, in a level that it lacks
MEANINGS = {
    "rank_deficient": "a term is constant or follows from earlier ones, so some have no estimate",
    "saturated": "there are as many estimates as rows, so there are no errors or tests",
    "too_few_rows": "there are fewer usable rows than terms",
    "non_finite": "the rows hold an infinity, or values so large that their sums overflow",
    "not_converged": "the search for the minimum stopped short, so there are no estimates",
    "separated": "the terms predict some outcomes perfectly, so no finite estimates are best",
}
_LOST_DIGITS = (
    "some rows are so much larger or heavier than the rest that rounding hid the residuals. Look "
    "for a fill value such as 9.97e36, and make it null"
)


def _some_of(names: list[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + rest


def explain_status(status: str, analysis: Analysis, may_read: bool) -> str:
    """Say what a status means. Finding an infinity reads the rows again, if that is allowed."""
    if status == "non_finite" and (names := infinite_columns(analysis, may_read)):
        hint = ", as a log of 0 gives" if any("log" in name for name in names) else ""
        is_count = any("log" in name and name in analysis.labels.targets for name in names)
        other = " Counts need no log under fastols.glm(family='poisson')." * is_count
        return (
            f"{status}: there is an infinity in {_some_of(names)}{hint}. Leave those rows out with "
            f"filter=, or mend their values.{other}"
        )
    if status == "too_few_rows" and (least := analysis.job.spec.min_rows) > len(analysis.terms):
        return f"{status}: there are fewer than min_rows={least:,} usable rows"
    return f"{status}: {MEANINGS[status]}"


def _missing_baselines(analysis: Analysis, is_confounded: Flags) -> Iterator[tuple[str, Flags]]:
    """Give a line for each factor whose baseline some models lack, and those models."""
    design, models = analysis.job.design, analysis.models
    is_fitted = ~np.isnan(models.rank)
    for effect in design.effects:
        node = next(iter(effect.atoms))
        levels = design.learnt.levels.get(node) if len(effect.atoms) == 1 else None
        if levels is None or levels.is_sum or len(effect.places) != len(levels.places) - 1:
            continue
        shares = models.unit_factors.means[:, np.array(effect.places, int) - design.intercept]
        lacks_it = is_confounded & (shares.sum(axis=1) > 1 - _NO_SHARE)
        if not lacks_it.any():
            continue
        others = python_values(levels.values.take(np.argsort(levels.places)))
        baseline = others.pop(levels.omitted)
        has_level = shares[is_fitted] > _NO_SHARE
        place = int(has_level.sum(axis=0).argmax())
        commonest = others[place]
        mend = "Choose a baseline that every model has"
        if not has_level[:, place].all():
            mend = "No level is in every model, so fit those apart with another baseline"
        spelt = repr(commonest if isinstance(commonest, int | float) else str(commonest))
        column = next(iter(node.columns()))
        column = column if column.isidentifier() else f"`{column}`"
        scope = in_models(lacks_it)
        yield (
            f"No row has the baseline of {effect.name}, {str(baseline)!r}{scope and ','}{scope}, "
            f"so the estimates that are measured against it are null. {mend}, "
            f"such as C({column}, Treatment({spelt})).",
            lacks_it,
        )


def _null_estimates(analysis: Analysis) -> Iterator[str]:
    models = analysis.models
    is_confounded: Any = (np.isnan(models.params) & ~np.isnan(models.solution.estimates)).any(1)
    if not is_confounded.any():
        return
    for line, lacks_it in _missing_baselines(analysis, is_confounded.copy()):
        is_confounded &= ~lacks_it
        yield line
    if is_confounded.any():
        yield (
            "A factor's redundant column makes other estimates null too"
            f"{in_models(is_confounded)}, because it would change what they mean. Look for a level "
            "or a combination of levels with no rows, or for a term that a factor determines."
        )


def _null_errors(models: Models, terms: list[str]) -> Iterator[str]:
    has_residuals = models.df_resid > 0
    is_null = np.isnan(models.bse) & ~np.isnan(models.params) & has_residuals[:, None]
    unexplained = is_null.any(axis=1) | (has_residuals & np.isnan(models.rss))
    if not unexplained.any():
        return
    # Refinement may recover such a model's RSS, but not the residuals that robust errors need.
    has_none = np.isnan(models.bse).all(axis=1)
    reasons = {_LOST_DIGITS: np.isnan(models.rss) | (models.has_lost_digits & has_none)}
    if models.robust:
        reasons |= covariance_behind(models.robust).reasons_for_nulls(models)
    for reason, applies in reasons.items():
        if (is_affected := applies & unexplained).any():
            yield f"The standard errors are null{in_models(is_affected)}: {reason}."
            unexplained = unexplained & ~applies
    if unexplained.any():
        names = [terms[place] for place in np.flatnonzero(is_null[unexplained].any(axis=0))]
        yield (
            f"The standard errors of {_some_of(names)} are null{in_models(unexplained)}: the "
            "robust variance is zero by construction, or too small to tell from zero. The model "
            "fits exactly the rows, clusters or periods that decide them. Use fewer such terms, "
            "finer clusters, or another cov=."
        )


def _null_tests(models: Models) -> Iterator[str]:
    if (is_perfect := models.rse == 0).any():
        scope = in_models(is_perfect)
        yield f"The fit is perfect{scope}, so its errors are 0 and its tests are null."
    if models.robust:
        has_errors = (np.isnan(models.bse) == np.isnan(models.params)).all(axis=1)
        lacks_f = has_errors & (models.rse > 0) & (models.df_model > 0) & np.isnan(models.f)
        if lacks_f.any():
            yield (
                f"F is null{in_models(lacks_f)}: some combination of the terms has a robust "
                "variance of zero, as when there are no more clusters or periods than terms."
            )


def explain_nulls(analysis: Analysis) -> list[str]:
    """Give a line for each reason for nulls that the statuses do not give."""
    models = analysis.models
    return [*_null_estimates(analysis), *_null_errors(models, analysis.terms), *_null_tests(models)]
