"""What the loop keeps for each model, and the scratch in which it works on a pack.

A model works in *coordinates*: its columns times its whitener, which are orthonormal under the
prior weights. So the scale, the offset and the collinearity of the columns cost no digits.

A *sweep* goes over a model's rows at one point, and gives a *tally* and cross-products, both of
which add up over segments. A step then moves the model's *record* on, and its *phase* says what
the next sweep is for. Records and tallies take a vector for each field; in a narrow pack every
lane has the same value.
"""

from typing import NamedTuple

import numpy as np

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.inference.projection import new_whitener
from fastols_kernels.layout import Floats, Ints, aligned, round_up
from fastols_kernels.linalg.crossproducts import products_size
from fastols_kernels.linalg.tiles import Tile, new_tile
from fastols_kernels.linalg.triangles import Triangles, new_triangles
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Mask,
    Vector,
    greatest,
    load,
    multiply_add,
    splat,
    sqrt,
    store,
    total,
    where,
)

# Phases. Where the models of a pack differ, the earliest goes first.
(
    START,  # regress a guess at each row's linear predictor on the columns
    NULL,  # fit the intercept alone
    PROBE,  # find the directions in which no row moves but those that are running off
    CHECK,  # see whether one of them separates the rows
    MEASURE,  # find the median absolute residual
    STEP,  # take a Newton step
    TRIM,  # fit the closer half of the rows by least squares, to see if they lie on a plane
    FINISH,  # find the expected information
    DONE,
) = range(9)

CONVERGED, NOT_CONVERGED, SEPARATED, IMPOSSIBLE_TARGET, INFINITE, NO_MODEL = range(6)

# Fields of a record. Those before N_RESULTS are its results.
(
    OUTCOME,
    N_STEPS,
    N_ROWS_SEEN,
    LOSS,  # at the coefficients
    NULL_LOSS,
    LEAST_LOSS,
    SATURATED,  # the log-likelihood of a fit that meets every target
    SQUARES,  # the sum of the squared Pearson residuals, or of Huber's clipped ones
    SCALE,  # Huber's, at the coefficients
    CURVATURE,  # the sum of the working weights, or the rows that Huber's loss does not clip
    ROUNDING,  # of a residual, in Huber's fit
    PHASE,
    N_SWEEPS,
    N_HALVINGS,  # of this step
    N,
    RANK,
    CONDITION,
    REACH,  # the most that this step moves any row's linear predictor
    RADIUS,  # how far a search along one line may go at once
    LAST_MOVE,  # of that search
    MEDIAN,  # the latest median absolute residual
    TRIAL_SCALE,  # at the point
    LAST_PROPOSAL,  # the scale that the median gave at the coefficients
    EARLIER_SCALE,  # the scale that the coefficients were fitted with
    DAMPING,  # the share of its weight that a clipped row adds to the curvature
    N_SETTLED,  # steps in a row that have left as many rows clipped, or -1 once it is carried
    N_CARRIES,
    N_TRIMS,
    TARGET_SHIFT,
    HAS_PROBED,  # whether separation has been sought since the weights grew too uneven
) = range(30)
N_RESULTS, N_FIELDS = 11, 30
# After the fields come lists of coordinates: the best so far, the step from it, the one to try,
# and in Huber's fit the one that was fitted with the earlier scale.
COEFFICIENTS, DIRECTION, POINT, EARLIER_POINT = range(4)
N_LISTS = 4

# Fields of a tally: sums from a sweep, sums from loading the rows, and maxima from each in turn.
(
    LOSS_SUM,
    EARLIER_LOSS_SUM,  # under the scale of the coefficients
    SQUARES_SUM,
    SLOPE_SUM,
    CURVATURE_SUM,
    LIKELIHOOD_SUM,
    ROW_SUM,
    WEIGHT_SUM,
    TARGET_SUM,
    OFFSET_SUM,
    TARGET_LOG_SUM,  # of y log y
    LEAST_LOSS_SUM,
    SATURATED_SUM,
    LONGEST_SQUARED,  # row of coordinates
    HAS_IMPOSSIBLE,
    INVERSE_OF_LEAST,  # target that is not 0
    WRONG_WAY,  # the furthest that a row's linear predictor leads away from its target
    FURTHEST,  # that any goes
    MEDIAN_FOUND,
) = range(19)
N_TALLIES, FIRST_MAXIMUM = 19, LONGEST_SQUARED

SEPARATED_REACH = 0.02  # with separated rows, every step reaches further than this
BLOCK_VECTORS = 16  # of weighted rows, which stay in the first-level cache


class Settings(NamedTuple):
    """What every model of a job shares."""

    family: int
    is_weighted: bool  # by weights or by trials
    frequency: bool  # the weights count rows
    has_extras: bool  # there are offsets or trials
    tuning: float  # Huber's
    precision: float  # the rounding error that the target came with, as a share of its values


