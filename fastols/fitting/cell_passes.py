"""A second pass over the cells of a model with many dummies, which never builds them."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Chunk
from fastols.engine import workers
from fastols.engine.cell_maps import CellMaps, cell_maps
from fastols.engine.projecting import Fitted, row_results
from fastols.engine.row_maps import pack_row_maps
from fastols.fitting.analysis import Analysis
from fastols.fitting.cells import ByCell, by_cell
from fastols.fitting.passes import Pass, Visit
from fastols_kernels.inference import rowwise
from fastols_kernels.inference.projection import (
    IMBALANCE,
    N_ROUNDING_FIELDS,
    ROUNDING_FLOOR,
    ROUNDING_SHARE,
)
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.linear.cells import Patterns

_TASK_ENTRIES = 2**19


def _cell_cost(width: int, n_bases: int) -> float:
    """Give the rough nanoseconds that it takes to find a cell's maps, and to use them."""
    return 3000 + n_bases * width * (10 + 2 * n_bases + width / 20)


def cells_for_pass(analysis: Analysis) -> ByCell | None:
    """Give the way to go over a job's rows by cell, if that is quicker than building dummies."""
    job, models, _ = analysis
    if models.is_selected or not (cells := by_cell(job, _cell_cost)):
        return None
    # A cell's few columns have no room for the ties that a new row must obey.
    has_ties = job.predicting and (models.rank < len(job.design.terms)).any()
    return None if has_ties or models.has_lost_digits.any() else cells


class CellBatch(NamedTuple):
    """Some of a chunk's cells, for one target. Each model's cells lie together."""

    target: int
    cells: Ints
    models: Ints  # that are distinct
    owners: Ints  # for each cell, its place among those


