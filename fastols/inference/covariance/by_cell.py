"""The heteroscedastic and clustered meats of a model with many dummies, from its cells.

Scores are summed in each cell's few coordinates, and only the sums go to the model's many.
"""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Chunk
from fastols.engine import projecting, scoring
from fastols.engine.buffers import sizes_of
from fastols.engine.cell_maps import CellMaps
from fastols.fitting.analysis import Analysis
from fastols.fitting.cell_columns import Split
from fastols.fitting.cell_passes import CellBatch, CellPass, cells_for_pass
from fastols.fitting.cells import ByCell
from fastols.fitting.models import Robust
from fastols.fitting.passes import Pass, Visit
from fastols.inference.covariance.base import Covariance, Partial
from fastols.inference.covariance.clustered import Clustered, new_partial
from fastols.inference.covariance.estimation import sum_meats
from fastols.inference.covariance.heteroscedastic import LEVERAGE_POWERS, Heteroscedastic
from fastols.inference.covariance.meats import Meats, Terms
from fastols_kernels.layout import Floats, Ints, round_up


def _lift_meats(of_cells: Floats, batch: CellBatch, maps: CellMaps) -> Terms:
    """Give Σ Q M Q' for each model, over its cells' bases Q and meats M."""
    bases = maps.factored()[1].transpose(0, 2, 1)
    images, size = of_cells[batch.target, batch.cells] @ bases, bases.shape[2]
    meats = np.empty((len(batch.models), size, size))
    for owner in range(len(meats)):
        is_own = batch.owners == owner
        meat = bases[is_own].reshape(-1, size).T @ images[is_own].reshape(-1, size)
        meats[owner] = (meat + meat.T) / 2
    return Terms(batch.models, meats.reshape(len(meats), -1))


def _add_row_meats(second: CellPass, power: int, meats: Meats) -> None:
    size = second.job.design.n_columns - 1

    def visit_part(visit: Visit) -> Floats:
        sums, tallies = projecting.row_meats(second.fitted(visit), power)
        second.note(visit, tallies)
        return sums[visit.models >= 0].reshape(-1, size, size)

    for _, visits in second.chunks():
        if not visits:
            continue
        of_cells = np.zeros((*second.cell_models.shape, size, size))
        for visit, sums in zip(visits, second.run(visit_part, visits), strict=True):
            with np.errstate(all="ignore"):
                np.add.at(of_cells[visit.target], second.cells_of(visit)[visit.models >= 0], sums)
        for terms in second.for_batches(functools.partial(_lift_meats, of_cells)):
            meats.add(terms)


def _cluster_sums(
    second: CellPass, chunk: Chunk, visits: list[Visit], columns: Sequence[str]
) -> Partial:
    """Sum the scores of each cluster's rows in each cell, and then over the cells."""
    from scipy import sparse

    n_targets, size = len(second.cell_models), second.job.design.n_columns - 1
    labels_of = list(map(chunk.by_part, columns))

    def visit_part(visit: Visit) -> tuple[list[pa.Array], Ints, Floats]:
        part, fitted, has_model = visit.part, second.fitted(visit), visit.models >= 0
        labels, tallies = [of_part(part) for of_part in labels_of], projecting.new_tallies(fitted)
        pairs, bounds, examples = scoring.number_cells(
            part.bounds, *keying.exact_codes(labels), np.ones_like(has_model)
        )
        sums = projecting.cell_scores(fitted, has_model, pairs, bounds, tallies)
        second.note(visit, tallies)
        segments = np.arange(len(has_model)).repeat(sizes_of(bounds))
        used = np.flatnonzero(has_model[segments])
        groups = pa.array(visit.models[segments[used]] // n_targets)
        keys = [groups, *keying.take(labels, examples[used])]
        return keys, second.cells_of(visit)[segments[used]], sums[used, : size + 1]

    found = second.run(visit_part, visits)
    places, keys = keying.rank_together([keys for keys, _, _ in found])
    partial = new_partial(keys, n_targets, round_up(second.n_columns))
    scores = {}  # for each target, a row for each cluster and a column for each cell's coordinate
    for target in {visit.target for visit in visits}:
        own = [
            (rows, *rest[1:])
            for visit, rows, rest in zip(visits, places, found, strict=True)
            if visit.target == target
        ]
        rows, cells, sums = map(np.concatenate, zip(*own, strict=True))
        partial.sums[:, target, second.n_columns - 1] = np.bincount(
            rows, sums[:, size], len(keys[0])
        )
        at = rows.repeat(size), (cells[:, None] * size + np.arange(size)).ravel()
        shape = len(keys[0]), second.cell_models.shape[1] * size
        scores[target] = sparse.csc_array((sums[:, :size].ravel(), at), shape)

    def lift(batch: CellBatch, maps: CellMaps) -> tuple[int, Ints, Floats]:
        bases = maps.factored()[1].transpose(0, 2, 1).reshape(-1, second.n_columns - 1)
        some = scores[batch.target][:, (batch.cells[:, None] * size + np.arange(size)).ravel()]
        rows = np.flatnonzero(np.bincount(some.indices))
        return batch.target, rows, some.tocsr()[rows] @ bases

    for target, rows, sums in second.for_batches(lift):
        partial.sums[rows, target, : second.n_columns - 1] += sums
    return partial


class _ThroughCells(Covariance):
    """One pass of another covariance."""

    def __init__(self, plain: Covariance, split: Split) -> None:
        super().__init__(plain.kind)
        self._plain, self._split = plain, split

    def open_pass(self, analysis: Analysis, at_hand: Chunk | None) -> Pass:
        return CellPass(analysis, ByCell.of(analysis.job, self._split), self.purpose)

    def accumulate(self, second: Pass, meats: Meats) -> Partial | None:
        assert isinstance(second, CellPass)
        if not isinstance(self._plain, Clustered):
            _add_row_meats(second, LEVERAGE_POWERS[self.kind], meats)
            return None
        pieces: list[Partial] = []
        for chunk, visits in second.chunks():
            if visits:
                sums = _cluster_sums(second, chunk, visits, self._plain.columns)
                pieces = [self.merge([*pieces, sums])]
        return pieces[0] if pieces else None

    def merge(self, pieces: Sequence[Partial]) -> Partial:
        return self._plain.merge(pieces)

    def finish(self, partial: Partial, size: int) -> Terms:
        return self._plain.finish(partial, size)


def robust_by_cell(analysis: Analysis, covariance: Covariance) -> Robust | None:
    """Give a covariance's errors through the cells, if it can be and that is quicker."""
    is_known = type(covariance) in (Heteroscedastic, Clustered)
    if not is_known or (cells := cells_for_pass(analysis)) is None:
        return None

    def one_pass(plain: Covariance) -> Meats:
        return sum_meats(analysis, None, _ThroughCells(plain, cells.split))

    return covariance.estimate(analysis.job, analysis.models, one_pass)
