"""The two ways to run the loop: on whole models while their rows are in the cache, or by passes.

Every table has a row for each segment, or in `advance_models` for each model.
"""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inner, kernel
from fastols_kernels.inference.projection import open_whitener
from fastols_kernels.layout import Columns, Flags, Floats, Segments
from fastols_kernels.linalg.packs import (
    EMPTY,
    Plan,
    fetch,
    gather_rows,
    plan_packs,
    put,
    scatter_rows,
)
from fastols_kernels.linalg.tiles import Pack, open_pack
from fastols_kernels.reweighted import records
from fastols_kernels.reweighted.medians import add_to_bins, select_median
from fastols_kernels.reweighted.newton import column_scale, square_entry
from fastols_kernels.reweighted.records import (
    DONE,
    MEASURE,
    N_TALLIES,
    PHASE,
    Block,
    Rows,
    Settings,
    Work,
    clear,
    get,
    join_lanes,
    place,
)
from fastols_kernels.reweighted.starts import begin
from fastols_kernels.reweighted.steps import advance
from fastols_kernels.reweighted.sweeps import load_rows, sweep, write_sizes
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    first_lanes,
    lane_of,
    least,
    load,
    multiply_add,
    splat,
    store,
    where,
)


class Tables(NamedTuple):
    """The models."""

    summaries: Floats  # of their least-squares fits
    whiteners: Floats  # at first those of least squares; at the end, of the information
    records: Floats  # or only their results
    estimates: Floats  # for the shifted columns, the ones included; if separated, the direction
    covariances: Floats  # the inverse of the information, for the shifted and scaled columns


class Sums(NamedTuple):
    """What a pass gives."""

    tallies: Floats
    products: Floats
    bins: Floats  # no columns unless a median is wanted


@inner
def _choose_one(work: Work, row: int) -> None:
    for lane in range(LANES):
        work.members[lane] = EMPTY if lane else row


@inner
def _next_phase(work: Work) -> int:
    return int(lane_of(least(get(work.record, PHASE)), 0))


@inner
def _open_rows(segments: Segments, settings: Settings, rows: Rows, work: Work) -> Pack:
    if settings.has_extras:
        open_pack(segments, work.members, work.width, rows.extras)
    return open_pack(segments, work.members, work.width, rows.tile)


@inner
def _conclude(work: Work, estimates: Floats, covariances: Floats) -> None:
    """Turn the coefficients of the coordinates into those of the columns."""
    whitener, size, width = work.whitener, work.size, work.width
    for row in range(size):
        estimate = splat(0.0)
        for column in range(row, size):
            entry = fetch(whitener, square_entry(work, row, column), width)
            coefficient = get(work.record, place(work, records.COEFFICIENTS, column))
            estimate = multiply_add(entry, coefficient, estimate)
        estimate *= column_scale(work, row)
        if row == 0:
            estimate += get(work.record, records.TARGET_SHIFT)
        is_kept = abs(fetch(whitener, square_entry(work, row, row), width)) > 0.0
        put(work.output, row, width, where(is_kept, estimate, math.nan))
    scatter_rows(work.output, width, work.members, estimates)
    for row in range(size):
        for other in range(row, size):
            product = splat(0.0)
            for column in range(other, size):
                entry = fetch(whitener, square_entry(work, row, column), width)
                partner = fetch(whitener, square_entry(work, other, column), width)
                product = multiply_add(entry, partner, product)
            put(work.output, row * size + other, width, product)
            put(work.output, other * size + row, width, product)
    scatter_rows(work.output, width, work.members, covariances)


