"""Restates states for a design that has learnt more: new levels, centres, scales or units.

Each column of either design is written as a polynomial in the data's own values and in the old
design's dummies. The new columns must then be linear combinations of the old ones.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.columns.kinds import DATE, NUMBER, SECONDS_PER_DAY
from fastols.data.columns.values import are_same_clock
from fastols.engine import workers
from fastols.engine.whitening import refactored, shifted_factors
from fastols.errors import ArgumentError, ColumnError
from fastols.fitting.polynomials import Combination, Polynomial, Span
from fastols.spec.formula.coding import Use
from fastols.spec.formula.design import Design
from fastols.spec.formula.learnt import POOLED, Learnt
from fastols.spec.formula.moments import transformed
from fastols.spec.formula.syntax import CALENDAR, MOST_DEGREE, TRANSFORMS, Node
from fastols_kernels.layout import N_COUNTS, N_ROWS, SHIFT, Floats, state_size

_ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
# What rounding may leave of a sum that should be zero, as a share of its terms.
_CANCELLED_COLUMN, _CANCELLED_SHIFT = 1e-11, 2.0**-49
_TASK_CELLS = 2**20


def _has_transform(node: Node) -> bool:
    return any(inner.learns for inner in node.walk())


def _refusal(name: str) -> ArgumentError:
    return ArgumentError(
        f"{name} depends on all the rows, and cannot be restated for more of them from what a fit "
        "keeps. Fit all the rows again, or use fixed numbers, as in I((x - 50) / 10), or a "
        "spline's knots, lower_bound and upper_bound."
    )


def _is_polynomial(node: Node) -> bool:
    """Tell whether an expression is a polynomial in its transforms."""
    if not any(map(_has_transform, node.operands)):
        return node.operation in TRANSFORMS or not node.learns
    last = node.operands[-1]
    if node.operation == "power":
        is_known = last.operation == "constant" and last.value in range(MOST_DEGREE + 1)
    elif node.operation == "divide":
        is_known = not _has_transform(last)
    else:
        is_known = node.operation in (*_ARITHMETIC, "negative", "positive", "powers")
    return is_known and all(map(_is_polynomial, node.operands))


def check_recodable(design: Design) -> None:
    """Refuse the transforms that no change of the predictors could restate."""
    for atom in [*design.target_atoms, *design.offsets, *design.factors]:
        if _has_transform(atom.node):
            raise _refusal(atom.name)
    for atom in design.predictor_atoms:
        if not _is_polynomial(atom.node):
            raise _refusal(atom.name)


def _reads_wall_clock(node: Node) -> bool:
    return node.operation in (*CALENDAR, "fourier") and node.operands[0].operation == "column"


def check_same_zones(design: Design, other: Learnt) -> None:
    """Refuse to join fits that took their seasons from different clocks."""
    for atom in [*design.predictor_atoms, *design.target_atoms]:
        for name in (
            node.operands[0].value for node in atom.node.walk() if _reads_wall_clock(node)
        ):
            ours, theirs = design.learnt.kinds[name], other.kinds[name]
            if not are_same_clock(ours, theirs) or (ours.zone and theirs.zone and ours != theirs):
                raise ColumnError(
                    f"{atom.name} was taken from {ours} in one fit, and from {theirs} in another. "
                    "Convert the column and fit again, or use update."
                )


def unit_ratio(node: Node, old: Learnt, new: Learnt) -> float:
    """Give what turns an expression's values from one design's units of time into another's."""
    inner = node.operands[0] if node.operation in ("pooled", "positive") else node
    if inner.compares_columns or inner in new.levels or _reads_wall_clock(inner):
        return 1.0
    if inner.operation != "column":
        if any(unit_ratio(operand, old, new) != 1 for operand in inner.operands):
            raise ColumnError(
                f"Column {inner.columns()[0]!r} held dates in one fit and timestamps in another, "
                "and the formula computes with it. Convert it, and fit again, or use update."
            )
        return 1.0
    before, after = (learnt.kinds.get(inner.value, NUMBER) for learnt in (old, new))
    if not (before.is_dated and after.is_dated) or before.unit == after.unit:
        return 1.0
    return SECONDS_PER_DAY if before == DATE else 1 / SECONDS_PER_DAY


