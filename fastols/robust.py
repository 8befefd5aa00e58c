"""Robust covariances: heteroscedasticity-consistent, clustered, and Newey and West's."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastols.analysis import Analysis
from fastols.arguments import whole_number
from fastols.data import keys as keying
from fastols.data.rows import one_array
from fastols.engine import projecting, scoring
from fastols.engine.buffers import as_slice, empty
from fastols.errors import ArgumentError, check_choice
from fastols.models import Robust, positive
from fastols.passes import Pass, Visit
from fastols_kernels.layout import N_ROWS, Flags, Floats, Ints
from fastols_kernels.projection import ROWS_SEEN
from fastols_kernels.rowwise import COUNT, NORMALISED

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


def check_covariance(cov: Any, cluster: Any, lags: Any) -> Covariance:
    """Check that the covariance's arguments go together."""
    check_choice("cov", cov, ("classical", *_LEVERAGE_POWERS, "cluster", "HAC"))
    for argument, value, kind in (("cluster", cluster, "cluster"), ("lags", lags, "HAC")):
        if (value is None) == (cov == kind):
            raise ArgumentError(f"cov={kind!r} and {argument}= go together. Pass both, or neither.")
    return Covariance(cov, None if lags is None else whole_number("lags", lags, 0))


def _row_meats(second: Pass, power: int) -> tuple[Floats, Floats, Flags]:
    """Give the meats, and the unit errors of the marked models, whose rows lay in one segment."""
    models, n_columns = second.models, second.job.design.n_columns
    meats, errors = (
        empty(len(models.states), (n_columns - 1) ** 2),
        empty(*models.solution.errors.shape),
    )
    is_whole, is_begun = np.zeros((2, len(meats)), bool)

    def visit_part(visit: Visit) -> tuple[Ints, Floats]:
        fitted = second.fitted(visit)
        own_meats, tallies = projecting.row_meats(fitted, power)
        second.note(visit, tallies)
        whole = (tallies[:, ROWS_SEEN] == models.states[visit.models, N_ROWS]) & (visit.models >= 0)
        segments, numbers = as_slice(np.flatnonzero(whole)), as_slice(visit.models[whole])
        meats[numbers], is_whole[numbers] = own_meats[segments], True
        errors[numbers] = projecting.robust_unit_errors(
            fitted.bases[segments], own_meats[segments], n_columns, errors.shape[1]
        )
        split = ~whole & (visit.models >= 0) & (tallies[:, ROWS_SEEN] > 0)
        return visit.models[split], own_meats[split]

    for _, visits in second.windows():
        for numbers, parts in second.run(visit_part, visits):
            meats[numbers[~is_begun[numbers]]] = 0
            is_begun[numbers] = True
            np.add.at(meats, numbers, parts)
    meats[~(is_whole | is_begun)] = np.nan
    return meats, errors, is_whole


class _Cells(NamedTuple):
    """Sums of scores, each for one model and cluster."""

    keys: list[pa.Array]
    sums: Floats


def _merged(pieces: Sequence[_Cells]) -> _Cells:
    places, keys = keying.rank(keying.concatenate([piece.keys for piece in pieces]))
    columns = np.concatenate([piece.sums for piece in pieces]).T
    return _Cells(
        keys,
        np.column_stack([np.bincount(places, column, len(keys[0])) for column in columns]).astype(
            float
        ),
    )


def _cluster_meats(second: Pass) -> tuple[Floats, Floats]:
    """Give the meats and the numbers of clusters."""
    models, size = second.models, second.job.design.n_columns - 1
    meats, n_clusters = np.zeros((len(models.states), size**2)), np.zeros(len(models.states))
    pieces: list[_Cells] = []

    def finish(sums: Floats, owners: Ints) -> None:
        scoring.add_cells(sums, owners, meats)
        np.add.at(n_clusters, owners, 1.0)

    def visit_part(codes: Ints, clusters: pa.Array, visit: Visit) -> _Cells:
        values = second.values(visit, (COUNT, NORMALISED))
        segments, examples, sums = scoring.sum_clusters(
            values, visit.part.bounds, codes[visit.part.span], len(clusters)
        )
        # A model that lies in one segment is finished here. The others' clusters may go on.
        used = np.add.reduceat(values[0] > 0, visit.part.bounds[:-1], dtype=np.int64)
        whole, owners = (
            (used == models.states[visit.models, N_ROWS])[segments],
            visit.models[segments],
        )
        finish(sums[as_slice(np.flatnonzero(whole))], owners[whole])
        return _Cells([pa.array(owners[~whole]), clusters.take(examples[~whole])], sums[~whole])

    for window, visits in second.windows():
        codes, (clusters,) = keying.rank(
            [one_array(window.rows.columns[second.job.roles["cluster"]])]
        )
        pieces += second.run(
            functools.partial(visit_part, window.to_sorted_order(codes), clusters), visits
        )
        if pieces and sum(len(piece.sums) for piece in pieces[1:]) > max(
            len(pieces[0].sums), _UNMERGED_CELLS
        ):
            pieces = [_merged(pieces)]
    if pieces:
        cells = _merged(pieces)
        finish(cells.sums, np.array(cells.keys[0]))
    return scoring.symmetric(meats, size), n_clusters


def _moving_meats(second: Pass, lags: int) -> Floats:
    sums = scoring.MovingSums(second.models.n, lags, second.job.design.n_columns - 1)
    second.in_row_order((COUNT, NORMALISED), sums.add)
    return sums.meats()


def robust_covariance(analysis: Analysis, covariance: Covariance) -> Robust:
    """Make the pass that a robust covariance needs."""
    job, models, labels = analysis
    kind, df, name = covariance.kind, models.df_resid, covariance.kind
    second = Pass(
        job.in_order(job.roles.get("order_by")) if kind == "HAC" else job,
        models,
        labels.keys,
        f"cov={kind!r}",
    )
    errors, is_done, correction = (
        empty(*models.solution.errors.shape),
        np.zeros(len(df), bool),
        None,
    )
    if covariance.lags is not None:
        meats, name = (
            _moving_meats(second, covariance.lags),
            f"Newey-West, with {covariance.lags} lags",
        )
    elif kind == "cluster":
        meats, n_clusters = _cluster_meats(second)
        df, name = positive(n_clusters - 1), f"clustered by {job.roles['cluster']}"
        correction = n_clusters / df * (models.n - 1) / positive(models.df_resid)
    else:
        meats, errors, is_done = _row_meats(second, _LEVERAGE_POWERS[kind])
        correction = models.n / positive(df) if kind == "HC1" else None
    is_perfect = models.rse == 0  # its residuals are rounding
    meats[is_perfect] = np.eye(job.design.n_columns - 1).ravel()
    rest = np.flatnonzero(~is_done | is_perfect)
    errors[rest] = models.for_bases(
        lambda basis, rows: projecting.robust_unit_errors(
            basis.packed, meats[rows], job.design.n_columns, errors.shape[1]
        ),
        rest,
    )
    with np.errstate(all="ignore"):
        if correction is not None:
            meats *= correction[:, None]
        errors *= (models.rse if correction is None else models.rse * np.sqrt(correction))[:, None]
    errors[np.isnan(models.solution.estimates)] = np.nan
    return Robust(meats, errors, df, name)
