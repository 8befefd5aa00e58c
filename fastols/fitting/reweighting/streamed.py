"""Fits models that are too large for the cache, with a pass over the rows for each sweep."""

import functools
from collections.abc import Sequence

import numpy as np

from fastols.data.grouping.chunks import Chunk
from fastols.engine import reweighting, workers
from fastols.fitting.job import Job
from fastols.fitting.passes import Visit
from fastols.fitting.reducing import reduce_chunks
from fastols.fitting.reweighting.job import Extras, ReweightedJob
from fastols.fitting.reweighting.outcomes import Outcomes, Start
from fastols_kernels.layout import Ints, Segments
from fastols_kernels.reweighted import records
from fastols_kernels.reweighted.fitting import Sums, Tables


def _sweep_chunk(
    start: Start,
    slots: Ints,
    tables: Tables,
    extras: Extras | None,
    chunk: Chunk,
    job: ReweightedJob,
) -> Sums:
    extras, n_targets = extras or job.extras(chunk), len(job.design.targets)
    with_bins = records.MEASURE in tables.records[:, records.PHASE]

    def sweep_part(visit: Visit) -> tuple[Ints, Sums]:
        part, is_wanted = visit.part, visit.models >= 0
        numbers, models = part.numbers(), visit.models[is_wanted]
        others = extras.numbers(part.span) if extras else numbers
        edges = part.bounds[:-1][is_wanted], part.bounds[1:][is_wanted]
        segments = Segments(*edges, models, visit.target, visit.target + 1, n_targets)
        return models, reweighting.sweep_segments(
            numbers.columns, others.columns, segments, start.settings, tables, with_bins
        )

    totals = reweighting.new_sums(len(tables.records), start.n_columns, with_bins)
    cost = chunk.n_rows * n_targets * start.n_columns**2
    for models, sums in workers.run(sweep_part, start.visits(chunk, job, slots), job.threads, cost):
        reweighting.add_sums(totals, models, sums)
    return totals


def _merge(pieces: Sequence[Sums], _: Job) -> Sums:
    totals = Sums._make(map(np.array, pieces[0]))
    for piece in pieces[1:]:
        reweighting.add_sums(totals, np.arange(len(totals.tallies)), piece)
    return totals


def fit_by_passes(
    start: Start, job: ReweightedJob, chosen: Ints, at_hand: Chunk | None, out: Outcomes
) -> None:
    """Fit the chosen models, into their rows of `out`."""
    tables = start.tables(chosen, records.record_size(start.n_columns))
    extras = job.extras(at_hand) if at_hand else None
    reweighting.advance_models(start.settings, tables, None)
    while len(unfinished := np.flatnonzero(reweighting.is_unfinished(tables))):
        slots = np.full(len(start.models.rank), -1)
        slots[chosen[unfinished]] = unfinished
        of_chunk = functools.partial(_sweep_chunk, start, slots, tables, extras)
        sums, _, _ = reduce_chunks(job, "Reweighting", of_chunk, _merge, at_hand=at_hand)
        reweighting.advance_models(start.settings, tables, Sums._make(map(np.array, sums)))
    out.fill(chosen, Outcomes.of(tables))
