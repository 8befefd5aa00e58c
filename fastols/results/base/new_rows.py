"""The rows that a model is asked to predict."""

from collections.abc import Mapping
from typing import (
    Any,
    NamedTuple,
)

from fastols.fitting.job import Job
from fastols.fitting.new_data import prediction_job
from fastols.results.base.batches import Names, Path
from fastols.spec.checks import column_names


class NewRows(NamedTuple):
    """The arguments of `predict` that say which rows to read, and where their results go."""

    data: Any
    x: Any = None
    by: Any = None
    weights: Any = None
    keep: Names = None
    output: Path | None = None
    client: Any = None
    read_options: Mapping[str, Any] = {}

    @property
    def kept(self) -> list[str]:
        """The columns to copy."""
        return list(column_names("keep", self.keep))

    @property
    def filesystem(self) -> Any:
        """The file system of the rows and of the output."""
        return self.read_options.get("filesystem")

    def job(self, fitted: Job, with_noise: bool = False) -> Job:
        """Check the rows against a fit, and give the job of predicting them."""
        data, x, by, weights, _, _, client, read_options = self
        return prediction_job(
            fitted, data, x, by, weights, with_noise, self.kept, client, read_options
        )
