"""Results for rows that each use a different window's model."""

from collections.abc import Sequence

import numpy as np

from fastols.data.columns.rows import Rows
from fastols.data.sources.views import taken_rows
from fastols.engine import workers
from fastols.engine.buffers import empty, ranges
from fastols.engine.distributions import t_critical
from fastols.engine.projecting import Fitted, row_results
from fastols.fitting.job import Job
from fastols.fitting.models import Models
from fastols.fitting.passes import model_constants
from fastols.inference import rowwise
from fastols_kernels.inference import rowwise as kinds
from fastols_kernels.layout import Flags, Floats, Ints, Segments, aligned
from fastols_kernels.linalg.reading import BLOCK_ROWS
from fastols_kernels.linear.applying import apply_estimates
from fastols_kernels.simd.primitives import LANES

NO_WINDOW = -1
_TASK_CELLS = 2**18
_FROM_ESTIMATES = (kinds.FITTED, kinds.RESIDUAL)


def _from_estimates(models: Models, job: Job, rows: Rows, windows: Ints, out: Floats) -> Flags:
    """Write the fitted values and the residuals, and mark the rows that need more care."""
    n_targets, n_columns = len(job.design.targets), job.design.n_columns
    pending = empty(n_targets, rows.n_rows, dtype=bool)

    def fill(span: slice) -> None:
        numbers, (block,) = job.numbers(rows.take(span)), aligned(n_columns * BLOCK_ROWS)
        for target, (fitted, residuals) in enumerate(out[:, :, span]):
            apply_estimates(
                numbers.columns,
                target,
                n_targets,
                windows[span],
                models.solution,
                block,
                np.empty(LANES, np.int64),
                fitted,
                residuals,
                pending[target, span],
            )

    workers.run(fill, rows.cut(max(_TASK_CELLS // n_columns, 1)), job.threads)
    return pending.any(axis=0)


def _from_whiteners(
    models: Models,
    job: Job,
    rows: Rows,
    windows: Ints,
    results: Sequence[int],
    level: float | None,
    with_noise: bool,
) -> Floats:
    n_targets = len(job.design.targets)
    out = empty(n_targets, len(results), rows.n_rows)
    models = models.select(
        ranges(np.maximum(windows, 0) * n_targets, np.full(len(windows), n_targets))
    )
    constants = model_constants(models)
    constants[(windows == NO_WINDOW).repeat(n_targets), kinds.RANK] = np.nan
    if level is not None:
        constants[:, kinds.CRITICAL] = t_critical(level, models.df_inference)

    def fill(span: slice) -> None:
        numbers, bounds = job.numbers(rows.take(span)), np.arange(span.stop - span.start + 1)
        for target in range(n_targets):
            chosen = np.arange(span.start, span.stop) * n_targets + target
            fitted = Fitted(
                numbers.columns,
                Segments(bounds[:-1], bounds[1:], chosen, target, target + 1, n_targets),
                models.packed_whiteners(chosen),
                constants[chosen],
                job.spec.frequency,
                numbers.owners,
            )
            row_results(
                fitted,
                results,
                out[target],
                span.start,
                matrices=None if level is None else models.meats(chosen),
                predicting=job.predicting,
                with_noise=with_noise,
            )

    workers.run(fill, rows.cut(max(_TASK_CELLS // job.design.n_columns**2, 1)), job.threads)
    return out


def window_results(
    models: Models,
    job: Job,
    rows: Rows,
    windows: Ints,
    results: Sequence[int],
    level: float | None = None,
    with_noise: bool = False,
) -> dict[int, Floats]:
    """Give some results of each row under its window's models, each shaped (targets, rows)."""
    if not (rows.n_rows and len(models.counts)):
        return dict.fromkeys(results, np.full((len(job.design.targets), rows.n_rows), np.nan))
    if set(results) <= set(_FROM_ESTIMATES):
        results, out = _FROM_ESTIMATES, empty(len(job.design.targets), 2, rows.n_rows)
        left = np.flatnonzero(_from_estimates(models, job, rows, windows, out))
        if len(left):
            out[:, :, left] = _from_whiteners(
                models, job, taken_rows(rows, left), windows[left], results, None, False
            )
    else:
        out = _from_whiteners(models, job, rows, windows, results, level, with_noise)
    rowwise.add_offsets(job, rows, results, out)
    return {result: out[:, place] for place, result in enumerate(results)}
