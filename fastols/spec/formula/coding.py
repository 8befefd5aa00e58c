"""Decides which factors of a term lose a level, so that no column repeats earlier ones.

A factor's indicators span the constant and its contrasts. So a term spans one *piece* for
each way of replacing some of its factors by the constant. Pieces that earlier terms span are
left out, and the rest are joined into as few as can be. This gives formulaic's columns.
"""

import itertools
from collections.abc import Container, Sequence
from typing import NamedTuple

from fastols.spec.formula.parse import Atom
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


def code_terms(
    terms: Sequence[Sequence[Atom]], factors: Container[Node], intercept: bool
) -> list[list[Piece]]:
    """Give the pieces of each term."""
    spanned: set[frozenset[Use]] = {frozenset()} if intercept else set()
    coded = []
    for term in terms:
        choices = [
            [(Use(atom, True),), ()] if atom.node in factors else [(Use(atom, False),)]
            for atom in term
        ]
        pieces = [sum(choice, ()) for choice in itertools.product(*choices)]
        fresh = [piece for piece in pieces if frozenset(piece) not in spanned]
        spanned.update(map(frozenset, fresh))
        coded.append(_joined(fresh) if len(fresh) > 1 else fresh)
    return coded
