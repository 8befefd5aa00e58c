"""Roots of many models, and fits of subsets of their columns.

A *root* is a square root of a model's correlation matrix: a short stand-in for its rows.
"""

from typing import Any, NamedTuple

import numpy as np

from fastols.engine import workers
from fastols.engine.buffers import empty
from fastols_kernels.layout import Flags, Floats, Ints, round_up
from fastols_kernels.linear.solve import Settings
from fastols_kernels.selection import elimination, subsets
from fastols_kernels.selection.subsets import Bytes, Copy, Terms

_TASK_COST = 2**22
_FEW_ROWS = 64


class Roots(NamedTuple):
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

    def take(self, rows: Any) -> "Roots":
        """Give some models' roots."""
        return Roots(
            self.columns[rows], self.noises[rows], self.norms[rows], self.means[rows], self.threads
        )

    def new_copy(self) -> Copy:
        """Allocate scratch for fitting subsets."""
        return subsets.new_copy(self.norms.shape[1] - 1, self.pitch)

    def without_rounding(self, has_aliased: Flags) -> "Roots":
        """Give roots in which what rounding left of the marked models' aliased columns is zero."""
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


def make_roots(states: Floats, settings: Settings, threads: int) -> Roots:
    """Make the roots of some states."""
    size = len(settings.precision) - 1
    pitch = round_up(size + 1)
    noises, norms, means = empty(3, len(states), size)
    roots = Roots(empty(len(states), size * pitch), noises, norms, means, threads)

    def make(span: slice) -> None:
        part = roots.take(span)
        subsets.make_roots(
            states[span],
            settings,
            part.means,
            part.norms,
            part.noises,
            part.columns,
        )

    roots.run(make, len(states))
    if pitch <= _FEW_ROWS:
        return roots
    # With more columns than rows, most of a factor's rows are rounding.
    squares = roots.columns.reshape(len(states), size, pitch)
    kept = np.flatnonzero(
        np.maximum(squares.max(axis=(0, 1), initial=0), -squares.min(axis=(0, 1), initial=0))
        > 2.0**-50
    )
    shorter = np.zeros((len(states), size, round_up(max(len(kept), 1))))
    shorter[:, :, : len(kept)] = squares[:, :, kept]
    return roots._replace(columns=shorter.reshape(len(states), size * shorter.shape[2]))


def fit_subsets(
    roots: Roots, terms: Terms, owners: Ints, members: Bytes, with_slopes: bool = False
) -> tuple[Floats, Floats, Floats]:
    """Give each subset's RSS as a share of the total, its rank, and if wanted its slopes."""
    results = np.zeros((len(owners), 2 + terms.n_columns * with_slopes))
    members = np.ascontiguousarray(members, np.int8)
    roots.run(
        lambda span: subsets.fit_subsets(
            roots.columns,
            roots.noises,
            terms,
            owners[span],
            members[span],
            roots.new_copy(),
            results[span],
        ),
        len(owners),
    )
    slopes = results[:, 2:]
    if with_slopes:
        norms = roots.norms[owners]
        slopes = slopes * (norms[:, -1:] / np.where(norms[:, :-1] > 0, norms[:, :-1], 1))
    return np.where(results[:, 0] > subsets.PERFECT, results[:, 0], 0), results[:, 1], slopes


def fit_neighbours(
    roots: Roots, terms: Terms, owners: Ints, members: Bytes, wanted: Bytes
) -> tuple[Floats, Floats]:
    """Give the RSS and the rank of each subset with each wanted term added or dropped."""
    rss, ranks = np.empty((2, *members.shape))
    roots.run(
        lambda span: subsets.fit_neighbours(
            roots.columns,
            roots.noises,
            terms,
            owners[span],
            members[span],
            wanted[span],
            roots.new_copy(),
            rss[span],
            ranks[span],
        ),
        len(owners),
    )
    return rss, ranks


class Eliminator:
    """Fits the neighbours of subsets that only shrink, from the factors of their last step."""

    def __init__(self, roots: Roots, terms: Terms) -> None:
        n_models, size = roots.norms.shape
        self._roots, self._terms = roots, terms
        self._duals = elimination.Duals(
            empty(n_models, size * round_up(size)),
            np.zeros((n_models, terms.n_terms), np.int8),
            np.full(n_models, np.nan),
        )

    def __call__(self, owners: Ints, members: Bytes, wanted: Bytes) -> tuple[Floats, Floats]:
        """Give the RSS and the rank of each subset with each wanted term dropped."""
        roots = self._roots
        rss, ranks = np.empty((2, *members.shape))
        roots.run(
            lambda span: elimination.fit_without_each(
                roots.columns,
                roots.noises,
                self._terms,
                owners[span],
                members[span],
                wanted[span],
                self._duals,
                roots.new_copy(),
                rss[span],
                ranks[span],
            ),
            len(owners),
        )
        return rss, ranks
