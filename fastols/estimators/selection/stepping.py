"""Stepwise selection. Every model of a batch takes its next step at once."""

import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastols.engine.distributions import f_p_values
from fastols.engine.progress import Progress
from fastols.engine.unit_factors import Stepper, fit_subsets
from fastols.estimators.selection import criteria
from fastols.estimators.selection.candidates import Candidates
from fastols.estimators.selection.found import Found, by_size, unit_factors_of
from fastols.fitting.models import Models, positive
from fastols_kernels.layout import Flags, Floats, Ints
from fastols_kernels.selection.goals import TIE
from fastols_kernels.selection.subsets import PERFECT, Bytes

_MOST_TO_COMPLETE = 200  # candidates for which a path goes on past its stop, to every size


class Steps(NamedTuple):
    """A row for each model visited, in order. The first of each model has no term, which is -1."""

    owners: Ints
    members: Bytes
    rss: Floats
    ranks: Floats
    terms: Ints
    p_values: Floats
    is_taken: Flags  # it came before the stop

    def take(self, rows: Any) -> "Steps":
        """Give some of the rows."""
        return Steps._make(field[rows] for field in self)


def _is_new(now: Steps, history: list[Steps]) -> Flags:
    """Mark the models that have not been visited before."""
    # Each step changes the size by one, so only every other step can match, and no early one.
    growth = now.members.sum(axis=1).min() - history[0].members[0].sum()
    is_new = np.ones(len(now.owners), bool)
    for earlier in history[growth::2]:
        is_new &= (earlier.members[np.searchsorted(earlier.owners, now.owners)] != now.members).any(
            1
        )
    return is_new


@dataclass(frozen=True)
class Stepwise:
    """A stepwise search."""

    candidates: Candidates
    direction: str
    criterion: str
    p_enter: float
    p_leave: float
    progress: bool | None
    deadline: float = math.inf

    def _moves(self, members: Bytes) -> Flags:
        """Mark the terms that may enter or leave."""
        terms, is_in = self.candidates.terms, members.astype(bool)
        sizes = is_in.sum(axis=1, keepdims=True)
        may_enter = ~is_in & (sizes < terms.max_size) & (self.direction != "backward")
        may_leave = (
            is_in
            & ~self.candidates.forced
            & (sizes > terms.min_size)
            & (self.direction != "forward")
        )
        higher, lower = terms.needs.reshape(-1, 2).T
        rows, needs = np.nonzero(~is_in[:, lower])
        may_enter[rows, higher[needs]] = False
        rows, needs = np.nonzero(is_in[:, higher])
        may_leave[rows, lower[needs]] = False
        return may_enter | may_leave

    def _step(self, models: Models, rows: Ints, fit_moves: Stepper, now: Steps) -> Steps:
        """Give the best move of each model that has one. It is taken if the rule calls for it."""
        terms, is_in, model_rows = self.candidates.terms, now.members.astype(bool), rows[now.owners]
        wanted = self._moves(now.members)
        rss, ranks = fit_moves(now.owners, now.members, wanted.view(np.int8))
        before, after = np.maximum(now.rss, PERFECT)[:, None], np.maximum(rss, PERFECT)
        df_num = positive(abs(ranks - now.ranks[:, None]))
        df_den = (
            models.n[model_rows, None]
            - models.settings.intercept
            - np.maximum(ranks, now.ranks[:, None])
        )
        wanted &= df_den > 0
        f = abs(after - before) / df_num / (np.minimum(before, after) / positive(df_den))

        def p_values_at(places: Any) -> Floats:
            chosen_f, chosen_df = f[places], df_num[places]
            tails = f_p_values(
                chosen_f.ravel(), chosen_df.ravel(), df_den[places].ravel(), models.threads
            )
            # With no degrees of freedom, the term adds nothing to the others.
            return np.where(np.isnan(chosen_df), 1, tails.reshape(chosen_f.shape))

        if self.criterion == "p_value":
            p_values = p_values_at(...)
            is_due = np.where(is_in, p_values > self.p_leave, p_values < self.p_enter)
            # Leaving comes first. F decides among p-values that underflow.
            costs = np.where(
                is_in,
                -p_values - 1e6 * is_due,
                np.where(p_values > 0, p_values - 1e3 * is_due, -1e3 - np.log1p(f)),
            )
            costs = np.where(is_due | (self.direction != "mixed") | ~is_in, costs, 2)
        else:
            both = np.hstack([before, rss]), np.hstack([now.ranks[:, None], ranks])
            scores = criteria.scores(models, model_rows, self.criterion, *both)
            score, costs = scores[:, :1], scores[:, 1:]
            is_due = (costs < score * (1 - TIE)) | (is_in & np.isnan(df_num))
        costs = np.where(wanted, costs, np.inf)
        moving = np.flatnonzero((costs < np.inf).any(axis=1))
        chosen = costs[moving].argmin(axis=1) if len(moving) else moving
        members, sizes = now.members[moving], is_in[moving].sum(axis=1)
        members[np.arange(len(moving)), chosen] ^= 1
        is_taken = now.is_taken[moving] & (
            is_due[moving, chosen] | (sizes < terms.min_size) | (sizes > terms.max_size)
        )
        return Steps(
            now.owners[moving],
            members,
            rss[moving, chosen],
            ranks[moving, chosen],
            chosen,
            p_values_at((moving, chosen)),
            is_taken,
        )

    def run(self, models: Models) -> tuple[Steps, Found]:
        """Give the models that were visited, and the best of each size among them."""
        candidates, rows = self.candidates, criteria.usable(models)
        if self.direction == "backward":
            rows = rows[models.df_resid[rows] > 0]
        unit_factors, owners = unit_factors_of(models, rows), np.arange(len(rows))
        members = np.tile(candidates.forced | (self.direction == "backward"), (len(rows), 1)).view(
            np.int8
        )
        rss, ranks, _ = fit_subsets(unit_factors, candidates.terms, owners, members)
        now = Steps(
            owners,
            members,
            rss,
            ranks,
            np.full(len(rows), -1),
            np.full(len(rows), np.nan),
            np.ones(len(rows), bool),
        )
        goes_on = self.direction != "mixed" and len(candidates.names) <= _MOST_TO_COMPLETE
        history = [now]
        fit_moves = Stepper(unit_factors, candidates.terms, self.direction)
        with (
            Progress("Stepping", None, self.progress, "steps") as progress,
            np.errstate(all="ignore"),
        ):
            # This ends: sizes only rise or only fall, or no model is visited twice.
            while len(now.owners) and time.monotonic() < self.deadline:
                now = self._step(models, rows, fit_moves, now)
                now = now.take(now.is_taken | goes_on)
                if self.direction == "mixed" and len(now.owners):
                    now = now.take(_is_new(now, history))
                history.append(now)
                progress.advance(len(now.owners))
        steps = Steps(*map(np.concatenate, zip(*history, strict=True)))
        steps = steps.take(np.argsort(steps.owners, kind="stable"))
        rss = np.where(steps.rss > PERFECT, steps.rss, 0)
        steps = steps._replace(owners=rows[steps.owners], rss=rss)
        sizes = steps.members.sum(axis=1)
        fits = (sizes >= candidates.terms.min_size) & (sizes <= candidates.terms.max_size)
        is_exact = np.zeros(len(sizes), bool)
        found = Found(steps.owners, steps.members, sizes, rss, steps.ranks, sizes, is_exact)
        return steps, by_size(found.take(fits))

    def __call__(self, models: Models) -> Found:
        return self.run(models)[1]
