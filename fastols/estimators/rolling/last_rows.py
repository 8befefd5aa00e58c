"""Each window's last row: its fit and influence, and its prediction from the window before."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import Rows, join_rows
from fastols.data.grouping.ordering import Series
from fastols.data.output import tables
from fastols.data.sources.views import taken_rows
from fastols.engine import workers
from fastols.engine.buffers import empty, row_numbers, sizes_of
from fastols.engine.sliding import find_starts
from fastols.errors import ArgumentError, DataError
from fastols.estimators.rolling.row_models import NO_WINDOW, Question, window_results
from fastols.estimators.rolling.series import Rule
from fastols.fitting.analysis import Analysis
from fastols.fitting.job import Job
from fastols.inference import rowwise
from fastols_kernels.inference import rowwise as kinds
from fastols_kernels.layout import Floats, Ints

_IN_WINDOW = ("fitted", "residual")
_AHEAD = ("prediction", "prediction_error")
_TASK_CELLS = 2**17


def _earlier_windows(series: Series, order_by: str | None) -> Ints:
    """Give the last window of each row's group that ended at an earlier time."""
    n_rows = series.rows.n_rows
    earlier = find_starts(None, series.bounds, 2)  # a window of two starts at the row before
    earlier[series.bounds[-2] :] = earlier[series.bounds[series.bounds < n_rows]] = NO_WINDOW
    if order_by and len(ties := series.tie_bounds(order_by)) <= n_rows:
        earlier = np.repeat(earlier[ties[:-1]], sizes_of(ties))
    if series.places is None:
        return earlier
    return np.where(earlier == NO_WINDOW, NO_WINDOW, series.input_rows(earlier))[series.places]


def _errors(job: Job, rows: Rows, predictions: Floats) -> Floats:
    """Give the targets less their predictions."""
    errors = empty(*predictions.shape)

    def subtract(span: slice) -> None:
        observed = job.design.target_values(rows.take(span))
        np.subtract(observed, predictions[:, span], out=errors[:, span])

    workers.run(subtract, rows.cut(max(_TASK_CELLS // len(errors), 1)), job.threads)
    return errors


def _read_again(job: Job, names: list[str], numbers: Ints) -> Rows:
    """Read some columns at some rising input rows."""
    job.source.check_rereadable(f"Copying column {names[0]!r}")
    pieces = []
    for block in job.source.read(names, job.threads):
        first, stop = np.searchsorted(numbers, [block.first, block.first + block.n_rows])
        pieces.append(taken_rows(block, numbers[first:stop] - block.first))
    if (rows := join_rows(pieces)).n_rows != len(numbers):
        raise DataError("The data has lost rows since the fit. Fit again.")
    return rows


def _values(
    analysis: Analysis, series: Series, rule: Rule, names: Sequence[str]
) -> dict[str, Floats]:
    """Give the values behind the named diagnostics, each shaped (targets, rows)."""
    job, rows, questions = analysis.job, series.rows, {}
    results = {name: rowwise.DIAGNOSTICS[name] for name in names if name in rowwise.DIAGNOSTICS}
    if rule.gap:
        for name in set(results) - set(_IN_WINDOW):
            raise ArgumentError(f"With a gap a row is not in its window, so it has no {name}.")
    elif results:
        distinct = list(dict.fromkeys(results.values()))
        questions["inside"] = Question(job, row_numbers(series.rows.n_rows), distinct)
    if rule.gap or set(names) & set(_AHEAD):
        windows = (
            row_numbers(series.rows.n_rows) if rule.gap else _earlier_windows(series, rule.order_by)
        )
        new_rows = job.for_new_rows(job.source, job.spec.grouping)
        questions["ahead"] = Question(new_rows, windows, [kinds.FITTED])
    found = window_results(analysis, rows, list(questions.values()))
    answers, values = dict(zip(questions, found, strict=True)), {}
    if "inside" in answers:
        values = {name: answers["inside"][result] for name, result in results.items()}
    if "ahead" in answers:
        predictions = answers["ahead"][kinds.FITTED]
        pair = predictions, _errors(job, rows, predictions)
        for pair_names in (_AHEAD, _IN_WINDOW) if rule.gap else (_AHEAD,):
            values |= dict(zip(pair_names, pair, strict=True))
    return values


def diagnostics(
    analysis: Analysis, series: Series, rule: Rule, names: Sequence[str] | None
) -> Iterator[pa.Table]:
    """Give the wanted columns for each window, after any of the data's columns."""
    job, rows = analysis.job, series.rows
    names = [*_IN_WINDOW, *_AHEAD] if names is None else names
    choices = [*rowwise.DIAGNOSTICS, *_AHEAD]
    copied = rowwise.copied_columns(names, choices, job)
    if unread := [name for name in dict.fromkeys(copied) if name not in job.inputs]:
        more = _read_again(job, unread, np.asarray(analysis.labels.keys[-1]))
        rows = rows._replace(columns={**rows.columns, **more.columns})
    values = _values(analysis, series, rule, names)
    wanted, prefixes = [name for name in names if name in choices], rowwise.prefixes(job)
    makers = [
        partial(rowwise.diagnostic_column, name, values[name][target])
        for target in range(len(prefixes))
        for name in wanted
    ]
    yield tables.row_table(
        [*copied, *(prefix + name for prefix in prefixes for name in wanted)],
        rowwise.kept_columns(rows, copied) + tables.side_by_side(makers, rows.n_rows, job.threads),
    )
