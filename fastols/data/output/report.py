"""Paragraphs and small tables, as plain text and as HTML. Users' names stay text in both."""

import html
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from fastols.errors import printable as printable


class Grid(NamedTuple):
    """A table of formatted cells."""

    header: list[str]
    rows: list[list[str]]
    is_text: list[bool]  # per column; the others are aligned as numbers


def cell(value: Any) -> str:
    """Format a value for reading."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "null"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def grid(table: pa.Table) -> Grid:
    """Format a small table."""
    columns = [[cell(value) for value in column.to_pylist()] for column in table.columns]
    is_text = [
        not (pa.types.is_floating(kind) or pa.types.is_integer(kind)) for kind in table.schema.types
    ]
    return Grid(table.column_names, [list(row) for row in zip(*columns, strict=True)], is_text)


def _grid_text(block: Grid) -> str:
    from rich.cells import cell_len

    rows = [list(map(printable, row)) for row in (block.header, *block.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def aligned(text: str, width: int, is_text: bool) -> str:
        space = " " * (width - cell_len(text))
        return text + space if is_text else space + text

    header, *lines = ("  ".join(map(aligned, row, widths, block.is_text)) for row in rows)
    return "\n".join(line.rstrip() for line in (header, "-" * cell_len(header), *lines))


def _grid_html(block: Grid) -> str:
    def row(tag: str, values: Sequence[str]) -> str:
        sides = ("left" if is_text else "right" for is_text in block.is_text)
        cells = (
            f'<{tag} style="text-align: {side}">{html.escape(value)}</{tag}>'
            for value, side in zip(values, sides, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(row("td", values) for values in block.rows)
    return f"<table><thead>{row('th', block.header)}</thead><tbody>{body}</tbody></table>"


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
