"""Robust covariances: heteroscedasticity-consistent, clustered, and Newey and West's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.cluster import Cluster
from fastols.data.grouping import keys as keying
from fastols.data.grouping.windows import Part, Window
from fastols.data.sources.base import Source
from fastols.engine import projecting, scoring
from fastols.engine.buffers import as_slice, empty
from fastols.errors import ArgumentError, check_choice
from fastols.fitting.analysis import Analysis
from fastols.fitting.models import Models, Robust, positive
from fastols.fitting.passes import Pass, Visit, check_unchanged
from fastols.spec.arguments import whole_number
from fastols_kernels.inference.projection import N_TALLIES, ROWS_SEEN
from fastols_kernels.layout import N_ROWS, Flags, Floats, Ints

_LEVERAGE_POWERS = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}
_UNMERGED_CELLS = 2**20


class Covariance(NamedTuple):
    """The covariance that a call asks for."""

    kind: str
    lags: int | None

    @property
    def purpose(self) -> str | None:
        """Why it needs a second pass, if it does."""
        return None if self.kind == "classical" else f"cov={self.kind!r}"


_CLASSICAL = Covariance("classical", None)


def check_covariance(cov: Any, cluster: Any, lags: Any) -> Covariance:
    """Check that the covariance's arguments go together."""
    if cluster is lags is None and cov == "classical":
        return _CLASSICAL
    check_choice("cov", cov, ("classical", *_LEVERAGE_POWERS, "cluster", "HAC"))
    for argument, value, kind in (("cluster", cluster, "cluster"), ("lags", lags, "HAC")):
        if (value is None) == (cov == kind):
            raise ArgumentError(f"cov={kind!r} and {argument}= go together. Pass both, or neither.")
    return Covariance(cov, None if lags is None else whole_number("lags", lags, 0))


class _Sandwiches:
    """Each model's meat and unit errors. One that lies in one segment is finished in its task."""

    def __init__(self, models: Models) -> None:
        self._models, self._n_columns = models, len(models.settings.precision)
        self.n_clusters = np.zeros(len(models.states))
        self.meats = empty(len(self._models.states), (self._n_columns - 1) ** 2)
        self.errors = empty(*self._models.solution.errors.shape)
        self.has_meat = np.zeros(len(self.meats), bool)
        self._has_errors = self.has_meat.copy()

    def split(self, visit: Visit, tallies: Floats) -> tuple[Flags, Flags]:
        """Mark the segments that have rows of a model, and those that have all of its rows."""
        n_seen = tallies[:, ROWS_SEEN]  # which is 0 where there is no model
        is_used = n_seen > 0
        return is_used, is_used & (n_seen == self._models.states[:, N_ROWS][visit.models])

    def _errors(self, bases: Floats, meats: Floats) -> Floats:
        return projecting.robust_unit_errors(bases, meats, self._n_columns, self.errors.shape[1])

    def set_whole(self, visit: Visit, is_whole: Flags, bases: Floats, meats: Floats) -> None:
        """Finish the models of the marked segments. Safe on any thread."""
        segments = as_slice(is_whole.nonzero()[0])
        models = as_slice(visit.models[segments])
        self.meats[models] = meats[segments]
        self.errors[models] = self._errors(bases[segments], meats[segments])
        self.has_meat[models] = self._has_errors[models] = True

    def add(self, models: Ints, meats: Floats) -> None:
        """Add to some models' meats."""
        if not len(models):
            return
        self.meats[models[~self.has_meat[models]]] = 0
        self.has_meat[models] = True
        np.add.at(self.meats, models, meats)

    def add_counted(self, models: Ints, sums: Floats) -> None:
        """Add to some distinct models' meats, and from the last column to their clusters."""
        self.add(models, sums[:, :-1])
        self.n_clusters[models] += sums[:, -1]

    def set_all(self, meats: Floats) -> None:
        """Take every model's meat."""
        self.meats, self.has_meat[:] = meats, True

    def finish(self) -> None:
        """Compute the errors that are left."""
        is_perfect = self._models.rse == 0  # its residuals are rounding
        if not len(rest := (~self._has_errors | is_perfect).nonzero()[0]):
            return
        self.meats[~self.has_meat] = np.nan
        if np.count_nonzero(is_perfect):
            self.meats[is_perfect] = np.eye(self._n_columns - 1).ravel()
        self.errors[rest] = self._models.for_some(
            lambda rows: self._errors(self._models.packed_bases(rows), self.meats[rows]), rest
        )


