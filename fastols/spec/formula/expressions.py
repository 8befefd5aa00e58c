"""Reads the expressions inside a formula.

Python's parser reads the text. Nothing is ever compiled or run.
"""

import ast
import itertools
import math
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from fastols.errors import FormulaError, listing, suggestion
from fastols.spec.formula.splines import EXTRAPOLATIONS, Spline
from fastols.spec.formula.syntax import (
    CALENDAR,
    ELEMENTWISE,
    FUNCTIONS,
    MOST_COLUMNS,
    MOST_DEGREE,
    OPERATORS,
    ORDERED,
    SHIFTS,
    SPLINES,
    TRANSFORMS,
    Coding,
    Node,
)

_MOST_PERIODS = 10**9
_MOST_NODES = 10_000  # each diff doubles the expression inside it
_BOUNDS = ("lower_bound", "upper_bound")
_OPTIONS = {
    "poly": ("degree", "raw"),
    "C": ("contrasts", "levels"),
    "bs": ("df", "knots", "degree", "include_intercept", *_BOUNDS, "extrapolation"),
    "cr": ("df", "knots", *_BOUNDS, "constraints", "extrapolation"),
    "fourier": ("period", "order"),
    "winsor": ("share",),
    "rank": ("pct",),
}
_WINSOR_SHARE = 0.01
_SYNONYMS = {
    "ln": "log",
    "factor": "C",
    "as.factor": "C",
    "standardize": "scale",
    "shift": "lag",
    "L": "lag",
    "D": "diff",
    "asinh": "arcsinh",
    "ns": "cr",
    "winsorize": "winsor",
    "dayofweek": "weekday",
}
_SUM_CODINGS = ("Sum", "contr.sum")
_DUMMY_CODINGS = ("Treatment", "contr.treatment")


def _dotted(tree: ast.expr) -> str | None:
    if isinstance(tree, ast.Attribute) and (owner := _dotted(tree.value)):
        return f"{owner}.{tree.attr}"
    return tree.id if isinstance(tree, ast.Name) else None


def constant_value(node: Node) -> float:
    """Work out arithmetic on numbers. Anything else gives NaN."""
    if node.operation == "constant" and not isinstance(node.value, str):
        return float(node.value)
    if node.operation not in OPERATORS.values():
        return math.nan
    with np.errstate(all="ignore"):
        return float(getattr(np, node.operation)(*map(constant_value, node.operands)))


def _joined(operation: str, nodes: list[Node]) -> Node:
    if len(nodes) == 1:
        return nodes[0]
    half = len(nodes) // 2
    return Node(
        operation, None, (_joined(operation, nodes[:half]), _joined(operation, nodes[half:]))
    )