@kernel
def fit_segments(
    columns: Columns,
    extras: Columns,
    segments: Segments,
    wanted: Flags,
    settings: Settings,
    plan: Plan,
    rows: Rows,
    block: Block,
    work: Work,
    tables: Tables,
) -> None:
    """Fit each wanted segment as a whole model. `rows` has room for the longest."""
    width, members, tally, target = work.width, work.members, work.tally, segments.first_target
    for index in range(plan_packs(segments, wanted, plan)):
        for lane in range(LANES):
            members[lane] = plan.members[index, lane] if lane < width else EMPTY
            work.spare[lane] = width == 1 or members[lane] != EMPTY
        pack = _open_rows(segments, settings, rows, work)
        gather_rows(tables.summaries, members, LANES, tally)
        gather_rows(tables.whiteners, members, width, work.whitener)
        begin(tally, load(work.spare, 0) > 0.0, settings, work)
        n_vectors, is_stale = 0, True
        while _next_phase(work) != DONE:
            phase = _next_phase(work)
            if is_stale:
                scatter_rows(work.whitener, width, members, tables.whiteners)
                open_whitener(tables.whiteners, members, width, False, rows.tile, rows.whitener)
                clear(tally, records.ROW_SUM, records.WRONG_WAY)
                n_vectors = load_rows(columns, extras, target, pack, 0, True, settings, rows, tally)
                join_lanes(work, records.ROW_SUM, records.WRONG_WAY)
            if phase == MEASURE:
                write_sizes(rows, n_vectors, settings, work)
                is_measured = get(work.record, PHASE) == MEASURE
                median = select_median(rows, n_vectors, settings.frequency, is_measured, work)
                store(tally, records.MEDIAN_FOUND * LANES, median)
            else:
                clear(tally, 0, records.ROW_SUM)
                clear(tally, records.WRONG_WAY, N_TALLIES)
                sweep(rows, n_vectors, True, phase, settings, block, work)
                join_lanes(work, 0, records.ROW_SUM)
                join_lanes(work, records.WRONG_WAY, records.MEDIAN_FOUND)
            is_stale = advance(phase, block.products, settings, work)
        scatter_rows(work.whitener, width, members, tables.whiteners)
        scatter_rows(work.record, LANES, members, tables.records)
        _conclude(work, tables.estimates, tables.covariances)


@kernel
def sweep_segments(
    columns: Columns,
    extras: Columns,
    segments: Segments,
    settings: Settings,
    rows: Rows,
    block: Block,
    work: Work,
    tables: Tables,
    sums: Sums,
) -> None:
    """Sweep each segment, into its row of sums. A segment's slot is its model."""
    members, tally, target = work.members, work.tally, segments.first_target
    for index in range(len(segments.slots)):
        _choose_one(work, index)
        pack = _open_rows(segments, settings, rows, work)
        members[0] = segments.slots[index]
        gather_rows(tables.records, members, LANES, work.record)
        open_whitener(tables.whiteners, members, 1, False, rows.tile, rows.whitener)
        phase = int(work.record[PHASE * LANES])
        is_new = work.record[records.N_SWEEPS * LANES] == 0.0
        clear(tally, 0, N_TALLIES)
        for offset in range(0, pack.longest, pack.tile_rows):
            count = load_rows(columns, extras, target, pack, offset, is_new, settings, rows, tally)
            if phase == MEASURE:
                write_sizes(rows, count, settings, work)
                add_to_bins(rows, count, settings.frequency, work, sums.bins[index])
            else:
                sweep(rows, count, offset == 0, phase, settings, block, work)
        join_lanes(work, 0, N_TALLIES)
        members[0] = index
        scatter_rows(tally, LANES, members, sums.tallies)
        scatter_rows(block.products, 1, members, sums.products)


@kernel
def advance_models(
    is_new: bool, settings: Settings, work: Work, tables: Tables, sums: Sums
) -> None:
    """Start each model if they are new, and else move it on by its row of sums."""
    members = work.members
    for model in range(len(tables.records)):
        if not is_new and tables.records[model, PHASE] == DONE:
            continue
        _choose_one(work, model)
        gather_rows(tables.whiteners, members, 1, work.whitener)
        gather_rows(tables.summaries if is_new else sums.tallies, members, LANES, work.tally)
        if is_new:
            begin(work.tally, first_lanes(LANES), settings, work)
        else:
            gather_rows(tables.records, members, LANES, work.record)
            advance(int(tables.records[model, PHASE]), sums.products[model], settings, work)
        scatter_rows(work.whitener, 1, members, tables.whiteners)
        scatter_rows(work.record, LANES, members, tables.records)
        if work.record[PHASE * LANES] == DONE:
            _conclude(work, tables.estimates, tables.covariances)
