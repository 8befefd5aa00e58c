"""What a `Fit` is made of."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from fastols.data.sources.base import Source
from fastols.fitting.job import Job
from fastols.fitting.labels import Labels
from fastols.fitting.models import Models


class Analysis(NamedTuple):
    """Fitted models, their names, and the job that can read their rows again."""

    job: Job
    models: Models
    labels: Labels

    @property
    def terms(self) -> list[str]:
        """The names of the coefficients."""
        return self.job.design.terms

    @property
    def is_batch(self) -> bool:
        """Whether arrays have a model axis."""
        return bool(self.job.spec.grouping.names) or len(self.labels.targets) > 1

    def shaped(self, values: Any) -> Any:
        """Give an array that has a row for each model, or the row of a lone model."""
        return values if self.is_batch else values[0]

    def one_model(self, key: Any) -> tuple[int, "Analysis"]:
        """Give the number and the analysis of a key's one model. The only model needs no key."""
        model, labels = self.labels.one_model(key)
        return model, self if labels is self.labels else self.select(key)

    def on_shard(self, source: Source) -> "Analysis":
        """Give the analysis of one task in a cluster."""
        return Analysis(self.job.on_shard(source), replace(self.models, threads=1), self.labels)

    def keys_for(self, job: Job) -> Sequence[pa.Array]:
        """Give the keys by which a job's rows find their models. One group's job needs none."""
        return self.labels.keys if job.spec.grouping.names else []

    def select(self, key: Any) -> "Analysis":
        """Give the models of a key, as if their rows were all the data."""
        rows, labels = self.labels.select(key)
        return Analysis(
            self.job.for_group(labels.keys, labels.targets), self.models.select(rows), labels
        )

    @property
    def headline(self) -> str:
        """The model as a formula, with its keys."""
        return self.labels.headline(self.job.design)
