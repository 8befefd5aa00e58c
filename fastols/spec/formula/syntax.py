"""The expressions inside a formula, as trees over a fixed list of functions.

Python's parser reads the text. Nothing is ever compiled or run.
"""

import ast
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fastols.errors import FormulaError, listing, suggestion

ELEMENTWISE = ("log", "log1p", "log2", "log10", "sqrt", "exp", "abs", "sin", "cos")
FUNCTIONS = ("I", *ELEMENTWISE, "center", "scale", "poly", "offset", "C")
MOST_DEGREE = 30

_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "power",
    ast.USub: "negative",
    ast.UAdd: "positive",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.BitAnd: "logical_and",
    ast.BitOr: "logical_or",
}
TESTS = (
    "less",
    "less_equal",
    "greater",
    "greater_equal",
    "equal",
    "not_equal",
    "logical_and",
    "logical_or",
)
OPERATIONS = {*_OPERATORS.values(), *FUNCTIONS, "column", "constant", "is", "powers"}
_SUM_CODINGS = ("Sum", "contr.sum")
_DUMMY_CODINGS = ("Treatment", "contr.treatment")


class Coding(NamedTuple):
    """What `C()` says about a factor."""

    is_sum: bool = False
    baseline: Any = None
    levels: tuple[Any, ...] | None = None


class Node(NamedTuple):
    """An operation: `column`, `constant`, `is`, `pick`, a function, or a NumPy operator."""

    operation: str
    value: Any = None  # a column's name, a constant, a polynomial's degree, or a Coding
    operands: tuple["Node", ...] = ()

    @property
    def coding(self) -> Coding:
        """How the node is coded, if it is a factor."""
        return self.value if self.operation == "C" else Coding()

    def walk(self) -> Iterator["Node"]:
        """Give this node and every node below it."""
        yield self
        for operand in self.operands:
            yield from operand.walk()

    def columns(self) -> list[str]:
        """List the data's columns that this node reads."""
        if self.operation == "column":
            return [self.value]
        return [node.value for node in self.walk() if node.operation == "column"]


def _dotted(tree: ast.expr) -> str | None:
    if isinstance(tree, ast.Attribute) and (owner := _dotted(tree.value)):
        return f"{owner}.{tree.attr}"
    return tree.id if isinstance(tree, ast.Name) else None


