"""The expressions inside a formula, as trees over a fixed list of functions.

Python's parser reads the text. Nothing is ever compiled or run.
"""

import ast
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fastols.data.sources.panel import shifted_name
from fastols.errors import FormulaError, listing, suggestion

ELEMENTWISE = ("log", "log1p", "log2", "log10", "sqrt", "exp", "abs", "sin", "cos")
SHIFTS = ("lag", "lead", "diff")
FUNCTIONS = ("I", *ELEMENTWISE, "center", "scale", "poly", *SHIFTS, "offset", "C")
TRANSFORMS = ("center", "scale", "poly")  # these learn from the rows
MOST_DEGREE = 30
_MOST_PERIODS = 10**9
_MOST_NODES = 10_000  # each diff doubles the expression inside it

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
COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
TESTS = (*COMPARISONS, "logical_and", "logical_or")
OPERATIONS = {*_OPERATORS.values(), *FUNCTIONS, "column", "constant", "pooled", "powers"}
OPERATIONS -= {*SHIFTS}  # these leave no node of their own
_SYNONYMS = {"ln": "log", "factor": "C", "as.factor": "C", "standardize": "scale"}
_SYNONYMS |= {"shift": "lag", "l": "lag", "L": "lag", "d": "diff", "D": "diff"}
_SUM_CODINGS = ("Sum", "contr.sum")
_DUMMY_CODINGS = ("Treatment", "contr.treatment")


class Coding(NamedTuple):
    """What `C()` says about a factor."""

    is_sum: bool = False
    baseline: Any = None
    levels: tuple[Any, ...] | None = None


class Node(NamedTuple):
    """An operation: `column`, `constant`, `pick`, `pooled`, a function, or a NumPy operator.

    `pooled` changes no value. It marks a transform's operand as learnt from all groups together.
    A transform learns from its first operand and is applied to its last. They differ under a lag.
    """

    operation: str
    value: Any = None  # a column's name, a constant, a polynomial's degree, or a Coding
    operands: tuple["Node", ...] = ()

    @property
    def coding(self) -> Coding:
        """How the node is coded, if it is a factor."""
        return self.value if self.operation == "C" else Coding()

    @property
    def compares_columns(self) -> bool:
        """Whether the node compares a column, as it is, with a constant or with another."""
        sides = {operand.operation for operand in self.operands}
        return self.operation in COMPARISONS and sides in ({"column"}, {"column", "constant"})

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

    def shifted(self, ahead: int) -> "Node":
        """Give the expression as it is so many periods ahead, by shifting each column in it."""
        if self.operation == "column":
            return self._replace(value=shifted_name(self.value, ahead))
        if self.operation in TRANSFORMS:
            operands = dict.fromkeys([self.operands[0], self.operands[-1].shifted(ahead)])
            return self._replace(operands=tuple(operands))
        return self._replace(operands=tuple(operand.shifted(ahead) for operand in self.operands))


def _dotted(tree: ast.expr) -> str | None:
    if isinstance(tree, ast.Attribute) and (owner := _dotted(tree.value)):
        return f"{owner}.{tree.attr}"
    return tree.id if isinstance(tree, ast.Name) else None


