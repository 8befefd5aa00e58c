"""Each group's part in a random-coefficients model, for a stack of groups at a time.

The model is y = X β + Z b + e. Z is the first q columns of X, each group's b has the covariance
σ² Λ Λ', and e has the variance σ². A group's rows are reflected until only q of them, U, have
anything in Z. The others do not depend on Λ. The method is that of Bates, Mächler, Bolker and
Walker (2015), "Fitting linear mixed-effects models using lme4".

A stack is shaped (rows, columns, groups). Its columns are those of X, and then y.
"""

from typing import NamedTuple

import numpy as np

from fastols.engine.buffers import empty
from fastols_kernels.layout import SHIFT, Floats, round_up
from fastols_kernels.linalg.stacks import fold_stacks


def _fold(top: Floats, rows: Floats) -> None:
    fold_stacks(top.reshape(-1), rows.reshape(-1), top.shape[1], top.shape[2])


def _outer_products(stack: Floats) -> Floats:
    """Add up A'A over the groups."""
    return np.asarray((stack @ stack.transpose(0, 2, 1)).sum(axis=0))


def triangle(rows: Floats) -> Floats:
    """Give the triangular factor of at least as many rows as columns."""
    return np.asarray(np.linalg.qr(rows, mode="r"))


def split_states(states: Floats, shift: Floats, columns: Floats, q: int) -> tuple[Floats, Floats]:
    """Give the stack U of some groups, and a factor of their other rows' other columns.

    Each column of `columns` combines the states' columns, once these all have the same `shift`.
    The stack is padded with groups that have no rows.
    """
    (size, width), count = columns.shape, len(states)
    squares = np.zeros((size, size, round_up(count)))
    squares[*np.triu_indices(size), :count] = states[:, SHIFT + size :].T
    gaps = states[:, SHIFT + 1 : SHIFT + size].T - shift[:, None]
    squares[0, 1:, :count] += squares[0, 0, :count] * gaps
    top, rows = np.zeros((q, width, squares.shape[2])), columns.T @ squares
    _fold(top, rows)
    return top, triangle(rows[:, q:].transpose(1, 0, 2).reshape(width - q, -1).T)


def _reflected(stack: Floats, root: Floats, basis: Floats, n_more: int) -> tuple[Floats, Floats]:
    """Triangularise [I 0 Λ'; ZΛ U 0], with U in some basis. Λ' is there if `n_more` is q."""
    q, width, count = stack.shape
    columns = np.zeros((q + width + n_more, width))
    columns[:q, :q], columns[q : q + width] = root.T, basis.T
    top, rows = empty(2, q, len(columns), count)
    np.matmul(columns, stack, out=rows)
    start = np.eye(q, len(columns))
    start[:, q + width :] = root.T[:, :n_more]
    top[...] = start[:, :, None]
    _fold(top, rows)
    return top, rows


class Weighed(NamedTuple):
    """Some groups under a given Λ, where V = I + Z Λ Λ' Z'."""

    stack: Floats  # E, with E'E = U' V⁻¹ U
    products: Floats  # the sum of E'E
    log_determinant: float  # the sum of log |V|


def weigh(stack: Floats, root: Floats, basis: Floats) -> Weighed:
    """Weigh the columns of U × `basis` by the covariance that Λ, the `root`, gives the rows."""
    top, rows = _reflected(stack, root, basis, 0)
    weighed = rows[:, len(root) :]
    return Weighed(weighed, _outer_products(weighed), 2 * np.log(np.diagonal(top)).sum())


class Moments(NamedTuple):
    """Sums over groups, of H = Z' V⁻¹ U, P = Z' V⁻¹ Z and N = H K H' for a diagonal K."""

    slope: Floats  # of P - N
    pairs: Floats  # of H[a, i] H[b, j], shaped (a, i, b, j)
    mixed: Floats  # of P[a, b] N[c, d], shaped (a, b, c, d)


def moments(weighed: Floats, turn: Floats, diagonal: Floats) -> Moments:
    """Give the sums that derivatives need, for the columns of a weighed stack × `turn`."""
    q, width, _ = weighed.shape
    turned = turn.T @ weighed
    h = np.einsum("rag,rig->aig", turned[:, :q], turned)
    n = np.einsum("aig,big->abg", h * diagonal[:, None], h).reshape(q * q, -1)
    p, flat = h[:, :q].reshape(q * q, -1), h.reshape(q * width, -1)
    return Moments(
        (p - n).sum(axis=1).reshape(q, q),
        (flat @ flat.T).reshape(q, width, q, width),
        (p @ n.T).reshape(q, q, q, q),
    )


def posterior(stack: Floats, root: Floats, basis: Floats) -> tuple[Floats, Floats]:
    """Give each group's b, and the covariance of β + b over σ², with the groups first.

    The columns of U × `basis` must be orthonormal under V over all groups, so that the last is
    the residual and the others give the covariance of β. Then b is in units of that residual's
    length. The covariance allows for the error of β (Henderson 1975).
    """
    q, width, count = stack.shape
    top, _ = _reflected(stack, root, basis, q)
    spread = top[:, q + width :]  # a root of the covariance of b, given β
    gains = np.einsum("rag,rig->aig", spread, top[:, q : q + width])
    roots = np.zeros((width - 1, width - 1 + q, count))
    roots[:, : width - 1] = basis[:-1, :-1, None]
    roots[:q, : width - 1] -= gains[:, :-1]
    roots[:q, width - 1 :] = spread.transpose(1, 0, 2)
    return gains[:, -1].T, np.einsum("aig,big->abg", roots, roots).transpose(2, 0, 1)
