"""Checks that each column's kind suits the part that a formula gives it."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from fastols.data.columns import comparisons
from fastols.data.columns.kinds import kind_of
from fastols.data.columns.numbers import check_numeric
from fastols.data.columns.rows import one_array
from fastols.data.columns.text import TextOptions, is_text, numbers_as_text
from fastols.data.sources.base import Source
from fastols.data.sources.conditions import Field
from fastols.data.sources.filters import is_compared_as_dates
from fastols.errors import ColumnError
from fastols.spec.formula.learnt import Learnt
from fastols.spec.formula.levels import MOST_LEVELS, see
from fastols.spec.formula.parse import Atom, Parsed
from fastols.spec.formula.syntax import CALENDAR, Node

_MOST_DAYS = 36_525  # a longer period must have been meant in seconds


def _is_typed_comparison(node: Node, source: Source) -> bool:
    """Tell whether a comparison goes by its columns' own types, and needs no numbers of them."""
    if not node.compares_columns:
        return False
    are_text = [
        is_text(source.types(side.value)[0])
        if side.operation == "column"
        else isinstance(side.value, str)
        for side in node.operands
    ]
    has_text_column = any(is_text(source.types(name)[0]) for name in node.columns())
    return all(are_text) or not has_text_column


def numeric_columns(node: Node, source: Source) -> list[str]:
    """List the columns that a node does arithmetic on."""
    if node.operation == "column":
        return [node.value]
    is_factor = node.operation == "C" and node.operands[0].operation == "column"
    if is_factor or _is_typed_comparison(node, source):
        return []
    return [name for operand in node.operands for name in numeric_columns(operand, source)]


def _possible_dates(node: Node, source: Source) -> Iterator[str]:
    if node.operation == "column":
        if not pa.types.is_dictionary(source.types(node.value)[0]):
            yield node.value
    elif node.compares_columns:
        for side, other in (node.operands, node.operands[::-1]):
            against = Field(other.value) if other.operation == "column" else other.value
            if side.operation == "column" and is_compared_as_dates(
                source, node.operation, [against]
            ):
                yield side.value
    elif node.operation != "C" or node.operands[0].operation != "column":
        for operand in node.operands:
            yield from _possible_dates(operand, source)


def possible_dates(parsed: Parsed, source: Source) -> list[str]:
    """List the text columns that the model would take as dates, if that is what they hold."""
    atoms = (
        atom
        for atom in parsed.atoms()
        # A look would use up rows of a stream, which must stay whole if the column is a factor.
        if (atom.node.operands or not source.why_read_once)
        and any(is_text(source.types(name)[0]) for name in atom.node.columns())
    )
    return list(
        dict.fromkeys(name for atom in atoms for name in _possible_dates(atom.node, source))
    )


def check_numbers(atoms: Iterable[Atom], role: str, source: Source, text: TextOptions) -> None:
    """Refuse a column that cannot give the numbers that an atom needs."""
    for atom in atoms:
        for name in numeric_columns(atom.node, source):
            arrow_type = source.types(name)[0]
            if not is_text(arrow_type):
                check_numeric(name, arrow_type, role)
            elif not text.were_given:
                sample = one_array(next(source.preview([name])).columns[name])
                raise numbers_as_text(name, see(sample).values[:MOST_LEVELS].to_pylist(), text)


def _check_comparison(node: Node, source: Source) -> None:
    (name, *others), operation = node.columns(), node.operation
    column = pa.nulls(0, source.types(name)[0])
    if others:
        other = pa.nulls(0, source.types(others[0])[0])
        comparisons.compare_columns((name, others[0]), column, operation, other)
    else:
        constant = next(side.value for side in node.operands if side.operation == "constant")
        comparisons.compare_with_constant(name, column, operation, constant)


def _unit(node: Node, source: Source) -> str | None:
    """Give the unit of time that an expression counts, if it plainly counts one."""
    if node.operation == "column":
        return kind_of(source.types(node.value)[0]).unit
    units = {_unit(operand, source) for operand in node.operands} - {None}
    is_additive = node.operation in ("add", "subtract", "positive", "negative", "abs")
    is_compared = node.operation in comparisons.MIRRORED and not node.compares_columns
    if len(units) > 1 and (is_additive or is_compared):
        raise ColumnError(
            "dates count days and timestamps count seconds, so they cannot be mixed. Convert "
            "one column to the other's type."
        )
    return units.pop() if is_additive and units else None


def _check_season(node: Node, source: Source) -> None:
    (operand,) = node.operands
    if operand.operation != "column":
        return
    kind = kind_of(source.types(operand.value)[0])
    if node.operation == "fourier":
        if kind.is_dated and node.value[0] > _MOST_DAYS:
            raise ColumnError(
                "the period of dates and timestamps is in days, such as 1, 7 or 365.25."
            )
    elif kind.name not in ("time", "period", "time of day" if node.operation == "hour" else "date"):
        wanted = "timestamps or times of day" if node.operation == "hour" else "dates or timestamps"
        raise ColumnError(f"{operand.value!r} holds {kind}, and {node.operation}() needs {wanted}.")


def check_kinds(atoms: Sequence[Atom], source: Source) -> None:
    """Refuse comparisons of different kinds, sums of days and seconds, and seasons of no date."""
    for atom in (atom for atom in atoms if atom.node.operands):
        try:
            _unit(atom.node, source)
            for node in atom.node.walk():
                if _is_typed_comparison(node, source):
                    _check_comparison(node, source)
                elif node.operation in (*CALENDAR, "fourier"):
                    _check_season(node, source)
        except ColumnError as error:
            raise ColumnError(f"In {atom.name}: {error}") from None


def check_new_types(atoms: Sequence[Atom], learnt: Learnt, source: Source) -> None:
    """Refuse rows to predict whose columns cannot play the parts that they had in the fit."""
    numeric = [
        atom for atom in atoms if atom.node not in learnt.levels or atom.node.operation == "C"
    ]
    check_numbers(numeric, "a predictor", source, learnt.text)
