"""Rows with a target for each family."""

import numpy as np
import pandas as pd

import fastols

# The arguments of each kind of fit, and its target.
KINDS = {
    "logit": ({"family": "binomial"}, "yes"),
    "probit": ({"family": "binomial", "link": "probit"}, "yes"),
    "trials": ({"family": "binomial", "trials": "tries"}, "hits"),
    "poisson": ({"family": "poisson"}, "count"),
    "gamma": ({"family": "gamma"}, "amount"),
    "huber": (None, "wild"),
}


def outcomes(n_rows=400, n_groups=1, seed=0):
    rng = np.random.default_rng(seed)
    x, z, level = rng.normal(size=n_rows), rng.standard_t(5, n_rows), rng.integers(0, 3, n_rows)
    shift, tries = rng.normal(0, 0.4, n_rows), rng.integers(1, 30, n_rows)
    linear = 0.3 + 0.8 * x - 0.3 * z + 0.4 * level + shift
    chance = 1 / (1 + np.exp(-linear))
    return pd.DataFrame(
        {
            "g": np.sort(rng.integers(0, n_groups, n_rows)),
            "x": x + 20,
            "z": z,
            "a": np.array(["p", "q", "r"])[level],
            "shift": shift,
            "w": rng.uniform(0.3, 3, n_rows),
            "copies": rng.integers(1, 4, n_rows),
            "firm": rng.integers(0, 15, n_rows),
            "tries": tries,
            "yes": (rng.random(n_rows) < chance) * 1,
            "hits": rng.binomial(tries, chance),
            "count": rng.poisson(np.exp(linear)),
            "amount": rng.gamma(2, np.exp(linear)),
            "wild": linear + rng.standard_t(1.5, n_rows),
        }
    )


def fit_kind(kind, data, terms="x + z + a", **options):
    arguments, target = KINDS[kind]
    function = fastols.glm if arguments else fastols.huber
    return function(data, f"{target} ~ {terms}", **(arguments or {}), **options)


def statuses(fit):
    return fit.statistics()["status"].to_pylist()


def only_row(table):
    (row,) = table.to_pylist()
    return row
