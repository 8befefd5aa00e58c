"""The report: one HTML page that needs no other file, and runs no script."""

import base64
import html
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastols.data.output import tables
from fastols.data.output.files import check_output, replacing
from fastols.data.output.report import Grid, Report, cell, grid
from fastols.fitting.analysis import Analysis
from fastols.inference.checks import checks_table, row_checks
from fastols.inference.collinearity import vif_table
from fastols.results.model_tables import statistics_table
from fastols.results.plots import draw, estimates
from fastols.results.plots.figures import new_figure
from fastols.results.summary import by_target, summarise

_N_WORST = 10
_MOST_SPREADS = 12
_MOST_CORRELATED = 40
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 62rem;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem } h2 { font-size: 1.1rem; margin-top: 2rem; border-bottom: 1px solid #ccc }
table { display: block; overflow-x: auto; border-collapse: collapse; margin: 1rem 0;
        font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .2rem .7rem } th { border-bottom: 1px solid #888 }
tbody tr:nth-child(even) { background: #f3f5f8 } img { max-width: 100% }
"""


def _image(figure: Any, description: str) -> str:
    from matplotlib import pyplot

    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    pyplot.close(figure)
    source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    return f'<img alt="{html.escape(description)}" src="{source}">'


def _table(block: Grid) -> str:
    return Report.of([block])._repr_html_()


def _one_model(analysis: Analysis, checked: dict[str, Any] | None) -> Iterator[tuple[str, str]]:
    n_leading, n_predictors = len(analysis.labels.fields) + 1, analysis.job.design.n_columns - 2
    has_rows = checked is not None
    if has_rows:
        checks = list(checks_table(analysis, None, 1, checked).to_pylist()[0].items())[n_leading:]
        rows = [[name, cell(value)] for name, value in checks]
        yield "Checks", _table(Grid(["check", "value"], rows, [True, False]))
    if n_predictors > 1:
        inflation = vif_table(analysis)
        yield (
            "Collinearity",
            _table(grid(inflation.select(range(n_leading, inflation.num_columns)))),
        )
    if has_rows and analysis.models.rse[0] > 0:
        yield (
            "Residuals",
            _image(draw(analysis, "diagnostics", [], None), "Four plots of the residuals"),
        )
    if 0 < n_predictors <= _MOST_CORRELATED and analysis.models.rank[0] >= 0:
        yield "Correlations", _image(draw(analysis, "correlations", [], None), "Correlations")


def _batch(analysis: Analysis) -> Iterator[tuple[str, str]]:
    models = analysis.models
    for target, places in by_target(analysis.labels).items():
        values = {
            f"{term} (estimate)": models.params[places, at]
            for at, term in enumerate(analysis.terms[: _MOST_SPREADS - 1])
        } | {"R-squared": models.r2[places]}
        names = [*values, *["."] * (-len(values) % 3)]
        layout = [names[first : first + 3] for first in range(0, len(names), 3)]
        with new_figure(analysis.headline, layout, (10, 0.5 + 2.4 * len(layout))) as (figure, axes):
            for name, column in values.items():
                estimates.histogram(axes[name], column, name)
        yield (
            f"The spread over the models of {target}",
            _image(figure, "Histograms of the estimates"),
        )
    statistics = statistics_table(models, analysis.labels)
    shown = statistics.drop_columns(["df_model", "rss", "tss", "f", "log_lik", "aic", "bic"])
    failed, worst = np.flatnonzero(models.status), np.argsort(models.r2, kind="stable")[:_N_WORST]
    for title, rows in (
        ("The worst models, by R-squared", worst[~np.isnan(models.r2[worst])]),
        ("The first models that are not ok", failed[:_N_WORST]),
    ):
        if len(rows):
            yield title, _table(grid(tables.some_rows(shown, rows)))


def write_page(analysis: Analysis, output: Any, filesystem: Any = None) -> None:
    """Write the summary, the checks and the plots of one model or a batch."""
    source, n_models = analysis.job.source, len(analysis.labels)
    path = check_output(output, source.paths, (".html", ".htm"), filesystem)
    checked = row_checks(analysis, None, 1) if n_models == 1 and not source.why_read_once else None
    sections = [("Summary", summarise(analysis, True, checked)._repr_html_())]
    if n_models:
        sections += _one_model(analysis, checked) if n_models == 1 else _batch(analysis)
    title = html.escape(analysis.headline)
    body = "".join(f"<h2>{html.escape(heading)}</h2>\n{content}\n" for heading, content in sections)
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    page = (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f'<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{title}</title><style>{_STYLE}</style></head>\n"
        f"<body><h1>{title}</h1>\n{body}</body></html>\n"
    )
    with replacing(path) as sink:
        sink.write(page.encode())
