"""`table`: models side by side, for a terminal, a notebook or a paper."""

import html
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fastols.data.output.report import Grid, Report, at_the_point, cell, figure, printable
from fastols.errors import ArgumentError, suggestion
from fastols.results.average import Average
from fastols.results.base import JobResults, Names
from fastols.spec.checks import column_names, whole_number
from fastols.spec.formula.constraints import TermNames

_MOST_MODELS = 50
_STARS = {"***": 0.01, "**": 0.05, "*": 0.1}
_STATISTICS = {
    "n_clusters": "Clusters",
    "n": "Observations",
    "n_models": "Models averaged",
    "r2": "R²",
    "r2_within": "Within R²",
    "deviance": "Deviance",
}
_CELL, _RULE = "padding: .15em .7em; white-space: nowrap", "; border-bottom: 1px solid #888"
_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # or the end of the last row would take them
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "²": r"\textsuperscript{2}",
}


def _latex(text: str) -> str:
    return printable(text).translate(str.maketrans(_LATEX))


def _latex_number(text: str) -> str:
    """Give a number a real minus sign, and stars that do not move it out of line."""
    if not (found := re.fullmatch(r"(-?)(\d[\d,.e+-]*)(\**)", text)):
        return _latex(text)
    sign, digits, stars = found.groups()
    return "$-$" * bool(sign) + digits + rf"\rlap{{$^{{{stars}}}$}}" * bool(stars)


def _markdown(text: str) -> str:
    # An underscore inside a word marks nothing.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def _aligned(grid: Grid, n_term_rows: int, *spaces: str) -> list[list[str]]:
    """Give the rows, with the estimates and their errors aligned at the point."""
    targets, *terms = grid.rows[:n_term_rows]
    return [targets, *at_the_point(grid._replace(rows=terms), *spaces), *grid.rows[n_term_rows:]]


def _widths(rows: Sequence[Sequence[str]], length: Callable[[str], int]) -> list[int]:
    return [max(map(length, column)) for column in zip(*rows, strict=True)]


