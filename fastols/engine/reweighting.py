"""Runs the kernels of the reweighting loop."""

from typing import NamedTuple

import numpy as np

from fastols.engine.buffers import empty
from fastols.engine.scratch import reused
from fastols_kernels.layout import Columns, Flags, Floats, Ints, Segments, round_up
from fastols_kernels.linalg.crossproducts import products_size
from fastols_kernels.linalg.packs import new_plan, split_by_width
from fastols_kernels.reweighted import families, fitting, medians, records
from fastols_kernels.reweighted.fitting import Sums, Tables
from fastols_kernels.reweighted.records import Block, Rows, Settings, Work
from fastols_kernels.simd.primitives import LANES


class RowTerms(NamedTuple):
    """Each row's part in a generalised linear model, per unit of prior weight."""

    root: Floats  # of its working weight
    residual: Floats  # its score, over that root
    deviance: Floats
    pearson: Floats


@reused
def _scratch(
    n_columns: int, width: int, capacity: int, has_extras: int
) -> tuple[Rows, Block, Work]:
    rows = records.new_rows(n_columns, width, capacity, has_extras)
    return rows, records.new_block(n_columns, width), records.new_work(n_columns, width)


def new_tables(summaries: Floats, whiteners: Floats, n_columns: int, n_fields: int) -> Tables:
    """Allocate the tables of some models. The kernels will write over the whiteners."""
    count, size = len(summaries), n_columns - 1
    outputs = empty(count, n_fields), empty(count, size), empty(count, size**2)
    return Tables(np.ascontiguousarray(summaries), whiteners, *outputs)


def fit_segments(
    columns: Columns, extras: Columns, segments: Segments, settings: Settings, tables: Tables
) -> None:
    """Fit each segment as a whole model."""
    lengths, n_columns = segments.stops - segments.starts, tables.estimates.shape[1] + 1
    for width, wanted in split_by_width(lengths, np.ones(len(lengths), bool), n_columns):
        capacity = round_up(int(lengths[wanted].max()) * width // LANES + 1, 2 * LANES)
        scratch = _scratch(n_columns, width, capacity, settings.has_extras)
        plan = new_plan(len(lengths), width)
        fitting.fit_segments(columns, extras, segments, wanted, settings, plan, *scratch, tables)


def new_sums(count: int, n_columns: int, with_bins: bool) -> Sums:
    """Give the sums of no rows."""
    bins = np.zeros((count, 3 * medians.N_BINS * with_bins))
    bins[:, medians.N_BINS :] = -np.inf
    products = np.zeros((count, products_size(n_columns)))
    return Sums(np.zeros((count, records.N_TALLIES)), products, bins)


def add_sums(totals: Sums, rows: Ints, more: Sums) -> None:
    """Add sums to some rows of the totals, in order."""
    n_added = records.FIRST_MAXIMUM, totals.products.shape[1], medians.N_BINS
    with np.errstate(all="ignore"):
        for total, part, split in zip(totals, more, n_added, strict=True):
            np.add.at(total[:, :split], rows, part[:, :split])
            np.maximum.at(total[:, split:], rows, part[:, split:])


def sweep_segments(
    columns: Columns,
    extras: Columns,
    segments: Segments,
    settings: Settings,
    tables: Tables,
    with_bins: bool,
) -> Sums:
    """Give the sums of each segment, at the point of the model in its slot."""
    n_columns = tables.estimates.shape[1] + 1
    sums = new_sums(len(segments.slots), n_columns, with_bins)
    scratch = _scratch(n_columns, 1, records.BLOCK_VECTORS, settings.has_extras)
    fitting.sweep_segments(columns, extras, segments, settings, *scratch, tables, sums)
    return sums


def _median_of_bins(bins: Floats) -> Floats:
    """Give each row's median, taking the values in a bin to be evenly spread."""
    counts, negated_least, greatest = bins.reshape(len(bins), 3, -1).transpose(1, 0, 2)
    up_to, rows = counts.cumsum(axis=1), np.arange(len(bins))
    middles = []
    with np.errstate(all="ignore"):
        for rank in (np.ceil(up_to[:, -1] / 2), np.floor(up_to[:, -1] / 2) + 1):
            at = rows, (up_to >= rank[:, None]).argmax(axis=1)
            share = (up_to[at] - rank) / np.maximum(counts[at] - 1, 1)
            middles.append(greatest[at] * (1 - share) - negated_least[at] * share)
    return middles[0] / 2 + middles[1] / 2


def advance_models(settings: Settings, tables: Tables, sums: Sums | None) -> None:
    """Move each model on by its sums. With none, start it."""
    n_columns = tables.estimates.shape[1] + 1
    if sums is not None and sums.bins.size:
        sums.tallies[:, records.MEDIAN_FOUND] = _median_of_bins(sums.bins)
    work, given = records.new_work(n_columns, 1), sums or new_sums(0, n_columns, False)
    fitting.advance_models(sums is None, settings, work, tables, given)


def is_unfinished(tables: Tables) -> Flags:
    """Mark the models that need another sweep."""
    return tables.records[:, records.PHASE] != records.DONE


def row_terms(family: int, targets: Floats, linear: Floats, expected: bool = True) -> RowTerms:
    """Give some rows' terms. They are NaN where the target or the linear predictor is."""
    count = len(targets)
    inputs, out = empty(2, round_up(count)), empty(len(RowTerms._fields), round_up(count))
    inputs[0, :count], inputs[1, :count], inputs[:, count:] = targets, linear, 1
    families.write_row_terms(family, expected, inputs[0], inputs[1], out)
    return RowTerms(*out[:, :count])
