"""A filter's condition as a small tree, read from text or from tuples."""

import ast
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from fastols.data.columns.comparisons import MIRRORED
from fastols.data.columns.names import StandIns

SIGNS = {
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
_TUPLE_SIGNS = {
    **dict.fromkeys(("=", "=="), "equal"),
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
    "in": "in",
    "not in": "not in",
}


class Field(NamedTuple):
    """A column, on either side of a comparison."""

    name: str


class Condition(NamedTuple):
    """`and`, `or` or `not` of some parts; or a test of a column.

    A test is a comparison with a constant or a `Field`, `in` with a list, `is_null`, or `is_true`.
    """

    operation: str
    name: str = ""
    other: Any = None
    parts: tuple["Condition", ...] = ()

    def tests(self) -> Iterator["Condition"]:
        """Give the tests at the tree's leaves."""
        if self.operation not in ("and", "or", "not"):
            yield self
        for part in self.parts:
            yield from part.tests()

    @property
    def names(self) -> list[str]:
        """The columns that a test reads."""
        return [self.name, self.other.name] if isinstance(self.other, Field) else [self.name]


def _negated(condition: Condition) -> Condition:
    return Condition("not", parts=(condition,))


def _test(name: str, operation: str, other: Any) -> Condition:
    if operation == "not in":
        return _negated(_test(name, "in", other))
    if operation == "in":
        if isinstance(other, str | bytes | Field) or not hasattr(other, "__iter__"):
            raise ValueError("`in` takes a list of values")
        constants = [value for value in other if value is not None]
        if not all(isinstance(value, Hashable) for value in constants):
            raise ValueError("`in` takes a list of single values")
        among = Condition("in", name, constants)
        has_null = len(constants) < len(other)
        return Condition("or", parts=(among, Condition("is_null", name))) if has_null else among
    if other is not None:
        return Condition(operation, name, other)
    if operation not in ("equal", "not_equal"):
        raise ValueError("None has no order")
    is_null = Condition("is_null", name)
    return is_null if operation == "equal" else _negated(is_null)


class _Reader:
    """Reads a condition with Python's parser. Nothing is compiled or run."""

    def __init__(self, names: StandIns) -> None:
        self._names = names

    def _side(self, tree: ast.expr) -> Any:
        if isinstance(tree, ast.Name | ast.Attribute):
            return Field(self._names.column_name(ast.unparse(tree)))
        try:
            return ast.literal_eval(tree)
        except ValueError:
            shown = self._names.restored(ast.unparse(tree))
            raise ValueError(f"{shown} is neither a column nor a constant") from None

    def _comparison(self, left: ast.expr, sign: ast.cmpop, right: ast.expr) -> Condition:
        first, second = self._side(left), self._side(right)
        others = {ast.Is: "equal", ast.IsNot: "not_equal", ast.In: "in", ast.NotIn: "not in"}
        operation = (SIGNS | others)[type(sign)]
        if isinstance(first, Field):
            return _test(first.name, operation, second)
        if isinstance(second, Field) and operation in MIRRORED:
            return _test(second.name, MIRRORED[operation], first)
        raise ValueError("a comparison needs a column")

    def read(self, tree: ast.expr) -> Condition:
        """Turn Python's tree into ours."""
        if isinstance(tree, ast.BoolOp):
            operation = "and" if isinstance(tree.op, ast.And) else "or"
            return Condition(operation, parts=tuple(map(self.read, tree.values)))
        if isinstance(tree, ast.UnaryOp) and isinstance(tree.op, ast.Not):
            return _negated(self.read(tree.operand))
        if isinstance(tree, ast.Compare):
            sides = [tree.left, *tree.comparators]
            return Condition("and", parts=tuple(map(self._comparison, sides, tree.ops, sides[1:])))
        if isinstance(side := self._side(tree), Field):
            return Condition("is_true", side.name)
        if isinstance(side, bool):
            return Condition("and" if side else "or")  # of no parts
        raise ValueError(f"{side!r} is no condition")


def from_text(text: str) -> Condition:
    """Read a condition such as `year >= 2020 and region in ['N', 'S']`."""
    names = StandIns(text)
    return _Reader(names).read(ast.parse(names.plain.strip(), mode="eval").body)


def from_tuples(tuples: Any) -> Condition:
    """Read a list of (column, sign, value) that must all hold, or a list of such lists."""
    if not isinstance(tuples, list | tuple) or not tuples or not all(tuples):
        raise ValueError("it is not text, an expression or a list of tuples")
    alternatives = [tuples] if isinstance(tuples[0][0], str) else tuples
    parts = (
        tuple(_test(name, _TUPLE_SIGNS[sign], value) for name, sign, value in tests)
        for tests in alternatives
    )
    return Condition("or", parts=tuple(Condition("and", parts=tests) for tests in parts))