class CellPass(Pass):
    """Its rows have only the base columns, and each segment has its own cell's whitener."""

    def __init__(
        self, analysis: Analysis, cells: ByCell, purpose: str, with_meats: bool = False
    ) -> None:
        super().__init__(cells.job, analysis.models, [], purpose)
        self.n_columns = cells.wide.design.n_columns  # of the model
        self._cells, self._group_keys = cells, analysis.keys_for(cells.wide)
        self._with_meats = with_meats and analysis.models.robust is not None

    def chunks(self, more: Sequence[str] = ()) -> Iterator[tuple[Chunk, list[Visit]]]:
        for chunk, _ in super().chunks(more):  # whose tasks know nothing of cells
            yield chunk, self._open(chunk) if chunk.n_rows and len(self.constants) else []
            del chunk

    def _open(self, chunk: Chunk) -> list[Visit]:
        """Find the whiteners of a chunk's cells, and list its tasks."""
        design = self.job.design
        n_targets, n_bases = len(design.targets), design.n_columns
        groups, keys, patterns, places = self._cells.describe(chunk.keys, self.job.threads)
        if self._group_keys:
            names = self._cells.wide.spec.grouping.names
            groups = keying.find(names, keys, self._group_keys)[groups]
        models = groups * n_targets + np.arange(n_targets)[:, None]
        models[(groups < 0) | (places < 0) | np.isnan(self.models.rank[models])] = -1
        self.cell_models: Ints = models  # a row for each target
        self._segment_cells, self._places = chunk.groups, places
        self._patterns: Patterns = patterns
        self._shifts = np.zeros((*models.shape, n_bases))
        self._maps = np.zeros((*models.shape, n_bases, n_bases))
        self._mixes = np.zeros((*models.shape, n_bases))
        self._meats = np.zeros((*models.shape, (n_bases - 1) ** 2 + N_ROUNDING_FIELDS))
        # Unequal shares keep the coordinates of a balanced design from cancelling.
        shares = np.linspace(1, 1.1, self.n_columns - 1)

        def keep(batch: CellBatch, maps: CellMaps) -> None:
            at = batch.target, batch.cells
            self._shifts[at], (self._maps[at], bases) = maps.shifts, maps.factored()
            if self._with_meats:
                self._meats[at] = self._restate_meats(batch, bases)
            self._mixes[at] = np.einsum("cbi,i->cb", maps.images[:, :, :-1], shares)

        list(self.for_batches(keep))
        visits = []
        for part in chunk.parts:
            of_segments = models[:, chunk.groups[part.segments]]
            targets = np.flatnonzero(of_segments.max(axis=1) >= 0).tolist()
            shared = part.shared(len(targets))
            visits += [Visit(shared, target, of_segments[target].copy()) for target in targets]
        return visits

    def for_batches(
        self, task: Callable[[CellBatch, CellMaps], workers.Result]
    ) -> Iterator[workers.Result]:
        """Run a task on the maps of this chunk's cells, which are too large to keep."""
        width, batches = self.n_columns, []
        for target, models in enumerate(self.cell_models):
            cells = np.flatnonzero(models >= 0)
            is_first = np.diff(models[cells], prepend=-1) != 0
            sizes = width * (self.job.design.n_columns + width * is_first)
            for span in workers.balanced_spans(sizes, max(_TASK_ENTRIES, 4 * width**2)):
                distinct, owners = np.unique(models[cells[span]], return_inverse=True)
                batches.append(CellBatch(target, cells[span], distinct, owners))

        @np.errstate(all="ignore")
        def run(batch: CellBatch) -> workers.Result:
            whiteners = self.models.packed_whiteners(batch.models)
            places = self._places[batch.cells]
            return task(batch, cell_maps(whiteners, batch.owners, self._patterns, places))

        return workers.stream(run, batches, self.job.threads)

    def cells_of(self, visit: Visit) -> Ints:
        """Give each segment's cell."""
        return self._segment_cells[visit.part.segments]

    def fitted(self, visit: Visit) -> Fitted:
        at, numbers = (visit.target, self.cells_of(visit)), visit.part.numbers()
        constants = self.constants[visit.models]
        constants[visit.models < 0, rowwise.RANK] = np.nan
        return Fitted(
            numbers.columns,
            visit.segments(len(self.job.design.targets)),
            pack_row_maps(self._maps[at], self._shifts[at]),
            constants,
            self.job.spec.frequency,
            numbers.owners,
        )

    def rebalance(self, visit: Visit, fitted: Fitted, tallies: Floats) -> None:
        """Tally the imbalance again, along one mix of the model's coordinates in every cell."""
        at = visit.target, self.cells_of(visit)
        maps = self._maps[at]
        maps[:, :, :-1] = 0
        maps[:, :, -2] = self._mixes[at]
        mixed = fitted._replace(whiteners=pack_row_maps(maps, self._shifts[at]))
        tallies[:, IMBALANCE] = row_results(mixed, [], np.empty((0, 0)))[:, IMBALANCE]

    def _restate_meats(self, batch: CellBatch, bases: Floats) -> Floats:
        """Give Q' M Q and its rounding, for each cell's basis Q and its model's meat M."""
        assert self.models.robust
        bases, meats = bases.transpose(0, 2, 1), []
        for owner, model in enumerate(batch.models):
            meat = self.models.robust.meats[model].reshape(self.n_columns - 1, -1)
            basis = bases[batch.owners == owner]
            images = (basis.reshape(-1, len(meat)) @ meat).reshape(basis.shape)
            small = (images @ basis.transpose(0, 2, 1)).reshape(len(basis), -1)
            rounding = np.tile(self.models.meat_rounding[model], (len(basis), 1))
            sizes = (basis**2 @ meat.diagonal()).max(axis=1)
            rounding[:, ROUNDING_FLOOR] += rounding[:, ROUNDING_SHARE] * sizes
            meats.append(np.hstack([small, rounding]))
        return np.vstack(meats)

    def meats(self, visit: Visit) -> Floats | None:
        """Give each segment's robust meat and its rounding, if the pass was opened with those."""
        return self._meats[visit.target, self.cells_of(visit)] if self._with_meats else None
