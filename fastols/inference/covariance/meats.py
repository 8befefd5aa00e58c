"""The meats of a batch of models, while a pass adds them up."""

from typing import NamedTuple

import numpy as np

from fastols.engine import projecting
from fastols.engine.buffers import as_slice, empty
from fastols.fitting.models import Models
from fastols.fitting.passes import Visit
from fastols_kernels.layout import Flags, Floats, Ints


class Terms(NamedTuple):
    """Terms of some models' meats, and of their counts. A model may have several."""

    models: Ints
    meats: Floats
    counts: Floats | None = None


class Meats:
    """Each model's meat, its count of clusters or periods, and its errors for an `rse` of 1."""

    def __init__(self, models: Models) -> None:
        self._models, self._n_columns = models, len(models.settings.precision)
        self._rounding = models.meat_rounding
        n_models = len(models.states)
        self.values, self.counts = empty(n_models, (self._n_columns - 1) ** 2), np.zeros(n_models)
        self.unit_errors = empty(*models.solution.errors.shape)
        self.has_value, self._has_errors = np.zeros(n_models, bool), np.zeros(n_models, bool)

    @classmethod
    def of(cls, models: Models, squares: Floats, counts: Floats) -> "Meats":
        """Give meats that were worked out from others."""
        meats = cls(models)
        meats.values, meats.counts = (
            np.ascontiguousarray(squares).reshape(meats.values.shape),
            counts,
        )
        meats.has_value[:] = True
        return meats

    def squares(self) -> Floats:
        """Give each meat as a matrix, which is NaN for a model that has none."""
        size = self._n_columns - 1
        self.values[~self.has_value] = np.nan
        return self.values.reshape(-1, size, size)

    def _errors(self, models: slice | Ints, whiteners: Floats, meats: Floats) -> Floats:
        return projecting.robust_unit_errors(
            whiteners, meats, self._rounding[models], self._n_columns, self.unit_errors.shape[1]
        )

    def set_whole(
        self,
        visit: Visit,
        is_whole: Flags,
        whiteners: Floats,
        meats: Floats,
        counts: Floats | None = None,
    ) -> None:
        """Finish the models that lie in one segment, while their whiteners are at hand.

        The arrays have a row for each segment. This is safe on any thread.
        """
        segments = as_slice(is_whole.nonzero()[0])
        models = as_slice(visit.models[segments])
        self.values[models] = meats[segments]
        self.unit_errors[models] = self._errors(models, whiteners[segments], meats[segments])
        self.has_value[models] = self._has_errors[models] = True
        if counts is not None:
            self.counts[models] = counts[segments]

    def add(self, terms: Terms) -> None:
        """Add to the meats of models that are spread over several segments."""
        models = terms.models
        if not len(models):
            return
        self.values[models[~self.has_value[models]]] = 0
        self.has_value[models] = True
        np.add.at(self.values, models, terms.meats)
        if terms.counts is not None:
            np.add.at(self.counts, models, terms.counts)

    def finish(self) -> None:
        """Compute the errors that are left."""
        is_perfect = self._models.rse == 0  # its residuals are rounding, and its errors are 0
        if not len(rest := (~self._has_errors | is_perfect).nonzero()[0]):
            return
        self.values[~self.has_value] = np.nan
        if np.count_nonzero(is_perfect):
            self.values[is_perfect] = np.eye(self._n_columns - 1).ravel()
        self.unit_errors[rest] = self._models.for_some(
            lambda rows: self._errors(rows, self._models.packed_whiteners(rows), self.values[rows]),
            rest,
        )
