"""A sample's trees, and the questions that they answer."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from fastols.engine import nearest, workers
from fastols.engine.buffers import sizes_of
from fastols.engine.planting import Members, plant
from fastols.errors import ArgumentError, check_choice
from fastols.estimators.neighbours.training import Sample, Training
from fastols.fitting.job import Job
from fastols_kernels.layout import Flags, Floats, Ints
from fastols_kernels.neighbours import votes
from fastols_kernels.neighbours.keys import Found, Queries
from fastols_kernels.neighbours.votes import LeftOut

_NOBODY = LeftOut(np.empty(0, np.int64), np.empty(0), np.empty((1, 0)))

Weighting = Literal["uniform", "distance"]
Metric = Literal["euclidean", "manhattan", "chebyshev"]


class Method(NamedTuple):
    """How distance is measured, and how it weighs a vote."""

    weighting: str
    metric: str
    scale: bool


def check_method(weighting: Any, metric: Any, scale: Any) -> Method:
    """Check the arguments that describe a neighbour model."""
    check_choice("weighting", weighting, get_args(Weighting))
    check_choice("metric", metric, list(nearest.METRICS))
    if not isinstance(scale, bool | np.bool_):
        raise ArgumentError(f"scale must be True or False, not {scale!r}.")
    return Method(weighting, metric, bool(scale))


class Points(NamedTuple):
    """Some of a matrix's columns, each to be looked up in its group's tree, unless that is -1."""

    coordinates: Floats
    rows: Ints
    groups: Ints


class Index:
    """A tree for each group that needs one, over some of a sample's members."""

    def __init__(
        self, training: Training, sample: Sample, members: Members, method: Method, job: Job
    ) -> None:
        self.sample, self.members = sample, members
        self._training, self._method, self._job, self._threads = training, method, job, job.threads
        self._is_rounded = training.origin.is_rounded[1 : 1 + len(training.coordinates)].copy()
        roundings = np.array([job.design.precision, job.design.noise], np.float64)
        self.planted = plant(
            training.coordinates, roundings, sample.voters, members, method.scale, job.threads
        )

    def kept(self, is_kept: Flags) -> "Index":
        """Build the trees of the marked members."""
        members = self.members.kept(is_kept)
        return Index(self._training, self.sample, members, self._method, self._job)

    def _search(
        self, points: Points, depths: Ints, consume: Callable[[Queries, Found], workers.Result]
    ) -> list[workers.Result]:
        forest, depths = self.planted.forest, np.minimum(depths, sizes_of(self.members.bounds))
        queries = nearest.make_queries(
            forest, *points, self._is_rounded, depths, self._method.metric, self._threads
        )
        return nearest.search(forest, queries, consume, self._threads)

    def predict(
        self,
        points: Points,
        depths: Ints,
        ks: Ints,
        consume: Callable[[Ints, Floats, Floats], workers.Result],
        with_spreads: bool = False,
        left_out: LeftOut = _NOBODY,
    ) -> list[workers.Result]:
        """Pass on some points' numbers, predictions and spreads, shaped (targets, ks, points)."""
        n_dims, voters = self.planted.forest.n_dims, self.planted.voters
        by_distance = self._method.weighting == "distance"

        def count_votes(queries: Queries, found: Found) -> workers.Result:
            shape = len(voters.means), ks.shape[1], len(queries.order)
            means, spreads = np.empty(shape), np.empty(shape if with_spreads else (0, 0, 0))
            votes.vote(queries, n_dims, found, voters, left_out, ks, by_distance, means, spreads)
            return consume(nearest.numbers_of(queries), means, spreads)

        return self._search(points, depths, count_votes)

    def _next_copies(self) -> Ints:
        """Link each row of a pooled point to the next."""
        if not self.planted.is_pooled:
            return np.arange(0)
        order = np.argsort(self.planted.originals, kind="stable")
        rows, following = self.members.rows[order], np.full(self.sample.voters.means.shape[1], -1)
        following[rows[:-1]] = np.where(np.diff(self.planted.originals[order]) == 0, rows[1:], -1)
        return following

    def lister(self, depths: Ints) -> Callable[[Points, Ints, Ints, Floats], None]:
        """Give what writes points' nearest rows and their distances, at given places."""
        forest, next_copies = self.planted.forest, self._next_copies()

        def list_rows(points: Points, places: Ints, rows: Ints, distances: Floats) -> None:
            def write(queries: Queries, found: Found) -> None:
                shape, numbers = (len(queries.order), rows.shape[1]), nearest.numbers_of(queries)
                batch_rows, batch_distances = np.empty(shape, np.int64), np.zeros(shape)
                votes.list_rows(
                    queries, forest.n_dims, found, next_copies, batch_rows, batch_distances
                )
                if not forest.is_scaled:
                    batch_distances /= forest.units[points.groups[numbers] * forest.n_dims, None]
                rows[places[numbers]], distances[places[numbers]] = batch_rows, batch_distances

            self._search(points, depths, write)

        return list_rows
