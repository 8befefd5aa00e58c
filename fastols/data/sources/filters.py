"""Row filters: from text or tuples to Arrow expressions, and the source that applies one."""

import ast
import functools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.columns.rows import Rows, plain_type, rows_of
from fastols.data.grouping.windows import Grouping
from fastols.data.sources.base import Source
from fastols.data.sources.views import View
from fastols.errors import ArgumentError

_COMPARISONS = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_QUOTED = re.compile(r"""`([^`]*)`|"[^"]*"|'[^']*'""")
_EXAMPLE = "such as \"year >= 2020 and region in ['N', 'S']\""


class _Reader:
    """Reads a condition with Python's parser. Nothing is compiled or run."""

    def __init__(self, text: str, source: Source) -> None:
        self._source, self._backticked = source, dict[str, str]()
        self.tree = ast.parse(_QUOTED.sub(self._stand_in, text).strip(), mode="eval").body

    def _stand_in(self, match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        self._backticked[name := f"fastols_name_{len(self._backticked)}_"] = match[1]
        return name

    def _name(self, tree: ast.expr) -> str | None:
        if not isinstance(tree, ast.Name):
            return None
        name = self._backticked.get(tree.id, tree.id)
        self._source.check_names([name])
        return name

    def _value(self, tree: ast.expr, other: ast.expr) -> Any:
        """Give a column, or a constant. Text that is compared with times is read as a time."""
        if name := self._name(tree):
            return pc.field(name)
        value, name = ast.literal_eval(tree), self._name(other)
        array = pa.array(value if isinstance(value, list | tuple | set) else [value])
        kind = plain_type(self._source.types(name)[0]) if name else array.type
        if pa.types.is_temporal(kind) and array.type == pa.string():
            zone = getattr(kind, "tz", None)
            array = (
                pc.assume_timezone(array.cast(pa.timestamp(kind.unit)), zone)
                if zone
                else array.cast(kind)
            )
        return array if isinstance(value, list | tuple | set) else pc.scalar(array[0])

    def _comparison(self, left: ast.expr, sign: ast.cmpop, right: ast.expr) -> Any:
        column = self._value(left, right)
        if isinstance(right, ast.Constant) and right.value is None:
            is_null = column.is_null(nan_is_null=True)
            return {ast.Is: is_null, ast.Eq: is_null, ast.IsNot: ~is_null, ast.NotEq: ~is_null}[
                type(sign)
            ]
        if isinstance(sign, ast.In | ast.NotIn):
            is_in = column.isin(self._value(right, left))
            return is_in if isinstance(sign, ast.In) else ~is_in
        return _COMPARISONS[type(sign)](column, self._value(right, left))

    def read(self, tree: ast.expr) -> Any:
        """Turn Python's tree into Arrow's."""
        if isinstance(tree, ast.BoolOp):
            join = operator.and_ if isinstance(tree.op, ast.And) else operator.or_
            return functools.reduce(join, map(self.read, tree.values))
        if isinstance(tree, ast.UnaryOp) and isinstance(tree.op, ast.Not):
            return ~self.read(tree.operand)
        if isinstance(tree, ast.Compare):
            sides = [tree.left, *tree.comparators]
            return functools.reduce(
                operator.and_, map(self._comparison, sides, tree.ops, sides[1:])
            )
        return self._value(tree, tree)


def _expression(condition: Any, source: Source) -> Any:
    if isinstance(condition, str):
        reader = _Reader(condition, source)
        return reader.read(reader.tree)
    from pyarrow.parquet import filters_to_expression

    return filters_to_expression(condition)


class FilteredView(View):
    """The rows that meet a condition. Files and row groups that cannot are never read."""

    def __init__(self, source: Source, condition: Any) -> None:
        try:
            self._condition = _expression(condition, source)
            # Arrow does not list an expression's columns, but spells each out.
            spelt = str(self._condition)
            self._used = [
                name
                for name in source.names
                if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", spelt)
            ]
            source.check_names(self._used)
            schema = pa.schema([(name, source.types(name)[0]) for name in self._used])
            schema.empty_table().filter(self._condition)
        except (
            SyntaxError,
            ValueError,
            TypeError,
            LookupError,
            AttributeError,
            RecursionError,
            OverflowError,
            pa.ArrowException,
        ) as error:
            cause = str(error).partition("\n")[0][:300]
            raise ArgumentError(
                f"Cannot apply the filter {str(condition)[:200]!r}: {cause}. A filter is a "
                f"condition {_EXAMPLE}, or a pyarrow expression."
            ) from error
        super().__init__(source.pruned(self._condition, schema), Grouping())

    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        """Give the rows that pass, numbered as if there were no others."""
        first = 0
        for rows in self._source.read(list(dict.fromkeys([*names, *self._used])), threads):
            columns = {
                name: pa.array(own, from_pandas=True) if isinstance(own, np.ndarray) else own
                for name, own in rows.columns.items()
            }
            table = pa.table(columns).filter(self._condition).select(names)
            if table.num_rows:
                yield rows_of(table, first)
            first += table.num_rows
        if not first:
            yield rows_of(table, 0)
