"""From a job to its fitted models."""

import contextlib

import pyarrow as pa

from fastols.data.grouping.chunks import Chunk
from fastols.engine.small import is_small, solve_small
from fastols.errors import DataError
from fastols.fitting.analysis import Analysis
from fastols.fitting.cells import by_cell
from fastols.fitting.job import Job
from fastols.fitting.models import Models
from fastols.fitting.refinement import refine_models
from fastols.fitting.snapshot import take_snapshot
from fastols.fitting.states import gather_states

_THOROUGH_CELLS = 2**20


def _fit(
    job: Job, refine: bool, whole: Chunk | None
) -> tuple[list[pa.Array], Models, Chunk | None]:
    design = job.design
    is_lone = len(design.targets) == 1 and is_small(job.source.n_rows or 0, design.n_columns)
    if is_lone and not job.execution.progress and (small := whole or job.small_chunk()):
        settings = job.settings(thorough=True)
        if solved := solve_small(small.parts[0].numbers().columns, settings):
            return [], job.models(solved[0], settings, solved[1]), small
    gathered = cells.gather() if (cells := by_cell(job)) else None
    (keys, states), only_chunk, n_rows = gathered or gather_states(job)
    settings = job.settings(thorough=n_rows * design.n_columns <= _THOROUGH_CELLS)
    models = job.models(states.reshape(-1, states.shape[2]), settings)
    if refine and only_chunk:
        refine_models(job, keys, models, only_chunk)
    elif refine and not job.source.why_read_once:
        # Another library's stream may prove to be one-shot, and then keeps QR's accuracy.
        with contextlib.nullcontext() if job.source.files else contextlib.suppress(DataError):
            refine_models(job, keys, models, cells=cells if gathered else None)
    return keys, models, only_chunk


def narrower_job(job: Job, models: Models, is_part: bool = False) -> Job | None:
    """Give the job without levels that only dropped rows have, which leave every model aliased."""
    is_suspect = (
        job.design.factors
        and models.n_dropped.any()
        and not (models.rank == len(job.design.terms)).any()
    )
    return job.without_unused_levels(is_part) if is_suspect else None


def estimate(
    job: Job, refine: bool = True, is_part: bool = False, whole: Chunk | None = None
) -> tuple[Analysis, Chunk | None]:
    """Fit every model with the classical covariance. Give its chunk too, if there was only one.

    `whole` is all the rows, if the caller has them at hand. Only a small model uses it.
    """
    keys, models, only_chunk = _fit(job, refine, whole)
    if narrower := narrower_job(job, models, is_part):
        return estimate(narrower, refine, is_part)
    if only_chunk and job.source.is_in_memory:
        models.snapshot = take_snapshot(only_chunk.rows.columns.values())
    return Analysis(job, models, job.labels(keys)), only_chunk