class Rows(NamedTuple):
    """A pack's rows. All the arrays are laid out as a column of the tile is."""

    tile: Tile  # their coordinates, and last their targets
    extras: Tile  # ones, offsets and trials
    roots: Floats  # of the weights times the trials
    logs: Floats  # of the targets
    sizes: Floats  # of the weighted residuals; or, while rows are loaded, their likelihoods
    whitener: Floats  # as `project` needs it


class Block(NamedTuple):
    """Some of the rows, under their working weights."""

    tile: Tile
    linear: Floats
    roots: Floats
    products: Floats  # of all the blocks so far


class Work(NamedTuple):
    """A pack's models."""

    record: Floats
    tally: Floats
    whitener: Floats
    output: Floats
    spare: Floats  # a vector for each column
    members: Ints  # each lane's row in the tables, or EMPTY
    triangles: Triangles
    size: int  # the coordinates
    width: int


def record_size(n_columns: int) -> int:
    """Count the numbers in one record."""
    return N_FIELDS + N_LISTS * (n_columns - 1)


def new_rows(n_columns: int, width: int, capacity: int, has_extras: int) -> Rows:
    """Allocate room for `capacity` vectors of rows."""
    roots, logs, sizes = aligned(*[capacity * LANES] * 3)
    extras = new_tile(3, capacity if has_extras else LANES, 0)
    tile = new_tile(n_columns, capacity)
    return Rows(tile, extras, roots, logs, sizes, new_whitener(n_columns, width))


def new_block(n_columns: int, width: int) -> Block:
    """Allocate a block."""
    length = BLOCK_VECTORS * LANES
    arrays = aligned(length, length, round_up(products_size(n_columns)) * width)
    return Block(new_tile(n_columns, BLOCK_VECTORS), *arrays)


def new_work(n_columns: int, width: int) -> Work:
    """Allocate the scratch for a pack's models."""
    record, tally, output, spare = aligned(
        round_up(record_size(n_columns)) * LANES,
        round_up(N_TALLIES) * LANES,
        round_up(n_columns**2) * width,
        round_up(n_columns) * LANES,
    )
    whitener, members = new_whitener(n_columns, width), np.empty(LANES, np.int64)
    triangles = new_triangles(n_columns, width)
    return Work(record, tally, whitener, output, spare, members, triangles, n_columns - 1, width)


@inline
def get(fields: Floats, field: int) -> Vector:
    """Read a field of a record or a tally."""
    return load(fields, field * LANES)


@inline
def change(fields: Floats, field: int, chosen: Mask, value: Vector) -> None:
    """Write a field in the chosen lanes."""
    store(fields, field * LANES, where(chosen, value, load(fields, field * LANES)))


@inline
def add(tally: Floats, field: int, value: Vector) -> None:
    """Add to a sum."""
    store(tally, field * LANES, load(tally, field * LANES) + value)


@inline
def place(work: Work, which: int, coordinate: int) -> int:
    """Give the field of a coordinate in one of a record's lists."""
    return N_FIELDS + which * work.size + coordinate


@inner
def combine(work: Work, chosen: Mask, out: int, coefficients: Vector, direction: Vector) -> None:
    """Set one of the lists to a combination of the coefficients and the direction."""
    for at in range(work.size):
        value = get(work.record, place(work, COEFFICIENTS, at)) * coefficients
        value = multiply_add(get(work.record, place(work, DIRECTION, at)), direction, value)
        change(work.record, place(work, out, at), chosen, value)


@inner
def copy_list(work: Work, chosen: Mask, source: int, out: int) -> None:
    """Copy one of the lists to another."""
    for at in range(work.size):
        change(work.record, place(work, out, at), chosen, get(work.record, place(work, source, at)))


@inner
def length_of(work: Work, which: int, unit: Vector) -> Vector:
    """Give the length of a list, in a unit that keeps its squares in range."""
    squares, inverse = splat(0.0), 1.0 / unit
    for at in range(work.size):
        value = get(work.record, place(work, which, at)) * inverse
        squares = multiply_add(value, value, squares)
    return sqrt(squares)


@inner
def end(work: Work, chosen: Mask, outcome: int) -> None:
    """Stop the chosen models."""
    change(work.record, OUTCOME, chosen, splat(outcome))
    change(work.record, PHASE, chosen, splat(DONE))


@inner
def clear(tally: Floats, first: int, stop: int) -> None:
    """Zero some fields of a tally."""
    for field in range(first, stop):
        store(tally, field * LANES, 0.0)


@inner
def join_lanes(work: Work, first: int, stop: int) -> None:
    """In a narrow pack, give each lane the whole model's value of some fields of the tally."""
    for field in range(first, stop if work.width == 1 else first):
        value = get(work.tally, field)
        store(work.tally, field * LANES, total(value) if field < FIRST_MAXIMUM else greatest(value))
