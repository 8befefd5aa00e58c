"""Every subset, fitted by itself."""

import itertools

import numpy as np


def fit(blocks, y, intercept=True):
    """Give the RSS and the rank, intercept included, of some blocks of columns."""
    x = np.column_stack([np.empty((len(y), 0)), *blocks])
    if intercept:
        x, y = x - x[0], y - y.mean()
        x = x - x.mean(axis=0)
    x = x[:, x.any(axis=0)]
    left, values, _ = np.linalg.svd(x / np.linalg.norm(x, axis=0), full_matrices=False)
    left = left[:, values > 1e-11]
    return float(((y - left @ (left.T @ y)) ** 2).sum()), left.shape[1] + intercept


def every_subset(blocks, y, needs=(), forced=(), intercept=True):
    """Map each allowed tuple of names to its RSS and rank. `needs` holds (higher, lower)."""
    subsets = (
        subset for size in range(len(blocks) + 1) for subset in itertools.combinations(blocks, size)
    )
    return {
        subset: fit([blocks[name] for name in subset], y, intercept)
        for subset in subsets
        if set(forced) <= set(subset)
        and all(lower in subset for higher, lower in needs if higher in subset)
    }


def criterion(name, rss, rank, n, variance=None):
    """Give a value that orders subsets as the criterion does, the best lowest."""
    if name in ("aic", "bic"):
        return n * np.log(rss) + rank * (2 if name == "aic" else np.log(n))
    return rss / variance + 2 * rank - n if name == "cp" else rss / (n - rank)
