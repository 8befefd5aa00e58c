"""Predictions from dense estimates: x'b, with the standard error √(x'Vx)."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from fastols.data.columns.numbers import as_floats
from fastols.data.columns.rows import Rows
from fastols.data.grouping.chunks import Part
from fastols.data.output import tables
from fastols.engine import workers
from fastols.engine.buffers import empty, sizes_of
from fastols.engine.progress import Progress
from fastols.engine.whitening import lengths
from fastols.fitting.analysis import Analysis
from fastols.fitting.dense import DenseEstimates, scaled_to_one, sure_root
from fastols.fitting.estimates import positive, quietly
from fastols.fitting.gathering import choose_origin, copy_columns
from fastols.fitting.passes import groups_of
from fastols.inference.rowwise import RowTables, kept_columns
from fastols_kernels.layout import Flags, Floats, Ints

# It is monotone, and gives the mean at a linear predictor, and the mean's slope there.
InverseLink: TypeAlias = Callable[[Floats], tuple[Floats, Floats]]

_SLAB_CELLS = 2**17
_FAR = 2**24
_TIE_ROUNDING = 1e-12


def _times_matrices(matrices: Floats, models: Ints, vectors: Floats) -> Floats:
    """Multiply each row's vector by its model's matrix."""
    if models[0] == models[-1] and (models == models[0]).all():
        return np.einsum("ij,rj->ri", matrices[models[0]], vectors)
    products = np.empty(vectors.shape)
    for span in workers.spans(len(models), max(_SLAB_CELLS // vectors.shape[1] ** 2, 1)):
        np.einsum("rij,rj->ri", matrices[models[span]], vectors[span], out=products[span])
    return products


def _is_undetermined(dense: DenseEstimates, models: Ints, columns: Floats, terms: Floats) -> Flags:
    """Mark the rows that break a tie which all of their model's own rows obeyed."""
    if dense.aliasing is None:
        return np.count_nonzero(dense.is_aliased[models] & (terms != 0), axis=1) > 0
    needed, places = np.unique(models, return_inverse=True)
    ties, slack = dense.aliasing.ties[needed], dense.aliasing.slack[models]
    rounding = _TIE_ROUNDING * _times_matrices(abs(ties), places, abs(columns))
    is_broken = abs(_times_matrices(ties, places, columns)) > slack + rounding
    return np.count_nonzero(is_broken, axis=1) > 0


def _evaluate(
    dense: DenseEstimates,
    is_deficient: Flags,
    models: Ints,
    columns: Floats,
    origin: Floats,
    out: Floats,
) -> None:
    """Write x'b and, if `out` has a second row, its error. `columns` has each x less `origin`."""
    terms = columns[:, -dense.estimates.shape[1] :]
    if dense.shift is not None:
        terms = terms - (dense.shift.take(models, axis=0) - origin)
    np.einsum("rt,rt->r", terms, dense.known_estimates.take(models, axis=0), out=out[0])
    if len(out) > 1:
        vectors, largest = scaled_to_one(terms * dense.units[models])
        images = _times_matrices(dense.shifted_covariance, models, vectors)
        sizes = lengths(vectors * dense.unit_errors[models]) ** 2
        out[1] = sure_root(np.einsum("rt,rt->r", vectors, images), sizes) * largest
    if len(rows := np.flatnonzero(is_deficient[models])):
        out[0, rows[_is_undetermined(dense, models[rows], columns[rows] + origin, terms[rows])]] = (
            np.nan
        )