class _Reader:
    def __init__(
        self, shown: str, column_name: Callable[[str], str], columns: Container[str]
    ) -> None:
        self._shown, self._column_name, self._columns = shown, column_name, columns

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

    def _whole(self, given: dict[str, ast.expr], name: str, default: Any, allowed: range) -> int:
        value = self._literal(given[name]) if name in given else default
        if type(value) is not int or value not in allowed:
            raise self._fault(
                f"the {name} must be a whole number from {allowed[0]} to {allowed[-1]:,}."
            )
        return value

    def _number(self, name: str, tree: ast.expr) -> float:
        """Read a finite number, which may be arithmetic such as 365.25 / 7."""
        if math.isfinite(number := constant_value(self.read(tree))):
            return number
        raise self._fault(f"{name} must be a number, not {ast.unparse(tree)}.")

    def _spline(self, name: str, given: dict[str, ast.expr]) -> Spline:
        given = {key: tree for key, tree in given.items() if ast.unparse(tree) != "None"}
        lower, upper = (self._number(key, given[key]) if key in given else None for key in _BOUNDS)
        beyond = "na" if name == "bs" else "extend"
        beyond = self._literal(given["extrapolation"]) if "extrapolation" in given else beyond
        if beyond not in EXTRAPOLATIONS:
            raise self._fault(f"extrapolation must be one of {listing(EXTRAPOLATIONS)}.")
        is_centred = "constraints" in given
        if is_centred and self._literal(given["constraints"]) != "center":
            raise self._fault("constraints can only be 'center'.")
        degree = self._whole(given, "degree", 3, range(MOST_DEGREE + 1))
        spans_constant, knots = self._flag(given, "include_intercept"), None
        fewest = degree + spans_constant if name == "bs" else 2 - is_centred
        if len(chosen := given.keys() & {"df", "knots"}) == 2 or not (chosen or name == "bs"):
            raise self._fault(f"{name}() takes either df or knots.")
        if "knots" in given:
            if not isinstance(listed := given["knots"], ast.List | ast.Tuple):
                raise self._fault("knots must be a list of numbers.")
            knots = tuple(sorted(self._number("a knot", knot) for knot in listed.elts))
            knots = knots if name == "bs" else tuple(dict.fromkeys(knots))
        df = fewest + len(knots or ())
        df = self._whole(given, "df", df, range(max(fewest, 1), MOST_COLUMNS + 1))
        edges = [edge for edge in (lower, *sorted(set(knots or ())), upper) if edge is not None]
        if not all(first < second for first, second in itertools.pairwise(edges)):
            raise self._fault("the knots must lie between lower_bound and a higher upper_bound.")
        return Spline(df - fewest, knots, lower, upper, beyond, degree, spans_constant, is_centred)

    def _settings(self, name: str, given: dict[str, ast.expr]) -> Any:
        """Read what follows a function's first argument."""
        if name in SPLINES:
            return self._spline(name, given)
        if name == "poly":
            return self._whole(given, "degree", 1, range(1, MOST_DEGREE + 1))
        if name == "fourier":
            if "period" not in given or not (period := self._number("period", given["period"])) > 0:
                raise self._fault("fourier() needs a period above 0, in days for a date or a time.")
            return period, self._whole(given, "order", 1, range(1, MOST_COLUMNS + 1))
        if name == "winsor":
            share = self._number("share", given["share"]) if "share" in given else _WINSOR_SHARE
            if not 0 <= share < 0.5:
                raise self._fault("the share in each tail must be from 0 to below 0.5, as 0.01.")
            return share
        if name == "rank":
            return self._flag(given, "pct")
        return self._coding(given) if name == "C" else None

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
        if name in ("poly", *SPLINES, "fourier", "offset", "C") and not is_whole:
            raise self._fault(f"{name}() cannot stand inside another expression.")
        may_pool = name in TRANSFORMS or name in ORDERED
        given = self._arguments(call, "x", *_OPTIONS.get(name, ()), *["pooled"] * may_pool)
        operation = "positive" if name == "I" else "powers" if self._flag(given, "raw") else name
        node = Node(operation, self._settings(name, given), (self.read(given["x"]),))
        if operation != "positive" and name not in ELEMENTWISE and not node.columns():
            raise self._fault(f"{name}() uses no column.")
        if self._flag(given, "pooled") and node.learns:
            return node._replace(operands=(Node("pooled", None, node.operands),))
        if name in CALENDAR and node.operands[0].operation != "column":
            raise self._fault(f"{name}() takes a column of dates or timestamps.")
        return Node("C", Coding(), (node,)) if name in CALENDAR and is_whole else node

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
        if type(sign) not in OPERATORS:
            raise self._fault("compare by ==, !=, <, <=, >, >=, or `in` with a list.")
        sides = self._side(left), self._side(right)
        for side, other in (sides, sides[::-1]):
            is_text = side.operation == "constant" and isinstance(side.value, str)
            if is_text and other.operation != "column":
                raise self._fault("text can only be compared with a column.")
        return Node(OPERATORS[type(sign)], None, sides)

    def read(self, tree: ast.expr, is_whole: bool = False) -> Node:
        """Turn Python's tree into ours."""
        if (name := _dotted(tree)) is not None:
            name = self._column_name(name)
            is_pi = name in ("pi", "np.pi", "numpy.pi") and name not in self._columns
            return Node("constant", math.pi) if is_pi else Node("column", name)
        if isinstance(tree, ast.Constant) and isinstance(tree.value, int | float):
            return Node("constant", float(min(tree.value, 1e308)))
        if isinstance(tree, ast.Call):
            return self._call(tree, is_whole)
        if isinstance(tree, ast.BinOp) and type(tree.op) in OPERATORS:
            return Node(
                OPERATORS[type(tree.op)], None, (self.read(tree.left), self.read(tree.right))
            )
        if isinstance(tree, ast.UnaryOp) and type(tree.op) in OPERATORS:
            return Node(OPERATORS[type(tree.op)], None, (self.read(tree.operand),))
        if isinstance(tree, ast.Compare):
            sides = [tree.left, *tree.comparators]
            return _joined("logical_and", list(map(self._comparison, sides, tree.ops, sides[1:])))
        raise self._fault(
            f"{ast.unparse(tree)} is not allowed. Use columns, numbers, arithmetic, comparisons, "
            f"and the functions {', '.join(FUNCTIONS)}."
        )


def read_expression(
    text: str, shown: str, column_name: Callable[[str], str], columns: Container[str]
) -> Node:
    """Read one factor of a formula. `shown` names it in errors. Any of `columns` outranks `pi`."""
    return _Reader(shown, column_name, columns).read(
        ast.parse(text.strip(), mode="eval").body, is_whole=True
    )