def _sum_rows(second: Pass, power: int, sandwiches: _Sandwiches) -> None:
    def visit_part(visit: Visit) -> tuple[Ints, Floats]:
        fitted = second.fitted(visit)
        meats, tallies = projecting.row_meats(fitted, power)
        second.note(visit, tallies)
        is_used, is_whole = sandwiches.split(visit, tallies)
        sandwiches.set_whole(visit, is_whole, fitted.bases, meats)
        is_open = is_used ^ is_whole
        return visit.models[is_open], meats[is_open]

    for _, visits in second.windows():
        for models, meats in second.run(visit_part, visits):
            sandwiches.add(models, meats)


class _Sums(NamedTuple):
    """Sums that may go on in other segments, such as those of a cluster's scores."""

    keys: list[pa.Array]  # the model, and perhaps the cluster
    sums: Floats


def _merged(pieces: Sequence[_Sums]) -> _Sums:
    places, keys = keying.rank(keying.concatenate([own for own, _ in pieces]))
    sums = np.zeros((len(keys[0]), pieces[0][1].shape[1]))
    for index, column in enumerate(np.concatenate([own for _, own in pieces]).T):
        sums[:, index] = np.bincount(places, column, len(sums))
    return _Sums(keys, sums)


def _sum_clusters(second: Pass, sandwiches: _Sandwiches) -> list[_Sums]:
    """Finish the models that lie in one segment, and give the sums of the others' clusters."""
    size, n_clusters = second.job.design.n_columns - 1, sandwiches.n_clusters
    pieces: list[_Sums] = []

    def visit_part(clusters_of: Callable[[Part], pa.Array], visit: Visit) -> _Sums | None:
        fitted, clusters = second.fitted(visit), [clusters_of(visit.part)]
        scores, tallies = projecting.row_scores(fitted)
        second.note(visit, tallies)
        is_used, is_whole = sandwiches.split(visit, tallies)
        codes, n_codes = keying.exact_codes(clusters)
        meats, counts, cells = scoring.sum_clusters(
            scores, size, visit.part.bounds, is_used, is_whole, codes, n_codes
        )
        sandwiches.set_whole(visit, is_whole, fitted.bases, meats)
        n_clusters[visit.models[is_whole]] = counts[is_whole]
        if not len(cells.rows):
            return None
        return _Sums(
            [pa.array(visit.models[cells.segments]), *keying.take(clusters, cells.rows)], cells.sums
        )

    for window, visits in second.windows():
        clusters_of = window.by_part(second.job.roles["cluster"])
        pieces += filter(None, second.run(functools.partial(visit_part, clusters_of), visits))
        n_unmerged = sum(len(piece.sums) for piece in pieces[1:])
        if pieces and n_unmerged > max(len(pieces[0].sums), _UNMERGED_CELLS):
            pieces = [_merged(pieces)]
    return pieces


def _closed(pieces: Sequence[_Sums], size: int) -> _Sums:
    """Give each model's meat and then its count of clusters, from all the sums of its clusters."""
    (owners, *_), sums = _merged(pieces)
    models, places, counts = np.unique(owners, return_inverse=True, return_counts=True)
    return _Sums(
        [pa.array(models)],
        np.column_stack([scoring.meats_of_cells(sums, size, places, len(models)), counts]),
    )


