"""The columns of a rolling fit's `statistics()`."""

import numpy as np
import pyarrow as pa

from fastols.data.output import tables
from fastols.engine import workers
from fastols.engine.buffers import empty, on_lines
from fastols.engine.distributions import f_p_values
from fastols.fitting.models import STATUSES, Models
from fastols_kernels.layout import aligned, round_up
from fastols_kernels.linear.solve import N_SUMMARY
from fastols_kernels.linear.statistics import COUNTS, MEASURES, Table, write_statistics
from fastols_kernels.simd.primitives import LANES

_TASK_MODELS = 2**15
_WORD = 64  # models whose validity bits share a word, and so must share a task


def window_statistics(models: Models) -> dict[str, pa.Array]:
    """Give each model's status, its counts, and how well it fits."""
    counts, summary = models.counts, models.solution.summary
    names, length, padded = (*COUNTS, *MEASURES), len(summary), round_up(len(summary), _WORD)
    table = Table(on_lines(len(names), padded), np.zeros((len(names), padded // _WORD), np.int64))
    status_names = tables.cycled(STATUSES, 1, 1)

    def write(first: int) -> tuple[pa.Array, pa.Array]:
        """Write some models' numbers to the table, and give their statuses and p-values."""
        span = slice(first, min(first + _TASK_MODELS, length))
        f_test = empty(3, round_up(span.stop - first))
        rows, (packed,) = np.empty(LANES, np.int64), aligned(round_up(N_SUMMARY) * LANES)
        some_counts = np.ascontiguousarray(counts[span])
        write_statistics(
            some_counts, summary[span], models.settings, first, rows, packed, table, f_test
        )
        f, df_model, df_resid = f_test[:, : span.stop - first]
        statuses = table.values[names.index("status"), span].view(np.int64)
        return status_names.take(statuses), tables.floats(f_p_values(f, df_model, df_resid, 1))

    parts = workers.run(write, range(0, max(length, 1), _TASK_MODELS), models.threads)
    statuses, p_values = map(pa.chunked_array, zip(*parts, strict=True))
    columns = {}
    for name, values, validity in zip(names, *table, strict=True):
        kind = pa.int64() if name in COUNTS else pa.float64()
        columns[name] = pa.Array.from_buffers(
            kind, length, [pa.py_buffer(validity), pa.py_buffer(values)]
        )
        if name == "f":
            columns["f_p_value"] = p_values
    return columns | {"status": statuses}
