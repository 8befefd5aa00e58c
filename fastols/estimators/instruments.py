"""Fits a job that has instruments."""

import numpy as np

from fastols.fitting.estimation import estimate
from fastols.fitting.instruments import TwoStageModels, too_few_instruments, two_stages
from fastols.fitting.job import Job
from fastols.inference.covariance import Covariance
from fastols.inference.instruments import add_robust_errors
from fastols.results.instrumented import InstrumentedFit


def check_some_identified(models: TwoStageModels) -> None:
    """Refuse a model for which every group has too few distinct instruments."""
    if not (is_unidentified := models.is_unidentified).any() or not np.isnan(models.rank).all():
        return
    joint, stages = models.joint.models, models.joint.stages
    estimates = joint.solution.estimates[is_unidentified]
    places = np.arange(stages.target)[stages.instruments] - (not joint.settings.intercept)
    if (most := (~np.isnan(estimates[:, places])).sum(axis=1).max()) < stages.n_endogenous:
        finding = (
            f"the instruments have {most} that the others and the rest of the model do not span"
        )
        raise too_few_instruments(stages.n_endogenous, finding)


def fit_instrumented(job: Job, covariance: Covariance | None) -> InstrumentedFit:
    """Gather one state of all the columns, and fit both stages from it."""
    joint, at_hand = estimate(job, refine=False)
    analysis = two_stages(joint)
    check_some_identified(analysis.models)
    if covariance:
        add_robust_errors(analysis, covariance, at_hand)
    return InstrumentedFit(analysis)
