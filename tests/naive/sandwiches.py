"""Robust covariances from their definitions, with a weight for every pair of rows."""

import numpy as np


def same(labels):
    labels = np.asarray(labels)
    return labels[:, None] == labels


def bartlett(periods, lags):
    periods = np.asarray(periods)
    return np.maximum(1 - abs(periods[:, None] - periods) / (lags + 1), 0)


def sandwich(x, residuals, pairs):
    """`x` and `residuals` are already multiplied by the roots of the weights."""
    pulls = np.linalg.pinv(x) * residuals
    return pulls @ pairs @ pulls.T


def clustered(x, residuals, ways, df_resid=None):
    """Two rows count together if they share a cluster in any way."""
    pairs = np.any([same(way) for way in ways], axis=0)
    count, n = min(len(set(way)) for way in ways), len(x)
    factor = count / (count - 1) * (n - 1) / (df_resid or n - x.shape[1])
    return factor * sandwich(x, residuals, pairs), count


def without_negative_eigenvalues(matrix):
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.maximum(values, 0)) @ vectors.T