class _Reader:
    def __init__(self, shown: str, column_name: Callable[[str], str]) -> None:
        self._shown, self._column_name = shown, column_name

    def _fault(self, cause: str) -> FormulaError:
        return FormulaError(f"In {self._shown}: {cause}")

    def _literal(self, tree: ast.expr) -> Any:
        try:
            return ast.literal_eval(tree)
        except (ValueError, TypeError) as error:
            raise self._fault(f"{ast.unparse(tree)} must be a constant.") from error

    def _arguments(self, call: ast.Call, *names: str) -> dict[str, ast.expr]:
        given = dict(zip(names, call.args, strict=False))
        given.update((str(keyword.arg), keyword.value) for keyword in call.keywords)
        if len(given) < len(call.args) + len(call.keywords) or not set(given) <= set(names):
            raise self._fault(
                f"{_dotted(call.func)}() takes only {listing(names) or 'no arguments'}."
            )
        if "x" in names and "x" not in given:
            raise self._fault(f"{_dotted(call.func)}() needs a column.")
        return given

    def _coding(self, given: dict[str, ast.expr]) -> Coding:
        levels = self._literal(given["levels"]) if "levels" in given else None
        if levels is not None and not (
            isinstance(levels, list | tuple)
            and {type(level) for level in levels} in ({str}, {int}, {float}, {int, float}, {bool})
            and len(set(levels)) == len(levels)
        ):
            raise self._fault("levels must be a list of distinct values of one type.")
        coding = Coding(levels=None if levels is None else tuple(levels))
        contrast = given.get("contrasts", ast.Name("Treatment"))
        call = contrast if isinstance(contrast, ast.Call) else ast.Call(contrast, [], [])
        if _dotted(call.func) in _SUM_CODINGS:
            self._arguments(call)
            return coding._replace(is_sum=True)
        if _dotted(call.func) not in _DUMMY_CODINGS:
            raise self._fault("the coding must be Sum, Treatment, or Treatment('the baseline').")
        chosen = self._arguments(call, "base" if _dotted(call.func) != "Treatment" else "reference")
        baseline = self._literal(*chosen.values()) if chosen else None
        if not isinstance(baseline, str | int | float | None):
            raise self._fault("the baseline must be one level.")
        return coding._replace(baseline=baseline)

    def _call(self, call: ast.Call, is_whole: bool) -> Node:
        name = (
            (_dotted(call.func) or ast.unparse(call.func))
            .removeprefix("np.")
            .removeprefix("numpy.")
        )
        if name not in FUNCTIONS:
            raise self._fault(
                f"there is no function {name!r}. {suggestion(name, FUNCTIONS, most=20)}"
            )
        if name in ("poly", "offset", "C") and not is_whole:
            raise self._fault(f"{name}() cannot stand inside another expression.")
        options = {"poly": ("degree", "raw"), "C": ("contrasts", "levels")}.get(name, ())
        given = self._arguments(call, "x", *options)
        operands = (self.read(given["x"]),)
        if name == "poly":
            degree = self._literal(given["degree"]) if "degree" in given else 1
            if type(degree) is not int or not 1 <= degree <= MOST_DEGREE:
                raise self._fault(f"the degree must be a whole number from 1 to {MOST_DEGREE}.")
            return Node(
                "powers" if "raw" in given and self._literal(given["raw"]) else name,
                degree,
                operands,
            )
        return Node(
            "positive" if name == "I" else name,
            self._coding(given) if name == "C" else None,
            operands,
        )

    def _comparison(self, tree: ast.Compare) -> Node:
        sides, operation = [tree.left, *tree.comparators], _OPERATORS[type(tree.ops[0])]
        for text, other in (sides, sides[::-1]):
            if isinstance(text, ast.Constant) and isinstance(text.value, str):
                if operation not in ("equal", "not_equal") or _dotted(other) is None:
                    raise self._fault("text can only be compared with a column, by == or !=.")
                matches = Node("is", text.value, (self.read(other),))
                return Node(operation, None, (matches, Node("constant", 1.0)))
        return Node(operation, None, tuple(map(self.read, sides)))

    def read(self, tree: ast.expr, is_whole: bool = False) -> Node:
        """Turn Python's tree into ours."""
        if (name := _dotted(tree)) is not None:
            return Node("column", self._column_name(name))
        if isinstance(tree, ast.Constant) and isinstance(tree.value, int | float):
            return Node("constant", float(min(tree.value, 1e308)))
        if isinstance(tree, ast.Call):
            return self._call(tree, is_whole)
        if isinstance(tree, ast.BinOp) and type(tree.op) in _OPERATORS:
            return Node(
                _OPERATORS[type(tree.op)], None, (self.read(tree.left), self.read(tree.right))
            )
        if isinstance(tree, ast.UnaryOp) and type(tree.op) in _OPERATORS:
            return Node(_OPERATORS[type(tree.op)], None, (self.read(tree.operand),))
        if isinstance(tree, ast.Compare) and len(tree.ops) == 1 and type(tree.ops[0]) in _OPERATORS:
            return self._comparison(tree)
        raise self._fault(
            f"{ast.unparse(tree)} is not allowed. Use columns, numbers, arithmetic, comparisons, "
            f"and the functions {', '.join(FUNCTIONS)}."
        )


def read_expression(text: str, shown: str, column_name: Callable[[str], str]) -> Node:
    """Read one factor of a formula. `shown` names it in errors."""
    return _Reader(shown, column_name).read(
        ast.parse(text.strip(), mode="eval").body, is_whole=True
    )