def linear_predictions(
    analysis: Analysis[DenseEstimates], more: Sequence[str] = (), per_model: Floats | None = None
) -> Iterator[tuple[Rows, Floats]]:
    """Give each chunk's rows, and x'b with any offsets in input order: (outputs, values, rows).

    There is an output for each model of a group. With `per_model`, a table that has a row for each
    model, the values go on with its error and then that row. A row with no prediction is all NaN.
    """
    job, dense, labels = analysis
    n_outputs, n_targets, size = labels.per_group, len(labels.targets), job.design.n_columns - 1
    n_values = 1 if per_model is None else 2 + per_model.shape[1]
    keys = labels.data_keys if job.spec.grouping.names else []
    is_deficient: Any = dense.is_aliased.any(axis=1)
    if dense.aliasing is not None:
        is_deficient = dense.aliasing.involved.any(axis=(1, 2))
    if per_model is not None:
        _ = dense.shifted_covariance  # a lazy one is computed here, and not by every thread

    @quietly
    def fill(out: Floats, groups: Ints, origin: Floats, part: Part) -> None:
        numbers = part.numbers()
        values = np.empty((len(origin), numbers.columns.n_rows))
        copy_columns(numbers.columns, origin, values)
        values[0] = 1  # the weights give way to the ones
        of_rows = np.repeat(groups[part.segments], sizes_of(part.bounds))
        for span in workers.spans(len(of_rows), max(_SLAB_CELLS // size, 1)):
            columns, first = values[:size, span].T, np.maximum(of_rows[span], 0) * n_outputs
            for output in range(n_outputs):
                results, models = out[output, :, part.span][:, span], first + output
                _evaluate(dense, is_deficient, models, columns, origin[:size], results[:2])
                if per_model is not None:
                    results[2:] = per_model[models].T
                # A target is null where a level is unknown, or where the fit dropped the row.
                is_known = np.isfinite(results[0]) & ~np.isnan(
                    values[size + output % n_targets, span]
                )
                results[:, ~(is_known & dense.has_model[models] & (of_rows[span] >= 0))] = np.nan

    with Progress("Predicting", job.source.n_rows, job.execution.progress and None) as progress:
        for chunk in job.chunks(more):
            out = empty(n_outputs, n_values, chunk.n_rows)
            if len(labels) and chunk.n_rows:
                groups = groups_of(chunk, job.spec.grouping.names, keys)[chunk.groups]
                if len(dense.status) > len(labels):  # one more group's models serve unknown keys
                    groups[groups < 0] = len(labels) // n_outputs
                # Long integers and times would lose digits in becoming floats before the shift.
                origin = choose_origin(job, chunk.rows).shifts
                origin *= (abs(origin) > _FAR) & (dense.shift is not None)
                task = functools.partial(fill, out, groups, origin)
                workers.run(task, chunk.parts, job.threads, chunk.n_rows * size * n_outputs * 16)
                out = chunk.to_input_order(out, job.threads)
            else:
                out.fill(np.nan)
            if job.design.offsets:
                offset = job.design.offset(chunk.rows)
                out[:, 0] += np.where(np.isfinite(offset), offset, np.nan)
            yield chunk.rows, out
            progress.advance(chunk.n_rows)


@quietly
def _with_limits(
    values: Floats, noise_shares: Floats | float, inverse_link: InverseLink | None
) -> list[Floats]:
    """Give a prediction, and its error and limits if `values` has an error.

    Under a link, the limits are those of x'b carried over, and the error is by the delta method.
    """
    linear = values[0]
    mean, slope = inverse_link(linear) if inverse_link else (linear, 1.0)
    if len(values) == 1:
        return [mean]
    _, error, critical, noise = values
    error = np.where(np.isnan(linear), np.nan, np.hypot(error, noise * np.sqrt(noise_shares)))
    low, high = linear - critical * error, linear + critical * error
    if inverse_link:
        ends = inverse_link(low)[0], inverse_link(high)[0]
        low, high = np.minimum(*ends), np.maximum(*ends)
    return [mean, abs(slope) * error, low, high]


def dense_predictions(
    analysis: Analysis[DenseEstimates],
    interval: str | None = None,
    level: float = 0.95,
    keep: Sequence[str] = (),
    inverse_link: InverseLink | None = None,
    noise: Floats | None = None,
) -> RowTables:
    """Give the predictions for the rows of an analysis's job, a chunk at a time.

    `noise` is each model's residual standard deviation, which a prediction interval needs.
    """
    job, dense, labels = analysis
    columns, per_model = ["prediction"], None
    if interval:
        columns += ["std_error", "lower", "upper"]
        noise = (
            noise if interval == "prediction" and noise is not None else np.zeros(len(dense.status))
        )
        per_model = np.column_stack([dense.critical_values(level), noise])
    names = [prefix + name for prefix in labels.prefixes for name in columns]
    for rows, out in linear_predictions(analysis, keep, per_model):
        shares: Floats | float = 1.0
        if interval == "prediction" and job.spec.weights is not None:
            shares = 1 / positive(as_floats(rows.columns[job.spec.weights]))
        arrays = [
            tables.floats(column)
            for values in out
            for column in _with_limits(values, shares, inverse_link)
        ]
        yield tables.row_table([*keep, *names], kept_columns(rows, keep) + arrays)
    return None
