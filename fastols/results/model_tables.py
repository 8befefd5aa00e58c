"""The tables that have a row per model, or per model and term."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.output import tables
from fastols.fitting.estimates import STATUSES, Marginals
from fastols.fitting.goodness import Goodness
from fastols.fitting.labels import Labels
from fastols.fitting.models import Models
from fastols_kernels.layout import Floats

_COEFFICIENT_COLUMNS = ("term", "estimate", "std_error", "t", "p_value", "conf_low", "conf_high")
_COUNTS = ("n", "n_dropped", "rank", "df_model", "df_resid")
_MEASURES = ("rss", "tss", "rse", "r2", "adj_r2", "f", "f_p_value", "log_lik", "aic", "bic")


def coefficient_table(
    models: Marginals, labels: Labels, terms: list[str], level: float, **more: pa.Array
) -> pa.Table:
    """Give a row for each model and term, which ends with any more columns."""
    makers: list[Callable[[], Any]] = [
        partial(labels.key_columns, len(terms)),
        partial(models.critical_values, level),
        partial(tables.cycled, terms, 1, len(labels)),
        partial(labels.target_column, len(terms)),
    ]
    keys, critical, names, target = tables.side_by_side(makers, models.params.size, models.threads)
    tests = models.t_tests(critical)
    values = models.params, models.bse, tests.t, tests.p_value, tests.low, tests.high
    makers = [partial(tables.floats, column, tests.is_complete) for column in values]
    numbers = tables.side_by_side(makers, 0 if tests.is_complete else tests.t.size, models.threads)
    columns = zip(_COEFFICIENT_COLUMNS, [names, *numbers], strict=True)
    return tables.table([*keys, target], dict(columns) | more)


def wide_table(models: Marginals, labels: Labels, terms: list[str]) -> pa.Table:
    """Give a row for each model, with a column of estimates for each term."""
    return labels.table(
        {term: tables.floats(values) for term, values in zip(terms, models.params.T, strict=True)}
    )


def status_column(statuses: Floats) -> pa.Array:
    """Spell out places in `STATUSES`."""
    if not np.count_nonzero(statuses):
        return tables.cycled(STATUSES[:1], 1, statuses.size)
    return tables.cycled(STATUSES, 1, 1).take(tables.integers(statuses))


def statistics_columns(models: Goodness) -> dict[str, pa.Array]:
    """Give each model's status, its counts, and how well it fits."""
    results = {"status": status_column(models.status)}
    results |= {name: tables.integers(getattr(models, name)) for name in _COUNTS}
    results |= {name: tables.floats(getattr(models, name)) for name in _MEASURES}
    if (
        isinstance(models, Models)
        and (robust := models.robust)
        and robust.name.startswith("clustered by ")
    ):
        # Older files do not hold the counts.
        counts = robust.df + 1 if robust.counts is None else robust.counts
        results["n_clusters"] = tables.integers(counts)
    return results


def statistics_table(models: Models, labels: Labels) -> pa.Table:
    """Give a row for each model."""
    return labels.table(statistics_columns(models))
