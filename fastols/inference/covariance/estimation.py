"""Runs any covariance's pass over the rows, on threads or on Dask, and gives its errors."""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fastols.data.dask import DaskRunner
from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Chunk
from fastols.data.sources.base import Source
from fastols.fitting.analysis import Analysis
from fastols.fitting.models import Robust
from fastols.fitting.passes import Pass, check_unchanged
from fastols.inference.covariance.base import Covariance, Partial
from fastols.inference.covariance.meats import Meats, Terms
from fastols_kernels.inference.projection import N_TALLIES, ROWS_SEEN


def _accumulate(
    analysis: Analysis, covariance: Covariance, at_hand: Chunk | None = None
) -> tuple[Pass, Meats, Partial | None]:
    job, models, labels = analysis
    order_by = job.spec.roles.get("order_by") if covariance.needs_order else None
    second = Pass(job, models, labels.keys, covariance.purpose, at_hand, order_by)
    meats = Meats(models)
    return second, meats, covariance.accumulate(second, meats)


def _meats_on_threads(analysis: Analysis, covariance: Covariance, at_hand: Chunk | None) -> Meats:
    _, meats, partial = _accumulate(analysis, covariance, at_hand)
    if partial:
        meats.add(covariance.finish(partial, analysis.job.design.n_columns - 1))
    return meats


def _shard_sums(
    source: Source, analysis: Analysis, covariance: Covariance
) -> tuple[Partial, Partial | None]:
    """Give the meat, the count and the tallies of each of a shard's models, and what is partial."""
    second, meats, partial = _accumulate(analysis.on_shard(source), covariance)
    models = np.flatnonzero(second.seen[ROWS_SEEN])
    values = np.where(meats.has_value[models, None], meats.values[models], 0)
    sums = np.column_stack([values, meats.counts[models], second.seen[:, models].T])
    return Partial([pa.array(models)], sums), partial


def _merge_by_model(pieces: Sequence[Partial]) -> Partial:
    places, models = keying.rank(keying.concatenate([keys for keys, _ in pieces]))
    totals = np.zeros((len(models[0]), pieces[0][1].shape[1]))
    np.add.at(totals, places, np.concatenate([sums for _, sums in pieces]))
    return Partial(models, totals)


def _merge_and_finish(pieces: Sequence[Partial], covariance: Covariance, size: int) -> Terms:
    return covariance.finish(covariance.merge(pieces), size)


def _meats_on_dask(analysis: Analysis, covariance: Covariance, dask: DaskRunner) -> Meats:
    shards = dask.map(analysis.job.source, _shard_sums, analysis, covariance)
    meats, seen = Meats(analysis.models), np.zeros((N_TALLIES, len(analysis.labels)))
    for (keys,), sums in dask.merge_by_key(dask.part(shards, 0), _merge_by_model):
        models = np.asarray(keys)
        meats.add(Terms(models, sums[:, : -N_TALLIES - 1], sums[:, -N_TALLIES - 1]))
        seen[:, models] = sums[:, -N_TALLIES:].T
    check_unchanged(analysis.models, seen, covariance.purpose)
    size = analysis.job.design.n_columns - 1
    last = functools.partial(_merge_and_finish, covariance=covariance, size=size)
    for terms in dask.merge_by_key(dask.part(shards, 1), covariance.merge, last=last):
        meats.add(terms)
    return meats


def _on_one_worker(source: Source, analysis: Analysis, covariance: Covariance) -> Robust:
    return robust_covariance(analysis.on_shard(source), covariance, None)


def robust_covariance(analysis: Analysis, covariance: Covariance, at_hand: Chunk | None) -> Robust:
    """Make the pass that a covariance needs. A chunk at hand holds all the rows."""
    job, models, _ = analysis
    if not job.execution.dask:
        meats = _meats_on_threads(analysis, covariance, at_hand)
    elif covariance.needs_order:
        return job.execution.dask.run_whole(job.source, _on_one_worker, analysis, covariance)
    else:
        meats = _meats_on_dask(analysis, covariance, job.execution.dask)
    meats.finish()
    values, errors, scale = meats.values, meats.unit_errors, models.rse
    with np.errstate(all="ignore"):
        if (correction := covariance.correction(models, meats.counts)) is not None:
            values *= correction[:, None]
            scale = scale * np.sqrt(correction)
        errors *= scale[:, None]
    errors[np.isnan(models.solution.estimates)] = np.nan
    df = covariance.degrees_of_freedom(models, meats.counts)
    return Robust(values, errors, df, covariance.name(job, models, meats.counts))
