"""Paragraphs and small tables, as plain text and as HTML. Users' names stay text in both."""

import html
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from fastols.data.columns.values import python_values
from fastols.errors import printable as printable

_WHOLE_PART = re.compile(r"[(<-]*[\d,]+")
_LEAST_P = 0.001
# Only their differences mean anything, so their decimals matter however large they are.
_CRITERIA = ("log_lik", "aic", "bic")


class Grid(NamedTuple):
    """A table of formatted cells."""

    header: list[str]
    rows: list[list[str]]
    is_text: list[bool]  # per column; the others are aligned at the point
    note: str = ""  # a line below it


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def cell(value: Any) -> str:
    """Format a key, or a value from the data."""
    if _is_null(value):
        return "null"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def figure(value: Any, digits: int = 4) -> str:
    """Format a result to so many significant digits, and with all those before its point."""
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    if not isinstance(value, float) or not math.isfinite(value) or not value:
        return cell(abs(value) if value == 0 and isinstance(value, float) else value)
    scientific = f"{value:.{digits - 1}e}"
    exponent = int(scientific.partition("e")[2])
    return f"{value:,.{max(digits - 1 - exponent, 0)}f}" if -5 < exponent < 7 else scientific


def p_cell(p: float | None) -> str:
    """Format a p-value."""
    return f"<{_LEAST_P}" if p is not None and p < _LEAST_P else figure(p, 3)


def _criterion(value: Any) -> str:
    return figure(value) if _is_null(value) or abs(value) < 100 else f"{value:,.1f}"


def _format_of(name: str) -> Callable[[Any], str]:
    if name.endswith("p_value") or name == "p_adjusted":
        return p_cell
    return _criterion if name in _CRITERIA else figure


def figures(row: Mapping[str, Any]) -> dict[str, str]:
    """Format some results, each as its column's name calls for."""
    return {
        name: _format_of(name)(value) if isinstance(value, float) else figure(value)
        for name, value in row.items()
    }


def grid(table: pa.Table, is_data: bool = False) -> Grid:
    """Format a small table of results, whose keys come before `target`; or a table of data."""
    names = table.column_names
    n_plain = len(names) if is_data else names.index("target") if "target" in names else 0
    is_float = list(map(pa.types.is_floating, table.schema.types))
    formats = [
        cell if place < n_plain else _format_of(name) if is_float[place] else figure
        for place, name in enumerate(names)
    ]
    columns = [
        list(map(format, python_values(column)))
        for format, column in zip(formats, table.columns, strict=True)
    ]
    is_text = [
        not (pa.types.is_floating(kind) or pa.types.is_integer(kind)) for kind in table.schema.types
    ]
    return Grid(names, [list(row) for row in zip(*columns, strict=True)], is_text)


def at_the_point(block: Grid, space: str = " ", point_space: str = " ") -> list[list[str]]:
    """Pad numbers on the right, so that their points line up once they are flush right."""

    def padded(column: Sequence[str]) -> list[str]:
        wholes = map(_WHOLE_PART.match, column)
        tails = [whole and len(whole.string) - whole.end() for whole in wholes]
        longest = max(filter(None, tails), default=0)
        return [
            text
            if tail is None or tail == longest
            else text + (space if tail else point_space) + space * (longest - tail - 1)
            for text, tail in zip(column, tails, strict=True)
        ]

    columns = zip(zip(*block.rows, strict=True), block.is_text, strict=False)
    padded_columns = [column if is_text else padded(column) for column, is_text in columns]
    return list(map(list, zip(*padded_columns, strict=True)))


def _grid_text(block: Grid) -> str:
    from rich.cells import cell_len

    rows = [list(map(printable, row)) for row in (block.header, *at_the_point(block))]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def aligned(text: str, width: int, is_text: bool) -> str:
        space = " " * (width - cell_len(text))
        return text + space if is_text else space + text

    header, *lines = ("  ".join(map(aligned, row, widths, block.is_text)) for row in rows)
    lines += [printable(block.note)] if block.note else []
    return "\n".join(line.rstrip() for line in (header, "-" * cell_len(header), *lines))


def _grid_html(block: Grid) -> str:
    def row(tag: str, values: Sequence[str]) -> str:
        sides = ("left" if is_text else "right" for is_text in block.is_text)
        cells = (
            f'<{tag} style="text-align: {side}">{html.escape(value)}</{tag}>'
            for value, side in zip(values, sides, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    # These spaces are as wide as a digit and as a point.
    body = "".join(row("td", values) for values in at_the_point(block, "\u2007", "\u2008"))
    return (
        f'<table style="font-variant-numeric: tabular-nums"><thead>{row("th", block.header)}'
        f"</thead><tbody>{body}</tbody></table>"
    ) + f"<p>{html.escape(block.note)}</p>" * bool(block.note)


class Report(str):
    """Text, which a notebook shows as HTML."""

    _blocks: Sequence[list[str] | Grid] = ()

    @classmethod
    def of(cls, blocks: Sequence[list[str] | Grid]) -> "Report":
        """Join tables, and paragraphs given as lists of lines."""
        texts = (
            _grid_text(block) if isinstance(block, Grid) else "\n".join(map(printable, block))
            for block in blocks
        )
        report = cls("\n\n".join(texts))
        report._blocks = blocks
        return report

    def __repr__(self) -> str:
        return str.__str__(self)

    def _repr_html_(self) -> str:
        parts = (
            _grid_html(block)
            if isinstance(block, Grid)
            else f"<p>{'<br>'.join(map(html.escape, block))}</p>"
            for block in self._blocks
        )
        # These classes keep a notebook from typesetting the dollar signs in a name.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