class ModelTable(Report):
    """Models side by side. It is a string, which a notebook shows as HTML."""

    _grid: Grid
    _n_term_rows: int

    @classmethod
    def of_grid(cls, grid: Grid, n_term_rows: int) -> "ModelTable":
        """Lay out a grid whose first rows are the targets and the terms, and the rest a footer."""
        from rich.cells import cell_len

        rows = [[*map(printable, row)] for row in (grid.header, *_aligned(grid, n_term_rows))]
        for column, width in enumerate(_widths(rows[2 : n_term_rows + 1], len)):
            for row in rows[2 : n_term_rows + 1] if column else ():
                row[column] = row[column].rjust(width)
        widths, lines = _widths(rows, cell_len), []
        for row in rows:
            gaps = [width - cell_len(text) for text, width in zip(row, widths, strict=True)]
            lefts = [0, *(gap // 2 for gap in gaps[1:])]
            cells = zip(row, gaps, lefts, strict=True)
            lines.append(
                "  ".join(
                    " " * left + text + " " * (gap - left) for text, gap, left in cells
                ).rstrip()
            )
        rule, end = "-" * (sum(widths) + 2 * len(widths) - 2), n_term_rows + 1
        result = cls(
            "\n".join([lines[0], rule, *lines[1:end], rule, *lines[end:], rule, grid.note])
        )
        result._grid, result._n_term_rows = grid, n_term_rows
        return result

    def _repr_html_(self) -> str:
        grid, end = self._grid, self._n_term_rows
        rows = _aligned(grid, end, "\u2007", "\u2008")
        widths, lines = _widths(rows[1:end], len), []
        for place, (name, *texts) in enumerate([grid.header, *rows]):
            tag, style = "td" if place else "th", _CELL + _RULE * (place in (0, end, len(rows)))
            cells = [f'<{tag} style="text-align: left; {style}">{html.escape(name)}</{tag}>']
            for text, width in zip(texts, widths[1:], strict=True):
                padded = text.rjust(width, "\u2007") if 1 < place <= end and text else text
                cells.append(
                    f'<{tag} style="text-align: center; {style}">{html.escape(padded)}</{tag}>'
                )
            lines.append(f"<tr>{''.join(cells)}</tr>")
        return (
            '<div class="tex2jax_ignore mathjax_ignore"><table style="border-collapse: collapse; '
            f'font-variant-numeric: tabular-nums"><thead>{lines[0]}</thead><tbody>'
            f"{''.join(lines[1:])}</tbody></table><p>{html.escape(grid.note)}</p></div>"
        )

    def to_html(self) -> str:
        """Give the table as HTML."""
        return self._repr_html_()

    def to_markdown(self) -> str:
        """Give the table in GitHub's Markdown."""
        header, rows, is_text, note = self._grid
        rule = [":--" if flag else "--:" for flag in is_text]
        header, *rows = ([*map(_markdown, row)] for row in (header, *rows))
        lines = (f"| {' | '.join(row)} |" for row in (header, rule, *rows))
        return "\n".join([*lines, "", _markdown(note), ""])

    def to_latex(self) -> str:
        """Give the table as a `tabular`, which needs the booktabs package."""
        header, rows, _, note = self._grid
        lines = [" & ".join([_latex(name), *map(_latex_number, rest)]) for name, *rest in rows]
        lines = [rf"{line} \\" for line in lines]
        return "\n".join(
            [
                rf"\begin{{tabular}}{{l{'c' * (len(header) - 1)}}}",
                r"\toprule",
                " & ".join(map(_latex, header)) + r" \\",
                r"\midrule",
                *lines[: self._n_term_rows],
                r"\midrule",
                *lines[self._n_term_rows :],
                r"\bottomrule",
                rf"\multicolumn{{{len(header)}}}{{l}}{{\footnotesize {_latex(note)}}}",
                r"\end{tabular}",
                "",
            ]
        )


class _Model(NamedTuple):
    title: str | None
    fit: Any
    coefficients: dict[str, dict[str, Any]]  # the row of each term
    statistics: dict[str, Any]


def _models_of(title: Any, fit: Any) -> list[_Model]:
    """Give each model of a result, with its key in its title if there are several."""
    if not isinstance(fit, JobResults) or not hasattr(fit, "coefficients"):
        mend = " Pass its best()." if hasattr(fit, "best") else ""
        raise ArgumentError(
            f"table() takes results that have coefficients, not a {type(fit).__name__}.{mend}"
        )
    if len(fit) > _MOST_MODELS:
        raise ArgumentError(
            f"A table holds at most {_MOST_MODELS} models, and this result has {len(fit):,}. "
            "Choose some with take()."
        )
    any_fit: Any = fit
    n_leading, n_terms = fit.keys.num_columns, len(any_fit.terms)

    def results(table: Any) -> list[dict[str, Any]]:
        return list(table.select(range(n_leading, table.num_columns)).to_pylist())

    rows = results(any_fit.coefficients())
    statistics = results(any_fit.statistics()) if hasattr(fit, "statistics") else [{}] * len(fit)
    names, targets, models = fit.keys.column_names[:-1], fit.keys.columns[-1].to_pylist(), []
    for place, key in enumerate(fit):
        values = key if isinstance(key, tuple) else (key,)
        parts = [f"{name} = {cell(value)}" for name, value in zip(names, values, strict=False)]
        parts = [str(title)] * (title is not None) + parts * (len(fit) > 1 or title is None)
        terms = dict(zip(any_fit.terms, rows[place * n_terms :], strict=False))
        described = statistics[place] | {"target": targets[place]}
        if isinstance(fit, Average):
            described["n_models"] = max(row["n"] for row in terms.values())
        models.append(_Model(", ".join(parts) or None, fit, terms, described))
    return models


def _chosen_terms(models: Sequence[_Model], names: Names) -> list[str]:
    """Give the named terms in their order, where a factor stands for all its columns."""
    known = list(dict.fromkeys(term for model in models for term in model.coefficients))
    if names is None:
        return known
    finders = {id(model.fit): (model.fit, TermNames(model.fit._job.design)) for model in models}
    chosen: list[str] = []
    for name in column_names("terms", names):
        found = [
            fit.terms[at] for fit, finder in finders.values() for at in finder.find(name) or ()
        ]
        if not found:
            raise ArgumentError(f"No model has the term {name!r}. {suggestion(name, known)}")
        chosen += found
    return list(dict.fromkeys(chosen))


def _term_cells(row: dict[str, Any] | None, digits: int, stars: bool) -> tuple[str, str]:
    if row is None:
        return "", ""
    p, error = row.get("p_value"), row.get("std_error")
    marks = [mark for mark, level in _STARS.items() if stars and p is not None and p < level]
    estimate = figure(row["estimate"], digits) + "".join(marks[:1])
    return estimate, "" if error is None else f"({figure(error, digits)})"


def _footer(models: Sequence[_Model], digits: int) -> list[list[str]]:
    effects = [list(map(":".join, model.fit._job.spec.parsed.absorbed)) for model in models]
    rows = [
        [f"Effects of {name}", *("yes" if name in listed else "no" for listed in effects)]
        for name in dict.fromkeys(name for listed in effects for name in listed)
    ]
    statuses = [model.statistics.get("status", "ok") for model in models]
    rows += [["Status", *statuses]] if set(statuses) != {"ok"} else []
    rows.append(["Errors", *(model.fit._errors_name() for model in models)])
    for name, title in _STATISTICS.items():
        values = [model.statistics.get(name) for model in models]
        rows.append([title, *("" if value is None else figure(value, digits) for value in values)])
    return [row for row in rows if any(row[1:])]


def table(
    fits: JobResults | Iterable[JobResults] | Mapping[str, JobResults],
    terms: Names = None,
    *,
    digits: int = 3,
    stars: bool = True,
) -> ModelTable:
    """Set models side by side: their estimates and errors, their effects, and how well they fit.

    Parameters
    ----------
    fits
        A list of results, or a dict of them by title. A small batch gives a column for each model.
    terms
        The terms to show, in their order; by default all. A factor's name stands for its columns.
    digits
        The significant digits.
    stars
        Whether to mark p below 0.1, 0.05 and 0.01.

    Examples
    --------
    >>> import fastols
    >>> data = {"x": [1, 2, 3, 4], "y": [1, 3, 2, 4]}
    >>> fits = [fastols.ols(data, formula) for formula in ("y ~ 1", "y ~ x")]
    >>> fastols.table(fits, "x").to_markdown().splitlines()[3:5]
    ['| x |  | 0.800 |', '|  |  | (0.424) |']
    """
    digits = min(whole_number("digits", digits, 1), 17)
    if isinstance(fits, JobResults | str) or not isinstance(fits, Iterable):
        fits = [fits]
    titled = fits.items() if isinstance(fits, Mapping) else ((None, fit) for fit in fits)
    models = [model for title, fit in titled for model in _models_of(title, fit)]
    if not 0 < len(models) <= _MOST_MODELS:
        raise ArgumentError(f"A table holds from 1 to {_MOST_MODELS} models, not {len(models):,}.")
    if not (chosen := _chosen_terms(models, terms)):
        raise ArgumentError("terms= names no term. Leave it out to show them all.")
    rows = [["Target", *(model.statistics["target"] for model in models)]]
    for term in chosen:
        cells = [_term_cells(model.coefficients.get(term), digits, stars) for model in models]
        estimates, errors = zip(*cells, strict=True)
        rows += [[term, *estimates], *([["", *errors]] if any(errors) else [])]
    legend = ", ".join(f"{mark} p < {level}" for mark, level in reversed(_STARS.items()))
    note = "Standard errors are in brackets." + f" {legend}" * bool(stars)
    header = ["", *(model.title or f"({place})" for place, model in enumerate(models, 1))]
    grid = Grid(header, rows + _footer(models, digits), [True] + [False] * len(models), note)
    return ModelTable.of_grid(grid, len(rows))
