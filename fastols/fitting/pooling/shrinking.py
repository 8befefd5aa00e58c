"""From one target's least-squares states to its population, and each group's shrunken estimates."""

import math
from typing import NamedTuple

import numpy as np

from fastols.engine import mixed, workers
from fastols.engine.buffers import as_slice, check_fits, empty
from fastols.engine.merging import assign_slots, merge_slots
from fastols.engine.whitening import shifted_factors
from fastols.errors import ArgumentError, listing
from fastols.fitting.aliasing import Aliasing, aliasing_of
from fastols.fitting.estimates import NON_FINITE, NOT_CONVERGED, OK, RANK_DEFICIENT, TOO_FEW_ROWS
from fastols.fitting.job import Job
from fastols.fitting.models import Models
from fastols.fitting.pooling import reml
from fastols_kernels.layout import SHIFT, Flags, Floats, Ints

_MOST_VARYING = 40
_NO_NOISE = 1e-3
_STACK_CELLS = 2**16
_FEWER = "Name fewer in terms=."


class Population(NamedTuple):
    """What the groups have in common. Terms are shifted and scaled as in `Shrunken`."""

    estimates: Floats  # in the data's units, and 0 for an aliased term
    covariance: Floats  # of those estimates
    root: Floats  # of the covariance between groups, with a row for each term
    noise: float
    log_lik: float  # restricted
    n_groups: int


class Shrunken(NamedTuple):
    """The groups' estimates, as `DenseEstimates` takes them. The last fields are shared by all."""

    estimates: Floats
    matrices: Floats
    status: Floats
    shift: Floats
    scale: Floats
    aliasing: Aliasing | None
    population: Population


class _Columns(NamedTuple):
    """The terms that have estimates, those that vary first, and then the target."""

    order: Ints  # places among the terms
    n_varying: int
    means: Floats  # of the states' columns
    combinations: Floats  # of the ones and of the states' columns less their means
    factor: Floats  # of all the rows
    shift: Floats  # the part of each term's mean, and the target's, that the intercept has taken
    sizes: Floats  # by which each term, and the target, was divided


def _choose_columns(total: Models, is_varying: Flags) -> _Columns:
    """Centre the columns where that leaves the model as it is, and scale them."""
    size, intercept = len(total.settings.precision), total.settings.intercept
    is_kept = ~np.isnan(total.solution.estimates[0])
    order = np.concatenate([np.flatnonzero(is_kept & side) for side in (is_varying, ~is_varying)])
    (square,) = shifted_factors(total.states, size)
    means = np.append(0, total.states[0, SHIFT + 1 : SHIFT + size] + square[0, 1:] / square[0, 0])
    square[0, 1:], first = 0, 1 - intercept
    # A slope that varies about a shared intercept turns on zero, so its column keeps its mean.
    is_centred = np.append(~is_varying | is_varying[0], True) & intercept
    shift, chosen = np.where(is_centred, means[first:], 0), np.append(order, -1)
    combinations = np.eye(size)[:, first:]
    combinations[0] += means[first:] - shift
    sizes = abs(square @ combinations).max(axis=0)
    sizes[sizes == 0] = 1
    combinations = (combinations / sizes)[:, chosen]
    factor = mixed.triangle(square @ combinations)
    n_varying = np.count_nonzero(is_kept & is_varying)
    return _Columns(order, int(n_varying), means[1:], combinations, factor, shift, sizes)


