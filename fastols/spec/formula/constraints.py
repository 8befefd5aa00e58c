"""Reads a hypothesis: names of terms that are zero, and linear constraints on them."""

import functools
import itertools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fastols.data.columns.names import BACKTICKED, STRING, unquoted
from fastols.engine.caching import cached
from fastols.errors import ArgumentError, suggestion
from fastols.spec.formula.design import Design
from fastols.spec.formula.parse import parser_faults
from fastols_kernels.layout import Floats

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_NUMBER_OR_SIGN = re.compile(rf"({_NUMBER})(?![\w.])|[-+*/=,()]")
_LEVEL = r"(?<=[^\s=,(])\[.*?\](?=\s*(?:[-+*/=,:)]|$))"  # such as the [T.West] of region[T.West]


class Hypothesis(NamedTuple):
    """The terms in `zeros` are zero, and `matrix @ estimates == values`."""

    zeros: list[int]
    matrix: Floats
    values: Floats


def _loose_key(name: str) -> tuple[str, ...]:
    """Give what all the ways of writing a term share: its factors, in any order.

    Spaces and the style of quotes and powers do not count inside a function's brackets. They do in
    a column's name, a string and a level.
    """
    name = re.sub(rf"({_LEVEL})|{BACKTICKED}", lambda found: found[1] or unquoted(found[0]), name)
    factors, depth = [""], 0
    for token in re.findall(rf"{_LEVEL}|(?<!\w){STRING}|\*\*|\w+(?: +\w+)*|.", name, re.DOTALL):
        depth += (token == "(") - (token == ")")
        if token == ":" and not depth:
            factors.append("")
        elif not depth:
            factors[-1] += token
        elif len(token) > 1 and token[0] in "'\"":
            factors[-1] += f"'{token[1:-1]}'"
        else:
            factors[-1] += "^" if token == "**" else token.strip()
    return tuple(sorted(map(str.strip, factors)))


def _has_operator(text: str) -> bool:
    """Tell whether text has a sign outside its backticks, levels and brackets."""
    depth = 0
    for char in re.sub(rf"{_LEVEL}|{BACKTICKED}|(?<!\w){STRING}", "", text):
        depth += (char == "(") - (char == ")")
        if not depth and char in "-+*/=,":
            return True
    return False


class TermNames:
    """Finds a model's names in text. A name that is spelt exactly always wins."""

    def __init__(self, design: Design) -> None:
        self.places: dict[str, range] = {}
        for effect in design.effects:
            self.places[effect.name] = effect.places
            if len(effect.atoms) == 1 and (node := next(iter(effect.atoms))).operation == "C":
                self.places.setdefault(node.columns()[0], effect.places)
        self.places |= {term: range(place, place + 1) for place, term in enumerate(design.terms)}
        self._most_letters = 2 * max(map(len, self.places)) + 80  # room for spaces and backticks

    @cached
    def _by_loose_key(self) -> dict[tuple[str, ...], range | None]:
        """The places of each key, or None where it would fit two terms."""
        found: dict[tuple[str, ...], range | None] = {}
        for name, places in self.places.items():
            if found.setdefault(key := _loose_key(name), places) != places:
                found[key] = None
        return found

    def _find_exactly(self, text: str) -> range | None:
        names = text, text.strip(), unquoted(text.strip())
        return next((self.places[name] for name in names if name in self.places), None)

    def _find_loosely(self, text: str) -> range | None:
        return None if _has_operator(text) else self._by_loose_key.get(_loose_key(text))

    def find(self, text: str) -> range | None:
        """Give the places of the term, or of all the columns of the factor, that text names."""
        places = self._find_exactly(text)
        return self._find_loosely(text) if places is None else places

    def unknown(self, name: str) -> ArgumentError:
        """Give the error for a name that is no term's."""
        return ArgumentError(f"The model has no term {name!r}. {suggestion(name, self.places)}")

    def places_of(self, names: Iterable[str]) -> list[int]:
        """Give the places of some named terms and factors, in order, or refuse an unknown one."""
        places: list[int] = []
        for name in names:
            if (found := self.find(name)) is None:
                raise self.unknown(name)
            places += found
        return places

    def _leading_name(self, text: str, start: int) -> tuple[str, range] | None:
        """Find the longest name at `start` that a sign or the end follows. A number is no name."""
        near = text[start : start + self._most_letters]
        ends = [sign.start() for sign in re.finditer(r"[-+*/=,)]", near)]
        ends += [len(near)] * (start + len(near) == len(text))
        names = [near[:end].rstrip() for end in reversed(ends) if end]
        for find in (self._find_exactly, self._find_loosely):
            for name in names:
                if not re.fullmatch(_NUMBER, name) and (places := find(name)) is not None:
                    return name, places
        return None

    def replaced(self, text: str) -> tuple[str, list[int]]:
        """Write each name in a constraint as `v` and its number in the list that is returned."""
        start, tokens, used = 0, [], dict[int, int]()
        while start < len(text):
            if text[start].isspace():
                start += 1
            elif found := self._leading_name(text, start):
                name, places = found
                if len(places) != 1:
                    raise ArgumentError(
                        f"In {text!r}: {name} is {len(places)} columns. Name one, or list it "
                        "alone to test them all."
                    )
                tokens.append(f"v{used.setdefault(places[0], len(used))}")
                start += len(name)
            elif match := _NUMBER_OR_SIGN.match(text, start):
                number = match[1] and np.format_float_positional(float(match[1]), trim="-")
                tokens.append(number or match[0])
                start = match.end()
            else:
                ends = re.finditer(rf"{_LEVEL}|{BACKTICKED}|([-+*/=,]|$)", text[start:])
                end = next(found.start() for found in ends if found[1] is not None)
                raise self.unknown(text[start : start + end].strip())
        return " ".join(tokens), list(used)


