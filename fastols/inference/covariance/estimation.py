"""Runs any covariance's pass over the rows, on threads or on Dask, and gives its errors."""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fastols.data.grouping.chunks import Chunk
from fastols.fitting.analysis import Analysis
from fastols.fitting.models import Robust
from fastols.fitting.passes import Pass, check_unchanged
from fastols.fitting.reducing import runner_of, sum_by_key
from fastols.inference.covariance.base import Covariance, Partial
from fastols.inference.covariance.meats import Meats, Terms
from fastols_kernels.inference.projection import N_TALLIES, ROWS_SEEN


def _accumulate(
    analysis: Analysis, covariance: Covariance, at_hand: Chunk | None = None
) -> tuple[Pass, Meats, Partial | None]:
    second, meats = covariance.open_pass(analysis, at_hand), Meats(analysis.models)
    return second, meats, covariance.accumulate(second, meats)


def _shard_sums(analysis: Analysis, covariance: Covariance) -> tuple[Partial, Partial | None]:
    """Give the meat, the count and the tallies of each of a shard's models, and what is partial."""
    second, meats, partial = _accumulate(analysis, covariance)
    models = np.flatnonzero(second.seen[ROWS_SEEN])
    values = np.where(meats.has_value[models, None], meats.values[models], 0)
    sums = np.column_stack([values, meats.counts[models], second.seen[:, models].T])
    return Partial([pa.array(models)], sums), partial


def _merge_and_finish(pieces: Sequence[Partial], covariance: Covariance, size: int) -> Terms:
    return covariance.finish(covariance.merge(pieces), size)


def _meats_of_shards(analysis: Analysis, covariance: Covariance) -> Meats:
    shards = runner_of(analysis.job).map(analysis, _shard_sums, covariance)
    meats, seen = Meats(analysis.models), np.zeros((N_TALLIES, len(analysis.labels)))
    for (keys,), sums in shards.part(0).merge_by_key(sum_by_key):
        models = np.asarray(keys)
        meats.add(Terms(models, sums[:, : -N_TALLIES - 1], sums[:, -N_TALLIES - 1]))
        seen[:, models] = sums[:, -N_TALLIES:].T
    check_unchanged(analysis.models, seen, covariance.purpose)
    size = analysis.job.design.n_columns - 1
    last = functools.partial(_merge_and_finish, covariance=covariance, size=size)
    for terms in shards.part(1).merge_by_key(covariance.merge, last=last):
        meats.add(terms)
    return meats


def _meats_of_all_rows(analysis: Analysis, covariance: Covariance, at_hand: Chunk | None) -> Meats:
    _, meats, partial = _accumulate(analysis, covariance, at_hand)
    if partial:
        meats.add(covariance.finish(partial, analysis.job.design.n_columns - 1))
    return meats


def sum_meats(analysis: Analysis, at_hand: Chunk | None, covariance: Covariance) -> Meats:
    """Make one pass. A chunk at hand holds all the rows."""
    runner = runner_of(analysis.job)
    if runner.is_local or covariance.needs_order:
        return runner.run_whole(analysis, _meats_of_all_rows, covariance, at_hand)
    return _meats_of_shards(analysis, covariance)


def robust_covariance(analysis: Analysis, covariance: Covariance, at_hand: Chunk | None) -> Robust:
    """Make the passes that a covariance needs, and give its errors."""
    job, models, _ = analysis
    return covariance.estimate(job, models, functools.partial(sum_meats, analysis, at_hand))
