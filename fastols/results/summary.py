"""What `summary()` and `repr` say about one model or a batch."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fastols.data.output import tables
from fastols.data.output.report import Grid, Report, cell, grid
from fastols.fitting.analysis import Analysis
from fastols.fitting.estimates import STATUSES, Estimates
from fastols.fitting.labels import Labels
from fastols.fitting.models import Models
from fastols.inference.covariance import covariance_behind
from fastols.results.explanations import explain_nulls, explain_status
from fastols.results.findings import findings
from fastols.results.model_tables import coefficient_table, statistics_table
from fastols_kernels.layout import Floats

FIRST_MODELS = 5
_IN_BRIEF = ("status", "n", "r2")
_MOST_TARGETS = 4
_FIRST_TERMS = 6
_QUANTILES = {"5%": 0.05, "25%": 0.25, "median": 0.5, "75%": 0.75, "95%": 0.95}
_AFTER_SELECTION = (
    "A search chose these terms. P-values ignore the search, so they overstate the evidence."
)


def count_statuses(statuses: Floats) -> dict[str, int]:
    """Count the models of each status that occurs."""
    counts = np.bincount(statuses.astype(np.int64), minlength=len(STATUSES))
    return {status: int(count) for status, count in zip(STATUSES, counts, strict=True) if count}


def status_counts(statuses: Floats) -> str:
    """Count the models, and those of each status."""
    counts, n_models = count_statuses(statuses), len(statuses)
    if n_models == 1:
        return f"1 model, {next(iter(counts))}"
    return ", ".join(
        [f"{n_models:,} models", *(f"{count:,} {status}" for status, count in counts.items())]
    )


def coefficient_grid(models: Estimates, labels: Labels, terms: list[str]) -> Grid:
    """Lay out one model's coefficients."""
    table = coefficient_table(models, labels, terms, 0.95)
    return grid(table.select(range(len(labels.fields) + 1, table.num_columns)))


def _one_model(models: Models, labels: Labels, terms: list[str]) -> list[list[str] | Grid]:
    row = {
        name: cell(value) for name, value in statistics_table(models, labels).to_pylist()[0].items()
    }
    df = "null" if np.isnan(models.df_inference[0]) else f"{models.df_inference[0]:.0f}"
    likelihood = f"Log-likelihood {row['log_lik']}, AIC {row['aic']}, BIC {row['bic']}"
    r2 = "R-squared" if models.settings.intercept else "Uncentred R-squared"
    return [
        coefficient_grid(models, labels, terms),
        [
            f"Residual standard error {row['rse']} on {row['df_resid']} degrees of freedom",
            f"{r2} {row['r2']}, adjusted {row['adj_r2']}",
            f"F {row['f']} on {row['df_model']} and {df} degrees of freedom, p {row['f_p_value']}",
            *([] if np.isnan(models.log_lik[0]) else [likelihood]),
        ],
    ]


def _spread(models: Estimates, rows: slice, terms: list[str]) -> Grid:
    def describe(name: str, values: Floats, p_values: Floats | None = None) -> list[str]:
        defined = values[np.isfinite(values)]
        quantiles = (
            np.quantile(defined, list(_QUANTILES.values()))
            if len(defined)
            else [None] * len(_QUANTILES)
        )
        n_tested = 0 if p_values is None else np.count_nonzero(~np.isnan(p_values))
        share = (
            f"{np.count_nonzero(p_values < 0.05) / n_tested:.0%}"
            if p_values is not None and n_tested
            else ""
        )
        return [name, f"{len(defined):,}", *map(cell, quantiles), share]

    lines = [
        describe(term, models.params[rows, index], models.pvalues[rows, index])
        for index, term in enumerate(terms)
    ]
    if isinstance(models, Models):
        lines.append(describe("(R-squared)", models.r2[rows], models.f_p_value[rows]))
        lines.append(describe("(rows)", models.n[rows]))
    header = ["term", "models", *_QUANTILES, "p < 0.05"]
    return Grid(header, lines, [True] + [False] * (len(header) - 1))


def first_models(models: Models, labels: Labels, terms: list[str]) -> pa.Table:
    """Give the first few models in brief."""
    labels = labels.first(FIRST_MODELS)
    models = models.select(slice(len(labels)))
    statistics = statistics_table(models, labels)
    return with_estimates(models, labels, terms, {name: statistics[name] for name in _IN_BRIEF})


def with_estimates(
    models: Estimates, labels: Labels, terms: list[str], statistics: dict[str, pa.Array]
) -> pa.Table:
    """Give some statistics of the first few models, and then their first estimates."""
    results = dict(statistics)
    for term, values in zip(terms[:_FIRST_TERMS], models.params.T, strict=False):
        results[f"{term} (estimate)" if term in results else term] = tables.floats(values)
    return labels.table(results)[:FIRST_MODELS]


def by_target(labels: Labels) -> dict[str, slice]:
    """Name each target's models, or all together if the targets are many or have one model each."""
    targets = labels.targets
    if len(targets) > _MOST_TARGETS or labels.n_groups == 1:
        return {"all targets": slice(None)}
    return {target: slice(at, None, len(targets)) for at, target in enumerate(targets)}


def spreads(models: Estimates, labels: Labels, terms: list[str]) -> list[list[str] | Grid]:
    """Describe the spread of a batch's estimates, unless all its models can be listed."""
    blocks: list[list[str] | Grid] = []
    if labels.n_groups > 1 or len(labels.targets) > _MOST_TARGETS:
        for name, rows in by_target(labels).items():
            blocks += [[f"The spread of the estimates for {name}:"], _spread(models, rows, terms)]
    return blocks


def _batch(models: Models, labels: Labels, terms: list[str]) -> list[list[str] | Grid]:
    title = "The first models:" if len(labels) > FIRST_MODELS else "The models:"
    return [*spreads(models, labels, terms), [title], grid(first_models(models, labels, terms))]


def summarise(
    analysis: Analysis,
    with_checks: bool,
    checked: dict[str, Floats] | None = None,
    more: Sequence[list[str] | Grid] = (),
) -> Report:
    """Describe one model in full, or a batch by its spread and its first models.

    `checked` is the result of `row_checks`, if that is at hand. `more` follows the estimates.
    """
    models, labels, terms = analysis.models, analysis.labels, analysis.terms
    first_target = slice(None, None, len(labels.targets))
    used, dropped = models.n[first_target].sum(), models.n_dropped[first_target].sum()
    scope = f" for {labels.targets[0]}" if len(labels.targets) > 1 else ""
    opening = [
        analysis.headline,
        status_counts(models.status),
        f"{used:,.0f} rows used{scope}, {dropped:,.0f} dropped",
    ]
    opening += [_AFTER_SELECTION] if models.is_selected else []
    if models.robust:
        details = covariance_behind(models.robust).details(models)
        opening.append(f"Standard errors: {models.robust.name}{details}")
    opening += [
        explain_status(status, analysis, may_read=with_checks)
        for status in count_statuses(models.status)
        if status != "ok"
    ]
    if not len(labels):
        return Report.of([opening])
    opening += explain_nulls(analysis)
    body = (_one_model if len(labels) == 1 else _batch)(models, labels, terms)
    return Report.of(
        [opening, *body, *more, *([findings(analysis, checked)] if with_checks else [])]
    )
