"""The columns of a model, and how to build them from a chunk of the data's."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import Column, Rows, one_array, type_of
from fastols.engine.caching import cached
from fastols.errors import ArgumentError, FormulaError
from fastols.spec.formula.coding import Piece, Use, code_model
from fastols.spec.formula.evaluate import Evaluator, keeping_infinities
from fastols.spec.formula.learnt import Learnt, Rounding
from fastols.spec.formula.parse import Atom, Parsed
from fastols.spec.formula.rounding import ErrorModel
from fastols.spec.formula.syntax import Node
from fastols_kernels.layout import Flags, Floats

INTERCEPT = "Intercept"
MOST_TERMS = 10_000
_MOST_FACTORS = 8  # in one interaction
_ZERO = bytes(8)


class Effect(NamedTuple):
    """A term of the formula, which may be several of the model's columns."""

    name: str
    atoms: frozenset[Node]
    places: range  # among the model's terms
    has_factor: bool


def _product(first: Any, second: Any) -> Any:
    """Multiply every row of one block by every row of another, the first varying fastest."""
    product = keeping_infinities(np.multiply, first[None, :, :], second[:, None, :])
    return product.reshape(len(first) * len(second), first.shape[1])


@dataclass
class Design:
    """The terms and targets of a model."""

    terms: list[str]
    effects: list[Effect]
    targets: list[str]
    intercept: bool
    precision: list[float]  # each predictor's rounding error, as a share of its values
    noise: list[float]  # and the part of that error which does not shrink with them
    pieces: list[Piece]
    target_atoms: Sequence[Atom]
    offsets: list[Atom]
    factors: list[Atom]
    learnt: Learnt
    left_out: Sequence[Atom] = ()  # by selection; a null in one still drops its row from the fit

    @cached
    def n_columns(self) -> int:
        """The columns in a state: ones, the predictors and a target."""
        return len(self.precision) + 2

    @cached
    def target_rounding(self) -> Rounding:
        """The rounding within which a target is a constant. Targets share the finest of theirs."""
        errors = ErrorModel(self.learnt)
        roundings = [errors.of(atom.node) for atom in self.target_atoms]
        # A stored value is off by half a step at most.
        return Rounding(*(min(parts) / 2 for parts in zip(*roundings, strict=True)))

    @cached
    def column_rounding(self) -> tuple[Floats, Floats]:
        """The `precision` and the `noise` of every column in a state."""
        relative, absolute = self.target_rounding
        return np.array([0.0, *self.precision, relative]), np.array([0.0, *self.noise, absolute])

    @property
    def predictor_atoms(self) -> list[Atom]:
        """The atoms that a prediction needs."""
        used = (use.atom for piece in self.pieces for use in piece)
        return list(dict.fromkeys([*used, *self.factors, *self.offsets]))

    @cached
    def predictor_inputs(self) -> list[str]:
        """The data's columns that a prediction needs."""
        return list(
            dict.fromkeys(name for atom in self.predictor_atoms for name in atom.node.columns())
        )

    @cached
    def inputs(self) -> list[str]:
        """The data's columns that a fit needs."""
        atoms = [*self.target_atoms, *self.left_out]
        return self.predictor_inputs + [name for atom in atoms for name in atom.node.columns()]

    @cached
    def is_built(self) -> bool:
        """Whether some predictors are computed, and not read in place."""
        return bool(self.factors) or any(
            len(piece) > 1 or piece[0].atom.node.operation != "column" for piece in self.pieces
        )

    @cached
    def factor_columns(self) -> Flags:
        """For each column before the target, whether it comes from a factor."""
        is_factor = np.zeros(self.n_columns - 1, bool)
        for effect in self.effects if self.factors else ():
            is_factor[1 - self.intercept :][effect.places] = effect.has_factor
        return is_factor

    def width_of(self, piece: Piece) -> int:
        """Count a piece's columns."""
        return math.prod(_width(use, self.learnt) for use in piece)

    def keeping(self, is_wanted: Flags) -> tuple["Design", Flags]:
        """Give the design of the effects that have a wanted predictor, and mark its predictors."""
        first, is_kept = int(self.intercept), np.zeros(len(is_wanted), bool)
        terms, effects = self.terms[:first], []
        for effect in self.effects:
            span = slice(effect.places.start - first, effect.places.stop - first)
            if is_wanted[span].any():
                is_kept[span] = True
                effects.append(
                    effect._replace(places=range(len(terms), len(terms) + len(effect.places)))
                )
                terms += [self.terms[place] for place in effect.places]
        pieces: list[Piece] = []
        start = 0
        for piece in self.pieces:
            width = self.width_of(piece)
            kept, start = np.flatnonzero(is_kept[start : start + width]).tolist(), start + width
            node, _, labels = piece[0].atom
            if labels is not None:
                pieces += [
                    (Use(Atom(Node("pick", place, (node,)), labels[place]), False),)
                    for place in kept
                ]
            elif kept:
                pieces.append(piece)
        atoms = {use.atom for piece in pieces for use in piece}
        everything = [atom for atom in self.predictor_atoms if atom not in self.offsets]
        design = replace(
            self,
            terms=terms,
            effects=effects,
            precision=list(itertools.compress(self.precision, is_kept)),
            noise=list(itertools.compress(self.noise, is_kept)),
            pieces=pieces,
            factors=[atom for atom in self.factors if atom in atoms],
            left_out=[atom for atom in everything if atom not in atoms],
        )
        return design, is_kept

    @cached
    def _target_places(self) -> dict[str, tuple[Atom, int]]:
        """Each target's atom, and its column in that."""
        places = (
            (atom, place) for atom in self.target_atoms for place in range(len(atom.labels or [0]))
        )
        return dict(zip(self.targets, places, strict=False))

    def for_targets(self, names: Sequence[str]) -> "Design":
        """Give the design with one of its targets, or with all."""
        if len(names) == len(self.targets):
            return self
        atom, place = self._target_places[names[0]]
        node = Node("pick", place, (atom.node,)) if atom.labels else atom.node
        return replace(self, targets=list(names), target_atoms=[Atom(node, names[0])])

    def offset(self, rows: Rows) -> Any:
        """Give the sum of the offsets for each row."""
        evaluator = Evaluator(rows, self.learnt)
        add = functools.partial(keeping_infinities, np.add)
        return functools.reduce(add, (evaluator.numbers(atom.node) for atom in self.offsets))

    def target_values(self, rows: Rows) -> Any:
        """Give a row of values for each target, with no offset taken off."""
        evaluator = Evaluator(rows, self.learnt)
        return np.vstack([evaluator.numbers(atom.node).T for atom in self.target_atoms])

    def piece_values(self, piece: Piece, evaluator: Evaluator, codes: dict[Node, Any]) -> Any:
        """Give a row of values for each of a piece's columns, given the factors' codes."""
        blocks = (
            self.learnt.levels[node].columns(codes[node], is_reduced)
            if node in codes
            else np.atleast_2d(evaluator.numbers(node))[is_reduced:]
            for (node, _, _), is_reduced in piece
        )
        return functools.reduce(_product, blocks)

    def columns(
        self, rows: Rows, required: Sequence[str] = (), *, predicting: bool = False
    ) -> list[Column]:
        """Give the predictors, then the targets less any offset; zeros if `predicting`.

        The targets are null in each row that has a null in a factor or in a `required` column.
        """
        evaluator, levels = Evaluator(rows, self.learnt), self.learnt.levels
        codes = {
            atom.node: levels[atom.node].codes(
                atom.name, evaluator.categories(atom.node), not predicting
            )
            for atom in self.factors
        }

        predictors = []
        for piece in self.pieces:
            node = piece[0].atom.node
            is_plain = len(piece) == 1 and node.operation == "column" and node not in codes
            predictors.append(
                evaluator.in_place(node)
                if is_plain
                else self.piece_values(piece, evaluator, codes).T
            )
        holes = [found < 0 for found in codes.values() if len(found) and found.min() < 0]
        for column in map(rows.columns.__getitem__, required):
            if getattr(column, "null_count", 0) or not pa.types.is_integer(type_of(column)):
                holes.append(np.asarray(one_array(column).is_null(nan_is_null=True)))
        for node, name, labels in () if predicting else self.left_out:
            if node in levels:
                holes.append(levels[node].codes(name, evaluator.categories(node), False) < 0)
            else:
                is_null = np.isnan(evaluator.numbers(node))
                holes.append(
                    is_null.any(axis=int(labels is not None)) if is_null.ndim > 1 else is_null
                )
        taken = np.where(functools.reduce(np.logical_or, holes), np.nan, 0.0) if holes else None
        if predicting:
            return predictors + [
                np.ndarray(rows.n_rows, buffer=_ZERO, strides=0) if taken is None else taken
            ] * len(self.targets)
        if self.offsets:
            taken = self.offset(rows) + (0 if taken is None else taken)
        # A target has one type in every chunk, so it is converted if any chunk may need that.
        if taken is None and not codes and not required:
            return predictors + [evaluator.in_place(atom.node) for atom in self.target_atoms]
        targets = [evaluator.numbers(atom.node) for atom in self.target_atoms]
        if taken is not None:
            targets = [keeping_infinities(np.subtract, target.T, taken).T for target in targets]
        return predictors + targets


