"""Likelihood-ratio tests of a generalised linear model's terms, by fitting it without them."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.output import tables
from fastols.engine.distributions import f_p_values
from fastols.errors import ArgumentError, changed_data
from fastols.fitting.estimates import finite, positive, quietly
from fastols.fitting.reweighting.estimation import loop_settings, run_loop
from fastols.fitting.reweighting.job import ReweightedJob, check_rereadable
from fastols.fitting.reweighting.outcomes import Start
from fastols.fitting.states import gather_states
from fastols_kernels.layout import Floats
from fastols_kernels.reweighted import records


def deviance_of(results: Floats, loss: int = records.LOSS) -> Floats:
    """Give twice the log-likelihood that a fit loses beside one that meets every target."""
    deviances = 2 * np.maximum(results[:, loss] - results[:, records.LEAST_LOSS], 0)
    return np.where(results[:, records.OUTCOME] == records.CONVERGED, deviances, np.nan)


@quietly
def deviance_tests(
    job: ReweightedJob, family: int, statistics: dict[str, Floats], df_den: Floats, kind: Any
) -> dict[str, pa.Array]:
    """Give the columns of a table with a row for each model and each term of its formula.

    The statistic is the rise in deviance over the dispersion. It is chi-square if that is known,
    and else its ratio to its degrees of freedom is F (McCullagh and Nelder 1989, section 2.3).
    """
    if kind not in (1, 2, "I", "II"):
        raise ArgumentError(f"kind must be 1 (each term after those before it) or 2, not {kind!r}.")
    check_rereadable(job, "anova()")
    design, effects, n_models = job.design, job.design.effects, len(df_den)

    @functools.cache
    def fit_with(chosen: frozenset[int]) -> Floats:
        """Give the deviances and the ranks of the models that have only some effects."""
        if len(chosen) == len(effects):
            return np.array([statistics["deviance"], statistics["rank"]])
        if not chosen:
            return np.array([statistics["null_deviance"], np.full(n_models, design.intercept)])
        is_wanted = np.zeros(len(design.terms), bool)
        for index in chosen:
            is_wanted[effects[index].places] = True
        narrow = design.keeping(is_wanted[design.intercept :])[0]
        smaller = replace(job, spec=job.spec._replace(design=narrow))
        (keys, states), at_hand, _ = gather_states(smaller)
        models = smaller.models(states.reshape(-1, states.shape[2]))
        if not np.array_equal(models.n, statistics["n"]):
            raise changed_data()
        outcomes = run_loop(Start(keys, models, loop_settings(smaller, family)), smaller, at_hand)
        return np.array([deviance_of(outcomes.results), models.rank])

    rises, dfs = np.empty((2, n_models, len(effects)))
    for index, effect in enumerate(effects):
        others = frozenset(
            place
            for place, other in enumerate(effects)
            if (
                place < index
                if kind in (1, "I")
                else place != index and not effect.atoms < other.atoms
            )
        )
        change = fit_with(others) - fit_with(others | {index}) + 0 * statistics["deviance"]
        rises[:, index], dfs[:, index] = (
            np.where(change[1] == 0, 0, np.maximum(change[0], 0)),
            -change[1],
        )
    ratios = np.where(dfs > 0, rises / positive(statistics["dispersion"])[:, None], np.nan)
    df_den = finite(df_den).repeat(len(effects))
    p_values = f_p_values((ratios / dfs).ravel(), dfs.ravel(), df_den, job.threads)
    return {
        "term": tables.cycled([effect.name for effect in effects], 1, n_models),
        "df": tables.integers(dfs),
        "deviance": tables.floats(rises),
        "chi2": tables.floats(ratios),
        "p_value": tables.floats(p_values),
    }