class _Algebra:
    """Writes either design's columns in the same variables, for the groups of the old one."""

    def __init__(self, old: Learnt, keys: Sequence[pa.Array]) -> None:
        self._old, self._keys, self._numbers = old, keys, dict[Any, int]()
        self._old_groups = old.groups_of(keys)

    def _variable(self, name: Any) -> Polynomial:
        return Polynomial({(self._numbers.setdefault(name, len(self._numbers)),): 1.0})

    def _leaf(self, node: Node, learnt: Learnt) -> Polynomial:
        """Give an expression that learns nothing. Standardised, its powers are well conditioned."""
        ratio = unit_ratio(node, self._old, learnt)
        leaf = node.operands[0] if node.operation == "pooled" else node
        value = self._variable(leaf)
        for operand in (leaf, Node("pooled", None, (leaf,))):
            if moments := self._old.moments.get(operand):
                groups = self._old_groups if self._old.is_by_group(operand) else POOLED
                centres, spreads = moments.centres[0][groups], moments.spreads[0][groups]
                return (value * np.where(spreads > 0, spreads, 1) + centres) * ratio
        return value * ratio

    def _values(self, node: Node, learnt: Learnt, groups: Any) -> list[Polynomial]:
        operation = node.operation
        if operation == "constant":
            return [Polynomial.of(node.value)]
        if not _has_transform(node) and operation != "powers":
            return [self._leaf(node, learnt)]
        first, last = node.operands[0], node.operands[-1]
        (value,) = self._values(first, learnt, groups)
        if operation in TRANSFORMS:
            places = groups if learnt.is_by_group(first) else POOLED
            return transformed(value, operation, node.value or 1, learnt.moments[first], places)
        if operation in ("power", "powers"):
            powers = [Polynomial.of(1.0)]
            for _ in range(node.value or int(last.value)):
                powers.append(powers[-1] * value)
            return powers[1:] if operation == "powers" else powers[-1:]
        if operation == "divide":
            unit_ratio(node._replace(operands=(last,)), self._old, learnt)
            return [value * self._variable(("reciprocal", last))]
        if operation in _ARITHMETIC:
            return [_ARITHMETIC[operation](value, self._values(last, learnt, groups)[0])]
        return [value * (-1.0 if operation == "negative" else 1.0)]

    def _dummies(self, use: Use, learnt: Learnt) -> list[Polynomial]:
        """Give a factor's columns in terms of 1 and the old design's reduced columns."""
        node, name, _ = use.atom
        old, levels = self._old.levels[node], learnt.levels[node]
        codes = levels.codes(name, old.values.take(np.argsort(old.places)), False)
        table = levels.columns(codes, use.is_reduced).astype(np.float64)
        constants = table.mean(axis=1) if old.is_sum else table[:, old.omitted]
        slopes = np.delete(table, old.omitted, axis=1) - constants[:, None]
        variables = [next(iter(self._variable((node, at)).terms)) for at in range(slopes.shape[1])]
        return [
            Polynomial(
                {variables[at]: row[at] for at in np.flatnonzero(row)}
                | ({(): constant} if constant else {})
            )
            for constant, row in zip(constants, slopes, strict=True)
        ]

    def columns(self, design: Design) -> list[Polynomial]:
        """Give the ones and the predictors."""
        learnt, columns = design.learnt, [Polynomial.of(1.0)]
        groups = learnt.groups_of(self._keys)

        def block(use: Use) -> list[Polynomial]:
            node, _, labels = use.atom
            if node in learnt.levels:
                return self._dummies(use, learnt)
            if labels is not None:
                return [self._variable((node, label)) for label in labels]
            if node.suffixes and node.operation not in ("poly", "powers"):
                unit_ratio(node, self._old, learnt)  # which refuses a change of unit
                return [self._variable((node, at)) for at in node.suffixes[use.is_reduced :]]
            return self._values(node, learnt, groups)

        for piece in design.pieces:
            columns += functools.reduce(
                lambda first, second: [a * b for b in second for a in first], map(block, piece)
            )
        return columns


