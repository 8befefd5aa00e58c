"""Errors that allow for correlation between near periods: Newey-West and Driscoll-Kraay."""

import copy
import re
from typing import Any

import numpy as np

from fastols.data.grouping.chunks import Chunk
from fastols.engine import projecting, scoring
from fastols.engine.buffers import empty, sizes_of
from fastols.errors import ArgumentError, in_models
from fastols.fitting.analysis import Analysis
from fastols.fitting.job import Job
from fastols.fitting.models import Models, Robust, positive
from fastols.fitting.passes import Pass, Visit
from fastols.inference.checks import MOST_LAGS
from fastols.inference.covariance.base import Covariance, SumMeats
from fastols.inference.covariance.clustered import Clustered
from fastols.inference.covariance.meats import Meats, Terms
from fastols.inference.covariance.within_units import LINE, with_line
from fastols.spec.checks import whole_number
from fastols_kernels.layout import N_ROWS, Flags, Floats, Ints

_NO_SCORES = np.empty((0, 0))


def _has_ties(periods: Ints, bounds: Ints) -> Flags:
    """Mark the segments in which two rows share a period."""
    is_tied = np.append(False, periods[1:] == periods[:-1])
    is_tied[bounds[:-1]] = False
    return np.logical_or.reduceat(is_tied, bounds[:-1]) if is_tied.any() else is_tied[bounds[:-1]]


def lags_by_rule(n_periods: Floats) -> Ints:
    """Give ⌊4 (T / 100)^(2/9)⌋ for T periods (Newey and West 1994), and at most T - 1."""
    # The factor keeps a whole number, as at T = 51,200, from being rounded down.
    lags = np.minimum(4 * (n_periods / 100) ** (2 / 9) * (1 + 1e-14), n_periods - 1)
    return np.nan_to_num(lags).clip(0).astype(np.int64)


