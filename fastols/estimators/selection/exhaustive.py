"""The search by branch and bound."""

import math
import time
from dataclasses import dataclass

import numpy as np

from fastols.engine import searching
from fastols.engine.progress import Progress
from fastols.estimators.selection import criteria
from fastols.estimators.selection.candidates import Candidates
from fastols.estimators.selection.found import Found, confirmed, unit_factors_of
from fastols.estimators.selection.stepping import Stepwise
from fastols.fitting.models import Models

_GREEDY_SECONDS = 0.5


@dataclass(frozen=True)
class Exhaustive:
    """What to search for, and for how long."""

    candidates: Candidates
    criterion: str | None
    n_best: int
    time_limit: float | None
    progress: bool | None

    def __call__(self, models: Models) -> Found:
        deadline = time.monotonic() + (math.inf if self.time_limit is None else self.time_limit)
        candidates, rows, weights = self.candidates, criteria.usable(models), None
        unit_factors, ranks = (
            unit_factors_of(models, rows),
            np.arange(candidates.terms.n_columns + 1.0),
        )
        if self.criterion:
            weights = np.hstack(criteria.score_weights(models, rows, self.criterion, ranks))
        with Progress("Searching", None, self.progress, "branches") as progress:
            (owners, members, scores), is_exact = searching.best_subsets(
                unit_factors,
                candidates.terms,
                candidates.forced,
                weights,
                self.n_best,
                deadline,
                progress.advance,
            )
        rss = scores if self.criterion is None and is_exact.all() else None
        # The search starts from the large subsets, and may not have reached the small.
        if not is_exact.all():
            greedy = Stepwise(
                candidates,
                "forward",
                self.criterion or "aic",
                0,
                0,
                False,
                time.monotonic() + _GREEDY_SECONDS,
            )(models)
            greedy = greedy.take(~is_exact[np.searchsorted(rows, greedy.owners)])
            quick = np.column_stack([np.searchsorted(rows, greedy.owners), greedy.members])
            joined = np.unique(np.vstack([np.column_stack([owners, members]), quick]), axis=0)
            owners, members = joined[:, 0].copy(), joined[:, 1:].astype(np.int8)
        found = confirmed(
            models, rows, unit_factors, candidates, owners, members, self.criterion, is_exact, rss
        )
        return found if is_exact.all() else found.take(found.places <= self.n_best)