def _joined(operation: str, nodes: list[Node]) -> Node:
    if len(nodes) == 1:
        return nodes[0]
    half = len(nodes) // 2
    return Node(
        operation, None, (_joined(operation, nodes[:half]), _joined(operation, nodes[half:]))
    )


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

    def _flag(self, given: dict[str, ast.expr], name: str) -> bool:
        value = self._literal(given[name]) if name in given else False
        if value not in (True, False):
            raise self._fault(f"{name} must be True or False.")
        return bool(value)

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

    def _shift(self, name: str, call: ast.Call, is_whole: bool) -> Node:
        given, fewest = self._arguments(call, "x", "k"), int(name == "diff")
        k = self._literal(given["k"]) if "k" in given else 1
        if type(k) is not int or not fewest <= k <= _MOST_PERIODS:
            raise self._fault(
                f"k must be a whole number of periods, from {fewest} to {_MOST_PERIODS:,}. lag() "
                "looks back, and lead() looks ahead."
            )
        node = self.read(given["x"], is_whole and name != "diff")
        if next(itertools.islice(node.walk(), _MOST_NODES, None), None):
            raise self._fault("too many differences are nested.")
        moved = node.shifted(k if name == "lead" else -k)
        return Node("subtract", None, (node, moved)) if name == "diff" else moved

    def _call(self, call: ast.Call, is_whole: bool) -> Node:
        name = (
            (_dotted(call.func) or ast.unparse(call.func))
            .removeprefix("np.")
            .removeprefix("numpy.")
        )
        if name not in FUNCTIONS:
            hint = suggestion(name, FUNCTIONS, 20, synonyms=_SYNONYMS)
            raise self._fault(f"there is no function {name!r}. {hint}")
        if name in SHIFTS:
            return self._shift(name, call, is_whole)
        if name in ("poly", "offset", "C") and not is_whole:
            raise self._fault(f"{name}() cannot stand inside another expression.")
        options = {"poly": ("degree", "raw"), "C": ("contrasts", "levels")}.get(name, ())
        given = self._arguments(call, "x", *options, *["pooled"] * (name in TRANSFORMS))
        operands = (self.read(given["x"]),)
        if self._flag(given, "pooled") and not self._flag(given, "raw"):
            operands = (Node("pooled", None, operands),)
        if name == "poly":
            degree = self._literal(given["degree"]) if "degree" in given else 1
            if type(degree) is not int or not 1 <= degree <= MOST_DEGREE:
                raise self._fault(f"the degree must be a whole number from 1 to {MOST_DEGREE}.")
            return Node(
                "powers" if self._flag(given, "raw") else name,
                degree,
                operands,
            )
        return Node(
            "positive" if name == "I" else name,
            self._coding(given) if name == "C" else None,
            operands,
        )

    def _side(self, tree: ast.expr) -> Node:
        """Read one side of a comparison. A constant stays as written, to take its column's type."""
        number = tree.operand if isinstance(tree, ast.UnaryOp) else tree
        if isinstance(number, ast.Constant) and isinstance(number.value, int | float | str):
            value = self._literal(tree)
            return Node(
                "constant", value if isinstance(value, str) else max(min(value, 1e308), -1e308)
            )
        return self.read(tree)

    def _comparison(self, left: ast.expr, sign: ast.cmpop, right: ast.expr) -> Node:
        if (
            isinstance(sign, ast.In | ast.NotIn)
            and isinstance(right, ast.List | ast.Tuple)
            and right.elts
        ):
            is_in = isinstance(sign, ast.In)
            tests = [
                self._comparison(left, ast.Eq() if is_in else ast.NotEq(), item)
                for item in right.elts
            ]
            return _joined("logical_or" if is_in else "logical_and", tests)
        if type(sign) not in _OPERATORS:
            raise self._fault("compare by ==, !=, <, <=, >, >=, or `in` with a list.")
        sides = self._side(left), self._side(right)
        for side, other in (sides, sides[::-1]):
            is_text = side.operation == "constant" and isinstance(side.value, str)
            if is_text and other.operation != "column":
                raise self._fault("text can only be compared with a column.")
        return Node(_OPERATORS[type(sign)], None, sides)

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
        if isinstance(tree, ast.Compare):
            sides = [tree.left, *tree.comparators]
            return _joined("logical_and", list(map(self._comparison, sides, tree.ops, sides[1:])))
        raise self._fault(
            f"{ast.unparse(tree)} is not allowed. Use columns, numbers, arithmetic, comparisons, "
            f"and the functions {', '.join(FUNCTIONS)}."
        )


def read_expression(text: str, shown: str, column_name: Callable[[str], str]) -> Node:
    """Read one factor of a formula. `shown` names it in errors."""
    return _Reader(shown, column_name).read(
        ast.parse(text.strip(), mode="eval").body, is_whole=True
    )
