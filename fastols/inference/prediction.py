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
from fastols.engine.buffers import as_slice, empty, ranges, sizes_of
from fastols.engine.progress import Progress
from fastols.engine.whitening import lengths
from fastols.fitting.analysis import Analysis
from fastols.fitting.dense import DenseEstimates, scaled_to_one, sure_root
from fastols.fitting.estimates import positive, quietly
from fastols.fitting.gathering import choose_origin, copy_columns
from fastols.fitting.passes import groups_of
from fastols.inference.rowwise import RowTables, kept_columns
from fastols_kernels.inference.linear_forms import linear_forms
from fastols_kernels.layout import Flags, Floats, Ints

# It is monotone, and gives the mean at a linear predictor, and the mean's slope there.
InverseLink: TypeAlias = Callable[[Floats], tuple[Floats, Floats]]

_SLAB_CELLS = 2**16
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


def _errors(dense: DenseEstimates, models: Ints, terms: Floats) -> Floats:
    """Give √(x'Vx) for each row x of shifted terms."""
    vectors, largest = scaled_to_one(terms * dense.units[models])
    images = _times_matrices(dense.shifted_covariance, models, vectors)
    sizes = lengths(vectors * dense.unit_errors[models]) ** 2
    return sure_root(np.einsum("rt,rt->r", vectors, images), sizes) * largest


def _evaluate(
    dense: DenseEstimates,
    is_deficient: Flags,
    per_model: Floats | None,
    bounds: Ints,
    models: Ints,
    columns: Floats,
    origin: Floats,
    out: Floats,
) -> None:
    """Write the values of `linear_predictions` for some segments, whose models may be -1.

    `columns` has a row for the ones and for each predictor, less its `origin`.
    """
    n_terms, known = dense.estimates.shape[1], np.maximum(models, 0)
    shifts = (
        np.zeros((len(models), n_terms)) if dense.shift is None else dense.shift[known] - origin
    )
    models = np.where(dense.has_model[known], models, -1)
    linear_forms(columns[-n_terms:], bounds, models, dense.known_estimates[known], shifts, out[0])
    is_wanted = is_deficient[known] | (per_model is not None)
    sizes = sizes_of(bounds)[is_wanted]
    wanted, segments = (
        ranges(bounds[:-1][is_wanted], sizes),
        np.flatnonzero(is_wanted).repeat(sizes),
    )
    for span in workers.spans(len(wanted), max(_SLAB_CELLS // len(columns), 1)):
        rows, owners = as_slice(wanted[span]), known[segments[span]]
        given = columns[:, rows].T
        terms = given[:, -n_terms:] - shifts[segments[span]]
        if per_model is not None:
            out[1, rows], out[2:, rows] = _errors(dense, owners, terms), per_model[owners].T
        if len(some := np.flatnonzero(is_deficient[owners])):
            is_void = _is_undetermined(dense, owners[some], given[some] + origin, terms[some])
            out[0, wanted[span][some[is_void]]] = np.nan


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
        values = empty(len(origin), numbers.columns.n_rows)
        copy_columns(numbers.columns, origin, values)
        values[0] = 1  # the weights give way to the ones
        of_segments, columns = groups[part.segments], values[:size]
        for output in range(n_outputs):
            models = np.where(of_segments < 0, -1, of_segments * n_outputs + output)
            results = out[output, :, part.span]
            _evaluate(
                dense, is_deficient, per_model, part.bounds, models, columns, origin[:size], results
            )
            # A target is null where a level is unknown, or where the fit dropped the row.
            is_known = np.isfinite(results[0]) & ~np.isnan(values[size + output % n_targets])
            if not is_known.all():
                results[:, ~is_known] = np.nan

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
