"""What `summary()` and `repr` say about one model or a batch."""

import re
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from fastols.data.output import tables
from fastols.data.output.report import Grid, Report, figure, figures, grid
from fastols.fitting.analysis import Analysis
from fastols.fitting.estimates import STATUSES, Estimates
from fastols.fitting.labels import Labels
from fastols.fitting.models import Models
from fastols.inference.covariance import covariance_behind
from fastols.results.explanations import explain_nulls, explain_status
from fastols.results.findings import findings
from fastols.results.model_tables import coefficient_table, statistics_columns
from fastols_kernels.layout import Floats

_LINE_WIDTH = 100
_FIRST_MODELS = 5
_MOST_IN_FULL = 6  # models of one group
_MOST_TERMS, _SOME_TERMS, _SOME_LEVELS = 40, 24, 3
_IN_BRIEF = ("status", "n", "r2")
_MOST_TARGETS, _MOST_VARIANTS = 4, 100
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


def rows_line(labels: Labels, n: Floats, n_dropped: Floats) -> str:
    """Count the rows that the first target's models used and dropped."""
    used, dropped = (np.nansum(counts[:: labels.per_group]) for counts in (n, n_dropped))
    scope = f" for {labels.targets[0]}" if len(labels.targets) > 1 else ""
    return f"{used:,.0f} rows used{scope}, {dropped:,.0f} dropped"


def errors_lines(models: Models) -> list[str]:
    """Name the standard errors, if they are robust."""
    if not models.robust:
        return []
    details = covariance_behind(models.robust).details(models)
    return [f"Standard errors: {models.robust.name}{details}"]


def _shown_terms(terms: Sequence[str]) -> tuple[list[int], str]:
    """Choose the terms to show, and say what is left out. Of many, a factor shows only a few."""
    if len(terms) <= _MOST_TERMS:
        return list(range(len(terms))), ""
    places, seen = list[int](), Counter[str]()
    for place, term in enumerate(terms):
        seen[stem := re.sub(r"\[.*?]", "", term)] += 1
        places += [place] * (seen[stem] <= _SOME_LEVELS)
    places = places[:_SOME_TERMS]
    return places, f"and {len(terms) - len(places):,} more terms, which coefficients() lists"


def coefficient_grid(models: Estimates, labels: Labels, terms: list[str], model: int = 0) -> Grid:
    """Lay out one model's coefficients."""
    table, (places, note) = coefficient_table(models, labels, terms, 0.95), _shown_terms(terms)
    table = table.select(range(len(labels.fields) + 1, table.num_columns))
    table = table.take(np.array(places, np.int64) + model * len(terms))
    return grid(table)._replace(note=note)


