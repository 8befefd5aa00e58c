"""Fitting many models, one after another."""

from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import Columns, Floats, Ints
from fastols_kernels.quantile.frames import HEADROOM, Model, open_frame, place_terms
from fastols_kernels.quantile.screening import Workspace, solve_model, total_loss
from fastols_kernels.quantile.simplex import OPTIMAL
from fastols_kernels.simd.vectors import exact_sum, lane_of, product_error, splat, unit_scale

# Fields of a model's outcome. The loss is NaN if there is no model, or the search did not end.
LOSS, N_STEPS, INTERCEPT, TARGET_CENTRE = range(4)
N_OUTCOMES = 4


class Problems(NamedTuple):
    """A row for each model of a task."""

    starts: Ints
    stops: Ints
    targets: Ints
    quantiles: Floats
    slots: Ints  # the rows of the results
    whiteners: Floats  # from least squares
    conditions: Floats


class Planes(NamedTuple):
    """A row for each model. The first three have an entry for the ones and for each predictor."""

    estimates: Floats  # of the centred columns; NaN for a term that is not kept
    centres: Floats
    units: Floats  # of the covariance, in which no square overflows
    outcomes: Floats


@inline
def open_model(columns: Columns, problems: Problems, index: int, work: Workspace) -> Model:
    """Make a model's frame, and start from its least-squares estimates."""
    frame, whitener = work.frame, problems.whiteners[index]
    model = Model(
        problems.starts[index],
        problems.stops[index],
        frame.n_columns - 1 + problems.targets[index],
        place_terms(whitener, frame),
        problems.quantiles[index],
    )
    open_frame(columns, model, whitener, frame, work.estimates.high)
    for place in range(model.rank):
        work.estimates.low[place] = 0.0
    return model


@inline
def unit_of(rank: int, work: Workspace) -> float:
    """Give a power of two near the scaled estimates, or near the target if they are all zero."""
    size = 0.0
    for place in range(rank):
        size += abs(work.estimates.high[place])
    return 1.0 / lane_of(unit_scale(size), 0) if size else HEADROOM


@inner
def _plain_intercept(rank: int, work: Workspace) -> float:
    """Undo the centring in double-double, since the terms may be far larger than their sum."""
    frame, estimates = work.frame, work.estimates
    high, low, size = splat(frame.centres[rank] * frame.scales[rank]), splat(0.0), 0.0
    for place in range(rank):
        value = -frame.centres[place] * frame.scales[place] if place else 1.0
        high, lost = exact_sum(high, value * estimates.high[place])
        low += lost + product_error(value, estimates.high[place]) + value * estimates.low[place]
        size += abs(value * estimates.high[place])
    intercept = lane_of(high + low, 0)
    return float(intercept / frame.scales[rank]) if abs(intercept) > 2.0**-90 * size else 0.0


@kernel
def fit_models(columns: Columns, problems: Problems, work: Workspace, planes: Planes) -> None:
    """Fit each model. Entries of `planes` that have no value are left as they are."""
    frame = work.frame
    for index, slot in enumerate(problems.slots):
        model = open_model(columns, problems, index, work)
        outcome, n_steps, n_held = solve_model(columns, model, work, problems.conditions[index])
        planes.outcomes[slot, N_STEPS] = n_steps
        if outcome != OPTIMAL:
            continue
        planes.outcomes[slot, LOSS] = total_loss(columns, model, work, n_held)
        planes.outcomes[slot, INTERCEPT] = _plain_intercept(model.rank, work)
        planes.outcomes[slot, TARGET_CENTRE] = frame.centres[model.rank]
        target_scale, unit = frame.scales[model.rank], unit_of(model.rank, work)
        for column in range(frame.n_columns - 1):
            place = frame.places[column]
            if place >= 0:
                scale = frame.scales[place]
                planes.estimates[slot, column] = work.estimates.high[place] / target_scale * scale
                planes.centres[slot, column] = frame.centres[place]
                planes.units[slot, column] = unit / target_scale * scale
