"""Restricted maximum likelihood for the covariance D = Λ Λ' of the groups' coefficients.

With β and σ profiled out, the deviance is Σ log |V| + log |X'V⁻¹X| + (n - p) log r², where r² is
the weighted residual sum of squares. Newton's method minimises it over Λ, so a singular D is an
ordinary point. Each step starts in coordinates where X and y are orthonormal and D is diagonal.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastols.engine import mixed, workers
from fastols.engine.mixed import Moments
from fastols_kernels.layout import Floats

_MOST_STEPS, _MOST_HALVINGS = 200, 40
_NEAR, _ARRIVED = 1e-3, 1e-8  # falls in the deviance that Newton's step promises
_FLAT = 1e-10  # a curvature below this share of the largest counts as none
_NO_VARIANCE = 1e-9  # beside the variance of the population's mean


class Problem(NamedTuple):
    """The groups of one target."""

    stacks: Sequence[Floats]
    within: Floats  # the triangular factor of the rows that do not depend on Λ, after Z
    n_groups: int
    df: float  # n - p
    threads: int


class Point(NamedTuple):
    """A value of Λ, with the coordinates that suit it."""

    root: Floats  # Λ, for the columns as they were given
    basis: Floats  # makes X and y orthonormal under V, and D diagonal
    spreads: Floats  # the roots of that diagonal, falling
    deviance: float
    scaling: float  # the part of the deviance that `basis` has taken out
    weighed: Sequence[Floats]
    turn: Floats  # from the columns of `weighed` to those of `basis`


def _factor(products: Floats, more_rows: Floats) -> Floats:
    """Give the triangular factor of some cross-products and of more rows."""
    sizes = np.sqrt(np.diagonal(products))
    units = np.where(sizes > 0, sizes, 1)
    values, vectors = np.linalg.eigh(products / units / units[:, None])
    rows = np.sqrt(np.maximum(values, 0))[:, None] * vectors.T * sizes
    return mixed.triangle(np.vstack([rows, more_rows]))


def _log_size(factor: Floats, df: float) -> float:
    """Give log |X'V⁻¹X| + (n - p) log r², from a triangular factor of X and y."""
    logs = 2 * np.log(abs(np.diagonal(factor)))
    return float(logs[:-1].sum() + df * logs[-1])


def _evaluate(problem: Problem, root: Floats, basis: Floats, scaling: float) -> Point:
    q = len(root)
    parts = workers.run(
        lambda stack: mixed.weigh(stack, root, basis), problem.stacks, problem.threads
    )
    weighed, products, log_determinants = zip(*parts, strict=True)
    factor = _factor(np.sum(products, axis=0), problem.within @ basis[q:])
    scaling += _log_size(factor, problem.df)
    turn: Any = np.linalg.inv(factor)
    axes, spreads, _ = np.linalg.svd(factor[:q, :q] @ np.linalg.solve(basis[:q, :q], root))
    turn[:, :q] = turn[:, :q] @ axes
    deviance = sum(log_determinants) + scaling
    return Point(root, basis @ turn, spreads, deviance, scaling, weighed, turn)


def _moved(problem: Problem, point: Point, root: Floats) -> Point:
    """Evaluate a Λ that is given in a point's coordinates."""
    q = len(root)
    return _evaluate(problem, point.basis[:q, :q] @ root, point.basis, point.scaling)


def _derivatives(problem: Problem, point: Point, df: float) -> tuple[Floats, Floats]:
    """Give the deviance's gradient in D, and its Hessian, shaped (q, q, q, q).

    Along symmetric A and B, C = U'V⁻¹U changes by -Σ H'AH, and curves by Σ H'(APB + BPA)H.
    A `df` of 0 leaves out the term in r².
    """
    q, width = len(point.spreads), len(point.basis)
    diagonal = np.append(np.ones(width - 1), df)
    parts = workers.run(
        lambda stack: mixed.moments(stack, point.turn, diagonal), point.weighed, problem.threads
    )
    slope, pairs, cross = Moments._make(map(sum, zip(*parts, strict=True)))
    changes = pairs.transpose(0, 2, 1, 3).reshape(q * q, width * width)
    weights = np.ones((width, width))
    weights[-1] = weights[:, -1] = df
    of_factor = ((changes * weights.ravel()) @ changes.T).reshape(q, q, q, q)
    return slope, (2 * cross - pairs[:, :q, :, :q]).transpose(0, 2, 1, 3) - of_factor


