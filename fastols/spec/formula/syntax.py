"""The expressions inside a formula, as trees over a fixed list of functions."""

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastols.data.sources.panel import shifted_name
from fastols.spec.formula.splines import Spline

ELEMENTWISE = ("log", "log1p", "log2", "log10", "sqrt", "exp", "abs", "sin", "cos", "arcsinh")
SHIFTS = ("lag", "lead", "diff")
CALENDAR = ("month", "quarter", "weekday", "hour")
TRANSFORMS = ("center", "scale", "poly")  # these learn the moments of their operand
SPLINES = ("bs", "cr")
ORDERED = (*SPLINES, "winsor", "rank")  # and these learn from its values in order
FUNCTIONS = ("I", *ELEMENTWISE, *TRANSFORMS, *ORDERED, *SHIFTS, *CALENDAR, "fourier", "offset", "C")
MOST_DEGREE = 30
MOST_COLUMNS = 1000  # the knots of a spline, or the order of Fourier terms

OPERATORS = {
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
OPERATIONS = {*OPERATORS.values(), *FUNCTIONS, "column", "constant", "pooled", "powers"}
OPERATIONS -= {*SHIFTS}  # these leave no node of their own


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
    value: Any = None  # a column's name, a constant, or a function's settings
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

    @property
    def suffixes(self) -> list[str] | None:
        """What tells the node's columns apart, as in formulaic, if it can have several."""
        operation, value = self.operation, self.value
        if operation == "fourier":
            return [f"{wave}{k + 1}" for k in range(value[1]) for wave in ("sin", "cos")]
        if operation == "bs":
            numbers = range(1 - value.spans_constant, value.n_knots + value.degree + 1)
        elif operation == "cr":
            numbers = range(1, value.n_knots + 3 - value.is_centred)
        elif operation in ("poly", "powers"):  # raw powers count from 0
            numbers = range(operation == "poly", value + (operation == "poly"))
        else:
            return None
        return list(map(str, numbers))

    @property
    def is_one_number(self) -> bool:
        """Whether the node is one column of numbers, as a target must be."""
        return self.operation not in ("C", "offset") and self.suffixes is None

    @property
    def spans_constant(self) -> bool:
        """Whether its columns add up to 1 and, like a factor's, lose one beside an intercept."""
        return self.operation == "bs" and self.value.spans_constant

    @property
    def learns(self) -> bool:
        """Whether the node's values depend on all the rows."""
        if self.operation in SPLINES:
            return not self.value.is_fixed
        return self.operation in TRANSFORMS or self.operation in ORDERED

    @property
    def unshifted(self) -> "Node":
        """A transform as it was learnt, apart from any lag at which it is applied."""
        return self._replace(operands=self.operands[:1])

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
        if self.learns:
            operands = dict.fromkeys([self.operands[0], self.operands[-1].shifted(ahead)])
            return self._replace(operands=tuple(operands))
        return self._replace(operands=tuple(operand.shifted(ahead) for operand in self.operands))


def restored_node(tree: list[Any]) -> Node:
    """Give the node that JSON turned into lists. The file that held them is not trusted."""
    operation, value, operands = tree
    if operation == "C":
        value = Coding(value[0], value[1], None if value[2] is None else tuple(value[2]))
    elif operation in SPLINES:
        value = Spline(value[0], None if value[1] is None else tuple(value[1]), *value[2:])
    elif operation == "fourier":
        value = tuple(value)
    degree = value if operation in ("poly", "powers") else getattr(value, "degree", 0)
    count = value[1] if operation == "fourier" else getattr(value, "n_knots", 0)
    # Operations name NumPy functions, so a file must not be free to choose them.
    if operation not in OPERATIONS or degree > MOST_DEGREE or count > MOST_COLUMNS:
        raise ValueError(f"{operation!r} is not an operation that formulas have")
    return Node(operation, value, tuple(map(restored_node, operands)))