def _spans(n_groups: int, columns: _Columns) -> list[slice]:
    q, width = columns.n_varying, len(columns.factor)
    return workers.spans(n_groups, max(_STACK_CELLS // (q * (q + width)), 64))


def _problem(states: Floats, columns: _Columns, n_rows: float, threads: int) -> reml.Problem:
    def split(span: slice) -> tuple[Floats, Floats]:
        return mixed.split_states(
            states[span], columns.means, columns.combinations, columns.n_varying
        )

    stacks, rests = zip(*workers.run(split, _spans(len(states), columns), threads), strict=True)
    within = mixed.triangle(np.vstack(rests))
    return reml.Problem(stacks, within, len(states), n_rows - len(columns.order), threads)


def _check_support(n_groups: int, varying: list[str], target: str) -> None:
    if not varying:
        raise ArgumentError(f"No term in terms= has an estimate for {target!r}, so none can vary.")
    if len(varying) > _MOST_VARYING:
        raise ArgumentError(
            f"At most {_MOST_VARYING} terms can vary, but {len(varying):,} would. {_FEWER}"
        )
    if n_groups <= len(varying):
        raise ArgumentError(
            f"Pooling needs more groups than terms that vary, but {target!r} has usable rows in "
            f"{n_groups} groups, and {len(varying)} terms vary: {listing(varying)}. {_FEWER}"
        )


def _is_exact(problem: reml.Problem, columns: _Columns, models: Models) -> bool:
    """Tell whether the terms leave no noise, though there are rows to spare."""
    of_groups = models.rse / columns.sizes[-1]
    offset = abs(columns.means[-1]) / columns.sizes[-1] * math.sqrt(np.nansum(models.weight_sum))
    rounding = max(models.settings.precision[-1], 1e-14) * (1 + offset)
    largest = np.fmax.reduce(of_groups)  # NaN if no group has rows to spare
    return bool(largest <= rounding and abs(problem.within[-1, -1]) <= rounding)


def _population(
    problem: reml.Problem, point: reml.Point, columns: _Columns, log_weights: float
) -> Population:
    order, sizes, df = columns.order, columns.sizes, problem.df
    n_terms, basis = len(sizes) - 1, point.basis
    noise = 1 / (abs(basis[-1, -1]) * math.sqrt(df))
    estimates, roots = np.zeros(n_terms), np.zeros((n_terms, len(order) + len(point.root)))
    estimates[order] = -basis[:-1, -1] / basis[-1, -1] * (sizes[-1] / sizes[order])
    estimates[0] += columns.shift[-1]
    roots[order, : len(order)] = noise * basis[:-1, :-1]
    roots[order[: len(point.root)], len(order) :] = noise * point.root
    of_mean, of_groups = np.hsplit(roots, [len(order)])
    deviance = (
        point.deviance
        + 2 * (np.log(sizes[order]).sum() + df * math.log(sizes[-1]))
        + df * (1 + math.log(2 * math.pi / df))
        - log_weights
    )
    return Population(
        estimates,
        of_mean @ of_mean.T,
        of_groups,
        noise * sizes[-1],
        -deviance / 2,
        problem.n_groups,
    )


def shrink(job: Job, models: Models, is_varying: Flags, target: str) -> Shrunken:
    """Fit the random-coefficients model of one target, whose `models` have a row for each group."""
    n_terms, threads = len(is_varying), job.threads
    is_finite, short = models.status != NON_FINITE, np.flatnonzero(models.status == TOO_FEW_ROWS)
    is_finite[short] = np.isfinite(models.states[short]).all(axis=1)  # which `min_rows` hides
    used = np.flatnonzero(is_finite & (models.n > 0))
    if not len(used):
        raise ArgumentError(f"No group has usable rows for {target!r}, so none can be pooled.")
    states = models.states if len(used) == len(is_finite) else models.states[used]
    slots = assign_slots(np.zeros(len(used), np.int64), 1)
    merged = merge_slots(states[:, None].copy(), slots, job.design.n_columns, threads)
    total = job.models(merged[0])
    if not total.df_resid[0] > 0:
        raise ArgumentError(f"All the groups together have too few rows to fit {target!r}.")
    columns = _choose_columns(total, is_varying)
    order, q = columns.order, columns.n_varying
    varying = [job.design.terms[place] for place in order[:q]]
    _check_support(len(used), varying, target)
    check_fits(
        8
        * (
            3 * (q * len(order)) ** 2 * len(_spans(len(used), columns))
            + len(is_finite) * n_terms**2
        ),
        f"Pooling {len(is_finite):,} groups of {n_terms:,} terms",
    )
    problem = _problem(states, columns, total.n[0], threads)
    if total.rse[0] == 0 or _is_exact(problem, columns, models):
        raise ArgumentError(
            f"The terms fit {target!r} exactly in every group, so there is no noise to pool away. "
            "Use the fit as it is."
        )
    if not reml.is_identified(problem, columns.factor):
        raise ArgumentError(
            f"These groups cannot tell how {listing(varying)} vary from the noise and from one "
            "another. That happens if every group has one row, if a term is constant within each "
            f"group, or if two terms never share a group. {_FEWER}"
        )
    point, has_settled = reml.minimise(problem, columns.factor)
    # With no rows to spare, the likelihood may rise all the way to a noise of zero.
    noise_share = 1 / abs(point.basis[-1, -1] * columns.factor[-1, -1])
    has_rows_to_spare = abs(problem.within[-1, -1] / columns.factor[-1, -1]) > 1e-12
    if not has_rows_to_spare and (noise_share < _NO_NOISE or not has_settled):
        raise ArgumentError(
            f"The groups have too few rows to tell the noise in {target!r} from the ways in which "
            f"{listing(varying)} vary. {_FEWER}"
        )
    population = _population(problem, point, columns, total.log_weights[0])
    scale = columns.sizes[-1] / columns.sizes[:-1]
    estimates, matrices = empty(len(is_finite), n_terms), empty(len(is_finite), n_terms, n_terms)
    estimates[:] = population.estimates
    matrices[is_finite & (models.n == 0)] = (
        population.covariance + population.root @ population.root.T
    )
    status = np.where(is_finite, OK if len(order) == n_terms else RANK_DEFICIENT, NON_FINITE)
    if has_settled:
        _add_posteriors(problem, point, columns, used, estimates, matrices)
    else:
        status[is_finite] = NOT_CONVERGED
    estimates[:, np.isnan(total.solution.estimates[0])] = np.nan
    estimates[status >= NON_FINITE], matrices[status >= NON_FINITE] = np.nan, np.nan
    shift = columns.shift[:-1]
    return Shrunken(
        estimates, matrices, status.astype(float), shift, scale, aliasing_of(total), population
    )


def _add_posteriors(
    problem: reml.Problem,
    point: reml.Point,
    columns: _Columns,
    used: Ints,
    estimates: Floats,
    matrices: Floats,
) -> None:
    """Add each group's deviation to its `estimates`, and fill in its covariance."""
    order, n_terms = columns.order, estimates.shape[1]
    varying, length = order[: columns.n_varying], 1 / point.basis[-1, -1]
    units = length * columns.sizes[-1] / columns.sizes[varying]

    def fill(task: tuple[Floats, slice]) -> None:
        stack, span = task
        deviations, covariances = mixed.posterior(stack, point.root, point.basis)
        groups = used[span]
        shifts, squares = (
            np.zeros((len(groups), n_terms)),
            np.zeros((n_terms, n_terms, len(groups))),
        )
        shifts[:, varying] = deviations[: len(groups)] * units
        squares[np.ix_(order, order)] = covariances[: len(groups)].transpose(1, 2, 0)
        squares *= length**2 / problem.df
        estimates[as_slice(groups)] += shifts
        matrices[as_slice(groups)] = squares.transpose(2, 0, 1)

    tasks = zip(problem.stacks, _spans(len(used), columns), strict=True)
    workers.run(fill, list(tasks), problem.threads)
