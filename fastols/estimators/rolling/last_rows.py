"""Each window's last row: its fit and influence, and its prediction from the window before."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from fastols.data.grouping.ordering import Series
from fastols.data.output import tables
from fastols.engine.buffers import sizes_of
from fastols.errors import ColumnError, suggestion
from fastols.estimators.rolling.row_models import NO_WINDOW, window_results
from fastols.fitting.analysis import Analysis
from fastols.inference import rowwise
from fastols_kernels.inference import rowwise as kinds
from fastols_kernels.layout import Ints

_AHEAD = ("prediction", "prediction_error")


def _earlier_windows(series: Series, order_by: str | None) -> Ints:
    """Give the last window of each row's group that ended at an earlier time."""
    n_rows = series.rows.n_rows
    earlier = np.arange(-1, n_rows - 1)
    earlier[series.bounds[-2] :] = earlier[series.bounds[series.bounds < n_rows]] = NO_WINDOW
    if order_by and len(ties := series.tie_bounds(order_by)) <= n_rows:
        earlier = np.repeat(earlier[ties[:-1]], sizes_of(ties))
    if series.places is None:
        return earlier
    return np.where(earlier == NO_WINDOW, NO_WINDOW, series.input_rows(earlier))[series.places]


def diagnostics(
    analysis: Analysis, series: Series, order_by: str | None, names: Sequence[str] | None
) -> Iterator[pa.Table]:
    """Give the wanted columns for each window, after any of the model's input columns."""
    job, rows = analysis.job, series.rows
    names = ["fitted", "residual", *_AHEAD] if names is None else names
    choices = [*rowwise.DIAGNOSTICS, *_AHEAD]
    copied = [name for name in names if name not in choices]
    for name in set(copied) - set(job.inputs):
        raise ColumnError(
            f"There is no diagnostic, or column of the model, {name!r}. "
            f"{suggestion(name, [*choices, *job.inputs])}"
        )
    values = {}
    wanted_results = {
        name: rowwise.DIAGNOSTICS[name] for name in names if name in rowwise.DIAGNOSTICS
    }
    if results := list(dict.fromkeys(wanted_results.values())):
        out = window_results(analysis.models, job, rows, np.arange(rows.n_rows), results)
        values = {name: out[result] for name, result in wanted_results.items()}
    if set(names) & set(_AHEAD):
        new_rows, windows = (
            job.for_new_rows(job.source, job.spec.grouping),
            _earlier_windows(series, order_by),
        )
        ahead = window_results(analysis.models, new_rows, rows, windows, [kinds.FITTED])[
            kinds.FITTED
        ]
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
