"""Computes a formula's expressions on one chunk of rows, in float64 with NaN for null."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.columns.numbers import as_floats
from fastols.data.columns.rows import Rows, decoded, one_array, type_of
from fastols.data.columns.text import TextOptions, is_text
from fastols.spec.formula.levels import Levels
from fastols.spec.formula.moments import Moments, orthogonal_columns
from fastols.spec.formula.syntax import TESTS, Node


@dataclass
class Learnt:
    """What the first pass found. Predictions use it unchanged."""

    text: TextOptions
    moments: dict[Node, Moments] = field(default_factory=dict)  # of a transform's operand
    levels: dict[Node, Levels] = field(default_factory=dict)  # of each atom that is a factor


def keeping_infinities(operation: Callable[..., Any], *operands: Any) -> Any:
    """Apply an operation. Where an infinity would become NaN, which reads as null, it stays one."""
    faults: list[Any] = []
    with np.errstate(all="ignore", invalid="call", call=lambda *fault: faults.append(fault)):
        result = operation(*operands)
    if not faults:
        return result
    is_infinite = is_null = np.False_
    for operand in operands:
        is_infinite, is_null = is_infinite | np.isinf(operand), is_null | np.isnan(operand)
    return np.where(np.isnan(result) & is_infinite & ~is_null, np.inf, result)


class Evaluator:
    """Evaluates nodes on some rows, each once."""

    def __init__(self, rows: Rows, learnt: Learnt, known: dict[Node, Any] | None = None) -> None:
        self._rows, self._learnt, self._values = rows, learnt, dict(known or {})

    def numbers(self, node: Node) -> Any:
        """Give a value for each row; for a polynomial, a row of values for each degree."""
        if node not in self._values:
            self._values[node] = self._compute(node)
        return self._values[node]

    def categories(self, node: Node) -> pa.Array:
        """Give the values that a factor's levels come from."""
        node = node.operands[0] if node.operation == "C" else node
        if node.operation == "column":
            return self._learnt.text.without_marks(one_array(self._rows.columns[node.value]))
        values = pa.array(self.numbers(node), from_pandas=True)
        if node.operation in TESTS:
            return values.cast(pa.bool_())
        return (
            values.cast(pa.int64(), safe=False)
            if all(map(self._keeps_integers, node.walk()))
            else values
        )

    def _keeps_integers(self, node: Node) -> bool:
        if node.operation == "column":
            return bool(pa.types.is_integer(type_of(self._rows.columns[node.value])))
        if node.operation in ("floor_divide", "remainder"):
            return bool(node.operands[1].operation == "constant" and node.operands[1].value)
        return (
            bool(node.value.is_integer())
            if node.operation == "constant"
            else node.operation in ("add", "subtract")
        )

    def _transform(self, node: Node, values: Any) -> Any:
        moments = self._learnt.moments[node.operands[0]]
        if not moments.n_values:  # there was no finite value to learn from
            return values if node.value is None else np.tile(values, (node.value, 1))
        if node.operation == "poly":
            return keeping_infinities(lambda x: orthogonal_columns(x, moments, node.value), values)
        centred = values - moments.centres[0]
        if node.operation == "center" or not moments.spreads:
            return centred
        return centred / (moments.spreads[0] * (moments.n_values / (moments.n_values - 1)) ** 0.5)

    def _compute(self, node: Node) -> Any:
        operation = node.operation
        if operation == "constant":
            return np.float64(node.value)
        if operation == "column":
            column = self._rows.columns[node.value]
            is_numeral = is_text(type_of(column))
            return as_floats(
                self._learnt.text.numbers(node.value, one_array(column)) if is_numeral else column
            )
        if operation == "is":
            return as_floats(pc.equal(decoded(self.categories(node.operands[0])), node.value))
        if operation == "pick":  # one column of a matrix
            matrix = self._rows.columns[node.operands[0].value]
            is_table = isinstance(matrix, pa.Table)
            return as_floats(matrix.column(node.value) if is_table else matrix[:, node.value])
        operands = [self.numbers(operand) for operand in node.operands]
        if operation in ("offset", "positive"):
            return operands[0]
        if operation in ("center", "scale", "poly"):
            return self._transform(node, operands[0])
        if operation == "powers":
            return np.array(
                [keeping_infinities(np.power, operands[0], k + 1) for k in range(node.value)]
            )
        if operation == "power" and node.operands[1] == Node("constant", 2.0):
            return keeping_infinities(np.square, operands[0])
        result = keeping_infinities(getattr(np, operation), *operands)
        if operation in TESTS or operation == "power":  # these can make a number of NaN
            return np.where(np.isnan(operands[0]) | np.isnan(operands[1]), np.nan, result)
        return result
