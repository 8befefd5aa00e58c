"""Reads a formula with formulaic's parser. Nothing in a formula is ever run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fastols.errors import FormulaError


class Parsed(NamedTuple):
    """The columns on each side of a formula."""

    targets: list[str]
    predictors: list[str]
    intercept: bool


def _column_names(terms: Any, formula: str) -> list[str]:
    names = []
    for term in terms:
        if str(term) == "1" and term.degree == 0:
            continue
        if len(term.factors) != 1 or term.factors[0].eval_method.value != "lookup":
            raise FormulaError(f"{term} in {formula!r} is not a column. Join column names with +.")
        names.append(term.factors[0].expr)
    return names


def parse(formula: str, columns: Sequence[str]) -> Parsed:
    """Parse `targets ~ predictors`. A dot stands for those of `columns` that are not targets."""
    from formulaic import Formula
    from formulaic.errors import FormulaicError

    try:
        parsed: Any = Formula(
            formula, _context={"__formulaic_variables_available__": list(columns)}
        )
    except (FormulaicError, SyntaxError) as error:
        raise FormulaError(
            f"Cannot read the formula {formula!r}: {str(error).splitlines()[0]}"
        ) from error
    sides = getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)
    if any(side is None or isinstance(side, tuple) for side in sides):
        raise FormulaError(f"The formula {formula!r} must have the form 'y ~ a + b'.")
    intercept = any(term.degree == 0 for term in parsed.rhs)
    return Parsed(_column_names(parsed.lhs, formula), _column_names(parsed.rhs, formula), intercept)
