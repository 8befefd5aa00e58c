"""From a job to the outcome of each of its models."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastols.data.grouping.chunks import Chunk
from fastols.errors import ColumnError, changed_data
from fastols.fitting import estimates as statuses
from fastols.fitting.analysis import Analysis
from fastols.fitting.dense import DenseEstimates, aliasing_of
from fastols.fitting.estimation import estimate
from fastols.fitting.job import Job
from fastols.fitting.reweighting.cached import fit_in_cache
from fastols.fitting.reweighting.job import TRIALS, ReweightedJob
from fastols.fitting.reweighting.outcomes import Outcomes, Start
from fastols.fitting.reweighting.separation import find_separated
from fastols.fitting.reweighting.streamed import fit_by_passes
from fastols_kernels.layout import N_ROWS, Flags, Floats
from fastols_kernels.reweighted import families, records
from fastols_kernels.reweighted.records import Settings

CACHED_CELLS = 2**19  # of the largest model that takes all its steps at once
_STATUS_OF_FAILURE = {
    records.NOT_CONVERGED: statuses.NOT_CONVERGED,
    records.SEPARATED: statuses.SEPARATED,
    records.INFINITE: statuses.NON_FINITE,
}


def _impossible_target(job: Job, family: int, model: int) -> ColumnError:
    name = job.design.targets[model % len(job.design.targets)]
    if family == families.GAMMA:
        fault = "a value of 0 or less, but a gamma target is positive. For one with zeros, use"
        fault += " family='poisson'"
    elif family == families.POISSON:
        fault = "a negative value, but a Poisson target is a count. Mend or filter such rows"
    elif trials := job.spec.roles.get(TRIALS):
        fault = f"a value below 0 or above its trials in {trials!r}. Mend or filter such rows"
    else:
        fault = "a value outside 0 to 1, but a binomial target is 0 or 1, a boolean or a share."
        fault += " For counts of successes, pass trials="
    return ColumnError(f"Column {name!r} has {fault}.")


def run_loop(start: Start, job: ReweightedJob, at_hand: Chunk | None) -> Outcomes:
    """Take every model from its start to its end."""
    out = Outcomes.new(len(start.models.rank), start.n_columns - 1)
    is_large = start.group_sizes() * start.n_columns > CACHED_CELLS
    is_empty = start.group_sizes() == 0
    if not (is_large | is_empty).all():
        fit_in_cache(start, job, ~(is_large | is_empty), at_hand, out)
    if is_large.any():
        fit_by_passes(start, job, np.flatnonzero(is_large), at_hand, out)
    for table in out:
        table[is_empty] = records.NO_MODEL if table is out.results else 1
    outcome = out.results[:, records.OUTCOME]
    if len(impossible := np.flatnonzero(outcome == records.IMPOSSIBLE_TARGET)):
        raise _impossible_target(job, start.settings.family, int(impossible[0]))
    is_other = out.results[:, records.N_ROWS_SEEN] != start.models.counts[:, N_ROWS]
    if (is_other & (outcome != records.NO_MODEL)).any():
        raise changed_data()
    is_doubted = (outcome == records.NOT_CONVERGED) & ~is_large
    if start.settings.family not in (families.GAMMA, families.HUBER) and is_doubted.any():
        find_separated(start, job, is_doubted, at_hand, out)
    return out


def loop_settings(job: ReweightedJob, family: int, tuning: float = 0.0) -> Settings:
    """Give what the kernels need to know of a job."""
    precision = job.design.target_rounding.relative
    is_weighted = job.spec.weights is not None or TRIALS in job.spec.roles
    return Settings(
        family, is_weighted, job.spec.frequency, job.has_extras, tuning, float(precision)
    )


class Reweighted(NamedTuple):
    """Finished models, and the least-squares fits that they began from."""

    job: ReweightedJob
    first: Analysis
    outcomes: Outcomes
    at_hand: Chunk | None

    @property
    def has_fit(self) -> Flags:
        """Whether each model has estimates."""
        return self.outcomes.results[:, records.OUTCOME] == records.CONVERGED

    def result(self, field: int) -> Floats:
        """Give a field of the records, or NaN for a model that has no estimates."""
        return np.where(self.has_fit, self.outcomes.results[:, field], np.nan)

    def counts(self) -> dict[str, Floats]:
        """Give the statistics that begin every table."""
        models, results = self.first.models, self.outcomes.results
        has_tried = results[:, records.OUTCOME] != records.NO_MODEL
        return {
            "n": models.n.copy(),
            "n_dropped": models.n_dropped.copy(),
            "rank": models.rank.copy(),
            "df_resid": models.df_resid,
            "iterations": np.where(has_tried, results[:, records.N_STEPS], np.nan),
        }

    def estimates(self, spread: Floats, df_inference: Any) -> DenseEstimates:
        """Give the estimates, with `spread` squared times the inverse of the information."""
        models, outcomes = self.first.models, self.outcomes
        status, has_fit = models.status.copy(), self.has_fit
        for outcome, failure in _STATUS_OF_FAILURE.items():
            status[outcomes.results[:, records.OUTCOME] == outcome] = failure
        first, size = 1 - self.job.design.intercept, outcomes.estimates.shape[1]
        matrices = outcomes.covariances.reshape(-1, size, size)[:, first:, first:]
        has_errors = has_fit & ~np.isnan(spread)
        matrices[~has_errors] = np.nan
        matrices[spread == 0] = 0
        units = np.where(has_errors & (spread > 0), spread, 1)
        return DenseEstimates(
            np.where(has_fit[:, None], outcomes.estimates[:, first:], np.nan),
            status,
            np.where(has_fit, df_inference, np.nan),
            matrices,
            self.job.threads,
            outcomes.shifts if self.job.design.intercept else None,
            aliasing_of(models),
            outcomes.scales[:, first:] * units[:, None],
        )


def reweight(plain: Job, family: int, tuning: float = 0.0) -> Reweighted:
    """Fit a job's models under a family's likelihood, or under Huber's loss."""
    has_link = family != families.HUBER
    first, at_hand = estimate(
        ReweightedJob(plain.spec, plain.source, plain.execution, has_link=has_link), refine=False
    )
    assert isinstance(first.job, ReweightedJob)
    job = replace(first.job, snapshot=first.models.snapshot)
    start = Start(first.labels.keys, first.models, loop_settings(job, family, tuning))
    return Reweighted(job, first, run_loop(start, job, at_hand), at_hand)
