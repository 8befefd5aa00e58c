"""Fits a job that has instruments."""

import numpy as np

from fastols.data.grouping.chunks import Chunk
from fastols.fitting.analysis import Analysis
from fastols.fitting.instruments import TwoStageModels, too_few_instruments, two_stages
from fastols.inference.covariance import Covariance
from fastols.inference.instruments import add_robust_errors


def _check_some_identified(models: TwoStageModels) -> None:
    """Refuse a model for which every group has too few distinct instruments."""
    if not (is_unidentified := models.is_unidentified).any() or not np.isnan(models.rank).all():
        return
    joint, stages = models.joint.models, models.joint.stages
    estimates = joint.solution.estimates[is_unidentified]
    places = np.arange(stages.target)[stages.instruments] - (not joint.settings.intercept)
    if (most := (~np.isnan(estimates[:, places])).sum(axis=1).max()) < stages.n_endogenous:
        finding = f"{most} of the instruments' neither repeat others nor follow from the terms"
        raise too_few_instruments(stages.n_endogenous, finding)


def instrumented(
    joint: Analysis, covariance: Covariance | None, at_hand: Chunk | None
) -> Analysis[TwoStageModels]:
    """Give the two-stage analysis, from the least-squares one of all the columns."""
    analysis = two_stages(joint)
    _check_some_identified(analysis.models)
    if covariance:
        add_robust_errors(analysis, covariance, at_hand)
    return analysis
