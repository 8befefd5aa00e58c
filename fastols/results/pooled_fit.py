"""`PooledFit`: each group's estimates, drawn toward those of the others."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NoReturn

import numpy as np
import pyarrow as pa

from fastols.data.output import tables
from fastols.data.output.report import Grid, grid
from fastols.engine.caching import cached
from fastols.engine.whitening import lengths
from fastols.errors import ArgumentError, listing
from fastols.fitting.analysis import Analysis
from fastols.fitting.dense import DenseEstimates, scaled_to_one
from fastols.fitting.estimates import NOT_CONVERGED, OK, quietly
from fastols.fitting.job import Job
from fastols.fitting.labels import Labels
from fastols.fitting.pooling.batch import pool
from fastols.inference import response
from fastols.inference.prediction import dense_predictions
from fastols.results.base import Predictions
from fastols.results.dense_fit import DenseFit
from fastols_kernels.layout import Floats

_POOL_AGAIN = "A pooled model holds no states. {} the least-squares fit, and pool it again."


class PooledFit(DenseFit, kind="pooled"):
    """A random-coefficients model: y = X (β + b) + e, with each group's b from one normal law.

    `params` are the best linear unbiased predictions of β + b, and `bse` allows for the errors of
    both. A key that the model never saw is predicted from the population.
    """

    _ERRORS = "pooled"
    _COUNTS = ("n", "n_dropped", "n_groups")
    _REFUSALS: ClassVar = {
        "update": _POOL_AGAIN.format("Update"),
        "pool": _POOL_AGAIN.format("Take"),
        "diagnostics": "A pooled model keeps no rows. Pass them to predict(), with keep=.",
    }

    @classmethod
    def of(cls, analysis: Analysis, terms: Sequence[str] | None) -> "PooledFit":
        """Pool a batch of least-squares models."""
        job, models, labels = analysis
        estimates, populations, is_varying = pool(analysis, terms)
        is_settled = estimates.status != NOT_CONVERGED
        statistics = {"n": models.n, "n_dropped": models.n_dropped}
        for name, field in {"n_groups": "n_groups", "rse": "noise", "log_lik": "log_lik"}.items():
            values = np.tile([getattr(one, field) for one in populations], labels.n_groups)
            statistics[name] = np.where(is_settled, values, np.nan)
        first = estimates.status.reshape(labels.n_groups, -1).argmin(axis=0)
        is_known = ~np.isnan(estimates.estimates.reshape(labels.n_groups, len(first), -1))
        settings = {
            "varying": [analysis.terms[place] for place in np.flatnonzero(is_varying)],
            "populations": {
                target: {
                    "is_known": is_known[first[at], at].tolist(),
                    "estimates": one.estimates.tolist(),
                    "covariance": one.covariance.tolist(),
                    "root": one.root.tolist(),
                }
                for at, (target, one) in enumerate(zip(labels.targets, populations, strict=True))
            },
        }
        return cls(job, labels, estimates, statistics, settings)

    def _select(self, key: Any) -> "PooledFit":
        chosen = super()._select(key)
        if not len(chosen):
            raise ArgumentError("A pooled model must keep at least one group. Take some keys.")
        return chosen

    def average(self, lags: int = 0) -> NoReturn:
        """Refuse: pooled estimates lie too close together to give their mean's error."""
        raise ArgumentError(
            "Pooled estimates were drawn together, so their spread understates the error of their "
            "mean. Use population(), or average() the fit before pooling."
        )

    def _of_populations(self, name: str) -> list[Any]:
        populations = self._settings["populations"]
        return [np.array(populations[target][name]) for target in self._labels.targets]

    @cached
    def _means(self) -> DenseEstimates:
        """The population's mean, for each target. Every group has the same shift and scale."""
        like = self._models.select(slice(len(self._labels.targets)))
        estimates = np.where(
            self._of_populations("is_known"), self._of_populations("estimates"), np.nan
        )
        matrices = np.array(self._of_populations("covariance"))
        status = np.full(len(estimates), float(OK))
        return replace(like, estimates=estimates, matrices=matrices, status=status)

    @cached
    def _roots(self) -> list[Floats]:
        """A root of each target's covariance between groups, for the terms as they were given."""
        means, roots = self._means, []
        for at, root in enumerate(self._of_populations("root")):
            root = root * means.units[at, :, None]
            if means.shift is not None:
                root[0] -= means.shift[at] @ root
            roots.append(np.where(np.isnan(means.params[at, :, None]), np.nan, root))
        return roots

    def _noise(self) -> Floats:
        return self._statistics["rse"]

    def _residuals(self, fitted: Job) -> None:
        """Give none: the smearing is that of the separate fits, if they had one."""

    def _spreads(self, job: Job) -> response.Spreads:
        # A group's coefficients are random, so what is unknown of them adds to its mean too.
        _, make = self._predictions(job, "prediction", 0.95, ())
        return partial(response.spreads_of_intervals, make=make)

    def _predictions(
        self, job: Job, interval: str | None, level: float, keep: Sequence[str], *_: Any
    ) -> Predictions:
        # With transforms that each group learnt for itself, a new group has no columns.
        if not job.spec.grouping.names or job.design.learnt.key_names:
            return super()._predictions(job, interval, level, keep)
        roots, means = self._of_populations("root"), self._means
        between = np.array([root @ root.T for root in roots])
        estimates = self._models.followed_by(replace(means, matrices=means.matrices + between))
        noise = np.append(self._noise(), self._noise()[: len(roots)])
        make = partial(dense_predictions, interval=interval, level=level, keep=keep, noise=noise)
        return Analysis(job, estimates, self._labels), make

    @quietly
    def population(self) -> pa.Table:
        """Give a row for each target and term: its mean over groups, and their spread about it.

        `spread` is a standard deviation, and is 0 for a term that the groups share.
        """
        spreads = [lengths(unit) * size for unit, size in map(scaled_to_one, self._roots)]
        columns: dict[str, Any] = {
            "estimate": self._means.params,
            "std_error": self._means.bse,
            "spread": spreads,
        }
        terms, targets = self.terms, self._labels.targets
        return Labels([], [], {}, targets).table(
            {"term": tables.cycled(terms, 1, len(targets))}
            | {name: tables.floats(np.ravel(values).copy()) for name, values in columns.items()},
            len(terms),
        )

    @quietly
    def population_covariance(self) -> Floats:
        """Give the covariance of the groups' true coefficients. Several targets each have one."""
        matrices = np.array([root @ root.T for root in self._roots])
        return matrices if len(matrices) > 1 else matrices[0]

    def _details(self) -> list[list[str] | Grid]:
        table = self.population()
        title = (
            f"The population, in which the groups differ in {listing(self._settings['varying'])}:"
        )
        return [[title], grid(table if len(self._labels.targets) > 1 else table.drop(["target"]))]

    def _notes(self) -> list[str]:
        notes = ["The estimates are pooled by REML: the fewer a group's rows, the nearer the mean."]
        if self._job.design.learnt.key_names:
            notes.append(
                "Each group learnt its own transforms, so a new key has no prediction. Give them "
                "pooled=True for that."
            )
        return notes
