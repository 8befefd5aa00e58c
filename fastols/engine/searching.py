"""Schedules searches for the best subsets, and enumerations of them all.

Long searches go in rounds. Each round divides the open tasks into a fixed number of batches. They
all start from the same *leaders*, the best subsets so far, and their finds are merged in order. So
threads do not change the result.
"""

import math
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fastols.engine import workers
from fastols.engine.buffers import check_fits, sizes_of
from fastols.engine.unit_factors import UnitFactors
from fastols_kernels.layout import Flags, Floats, Ints, aligned, round_up
from fastols_kernels.selection import branching, enumeration
from fastols_kernels.selection.enumeration import (
    BEST_SCORE,
    HALF_ROWS,
    LANE_TERMS,
    N_SUBSETS,
    WEIGHT,
)
from fastols_kernels.selection.goals import Goal
from fastols_kernels.selection.leaders import Leaders, merge_leaders
from fastols_kernels.selection.subsets import FREE, IN, Bytes, Terms
from fastols_kernels.selection.tasks import search_models

_FIRST_NODES, _MOST_NODES = 4_000, 250_000
_BATCHES = 16
_MOST_LOOPED = 18
_WAVE_TASKS, _WAVE_PLACES = 256, 2**22


class Kept(NamedTuple):
    """The subsets that a search kept."""

    owners: Ints
    members: Bytes
    scores: Floats


def _new_leaders(n_models: int, n_buckets: int, n_best: int, n_terms: int) -> Leaders:
    n_places = n_buckets * n_best
    check_fits(
        n_models * n_places * (n_terms + 17),
        f"Keeping {n_models * n_places:,} models",
        "Lower n_best.",
    )
    slots = np.tile(np.arange(n_places), (n_models, 1))
    return Leaders(
        np.full(slots.shape, np.inf),
        slots,
        np.zeros((n_models, n_places * (n_terms + 1)), np.int8),
        n_best,
    )


def _some(leaders: Leaders, rows: Any) -> Leaders:
    return Leaders(leaders.scores[rows], leaders.slots[rows], leaders.members[rows], leaders.n_best)


def _copies(leaders: Leaders, count: int, n_terms: int) -> Leaders:
    """Copy one model's leaders for some tasks, with none marked as new."""
    check_fits(count * leaders.members.nbytes, "The search", "Lower n_best.")
    leaders.members[n_terms :: n_terms + 1] = 0
    return _some(_some(leaders, None), [0] * count)


def _subsets(leaders: Leaders, n_terms: int) -> Kept:
    kept, n_places = np.flatnonzero(leaders.scores < np.inf), leaders.scores.shape[1]
    owners = kept // n_places
    members = leaders.members.reshape(-1, n_terms + 1).take(
        owners * n_places + leaders.slots.ravel()[kept], axis=0
    )
    return Kept(owners, np.ascontiguousarray(members[:, :n_terms]), leaders.scores.ravel()[kept])


