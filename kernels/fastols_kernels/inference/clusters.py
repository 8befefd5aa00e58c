"""Meats from the sums of scores over clusters. A *cell* is one cluster of one group."""

from fastols_kernels.compiler.jit import kernel
from fastols_kernels.inference.scores import (
    CACHED_ROWS,
    add_multiple,
    add_outers,
    move_meat,
)
from fastols_kernels.layout import Flags, Floats, Ints
from fastols_kernels.linear.regroup import Codes


@kernel
def number_cells(
    bounds: Ints,
    clusters: Codes,
    needs_examples: Flags,
    latest: Ints,
    cells: Codes,
    first_cells: Ints,
    examples: Codes,
) -> None:
    """Write each row's cell and each segment's first cell. Some cells may have no row.

    In the marked segments all have, and `examples` gets one. `latest` has -1 for each cluster.
    """
    n_cells = 0
    for segment in range(len(needs_examples)):
        first_cell = first_cells[segment] = n_cells
        codes = clusters[bounds[segment] : bounds[segment + 1]]
        numbers = cells[bounds[segment] : bounds[segment + 1]]
        lowest, highest = len(latest), -1
        for row in range(0 if needs_examples[segment] else len(codes)):
            lowest, highest = min(lowest, codes[row]), max(highest, codes[row])
        if 0 <= highest - lowest < len(codes):  # codes this close can number the cells themselves
            for row in range(len(codes)):
                numbers[row] = codes[row] + (first_cell - lowest)
            n_cells += highest - lowest + 1
            continue
        for row in range(len(codes)):
            # There is no branch, because clusters often come in no predictable order.
            known = latest[codes[row]]
            is_new = known < first_cell
            latest[codes[row]] = numbers[row] = known + is_new * (n_cells - known)
            examples[n_cells] = bounds[segment] + row
            n_cells += is_new
    first_cells[len(needs_examples)] = n_cells


@kernel
def add_cells(sums: Floats, places: Ints, totals: Floats) -> None:
    """Add each row of `sums` to its place in `totals`."""
    for cell in range(len(places)):
        add_multiple(1.0, sums[cell], sums.shape[1], totals[places[cell]], 0)


@kernel
def meats_of_cells(
    sums: Floats,
    size: int,
    bounds: Ints,
    is_wanted: Flags,
    work: Floats,
    meats: Floats,
    counts: Floats,
) -> None:
    """Write the meat of each wanted run of cells, and count its cells that have a usable row."""
    for run in range(len(is_wanted)):
        if not is_wanted[run]:
            continue
        n_clusters = 0
        for start in range(bounds[run], bounds[run + 1], CACHED_ROWS):
            stop = min(start + CACHED_ROWS, bounds[run + 1])
            add_outers(sums, start, stop, size, work)
            for cell in range(start, stop):
                n_clusters += sums[cell, size] > 0
        move_meat(1.0, work, size, sums.shape[1], meats[run])
        counts[run] = n_clusters
