"""What a result is made of."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import pyarrow as pa

from fastols.data.sources.base import Source
from fastols.fitting.estimates import Estimates
from fastols.fitting.job import Job
from fastols.fitting.labels import Labels
from fastols.fitting.models import Models
from fastols.fitting.taking import job_of

if TYPE_CHECKING:
    import typing_extensions

    # A bare `Analysis` is one of least squares.
    Kind = typing_extensions.TypeVar("Kind", bound=Estimates, default=Models, covariant=True)
else:
    Kind = TypeVar("Kind", bound=Estimates, covariant=True)


class Analysis(NamedTuple, Generic[Kind]):
    """Fitted models, their names, and the job that can read their rows again."""

    job: Job
    models: Kind
    labels: Labels

    @property
    def terms(self) -> list[str]:
        """The names of the coefficients."""
        return self.job.design.terms

    def one_model(self, key: Any) -> tuple[int, "Analysis[Kind]"]:
        """Give the number and the analysis of a key's one model. The only model needs no key."""
        model, labels = self.labels.one_model(key)
        return model, self if labels is self.labels else self.select(key)

    def on_shard(self, source: Source) -> "Analysis[Kind]":
        """Give the analysis of one task on a Dask worker."""
        models = copy.copy(self.models)
        models.threads = 1
        return Analysis(self.job.on_shard(source), models, self.labels)

    def keys_for(self, job: Job) -> Sequence[pa.Array]:
        """Give the keys by which a job's rows find their models. One group's job needs none."""
        return self.labels.keys if job.spec.grouping.names else []

    def select(self, key: Any) -> "Analysis[Kind]":
        """Give the models of a key, as if their rows were all the data."""
        rows, labels = self.labels.select(key)
        models: Any = self.models.select(rows)
        return Analysis(job_of(self.job, key, labels), models, labels)

    @property
    def headline(self) -> str:
        """The model as a formula, with its keys."""
        return self.labels.headline(self.job.design, self.job.spec.parsed)