class _Search(NamedTuple):
    unit_factors: UnitFactors
    terms: Terms
    weights: Floats
    by_size: bool

    def run(self, models: slice, leaders: Leaders, tasks: Bytes, budget: int) -> tuple[Ints, Bytes]:
        """Search some models. Give how many tasks each left, and those of the last."""
        terms, unit_factors = self.terms, self.unit_factors.take(models)
        n_measures = max(terms.n_terms, terms.n_columns) + 1
        stride = round_up(terms.n_terms + 1) * self.by_size
        reach = aligned((terms.n_terms + 1) * stride + n_measures)[0]
        goals = Goal(
            leaders, self.weights[models], self.by_size, np.empty(n_measures), reach, stride
        )
        depth = len(tasks) + branching.stack_margin(terms.n_terms)
        stack = np.empty((depth, terms.n_terms), np.int8)
        n_left = np.zeros(len(unit_factors.columns), np.int64)
        tree = branching.new_tree(terms.n_columns, terms.n_terms)
        search_models(
            unit_factors.columns,
            unit_factors.noises,
            terms,
            goals,
            tree,
            unit_factors.new_copy(),
            tasks,
            budget,
            stack,
            n_left,
        )
        return n_left, stack[: n_left[-1]].copy()

    def finish(
        self,
        model: int,
        leaders: Leaders,
        tasks: Bytes,
        deadline: float,
        advance: Callable[[float], None],
    ) -> bool:
        """Finish one model's search on all threads, and tell whether there was time to."""
        budget, n_terms = _FIRST_NODES // 4, self.terms.n_terms
        while len(tasks):
            n_batches = min(len(tasks), _BATCHES)
            advance(n_batches)
            if time.monotonic() >= deadline:
                return False
            copies = _copies(leaders, n_batches, n_terms)

            def search_batch(
                batch: int, copies: Leaders = copies, tasks: Bytes = tasks, budget: int = budget
            ) -> Bytes:
                batch_tasks = tasks[batch :: len(copies.scores)].copy()
                if time.monotonic() >= deadline:
                    return batch_tasks
                return self.run(
                    slice(model, model + 1),
                    _some(copies, slice(batch, batch + 1)),
                    batch_tasks,
                    budget,
                )[1]

            tasks = np.concatenate(
                workers.run(search_batch, range(n_batches), self.unit_factors.threads, math.inf)
            )
            merge_leaders(copies, n_terms, leaders)
            budget = min(3 * budget // 2, _MOST_NODES * 50 // max(n_terms, 50))
        return True


def best_subsets(
    unit_factors: UnitFactors,
    terms: Terms,
    forced: Flags,
    weights: Floats | None,
    n_best: int,
    deadline: float,
    advance: Callable[[float], None],
) -> tuple[Kept, Flags]:
    """Give the best subsets, by size or by `weights`, and which models were finished."""
    n_models, by_size = len(unit_factors.columns), weights is None
    search = _Search(
        unit_factors, terms, np.empty((n_models, 0)) if weights is None else weights, by_size
    )
    leaders = _new_leaders(n_models, terms.n_terms + 1 if by_size else 1, n_best, terms.n_terms)
    start = np.where(forced, IN, FREE).astype(np.int8)[None]
    is_exact = np.zeros(n_models, bool)
    last_tasks: dict[int, Bytes] = {}

    def begin(span: slice) -> None:
        # In a large batch the threads share the models, and a lone model is shared in rounds.
        budget = (
            _MOST_NODES if n_models >= _BATCHES and time.monotonic() < deadline else _FIRST_NODES
        )
        n_left, last_tasks[span.stop - 1] = search.run(span, _some(leaders, span), start, budget)
        is_exact[span] = n_left == 0
        advance(len(n_left))

    # A search costs about so many fits. A lone model's first round is brief.
    n_fits = 2 ** min(max(terms.n_terms // 4 - 3, 0), 12) if n_models > 1 else 1
    unit_factors.run(begin, n_models, n_fits)
    for model in np.flatnonzero(~is_exact).tolist():
        if time.monotonic() >= deadline:
            break
        if model not in last_tasks:  # a later model took its stack, so it starts again
            leaders.scores[model] = np.inf
        is_exact[model] = search.finish(
            model, _some(leaders, model), last_tasks.get(model, start), deadline, advance
        )
    return _subsets(leaders, terms.n_terms), is_exact


def every_subset(
    unit_factors: UnitFactors,
    terms: Terms,
    forced: Flags,
    constants: Floats,
    n_best: int,
    advance: Callable[[float], None],
) -> tuple[Kept, Floats, Floats]:
    """Give the best subsets, the counts of subsets, and the terms' probabilities."""
    n_models, n_terms, n_forced = len(unit_factors.columns), terms.n_terms, int(forced.sum())
    n_looped = min(max(n_terms - n_forced - LANE_TERMS, 0), _MOST_LOOPED)
    n_choices = 2 ** max(n_terms - n_forced - LANE_TERMS - n_looped, 0)
    # Factors and terms with rules go first, so that the busiest levels are the cheapest.
    is_plain = (sizes_of(terms.bounds) == 1) & ~np.isin(np.arange(n_terms), terms.needs)
    order = np.lexsort((is_plain, ~forced))
    leaders = _new_leaders(n_models, 1, n_best, n_terms)
    totals = np.zeros((n_models, enumeration.TERM_WEIGHTS + n_terms))
    totals[:, BEST_SCORE] = np.inf

    def run(owners: Ints, choices: Ints, kept: Leaders, results: Floats) -> None:
        def task(span: slice) -> None:
            work = enumeration.new_enumerator(terms, order, n_forced, n_looped)
            enumeration.enumerate_subsets(
                unit_factors.columns,
                unit_factors.noises,
                constants,
                terms,
                owners[span],
                choices[span],
                work,
                unit_factors.new_copy(),
                _some(kept, span),
                results[span],
            )
            advance((span.stop - span.start) * 2.0 ** (n_terms - n_forced) / n_choices)

        workers.run(
            task,
            workers.spans(len(owners), 2 ** (_MOST_LOOPED - 2) // (2**n_looped + 64)),
            unit_factors.threads,
            len(owners) * 2.0 ** (n_looped + 8),
        )

    if n_choices == 1:
        run(np.arange(n_models), np.zeros(n_models, np.int64), leaders, totals)
    wave = max(min(_WAVE_TASKS, _WAVE_PLACES // n_best), 1)
    for model in range(n_models if n_choices > 1 else 0):
        # The first task has the most terms in, and so finds scores for the others to beat.
        for first, stop in pairwise([0, *range(1, n_choices, wave), n_choices]):
            choices = np.arange(first, stop)
            kept = _copies(_some(leaders, model), len(choices), n_terms)
            results = np.tile(totals[model], (len(choices) + 1, 1))
            run(np.full(len(choices), model), choices, kept, results[1:])
            merge_leaders(kept, n_terms, _some(leaders, model))
            best = totals[model, BEST_SCORE] = results[:, BEST_SCORE].min()
            shares = np.divide(
                best,
                results[:, BEST_SCORE],
                out=np.zeros(len(results)),
                where=results[:, BEST_SCORE] < np.inf,
            )
            totals[model, WEIGHT:] = (
                results[:, WEIGHT:] * shares[:, None] ** constants[model, HALF_ROWS]
            ).sum(axis=0)
            totals[model, N_SUBSETS] = results[:, N_SUBSETS].sum()
    with np.errstate(invalid="ignore"):
        probabilities = np.minimum(
            totals[:, enumeration.TERM_WEIGHTS :] / totals[:, WEIGHT, None], 1
        )
    return _subsets(leaders, n_terms), totals[:, N_SUBSETS], probabilities
