"""Fitting many models: each segment, for each quantile and target."""

import math
from typing import NamedTuple

from fastols_kernels.compiler.jit import inline, inner, kernel
from fastols_kernels.layout import Columns, Floats, Ints
from fastols_kernels.linear.solve import CONDITION, RANK
from fastols_kernels.quantile.frames import HEADROOM, Model, open_frame, place_terms
from fastols_kernels.quantile.screening import Workspace, solve_model, total_loss
from fastols_kernels.quantile.simplex import OPTIMAL
from fastols_kernels.simd.vectors import exact_sum, lane_of, product_error, splat, unit_scale

# Fields of a model's outcome. The loss is NaN if there is no model, or the search did not end.
LOSS, N_STEPS, INTERCEPT, TARGET_CENTRE = range(4)
N_OUTCOMES = 4


class Problems(NamedTuple):
    """Segments, with the least-squares solution of each one's targets, and the quantiles.

    Models come by segment, then quantile, then target.
    """

    bounds: Ints
    whiteners: Floats
    summary: Floats
    quantiles: Floats
    n_targets: int


class Planes(NamedTuple):
    """A row for each model. The first three have an entry for the ones and for each predictor."""

    estimates: Floats  # of the centred columns; NaN for a term that is not kept
    centres: Floats
    units: Floats  # of the covariance, in which no square overflows
    outcomes: Floats


@inline
def state_of(problems: Problems, index: int) -> int:
    """Give the row of a model's least-squares solution."""
    n_targets = problems.n_targets
    return index // (n_targets * len(problems.quantiles)) * n_targets + index % n_targets


@inline
def open_model(columns: Columns, problems: Problems, index: int, work: Workspace) -> Model:
    """Make a model's frame, and start from its least-squares estimates."""
    state, frame = state_of(problems, index), work.frame
    segment, target = divmod(state, problems.n_targets)
    model = Model(
        problems.bounds[segment],
        problems.bounds[segment + 1],
        frame.n_columns - 1 + target,
        place_terms(problems.whiteners[state], frame),
        problems.quantiles[index // problems.n_targets % len(problems.quantiles)],
    )
    open_frame(columns, model, problems.whiteners[state], frame, work.estimates.high)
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
def fit_models(
    columns: Columns, problems: Problems, first: int, stop: int, work: Workspace, planes: Planes
) -> None:
    """Fit a range of the models."""
    frame = work.frame
    for index in range(first, stop):
        for column in range(frame.n_columns - 1):
            planes.estimates[index, column] = math.nan
            planes.centres[index, column], planes.units[index, column] = 0.0, 1.0
        for field in range(N_OUTCOMES):
            planes.outcomes[index, field] = math.nan
        state = state_of(problems, index)
        if math.isnan(problems.summary[state, RANK]):
            continue
        model = open_model(columns, problems, index, work)
        outcome, n_steps, n_held = solve_model(columns, model, work, problems.summary[state, CONDITION])
        planes.outcomes[index, N_STEPS] = n_steps
        if outcome != OPTIMAL:
            continue
        target_scale = frame.scales[model.rank]
        unit = unit_of(model.rank, work)
        planes.outcomes[index, LOSS] = total_loss(columns, model, work, n_held)
        planes.outcomes[index, INTERCEPT] = _plain_intercept(model.rank, work)
        planes.outcomes[index, TARGET_CENTRE] = frame.centres[model.rank]
        for column in range(frame.n_columns - 1):
            if (place := frame.places[column]) >= 0:
                scale = frame.scales[place]
                planes.estimates[index, column] = work.estimates.high[place] / target_scale * scale
                planes.centres[index, column] = frame.centres[place]
                planes.units[index, column] = unit / target_scale * scale
