"""The parts of a right side beyond its terms: `[endogenous ~ instruments]` and `| effects`."""

from typing import Any

from fastols.errors import FormulaError
from fastols.spec.formula.terms import Expander, Terms, has_dot, summands, symbol_of, term_name

Effects = tuple[tuple[str, ...], ...]  # each has a level for every combination of its columns

INSTRUMENTS_FORM = "'y ~ x + [endogenous ~ z1 + z2] | firm'"


def split_at_bar(right: Any) -> tuple[Any, Any]:
    """Give the tree of the terms, and that of the absorbed effects or None."""
    if symbol_of(right) != "|":
        return right, None
    terms, effects, *more = right.args
    if more or "|" in (symbol_of(terms), symbol_of(effects)):
        raise FormulaError(f"A formula has one | at most, as in {INSTRUMENTS_FORM}.")
    return terms, effects


def read_effects(tree: Any, expander: Expander) -> Effects:
    """Give the columns of each absorbed effect."""
    if has_dot(tree) or any(symbol_of(part) in ("**", "~") for _, part in summands(tree)):
        raise FormulaError(
            "After the |, name the columns whose effects are absorbed, joined by +. For an effect "
            "for each pair of values, write state:year."
        )
    effects = []
    for term in filter(None, expander.expand(tree, is_whole=True).values()):
        nodes = [node.operands[0] if node.operation == "C" else node for node, _, _ in term]
        if any(node.operation != "column" for node in nodes):
            raise FormulaError(
                f"Only columns can be absorbed, not {term_name(term)}. Add it to the data as a "
                "column, or move it before the |."
            )
        effects.append(tuple(dict.fromkeys(node.value for node in nodes)))
    return tuple(effects)


def find_brackets(tree: Any) -> Any:
    """Give the tree of `[endogenous ~ instruments]` among a sum's parts, or None."""
    found = [part for sign, part in summands(tree) if sign == "+" and symbol_of(part) == "~"]
    if len(found) > 1:
        raise FormulaError(
            "Every instrument serves every endogenous term, so they go in one pair of brackets: "
            "[a + b ~ z1 + z2]."
        )
    return found[0] if found else None


def read_brackets(brackets: Any, expander: Expander) -> tuple[Terms, Terms]:
    """Give the endogenous terms and the instruments, without the intercept."""
    if len(brackets.args) != 2 or has_dot(brackets.args[0]):
        raise FormulaError(f"Name the endogenous terms before the ~, as in {INSTRUMENTS_FORM}.")
    endogenous = expander.expand(brackets.args[0])
    instruments = expander.expand(brackets.args[1], is_whole=True)
    instruments.pop(frozenset(), None)
    for term in (*endogenous.values(), *instruments.values()):
        if not term or any(atom.node.operation == "offset" for atom in term):
            raise FormulaError(
                f"The intercept and offsets go outside the brackets, not {term_name(term)}."
            )
    return endogenous, instruments


def asks_for_constant(brackets: Any) -> bool:
    """Tell whether the instruments have a 1 that was written, beside the one that is implied."""
    ones = [sign for sign, part in summands(brackets.args[1]) if getattr(part, "token", "") == "1"]
    return len(ones) > 1 and ones[-1] == "+"


def excluded_instruments(exogenous: Terms, endogenous: Terms, instruments: Terms) -> Terms:
    """Give the instruments that are not terms too. Refuse a term that plays two parts."""
    for key, term in endogenous.items():
        if key in exogenous or key in instruments:
            raise FormulaError(
                f"{term_name(term)} is endogenous, so it cannot also be "
                f"{'outside the brackets' if key in exogenous else 'an instrument'}. Name it once."
            )
    excluded = {key: term for key, term in instruments.items() if key not in exogenous}
    if not endogenous or not excluded:
        raise FormulaError(
            "The brackets need an endogenous term, and an instrument that is not itself a term, "
            f"as in {INSTRUMENTS_FORM}."
        )
    return excluded
