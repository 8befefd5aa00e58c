"""Errors that are clustered in two or three ways (Cameron, Gelbach and Miller 2011).

The meat adds that of each way, takes off that of each pair's intersection, and adds that of all
three. Such a sum may have negative eigenvalues, which are then set to zero.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fastols.engine.whitening import Whitener
from fastols.fitting.models import Models
from fastols.inference.covariance.meats import Meats
from fastols_kernels.inference.projection import ROUNDING_SHARE
from fastols_kernels.layout import Flags, Floats

_REPAIR_ROUNDING = 1e-9  # of a meat's size


def intersections(columns: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Give each choice of one or more ways, the single ones first."""
    for count in range(len(columns)):
        yield from itertools.combinations(columns, count + 1)


def _clipped(meats: Floats, least: Floats) -> tuple[Floats, Floats]:
    """Set the eigenvalues up to `least` to zero, and count those that are left."""
    values, vectors = np.linalg.eigh(meats)
    values = np.where(values > least[:, None], values, 0)
    return (vectors * values[:, None, :]) @ vectors.transpose(0, 2, 1), (values > 0).sum(axis=1)


def _repaired(meats: Floats, whitener: Whitener, sizes: Floats) -> Floats:
    """Give the meats whose covariances A M A' have zero for each negative eigenvalue."""
    scale = np.where(whitener.is_aliased, 0, whitener.scale)
    scale = scale / scale.max(axis=1, keepdims=True)
    root = whitener.inverse * scale[:, :, None]
    # The solver finds the small eigenvalues of a graded matrix if its large rows come first.
    order = np.argsort(-abs(root).max(axis=2), axis=1, kind="stable")[:, :, None]
    graded = np.take_along_axis(root, order, axis=1)
    values, vectors = np.linalg.eigh(graded @ meats @ graded.transpose(0, 2, 1))
    lifts = np.empty_like(vectors)
    np.put_along_axis(lifts, order, vectors * np.sqrt(np.maximum(-values, 0))[:, None, :], axis=1)
    lifts = np.linalg.solve(
        whitener.inverse + np.eye(root.shape[1]) * whitener.is_aliased[:, None, :],
        np.where(scale[:, :, None] > 0, lifts / scale[:, :, None], 0),
    )
    lifted = meats + lifts @ lifts.transpose(0, 2, 1)
    lifted = np.where(np.isfinite(lifted).all(axis=(1, 2), keepdims=True), lifted, meats)
    least = _REPAIR_ROUNDING * sizes
    (repaired, rank), (plain, true_rank) = _clipped(lifted, least), _clipped(meats, least)
    # Where the terms' scales defeat that, the meat's own eigenvalues are repaired instead.
    is_sound = (rank == true_rank) & (abs(repaired - lifted).max(axis=(1, 2)) <= least)
    return np.where(is_sound[:, None, None], repaired, plain)


def combine(models: Models, pieces: Iterator[tuple[int, Meats]]) -> tuple[Meats, Flags]:
    """Join the meats of intersections of so many ways each. Mark the models that were repaired.

    A model's count is that of its way with the fewest clusters.
    """
    size = len(models.settings.precision) - 1
    total, sizes = np.zeros((len(models.n), size, size)), np.zeros(len(models.n))
    counts = np.full(len(models.n), np.inf)
    for n_ways, meats in pieces:
        squares = meats.squares()
        total += squares if n_ways % 2 else -squares
        sizes += np.trace(squares, axis1=1, axis2=2)
        counts = np.minimum(counts, meats.counts) if n_ways == 1 else counts
    # The terms cancel, so their rounding follows their sizes, and not that of their sum.
    rounding = 4 * models.meat_rounding[:, ROUNDING_SHARE] * sizes
    lowest, known = np.full(len(total), np.inf), np.flatnonzero(np.isfinite(sizes))
    lowest[known] = models.for_some(lambda rows: np.linalg.eigvalsh(total[rows])[:, 0], known)

    def cleaned(rows: Any) -> Floats:
        return _clipped(total[rows], rounding[rows])[0]

    def repaired(whitener: Whitener, rows: Any) -> Floats:
        return _repaired(total[rows], whitener, sizes[rows])

    if len(singular := np.flatnonzero(abs(lowest) <= rounding)):
        total[singular] = models.for_some(cleaned, singular)
    if len(negative := np.flatnonzero(is_negative := lowest < -rounding)):
        total[negative] = models.for_whiteners(repaired, negative)
    return Meats.of(models, total, counts), is_negative & (counts > 1)
