"""Reads a formula into terms, with formulaic's parser."""

import functools
import itertools
import keyword
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastols.data.columns.bundles import BUNDLE
from fastols.errors import FormulaError
from fastols.spec.formula.syntax import Node, read_expression

_QUOTED_OR_CARET = re.compile(r"""`([^`]*)`|"[^"]*"|'[^']*'|\^""")
_STAND_IN = re.compile(r"fastols_name_(\d+)_")
_PLAIN_SUM = re.compile(r" *{0} *~ *{0}( *\+ *{0})*+ *".format("[A-Za-z_][A-Za-z0-9_]*+"))
_MOST_EXPANSION = 200_000


class Atom(NamedTuple):
    """One factor of a term."""

    node: Node
    name: str
    labels: tuple[str, ...] | None = None  # if the data's column is a matrix


class Parsed(NamedTuple):
    """A model before its data has been seen."""

    targets: tuple[Atom, ...]
    terms: tuple[tuple[Atom, ...], ...]
    intercept: bool
    keeps_levels: bool = False  # every level of every factor has a column

    def atoms(self) -> list[Atom]:
        """List the targets, and then the atoms of each term."""
        return [*self.targets, *itertools.chain(*self.terms)]

    def columns(self) -> list[str]:
        """List the data's columns that the model reads."""
        return [name for atom in self.atoms() for name in atom.node.columns()]


def unbundled(parsed: Parsed) -> Parsed:
    """Give a model whose targets are named columns, if they were a bundle."""
    if parsed.targets[0].node.value != BUNDLE:
        return parsed
    return parsed._replace(targets=tuple(map(column_atom, parsed.targets[0].labels or ())))


def column_atom(name: str, labels: tuple[str, ...] | None = None) -> Atom:
    """Give the atom that is one of the data's columns."""
    return Atom(Node("column", name), name, labels)


class _Text:
    """A formula as formulaic must see it.

    Backticked names become plain ones, and `^` becomes `**`: inside a function, Python would
    read it as exclusive-or, and bind it more loosely than a sum.
    """

    def __init__(self, formula: str) -> None:
        self._names: list[str] = []
        self._prefers_caret = "**" not in formula
        self.plain = _QUOTED_OR_CARET.sub(self._replace, formula)

    def _replace(self, match: re.Match[str]) -> str:
        if match[1] is None:
            return "**" if match[0] == "^" else match[0]
        is_plain = (
            match[1].isascii() and match[1].isidentifier() and not keyword.iskeyword(match[1])
        )
        if not is_plain and match[1] not in self._names:
            self._names.append(match[1])
        return self.stand_in(match[1])

    def stand_in(self, name: str) -> str:
        """Give the name by which the plain text knows a column."""
        return f"fastols_name_{self._names.index(name)}_" if name in self._names else name

    def column_name(self, text: str) -> str:
        """Undo `stand_in`."""
        return _STAND_IN.sub(lambda match: self._names[int(match[1])], text)

    def shown(self, text: str) -> str:
        """Give an expression as the user wrote it."""
        text = text.replace("**", "^") if self._prefers_caret else text
        return _STAND_IN.sub(lambda match: f"`{self._names[int(match[1])]}`", text)


def _expansion(root: Any, n_columns: int) -> float:
    """Bound the products that the parser would form, which grow as a power."""
    sizes: dict[int, float] = {}
    nodes = [root]
    for node in nodes:
        nodes += getattr(node, "args", ())
    for node in reversed(nodes):
        symbol = getattr(getattr(node, "operator", None), "symbol", "")
        parts = [sizes[id(part)] for part in getattr(node, "args", ())]
        size = n_columns if symbol == "." else sum(parts) or 1.0
        if symbol in ("*", ":"):
            size = parts[0] * parts[1] + (size if symbol == "*" else 0)
        elif symbol == "**" and str(node.args[1]).isdecimal():
            size = max(parts[0], 2) ** min(int(str(node.args[1])), 20)
        sizes[id(node)] = min(size, 1e12)
    return sizes[id(root)]


def _sides(formula: str, text: _Text, columns: Sequence[str]) -> tuple[Any, Any]:
    from formulaic import Formula
    from formulaic.parser import DefaultFormulaParser

    context = {"__formulaic_variables_available__": [text.stand_in(name) for name in columns]}
    if re.search(r"[*:]", text.plain):
        tree = DefaultFormulaParser().get_ast(text.plain, context=context)
        if _expansion(tree, len(columns)) > _MOST_EXPANSION:
            raise FormulaError(
                f"The formula {formula!r} expands to too many terms. Use lower powers or fewer "
                "products."
            )
    parsed = Formula(text.plain, _context=context)
    sides = getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)
    if any(side is None or isinstance(side, tuple) for side in sides):
        raise FormulaError(f"The formula {formula!r} must have the form 'y ~ a + b'.")
    return sides


def _atom(factor: Any, text: _Text) -> Atom:
    if factor.eval_method.value == "lookup":
        return column_atom(text.column_name(factor.expr))
    shown = text.shown(factor.expr)
    node = read_expression(factor.expr, shown, text.column_name)
    if not node.columns():
        raise FormulaError(f"{shown} uses no column. To scale a column, write I(2 * x).")
    return Atom(node, shown)


def _parse(formula: str, text: _Text, columns: Sequence[str]) -> Parsed:
    left, right = _sides(formula, text, columns)
    targets = tuple(_atom(term.factors[0], text) for term in left)
    for term, target in zip(left, targets, strict=True):
        if len(term.factors) > 1 or target.node.operation in ("C", "poly", "powers", "offset"):
            raise FormulaError(
                f"{text.shown(str(term))} cannot be a target, which is one column of numbers."
            )
    used = {name for target in targets for name in target.node.columns()}
    if used & set(columns):
        return _parse(formula, text, [name for name in columns if name not in used])
    terms = [term for term in right if [factor.expr for factor in term.factors] != ["1"]]
    atoms = tuple(tuple(_atom(factor, text) for factor in term.factors) for term in terms)
    return Parsed(targets, atoms, len(terms) < len(right))


def parser_faults() -> tuple[type[Exception], ...]:
    """List what formulaic raises. It lets some malformed input through to code that then fails."""
    from formulaic.errors import FormulaicError

    builtin = SyntaxError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError
    return FormulaicError, *builtin, RuntimeError, StopIteration


@functools.lru_cache(maxsize=256)
def _parse_once(formula: str, columns: tuple[str, ...]) -> Parsed:
    if _PLAIN_SUM.fullmatch(formula):  # which spares importing formulaic, and pandas with it
        target, *names = map(column_atom, re.findall(r"\w+", formula))
        return Parsed((target,), tuple((atom,) for atom in dict.fromkeys(names)), True)
    text = _Text(formula)
    try:
        return _parse(formula, text, columns)
    except FormulaError:
        raise
    except parser_faults() as error:
        cause, _, place = text.shown(re.sub(r"\x1b\[[0-9;]*m", "", str(error))).partition("\n\n")
        place = place.replace("⧛", ">>").replace("⧚", "<<")
        where = f" See {place}" if place and len(place) < 400 else ""
        cause = cause.replace("(<unknown>, line 1)", "inside a function's brackets.")
        raise FormulaError(f"Cannot read the formula {formula[:400]!r}: {cause}{where}") from None


def parse(formula: str, columns: Sequence[str]) -> Parsed:
    """Parse `targets ~ terms`. A dot stands for those of `columns` that no target uses."""
    has_dot = "." in formula and re.search(r"(?<![\w`])\.(?![\w`])", formula)
    return _parse_once(formula, tuple(columns) if has_dot else ())