def _one_model(
    models: Models, labels: Labels, terms: list[str], statistics: Mapping[str, pa.Array]
) -> list[list[str] | Grid]:
    row = figures({name: column[0].as_py() for name, column in statistics.items()})
    df = "null" if np.isnan(models.df_inference[0]) else f"{models.df_inference[0]:,.0f}"
    likelihood = f"Log-likelihood {row['log_lik']}, AIC {row['aic']}, BIC {row['bic']}"
    r2, absorbed, within = "R-squared", "", ""
    if "df_absorbed" in row:
        absorbed, within = f", with {row['df_absorbed']} absorbed", f", within {row['r2_within']}"
    elif not models.settings.intercept:
        r2 = "Uncentred R-squared"
    return [
        coefficient_grid(models, labels, terms),
        [
            f"Residual standard error {row['rse']} on {row['df_resid']} degrees of freedom"
            + absorbed,
            f"{r2} {row['r2']}, adjusted {row['adj_r2']}{within}",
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
        return [name, f"{len(defined):,}", *map(figure, quantiles), share]

    places, note = _shown_terms(terms)
    lines = [
        describe(terms[at], models.params[rows, at], models.pvalues[rows, at]) for at in places
    ]
    if isinstance(models, Models):
        r2 = "(R-squared)" if models.df_absorbed is None else "(within R-squared)"
        lines.append(describe(r2, models.r2[rows], models.f_p_value[rows]))
        lines.append(describe("(rows)", models.n[rows]))
        lines[-1][2:-1] = [text.partition(".")[0] for text in lines[-1][2:-1]]
    header = ["term", "models", *_QUANTILES, "p < 0.05"]
    return Grid(header, lines, [True] + [False] * (len(header) - 1), note)


def first_models(models: Models, labels: Labels, terms: list[str]) -> pa.Table:
    """Give the first few models in brief."""
    labels = labels.first(_FIRST_MODELS)
    models = models.select(slice(len(labels)))
    statistics = statistics_columns(models)
    return _by_term(models.params, labels, terms, {name: statistics[name] for name in _IN_BRIEF})


def _by_term(
    values: Floats, labels: Labels, terms: list[str], statistics: Mapping[str, pa.Array]
) -> pa.Table:
    """Give some statistics of the first few models, and then a value for each first term."""
    results = {name: column[: len(labels)] for name, column in statistics.items()}
    for term, column in zip(terms[:_FIRST_TERMS], values[: len(labels)].T, strict=False):
        results[f"{term} (estimate)" if term in results else term] = tables.floats(column.copy())
    return labels.table(results)[:_FIRST_MODELS]


def by_target(labels: Labels) -> dict[str, slice]:
    """Name the models of each target and variant, or all together if the targets are many."""
    targets, step = labels.targets, labels.per_group
    if len(labels.variants) > 1 and step <= _MOST_VARIANTS:
        setting = labels.fields[-1].name
        targets = [f"{name}, {setting} = {value}" for value in labels.variants for name in targets]
    elif step > _MOST_TARGETS or labels.n_groups == 1:
        return {"all targets": slice(None)}
    return {target: slice(at, None, step) for at, target in enumerate(targets)}


def spreads(models: Estimates, labels: Labels, terms: list[str]) -> list[list[str] | Grid]:
    """Describe the spread of a batch's estimates."""
    blocks: list[list[str] | Grid] = []
    for name, rows in by_target(labels).items():
        blocks += [[f"The spread of the estimates for {name}:"], _spread(models, rows, terms)]
    return blocks


def batch_blocks(
    models: Estimates, labels: Labels, terms: list[str], brief: Mapping[str, pa.Array]
) -> list[list[str] | Grid]:
    """Show the few models of one group in full, and others by their spread and the first of them.

    `brief` has a few statistics of each model.
    """
    blocks: list[list[str] | Grid] = []
    is_one_group = len(labels) == labels.per_group
    if is_one_group and len(labels) <= _MOST_IN_FULL:
        titles = by_target(labels) if len(labels.variants) > 1 else labels.targets
        for model, title in enumerate(titles):
            row = figures({name: column[model].as_py() for name, column in brief.items()})
            listed = ", ".join(f"{name} {text}" for name, text in row.items())
            blocks += [[f"{title}: {listed}"], coefficient_grid(models, labels, terms, model)]
        return blocks
    if not (is_one_group and labels.variants):
        blocks += spreads(models, labels, terms)
    first = labels.first(_FIRST_MODELS)
    title = "The first models:" if len(labels) > _FIRST_MODELS else "The models:"
    blocks += [[title], grid(_by_term(models.params, first, terms, brief))]
    if is_one_group:
        blocks += [["Their t statistics:"], grid(_by_term(models.tvalues, first, terms, {}))]
    return blocks


def least_squares_blocks(
    analysis: Analysis, statistics: Mapping[str, pa.Array]
) -> list[list[str] | Grid]:
    """Show one least-squares model or a batch, given the columns of its `statistics()`."""
    _, models, labels = analysis
    if len(labels) == 1:
        return _one_model(models, labels, analysis.terms, statistics)
    brief = {name: statistics[name] for name in (*_IN_BRIEF, "r2_within") if name in statistics}
    return batch_blocks(models, labels, analysis.terms, brief)


def summarise(
    analysis: Analysis,
    with_checks: bool,
    more: Sequence[list[str] | Grid] = (),
) -> Report:
    """Describe one model in full, or a batch by its spread and its first models.

    `more` follows the estimates.
    """
    _, models, labels = analysis
    opening = [
        analysis.headline,
        status_counts(models.status),
        rows_line(labels, models.n, models.n_dropped),
    ]
    opening += [_AFTER_SELECTION] if models.is_selected else []
    opening += errors_lines(models)
    opening += [
        explain_status(status, analysis, may_read=with_checks)
        for status in count_statuses(models.status)
        if status != "ok"
    ]
    if not len(labels):
        return Report.of([opening])
    opening += explain_nulls(analysis)
    body = least_squares_blocks(analysis, statistics_columns(models))
    blocks = [opening, *body, *more]
    return _with_findings(blocks, *findings(analysis)) if with_checks else Report.of(blocks)


def _with_findings(blocks: list[list[str] | Grid], lines: list[str], problems: Grid) -> Report:
    """End with the problems: a list in text, where a remedy is too long for a cell, or a table."""
    listed = list(lines)
    for name, evidence, remedy in problems.rows:
        listed.append(f"- {name} ({evidence}).")
        listed += textwrap.wrap(remedy, _LINE_WIDTH, initial_indent="  ", subsequent_indent="  ")
    report = Report.of([*blocks, listed])
    report._blocks = [*blocks, lines, *([problems] if problems.rows else [])]
    return report
