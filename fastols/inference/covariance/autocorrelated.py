"""Errors that allow for correlation between near periods: Newey-West and Driscoll-Kraay."""

import re
from typing import Any

import numpy as np

from fastols.engine import projecting, scoring
from fastols.engine.buffers import empty, sizes_of
from fastols.errors import ArgumentError
from fastols.fitting.job import Job
from fastols.fitting.models import Models, positive
from fastols.fitting.passes import Pass, Visit
from fastols.inference.checks import MOST_LAGS
from fastols.inference.covariance.base import Covariance
from fastols.inference.covariance.meats import Meats, Terms
from fastols.spec.checks import whole_number
from fastols_kernels.layout import N_ROWS, Flags, Floats, Ints

_NO_SCORES = np.empty((0, 0))


def _has_ties(periods: Ints, bounds: Ints) -> Flags:
    """Mark the segments in which two rows share a period."""
    is_tied = np.append(False, periods[1:] == periods[:-1])
    is_tied[bounds[:-1]] = False
    return np.logical_or.reduceat(is_tied, bounds[:-1]) if is_tied.any() else is_tied[bounds[:-1]]


class Autocorrelated(Covariance):
    """M = Σ (1 - |t - u| / (lags + 1)) Sₜ Sᵤ', over periods t and u at most `lags` apart.

    Sₜ adds up the scores of the rows that share a value of `order_by` (Driscoll and Kraay 1998).
    With no ties, or no `order_by`, each row is a period (Newey and West 1987). There is no
    correction, and tests have at most periods - 1 degrees of freedom.
    """

    kinds, arguments = ("HAC",), ("lags",)
    name_prefixes = ("Newey-West", "Driscoll-Kraay")
    needs_order = True
    serial_advice = (
        "The standard errors allow for this already, as far as their lags reach. A lagged "
        "predictor may fit better."
    )

    def __init__(self, kind: str, lags: Any) -> None:
        super().__init__(kind)
        self._lags = whole_number("lags", lags, 0)

    def _check_lags(self, n_rows: Floats) -> None:
        if self._lags > MOST_LAGS and self._lags >= (longest := int(n_rows.max(initial=0))):
            raise ArgumentError(
                f"lags is {self._lags:,}, but no model has more than {longest:,} rows. Pass the "
                "number of periods over which errors stay correlated."
            )

    def accumulate(self, second: Pass, meats: Meats) -> None:
        models, size = second.models, second.job.design.n_columns - 1
        self._check_lags(models.states[:, N_ROWS])
        # Without an order, each copy that a frequency weight stands for is a period.
        most_periods = models.states[:, N_ROWS] if second.order_by else models.n
        spread_out = scoring.MovingSums(most_periods, self._lags, size)

        def score_part(visit: Visit, periods: Ints) -> tuple[Floats, Ints]:
            fitted, bounds = second.fitted(visit), visit.part.bounds
            is_whole, is_partial = second.split(visit.part, visit.models)
            sums, tallies = empty(len(is_whole), size**2), projecting.new_tallies(fitted)
            counts, is_left, scores = models.n[visit.models], is_whole, _NO_SCORES
            if len(is_whole) > 1 and not fitted.frequency:
                is_plain = is_whole & (counts == sizes_of(bounds))
                if len(periods):
                    is_plain &= ~_has_ties(periods, bounds)
                is_long = projecting.short_series_meats(fitted, is_plain, self._lags, tallies, sums)
                is_left = (is_whole ^ is_plain) | is_long
            if np.count_nonzero(is_scored := is_left | is_partial):
                scores = projecting.row_scores(fitted, is_scored, tallies)
            if longest := most_periods[visit.models[is_left]].max(initial=0):
                scoring.series_meats(
                    scores, size, bounds, periods, is_left, self._lags, longest, sums, counts
                )
            second.note(visit, tallies)
            meats.set_whole(visit, is_whole, fitted.whiteners, sums, counts)
            if not np.count_nonzero(is_partial):
                return _NO_SCORES, visit.models
            return scores, np.where(is_partial, visit.models, -1)

        if second.in_row_order(score_part, spread_out.add):
            meats.add(Terms(*spread_out.finish()))

    def degrees_of_freedom(self, models: Models, counts: Floats) -> Floats:
        return np.minimum(models.df_resid, positive(counts - 1))

    def name(self, job: Job, models: Models, counts: Floats) -> str:
        if np.count_nonzero((counts > 0) & (counts < models.n)):
            order_by = job.spec.roles["order_by"]
            return f"Driscoll-Kraay over the periods of {order_by}, with {self._lags} lags"
        return f"Newey-West, with {self._lags} lags"

    @classmethod
    def details(cls, models: Models) -> str:
        assert models.robust
        lags = int(re.findall(r"\d+", models.robust.name)[-1])
        # The degrees of freedom give the number of periods, unless `df_resid` is fewer.
        most_periods = np.where(
            models.df_inference < models.df_resid, models.df_inference + 1, models.n
        )
        if not (count := np.count_nonzero((most_periods <= lags) & (models.rse > 0))):
            return ""
        scope = f" in {count:,} of the models" if len(models.n) > 1 else ""
        return f". The lags span the whole series{scope}, so the errors are too small. Use fewer."

    @classmethod
    def reasons_for_nulls(cls, models: Models) -> dict[str, Flags]:
        reason = "the rows are all in one period. Order by a column that varies within a model"
        return {reason: np.isnan(models.df_inference)}
