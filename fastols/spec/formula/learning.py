"""Checks a formula's columns, and learns what it needs from the rows before they are fitted."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fastols.data.columns.kinds import FACTOR, NUMBER, kind_of
from fastols.data.columns.numbers import precision
from fastols.data.columns.rows import plain_type
from fastols.data.columns.text import (
    TextOptions,
    are_labels,
    check_levels_from_text,
    check_not_dates,
    is_text,
    looks_numeric,
    numbers_as_text,
)
from fastols.data.sources.base import Source
from fastols.data.sources.panel import panel_of
from fastols.errors import ColumnError, FormulaError
from fastols.spec.formula.column_checks import check_kinds, check_numbers, numeric_columns
from fastols.spec.formula.evaluate import Evaluator
from fastols.spec.formula.learnt import Learnt
from fastols.spec.formula.levels import MOST_LEVELS, Levels, Seen, choose_levels
from fastols.spec.formula.moments import Moments
from fastols.spec.formula.parse import Atom, Parsed
from fastols.spec.formula.quantiles import learn_from_sorted
from fastols.spec.formula.rounding import ROUNDOFF, ErrorModel
from fastols.spec.formula.sorted_survey import sort_values
from fastols.spec.formula.survey import Survey, survey_rows
from fastols.spec.formula.syntax import ORDERED, TRANSFORMS, Node

_SAMPLE_RUNS, _SAMPLE_ROWS = 8, 128
# A low quantile, so that groups of large values do not lend their rounding to those of small ones.
_TYPICAL = 0.25


def learnt_transforms(parsed: Parsed) -> dict[Node, Atom]:
    """Find the transforms whose parameters come from the data, each with an atom that has it."""
    return {node: atom for atom in parsed.atoms() for node in atom.node.walk() if node.learns}


def transform_degrees(parsed: Parsed) -> dict[Node, int]:
    """Give each transform's operand, with the highest degree that is learnt of it."""
    degrees: dict[Node, int] = {}
    for node in learnt_transforms(parsed):
        if node.operation in TRANSFORMS:
            degrees[node.operands[0]] = max(degrees.get(node.operands[0], 1), node.value or 1)
    return degrees


def levels_of(atom: Atom, seen: Seen | None, learnt: Learnt) -> Levels:
    """Give a factor's levels, from the values that were seen or else as its formula lists them."""
    node = atom.node.operands[0] if atom.node.operation == "C" else atom.node
    kind = learnt.kinds.get(node.value, NUMBER) if node.operation == "column" else NUMBER
    return choose_levels(atom.name, atom.node.coding, seen, kind)


def note_moments(learnt: Learnt, moments: dict[Node, Moments], errors: ErrorModel) -> None:
    """Record the moments of some operands. What varies by rounding alone is a constant."""
    for operand, found in moments.items():
        rounding = learnt.roundings[operand] = errors.of(operand)
        learnt.moments[operand] = found.without_spread_below(rounding.at(found.centres[0]))


def check_degrees(parsed: Parsed, learnt: Learnt) -> None:
    """Refuse a polynomial that the values cannot support. For one group, its status says so."""
    for node, atom in learnt_transforms(parsed).items():
        if node.operation != "poly" or learnt.is_by_group(node.operands[0]):
            continue
        moments = learnt.moments[node.operands[0]]
        n_distinct = np.count_nonzero(moments.spreads) + 1
        if moments.n_values[0] and n_distinct <= node.value:
            raise FormulaError(
                f"In {atom.name}: the degree must be below the number of distinct values, "
                f"{n_distinct}."
            )


