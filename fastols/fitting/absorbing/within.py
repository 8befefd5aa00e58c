"""A job whose columns have the effects taken out.

By the Frisch-Waugh-Lovell theorem, its fit has the estimates and the residuals of the regression
on dummies.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastols.data.columns.numbers import Numbers, describe
from fastols.data.columns.rows import Rows
from fastols.engine.caching import cached
from fastols.engine.panels.tables import Projection, column_of
from fastols.fitting.absorbing.levels import Levels
from fastols.fitting.job import Job
from fastols.spec.formula.design import Design
from fastols_kernels.layout import Columns, Flags


class Explained(NamedTuple):
    """What the effects explain of some terms and targets, which have the same rows."""

    terms: list[str]
    targets: list[str]
    projection: Projection

    def places(self, terms: list[str], targets: list[str]) -> list[int]:
        """Give the columns of some of the terms and targets."""
        of_terms = {name: place for place, name in enumerate(self.terms)}
        of_targets = {name: place for place, name in enumerate(self.targets, len(self.terms))}
        return [
            *(of_terms[name] if name in of_terms else of_targets[name] for name in terms),
            *(of_targets[name] if name in of_targets else of_terms[name] for name in targets),
        ]

    def has_rows(self) -> Flags:
        """Mark the levels whose rows are used."""
        return ~np.isnan(column_of(self.projection.layers[0], 0))

    def of(self, design: Design) -> Projection:
        """Give the projection of a design that has some of these columns."""
        return self.projection.select(self.places(design.terms, design.targets))


@dataclass(kw_only=True)
class WithinJob(Job):
    """Its source is a `CodedView`, or a view of one. A singleton's row is null."""

    levels: Levels
    explained: Explained

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_projection", None)
        return state

    @property
    def inputs(self) -> list[str]:
        """The columns that the job reads."""
        return [*super().inputs, *self.levels.code_names]

    @cached
    def _projection(self) -> Projection:
        return self.explained.of(self.design)

    def raw_numbers(self, rows: Rows) -> Numbers:
        """Give the weights and the columns as they are in the data."""
        return super().numbers(rows)

    def numbers(self, rows: Rows) -> Numbers:
        """Give the weights, and what the effects leave of each column."""
        raw = self.raw_numbers(rows)
        residuals = self._projection.residuals(raw.columns, self.levels.codes_in(rows))
        layout = describe(None, [residuals.T], rows.n_rows).columns.layout
        layout[0] = raw.columns.layout[0]
        owners = residuals, None if self.spec.weights is None else raw.owners
        return Numbers(Columns(layout, rows.n_rows), owners)

    def usable(self, rows: Rows) -> Flags:
        """Mark the rows that the models use."""
        estimates = column_of(self.explained.projection.layers[0], 0)
        return super().usable(rows) & ~np.isnan(estimates[self.levels.codes_in(rows)]).any(axis=0)