def _labels(use: Use, learnt: Learnt) -> Sequence[str]:
    node, name, labels = use.atom
    if node in learnt.levels:
        return [name + label for label in learnt.levels[node].labels(use.is_reduced)]
    if suffixes := node.suffixes:
        return [f"{name}[{suffix}]" for suffix in suffixes[use.is_reduced :]]
    return [name] if labels is None else labels


def _width(use: Use, learnt: Learnt) -> int:
    if levels := learnt.levels.get(use.atom.node):
        return max(len(levels.places) - use.is_reduced, 0)
    return len(_labels(use, learnt))


def _too_wide(name: str, width: int) -> ArgumentError:
    return ArgumentError(
        f"With {name} the model has {width:,} terms, and the limit is {MOST_TERMS:,}. Use fewer "
        "columns or levels, or fit groups with by=."
    )


def make_design(parsed: Parsed, learnt: Learnt) -> Design:
    """Lay out a model's columns, once its levels are known."""
    offsets = [
        term[0] for term in parsed.terms if len(term) == 1 and term[0].node.operation == "offset"
    ]
    formula_terms = [
        term for term in parsed.terms if len(term) > 1 or term[0].node.operation != "offset"
    ]
    for term in formula_terms:
        if any(atom.node.operation == "offset" for atom in term):
            raise FormulaError("An offset cannot be part of an interaction.")
        if (
            len(term) > _MOST_FACTORS
            and sum(atom.node in learnt.levels for atom in term) > _MOST_FACTORS
        ):
            raise FormulaError(f"An interaction can join at most {_MOST_FACTORS} factors.")
    terms = [INTERCEPT] * parsed.intercept
    effects, pieces, roundings, errors = [], [], [], ErrorModel(learnt)
    coded = (
        [[tuple(Use(atom, False) for atom in term)] for term in formula_terms]
        if parsed.keeps_levels
        else code_model(parsed, formula_terms, learnt.levels)
    )
    for term, term_pieces in zip(formula_terms, coded, strict=True):
        name, first = ":".join(atom.name for atom in term), len(terms)
        for piece in term_pieces:
            labels = [_labels(use, learnt) for use in piece]
            width = math.prod(map(len, labels))
            if len(terms) + width > MOST_TERMS:
                raise _too_wide(name, len(terms) + width)
            terms += [":".join(reversed(names)) for names in itertools.product(*reversed(labels))]
            roundings += [errors.product(use.atom.node for use in piece)] * width
            pieces.append(piece)
        nodes = frozenset(atom.node for atom in term)
        if term[0].labels is None:
            effects.append(
                Effect(name, nodes, range(first, len(terms)), not nodes.isdisjoint(learnt.levels))
            )
        else:
            effects += [
                Effect(terms[place], nodes, range(place, place + 1), False)
                for place in range(first, len(terms))
            ]
    targets = list(
        itertools.chain(
            *(atom.labels or [atom.name] for atom in parsed.targets if atom.labels != ())
        )
    )
    if not terms or not targets:
        raise ArgumentError("The model needs a target, and a predictor or an intercept.")
    if len(set(terms)) < len(terms):
        raise ArgumentError(
            f"Two terms are named {Counter(terms).most_common(1)[0][0]!r}. Rename a column, or "
            "leave it out."
        )
    factors = list(
        dict.fromkeys(atom for term in formula_terms for atom in term if atom.node in learnt.levels)
    )
    return Design(
        terms,
        effects,
        targets,
        parsed.intercept,
        [rounding.relative for rounding in roundings],
        [rounding.absolute for rounding in roundings],
        pieces,
        parsed.targets,
        offsets,
        factors,
        learnt,
    )