def _typical_size(node: Node, source: Source, learnt: Learnt) -> float:
    """Give the size of an expression's values, from a few runs among the first rows."""
    rows = next(source.preview(list(dict.fromkeys([*node.columns(), *learnt.key_names]))))
    step = max(rows.n_rows // _SAMPLE_RUNS, _SAMPLE_ROWS)
    runs = [slice(at, min(at + _SAMPLE_ROWS, rows.n_rows)) for at in range(0, rows.n_rows, step)]
    samples = [np.ravel(Evaluator(rows.take(run), learnt).numbers(node)) for run in runs]
    sizes = np.sort(abs(np.concatenate([[], *samples])))
    sizes = sizes[(sizes > 0) & (sizes < np.inf)]
    return float(sizes[int(_TYPICAL * len(sizes))]) if len(sizes) else 0.0


def _may_be_factor(node: Node, source: Source, earlier: Learnt | None) -> bool:
    if node.operation != "column":
        return node.operation == "C"
    if earlier:
        return node in earlier.levels
    arrow_type = source.types(node.value)[0]
    return is_text(arrow_type) or pa.types.is_dictionary(arrow_type)


def _is_factor(atom: Atom, seen: Seen, text: TextOptions, is_from_text: bool) -> bool:
    """Tell a factor from numbers that are stored as text, and refuse one that is an accident."""
    if atom.node.operation != "column" or not is_text(seen.values.type) or seen.is_ordered:
        return True
    values = seen.values[:: len(seen.values) // MOST_LEVELS + 1].to_pylist()
    check_not_dates(atom.node.value, values)
    if looks_numeric(values) and not (seen.is_dictionary and are_labels(values)):
        if text.were_given:
            return False
        raise numbers_as_text(atom.node.value, values, text)
    if is_from_text:
        check_levels_from_text(atom.node.value, values, text)
    return True


def _described(names: Iterable[str], text: TextOptions, source: Source) -> Learnt:
    """Note each column's kind, and the rounding of the coarsest type that it is stored in."""
    learnt = Learnt(text)
    for name in names:
        types = source.types(name)
        learnt.kinds[name] = kind_of(types[0])
        learnt.precisions[name] = max(
            ROUNDOFF if is_text(kind) else precision(kind) for kind in types
        )
    return learnt


def _factors(parsed: Parsed, learnt: Learnt, source: Source, earlier: Learnt | None) -> list[Atom]:
    """Check the columns' types, and list the atoms that may be factors."""
    predictors = dict.fromkeys(atom for term in parsed.terms for atom in term)
    factors = [atom for atom in predictors if _may_be_factor(atom.node, source, earlier)]
    plain_factors = {atom for atom in factors if atom.node.operation != "C"}
    numeric = [atom for atom in predictors if atom not in plain_factors]
    if not earlier:
        check_kinds(parsed.atoms(), source)
    check_numbers(parsed.targets, "a target", source, learnt.text)
    check_numbers(numeric, "a predictor", source, learnt.text)
    for atom in [*parsed.targets, *numeric]:
        for name in numeric_columns(atom.node, source):
            if learnt.kinds[name] == FACTOR:
                learnt.kinds[name] = NUMBER
    for atom in factors:
        arrow_type = source.types(atom.node.columns()[0])[0]
        if pa.types.is_nested(plain_type(arrow_type)) and not pa.types.is_struct(
            plain_type(arrow_type)
        ):
            raise ColumnError(f"{atom.name} has type {arrow_type}, which cannot be a factor.")
    return factors


def _is_ready(node: Node, learnt: Learnt) -> bool:
    return all(
        inner.operands[0] in learnt.moments
        if inner.operation in TRANSFORMS
        else inner.unshifted in learnt.quantiles
        for inner in node.walk()
        if inner.learns
    )


def _learn_quantiles(nodes: list[Node], learnt: Learnt, survey: Survey, errors: ErrorModel) -> None:
    operands = list(dict.fromkeys(node.operands[0] for node in nodes))
    found, keys = sort_values(operands, learnt, survey)
    learnt.keys = keys or learnt.keys
    for node in nodes:
        (operand,) = node.operands
        learnt.quantiles[node] = learn_from_sorted(node, found[operand], errors.of(operand).at)


def _without_baseline(atom: Atom) -> Atom:
    """A few more rows of a model may lack its baseline. Joining them to the others restores it."""
    if atom.node.operation != "C":
        return atom
    return atom._replace(node=atom.node._replace(value=atom.node.coding._replace(baseline=None)))


def learn(
    parsed: Parsed,
    text: TextOptions,
    survey: Survey,
    other_names: Sequence[str] = (),
    earlier: Learnt | None = None,
) -> Learnt:
    """Check the columns' types, and learn what the formula needs from all the rows.

    The kinds of some `other_names` are noted too. If these are more rows for a model that has
    learnt from `earlier` ones, their columns play the same parts as those did.
    """
    source, transforms = survey.source, learnt_transforms(parsed)
    learnt = _described(dict.fromkeys([*parsed.columns(), *other_names]), text, source)
    learnt.kinds |= {
        name: earlier.kinds[name] for name in learnt.kinds if earlier and name in earlier.kinds
    }
    if panel := panel_of(source):
        learnt.steps = panel.steps(parsed.columns(), survey.execution.threads)
    factors = _factors(parsed, learnt, source, earlier)
    for atom in factors:
        if atom.node.coding.levels is not None:
            learnt.levels[atom.node] = levels_of(atom, None, learnt)
    factors = [atom for atom in factors if atom.node not in learnt.levels]
    degrees = transform_degrees(parsed)
    if any(node.operands[0].operation != "pooled" for node in transforms):
        learnt.key_names = survey.key_names
    if factors or transforms:
        source.check_rereadable(
            f"Finding the levels of {factors[0].name}, unless they are listed as in C(x, "
            "levels=['a', 'b']),"
            if factors
            else f"Learning {next(iter(transforms.values())).name}"
        )
    errors = ErrorModel(learnt, lambda node: _typical_size(node, source, learnt))
    ordered = list(
        dict.fromkeys(node.unshifted for node in transforms if node.operation in ORDERED)
    )
    while factors or degrees or ordered:  # a transform of a transform needs another pass
        if sortable := [node for node in ordered if _is_ready(node.operands[0], learnt)]:
            _learn_quantiles(sortable, learnt, survey, errors)
            ordered = [node for node in ordered if node not in sortable]
            continue
        ready = [atom for atom in factors if _is_ready(atom.node, learnt)]
        ready_degrees = {
            node: degree for node, degree in degrees.items() if _is_ready(node, learnt)
        }
        seen, moments, keys = survey_rows(
            [atom.node for atom in ready], ready_degrees, learnt, survey
        )
        learnt.keys = keys or learnt.keys
        note_moments(learnt, moments, errors)
        for atom in ready:
            if earlier:
                learnt.levels[atom.node] = levels_of(
                    _without_baseline(atom), seen[atom.node], learnt
                )
            elif _is_factor(atom, seen[atom.node], text, source.is_text):
                learnt.levels[atom.node] = levels_of(atom, seen[atom.node], learnt)
            else:
                learnt.kinds[atom.node.value] = NUMBER
        factors = [atom for atom in factors if atom not in ready]
        degrees = {node: degree for node, degree in degrees.items() if node not in moments}
    if not earlier:
        check_degrees(parsed, learnt)
    for term in [*parsed.terms, *((target,) for target in parsed.targets)]:
        if len(term) > 1 or term[0].node.operands:
            errors.product(atom.node for atom in term)  # which measures the sizes that it needs
    return learnt


def with_used_levels(
    factors: Sequence[Atom], learnt: Learnt, survey: Survey, is_part: bool
) -> Learnt:
    """Find the factors' levels again, among the rows that the survey calls usable."""
    factors = [atom for atom in factors if not learnt.levels[atom.node].is_closed]
    seen = survey_rows([atom.node for atom in factors], {}, learnt, survey).seen if factors else {}
    levels = {
        atom.node: levels_of(_without_baseline(atom) if is_part else atom, seen[atom.node], learnt)
        for atom in factors
    }
    return replace(learnt, levels=learnt.levels | levels)
