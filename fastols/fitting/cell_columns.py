"""A design's columns within a cell: each is a multiple of one of a few base columns."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import Rows
from fastols.data.grouping import keys as keying
from fastols.engine import workers
from fastols.engine.buffers import bounds_of
from fastols.spec.formula.coding import Piece
from fastols.spec.formula.design import Design
from fastols.spec.formula.evaluate import Evaluator
from fastols.spec.formula.syntax import Node
from fastols.spec.formula.terms import Atom
from fastols_kernels.layout import Ints
from fastols_kernels.linear.cells import Patterns

_BATCH_ENTRIES = 2**22


class Split(NamedTuple):
    """A design, parted into the factors that make the cells and the base columns."""

    names: list[str]  # of those factors' columns
    factors: list[Atom]
    base: Design
    firsts: dict[Piece, int]  # the first base column of each piece, once it lacks the factors

    def rest_of(self, piece: Piece) -> Piece:
        """Give a piece without the factors that make the cells."""
        return tuple(use for use in piece if use.atom not in self.factors)


def column_of(factor: Atom) -> str | None:
    """Give the column whose values are a factor's levels, unless those are computed."""
    node = factor.node.operands[0] if factor.node.operation == "C" else factor.node
    return node.value if node.operation == "column" else None


def split_design(design: Design, names: list[str]) -> Split:
    """Part a design, so that the factors on some columns make the cells."""
    factors = [atom for atom in design.factors if column_of(atom) in names]
    split, n_bases = Split(names, factors, design, {(): 0}), 1
    for piece in filter(design.width_of, design.pieces):
        if (rest := split.rest_of(piece)) not in split.firsts:
            split.firsts[rest] = n_bases
            n_bases += design.width_of(rest)
    base = replace(
        design,
        effects=[],
        precision=[0.0] * (n_bases - 1),
        noise=[0.0] * (n_bases - 1),
        pieces=list(split.firsts)[1:],
        factors=[atom for atom in design.factors if atom not in factors],
    )
    return split._replace(base=base)


def _bases(design: Design, split: Split) -> Ints:
    """Give the base of each of the model's columns. A piece's first atom varies fastest."""
    bases = [np.zeros(1, np.int64)]
    for piece in filter(design.width_of, design.pieces):
        places, stride = np.array([split.firsts[split.rest_of(piece)]]), 1
        for use in piece:
            width, is_base = design.width_of((use,)), use.atom not in split.factors
            places = np.add.outer(np.arange(width) * stride * is_base, places).ravel()
            stride *= width if is_base else 1
        bases.append(places)
    return np.concatenate([*bases, [split.base.n_columns - 1]])


def _multiples(design: Design, codes: dict[Node, Any], n_patterns: int) -> Any:
    """Give a row for each pattern, with each column's multiple of its base. The ones have none."""
    blocks = [np.zeros((n_patterns, 1), np.int8)]
    for piece in filter(design.width_of, design.pieces):
        factors = (
            design.learnt.levels[use.atom.node].columns(codes[use.atom.node], use.is_reduced).T
            if use.atom.node in codes
            else np.ones((n_patterns, design.width_of((use,))), np.int8)
            for use in piece
        )
        blocks.append(
            functools.reduce(
                lambda fast, slow: (slow[:, :, None] * fast[:, None, :]).reshape(n_patterns, -1),
                factors,
            )
        )
    return np.hstack([*blocks, np.ones((n_patterns, 1), np.int8)])


def patterns_of(
    design: Design, split: Split, levels: list[pa.Array], must_know: bool, threads: int
) -> tuple[Patterns, Ints]:
    """Give the patterns of the cells' levels, and each cell's place among them or -1."""
    places, distinct = keying.rank(levels)
    n_patterns = len(distinct[0])
    rows = Rows(dict(zip(split.names, distinct, strict=True)), 0, n_patterns)
    evaluator = Evaluator(rows, design.learnt)
    codes = {
        node: design.learnt.levels[node].codes(name, evaluator.categories(node), must_know)
        for node, name, _ in split.factors
    }

    def compress(span: slice) -> tuple[Ints, Any]:
        some = {node: found[span] for node, found in codes.items()}
        multiples = np.ravel(_multiples(design, some, span.stop - span.start))
        entries = np.flatnonzero(multiples != 0)
        return entries + span.start * design.n_columns, multiples[entries]

    spans = workers.spans(n_patterns, _BATCH_ENTRIES // design.n_columns)
    entries, multiples = map(
        np.concatenate, zip(*workers.run(compress, spans, threads), strict=True)
    )
    owners, columns = np.divmod(entries, design.n_columns)
    bounds = bounds_of(np.bincount(owners, minlength=n_patterns))
    is_null = np.any([found < 0 for found in codes.values()], axis=0)
    patterns = Patterns(bounds, columns, multiples.astype(np.float64), _bases(design, split))
    return patterns, np.where(is_null[places], -1, places)
