"""The report: one HTML page that needs no other file, and runs no script."""

import base64
import contextlib
import html
import io
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from fastols.data.output import tables
from fastols.data.output.files import replacing
from fastols.data.output.report import Grid, Report, figures, grid
from fastols.data.sources.locations import Location
from fastols.errors import ArgumentError, DataError
from fastols.fitting.analysis import Analysis
from fastols.fitting.dense import DenseEstimates
from fastols.fitting.estimates import NON_FINITE
from fastols.inference.checks import checks_table, row_checks
from fastols.inference.collinearity import vif_table
from fastols.results.explanations import explain_status
from fastols.results.findings import PROBLEM, Verdict, verdicts
from fastols.results.model_tables import statistics_table
from fastols.results.plots import draw, draw_coefficient, estimates, shows_all_terms
from fastols.results.plots.figures import new_figure
from fastols_kernels.layout import Floats

Section: TypeAlias = tuple[str, str]  # a heading, and HTML

_MEASURES = {
    "reset_f": "RESET F",
    "durbin_watson": "Durbin-Watson",
    "breusch_godfrey": "Breusch-Godfrey",
    "breusch_pagan": "Breusch-Pagan",
    "jarque_bera": "Jarque-Bera",
    "n_outliers": "Outlying rows",
    "max_student_residual": "Largest studentized residual",
    "n_high_leverage": "Rows of high leverage",
    "max_cooks_distance": "Largest Cook's distance",
    "condition_number": "Condition number",
}
_MOST_PANELS, _MOST_TARGETS = 4, 4
_LISTED_MODELS = 10
_FEWEST_IN_HISTOGRAM = 20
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
.checks { display: table; width: 100%; white-space: normal; overflow-wrap: normal }
.checks th, .checks td { text-align: left; vertical-align: top }
.checks td:nth-child(2) { white-space: nowrap }
.checks th:nth-child(odd) { width: 23% }
.problem td:nth-child(-n+2) { color: #a5281b; font-weight: 600 }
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


def _verdict_table(found: list[Verdict]) -> str:
    def cells(tag: str, texts: Iterable[str]) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    header = cells("th", map(str.capitalize, Verdict._fields))
    rows = "".join(
        ('<tr class="problem">' if one.verdict == PROBLEM else "<tr>") + f"{cells('td', one)}</tr>"
        for one in found
    )
    return f'<table class="checks"><thead><tr>{header}</tr></thead><tbody>{rows}</tbody></table>'


def _coefficients(analysis: Analysis[Any]) -> Iterator[Section]:
    """Plot all of one group's terms, or the first slopes of a batch."""
    places = np.flatnonzero(~np.isnan(analysis.models.params).all(axis=0))
    if len(places):
        slopes = places[places >= analysis.job.design.intercept]
        names = [analysis.terms[place] for place in (slopes if len(slopes) else places)]
        if shows_all_terms(analysis):
            names = [] if len(slopes) else names
        figure = draw_coefficient(analysis, names[:_MOST_PANELS], None)
        yield "Coefficients", _image(figure, "A plot of the estimates")


def _one_model(analysis: Analysis, checked: dict[str, Floats] | None) -> Iterator[Section]:
    n_leading, n_predictors = len(analysis.labels.fields) + 1, analysis.job.design.n_columns - 2
    has_rows = checked is not None
    if has_rows:
        checks = checks_table(analysis, None, 1, checked)
        values = figures(checks.select(range(n_leading, checks.num_columns)).to_pylist()[0])
        rows = [[plain, values[name]] for name, plain in _MEASURES.items()]
        yield (
            "The measures behind the checks",
            _table(Grid(["Measure", "Value"], rows, [True, False])),
        )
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


def _spreads(analysis: Analysis) -> Iterator[Section]:
    models, labels = analysis.models, analysis.labels
    n_series = len(labels.targets) if labels.n_groups > 1 else 1
    if len(labels) < n_series * _FEWEST_IN_HISTOGRAM:
        return
    for series in range(min(n_series, _MOST_TARGETS)):
        places = slice(series, None, n_series)
        target = labels.targets[series] if labels.n_groups > 1 else "all targets"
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


def _batch(analysis: Analysis) -> Iterator[Section]:
    yield from _spreads(analysis)
    models = analysis.models
    statistics = statistics_table(models, analysis.labels)
    shown = statistics.drop_columns(["df_model", "rss", "tss", "f", "log_lik", "aic", "bic"])
    failed, worst = np.flatnonzero(models.status), np.argsort(models.r2, kind="stable")[:_N_WORST]
    for title, rows in (
        ("The worst models, by R-squared", worst[~np.isnan(models.r2[worst])]),
        ("The first models that are not ok", failed[:_N_WORST]),
    ):
        if len(rows):
            yield title, _table(grid(tables.some_rows(shown, rows)))


def checked_sections(analysis: Analysis, summary: Report) -> Iterator[Section]:
    """Give the summary, the checks and the plots of one least-squares model or a batch."""
    yield "Summary", summary._repr_html_()
    if not len(analysis.labels):
        return
    checked, note = None, ""
    try:
        checked = row_checks(analysis, None, 1)
    except DataError as error:
        note = f"<p>The residuals were not checked. {html.escape(str(error))}</p>"
    if (analysis.models.status == NON_FINITE).any():  # the rows show which column is to blame
        note += f"<p>{html.escape(explain_status('non_finite', analysis, may_read=True))}</p>"
    yield "Checks", _verdict_table(verdicts(analysis, checked)) + note
    yield from _coefficients(analysis)
    yield from _one_model(analysis, checked) if len(analysis.labels) == 1 else _batch(analysis)


def _summary_of(model: Any) -> Report:
    """Give a result's summary, or for a comparison its first winners."""
    if hasattr(model, "summary"):
        return model.summary()
    title = "The first models:" if len(model) > _LISTED_MODELS else "The models:"
    table = model.best()
    return Report.of([[model._headline(), model._outcome()], [title], grid(table[:_LISTED_MODELS])])


def brief_sections(model: Any) -> Iterator[Section]:
    """Give the summary and the estimates of a kind of model that has no checks."""
    yield "Summary", _summary_of(model)._repr_html_()
    if hasattr(model, "covariance"):
        yield from _coefficients(model._analysis)
    elif hasattr(model, "alpha"):
        params, statuses = np.atleast_2d(model.params), model._statuses()
        bare = DenseEstimates(params, statuses, np.full(len(params), np.inf), None)
        yield from _coefficients(Analysis(model._job, bare, model._labels))
    elif hasattr(model, "best") and len(model) == 1:
        with contextlib.suppress(ArgumentError):  # there was nothing to choose from
            yield "The choice", _image(model.plot(), "How well each candidate model fits")


def write_page(headline: str, sections: Iterable[Section], path: Location) -> None:
    """Write some sections as a page."""
    title = html.escape(headline)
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
