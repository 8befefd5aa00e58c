"""From states to estimates, standard errors and sums of squares.

The factor's columns are scaled by powers of two, and inverted with 1 in place of the
residual norm. The last column of that inverse is then minus the coefficients, and the lengths
of its rows are the standard errors per unit of noise.

Column `j` of the inverse says how much of each earlier column goes into explaining column
`j`. If their rounding errors, so weighted, could add up to what remains of it, it is aliased
and is deleted. Columns are judged in order, so the later of two collinear columns goes.

A residual norm that rounding could explain is taken for zero, unless the state is marked as having
residuals (see `swamping`). Then its digits are lost, and it is NaN with all that depends on it.
"""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import (
    LOG_WEIGHT_SUM,
    N_ROWS,
    SHIFT,
    WEIGHT_SUM,
    Floats,
    Ints,
    aligned,
    round_up,
)
from fastols_kernels.linalg.packs import EMPTY, factor_row, fetch, gather_rows, put, scatter_rows
from fastols_kernels.linalg.triangles import Triangles, delete_column, invert_panel
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Mask,
    Vector,
    any_lane,
    first_lanes,
    is_finite,
    is_number,
    load,
    maximum,
    minimum,
    multiply_add,
    splat,
    sqrt,
    store,
    unit_scale,
    where,
)

OK, RANK_DEFICIENT, SATURATED, TOO_FEW_ROWS, NON_FINITE = range(5)

# Fields of a model's summary. Norms stand for sums of squares, which may overflow.
STATUS, RANK, RESIDUAL_NORM, EXPLAINED_NORM, R2 = range(5)
ERROR = 5  # the relative error that refinement could remove; 0 if it is not worth a pass
CONDITION, N = 6, 7
N_SUMMARY = 8

# Rows of a model's whitener, each with an entry per column.
WHITENER_SHIFT, WHITENER_SCALE = 0, 1
WHITENER_TOLERANCE = (
    2  # for an aliased column, how far rounding may take it from its relation; else 0
)
# From here, a square. Its upper triangle is the inverse of the scaled, shifted factor. Below the
# diagonal, an aliased column's row holds its relation: the multiples of the earlier columns
# that cancel it. The last row holds the effects, which are the factor's last column.
WHITENER_SQUARE = 3

ROUNDOFF = 2.0**-53
FACTOR_NOISE = 2.0**-46  # what factoring leaves of a dependent column, with room to spare
_NOISE_FLOOR, _PIVOT_FLOOR = 1e-25, 1e-40
_ILL_CONDITIONED = 100.0
_MARGIN = 16.0
_TRUSTED = 1e6  # an estimate this many times its rounding error survives the loss of the residuals


class Settings(NamedTuple):
    """What a state does not say about its model."""

    precision: Floats  # per column: the rounding error that it came with, as a share of its values
    noise: Floats  # and the part of that error which does not shrink with them
    intercept: bool
    frequency: bool  # the weights count rows
    thorough: bool  # a second pass is cheap, so even the last digits are worth it
    min_rows: float = 0.0


class Solution(NamedTuple):
    """A row for each model. The whitener may have no rows, and is then not written."""

    estimates: Floats
    errors: Floats
    summary: Floats
    whitener: Floats


class Workspace(NamedTuple):
    """Scratch for one pack. Per-column quantities are one vector each."""

    state: Floats
    shift: Floats  # as a multiple of the scaled ones, in scaled units
    scale: Floats
    norms: Floats
    noise: Floats
    kept: Floats
    offered: Floats
    lengths: Floats  # of the inverse's rows, and last the condition number
    first_row: Floats  # of the inverse, with the shift undone
    output: Floats


def whitener_size(n_columns: int) -> int:
    """Count the numbers in one model's whitener."""
    return (WHITENER_SQUARE + n_columns) * n_columns


def new_workspace(n_columns: int, width: int) -> Workspace:
    """Allocate the scratch."""
    packed = round_up(whitener_size(n_columns) + N_SUMMARY) * width
    return Workspace(*aligned(packed, *[n_columns * LANES] * 8, packed))


@inline
def input_rounding(settings: Settings, column: int, norm: Vector, ones_norm: Vector) -> Vector:
    """Bound the norm of the rounding errors that a column came with, from its uncentred norm."""
    return multiply_add(settings.precision[column], norm, settings.noise[column] * ones_norm)


