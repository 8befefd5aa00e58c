"""Delivers a table that has a row for each input row, from this process or from Dask's workers."""

import contextlib
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.output.files import Pipe, check_output, deliver, write_tables
from fastols.data.output.nulls import CountedOutput
from fastols.data.sources.locations import Location, failing_as
from fastols.fitting.analysis import Analysis
from fastols.fitting.models import Models
from fastols.fitting.passes import check_unchanged
from fastols.fitting.reducing import runner_of
from fastols.inference.rowwise import RowTables
from fastols_kernels.inference.projection import N_TALLIES, ROWS_SEEN

Maker = Callable[[Analysis], RowTables]


def _make_part(analysis: Analysis, make: Maker, folder: Location | None) -> Any:
    """Give a shard's table, or the file that it went to, and the tallies of its models."""
    tallies = []

    def tables() -> Iterator[pa.Table]:
        if (seen := (yield from make(analysis))) is not None:
            models = np.flatnonzero(seen[ROWS_SEEN])
            tallies.append((models, seen[:, models]))

    if folder is None:
        return pa.concat_tables(tables()), tallies
    path = folder / f"{uuid.uuid4().hex}.arrows"
    write_tables(tables(), path)
    return path, tallies


def _join_parts(parts: Sequence[Location], output: Any) -> Any:
    """Write the parts as one file. Give the output back, since it may have counted their rows."""

    def tables() -> Iterator[pa.Table]:
        for part in parts:
            with part.open() as file, pa.ipc.open_stream(file) as reader:
                yield reader.schema.empty_table()
                yield from (pa.Table.from_batches([batch]) for batch in reader)

    deliver(tables(), output, ())
    return output


def deliver_rows(
    analysis: Analysis, make: Maker, output: Any, inputs: Sequence[Any], filesystem: Any = None
) -> pa.Table:
    """Give the table that `make` yields, or stream it to an output and give None."""
    job, runner = analysis.job, runner_of(analysis.job)
    if runner.is_local:  # the rows can go straight to the output
        return deliver(make(analysis), output, inputs, filesystem)
    place = output.output if isinstance(output, CountedOutput) else output
    is_file = place is not None and not isinstance(place, Pipe)
    path = check_output(place, inputs, filesystem=filesystem) if is_file else None
    folder = path and path.parent / f".{uuid.uuid4().hex}.parts"
    try:
        if folder:
            with failing_as(f"Cannot write {path}"):
                folder.filesystem.create_dir(folder.path, recursive=False)
        parts, tallies = zip(*runner.map(analysis, _make_part, make, folder).gather(), strict=True)
        if not job.predicting and isinstance(analysis.models, Models):
            seen = np.zeros((N_TALLIES, len(analysis.labels)))
            for ((models, counts),) in tallies:
                seen[:, models] += counts
            check_unchanged(analysis.models, seen, "diagnostics()")
        if path is None:
            return deliver(parts, output, inputs)
        written = runner.call(_join_parts, parts, path if place is output else output)
        if place is not output:
            output.n_rows, output.n_null = written.n_rows, written.n_null
        return None
    finally:
        if folder:
            with contextlib.suppress(OSError):
                folder.filesystem.delete_dir(folder.path)
