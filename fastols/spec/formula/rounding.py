"""Carries each input's rounding error through a formula, so that it never passes for information.

The rules are those of first-order error analysis: the error of f(x) is |f'(x)| times that of x.
Where the derivative depends on the data, it is taken at a typical value.
"""

import functools
import math
from collections.abc import Callable, Iterable

import numpy as np

from fastols.data.columns.kinds import NUMBER
from fastols.spec.formula.learnt import Learnt, Rounding
from fastols.spec.formula.syntax import CALENDAR, SPLINES, TESTS, TRANSFORMS, Node

ROUNDOFF = 2.0**-51  # of a float64 that a few operations gave
_MOST_SHARED = 1e-5  # the most rounding that one odd group can lend to the others


class ErrorModel:
    """The rounding of a formula's expressions. `measure` finds a size that was not yet learnt."""

    def __init__(self, learnt: Learnt, measure: Callable[[Node], float] | None = None) -> None:
        self._learnt, self._measure = learnt, measure

    def _size(self, node: Node) -> float:
        if node.operation == "constant":
            return abs(float(node.value))
        if node in self._learnt.levels or node.operation in TESTS:
            return 1.0
        if self._measure and node not in self._learnt.sizes:
            self._learnt.sizes[node] = self._measure(node)
        return self._learnt.sizes.get(node, 1.0)

    def _times(self, error: float, node: Node, power: float = 1) -> float:
        """Multiply an error by a power of a node's size. An error of 0 needs no size."""
        if not error or not (size := self._size(node)):
            return 0.0
        return error * math.exp(min(power * math.log(size), 700))

    def _sum(self, nodes: tuple[Node, ...], errors: list[Rounding]) -> Rounding:
        """The larger operand is at most the result plus the smaller, whose error may not cancel."""
        relative, absolute = (sum(parts) for parts in zip(*errors, strict=True))
        constants = [node for node in nodes if node.operation == "constant"]
        if relative:
            absolute += relative * min(map(self._size, constants or nodes))
        return Rounding(max(error.relative for error in errors), absolute)

    def _transform(self, node: Node, error: Rounding) -> Rounding:
        operand = node.operands[0]
        moments = self._learnt.moments[operand]
        noises, spreads = error.at(moments.centres[0]), moments.spreads[0]
        shares = noises[spreads > 0] / spreads[spreads > 0] * (node.value or 1)
        if not len(shares):
            return Rounding(error.relative)
        if self._learnt.is_by_group(operand):  # a group's column is about as large as its spread
            worst = min(shares.max(), max(np.median(shares), _MOST_SHARED))
            return Rounding(error.relative + float(worst))
        unit = {"center": spreads[0], "scale": 1, "poly": moments.n_values[0] ** -0.5}
        return Rounding(error.relative, float(shares[0] * unit[node.operation]))

    def _spline(self, node: Node, error: Rounding) -> Rounding:
        """A column rises by about 1 from one knot to the next."""
        spline, kept = node.value, self._learnt.quantiles.get(node.unshifted)
        if kept is not None and not len(kept.values):
            return Rounding()
        knots = spline.fixed_knots() if kept is None else kept.table
        lower, upper = knots[:, 0], knots[:, spline.n_knots + 1]
        shares = error.at(np.maximum(abs(lower), abs(upper))) / (upper - lower) + ROUNDOFF
        worst = min(shares.max(), max(np.median(shares), _MOST_SHARED))
        return Rounding(0, float(worst) * (spline.n_knots + 1))

    def _carried(self, node: Node, errors: list[Rounding]) -> Rounding:
        operation, first, last = node.operation, node.operands[0], node.operands[-1]
        (relative, absolute), other = errors[0], errors[-1]
        if operation in TRANSFORMS:
            return self._transform(node, errors[0])
        if operation in SPLINES:
            return self._spline(node, errors[0])
        if operation == "fourier":
            period, order = node.value
            is_dated = self._learnt.kinds.get(first.value, NUMBER).is_dated
            moved = 0.0 if is_dated else self._times(relative, first) + absolute
            return Rounding(0, 2 * math.pi * order * (moved / period + 2 * ROUNDOFF))
        if operation in ("add", "subtract"):
            return self._sum(node.operands, errors)
        if operation == "multiply":
            return self.product(node.operands)
        if operation == "divide":
            relative += other.relative + self._times(other.absolute, last, -1)
            return Rounding(relative, self._times(absolute, last, -1))
        if operation in ("log", "log2", "log10"):
            return Rounding(0, 1.5 * (relative + self._times(absolute, first, -1)))
        if operation == "exp":
            return Rounding(self._times(relative, first) + absolute)
        if operation in ("sin", "cos", "remainder"):
            return Rounding(0, self._times(max(relative, ROUNDOFF), first) + absolute)
        if operation in ("sqrt", "powers") or (
            operation == "power" and last.operation == "constant"
        ):
            power = {"sqrt": 0.5, "powers": node.value}.get(operation) or last.value
            slope = self._times(abs(power) * absolute, first, power - 1)
            return Rounding(max(abs(power), 1) * relative, slope)
        if operation == "power":
            return Rounding(self._times(relative + other.relative, last) + other.absolute)
        return Rounding() if operation == "floor_divide" else errors[0]

    def of(self, node: Node) -> Rounding:
        """Give the rounding of a node's values."""
        if node in self._learnt.levels or node.operation in (*TESTS, *CALENDAR, "C", "rank"):
            return Rounding()
        if node.operation == "constant":
            return Rounding(0.0 if float(node.value).is_integer() else ROUNDOFF)
        if node.operation == "column":
            return Rounding(self._learnt.precisions.get(node.value, ROUNDOFF))
        relative, absolute = self._carried(node, list(map(self.of, node.operands)))
        return Rounding(min(max(relative, ROUNDOFF), 1.0), min(absolute, 1e300))

    def product(self, nodes: Iterable[Node]) -> Rounding:
        """Give the rounding of a product, such as an interaction."""
        errors = [(node, self.of(node)) for node in nodes]
        absolute = sum(
            functools.reduce(
                self._times,
                (other for at, (other, _) in enumerate(errors) if at != place),
                error.absolute,
            )
            for place, (_, error) in enumerate(errors)
        )
        return Rounding(sum(error.relative for _, error in errors), absolute)
