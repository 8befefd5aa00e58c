"""Restates states for a design that has learnt more: new levels, or new centres and scales.

The new columns must be linear in the old ones, wherever the old rows can lie. The map between
them is found by least squares on made-up rows, which also shows when there is none.
"""

import math

import numpy as np

from fastols.data.columns.rows import Rows
from fastols.data.grouping import keys as keying
from fastols.engine import workers
from fastols.engine.basis import refactored, shifted_factors
from fastols.errors import ArgumentError
from fastols.spec.formula.design import Design
from fastols.spec.formula.evaluate import Evaluator
from fastols.spec.formula.learning import TRANSFORMS
from fastols.spec.formula.syntax import Node
from fastols_kernels.layout import N_COUNTS, SHIFT, Floats, state_size

# Other operations on a transform could be linear on the made-up rows, but not on all.
_SMOOTH = ("add", "subtract", "multiply", "divide", "power", "powers", "negative", "positive")
_ROUNDING = 1e-11
_TASK_CELLS = 2**20


def _has_transform(node: Node) -> bool:
    return any(inner.operation in TRANSFORMS for inner in node.walk())


def _leaves(node: Node) -> list[Node]:
    """List the largest expressions below a node that learn nothing."""
    if _has_transform(node) or node.operation == "powers":
        return [leaf for operand in node.operands for leaf in _leaves(operand)]
    return [node] if node.columns() else []


def _refusal(name: str) -> ArgumentError:
    return ArgumentError(
        f"{name} depends on all the rows, and cannot be restated for more of them from what a fit "
        "keeps. Fit all the rows again, or use fixed numbers, as in I((x - 50) / 10)."
    )


def check_recodable(design: Design) -> None:
    """Refuse the transforms that no change of the predictors could restate."""
    for atom in [*design.target_atoms, *design.offsets, *design.factors]:
        if _has_transform(atom.node):
            raise _refusal(atom.name)
    for atom in design.predictor_atoms:
        for node in atom.node.walk():
            if node.operation not in _SMOOTH and any(map(_has_transform, node.operands)):
                raise _refusal(atom.name)


def _made_up_columns(old: Design, new: Design) -> tuple[Floats, Floats]:
    """Give both designs' columns, after the ones, on rows that cover every cell of each piece."""
    rng, levels = np.random.default_rng(0), old.learnt.levels
    sizes = {node: max(len(own.values), 1) for node, own in levels.items()}
    blocks = [
        {node: rng.integers(size, size=2 * old.n_columns + 32) for node, size in sizes.items()}
    ]
    for piece in new.pieces:
        nodes = [use.atom.node for use in piece if use.atom.node in levels]
        cells = np.indices([sizes[node] for node in nodes]).reshape(
            len(nodes), math.prod(sizes[node] for node in nodes)
        )
        cells = np.tile(
            cells,
            2
            * math.prod(
                use.atom.node.value if use.atom.node.operation in ("poly", "powers") else 1
                for use in piece
            ),
        )
        blocks.append(
            {node: rng.integers(size, size=cells.shape[1]) for node, size in sizes.items()}
        )
        blocks[-1] |= zip(nodes, cells, strict=True)
    picks = {node: np.concatenate([block[node] for block in blocks]) for node in levels}
    n_rows = len(next(iter(picks.values()))) if picks else 4 * old.n_columns + 32
    known: dict[Node, Floats] = {}
    for atom in new.predictor_atoms:
        for leaf in _leaves(atom.node):
            own = next(
                (
                    own.learnt.moments[leaf]
                    for own in (old, new)
                    if leaf in own.learnt.moments and own.learnt.moments[leaf].n_values
                ),
                None,
            )
            centre, spread = (
                (own.centres[0], (*own.spreads, abs(own.centres[0]) or 1)[0]) if own else (0, 1)
            )
            known.setdefault(leaf, centre + spread * rng.uniform(-1.5, 1.5, n_rows))

    def columns(design: Design) -> Floats:
        codes = {}
        for node, own in design.learnt.levels.items():
            values = keying.alike("A factor", [levels[node].values, own.values])
            codes[node] = np.append(own.places[keying.positions(*values)], -1)[picks[node]]
        evaluator = Evaluator(Rows({}, 0, n_rows), design.learnt, known)
        blocks = (design.piece_values(piece, evaluator, codes) for piece in design.pieces)
        return np.vstack([np.ones(n_rows), *blocks]).T

    return columns(old), columns(new)


def _linear_map(old: Design, new: Design) -> Floats:
    """Give the matrix that takes the ones and the old predictors to the ones and the new."""
    before, after = _made_up_columns(old, new)
    names = ["", *new.terms[new.intercept :]]
    for column in np.flatnonzero(~np.isfinite(after).all(axis=0)):
        raise _refusal(names[column])
    sizes, new_sizes = (
        np.where(own.any(axis=0), abs(own).max(axis=0), 1) for own in (before, after)
    )
    before, after = np.nan_to_num(before / sizes), after / new_sizes
    # Indicators may add up to the ones, which then must not take a share of every column.
    matrix = np.pad(np.linalg.lstsq(before[:, 1:], after)[0], ((1, 0), (0, 0)))
    needs_ones = abs(before @ matrix - after).max(axis=0) > _ROUNDING
    matrix[:, needs_ones] = np.linalg.lstsq(before, after[:, needs_ones])[0]
    matrix[:, 0] = np.arange(len(matrix)) == 0
    for column in np.flatnonzero(abs(before @ matrix - after).max(axis=0) > 1e-8):
        raise _refusal(names[column])
    # A level's column must be exactly zero in a group that lacks the level.
    matrix = np.where(abs(matrix - matrix.round()) < _ROUNDING, matrix.round(), matrix)
    return matrix / sizes[:, None] * new_sizes


def _is_same(old: Design, new: Design) -> bool:
    first, second = old.learnt, new.learnt
    return first.moments == second.moments and all(
        own.labels(False) == second.levels[node].labels(False) for node, own in first.levels.items()
    )


def recode(states: Floats, old: Design, new: Design, threads: int) -> Floats:
    """Give states as they would have been in the new design."""
    if _is_same(old, new):
        return states
    matrix, size = np.pad(_linear_map(old, new), ((0, 1), (0, 1))), old.n_columns
    matrix[-1, -1] = 1
    # The new shift is the old one, restated, so the ones take no part in the shifted columns.
    slopes = matrix.copy()
    slopes[0, 1:] = 0

    def convert(span: slice) -> Floats:
        own = states[span]
        factors = shifted_factors(own, size)
        with np.errstate(all="ignore"):
            columns = factors @ slopes
            bulk = abs(factors).sum(axis=1) @ abs(slopes)
            columns *= ~(abs(columns).sum(axis=1) < _ROUNDING * bulk)[:, None, :]
        shifts = matrix[0, 1:] + own[:, N_COUNTS : SHIFT + size] @ matrix[1:, 1:]
        return refactored(own[:, :N_COUNTS], shifts, columns)

    spans = workers.spans(len(states), _TASK_CELLS // new.n_columns**2)
    return np.concatenate(
        [np.empty((0, state_size(new.n_columns))), *workers.run(convert, spans, threads)]
    )