@inner
def _unpack(
    first: int, settings: Settings, triangles: Triangles, work: Workspace
) -> tuple[Vector, Mask]:
    """Scale the factor into its square. Count the non-zero terms, and mask the finite models."""
    n_columns, width, stride = triangles.n_columns, triangles.width, triangles.stride
    state, square = work.state, triangles.factor
    root_weight = fetch(state, factor_row(0, n_columns), width)
    ones_size = 1.0 / unit_scale(root_weight)
    n_nonzero, finite = splat(first), first_lanes(LANES)
    for column in range(first, n_columns):
        shift = fetch(state, SHIFT + column, width) if column else splat(0.0)
        store(work.offered, column * LANES, where(is_number(shift), 1.0, 0.0))
        shift = where(is_number(shift), shift, 0.0)
        top = fetch(state, factor_row(0, n_columns) + column, width)
        uncentred_top = multiply_add(root_weight, shift, top)
        size = abs(uncentred_top)
        for row in range(1, column + 1):
            size += abs(fetch(state, factor_row(row, n_columns) + column, width))
        finite &= is_finite(size)
        # A column of zeros still has a top entry if its shift came from a row outside the model.
        scale = unit_scale(maximum(abs(top), size))
        centred = splat(0.0)
        for row in range(1, column + 1):
            entry = fetch(state, factor_row(row, n_columns) + column, width) * scale
            put(square, row * stride + column, width, entry)
            centred = multiply_add(entry, entry, centred)
        uncentred_top *= scale
        top = top * scale if settings.intercept else uncentred_top
        put(square, column, width, top)
        norm = sqrt(multiply_add(top, top, centred))
        rounding = input_rounding(
            settings,
            column,
            sqrt(multiply_add(uncentred_top, uncentred_top, centred)),
            minimum(root_weight * scale, 1e300),
        )
        at = column * LANES
        store(work.shift, at, shift * scale * ones_size if settings.intercept else splat(0.0))
        store(work.scale, at, scale)
        store(work.norms, at, norm)
        store(work.noise, at, multiply_add(norm, FACTOR_NOISE, rounding + _NOISE_FLOOR))
        store(work.kept, at, 1.0)
        if (column > 0 or settings.intercept) and column < n_columns - 1:
            n_nonzero += where(size > 0.0, 1.0, 0.0)
    return n_nonzero, finite


@inline
def _weighted_column(triangles: Triangles, column: int, weights: Floats) -> Vector:
    """Sum the magnitudes in a column of the inverse, each times its row's weight."""
    result = splat(0.0)
    for row in range(column + 1):
        entry = fetch(triangles.inverse, row * triangles.stride + column, triangles.width)
        result = multiply_add(abs(entry), load(weights, row * LANES), result)
    return result


@inner
def _invert_kept(begin: int, first: int, triangles: Triangles, work: Workspace) -> None:
    """Invert the panel that starts at `begin`, whose pivots are new from column `first` on."""
    target, width = triangles.n_columns - 1, triangles.width
    for row in range(first, min(begin + triangles.panel, target)):
        pivot = maximum(fetch(triangles.factor, row * triangles.stride + row, width), _PIVOT_FLOOR)
        put(triangles.reciprocals, row, width, load(work.kept, row * LANES) / pivot)
    put(triangles.reciprocals, target, width, 1.0)
    invert_panel(triangles, begin)


@inner
def _invert(first: int, solvable: Mask, triangles: Triangles, work: Workspace) -> None:
    """Invert the factor, deleting aliased columns on the way. Each column is judged once."""
    n_columns = triangles.n_columns
    for begin in range(first - first % triangles.panel, n_columns, triangles.panel):
        _invert_kept(begin, max(begin, first), triangles, work)
        for column in range(max(begin, first), min(begin + triangles.panel, n_columns - 1)):
            aliased = solvable & ~(_weighted_column(triangles, column, work.noise) < 1.0)
            if any_lane(aliased):
                delete_column(triangles, column, aliased)
                at = column * LANES
                store(work.kept, at, where(aliased, 0.0, load(work.kept, at)))
                _invert_kept(begin, column, triangles, work)


@inner
def _measure_rows(first: int, triangles: Triangles, work: Workspace) -> Vector:
    """Undo the shift in the inverse, measure its rows, and give a condition number."""
    target, width, stride = triangles.n_columns - 1, triangles.width, triangles.stride
    first_length, condition = splat(0.0), splat(0.0)
    for column in range(first, target + 1):
        entry = fetch(triangles.inverse, column, width)
        for row in range(1, column + 1):
            shift = load(work.shift, row * LANES)
            entry = multiply_add(
                -shift, fetch(triangles.inverse, row * stride + column, width), entry
            )
        store(work.first_row, column * LANES, entry)
        if column < target:
            first_length = multiply_add(entry, entry, first_length)
    for row in range(first, target):
        length = splat(0.0)
        for column in range(row, target):
            entry = fetch(triangles.inverse, row * stride + column, width)
            length = multiply_add(entry, entry, length)
        norm = load(work.norms, row * LANES)
        condition = multiply_add(length, norm * norm, condition)
        store(work.lengths, row * LANES, sqrt(length if row else first_length))
    if not first:
        store(work.lengths, target * LANES, sqrt(condition))
    return load(work.lengths, target * LANES)


