"""Checks that a batch can be pooled, and pools each of its targets."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastols.errors import ArgumentError
from fastols.fitting.aliasing import Aliasing
from fastols.fitting.analysis import Analysis
from fastols.fitting.dense import DenseEstimates
from fastols.fitting.pooling.shrinking import Population, shrink
from fastols.spec.formula.constraints import TermNames
from fastols_kernels.layout import Flags


def _check(analysis: Analysis) -> None:
    job, models, _ = analysis
    faults = {
        "Pooling needs a batch of groups. Fit with by=.": not job.spec.grouping.names,
        "Pooling takes the errors to be independent with one variance, so it cannot keep a robust "
        "covariance. Fit without cov= and cluster=.": models.robust is not None,
        "A search chose these terms for each group, so the groups do not share one model. Fit the "
        "terms with ols, and pool that.": models.is_selected,
        "Absorbed effects and instruments cannot be pooled. Fit without them.": (
            job.spec.parsed.absorbed or job.spec.parsed.n_endogenous
        ),
    }
    for message, is_at_fault in faults.items():
        if is_at_fault:
            raise ArgumentError(message)


def _varying(analysis: Analysis, names: Sequence[str] | None) -> Flags:
    """Mark the named terms, or by default those that some group can estimate alone."""
    design = analysis.job.design
    if names is None:
        is_estimated = ~np.isnan(np.fmax.reduce(analysis.models.solution.estimates, initial=np.nan))
        return is_estimated if is_estimated.any() else ~is_estimated
    if not names:
        raise ArgumentError("terms= names no term. With none that vary, fit one model without by=.")
    return np.isin(np.arange(len(design.terms)), TermNames(design).places_of(names))


def pool(
    analysis: Analysis, names: Sequence[str] | None
) -> tuple[DenseEstimates, list[Population], Flags]:
    """Give every model's shrunken estimates, each target's population, and the terms that vary."""
    _check(analysis)
    job, models, labels = analysis
    is_varying, n_targets = _varying(analysis, names), len(labels.targets)
    parts = [
        shrink(job, models.select(slice(at, None, n_targets)), is_varying, target)
        for at, target in enumerate(labels.targets)
    ]

    def by_model(of_targets: Sequence[Any]) -> Any:
        """Interleave arrays that have a row for each group, or one row for all."""
        shape = labels.n_groups, n_targets, *of_targets[0].shape[1:]
        joined = of_targets[0][:, None] if n_targets == 1 else np.stack(of_targets, axis=1)
        return np.broadcast_to(joined, shape).reshape(len(labels), *shape[2:])

    aliasing = None
    if any(part.aliasing for part in parts):
        none = Aliasing.none(1, job.design.factor_columns)
        aliasings = [part.aliasing or none for part in parts]
        aliasing = Aliasing._make(map(by_model, zip(*aliasings, strict=True)))
    estimates = DenseEstimates(
        by_model([part.estimates for part in parts]),
        by_model([part.status for part in parts]),
        by_model([np.array([part.population.n_groups - 1.0]) for part in parts]),
        by_model([part.matrices for part in parts]),
        job.threads,
        by_model([part.shift[None] for part in parts]) if job.design.intercept else None,
        aliasing,
        by_model([part.scale[None] for part in parts]),
    )
    return estimates, [part.population for part in parts], is_varying
