"""A random-coefficients model from its dense covariance matrix, as the textbooks write it."""

import numpy as np
from scipy import linalg, optimize


def log_lik(x, z, y, groups, weights, between, noise):
    """The restricted log-likelihood, for the covariance `between` of the groups' coefficients."""
    v = (z @ between @ z.T) * (groups[:, None] == groups) + np.diag(noise**2 / weights)
    solved = np.linalg.solve(v, np.column_stack([x, y]))
    information = x.T @ solved[:, :-1]
    residuals = y - x @ np.linalg.solve(information, x.T @ solved[:, -1])
    logs = np.linalg.slogdet(v)[1] + np.linalg.slogdet(information)[1]
    constant = (len(y) - x.shape[1]) * np.log(2 * np.pi)
    return -(logs + residuals @ np.linalg.solve(v, residuals) + constant) / 2


def best_log_lik(x, z, y, groups, weights):
    """The most that a general optimiser finds, from two starts."""
    lower = np.tril_indices(z.shape[1])

    def loss(values):
        root = np.zeros((z.shape[1],) * 2)
        root[lower] = values[1:]
        return -log_lik(x, z, y, groups, weights, root @ root.T, np.exp(values[0]))

    starts = (np.append(0, size * np.eye(z.shape[1])[lower]) for size in (0.3, 2))
    return -min(optimize.minimize(loss, start).fun for start in starts)


def henderson(x, varying, y, groups, weights, between, noise):
    """Solve the mixed-model equations. Give the mean, each group's terms, and their covariances."""
    values, vectors = np.linalg.eigh(between[np.ix_(varying, varying)])
    root = np.eye(x.shape[1])[:, varying] @ vectors * np.sqrt(np.maximum(values, 0))
    labels, p, q = np.unique(groups), x.shape[1], len(varying)
    design = np.hstack([x, *(x @ root * (groups == label)[:, None] for label in labels)])
    prior = linalg.block_diag(np.zeros((p, p)), np.eye(q * len(labels)))
    covariance = np.linalg.inv(design.T * weights @ design / noise**2 + prior)
    solution = covariance @ (design.T * weights @ y) / noise**2
    maps = np.array([np.hstack([np.eye(p), np.kron(row, root)]) for row in np.eye(len(labels))])
    return solution[:p], covariance[:p, :p], maps @ solution, maps @ covariance @ maps.mT