class Autocorrelated(Covariance):
    """M = Σ (1 - |t - u| / (lags + 1)) Sₜ Sᵤ', over periods t and u at most `lags` apart.

    Sₜ adds up the scores of the rows that share a value of `order_by` (Driscoll and Kraay 1998).
    With no ties, or no `order_by`, each row is a period (Newey and West 1987). With `unit`, that
    is summed over the units, and a period that a unit lacks is a gap. There is no correction, and
    tests have at most one degree of freedom fewer than there are sums Sₜ.
    """

    kinds, optional_arguments = ("HAC",), ("lags",)
    name_prefixes = ("Newey-West", "Driscoll-Kraay")
    needs_order = True
    serial_advice = (
        "The standard errors allow for this already, as far as their lags reach. A lagged "
        "predictor may fit better."
    )

    def __init__(self, kind: str, lags: Any = None) -> None:
        super().__init__(kind)
        self._given = None if lags is None else whole_number("lags", lags, 0)
        self._lags: Ints = np.empty(0, np.int64)  # of each model, in a pass

    def estimate(self, job: Job, models: Models, sum_meats: SumMeats) -> Robust:
        order_by = job.spec.roles.get("order_by")
        if "unit" in job.spec.roles and order_by is None:
            raise ArgumentError(
                "cov='HAC' with unit= needs each row's period. Name its column as order_by=."
            )
        chosen = copy.copy(self)
        if self._given is None:
            n_periods = sum_meats(Clustered.by([order_by])).counts if order_by else models.n
            chosen._lags = lags_by_rule(n_periods)
        else:
            longest = int(models.states[:, N_ROWS].max(initial=0))
            if self._given > MOST_LAGS and self._given >= longest:
                raise ArgumentError(
                    f"lags is {self._given:,}, but no model has more than {longest:,} rows. Pass "
                    "the number of periods over which errors stay correlated."
                )
            chosen._lags = np.full(len(models.n), self._given)
        robust = self.errors_from(sum_meats(chosen), job, models)
        return (
            robust if self._given is not None else robust._replace(notes=chosen._lags.astype(float))
        )

    def open_pass(self, analysis: Analysis, at_hand: Chunk | None) -> Pass:
        job, models, labels = analysis
        if "unit" not in job.spec.roles:
            return super().open_pass(analysis, at_hand)
        job = with_line(job, int(self._lags.max(initial=0)))
        return Pass(job, models, labels.keys, self.purpose, order_by=LINE)

    def accumulate(self, second: Pass, meats: Meats) -> None:
        models, size = second.models, second.job.design.n_columns - 1
        # Without an order, each copy that a frequency weight stands for is a period.
        most_periods = models.states[:, N_ROWS] if second.order_by else models.n
        if has_gaps := second.order_by == LINE:
            most_periods = np.full(len(most_periods), np.inf)
        choices = np.flatnonzero(np.bincount(self._lags)).tolist()
        spread_out = {
            lags: scoring.MovingSums(most_periods, self._lags == lags, lags, size, has_gaps)
            for lags in choices
        }

        def score_part(visit: Visit, periods: Ints) -> tuple[Floats, Ints]:
            fitted, bounds = second.fitted(visit), visit.part.bounds
            is_whole, is_partial = second.split(visit.part, visit.models)
            sums, tallies = empty(len(is_whole), size**2), projecting.new_tallies(fitted)
            counts, is_left, scores = models.n[visit.models], is_whole, _NO_SCORES
            has_lags = {lags: self._lags[visit.models] == lags for lags in choices}
            if len(is_whole) > 1 and not (fitted.frequency or has_gaps):
                is_plain = is_whole & (counts == sizes_of(bounds))
                if len(periods):
                    is_plain &= ~_has_ties(periods, bounds)
                is_left = is_whole ^ is_plain
                for lags, applies in has_lags.items():
                    wanted = is_plain & applies
                    is_left |= projecting.short_series_meats(fitted, wanted, lags, tallies, sums)
            if np.count_nonzero(is_scored := is_left | is_partial):
                scores = projecting.row_scores(fitted, is_scored, tallies)
            series = scoring.Series(scores, size, bounds, periods, has_gaps)
            for lags, applies in has_lags.items():
                if longest := most_periods[visit.models[is_left & applies]].max(initial=0):
                    scoring.series_meats(series, is_left & applies, lags, longest, sums, counts)
            second.note(visit, tallies)
            meats.set_whole(visit, is_whole, fitted.whiteners, sums, counts)
            if not np.count_nonzero(is_partial):
                return _NO_SCORES, visit.models
            return scores, np.where(is_partial, visit.models, -1)

        def add(*rows: Any) -> None:
            for sums in spread_out.values():
                sums.add(*rows)

        if second.in_row_order(score_part, add):
            for sums in spread_out.values():
                meats.add(Terms(*sums.finish()))

    def degrees_of_freedom(self, models: Models, counts: Floats) -> Floats:
        return np.minimum(models.df_resid, positive(counts - 1))

    def name(self, job: Job, models: Models, counts: Floats) -> str:
        name, roles = "Newey-West", job.spec.roles
        if "unit" in roles:
            name += f" within each {roles['unit']}"
        elif np.count_nonzero((counts > 0) & (counts < models.n)):
            name = f"Driscoll-Kraay over the periods of {roles['order_by']}"
        return name if self._given is None else f"{name}, with {self._given} lags"

    @classmethod
    def details(cls, models: Models) -> str:
        assert models.robust
        if models.robust.notes is not None:
            chosen = models.robust.notes[~np.isnan(models.rank)]
            fewest, most = (int(chosen.min()), int(chosen.max())) if len(chosen) else (0, 0)
            amount = f"{most}" if fewest == most else f"{fewest} to {most}"
            return f", with {amount} lags, by the rule 4 (T / 100)^(2/9) for T periods"
        lags = int(re.findall(r"\d+", models.robust.name)[-1])
        # The degrees of freedom give the number of periods, unless `df_resid` is fewer.
        most_periods = np.where(
            models.df_inference < models.df_resid, models.df_inference + 1, models.n
        )
        if not (is_short := (most_periods <= lags) & (models.rse > 0)).any():
            return ""
        scope = in_models(is_short)
        return f". The lags span the whole series{scope}, so the errors are too small. Use fewer."

    @classmethod
    def reasons_for_nulls(cls, models: Models) -> dict[str, Flags]:
        reason = "the rows are all in one period. Order by a column that varies within a model"
        return {reason: np.isnan(models.df_inference)}
