"""Each window's last row: its fit and influence, and its prediction from the window before."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import Rows
from fastols.data.grouping.ordering import Series
from fastols.data.output import tables
from fastols.engine import workers
from fastols.engine.buffers import empty
from fastols.engine.projecting import Fitted, row_results
from fastols.engine.solving import solve
from fastols.errors import ColumnError, suggestion
from fastols.fitting.analysis import Analysis
from fastols.fitting.job import Job
from fastols.fitting.passes import model_constants
from fastols.inference import rowwise
from fastols_kernels.inference import rowwise as kinds
from fastols_kernels.layout import Floats, Ints, Segments

_AHEAD = ("prediction", "prediction_error")
_TASK_CELLS = 2**18


def _results(analysis: Analysis, job: Job, rows: Rows, windows: Ints, results: list[int]) -> Floats:
    """Give each row's results under a window's models, or -1: (targets, results, rows)."""
    models, n_targets = analysis.models, len(job.design.targets)
    states, constants = models.states[:], model_constants(models)
    out = empty(n_targets, len(results), rows.n_rows)

    def fill(span: slice) -> None:
        numbers, bounds = job.numbers(rows.take(span)), np.arange(span.stop - span.start + 1)
        for target in range(n_targets):
            own = np.maximum(windows[span], 0) * n_targets + target
            own_constants = constants[own]
            own_constants[windows[span] < 0, kinds.RANK] = np.nan
            fitted = Fitted(
                numbers.columns,
                Segments(bounds[:-1], bounds[1:], own, target, target + 1, n_targets),
                solve(states.take(own, axis=0), models.settings, 1, with_basis=True).basis,
                own_constants,
                job.frequency,
                numbers.owners,
            )
            row_results(fitted, results, out[target], span.start, predicting=job.predicting)

    workers.run(fill, rows.cut(max(_TASK_CELLS // job.design.n_columns**2, 1)), job.threads)
    rowwise.add_offsets(job, rows, results, out)
    return out


def _previous(series: Series) -> Ints:
    """Give the row before each in its group, or -1."""
    order = series.input_rows(np.arange(series.rows.n_rows))
    earlier = np.roll(order, 1)
    earlier[series.bounds[-2] :] = earlier[series.bounds[series.bounds < len(order)]] = -1
    return earlier if series.places is None else earlier[series.places]


def diagnostics(
    analysis: Analysis, series: Series, names: Sequence[str] | None
) -> Iterator[pa.Table]:
    """Give the wanted columns for each window, after any of the model's own input columns."""
    job, rows = analysis.job, series.rows
    names = ["fitted", "residual", *_AHEAD] if names is None else names
    choices = [*rowwise.DIAGNOSTICS, *_AHEAD]
    copied = [name for name in names if name not in choices]
    for name in set(copied) - set(job.inputs):
        raise ColumnError(
            f"There is no diagnostic, or column of the model, {name!r}. "
            f"{suggestion(name, [*choices, *job.inputs])}"
        )
    values, own = {}, [name for name in names if name in rowwise.DIAGNOSTICS]
    if results := list(dict.fromkeys(rowwise.DIAGNOSTICS[name] for name in own)):
        out = _results(analysis, job, rows, np.arange(rows.n_rows), results)
        values = {name: out[:, results.index(rowwise.DIAGNOSTICS[name])] for name in own}
    if set(names) & set(_AHEAD):
        new_rows = job.for_new_rows(job.source, job.grouping)
        ahead = _results(analysis, new_rows, rows, _previous(series), [kinds.FITTED])[:, 0]
        values |= dict(zip(_AHEAD, (ahead, job.design.target_values(rows) - ahead), strict=True))
    wanted, prefixes = [name for name in names if name in choices], rowwise.prefixes(job)
    yield tables.row_table(
        [*copied, *(prefix + name for prefix in prefixes for name in wanted)],
        rowwise.kept_columns(rows, copied)
        + [
            rowwise.diagnostic_column(name, values[name][target])
            for target in range(len(prefixes))
            for name in wanted
        ],
    )
