"""What `summary()` says about models with absorbed effects."""

from collections.abc import Sequence

import pyarrow as pa

from fastols.data.output.report import Grid, Report, printable
from fastols.engine.panels.linking import count_by_group
from fastols.fitting.absorbing.counts import Absorbed
from fastols.fitting.absorbing.effects import Effects
from fastols.fitting.analysis import Analysis
from fastols.results import summary
from fastols.results.explanations import explain_nulls, explain_status

_MEANINGS = {
    "rank_deficient": "a term follows from the effects and earlier terms, so it has no estimate",
    "saturated": "there are as many estimates and effects as rows, so there are no errors or tests",
    "too_few_rows": "without the singletons, there are fewer usable rows than terms and effects",
    "not_converged": "the levels are too weakly connected to solve for, so there are no estimates",
}


def _levels_line(analysis: Analysis, effects: Effects) -> str:
    levels, has_rows = effects.levels, effects.of_targets[0].explained.has_rows()
    counts = {
        names: count_by_group(has_rows, starts).sum()
        for names, starts in zip(levels.columns, levels.starts, strict=True)
    }
    listed = (
        f"{':'.join(names)} ({counts[names]:,} level{'s' * int(counts[names] != 1)})"
        for names in dict.fromkeys(analysis.job.spec.parsed.absorbed)
    )
    return printable(f"Absorbed{' in all' * (levels.n_groups > 1)}: {', '.join(listed)}")


def summarise(
    analysis: Analysis,
    absorbed: Absorbed,
    effects: Effects,
    statistics: pa.Table,
    more: Sequence[list[str] | Grid] = (),
) -> Report:
    """Describe one model in full, or a batch by its spread and its first models."""
    _, models, labels = analysis
    rows = summary.rows_line(labels, models.n, models.n_dropped - absorbed.n_singletons)
    singletons = absorbed.n_singletons[:: labels.per_group].sum()
    opening = [
        analysis.headline,
        summary.status_counts(models.status),
        f"{rows}, and {singletons:,.0f} dropped as singletons",
        _levels_line(analysis, effects),
        *summary.errors_lines(models),
    ]
    statuses = summary.count_statuses(models.status)
    opening += [
        f"{status}: {_MEANINGS[status]}"
        if status in _MEANINGS
        else explain_status(status, analysis, True)
        for status in statuses
        if status != "ok"
    ]
    if not len(labels):
        return Report.of([opening])
    columns = dict(zip(statistics.column_names, statistics.columns, strict=True))
    body = summary.least_squares_blocks(analysis, columns)
    return Report.of([opening + explain_nulls(analysis), *body, *more])
