"""Unit factors of many models, and fits of subsets of their columns.

A *unit factor* is a square root of a model's correlation matrix: a short stand-in for its rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastols.engine import workers
from fastols.engine.buffers import empty
from fastols_kernels.layout import Flags, Floats, Ints, round_up
from fastols_kernels.linear.solve import Settings
from fastols_kernels.selection import addition, elimination, subsets
from fastols_kernels.selection.subsets import Bytes, Copy, Terms

_TASK_COST = 2**22
_FEW_ROWS = 64


class UnitFactors(NamedTuple):
    """A row for each model."""

    columns: Floats
    noises: Floats
    norms: Floats  # each column's length in the data's units; the target's is last
    means: Floats
    threads: int

    @property
    def pitch(self) -> int:
        """The length of a column."""
        return self.columns.shape[1] // self.norms.shape[1]

    def take(self, rows: Any) -> "UnitFactors":
        """Give some models' unit factors."""
        return UnitFactors(
            self.columns[rows], self.noises[rows], self.norms[rows], self.means[rows], self.threads
        )

    def new_copy(self) -> Copy:
        """Allocate scratch for fitting subsets."""
        return subsets.new_copy(self.norms.shape[1] - 1, self.pitch)

    def without_rounding(self, has_aliased: Flags) -> "UnitFactors":
        """Clear what rounding left of the marked models' aliased columns."""
        models = np.flatnonzero(has_aliased)
        if not len(models):
            return self
        columns = self.columns.copy()
        self.run(
            lambda span: subsets.drop_rounding(columns, self.noises, models[span], self.new_copy()),
            len(models),
        )
        return self._replace(columns=columns)

    def run(self, task: Any, count: int, repeats: int = 1) -> list[Any]:
        """Run a task on spans of `range(count)`, where an item costs some fits of every column."""
        cost = repeats * (self.norms.shape[1] ** 2 * self.pitch + 500)
        return workers.run(
            task, workers.spans(count, _TASK_COST // cost), self.threads, count * cost
        )


def make_unit_factors(states: Floats, settings: Settings, threads: int) -> UnitFactors:
    """Make the unit factors of some states."""
    size = len(settings.precision) - 1
    pitch = round_up(size + 1)
    noises, norms, means = empty(3, len(states), size)
    unit_factors = UnitFactors(empty(len(states), size * pitch), noises, norms, means, threads)

    def make(span: slice) -> None:
        part = unit_factors.take(span)
        subsets.make_unit_factors(
            states[span],
            settings,
            part.means,
            part.norms,
            part.noises,
            part.columns,
        )

    unit_factors.run(make, len(states))
    if pitch <= _FEW_ROWS:
        return unit_factors
    # With more columns than rows, most of a factor's rows are rounding.
    squares = unit_factors.columns.reshape(len(states), size, pitch)
    kept = np.flatnonzero(
        np.maximum(squares.max(axis=(0, 1), initial=0), -squares.min(axis=(0, 1), initial=0))
        > 2.0**-50
    )
    shorter = np.zeros((len(states), size, round_up(max(len(kept), 1))))
    shorter[:, :, : len(kept)] = squares[:, :, kept]
    return unit_factors._replace(columns=shorter.reshape(len(states), size * shorter.shape[2]))


def fit_subsets(
    unit_factors: UnitFactors, terms: Terms, owners: Ints, members: Bytes, with_slopes: bool = False
) -> tuple[Floats, Floats, Floats]:
    """Give each subset's RSS as a share of the total, its rank, and if wanted its slopes."""
    results = np.zeros((len(owners), 2 + terms.n_columns * with_slopes))
    members = np.ascontiguousarray(members, np.int8)
    unit_factors.run(
        lambda span: subsets.fit_subsets(
            unit_factors.columns,
            unit_factors.noises,
            terms,
            owners[span],
            members[span],
            unit_factors.new_copy(),
            results[span],
        ),
        len(owners),
    )
    slopes = results[:, 2:]
    if with_slopes:
        norms = unit_factors.norms[owners]
        slopes = slopes * (norms[:, -1:] / np.where(norms[:, :-1] > 0, norms[:, :-1], 1))
    return np.where(results[:, 0] > subsets.PERFECT, results[:, 0], 0), results[:, 1], slopes


class Stepper:
    """Fits the neighbours of subsets, from the factors of their last step."""

    def __init__(self, unit_factors: UnitFactors, terms: Terms, direction: str) -> None:
        n_models, size = unit_factors.norms.shape
        self._unit_factors, self._terms = unit_factors, terms
        members = np.zeros((n_models, terms.n_terms), np.int8)
        self._kept: elimination.Duals | addition.Remainders
        self._kernel: Callable[..., None]
        if direction == "backward":
            self._kernel = elimination.fit_without_each
            self._kept = elimination.Duals(
                empty(n_models, size * round_up(size)), members, np.full(n_models, np.nan)
            )
        else:
            stride = min(round_up(size), unit_factors.pitch) * (direction == "mixed")
            self._kernel = addition.fit_after_each
            self._kept = addition.Remainders(
                empty(*unit_factors.columns.shape),
                empty(n_models, size),
                empty(n_models, size * stride),
                members,
                np.full(n_models, -1),
            )

    def __call__(self, owners: Ints, members: Bytes, wanted: Bytes) -> tuple[Floats, Floats]:
        """Give the RSS and the rank of each subset with each wanted term added or dropped."""
        unit_factors = self._unit_factors
        rss, ranks = np.empty((2, *members.shape))
        unit_factors.run(
            lambda span: self._kernel(
                unit_factors.columns,
                unit_factors.noises,
                self._terms,
                owners[span],
                members[span],
                wanted[span],
                self._kept,
                unit_factors.new_copy(),
                rss[span],
                ranks[span],
            ),
            len(owners),
        )
        return rss, ranks