def _linear_map(old: Design, new: Design, keys: Sequence[pa.Array]) -> list[Combination]:
    """Give the ones, each new predictor and the target, as combinations of the old columns."""
    algebra, names = _Algebra(old.learnt, keys), ["", *new.terms[new.intercept :]]
    with np.errstate(all="ignore"):
        span = Span(algebra.columns(old))
        combinations = list(map(span.express, algebra.columns(new)))
    for name, combination in zip(names, combinations, strict=True):
        if combination is None:
            raise _refusal(name)
    return [*(combination or {} for combination in combinations), {old.n_columns - 1: 1.0}]


def _is_same(old: Design, new: Design) -> bool:
    first, second = old.learnt, new.learnt
    for atom in [*new.target_atoms, *new.offsets]:  # these cannot change their unit
        unit_ratio(Node("negative", None, (atom.node,)), first, second)
    return (
        old.terms == new.terms
        and all(
            unit_ratio(Node("column", name), first, second) == 1 for name in new.predictor_inputs
        )
        and first.keys == second.keys
        and all(moments.equals(second.moments[node]) for node, moments in first.moments.items())
        and all(
            (levels.labels(False), levels.omitted)
            == (second.levels[node].labels(False), second.levels[node].omitted)
            for node, levels in first.levels.items()
        )
    )


def recode(
    states: Floats, keys: Sequence[pa.Array], old: Design, new: Design, threads: int
) -> Floats:
    """Give states, shaped (groups, targets, state), as they would have been in the new design."""
    if _is_same(old, new):
        return states
    (n_groups, n_targets, _), size = states.shape, old.n_columns
    recoded = np.zeros((n_groups, n_targets, state_size(new.n_columns)))
    recoded[:, :, :N_COUNTS] = states[:, :, :N_COUNTS]
    if not states[:, :, N_ROWS].any():
        return recoded
    entries = [
        (row, column, np.atleast_1d(times))
        for column, combination in enumerate(_linear_map(old, new, keys))
        for row, times in combination.items()
    ]
    shared = np.zeros((1, 1, size, new.n_columns))
    for row, column, times in entries:
        shared[0, 0, row, column] = times[0]
    by_group = [entry for entry in entries if len(entry[2]) > 1]

    def convert(span: slice) -> None:
        part = states[span].reshape(-1, states.shape[2])
        matrices = shared.repeat(span.stop - span.start, axis=0) if by_group else shared
        for row, column, times in by_group:
            matrices[:, 0, row, column] = times[span]
        factors = shifted_factors(part, size).reshape(-1, n_targets, size, size)
        # The shift is one of the old rows, so it is restated as a row is.
        shifts = np.insert(states[span, :, None, N_COUNTS : SHIFT + size], 0, 1, axis=3)
        shifts = _product(shifts, matrices, _CANCELLED_SHIFT)[:, :, 0, 1:]
        columns = np.concatenate(
            [
                factors[..., :1],
                _product(factors[..., 1:], matrices[..., 1:, 1:], _CANCELLED_COLUMN),
            ],
            axis=3,
        )
        flat = refactored(
            part[:, :N_COUNTS], shifts.reshape(len(part), -1), columns.reshape(len(part), size, -1)
        )
        # Residuals that a huge row hid are still there in the new columns.
        is_marked = part[:, -1] < 0
        flat[is_marked, -1] = -np.maximum(flat[is_marked, -1], -part[is_marked, -1])
        recoded[span] = flat.reshape(-1, *recoded.shape[1:])

    most = _TASK_CELLS // (n_targets * new.n_columns**2)
    workers.run(convert, workers.spans(n_groups, most), threads)
    return recoded


def _product(rows: Floats, matrices: Floats, rounding: float) -> Floats:
    """Multiply. A column that cancels is exactly zero, as for a level that a group lacks."""
    with np.errstate(all="ignore"):
        columns = rows @ matrices
        bulk = abs(rows).sum(axis=-2, keepdims=True) @ abs(matrices)
        return columns * ~(abs(columns).sum(axis=-2, keepdims=True) < rounding * bulk)
