"""Decides which factors of a term lose a level, so that no column repeats earlier ones.

A factor's indicators span the constant and its contrasts. So a term spans one *piece* for
each way of replacing some of its factors by the constant. Pieces that earlier terms span are
left out, and the rest are joined into as few as can be. This gives formulaic's columns.

Absorbed effects span the constant, and the pieces that have only their own columns. Beside them, a
factor with a chosen baseline always loses it: what they span of `C(t, Treatment(-1)):treated`
depends on the data, and an event study is measured against that period.
"""

import itertools
from collections.abc import Container, Sequence
from typing import NamedTuple

from fastols.spec.formula.parse import Atom, Parsed
from fastols.spec.formula.parts import Effects
from fastols.spec.formula.syntax import Node


class Use(NamedTuple):
    """An atom in a piece."""

    atom: Atom
    is_reduced: bool  # a factor without its omitted level


Piece = tuple[Use, ...]


def _joined(pieces: list[Piece]) -> list[Piece]:
    """Join each piece that has a reduced factor with the piece that lacks only that factor."""
    result: list[Piece] = []
    for piece in sorted(pieces, key=len):
        lacking = {frozenset(piece) - {use}: use for use in piece if use.is_reduced}
        partner = next((other for other in result if frozenset(other) in lacking), None)
        if partner is None:
            result.append(piece)
            continue
        result.remove(partner)
        widened = lacking[frozenset(partner)]
        result = _joined(
            [*result, tuple(Use(use.atom, use.is_reduced and use != widened) for use in piece)]
        )
    return result


def _is_absorbed(piece: Piece, effects: Effects) -> bool:
    """Tell whether a piece has only factors, on the columns of one absorbed effect."""
    columns = {name for use in piece for name in use.atom.node.columns()}
    is_factor = (use.is_reduced and not use.atom.node.spans_constant for use in piece)
    return all(is_factor) and any(map(columns.issubset, effects))


def code_terms(
    terms: Sequence[Sequence[Atom]],
    factors: Container[Node],
    intercept: bool,
    absorbed: Effects = (),
) -> list[list[Piece]]:
    """Give the pieces of each term."""

    def choices(atom: Atom) -> list[Piece]:
        if atom.node not in factors and not atom.node.spans_constant:
            return [(Use(atom, False),)]
        is_always_reduced = absorbed and atom.node.coding.baseline is not None
        return [(Use(atom, True),)] if is_always_reduced else [(Use(atom, True),), ()]

    spanned: set[frozenset[Use]] = {frozenset()} if intercept or absorbed else set()
    coded = []
    for term in terms:
        pieces = [sum(choice, ()) for choice in itertools.product(*map(choices, term))]
        # A term that is absorbed whole keeps its columns, and their estimates are null.
        fresh = [
            piece
            for piece in pieces
            if frozenset(piece) not in spanned
            and (len(piece) == len(term) or not _is_absorbed(piece, absorbed))
        ]
        spanned.update(map(frozenset, fresh))
        coded.append(_joined(fresh) if len(fresh) > 1 else fresh)
    return coded


def code_model(
    parsed: Parsed, terms: Sequence[Sequence[Atom]], factors: Container[Node]
) -> list[list[Piece]]:
    """Give the pieces of a model's terms. Its instruments span none of the endogenous ones."""
    stop = len(terms) - parsed.n_endogenous
    coded = code_terms(terms[:stop], factors, parsed.intercept, parsed.absorbed)
    if parsed.n_endogenous:
        structural = [*terms[: stop - parsed.n_instruments], *terms[stop:]]
        all_coded = code_terms(structural, factors, parsed.intercept, parsed.absorbed)
        coded += all_coded[-parsed.n_endogenous :]
    return coded
