"""Errors that allow for any correlation within a cluster."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import Rows, join_rows, one_array
from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Chunk, Part
from fastols.engine import projecting, scoring, workers
from fastols.engine.buffers import as_slice, empty, ranges, sizes_of, zeros
from fastols.errors import in_models
from fastols.fitting.job import Job
from fastols.fitting.models import Models, Robust, positive
from fastols.fitting.passes import Pass, Visit
from fastols.inference.covariance import multiway
from fastols.inference.covariance.base import Covariance, Partial, SumMeats
from fastols.inference.covariance.heteroscedastic import Heteroscedastic
from fastols.inference.covariance.meats import Meats, Terms
from fastols_kernels.layout import Flags, Floats, Ints, round_up
from fastols_kernels.linear.regroup import Codes

_LABEL = "\0cluster"
_UNMERGED_CELLS = 2**20
_CELLS_PER_THREAD = 2**16  # that may wait to be added up


class _PartCells(NamedTuple):
    """A part's cells, which its targets share. A cell is one cluster of one group."""

    of_rows: Codes
    bounds: Ints  # of each segment's cells
    is_whole: Flags  # for each segment, whether it has all of its group's rows
    is_partial: Flags  # or only some
    partial: Ints | slice  # the cells of those segments
    keys: list[pa.Array]  # the group and the cluster of each of those, if there are any


