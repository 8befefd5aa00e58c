"""Computes a formula's expressions on one chunk of rows, in float64 with NaN for null."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.columns import comparisons
from fastols.data.columns.kinds import DATE, NUMBER, SECONDS_PER_DAY, kind_of
from fastols.data.columns.numbers import as_floats
from fastols.data.columns.rows import Column, Rows, one_array, type_of
from fastols.data.columns.text import is_text
from fastols.data.grouping import keys as keying
from fastols.engine.caching import cached
from fastols.spec.formula.learnt import POOLED, Learnt
from fastols.spec.formula.moments import cleared, transformed
from fastols.spec.formula.quantiles import applied, spline_columns
from fastols.spec.formula.seasons import calendar_part, fourier_terms, wall_clock
from fastols.spec.formula.syntax import CALENDAR, ORDERED, TESTS, TRANSFORMS, Node

_CONSTANT_MARGIN = 8  # how far one value may lie from the mean, in bounds of their spread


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

    def __init__(self, rows: Rows, learnt: Learnt) -> None:
        self._rows, self._learnt, self._values = rows, learnt, dict[Node, Any]()

    def numbers(self, node: Node) -> Any:
        """Give a value for each row; for a node with several columns, a row of values for each."""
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
            if node.operation in CALENDAR or all(map(self._keeps_integers, node.walk()))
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

    @cached
    def _groups(self) -> Any:
        """Each row's place among the groups that transforms learnt from, or -1."""
        learnt = self._learnt
        keys = [one_array(self._rows.columns[name]) for name in learnt.key_names]
        places, distinct = keying.rank_by_runs(keys)
        return keying.find(learnt.key_names, distinct, learnt.keys)[places]

    def _ordered(self, node: Node, values: Any) -> Any:
        if not node.learns:
            return spline_columns(node.operation, node.value, values, node.value.fixed_knots(), 0)
        kept = self._learnt.quantiles[node.unshifted]
        if len(kept.bounds) == 1 or not len(values):  # there are no groups, or no rows
            return np.tile(values, (len(node.suffixes), 1)) if node.suffixes else values
        if not self._learnt.is_by_group(node.operands[0]):
            return applied(node, values, kept, 0)
        # A row whose group has no model must not be judged by another group's bounds.
        values = np.where(self._groups < 0, np.nan, values)
        return applied(node, values, kept, np.maximum(self._groups, 0))

    def _season(self, node: Node) -> Any:
        (operand,) = node.operands
        kind = (
            self._learnt.kinds.get(operand.value, NUMBER)
            if operand.operation == "column"
            else NUMBER
        )
        if node.operation == "fourier" and not kind.is_dated:
            return fourier_terms(self.numbers(operand), 0.0, *node.value)
        clock = wall_clock(self._rows.columns[operand.value], kind)
        if node.operation == "fourier":
            return fourier_terms(*clock, *node.value)
        return calendar_part(node.operation, *clock)

    def _transform(self, node: Node, values: Any) -> Any:
        operand = node.operands[0]
        moments, degree = self._learnt.moments[operand], node.value or 1
        if not len(moments.n_values):  # there are no groups, so no row has a model
            return values if node.value is None else np.tile(values, (degree, 1))
        groups = np.maximum(self._groups, 0) if self._learnt.is_by_group(operand) else POOLED
        if not moments.spreads[0].all():  # a constant must give zeros, not its rounding errors
            noises = _CONSTANT_MARGIN * self._learnt.roundings[operand].at(moments.centres[0])
            centres, limits = (
                moments.centres[0][groups],
                (noises * (moments.spreads[0] == 0))[groups],
            )
            with np.errstate(over="ignore"):
                values = np.where(abs(values - centres) <= limits, centres, values)

        def columns(numbers: Any) -> Any:
            found = transformed(numbers, node.operation, degree, moments, groups)
            return found[0] if node.value is None else cleared(np.array(found), moments, groups)

        return keeping_infinities(columns, values)

    def _column(self, name: str) -> Any:
        column = self._rows.columns[name]
        if is_text(type_of(column)):
            return as_floats(self._learnt.text.numbers(name, one_array(column)))
        return as_floats(column) / SECONDS_PER_DAY if self._counts_days(name) else as_floats(column)

    def _counts_days(self, name: str) -> bool:
        """Tell whether a column holds timestamps, where the model was fitted to dates."""
        is_date = self._learnt.kinds.get(name) == DATE
        return is_date and kind_of(type_of(self._rows.columns[name])).name == "time"

    def in_place(self, node: Node) -> Column:
        """Give a node's numbers, as the data's own column if kernels can read that."""
        if node.operation != "column" or self._counts_days(node.value):
            return self.numbers(node)
        column = self._rows.columns[node.value]
        return self.numbers(node) if is_text(type_of(column)) else column

    def _compare(self, node: Node) -> Any:
        """Compare a column by its own type. Give None where it must be taken as numbers."""
        operation, (first, second) = node.operation, node.operands
        if first.operation == "constant":
            operation, first, second = comparisons.MIRRORED[operation], second, first
        array = self.categories(first)
        if second.operation == "column":
            if NUMBER in (self._learnt.kinds.get(side.value) for side in (first, second)) and (
                is_text(array.type) or is_text(self.categories(second).type)
            ):
                return None
            names = first.value, second.value
            return comparisons.compare_columns(names, array, operation, self.categories(second))
        is_plain = kind_of(array.type) == NUMBER and array.type != pa.float64()
        if not is_plain and not isinstance(second.value, str):
            return None
        return comparisons.compare_with_constant(first.value, array, operation, second.value)

    def _compute(self, node: Node) -> Any:
        operation = node.operation
        if operation == "constant":
            return np.float64(node.value)
        if operation == "column":
            return self._column(node.value)
        if node.compares_columns and (results := self._compare(node)) is not None:
            return as_floats(results)
        if operation == "pick":  # one column of a matrix
            matrix = self._rows.columns[node.operands[0].value]
            is_table = isinstance(matrix, pa.Table)
            return as_floats(matrix.column(node.value) if is_table else matrix[:, node.value])
        if operation in TRANSFORMS:
            return self._transform(node, self.numbers(node.operands[-1]))
        if operation in ORDERED:
            return self._ordered(node, self.numbers(node.operands[-1]))
        if operation in CALENDAR or operation == "fourier":
            return self._season(node)
        operands = [self.numbers(operand) for operand in node.operands]
        if operation in ("offset", "positive", "pooled"):
            return operands[0]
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
