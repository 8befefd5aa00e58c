"""The passes that refine ill-conditioned models."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Chunk
from fastols.data.sources.base import Source
from fastols.engine import workers
from fastols.engine.progress import Progress
from fastols.engine.refining import Refinement, needs_refining
from fastols.fitting.job import Job
from fastols.fitting.models import Models
from fastols.fitting.passes import Visit, visits_to
from fastols_kernels.layout import Floats, Ints

_MOST_REFINEMENTS = 4


def _refine_chunk(visits: list[Visit], refinement: Refinement, job: Job) -> None:
    def gradients(visit: Visit) -> Floats:
        numbers = visit.part.numbers()
        return refinement.sum_gradients(
            numbers.columns, visit.segments(len(job.design.targets)), visit.models
        )

    for sums, visit in zip(workers.run(gradients, visits, job.threads), visits, strict=True):
        refinement.add(sums, visit.models)


def _refining_pass(
    job: Job, chunks: Iterable[Chunk], refinement: Refinement, keys: list[pa.Array], models: Ints
) -> None:
    with Progress("Refining", job.source.n_rows, job.execution.progress and None) as progress:
        for chunk in chunks:
            _refine_chunk(visits_to(chunk, job.spec.grouping.names, keys, models), refinement, job)
            progress.advance(chunk.n_rows)


def _shard_gradients(source: Source, job: Job, refinement: Refinement, *visited: Any) -> Floats:
    job = job.on_shard(source)
    _refining_pass(job, job.chunks(), refinement, *visited)
    return refinement.totals


def refine_models(
    job: Job, all_keys: list[pa.Array], fitted: Models, chunks: Callable[[], Iterable[Chunk]]
) -> None:
    """Refine the ill-conditioned models, with a pass over the chunks for each step."""
    chosen = needs_refining(fitted.solution, fitted.settings)
    if not len(chosen):
        return
    n_targets = len(job.design.targets)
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
        if job.execution.dask:
            for totals in job.execution.dask.gather(
                job.source, _shard_gradients, job, refinement, keys, models
            ):
                refinement.add(np.array(totals), np.arange(len(totals)))
        else:
            _refining_pass(job, chunks(), refinement, keys, models)
        refinement.end_pass()
