"""Influence by its definition: leave each row out and fit again."""

import numpy as np


def _fit(x, y, weights):
    root = np.sqrt(weights)
    params, rss, *_ = np.linalg.lstsq(x * root[:, None], y * root)
    return params, np.sqrt(rss[0] / (len(y) - x.shape[1]))


def influence(x, y, weights):
    params, rse = _fit(x, y, weights)
    bread = np.linalg.inv((x.T * weights) @ x)
    leverage = weights * np.einsum("ij,jk,ik->i", x, bread, x)
    residual = y - x @ params
    without = [
        _fit(*(np.delete(values, row, axis=0) for values in (x, y, weights)))
        for row in range(len(y))
    ]
    moves = params - np.array([own for own, _ in without])
    rse_without = np.array([own for _, own in without])
    scaled = residual * np.sqrt(weights / (1 - leverage))
    return {
        "fitted": x @ params,
        "residual": residual,
        "leverage": leverage,
        "std_residual": scaled / rse,
        "student_residual": scaled / rse_without,
        "cooks_distance": (moves @ x.T) ** 2 @ weights / (x.shape[1] * rse**2),
        "dffits": (moves * x).sum(axis=1) * np.sqrt(weights / leverage) / rse_without,
        "loo_residual": residual + (moves * x).sum(axis=1),
        "dfbetas": moves / np.outer(rse_without, np.sqrt(bread.diagonal())),
    }