def _find_cells(
    second: Pass, labels_of: Sequence[Callable[[Part], pa.Array]], visits: Sequence[Visit]
) -> _PartCells:
    part, models = visits[0].part, functools.reduce(np.maximum, [each.models for each in visits])
    clusters = [of_part(part) for of_part in labels_of]
    is_whole, is_partial = second.split(part, models)
    cells, bounds, examples = scoring.number_cells(
        part.bounds, *keying.exact_codes(clusters), is_partial
    )
    if not np.count_nonzero(is_partial):
        return _PartCells(cells, bounds, is_whole, is_partial, slice(0), [])
    sizes = sizes_of(bounds)[is_partial]
    partial = as_slice(ranges(bounds[:-1][is_partial], sizes))
    groups = np.repeat(models[is_partial] // len(second.job.design.targets), sizes)
    keys = [pa.array(groups), *keying.take(clusters, examples[partial])]
    return _PartCells(cells, bounds, is_whole, is_partial, partial, keys)


def new_partial(keys: list[pa.Array], n_targets: int, row_size: int) -> Partial:
    """Give zero sums shaped (cells, targets, scores). In memory, a target's cells lie together."""
    return Partial(keys, zeros(n_targets, len(keys[0]), row_size).transpose(1, 0, 2))


def _sum_part(second: Pass, visit: Visit, cells: _PartCells, meats: Meats) -> Floats:
    """Finish the models that lie in one segment, and give the sums of the others' cells."""
    fitted, is_whole = second.fitted(visit), cells.is_whole & (visit.models >= 0)
    size, tallies = fitted.n_columns - 1, projecting.new_tallies(fitted)
    whole = empty(len(is_whole), size**2), np.empty(len(is_whole))
    numbering, is_long = (cells.of_rows, cells.bounds), is_whole
    if len(is_whole) > 1:
        is_long = projecting.short_cluster_meats(fitted, is_whole, *numbering, tallies, *whole)
    sums = projecting.cell_scores(fitted, is_long | cells.is_partial, *numbering, tallies)
    second.note(visit, tallies)
    if not np.count_nonzero(is_whole):
        return sums[cells.partial]
    scoring.meats_of_cells(sums, size, cells.bounds, is_long, *whole)
    meats.set_whole(visit, is_whole, fitted.whiteners, *whole)
    return sums[cells.partial].copy()  # a view would keep all the sums


def _sum_chunk(
    second: Pass, chunk: Chunk, visits: list[Visit], columns: Sequence[str], meats: Meats
) -> Partial | None:
    """Sum each part's clusters, which are numbered once for all the targets."""
    by_part: dict[int, list[Visit]] = {}
    for visit in visits:
        by_part.setdefault(visit.part.first_segment, []).append(visit)
    find = functools.partial(_find_cells, second, list(map(chunk.by_part, columns)))
    found = workers.run(find, list(by_part.values()), second.job.threads)
    cells_of = dict(zip(by_part, found, strict=True))

    def visit_part(visit: Visit) -> Floats:
        return _sum_part(second, visit, cells_of[visit.part.first_segment], meats)

    keys_of = {part: cells.keys for part, cells in cells_of.items() if cells.keys}
    if not keys_of:
        second.run(visit_part, visits)
        return None
    places, keys = keying.rank_together(list(keys_of.values()))
    places_of, design = dict(zip(keys_of, places, strict=True)), second.job.design
    partial = new_partial(keys, len(design.targets), round_up(design.n_columns))
    sizes = [len(places_of.get(visit.part.first_segment, ())) for visit in visits]
    capped = np.minimum(sizes, _CELLS_PER_THREAD)
    for wave in workers.balanced_spans(capped, _CELLS_PER_THREAD * second.job.threads):
        for visit, sums in zip(visits[wave], second.run(visit_part, visits[wave]), strict=True):
            if len(sums):
                totals = partial.sums[:, visit.target]
                scoring.add_cells(sums, places_of[visit.part.first_segment], totals)
    return partial


def _is_one_block(job: Job, columns: Sequence[str]) -> bool:
    """Tell whether an intersection is of one group's rows in memory, so can be coded at once."""
    is_at_hand = job.source.is_in_memory and not job.source.is_shard
    return len(columns) > 1 and is_at_hand and not job.spec.grouping.names


def _combinations(rows: Rows, columns: Sequence[str]) -> Ints:
    """Give each row a number for its labels. Sorting these is quicker than hashing the labels."""
    numbers, count = np.zeros(rows.n_rows, np.int64), 1
    for name in columns:
        codes, n_codes = keying.exact_codes([one_array(rows.columns[name])])
        if count * n_codes >= 2**63:
            numbers, count = np.unique(numbers, return_inverse=True)[1], rows.n_rows
        numbers, count = numbers * n_codes + codes, count * n_codes
    return numbers


def _tell_rows_apart(job: Job, columns: Sequence[str]) -> bool:
    """Tell whether no two rows have the same labels, if that is quick to see."""
    if job.spec.frequency or not job.source.n_rows or not _is_one_block(job, columns):
        return False
    numbers = _combinations(join_rows(list(job.source.read(list(columns), job.threads))), columns)
    numbers.sort()
    return bool((numbers[1:] != numbers[:-1]).all())


def _with_one_label(chunk: Chunk, columns: Sequence[str]) -> Chunk:
    """Give a chunk whose column `_LABEL` counts the combinations of some others."""
    places = np.unique(_combinations(chunk.rows, columns), return_inverse=True)[1]
    labelled = {**chunk.rows.columns, _LABEL: pa.chunked_array([places])}
    return chunk._replace(rows=chunk.rows._replace(columns=labelled))


class Clustered(Covariance):
    """M = Σ S S', over G clusters whose rows' scores add up to S (Liang and Zeger 1986).

    The correction is G / (G - 1) * (n - 1) / df_resid, and tests have G - 1 degrees of freedom.
    Absorbed effects that are nested in the clusters are not taken off that df_resid. With several
    ways, G is the count of the way that has fewest. These are fixest's defaults (Bergé 2018).
    """

    kinds = arguments = ("cluster",)
    name_prefixes = ("clustered by ",)
    serial_advice = (
        "The standard errors allow for this only within a cluster. If it crosses clusters, use "
        "cov='HAC'."
    )

    def __init__(self, kind: str, cluster: Any, columns: Sequence[str] = ()) -> None:
        """In a pass, a cluster is a combination of values of the `columns`."""
        super().__init__(kind)
        self._cluster, self.columns = cluster, columns

    @classmethod
    def by(cls, columns: Sequence[str]) -> "Clustered":
        """Give the covariance of one pass."""
        return cls("cluster", None, columns)

    @property
    def roles(self) -> dict[str, Any]:
        return {"cluster": self._cluster}

    def estimate(self, job: Job, models: Models, sum_meats: SumMeats) -> Robust:
        def of_intersection(columns: Sequence[str]) -> tuple[int, Meats]:
            is_by_row = _tell_rows_apart(job, columns)
            return len(columns), sum_meats(
                Heteroscedastic("HC0") if is_by_row else self.by(columns)
            )

        if len(ways := job.spec.clusters) == 1:
            return self.errors_from(sum_meats(self.by(ways)), job, models)
        pieces = map(of_intersection, multiway.intersections(ways))
        meats, is_repaired = multiway.combine(models, pieces)
        return self.errors_from(meats, job, models)._replace(notes=is_repaired.astype(float))

    def accumulate(self, second: Pass, meats: Meats) -> Partial | None:
        pieces: list[Partial] = []
        for chunk, visits in second.chunks():
            job, columns = second.job, self.columns
            if _is_one_block(job, columns) and 0 < chunk.n_rows == job.source.n_rows:
                chunk, columns = _with_one_label(chunk, columns), [_LABEL]
            if partial := _sum_chunk(second, chunk, visits, columns, meats):
                pieces.append(partial)
                # Merging when the cells have doubled bounds both the memory and the total work.
                first, *later = (sums.shape[0] * sums.shape[1] for _, sums in pieces)
                if sum(later) > max(first, _UNMERGED_CELLS):
                    pieces = [self.merge(pieces)]
        return self.merge(pieces) if pieces else None

    def merge(self, pieces: Sequence[Partial]) -> Partial:
        if len(pieces) == 1:
            return Partial(*pieces[0])
        all_places, keys = keying.rank_together([keys for keys, _ in pieces])
        merged = new_partial(keys, *pieces[0][1].shape[1:])
        for places, (_, sums) in zip(all_places, pieces, strict=True):
            for target in range(sums.shape[1]):
                scoring.add_cells(sums[:, target], places, merged.sums[:, target])
        return merged

    def finish(self, partial: Partial, size: int) -> Terms:
        groups, n_targets = np.asarray(partial.keys[0]), partial.sums.shape[1]
        starts = np.flatnonzero(np.diff(groups, prepend=-1))
        runs = np.append(starts, len(groups)), np.ones(len(starts), bool)
        meats, counts = empty(n_targets, len(starts), size**2), np.empty((n_targets, len(starts)))
        for target in range(n_targets):
            scoring.meats_of_cells(
                partial.sums[:, target], size, *runs, meats[target], counts[target]
            )
        models = groups[starts] * n_targets + np.arange(n_targets)[:, None]
        return Terms(models.ravel(), meats.reshape(-1, size**2), counts.ravel())

    def correction(self, models: Models, counts: Floats) -> Floats:
        df = positive(models.df_resid) + models.df_nested
        return counts / positive(counts - 1) * (models.n - 1) / df

    def degrees_of_freedom(self, models: Models, counts: Floats) -> Floats:
        return positive(counts - 1)

    def name(self, job: Job, models: Models, counts: Floats) -> str:
        return "clustered by " + " and by ".join(job.spec.clusters)

    @classmethod
    def details(cls, models: Models) -> str:
        counts = np.nan_to_num(models.df_inference[~np.isnan(models.rank)]) + 1
        if not len(counts):
            return ""
        fewest, most = int(counts.min()), int(counts.max())
        amount = f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"
        text = f", {amount} cluster{'s' * (most > 1)}{' in each model' * (len(counts) > 1)}"
        if not models.robust or (is_repaired := models.robust.notes) is None:
            return text
        return f"{text} in the way with fewest" + (
            f". The covariance was not positive semi-definite{in_models(is_repaired > 0)}, so it "
            "was repaired by setting its negative eigenvalues to zero."
        ) * bool(is_repaired.any())

    @classmethod
    def reasons_for_nulls(cls, models: Models) -> dict[str, Flags]:
        reason = "the rows are all in one cluster. Cluster by a column that varies within a model"
        return {reason: np.isnan(models.df_inference)}
