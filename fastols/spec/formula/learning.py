"""The first pass, which finds factors' levels and transforms' parameters, if there are any."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.cluster import Cluster
from fastols.data.columns.numbers import check_numeric
from fastols.data.columns.rows import Rows, plain_type
from fastols.data.columns.text import (
    TextOptions,
    are_labels,
    check_levels_from_text,
    is_text,
    looks_numeric,
    numbers_as_text,
)
from fastols.data.sources.base import Source
from fastols.engine import workers
from fastols.engine.progress import Progress
from fastols.errors import ColumnError, FormulaError
from fastols.spec.formula.evaluate import Evaluator, Learnt
from fastols.spec.formula.levels import MOST_LEVELS, Seen, choose_levels, merge_seen, see
from fastols.spec.formula.moments import Moments, merge_moments, moments_of
from fastols.spec.formula.parse import Atom, Parsed
from fastols.spec.formula.syntax import Node
from fastols_kernels.layout import Flags

_TASK_ROWS = 2**16
TRANSFORMS = ("center", "scale", "poly")


class Survey(NamedTuple):
    """Where to look, and how."""

    source: Source
    threads: int
    progress: bool | None
    cluster: Cluster | None = None
    earlier: Learnt | None = None  # from other rows of the same model
    # If given: more columns to read, and which rows count toward the levels.
    usable: tuple[Sequence[str], Callable[[Rows], Flags]] | None = None


def _numeric_columns(node: Node) -> list[str]:
    """List the columns that a node does arithmetic on."""
    if node.operation == "is" or (node.operation == "C" and node.operands[0].operation == "column"):
        return []
    if node.operation == "column":
        return [node.value]
    return [name for operand in node.operands for name in _numeric_columns(operand)]


def _may_be_factor(node: Node, source: Source) -> bool:
    if node.operation != "column":
        return node.operation == "C"
    kind = source.types(node.value)[0]
    return is_text(kind) or pa.types.is_dictionary(kind)


def _check_types(atoms: Sequence[Atom], role: str, source: Source, text: TextOptions) -> None:
    for atom in atoms:
        for name in _numeric_columns(atom.node):
            kind = source.types(name)[0]
            if not is_text(kind):
                check_numeric(name, kind, role)
            elif not text.were_given:
                sample = Evaluator(next(source.read([name], 1)), Learnt(text)).categories(
                    Node("column", name)
                )
                raise numbers_as_text(name, see(sample).values[:MOST_LEVELS].to_pylist(), text)
        for node in atom.node.walk():
            if node.operation == "is" and not is_text(source.types(node.columns()[0])[0]):
                raise ColumnError(
                    f"In {atom.name}: column {node.columns()[0]!r} is not text, so it cannot equal "
                    f"{node.value!r}."
                )


def check_new_types(atoms: Sequence[Atom], learnt: Learnt, source: Source) -> None:
    """Refuse rows to predict whose columns cannot play the parts that they had in the fit."""
    _check_types(
        [atom for atom in atoms if atom.node not in learnt.levels or atom.node.operation == "C"],
        "a predictor",
        source,
        learnt.text,
    )


def _one_pass(
    factors: Sequence[Node], degrees: dict[Node, int], learnt: Learnt, survey: Survey
) -> tuple[dict[Node, Seen], dict[Node, Moments]]:
    seen: dict[Node, Seen] = {}
    moments = {node: Moments(0, (), ()) for node in degrees}
    more, usable = survey.usable or ((), None)
    names = list(
        dict.fromkeys([*(name for node in [*factors, *degrees] for name in node.columns()), *more])
    )

    def look(rows: Rows, open_factors: list[Node], span: slice) -> tuple[list[Seen], list[Moments]]:
        evaluator = Evaluator(rows.take(span), learnt)
        categories = [evaluator.categories(node) for node in open_factors]
        if usable and categories:
            is_usable = usable(rows.take(span))
            categories = [array.filter(is_usable) for array in categories]
        numbers = [evaluator.numbers(node) for node in degrees]
        return list(map(see, categories)), [
            moments_of(values[np.isfinite(values)], degree)
            for values, degree in zip(numbers, degrees.values(), strict=True)
        ]

    with Progress("Surveying", survey.source.n_rows, survey.progress and None) as progress:
        for rows in survey.source.read(names, survey.threads):
            spans = rows.cut(_TASK_ROWS) or ([] if seen else [slice(0, 0)])
            # Short rounds let a factor with too many levels stop the pass early.
            for first in range(0, len(spans), 16):
                wanted = [
                    node
                    for node in factors
                    if node not in seen or len(seen[node].values) <= MOST_LEVELS
                ]
                if not wanted and not degrees:
                    return seen, moments
                found = workers.run(
                    functools.partial(look, rows, wanted), spans[first : first + 16], survey.threads
                )
                for index, node in enumerate(wanted):
                    earlier = [seen[node]] if node in seen else []
                    seen[node] = merge_seen(earlier + [own[index] for own, _ in found])
                for index, (node, degree) in enumerate(degrees.items()):
                    moments[node] = merge_moments(
                        [moments[node], *(own[index] for _, own in found)], degree
                    )
            progress.advance(rows.n_rows)
    return seen, moments


def _on_shard(source: Source, usable: Any, *wanted: Any) -> Any:
    factors, degrees, learnt = wanted
    return _one_pass(factors, degrees, learnt, Survey(source, 1, False, usable=usable))


def _look(
    factors: Sequence[Node], degrees: dict[Node, int], learnt: Learnt, survey: Survey
) -> tuple[dict[Node, Seen], dict[Node, Moments]]:
    """Survey the rows, wherever they are, and add what earlier ones showed."""
    if survey.cluster:
        found = survey.cluster.gather(
            survey.source, _on_shard, survey.usable, factors, degrees, learnt
        )
    else:
        found = [_one_pass(factors, degrees, learnt, survey)]
    if earlier := survey.earlier:
        found.insert(0, ({node: own.seen for node, own in earlier.levels.items()}, earlier.moments))
    return (
        {node: merge_seen([seen[node] for seen, _ in found if node in seen]) for node in factors},
        {
            node: merge_moments([own[node] for _, own in found], degree)
            for node, degree in degrees.items()
        },
    )


def _settle_factor(atom: Atom, seen: Seen, learnt: Learnt, is_from_text: bool) -> None:
    """Record a factor's levels, unless it turns out to be numbers that are stored as text."""
    if atom.node.operation == "column" and is_text(seen.values.type):
        values = seen.values[:: len(seen.values) // MOST_LEVELS + 1].to_pylist()
        if looks_numeric(values) and not (
            seen.declared is not None and (seen.is_ordered or are_labels(values))
        ):
            if learnt.text.were_given:
                return
            raise numbers_as_text(atom.node.value, values, learnt.text)
        if is_from_text:
            check_levels_from_text(atom.node.value, values, learnt.text)
    learnt.levels[atom.node] = choose_levels(atom.name, atom.node.coding, seen)


def learnt_transforms(parsed: Parsed) -> dict[Node, Atom]:
    """Find the transforms whose parameters come from the data, each with an atom that has it."""
    return {
        node: atom
        for atom in parsed.atoms()
        for node in atom.node.walk()
        if node.operation in TRANSFORMS
    }


def learn(
    parsed: Parsed, text: TextOptions, survey: Survey, before: Learnt | None = None
) -> Learnt:
    """Check the columns' types, and learn what the formula needs from all the rows.

    Given what was learnt `before`, it finds only the factors' levels again.
    """
    source, learnt = survey.source, Learnt(text, dict(before.moments) if before else {})
    predictors = list(dict.fromkeys(atom for term in parsed.terms for atom in term))
    is_factor = {atom: _may_be_factor(atom.node, source) for atom in predictors}
    _check_types(parsed.targets, "a target", source, text)
    _check_types(
        [atom for atom in predictors if not is_factor[atom] or atom.node.operation == "C"],
        "a predictor",
        source,
        text,
    )
    factors = []
    for atom in filter(is_factor.get, predictors):
        kind = source.types(atom.node.columns()[0])[0]
        if pa.types.is_nested(plain_type(kind)) and not pa.types.is_struct(plain_type(kind)):
            raise ColumnError(f"{atom.name} has type {kind}, which cannot be a factor.")
        if atom.node.coding.levels is not None:
            learnt.levels[atom.node] = choose_levels(atom.name, atom.node.coding, None)
        elif before is None or atom.node in before.levels:
            factors.append(atom)
    transforms = learnt_transforms(parsed)
    degrees: dict[Node, int] = {}
    for node in () if before else transforms:
        degrees[node.operands[0]] = max(degrees.get(node.operands[0], 1), node.value or 1)
    if factors or transforms:
        source.check_rereadable(
            f"Finding the levels of {factors[0].name}, unless they are listed as in C(x, "
            "levels=['a', 'b']),"
            if factors
            else f"Learning {next(iter(transforms.values())).name}"
        )

    def is_ready(node: Node) -> bool:
        return all(
            inner.operands[0] in learnt.moments
            for inner in node.walk()
            if inner.operation in TRANSFORMS
        )

    while factors or degrees:  # a transform of a transform needs a pass of its own
        ready = [atom for atom in factors if is_ready(atom.node)]
        ready_degrees = {node: degree for node, degree in degrees.items() if is_ready(node)}
        seen, moments = _look([atom.node for atom in ready], ready_degrees, learnt, survey)
        learnt.moments.update(moments)
        for node, atom in transforms.items():
            own = moments.get(node.operands[0])
            if node.operation == "poly" and own and own.n_values and len(own.spreads) < node.value:
                raise FormulaError(
                    f"In {atom.name}: the degree must be below the number of distinct values, "
                    f"{len(own.centres)}."
                )
        for atom in ready:
            _settle_factor(atom, seen[atom.node], learnt, source.is_text)
        factors = [atom for atom in factors if atom not in ready]
        degrees = {node: degree for node, degree in degrees.items() if node not in moments}
    return learnt
