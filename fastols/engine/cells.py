"""Factors and refines models with many dummies, from the few base columns of their cells."""

import numpy as np

from fastols.engine import workers
from fastols.engine.swamping import look_perfect
from fastols_kernels.layout import Columns, Floats, Ints, Segments
from fastols_kernels.linalg import householder
from fastols_kernels.linalg.tiles import new_tile
from fastols_kernels.linalg.triangles import new_triangles
from fastols_kernels.linear import cell_gradients
from fastols_kernels.linear.cells import REFUSED, UNEVEN, Cells, Patterns, factor_cells, new_row
from fastols_kernels.linear.factor import new_workspace
from fastols_kernels.linear.refine import sums_size
from fastols_kernels.linear.solve import Solution
from fastols_kernels.simd.primitives import LANES

_TASK_COST = 2**26
_TILE_CAPACITY = 32


def join_cells(cells: Cells, patterns: Patterns, states: Floats, threads: int) -> bool:
    """Write each model's state. Give False if some model needs its rows, and not only its cells."""
    n_columns, n_models = len(patterns.bases), len(states)
    outcomes = np.empty(n_models, np.int64)

    def factor(span: slice) -> None:
        factor_cells(
            cells,
            patterns,
            span.start,
            span.stop,
            new_row(n_columns),
            new_triangles(n_columns, 1),
            new_workspace(n_columns, 1),
            new_tile(n_columns, householder.tile_capacity(n_columns)),
            householder.new_reflectors(n_columns),
            states,
            outcomes,
        )

    cost = n_columns**3
    workers.run(factor, workers.spans(n_models, _TASK_COST // cost), threads, n_models * cost)
    # Only the rows can tell a perfect fit from one whose residuals a huge row hides.
    suspects, _ = look_perfect(states, np.flatnonzero(outcomes == UNEVEN), n_columns)
    return not (len(suspects) or (outcomes == REFUSED).any())


def sum_gradients(
    columns: Columns, segments: Segments, models: Ints, patterns: Patterns, solution: Solution
) -> tuple[Floats, Ints]:
    """Give a row of refinement's sums for each model that has a segment, and list those models.

    Each segment has a model or -1, and its slot is its pattern or -1.
    """
    used = np.flatnonzero((models >= 0) & (segments.slots >= 0))
    used = used[np.argsort(models[used], kind="stable")]
    distinct, firsts = np.unique(models[used], return_index=True)
    n_columns, n_bases = len(patterns.bases), int(patterns.bases[-1]) + 1
    sums = np.zeros((len(distinct), sums_size(n_columns)))
    cell_gradients.sum_cell_gradients(
        columns,
        segments._replace(
            starts=segments.starts[used], stops=segments.stops[used], slots=segments.slots[used]
        ),
        np.append(firsts, len(used)),
        distinct,
        patterns,
        solution,
        np.empty(LANES, np.int64),
        new_tile(n_bases, _TILE_CAPACITY),
        cell_gradients.new_workspace(n_columns, n_bases),
        sums,
    )
    return sums, distinct
