"""The job of a reweighted fit, and the columns that a link needs beside the model's."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastols.data.columns.numbers import Numbers, as_floats, describe
from fastols.data.columns.rows import Column, Rows
from fastols.data.grouping.chunks import Chunk
from fastols.errors import changed_data, faulty_row
from fastols.fitting.job import Job
from fastols.fitting.snapshot import Snapshot
from fastols.spec.formula.parse import Atom, column_atom
from fastols.spec.formula.syntax import Node
from fastols_kernels.layout import Floats

TRIALS = "trials"  # the role


class Extras(NamedTuple):
    """Some rows' offsets and trials."""

    offsets: Floats
    trials: Floats

    def numbers(self, span: slice) -> Numbers:
        """Describe a span of them to the kernels."""
        return describe(None, [self.offsets[span], self.trials[span]], span.stop - span.start)


def trials_of(job: Job, rows: Rows) -> Floats | None:
    """Give the rows' trials, if the model has any, and refuse impossible ones."""
    if (name := job.spec.roles.get(TRIALS)) is None:
        return None
    return checked_trials(name, job, rows)


def checked_trials(name: str, job: Job, rows: Rows) -> Floats:
    """Give a column of trials, unless one is negative, infinite, or 0 beside a success."""
    trials = as_floats(rows.columns[name])
    if not (trials.min(initial=1) > 0 and trials.max(initial=1) < np.inf):
        successes = job.design.target_values(rows)
        is_wrong = (trials < 0) | (trials == np.inf) | (trials == 0) & (abs(successes) > 0).any(0)
        if is_wrong.any():
            row = int(is_wrong.argmax())
            reason = "but trials must be finite, and no fewer than the successes"
            place = job.source.offset + rows.first + row
            raise faulty_row(f"Column {name!r}", f"{trials[row]:g} trials", place, reason)
    return trials


@dataclass
class ReweightedJob(Job):
    """A job whose targets, if it has a link, are as they were given: no offset is taken off."""

    has_link: bool = False
    snapshot: Snapshot | None = None  # of the arrays that were fitted

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "snapshot": None}

    @property
    def has_extras(self) -> bool:
        """Whether there are offsets under a link, or trials."""
        return self.has_link and (bool(self.design.offsets) or TRIALS in self.spec.roles)

    def _columns(self, rows: Rows) -> list[Column]:
        if not self.has_extras:
            return super()._columns(rows)
        # A null in an atom that is left out still drops its row. So do no trials, as 0 / 0.
        needed = [*self.design.left_out, *self.design.offsets]
        if name := self.spec.roles.get(TRIALS):
            needed.append(Atom(Node("divide", None, (column_atom(name).node,) * 2), name))
        design = replace(self.design, offsets=[], left_out=needed)
        return design.columns(rows, list(self.spec.roles.values()))

    def extras(self, chunk: Chunk) -> Extras | None:
        """Give a chunk's offsets and trials in the order of its parts, if it has either."""
        if not self.has_extras:
            return None
        rows, order = chunk.rows, chunk.order() if chunk.places else slice(None)
        offsets = self.design.offset(rows) if self.design.offsets else None
        return Extras._make(
            np.broadcast_to(absent, rows.n_rows)
            if values is None
            else np.broadcast_to(values, rows.n_rows)[order]
            for values, absent in ((offsets, 0.0), (trials_of(self, rows), 1.0))
        )


def check_rereadable(job: Job, purpose: str) -> None:
    """Refuse a pass over rows that are gone, or that have visibly changed since the fit."""
    job.source.check_rereadable(purpose)
    if isinstance(job, ReweightedJob) and job.snapshot and not job.snapshot.is_current():
        raise changed_data()