def _sum(second: Pass, covariance: Covariance, sandwiches: _Sandwiches) -> list[_Sums]:
    if covariance.lags is not None:
        sums = scoring.MovingSums(second.models.n, covariance.lags, second.job.design.n_columns - 1)
        second.in_row_order(projecting.row_scores, sums.add)
        sandwiches.set_all(sums.meats())
    elif covariance.kind == "cluster":
        return _sum_clusters(second, sandwiches)
    else:
        _sum_rows(second, _LEVERAGE_POWERS[covariance.kind], sandwiches)
    return []


def _shard_sums(source: Source, analysis: Analysis, covariance: Covariance) -> tuple[Any, Any]:
    """Give each model's meat, count of clusters and tallies, and the sums of open clusters."""
    job, models, labels = analysis.on_shard(source)
    second, sandwiches = Pass(job, models, labels.keys, ""), _Sandwiches(models)
    pieces = _sum(second, covariance, sandwiches)
    own = np.flatnonzero(second.seen[ROWS_SEEN])
    meats = np.where(sandwiches.has_meat[own, None], sandwiches.meats[own], 0)
    sums = np.column_stack([meats, sandwiches.n_clusters[own], second.seen[:, own].T])
    return _Sums([pa.array(own)], sums), _merged(pieces) if pieces else None


def _sum_on_cluster(
    analysis: Analysis, covariance: Covariance, cluster: Cluster, sandwiches: _Sandwiches
) -> list[_Sums]:
    shards = cluster.map(analysis.job.source, _shard_sums, analysis, covariance)
    seen = np.zeros((N_TALLIES, len(sandwiches.meats)))
    for (models,), sums in cluster.merge_by_key(cluster.part(shards, 0), _merged):
        sandwiches.add_counted(np.asarray(models), sums[:, :-N_TALLIES])
        seen[:, models] = sums[:, -N_TALLIES:].T
    check_unchanged(analysis.models, seen, str(covariance.purpose))
    if covariance.kind != "cluster":
        return []
    close = functools.partial(_closed, size=analysis.job.design.n_columns - 1)
    return cluster.merge_by_key(cluster.part(shards, 1), _merged, last=close)


def _on_worker(source: Source, analysis: Analysis, covariance: Covariance) -> Robust:
    return robust_covariance(analysis.on_shard(source), covariance, None)


def robust_covariance(analysis: Analysis, covariance: Covariance, at_hand: Window | None) -> Robust:
    """Make the pass that a robust covariance needs. A window at hand holds all the rows."""
    (job, models, labels), (kind, lags) = analysis, covariance
    if job.cluster and kind == "HAC":  # it depends on the order of all the rows
        return job.cluster.run_whole(job.source, _on_worker, analysis, covariance)
    if kind == "HAC" and "order_by" in job.roles:
        job, at_hand = job.in_order(job.roles["order_by"]), None
    sandwiches, df, name, correction = _Sandwiches(models), models.df_resid, kind, None
    if job.cluster:
        closed = _sum_on_cluster(analysis, covariance, job.cluster, sandwiches)
    else:
        pieces = _sum(
            Pass(job, models, labels.keys, f"cov={kind!r}", at_hand), covariance, sandwiches
        )
        closed = [_closed(pieces, job.design.n_columns - 1)] if pieces else []
    for (owners,), sums in closed:
        sandwiches.add_counted(np.asarray(owners), sums)
    if lags is not None:
        name = f"Newey-West, with {lags} lags"
    elif kind == "cluster":
        df, name = positive(sandwiches.n_clusters - 1), f"clustered by {job.roles['cluster']}"
        correction = sandwiches.n_clusters / df * (models.n - 1) / positive(models.df_resid)
    elif kind == "HC1":
        correction = models.n / positive(df)
    sandwiches.finish()
    meats, errors = sandwiches.meats, sandwiches.errors
    with np.errstate(all="ignore"):
        if correction is not None:
            meats *= correction[:, None]
        errors *= (models.rse if correction is None else models.rse * np.sqrt(correction))[:, None]
    errors[np.isnan(models.solution.estimates)] = np.nan
    return Robust(meats, errors, df, name)
