"""Nearest neighbours by sorting every distance."""

import numpy as np

ORDERS = {"euclidean": 2, "manhattan": 1, "chebyshev": np.inf}


def distances(x, query, metric="euclidean"):
    return np.linalg.norm(x - query, ORDERS[metric], axis=1)


def predict(x, y, query, k, weighting="uniform", metric="euclidean", weights=None):
    """Give the mean and the spread of the k nearest targets. Ties share the places left."""
    if len(x) < k:
        return np.nan, np.nan
    away = distances(x, query, metric)
    edge = np.sort(away)[k - 1]
    is_tied = np.isclose(away, edge, rtol=1e-13, atol=0)
    is_inside = (away < edge) & ~is_tied
    votes = is_inside + is_tied * (k - is_inside.sum()) / is_tied.sum()
    if weighting == "distance":
        votes = votes * (away == 0 if away.min() == 0 else 1 / away)
    votes = votes * (1 if weights is None else weights)
    mean = np.average(y, weights=votes)
    return mean, np.average((y - mean) ** 2, weights=votes) ** 0.5


def held_out_error(x, y, folds, k, weights=None, **method):
    weights = np.ones(len(y)) if weights is None else weights
    errors = []
    for row in range(len(y)):
        rest = folds != folds[row]
        errors.append(
            y[row] - predict(x[rest], y[rest], x[row], k, weights=weights[rest], **method)[0]
        )
    return np.average(np.square(errors), weights=weights)