def _along_pairs(slope: Floats, curvature: Floats) -> tuple[Floats, Floats]:
    """Restate derivatives for the directions e_i e_j' + e_j e_i', with i >= j."""
    i, j = np.tril_indices(len(slope))
    halfway = curvature[i, j] + curvature[j, i]
    return 2 * slope[i, j], halfway[:, i, j] + halfway[:, j, i]


def _newton_step(problem: Problem, point: Point) -> tuple[Floats, float, bool]:
    """Give a step in Λ, the fall that it promises, and whether the deviance is convex here."""
    q = len(point.spreads)
    i, j = np.tril_indices(q)
    slope, curvature = _derivatives(problem, point, problem.df)
    gradient, hessian = _along_pairs(slope, curvature)
    # In this unit, a step of 1 adds about as much variance as a group's estimate has.
    unit, spreads = np.sqrt(problem.n_groups), point.spreads[j]
    gradient = gradient * spreads * unit
    hessian = hessian * spreads * spreads[:, None] + 2 * slope[i][:, i] * (j == j[:, None])
    values, vectors = np.linalg.eigh(hessian * unit**2)
    floor = _FLAT * max(abs(values).max(), 1)
    gradient, is_concave = gradient @ vectors, values < -floor
    lengths = -gradient / np.maximum(abs(values), floor)
    # A variance of zero is a saddle if it should grow, and its gradient is zero.
    lengths[is_concave] = np.copysign(np.maximum(abs(lengths), 0.25), lengths)[is_concave]
    lengths = np.clip(lengths, -1, 1)
    step = np.zeros((q, q))
    step[i, j] = unit * vectors @ lengths
    return step, float(-gradient @ lengths), not is_concave.any()


def _descend(problem: Problem, point: Point, step: Floats) -> Point | None:
    """Halve a step until the deviance falls. Give None if rounding hides any fall."""
    for halvings in range(_MOST_HALVINGS):
        trial = _moved(problem, point, np.diag(point.spreads) + step / 2**halvings)
        if trial.deviance < point.deviance:
            return trial
    return None


def _start(problem: Problem, factor: Floats, variance: float) -> Point:
    """Give the point at which D is a multiple of I, for columns that are orthonormal in all."""
    q, basis = len(problem.stacks[0]), np.asarray(np.linalg.inv(factor), np.float64)
    root = basis[:q, :q] * np.sqrt(max(variance, problem.n_groups))
    return _evaluate(problem, root, basis, _log_size(factor, problem.df))


def is_identified(problem: Problem, factor: Floats) -> bool:
    """Tell whether the expected information about D, with σ unknown, has full rank.

    `factor` is the triangular factor of all the rows.
    """
    point = _start(problem, factor, 0)
    slope, curvature = _derivatives(problem, point, 0)
    gradient, hessian = _along_pairs(slope, curvature)
    information = -hessian - np.outer(gradient, gradient) / problem.df
    # Each group adds about 1 / groups², in these coordinates.
    return bool(np.linalg.eigvalsh(information)[0] * problem.n_groups > _FLAT)


def minimise(problem: Problem, factor: Floats) -> tuple[Point, bool]:
    """Give the point of least deviance, and whether the steps settled there."""
    q = len(problem.stacks[0])
    # The start puts all the residuals of one common fit down to the groups' differences.
    within_df = problem.df + len(factor) - 1 - problem.n_groups * q
    within_share = (problem.within[-1, -1] / factor[-1, -1]) ** 2
    wide = _start(problem, factor, within_df / within_share if within_share > 1e-28 else 0)
    return _newton(problem, _narrowed(problem, wide))


def _narrowed(problem: Problem, point: Point) -> Point:
    """Take one step of EM, which from a D that is too wide finds the scale of each direction."""
    slope, _ = _derivatives(problem, point, problem.df)
    spreads = point.spreads
    values, vectors = np.linalg.eigh(slope * spreads * spreads[:, None] / problem.n_groups)
    root = spreads[:, None] * vectors * np.sqrt(np.maximum(1 - values, 1e-12))
    return _moved(problem, point, root)


def _newton(problem: Problem, point: Point) -> tuple[Point, bool]:
    for _ in range(_MOST_STEPS):
        step, fall, is_convex = _newton_step(problem, point)
        root = np.diag(point.spreads) + step
        if is_convex and fall < _ARRIVED:
            break
        if is_convex and fall < _NEAR:
            point = _moved(problem, point, root)
        elif lower := _descend(problem, point, step):
            point = lower
        elif fall < _NEAR:
            root = np.diag(point.spreads)
            break
        else:
            return point, False
    else:
        return point, False
    axes, spreads, _ = np.linalg.svd(root)
    return _moved(problem, point, axes * np.where(spreads**2 > _NO_VARIANCE, spreads, 0)), True
