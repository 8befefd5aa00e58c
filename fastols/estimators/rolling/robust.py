"""Robust errors for windows, whose rows are copied side by side to make the groups of `ols`."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.columns.numbers import as_floats
from fastols.data.grouping.chunks import Grouping
from fastols.data.grouping.ordering import Series
from fastols.data.sources.base import MemorySource
from fastols.data.sources.views import taken_rows
from fastols.engine import workers
from fastols.engine.buffers import check_fits, ranges
from fastols.engine.progress import Progress
from fastols.errors import ArgumentError
from fastols.estimators.rolling.series import Sliding
from fastols.fitting.analysis import Analysis
from fastols.fitting.job import Job
from fastols.fitting.labels import Labels
from fastols.fitting.models import Models, Robust
from fastols.inference.covariance import Covariance, robust_covariance
from fastols_kernels.layout import Ints

_WINDOW, _WEIGHT = "\0window", "\0weight"
_BATCH_CELLS = 2**21
_MOST_ROWS = 10**11


def _side_by_side(job: Job, series: Series, sliding: Sliding, starts: Ints, stops: Ints) -> Job:
    """Give a job that has a group for each of some windows, with a copy of its rows."""
    sizes = stops - starts
    places = ranges(starts, sizes)
    spec = job.spec._replace(grouping=Grouping(), key_fields=[])
    names = spec.inputs(with_targets=True)
    rows = series.rows._replace(columns={name: series.rows.columns[name] for name in names})
    columns = dict(taken_rows(rows, series.input_rows(places)).columns)
    columns[_WINDOW] = pa.chunked_array([np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)])
    spec = spec._replace(grouping=Grouping((_WINDOW,)), key_fields=[pa.field(_WINDOW, pa.int32())])
    if sliding.decay:
        # A weight of zero would drop a row that the window counts.
        left = np.exp(np.maximum(sliding.decay.logs(places, np.repeat(stops - 1, sizes)), -600))
        weights = left if spec.weights is None else left * as_floats(columns[spec.weights])
        columns[_WEIGHT], spec = pa.chunked_array([weights]), spec._replace(weights=_WEIGHT)
    execution = job.execution._replace(progress=False)
    return replace(
        job, spec=spec, source=MemorySource.of(columns, len(places)), execution=execution
    )


def _check_work(n_rows: float, models: Models, purpose: str) -> None:
    if n_rows > _MOST_ROWS:
        raise ArgumentError(
            f"{purpose} goes over each window's rows, which are {n_rows:,.0f} in all, and the "
            f"limit is {_MOST_ROWS:,}. Use every=, or shorter windows."
        )
    size = 16 * len(models.counts) * len(models.settings.precision) ** 2
    check_fits(size, f"The covariances of {len(models.counts):,} windows", "Use every=.")


def _joined(pieces: list[Robust], rows: Ints) -> Robust:
    """Join batches, and give each model one of their rows. Row -1 stands for no model."""

    def join(field: str) -> Any:
        parts = [getattr(piece, field) for piece in pieces]
        return np.concatenate([*parts, np.full((1, *parts[0].shape[1:]), np.nan)]).take(
            rows, axis=0
        )

    # A batch in which rows share periods has the name that fits all the others too.
    name = next((piece.name for piece in pieces if "Driscoll" in piece.name), pieces[0].name)
    arrays = {
        field: join(field)
        for field, value in pieces[0]._asdict().items()
        if isinstance(value, np.ndarray)
    }
    return pieces[0]._replace(name=name, **arrays)


def window_covariances(
    job: Job, models: Models, series: Series, sliding: Sliding, places: Ints, covariance: Covariance
) -> Robust | None:
    """Give the robust errors of the windows of the rows at `places`, if any has a model."""
    n_targets = len(job.design.targets)
    fitted = np.flatnonzero(~np.isnan(models.rank).reshape(-1, n_targets).all(axis=1))
    if not len(fitted):
        return None
    fitted = fitted[np.argsort(places[fitted])]
    starts, stops = sliding.rows_of(places[fitted])
    is_new = (np.diff(starts, prepend=-1) != 0) | (np.diff(stops, prepend=-1) != 0)
    distinct, starts, stops = fitted[is_new], starts[is_new], stops[is_new]
    sizes, pieces = stops - starts, []
    _check_work(float(sizes.sum()), models, covariance.purpose)
    most = max(_BATCH_CELLS // (job.design.n_columns + n_targets), 1)
    with Progress(covariance.purpose, int(sizes.sum()), job.execution.progress) as progress:
        for span in workers.balanced_spans(sizes, most):
            copied, windows = (
                _side_by_side(job, series, sliding, starts[span], stops[span]),
                distinct[span],
            )
            keys = [pa.array(np.arange(len(windows), dtype=np.int32))]
            some = models.select(ranges(windows * n_targets, np.full(len(windows), n_targets)))
            labels = Labels(copied.spec.key_fields, keys, {}, job.design.targets)
            chunks = list(copied.chunks())
            at_hand = chunks[0] if len(chunks) == 1 else None
            pieces.append(robust_covariance(Analysis(copied, some, labels), covariance, at_hand))
            progress.advance(int(sizes[span].sum()))
    rows = np.full((len(places), n_targets), -1)
    rows[fitted] = (np.cumsum(is_new) - 1)[:, None] * n_targets + np.arange(n_targets)
    return _joined(pieces, rows.ravel())
