"""Roots of many models, and fits of subsets of their columns."""

from typing import Any, NamedTuple

import numpy as np

from fastols.engine import workers
from fastols.engine.buffers import empty
from fastols_kernels.layout import Floats, Ints, round_up
from fastols_kernels.linear.solve import Settings
from fastols_kernels.selection import descent, subsets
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

    def run(self, task: Any, count: int, repeats: int = 1) -> None:
        """Run a task on spans of `range(count)`, where an item costs some fits of every column."""
        cost = repeats * (self.norms.shape[1] ** 2 * self.pitch + 500)
        workers.run(task, workers.spans(count, _TASK_COST // cost), self.threads, count * cost)


def make_roots(states: Floats, settings: Settings, threads: int) -> Roots:
    """Make the roots of some states."""
    size = len(settings.precision) - 1
    pitch = round_up(size + 1)
    noises, norms, means = empty(3, len(states), size)
    roots = Roots(empty(len(states), size * pitch), noises, norms, means, threads)

    def make(span: slice) -> None:
        own = roots.take(span)
        subsets.make_roots(
            states[span],
            settings.precision,
            settings.intercept,
            own.means,
            own.norms,
            own.noises,
            own.columns,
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


def penalised_paths(
    roots: Roots, strengths: Floats, l1_ratio: float, positive: bool
) -> tuple[Floats, Floats]:
    """Give slopes shaped (models, strengths, predictors), and each RSS as a share of the total."""
    size = roots.norms.shape[1] - 1
    paths, rss = empty(*strengths.shape, size), empty(*strengths.shape)
    strengths = np.array(strengths, np.float64, order="C")

    def descend(span: slice) -> None:
        work = descent.new_workspace(size)
        descent.descend_paths(
            roots.columns[span],
            roots.norms[span],
            strengths[span],
            l1_ratio,
            positive,
            work,
            paths[span],
            rss[span],
        )

    roots.run(descend, len(strengths), strengths.shape[1])
    return paths, rss
