"""The passes that refine ill-conditioned models."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Chunk
from fastols.engine import workers
from fastols.engine.refining import Refinement, needs_refining
from fastols.fitting.cells import ByCell
from fastols.fitting.job import Job
from fastols.fitting.models import Models
from fastols.fitting.passes import Visit, visits_to
from fastols.fitting.reducing import reduce_chunks
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.linear import refine

_MOST_REFINEMENTS = 4


class _Gradients(NamedTuple):
    """Rows of sums, and the model that each belongs to, or -1."""

    sums: Floats
    models: Ints


def _chunk_gradients(
    refinement: Refinement,
    cells: ByCell | None,
    keys: list[pa.Array],
    models: Ints,
    chunk: Chunk,
    job: Job,
) -> list[_Gradients]:
    if cells:
        found = cells.gradients(refinement.solution, keys, models, chunk, job)
        return list(map(_Gradients._make, found))

    def gradients(visit: Visit) -> _Gradients:
        numbers, segments = visit.part.numbers(), visit.segments(len(job.design.targets))
        sums = refinement.sum_gradients(numbers.columns, segments, visit.models)
        return _Gradients(sums, visit.models)

    visits = visits_to(chunk, job.spec.grouping.names, keys, models)
    return workers.run(gradients, visits, job.threads)


def _merge_gradients(pieces: Sequence[list[_Gradients]], job: Job) -> list[_Gradients]:
    parts = [part for piece in pieces for part in piece]
    if len(parts) < 2:
        return parts
    models = np.unique(np.concatenate([part.models[part.models >= 0] for part in parts]))
    totals = np.zeros((len(models), parts[0].sums.shape[1]))
    for part in parts:
        places = np.where(part.models < 0, -1, np.searchsorted(models, part.models))
        refine.add_sums(part.sums, places, totals)
    return [_Gradients(totals, models)]


def refine_models(
    job: Job,
    all_keys: list[pa.Array],
    fitted: Models,
    at_hand: Chunk | None = None,
    cells: ByCell | None = None,
) -> None:
    """Refine ill-conditioned models, with a pass for each step. A chunk at hand has all rows."""
    chosen = needs_refining(fitted.solution, fitted.settings)
    if not len(chosen):
        return
    n_targets, job = len(job.design.targets), cells.job if cells else job
    refinement = Refinement(chosen, fitted.states, fitted.solution, fitted.settings, job.threads)
    groups = chosen // n_targets
    is_first = np.diff(groups, prepend=-1) > 0
    places = (np.cumsum(is_first) - 1) * n_targets + chosen % n_targets
    keys = keying.take(all_keys, groups[is_first]) if all_keys else []
    for _ in range(_MOST_REFINEMENTS):
        unfinished = refinement.unfinished()
        if not len(unfinished):
            break
        models = np.full((np.count_nonzero(is_first), n_targets), -1)
        models.reshape(-1)[places[unfinished]] = unfinished
        of_chunk = functools.partial(_chunk_gradients, refinement, cells, keys, models)
        for part in reduce_chunks(job, "Refining", of_chunk, _merge_gradients, at_hand=at_hand)[0]:
            refinement.add(np.require(part.sums, requirements="W"), part.models.copy())
        refinement.end_pass()