@functools.lru_cache(maxsize=64)
def _equations(plain: str, n_names: int) -> Floats:
    from formulaic.utils.constraints import LinearConstraints

    equations = []
    for chain in plain.split(","):
        sides = chain.split("=") if "=" in chain else [chain, "0"]
        equations += [f"({left}) - ({right})" for left, right in itertools.pairwise(sides)]
    parsed = LinearConstraints.from_spec(equations, [f"v{index}" for index in range(n_names)])
    return np.column_stack([parsed.constraint_matrix, parsed.constraint_values])


def _constraints(text: str, names: TermNames, n_terms: int) -> Floats:
    """Give a row for each equation in the text: its multiples of the terms, then its value."""
    plain, used = names.replaced(text)
    try:
        equations = _equations(plain, len(used))
    except parser_faults():
        raise ArgumentError(
            f"{text!r} is not a linear constraint such as 'a = b' or 'a + 2 * b = 1'."
        ) from None
    rows = np.zeros((len(equations), n_terms + 1))
    rows[:, [*used, -1]] = equations
    return rows


def read_hypothesis(hypothesis: Any, design: Design) -> Hypothesis:
    """Read a name or a constraint, or a list of them."""
    items = [hypothesis] if isinstance(hypothesis, str) else hypothesis
    if (
        not isinstance(items, list | tuple)
        or not items
        or not all(isinstance(item, str) and item.strip() for item in items)
    ):
        raise ArgumentError(
            "A hypothesis is a list of terms, such as ['a', 'b'], or a constraint, such as 'a = b'."
        )
    names, n_terms = TermNames(design), len(design.terms)
    zeros: set[int] = set()
    blocks = [np.empty((0, n_terms + 1))]
    for item in items:
        if (places := names.find(item)) is not None:
            zeros.update(places)
        else:
            blocks.append(_constraints(item, names, n_terms))
    rows = np.concatenate(blocks)
    free = np.delete(rows, sorted(zeros), axis=1)
    kept: list[int] = []
    for index in range(len(rows)):
        if not np.isfinite(rows[index]).all():
            raise ArgumentError(f"The constraints {hypothesis!r} hold a number that is not finite.")
        multiples = np.linalg.lstsq(free[kept, :-1].T, free[index, :-1])[0]
        left = abs(free[index] - multiples @ free[kept])
        size = abs(free[index]) + abs(multiples) @ abs(free[kept])
        if left[:-1].sum() > 1e-12 * size[:-1].sum():
            kept.append(index)
        elif left[-1] > 1e-12 * size[-1]:
            raise ArgumentError(f"The constraints {hypothesis!r} cannot all hold.")
    if not zeros and not kept and len(rows):
        raise ArgumentError(f"{hypothesis!r} constrains no term.")
    return Hypothesis(sorted(zeros), rows[kept, :-1], rows[kept, -1])