@inner
def _write_whitener(triangles: Triangles, work: Workspace, intercept: bool, lost: Vector) -> None:
    """Write the whitener. `lost` is NaN where the target's part of it is only rounding, else 0."""
    n_columns, width, stride = triangles.n_columns, triangles.width, triangles.stride
    output, last = work.output, n_columns - 1
    for row in range(n_columns):
        shift = fetch(work.state, SHIFT + row, width) if row and intercept else splat(0.0)
        put(output, WHITENER_SHIFT * n_columns + row, width, where(is_number(shift), shift, 0.0))
        put(output, WHITENER_SCALE * n_columns + row, width, load(work.scale, row * LANES))
        aliased = load(work.kept, row * LANES) < (
            load(work.offered, row * LANES) if row else splat(0.0)
        )
        has_aliased, tolerance = any_lane(aliased), load(work.noise, row * LANES)
        at = (WHITENER_SQUARE + row) * n_columns
        for column in range(row):
            entry = (
                fetch(triangles.factor, column * stride + last, width) + lost
                if row == last
                else splat(0.0)
            )
            if has_aliased:
                for between in range(column, row):
                    part = fetch(triangles.factor, between * stride + row, width)
                    entry -= part * fetch(triangles.inverse, column * stride + between, width)
                entry = where(aliased, entry, 0.0)
                tolerance = multiply_add(abs(entry), load(work.noise, column * LANES), tolerance)
            put(output, at + column, width, entry)
        for column in range(row, n_columns):
            entry = fetch(triangles.inverse, row * stride + column, width)
            put(output, at + column, width, entry + lost if column == last else entry)
        put(
            output,
            WHITENER_TOLERANCE * n_columns + row,
            width,
            where(aliased, _MARGIN * tolerance, 0.0),
        )


