"""Results for rows that each use a different window's model."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastols.data.columns.rows import Rows
from fastols.data.sources.views import taken_rows
from fastols.engine import workers
from fastols.engine.buffers import empty, ranges
from fastols.engine.distributions import t_critical
from fastols.engine.projecting import Fitted, row_results
from fastols.fitting.analysis import Analysis
from fastols.fitting.fading import rescaled, with_effective_freedom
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


class Question(NamedTuple):
    """Some results that are wanted for each row, under the models of the window given for it."""

    job: Job
    windows: Ints
    results: Sequence[int]
    level: float | None = None
    with_noise: bool = False
    fading: Floats | None = None  # of each model, if the rows are new and so have not faded

    @property
    def needs_whiteners(self) -> bool:
        """Whether the estimates alone cannot answer it."""
        return not set(self.results) <= set(_FROM_ESTIMATES)


def _from_estimates(
    models: Models, rows: Rows, questions: Sequence[Question]
) -> Iterator[tuple[Floats, Flags]]:
    """Give each question's fitted values and residuals, and mark the rows that need more care.

    A task takes all the questions, so that the models come from memory once.
    """
    design = questions[0].job.design
    n_targets, n_columns = len(design.targets), design.n_columns
    outs = empty(len(questions), n_targets, len(_FROM_ESTIMATES), rows.n_rows)
    marks = empty(len(questions), n_targets, rows.n_rows, dtype=bool)

    def fill(span: slice) -> None:
        some_rows, (block,) = rows.take(span), aligned(n_columns * BLOCK_ROWS)
        for question, out, pending in zip(questions, outs, marks, strict=True):
            numbers = question.job.numbers(some_rows)
            for target, (fitted, residuals) in enumerate(out[:, :, span]):
                apply_estimates(
                    numbers.columns,
                    target,
                    n_targets,
                    question.windows[span],
                    models.solution,
                    block,
                    np.empty(LANES, np.int64),
                    fitted,
                    residuals,
                    pending[target, span],
                )

    workers.run(fill, rows.cut(max(_TASK_CELLS // n_columns, 1)), questions[0].job.threads)
    yield from zip(outs, marks.any(axis=1), strict=True)


def _from_whiteners(analysis: Analysis, rows: Rows, question: Question) -> Floats:
    job, windows, results, level, with_noise, fading = question
    n_targets = len(job.design.targets)
    out = empty(n_targets, len(results), rows.n_rows)
    used = ranges(np.maximum(windows, 0) * n_targets, np.full(len(windows), n_targets))
    models = analysis.models.select(used)
    is_absent = (windows == NO_WINDOW).repeat(n_targets) | np.isnan(models.rank)
    if fading is not None:
        unfaded = rescaled(analysis._replace(models=models), fading[used])
        models = with_effective_freedom(unfaded, fading[used]).models
    constants = model_constants(models)
    constants[is_absent, kinds.RANK] = np.nan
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
    analysis: Analysis, rows: Rows, questions: Sequence[Question]
) -> Iterator[dict[int, Floats]]:
    """Give each question's results, each shaped (targets, rows)."""
    if not (rows.n_rows and len(analysis.models.counts)):
        for job, _, results, *_ in questions:
            yield dict.fromkeys(results, np.full((len(job.design.targets), rows.n_rows), np.nan))
        return
    simple = [question for question in questions if not question.needs_whiteners]
    answers = _from_estimates(analysis.models, rows, simple)
    for question in questions:
        job, windows, results, *_ = question
        if question.needs_whiteners:
            out = _from_whiteners(analysis, rows, question)
        else:
            results, (out, pending) = _FROM_ESTIMATES, next(answers)
            if len(left := np.flatnonzero(pending)):
                again = Question(job, windows[left], results)
                out[:, :, left] = _from_whiteners(analysis, taken_rows(rows, left), again)
        rowwise.add_offsets(job, rows, results, out)
        yield {result: out[:, place] for place, result in enumerate(results)}
