"""The passes of a model with many dummies, which never build them.

The largest factors join the keys, so the usual pass gives a state of the few other columns for
each *cell*. Those states are then joined, as `fastols_kernels.linear.cells` describes.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import one_array
from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Chunk, Grouping
from fastols.engine import workers
from fastols.engine.buffers import bounds_of
from fastols.engine.cells import join_cells, sum_gradients
from fastols.fitting.cell_columns import Split, column_of, patterns_of, split_design
from fastols.fitting.job import Job
from fastols.fitting.passes import Visit, visits_to
from fastols.fitting.states import Groups, gather_states, new_states
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.linear.cells import Cells, Patterns
from fastols_kernels.linear.solve import Solution

_FEWEST_COLUMNS = 20
_USUAL_ROWS = 2**20  # in a text file, whose rows are not counted beforehand
_SAMPLE_ROWS = 2**15
_MOST_ENTRIES = 2**25  # in the cells' states, where these outweigh the model's own


def _share_of_cells(job: Job, names: Sequence[str]) -> float:
    """Give the cells for each row, among the first rows. All the rows seldom have more."""
    names = [*job.spec.grouping.names, *names]
    rows = next(job.source.preview(names))
    rows = rows.take(slice(0, min(rows.n_rows, _SAMPLE_ROWS)))
    keys = [one_array(rows.columns[name]) for name in names]
    return len(np.unique(keying.quick_codes(keys)[0])) / rows.n_rows if rows.n_rows else 1.0


def _joining_cost(width: int, n_bases: int) -> float:
    return 300 + 20 * n_bases + n_bases**3 / 2


def _cheapest_split(job: Job, cell_cost: Callable[[int, int], float]) -> Split | None:
    """Choose how many of the largest factors make the cells. Costs are in rough nanoseconds."""
    design, keys = job.design, job.spec.grouping.names
    width, n_targets = design.n_columns, len(design.targets)
    n_rows = job.source.n_rows or job.source.n_stored_rows or _USUAL_ROWS
    counts = {
        name: len(design.learnt.levels[atom.node].values)
        for atom in design.factors
        if (name := column_of(atom)) is not None and name not in keys
    }

    def row_cost(n_columns: int) -> float:
        return n_columns * (n_columns / 60 + 0.6 + 0.2 * n_targets)

    names, best = sorted(counts, key=lambda name: -counts[name]), None
    least = n_rows * row_cost(width) - 1e6 - (n_targets - 1) * width**3 / 50
    for count in range(1, len(names) + 1) if least > 0 else ():
        split = split_design(design, names[:count])
        n_bases = split.base.n_columns
        n_cells: float = math.prod(counts[name] for name in split.names)
        if n_cells * n_bases**2 > max(16 * width**2, 0 if keys else _MOST_ENTRIES / n_targets):
            continue
        n_patterns = min(n_cells, n_rows)
        n_cells = n_rows * _share_of_cells(job, split.names) if keys else n_patterns
        cost = n_rows * (10 + 2 * (n_bases + n_targets) + row_cost(n_bases)) + n_patterns * width
        cost += n_cells * n_targets * cell_cost(width, n_bases)
        if cost < least:
            best, least = split, cost
    return best


class ByCell(NamedTuple):
    """A job with many dummies, and the job of the base columns in its cells."""

    wide: Job
    job: Job
    split: Split

    @classmethod
    def of(cls, job: Job, split: Split) -> "ByCell":
        """Add the factors that make the cells to a job's keys."""
        cells = Grouping((*job.spec.grouping.names, *split.names))
        return cls(job, job.with_spec(design=split.base, grouping=cells), split)

    def describe(
        self, keys: list[pa.Array], threads: int
    ) -> tuple[Ints, list[pa.Array], Patterns, Ints]:
        """Give each cell's group, the groups' keys, the patterns, and each cell's pattern or -1."""
        n_keys = len(self.wide.spec.grouping.names)
        groups = keying.rank(keys[:n_keys]) if n_keys else (np.zeros(len(keys[0]), np.int64), [])
        design, must_know = self.wide.design, not self.wide.predicting
        return *groups, *patterns_of(design, self.split, keys[n_keys:], must_know, threads)

    def gather(self) -> tuple[Groups, None, int] | None:
        """Do as `gather_states` does. Give None if the dummies must be built after all."""
        (cell_keys, cell_states), _, n_rows = gather_states(self.job)
        if not n_rows:
            return None
        groups, keys, patterns, places = self.describe(cell_keys, self.job.threads)
        bounds, (_, n_targets, size) = bounds_of(np.bincount(groups)), cell_states.shape
        n_bases = self.job.design.n_columns
        cells = Cells(cell_states.reshape(-1, size), bounds, places, n_targets, n_bases)
        states = new_states(len(bounds) - 1, self.wide)
        if not join_cells(cells, patterns, states.reshape(-1, states.shape[2]), self.job.threads):
            return None
        return Groups(keys, states), None, n_rows

    def gradients(
        self, solution: Solution, keys: list[pa.Array], models: Ints, chunk: Chunk, job: Job
    ) -> list[tuple[Floats, Ints]]:
        """Give refinement's sums for a chunk of cells. `models` has a row for each of the keys."""
        if not chunk.n_rows:
            return []
        groups, found, patterns, places = self.describe(chunk.keys, job.threads)

        def sums(visit: Visit) -> tuple[Floats, Ints]:
            numbers, segments = visit.part.numbers(), visit.segments(len(job.design.targets))
            segments = segments._replace(slots=places[chunk.groups[visit.part.segments]])
            return sum_gradients(numbers.columns, segments, visit.models, patterns, solution)

        by_group = chunk._replace(groups=groups[chunk.groups], keys=found)
        if not keys:  # the one group has many segments
            by_group, keys = by_group._replace(keys=[pa.array([0])]), [pa.array([0])]
        visits = visits_to(by_group, self.wide.spec.grouping.names, keys, models)
        return workers.run(sums, visits, job.threads)


def by_cell(job: Job, cell_cost: Callable[[int, int], float] = _joining_cost) -> ByCell | None:
    """Give the way to read a job by its cells, if that is quicker than building its dummies.

    `cell_cost` gives a cell's nanoseconds, from the numbers of the model's and the base columns.
    """
    design, grouping = job.design, job.spec.grouping
    if not design.factors or design.n_columns < _FEWEST_COLUMNS:
        return None
    # Other kinds of job change the columns once they are built, so theirs are not sparse.
    is_plain = type(job) is Job and not (grouping.n_stacks or job.source.why_read_once)
    split = _cheapest_split(job, cell_cost) if is_plain else None
    return None if split is None else ByCell.of(job, split)