@inner
def solve_pack(
    first: int,
    settings: Settings,
    triangles: Triangles,
    work: Workspace,
    rows: Ints,
    solution: Solution,
) -> bool:
    """Solve the states in `work`, into these rows of `solution`, and tell if no column was deleted.

    If none was, a next pack that differs only in its target may pass that column as `first`.
    """
    target, width, stride = triangles.n_columns - 1, triangles.width, triangles.stride
    first_term = 0 if settings.intercept else 1
    n_rows = fetch(work.state, WEIGHT_SUM if settings.frequency else N_ROWS, width)
    n_nonzero, finite = _unpack(first, settings, triangles, work)
    solvable = finite & (n_rows >= maximum(n_nonzero, 1.0))
    solvable &= fetch(work.state, N_ROWS, width) >= settings.min_rows
    if not settings.intercept:
        delete_column(triangles, 0, first_lanes(LANES))
        store(work.kept, 0, 0.0)
    _invert(first, solvable, triangles, work)
    condition = _measure_rows(first, triangles, work)

    rank, n_offered, explained = splat(0.0), splat(-first_term), splat(0.0)
    for row in range(target):
        rank += load(work.kept, row * LANES)
        n_offered += load(work.offered, row * LANES)
        entry = fetch(triangles.factor, row * stride + target, width)
        if row:
            explained = multiply_add(entry, entry, explained)
    residual = abs(fetch(triangles.factor, target * stride + target, width))
    # What the fit adds up and cancels: its rounding errors are proportional to this.
    bulk = _weighted_column(triangles, target, work.norms)
    varies = sqrt(multiply_add(residual, residual, explained)) > load(work.noise, target * LANES)
    has_residuals = varies & (n_rows > rank)
    is_exact = ~has_residuals | (residual <= FACTOR_NOISE * bulk)
    explained = where(varies, explained, 0.0)
    is_marked = fetch(work.state, factor_row(target, target + 1) + target, width) < 0.0
    # Behind the shift, a heavy row leaves the residuals clear, but its rounding aliases columns.
    is_outweighed = (rank < n_offered) & (
        residual <= FACTOR_NOISE * abs(load(work.shift, target * LANES))
    )
    is_lost = is_marked & (is_exact | is_outweighed) & (n_rows > rank)
    lost = where(is_lost, math.nan, 0.0)
    residual = where(is_exact, 0.0, residual) + lost
    # The huge row may also be why a column seems aliased, and then no estimate means what it says.
    doubt = where(rank < n_offered, math.inf, _TRUSTED * ROUNDOFF * bulk)

    rse = residual / sqrt(n_rows - rank)
    unscale = 1.0 / load(work.scale, target * LANES)
    worst = splat(0.0)
    for term in range(first_term, target):
        entry = fetch(triangles.inverse, term * stride + target, width)
        estimate = 0.0 - (entry if term else load(work.first_row, target * LANES))
        shown = solvable & (load(work.kept, term * LANES) > 0.0)
        worst = maximum(where(shown, load(work.lengths, term * LANES) / abs(estimate), 0.0), worst)
        shown &= ~is_lost | (abs(estimate) > doubt * load(work.lengths, term * LANES))
        estimate *= load(work.scale, term * LANES) * unscale
        put(work.output, term - first_term, width, where(shown, estimate, math.nan))
    scatter_rows(work.output, width, rows, solution.estimates)
    for term in range(first_term, target):
        error = rse * load(work.lengths, term * LANES) * (load(work.scale, term * LANES) * unscale)
        shown = solvable & (load(work.kept, term * LANES) > 0.0)
        put(work.output, term - first_term, width, where(shown, error, math.nan))
    scatter_rows(work.output, width, rows, solution.errors)

    suspect = condition > _ILL_CONDITIONED
    residual_error = where(is_exact, 0.0, bulk / residual)
    if settings.thorough:
        suspect |= has_residuals & (bulk > _ILL_CONDITIONED * residual)
        residual_error = where(has_residuals & suspect, bulk / residual, 0.0)
    estimate_error = where(suspect, worst * multiply_add(condition, residual, bulk), 0.0)
    error = minimum(ROUNDOFF * maximum(estimate_error, residual_error), 1.0)
    # An error also sends a small fit the general way, which looks for heavy rows.
    is_weighted = abs(fetch(work.state, LOG_WEIGHT_SUM, width)) > 0.0
    seems_constant = ~varies & (load(work.norms, target * LANES) > 0.0)
    error = where(varies, error, 0.0)
    error = where(is_weighted & (seems_constant | (is_outweighed & has_residuals)), 1.0, error)
    error = where(is_lost, where(varies & ~(rank < n_offered), 1.0, 0.0), error)

    status = where(rank < n_offered, RANK_DEFICIENT, OK)
    status = where(n_rows > rank, status, SATURATED)
    put(
        work.output, STATUS, width, where(solvable, status, where(finite, TOO_FEW_ROWS, NON_FINITE))
    )
    blank = where(solvable, 0.0, math.nan)
    put(work.output, RANK, width, rank + blank)
    put(work.output, RESIDUAL_NORM, width, residual * unscale + blank)
    put(work.output, EXPLAINED_NORM, width, sqrt(explained) * unscale + blank)
    put(work.output, R2, width, explained / multiply_add(residual, residual, explained) + blank)
    put(work.output, ERROR, width, where(solvable, error, 0.0))
    put(work.output, N, width, n_rows)
    put(work.output, CONDITION, width, condition + blank)
    scatter_rows(work.output, width, rows, solution.summary)
    if len(solution.whitener):
        _write_whitener(triangles, work, settings.intercept, lost)
        scatter_rows(work.output, width, rows, solution.whitener)
    return not any_lane(~solvable | (rank < target))


@inner
def _shares_predictors(state: Floats, other: Floats, n_columns: int, width: int) -> bool:
    """Tell whether each state of a pack equals another state in all but its target."""
    is_same = first_lanes(LANES)
    for row in range(-1, n_columns - 1):  # the counts and the shift come before row 0
        start = factor_row(row, n_columns) if row >= 0 else SHIFT
        for entry in range(start + row if row >= 0 else 0, start + n_columns - 1):
            is_same &= fetch(state, entry, width) == other[entry]
        if any_lane(~is_same):
            return False
    return True


@kernel
def solve_states(
    states: Floats,
    settings: Settings,
    triangles: Triangles,
    work: Workspace,
    rows: Ints,
    solution: Solution,
) -> None:
    """Solve every state, into the same row of `solution`."""
    n_columns, can_reuse = triangles.n_columns, False
    for first in range(0, len(states), triangles.width):
        for lane in range(triangles.width):
            rows[lane] = first + lane if first + lane < len(states) else EMPTY
        gather_rows(states, rows, triangles.width, work.state)
        earlier = states[max(first - triangles.width, 0)]
        shares = _shares_predictors(work.state, earlier, n_columns, triangles.width)
        column = (n_columns - 1) * (shares and can_reuse)
        can_reuse = solve_pack(column, settings, triangles, work, rows, solution) and shares
