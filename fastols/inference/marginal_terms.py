"""The hypotheses of type III tests, which are the same however the factors are coded.

A term is tested with the other factors averaged equally over their levels, and with the other
numbers at zero. That is the test of its columns under sum-to-zero coding.
"""

import itertools

import numpy as np

from fastols.spec.formula.coding import Piece, Use
from fastols.spec.formula.constraints import Hypothesis
from fastols.spec.formula.design import Design, Effect
from fastols.spec.formula.syntax import Node
from fastols_kernels.layout import Floats


def _link(design: Design, node: Node, tested: Use | None, given: Use | None) -> Floats | None:
    """Map one atom's columns in a piece to its constraints in a tested one, unless that is zero."""
    levels = design.learnt.levels.get(node)
    if levels is None:
        return np.eye(design.width_of((tested,))) if tested and given else None
    if given is None:  # the piece is the same at every level, so it has no contrasts
        return None if tested and tested.is_reduced else np.ones((len(levels.places), 1))
    table = levels.columns(np.arange(len(levels.places)), given.is_reduced).T.astype(np.float64)
    if tested is None:
        return table.mean(axis=0, keepdims=True)
    return (
        np.delete(table - table[levels.omitted], levels.omitted, 0) if tested.is_reduced else table
    )


def _block(design: Design, tested: Piece, given: Piece) -> Floats | None:
    """Give what a piece's coefficients add to the constraints of a tested piece, if anything."""
    pieces = tested, given
    uses = [{use.atom.node: use for use in piece} for piece in pieces]
    links = {
        node: _link(design, node, uses[0].get(node), uses[1].get(node))
        for node in uses[0] | uses[1]
    }
    if any(link is None for link in links.values()):
        return None
    # In a piece's columns, the first atom varies fastest.
    places = []
    for piece, nodes in zip(pieces, uses, strict=True):
        shape = [design.width_of((use,)) for use in piece]
        indices = np.unravel_index(np.arange(design.width_of(piece)), shape, order="F")
        places.append(dict(zip(nodes, indices, strict=True)))
    block = np.ones((design.width_of(tested), design.width_of(given)))
    for node, link in links.items():
        assert link is not None
        rows, columns = (place.get(node, np.zeros(1, int)) for place in places)
        block *= link[rows[:, None], columns]
    return block


def type_three_hypothesis(design: Design, effect: Effect) -> Hypothesis:
    """Give the hypothesis that a term of the formula is zero."""
    nothing = np.empty((0, len(design.terms)))
    plain = Hypothesis(list(effect.places), nothing, nothing[:, 0])
    if not design.factors:
        return plain
    edges = itertools.accumulate(map(design.width_of, design.pieces), initial=int(design.intercept))
    spans = list(
        zip(design.pieces, itertools.starmap(slice, itertools.pairwise(edges)), strict=True)
    )
    blocks, is_plain = [nothing], True
    for tested, place in spans:
        if place.start in effect.places and place.stop > place.start:
            blocks.append(np.zeros((place.stop - place.start, len(design.terms))))
            for given, span in spans:
                if (block := _block(design, tested, given)) is not None:
                    blocks[-1][:, span] = block
                    is_plain &= span.start in effect.places or not block.size
    matrix = np.vstack(blocks)
    return plain if is_plain else Hypothesis([], matrix, np.zeros(len(matrix)))
