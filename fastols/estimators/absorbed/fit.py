"""Fits a job that has absorbed effects."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastols.errors import ArgumentError
from fastols.estimators.absorbed.result import AbsorbedFit
from fastols.fitting.absorbing.absorb import Within, absorb
from fastols.fitting.absorbing.effects import Effects, TargetEffects
from fastols.fitting.analysis import Analysis
from fastols.fitting.job import Job
from fastols.fitting.models import Models
from fastols.inference.covariance import Covariance, robust_covariance


def interleaved(pieces: Sequence[Any]) -> Any:
    """Join each target's arrays, or tuples of them, into those of all the models."""
    first = pieces[0]
    if len(pieces) > 1 and isinstance(first, np.ndarray):
        return np.stack(pieces, axis=1).reshape(len(first) * len(pieces), *first.shape[1:])
    if len(pieces) > 1 and isinstance(first, tuple):
        return type(first)(*map(interleaved, zip(*pieces, strict=True)))
    return first


def joined(pieces: Sequence[Models]) -> Models:
    """Join each target's models."""
    names = ("states", "solution", "robust", "df_absorbed", "df_nested")
    fields = {name: interleaved([getattr(models, name) for models in pieces]) for name in names}
    return dataclasses.replace(pieces[0], **fields)


def _finish(within: Within, covariance: Covariance | None) -> Models:
    job = within.job
    analysis = Analysis(job, within.models(), job.labels(within.keys))
    if covariance:
        analysis.models.robust = robust_covariance(analysis, covariance, within.at_hand)
    return analysis.models


def _without_unused_levels(job: Job, withins: Sequence[Within]) -> Job | None:
    """Give the job without the levels of factors that only singletons or dropped rows have."""
    within = withins[0].job
    is_suspect = job.design.factors and len(withins) == 1 and withins[0].lacks_rank()
    narrower = within.without_unused_levels() if is_suspect else None
    return narrower and job.with_spec(design=narrower.design)


def absorb_targets(job: Job) -> tuple[Job, Sequence[Within]]:
    """Absorb the effects from each set of targets that share their rows. Give the final job too."""
    withins = absorb(job)
    if narrower := _without_unused_levels(job, withins):
        # A row whose level has gone now looks like one with a null, so keep the first count.
        job, n_singletons = narrower, withins[0].absorbed.n_singletons
        (within,) = absorb(job)
        withins = [within._replace(absorbed=within.absorbed._replace(n_singletons=n_singletons))]
    return job, withins


def effects_of(withins: Sequence[Within]) -> Effects:
    """Give the effects of all the targets."""
    of_targets = [TargetEffects(within.job.explained, within.connections) for within in withins]
    return Effects(withins[0].job.levels, of_targets)


def fit_absorbed(job: Job, covariance: Covariance | None) -> AbsorbedFit:
    """Absorb the effects, and fit what they leave."""
    if covariance and covariance.kind in ("HC2", "HC3"):
        raise ArgumentError(
            f"cov={covariance.kind!r} needs each row's leverage, which absorbed effects do not "
            "give. Use cov='HC1' or cluster=, or fit the effects as dummies, with C()."
        )
    job, withins = absorb_targets(job)
    models = joined([_finish(within, covariance) for within in withins])
    return AbsorbedFit(
        Analysis(job, models, job.labels(withins[0].keys)),
        interleaved([within.absorbed for within in withins]),
        effects_of(withins),
    )
