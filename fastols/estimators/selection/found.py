"""What a search found, and the search that visits every subset."""

from typing import Any, NamedTuple

import numpy as np

from fastols.engine import searching
from fastols.engine.buffers import as_slice, sizes_of
from fastols.engine.progress import Progress
from fastols.engine.unit_factors import UnitFactors, fit_subsets
from fastols.estimators.selection import criteria
from fastols.estimators.selection.candidates import Candidates
from fastols.fitting.models import Models
from fastols_kernels.layout import Flags, Floats, Ints
from fastols_kernels.selection.subsets import PERFECT, Bytes


class Found(NamedTuple):
    """A row for each subset, model by model. The RSS is a share of the total."""

    owners: Ints
    members: Bytes
    sizes: Ints
    rss: Floats
    ranks: Floats
    places: Ints
    is_exact: Flags

    def take(self, rows: Any) -> "Found":
        """Give some of the rows."""
        return Found(*(field[rows] for field in self))

    def scores(self, models: Models, criterion: str) -> Floats:
        """Score each subset, in the criterion's order."""
        rss, ranks = self.rss[:, None], self.ranks[:, None]
        return criteria.scores(models, self.owners, criterion, rss, ranks)[:, 0]


def places_within(*keys: Any) -> Ints:
    """Number the rows of each run of equal keys, from 1."""
    rows = np.arange(len(keys[0]))
    is_first = np.zeros(len(rows), bool)
    for key in keys:
        is_first[1:] |= key[1:] != key[:-1]
    return rows - np.maximum.accumulate(rows * is_first) + 1


def by_size(found: Found) -> Found:
    """Order each model's subsets by size, and place those of one size by their RSS."""
    if not (np.diff(found.owners * (found.members.shape[1] + 1) + found.sizes) > 0).all():
        found = found.take(np.lexsort((found.rss, found.sizes, found.owners)))
    return found._replace(places=places_within(found.owners, found.sizes))


def confirmed(
    models: Models,
    rows: Ints,
    unit_factors: UnitFactors,
    candidates: Candidates,
    owners: Ints,
    members: Bytes,
    criterion: str | None,
    is_exact: Any,
    known_rss: Floats | None = None,
) -> Found:
    """Fit subsets of the models `rows`, and order them by size or by a criterion."""
    rss = np.full(len(owners), np.nan) if known_rss is None else known_rss
    sizes = np.einsum("st->s", members.astype(np.int16)).astype(np.int64)
    extra = sizes_of(candidates.terms.bounds) - 1.0
    ranks = sizes + members[:, extra > 0] @ extra[extra > 0]
    # Under full rank, the search's RSS is already as sure as a fit's.
    is_full = models.rank[rows] == candidates.terms.n_columns + models.settings.intercept
    unsure = np.flatnonzero(~((rss > PERFECT) & is_full[owners]))
    rss[unsure], ranks[unsure], _ = fit_subsets(
        unit_factors, candidates.terms, owners[unsure], members[unsure]
    )
    found = Found(
        rows[owners],
        members,
        sizes,
        rss,
        ranks,
        owners,
        np.full(len(rows), is_exact)[owners],
    )
    if criterion is None:
        return by_size(found)
    found = found.take(np.lexsort((found.sizes, found.scores(models, criterion), owners)))
    return found._replace(places=places_within(found.owners))


def unit_factors_of(models: Models, rows: Ints) -> UnitFactors:
    """Give the unit factors of some models."""
    return models.unit_factors.take(as_slice(rows))


def enumerate_all(
    models: Models, candidates: Candidates, criterion: str, n_best: int, wants_progress: bool | None
) -> tuple[Found, Floats, Floats]:
    """Give the best subsets, each model's count of subsets, and each term's probability in it."""
    rows = criteria.usable(models)
    unit_factors, n = unit_factors_of(models, rows), models.n[rows]
    constants = np.column_stack(
        [n / 2, np.exp(criteria.log_growth(criterion, n)), n - models.settings.intercept - 1]
    )
    total = len(rows) * 2**candidates.n_free
    with Progress("Enumerating", total, wants_progress, "models") as progress:
        (owners, members, _), usable_counts, usable_shares = searching.every_subset(
            unit_factors, candidates.terms, candidates.forced, constants, n_best, progress.advance
        )
    counts = np.zeros(len(models.n))
    shares = np.full((len(models.n), len(candidates.names)), np.nan)
    counts[rows], shares[rows] = usable_counts, usable_shares
    return (
        confirmed(models, rows, unit_factors, candidates, owners, members, criterion, True),
        counts,
        shares,
    )
